"""Simulators whose state is a point in the plane."""

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxopt_rl.core import checks, threefry
from jaxopt_rl.features import rbf
from jaxopt_rl.mdp.limits import check_horizon
from jaxopt_rl.simulators.base import Simulator

_MOVES = (-0.1, 0), (0.1, 0), (0, 0.1), (0, -0.1)
_HELD = 5  # steps of the car for each action


class TwinRooms(Simulator):
    resolution: int = struct.field(pytree_node=False)

    horizon, num_actions, reward_range, optimal_value = 20, 4, (0.0, 1.0), 2.926

    def reset(self, key: Array) -> Array:
        return jnp.array([0.1 + (threefry.uniform(key, ()) < 0.5), 0.1])

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array, bool]:
        room = (state[0] > 1).astype(float)
        distance = jnp.sqrt(((state - jnp.array([0.8 + room, 0.8])) ** 2).sum())
        moved = state + jnp.array(_MOVES)[action] + 0.01 * threefry.normal(key, (2,))
        walls = jnp.array([1.05 * room, 0]), jnp.array([0.95 + 1.05 * room, 1])
        return jnp.clip(moved, *walls), jnp.maximum(1 - distance / 0.1, 0), False

    def features(self, state: Array) -> Array:
        return rbf(0, (2, 1), (2 * self.resolution, self.resolution))(state)


class MountainCar(Simulator):
    resolution: int = struct.field(pytree_node=False)

    num_actions, reward_range = 3, (0.0, 1.0)

    def reset(self, key: Array) -> Array:
        return jnp.array([-0.6 + 0.2 * threefry.uniform(key, ()), 0])

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array, Array]:
        def roll(_: Array, car: Array) -> Array:
            speed = car[1] + 0.001 * (action - 1) - 0.0025 * jnp.cos(3 * car[0])
            speed = jnp.clip(speed, -0.07, 0.07)
            place = jnp.clip(car[0] + speed, -1.2, 0.5)
            moved = jnp.array([place, jnp.where(place <= -1.2, 0, speed)])
            return jnp.where(car[0] >= 0.5, car, moved)

        car = lax.fori_loop(0, _HELD, roll, state)
        return car, (car[0] >= 0.5).astype(float), car[0] >= 0.5

    def features(self, state: Array) -> Array:
        return rbf((-1.2, -0.07), (0.5, 0.07), self.resolution)(state)


def twin_rooms(resolution: int = 7, horizon: int = 20) -> Simulator:
    """Two equal rooms with no door, as in rlberry. An episode starts in either.

    The rooms are [0, 0.95] x [0, 1] and [1.05, 2] x [0, 1]. Four actions move by 0.1, with Gaussian
    noise of deviation 0.01. A state pays `max(0, 1 - distance/0.1)` from its room's goal, which is
    0.7 from the start on each axis. The MDP is not linear in the features.

    Args:
        resolution: Gaussian features lie on a grid of twice this by this, so D is 98 by default.
        horizon: the number of steps in an episode.

    Returns:
        A simulator. At a horizon of 20, its `optimal_value` is 2.926, from fine grids.
    """
    horizon, resolution = check_horizon(horizon), checks.integer("resolution", resolution)
    rooms = TwinRooms(resolution)
    return rooms if horizon == rooms.horizon else rooms.replace(horizon=horizon, optimal_value=None)


def mountain_car(resolution: int = 6, horizon: int = 40) -> Simulator:
    """A car that must swing back before it can climb out of a valley. Getting out pays 1 and ends.

    The state is the place, in [-1.2, 0.5], and the speed, in [-0.07, 0.07]. The actions push left,
    not at all, or right, and each is held for 5 steps of the classic dynamics.

    Args:
        resolution: Gaussian features lie on a square grid of this side, so D is 36 by default.
        horizon: the most actions in an episode.

    Returns:
        A simulator with no `optimal_value`.
    """
    return MountainCar(checks.integer("resolution", resolution), horizon=check_horizon(horizon))
