"""Gymnasium's models, against known values and against its own simulator."""

import sys
from types import SimpleNamespace

import gymnasium as gym
import jax
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.files.gym import gymnasium


def newest(name):
    return max(id for id in gym.registry if id.startswith(f"{name}-v"))


@pytest.mark.parametrize(
    ("name", "horizon", "num_states", "value"),
    [("FrozenLake", None, 16, 0.7441903), ("Taxi", 50, 501, 7.93), ("CliffWalking", 20, 49, -13)],
)
def test_known_values(name, horizon, num_states, value):
    mdp = gymnasium(id=newest(name), horizon=horizon)
    assert (mdp.num_states, mdp.horizon) == (num_states, horizon or 100)
    assert rl.solve(mdp).value == pytest.approx(value, rel=2e-6)


def test_the_optimal_policy_earns_its_value_in_gymnasium():
    env = gym.make(newest("Taxi"))
    solution = rl.solve(rl.from_gymnasium(env, horizon=50))
    policy, values = np.asarray(solution.policy), np.asarray(solution.values)
    for seed in range(10):
        state, _ = env.reset(seed=seed)
        owed, stage, done = values[0, state], 0, False
        while not done:
            state, reward, done, _, _ = env.step(int(policy[stage, state]))
            owed, stage = owed - reward, stage + 1
        assert owed == 0


def test_rewards_depend_on_the_next_state():
    mdp = gymnasium(id="FrozenLake-v1")
    keys = jax.random.split(jax.random.key(0), 100)
    states, rewards = jax.jit(jax.vmap(lambda key: mdp.step(key, 0, 14, 2)))(keys)
    assert set(states.tolist()) == {10, 14, 15}
    np.testing.assert_array_equal(rewards, np.asarray(states) == 15)


def test_options_reach_the_environment():
    mdp = gymnasium(id="FrozenLake-v1", is_slippery=False, max_episode_steps=1, initial=14)
    assert (mdp.horizon, rl.solve(mdp).value) == (1, 1)


def test_a_users_own_outcome_lists():
    # The same successor twice, once with termination: only the other half goes on earning.
    env = SimpleNamespace(P={5: {1: [(0.5, 5, 2, True), (0.5, 5, 4, False)]}})
    mdp = rl.from_gymnasium(env, horizon=2, initial=5)
    assert (mdp.state_names, mdp.action_names) == (("5", "end"), ("1",))
    assert rl.solve(mdp).value == 3 + 0.5 * 3


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ([[[(1.0, 3, 0, False)]]], "leads to the state 3"),
        ([[[(1.0, 0, 0)]]], "must be a list of"),
        ([[[(1.0, 0, np.nan, False)]]], "NaN"),
    ],
)
def test_bad_outcome_lists(model, message):
    with pytest.raises(ValueError, match=message):
        rl.from_gymnasium(SimpleNamespace(P=model), horizon=2, initial=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"id": newest("CliffWalking")}, "no step limit"),
        ({"id": "CartPole-v1"}, "does not list its outcomes"),
        ({"id": "FrozenLak-v1"}, "FrozenLake"),
        ({"id": "FrozenLake-v1", "slippery": False}, "unexpected keyword argument 'slippery'"),
        ({"id": "FrozenLake-v1", "is_slippery": "False"}, "write true or false"),
        ({"id": newest("Taxi"), "fickle_passenger": True}, "fickle"),
    ],
)
def test_refusals_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        gymnasium(**options)


def test_a_wrapper_that_changes_rewards_is_not_silently_dropped():
    env = gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda reward: reward - 1)
    with pytest.raises(ValueError, match="TransformReward may change"):
        rl.from_gymnasium(env, horizon=5)


def test_without_gymnasium_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[gymnasium\]'"):
        gymnasium(id="FrozenLake-v1")
