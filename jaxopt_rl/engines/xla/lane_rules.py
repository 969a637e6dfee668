"""How single operations run with the run axis last. See `lanes`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.engines.jaxprs import ELEMENTWISE

# XLA's reductions over an outer axis are slow on the CPU, so short ones are unrolled.
SHORT_AXIS = 64
# Picking from this many entries is quicker by comparisons than by a look-up in each lane.
SHORT_TABLE = 8
_IN_BOUNDS = lax.GatherScatterMode.PROMISE_IN_BOUNDS


@dataclasses.dataclass
class Value:
    array: Any
    batched: bool  # whether the array ends in a run axis
    costly: bool = False  # whether it depends on an unrolled sum that is not yet in memory
    product: bool = False  # whether a multiplication gave it

    def spread(self, width: int) -> Array:
        """The array with a run axis, whether or not it had one."""
        if self.batched:
            return self.array
        shape = jnp.shape(self.array)
        return lax.broadcast_in_dim(self.array, (*shape, width), tuple(range(len(shape))))

    def stored(self) -> "Value":
        """The value as a loop or a branch sees it: their operands are in memory already."""
        return Value(self.array, self.batched)

    def store(self) -> None:
        """Have a costly array computed once, before its elements are each read many times.

        On the CPU, XLA would repeat the whole sum for each reading, and it drops
        `optimization_barrier` before it fuses. It does not fuse across a scatter.
        """
        if self.costly and self.array.dtype in (jnp.float32, jnp.float64, jnp.int32):
            self.array = lax.platform_dependent(self.array, cpu=_write_nothing, default=lambda x: x)
            self.costly = False


def _write_nothing(x: Array) -> Array:
    every = tuple(range(x.ndim))
    axes = lax.ScatterDimensionNumbers((), every, every)
    # With a single index, XLA would rewrite this as an update that it can fuse.
    beyond = np.array([x.shape] * 2, np.int32)
    return lax.scatter(x, beyond, np.zeros(2, x.dtype), axes, mode="drop") if x.size else x


def apply_rule(equation: Any, operands: list[Value], width: int) -> list[Value]:
    """The results of one equation of a jaxpr."""
    if not any(x.batched for x in operands):
        results = _bind(equation, *(x.array for x in operands))
        return [Value(x, False) for x in jax.tree.leaves(results)]
    name = equation.primitive.name
    size = max((result.aval.size for result in equation.outvars), default=0)
    for x, variable in zip(operands, equation.invars, strict=True):
        picked = name in ("dot_general", "gather", "slice")
        folded = name in _FOLDS and variable.aval.size > size
        if picked or folded or variable.aval.size < size:
            x.store()
    results = _RULES[name](equation, operands, width) if name in _RULES else None
    if results is None:
        axes = [-1 if x.batched else None for x in operands]
        mapped = jax.vmap(functools.partial(_bind, equation), axes, -1)
        results = mapped(*(x.array for x in operands))
    costly = name in _FOLDS or name == "dynamic_slice" or any(x.costly for x in operands)
    return [Value(x, True, costly, name == "mul") for x in jax.tree.leaves(results)]


def _bind(equation: Any, *arrays: Array) -> Any:
    primitive = equation.primitive
    return primitive.bind(*arrays, **primitive.get_bind_params(equation.params))


def _shape(equation: Any, width: int) -> tuple[int, ...]:
    return (*equation.outvars[0].aval.shape, width)


def _elementwise(equation: Any, operands: list[Value], width: int) -> Any:
    shape = _shape(equation, width)
    return _bind(equation, *(jnp.broadcast_to(x.spread(width), shape) for x in operands))


def _bitcast(equation: Any, operands: list[Value], width: int) -> Any:
    same_width = equation.invars[0].aval.shape == equation.outvars[0].aval.shape
    return _elementwise(equation, operands, width) if same_width else None


def _along_axes(equation: Any, operands: list[Value], width: int) -> Any:
    """An operation whose parameters name axes from the front, and so still hold."""
    return _bind(equation, *(x.spread(width) for x in operands))


def _broadcast(equation: Any, operands: list[Value], width: int) -> Array:
    shape = _shape(equation, width)
    kept = (*equation.params["broadcast_dimensions"], len(shape) - 1)
    return lax.broadcast_in_dim(operands[0].array, shape, kept)


def _reshape(equation: Any, operands: list[Value], width: int) -> Array | None:
    if equation.params["dimensions"] is not None:
        return None
    return operands[0].array.reshape(_shape(equation, width))


def _transpose(equation: Any, operands: list[Value], width: int) -> Array:
    order = equation.params["permutation"]
    return operands[0].array.transpose(*order, len(order))


def _slice(equation: Any, operands: list[Value], width: int) -> Array:
    start, limit, strides = (
        equation.params[k] for k in ("start_indices", "limit_indices", "strides")
    )
    return lax.slice(
        operands[0].array, (*start, 0), (*limit, width), (*strides, 1) if strides else None
    )


def _corner(start: list[Value]) -> list[Array]:
    return [*(x.array for x in start), jnp.zeros_like(start[0].array) if start else jnp.int32(0)]


def _dynamic_slice(equation: Any, operands: list[Value], width: int) -> Array | None:
    table, *start = operands
    if any(x.batched for x in start):
        return None
    shape = _shape(equation, width)
    return lax.dynamic_slice(table.array, _corner(start), shape, allow_negative_indices=False)


def _dynamic_update_slice(equation: Any, operands: list[Value], width: int) -> Array | None:
    table, new, *start = operands
    if any(x.batched for x in start):
        return None
    arrays = table.spread(width), new.spread(width)
    return lax.dynamic_update_slice(*arrays, _corner(start), allow_negative_indices=False)


def _is_narrow(dtype: Any) -> bool:
    """XLA sums such floats in float32, which an unrolled sum would not."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _reduction(combine: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def rule(equation: Any, operands: list[Value], width: int) -> Array:
        x, axes = operands[0].array, equation.params["axes"]
        if not x.size or _is_narrow(x.dtype):
            return _bind(equation, x)
        for axis in sorted(axes, reverse=True):
            x = _fold(combine, axis, x)
        return x

    return rule


def _sum(equation: Any, operands: list[Value], width: int) -> Array:
    """XLA's sum of several terms starts from 0, so it is never -0. An unrolled one can be.

    A sum of products may stay -0, as some of XLA's dots do. A fix would slow every planner.
    """
    total = _reduction(jnp.add)(equation, operands, width)
    several = operands[0].array.size > total.size
    if several and not operands[0].product and jnp.issubdtype(total.dtype, jnp.floating):
        return 0 - (0 - total)  # XLA would drop a plain `+ 0`
    return total


def _fold(combine: Callable[[Array, Array], Array], axis: int, *factors: Array) -> Array:
    """Combine the product of `factors` along an axis, without ever storing that product."""

    def part(start: int, stop: int) -> Array:
        return functools.reduce(
            jnp.multiply, (lax.slice_in_dim(x, start, stop, 1, axis) for x in factors)
        )

    size = factors[0].shape[axis]
    if size <= SHORT_AXIS:
        return functools.reduce(combine, (part(i, i + 1) for i in range(size))).squeeze(axis)
    # A long axis is folded in blocks, so the program grows only with the logarithm of its length.
    block = -(-size // 16)
    *whole, rest = (part(i, min(i + block, size)) for i in range(0, size, block))
    return combine(
        _fold(combine, axis, functools.reduce(combine, whole)), _fold(combine, axis, rest)
    )


def _entries(x: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _product(equation: Any, operands: list[Value], width: int) -> Array | None:
    """A product as a sum of terms. For one matrix shared by all runs, XLA's own is quicker."""
    summed, paired = equation.params["dimension_numbers"]
    dtype = equation.outvars[0].aval.dtype
    shared = not all(x.batched for x in operands) and not paired[0]
    if shared or dtype == jnp.bool or _is_narrow(dtype) or not all(x.array.size for x in operands):
        return None
    sides = []
    for operand, inner, outer in zip(operands, summed, paired, strict=True):
        x = operand.spread(width).astype(dtype)
        free = [axis for axis in range(x.ndim - 1) if axis not in (*inner, *outer)]
        x = x.transpose(*outer, *free, *inner, x.ndim - 1)
        sides.append(x.reshape(*x.shape[: len(outer) + len(free)], -1, width))
    (a, b), lead = sides, len(paired[0])
    wide_a = jnp.expand_dims(a, range(a.ndim - 2, a.ndim + b.ndim - lead - 4))
    wide_b = jnp.expand_dims(b, range(lead, a.ndim - 2))
    return _fold(jnp.add, wide_a.ndim - 2, wide_a, wide_b)


def _points(equation: Any, index: Value, width: int) -> tuple[Array, Array] | None:
    """For one index into each axis: the nearest entry's flat position, and whether it is exact.

    Each axis is clamped apart, as `vmap` would. So no position reaches another run's entries.
    """
    table = equation.invars[0].aval
    window, collapsed, indexed, *_ = equation.params["dimension_numbers"]
    complete = not window and 0 < table.ndim == len(collapsed) == len(indexed)
    if not (complete and 0 < table.size * width < 2**31 and index.array.dtype == jnp.int32):
        return None
    columns = _entries(index.spread(width), -2)
    position, inside = jnp.zeros_like(columns[0]), jnp.ones_like(columns[0], bool)
    for axis, column in zip(indexed, columns, strict=True):
        nearest = jnp.clip(column, 0, table.shape[axis] - 1)
        position += nearest * math.prod(table.shape[axis + 1 :])
        inside &= nearest == column
    return position, inside


def _in_lanes(position: Array) -> Array:
    """Positions in a flattened [entry, run] table."""
    lanes = lax.broadcasted_iota(position.dtype, position.shape, position.ndim - 1)
    return position * position.shape[-1] + lanes


def _compared(entries: list[Array], position: Array) -> Array:
    """The entry at a clamped position, without a look-up."""
    found, *rest = entries
    for place, entry in enumerate(rest, 1):
        found = lax.select(position >= place, entry, found)
    return found


def _picks_from_rows(equation: Any) -> bool:
    """Whether this takes one entry from each short row, as `Q[s, policy[s]]` does."""
    table, index = (x.aval for x in equation.invars)
    rows, last = tuple(range(table.ndim - 1)), (table.ndim - 1,)
    return (
        tuple(equation.params["dimension_numbers"]) == ((), last, last, rows, rows)
        and index.shape == (*table.shape[:-1], 1)
        and table.shape[-1] <= SHORT_AXIS
        and equation.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
    )


def _gather(equation: Any, operands: list[Value], width: int) -> Array | None:
    table, index = operands
    axes, mode = equation.params["dimension_numbers"], equation.params["mode"]
    shape, fill = _shape(equation, width), equation.params["fill_value"]
    if not index.batched:
        axes = axes._replace(offset_dims=(*axes.offset_dims, len(shape) - 1))
        sizes = (*equation.params["slice_sizes"], width)
        return lax.gather(table.array, index.array, axes, sizes, mode=mode, fill_value=fill)
    if _picks_from_rows(equation):
        return _compared(_entries(table.spread(width), -2), index.array[..., 0, :])
    if not (points := _points(equation, index, width)):
        return None
    (position, inside), size = points, equation.invars[0].aval.size
    if size <= SHORT_TABLE:
        entries = _entries(table.spread(width).reshape(size, width), 0)
        found = _compared([jnp.broadcast_to(x, shape) for x in entries], position)
    else:
        flat = _in_lanes(position) if table.batched else position
        axes = lax.GatherDimensionNumbers((), (0,), (0,))
        found = lax.gather(jnp.ravel(table.array), flat[..., None], axes, (1,), mode=_IN_BOUNDS)
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return found
    return lax.select(inside, found, lax.full_like(found, fill))


def _scatter(write: Any, equation: Any, operands: list[Value], width: int) -> Array | None:
    table, index, amounts = operands
    if not (points := _points(equation, index, width)):
        return None
    flat, axes = _in_lanes(points[0]), lax.ScatterDimensionNumbers((), (0,), (0,))
    if equation.params["mode"] != lax.GatherScatterMode.CLIP:
        flat = jnp.where(points[1], flat, -1)
    entries = table.spread(width).ravel()
    entries = write(entries, flat[..., None], amounts.spread(width), axes, mode="drop")
    return entries.reshape(_shape(equation, width))


_ALONG_AXES = "argmax argmin concatenate cumsum rev sort split squeeze stack unstack"
_FOLDS = {
    "reduce_sum": _sum,
    "reduce_max": _reduction(jnp.maximum),
    "reduce_min": _reduction(jnp.minimum),
    "reduce_and": _reduction(jnp.bitwise_and),
    "reduce_or": _reduction(jnp.bitwise_or),
    "dot_general": _product,
}
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_ALONG_AXES.split(), _along_axes),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, lax.scatter),
    "scatter-add": functools.partial(_scatter, lax.scatter_add),
    **_FOLDS,
}
