"""Writing LLVM IR as text, one instruction at a time."""

import itertools
import struct
from typing import Any, NamedTuple

import numpy as np

from jaxopt_rl.engines.kernel.graph import BOOL, WORD


class Operand(NamedTuple):
    """A register or a constant of LLVM's."""

    text: str
    dtype: np.dtype
    vector: bool = False  # one number in each lane, or else one for all
    number: np.ndarray | None = None  # if it is a constant


def constant(number: Any, dtype: np.dtype) -> Operand:
    number = np.asarray(number).astype(dtype)
    if dtype.kind == "f":
        return Operand("0x" + struct.pack(">d", float(number)).hex(), dtype, False, number)
    signed = number if dtype == BOOL else number.view(f"i{dtype.itemsize}")
    return Operand(str(int(signed)), dtype, False, number)


class Builder:
    """The text of a function's body, as it grows."""

    def __init__(self, lanes: int, avx512: bool = False) -> None:
        self.lanes, self.avx512 = lanes, avx512
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}  # an ordered set
        self.names = itertools.count()
        self.cost = 0  # instructions, once loops are unrolled

    def type(self, dtype: np.dtype, vector: bool = False) -> str:
        bits = 1 if dtype == BOOL else 8 * dtype.itemsize
        name = {32: "float", 64: "double"}[bits] if dtype.kind == "f" else f"i{bits}"
        return f"<{self.lanes} x {name}>" if vector else name

    def suffix(self, dtype: np.dtype, vector: bool) -> str:
        """A type as the name of an overloaded intrinsic spells it."""
        name = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else self.type(dtype)
        return f"v{self.lanes}{name}" if vector else name

    def emit(self, text: str, dtype: np.dtype = WORD, vector: bool = False) -> Operand:
        name = f"%v{next(self.names)}"
        self.lines.append(f"{name} = {text}")
        return Operand(name, dtype, vector)

    def typed(self, x: Operand, vector: bool = False) -> str:
        """`x` as an argument, broadcast to every lane if `vector`."""
        kind = self.type(x.dtype, vector or x.vector)
        if x.vector or not vector:
            return f"{kind} {x.text}"
        if x.number is not None:
            return f"{kind} splat ({self.typed(x)})"
        first = self.emit(f"insertelement {kind} poison, {self.typed(x)}, i32 0")
        zeros = f"<{self.lanes} x i32> zeroinitializer"
        every = self.emit(f"shufflevector {kind} {first.text}, {kind} poison, {zeros}")
        return f"{kind} {every.text}"

    def call(self, name: str, result: str, *arguments: str) -> str:
        """The text of a call with typed arguments. The function is declared on the way."""
        kinds = [x[: x.index(">") + 1] if x.startswith("<") else x.split()[0] for x in arguments]
        self.declarations[f"declare {result} @{name}({', '.join(kinds)})"] = None
        return f"call {result} @{name}({', '.join(arguments)})"

    def instruction(self, code: str, dtype: np.dtype, *xs: Operand) -> Operand:
        """An instruction or an intrinsic that gives `dtype`: on vectors, if any operand is one."""
        vector = any(x.vector for x in xs)
        kind, arguments = self.type(dtype, vector), [self.typed(x, vector) for x in xs]
        self.cost += 1
        if code.startswith("llvm."):
            if code in ("llvm.ctlz", "llvm.abs"):
                arguments.append("i1 0")  # no input gives poison
            text = self.call(f"{code}.{self.suffix(dtype, vector)}", kind, *arguments)
        elif code == "select":
            text = f"select {self.typed(xs[0])}, {arguments[1]}, {arguments[2]}"
        elif len(xs) == 2:
            second = arguments[1].removeprefix(self.type(xs[1].dtype, vector))
            text = f"{code} {arguments[0]},{second}"
        elif code == "fneg":
            text = f"fneg {arguments[0]}"
        else:  # a cast
            text = f"{code} {arguments[0]} to {kind}"
        return self.emit(text, dtype, vector)

    def select(self, test: Operand, yes: Operand, no: Operand) -> Operand:
        return self.instruction("select", yes.dtype, test, yes, no)

    def in_any_lane(self, test: Operand) -> Operand:
        if not test.vector:
            return test
        name = f"llvm.vector.reduce.or.{self.suffix(BOOL, True)}"
        return self.emit(self.call(name, "i1", self.typed(test)), BOOL)
