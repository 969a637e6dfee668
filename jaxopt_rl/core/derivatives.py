"""A fast function with the derivative of a plain one."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

Function = Callable[..., Any]


def of_tracers(function: Function, *arguments: Any) -> tuple[Function, list[Array]]:
    """`function` of the traced leaves alone, and those. The others stay concrete for checks."""
    leaves, structure = jax.tree.flatten(arguments)
    traced = [i for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
    partial = _of_some(lambda *all_: function(*jax.tree.unflatten(structure, all_)), leaves, traced)
    return partial, [leaves[i] for i in traced]


def differentiated_as(
    plain: Function, fast: Function, around: Callable[[Function], Function] = lambda f: f
) -> Function:
    """`fast`, whose derivative is that of `plain`, called through `around`."""

    def rule(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        # What does not move is not differentiated, so a loop that only it enters may be a `while`.
        moving = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]

        def pushed(primals: Sequence[Array], dots: list[Array]) -> Any:
            return jax.jvp(_of_some(plain, primals, moving), [primals[i] for i in moving], dots)

        outputs, dots = around(pushed)(primals, [tangents[i] for i in moving])
        return outputs, jax.tree.map(_tangent, outputs, dots)

    function = jax.custom_jvp(fast)
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _of_some(function: Function, arguments: Sequence[Any], places: list[int]) -> Function:
    kept = [None if i in places else x for i, x in enumerate(arguments)]

    def partial(*some: Any) -> Any:
        given = dict(zip(places, some, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(kept)))

    return partial


def _tangent(output: Array, dot: Array) -> Any:
    """An integer's empty tangent gets the type that its place on a mesh calls for."""
    return zero_from_primal(output, symbolic_zeros=True) if dot.dtype == jax.dtypes.float0 else dot
