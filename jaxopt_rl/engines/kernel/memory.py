"""Allocation: which buffers are coalesced, which go on the stack, and which share scratch memory.

Time counts statements in program order, and liveness is one interval of it for each buffer.
"""

import collections
import dataclasses
import math
from typing import NamedTuple

from jaxopt_rl.engines.contract import ceil_div
from jaxopt_rl.engines.kernel.graph import (
    VARYING,
    Buffer,
    Function,
    Region,
    Role,
    Scope,
    Setup,
    buffer_of,
)
from jaxopt_rl.engines.kernel.indices import Index
from jaxopt_rl.engines.kernel.statements import (
    Assign,
    Copy,
    Statement,
    address,
    ancestors,
    reads,
    role_of,
)
from jaxopt_rl.engines.kernel.warps import assign_roles, passes

# In words of one run. Small buffers on the stack become registers. But a driver reserves a stack
# for every thread that a GPU could hold, so the rest is in scratch memory that we allocate.
_LARGEST_ON_STACK, _STACK = 64, 1024
_BLOCK = 384  # for each of a block's 32 runs: the 48 KiB that every GPU grants
_TABLE_ALIGNMENT = 4  # a GPU loads so many aligned words at once


class Access(NamedTuple):
    time: int
    statement: Statement
    at: Index | None  # None for the whole buffer
    writes: bool


class Interval(NamedTuple):
    first: int
    last: int


@dataclasses.dataclass(eq=False)
class Slot:
    """Scratch memory that buffers use one after another."""

    varies: bool
    copies: int  # of a buffer that each warp has for itself, side by side
    visible: bool  # barriers guard only such slots, so a warp's own temporaries need others
    words: int = 0
    free_from: int = 0
    offset: int = 0


class Allocation:
    """Making one gives every buffer its region and offset. Sizes are in words of one run."""

    def __init__(self, setup: Setup, warps: int = 1) -> None:
        self._time, self._warps = 0, warps
        self._intervals: dict[Statement, Interval] = {}
        self._accesses: dict[Buffer, list[Access]] = collections.defaultdict(list)
        self._copies: list[Copy] = []
        self._coalesced: dict[Buffer, Buffer] = {}
        self.slots: dict[Buffer, Slot] = {}
        self.tables: list[Buffer] = []
        self.table_words = self.scratch_words = self.block_words = 0
        self._visit(setup)
        for copy in reversed(self._copies):
            self._coalesce(copy)
        self.buffers = [x for x in self._accesses if x.region != Region.SPANS]
        live = {buffer: self._live_interval(buffer) for buffer in self._accesses}
        # What one warp of a GPU's block writes for the others cannot be on a thread's stack.
        self.visible = assign_roles(setup, self.resolve, warps) if warps > 1 else set()
        self._fill_block()
        self._choose_regions(setup, live)
        self._share_scratch(live)

    def resolve(self, buffer: Buffer) -> Buffer:
        """The buffer that stands for this one after coalescing."""
        while buffer in self._coalesced:
            buffer = self._coalesced[buffer]
        return buffer

    def _visit(self, statement: Statement) -> None:
        self._time += 1
        now = self._time
        for ref in reads(statement):
            if buffer := buffer_of(ref.node):
                self._accesses[buffer].append(Access(now, statement, address(ref), False))
        if isinstance(statement, Scope):
            for inner in statement.body:
                self._visit(inner)
        elif isinstance(statement, Assign):
            at = address(statement.target)
            self._accesses[statement.buffer].append(Access(now, statement, at, True))
        elif isinstance(statement, Copy):
            self._accesses[statement.source].append(Access(now, statement, None, False))
            self._accesses[statement.target].append(Access(now, statement, None, True))
            self._copies.append(statement)
        self._intervals[statement] = Interval(now, self._time)

    def _coalesce(self, copy: Copy) -> None:
        """Build the copy's source directly in its target, unless the two interfere."""
        source, target = self.resolve(copy.source), self.resolve(copy.target)
        same_width = (source.uniformity == VARYING) == (target.uniformity == VARYING)
        is_temporary = source.region is None
        if source is target or not (is_temporary and same_width):
            return
        if not self._interfere(copy, self._accesses[source], self._accesses[target]):
            self._coalesced[source] = target
            self._accesses[target] += self._accesses.pop(source)

    def _interfere(self, copy: Copy, of_source: list[Access], of_target: list[Access]) -> bool:
        scope, now = self._intervals[copy.parent], self._intervals[copy].first
        definition = min(of_source, key=_time)
        is_local = all(scope.first < x.time <= scope.last for x in of_source)
        if not (definition.writes and is_local):
            return True
        # From the loop nest that defines the source up to the copy, the target may only be read,
        # and each element only ahead of the write that would replace it.
        nest = next(x for x in ancestors(definition.statement) if x.parent is copy.parent)
        for x in of_target:
            harmless = not x.writes and x.time <= definition.time and x.at == definition.at
            if self._intervals[nest].first <= x.time < now and not harmless:
                return True
        # If the source is live after the copy, neither buffer may change.
        later = [x for x in (*of_source, *of_target) if now < x.time <= scope.last]
        return any(x.time > now for x in of_source) and any(x.writes for x in later)

    def _live_interval(self, buffer: Buffer) -> Interval:
        """A buffer that is live into or out of a loop is live through all of that loop."""
        accesses = self._accesses[buffer]
        to_first = list(ancestors(min(accesses, key=_time).statement))[::-1]
        to_last = list(ancestors(max(accesses, key=_time).statement))[::-1]
        for begins, ends in zip(to_first, to_last, strict=False):
            if begins is not ends:  # the two paths from the setup part here
                break
        return Interval(self._intervals[begins].first, self._intervals[ends].last)

    def _fill_block(self) -> None:
        """With the visible temporaries whose words are used the most. The rest go to scratch."""

        def uses_of_a_word(buffer: Buffer) -> float:
            users = (x.statement for x in self._accesses[buffer])
            return sum(math.prod(map(passes, ancestors(x))) for x in users) / buffer.words

        temporaries = [x for x in self.buffers if x in self.visible and x.region is None]
        for buffer in sorted(temporaries, key=uses_of_a_word, reverse=True):
            if self.block_words + buffer.words <= _BLOCK:
                buffer.region, buffer.offset = Region.BLOCK, self.block_words
                self.block_words += buffer.words
            else:
                buffer.region = Region.SCRATCH

    def _copies_of(self, buffer: Buffer) -> int:
        around = {role_of(x) for x in ancestors(self._accesses[buffer][0].statement)}
        is_private = buffer not in self.visible and Role.TOGETHER in around
        users = (ancestors(x.statement) for x in self._accesses[buffer])
        by_first = all(Role.FIRST in map(role_of, user) for user in users)
        return self._warps if is_private and not by_first else 1

    def _choose_regions(self, setup: Setup, live: dict[Buffer, Interval]) -> None:
        entries = [self._intervals[x].first for x in setup.body if isinstance(x, Function)]
        stack_words = 0
        for buffer in sorted(live, key=lambda buffer: buffer.words):
            first, last = live[buffer]
            outlives_setup = any(first < entry <= last for entry in entries)
            if buffer.region == Region.TABLES or (buffer.region is None and outlives_setup):
                buffer.region, buffer.offset = Region.TABLES, self.table_words
                self.table_words += ceil_div(buffer.words, _TABLE_ALIGNMENT) * _TABLE_ALIGNMENT
                self.tables.append(buffer)
            elif buffer.region is not None:
                continue
            elif buffer.size == 1:  # it becomes a register, so it is not counted
                buffer.region = Region.STACK
            elif buffer.words <= _LARGEST_ON_STACK and stack_words + buffer.words <= _STACK:
                buffer.region = Region.STACK
                stack_words += buffer.words
            else:
                buffer.region = Region.SCRATCH

    def _share_scratch(self, live: dict[Buffer, Interval]) -> None:
        """A linear scan, in which a buffer takes the free slot that is nearest in size."""
        slots: list[Slot] = []
        for buffer in sorted((x for x in live if x.region == Region.SCRATCH), key=live.__getitem__):
            varies, (first, last) = buffer.uniformity == VARYING, live[buffer]
            kind = varies, self._copies_of(buffer), buffer in self.visible
            alike = (x for x in slots if (x.varies, x.copies, x.visible) == kind)
            free = [x for x in alike if x.free_from <= first]
            if free:
                slot = min(free, key=lambda x: abs(x.words - buffer.words))
            else:
                slot = Slot(*kind)
                slots.append(slot)
            slot.words, slot.free_from = max(slot.words, buffer.words), last + 1
            self.slots[buffer] = slot
        for slot in slots:
            slot.offset = self.scratch_words
            self.scratch_words += slot.words * slot.copies
        for buffer, slot in self.slots.items():
            buffer.offset = slot.offset


def _time(access: Access) -> int:
    return access.time
