"""How single operations run with the run axis last. See `lanes`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_rl.engines.xla.lane_values import Value

# XLA's reductions over an outer axis are slow on the CPU, so short ones are written out.
SHORT_AXIS = 64
# Picking from this many entries is quicker by comparisons than by a look-up in each lane.
SHORT_TABLE = 8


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
    return [Value(x, True, costly) for x in jax.tree.leaves(results)]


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
    return lax.slice(operands[0].array, (*start, 0), (*limit, width), strides and (*strides, 1))


def _dynamic_slice(equation: Any, operands: list[Value], width: int) -> Array | None:
    table, *start = operands
    if any(x.batched for x in start):
        return None
    corner = [*(x.array for x in start), jnp.zeros_like(start[0].array)]
    return lax.dynamic_slice(
        table.array, corner, _shape(equation, width), allow_negative_indices=False
    )


def _reduction(combine: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def rule(equation: Any, operands: list[Value], width: int) -> Array:
        x, axes = operands[0].array, equation.params["axes"]
        if not x.size:
            return _bind(equation, x)
        for axis in sorted(axes, reverse=True):
            x = _fold(combine, axis, x)
        return x

    return rule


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
    if shared or dtype == jnp.bool or not all(x.array.size for x in operands):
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


def _lane_index(index: Value, width: int) -> Array:
    """Positions in a flattened [entry, run] table."""
    entries = index.spread(width)[..., 0, :]
    lanes = lax.broadcasted_iota(entries.dtype, entries.shape, entries.ndim - 1)
    return (entries * width + lanes)[..., None]


def _is_flat(equation: Any, width: int) -> bool:
    """Whether this is a look-up or an update as `tables.take` and `tables.add_at` make them."""
    table, axes = equation.invars[0].aval, equation.params["dimension_numbers"]
    return (
        table.ndim == 1
        and table.size * width < 2**31
        and equation.invars[1].aval.dtype == jnp.int32
        and tuple(axes)[:3] == ((), (0,), (0,))
        and equation.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS
    )


def _gather(equation: Any, operands: list[Value], width: int) -> Array | None:
    table, index = operands
    axes, mode = equation.params["dimension_numbers"], equation.params["mode"]
    shape = _shape(equation, width)
    if not index.batched:
        axes = axes._replace(offset_dims=(*axes.offset_dims, len(shape) - 1))
        sizes = (*equation.params["slice_sizes"], width)
        fill = equation.params["fill_value"]
        return lax.gather(table.array, index.array, axes, sizes, mode=mode, fill_value=fill)
    if not _is_flat(equation, width):
        return None
    if len(table.array) <= SHORT_TABLE:
        first, *rest = (jnp.broadcast_to(x, shape) for x in _entries(table.spread(width), 0))
        for position, entry in enumerate(rest, 1):
            first = jnp.where(index.array[..., 0, :] == position, entry, first)
        return first
    if table.batched:
        return lax.gather(table.array.ravel(), _lane_index(index, width), axes, (1,), mode=mode)
    return lax.gather(table.array, index.array[..., 0, :, None], axes, (1,), mode=mode)


def _scatter_add(equation: Any, operands: list[Value], width: int) -> Array | None:
    if not _is_flat(equation, width):
        return None
    table, index, amounts = operands
    flat = lax.scatter_add(
        table.spread(width).ravel(),
        _lane_index(index, width),
        amounts.spread(width),
        equation.params["dimension_numbers"],
        mode=equation.params["mode"],
    )
    return flat.reshape(-1, width)


_ELEMENTWISE = """
    abs add and clamp convert_element_type copy div eq erf_inv exp expm1 floor ge gt integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or pow rem rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sqrt square stop_gradient sub tanh xor
"""
_ALONG_AXES = "argmax argmin concatenate cumsum rev sort split squeeze stack unstack"
_FOLDS = {
    "reduce_sum": _reduction(jnp.add),
    "reduce_max": _reduction(jnp.maximum),
    "reduce_min": _reduction(jnp.minimum),
    "reduce_and": _reduction(jnp.bitwise_and),
    "reduce_or": _reduction(jnp.bitwise_or),
    "dot_general": _product,
}
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_ALONG_AXES.split(), _along_axes),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "scatter-add": _scatter_add,
    **_FOLDS,
}
