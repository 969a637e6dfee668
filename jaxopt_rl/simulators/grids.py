"""A simulator as a finite MDP, in which every agent runs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rl.core import checks
from jaxopt_rl.features import Box
from jaxopt_rl.mdp.build.outcomes import END, Outcomes
from jaxopt_rl.mdp.limits import check_outcomes
from jaxopt_rl.mdp.model import MDP, from_outcomes
from jaxopt_rl.simulators.base import Simulator, check_simulator

_STARTS = 4096  # draws from which the start distribution is estimated


def discretize(simulator: Simulator, low: Any, high: Any, counts: Any, samples: int = 64) -> MDP:
    """An MDP on a grid, for a simulator whose state is a point in a box.

    Each row is estimated by steps from points drawn uniformly in its cell, always with the same
    key. An agent's regret there is exact for that MDP, which only approximates the simulator.

    Args:
        simulator: an `rl.Simulator`.
        low: the box's lower corner: a number for each axis, or one for all.
        high: its upper corner. A point outside the box counts as in the nearest cell.
        counts: the cells along each axis. They are numbered as `rl.features.bins` numbers them.
        samples: steps for each cell and action.

    Returns:
        An MDP with the simulator's features at the cells' centers. If episodes can end, it has one
        more state, "end".

    Example:
        >>> rl.discretize(rl.envs.twin_rooms(), low=0, high=[2, 1], counts=[20, 10]).num_states
        200
    """
    if not isinstance(simulator, Simulator):
        raise ValueError(f"discretize takes an rl.Simulator, not {type(simulator).__name__}.")
    spec, box = check_simulator(simulator).spec(1), Box.checked(low, high, counts)
    like, axes = spec.state_shapes, len(box.counts)
    is_point = getattr(like, "shape", None) in ((axes,), (axes,)[: axes - 1])
    if not (is_point and jnp.issubdtype(like.dtype, jnp.floating)):
        raise ValueError(
            f"discretize needs states that are points of {axes} floats, one for each entry of "
            f"counts, not {like}."
        )
    shape = math.prod(box.counts), simulator.num_actions, checks.integer("samples", samples)
    check_outcomes("The samples", math.prod(shape))
    corners = np.indices(box.counts).reshape(axes, -1).T

    def point(place: Array) -> Array:
        width = np.subtract(box.high, box.low) / box.counts
        return (np.array(box.low) + place * width).astype(like.dtype).reshape(like.shape)

    def sample(key: Array, corner: Array, action: Array) -> tuple[Array, Array, Array]:
        place, noise = jax.random.split(key)
        start = point(corner + jax.random.uniform(place, (axes,)))
        reached, reward, done = simulator.step(noise, start, action)
        sound = jnp.logical_or(done, jnp.isfinite(reached).all())
        return jnp.where(done, END, box.cell(reached)), jnp.asarray(reward, float), sound

    states, actions, _ = np.indices(shape).reshape(3, -1)
    keys = jax.random.split(jax.random.key(0), len(states) + _STARTS)
    sampled = jax.jit(jax.vmap(sample))(keys[_STARTS:], corners[states], actions)
    reached, rewards, sound = map(np.asarray, sampled)
    if not sound.all():
        raise ValueError(
            f"A step from cell {states[sound.argmin()]} led to a state that is not finite."
        )
    starts = jax.jit(jax.vmap(lambda key: box.cell(simulator.reset(key))))(keys[:_STARTS])
    means = rewards.reshape(shape).mean(-1, dtype=float)
    return from_outcomes(
        Outcomes(shape[:2], (states, actions), reached, np.full(len(states), 1 / samples), means),
        horizon=simulator.horizon,
        initial=np.bincount(starts, minlength=shape[0]) / _STARTS,
        reward_range=spec.unit_range,
        features=jax.jit(jax.vmap(lambda corner: spec.features(point(corner + 0.5))))(corners),
    )
