"""Sharing a run's work among the warps of a GPU's block, in which lane i of each warp is run i.

All warps follow the outer loops together and compute their scalars, each for itself. They split the
passes of a loop that carries no dependence, and leave other long work to the first warp. No sum of
floats is ever split, so the bits do not depend on the number of warps.
"""

import functools
import math
from collections.abc import Iterator

from jaxopt_rl.engines.contract import ceil_div
from jaxopt_rl.engines.kernel.dependences import Dependences, Resolve
from jaxopt_rl.engines.kernel.graph import (
    Buffer,
    For,
    Function,
    Graph,
    If,
    Role,
    Scope,
    Setup,
)
from jaxopt_rl.engines.kernel.indices import index_of
from jaxopt_rl.engines.kernel.operations import neutral_element
from jaxopt_rl.engines.kernel.statements import Assign, Copy, Let, Statement, element, walk

# Costs count statements.
_BARRIER = 12
_REPEATED = 160  # up to which every warp repeats a piece of work, which spares two barriers
_LONG_PASS = 32  # from which a reduction's passes are worth splitting
_GAIN = 2 / 3  # a loop that all warps follow repeats its scalars, so it must get this much shorter
_UNKNOWN_PASSES = 4  # of a `while`


def passes(statement: Statement) -> int:
    if isinstance(statement, Copy):
        return statement.source.size
    if isinstance(statement, For):
        return statement.extent
    return 1 if isinstance(statement, If | Function | Let | Assign) else _UNKNOWN_PASSES


def free_reductions(graph: Graph) -> None:
    """Give each pass of a long maximum, minimum or integer sum a result of its own.

    The loop then carries no dependence, and a short one folds the results. Such operations give the
    same bits in any grouping.
    """
    functions = [x for x in graph.setup.body if isinstance(x, Function)]
    for loop in [x for f in functions for x in walk(f) if isinstance(x, For) and not x.outputs]:
        if _work(loop) < _LONG_PASS * loop.extent:
            continue
        touches = Dependences(loop, lambda buffer: buffer).touches(loop)
        for fold in [x for x in walk(loop) if isinstance(x, Assign) and _is_order_free(x)]:
            if sum(x.buffer is fold.buffer for x in touches) == 1:
                _free_reduction(graph, loop, fold)


def _is_order_free(assign: Assign) -> bool:
    is_exact = assign.op in ("max", "min", "or", "and") or assign.buffer.dtype.kind in "iu"
    return bool(assign.op) and is_exact and assign.buffer.size == 1


def _free_reduction(graph: Graph, loop: For, fold: Assign) -> None:
    assert loop.parent and fold.op
    total, kind = fold.target, (fold.buffer.dtype, fold.buffer.uniformity)
    fold.target, results = element(Buffer(1, *kind)), Buffer(loop.extent, *kind)
    neutral = graph.constant(neutral_element(fold.op, kind[0]), kind[0]).ref
    loop.body.insert(0, Assign(loop, fold.target, [neutral]))
    loop.body.append(Assign(loop, element(results, index_of(loop)), [fold.target]))
    last = For(loop.parent, loop.extent)
    last.body.append(Assign(last, total, [element(results, index_of(last))], fold.op))
    loop.parent.body.insert(loop.parent.body.index(loop) + 1, last)


def _work(statement: Statement) -> int:
    body = sum(map(_work, statement.body)) if isinstance(statement, Scope) else 1
    return passes(statement) * body


def assign_roles(setup: Setup, resolve: Resolve, warps: int) -> set[Buffer]:
    """Give each statement its `role`. Returns the buffers that the whole block must see."""
    dependences = Dependences(setup, resolve)
    visible: set[Buffer] = set()
    for function in (x for x in setup.body if isinstance(x, Function)):
        function.role = Role.TOGETHER
        pieces = list(_Chooser(dependences, warps).pieces(function))
        # What is left to one warp must be seen by the others, and only one warp may write it.
        changed = True
        while changed:
            changed = False
            for piece in pieces:
                results = dependences.results(piece)
                if piece.role == Role.EACH and any(x.region or x in visible for x in results):
                    piece.role = Role.FIRST
                if piece.role != Role.EACH and not visible.issuperset(results):
                    visible.update(results)
                    changed = True
    return visible


class _Chooser:
    """Finds the roles that make the shortest path through a function."""

    def __init__(self, dependences: Dependences, warps: int) -> None:
        self._dependences, self._warps = dependences, warps
        self._best = functools.cache(self._shortest)
        self._work = functools.cache(self._alone)

    def pieces(self, scope: Scope) -> Iterator[Assign | Copy | Scope]:
        """Set the roles within a scope that all warps follow. Gives the statements they do not."""
        for statement in scope.body:
            if isinstance(statement, Assign | Copy | Scope):
                statement.role = self._best(statement)[1]
                if isinstance(statement, Scope) and statement.role == Role.TOGETHER:
                    yield from self.pieces(statement)
                else:
                    yield statement

    def _alone(self, statement: Statement) -> int:
        if isinstance(statement, Scope):
            return passes(statement) * sum(map(self._work, statement.body))
        is_coalesced = isinstance(statement, Copy) and not self._dependences.touches(statement)
        return 0 if is_coalesced else passes(statement)

    def _shortest(self, statement: Statement) -> tuple[float, Role]:
        work, count = self._work(statement), passes(statement)
        options: list[tuple[float, Role]] = [(work, Role.EACH if work <= _REPEATED else Role.FIRST)]
        if work <= 2 * _BARRIER:
            return options[0]
        if isinstance(statement, Copy) or (
            isinstance(statement, For) and self._dependences.is_parallel(statement)
        ):
            options.append((work / count * ceil_div(count, self._warps) + _BARRIER, Role.SPLIT))
        if isinstance(statement, Scope):
            path = count * math.fsum(self._best(x)[0] for x in statement.body)
            if path < _GAIN * work:
                options.append((path, Role.TOGETHER))
        return min(options, key=lambda option: option[0])
