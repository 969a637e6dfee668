"""`vmap` with the run axis last, so that a processor's vector lanes hold different runs.

`jax.vmap` puts runs first. The innermost loops are then over a handful of states or actions,
which leaves most lanes idle. `runs_last(f)` means exactly `f`, but under `vmap` it replays f's
operations with one more axis at the end of every per-run array. An operation without a rule in
`lane_rules` goes through `jax.vmap`, so any JAX code works.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from jaxopt_rl.engines.jaxprs import nested, opened, scan_sizes
from jaxopt_rl.engines.xla.lane_rules import Value, apply_rule

Jaxpr = Any  # a closed jaxpr; its class differs between JAX releases
Known = dict[Any, Value]  # the values of a jaxpr's variables

# Cheaper to repeat inside a loop than to store and read.
_FREE = {"broadcast_in_dim", "iota", "reshape", "slice", "squeeze"}


def runs_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(shared, *arguments)`, where `shared` is what runs usually have in common."""

    def traced(shared: Any, *arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(shared, *arguments)
        jaxpr, consts, _ = opened(closed)
        operands = (name.aval for equation in nested(jaxpr.eqns) for name in equation.invars)
        if not all(isinstance(x, jax.core.ShapedArray) for x in operands):
            return function(shared, *arguments)  # a reference has no axis that we could move
        # Captured values become arguments, since a rule cannot see batched closures.
        leaves = [*consts, *jax.tree.leaves((shared, arguments))]
        common = range(len(consts), len(consts) + len(jax.tree.leaves(shared)))
        outputs = _batchable(jaxpr, common, [False] * len(leaves))(*leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return traced


def _batchable(jaxpr: Any, common: range, batched: Sequence[bool]) -> Callable[..., list[Array]]:
    """The jaxpr as a function of leaves, of which the `batched` ones have runs on axis 0."""

    def plain(*leaves: Array) -> list[Array]:
        width = next((len(x) for x, has in zip(leaves, batched, strict=True) if has), 0)
        inputs = [
            Value(jnp.moveaxis(x, 0, -1) if has else x, has)
            for x, has in zip(leaves, batched, strict=True)
        ]
        outputs = _replay(jaxpr, inputs, width, {})
        return [jnp.moveaxis(x.spread(width), -1, 0) if width else x.array for x in outputs]

    def rule(size: int, outer: list[bool], *leaves: Array) -> tuple[list[Array], list[bool]]:
        width = next(
            (x.shape[o] for x, has, o in zip(leaves, batched, outer, strict=True) if has), 0
        )
        if not width:
            outputs = _batchable(jaxpr, common, outer)(*leaves)
        elif any(outer[i] and not batched[i] for i in common):
            # One MDP for each group of runs: merging the axes would copy it for every run.
            outputs = jax.vmap(plain, [0 if has else None for has in outer])(*leaves)
        else:
            merged = [_merge(*x, size, width) for x in zip(leaves, outer, batched, strict=True)]
            either = [a or b for a, b in zip(outer, batched, strict=True)]
            flat = _batchable(jaxpr, common, either)(*merged)
            outputs = [x.reshape(size, width, *x.shape[1:]) for x in flat]
        return outputs, [True] * len(outputs)

    function = jax.custom_batching.custom_vmap(plain)
    function.def_vmap(rule)
    return function


def _merge(x: Array, outer: bool, inner: bool, size: int, width: int) -> Array:
    if not (outer or inner):
        return x
    x = x if outer else x[None]
    x = x if inner else x[:, None]
    return jnp.broadcast_to(x, (size, width, *x.shape[2:])).reshape(size * width, *x.shape[2:])


def _replay(
    jaxpr: Any, inputs: Sequence[Value], width: int, known: Known, store_sums: bool = False
) -> list[Value]:
    known = known | dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    for equation in jaxpr.eqns:
        if not (equation.outvars and equation.outvars[0] in known):
            _evaluate(equation, known, width)
            if store_sums and equation.primitive.name == "reduce_sum":
                known[equation.outvars[0]].store()
    return [_read(name, known) for name in jaxpr.outvars]


def _read(name: Any, known: Known) -> Value:
    return Value(name.val, False) if isinstance(name, Literal) else known[name]


def _evaluate(equation: Any, known: Known, width: int) -> None:
    operands = [_read(name, known) for name in equation.invars]
    control = _CONTROL.get(equation.primitive.name) if any(x.batched for x in operands) else None
    if control and control is not _inline:
        operands = [x.stored() for x in operands]
    results = control(equation, operands, width) if control else None
    if results is None:
        results = apply_rule(equation, operands, width)
    known.update(zip(equation.outvars, results, strict=True))


def _call(
    closed: Jaxpr, inputs: Sequence[Value], width: int, known: Known | None = None, **options: bool
) -> list[Value]:
    jaxpr, consts, _ = opened(closed)
    inputs = [*(Value(x, False) for x in consts), *inputs]
    return _replay(jaxpr, inputs, width, known or {}, **options)


def _hoist(body: Jaxpr, fixed: Sequence[Value], width: int) -> Known:
    """Compute a loop's invariants ahead of it. XLA on the CPU does not hoist them."""
    jaxpr = opened(body)[0]
    known, kept = dict(zip(jaxpr.invars, fixed, strict=False)), {}
    for equation in jaxpr.eqns:
        ready = all(isinstance(name, Literal) or name in known for name in equation.invars)
        if ready and not equation.effects:
            _evaluate(equation, known, width)
            if equation.primitive.name not in _FREE:
                kept.update({name: known[name].stored() for name in equation.outvars})
    return kept


def _depends(closed: Jaxpr, batched: Sequence[bool]) -> list[bool]:
    """Which outputs may differ between runs, given which inputs do."""
    jaxpr = opened(closed)[0]
    varying = {name for name, has in zip(jaxpr.invars, batched, strict=True) if has}

    def varies(name: Any) -> bool:
        return not isinstance(name, Literal) and name in varying

    for equation in jaxpr.eqns:
        if any(map(varies, equation.invars)):
            varying.update(equation.outvars)
    return [varies(name) for name in jaxpr.outvars]


def _settle(body: Jaxpr, *groups: Sequence[Value]) -> list[bool]:
    """Which of a loop's carried values vary between runs, found as a fixed point."""
    before, carried, after = ([x.batched for x in group] for group in groups)
    while True:
        outputs = _depends(body, [*before, *carried, *after])
        grown = [a or b for a, b in zip(carried, outputs, strict=False)]
        if grown == carried:
            return carried
        carried = grown


def _unwrap(values: Sequence[Value], batched: Sequence[bool], width: int) -> list[Array]:
    return [x.spread(width) if has else x.array for x, has in zip(values, batched, strict=True)]


def _wrap(arrays: Sequence[Array], batched: Sequence[bool]) -> list[Value]:
    return [Value(x, has) for x, has in zip(arrays, batched, strict=True)]


def _scan(equation: Any, operands: list[Value], width: int) -> list[Value] | None:
    options = equation.params
    if not options["length"]:
        return None
    body, (end, size) = options["jaxpr"], scan_sizes(equation)
    fixed, first, scanned = operands[:end], operands[end : end + size], operands[end + size :]
    carried, sliced = _settle(body, fixed, first, scanned), [x.batched for x in scanned]
    emitted = _depends(body, [x.batched for x in fixed] + carried + sliced)[size:]

    known = _hoist(body, fixed, width)

    # XLA does not vectorize a kernel that looks a shared number up at a variable position.
    # So each pass gets its shared inputs through the carry, from the pass before.
    start, shift = (-1, 1) if options["reverse"] else (0, -1)
    shared = [x.array for x in scanned if not x.batched]

    def step(carry: Any, rows: Any) -> tuple[Any, list[Array]]:
        (state, ready), (own, following) = carry, rows
        sources = iter(ready), iter(own)
        row = [Value(next(sources[has]), has, costly=has) for has in sliced]
        outputs = _call(body, [*fixed, *_wrap(state, carried), *row], width, known)
        state = _unwrap(outputs[:size], carried, width)
        return (state, following), _unwrap(outputs[size:], emitted, width)

    (last, _), rows = lax.scan(
        step,
        (_unwrap(first, carried, width), [x[start] for x in shared]),
        ([x.array for x in scanned if x.batched], [jnp.roll(x, shift, 0) for x in shared]),
        **{name: options[name] for name in ("length", "reverse", "unroll")},
    )
    return _wrap([*last, *rows], carried + emitted)


def _while(equation: Any, operands: list[Value], width: int) -> list[Value] | None:
    test, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    start, end = equation.params["cond_nconsts"], len(operands) - len(equation.outvars)
    for_test, fixed, first = operands[:start], operands[start:end], operands[end:]
    carried = _settle(body, fixed, first, [])
    apart = _depends(test, [x.batched for x in for_test] + carried)[0]  # runs end one by one
    carried = [True] * len(first) if apart else carried
    known = _hoist(body, fixed, width)

    def going(carry: list[Array]) -> Array:
        return _call(test, [*for_test, *_wrap(carry, carried)], width)[0].array

    def step(carry: list[Array]) -> list[Array]:
        # In a search, XLA would repeat the body's sums for each part of the carry.
        outputs = _call(body, [*fixed, *_wrap(carry, carried)], width, known, store_sums=apart)
        new = _unwrap(outputs, carried, width)
        if not (apart or opened(test)[0].outvars[0].aval.ndim):
            return new
        # Under `vmap` the test has an entry for each row, and a row that is done keeps its carry.
        rows = Value(going(carry), apart)
        return [_where(rows, *x, width) for x in zip(new, carry, carried, strict=True)]

    last = lax.while_loop(lambda carry: jnp.any(going(carry)), step, _unwrap(first, carried, width))
    return _wrap(last, carried)


def _where(rows: Value, new: Array, old: Array, batched: bool, width: int) -> Array:
    mask = rows.spread(width) if batched else rows.array
    axes = [*range(mask.ndim - batched), *[new.ndim - 1] * batched]
    return lax.select(lax.broadcast_in_dim(mask, new.shape, axes), new, old)


def _cond(equation: Any, operands: list[Value], width: int) -> list[Value] | None:
    index, *inputs = operands
    if index.batched or equation.params.get("branches_platforms"):
        return None
    branches = equation.params["branches"]
    each = [_depends(branch, [x.batched for x in inputs]) for branch in branches]
    batched = [any(column) for column in zip(*each, strict=True)]
    taken = [lambda b=b: _unwrap(_call(b, inputs, width), batched, width) for b in branches]
    return _wrap(lax.switch(index.array, taken), batched)


def _inline(equation: Any, operands: list[Value], width: int) -> list[Value]:
    return _call(equation.params["jaxpr"], operands, width)


_CONTROL: dict[str, Callable[[Any, list[Value], int], list[Value] | None]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "jit": _inline,
}
