"""Reading jaxprs, in ways that hold for every JAX release that we allow."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

# Primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
}


def opened(closed: Any) -> tuple[Any, Sequence[Any], list[Any]]:
    """A jaxpr, its constants, and the names of those and then of its arguments."""
    closed, consts = (
        closed if isinstance(closed, tuple) else (closed, getattr(closed, "consts", ()))
    )
    jaxpr = getattr(closed, "jaxpr", closed)
    return jaxpr, consts, [*jaxpr.constvars, *jaxpr.invars]


def trace(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """The jaxpr without its dead code, and the shapes of its results.

    It has its own copy of every constant, since the caller may change theirs before it is compiled.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return _copied(pruned(closed), {}), shapes


def _copied(x: Any, copies: dict[int, tuple[Any, Any]]) -> Any:
    """Any part of a jaxpr, with new arrays. What was one object stays one, to be compiled once."""
    if id(x) not in copies:
        copies[id(x)] = x, _copy(x, lambda part: _copied(part, copies))  # `x` keeps its id taken
    return copies[id(x)][1]


def _copy(x: Any, copied: Callable[[Any], Any]) -> Any:
    if isinstance(x, np.ndarray):
        return x.copy()
    if isinstance(x, jax.Array):  # it may be a view of a NumPy array, or be donated later
        return jax.device_put(x, may_alias=False).block_until_ready()
    if isinstance(x, Literal):
        return Literal(copied(x.val), x.aval)
    if isinstance(x, Jaxpr | ClosedJaxpr):  # one class in newer releases
        jaxpr, consts, _ = opened(x)
        eqns = [e.replace(invars=copied(e.invars), params=copied(e.params)) for e in jaxpr.eqns]
        jaxpr = jaxpr.replace(eqns=eqns, outvars=copied(jaxpr.outvars))
        return ClosedJaxpr(jaxpr, copied(consts)) if isinstance(x, ClosedJaxpr) else jaxpr
    if type(x) is dict:
        return {key: copied(value) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(map(copied, x))
    if isinstance(x, tuple) and any(isinstance(part, ClosedJaxpr) for part in x):
        return type(x)(*map(copied, x))  # a named tuple, as of a solver
    return x


def pruned(closed: Any) -> Any:
    """Without its dead code. JAX does not look for that in the body of a `while`."""
    jaxpr, consts, _ = opened(closed)
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0], consts


def evaluate(closed: Any, *arguments: Any) -> list[Any]:
    jaxpr, consts, _ = opened(closed)
    return jax.core.eval_jaxpr(jaxpr, consts, *arguments)


def nested(equations: Sequence[Any]) -> Iterator[Any]:
    """The equations, with all those inside them."""
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from nested(inner.eqns)


def may_not_end(equation: Any) -> bool:
    """Such work must not move to where it would be done without being asked for."""
    return any(inner.primitive.name == "while" for inner in nested([equation]))


def scan_sizes(equation: Any) -> tuple[int, int]:
    """How many operands of a scan are fixed, and how many are carried."""
    body = opened(equation.params["jaxpr"])[0]

    def stacked(outside: Any, inside: Any) -> int:
        # Read from the shapes, since the parameters differ between releases.
        return sum(a.aval.ndim > b.aval.ndim for a, b in zip(outside, inside, strict=True))

    carried = len(equation.outvars) - stacked(equation.outvars, body.outvars)
    return len(equation.invars) - stacked(equation.invars, body.invars) - carried, carried
