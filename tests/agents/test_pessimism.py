"""Offline and robust planning."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxopt_rl as rl
from tests.confidence import oracles
from tests.support import awkward_mdp, staged, values_of

A, C = rl.agents, rl.confidence


class Mixture(C.ConfidenceSet):
    """A user's set: with probability `radius`, anything may happen."""

    def width(self, visits, num_states, log_term):
        return 0.2

    def conjugate(self, values, center, radius):
        return radius * (values.max() - center @ values)


def hand_case():
    rewards = np.repeat([[0], [0.5], [1]], 2, axis=1)
    spec = rl.Spec.create(3, 2, horizon=2, num_episodes=99, rewards=rewards)
    following = np.repeat([0, 1, 2, 0, 1, 2], [1, 3, 6, 0, 9, 11])
    return spec, rl.Counts.from_transitions(
        spec, [0] * 30, [0] * 10 + [1] * 20, [0] * 30, following
    )


def test_the_pessimist_prefers_the_action_that_the_optimist_does_not():
    spec, counts = hand_case()
    agent = A.optimistic(C.L1(lambda *_, **__: 0.4), known_rewards=True)
    plan = rl.pessimistic_plan(agent, counts, spec)
    assert agent.plan(jax.random.key(0), counts, spec, 0).policy[0, 0] == 0
    assert plan.policy[0, 0] == 1
    np.testing.assert_allclose(plan.q_values[0, 0], [0.55, 0.575], 1e-6)
    assert rl.value_bounds(agent, counts, spec, plan).lower == pytest.approx(0.575)


def test_a_users_set_is_turned_round_too():
    spec, counts = hand_case()
    plan = rl.pessimistic_plan(A.optimistic(Mixture(), known_rewards=True), counts, spec)
    np.testing.assert_allclose(plan.q_values[0, 0], [0.8 * 0.75, 0.8 * 0.775], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "confidence", [*oracles.SETS.values(), Mixture(), C.L1(lambda *_, scale, **__: 0.4)], ids=repr
)
def test_scale_0_is_the_plug_in_baseline(confidence):
    spec, counts = hand_case()
    agent = A.optimistic(confidence, scale=0, known_rewards=True)
    plan = rl.pessimistic_plan(agent, counts, spec)
    np.testing.assert_allclose(plan.q_values[0, 0], [0.75, 0.775], 1e-6)


def test_traced_counts_beyond_the_budget_give_no_policy():
    spec, counts = hand_case()
    plan = jax.jit(rl.pessimistic_plan)(A.ucrl2(), counts, spec.replace(num_episodes=3))
    assert (plan.policy == -1).all() and jnp.isnan(plan.q_values).all()


def test_noise_does_not_hide_rewards_in_other_units():
    spec, zeros = rl.Spec.create(1, 2, 1, 200, reward_std=0.1), [0] * 200
    noise = np.random.default_rng(0).normal(0, 0.1, 200)
    rl.Counts.from_transitions(spec, zeros, [0, 1] * 100, noise + [0, 1] * 100, zeros)
    with pytest.raises(ValueError, match=r"Row 1 .* mean reward is [12]\.\d+\. Map"):
        rl.Counts.from_transitions(spec, zeros, [0, 1] * 100, noise + [0, 2] * 100, zeros)


def test_ends_and_time_outs():
    """One episode is 0, 1, end, and two are 0, 1, 1 until time runs out. State 1 pays 1."""
    spec = rl.Spec.create(3, 1, horizon=4, num_episodes=3)
    counts = rl.Counts.from_transitions(spec, [0, 1] * 3, [0] * 6, [0, 1] * 3, [1, 2, 1, 1, 1, 1])
    assert rl.pessimistic_plan(A.ucrl2(scale=0), counts, spec).q_values[0, 0, 0] == pytest.approx(
        19 / 9
    )


@pytest.mark.slow
def test_a_log_gives_the_counts_of_its_episodes():
    mdp = awkward_mdp()
    spec, policy = mdp.spec(40), A.offline().plan(None, None, mdp.spec(40), 0).policy
    paths = jax.vmap(lambda key: rl.rollout(key, mdp, policy))(
        jax.random.split(jax.random.key(0), 40)
    )
    paths = paths.replace(rewards=mdp.to_unit(paths.rewards))
    empty = rl.Counts.create(spec)
    expected, _ = jax.lax.scan(lambda counts, path: (counts.update(path), None), empty, paths)
    columns = (
        paths.states[:, :-1],
        paths.actions,
        paths.rewards,
        paths.states[:, 1:],
        np.tile(range(4), 40),
    )
    found = rl.Counts.from_transitions(spec, *map(np.ravel, columns))
    np.testing.assert_array_equal(found.dense(), expected.dense())
    np.testing.assert_allclose(found.total_rewards, expected.total_rewards, atol=1e-5)
    with pytest.raises(ValueError, match="needs its column of stages"):
        rl.Counts.from_transitions(spec, *map(np.ravel, columns[:4]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": [0, 6, 1]}, "Row 1 .* has 6 in states, .* from 0 to 5"),
        ({"actions": [0, 1, 0.5]}, "Row 2 .* has 0.5 in actions"),
        ({"next_states": [-1, 1, -1]}, "Row 0 .* has -1 in next_states.* In all, 2 rows do"),
        ({"rewards": [0, 0, 7]}, r"Row 2 .* the reward 7\. Map"),
        ({"rewards": [0, np.inf, 0]}, "Row 1 .* the reward inf"),
        ({"rewards": [0, None, 0]}, "Row 1 .* has no number in rewards"),
        ({"states": ["0", "0", ""]}, "Row 2 .* has no number in states"),
        ({"states": pd.Series([0, pd.NA, 1], dtype="Int64")}, "Row 1 .* has no number in states"),
        ({"states": np.ma.masked_equal([9, 0, 1], 9)}, "Row 0 .* has no number in states"),
        ({"actions": [0, 1]}, "Row 2 of the log has no entry in actions"),
        ({"stages": [0, 1, 20]}, "Row 2 .* has 20 in stages"),
        ({"next_states": [0, 5, 0]}, "Row 1 .* leads to state 5"),
        ({"states": [[0, 0, 1]]}, "states must be one column"),
        ({"rewards": None}, "rewards must be one column"),
        ({"terminated": [0, 2, 1]}, "Row 1 .* neither true nor false"),
    ],
)
def test_a_bad_log_is_refused_by_its_row(change, message):
    log = {
        "states": [0, 0, 1],
        "actions": [0, 1, 0],
        "rewards": [0, 0, 0],
        "next_states": [0, 1, 0],
    }
    with pytest.raises(ValueError, match=message):
        rl.Counts.from_transitions(rl.envs.river_swim().spec(1), **log | change)


def test_offline_plays_its_behavior_and_learns_from_the_log():
    mdp = rl.envs.garnet(5, 2, 2, 4)
    data = rl.sweep(
        rl.grid(A.offline, scale=[0, 1]), {"e": mdp}, seeds=32, num_episodes=2000, records=[2, 2000]
    ).squeeze()
    lost = (values_of(mdp) - values_of(mdp, np.full((4, 5, 2), 0.5)))[0, 0]
    np.testing.assert_allclose(data.regret[..., 1], 2000 * lost, 1e-5)
    assert data.simple_regret[0, :, 1].mean() < 0.01 < data.simple_regret[0, :, 0].mean()
    assert (data.simple_regret[1] <= data.error_bound[1]).all()


def test_a_behavior_that_is_not_allowed_is_refused():
    with pytest.raises(ValueError, match="behavior: The policy at stage 0, state 0"):
        rl.learner(A.offline(0), awkward_mdp(), budget=1)
    with pytest.raises(ValueError, match="behavior must be one action"):
        A.offline([[0.5, 0.5]])


@pytest.mark.slow
@pytest.mark.parametrize("name", oracles.SETS)
def test_the_worst_case_agrees_with_cvxpy(name):
    mdp, radii = awkward_mdp(), jnp.array([0, 0.15])
    found = jax.jit(jax.vmap(lambda x: rl.worst_case(mdp, oracles.SETS[name], x)))(radii)
    np.testing.assert_allclose(found.values[0], values_of(mdp), atol=1e-5)
    (transitions, rewards, available), ahead = staged(mdp), np.asarray(found.values[1, 1], float)
    for state, action in np.argwhere(available[0])[::2]:
        row, span = transitions[0, state, action], np.ptp(ahead)
        worst = (
            rewards[0, state, action]
            + row @ ahead
            - span * oracles.conjugate(name, -ahead, row, 0.15)
        )
        assert found.q_values[1, 0, state, action] == pytest.approx(worst, abs=1e-5 * span)


@pytest.mark.slow
def test_which_sets_let_mass_leave_the_support():
    """The row (0.6, 0.4, 0) leads to states that pay 1, 0.5 and -10."""
    rows = np.tile([0, 0.6, 0.4, 0], (4, 1, 1))
    mdp = rl.MDP.from_arrays(rows, [[0], [1], [0.5], [-10]], horizon=2)
    assert rl.worst_case(mdp, C.L1(), 0.2).value == pytest.approx(-0.3, abs=1e-6)
    assert rl.worst_case(mdp, Mixture(), 0.1).value == pytest.approx(0.9 * 0.8 - 1, abs=1e-6)
    for confidence in C.Bernstein(), C.ReverseKL():
        assert rl.worst_case(mdp, confidence, 0.2).value < 0
    for confidence in C.ForwardKL(), C.ChiSquared():
        assert rl.worst_case(mdp, confidence, 99.0).value == pytest.approx(0.5, abs=1e-5)


def test_a_linear_mdp_is_refused_before_its_rows_are_built():
    mdp = rl.MDP.from_factors(np.ones((2**14, 1)), np.full((1, 1, 2**14), 2**-14), [[1]], horizon=1)
    with pytest.raises(ValueError, match="the limit is"):
        rl.worst_case(mdp, C.L1(), 0.1)


def test_the_robust_policy_is_the_best_in_the_worst_case():
    mdp = rl.envs.river_swim()
    best, nominal = rl.worst_case(mdp, C.L1(), 0.5), rl.solve(mdp).policy
    assert rl.worst_case(mdp, C.L1(), 0.5, best.policy).value == pytest.approx(best.value)
    assert rl.worst_case(mdp, C.L1(), 0.5, nominal).value < 0.95 * best.value
    with pytest.raises(ValueError, match="radius must be at least 0"):
        rl.worst_case(mdp, C.L1(), -0.1)
