"""Gymnasium's models, against known values and against its own simulator."""

import runpy
import sys
from types import SimpleNamespace

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.utils.env_checker import check_env

import jaxopt_rl as rl
from jaxopt_rl.cli import names
from jaxopt_rl.files.gym import gymnasium
from tests.mdp.reference import MASK, PAID, START, P
from tests.support import ROOT, awkward_mdp, values_of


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


def test_a_bare_table():
    table = {0: {0: [(0.5, 0, 2, False), (0.5, -1, 4, True)], 1: [(1.0, 0, -np.inf, False)]}}
    assert rl.solve(rl.from_gymnasium(table, horizon=2, initial=0)).value == 3 + 0.5 * 3
    with pytest.raises(ValueError, match="pass initial"):
        rl.from_gymnasium(table, horizon=2)


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

    @property
    def P(self):
        rows = self.unwrapped.P.items()
        return {s: {a: [(p, t, 2 * r, d) for p, t, r, d in row[a]] for a in row} for s, row in rows}


def test_a_table_held_by_a_wrapper():
    env = gym.wrappers.RecordEpisodeStatistics(Doubled(gym.make("FrozenLake-v1")))
    assert rl.solve(rl.from_gymnasium(env)).value == pytest.approx(2 * 0.7441903, rel=2e-6)
    stale = gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda reward: reward - 1)
    stale.P = stale.unwrapped.P
    with pytest.raises(ValueError, match="TransformReward may change"):
        rl.from_gymnasium(stale)
    relabelled = gym.Wrapper(gym.make("FrozenLake-v1"))
    relabelled.P, relabelled.observation_space = Doubled(relabelled).P, gym.spaces.Discrete(17)
    with pytest.raises(ValueError, match="pass initial"):
        rl.from_gymnasium(relabelled)


def test_a_horizon_beyond_the_time_limit_earns_a_notice():
    with pytest.warns(UserWarning, match="101 is beyond the environment's time limit of 100"):
        assert gymnasium(id="FrozenLake-v1", horizon=101).horizon == 101
    with pytest.warns(UserWarning, match="time limit of 7"):
        rl.from_gymnasium(gym.wrappers.TimeLimit(FrozenLakeEnv(), 7), horizon=8)
    assert rl.from_gymnasium(gym.make("FrozenLake-v1").unwrapped, horizon=101).horizon == 101


def test_a_list_is_one_value_where_gymnasium_takes_a_list():
    def values(options):
        text = f"gymnasium:id=FrozenLake-v1,is_slippery=false,{options}"
        built = names.environments([text], {"horizon": 2})
        return {label.split("false,")[1]: rl.solve(mdp).value for label, mdp in built.items()}

    assert values('desc=["SF","HG"]') == {'desc="(SF HG)"': 1}
    assert values('desc=[["SF","HG"],["SH","HG"]]') == {'desc="(SF HG)"': 1, 'desc="(SH HG)"': 0}
    assert list(values('desc=["SF","HG"],reward_schedule=[5,0,-1]').values()) == [4]


EXPORTED = {
    "river": rl.envs.river_swim,
    "one step": lambda: rl.envs.river_swim(horizon=1),
    "awkward": awkward_mdp,
    "factored": lambda: rl.envs.linear_mdp(5, 2, 3, 4),
    "masked": lambda: rl.MDP.from_arrays(P, PAID, horizon=4, available=MASK, initial=START),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTED)
def test_an_exported_mdp_passes_the_checker_and_comes_back(name):
    mdp = EXPORTED[name]()
    env = rl.to_gymnasium(mdp)
    check_env(env)
    expected = pytest.approx(np.asarray(mdp.initial) @ values_of(mdp)[0], rel=1e-5)
    assert rl.solve(rl.from_gymnasium(gym.make(env.spec))).value == expected
    assert hasattr(env, "P") == mdp.stationary
    if mdp.stationary:
        listed = rl.from_gymnasium(env.P, horizon=mdp.horizon, initial=env.initial_state_distrib)
        assert rl.solve(listed).value == expected


@pytest.mark.parametrize(
    ("options", "steps", "flags"),
    [
        ({"render_mode": None}, 3, (True, False)),
        ({"max_episode_steps": 2}, 2, (False, True)),
        ({"max_episode_steps": 5}, 3, (True, False)),
        ({"max_episode_steps": -1}, 3, (True, False)),
    ],
)
def test_an_environment_made_from_the_spec_ends_in_one_way(options, steps, flags):
    made = gym.make(rl.to_gymnasium(rl.envs.river_swim(horizon=3)).spec, **options)
    for env in made, gym.make(made.spec):
        env.reset(seed=0)
        assert [env.step(0)[2:4] for _ in range(steps)] == [(False, False)] * (steps - 1) + [flags]
        assert rl.from_gymnasium(env).horizon == steps


def test_the_spec_makes_vector_environments_but_no_pictures():
    spec = rl.to_gymnasium(rl.envs.river_swim(horizon=1)).spec
    envs = gym.make_vec(spec, 2, render_mode=None)
    envs.reset(seed=0)
    assert np.array(envs.step([0, 0])[2:4]).tolist() == [[True, True], [False, False]]
    assert spec.max_episode_steps == 1
    with pytest.raises(ValueError, match="render_mode is None, not 'human'"):
        gym.make(spec, render_mode="human")


def test_episodes_in_the_exported_environment_earn_the_policys_value():
    mdp, returns = awkward_mdp(), np.zeros(1500)
    env, policy = rl.to_gymnasium(mdp), np.asarray(rl.solve(mdp).policy)
    env.reset(seed=0)
    for episode in range(len(returns)):
        (state, info), done = env.reset(), False
        while not done:
            np.testing.assert_array_equal(info["action_mask"], np.asarray(mdp.available)[state])
            state, reward, done, _, info = env.step(policy[info["stage"], state])
            returns[episode] += reward
    error = 4 * returns.std() / len(returns) ** 0.5  # four standard errors
    assert returns.mean() == pytest.approx(np.asarray(mdp.initial) @ values_of(mdp)[0], abs=error)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset()
    with pytest.raises(ValueError, match="The actions are 0 to 2"):
        env.step(3)


@pytest.mark.slow
def test_an_outside_agent_learns(capsys):
    runpy.run_path(str(ROOT / "examples" / "outside_agent.py"))
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert 0 <= last < first / 4


def test_numbers_in_strings_keep_the_order_of_numbers():
    model = {str(s): {str(a): [(1, str(s), s + a, False)] for a in range(11)} for s in range(12)}
    mdp = rl.from_gymnasium(model, horizon=1, initial=np.eye(12)[2])
    solution = rl.solve(mdp)
    assert (solution.value, solution.policy[0, 2]) == (12, 10)
