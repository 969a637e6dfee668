"""Gaussian noise that leaves the rewards' range."""

import jax
import jax.numpy as jnp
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
def test_the_default_prior_flips_coins_only_without_gaussian_noise(make):
    def state(mdp, **options):
        return make(**options).init(jax.random.key(0), mdp.spec(1))

    assert state(two_routes()).squares is not None
    assert state(two_routes("bernoulli")).squares is None
    assert state(two_routes(), reward_prior="beta").squares is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent", [A.ucbvi("simplified"), A.greedy_ucbvi(), A.ucb_q()], ids=lambda x: type(x).__name__
)
def test_the_simplified_bonus_grows_with_the_noise(agent):
    """After 16 visits at the last stage it is `2 deviation/4 + 1/16`, and 1/4 + 1/16 at least."""
    margin = 15**0.5 / 4 if isinstance(agent, type(A.ucb_q())) else 0
    for deviation, expected in (0.1, 0.3125), (2.0, 1.0625 + margin):
        spec, key = rl.Spec.create(1, 1, 1, 16, reward_std=deviation), jax.random.key(0)
        spec = spec.replace(reward_spread=jnp.float32(max(deviation, 0.5)))  # as in an MDP
        state, path = agent.init(key, spec), rl.Trajectory.from_steps(spec, [0, 0], [0], [0.5])
        update = jax.jit(agent.update)
        for episode in range(16):
            state = update(key, state, spec, episode, path)
        bonus = rl.bonuses(agent, state, spec, agent.plan(key, state, spec, 16))
        assert bonus.item() == pytest.approx(expected)


def test_ucbmq_learns_under_heavy_noise():
    """Uniform play loses 30,000. With a bonus that ignores the noise, ucbmq loses about 6,000."""
    arms = rl.MDP.from_arrays([[0, 0, 0]], [[0.2, 0.5, 0.8]], horizon=5, reward_noise=2.0)
    data = rl.sweep({"a": A.ucbmq()}, {"e": arms}, seeds=32, num_episodes=20_000, records=1)
    assert data.regret.mean() < 1500


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ucb_q", "ucbmq", "greedy_ucbvi", "randql"])
def test_unlucky_rewards_do_not_rule_the_better_arm_out(name):
    """A run that has given it up loses 4,000 in the second half. Under 1% may."""
    arms = rl.MDP.from_arrays([[0, 0]], [[0.3, 0.7]], horizon=1, reward_noise=2.0)
    data = rl.sweep(
        {name: getattr(A, name)()}, {"e": arms}, seeds=256, num_episodes=20_000, records=2
    )
    assert (data.regret.diff("episode") > 2000).mean() < 0.01


IGNORE_REWARDS = {"rf_ucrl", "rf_express", "offline"}
OTHERS = sorted(set(UNCONSTRAINED) - {"opsrl", "optimistic", "neural_lsvi_ucb"} - IGNORE_REWARDS)


@pytest.mark.parametrize(
    "name", ["opsrl", *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)]
)
def test_every_agent_comes_to_prefer_the_better_route(name):
    """The worse one costs 0.04 an episode. A clipped agent takes it in over 99% of late ones."""
    agent = getattr(A, name)(**{"starts": 4, "steps": 2} if name == "eleanor" else {})
    data = rl.sweep({name: agent}, {"e": two_routes()}, seeds=16, num_episodes=100_000, records=2)
    assert np.diff(data.regret.mean("seed").squeeze()) / 50_000 / 0.04 < 0.4
