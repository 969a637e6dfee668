"""How the common primitives that are no single native operation become part of the graph."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import lax

from jaxopt_rl.engines.contract import Unsupported
from jaxopt_rl.engines.kernel.graph import (
    BOOL,
    INT,
    IOTA,
    KEY,
    WORD,
    Buffer,
    Constant,
    Contents,
    Elementwise,
    Graph,
    Shape,
    Tensor,
    Write,
)
from jaxopt_rl.engines.kernel.indices import (
    Axis,
    Index,
    Ref,
    axes_of,
    index_of,
    ravel,
    row_major,
    shifted,
)
from jaxopt_rl.engines.kernel.operations import neutral_element

# For each operation, the longest fold that is taken in one loop, and the size of the blocks that a
# longer one is split into. Blocks keep a sum's error small, and let a maximum's parts overlap.
_BLOCKS = {"add": (64, 32), "max": (16, 8), "min": (16, 8)}
_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
    "reduce_xor": "xor",
}
_SIGN_REACH = 8  # negations and moves in a row, through which a NaN keeps its sign


class Call(NamedTuple):
    """One use of a primitive, with the shape and the type of its first result."""

    name: str
    params: dict[str, Any]
    shape: Shape
    dtype: np.dtype


Rule = Callable[..., Tensor | list[Tensor]]  # of the graph, a `Call` and the operands
R = TypeVar("R", bound=Rule)
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


# Element by element


@rule("add", "add_any", "sub", "mul")
def _arithmetic(g: Graph, call: Call, x: Tensor, y: Tensor) -> Tensor:
    """Arithmetic on positions stays an index, so that its range stays known."""
    name = call.name.removesuffix("_any")
    x, y = convert(g, x, call.dtype), convert(g, y, call.dtype)
    if x.ref.node is IOTA and y.ref.node is IOTA:
        index = _affine_result(name, x.ref.at, y.ref.at)
        if index and max(map(abs, index.bounds)) < 2**31:
            return Tensor(Ref(IOTA, index), call.shape)
    return g.map(name, call.dtype, x, y)


def _affine_result(name: str, x: Index, y: Index) -> Index | None:
    if name != "mul":
        return shifted(y, x, 1 if name == "add" else -1)
    if not x.terms:
        return shifted(y, 0, x.offset)
    return None if y.terms else shifted(x, 0, y.offset)


@rule("lt", "le", "gt", "ge", "eq", "ne")
def _compare(g: Graph, call: Call, x: Tensor, y: Tensor) -> Tensor:
    """A comparison of two indices is folded if the range of their difference decides it."""
    if x.ref.node is IOTA and y.ref.node is IOTA:
        low, high = shifted(y.ref.at, x.ref.at, -1).bounds
        nearest_zero = min(max(0, low), high)
        answers = {getattr(operator, call.name)(d, 0) for d in (low, high, nearest_zero)}
        if len(answers) == 1:
            return g.constant(answers.pop(), BOOL).broadcast(call.shape)
    return g.map(call.name, BOOL, x, y)


@rule("pow")
def _power(g: Graph, call: Call, x: Tensor, exponent: Tensor) -> Tensor:
    return g.map("pow", call.dtype, x, convert(g, exponent, call.dtype))


@rule("select_n")
def _select(g: Graph, call: Call, which: Tensor, *cases: Tensor) -> Tensor:
    if isinstance(which.ref.node, Constant) and which.dtype == BOOL:
        return cases[int(which.ref.node.value)]
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        if which.dtype == BOOL:
            reached = which
        else:
            reached = g.map("ge", BOOL, which, g.constant(number, which.dtype))
        result = g.map("select", call.dtype, reached, case, result)
    return result


def convert(g: Graph, x: Tensor, dtype: np.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    if x.ref.node is IOTA and not x.ref.at.terms:  # a constant
        return g.constant(np.int32(x.ref.at.offset), dtype).broadcast(x.shape)
    return g.map("convert", dtype, x)


@rule("convert_element_type")
def _convert(g: Graph, call: Call, x: Tensor) -> Tensor:
    return convert(g, x, call.dtype)


@rule("bitcast_convert_type")
def _bitcast(g: Graph, call: Call, x: Tensor) -> Tensor:
    if x.shape != call.shape:
        raise Unsupported("bitcast_convert_type between types of different widths")
    if x.dtype.kind != "f":
        return g.map("bitcast", call.dtype, x)
    # Processors differ in which NaN they make, so every NaN is replaced by a canonical one.
    is_nan, nan = g.map("ne", BOOL, x, x), np.float32(np.nan)
    canonical = g.map("select", x.dtype, is_nan, g.constant(nan, x.dtype), x)
    bits = g.map("bitcast", call.dtype, canonical)
    if negative := _negative_nans(g, x, _SIGN_REACH):
        signed = g.constant((-nan).view(call.dtype), call.dtype)
        return g.map("select", call.dtype, g.map("and", BOOL, is_nan, negative), signed, bits)
    return bits


def _negative_nans(g: Graph, x: Tensor, reach: int) -> Tensor | None:
    """Where a NaN in `x` would be negative; None for nowhere. `top_k` and `signbit` can tell.

    IEEE 754 fixes the sign of a NaN that is negated or moved. Any other is taken as positive. The
    sign is worked out beside the number, never read from it, so that all targets agree.
    """
    node, false = x.ref.node, g.constant(False, BOOL)
    if isinstance(node, Constant) and np.isnan(node.value) and np.signbit(node.value):
        return g.constant(True, BOOL).broadcast(x.shape)
    if reach and isinstance(node, Contents) and node.writes:
        signs = [
            None if w.op else _negative_nans(g, Tensor(w.value, w.shape), reach - 1)
            for w in node.writes
        ]
        if not any(signs):
            return None
        buffer = Buffer(math.prod(node.shape), BOOL)
        writes = [
            Write(buffer, w.at, (sign or false).ref, w.shape, guard=w.guard)
            for w, sign in zip(node.writes, signs, strict=True)
        ]
    elif reach and isinstance(node, Elementwise) and node.op in ("neg", "select", "copy"):
        operands = [Tensor(ref, node.shape) for ref in node.operands]
        tests = [y for y in operands if y.dtype == BOOL]
        signs = [_negative_nans(g, y, reach - 1) for y in operands[len(tests) :]]
        if node.op != "neg" and not any(signs):
            return None
        op = "not" if node.op == "neg" else node.op
        found = g.map(op, BOOL, *tests, *(sign or false for sign in signs))
        if (axes := x.ref.at.unravel(node.shape)) is not None:
            return found.view(x.shape, axes)
        writes = [write_of(found.broadcast(node.shape))]
    else:
        return None
    return Tensor(Ref(g.assemble(node.shape, writes).ref.node, x.ref.at), x.shape)


@rule(
    "copy",
    "copy_p",
    "device_put",
    "name",
    "optimization_barrier",
    "random_clone",
    "reshard",
    "stage",
    "stop_gradient",
)
def _identity(g: Graph, call: Call, *xs: Tensor) -> list[Tensor]:
    return list(xs)


@rule("platform_index")
def _platform(g: Graph, call: Call) -> Tensor:
    return g.constant(0, call.dtype)  # only a `cond` reads it, which ignores it


@rule("random_wrap")
def _wrap(g: Graph, call: Call, x: Tensor) -> Tensor:
    """A key is one element of 64 bits, so that views and gathers need no special case."""
    low, high = (x.view(call.shape, [*axes_of(call.shape), Index(k)]) for k in (0, 1))
    return g.map("pack", KEY, low, high)


@rule("random_unwrap")
def _unwrap(g: Graph, call: Call, x: Tensor) -> Tensor:
    half = Tensor(Ref(IOTA, axes_of(call.shape)[-1]), call.shape)
    return g.map("unpack", WORD, x.broadcast(call.shape), half)


# Views


@rule("iota")
def _iota(g: Graph, call: Call) -> Tensor:
    positions = Tensor(Ref(IOTA, axes_of(call.shape)[call.params["dimension"]]), call.shape)
    return convert(g, positions, call.dtype)


@rule("broadcast_in_dim")
def _broadcast(g: Graph, call: Call, x: Tensor) -> Tensor:
    axes = axes_of(call.shape)
    return x.view(call.shape, [axes[k] for k in call.params["broadcast_dimensions"]])


def _transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    shape = [x.shape[k] for k in order]
    return x.view(shape, [axes_of(shape)[k] for k in np.argsort(order)])


@rule("transpose")
def _transpose(g: Graph, call: Call, x: Tensor) -> Tensor:
    return _transposed(x, call.params["permutation"])


@rule("slice")
def _slice(g: Graph, call: Call, x: Tensor) -> Tensor:
    starts, steps = call.params["start_indices"], call.params["strides"] or [1] * len(x.shape)
    return x.view(call.shape, list(map(shifted, axes_of(call.shape), map(int, starts), steps)))


@rule("rev")
def _reverse(g: Graph, call: Call, x: Tensor) -> Tensor:
    axes = axes_of(x.shape)
    for k in call.params["dimensions"]:
        axes[k] = shifted(axes[k], x.shape[k] - 1, -1)
    return x.view(x.shape, axes)


@rule("reshape", "squeeze")
def _reshape(g: Graph, call: Call, x: Tensor) -> Tensor:
    if call.name == "reshape" and call.params["dimensions"] is not None:
        x = _transposed(x, call.params["dimensions"])
    if (axes := row_major(call.shape).unravel(x.shape)) is not None:
        return x.view(call.shape, axes)
    if x.ref.at.terms != row_major(x.shape).terms:
        x = g.assemble(x.shape, [write_of(x)])
    return Tensor(Ref(x.ref.node, shifted(row_major(call.shape), x.ref.at.offset)), call.shape)


# Joining


def write_of(x: Tensor, buffer: Buffer | None = None) -> Write:
    """The write of all of `x` to a buffer of its size: by default a new one."""
    return Write(buffer or Buffer(math.prod(x.shape), x.dtype), row_major(x.shape), x.ref, x.shape)


@rule("concatenate")
def _concatenate(g: Graph, call: Call, *xs: Tensor) -> Tensor:
    buffer, axis = Buffer(math.prod(call.shape), call.dtype), call.params["dimension"]
    writes, parts, corner = [], [], [0] * len(call.shape)
    for x in xs:
        at = ravel(list(map(shifted, axes_of(x.shape), corner)), call.shape)
        writes.append(Write(buffer, at, x.ref, x.shape))
        parts.append((tuple(corner), x))
        corner[axis] += x.shape[axis]
    return g.assemble(call.shape, writes, parts)


@rule("pad")
def _pad(g: Graph, call: Call, x: Tensor, padding: Tensor) -> Tensor:
    base, shape, source, target = write_of(padding.broadcast(call.shape)), [], [], []
    for k, (low, _, between) in enumerate(call.params["padding_config"]):
        # Negative padding cuts entries off.
        kept = [i for i in range(x.shape[k]) if 0 <= low + i * (between + 1) < call.shape[k]]
        axis, first = index_of(Axis(k, len(kept))), kept[0] if kept else 0
        shape.append(len(kept))
        source.append(shifted(axis, first))
        target.append(shifted(axis, int(low + first * (between + 1)), int(between + 1)))
    inner = Write(base.buffer, ravel(target, call.shape), x.view(shape, source).ref, tuple(shape))
    return g.assemble(call.shape, [base, inner])


# Indexing by data. As in XLA, a read is clamped to its array and a write outside is dropped.


def clamp(g: Graph, x: Tensor, last: int) -> tuple[Index, list[Tensor]]:
    """`x` as an index in [0, last], and the conditions under which clamping changed nothing."""
    if x.ref.node is IOTA and x.ref.at.within(last + 1):
        return x.ref.at, []
    if x.dtype == WORD:
        x = g.map("min", WORD, x, g.constant(last + 1, WORD))
    x = convert(g, x, INT)
    clamped = g.clamp(x, last + 1)
    return index_of(clamped.ref), [g.map("eq", BOOL, clamped, x)]


def _looked_up(g: Graph, x: Tensor, shape: Shape, axes: Sequence[Index]) -> Tensor:
    result = x.view(shape, axes)
    if any(isinstance(atom, Ref) for axis in axes for atom in axis.atoms()):
        return g.map("copy", x.dtype, result)  # a node of its own, which can be stored
    return result


def _window(g: Graph, outer: Shape, inner: Shape, starts: Sequence[Tensor]) -> list[Index]:
    corners = [clamp(g, x, n - m)[0] for x, n, m in zip(starts, outer, inner, strict=True)]
    return list(map(shifted, axes_of(inner), corners))


@rule("dynamic_slice")
def _dynamic_slice(g: Graph, call: Call, x: Tensor, *starts: Tensor) -> Tensor:
    return _looked_up(g, x, call.shape, _window(g, x.shape, call.shape, starts))


@rule("dynamic_update_slice")
def _dynamic_update_slice(g: Graph, call: Call, x: Tensor, new: Tensor, *starts: Tensor) -> Tensor:
    base, at = write_of(x), ravel(_window(g, x.shape, new.shape, starts), x.shape)
    return g.assemble(x.shape, [base, Write(base.buffer, at, new.ref, new.shape)])


def _positions(
    g: Graph, table: Shape, indices: Tensor, shape: Shape, numbers: Any
) -> tuple[list[Index], Tensor | None]:
    """Where in the table each element of `shape` lies, and whether its window is inside.

    The `numbers` of a gather and of a scatter hold the same five things, under other names.
    """
    window, collapsed, indexed, table_batch, index_batch = numbers
    axes = axes_of(shape)
    batch = [axis for k, axis in enumerate(axes) if k not in window]
    sliced = [k for k in range(len(table)) if k not in (*collapsed, *table_batch)]
    at, conditions = [Index()] * len(table), []
    for k, axis in zip(sliced, window, strict=True):
        at[k] = axes[axis]
    for k, axis in zip(table_batch, index_batch, strict=True):
        at[k] = batch[axis]
    for column, k in enumerate(indexed):
        start = indices.view(shape, [*batch, Index(column)])
        corner, inside = clamp(g, start, table[k] - 1 - at[k].bounds[1])
        at[k] = shifted(at[k], corner)
        conditions += inside
    both = functools.partial(g.map, "and", BOOL)
    return at, functools.reduce(both, conditions) if conditions else None


@rule("gather")
def _gather(g: Graph, call: Call, x: Tensor, indices: Tensor) -> Tensor:
    at, inside = _positions(g, x.shape, indices, call.shape, call.params["dimension_numbers"])
    result = _looked_up(g, x, call.shape, at)
    if inside and call.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill = 2**64 - 1 if call.dtype == KEY else call.params["fill_value"]
        return g.map("select", x.dtype, inside, result, g.constant(fill, x.dtype))
    return result


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(g: Graph, call: Call, x: Tensor, indices: Tensor, new: Tensor) -> Tensor:
    op = call.name.partition("-")[2] or None
    if op is None and call.params["update_jaxpr"] is not None:
        raise Unsupported(".at[].apply")
    if not math.prod(new.shape):
        return x
    at, inside = _positions(g, x.shape, indices, new.shape, call.params["dimension_numbers"])
    guard = inside.ref if inside and call.params["mode"] != lax.GatherScatterMode.CLIP else None
    base = write_of(x)
    update = Write(base.buffer, ravel(at, x.shape), new.ref, new.shape, op, guard)
    return g.assemble(x.shape, [base, update])


# Sums, and folds of other operations


def _fold(g: Graph, op: str, factors: Sequence[Tensor], rank: int) -> Tensor:
    """Fold the product of arrays of one shape along all their axes after the first `rank`."""
    shape, dtype = factors[0].shape, factors[0].dtype
    kept, over = shape[:rank], shape[rank:]
    if not math.prod(over):
        return g.constant(neutral_element(op, dtype), dtype).broadcast(kept)
    if math.prod(over) == 1:  # as in XLA, a lone -0 stays, though a longer sum starts from 0
        return functools.reduce(functools.partial(g.map, "mul", dtype), factors).broadcast(kept)
    longest, size = _BLOCKS.get(op, (math.inf, 1))
    if math.prod(over) <= longest or dtype.kind != "f":
        return g.reduce(op, factors, rank)
    if len(over) > 1:
        return _fold(g, op, [_fold(g, op, factors, len(shape) - 1)], rank)
    blocks, rest = divmod(over[0], size)
    split = *kept, blocks, size
    *lead, block, entry = axes_of(split)
    main = [x.view(split, [*lead, shifted(block, entry, size)]) for x in factors]
    total = _fold(g, op, [_fold(g, op, main, rank + 1)], rank)
    last = shifted(axes_of((*kept, rest))[-1], blocks * size)
    tail = [x.view((*kept, rest), [*lead, last]) for x in factors]
    return g.map(op, dtype, total, _fold(g, op, tail, rank)) if rest else total


@rule(*_REDUCTIONS)
def _reduce(g: Graph, call: Call, *factors: Tensor) -> Tensor:
    """A sum may be given the two factors of its terms."""
    shape, axes = np.broadcast_shapes(*(x.shape for x in factors)), call.params["axes"]
    order = [*(k for k in range(len(shape)) if k not in axes), *sorted(axes)]
    moved = [_transposed(x.broadcast(shape), order) for x in factors]
    return _fold(g, _REDUCTIONS[call.name], moved, len(call.shape))


@rule("dot_general")
def _dot(g: Graph, call: Call, *xs: Tensor) -> Tensor:
    summed, paired = call.params["dimension_numbers"]
    shape = (*call.shape, *(xs[0].shape[k] for k in summed[0]))
    axes, factors = axes_of(shape), []
    free = iter(axes[len(paired[0]) :])
    for x, inner, outer in zip(xs, summed, paired, strict=True):
        bound = dict(zip(outer, axes, strict=False))
        bound |= dict(zip(inner, axes[len(call.shape) :], strict=True))
        at = [bound[k] if k in bound else next(free) for k in range(len(x.shape))]
        factors.append(convert(g, x, call.dtype).view(shape, at))
    return _fold(g, "add", factors, len(call.shape))
