"""The graph and the scheduled loops as text. docs/compiler.md explains the notation."""

import collections
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jaxopt_rl.engines.kernel.graph import (
    BOOL,
    KEY,
    Buffer,
    Clamp,
    Computed,
    Conditional,
    Constant,
    Contents,
    Elementwise,
    For,
    Function,
    Iota,
    Loop,
    Reduction,
    Region,
    Role,
    Scope,
    Setup,
    Shape,
    Steps,
    While,
    Write,
)
from jaxopt_rl.engines.kernel.indices import Atom, Axis, Index, Ref
from jaxopt_rl.engines.kernel.memory import Allocation
from jaxopt_rl.engines.kernel.statements import (
    Assign,
    Barrier,
    Copy,
    Let,
    Statement,
    address,
    role_of,
)

Names = Mapping[Buffer, str]  # of the functions' arguments


def graph_text(setup: Setup, arguments: Names) -> str:
    """All nodes, the dead ones too."""
    return "\n".join(_GraphPrinter(arguments).scope(setup))


def loops_text(setup: Setup, arguments: Names, allocation: Allocation | None = None) -> str:
    """With an `allocation`, coalesced buffers have one name and each temporary has its place."""
    return "\n".join(_LoopPrinter(arguments, allocation).scope(setup))


def type_text(dtype: np.dtype, shape: Shape = ()) -> str:
    name = {BOOL: "bool", KEY: "key"}.get(dtype, f"{dtype.kind}{8 * dtype.itemsize}")
    return f"{name}[{', '.join(map(str, shape))}]" if shape else name


class _Printer:
    """What both forms share. Names are given in order of appearance."""

    def __init__(self, arguments: Names) -> None:
        self._names: dict[object, str] = {buffer: name for buffer, name in arguments.items()}
        self._counts = collections.Counter[str]()

    def body(self, scope: Scope) -> Iterable[str]:
        raise NotImplementedError

    def element(self, node: Computed, ref: Ref) -> str:
        raise NotImplementedError

    def scope(self, scope: Scope) -> Iterator[str]:
        yield f"{self._header(scope)}:"
        yield from (f"  {line}" for line in self.body(scope))

    def _header(self, scope: Scope) -> str:
        match scope:
            case Function():
                return f"function {scope.name}"
            case Steps():
                return "for step in steps"
            case For():
                counter, passes = self._atom(scope), f"range({scope.extent})"
                if scope.reverse:
                    passes = f"reversed({passes})"
                abreast = f", {scope.abreast} abreast" if scope.abreast > 1 else ""
                return f"for {counter} in {passes}{abreast}"
            case Conditional():
                return f"{'while' if isinstance(scope, While) else 'if'} {self.ref(scope.test)}"
        return "setup"

    def name(self, thing: object, prefix: str) -> str:
        if thing not in self._names:
            self._names[thing] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self._names[thing]

    def buffer(self, buffer: Buffer) -> str:
        return self.name(buffer, "b" if buffer.value is None else "constant")

    def entry(self, buffer: Buffer, at: Index) -> str:
        is_scalar = buffer.size == 1 and at == Index()
        return self.buffer(buffer) if is_scalar else f"{self.buffer(buffer)}[{self.index(at)}]"

    def ref(self, ref: Ref) -> str:
        match ref.node:
            case Constant():
                return str(ref.node.value)
            case Iota():
                return self.index(ref.at)
            case Contents():
                return self.entry(ref.node.buffer, ref.at)
            case Computed():
                return self.element(ref.node, ref)

    def index(self, at: Index) -> str:
        terms = sorted((-abs(step), self._atom(atom), step) for atom, step in at.terms)
        parts = [name if step == 1 else f"{step}*{name}" for _, name, step in terms]
        if at.offset or not parts:
            parts.append(str(at.offset))
        return " + ".join(parts).replace("+ -", "- ")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return f"a{atom.position}"
        if isinstance(atom, Loop):
            return "step" if isinstance(atom, Steps) else self.name(atom, "i")
        return self.ref(atom)

    def operation(self, node: Computed, operands: Iterable[Ref]) -> str:
        listed = ", ".join(map(self.ref, operands))
        if isinstance(node, Clamp):
            return f"clamp({listed}, 0, {node.extent - 1})"
        return f"{node.op}({listed})" if isinstance(node, Elementwise) else listed

    def update(self, target: str, op: str | None, values: Iterable[Ref], guard: Ref | None) -> str:
        value = " * ".join(map(self.ref, values))
        line = f"{target} = {op}({target}, {value})" if op else f"{target} = {value}"
        return f"{line} if {self.ref(guard)}" if guard else line


class _GraphPrinter(_Printer):
    def body(self, scope: Scope) -> Iterator[str]:
        for item in (*scope.items, *scope.results):
            if isinstance(item, Scope):
                yield from self.scope(item)
            elif isinstance(item, Write):
                target = self.entry(item.buffer, item.at)
                yield self.update(target, item.op, [item.value], item.guard) + _axes(item.shape, 0)
            else:
                kind = f"{item.uniformity.name.lower()} {type_text(item.dtype, item.shape)}"
                yield f"{self.name(item, 'v')}: {kind} = {self._definition(item)}"

    def _definition(self, node: Computed) -> str:
        if not isinstance(node, Reduction):
            return self.operation(node, node.operands)
        terms = " * ".join(map(self.ref, node.operands))
        return f"reduce_{node.op}({terms}{_axes(node.over, len(node.shape))})"

    def element(self, node: Computed, ref: Ref) -> str:
        name = self.name(node, "v")
        return f"{name}[{self.index(ref.at)}]" if node.shape else name


class _LoopPrinter(_Printer):
    def __init__(self, arguments: Names, allocation: Allocation | None) -> None:
        super().__init__(arguments)
        self._allocation = allocation

    def body(self, scope: Scope) -> Iterator[str]:
        for statement in scope.body:
            role = role_of(statement)
            is_plain = role == Role.EACH or isinstance(statement, Function)
            for number, line in enumerate(self._lines(statement)):
                yield line if number or is_plain else f"{role} {line}"

    def _lines(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Scope():
                yield from self.scope(statement)
            case Barrier():
                yield "barrier"
            case Let():
                value = self.operation(statement.node, statement.operands)
                yield f"{self.name(statement.ref, 'r')} = {value}"
            case Assign():
                note, target = self._note(statement.buffer), self.ref(statement.target)
                line = self.update(target, statement.op, statement.values, statement.guard)
                yield f"masked {line}{note}" if statement.masked else line + note
            case Copy(target=target_buffer, source=source):
                if self._resolve(source) is not self._resolve(target_buffer):
                    note = self._note(target_buffer)
                    yield f"{self.buffer(target_buffer)}[:] = {self.buffer(source)}[:]{note}"

    def _resolve(self, buffer: Buffer) -> Buffer:
        return self._allocation.resolve(buffer) if self._allocation else buffer

    def _note(self, buffer: Buffer) -> str:
        """On the first write to a temporary."""
        buffer = self._resolve(buffer)
        if not self._allocation or buffer in self._names:
            return ""
        kind = type_text(buffer.dtype, (buffer.size,) if buffer.size > 1 else ())
        place = "stack" if buffer.region == Region.STACK else f"{buffer.region} + {buffer.offset}"
        return f"  # {buffer.uniformity.name.lower()} {kind}, {place}"

    def buffer(self, buffer: Buffer) -> str:
        return super().buffer(self._resolve(buffer))

    def element(self, node: Computed, ref: Ref) -> str:
        return self.entry(node.buffer, address(ref)) if node.buffer else self.name(ref, "r")


def _axes(shape: Shape, first: int) -> str:
    bounds = [f"a{k} < {size}" for k, size in enumerate(shape, first) if size > 1]
    return f" for {', '.join(bounds)}" if bounds else ""
