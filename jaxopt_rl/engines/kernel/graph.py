"""The program as a graph: arrays defined element by element, in nested scopes.

Equal nodes are shared, and each lies in the outermost scope that has its operands. So what a loop
does not change is computed before it, and what no run changes is computed once, in the setup.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxopt_rl.engines.kernel.indices import Axis, Index, Ref, axes_of, ravel, shifted

Shape = tuple[int, ...]
BOOL, INT, WORD, KEY, REAL = map(np.dtype, ("bool", "int32", "uint32", "uint64", "float32"))
# What a value depends on: nothing, what the runs of a vector share, or the run.
CONSTANT, SHARED, VARYING = range(3)
UNBOUNDED = 2**31 - 1


@dataclasses.dataclass(eq=False)
class Scope:
    """A "function", a "for" loop of `extent` passes, or a "while" or an "if" on `test`."""

    kind: str
    parent: "Scope | None"
    extent: int = UNBOUNDED
    test: Ref | None = None
    reverse: bool = False
    outputs: list["Buffer"] = dataclasses.field(default_factory=list)
    items: list[Any] = dataclasses.field(default_factory=list)  # nodes, writes and scopes
    results: list["Write"] = dataclasses.field(default_factory=list)  # done last, in this order
    body: list[Any] = dataclasses.field(default_factory=list)  # its statements, once scheduled

    def __post_init__(self) -> None:
        self.depth: int = self.parent.depth + 1 if self.parent else 0


@dataclasses.dataclass(eq=False)
class Buffer:
    size: int
    dtype: np.dtype
    level: int = CONSTANT
    region: str | None = None  # of memory, once it has one
    offset: int = 0  # in 32-bit words of one run
    value: Any = None  # of a constant

    @property
    def words(self) -> int:
        return self.size * (2 if self.dtype.itemsize == 8 else 1)


@dataclasses.dataclass(eq=False)
class Node:
    """`op` of its operands, for every index of `shape`; or a "buffer", "constant" or "iota"."""

    op: str
    dtype: np.dtype
    shape: Shape = ()
    operands: tuple[Ref, ...] = ()
    detail: Any = None  # a constant's value or a clamp's extent
    parts: Sequence[tuple[Shape, "Array"]] = ()  # of a joined buffer, each with its corner
    writes: Sequence["Write"] = ()  # that make up an assembled buffer
    over: Shape | None = None  # further axes, along which the operands' product is folded by `op`
    scope: Any = None
    buffer: Buffer | None = None
    kept: list[int] | None = None  # the axes in its buffer, if that holds one row at a time
    level: int = CONSTANT


IOTA = Node("iota", INT)  # its value is its index


class Array(NamedTuple):
    ref: Ref  # in terms of this array's axes
    shape: Shape = ()

    @property
    def dtype(self) -> np.dtype:
        return self.ref.node.dtype

    def view(self, shape: Sequence[int], axes: Sequence[Index]) -> "Array":
        """`self[axes]`, where those are in terms of the axes of `shape`."""
        ref = self.ref.substitute(axes)
        while inner := _in_one_part(ref):
            ref = inner
        return Array(ref, tuple(shape))


def _in_one_part(ref: Ref) -> Ref | None:
    """The same elements before they were joined, where more is known of their range and level."""
    if ref.node.parts and (axes := ref.at.unravel(ref.node.shape)):
        for corner, part in ref.node.parts:
            at = [shifted(axis, -start) for axis, start in zip(axes, corner, strict=True)]
            if all(x.within(size) for x, size in zip(at, part.shape, strict=True)):
                return part.ref.substitute(at)
    return None


@dataclasses.dataclass(eq=False)
class Write:
    """`buffer[at] = op(buffer[at], value)` where `guard` holds, for each index of `shape`."""

    buffer: Buffer
    at: Index
    value: Ref
    shape: Shape
    op: str | None = None
    guard: Ref | None = None

    @property
    def operands(self) -> list[Ref]:
        return [self.value, Ref(IOTA, self.at), *([self.guard] if self.guard else [])]


def whole(shape: Sequence[int]) -> Index:
    return ravel(axes_of(shape), shape)


def level_of(refs: Iterable[Ref]) -> int:
    nodes = [source.node for ref in refs for source in ref.sources()]
    return max((max(x.level, x.buffer.level) if x.buffer else x.level for x in nodes), default=0)


def deepest(refs: Iterable[Ref], scope: Scope) -> Scope:
    """The outermost scope, from `scope` in, where all of `refs` have values."""
    for ref in refs:
        for atom in (ref, *ref.at.atoms()):
            own = atom.node.scope if isinstance(atom, Ref) else atom
            if isinstance(own, Scope) and own.depth > scope.depth:
                scope = own
    return scope


class Graph:
    def __init__(self) -> None:
        self.setup = Scope("function", None)
        self.constants: list[Buffer] = []
        self._current = self.setup
        self._nodes: dict[Any, Node] = {}
        self._log: list[tuple[Node | Write, Ref | None]] = []  # with the test that guards a write

    def constant(self, value: Any, dtype: np.dtype) -> Array:
        value = np.asarray(value).astype(dtype)
        first = value.ravel()[:1] if value.size else np.zeros(1, dtype)
        if value.tobytes() != first.tobytes() * value.size:
            self.constants.append(Buffer(value.size, dtype, region="tables", value=value))
            return self.read(self.constants[-1], value.shape, self.setup)
        if dtype == INT:
            return Array(Ref(IOTA, Index(int(first[0]))), value.shape)
        node = Node("constant", dtype, detail=first[0])
        return Array(Ref(self._nodes.setdefault((dtype, first.tobytes()), node)), value.shape)

    def read(self, buffer: Buffer, shape: Shape, scope: Scope) -> Array:
        """What `buffer` holds, as an array of `scope`."""
        node = Node("buffer", buffer.dtype, shape, scope=scope, buffer=buffer)
        return Array(Ref(node, whole(shape)), shape)

    def node(
        self,
        op: str,
        dtype: np.dtype,
        shape: Shape,
        refs: Sequence[Ref],
        detail: Any = None,
        over: Shape | None = None,
    ) -> Array:
        """An array of `shape`, whose node has only the axes that its operands depend on."""
        found = {atom for ref in refs for atom in ref.at.atoms() if isinstance(atom, Axis)}
        used = sorted(axis for axis in found if axis.position < len(shape))
        own = tuple(axis.extent for axis in used)
        if len(used) < len(shape):
            old = [axis.position for axis in used] + [
                len(shape) + k for k in range(len(over or ()))
            ]
            axes = dict(zip(old, axes_of((*own, *(over or ()))), strict=True))
            refs = [ref.substitute(axes) for ref in refs]
        scope = self.scope_for(refs)
        key = op, dtype, own, tuple(refs), detail, over, scope
        if key not in self._nodes:
            self._nodes[key] = Node(op, dtype, own, tuple(refs), detail, over=over, scope=scope)
            scope.items.append(self._nodes[key])
            self._log.append((self._nodes[key], None))
        return Array(Ref(self._nodes[key], ravel(used, own)), shape)

    def map(self, op: str, dtype: np.dtype, *arrays: Array, detail: Any = None) -> Array:
        """An operation on each element. Scalars and axes of length 1 broadcast."""
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        return self.node(op, dtype, shape, [x.ref for x in arrays], detail)

    def assemble(self, shape: Shape, writes: Sequence[Write]) -> Array:
        """The array that these writes to one buffer leave."""
        writes = [write for write in writes if math.prod(write.shape)]
        scope = self.scope_for([ref for write in writes for ref in write.operands])
        for write in writes:
            self.write(write, scope)
        result = self.read(writes[0].buffer, shape, scope)
        result.ref.node.writes = writes
        return result

    def write(self, write: Write, scope: Scope, *, last: bool = False) -> None:
        if math.prod(write.shape):
            (scope.results if last else scope.items).append(write)
            self._log.append((write, scope.test if last else None))

    def scope_for(self, refs: Iterable[Ref], *, endless: bool = False) -> Scope:
        """Work leaves a branch only for the setup. If `endless`, it leaves no "if" or "while"."""
        scope, branch = deepest(refs, self.setup), self._current
        walls = ("if", "while") if endless else ("if",)
        while branch.depth > scope.depth and branch.kind not in walls:
            assert branch.parent
            branch = branch.parent
        pinned = branch.depth > scope.depth and (endless or scope is not self.setup)
        return branch if pinned else scope

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        outer, self._current = self._current, scope
        yield
        self._current = outer
        assert scope.parent
        scope.parent.items.append(scope)

    def settle_levels(self) -> None:
        """Find what varies between runs. Loops feed their results back, hence the repetition."""
        changed = True
        while changed:
            changed = False
            for item, test in self._log:
                target = item.buffer if isinstance(item, Write) else item
                if target.level < VARYING:
                    level = level_of([*item.operands, test] if test else item.operands)
                    changed |= level > target.level
                    target.level = max(level, target.level)
