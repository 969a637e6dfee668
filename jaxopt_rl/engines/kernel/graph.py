"""The program as a graph: arrays defined element by element, in nested scopes.

Building it eliminates common subexpressions, and hoists each node to the outermost scope that has
its operands. So loop invariants are computed before their loop, and whatever depends on no run is
computed once, in the setup.
"""

import contextlib
import dataclasses
import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxopt_rl.engines.kernel.indices import Axis, Index, Ref, axes_of, ravel, row_major, shifted

if TYPE_CHECKING:
    from jaxopt_rl.engines.kernel.statements import Statement

Shape = tuple[int, ...]
BOOL, INT, WORD, KEY, REAL = map(np.dtype, ("bool", "int32", "uint32", "uint64", "float32"))
UNBOUNDED = 2**31 - 1


class Uniformity(enum.IntEnum):
    """What a value depends on. Only a varying one needs a lane for each run."""

    CONSTANT = 0  # nothing
    SHARED = 1  # what the runs of a vector have in common
    VARYING = 2  # the run


CONSTANT, SHARED, VARYING = Uniformity


class Region(enum.StrEnum):
    """A kind of memory. A function takes a pointer to each but the last two, in this order."""

    TABLES = "tables"  # constants, the shared arrays, and the setup's results
    SPANS = "spans"  # the times at which steps begin and end
    RUNS = "runs"  # each run's own arrays and state
    RECORDS = "records"
    SCRATCH = "scratch"
    STACK = "stack"
    BLOCK = "block"  # a GPU's on-chip memory, which all warps of a block see


class Role(enum.StrEnum):
    """Which warps of a block carry out a statement."""

    EACH = "each"  # all do, each for itself. Within a split or a first statement, all are so.
    FIRST = "first"
    SPLIT = "split"  # the warps take a loop's passes in turns
    TOGETHER = "together"  # all follow the scope, whose statements have roles of their own


@dataclasses.dataclass(eq=False)
class Buffer:
    size: int
    dtype: np.dtype
    uniformity: Uniformity = CONSTANT
    region: Region | None = None  # a temporary has none until `memory` places it
    offset: int = 0  # in 32-bit words of one run
    value: np.ndarray | None = None  # of a constant

    @property
    def words(self) -> int:
        return self.size * (2 if self.dtype.itemsize == 8 else 1)


# Nodes


@dataclasses.dataclass(eq=False)
class Constant:
    """One number, at every index."""

    dtype: np.dtype
    value: np.generic


class Iota:
    """Each element equals its index. Constants of int32 are such elements too."""

    dtype = INT


IOTA = Iota()


@dataclasses.dataclass(eq=False)
class Contents:
    """What a buffer holds. Its readers cannot be hoisted out of `scope`."""

    buffer: Buffer
    shape: Shape = ()
    scope: "Scope | None" = None
    writes: Sequence["Write"] = ()  # all that fill the buffer, if `Graph.assemble` made it
    parts: Sequence[tuple[Shape, "Tensor"]] = ()  # of a concatenation, each with its corner

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype


@dataclasses.dataclass(eq=False, kw_only=True)
class Computed:
    """An array whose element follows from `operands`, which are indexed by the axes of `shape`."""

    dtype: np.dtype
    shape: Shape
    operands: tuple[Ref, ...]
    scope: "Scope"
    uniformity: Uniformity = CONSTANT  # until `Graph.infer_uniformity`
    # `loops` sets these if it stores the node. A buffer of one row at a time lacks some axes.
    buffer: Buffer | None = None
    stored_axes: Sequence[int] = ()


@dataclasses.dataclass(eq=False, kw_only=True)
class Elementwise(Computed):
    op: str  # one of `operations.OPERATIONS`


@dataclasses.dataclass(eq=False, kw_only=True)
class Clamp(Computed):
    """Its operand, forced into [0, extent). So an element can be an atom of an index."""

    extent: int


@dataclasses.dataclass(eq=False, kw_only=True)
class Reduction(Computed):
    """The product of its operands, folded by `op` along further axes that follow `shape`."""

    op: str
    over: Shape


Node = Constant | Iota | Contents | Computed


class Tensor(NamedTuple):
    """An array of the jaxpr: a view of a node."""

    ref: Ref  # in terms of this tensor's axes
    shape: Shape = ()

    @property
    def dtype(self) -> np.dtype:
        return self.ref.node.dtype

    def broadcast(self, shape: Shape) -> "Tensor":
        """Along new last axes, and along axes of length 1."""
        return Tensor(self.ref, shape)

    def view(self, shape: Sequence[int], axes: Sequence[Index]) -> "Tensor":
        """`self[axes]`, where `axes` are in terms of the axes of `shape`."""
        ref = self.ref.substitute(axes)
        while inner := _before_concatenation(ref):
            ref = inner
        return Tensor(ref, tuple(shape))


def _before_concatenation(ref: Ref) -> Ref | None:
    """The same elements in one part, whose range and uniformity may be tighter than the whole's."""
    node = ref.node
    if isinstance(node, Contents) and node.parts and (axes := ref.at.unravel(node.shape)):
        for corner, part in node.parts:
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
    op: str | None = None  # None: the value replaces the entry
    guard: Ref | None = None

    @property
    def operands(self) -> list[Ref]:
        return [self.value, Ref(IOTA, self.at), *([self.guard] if self.guard else [])]


# Scopes


class Scope:
    """Code that runs up to `extent` times whenever its parent runs once."""

    extent = UNBOUNDED
    role = Role.EACH
    abreast = 1  # passes that go side by side, each with its own `temporaries`
    temporaries: Sequence[Buffer] = ()

    def __init__(self, parent: "Scope | None") -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.items: list[Computed | Write | Scope] = []  # each after its operands
        self.results: list[Write] = []  # that end a pass, in this order
        self.outputs: list[Buffer] = []  # that are live after a pass
        self.body: list[Statement] = []  # what `loops` makes of the items and the results


class Setup(Scope):
    """The outermost scope. It runs once for a group of runs, on the CPU."""

    def __init__(self) -> None:
        super().__init__(None)


class Function(Scope):
    """It is called for each vector of runs, after the whole setup."""

    def __init__(self, setup: Setup, name: str) -> None:
        super().__init__(setup)
        self.name = name


class Loop(Scope):
    """As an atom of an index, it stands for its counter."""


class For(Loop):
    def __init__(self, parent: Scope, extent: int, reverse: bool = False) -> None:
        super().__init__(parent)
        self.extent, self.reverse = extent, reverse


class Steps(Loop):
    """The steps of one call of `advance`, whose number is an argument."""


class Conditional(Scope):
    test: Ref


class If(Conditional):
    extent = 1

    def __init__(self, parent: Scope, test: Ref) -> None:
        super().__init__(parent)
        self.test = test


class While(Conditional):
    """It repeats while the one entry of `flag` is true."""

    def __init__(self, parent: Scope, flag: Buffer) -> None:
        super().__init__(parent)
        self.test = Ref(Contents(flag, (), self))


def buffer_of(node: Node) -> Buffer | None:
    return node.buffer if isinstance(node, Contents | Computed) else None


def uniformity_of(refs: Iterable[Ref]) -> Uniformity:
    """Of a value that is computed from `refs`."""
    found = CONSTANT
    for ref in refs:
        for node, _ in ref.sources():
            if isinstance(node, Contents):
                found = max(found, node.buffer.uniformity)
            elif isinstance(node, Computed):
                found = max(found, node.uniformity)
    return found


def earliest_scope(refs: Iterable[Ref], outermost: Scope) -> Scope:
    """The first scope, from `outermost` inwards, in which all of `refs` have values."""
    scope = outermost
    for ref in refs:
        needed = [atom for atom in ref.at.atoms() if isinstance(atom, Loop)]
        homes = [x.scope for x, _ in ref.sources() if isinstance(x, Contents | Computed)]
        for other in (*homes, *needed):
            if other and other.depth > scope.depth:
                scope = other
    return scope


class Graph:
    def __init__(self) -> None:
        self.setup = Setup()
        self._current: Scope = self.setup
        self._constants: dict[tuple[np.dtype, bytes], Constant] = {}
        self._computed: dict[tuple[Any, ...], Computed] = {}
        # Each node and written buffer, with the elements that it depends on.
        self._dependencies: list[tuple[Computed | Buffer, Sequence[Ref]]] = []

    def constant(self, value: Any, dtype: np.dtype) -> Tensor:
        value = np.asarray(value).astype(dtype)
        first = value.ravel()[:1] if value.size else np.zeros(1, dtype)
        all_equal = value.tobytes() == first.tobytes() * value.size
        if not all_equal:
            table = Buffer(value.size, dtype, region=Region.TABLES, value=value)
            return self.read(table, value.shape, self.setup)
        if dtype == INT:
            return Tensor(Ref(IOTA, Index(int(first[0]))), value.shape)
        node = self._constants.setdefault((dtype, first.tobytes()), Constant(dtype, first[0]))
        return Tensor(Ref(node), value.shape)

    def read(self, buffer: Buffer, shape: Shape, scope: Scope) -> Tensor:
        """What `buffer` holds, as an array of `scope`."""
        return Tensor(Ref(Contents(buffer, shape, scope), row_major(shape)), shape)

    def map(self, op: str, dtype: np.dtype, *tensors: Tensor) -> Tensor:
        """An operation on each element. Scalars and axes of length 1 broadcast."""
        shape = np.broadcast_shapes(*(x.shape for x in tensors))
        return self._node(Elementwise, dtype, shape, tensors, op=op)

    def clamp(self, x: Tensor, extent: int) -> Tensor:
        return self._node(Clamp, INT, x.shape, [x], extent=extent)

    def reduce(self, op: str, factors: Sequence[Tensor], rank: int) -> Tensor:
        """Fold the product of tensors of one shape along all their axes after the first `rank`."""
        shape, dtype = factors[0].shape, factors[0].dtype
        return self._node(Reduction, dtype, shape[:rank], factors, op=op, over=shape[rank:])

    def _node(
        self,
        kind: type[Computed],
        dtype: np.dtype,
        shape: Shape,
        operands: Sequence[Tensor],
        **fields: Any,
    ) -> Tensor:
        """A tensor of `shape`, whose node has only the axes that its operands depend on."""
        refs, over = tuple(x.ref for x in operands), fields.get("over", ())
        found = {atom for ref in refs for atom in ref.at.atoms() if isinstance(atom, Axis)}
        used = sorted(axis for axis in found if axis.position < len(shape))
        extents = tuple(axis.extent for axis in used)
        if len(used) < len(shape):
            folded = range(len(shape), len(shape) + len(over))
            positions = [*(axis.position for axis in used), *folded]
            renumbered = dict(zip(positions, axes_of((*extents, *over)), strict=True))
            refs = tuple(ref.substitute(renumbered) for ref in refs)
        scope = self.scope_for(refs)
        key = kind, dtype, extents, refs, scope, *fields.values()
        if key not in self._computed:
            node = kind(dtype=dtype, shape=extents, operands=refs, scope=scope, **fields)
            self._computed[key] = node
            scope.items.append(node)
            self._dependencies.append((node, refs))
        return Tensor(Ref(self._computed[key], ravel(used, extents)), shape)

    def assemble(
        self, shape: Shape, writes: Sequence[Write], parts: Sequence[tuple[Shape, Tensor]] = ()
    ) -> Tensor:
        """The array that these writes leave in their one buffer."""
        writes = [write for write in writes if math.prod(write.shape)]
        scope = self.scope_for([ref for write in writes for ref in write.operands])
        for write in writes:
            self.write(write, scope)
        contents = Contents(writes[0].buffer, shape, scope, writes, parts)
        return Tensor(Ref(contents, row_major(shape)), shape)

    def write(self, write: Write, scope: Scope) -> None:
        if math.prod(write.shape):
            scope.items.append(write)
            self._dependencies.append((write.buffer, write.operands))

    def write_result(self, write: Write, scope: Scope) -> None:
        """At the end of a pass. Whether that pass is taken is a dependency too."""
        if math.prod(write.shape):
            scope.results.append(write)
            tests = [scope.test] if isinstance(scope, Conditional) else []
            self._dependencies.append((write.buffer, [*write.operands, *tests]))

    def scope_for(self, refs: Iterable[Ref], *, may_not_end: bool = False) -> Scope:
        """Where work on `refs` is hoisted to.

        Work is hoisted out of an `If` only into the setup, where it costs a run nothing. Work that
        may not end is never speculated: it stays within every `If` and `While`.
        """
        earliest = earliest_scope(refs, self.setup)
        if earliest is self.setup and not may_not_end:
            return earliest
        barrier = Conditional if may_not_end else If
        scope = self._current
        while scope.depth > earliest.depth:
            if isinstance(scope, barrier):
                return scope
            assert scope.parent
            scope = scope.parent
        return earliest

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        outer, self._current = self._current, scope
        yield
        self._current = outer
        assert scope.parent
        scope.parent.items.append(scope)  # last, so that it follows what was hoisted out of it

    def infer_uniformity(self) -> None:
        """Find what varies between runs. Loops feed results back, so iterate to a fixed point."""
        changed = True
        while changed:
            changed = False
            for target, refs in self._dependencies:
                if target.uniformity < VARYING:
                    found = uniformity_of(refs)
                    if found > target.uniformity:
                        target.uniformity, changed = found, True
