"""The occupancy programs of a known MDP, against dynamic programming."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_rl as rl
from tests.primal.models import assert_flows, awkward


def assert_optimal(found, mdp):
    optimal = pytest.approx(float(rl.solve(mdp).value), rel=1e-5)
    assert found.value == optimal
    assert float(rl.evaluate(mdp, found.policy).value) == optimal
    assert_flows(found.occupancy, mdp.to_arrays()[0], mdp)


def test_river_swim():
    mdp = rl.envs.river_swim()
    found = rl.primal.known(mdp)
    assert found.value == pytest.approx(3.397264, abs=1e-6)
    assert_flows(found.occupancy, mdp.to_arrays()[0], mdp)
    np.testing.assert_allclose(found.policy[0, :2], [[0, 1], [0.5, 0.5]], atol=1e-6)


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(0, 10_000))
def test_the_known_and_the_one_hot_program_agree_with_dynamic_programming(seed):
    mdp = awkward(seed)
    assert_optimal(rl.primal.known(mdp), mdp)
    assert_optimal(rl.primal.linear(mdp.with_features(np.eye(4))), mdp)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [None, (9,), (9, 2), (4, 9, 2)])
@pytest.mark.parametrize("form", ["factored", "state_action"])
def test_primal_realizability_holds_for_any_weights(form, shape):
    mdp = rl.envs.linear_mdp(9, 2, 3, 4, form=form)
    found = rl.primal.linear(mdp, shape and np.random.default_rng(0).uniform(0.1, 2, shape))
    assert_optimal(found, mdp)
    np.testing.assert_allclose(found.q_values, rl.solve(mdp).q_values, atol=1e-5)


def test_features_may_be_signed_and_redundant():
    lock = rl.envs.linear_lock(4, 2, 2)
    embedding = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 4)))[0].T
    mdp = lock.with_features(np.asarray(lock.features) @ embedding)
    assert_optimal(rl.primal.linear(mdp), mdp)


def test_without_linearity_it_plans_in_the_weighted_projection():
    """One constant feature makes every state move as the weighted mean of the two."""
    stay = np.eye(2)[:, None]
    mdp = rl.MDP.from_arrays(stay, [[0.0], [1.0]], horizon=3, features=np.ones((2, 1)))
    found = rl.primal.linear(mdp, weights=[1, 3])
    assert (found.value, found.dual_value) == pytest.approx((1.5, 1.5))


def test_a_projection_with_negative_entries_can_fall_below_its_dual():
    found = rl.primal.linear(rl.envs.linear_lock(misspecification=0.2))
    assert found.value < found.dual_value - 0.1


def test_an_infeasible_projection_is_named():
    """The projected row of state 0 is (5/6, 1/3, -1/6), and there is no other action."""
    features = [[1, 0], [0.5, 0.5], [0, 1]]
    mdp = rl.MDP.from_arrays(np.eye(3)[:, None], np.ones((3, 1)), horizon=2, features=features)
    with pytest.raises(ValueError, match="No occupancy is feasible"):
        rl.primal.linear(mdp)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(4), r"shape \(4,\)"),
        (-np.ones(9), "at least 0"),
        (np.full(9, np.nan), "NaN"),
        (np.eye(9)[0], "span 1 of the features' 3"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        rl.primal.linear(rl.envs.linear_mdp(9, 2, 3, 4), weights)


def test_other_refusals():
    with pytest.raises(ValueError, match="needs features"):
        rl.primal.linear(rl.envs.river_swim())
    with pytest.raises(ValueError, match=r"must be an rl.MDP"):
        rl.primal.known("river_swim")
    with pytest.raises(ValueError, match="one at a time"):
        rl.primal.known(rl.stack_mdps([rl.envs.river_swim()] * 2))
    with pytest.raises(ValueError, match="H S A = 250,000"):
        rl.primal.known(rl.envs.river_swim(horizon=30_000))
    for program in rl.primal.known, rl.primal.linear:
        with pytest.raises(ValueError, match=r"20 x 1,000 x 4 x 1,000.*rl.solve"):
            program(rl.envs.linear_mdp(1000))


@pytest.mark.parametrize("missing", ["cvxpy", "clarabel"])
def test_without_the_extra_it_says_what_to_install(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ImportError, match=r'pip install "\.\[primal\]"'):
        rl.primal.known(rl.envs.river_swim())
