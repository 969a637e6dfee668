"""Centers, radii, and how often they miss the truth."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.confidence.oracles import SETS


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("l1", 0.22598),
        ("bernstein", 0.02160),
        ("reverse_kl", 0.04590),
        ("forward_kl", 0.23254),
        ("chi2", 1.01144),
    ],
)
def test_widths_of_the_example_in_the_docs(name, expected):
    log_term = math.log(3 * 10 * 2 * 10 * 10_000 / 0.05)
    full, tenth = (
        SETS[name].radius(1000, num_states=10, log_term=log_term, scale=scale) for scale in (1, 0.1)
    )
    assert full == pytest.approx(expected, abs=1e-5)
    assert tenth / full == pytest.approx(0.1 if name == "l1" else 0.01)


@pytest.mark.parametrize("name", SETS)
def test_centers(name):
    smoothed = name in ("forward_kl", "chi2")
    expected = [[4 / 7, 2 / 7, 1 / 7] if smoothed else [0.75, 0.25, 0], [1 / 3] * 3]
    np.testing.assert_allclose(SETS[name].center([[3, 1, 0], [0, 0, 0]]), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("num_states", [2, 10])
@pytest.mark.parametrize("name", SETS)
def test_the_truth_leaves_the_set_no_more_often_than_promised(name, num_states):
    """The widths are loose: the rates are several standard errors below their bound."""
    rng, confidence, log_term, draws = np.random.default_rng(0), SETS[name], 2.0, 2000
    rare = np.append([1], np.full(num_states - 1, 1e-3))
    truths = np.stack([np.ones(num_states), rare, 0.5 ** np.arange(num_states)])[:, None, None]
    truths /= truths.sum(-1, keepdims=True)
    visits = np.array([1, 5, 100, 2000, 100_000])[None, :, None]
    counts = rng.multinomial(visits, truths, size=(3, 5, draws))

    @jax.jit
    def miss_rates(scale):
        radii = confidence.radius(visits, num_states=num_states, log_term=log_term, scale=scale)
        return (confidence.divergence(truths, confidence.center(counts)) > radii).mean(-1)

    assert miss_rates(1.0).max() <= math.exp(-log_term)
    assert miss_rates(0.1).max() > math.exp(-log_term)


def test_a_radius_of_ones_own_replaces_the_width_and_is_scaled():
    def rule(visits, num_states, log_term):
        return num_states * log_term / visits

    def with_scale(visits, num_states, log_term, scale):
        return scale + 1

    options = {"num_states": 4, "log_term": 2.0, "scale": 0.5}
    np.testing.assert_allclose(rl.confidence.L1(rule).radius([0, 2], **options), [4, 2])
    np.testing.assert_allclose(rl.confidence.ChiSquared(radius=rule).radius(2, **options), 1)
    np.testing.assert_allclose(rl.confidence.L1(with_scale).radius([1, 2], **options), [1.5, 1.5])
    assert rl.confidence.L1(rule) == rl.confidence.L1(rule) != rl.confidence.L1()


def test_an_agent_plans_with_a_radius_of_ones_own():
    """State 0 has only led to itself, and state 1 pays 1: a radius of 0.6 moves 0.3 there."""
    mdp = rl.MDP.from_arrays(np.eye(2)[:, None], [[0.0], [1.0]], horizon=2)
    confidence = rl.confidence.L1(lambda visits, num_states, log_term: 1.2 / visits)
    agent, key = rl.agents.optimistic(confidence, known_rewards=True), jax.random.key(0)

    @jax.jit
    def planned(spec):
        counts = rl.Counts.create(spec).update(rl.rollout(key, mdp, jnp.zeros((2, 2), int)))
        return agent.plan(key, counts, spec, 1).q_values[0, 0, 0]

    assert planned(mdp.spec(1)) == pytest.approx(0.3)


def test_a_number_is_not_a_radius_rule():
    with pytest.raises(ValueError, match="radius must be a function"):
        rl.confidence.L1(radius=0.1)
