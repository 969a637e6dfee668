"""The contract of a simulator, the built-in ones, features, and grids."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from flax import struct
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from tests.simulators.wrapped import Exit

KEY = jax.random.key(0)


def test_every_way_to_give_the_sizes_makes_them_static():
    class Annotated(Exit):
        horizon: int = 3
        reward_range: tuple = struct.field(pytree_node=False, default=(-3, 0))

    class Derived(Exit):
        reward_range = [-3, 0]  # noqa: RUF012

        @property
        def horizon(self):
            return 3

    for simulator in Annotated(), Derived(), Exit(horizon=3, reward_range=(-3, 0)):
        assert jax.tree.leaves(simulator) == [-1, -3, 1]
        assert rl.learner(rl.agents.lsvi_ucb(), simulator, budget=1).spec.horizon == 3


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"reward_range": None}, "must set reward_range"),
        ({"reward_range": (1, 0)}, "low < high"),
        ({"horizon": 2.5}, "horizon must be a whole number"),
        ({"optimal_value": np.nan}, "optimal_value must be a finite"),
        ({"features": lambda self, state: jnp.ones((3, 1))}, r"\[D\] or \[A, D\]"),
        ({"step": lambda self, key, state, action: (state, 0.0)}, "one reward and one boolean"),
        ({"step": lambda self, key, state, action: (state, False, -1.0)}, "one boolean `done`"),
        ({"step": lambda self, key, state, action: ({"steps": 0.5}, 0, 0)}, "like that of reset"),
    ],
)
def test_a_broken_contract_is_refused(method, message):
    broken = type("Broken", (Exit,), {"reward_range": (-3, 0)} | method)
    with pytest.raises(ValueError, match=message):
        rl.learner(rl.agents.lsvi_ucb(), broken(), budget=1)


@pytest.mark.parametrize(
    "method",
    [
        {"features": lambda self, state: rl.features.rbf(0, self.size, 2)(0.0)},
        {"step": lambda self, key, state, action: (state, 0 if self.size else -1, False)},
        {"reward_range": property(lambda self: (self.leaving, 0))},
    ],
)
def test_a_field_that_must_be_static_is_explained(method):
    broken = type("Broken", (Exit,), {"reward_range": (-3, 0)} | method)
    with pytest.raises(TypeError, match="pytree_node=False"):
        rl.learner(rl.agents.lsvi_ucb(), broken(), budget=1)


def test_a_classes_optimal_value_does_not_follow_another_horizon():
    with pytest.raises(ValueError, match="is for a horizon of 20, not 40"):
        rl.learner(rl.agents.lsvi_ucb(), rl.envs.twin_rooms().replace(horizon=40), budget=1)
    assert rl.envs.twin_rooms(horizon=40).optimal_value is None


def test_the_horizon_replaces_a_time_limit_that_an_environment_counts_as_an_end():
    @struct.dataclass
    class Params:
        max_steps_in_episode: int = 3

    class Clock:
        def action_space(self, params):
            return types.SimpleNamespace(n=1)

        def reset_env(self, key, params):
            return 0.0, 0

        def step_env(self, key, time, action, params):
            return 0.0, time + 1, 1.0, time + 1 >= params.max_steps_in_episode, {}

    options = {"features": jnp.atleast_1d, "horizon": 5, "reward_range": (0, 1)}
    clock = rl.from_gymnax(Clock(), Params(), **options)
    assert rl.run(KEY, rl.agents.epsilon_greedy(1), clock, num_episodes=1).returns == 5


def test_what_needs_a_table_points_to_discretize():
    with pytest.raises(ValueError, match=r"rl\.discretize"):
        rl.solve(rl.envs.twin_rooms())
    with pytest.raises(ValueError, match=r"rl\.discretize"):
        rl.stack_mdps([rl.envs.twin_rooms()])


@given(st.floats(-1, 3), st.floats(-1, 3))
def test_features_against_numpy(x, y):
    inside = np.clip([x, y], 0, [2, 1])
    centers = np.stack(np.meshgrid(np.linspace(0, 2, 5), [0, 0.5, 1], indexing="ij"), -1)
    bumps = np.exp(-((centers - inside) ** 2).sum(-1) / (2 * 0.3**2)).ravel()
    found = rl.features.rbf(0, [2, 1], [5, 3])([x, y])
    np.testing.assert_allclose(found, bumps / np.linalg.norm(bumps), atol=1e-5)
    cell = np.minimum(np.float32(inside) * 2, [3, 1]).astype(int)
    np.testing.assert_array_equal(
        rl.features.bins(0, [2, 1], [4, 2])([x, y]), np.eye(8)[cell @ [2, 1]]
    )


@pytest.mark.parametrize("make", [rl.features.rbf, rl.features.bins])
def test_features_refuse_a_wrong_box_and_keep_a_nan(make):
    for box, message in (
        ((1, 0, 2), "below"),
        (([0, 0], [1] * 3, 2), "each axis"),
        ((0, 1, 0), "counts"),
    ):
        with pytest.raises(ValueError, match=message):
            make(*box)
    with pytest.raises(ValueError, match="has 1 axes"):
        make(0, 1, 2)([0.5, 0.5])
    assert np.isnan(make(0, 1, 2)(np.nan)).all()


@pytest.mark.slow
def test_the_rooms_value_is_that_of_a_fine_grid():
    """Moves and noise act on each axis alone. A grid of 1/400 falls short by under 0.001."""
    axes = np.linspace(0, 0.95, 381), np.linspace(0, 1, 401)

    def moved(points, shift):
        edges = np.r_[-np.inf, (points[1:] + points[:-1]) / 2, np.inf]
        return np.diff(scipy.stats.norm.cdf(edges[None], points[:, None] + shift, 0.01))

    rewards = np.maximum(1 - np.hypot(axes[0][:, None] - 0.8, axes[1][None] - 0.8) / 0.1, 0)
    moves = [
        (moved(axes[0], x), moved(axes[1], y))
        for x, y in ((0.1, 0), (-0.1, 0), (0, 0.1), (0, -0.1))
    ]
    values = np.zeros_like(rewards)
    for _ in range(20):
        values = rewards + np.max([x @ values @ y.T for x, y in moves], 0)
    assert values[40, 40] == pytest.approx(rl.envs.twin_rooms().optimal_value, abs=0.003)


@pytest.mark.slow
def test_steps_in_the_rooms():
    rooms, keys = rl.envs.twin_rooms(), jax.random.split(KEY, 4000)
    starts = jax.vmap(rooms.reset)(keys)
    assert np.unique(starts.round(3)).tolist() == pytest.approx([0.1, 1.1])
    assert (starts[:, 0] > 1).mean() == pytest.approx(0.5, abs=0.04)
    reached, rewards, _ = jax.vmap(rooms.step, (0, None, None))(keys, jnp.array([1.83, 0.76]), 2)
    np.testing.assert_allclose(
        [reached.mean(0), reached.std(0)], [[1.83, 0.86], [0.01] * 2], atol=1e-3
    )
    np.testing.assert_allclose(rewards, 0.5, atol=1e-5)
    assert rooms.step(KEY, jnp.array([0.94, 0.5]), 1)[0][0] == np.float32(0.95)  # the wall


@pytest.mark.slow
@given(st.floats(-1.2, 0.49), st.floats(-0.07, 0.07), st.integers(0, 2))
def test_the_car_against_plain_python(place, speed, action):
    found, reward, done = jax.jit(rl.envs.mountain_car().step)(
        KEY, jnp.array([place, speed]), action
    )
    for _ in range(5):
        if place < 0.5:
            speed = np.clip(speed + 0.001 * (action - 1) - 0.0025 * np.cos(3 * place), -0.07, 0.07)
            place = np.clip(place + speed, -1.2, 0.5)
            speed *= place > -1.2
    np.testing.assert_allclose(found, [place, speed], atol=1e-5)
    assert reward == done == (place >= 0.5)


class Line(rl.Simulator):
    """Action 1 moves right by half a cell, and 0 stays. A step costs 1 until it is past 1."""

    horizon, num_actions, reward_range = 50, 2, (-1, -1)

    def reset(self, key):
        return 0.1

    def step(self, key, state, action):
        return state + 0.125 * action, -1, state + 0.125 * action > 1

    def features(self, state):
        return jnp.array([state])


@pytest.mark.slow
def test_a_grid_by_hand():
    mdp = rl.discretize(Line(), 0, 1, 4, samples=4096)
    transitions, rewards = mdp.to_arrays()
    np.testing.assert_allclose(transitions[:4, 1], (np.eye(5) + np.eye(5, k=1))[:4] / 2, atol=0.03)
    assert mdp.terminal.tolist() == [False] * 4 + [True] and (rewards[:4] == -1).all()
    np.testing.assert_allclose(mdp.features[:, 0], [0.125, 0.375, 0.625, 0.875, 0])
    assert rl.solve(mdp).value == pytest.approx(-8, abs=0.2)  # two steps in each cell
    with pytest.raises(ValueError, match="points of 1 floats"):
        rl.discretize(Exit(reward_range=(-3, 0)), 0, 1, 4)
