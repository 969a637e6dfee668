"""Gradients against finite differences, in float64 and with steps too small to change a draw."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from examples.tune_by_gradient import Softmax, mean_regret
from tests.support import keys


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def assert_slope(function, x):
    function, x, step = jax.jit(jax.value_and_grad(function)), jnp.float64(x), 1e-7
    slope = (function(x + step)[0] - function(x - step)[0]) / (2 * step)
    assert abs(slope) > 1e-4
    assert function(x)[1] == pytest.approx(float(slope), rel=1e-4)
    return float(function(x)[0])


def regret(agent, mdp, key=0, **options):
    key = jax.random.key(key) if isinstance(key, int) else key
    return rl.run(key, agent, mdp, **{"num_episodes": 30, "records": [1, 4, 30]} | options)


def test_the_gradient_of_runs_in_an_agents_number():
    def total(x):
        agent, mdp = Softmax(x, 0.2), rl.envs.river_swim(3, 4)
        return jax.vmap(lambda key: regret(agent, mdp, key).regret)(keys(3)).sum()

    assert_slope(total, 0.5)


def bandit():
    """One step, in which the actions pay 0.25 and 0.75, and a third is unavailable."""
    options = {"available": np.array([[1, 1, 0], [1, 1, 1]], bool), "horizon": 1, "initial": 0}
    return rl.MDP.from_arrays(np.full((2, 3, 2), 0.5), [[0.25, 0.75, 1]] * 2, **options)


def test_a_chance_of_zero_has_a_slope():
    first = jnp.zeros((1, 2, 3)).at[..., 0].set(1)
    slopes = jax.grad(lambda policy: rl.evaluate(bandit(), policy).value)(first)
    assert slopes[0, 0].tolist() == [0.25, 0.75, 0]


@pytest.mark.slow
def test_an_unavailable_action_leaves_a_runs_gradient_a_number():
    def last(epsilon):
        found = regret(rl.agents.epsilon_greedy(epsilon), bandit(), records=[29, 30]).regret
        return found[1] - found[0]

    assert jax.grad(last)(0.9) == pytest.approx(0.5 / 2)  # half of the exploring picks the worse


def resumed(x):
    agent, mdp = Softmax(x, 0.2), rl.envs.river_swim(3, 4)
    first = regret(agent, mdp, num_episodes=4, records=[1, 4], budget=30)
    return regret(agent, mdp, resume=first).regret[-1]


def constrained(x):
    return regret(Softmax(x, 0.2), rl.envs.streaming_queue(3, 4, 1.0)).net_violation[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: regret(rl.Epochs(Softmax(x, 0.2)), rl.envs.river_swim(3, 4)).regret[-1],
        lambda x: regret(rl.agents.epsilon_greedy(x), rl.envs.river_swim(3, 4)).regret[-1],
        lambda x: regret(rl.agents.psrl(), rl.envs.river_swim(3, 4, on=x)).regret[-1],
        lambda x: regret(rl.agents.kl_ucrl(), rl.envs.river_swim(3, 4, on=x)).regret[-1],
        resumed,
        constrained,
    ],
    ids=["epochs", "epsilon", "psrl", "kl_ucrl", "resumed", "constrained"],
)
def test_the_gradient_of_other_runs(function):
    assert assert_slope(function, 0.45) == pytest.approx(float(function(jnp.float64(0.45))))


@pytest.mark.slow
def test_the_examples_gradient_leads_to_less_regret():
    regret_and_slope = jax.jit(jax.value_and_grad(mean_regret))
    before, slope = regret_and_slope(jnp.log(4.0), jax.random.key(0))
    assert regret_and_slope(jnp.log(4.0) - jnp.sign(slope), jax.random.key(0))[0] < 0.8 * before


@pytest.mark.parametrize("classes", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_the_gradient_of_gains_and_biases(classes):
    rng = np.random.default_rng(0)
    logits, directions = rng.normal(size=(2, 5, 2, 5))
    if classes == 2:  # State 0 leads to both {1, 2} and {3, 4}.
        logits[1:3, :, [0, 3, 4]] = logits[3:, :, :3] = -np.inf
    rewards, preferences, weights = rng.random((3, 5, 2))

    def score(x):
        transitions = jax.nn.softmax(logits + x * directions)
        mdp = rl.MDP.from_arrays(transitions, x * rewards, horizon=1, reward_range=(0, 1))
        found = rl.evaluate(mdp.continuing(), jax.nn.softmax(x * preferences))
        return found.value + weights[:, 0] @ found.gains + weights[:, 1] @ found.bias

    assert_slope(score, 0.7)
