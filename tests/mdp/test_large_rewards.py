"""Rewards whose sums float32 cannot hold are refused, however the MDP gets them."""

import jax
import numpy as np
import pytest

import jaxopt_rl as rl

STAY = np.ones((1, 2, 1))


def bandit(rewards=(0, 1), **options):
    return rl.MDP.from_arrays(STAY, [rewards], horizon=20, **options)


def table(path, size):
    path.write_text(f"s,a,s_next,p,r\n0,0,0,1,0\n0,1,0,1,{size}\n")
    return rl.load_mdp(path, horizon=20)


def saved(path, size):
    with jax.enable_x64():
        rl.save_mdp(path, bandit((0, size)))
    return rl.load_mdp(path)


WAYS = {
    "rewards": lambda x, _: bandit((0, x)),
    "span": lambda x, _: bandit((-x, x)),
    "constant": lambda x, _: bandit((x, x)),
    "costs": lambda x, _: bandit((0, x), costs=True),
    "range": lambda x, _: bandit(reward_range=(-x, x)),
    "noise": lambda x, _: bandit((0, 1e25), reward_noise=x / 7),
    "terminal": lambda x, _: bandit((0, x), terminal_rewards=[x]),
    "pairs": lambda x, _: rl.MDP.from_pairs([0, 0], [0, 1], STAY[0], [0, x], horizon=20),
    "factors": lambda x, _: rl.MDP.from_factors([[1]], np.ones((2, 1, 1)), [[0], [x]], horizon=20),
    "gymnasium": lambda x, _: rl.from_gymnasium([[[(1, 0, x, True)]]], horizon=20, initial=0),
    "environment": lambda x, _: rl.envs.river_swim(large_reward=x),
    "table": lambda x, folder: table(folder / "model.csv", x),
    "saved": lambda x, folder: saved(folder / "model.npz", x),
    "new rewards": lambda x, _: bandit().replace(rewards=[[0, x]]),
    "new range": lambda x, _: bandit().replace(reward_range=(-x, x)),
    "new noise": lambda x, _: bandit((0, 1e25)).replace(reward_noise=x / 7),
    "new deviation": lambda x, _: bandit((0, 1e25), reward_noise=1).replace(reward_std=x / 7),
    "new mask": lambda x, _: (
        bandit().replace(available=[[1, 0]], rewards=[[0, x]]).replace(available=None)
    ),
    "stack": lambda x, _: rl.stack_mdps([bandit()] * 2).replace(
        rewards=np.array([[[0, 1]], [[0, x]]])
    ),
}


@pytest.mark.parametrize("size", [1e37, 3e38])
@pytest.mark.parametrize("way", WAYS)
def test_sums_that_overflow_are_refused(way, size, tmp_path):
    with pytest.raises(ValueError, match=r"overflow float32.*Divide"):
        WAYS[way](size, tmp_path)


def test_sums_that_only_the_longest_runs_overflow_earn_a_notice():
    with pytest.warns(UserWarning, match=r"overflow float32 after 3.4e\+08 steps"):
        assert rl.solve(bandit((0, 1e30))).value == pytest.approx(2e31)


def test_the_largest_quiet_rewards_have_a_finite_regret_in_the_longest_run():
    size, agent = 1.5e29, rl.agents.epsilon_greedy(epsilon=1.0)
    regret = rl.run(jax.random.key(0), agent, bandit((0, size)), num_episodes=10).regret[-1]
    assert regret == pytest.approx(10 * 20 * size / 2, rel=1e-5)
    assert np.isfinite(np.float32(size) * np.float32(2**31))
    with pytest.warns(UserWarning, match="overflow"):
        bandit((0, 1.1 * size))


def test_float64_holds_them():
    with jax.enable_x64():
        assert rl.solve(bandit((0, 3e38))).value == pytest.approx(6e39)


@pytest.mark.parametrize(
    "options",
    [
        {"rewards": (1e8, 1e8), "reward_range": (1e8, 1e8 + 1)},
        {"rewards": (0, 0), "reward_range": (0, 1e-40)},
        {"reward_noise": 1e20},
    ],
)
def test_a_range_too_narrow_to_divide_by_is_refused(options):
    with pytest.raises(ValueError, match="wider reward_range"):
        bandit(**options)
