"""An agent that is driven by hand, from a simulator or a log."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from examples.own_agent import RMax
from tests.agents.histories import random_episodes
from tests.support import awkward_mdp, values_of

A, KEY, from_steps = rl.agents, jax.random.key(0), rl.Trajectory.from_steps
AWKWARD, RIVER = awkward_mdp(), rl.envs.river_swim(6, 3)
SPEC = rl.Spec.create(3, 2, 2, 10, available=[[1, 1], [1, 1], [0, 1]])


def episode(mdp, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], random_episodes(mdp, 200))


@given(st.integers(0, 199))
def test_steps_give_the_trajectory_that_was_played(index):
    spec, path = AWKWARD.spec(1), episode(AWKWARD, index)
    steps = path.states, path.actions, path.rewards
    chex.assert_trees_all_equal(from_steps(spec, *(x.tolist() for x in steps)), path)
    chex.assert_trees_all_equal(jax.jit(from_steps)(spec, *steps), path)


def test_a_created_spec_plans_as_the_mdps_own():
    mdp, agent = RIVER, A.ucrl2(scale=0.1)
    plans = []
    for spec in mdp.spec(50), rl.Spec.create(6, 2, 3, 50):
        counts, update = rl.Counts.create(spec), jax.jit(rl.Counts.update)
        for path in (episode(mdp, index) for index in range(50)):
            counts = update(counts, from_steps(spec, path.states, path.actions, path.rewards))
        plans.append(jax.jit(agent.plan)(KEY, counts, spec, 50).q_values)
    np.testing.assert_allclose(*plans, atol=1e-6)


def test_an_episode_that_ends_early_rests_in_its_last_state_on_available_actions():
    spec = rl.Spec.create(3, 3, 5, 10, available=[[1, 1, 1], [1, 1, 1], [1, 0, 1]])
    path = from_steps(spec, [0, 2], [1], [1.0], pad_reward=0.25)
    assert path.states.tolist() == [0, 2, 2, 2, 2, 2]
    assert path.actions.tolist() == [1, 2, 0, 2, 0]
    assert path.rewards.tolist() == [1, 0.25, 0.25, 0.25, 0.25]
    traced = jax.jit(lambda *steps: from_steps(spec, *steps, pad_reward=0.25))
    chex.assert_trees_all_equal(traced([0, 2], [1], [1.0]), path)


def test_a_traced_step_that_cannot_happen_has_a_nan_reward():
    path = jax.jit(from_steps)(RIVER.spec(1), [0, 1, 5, 5], [1, 1, 1], [0.0, 0.0, 1.0])
    assert np.isnan(path.rewards).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_steps(SPEC, [0, 1], [0, 0], [0, 0]), "2 actions need 3 states"),
        (lambda: from_steps(SPEC, [1, 1, 1], [0, 0], [0, 0]), r"state 1.*Spec.create\(initial=\)"),
        (lambda: from_steps(SPEC, [0, 1], [0], [0]), "pass pad_reward"),
        (lambda: from_steps(SPEC, [0, 1, 3], [0, 0], [0, 0]), "states must be from 0 to 2"),
        (
            lambda: from_steps(SPEC, [0, 1, 2], [0, 0.5], [0, 0]),
            "actions must be one list of whole",
        ),
        (lambda: from_steps(SPEC, [0, 2, 2], [0, 0], [0, 0]), "stage 1, action 0 .* not available"),
        (lambda: from_steps(SPEC, [0, 1, 2], [0, 0], [0, 1.1]), r"in \[0, 1\].* 0 to 1.1"),
        (lambda: from_steps(SPEC, [0, 1, 2], [0, 0], [0, np.nan]), "NaN"),
        (
            lambda: from_steps(RIVER.spec(1), [0, 5, 5, 5], [1] * 3, [0] * 3),
            "cannot lead to state 5",
        ),
        (lambda: from_steps(RIVER, [0], [], []), "spec must be an rl.Spec"),
        (lambda: rl.Spec.create(0, 2, 2, 2), "num_states must be"),
        (lambda: rl.Spec.create(2, 2, 2, 2, rewards=np.full((2, 2), 2)), r"outside \[0, 1\]"),
        (lambda: rl.Spec.create(2, 2, 3, 2, rewards=np.ones((3, 2, 2))), "stationary=False"),
        (
            lambda: A.rlsvi(known_rewards=True).plan(KEY, rl.Counts.create(SPEC), SPEC, 0),
            "pass rewards= to Spec.create",
        ),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "name", [*(x for x in A.__all__ if x not in ("optimistic", "dope")), "a user's"]
)
def test_rewards_in_the_mdps_own_units_are_refused(name):
    agent, path = getattr(A, name, RMax)(), episode(AWKWARD, 0)
    with pytest.raises(ValueError, match=r"mdp\.to_unit"):
        agent.update(KEY, None, AWKWARD.spec(1), 0, path.replace(rewards=5 * path.rewards - 3))


def test_noise_may_leave_the_unit_interval_but_other_units_may_not():
    class Idle(rl.Agent):
        def update(self, key, state, spec, episode, trajectory):
            return state + 1

    mdp = rl.MDP.from_arrays(*RIVER.to_arrays(), horizon=20, reward_noise=0.4)
    spec, paths = mdp.spec(200), [episode(mdp, index) for index in range(200)]
    assert min(path.rewards.min() for path in paths) < -1
    assert sum(Idle().update(KEY, 0, spec, 0, path) for path in paths) == 200
    with pytest.raises(ValueError, match="to_unit"):
        Idle().update(KEY, 0, spec, 0, trajectory=paths[0].replace(rewards=paths[0].rewards - 1))


@pytest.mark.parametrize("agent", [A.ucbvi(), A.psrl(), A.ucbmq()], ids=["ucbvi", "psrl", "ucbmq"])
def test_next_states_passed_as_slots_are_refused(agent):
    states, spec = jnp.arange(4), RIVER.spec(1)
    path = rl.Trajectory(states, jnp.ones(3, int), jnp.zeros(3), states[1:])
    with pytest.raises(ValueError, match="from_steps"):
        agent.update(KEY, agent.init(KEY, spec), spec, 0, path)


def test_the_gradient_of_a_policys_value_is_its_occupancy_times_its_q_values():
    available = np.broadcast_to(AWKWARD.available, (4, 7, 3))
    policy = available / available.sum(-1, keepdims=True)
    gradient = jax.jit(jax.grad(lambda x: rl.evaluate(AWKWARD, x).value))(policy)
    q_values = np.where(available, jax.jit(rl.evaluate)(AWKWARD, policy).q_values, 0)
    states = jax.jit(rl.occupancy)(AWKWARD, policy).sum(-1, keepdims=True)
    np.testing.assert_allclose(gradient, states * q_values, atol=1e-5)


def test_backward_induction_evaluates_a_policy():
    spec = AWKWARD.spec(1)

    @jax.jit
    def evaluated(policy):
        def backup(mdp, next_values, stage):
            return mdp.rewards[stage] + mdp.dynamics.expect(next_values, stage)

        return rl.backward_induction(None, spec, backup, AWKWARD, policy=policy)

    weights = np.random.default_rng(0).random((4, 7, 3)) * np.asarray(spec.available)
    chances = weights / weights.sum(-1, keepdims=True)
    for policy, table in (chances, chances), (weights.argmax(-1), np.eye(3)[weights.argmax(-1)]):
        plan = evaluated(policy)
        values = (table * np.where(table > 0, plan.q_values, 0)).sum(-1)
        np.testing.assert_allclose(values, values_of(AWKWARD, policy)[:-1], atol=1e-5)
        np.testing.assert_allclose(plan.policy, policy)
    for broken in chances / 2, np.full((4, 7), -1):
        assert np.isnan(evaluated(broken).q_values[0, 1]).all()
