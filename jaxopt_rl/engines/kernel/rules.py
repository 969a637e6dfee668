"""How each common primitive becomes part of the graph, by family."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxopt_rl.engines.contract import Unsupported
from jaxopt_rl.engines.kernel import mathematics
from jaxopt_rl.engines.kernel.graph import (
    BOOL,
    INT,
    IOTA,
    KEY,
    WORD,
    Array,
    Buffer,
    Graph,
    Shape,
    Write,
    whole,
)
from jaxopt_rl.engines.kernel.indices import Axis, Index, Ref, affine, axes_of, ravel, shifted

# The longest fold that is taken at once, and else its blocks. They keep a sum's error small, and
# let a processor work on several parts of a maximum at a time.
_BLOCKS = {"add": (64, 32), "max": (16, 8), "min": (16, 8)}
_SIGN_REACH = 8  # negations and moves in a row, through which a NaN keeps its sign


class Call(NamedTuple):
    """One use of a primitive, with the shape and the type of its first result."""

    name: str
    params: dict[str, Any]
    shape: Shape
    dtype: np.dtype


RULES: dict[str, Callable[..., Any]] = {}


def rule(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


# Element by element


def _known(x: Array) -> bool:
    return x.ref.node is IOTA and not x.ref.at.terms


@rule("add add_any sub mul")
def _arithmetic(g: Graph, call: Call, x: Array, y: Array) -> Array:
    """Arithmetic on positions stays an index, so that its range stays known."""
    name = call.name.removesuffix("_any")
    x, y = convert(g, x, call.dtype), convert(g, y, call.dtype)
    if x.ref.node is y.ref.node is IOTA and (name != "mul" or _known(x) or _known(y)):
        if name == "mul":
            factor, other = (x, y) if _known(x) else (y, x)
            index = shifted(other.ref.at, 0, factor.ref.at.offset)
        else:
            index = shifted(y.ref.at, x.ref.at, 1 if name == "add" else -1)
        if max(map(abs, index.bounds)) < 2**31:
            return Array(Ref(IOTA, index), call.shape)
    return g.map(name, call.dtype, x, y)


@rule("lt le gt ge eq ne")
def _compare(g: Graph, call: Call, x: Array, y: Array) -> Array:
    if x.ref.node is y.ref.node is IOTA:
        low, high = shifted(y.ref.at, x.ref.at, -1).bounds
        answers = {getattr(d, f"__{call.name}__")(0) for d in (low, high, min(max(0, low), high))}
        if len(answers) == 1:
            return g.constant(answers.pop(), BOOL)._replace(shape=call.shape)
    return g.map(call.name, BOOL, x, y)


@rule(
    """abs and ceil clz div floor fma max min neg not or population_count shift_left
    shift_right_arithmetic shift_right_logical sqrt xor """
    + " ".join(mathematics.FUNCTIONS)
)
def _elementwise(g: Graph, call: Call, *xs: Array) -> Array:
    if call.name == "pow":
        xs = xs[0], convert(g, xs[1], call.dtype)
    return g.map(call.name, call.dtype, *xs)


@rule("select_n")
def _select(g: Graph, call: Call, which: Array, first: Array, *others: Array) -> Array:
    if which.ref.node.op == "constant" and which.dtype == BOOL:
        return (first, *others)[int(which.ref.node.detail)]
    for case, other in enumerate(others, 1):
        past = (
            which
            if which.dtype == BOOL
            else g.map("ge", BOOL, which, g.constant(case, which.dtype))
        )
        first = g.map("select", call.dtype, past, other, first)
    return first


def convert(g: Graph, x: Array, dtype: np.dtype) -> Array:
    if x.dtype == dtype:
        return x
    if _known(x):
        return g.constant(np.int32(x.ref.at.offset), dtype)._replace(shape=x.shape)
    return g.map("convert", dtype, x)


@rule("convert_element_type")
def _convert(g: Graph, call: Call, x: Array) -> Array:
    return convert(g, x, call.dtype)


@rule("bitcast_convert_type")
def _bitcast(g: Graph, call: Call, x: Array) -> Array:
    if x.shape != call.shape:
        raise Unsupported("bitcast_convert_type between types of different widths")
    if x.dtype.kind != "f":
        return g.map("bitcast", call.dtype, x)
    # Processors differ in which NaN they make.
    is_nan, nan = g.map("ne", BOOL, x, x), np.float32(np.nan)
    settled = g.map("select", x.dtype, is_nan, g.constant(nan, x.dtype), x)
    bits = g.map("bitcast", call.dtype, settled)
    if negative := _negated(g, x, _SIGN_REACH):
        signed = g.constant((-nan).view(call.dtype), call.dtype)
        return g.map("select", call.dtype, g.map("and", BOOL, is_nan, negative), signed, bits)
    return bits


def _negated(g: Graph, x: Array, reach: int) -> Array | None:
    """Where a NaN in `x` would be negative; None for nowhere. `top_k` and `signbit` can tell.

    IEEE 754 fixes the sign of a NaN that is negated or moved. Any other is taken as positive. The
    sign is worked out beside the number, never read from it, so that all targets agree.
    """
    node, false = x.ref.node, g.constant(False, BOOL)
    if node.op == "constant" and np.isnan(node.detail) and np.signbit(node.detail):
        return g.constant(True, BOOL)._replace(shape=x.shape)
    if reach and node.writes:
        signs = [
            None if w.op else _negated(g, Array(w.value, w.shape), reach - 1) for w in node.writes
        ]
        if not any(signs):
            return None
        buffer = Buffer(math.prod(node.shape), BOOL)
        writes = [
            Write(buffer, w.at, (sign or false).ref, w.shape, guard=w.guard)
            for w, sign in zip(node.writes, signs, strict=True)
        ]
    elif reach and node.op in ("neg", "select", "copy"):
        operands = [Array(ref, node.shape) for ref in node.operands]
        tests = [y for y in operands if y.dtype == BOOL]
        signs = [_negated(g, y, reach - 1) for y in operands[len(tests) :]]
        if node.op != "neg" and not any(signs):
            return None
        op = "not" if node.op == "neg" else node.op
        found = g.map(op, BOOL, *tests, *(sign or false for sign in signs))
        if (axes := x.ref.at.unravel(node.shape)) is not None:
            return found.view(x.shape, axes)
        writes = [filled(found._replace(shape=node.shape))]
    else:
        return None
    return Array(Ref(g.assemble(node.shape, writes).ref.node, x.ref.at), x.shape)


@rule("copy copy_p device_put name optimization_barrier random_clone reshard stage stop_gradient")
def _identity(g: Graph, call: Call, *xs: Array) -> list[Array]:
    return list(xs)


@rule("random_wrap")
def _wrap(g: Graph, call: Call, x: Array) -> Array:
    """A key is one element of 64 bits, so that it moves as any other."""
    low, high = (x.view(call.shape, [*axes_of(call.shape), Index(k)]) for k in (0, 1))
    return g.map("pack", KEY, low, high)


@rule("random_unwrap")
def _unwrap(g: Graph, call: Call, x: Array) -> Array:
    half = Array(Ref(IOTA, axes_of(call.shape)[-1]), call.shape)
    return g.map("unpack", WORD, x._replace(shape=call.shape), half)


# Views


@rule("iota")
def _iota(g: Graph, call: Call) -> Array:
    positions = Array(Ref(IOTA, axes_of(call.shape)[call.params["dimension"]]), call.shape)
    return convert(g, positions, call.dtype)


@rule("broadcast_in_dim")
def _broadcast(g: Graph, call: Call, x: Array) -> Array:
    axes = axes_of(call.shape)
    return x.view(call.shape, [axes[k] for k in call.params["broadcast_dimensions"]])


def _transposed(x: Array, order: Sequence[int]) -> Array:
    shape = [x.shape[k] for k in order]
    return x.view(shape, [axes_of(shape)[k] for k in np.argsort(order)])


@rule("transpose")
def _transpose(g: Graph, call: Call, x: Array) -> Array:
    return _transposed(x, call.params["permutation"])


@rule("slice")
def _slice(g: Graph, call: Call, x: Array) -> Array:
    starts, steps = call.params["start_indices"], call.params["strides"] or [1] * len(x.shape)
    return x.view(call.shape, list(map(shifted, axes_of(call.shape), map(int, starts), steps)))


@rule("rev")
def _reverse(g: Graph, call: Call, x: Array) -> Array:
    axes = axes_of(x.shape)
    for k in call.params["dimensions"]:
        axes[k] = shifted(axes[k], x.shape[k] - 1, -1)
    return x.view(x.shape, axes)


@rule("reshape squeeze")
def _reshape(g: Graph, call: Call, x: Array) -> Array:
    if call.name == "reshape" and call.params["dimensions"] is not None:
        x = _transposed(x, call.params["dimensions"])
    if (axes := whole(call.shape).unravel(x.shape)) is not None:
        return x.view(call.shape, axes)
    if x.ref.at.terms != whole(x.shape).terms:
        x = g.assemble(x.shape, [filled(x)])
    return Array(Ref(x.ref.node, shifted(whole(call.shape), x.ref.at.offset)), call.shape)


# Joining


def filled(x: Array, buffer: Buffer | None = None) -> Write:
    """`x`, written to a buffer of its size: by default a new one."""
    return Write(buffer or Buffer(math.prod(x.shape), x.dtype), whole(x.shape), x.ref, x.shape)


@rule("concatenate")
def _concatenate(g: Graph, call: Call, *xs: Array) -> Array:
    buffer, axis = Buffer(math.prod(call.shape), call.dtype), call.params["dimension"]
    writes, parts, corner = [], [], [0] * len(call.shape)
    for x in xs:
        at = ravel(list(map(shifted, axes_of(x.shape), corner)), call.shape)
        writes.append(Write(buffer, at, x.ref, x.shape))
        parts.append((tuple(corner), x))
        corner[axis] += x.shape[axis]
    joined = g.assemble(call.shape, writes)
    joined.ref.node.parts = parts
    return joined


@rule("pad")
def _pad(g: Graph, call: Call, x: Array, padding: Array) -> Array:
    base, shape, source, target = filled(padding._replace(shape=call.shape)), [], [], []
    for k, (low, _, between) in enumerate(call.params["padding_config"]):
        # Negative padding cuts entries off.
        kept = [i for i in range(x.shape[k]) if 0 <= low + i * (between + 1) < call.shape[k]]
        axis, first = affine(0, [(Axis(k, len(kept)), 1)]), kept[0] if kept else 0
        shape.append(len(kept))
        source.append(shifted(axis, first))
        target.append(shifted(axis, int(low + first * (between + 1)), int(between + 1)))
    inner = Write(base.buffer, ravel(target, call.shape), x.view(shape, source).ref, tuple(shape))
    return g.assemble(call.shape, [base, inner])


# Indexing by data. As in XLA, a read is clamped to its array and a write outside is dropped.


def clamp(g: Graph, x: Array, last: int) -> tuple[Index, list[Array]]:
    """`x` as an index in [0, last], and the conditions on which it lay there already."""
    if x.ref.node is IOTA and x.ref.at.within(last + 1):
        return x.ref.at, []
    if x.dtype == WORD:
        x = g.map("min", WORD, x, g.constant(last + 1, WORD))
    x = convert(g, x, INT)
    inside = g.map("clamp", INT, x, detail=last + 1)
    return affine(0, [(inside.ref, 1)]), [g.map("eq", BOOL, inside, x)]


def _looked_up(g: Graph, x: Array, shape: Shape, axes: Sequence[Index]) -> Array:
    result = x.view(shape, axes)
    if any(isinstance(atom, Ref) for axis in axes for atom in axis.atoms()):
        return g.map("copy", x.dtype, result)  # a node of its own, which can be stored
    return result


def _window(g: Graph, outer: Shape, inner: Shape, starts: Sequence[Array]) -> list[Index]:
    corners = [clamp(g, x, n - m)[0] for x, n, m in zip(starts, outer, inner, strict=True)]
    return list(map(shifted, axes_of(inner), corners))


@rule("dynamic_slice")
def _dynamic_slice(g: Graph, call: Call, x: Array, *starts: Array) -> Array:
    return _looked_up(g, x, call.shape, _window(g, x.shape, call.shape, starts))


@rule("dynamic_update_slice")
def _dynamic_update_slice(g: Graph, call: Call, x: Array, new: Array, *starts: Array) -> Array:
    base, at = filled(x), ravel(_window(g, x.shape, new.shape, starts), x.shape)
    return g.assemble(x.shape, [base, Write(base.buffer, at, new.ref, new.shape)])


def _positions(
    g: Graph, table: Shape, indices: Array, shape: Shape, numbers: Any
) -> tuple[list[Index], Array | None]:
    """Where in the table each element of `shape` lies, and whether its window is inside.

    The `numbers` of a gather and of a scatter hold the same five things, under other names.
    """
    window, collapsed, indexed, table_batch, index_batch = numbers
    axes = axes_of(shape)
    batch = [axis for k, axis in enumerate(axes) if k not in window]
    sliced = [k for k in range(len(table)) if k not in (*collapsed, *table_batch)]
    at, conditions = [Index()] * len(table), []
    for k, own in zip(sliced, window, strict=True):
        at[k] = axes[own]
    for k, own in zip(table_batch, index_batch, strict=True):
        at[k] = batch[own]
    for column, k in enumerate(indexed):
        start = indices.view(shape, [*batch, Index(column)])
        corner, inside = clamp(g, start, table[k] - 1 - at[k].bounds[1])
        at[k] = shifted(at[k], corner)
        conditions += inside
    both = functools.partial(g.map, "and", BOOL)
    return at, functools.reduce(both, conditions) if conditions else None


@rule("gather")
def _gather(g: Graph, call: Call, x: Array, indices: Array) -> Array:
    at, inside = _positions(g, x.shape, indices, call.shape, call.params["dimension_numbers"])
    result = _looked_up(g, x, call.shape, at)
    if inside and call.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill = 2**64 - 1 if call.dtype == KEY else call.params["fill_value"]
        return g.map("select", x.dtype, inside, result, g.constant(fill, x.dtype))
    return result


@rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(g: Graph, call: Call, x: Array, indices: Array, new: Array) -> Array:
    op = call.name.partition("-")[2] or None
    if op is None and call.params["update_jaxpr"] is not None:
        raise Unsupported(".at[].apply")
    if not math.prod(new.shape):
        return x
    at, inside = _positions(g, x.shape, indices, new.shape, call.params["dimension_numbers"])
    guard = inside.ref if inside and call.params["mode"] != lax.GatherScatterMode.CLIP else None
    base = filled(x)
    update = Write(base.buffer, ravel(at, x.shape), new.ref, new.shape, op, guard)
    return g.assemble(x.shape, [base, update])


# Sums, and folds of other operations


def identity(op: str, dtype: np.dtype) -> Any:
    if dtype.kind == "f":
        return {"add": 0, "mul": 1, "max": -np.inf, "min": np.inf}[op]
    low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"mul": 1, "max": low, "min": high, "and": -1 if low else high}.get(op, 0)


def _fold(g: Graph, op: str, factors: Sequence[Array], rank: int) -> Array:
    """Fold the product of arrays of one shape along all their axes after the first `rank`."""
    shape, dtype = factors[0].shape, factors[0].dtype
    kept, over = shape[:rank], shape[rank:]
    if not math.prod(over):
        return g.constant(identity(op, dtype), dtype)._replace(shape=kept)
    if math.prod(over) == 1:  # as in XLA, a lone -0 stays, though a longer sum starts from 0
        return functools.reduce(functools.partial(g.map, "mul", dtype), factors)._replace(
            shape=kept
        )
    longest, size = _BLOCKS.get(op, (math.inf, 1))
    if math.prod(over) <= longest or dtype.kind != "f":
        return g.node(op, dtype, kept, [x.ref for x in factors], over=over)
    if len(over) > 1:
        return _fold(g, op, [_fold(g, op, factors, len(shape) - 1)], rank)
    blocks, rest = divmod(over[0], size)
    *lead, block, entry = axes_of(split := (*kept, blocks, size))
    main = [x.view(split, [*lead, shifted(block, entry, size)]) for x in factors]
    total = _fold(g, op, [_fold(g, op, main, rank + 1)], rank)
    last = shifted(axes_of((*kept, rest))[-1], blocks * size)
    tail = [x.view((*kept, rest), [*lead, last]) for x in factors]
    return g.map(op, dtype, total, _fold(g, op, tail, rank)) if rest else total


@rule("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor")
def _reduce(g: Graph, call: Call, *factors: Array) -> Array:
    """A sum may be given the two factors of its terms."""
    shape, axes = np.broadcast_shapes(*(x.shape for x in factors)), call.params["axes"]
    order = [*(k for k in range(len(shape)) if k not in axes), *sorted(axes)]
    op = {"sum": "add", "prod": "mul"}.get(call.name[7:], call.name[7:])
    moved = [_transposed(x._replace(shape=shape), order) for x in factors]
    return _fold(g, op, moved, len(call.shape))


@rule("dot_general")
def _dot(g: Graph, call: Call, *xs: Array) -> Array:
    summed, paired = call.params["dimension_numbers"]
    shape = (*call.shape, *(xs[0].shape[k] for k in summed[0]))
    axes, factors = axes_of(shape), []
    free = iter(axes[len(paired[0]) :])
    for x, inner, outer in zip(xs, summed, paired, strict=True):
        own = dict(zip(outer, axes, strict=False))
        own |= dict(zip(inner, axes[len(call.shape) :], strict=True))
        at = [own[k] if k in own else next(free) for k in range(len(x.shape))]
        factors.append(convert(g, x, call.dtype).view(shape, at))
    return _fold(g, "add", factors, len(call.shape))
