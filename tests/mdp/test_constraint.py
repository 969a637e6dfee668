"""MDPs with a constraint, against SciPy's linear programs and cases worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from jaxopt_rl.planning import constrained
from tests.mdp.programs import occupancy_program
from tests.support import awkward_mdp, digest_of, staged, values_of

ONE_STEP = rl.MDP.from_arrays([[0, 0]], [[0.1, 1]], horizon=1)
COSTS = [[0.2, 1]]


@pytest.mark.parametrize(
    ("limit", "value", "cost", "share"), [(0.2, 0.1, 0.2, 0), (0.4, 0.325, 0.4, 0.25), (2, 1, 1, 1)]
)
def test_one_step_by_hand(limit, value, cost, share):
    best = rl.solve(ONE_STEP.with_constraint(COSTS, limit))
    np.testing.assert_allclose(
        [best.value, best.cost, best.policy[0, 0, 1]], [value, cost, share], atol=1e-6
    )


@pytest.mark.parametrize(("limit", "value"), [(1, 1.016511), (5, 3.253296), (10, 4.606862)])
def test_the_queue_has_the_optima_of_a_linear_program(limit, value):
    mdp = rl.envs.streaming_queue(limit=limit)
    assert occupancy_program(mdp, staged(mdp)[1], mdp.costs, limit) == pytest.approx(
        value, abs=2e-6
    )
    assert rl.solve(mdp).value == pytest.approx(value, abs=3e-6)


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from([0, 0.001, 0.3, 0.7, 1, 1.5]), st.booleans())
def test_the_optimum_is_that_of_a_linear_program(seed, tightness, ties):
    """At tightness 0 only the cheapest policies meet the limit, and from 1 all do."""
    mdp, rng = awkward_mdp(seed), np.random.default_rng(seed)
    costs = rng.normal(size=(4, 7, 3)).astype(np.float32).astype(float)
    if ties:
        mdp, costs = mdp.replace(rewards=np.round(mdp.rewards / 2)), costs.round()
    least, most = -occupancy_program(mdp, -costs), occupancy_program(mdp, costs)
    limit = least + tightness * (most - least)
    limited = mdp.with_constraint(costs, limit)
    best, expected = rl.solve(limited), occupancy_program(mdp, staged(mdp)[1], costs, limit + 1e-9)
    assert best.value == pytest.approx(expected, abs=2e-4)  # 1e-5 of the span, 4 stages of 5
    assert mdp.initial @ values_of(mdp, best.policy)[0] == pytest.approx(expected, abs=2e-4)
    paid = mdp.initial @ values_of(mdp.replace(rewards=costs), best.policy)[0]
    assert paid == pytest.approx(float(best.cost), abs=1e-5)
    assert paid <= limit + 1e-5


def test_a_policy_has_its_cost_whether_or_not_it_meets_the_limit():
    found = rl.evaluate(rl.envs.streaming_queue(), jnp.zeros((10, 10), int))
    np.testing.assert_allclose([found.value, found.cost], [4.606862, 10], rtol=1e-6)
    assert rl.solve(ONE_STEP).cost is None


@pytest.mark.parametrize(
    ("costs", "limit", "message"),
    [
        (COSTS, 0.1, "limit 0.1: the least expected cost that one can have is 0.2"),
        ([0.2, 1], 1, r"costs has shape \(2,\)"),
        ([[np.nan, 1]], 1, r"costs\[0, 0\] is NaN"),
        ([[np.inf, 1]], 1, "finite"),
        (COSTS, np.inf, "limit must be a finite"),
        (COSTS, [1, 2], "limit must be a finite"),
        (COSTS, None, "both its costs and its limit"),
    ],
)
def test_a_bad_constraint_is_refused(costs, limit, message):
    with pytest.raises(ValueError, match=message):
        ONE_STEP.with_constraint(costs, limit)


def test_a_change_that_makes_the_limit_impossible_is_refused():
    mdp = ONE_STEP.with_constraint(COSTS, 0.4)
    for change in {"horizon": 3}, {"available": np.array([[False, True]])}, {"limit": 0.0}:
        with pytest.raises(ValueError, match="No policy meets"):
            mdp.replace(**change)
    assert mdp.replace(costs=None, limit=None).costs is None


def test_traced_limits_map_and_an_impossible_one_is_nan():
    values = jax.vmap(lambda x: rl.solve(ONE_STEP.with_constraint(COSTS, x)).value)
    np.testing.assert_allclose(values(jnp.array([0.1, 0.4, 2])), [np.nan, 0.325, 1], atol=1e-6)


def test_stacks_and_digests_know_the_constraint():
    mdps = [ONE_STEP.with_constraint(*x) for x in ((COSTS, 0.4), (COSTS, 2), ([[0, 1]], 0.4))]
    np.testing.assert_allclose(
        jax.vmap(rl.solve)(rl.stack_mdps(mdps)).value, [0.325, 1, 0.46], atol=1e-6
    )
    assert len({digest_of(x) for x in [ONE_STEP, *mdps]}) == 4
    with pytest.raises(ValueError, match="shape of costs"):
        rl.stack_mdps([ONE_STEP, mdps[0]])


def test_a_search_that_is_cut_short_is_an_error(monkeypatch):
    monkeypatch.setattr(constrained, "MAX_PASSES", 2)
    with pytest.raises(ValueError, match="found none"):
        rl.solve(rl.envs.streaming_queue(3, 7, 2.0))  # a shape that nothing else compiles


@pytest.mark.slow
def test_the_description_has_the_mixture():
    found = rl.describe(ONE_STEP.with_constraint(COSTS, 0.4))
    assert (found.optimal_value, found.cost, found.limit) == pytest.approx((0.325, 0.4, 0.4))
    np.testing.assert_allclose(found.probabilities, [[[0.75, 0.25]]], atol=1e-6)


def test_what_would_ignore_the_constraint_refuses_it():
    mdp = ONE_STEP.with_constraint(COSTS, 0.4)
    counts = rl.Counts.create(mdp.spec(1))
    for call in (
        lambda: rl.primal.optimistic(rl.agents.opt_cmdp(), counts, mdp.spec(1)),
        lambda: rl.pessimistic_plan(rl.agents.ucrl2(), counts, mdp.spec(1)),
        lambda: rl.worst_case(mdp, rl.confidence.L1(), 0.1),
        lambda: rl.primal.known(mdp),
        mdp.continuing,
    ):
        with pytest.raises(ValueError, match="constraint"):
            call()


@pytest.mark.parametrize("refund", [1e3, 1e6, 1e8])
def test_a_large_negative_cost_neither_breaks_the_limit_nor_hides_a_violation(refund):
    mdp = ONE_STEP.with_constraint([[-refund, 2]], 1)
    best = rl.solve(mdp)
    assert best.policy[0, 0, 0] == pytest.approx(1 / (refund + 2), rel=1e-5)
    assert best.cost == pytest.approx(1, abs=1e-5)
    setting = rl.learner(rl.agents.ucrl2(), mdp, budget=1).setting
    assert setting.evaluate(jnp.array([[1]]))["violation"] == 1


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ([1000, 1001, 1000], "Subtract 1000 from the costs, and 1 times"),
        ([1e8, 1e8 + 1, 1e8], "Subtract 100000000 from the costs"),  # equal once they are rounded
        ([0, 1e8, 1e8 + 1], "too close for their size"),
        ([0, 0, 1e38], "too large to sum"),
        ([0, 0, 1e-42], "too small to sum"),
    ],
)
def test_costs_that_float32_cannot_hold_are_refused(costs, message):
    def limited():
        mdp = rl.MDP.from_arrays([[0, 0, 0]], [[0, 0.5, 1]], horizon=1)
        return mdp.with_constraint([costs], max(costs))

    with pytest.raises(ValueError, match=message):
        limited()
    with jax.enable_x64():
        assert limited().costs.tolist() == [costs]


def test_a_second_constraint_is_refused():
    mdp = ONE_STEP.with_constraint(COSTS, 0.4)
    with pytest.raises(ValueError, match=r"has a constraint already.*replace\(costs=, limit=\)"):
        mdp.with_constraint([[0, 0]], 1)
    assert rl.solve(mdp.replace(costs=[[0, 1]], limit=0.5)).value == pytest.approx(0.55)


def test_a_limit_of_zero_that_can_be_met_is_accepted():
    moves, costs = np.zeros((4, 2, 4)), np.zeros((3, 4, 2))
    moves[0, 0, 0], moves[0, 1, 1:], moves[1:, :, 1], costs[-1, 0] = 1, [0.1, 0.2, 0.7], 1, 1
    mdp = rl.MDP.from_arrays(moves, np.ones((4, 2)), horizon=3, layout="sas")
    assert rl.solve(mdp.with_constraint(costs, 0)).cost == 0


def test_a_recommendation_is_refused_under_a_constraint():
    with pytest.raises(ValueError, match="Nothing holds the policy that bpi_ucrl recommends"):
        rl.learner(rl.agents.bpi_ucrl(), ONE_STEP.with_constraint(COSTS, 0.4), budget=1)
