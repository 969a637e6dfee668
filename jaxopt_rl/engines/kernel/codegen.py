"""Statements as LLVM functions: loads and stores, loops and branches.

Memory is in words of 32 bits. A buffer that varies holds each word for all the runs of a vector or
a warp side by side, so that they load it together.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxopt_rl.engines.kernel.graph import (
    BOOL,
    INT,
    IOTA,
    KEY,
    VARYING,
    WORD,
    Buffer,
    Node,
    Scope,
)
from jaxopt_rl.engines.kernel.indices import Index, Ref, affine, shifted
from jaxopt_rl.engines.kernel.loops import Copy, Let, Store, address, ancestors
from jaxopt_rl.engines.kernel.memory import Memory
from jaxopt_rl.engines.kernel.scalars import Code, Value, constant

_LONG = np.dtype("int64")
REGIONS = "tables", "spans", "runs", "records", "scratch"  # a function's pointers
_CACHED_BYTES, _PREFETCH_BYTES = 2**19, 4096
_POLLED = 2**10  # passes, from which a scan may be as good as endless


class Target(NamedTuple):
    lanes: int  # runs in one call of a function
    group: int  # runs whose words lie side by side
    unroll: int  # operations that a loop may grow to when it is written out
    few: int  # a run picks one of this many entries by comparisons, without a look-up
    passes: int = 1  # of a longer loop that are written out together
    space: str = "ptr"  # the type of a pointer to a region
    avx512: bool = False
    polls: bool = False  # whether long loops return once the byte at %cancelled is set


class Module(Code):
    """`known` holds the tables whose entries are compiled in."""

    def __init__(self, memory: Memory, target: Target, known: dict[Buffer, np.ndarray]) -> None:
        super().__init__(target.lanes, target.avx512)
        self._memory, self._target, self._known = memory, target, known
        self._functions: list[str] = []
        self._metadata = ['!{!"memory"}']
        self._tags: dict[Any, int] = {}
        self._globals: dict[Buffer, str] = {}

    def define(self, header: str, scope: Scope) -> None:
        """Add a function, whose `header` opens it and defines %count and the regions."""
        self.lines = []
        self._space = self._target.space if scope.parent else "ptr"  # the setup runs on the CPU
        self._polls = self._target.polls and bool(scope.parent)
        self._stack: dict[Any, str] = {}
        self._allocations: list[str] = []
        self._values: dict[Any, Value] = {}  # of elements, and of loops' counters
        self._mask: Value | None = None  # the lanes that are in the current loop or branch
        self._body(scope)
        self._functions.append("\n".join([header, *self._allocations, *self.lines, "ret void\n}"]))

    def text(self) -> str:
        metadata = [f"!{k} = {text}" for k, text in enumerate(self._metadata)]
        return "\n".join([*self.declarations, *self._functions, *metadata])

    # Statements

    def _body(self, scope: Scope) -> None:
        for statement in scope.body:
            if isinstance(statement, Let):
                self._let(statement)
            elif isinstance(statement, Store):
                self._assign(statement)
            elif isinstance(statement, Copy):
                self._copy(statement)
            elif statement.kind in ("while", "if"):
                self._branch(statement)
            elif statement.kind != "function":
                self._loop(statement, lambda statement=statement: self._body(statement))  # type: ignore[misc]

    def _let(self, let: Let) -> None:
        node, xs = let.ref.node, [self._value(x) for x in let.operands]
        if let.op == "clamp":
            self._values[let.ref] = self.op("min", self.op("max", xs[0], 0), node.detail - 1)
        else:
            self._values[let.ref] = self.op(let.op, *xs, dtype=node.dtype)

    def _assign(self, store: Store) -> None:
        buffer, at = self._memory.buffer(store.target.node.buffer), address(store.target)
        value, *factor = (self._value(x) for x in store.values)
        if shift := self._shift_of(store.target.node):
            value = self.op("shift_left", value, shift)
        guard = self._mask if store.masked else store.guard and self._value(store.guard)
        # A processor scatters slowly, so a small table is swept instead.
        for place, chosen in self._cases(at, 2 * self._target.few * (self.lanes > 1)):
            new, tests = value, [x for x in (guard, chosen) if x]
            old = self._load(buffer, place) if store.op or tests else value
            if factor and value.dtype.kind == "f":
                new = self.op("fma", value, *factor, old)
            elif store.op:
                new = self.op(store.op, old, self.op("mul", value, *factor) if factor else value)
            for test in tests:
                new = self.select(test, new, old)
            self._store(buffer, place, new)

    def _cases(self, at: Index, most: int) -> list[tuple[Index, Value | None]]:
        """The places that a run's own index may mean, each with its test; if few, else itself."""
        own = {x for x in at.terms if isinstance(x[0], Ref) and x[0].node.level == VARYING}
        if not own or math.prod(atom.extent for atom, _ in own) > most:
            return [(at, None)]
        position = self._value(Ref(IOTA, Index(0, frozenset(own))))
        each = [range(0, atom.extent * step, step) for atom, step in own]
        offsets = sorted(set(map(sum, itertools.product(*each))))
        return [(Index(at.offset + k, at.terms - own), self.op("eq", position, k)) for k in offsets]

    def _copy(self, copy: Copy) -> None:
        source, target = (self._memory.buffer(x.node.buffer) for x in (*copy.operands, copy.target))
        if source is not target:
            loop = Scope("for", copy.parent, source.size)
            at = affine(0, [(loop, 1)])
            self._loop(loop, lambda: self._store(target, at, self._load(source, at)))

    def _loop(self, loop: Scope, body: Callable[[], None]) -> None:
        n, before = next(self.names), self.cost
        self.lines += [f"br label %before{n}", f"before{n}:", f"br label %loop{n}", f"loop{n}:"]
        passes = self.emit(f"phi i64 [0, %before{n}], [%next{n}, %latch{n}]", _LONG)
        last = constant(loop.extent - 1, _LONG)
        self._values[loop] = self.op("sub", last, passes) if loop.reverse else passes
        body()
        cost = self.cost - before
        around = list(ancestors(loop))
        hot = any(x.kind == "steps" for x in around) and all(x.kind != "if" for x in around)
        fitting = (self._target.unroll if hot else 8) // max(cost, 1)
        most = min(fitting, self._target.passes) if loop.kind == "for" else 1
        times = max((k for k in range(2, most + 1) if loop.extent % k == 0), default=0)
        wish = f'count", i32 {times}' if times else 'disable"'
        self.cost += (loop.extent - 1) * cost if loop.extent <= fitting else self._target.unroll
        tag = self._unrolling('full"' if loop.extent <= fitting else wish)
        count = "%count" if loop.kind == "steps" else loop.extent
        if loop.kind == "for" and loop.outputs and loop.extent >= _POLLED:
            self._poll()
        self.lines += [
            f"br label %latch{n}\nlatch{n}:\n%next{n} = add nuw nsw i64 {passes.text}, 1",
            f"%more{n} = icmp ult i64 %next{n}, {count}",
            f"br i1 %more{n}, label %loop{n}, label %after{n}, {tag}\nafter{n}:",
        ]

    def _poll(self) -> None:
        """Return from the function if it is cancelled, whatever is left half done."""
        if self._polls:
            n, byte = next(self.names), self.emit("load volatile i8, ptr %cancelled")
            test = self.emit(f"icmp ne i8 {byte.text}, 0")
            self.lines.append(f"br i1 {test.text}, label %quit{n}, label %stay{n}")
            self.lines += [f"quit{n}:", "ret void", f"stay{n}:"]

    def _unrolling(self, wish: str) -> str:
        """A loop's tag. Without one it may inherit an inner loop's, and LLVM then warns."""
        n = len(self._metadata)
        self._metadata.append(f'distinct !{{!{n}, !{{!"llvm.loop.unroll.{wish}}}}}')
        return f"!llvm.loop !{n}"

    def _branch(self, scope: Scope) -> None:
        """A vector enters if any of its lanes does. The others' results are masked off."""
        assert scope.test
        n, outer = next(self.names), self._mask
        self.lines += [f"br label %test{n}", f"test{n}:"]
        test = self._value(scope.test)
        if test.vector:
            self._mask = self.op("and", test, outer) if outer else test
            test = self.any(self._mask)
        self.lines += [f"br i1 {test.text}, label %taken{n}, label %after{n}", f"taken{n}:"]
        self._body(scope)
        if scope.kind == "while":
            self._poll()
        again = f"test{n}, " + self._unrolling('disable"')
        self.lines += [f"br label %{again if scope.kind == 'while' else f'after{n}'}", f"after{n}:"]
        self._mask = outer
        self.cost += self._target.unroll

    # Elements

    def _value(self, ref: Ref) -> Value:
        node = ref.node
        if node.op == "constant":
            return constant(node.detail, node.dtype)
        if node is IOTA:
            total = constant(ref.at.offset, INT)
            for atom, step in _terms(ref.at):
                term = self.op("mul", self.convert(self._atom(atom), INT), step)
                total = self.op("add", total, term)
            return total
        if shift := self._shift_of(node):
            return self.op("shift_right_logical", self._stored(ref), shift)
        return self._stored(ref) if node.buffer else self._values[ref]

    def _atom(self, atom: Any) -> Value:
        return self._value(atom) if isinstance(atom, Ref) else self._values[atom]

    def _shift_of(self, node: Node) -> int:
        """Shared positions, such as successors, are stored in bytes, which saves a product."""
        shared = node.op == "clamp" and node.buffer and node.level != VARYING
        return self.lanes.bit_length() + 1 if shared and node.detail < 2**24 else 0

    def _stored(self, ref: Ref) -> Value:
        return self._load(self._memory.buffer(ref.node.buffer), address(ref))

    def _load(self, buffer: Buffer, at: Index) -> Value:
        known = self._known.get(buffer)
        if known is not None and (len(known) == 1 or not at.terms):
            return constant(known[at.offset % len(known)], buffer.dtype)
        few = self._target.few if self.lanes > 1 or buffer.region == "stack" else 0
        (first, test), *others = self._cases(at, few)
        if test:
            result = self._load(buffer, first)
            for place, chosen in others:
                assert chosen
                result = self.select(chosen, self._load(buffer, place), result)
            return result
        if buffer.dtype == KEY:
            return self.op("pack", *(self._access(buffer, shifted(at, k, 2)) for k in (0, 1)))
        return self.convert(self._access(buffer, at), buffer.dtype)

    def _store(self, buffer: Buffer, at: Index, x: Value) -> None:
        if buffer.dtype != KEY:
            self._access(buffer, at, self.convert(x, _word(buffer)))
            return
        for k in (0, 1):
            self._access(buffer, shifted(at, k, 2), self.op("unpack", x, constant(k, INT)))

    def _access(self, buffer: Buffer, at: Index, new: Value | None = None) -> Value:
        """Load a word of each run, or store `new`."""
        vector, dtype = buffer.level == VARYING and self.lanes > 1, _word(buffer)
        space, pointer, width, offset = self._base(buffer)
        lanes = None
        for atom, step in _terms(at):
            shift, size = (
                self._shift_of(atom.node) if isinstance(atom, Ref) else 0,
                4 * step * width,
            )
            if shift and size % 2**shift == 0:
                value, size = self._stored(atom), size >> shift
            elif (value := self._atom(atom)).vector:
                part = self.op("mul", value, step * width)
                lanes = self.op("add", lanes, part) if lanes else part
                continue
            # Unsigned, since an atom is never negative.
            index = (
                value if value.dtype == _LONG else self.convert(value._replace(dtype=WORD), _LONG)
            )
            index = self.op("mul", index, -1) if size < 0 else index
            text = f"getelementptr [{abs(size)} x i8], {space} {pointer}, i64 {index.text}"
            pointer = self.emit(text).text
        place = offset + at.offset * width
        pointer = f"{space} " + self.emit(f"getelementptr i32, {space} {pointer}, i64 {place}").text
        self.cost += 1
        if lanes is None:
            if vector and not new and 4 * buffer.words * width > _CACHED_BYTES:
                self._prefetch(pointer)
            tail = f"{pointer}, align 4, !tbaa !{self._tag(buffer)}"
            if new:
                self.lines.append(f"store {self.typed(new, vector)}, {tail}")
            return new or self.emit(f"load {self.type(dtype, vector)}, {tail}", dtype, vector)
        if vector:
            numbers = ", ".join(f"i32 {lane}" for lane in range(self.lanes))
            lanes = self.op("add", lanes, Value(f"<{numbers}>", INT, True))
        pointers = self.emit(f"getelementptr i32, {pointer}, {self.typed(lanes)}").text
        common = f"<{self.lanes} x ptr> {pointers}", "i32 4", self.typed(constant(1, BOOL), True)
        kind, suffix = self.type(dtype, True), f"{self.suffix(dtype, True)}.v{self.lanes}p0"
        if new:
            scatter = self.call(
                f"llvm.masked.scatter.{suffix}", "void", self.typed(new, True), *common
            )
            self.lines.append(scatter)
            return new
        gather = self.call(f"llvm.masked.gather.{suffix}", kind, *common, f"{kind} poison")
        return self.emit(gather, dtype, True)

    def _prefetch(self, pointer: str) -> None:
        """A table too large for the cache is read in order. The processor stops at each page."""
        ahead = self.emit(f"getelementptr i8, {pointer}, i64 {_PREFETCH_BYTES}").text
        self.lines.append(
            self.call("llvm.prefetch.p0", "void", f"ptr {ahead}", "i32 0", "i32 3", "i32 1")
        )

    def _base(self, buffer: Buffer) -> tuple[str, str, int, int]:
        """A pointer's type and name, the distance between a run's words, and the first word."""
        target, varies = self._target, buffer.level == VARYING
        if buffer in self._known:
            if buffer not in self._globals:
                name = self._globals[buffer] = f"@table{len(self._globals)}"
                entries = [self.typed(constant(x, _word(buffer))) for x in self._known[buffer]]
                kind = f"[{len(entries)} x {self.type(_word(buffer))}]"
                # Aligned now: LLVM would raise it too late, when it joins loads for a GPU.
                text = f"{name} = private constant {kind} [{', '.join(entries)}], align 16"
                self.declarations[text] = None
            return "ptr", self._globals[buffer], 1, 0
        if buffer.region == "stack":
            if buffer not in self._stack:
                name = self._stack[buffer] = f"%stack{len(self._stack)}"
                kind = self.type(_word(buffer), varies and self.lanes > 1)
                self._allocations.append(f"{name} = alloca [{buffer.words} x {kind}]")
            return "ptr", self._stack[buffer], self.lanes if varies else 1, 0
        if buffer.region in ("tables", "spans"):
            return self._space, f"%{buffer.region}", 1, buffer.offset
        # Threads share nothing, so each has its own copy of what does not vary.
        width = target.group if varies or self.lanes == 1 else 1
        return self._space, f"%{buffer.region}", width, buffer.offset * target.group

    def _tag(self, buffer: Buffer) -> int:
        """Tells LLVM that buffers do not overlap, unless they share a slot."""
        owner = id(self._memory.slots.get(buffer, buffer))
        if owner not in self._tags:
            n = len(self._metadata)
            self._metadata += [f'!{{!"b{n}", !0, i64 0}}', f"!{{!{n}, !{n}, i64 0}}"]
            self._tags[owner] = n + 1
        return self._tags[owner]


def _terms(at: Index) -> list[tuple[Any, int]]:
    """Outer loops first, so that their part of an address leaves the inner ones."""
    return sorted(at.terms, key=lambda term: (getattr(term[0], "depth", np.inf), term[1]))


def _word(buffer: Buffer) -> np.dtype:
    """What a buffer's elements are stored as."""
    return buffer.dtype if buffer.dtype.itemsize == 4 else INT if buffer.dtype.kind == "i" else WORD
