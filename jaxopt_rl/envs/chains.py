"""Chains, where reward comes only after a long run of the right actions."""

import math
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.engines.xla.meshes import on_any_mesh
from jaxopt_rl.envs.building import array_module, from_lists, generator, number
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.soundness import nan_unless


@on_any_mesh
def river_swim(
    num_states: int = 6,
    horizon: int | None = None,
    *,
    back: float = 0.05,
    on: float = 0.35,
    first_on: float = 0.6,
    last_back: float = 0.4,
    small_reward: float = 0.005,
    large_reward: float = 1.0,
    reward_noise: str | float | None = None,
) -> MDP:
    """RiverSwim: a sure trifle downstream, and a large reward against the current.

    Action 0 drifts one state left for certain. Action 1 swims right: it moves back, moves on, or
    else stays. After Strehl and Littman (2008).

    Args:
        num_states: the river's length S.
        horizon: by default ceil(10 S/3). It has to grow with the river: in 20 steps, the end of 25
            states is out of reach.
        back: a swimmer's chance of moving back from an inner state.
        on: that of moving on from an inner state.
        first_on: that of moving on from the first state.
        last_back: that of moving back from the last state.
        small_reward: what action 0 pays in the first state.
        large_reward: what action 1 pays in the last state.
        reward_noise: None, "bernoulli", or the standard deviation of Gaussian noise.

    Returns:
        An MDP that starts in state 0.

    Example:
        >>> round(float(rl.solve(rl.envs.river_swim()).value), 4)
        3.3973
    """
    num_states = checks.integer("num_states", num_states, 2)
    check_size("river_swim", num_states, 2, 3)
    given = {"back": back, "on": on, "first_on": first_on, "last_back": last_back}
    chances = _strokes(num_states, *(number(name, x, 0, 1) for name, x in given.items()))
    moves = np.arange(num_states)[:, None, None] + np.array([-1, 0, 1])
    small, large = number("small_reward", small_reward), number("large_reward", large_reward)
    first, last = np.zeros((2, num_states, 2))
    first[0, 0] = last[-1, 1] = 1
    xp = array_module(small, large)
    return from_lists(
        moves.clip(0, num_states - 1),
        chances,
        xp.where(first, small, xp.where(last, large, 0.0)),
        possible=_strokes(num_states, 0.25, 0.25, 0.25, 0.25) > 0,
        horizon=math.ceil(10 * num_states / 3) if horizon is None else horizon,
        reward_noise=reward_noise,
        action_names=("left", "right"),
    )


def _strokes(num_states: int, back: Any, on: Any, first_on: Any, last_back: Any) -> Any:
    """RiverSwim's chances [S, A, 3] of moving left, staying and moving right."""
    stay, xp = 1 - back - on, array_module(back, on, first_on, last_back)
    if checks.traced(stay):
        stay = nan_unless(stay >= -1e-6, stay)
    elif stay < -1e-9:
        raise ValueError(f"back + on must be at most 1, not {back + on:g}.")
    first, last = [0, 1 - first_on, first_on], [last_back, 1 - last_back, 0]
    # Adding `0 * stay` passes its NaN on to a river of two states, which has no inner row.
    rows = xp.array([first, [back, xp.where(stay < 0, 0, stay), on], last]) + 0 * stay
    swimming = rows[np.r_[0, np.ones(num_states - 2, int), 2]]
    return xp.stack([xp.broadcast_to(np.array([1.0, 0, 0]), swimming.shape), swimming], axis=1)


def deep_sea(size: int = 10, seed: int = 0, *, horizon: int | None = None) -> MDP:
    """Deep Sea (Osband et al.): of 2^size paths down a grid, one finds the treasure.

    Each step goes down a row, and left or right. Right costs 0.01/size, and in the bottom right
    cell also pays 1.

    Args:
        size: the number of rows and of columns.
        seed: fixes which action is right in each cell.
        horizon: by default `size`.

    Returns:
        An MDP that starts at the top left. State `row * size + column` is a cell, and the last
        state absorbs once the dive is over.
    """
    size = checks.integer("size", size)
    check_size("deep_sea", size, size, size, 2)
    rows, columns = np.divmod(np.arange(size**2 + 1)[:, None], size)
    right = generator(seed).integers(2, size=rows.shape) == np.arange(2)
    below = (rows + 1) * size + (columns + np.where(right, 1, -1)).clip(0, size - 1)
    rewards = np.where(right & (rows < size), -0.01 / size, 0)
    rewards[size**2 - 1] += right[size**2 - 1]
    successors = np.minimum(below, size**2)[..., None]
    return from_lists(successors, 1.0, rewards, horizon=size if horizon is None else horizon)


def combination_lock(horizon: int = 10, num_actions: int = 4, seed: int = 0) -> MDP:
    """A lock: one secret action at each stage stays on the chain, and the last pays 1.

    Any other pays a decoy of 0.1 and leads to the last state, which absorbs and pays nothing.

    Args:
        horizon: the number of secrets H.
        num_actions: A, so that one of A^H sequences opens the lock.
        seed: fixes the secrets.

    Returns:
        An MDP of H + 1 states, with V* = 1.
    """
    horizon = checks.integer("horizon", horizon)
    num_actions = checks.integer("num_actions", num_actions, 2)
    check_size("combination_lock", horizon, horizon + 1, num_actions)
    secret = generator(seed).integers(num_actions, size=(horizon + 1, 1)) == np.arange(num_actions)
    successors = np.where(secret, np.arange(horizon + 1)[:, None] + 1, horizon).clip(0, horizon)
    rewards = np.where(secret, 0.0, 0.1)
    rewards[horizon - 1, secret[horizon - 1]], rewards[horizon] = 1, 0
    return from_lists(successors[..., None], 1.0, rewards, horizon=horizon)


@on_any_mesh
def double_chain(num_states: int = 31, slip: float = 0.05, horizon: int = 20) -> MDP:
    """A line of states, with the start in the middle and the only reward at one end.

    The actions are left and right, and the ends hold. After Kaufmann et al. (2021), who explore it
    without rewards.

    Args:
        num_states: the line's length.
        slip: the chance that a move is reversed.
        horizon: the number of steps in an episode.

    Returns:
        An MDP whose last state pays 1 for each step taken from it.

    Example:
        >>> float(rl.solve(rl.envs.double_chain(5, slip=0, horizon=6)).value)
        4.0
    """
    num_states, slip = checks.integer("num_states", num_states, 2), number("slip", slip, 0, 1)
    check_size("double_chain", num_states, 2, 2)
    moves = np.clip(np.arange(num_states)[:, None, None] + np.array([-1, 1]), 0, num_states - 1)
    rewards = np.zeros((num_states, 2))
    rewards[-1] = 1
    chances = array_module(slip).array([[1 - slip, slip], [slip, 1 - slip]])
    options = {"horizon": horizon, "initial": num_states // 2, "action_names": ["left", "right"]}
    return from_lists(moves, chances, rewards, **options)


@on_any_mesh
def streaming_queue(num_states: int = 10, horizon: int = 10, limit: float = 5.0) -> MDP:
    """A media player's buffer, with a constraint on the use of a fast but costly connection.

    A packet arrives with probability 0.9 under action 0, which costs 1, and 0.1 under action 1,
    which is free. One is played with probability 0.8. A step pays 1 unless the buffer is empty.
    After Bura et al. (2022).

    Args:
        num_states: one more than the packets that the buffer holds.
        horizon: the number of steps in an episode.
        limit: on the expected number of fast steps in an episode.

    Returns:
        An MDP with a constraint, whose buffer starts empty.

    Example:
        >>> print(f"{rl.solve(rl.envs.streaming_queue()).value:.4f}")
        3.2533
    """
    num_states = checks.integer("num_states", num_states, 2)
    check_size("streaming_queue", num_states, 2, 3)
    moves = np.clip(np.arange(num_states)[:, None, None] + np.array([-1, 0, 1]), 0, num_states - 1)
    arrives, played = np.array([0.9, 0.1]), 0.8
    up, down = arrives * (1 - played), (1 - arrives) * played
    chances = np.column_stack([down, 1 - up - down, up])
    rewards = np.ones((num_states, 2))
    rewards[0] = 0
    mdp = from_lists(moves, chances, rewards, horizon=horizon, action_names=("fast", "slow"))
    return mdp.with_constraint(np.tile([1, 0], (num_states, 1)), limit)
