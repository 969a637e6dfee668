"""Searches over the states in order, which the exact conjugates share."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.confidence.arithmetic import ratio
from jaxopt_rl.core.tables import take

# Up to these sizes, comparing all pairs is several times quicker than sorting.
_PAIRWISE_ROW, _PAIRWISE_SORT = 12, 64


def _ahead(values: Array) -> Array:
    """`[..., i, j]`: whether entry j comes before entry i, best first and then by position."""
    position = jnp.arange(values.shape[-1])
    others, each = values[..., None, :], values[..., :, None]
    earlier = jnp.expand_dims(position[None, :] < position[:, None], range(values.ndim - 1))
    return (others > each) | ((others == each) & earlier)


def _descending(values: Float[Array, " S"]) -> Float[Array, " S"]:
    if len(values) > _PAIRWISE_SORT:
        return -jnp.sort(-values)
    ranks = _ahead(values).sum(-1)
    return jnp.where(ranks[None, :] == jnp.arange(len(values))[:, None], values[None, :], 0).sum(-1)


def sorted_gaps(values: Float[Array, " S"]) -> Float[Array, " S"]:
    """`max v - v`, from the best state to the worst."""
    gaps = values.max() - values
    if len(values) <= _PAIRWISE_SORT:
        return -_descending(-gaps)
    return _sorted_by_bits(gaps)


@jax.custom_jvp
def _sorted_by_bits(gaps: Array) -> Array:
    """Numbers of at least 0 are in the order of their bits, and integers sort far faster."""
    return jnp.sort(jnp.abs(gaps).view(f"int{8 * gaps.dtype.itemsize}")).view(gaps.dtype)


_sorted_by_bits.defjvp(lambda gaps, tangents: jax.jvp(jnp.sort, gaps, tangents))


def last_rank(
    size: int, holds: Callable[[Array], Array], shape: tuple[int, ...], unroll: bool = True
) -> Array:
    """For each row, the last of `size` ranks at which `holds` does. It must at all before it."""

    def narrow(found: Array, step: ArrayLike) -> Array:
        ahead = jnp.minimum(found + step, size - 1)
        return jnp.where(holds(ahead), ahead, found)

    steps, first = (
        [1 << bit for bit in reversed(range((size - 1).bit_length()))],
        jnp.zeros(shape, jnp.int32),
    )
    if unroll:  # a row is then finished before the next is read
        return functools.reduce(narrow, steps, first)
    return lax.scan(lambda *x: (narrow(*x), None), first, jnp.asarray(steps, jnp.int32))[0]


def lowest_level(levels: Array, holds: Callable[[Array], Array], shape: tuple[int, ...]) -> Array:
    """For each row, the lowest of `levels` at which `holds` does. It must hold from there up."""
    levels = _descending(levels)
    return take(
        levels, last_rank(len(levels), lambda k: holds(take(levels, k)), shape, unroll=False)
    )


def sums_before(terms: Float[Array, " S"]) -> Float[Array, " S"]:
    return jnp.pad(jnp.cumsum(terms[:-1]), (1, 0))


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
