"""States that hold a number for each slot of a row, and so fit one layout of successors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import take
from jaxopt_rl.mdp.interface import ALIGN, Trajectory, check_slots


class Slotted:
    """Part of an agent's state, which keeps the successor lists that its slots stand for."""

    successors: Array | None


def checked_steps(state: Slotted, trajectory: Trajectory) -> Trajectory:
    """Refuse an episode with other slots. If it is traced, those steps get NaN rewards."""
    successors, reached = state.successors, trajectory.slots
    played_in = getattr(trajectory, "fits", None)  # the runner has checked the state's lists
    if played_in and _shape(played_in.successors) == _shape(successors):
        return trajectory
    check_slots(successors, trajectory)
    if successors is not None:
        inside = jnp.minimum(reached, successors.shape[-1] - 1)
        reached = jnp.where(reached == inside, take(successors, *trajectory.rows, inside), -1)
    fits = reached == trajectory.states[1:]
    return trajectory.replace(rewards=jnp.where(fits, trajectory.rewards, jnp.nan))


def check_layout(state: Any, fresh: Any) -> Array | bool:
    """Refuse a state with other successor lists than a fresh one. If traced, return whether so."""
    foreign: Any = False
    for old, new in zip(_lists(state), _lists(fresh), strict=False):
        if old is None or new is None or old.shape != new.shape:
            differs: Any = old is not new
        else:
            differs = (
                (old != new).any() if checks.traced(old, new) else not np.array_equal(old, new)
            )
        if differs is True:
            raise ValueError(
                "This state was gathered in an MDP with other possible transitions, so its counts "
                f"would be read as those of other next states. {ALIGN}"
            )
        foreign |= differs
    return foreign


def _lists(state: Any) -> list[Array | None]:
    nodes = jax.tree.leaves(state, is_leaf=_is_slotted)
    return [node.successors for node in nodes if _is_slotted(node)]


def without_lists(state: Any) -> Any:
    """For a second copy of a state, since the successor lists are the same for all runs."""
    return jax.tree.map(
        lambda node: node.replace(successors=None) if _is_slotted(node) else node,
        state,
        is_leaf=_is_slotted,
    )


def with_lists(copy: Any, state: Any) -> Any:
    """The copy from `without_lists`, with the lists of the state."""
    if copy is None:
        return None
    return jax.tree.map(
        lambda node, other: (
            node.replace(successors=other.successors) if _is_slotted(node) else node
        ),
        copy,
        state,
        is_leaf=_is_slotted,
    )


def _is_slotted(node: Any) -> bool:
    return isinstance(node, Slotted)


def _shape(successors: Array | None) -> tuple[int, ...] | None:
    return None if successors is None else successors.shape
