"""Reading jaxprs, in ways that hold for every JAX release that we allow."""

import collections
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jaxopt_rl.core.digests import digest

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
ELEMENTWISE = """
    abs add and clamp convert_element_type copy div eq erf_inv exp expm1 floor ge gt integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or pow rem rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sqrt square stop_gradient sub tanh xor
""".split()  # noqa: SIM905
_PACKAGE = __file__.rpartition("engines")[0]  # its folder
_MANY_PASSES = 32  # of a Python loop; shorter ones are often unrolled on purpose
_SLOW_TO_COMPILE = 500  # equations from such loops; LLVM's time grows faster than their number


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
        # Holding `x` keeps its id from being reused.
        copies[id(x)] = x, _copy(x, lambda part: _copied(part, copies))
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


def pruned(closed: Any, results: int | None = None) -> Any:
    """Without its dead code, and with only its first `results`.

    JAX does not eliminate dead code inside a `while`, so a loop's body must be pruned by itself.
    """
    jaxpr, consts, _ = opened(closed)
    used = [results is None or k < results for k in range(len(jaxpr.outvars))]
    return dce_jaxpr(jaxpr, used, instantiate=True)[0], consts


def evaluate(closed: Any, *arguments: Any) -> list[Any]:
    jaxpr, consts, _ = opened(closed)
    return jax.core.eval_jaxpr(jaxpr, consts, *arguments)


def nested(equations: Sequence[Any]) -> Iterator[Any]:
    """The equations, with all those inside them."""
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from nested(inner.eqns)


def fingerprint(*closed: Any) -> str | None:
    """A digest of what jaxprs compute. None if they call back into Python."""
    equations = nested([x for each in closed for x in opened(each)[0].eqns])
    if any(x.primitive.name in ("pure_callback", "io_callback") for x in equations):
        return None
    digests: dict[int, str] = {}
    return digest(_fingerprint(each, digests) for each in closed)


def _fingerprint(closed: Any, digests: dict[int, str]) -> str:
    if id(closed) not in digests:
        digests[id(closed)] = digest(_words(closed, digests))
    return digests[id(closed)]


def _words(closed: Any, digests: dict[int, str]) -> Iterator[Any]:
    """Variables are numbered as they are met, so that unused constants leave no trace."""
    jaxpr, consts, names = opened(closed)
    constants, numbers = dict(zip(names, consts, strict=False)), dict[Any, int]()

    def variables(atoms: Sequence[Any]) -> Iterator[Any]:
        for atom in atoms:
            yield f"{atom.aval}"
            if isinstance(atom, Literal):
                yield _array(atom.val)
                continue
            if atom in constants and atom not in numbers:
                yield _array(constants[atom])
            yield numbers.setdefault(atom, len(numbers))
        yield ";"

    def parameter(value: Any) -> Iterator[Any]:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            yield _fingerprint(value, digests)
        elif isinstance(value, tuple | list):
            yield from (word for entry in value for word in parameter(entry))
            yield ";"
        elif isinstance(value, np.ndarray):
            yield value
        else:  # a function's meaning is in a jaxpr beside it
            yield getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", f"{value}")

    yield from variables(names[len(consts) :])
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        yield name
        for key in [CALLS[name]] if name in CALLS else sorted(parameters):
            yield from parameter((key, parameters[key]))
        yield from variables([*equation.invars, *equation.outvars])
    yield from variables(jaxpr.outvars)


def _array(value: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)


def largest_array(closed: Any, per_run: list[bool]) -> int:
    """The bytes of the largest array that depends on arguments which differ between runs."""
    jaxpr, largest = opened(closed)[0], 0
    varying = {name for name, has in zip(jaxpr.invars[::-1], per_run[::-1], strict=False) if has}
    for equation in jaxpr.eqns:
        flags = [not isinstance(name, Literal) and name in varying for name in equation.invars]
        if any(flags):
            varying.update(equation.outvars)
            inner = (largest_array(x, flags) for x in jaxprs_in_params(equation.params))
            arrays = (x.aval for x in equation.outvars if hasattr(x.aval, "dtype"))
            largest = max([largest, *inner, *(x.size * x.dtype.itemsize for x in arrays)])
    return largest


def unrolling_warning(*closed: Any) -> str | None:
    """What to tell the author, if long Python loops have made the jaxprs slow to compile."""
    repeats = [x for each in closed for x in _repeats(opened(each)[0])]
    size = sum(1 for equations in repeats for _ in nested(equations))
    if size < _SLOW_TO_COMPILE:
        return None
    lines = [source_info_util.summarize(equations[0].source_info) for equations in repeats]
    # The loop may call our own functions, whose lines would not help to find it.
    line = next((x for x in lines if x and not x.startswith(_PACKAGE)), lines[0])
    return (
        f"A Python loop around {line} is unrolled into {size:,} operations, which are slow to "
        "compile. Use rl.backward_induction for a loop over stages, or jax.lax.scan for any other."
    )


def _repeats(jaxpr: Any) -> Iterator[list[Any]]:
    """The passes of a Python loop are equations of one jaxpr that have the same call stack."""
    by_origin = collections.defaultdict(list)
    for equation in jaxpr.eqns:
        if equation.source_info.traceback is not None:
            by_origin[equation.source_info.traceback].append(equation)
    for equations in by_origin.values():
        # All equations of one inlined call share one object, and each pass makes a new one.
        if len({id(x.source_info.traceback) for x in equations}) >= _MANY_PASSES:
            yield equations
            continue
        for equation in equations:
            for inner in jaxprs_in_params(equation.params):
                yield from _repeats(inner)


def may_not_end(equation: Any) -> bool:
    """Whether it holds a `while`. Such work must not be hoisted to where it is speculative."""
    return any(inner.primitive.name == "while" for inner in nested([equation]))


def scan_sizes(equation: Any) -> tuple[int, int]:
    """How many operands of a scan are fixed, and how many are carried."""
    body = opened(equation.params["jaxpr"])[0]

    def stacked(outside: Any, inside: Any) -> int:
        # Read from the shapes, since the parameters differ between releases.
        return sum(a.aval.ndim > b.aval.ndim for a, b in zip(outside, inside, strict=True))

    carried = len(equation.outvars) - stacked(equation.outvars, body.outvars)
    return len(equation.invars) - stacked(equation.invars, body.invars) - carried, carried
