"""Look-ups in tables, for indices that are known to be in bounds."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

HIGHEST = lax.Precision.HIGHEST
_IN_BOUNDS = lax.GatherScatterMode.PROMISE_IN_BOUNDS
_SHORT_SEARCH, _SHORT_SUM = 8, 64


def einsum(subscripts: str, *operands: ArrayLike) -> Array:
    """`jnp.einsum` in full precision: accelerators round products by default."""
    return jnp.einsum(subscripts, *operands, precision=HIGHEST)


def dot(left: Array, right: Array) -> Array:
    """The sum of products along the last axis; the other axes broadcast."""
    return einsum("...g,...g->...", left, right)


def sum_over(term: Callable[..., Array], *tables: Array) -> Array:
    """The sum of `term(*entries)` over the tables' last axis.

    A short sum is written out. What `term` closes over then stays in a register, and sums that
    feed each other become one kernel.
    """
    size = tables[0].shape[-1]
    if size > _SHORT_SUM:
        return jax.vmap(term, -1, -1)(*tables).sum(-1)

    def part(start: int, stop: int) -> Array:
        if stop - start == 1:
            return term(*(table[..., start] for table in tables))
        return part(start, (start + stop) // 2) + part((start + stop) // 2, stop)

    # The last sum has one term. It tells `lanes` that the result is costly to repeat.
    return part(0, size)[None].sum(0)


def at_stage(table: Array, stage: ArrayLike, rank: int) -> Array:
    """One stage of a table that has `rank` axes, plus a leading one if it depends on the stage."""
    if table.ndim == rank:
        return table
    return lax.dynamic_index_in_dim(table, stage, keepdims=False, allow_negative_indices=False)


def _points(table: Array, indices: tuple[ArrayLike, ...]) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*indices[len(indices) - table.ndim :]), -1)


def take(table: Array, *indices: ArrayLike) -> Array:
    """`table[indices]`. Surplus leading indices are dropped, so a stage may always be given."""
    every = tuple(range(table.ndim))
    axes = lax.GatherDimensionNumbers((), every, every)
    return lax.gather(table, _points(table, indices), axes, (1,) * table.ndim, mode=_IN_BOUNDS)


def add_at(table: Array, amounts: ArrayLike, *indices: ArrayLike) -> Array:
    """`table.at[indices].add(amounts)`, with indices read as `take` reads them."""
    every, points = tuple(range(table.ndim)), _points(table, indices)
    axes = lax.ScatterDimensionNumbers((), every, every)
    amounts = jnp.broadcast_to(jnp.asarray(amounts, table.dtype), points.shape[:-1])
    return lax.scatter_add(table, points, amounts, axes, mode="clip")


def put(table: Array, values: Array, *indices: ArrayLike) -> Array:
    """`table.at[indices].set(values)` for distinct entries, read as `take` reads them."""
    every, points = tuple(range(table.ndim)), _points(table, indices)
    axes = lax.ScatterDimensionNumbers((), every, every)
    return lax.scatter(table, points, values, axes, mode="clip")


def choose(table: Array, index: Array) -> Array:
    """One entry of the last axis for each leading position, as `Q[s, policy[s]]` for all s."""
    rows = tuple(range(index.ndim))
    axes = lax.GatherDimensionNumbers((), (index.ndim,), (index.ndim,), rows, rows)
    return lax.gather(table, index[..., None], axes, (1,) * table.ndim, mode=_IN_BOUNDS)


def inverse_cdf(cdf: Callable[[Array], Array], size: int, uniform: Array) -> Array:
    """The first of `size` indices at which `cdf` exceeds `uniform`."""
    found = jnp.zeros(uniform.shape, jnp.int32)
    if size <= _SHORT_SEARCH:
        return sum((uniform >= cdf(jnp.int32(i)) for i in range(size - 1)), found)
    for bit in reversed(range((size - 1).bit_length())):
        ahead = jnp.minimum(found + (1 << bit), size - 1)
        found = jnp.where(uniform >= cdf(ahead - 1), ahead, found)
    return found
