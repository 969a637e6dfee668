"""Against the real package, which `make test-gymnax` installs."""

import re
import warnings

import jax
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.support import ROOT, finish, python

with warnings.catch_warnings(action="ignore"):
    gymnax = pytest.importorskip("gymnax")

KEY = jax.random.key(0)
BOXES = {
    "MountainCar-v0": (([-1.2, -0.07], [0.6, 0.07], 4), (-1, 0)),
    "CartPole-v1": (([-2.4, -2, -0.21, -2], [2.4, 2, 0.21, 2], [1, 1, 4, 4]), (0, 1)),
}


def simulator(name, horizon):
    box, rewards = BOXES[name]
    options = {"features": rl.features.rbf(*box), "horizon": horizon, "reward_range": rewards}
    return rl.from_gymnax(*gymnax.make(name), **options)


@pytest.mark.parametrize("name", BOXES)
def test_an_episode_is_the_one_that_gymnax_plays(name):
    loop = rl.learner(rl.agents.epsilon_greedy(1), simulator(name, 80), budget=1)
    outcome = loop.step(KEY, loop.init(KEY), 0)[1]
    (observations, states), actions = outcome.trajectory.states, outcome.trajectory.actions
    (env, params), state, total = gymnax.make(name), jax.tree.map(lambda x: x[0], states), 0
    for stage, action in enumerate(actions):
        observation, state, reward, ended, *_ = env.step(KEY, state, action, params)
        total += reward
        assert outcome.trajectory.alive[stage + 1] != ended
        if ended:
            break
        np.testing.assert_allclose(observation, observations[stage + 1], atol=1e-5)
    assert outcome.returns == total and ended == (name == "CartPole-v1")


@pytest.mark.parametrize("engine", ["kernel", "xla"])
def test_the_pole_is_held_longer_than_by_chance(engine, tmp_path):
    agents = {"ucb": rl.agents.lsvi_ucb(scale=0.0003), "uniform": rl.agents.epsilon_greedy(1)}
    options = {"seeds": 8, "num_episodes": 60, "records": 2, "engine": engine, "out": tmp_path}
    data = rl.sweep(agents, {"pole": simulator("CartPole-v1", 100)}, **options)
    learned, uniform = data.returns.diff("episode").mean("seed").values.ravel() / 30
    assert 18 < uniform < 27 and learned > 2 * uniform
    again = rl.sweep(agents, {"pole": simulator("CartPole-v1", 100)}, **options)
    np.testing.assert_array_equal(again.returns, data.returns)


def test_continuous_actions_are_refused():
    with pytest.raises(ValueError, match="continuous actions"):
        rl.from_gymnax(*gymnax.make("Pendulum-v1"), features=abs, horizon=1, reward_range=(0, 1))


def test_the_example(tmp_path):
    printed = finish(python(ROOT / "examples" / "gymnax_mountain_car.py", cwd=tmp_path))
    learned, uniform = map(float, re.findall(r"(\d+\.\d) steps", printed))
    assert learned < 190 and uniform == 200 and (tmp_path / "mountain_car.png").exists()
