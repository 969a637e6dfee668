"""Statements as LLVM functions: loads and stores, loops and branches.

Memory is in words of 32 bits. A varying buffer holds each word for all the runs of a vector or a
warp side by side, so that they load it together.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxopt_rl.engines.kernel import operations
from jaxopt_rl.engines.kernel.builder import Builder, Operand, constant
from jaxopt_rl.engines.kernel.graph import (
    BOOL,
    INT,
    IOTA,
    KEY,
    VARYING,
    WORD,
    Buffer,
    Clamp,
    Conditional,
    Constant,
    Elementwise,
    For,
    Function,
    If,
    Iota,
    Loop,
    Node,
    Region,
    Role,
    Scope,
    Steps,
    While,
    buffer_of,
    uniformity_of,
)
from jaxopt_rl.engines.kernel.indices import Atom, Index, Ref, index_of, shifted
from jaxopt_rl.engines.kernel.memory import Allocation, Slot
from jaxopt_rl.engines.kernel.statements import (
    Assign,
    Barrier,
    Copy,
    Let,
    Statement,
    address,
    ancestors,
    role_of,
)
from jaxopt_rl.engines.kernel.warps import passes

_LONG = np.dtype("int64")
_WARP = Operand("%warp", _LONG)  # its number in the block, which a GPU's header defines
POINTERS = tuple(region.value for region in Region if region not in (Region.STACK, Region.BLOCK))
_CACHED_BYTES, _PREFETCH_BYTES = 2**19, 4096
_POLLED = 2**10  # passes, from which a scan may be as good as endless
_COLD_UNROLL = 8  # instructions that a loop may grow to, if it does not run in every step


class Target(NamedTuple):
    lanes: int  # runs in one call of a function
    group: int  # runs whose words lie side by side
    unroll: int  # instructions that a loop may grow to when it is unrolled
    few: int  # a run picks one of this many entries by comparisons, without a look-up
    passes: int = 1  # by which a longer loop is partly unrolled, at most
    space: str = "ptr"  # the type of a pointer to a region
    avx512: bool = False
    polls: bool = False  # whether long loops return once the byte at %cancelled is set
    warps: int = 1  # of a GPU's block, which share out the work of the same runs


class Base(NamedTuple):
    """Where a buffer begins."""

    space: str  # the pointer's type
    pointer: str
    stride: int  # in words, between two of a run's words
    offset: int  # in words, from the pointer


class Pass(NamedTuple):
    """One of the passes that go side by side through jammed loops."""

    registers: dict[Atom, Operand]  # of elements, and of loops' counters
    stack: dict[Buffer, str]  # its own temporaries


class Module(Builder):
    """`known` holds the tables whose entries are compiled in."""

    def __init__(
        self, allocation: Allocation, target: Target, known: dict[Buffer, np.ndarray]
    ) -> None:
        super().__init__(target.lanes, target.avx512)
        self._allocation, self._target, self._known = allocation, target, known
        self._functions: list[str] = []
        self._metadata = ['!{!"memory"}']
        self._alias_tags: dict[Buffer | Slot, int] = {}
        self._globals: dict[Buffer, str] = {}

    def define(self, header: str, scope: Scope) -> None:
        """Add a function, whose `header` opens it and defines %count and the pointers."""
        self.lines = []
        for_runs = isinstance(scope, Function)  # the setup runs on the CPU, whatever the target
        self._space = self._target.space if for_runs else "ptr"
        self._polls = self._target.polls and for_runs
        self._stack: dict[Buffer, str] = {}
        self._allocas: dict[str, None] = {}  # an ordered set
        self._passes = [Pass({}, {})]
        self._registers, self._own_stack = self._passes[0]  # of the pass that is being written
        self._mask: Operand | None = None  # the lanes that are in the current loop or branch
        self._body(scope)
        self._functions.append("\n".join([header, *self._allocas, *self.lines, "ret void\n}"]))

    def text(self) -> str:
        metadata = [f"!{k} = {text}" for k, text in enumerate(self._metadata)]
        return "\n".join([*self.declarations, *self._functions, *metadata])

    def _op(self, name: str, *operands: Any) -> Operand:
        return operations.apply(self, name, *operands)

    def _convert(self, x: Operand, dtype: np.dtype) -> Operand:
        return operations.convert(self, x, dtype)

    # Statements

    def _body(self, scope: Scope) -> None:
        for statement in scope.body:
            if scope.role == Role.TOGETHER and role_of(statement) != Role.TOGETHER:
                self._piece(statement)
            else:
                self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Let() | Assign():
                self._in_each_pass(statement)
            case Copy():
                self._copy(statement)
            case Barrier():
                self.lines.append(self.call("llvm.nvvm.barrier0", "void"))
            case Conditional():
                self._branch(statement)
            case Loop():
                self._loop(statement, self._body)
            case Function():
                pass  # it has a definition of its own

    def _in_each_pass(self, statement: Let | Assign) -> None:
        for self._registers, self._own_stack in self._passes:  # noqa: B020
            self._let(statement) if isinstance(statement, Let) else self._assign(statement)

    def _piece(self, statement: Statement) -> None:
        """A statement among the warps of a block, which not every thread may have to carry out."""
        role, outer = role_of(statement), self._mask
        test = None if isinstance(statement, Let | Barrier) else outer
        if role == Role.FIRST or (role == Role.SPLIT and passes(statement) < self._target.warps):
            taking_part = 1 if role == Role.FIRST else passes(statement)
            test = self._both(test, self._op("lt", _WARP, constant(taking_part, _LONG)))
        if test is None:
            self._statement(statement)
            return
        n, self._mask = next(self.names), None
        self.lines += [f"br i1 {test.text}, label %piece{n}, label %joined{n}", f"piece{n}:"]
        self._statement(statement)
        self.lines += [f"br label %joined{n}", f"joined{n}:"]
        self._mask = outer

    def _both(self, first: Operand | None, second: Operand) -> Operand:
        """A selection, unlike `and`, hides a `second` that is undefined where `first` is false."""
        return self.select(first, second, constant(False, BOOL)) if first else second

    def _let(self, let: Let) -> None:
        node, xs = let.node, [self._value(x) for x in let.operands]
        if isinstance(node, Elementwise):
            result = operations.apply(self, node.op, *xs, dtype=node.dtype)
        elif isinstance(node, Clamp):
            result = self._op("min", self._op("max", xs[0], 0), node.extent - 1)
        else:  # a reduction's accumulator
            (result,) = xs
        self._registers[let.ref] = result

    def _assign(self, assign: Assign) -> None:
        buffer, at = self._allocation.resolve(assign.buffer), address(assign.target)
        value, *factor = (self._value(x) for x in assign.values)
        if shift := self._prescaling(assign.target.node):
            value = self._op("shift_left", value, shift)
        guard = self._value(assign.guard) if assign.guard else None
        mask = self._mask if assign.masked else None
        # A processor scatters slowly, so every entry of a small table gets a masked write instead.
        most = 2 * self._target.few if self.lanes > 1 else 0
        for place, chosen in self._cases(at, most):
            new, tests = value, [x for x in (mask, guard, chosen) if x]
            old = self._load(buffer, place) if assign.op or tests else value
            if factor and value.dtype.kind == "f":
                new = self._op("fma", value, *factor, old)
            elif assign.op:
                term = self._op("mul", value, *factor) if factor else value
                new = self._op(assign.op, old, term)
            for test in tests:
                new = self.select(test, new, old)
            self._store(buffer, place, new)

    def _cases(self, at: Index, most: int) -> list[tuple[Index, Operand | None]]:
        """Each uniform position that a varying one may equal, with the test of whether it does.

        A position that is uniform, or has more than `most` cases, is given back with no test.
        """
        varying = frozenset((atom, step) for atom, step in at.terms if _varies(atom))
        if not varying or math.prod(atom.extent for atom, _ in varying) > most:
            return [(at, None)]
        position = self._value(Ref(IOTA, Index(0, varying)))
        each = [range(0, atom.extent * step, step) for atom, step in varying]
        offsets = sorted(set(map(sum, itertools.product(*each))))
        uniform = at.terms - varying
        return [(Index(at.offset + k, uniform), self._op("eq", position, k)) for k in offsets]

    def _copy(self, copy: Copy) -> None:
        source, target = map(self._allocation.resolve, (copy.source, copy.target))

        def move(loop: Loop) -> None:
            for self._registers, self._own_stack in self._passes:  # noqa: B020
                self._store(target, index_of(loop), self._load(source, index_of(loop)))

        if source is not target:
            loop = For(copy.parent, source.size)
            loop.role = copy.role
            self._loop(loop, move)

    def _loop(self, loop: Loop, body: Callable[[Loop], None]) -> None:
        n, cost_before = next(self.names), self.cost
        self.lines += [f"br label %before{n}", f"before{n}:", f"br label %loop{n}", f"loop{n}:"]
        first, step = (
            (_WARP.text, self._target.warps) if loop.role == Role.SPLIT else (0, loop.abreast)
        )
        done = self.emit(f"phi i64 [{first}, %before{n}], [%next{n}, %latch{n}]", _LONG)
        outer = self._passes
        self._passes = [self._pass(x, loop, done, k) for x in outer for k in range(loop.abreast)]
        body(loop)
        self._passes = outer
        self._registers, self._own_stack = outer[0]
        tag = self._unroll(loop, self.cost - cost_before)
        count = "%count" if isinstance(loop, Steps) else loop.extent
        if isinstance(loop, For) and loop.outputs and loop.extent >= _POLLED:
            self._poll()
        self.lines += [
            f"br label %latch{n}\nlatch{n}:\n%next{n} = add nuw nsw i64 {done.text}, {step}",
            f"%more{n} = icmp ult i64 %next{n}, {count}",
            f"br i1 %more{n}, label %loop{n}, label %after{n}, {tag}\nafter{n}:",
        ]

    def _pass(self, outer: Pass, loop: Loop, done: Operand, ahead: int) -> Pass:
        counter = self._op("add", done, constant(ahead, _LONG)) if ahead else done
        if isinstance(loop, For) and loop.reverse:
            counter = self._op("sub", constant(loop.extent - 1, _LONG), counter)
        own = {x: f"%stack{next(self.names)}.own" for x in loop.temporaries}
        return Pass(outer.registers | {loop: counter}, outer.stack | own)

    def _unroll(self, loop: Loop, cost: int) -> str:
        """Decide how far LLVM unrolls a loop whose body has that cost. Gives the loop's tag."""
        around = {type(x) for x in ancestors(loop)}
        hot = Steps in around and If not in around
        affordable = (self._target.unroll if hot else _COLD_UNROLL) // max(cost, 1)
        if loop.role in (Role.SPLIT, Role.TOGETHER):
            affordable = 0
        if (trips := loop.extent // loop.abreast) <= affordable:
            self.cost += (trips - 1) * cost
            return self._loop_tag("full")
        self.cost += self._target.unroll  # so that no loop around this one is unrolled
        most = min(affordable, self._target.passes) if isinstance(loop, For) else 1
        divisors = [k for k in range(2, most + 1) if trips % k == 0]
        return self._loop_tag("count", max(divisors)) if divisors else self._loop_tag("disable")

    def _loop_tag(self, unroll: str, count: int | None = None) -> str:
        """Every loop has one. Otherwise it may inherit an inner loop's, and LLVM then warns."""
        n, argument = len(self._metadata), f", i32 {count}" if count else ""
        self._metadata.append(f'distinct !{{!{n}, !{{!"llvm.loop.unroll.{unroll}"{argument}}}}}')
        return f"!llvm.loop !{n}"

    def _poll(self) -> None:
        """Return from the function if it is cancelled, whatever is left half done."""
        if self._polls:
            n, byte = next(self.names), self.emit("load volatile i8, ptr %cancelled")
            test = self.emit(f"icmp ne i8 {byte.text}, 0")
            self.lines.append(f"br i1 {test.text}, label %quit{n}, label %stay{n}")
            self.lines += [f"quit{n}:", "ret void", f"stay{n}:"]

    def _branch(self, scope: Conditional) -> None:
        """A vector enters if any of its lanes does. The other lanes' results are masked off."""
        n, outer = next(self.names), self._mask
        self.lines += [f"br label %test{n}", f"test{n}:"]
        test = self._value(scope.test)
        if test.vector:
            self._mask = self._op("and", test, outer) if outer else test
            test = self.in_any_lane(self._mask)
        elif scope.role == Role.TOGETHER and (outer or uniformity_of([scope.test]) == VARYING):
            # Likewise a whole block enters, so that all its threads reach the barriers within.
            self._mask = self._both(outer, test)
            vote = self.call(
                "llvm.nvvm.barrier0.or", "i32", self.typed(self._convert(self._mask, INT))
            )
            test = self._op("ne", self.emit(vote, INT), 0)
        self.lines += [f"br i1 {test.text}, label %taken{n}, label %after{n}", f"taken{n}:"]
        self._body(scope)
        tag = self._loop_tag("disable")
        if isinstance(scope, While):
            self._poll()
            self.lines.append(f"br label %test{n}, {tag}")
        else:
            self.lines.append(f"br label %after{n}")
        self.lines.append(f"after{n}:")
        self._mask = outer
        self.cost += self._target.unroll

    # Elements

    def _value(self, ref: Ref) -> Operand:
        node = ref.node
        if isinstance(node, Constant):
            return constant(node.value, node.dtype)
        if isinstance(node, Iota):
            total = constant(ref.at.offset, INT)
            for atom, step in _terms(ref.at):
                term = self._op("mul", self._convert(self._atom(atom), INT), step)
                total = self._op("add", total, term)
            return total
        if shift := self._prescaling(node):
            return self._op("shift_right_logical", self._stored(ref), shift)
        return self._stored(ref) if node.buffer else self._registers[ref]

    def _atom(self, atom: Atom) -> Operand:
        return self._in_range(self._value(atom)) if isinstance(atom, Ref) else self._registers[atom]

    def _in_range(self, position: Operand) -> Operand:
        """A thread that is masked off has skipped the store of a position that it now reads."""
        if self._mask and self.lanes == 1:
            return self.select(self._mask, position, constant(0, position.dtype))
        return position

    def _prescaling(self, node: Node) -> int:
        """The bits by which a node's stored values are shifted left.

        A uniform position, such as a successor, is stored times the bytes of a vector. That saves
        a multiplication in each address that uses the position.
        """
        if isinstance(node, Clamp) and node.buffer and node.uniformity != VARYING:
            return self.lanes.bit_length() + 1 if node.extent < 2**24 else 0
        return 0

    def _stored(self, ref: Ref) -> Operand:
        buffer = buffer_of(ref.node)
        assert buffer
        return self._load(self._allocation.resolve(buffer), address(ref))

    def _load(self, buffer: Buffer, at: Index) -> Operand:
        known = self._known.get(buffer)  # one entry stands for a table of equal ones
        if known is not None and (len(known) == 1 or not at.terms):
            return constant(known[at.offset % len(known)], buffer.dtype)
        few = self._target.few if self.lanes > 1 or buffer.region == Region.STACK else 0
        (first, test), *others = self._cases(at, few)
        if test:
            result = self._load(buffer, first)
            for place, chosen in others:
                assert chosen
                result = self.select(chosen, self._load(buffer, place), result)
            return result
        if buffer.dtype == KEY:
            return self._op("pack", *(self._load_word(buffer, shifted(at, k, 2)) for k in (0, 1)))
        return self._convert(self._load_word(buffer, at), buffer.dtype)

    def _store(self, buffer: Buffer, at: Index, x: Operand) -> None:
        if buffer.dtype != KEY:
            self._store_word(buffer, at, self._convert(x, _word(buffer)))
            return
        for k in (0, 1):
            self._store_word(buffer, shifted(at, k, 2), self._op("unpack", x, constant(k, INT)))

    # Words

    def _load_word(self, buffer: Buffer, at: Index) -> Operand:
        vector, dtype, base = self._has_lanes(buffer), _word(buffer), self._base(buffer)
        pointer, by_lane = self._pointer(base, at)
        if by_lane:
            kind, arguments = self.type(dtype, True), self._lane_pointers(buffer, pointer, by_lane)
            name = f"llvm.masked.gather.{self.suffix(dtype, True)}.v{self.lanes}p0"
            return self.emit(self.call(name, kind, *arguments, f"{kind} poison"), dtype, True)
        if vector and 4 * buffer.words * base.stride > _CACHED_BYTES:
            self._prefetch(pointer)
        tag = self._alias_tag(buffer)
        text = f"load {self.type(dtype, vector)}, {pointer}, align 4, !tbaa !{tag}"
        return self.emit(text, dtype, vector)

    def _store_word(self, buffer: Buffer, at: Index, x: Operand) -> None:
        pointer, by_lane = self._pointer(self._base(buffer), at)
        if by_lane:
            arguments = self._lane_pointers(buffer, pointer, by_lane)
            name = f"llvm.masked.scatter.{self.suffix(_word(buffer), True)}.v{self.lanes}p0"
            self.lines.append(self.call(name, "void", self.typed(x, True), *arguments))
        else:
            value, tag = self.typed(x, self._has_lanes(buffer)), self._alias_tag(buffer)
            self.lines.append(f"store {value}, {pointer}, align 4, !tbaa !{tag}")

    def _has_lanes(self, buffer: Buffer) -> bool:
        return buffer.uniformity == VARYING and self.lanes > 1

    def _pointer(self, base: Base, at: Index) -> tuple[str, Operand | None]:
        """A typed pointer for the uniform part of a position, and each lane's offset from it."""
        space, pointer, by_lane = base.space, base.pointer, None
        for atom, step in _terms(at):
            size = 4 * step * base.stride  # in bytes
            shift = self._prescaling(atom.node) if isinstance(atom, Ref) else 0
            if isinstance(atom, Ref) and shift and size % 2**shift == 0:
                index, size = self._in_range(self._stored(atom)), size >> shift
            else:
                index = self._atom(atom)
                if index.vector:
                    words = self._op("mul", index, step * base.stride)
                    by_lane = self._op("add", by_lane, words) if by_lane else words
                    continue
            if index.dtype != _LONG:  # zero-extended, since an atom is never negative
                index = self._convert(index._replace(dtype=WORD), _LONG)
            if size < 0:
                index = self._op("mul", index, -1)
            text = f"getelementptr [{abs(size)} x i8], {space} {pointer}, i64 {index.text}"
            pointer = self.emit(text).text
        offset = base.offset + at.offset * base.stride
        pointer = self.emit(f"getelementptr i32, {space} {pointer}, i64 {offset}").text
        self.cost += 1
        return f"{space} {pointer}", by_lane

    def _lane_pointers(self, buffer: Buffer, pointer: str, by_lane: Operand) -> list[str]:
        """What a gather and a scatter both take: the pointers, their alignment, and a full mask."""
        if self._has_lanes(buffer):
            numbers = ", ".join(f"i32 {lane}" for lane in range(self.lanes))
            by_lane = self._op("add", by_lane, Operand(f"<{numbers}>", INT, True))
        pointers = self.emit(f"getelementptr i32, {pointer}, {self.typed(by_lane)}").text
        return [f"<{self.lanes} x ptr> {pointers}", "i32 4", self.typed(constant(1, BOOL), True)]

    def _prefetch(self, pointer: str) -> None:
        """For a table that exceeds the cache, since hardware prefetching stops at each page."""
        ahead = self.emit(f"getelementptr i8, {pointer}, i64 {_PREFETCH_BYTES}").text
        self.lines.append(
            self.call("llvm.prefetch.p0", "void", f"ptr {ahead}", "i32 0", "i32 3", "i32 1")
        )

    def _base(self, buffer: Buffer) -> Base:
        target, varies = self._target, buffer.uniformity == VARYING
        if buffer in self._known:
            if buffer not in self._globals:
                name = self._globals[buffer] = f"@table{len(self._globals)}"
                entries = [self.typed(constant(x, _word(buffer))) for x in self._known[buffer]]
                kind = f"[{len(entries)} x {self.type(_word(buffer))}]"
                # LLVM would raise the alignment itself, but only after it has vectorized loads.
                text = f"{name} = private constant {kind} [{', '.join(entries)}], align 16"
                self.declarations[text] = None
            return Base("ptr", self._globals[buffer], 1, 0)
        if buffer.region == Region.STACK:
            name = self._stack.setdefault(buffer, f"%stack{len(self._stack)}")
            name = self._own_stack.get(buffer, name)
            kind = self.type(_word(buffer), self._has_lanes(buffer))
            self._allocas[f"{name} = alloca [{buffer.words} x {kind}]"] = None
            return Base("ptr", name, self.lanes if varies else 1, 0)
        if buffer.region in (Region.TABLES, Region.SPANS):
            return Base(self._space, f"%{buffer.region}", 1, buffer.offset)
        # Threads share nothing, so on a GPU each has its own copy of a uniform buffer too.
        stride = target.group if varies or self.lanes == 1 else 1
        offset, slot = buffer.offset * target.group, self._allocation.slots.get(buffer)
        if buffer.region == Region.BLOCK:
            return Base("ptr addrspace(3)", "%block", stride, offset)
        pointer = f"%{buffer.region}"
        if slot and slot.copies > 1:
            copy = f"[{slot.words * target.group} x i32], {self._space} {pointer}"
            pointer = self.emit(f"getelementptr {copy}, {self.typed(_WARP)}").text
        return Base(self._space, pointer, stride, offset)

    def _alias_tag(self, buffer: Buffer) -> int:
        """Tells LLVM that buffers do not overlap, unless they share a slot."""
        owner = self._allocation.slots.get(buffer, buffer)
        if owner not in self._alias_tags:
            n = len(self._metadata)
            self._metadata += [f'!{{!"b{n}", !0, i64 0}}', f"!{{!{n}, !{n}, i64 0}}"]
            self._alias_tags[owner] = n + 1
        return self._alias_tags[owner]


def _varies(atom: Atom) -> bool:
    return (
        isinstance(atom, Ref) and isinstance(atom.node, Clamp) and atom.node.uniformity == VARYING
    )


def _terms(at: Index) -> list[tuple[Atom, int]]:
    """Outer loops first, so that LLVM can hoist their part of an address out of the inner ones."""

    def order(term: tuple[Atom, int]) -> tuple[float, int]:
        atom, step = term
        return atom.depth if isinstance(atom, Loop) else math.inf, step

    return sorted(at.terms, key=order)


def _word(buffer: Buffer) -> np.dtype:
    """What a buffer's elements are stored as."""
    if buffer.dtype.itemsize == 4:
        return buffer.dtype
    return INT if buffer.dtype.kind == "i" else WORD
