"""A large log's counts give what dense counts of the same steps give."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.agents.ragged import RaggedCounts
from jaxopt_rl.agents.tabular.confident import LOWER, UPPER

A = rl.agents
STATES, ACTIONS, HORIZON = 80, 3, 3


class Mixture(rl.confidence.ConfidenceSet):
    def width(self, visits, num_states, log_term):
        return jax.numpy.minimum(log_term / visits, 1)

    def conjugate(self, values, center, radius):
        return radius * (values.max() - center @ values)


def both_counts(by_stage=False):
    """State 0 is a hub, other rows lead nearby, and some are never visited. The last state ends."""
    rng, size = np.random.default_rng(0), 30_000
    states = rng.integers(STATES - 10, size=size) * (rng.random(size) < 0.8)
    actions = rng.integers(ACTIONS - (states % 2))
    following = np.where(states, states + rng.integers(3, size=size), rng.integers(2, STATES, size))
    stages, rewards = (
        [rng.integers(HORIZON, size=size)] * by_stage,
        rng.random(size) ** (1 + actions),
    )
    options = {"stationary": not by_stage, "terminal": [STATES - 1], "end_reward": 0.4}
    spec = rl.Spec.create(STATES, ACTIONS, HORIZON, size // HORIZON, **options)
    dense = rl.Counts.from_transitions(spec, states, actions, rewards, following, *stages)
    ragged = RaggedCounts.from_steps(
        dense.visits.shape, (*stages, states, actions), rewards, following
    )
    assert len(ragged.blocks) == 2
    return spec, dense, ragged


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "agent",
    [
        A.ucrl2(scale=0.2),
        A.ucrl2b(scale=0.2),
        pytest.param(A.ucrl2b(scale=0.02, bonus="bound"), marks=pytest.mark.slow),
        A.kl_ucrl(scale=0.2),
        pytest.param(A.forward_kl_ucrl(scale=0.1), marks=pytest.mark.slow),
        A.forward_kl_ucrl(scale=0.1, bonus="bound"),
        pytest.param(A.chi2_ucrl(scale=0.05), marks=pytest.mark.slow),
        A.optimistic(Mixture()),
    ],
    ids=lambda agent: f"{type(agent.confidence).__name__}-{agent.bonus}",
)
def test_mass_may_go_to_states_that_a_row_never_reached(agent):
    spec, dense, ragged = both_counts()
    values = np.random.default_rng(1).random(STATES, np.float32)
    values[0], values[1] = -1, 2  # no row has reached the worst state, and none the best
    found, wanted = (
        jax.jit(lambda x: agent.extreme_change(LOWER, x, spec)(jax.numpy.asarray(values), 0))(
            counts
        )
        for counts in (ragged, dense)
    )
    np.testing.assert_allclose(found, wanted, atol=2e-5)
    assert np.mean(wanted + values[:, None] > -0.9) > 0.5  # most rows are above the floor


@pytest.mark.slow
def test_plans_and_bounds_by_stage():
    (spec, dense, ragged), agent = both_counts(by_stage=True), A.ucrl2(scale=0.1)
    found, wanted = (rl.pessimistic_plan(agent, counts, spec) for counts in (ragged, dense))
    np.testing.assert_allclose(found.q_values, wanted.q_values, atol=1e-5)
    np.testing.assert_array_equal(found.policy, wanted.policy)
    found, wanted = (agent.extreme_plan(UPPER, None, counts, spec) for counts in (ragged, dense))
    np.testing.assert_allclose(found.q_values, wanted.q_values, atol=1e-5)
    np.testing.assert_allclose(ragged.mean_rewards, dense.mean_rewards, atol=1e-6)


@hypothesis.settings(max_examples=4)
@hypothesis.given(st.integers(0, 999), st.floats(1.1, 3))
def test_blocks_hold_every_step_in_slots_that_follow_the_log(seed, skew):
    rng = np.random.default_rng(seed)
    states, following = np.minimum(rng.zipf(skew, 2000), 499), rng.integers(500, size=2000)
    counts = RaggedCounts.from_steps((500, 1), (states, 0 * states), np.ones(2000), following)
    table = np.zeros((500, 500), int)
    for block in jax.device_get(counts.blocks):
        np.add.at(table, (block.places[0][..., None], block.successors), block.sparse())
        assert block.sparse().size <= 3 * 2000
    np.testing.assert_array_equal(table, np.histogram2d(states, following, [range(501)] * 2)[0])


def test_what_does_not_fit_is_refused():
    spec, _, ragged = both_counts()
    for agent, given, message in [
        (A.ucrl2(), spec.replace(num_episodes=9999), "more than spec.num_episodes"),
        (A.ucrl2(), spec.replace(num_states=81), "the log's own spec"),
        (A.ucrl2(pooled=False), spec, "pooled="),
        (A.ucrl2(known_rewards=True), spec, "known_rewards=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            rl.pessimistic_plan(agent, ragged, given)


def test_dense_rows_are_refused_with_the_alternative():
    steps, spec = np.arange(20_000), rl.Spec.create(20_001, 1, 2, 10_000)
    counts = RaggedCounts.from_steps((20_001, 1), (steps, 0 * steps), 0.0 * steps, steps)
    for agent in A.forward_kl_ucrl(), A.ucrl2b(bonus="bound"), A.optimistic(Mixture()):
        with pytest.raises(ValueError, match=r"weighs every state .* Take kl_ucrl"):
            rl.pessimistic_plan(agent, counts, spec)
    with pytest.raises(ValueError, match=r"rl\.load_log keeps only"):
        rl.Counts.from_transitions(spec, [0], [0], [0], [0])
