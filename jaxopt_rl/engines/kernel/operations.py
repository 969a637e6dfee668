"""The native operations on one number of each run, with XLA's answers where LLVM has none.

An operation is declared here and nowhere else. A primitive of JAX that has the same name, and no
rule in `rules`, is lowered to it element by element.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax.extend.core import Literal

from jaxopt_rl.engines.jaxprs import CALLS, opened
from jaxopt_rl.engines.kernel import mathematics
from jaxopt_rl.engines.kernel.builder import Builder, Operand, constant
from jaxopt_rl.engines.kernel.graph import BOOL, KEY, REAL, WORD

_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_CASTS = {"convert_element_type": "convert", "bitcast_convert_type": "bitcast"}
F = TypeVar("F", bound=Callable[..., Operand])


class Op(NamedTuple):
    """One use of an operation."""

    name: str
    dtype: np.dtype  # the result's, where that does not follow from the operands


class Operation(NamedTuple):
    emit: Callable[..., Operand]  # of a `Builder`, an `Op` and the operands
    is_primitive: bool  # False: the name is only ours


OPERATIONS: dict[str, Operation] = {}


def operation(*names: str, is_primitive: bool = True) -> Callable[[F], F]:
    def register(emit: F) -> F:
        OPERATIONS.update(dict.fromkeys(names, Operation(emit, is_primitive)))
        return emit

    return register


def apply(
    b: Builder, name: str, x: Operand, *others: Any, dtype: np.dtype | None = None
) -> Operand:
    """Emit an operation. Python numbers among its operands take the type of the first."""
    rest = [y if isinstance(y, Operand) else constant(y, x.dtype) for y in others]
    if x.dtype == BOOL:
        name = _ON_BOOLEANS.get(name, name)
    return OPERATIONS[name].emit(b, Op(name, x.dtype if dtype is None else dtype), x, *rest)


def neutral_element(name: str, dtype: np.dtype) -> float:
    """What a fold by the operation starts from."""
    if dtype.kind == "f":
        return {"add": 0, "mul": 1, "max": -np.inf, "min": np.inf}[name]
    low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    all_bits = -1 if dtype.kind == "i" else high
    return {"add": 0, "or": 0, "xor": 0, "mul": 1, "max": low, "min": high, "and": all_bits}[name]


def _is_float(x: Operand) -> bool:
    return x.dtype.kind == "f"


def _signedness(dtype: np.dtype) -> str:
    return "s" if dtype.kind == "i" else "u"


# Functions that `mathematics` writes in JAX, over the operations below


@operation(*(name for name in mathematics.FUNCTIONS if name != "rem"))
def _function(b: Builder, op: Op, *xs: Operand) -> Operand:
    return _inline(b, mathematics.jaxpr_of(op.name, len(xs)), list(xs))[0]


def _inline(b: Builder, closed: Any, inputs: list[Operand]) -> list[Operand]:
    """A jaxpr on scalars."""
    jaxpr, _, names = opened(closed)
    known = dict(zip(names, inputs, strict=True))

    def read(name: Any) -> Operand:
        dtype = name.aval.dtype
        return constant(name.val, dtype) if isinstance(name, Literal) else known[name]

    for eqn in jaxpr.eqns:
        name, xs = eqn.primitive.name, [read(x) for x in eqn.invars]
        if name in CALLS:
            results = _inline(b, eqn.params[CALLS[name]], xs)
        elif name == "cond":
            results = [_fast_path(b, eqn.params["branches"], *xs)]
        elif name == "select_n":
            results = [b.select(xs[0], xs[2], xs[1])]
        else:
            results = [apply(b, _CASTS.get(name, name), *xs, dtype=eqn.outvars[0].aval.dtype)]
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(name) for name in jaxpr.outvars]


def _fast_path(b: Builder, branches: Any, unusual: Operand, x: Operand) -> Operand:
    """The second branch is right for every lane. The first is quicker, if no lane is unusual."""
    n, arms = next(b.names), []
    test = b.in_any_lane(apply(b, "ne", unusual, 0))
    rarely = '!prof !{!"branch_weights", i32 1, i32 99}'
    b.lines.append(f"br i1 {test.text}, label %arm{n}.1, label %arm{n}.0, {rarely}")
    for k, branch in enumerate(branches):
        b.lines.append(f"arm{n}.{k}:")
        arms.append(f"[{_inline(b, branch, [x])[0].text}, %end{n}.{k}]")
        b.lines.append(f"br label %end{n}.{k}\nend{n}.{k}:\nbr label %both{n}")
    b.lines.append(f"both{n}:")
    return b.emit(f"phi {b.type(x.dtype, x.vector)} {', '.join(arms)}", x.dtype, x.vector)


# Arithmetic


@operation("add", "sub", "mul", "and", "or", "xor")
def _binary(b: Builder, op: Op, x: Operand, y: Operand) -> Operand:
    return b.instruction(f"f{op.name}" if _is_float(x) else op.name, x.dtype, x, y)


@operation("sqrt", "floor", "ceil", "fma")
def _intrinsic(b: Builder, op: Op, *xs: Operand) -> Operand:
    return b.instruction(f"llvm.{op.name}", xs[0].dtype, *xs)


@operation("neg")
def _negate(b: Builder, op: Op, x: Operand) -> Operand:
    return b.instruction("fneg", x.dtype, x) if _is_float(x) else apply(b, "mul", x, -1)


@operation("abs")
def _absolute(b: Builder, op: Op, x: Operand) -> Operand:
    return b.instruction("llvm.fabs" if _is_float(x) else "llvm.abs", x.dtype, x)


@operation("div", "rem")
def _divide(b: Builder, op: Op, x: Operand, y: Operand) -> Operand:
    """Of integers, `x / 0` is -1, `x % 0` is x, and the one quotient that overflows wraps."""
    if _is_float(x):
        return _binary(b, op, x, y) if op.name == "div" else _function(b, op, x, y)
    by_zero = undefined = apply(b, "eq", y, 0)
    if x.dtype.kind == "i":
        is_least = apply(b, "eq", x, np.iinfo(x.dtype).min)
        overflows = apply(b, "and", is_least, apply(b, "eq", y, -1))
        undefined = apply(b, "or", by_zero, overflows)
    divisor = b.select(undefined, constant(1, x.dtype), y)
    result = b.instruction(_signedness(x.dtype) + op.name, x.dtype, x, divisor)
    return b.select(by_zero, constant(-1, x.dtype) if op.name == "div" else x, result)


# Order


@operation("lt", "le", "gt", "ge", "eq", "ne")
def _compare(b: Builder, op: Op, x: Operand, y: Operand) -> Operand:
    if _is_float(x):
        ordering = "u" if op.name == "ne" else "o"  # only `ne` holds of a NaN
        return b.instruction(f"fcmp {ordering}{op.name}", BOOL, x, y)
    sign = "" if op.name in ("eq", "ne") else _signedness(x.dtype)
    return b.instruction(f"icmp {sign}{op.name}", BOOL, x, y)


@operation("max", "min")
def _extreme(b: Builder, op: Op, x: Operand, y: Operand) -> Operand:
    """NaN wins, and -0 is less than 0."""
    if not _is_float(x):
        return b.instruction(f"llvm.{_signedness(x.dtype)}{op.name}", x.dtype, x, y)
    if op.name == "max" and x.vector and y.text == constant(0, REAL).text:
        return b.select(apply(b, "le", x, y), y, x)
    varying = x.number is None and y.number is None and (x.vector or y.vector)
    if not (b.avx512 and varying and x.dtype == REAL):
        return b.instruction("llvm.maximum" if op.name == "max" else "llvm.minimum", x.dtype, x, y)
    # A comparison and a masked VRANGEPS, where LLVM's own lowering takes six instructions.
    ordered = b.typed(b.instruction("fcmp ord", BOOL, x, y))
    mask = b.emit(f"bitcast {ordered} to i16").text
    first, second, nan = (b.typed(z, True) for z in (x, y, constant(np.nan, REAL)))
    which, default_rounding = f"i32 {5 if op.name == 'max' else 4}", "i32 4"
    arguments = first, second, which, nan, f"i16 {mask}", default_rounding
    text = b.call("llvm.x86.avx512.mask.range.ps.512", "<16 x float>", *arguments)
    return b.emit(text, REAL, True)


# Bits


@operation("not")
def _not(b: Builder, op: Op, x: Operand) -> Operand:
    return apply(b, "xor", x, -1)


@operation("clz", "population_count")
def _count_bits(b: Builder, op: Op, x: Operand) -> Operand:
    return b.instruction("llvm.ctlz" if op.name == "clz" else "llvm.ctpop", x.dtype, x)


@operation("shift_left", "shift_right_logical", "shift_right_arithmetic")
def _shift(b: Builder, op: Op, x: Operand, count: Operand) -> Operand:
    """A count of the type's width or more shifts every bit out. In LLVM it gives poison."""
    code = {"shift_left": "shl", "shift_right_logical": "lshr"}.get(op.name, "ashr")
    width = 8 * x.dtype.itemsize
    if count.number is not None and 0 <= count.number < width:
        return b.instruction(code, x.dtype, x, count)
    most = constant(width - 1, x.dtype)
    result = b.instruction(code, x.dtype, x, b.instruction("llvm.umin", x.dtype, count, most))
    in_range = b.instruction("icmp ule", BOOL, count, most)
    return result if code == "ashr" else b.select(in_range, result, constant(0, x.dtype))


# Moves and conversions, which only rules make


@operation("copy", is_primitive=False)
def _copy(b: Builder, op: Op, x: Operand) -> Operand:
    return x


@operation("select", is_primitive=False)
def _select(b: Builder, op: Op, test: Operand, yes: Operand, no: Operand) -> Operand:
    return b.select(test, yes, no)


@operation("bitcast", is_primitive=False)
def _bitcast(b: Builder, op: Op, x: Operand) -> Operand:
    return b.instruction("bitcast", op.dtype, x)


@operation("pack", is_primitive=False)
def _pack(b: Builder, op: Op, low: Operand, high: Operand) -> Operand:
    """A key from its two words."""
    low, high = convert(b, low, KEY), convert(b, high, KEY)
    return apply(b, "or", low, apply(b, "shift_left", high, 32))


@operation("unpack", is_primitive=False)
def _unpack(b: Builder, op: Op, key: Operand, half: Operand) -> Operand:
    high = convert(b, apply(b, "shift_right_logical", key, 32), WORD)
    return b.select(apply(b, "ne", half, 0), high, convert(b, key, WORD))


@operation("convert", is_primitive=False)
def _convert(b: Builder, op: Op, x: Operand) -> Operand:
    return convert(b, x, op.dtype)


def convert(b: Builder, x: Operand, dtype: np.dtype) -> Operand:
    if b.type(x.dtype) == b.type(dtype):
        return Operand(x.text, dtype, x.vector)
    if dtype == BOOL:
        return apply(b, "ne", x, 0)
    if _is_float(x) and dtype.kind != "f":
        return _saturate(b, x, dtype)
    wider = x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize
    if _is_float(x):
        code = "fpext" if wider else "fptrunc"
    elif dtype.kind == "f":
        code = f"{_signedness(x.dtype)}itofp"
    elif wider:
        code = "sext" if x.dtype.kind == "i" else "zext"
    else:
        code = "trunc"
    return b.instruction(code, dtype, x)


def _saturate(b: Builder, x: Operand, dtype: np.dtype) -> Operand:
    """A float as an integer: the nearest limit if it is out of range, and 0 for NaN."""
    limits = np.iinfo(dtype)
    above, below = apply(b, "ge", x, limits.max + 1.0), apply(b, "le", x, float(limits.min))
    outside = apply(b, "or", apply(b, "or", above, below), apply(b, "ne", x, x))
    safe = b.select(outside, constant(0, x.dtype), x)
    result = b.instruction(f"fpto{_signedness(dtype)}i", dtype, safe)
    result = b.select(below, constant(limits.min, dtype), result)
    return b.select(above, constant(limits.max, dtype), result)
