"""Which memory a statement touches, and whether the passes of a loop are independent."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxopt_rl.engines.kernel.graph import Buffer, For, Loop, Region, Scope, buffer_of
from jaxopt_rl.engines.kernel.indices import Index
from jaxopt_rl.engines.kernel.statements import Assign, Copy, Statement, address, ancestors, reads

Resolve = Callable[[Buffer], Buffer]
OUTLIVING = Region.RUNS, Region.RECORDS  # what is written there outlives a call


class Touch(NamedTuple):
    buffer: Buffer  # after coalescing
    at: Index | None  # None for the whole buffer
    writes: bool


def own_touches(statement: Statement, resolve: Resolve) -> Iterator[Touch]:
    """Of the statement itself, without those of its body."""
    for ref in reads(statement):
        if buffer := buffer_of(ref.node):
            yield Touch(resolve(buffer), address(ref), False)
    if isinstance(statement, Assign):
        yield Touch(resolve(statement.buffer), address(statement.target), True)
    elif isinstance(statement, Copy):
        source, target = resolve(statement.source), resolve(statement.target)
        if source is not target:
            yield from (Touch(source, None, False), Touch(target, None, True))


class Dependences:
    """Of the statements within `root`, which must not change while this is in use."""

    def __init__(self, root: Scope, resolve: Resolve) -> None:
        self._resolve = resolve
        self.touches = functools.cache(self._touches)
        self._totals = collections.Counter(x.buffer for x in self.touches(root))

    def _touches(self, statement: Statement) -> list[Touch]:
        found = list(own_touches(statement, self._resolve))
        for inner in statement.body if isinstance(statement, Scope) else ():
            found += self.touches(inner)
        return found

    def results(self, statement: Statement) -> list[Buffer]:
        """The buffers that it writes, but for temporaries that nothing else touches."""
        touches = self.touches(statement)
        within = collections.Counter(x.buffer for x in touches)
        written = dict.fromkeys(x.buffer for x in touches if x.writes)
        return [x for x in written if x.region in OUTLIVING or within[x] < self._totals[x]]

    def is_parallel(self, loop: For) -> bool:
        """Whether no pass touches a word that another writes.

        A temporary that lives only within the loop is written before it is read in each pass,
        because a carry gets its first value ahead of its loop. So each warp can have its own.
        """
        touches = self.touches(loop)
        return all(
            _apart(loop, [x.at for x in touches if x.buffer is buffer])
            for buffer in self.results(loop)
        )


def _apart(loop: For, places: list[Index | None]) -> bool:
    """Whether the positions are `step * counter`, plus parts that cannot bridge one step.

    The test is modulo `step * extent`, which disposes of the axes outside the loop's own.
    """
    indices = [at for at in places if at is not None]
    steps = {dict(at.terms).get(loop, 0) for at in indices}
    if len(indices) < len(places) or len(steps) > 1 or not (step := abs(steps.pop())):
        return False
    period, around = step * loop.extent, set(ancestors(loop))
    fixed = set()
    bounds: list[int] = []
    for at in indices:
        terms = frozenset(x for x in at.terms if x[0] is not loop and x[1] % period)
        # The counters of outer loops are the same in all passes.
        outer = frozenset(x for x in terms if isinstance(x[0], Loop) and x[0] in around)
        fixed.add(outer)
        bounds += Index((at.offset - indices[0].offset + step) % period, terms - outer).bounds
    return len(fixed) == 1 and max(bounds) - min(bounds) < step
