"""Where buffers live: which are the same one, which go on the stack, and which share space."""

import collections
import dataclasses
from typing import Any, NamedTuple

from jaxopt_rl.engines.kernel.graph import VARYING, Buffer, Scope
from jaxopt_rl.engines.kernel.indices import Index
from jaxopt_rl.engines.kernel.loops import Copy, Let, address, ancestors

# In words of one run. Small buffers on the stack become registers. But a driver reserves a stack
# for every thread that a GPU could hold, so the rest is in scratch memory that we allocate.
_LARGEST_ON_STACK, _STACK = 64, 1024


class Access(NamedTuple):
    time: int
    statement: Any
    at: Index | None  # None for the whole buffer
    writes: bool


@dataclasses.dataclass
class Slot:
    """Scratch memory that buffers use one after another."""

    varies: bool
    words: int = 0
    free_from: int = 0
    offset: int = 0


class Memory:
    """The layout of a scheduled program. Sizes are in words of one run."""

    def __init__(self, setup: Scope) -> None:
        self._span: dict[Any, tuple[int, int]] = {}  # of each statement, in time
        self._accesses: dict[Buffer, list[Access]] = collections.defaultdict(list)
        self._merged: dict[Buffer, Buffer] = {}
        self._time, self._copies = 0, list[Copy]()
        self._visit(setup)
        for copy in reversed(self._copies):
            self._merge(copy)
        self.buffers = [x for x in self._accesses if x.region != "spans"]
        self.slots: dict[Buffer, Slot] = {}
        self.tables: list[Buffer] = []
        self.table_words = self.scratch_words = 0
        self._place(setup)

    def buffer(self, buffer: Buffer) -> Buffer:
        while buffer in self._merged:
            buffer = self._merged[buffer]
        return buffer

    def _visit(self, statement: Any) -> None:
        self._time = start = self._time + 1
        if isinstance(statement, Scope):
            reads = [statement.test] if statement.test else []
        else:
            reads = statement.operands
        entire = isinstance(statement, Copy)
        for ref in (source for read in reads for source in read.sources() if source.node.buffer):
            at = None if entire else address(ref)
            self._accesses[ref.node.buffer].append(Access(start, statement, at, False))
        if isinstance(statement, Scope):
            for inner in statement.body:
                self._visit(inner)
        elif not isinstance(statement, Let):
            at = None if entire else address(statement.target)
            self._accesses[statement.target.node.buffer].append(Access(start, statement, at, True))
            self._copies += [statement] * entire
        self._span[statement] = start, self._time

    def _merge(self, copy: Copy) -> None:
        """Build the copy's source in its target, if nothing can tell the difference."""
        source, target = (self.buffer(x.node.buffer) for x in (*copy.operands, copy.target))
        if (
            source is target
            or source.region
            or (source.level == VARYING) != (target.level == VARYING)
        ):
            return
        own, others = self._accesses[source], self._accesses[target]
        (opens, closes), now, first = (
            self._span[copy.parent],
            self._span[copy][0],
            min(own, key=_time),
        )
        if not (first.writes and all(opens < x.time <= closes for x in own)):
            return
        holder = next(x for x in ancestors(first.statement) if x.parent is copy.parent)
        # While the source is made, the target may only be read, each element ahead of its change.
        for x in others:
            ahead = not x.writes and x.time <= first.time and x.at == first.at
            if self._span[holder][0] <= x.time < now and not ahead:
                return
        later = [x for x in (*own, *others) if now < x.time <= closes]
        if any(x.time > now for x in own) and any(x.writes for x in later):
            return
        self._merged[source] = target
        others += self._accesses.pop(source)

    def _life(self, buffer: Buffer) -> tuple[int, int]:
        """A buffer that enters a loop lives through all of it."""
        first, last = (pick(self._accesses[buffer], key=_time) for pick in (min, max))
        begins, ends = (list(ancestors(x.statement))[::-1] for x in (first, last))
        for a, b in zip(begins, ends, strict=False):
            if a is not b:
                break
        return self._span[a][0], self._span[b][1]

    def _place(self, setup: Scope) -> None:
        functions = [self._span[x] for x in setup.body if getattr(x, "kind", "") == "function"]
        lives = {buffer: self._life(buffer) for buffer in self._accesses}
        stack = 0
        for buffer in sorted(lives, key=lambda buffer: buffer.words):
            begins, ends = lives[buffer]
            handed_on = any(begins < opens <= ends for opens, _ in functions)
            if buffer.region == "tables" or (handed_on and not buffer.region):
                buffer.region, buffer.offset = "tables", self.table_words
                self.table_words += (
                    -(-buffer.words // 4) * 4
                )  # a GPU loads four aligned words at once
                self.tables.append(buffer)
            elif not buffer.region:
                fits = buffer.words <= _LARGEST_ON_STACK and stack + buffer.words <= _STACK
                buffer.region = "stack" if fits or buffer.size == 1 else "scratch"
                stack += buffer.words if fits and buffer.size > 1 else 0
        slots: list[Slot] = []
        for buffer in sorted((x for x in lives if x.region == "scratch"), key=lives.__getitem__):
            varies, (begins, ends) = buffer.level == VARYING, lives[buffer]
            free = [x for x in slots if x.free_from <= begins and x.varies == varies]
            if not free:
                slots += (free := [Slot(varies)])
            slot = self.slots[buffer] = min(free, key=lambda x: abs(x.words - buffer.words))
            slot.words, slot.free_from = max(slot.words, buffer.words), ends + 1
        for slot in slots:
            slot.offset, self.scratch_words = self.scratch_words, self.scratch_words + slot.words
        for buffer, slot in self.slots.items():
            buffer.offset = slot.offset


def _time(access: Access) -> int:
    return access.time
