"""Operations on one number of each run, as LLVM IR, with XLA's answers where LLVM has none."""

import itertools
import struct
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from jaxopt_rl.engines.jaxprs import CALLS, opened
from jaxopt_rl.engines.kernel import mathematics
from jaxopt_rl.engines.kernel.graph import BOOL, KEY, REAL, WORD

_INSTRUCTIONS = {"add", "sub", "mul", "and", "or", "xor"}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "fma": "fma"}
_INTRINSICS |= {"population_count": "ctpop"}
_CASTS = {"convert_element_type": "convert", "bitcast_convert_type": "bitcast"}
_LOGICAL = {"add": "or", "max": "or", "mul": "and", "min": "and"}


class Value(NamedTuple):
    text: str
    dtype: np.dtype
    vector: bool = False  # one number in each lane, or else one for all
    number: Any = None  # if it is a constant


def constant(number: Any, dtype: np.dtype) -> Value:
    number = np.asarray(number).astype(dtype)
    if dtype.kind == "f":
        return Value("0x" + struct.pack(">d", float(number)).hex(), dtype, False, number)
    signed = number if dtype == BOOL else number.view(f"i{dtype.itemsize}")
    return Value(str(int(signed)), dtype, False, number)


class Code:
    """The text of a function's body, as it grows."""

    def __init__(self, lanes: int, avx512: bool = False) -> None:
        self.lanes, self._avx512 = lanes, avx512
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.names = itertools.count()
        self.cost = 0  # operations, once loops are written out

    def type(self, dtype: np.dtype, vector: bool = False) -> str:
        bits = 1 if dtype == BOOL else 8 * dtype.itemsize
        name = ("float" if bits == 32 else "double") if dtype.kind == "f" else f"i{bits}"
        return f"<{self.lanes} x {name}>" if vector else name

    def emit(self, text: str, dtype: np.dtype = WORD, vector: bool = False) -> Value:
        name = f"%v{next(self.names)}"
        self.lines.append(f"{name} = {text}")
        return Value(name, dtype, vector)

    def typed(self, x: Value, vector: bool = False) -> str:
        """`x` as an argument, in every lane if `vector`."""
        kind = self.type(x.dtype, vector or x.vector)
        if x.vector or not vector:
            return f"{kind} {x.text}"
        if x.number is not None:
            return f"{kind} splat ({self.typed(x)})"
        one = self.emit(f"insertelement {kind} poison, {self.typed(x)}, i32 0").text
        zeros = f"<{self.lanes} x i32> zeroinitializer"
        return f"{kind} {self.emit(f'shufflevector {kind} {one}, {kind} poison, {zeros}').text}"

    def call(self, name: str, result: str, *arguments: str) -> str:
        kinds = [x[: x.index(">") + 1] if x[0] == "<" else x.split()[0] for x in arguments]
        self.declarations[f"declare {result} @{name}({', '.join(kinds)})"] = None
        return f"call {result} @{name}({', '.join(arguments)})"

    def suffix(self, dtype: np.dtype, vector: bool) -> str:
        name = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else self.type(dtype)
        return f"v{self.lanes}{name}" if vector else name

    def _plain(self, code: str, dtype: np.dtype, *xs: Value) -> Value:
        vector = any(x.vector for x in xs)
        kind, arguments = self.type(dtype, vector), [self.typed(x, vector) for x in xs]
        self.cost += 1
        if code.startswith("llvm."):
            flag = ["i1 0"] * (code in ("llvm.ctlz", "llvm.abs"))  # defined for every input
            text = self.call(f"{code}.{self.suffix(dtype, vector)}", kind, *arguments, *flag)
        elif code == "select":
            test = self.typed(xs[0])
            text = f"select {test}, {arguments[1]}, {arguments[2]}"
        elif len(xs) == 2:
            second = arguments[1].removeprefix(self.type(xs[1].dtype, vector))
            text = f"{code} {arguments[0]},{second}"
        else:
            text = f"{code} {arguments[0]}" + ("" if code == "fneg" else f" to {kind}")
        return self.emit(text, dtype, vector)

    def select(self, test: Value, yes: Value, no: Value) -> Value:
        return self._plain("select", yes.dtype, test, yes, no)

    def any(self, test: Value) -> Value:
        """Whether it holds in some lane."""
        name = f"llvm.vector.reduce.or.{self.suffix(BOOL, True)}"
        return self.emit(self.call(name, "i1", self.typed(test)), BOOL) if test.vector else test

    def op(self, name: str, *operands: Any, dtype: np.dtype | None = None) -> Value:
        """`dtype` is the result's, for a conversion. Python numbers take the first operand's."""
        x = operands[0]
        xs = [y if isinstance(y, Value) else constant(y, x.dtype) for y in operands]
        real, sign = x.dtype.kind == "f", "s" if x.dtype.kind == "i" else "u"
        name = _LOGICAL.get(name, name) if x.dtype == BOOL else name
        if name in _INSTRUCTIONS or (name == "div" and real):
            return self._plain("f" * real + name, x.dtype, *xs)
        if name in _INTRINSICS:
            return self._plain(f"llvm.{_INTRINSICS[name]}", x.dtype, *xs)
        match name:
            case "copy":
                return x
            case "select":
                return self.select(*xs)
            case "lt" | "le" | "gt" | "ge" | "eq" | "ne":
                if real:
                    return self._plain(f"fcmp {'u' if name == 'ne' else 'o'}{name}", BOOL, *xs)
                return self._plain(f"icmp {'' if name in ('eq', 'ne') else sign}{name}", BOOL, *xs)
            case "max" | "min":
                if real:
                    return self._extreme(name, *xs)
                return self._plain(f"llvm.{sign}{name}", x.dtype, *xs)
            case "neg":
                return self._plain("fneg", x.dtype, x) if real else self.op("mul", x, -1)
            case "not":
                return self.op("xor", x, -1)
            case "abs":
                return self._plain("llvm.fabs" if real else "llvm.abs", x.dtype, x)
            case "clz":
                return self._plain("llvm.ctlz", x.dtype, x)
            case "div" | "rem" if not real:
                return self._divide(name, sign, *xs)
            case "shift_left" | "shift_right_logical" | "shift_right_arithmetic":
                return self._shift(name, *xs)
            case "convert":
                assert dtype is not None
                return self.convert(x, dtype)
            case "bitcast":
                assert dtype is not None
                return self._plain("bitcast", dtype, x)
            case "pack":
                low, high = (self.convert(y, KEY) for y in xs)
                return self.op("or", low, self.op("shift_left", high, 32))
            case "unpack":
                high = self.convert(self.op("shift_right_logical", x, 32), WORD)
                return self.select(self.op("ne", xs[1], 0), high, self.convert(x, WORD))
        return self._evaluate(mathematics.jaxpr_of(name, len(xs)), xs)[0]

    def _extreme(self, name: str, x: Value, y: Value) -> Value:
        """NaN wins, and -0 is less than 0."""
        if name == "max" and x.vector and y.text == constant(0, REAL).text:
            return self.select(self.op("le", x, y), y, x)
        varying = x.number is None and y.number is None and (x.vector or y.vector)
        if not (self._avx512 and varying and x.dtype == REAL):
            return self._plain(f"llvm.{name}imum", x.dtype, x, y)
        # The same in two instructions, where LLVM takes six.
        ordered = self.typed(self._plain("fcmp ord", BOOL, x, y))
        mask = self.emit(f"bitcast {ordered} to i16").text
        a, b, nan = (self.typed(z, True) for z in (x, y, constant(np.nan, REAL)))
        arguments = a, b, f"i32 {5 if name == 'max' else 4}", nan, f"i16 {mask}", "i32 4"
        text = self.call("llvm.x86.avx512.mask.range.ps.512", "<16 x float>", *arguments)
        return self.emit(text, REAL, True)

    def _divide(self, name: str, sign: str, x: Value, y: Value) -> Value:
        """`x / 0` is -1, and `x % 0` is x. The one quotient that overflows wraps."""
        by_zero = unsafe = self.op("eq", y, 0)
        if sign == "s":
            overflows = self.op(
                "and", self.op("eq", x, np.iinfo(x.dtype).min), self.op("eq", y, -1)
            )
            unsafe = self.op("or", by_zero, overflows)
        result = self._plain(sign + name, x.dtype, x, self.select(unsafe, constant(1, x.dtype), y))
        return self.select(by_zero, constant(-1, x.dtype) if name == "div" else x, result)

    def _shift(self, name: str, x: Value, count: Value) -> Value:
        code = {"shift_left": "shl", "shift_right_logical": "lshr"}.get(name, "ashr")
        last = constant(8 * x.dtype.itemsize - 1, x.dtype)
        if count.number is not None and 0 <= count.number <= last.number:
            return self._plain(code, x.dtype, x, count)
        result = self._plain(code, x.dtype, x, self._plain("llvm.umin", x.dtype, count, last))
        short = self._plain("icmp ule", BOOL, count, last)
        return result if code == "ashr" else self.select(short, result, constant(0, x.dtype))

    def convert(self, x: Value, dtype: np.dtype) -> Value:
        source = x.dtype
        if self.type(source) == self.type(dtype):
            return Value(x.text, dtype, x.vector)
        if dtype == BOOL:
            return self.op("ne", x, 0)
        wider = source == BOOL or dtype.itemsize > source.itemsize
        if source.kind != "f":
            sign = "s" if source.kind == "i" else "u"
            extend = "sext" if sign == "s" else "zext"
            code = f"{sign}itofp" if dtype.kind == "f" else extend if wider else "trunc"
            return self._plain(code, dtype, x)
        if dtype.kind == "f":
            return self._plain("fpext" if wider else "fptrunc", dtype, x)
        # Out of range it saturates, and NaN gives 0.
        limits, zero = np.iinfo(dtype), constant(0, source)
        above, below = self.op("ge", x, limits.max + 1.0), self.op("le", x, float(limits.min))
        outside = self.op("or", self.op("or", above, below), self.op("ne", x, x))
        code = "fptosi" if dtype.kind == "i" else "fptoui"
        result = self._plain(code, dtype, self.select(outside, zero, x))
        result = self.select(below, constant(limits.min, dtype), result)
        return self.select(above, constant(limits.max, dtype), result)

    def _shortcut(self, branches: Any, unusual: Value, x: Value) -> Value:
        """The second branch is right for every lane. The first is quicker, if none is unusual."""
        n, test, arms = next(self.names), self.any(self.op("ne", unusual, 0)), []
        likely = '!prof !{!"branch_weights", i32 1, i32 99}'
        self.lines.append(f"br i1 {test.text}, label %arm{n}.1, label %arm{n}.0, {likely}")
        for k, branch in enumerate(branches):
            self.lines.append(f"arm{n}.{k}:")
            arms.append(f"[{self._evaluate(branch, [x])[0].text}, %end{n}.{k}]")
            self.lines.append(f"br label %end{n}.{k}\nend{n}.{k}:\nbr label %both{n}")
        self.lines.append(f"both{n}:")
        return self.emit(f"phi {self.type(x.dtype, x.vector)} {', '.join(arms)}", x.dtype, x.vector)

    def _evaluate(self, closed: Any, inputs: list[Value]) -> list[Value]:
        """A jaxpr on scalars, written in line."""
        jaxpr, _, names = opened(closed)
        known = dict(zip(names, inputs, strict=True))

        def read(name: Any) -> Value:
            return constant(name.val, name.aval.dtype) if isinstance(name, Literal) else known[name]

        for eqn in jaxpr.eqns:
            name, xs = eqn.primitive.name, [read(x) for x in eqn.invars]
            if name in CALLS:
                results = self._evaluate(eqn.params[CALLS[name]], xs)
            elif name == "cond":
                results = [self._shortcut(eqn.params["branches"], *xs)]
            elif name == "select_n":
                results = [self.select(xs[0], xs[2], xs[1])]
            else:
                results = [self.op(_CASTS.get(name, name), *xs, dtype=eqn.outvars[0].aval.dtype)]
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(name) for name in jaxpr.outvars]
