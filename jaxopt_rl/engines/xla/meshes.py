"""Our functions inside a sharded program of the caller's.

On a mesh, JAX's types say where each value lies, and a loop must return the types that it took.
Neither our mathematics nor a user's agent says such things. So a function is traced as if there
were no mesh, and gets its types at its entry.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.sharding import NamedSharding, PartitionSpec

from jaxopt_rl.core.derivatives import Function, differentiated_as, of_tracers
from jaxopt_rl.engines.jaxprs import CALLS, opened

F = TypeVar("F", bound=Function)


def on_any_mesh(function: F) -> F:
    """Let `function` run under `shard_map`, and under a `vmap` over an explicitly sharded axis."""

    @functools.wraps(function)
    def entry(*arguments: Any, **options: Any) -> Any:
        if not _typing(jax.tree.leaves((arguments, options))):
            return function(*arguments, **options)
        partial, traced = of_tracers(lambda x, y: function(*x, **y), arguments, options)
        return differentiated_as(partial, _mappable(partial), _typed)(*traced)

    return cast(F, entry)


def _typing(leaves: Any) -> Callable[[Function], Function] | None:
    """What gives a function the types for these arguments, if they need any."""
    types = [jax.typeof(x) for x in leaves if isinstance(x, jax.core.Tracer)]
    if axes := frozenset().union(*(x.manual_axis_type.varying for x in types)):
        return functools.partial(_varying, axes)
    meshes = [x.sharding.mesh for x in types if x.sharding.mesh.explicit_axes]
    return functools.partial(_automatic, meshes[0]) if meshes else None


def _typed(function: Function) -> Function:
    def typed(*arguments: Any) -> Any:
        typing = _typing(jax.tree.leaves(arguments))
        return (typing(function) if typing else function)(*arguments)

    return typed


def _mappable(function: Function, layers: tuple[list[bool], ...] = ()) -> Function:
    """`vmap` acts before the types are given, so each device has its own runs in its lanes.

    `layers` says which arguments each `vmap` so far has mapped, from the outermost on.
    """

    def rule(size: int, batched: list[bool], *leaves: Any) -> Any:
        mapped = jax.vmap(function, [0 if has else None for has in batched])
        outputs = _mappable(mapped, (batched, *layers))(*leaves)
        return outputs, jax.tree.map(lambda _: True, outputs)

    def placed(*leaves: Any) -> Any:
        shardings = [jax.typeof(x).sharding for x in leaves]
        names: list[Any] = []  # of the mesh's axes over which each layer is split
        specs: list[list[Any]] = [[] for _ in leaves]
        for batched in layers:
            mapped = list(itertools.compress(zip(shardings, specs, strict=True), batched))
            names.append(next(filter(None, (x.spec[len(spec)] for x, spec in mapped)), None))
            for _, spec in mapped:
                spec.append(names[-1])
        if not any(names):
            return _typed(function)(*leaves)
        given, returned = tuple(PartitionSpec(*x) for x in specs), PartitionSpec(*names)
        with jax.sharding.use_abstract_mesh(next(x.mesh for x in shardings if any(x.spec))):
            # The axes of a `vmap` that is still to come stay explicit inside.
            inner = _typed(function)
            local = jax.shard_map(inner, in_specs=given, out_specs=returned, check_vma=False)
            return local(*jax.sharding.reshard(leaves, given))

    mappable = jax.custom_batching.custom_vmap(placed)
    mappable.def_vmap(rule)
    return mappable


def _automatic(mesh: Any, function: Function) -> Function:
    """XLA decides where the values inside lie."""

    def automatic(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            options = {"axes": mesh.explicit_axes, "out_sharding": PartitionSpec()}
            return jax.sharding.auto_axes(function, **options)(*arguments)

    return automatic


def _varying(axes: frozenset[str], function: Function) -> Function:
    """Every value inside is taken to differ along `axes`, so all types agree."""

    def vary(x: Any) -> Any:
        kind = jax.typeof(x)
        missing = tuple(sorted(axes - kind.manual_axis_type.varying))
        return x if kind.dtype == jax.dtypes.float0 else lax.pcast(x, missing, to="varying")

    def like(kind: Any, varying: frozenset[str]) -> Any:
        return jax.ShapeDtypeStruct(
            kind.shape,
            kind.dtype,
            weak_type=kind.weak_type,
            sharding=NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec()),
            manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
        )

    def replay(closed: Any, *inputs: Any) -> list[Any]:
        jaxpr, consts, names = opened(closed)
        known = dict(zip(names, [*consts, *inputs], strict=True))

        def read(name: Any) -> Any:
            return vary(name.val if isinstance(name, Literal) else known[name])

        for equation in jaxpr.eqns:
            primitive, operands = equation.primitive, map(read, equation.invars)
            if primitive.name in CALLS and primitive.name != "remat2":
                results = replay(equation.params[CALLS[primitive.name]], *operands)
            else:
                loops = primitive.name in ("scan", "while", "cond", "remat2")
                params = jax.tree.map(retyped, equation.params) if loops else equation.params
                results = primitive.bind(*operands, **params)
            results = results if primitive.multiple_results else [results]
            known.update(zip(equation.outvars, results, strict=True))
        return [read(name) for name in jaxpr.outvars]

    def retyped(param: Any) -> Any:
        if not isinstance(param, ClosedJaxpr | Jaxpr):
            return param
        kinds = [like(name.aval, axes) for name in opened(param)[0].invars]
        closed = jax.make_jaxpr(functools.partial(replay, param))(*kinds)
        return closed if isinstance(param, ClosedJaxpr) else closed.jaxpr

    def varying(*arguments: Any) -> Any:
        shapes = jax.tree.map(lambda x: like(jax.typeof(x), frozenset()), arguments)
        closed, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
        leaves = replay(closed, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return varying
