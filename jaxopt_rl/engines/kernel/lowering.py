"""From a jaxpr to the graph: calls, loops and branches, and a rule for everything else."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxopt_rl.engines.contract import Unsupported
from jaxopt_rl.engines.jaxprs import CALLS, may_not_end, opened, pruned, scan_sizes
from jaxopt_rl.engines.kernel import rewrites
from jaxopt_rl.engines.kernel.graph import (
    BOOL,
    IOTA,
    KEY,
    REAL,
    Array,
    Buffer,
    Graph,
    Scope,
    Write,
    whole,
)
from jaxopt_rl.engines.kernel.indices import Ref, affine, axes_of, shifted
from jaxopt_rl.engines.kernel.row_loops import by_rows
from jaxopt_rl.engines.kernel.rules import RULES, Call, clamp, filled, rule

_TYPES = {"bool", "float32", "int8", "int16", "int32", "uint8", "uint16", "uint32"}


def dtype_of(aval: Any) -> np.dtype:
    name = str(getattr(aval, "dtype", aval))
    if name not in _TYPES and name != "key<fry>":
        raise Unsupported(f"arrays of {name}")
    return np.dtype(name) if name in _TYPES else KEY


def words_of(value: Any) -> np.ndarray:
    """A NumPy array of the same shape, in which a key is one number."""
    if not jax.dtypes.issubdtype(getattr(value, "dtype", int), jax.dtypes.prng_key):
        return np.asarray(value)
    return np.ascontiguousarray(jax.random.key_data(value)).view(KEY)[..., 0]


def lower(g: Graph, closed: Any, inputs: Sequence[Array]) -> list[Array]:
    """The results of a jaxpr."""
    jaxpr, consts, names = opened(closed)
    given = [
        g.constant(words_of(x), dtype_of(name.aval)) for x, name in zip(consts, names, strict=False)
    ]
    known = dict(zip(names, [*given, *inputs], strict=True))
    read_by = [*(name for eqn in jaxpr.eqns for name in eqn.invars), *jaxpr.outvars]
    uses = collections.Counter(map(id, read_by))
    products: dict[int, list[Array]] = {}

    def read(name: Any) -> Array:
        if isinstance(name, Literal):
            return g.constant(words_of(name.val), dtype_of(name.aval))
        return known[name]

    for eqn in jaxpr.eqns:
        operands = [read(name) for name in eqn.invars]
        factors = [products.get(id(name)) for name in eqn.invars]
        used = [uses[id(name)] > 0 for name in eqn.outvars]
        parted = eqn.primitive.name == "while" and not eqn.effects and by_rows(eqn, used)
        results = lower(g, parted, operands) if parted else _apply(g, eqn, operands, factors)
        known.update(zip(eqn.outvars, results, strict=True))
        # Products are fused with their only sum here, never by LLVM, so every target rounds alike.
        fusable = eqn.primitive.name == "mul" and uses[id(eqn.outvars[0])] == 1
        if fusable and operands[0].dtype == operands[1].dtype == REAL:
            products[id(eqn.outvars[0])] = operands
    return [read(name) for name in jaxpr.outvars]


def _apply(g: Graph, eqn: Any, xs: list[Array], factors: list[Any]) -> list[Array]:
    name, avals = eqn.primitive.name, [result.aval for result in eqn.outvars]
    if name in CALLS:
        return lower(g, eqn.params[CALLS[name]], xs)
    if eqn.effects and name not in ("scan", "while", "cond"):
        raise Unsupported(name)
    dtypes = [dtype_of(aval) for aval in avals]
    if not eqn.effects and not any(aval.size for aval in avals):
        return [g.constant(np.zeros(x.shape), t) for x, t in zip(avals, dtypes, strict=True)]
    if name in ("scan", "while", "cond"):
        return RULES[name](g, eqn, *xs)
    call = Call(name, eqn.params, avals[0].shape, dtypes[0])
    if name == "reduce_sum" and factors[0]:
        xs = factors[0]
    elif name in ("add", "sub") and any(factors):
        side = 0 if factors[0] else 1
        terms = [*factors[side], xs[1 - side]]
        if name == "sub":
            terms[0 if side else 2] = g.map("neg", REAL, terms[0 if side else 2])
        return [g.map("fma", REAL, *terms)]
    if name not in RULES:
        return lower(g, rewrites.rewritten(eqn), xs)
    results = RULES[name](g, call, *xs)
    return results if isinstance(results, list) else [results._replace(shape=call.shape)]


def carry_on(g: Graph, scope: Scope, buffers: Sequence[Buffer], values: Sequence[Array]) -> None:
    """End a pass by setting its buffers. The values may read them, so all are computed first."""
    drafts = [filled(x) for x in values]
    for draft in drafts:
        g.write(draft, scope, last=True)
    for buffer, draft in zip(buffers, drafts, strict=True):
        g.write(filled(g.read(draft.buffer, draft.shape, scope), buffer), scope, last=True)
    scope.outputs += buffers


def _begin(g: Graph, parent: Scope, values: Sequence[Array]) -> list[Buffer]:
    writes = [filled(x) for x in values]
    for write in writes:
        g.write(write, parent)
    return [write.buffer for write in writes]


def _held(g: Graph, buffers: Sequence[Buffer], like: Sequence[Any], scope: Scope) -> list[Array]:
    return [g.read(buffer, x.shape, scope) for buffer, x in zip(buffers, like, strict=True)]


def _empty(names: Sequence[Any]) -> list[Buffer]:
    return [Buffer(name.aval.size, dtype_of(name.aval)) for name in names]


@rule("scan")
def _scan(g: Graph, eqn: Any, *xs: Array) -> list[Array]:
    start, size = scan_sizes(eqn)
    fixed, first, scanned = xs[:start], xs[start : start + size], xs[start + size :]
    stacks, avals = _empty(eqn.outvars[size:]), [name.aval for name in eqn.outvars]
    parent = g.scope_for((x.ref for x in xs), endless=may_not_end(eqn))
    if not eqn.params["length"]:
        return [*first, *_held(g, stacks, avals[size:], parent)]
    buffers = _begin(g, parent, first)
    loop = Scope("for", parent, eqn.params["length"], reverse=eqn.params["reverse"])
    counter = affine(0, [(loop, 1)])
    with g.inside(loop):
        rows = [x.view(x.shape[1:], [counter, *axes_of(x.shape[1:])]) for x in scanned]
        new = lower(g, eqn.params["jaxpr"], [*fixed, *_held(g, buffers, first, loop), *rows])
        for stack, row in zip(stacks, new[size:], strict=True):
            at = shifted(counter, whole(row.shape), math.prod(row.shape))
            g.write(Write(stack, at, row.ref, row.shape), loop, last=True)
        carry_on(g, loop, buffers, new[:size])
        loop.outputs += stacks
    return _held(g, [*buffers, *stacks], avals, parent)


@rule("while")
def _while(g: Graph, eqn: Any, *xs: Array) -> list[Array]:
    """Whether to go on is carried too, so the loop has one body."""
    start, end = eqn.params["cond_nconsts"], len(xs) - len(eqn.outvars)

    def tested(values: Sequence[Array]) -> list[Array]:
        (going,) = lower(g, eqn.params["cond_jaxpr"], [*xs[:start], *values])
        if going.shape:  # under vmap each element has its own test
            return [g.node("or", BOOL, (), [going.ref], over=going.shape), going, *values]
        return [going, going, *values]

    first = tested(xs[end:])
    parent = g.scope_for((x.ref for x in (*xs, *first)), endless=True)
    buffers = _begin(g, parent, first)
    loop = Scope("while", parent)
    going, each, *old = _held(g, buffers, first, loop)
    loop.test = going.ref
    with g.inside(loop):
        new = lower(g, pruned(eqn.params["body_jaxpr"]), [*xs[start:end], *old])
        if each.shape:
            pairs = zip(new, old, strict=True)
            new = [g.map("select", x.dtype, each._replace(shape=x.shape), x, y) for x, y in pairs]
        carry_on(g, loop, buffers, tested(new))
    return _held(g, buffers, first, parent)[2:]


@rule("cond")
def _cond(g: Graph, eqn: Any, which: Array, *xs: Array) -> list[Array]:
    branches, platforms = eqn.params["branches"], eqn.params.get("branches_platforms")
    if platforms:  # one choice for all targets
        taken = [k for k, names in enumerate(platforms) if names is None or "cpu" in names]
        return lower(g, branches[taken[0]], xs)
    index = Array(Ref(IOTA, clamp(g, which, len(branches) - 1)[0]))
    tests = [g.map("eq", BOOL, index, g.constant(k, index.dtype)) for k in range(len(branches))]
    parent = g.scope_for((x.ref for x in (*tests, *xs)), endless=may_not_end(eqn))
    buffers = _empty(eqn.outvars)
    for test, branch in zip(tests, branches, strict=True):
        scope = Scope("if", parent, 1, test.ref)
        with g.inside(scope):
            carry_on(g, scope, buffers, lower(g, branch, xs))
    return _held(g, buffers, [name.aval for name in eqn.outvars], parent)


@rule("platform_index")
def _platform(g: Graph, call: Call) -> Array:
    return g.constant(0, call.dtype)  # only `cond` reads it, and that ignores it
