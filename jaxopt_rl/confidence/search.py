"""Searches with a fixed number of steps, which the exact conjugates share."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxopt_rl.confidence.arithmetic import ratio
from jaxopt_rl.core.tables import take

# Up to these sizes, comparing all pairs is several times quicker than sorting.
_PAIRWISE_ROW, _PAIRWISE_SORT = 12, 64


def _ahead(values: Array) -> Array:
    """`[..., i, j]`: whether entry j comes before entry i, best first and then by position."""
    position = jnp.arange(values.shape[-1])
    others, own = values[..., None, :], values[..., :, None]
    earlier = jnp.expand_dims(position[None, :] < position[:, None], range(values.ndim - 1))
    return (others > own) | ((others == own) & earlier)


def _descending(values: Float[Array, " S"]) -> Float[Array, " S"]:
    if len(values) > _PAIRWISE_SORT:
        return -jnp.sort(-values)
    ranks = _ahead(values).sum(-1)
    return jnp.where(ranks[None, :] == jnp.arange(len(values))[:, None], values[None, :], 0).sum(-1)


def lowest_level(levels: Array, holds: Callable[[Array], Array], shape: tuple[int, ...]) -> Array:
    """For each row, the lowest of `levels` at which `holds` does. It must hold from there up."""
    levels, last = _descending(levels), len(levels) - 1

    def narrow(found: Array, step: Array) -> tuple[Array, None]:
        ahead = jnp.minimum(found + step, last)
        return jnp.where(holds(take(levels, ahead)), ahead, found), None

    steps = jnp.asarray([1 << bit for bit in reversed(range(last.bit_length()))], jnp.int32)
    return take(levels, lax.scan(narrow, jnp.zeros(shape, jnp.int32), steps)[0])


def fill(values: Array, levels: Array, room: Array, amount: Array) -> Array:
    """The fractional knapsack: share `amount` among entries with `room`, highest values first.

    `levels` is one list that contains every row's values.
    """
    if room.shape[-1] <= _PAIRWISE_ROW:
        filled = jnp.where(_ahead(values), room[..., None, :], 0).sum(-1)
        return jnp.clip(amount[..., None] - filled, 0, room)

    def above(level: Array) -> Array:
        return jnp.where(values > level[..., None], room, 0)

    level = lowest_level(levels, lambda level: above(level).sum(-1) <= amount, room.shape[:-1])
    edge = jnp.where(values == level[..., None], room, 0)
    share = jnp.minimum(ratio(amount - above(level).sum(-1), edge.sum(-1)), 1)
    return above(level) + share[..., None] * edge
