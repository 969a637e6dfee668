"""Exact values over horizons at which plain float32 sums drift."""

import jax
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.planning.exact import action_gaps
from tests.support import random_tables, values_of

H = 100_000


def in_float64(mdp, policy=None):
    """V_0 and Q_0, with rows that sum to 1."""
    transitions, rewards = (x.astype(float) for x in mdp.to_arrays())
    transitions, values = transitions / transitions.sum(-1, keepdims=True), np.zeros(len(rewards))
    for _ in range(H):
        q = rewards + transitions @ values
        values = q.max(-1) if policy is None else q[:, policy]
    return values, q


def two_classes():
    """State 0 picks one of two closed classes, whose values grow apart."""
    transitions, rewards = np.zeros((5, 2, 5)), np.random.default_rng(0).random((5, 2))
    transitions[0] = [[0, 0.7, 0, 0.3, 0], [0.9, 0, 0, 0.1, 0]]
    transitions[1:3, :, 1:3] = transitions[3:, :, 3:] = [[0.3, 0.7], [0.9, 0.1]]
    return rl.MDP.from_arrays(transitions, rewards, horizon=H)


MDPS = {
    "river": lambda: rl.envs.river_swim(6, H),
    "two classes": two_classes,
    "factored": lambda: rl.envs.linear_mdp(5, 2, 3, H, misspecification=0.1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MDPS)
def test_values_and_gaps_do_not_drift(name):
    mdp = MDPS[name]()
    (values, q), solution = in_float64(mdp), rl.solve(mdp)
    np.testing.assert_allclose(solution.values[0], values, rtol=5e-7)
    np.testing.assert_allclose(solution.q_values[0], q, rtol=5e-7)
    np.testing.assert_array_equal(solution.policy[0], q.argmax(-1))
    gaps = np.asarray(jax.jit(action_gaps)(mdp))
    np.testing.assert_allclose(gaps[0], values[:, None] - q, rtol=1e-5, atol=1e-6)
    assert (gaps.min(-1) == 0).all()


def test_a_policys_values_and_occupancy_do_not_drift():
    mdp, policy = MDPS["river"](), np.ones((H, 6), int)
    np.testing.assert_allclose(rl.evaluate(mdp, policy).values[0], in_float64(mdp, 1)[0], rtol=5e-7)
    np.testing.assert_allclose(rl.occupancy(mdp, policy).sum((1, 2)), 1, atol=1e-6)


@pytest.mark.slow
def test_stages_masks_and_gradients_on_the_compensated_path():
    tables, available = random_tables(0, stages=(300,)), np.arange(21).reshape(7, 3) % 4 > 0
    mdp = rl.MDP.from_arrays(*tables, horizon=300, layout="hsas", available=available)
    solution = rl.solve(mdp)
    np.testing.assert_allclose(solution.values, values_of(mdp), rtol=1e-6)
    np.testing.assert_array_equal(np.isneginf(solution.q_values[0]), ~available)
    gradient = jax.grad(lambda r: rl.solve(mdp.replace(rewards=r)).value)(mdp.rewards)
    np.testing.assert_allclose(gradient, rl.occupancy(mdp, solution.policy), atol=1e-4)


@pytest.mark.parametrize("form", ["table", "factored"])
def test_the_occupancy_of_a_slow_leak_does_not_drift(form):
    rows = np.array([[1 - 1e-5, 1e-5], [0, 1]])
    mdp = rl.MDP.from_arrays(rows[:, None], [[0], [1]], horizon=H)
    if form == "factored":
        mdp = rl.MDP.from_factors(np.eye(2), rows[None], [[0, 1]], horizon=H)
    staying = rl.occupancy(mdp, np.zeros((H, 2), int))[:, 0, 0]
    np.testing.assert_allclose(staying, (1 - 1e-5) ** np.arange(H), rtol=1e-6)
