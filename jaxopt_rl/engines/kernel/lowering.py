"""From a jaxpr to the graph: calls, loops and branches here, and the rest by look-up.

A primitive is looked up in `rules`, then among the native `operations`, and then in `rewrites`.
"""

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
    Buffer,
    Constant,
    Elementwise,
    For,
    Graph,
    If,
    Scope,
    Tensor,
    While,
    Write,
)
from jaxopt_rl.engines.kernel.indices import Ref, axes_of, index_of, row_major, shifted
from jaxopt_rl.engines.kernel.operations import OPERATIONS
from jaxopt_rl.engines.kernel.row_loops import by_rows
from jaxopt_rl.engines.kernel.rules import RULES, Call, clamp, write_of

_TYPES = {"bool", "float32", "int8", "int16", "int32", "uint8", "uint16", "uint32"}
Factors = list[Tensor] | None  # of an operand, if it is a product that nothing else reads


def dtype_of(aval: Any) -> np.dtype:
    name = str(getattr(aval, "dtype", aval))
    if name not in _TYPES and name != "key<fry>":
        raise Unsupported(f"arrays of {name}")
    return np.dtype(name) if name in _TYPES else KEY


def _constant(g: Graph, value: Any, aval: Any) -> Tensor:
    """A random key becomes one number."""
    if jax.dtypes.issubdtype(getattr(value, "dtype", int), jax.dtypes.prng_key):
        value = np.ascontiguousarray(jax.random.key_data(value)).view(KEY)[..., 0]
    return g.constant(value, dtype_of(aval))


def lower(g: Graph, closed: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Add a jaxpr's work to the graph, and give its results."""
    jaxpr, consts, names = opened(closed)
    constants = [_constant(g, x, name.aval) for x, name in zip(consts, names, strict=False)]
    known = dict(zip(names, [*constants, *inputs], strict=True))
    all_reads = [*(name for eqn in jaxpr.eqns for name in eqn.invars), *jaxpr.outvars]
    uses = collections.Counter(map(id, all_reads))  # by `id`, since a literal has no hash
    products: dict[int, list[Tensor]] = {}

    def read(name: Any) -> Tensor:
        return _constant(g, name.val, name.aval) if isinstance(name, Literal) else known[name]

    for eqn in jaxpr.eqns:
        operands = [read(name) for name in eqn.invars]
        row_by_row = None
        if eqn.primitive.name == "while" and not eqn.effects:
            row_by_row = by_rows(eqn, [uses[id(name)] > 0 for name in eqn.outvars])
        if row_by_row:
            results = lower(g, row_by_row, operands)
        else:
            results = _equation(g, eqn, operands, [products.get(id(x)) for x in eqn.invars])
        known.update(zip(eqn.outvars, results, strict=True))
        # Products are fused with their only sum here, never by LLVM, so every target rounds alike.
        fusable = eqn.primitive.name == "mul" and uses[id(eqn.outvars[0])] == 1
        if fusable and operands[0].dtype == operands[1].dtype == REAL:
            products[id(eqn.outvars[0])] = operands
    return [read(name) for name in jaxpr.outvars]


def _equation(g: Graph, eqn: Any, xs: list[Tensor], factors: list[Factors]) -> list[Tensor]:
    name, avals = eqn.primitive.name, [result.aval for result in eqn.outvars]
    if name in CALLS:
        return lower(g, eqn.params[CALLS[name]], xs)
    if eqn.effects and name not in _CONTROL:
        raise Unsupported(name)
    dtypes = [dtype_of(aval) for aval in avals]
    if not eqn.effects and not any(aval.size for aval in avals):
        return [g.constant(np.zeros(x.shape), t) for x, t in zip(avals, dtypes, strict=True)]
    if name in _CONTROL:
        return _CONTROL[name](g, eqn, xs)
    if name in ("add", "sub") and any(factors):
        return [_multiply_add(g, name, xs, factors)]
    if name == "reduce_sum" and factors[0]:
        xs = factors[0]
    call = Call(name, eqn.params, avals[0].shape, dtypes[0])
    if name in RULES:
        results = RULES[name](g, call, *xs)
    elif name in OPERATIONS and OPERATIONS[name].is_primitive:
        results = g.map(name, call.dtype, *xs)
    else:
        return lower(g, rewrites.rewritten(eqn), xs)
    return results if isinstance(results, list) else [results.broadcast(call.shape)]


def _multiply_add(g: Graph, name: str, xs: list[Tensor], factors: list[Factors]) -> Tensor:
    """A sum or a difference with a product on one side, as one `fma`."""
    left, right = factors
    if left:
        (x, y), z = left, xs[1]
        return g.map("fma", REAL, x, y, g.map("neg", REAL, z) if name == "sub" else z)
    assert right
    (x, y), z = right, xs[0]
    return g.map("fma", REAL, g.map("neg", REAL, x) if name == "sub" else x, y, z)


def write_carries(
    g: Graph, scope: Scope, carries: Sequence[Buffer], values: Sequence[Tensor]
) -> None:
    """End a pass. The new values may read the old carries, so all go to temporaries first."""
    temporaries = [write_of(x) for x in values]
    for write in temporaries:
        g.write_result(write, scope)
    for carry, write in zip(carries, temporaries, strict=True):
        g.write_result(write_of(g.read(write.buffer, write.shape, scope), carry), scope)
    scope.outputs += carries


def _initial_carries(g: Graph, parent: Scope, values: Sequence[Tensor]) -> list[Buffer]:
    writes = [write_of(x) for x in values]
    for write in writes:
        g.write(write, parent)
    return [write.buffer for write in writes]


def _read(g: Graph, buffers: Sequence[Buffer], like: Sequence[Any], scope: Scope) -> list[Tensor]:
    return [g.read(buffer, x.shape, scope) for buffer, x in zip(buffers, like, strict=True)]


def _buffers_for(names: Sequence[Any]) -> list[Buffer]:
    return [Buffer(name.aval.size, dtype_of(name.aval)) for name in names]


def _scan(g: Graph, eqn: Any, xs: list[Tensor]) -> list[Tensor]:
    start, size = scan_sizes(eqn)
    fixed, first, scanned = xs[:start], xs[start : start + size], xs[start + size :]
    stacks, avals = _buffers_for(eqn.outvars[size:]), [name.aval for name in eqn.outvars]
    parent = g.scope_for((x.ref for x in xs), may_not_end=may_not_end(eqn))
    if not eqn.params["length"]:
        return [*first, *_read(g, stacks, avals[size:], parent)]
    carries = _initial_carries(g, parent, first)
    loop = For(parent, eqn.params["length"], eqn.params["reverse"])
    counter = index_of(loop)
    with g.inside(loop):
        rows = [x.view(x.shape[1:], [counter, *axes_of(x.shape[1:])]) for x in scanned]
        new = lower(g, eqn.params["jaxpr"], [*fixed, *_read(g, carries, first, loop), *rows])
        for stack, row in zip(stacks, new[size:], strict=True):
            at = shifted(counter, row_major(row.shape), math.prod(row.shape))
            g.write_result(Write(stack, at, row.ref, row.shape), loop)
        write_carries(g, loop, carries, new[:size])
        loop.outputs += stacks
    return _read(g, [*carries, *stacks], avals, parent)


def _while(g: Graph, eqn: Any, xs: list[Tensor]) -> list[Tensor]:
    """The test's result is carried too, so the loop has one body."""
    start, end = eqn.params["cond_nconsts"], len(xs) - len(eqn.outvars)
    if _passes_once(eqn):
        return _once(g, eqn, xs[start:end], xs[end:])

    def with_tests(values: Sequence[Tensor]) -> list[Tensor]:
        """Under `vmap` each row has a test of its own, and the loop goes on while any holds."""
        (by_row,) = lower(g, eqn.params["cond_jaxpr"], [*xs[:start], *values])
        return [g.reduce("or", [by_row], 0) if by_row.shape else by_row, by_row, *values]

    first = with_tests(xs[end:])
    parent = g.scope_for((x.ref for x in (*xs, *first)), may_not_end=True)
    carries = _initial_carries(g, parent, first)
    loop = While(parent, carries[0])
    _, by_row, *old = _read(g, carries, first, loop)
    with g.inside(loop):
        new = lower(g, pruned(eqn.params["body_jaxpr"]), [*xs[start:end], *old])
        if by_row.shape:
            pairs = zip(new, old, strict=True)
            new = [g.map("select", x.dtype, by_row.broadcast(x.shape), x, y) for x, y in pairs]
        write_carries(g, loop, carries, with_tests(new))
    return _read(g, carries, first, parent)[2:]


def _passes_once(eqn: Any) -> bool:
    """Whether a `while` tests its first carry, and clears it. `core.branches.when` is one."""
    (test, _, _), (body, _, _) = opened(eqn.params["cond_jaxpr"]), opened(eqn.params["body_jaxpr"])
    flag, cleared = test.invars[eqn.params["cond_nconsts"] :][:1], body.outvars[:1]
    if not flag or test.eqns or test.outvars[0] is not flag[0] or flag[0].aval.shape:
        return False
    return isinstance(cleared[0], Literal) and not cleared[0].val


def _once(g: Graph, eqn: Any, fixed: list[Tensor], first: list[Tensor]) -> list[Tensor]:
    """As a branch that updates its operands in place, and within which the flag is known."""
    flag, *values = first
    parent = g.scope_for((x.ref for x in (*fixed, *first)), may_not_end=True)
    test = g.map("and", BOOL, flag, flag)  # in a register, which no update in place can change
    carries, scope = _initial_carries(g, parent, values), If(parent, test.ref)
    with g.inside(scope):
        inputs = [*fixed, g.constant(True, BOOL), *_read(g, carries, values, scope)]
        write_carries(g, scope, carries, lower(g, pruned(eqn.params["body_jaxpr"]), inputs)[1:])
    return [g.constant(False, BOOL), *_read(g, carries, values, parent)]


def _cond(g: Graph, eqn: Any, operands: list[Tensor]) -> list[Tensor]:
    which, *xs = operands
    branches, platforms = eqn.params["branches"], eqn.params.get("branches_platforms")
    if platforms:  # every target takes the CPU's branch, and so rounds alike
        taken = [k for k, names in enumerate(platforms) if names is None or "cpu" in names]
        return lower(g, branches[taken[0]], xs)
    node = which.ref.node
    if isinstance(node, Elementwise) and node.op == "convert":
        source = node.operands[0].node
        if isinstance(source, Constant) and source.dtype == BOOL:
            return lower(g, branches[min(int(source.value), len(branches) - 1)], xs)
    index = Tensor(Ref(IOTA, clamp(g, which, len(branches) - 1)[0]))
    tests = [g.map("eq", BOOL, index, g.constant(k, index.dtype)) for k in range(len(branches))]
    parent = g.scope_for((x.ref for x in (*tests, *xs)), may_not_end=may_not_end(eqn))
    outputs = _buffers_for(eqn.outvars)
    # A result that some branch passes through starts as its operand, and is updated in place.
    passed = [_passed_through(branch) for branch in branches]
    sources = {k: j for through in passed for k, j in through.items()}
    for k, j in sources.items():
        g.write(write_of(xs[j], outputs[k]), parent)
    for test, branch, through in zip(tests, branches, passed, strict=True):
        scope, inputs = If(parent, test.ref), list(xs)
        for k, j in sources.items():
            inputs[j] = g.read(outputs[k], xs[j].shape, scope)
        changed = [k for k in range(len(outputs)) if through.get(k, -1) != sources.get(k)]
        with g.inside(scope):
            results = lower(g, branch, inputs)
            write_carries(g, scope, [outputs[k] for k in changed], [results[k] for k in changed])
    return _read(g, outputs, [name.aval for name in eqn.outvars], parent)


def _passed_through(branch: Any) -> dict[int, int]:
    """For each result that is just an operand, the operand's position."""
    jaxpr, consts, names = opened(branch)
    operands = {id(name): j for j, name in enumerate(names[len(consts) :])}
    return {k: operands[id(x)] for k, x in enumerate(jaxpr.outvars) if id(x) in operands}


_CONTROL = {"scan": _scan, "while": _while, "cond": _cond}
