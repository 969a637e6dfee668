"""A `while` under `vmap`, as a loop over its rows with a plain `while` in each.

As JAX batches the loop, every row repeats until the slowest is done. In a loop of its own, a row
waits only for the other lanes of its vector, and a row that is done from the start costs nothing.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import Literal

from jaxopt_rl.engines.jaxprs import CALLS, ELEMENTWISE, opened, trace

_FOLDS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}


class _Entangled(Exception):
    """An operation of the loop may mix different rows."""


class _Row(NamedTuple):
    """One row of an array that depends on the carry. The axes of rows remain, with length 1."""

    array: Array


def by_rows(eqn: Any, used: Sequence[bool]) -> Any:
    """A jaxpr that does what the `while` does; None if the loop has no independent rows.

    Only the results that are `used` are computed. Each of the others is the carry's first value.
    """
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    shape = opened(test)[0].outvars[0].aval.shape
    start, end = eqn.params["cond_nconsts"], len(eqn.invars) - len(eqn.outvars)

    def rows(xs: Sequence[Array], index: tuple[Array, ...]) -> list[Array]:
        if len(index) < len(shape):
            return lax.map(lambda k: rows(xs, (*index, k)), lax.iota("int32", shape[len(index)]))

        def call(closed: Any, fixed: Sequence[Array], carry: list[Array]) -> list[Array]:
            return [_row(x, index) for x in _evaluate(closed, [*fixed, *map(_Row, carry)], index)]

        last = lax.while_loop(
            lambda carry: call(test, xs[:start], carry)[0].reshape(()),
            lambda carry: call(body, xs[start:end], carry),
            [_row(x, index) for x in xs[end:]],
        )
        return [x.reshape(x.shape[len(shape) :]) for x in itertools.compress(last, used)]

    def whole(*xs: Array) -> list[Array]:
        results = iter(rows(xs, ()))
        return [next(results) if is_used else x for x, is_used in zip(xs[end:], used, strict=True)]

    if not shape:
        return None
    try:
        shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars]
        return trace(whole, *shapes)[0]
    except _Entangled:
        return None


def _row(x: Any, index: tuple[Array, ...]) -> Array:
    if isinstance(x, _Row):
        return x.array
    for axis, k in enumerate(index if jax.typeof(x).shape else ()):
        if x.shape[axis] > 1:
            x = lax.dynamic_slice_in_dim(x, k, 1, axis, allow_negative_indices=False)
    return x


def _evaluate(closed: Any, inputs: list[Any], index: tuple[Array, ...]) -> list[Any]:
    """A jaxpr on one row. Loop invariants are computed for all rows, and the graph hoists them."""
    jaxpr, consts, names = opened(closed)
    known = dict(zip(names, [*consts, *inputs], strict=True))

    def read(name: Any) -> Any:
        return name.val if isinstance(name, Literal) else known[name]

    for eqn in jaxpr.eqns:
        xs, name = [read(x) for x in eqn.invars], eqn.primitive.name
        if name in CALLS:
            results = _evaluate(eqn.params[CALLS[name]], xs, index)
        elif any(isinstance(x, _Row) for x in xs):
            rows = [_row(x, index) for x in xs]
            results = [_Row(eqn.primitive.bind(*rows, **_on_row(eqn, len(index))))]
        else:
            results = eqn.primitive.bind(*xs, **eqn.params)
            results = results if eqn.primitive.multiple_results else [results]
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _on_row(eqn: Any, rank: int) -> dict[str, Any]:
    """The parameters of an operation on one row of each operand."""
    name, params = eqn.primitive.name, eqn.params
    before, after = (x.aval.shape for x in (eqn.invars[0], eqn.outvars[0]))
    if (
        name in ELEMENTWISE
        or name == "bitcast_convert_type"
        or (name in _FOLDS and min(params["axes"], default=rank) >= rank)
    ):
        return params
    kept = tuple(params.get("broadcast_dimensions", ()))[:rank] == tuple(range(rank))
    if name == "broadcast_in_dim" and kept and before[:rank] == after[:rank]:
        return params | {"shape": (1,) * rank + after[rank:]}
    raise _Entangled
