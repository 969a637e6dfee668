"""Reading jaxprs, in ways that hold for every JAX release that we allow."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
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
    """The jaxpr without its dead code, and the shapes of its results."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return pruned(closed), shapes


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
