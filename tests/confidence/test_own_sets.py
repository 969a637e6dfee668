"""A user's set: two methods make an agent, and an override always counts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxopt_rl as rl
from examples.own_confidence_set import Kolmogorov
from tests.agents.histories import explored

C, KEY = rl.confidence, jax.random.key(0)
MDP = rl.envs.garnet(5, 2, 2, 3)
SPEC = MDP.spec(100)


class PlainL1(C.ConfidenceSet):
    """From its Lagrange dual, on one row."""

    scale_power = 1

    def width(self, visits, num_states, log_term):
        return jnp.sqrt(2 * jnp.array([num_states * np.log(2), log_term]).sum() / visits)

    def conjugate(self, values, center, radius):
        kept = jnp.maximum(values[None], values[:, None]) @ center
        return (radius / 2 * (values.max() - values) + kept).min() - center @ values


def planned(confidence, episodes=30, **options):
    agent = rl.agents.optimistic(confidence, **{"scale": 0.2} | options)
    return jax.jit(agent.plan)(KEY, explored(MDP, episodes), SPEC, 0)


@pytest.mark.slow
def test_two_methods_on_one_row_plan_and_bound_as_the_built_in_set_does():
    counts, plan = explored(MDP, 30), planned(C.L1())
    np.testing.assert_allclose(planned(PlainL1()).q_values, plan.q_values, atol=1e-5)
    own, ours = (
        rl.value_bounds(rl.agents.optimistic(x, known_rewards=True), counts, SPEC, plan)
        for x in (PlainL1(), C.L1())
    )
    np.testing.assert_allclose(own.lower_values, ours.lower_values, atol=1e-5)
    assert ours.lower > 0


def test_what_a_set_lacks_is_named():
    agent, counts = rl.agents.optimistic(PlainL1()), explored(MDP, 30)
    plan = rl.Plan(jnp.zeros((3, 5), int), jnp.zeros((3, 5, 2)))
    assert agent.audit(counts, SPEC, jnp.zeros((4, 5)), MDP) is None
    with pytest.raises(ValueError, match="PlainL1 to define bound"):
        rl.agents.optimistic(PlainL1(), bonus="bound")
    with pytest.raises(ValueError, match="PlainL1 to define maximizer"):
        rl.certify(agent, counts, SPEC, plan)
    with pytest.raises(ValueError, match="ConfidenceSet to define conjugate"):
        rl.agents.optimistic(C.ConfidenceSet())


@pytest.mark.slow
@pytest.mark.parametrize("bonus", ["exact", "bound", "leading"])
def test_an_override_of_a_built_in_bonus_is_used(bonus):
    method = {"exact": "conjugate"}.get(bonus, bonus)

    def halved(self, *row):
        return getattr(C.L1, method)(self, *row) / 2

    own = type("Halved", (C.L1,), {method: halved})()
    counts, plan = explored(MDP, 30), planned(C.L1())
    half, whole = (
        rl.bonuses(rl.agents.optimistic(x, bonus=bonus, known_rewards=True), counts, SPEC, plan)
        for x in (own, C.L1())
    )
    seen = np.asarray(counts.visits > 0)
    assert whole[:, seen].max() > 0.01
    np.testing.assert_allclose(half[:, seen], whole[:, seen] / 2, atol=1e-6)


def test_overrides_of_the_width_and_the_center_are_used():
    class Uniform(C.L1):
        def width(self, visits, num_states, log_term):
            return 0.0

        def center(self, counts):
            return jnp.ones(len(counts)) / len(counts)

    q_values = np.asarray(planned(Uniform(), known_rewards=True).q_values)
    seen = np.asarray(explored(MDP, 30).visits > 0)
    expected = np.asarray(MDP.rewards) + q_values[1].max(-1).mean()
    np.testing.assert_allclose(q_values[0][seen], expected[seen], atol=1e-6)


@pytest.mark.parametrize(("base", "bonus"), [(C.L1, "exact"), (C.Bernstein, "bound")])
def test_a_built_in_set_may_be_smoothed(base, bonus):
    confidence = type("Smoothed", (base,), {"smoothing": 0.5})()
    agent = rl.agents.optimistic(confidence, bonus=bonus, scale=0.1, known_rewards=True)
    counts, values = explored(MDP, 30), jnp.array([0.3, 1, 0, 0.7, 0.1])
    plan = rl.Plan(jnp.zeros((3, 5), int), jnp.broadcast_to(values[None, :, None], (3, 5, 2)))
    row = np.asarray(counts.dense()[0, 0])
    log_term = np.log(3 * 5 * 2 * 3 * 100 / 0.05)
    radius = base().radius(row.sum(), num_states=5, log_term=log_term, scale=0.1)
    one_row = base().conjugate if bonus == "exact" else base().bound
    expected = float(one_row(values, (row + 0.5) / (row + 0.5).sum(), radius))
    assert rl.bonuses(agent, counts, SPEC, plan)[0, 0, 0] == pytest.approx(expected, abs=1e-6)


def test_an_audit_uses_an_overridden_divergence_on_whole_rows():
    class Strict(C.L1):
        def divergence(self, q, center):
            assert q.shape == center.shape == (5,)
            return 100 * jnp.abs(q - center).sum()

    def covered(confidence):
        audit = jax.jit(rl.agents.optimistic(confidence).audit)
        return audit(explored(MDP, 30), SPEC, jnp.zeros((4, 5)), MDP).covered

    assert covered(C.L1())
    assert not covered(Strict())


def test_sets_that_differ_in_an_attribute_never_share_a_program():
    class Stretched(C.L1):
        def __init__(self, factor):
            self.factor = factor

        def conjugate_rows(self, rows, radius):
            return super().conjugate_rows(rows, self.factor * radius)

    row, changing = ([0.0, 1.0], [0.5, 0.5], 0.25), Stretched(1)
    assert changing.conjugate(*row) == 0.125
    agent, changing.factor = rl.agents.optimistic(changing), 2
    assert changing.conjugate(*row) == 0.25
    assert agent.confidence == Stretched(1) != changing
    assert Stretched(np.ones(2)) == Stretched(np.ones(2)) != Stretched(np.arange(2))


def test_a_set_may_be_a_dataclass():
    @dataclasses.dataclass(frozen=True)
    class Named(C.L1):
        name: str

    assert rl.agents.optimistic(Named("mine")).confidence.radius(2, num_states=0, log_term=1) == 1


def test_the_examples_conjugate_is_exact_for_monotone_values_and_safe_for_others():
    rng, running = np.random.default_rng(0), np.tril(np.ones((5, 5)))
    for case in range(20):
        values, center, radius = rng.random(5), rng.dirichlet(np.ones(5)), rng.random() / 3
        values = np.sort(values) if case % 2 else values
        edges = np.concatenate([running @ center, -running @ center]) + radius
        best = linprog(-values, np.vstack([running, -running]), edges, np.ones((1, 5)), [1])
        excess = Kolmogorov().conjugate(values, center, radius) + best.fun + center @ values
        assert -1e-6 <= excess <= (1e-6 if case % 2 else 1)
