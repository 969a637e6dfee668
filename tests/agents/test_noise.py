"""Gaussian noise that leaves the rewards' range."""

import warnings

import numpy as np
import pytest

import jaxopt_rl as rl
from tests.support import UNCONSTRAINED

A = rl.agents


def two_routes(noise=0.2, reward_range=(0, 1)):
    """They pay 1 + 0.5 and 0.73 + 0.73. Clipped to [0, 1], the first would seem the worse."""
    next_states, rewards = (
        [[1, 2], [3, 3], [3, 3], [3, 3]],
        [[1, 0.73], [0.5] * 2, [0.73] * 2, [0] * 2],
    )
    options = {"reward_noise": noise, "reward_range": reward_range}
    return rl.MDP.from_arrays(next_states, rewards, horizon=2, **options)


@pytest.mark.parametrize("make", [A.psrl, A.opsrl])
def test_a_beta_prior_warns_only_if_noise_can_leave_the_range(make):
    with pytest.warns(UserWarning, match='clips them.*reward_prior="normal_gamma"'):
        rl.learner(make(), two_routes(), budget=1)
    with warnings.catch_warnings(action="error"):
        rl.learner(make(), two_routes(reward_range=(-1, 2)), budget=1)
        rl.learner(make(), two_routes("bernoulli"), budget=1)
        rl.learner(make(known_rewards=True), two_routes(), budget=1)
        rl.learner(make(reward_prior="normal_gamma"), two_routes(), budget=1)


def unbiased(name):
    if name in ("psrl", "opsrl"):
        return getattr(A, name)(reward_prior="normal_gamma")
    options = {"eleanor": {"starts": 4, "steps": 2}, "ucb_q": {"bonus": "simplified"}}
    return (
        A.epsilon_greedy()
        if name == "epsilon_greedy"
        else getattr(A, name)(**options.get(name, {}))
    )


IGNORE_REWARDS = {"rf_ucrl", "rf_express", "offline"}
OTHERS = sorted(set(UNCONSTRAINED) - {"opsrl", "optimistic", "neural_lsvi_ucb"} - IGNORE_REWARDS)


@pytest.mark.parametrize(
    "name", ["opsrl", *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)]
)
def test_every_agent_comes_to_prefer_the_better_route(name):
    """The worse one costs 0.04 an episode. A clipped agent takes it in over 99% of late ones."""
    data = rl.sweep(
        {name: unbiased(name)}, {"e": two_routes()}, seeds=16, num_episodes=100_000, records=2
    )
    assert np.diff(data.regret.mean("seed").squeeze()) / 50_000 / 0.04 < 0.4
