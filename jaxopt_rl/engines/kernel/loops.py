"""Scheduling: from the graph to statements, deciding what is stored and which loops are fused.

A scope is scheduled backwards, so all readers of a node are in place before the node is, and dead
code is never placed. A node goes just ahead of its first reader. It is computed into a register if
no element would be computed twice. Otherwise it is stored, and fused into as many of the reader's
loops as run along the node's axes.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from jaxopt_rl.engines.kernel.graph import (
    VARYING,
    Buffer,
    Computed,
    Conditional,
    Contents,
    Elementwise,
    For,
    Function,
    Graph,
    Reduction,
    Scope,
    Shape,
    Steps,
    Write,
    earliest_scope,
    uniformity_of,
)
from jaxopt_rl.engines.kernel.indices import Index, Ref, index_of, ravel, row_major
from jaxopt_rl.engines.kernel.operations import neutral_element
from jaxopt_rl.engines.kernel.statements import (
    Assign,
    Copy,
    Let,
    Statement,
    ancestors,
    element,
    reads,
    walk,
)

_MOST_COPIES = 8  # of one node's code, for readers that take different parts of the node
_MOST_LOOK_UPS = 4  # in the position of an element that is computed where it is read
_WORTH_COALESCING = 4  # times a read's size, from which copying its table would cost more
_LONG_LATENCY = "log", "log1p", "exp", "expm1"
_SMALL = 64  # entries that can stay in registers, where picking one is cheap
S = TypeVar("S", bound=Statement)


class Use(NamedTuple):
    ref: Ref
    statement: Statement


class Cursor(NamedTuple):
    """Where a statement is to be inserted."""

    scope: Scope
    before: Statement | None  # None: at the end


def schedule(graph: Graph, lanes: int) -> None:
    """Fill in the `body` of every scope that is not dead."""
    _Scheduler(graph, lanes).schedule(graph.setup)


class _Scheduler:
    def __init__(self, graph: Graph, lanes: int) -> None:
        self._graph, self._lanes = graph, lanes
        # Both hold only the statements that are placed so far.
        self._uses: dict[Computed, list[Use]] = collections.defaultdict(list)
        self._accessors: dict[Buffer, list[Statement]] = collections.defaultdict(list)

    def schedule(self, scope: Scope) -> None:
        results = [self._result(write, scope) for write in reversed(scope.results)]
        copies = []
        for item in reversed(scope.items):
            if isinstance(item, Computed):
                self._node(item)
            elif isinstance(item, Scope):
                self._inner_scope(item, scope)
            elif accessors := self._accessors[item.buffer]:
                statement = self._write(item, _ahead_of(accessors, scope))
                if isinstance(statement, Copy):
                    copies.append(statement)
        # Other work has since been inserted after these writes. Sinking them again shortens the
        # time in which a copy's source and target are both live, so more of them can be coalesced.
        for result in reversed(results):
            assert result.parent
            result.parent.body.remove(result)
            result.parent.body.append(result)
        for copy in copies:
            self._sink(copy)

    def _result(self, write: Write, scope: Scope) -> Statement:
        """Place one of a scope's results at its front. Gives the statement to sink afterwards."""
        is_output = write.buffer in scope.outputs
        divergent = isinstance(scope, Conditional) and uniformity_of([scope.test]) == VARYING
        masked = is_output and divergent and self._lanes > 1
        # An output that is copied from a temporary needs the whole temporary first.
        fuse = not is_output or not (masked or isinstance(write.value.node, Contents))
        statement = self._write(write, _front(scope), masked, fuse)
        if not masked:
            return statement
        nest = _holder(statement, scope)
        assert nest
        return nest

    def _inner_scope(self, inner: Scope, scope: Scope) -> None:
        accessors = [x for buffer in inner.outputs for x in self._accessors[buffer]]
        if isinstance(inner, Function):
            self._insert(inner, None)
        elif accessors or isinstance(inner, Steps):
            # A copy begins an update of its table, which is in place if no reader comes later.
            users = [x for buffer in _read_within(inner) for x in self._accessors[buffer]]
            copies = [x for x in users if isinstance(x, Copy) and x.parent is scope]
            self._insert(inner, _ahead_of([*accessors, *copies], scope).before)
        else:
            return
        for buffer in inner.outputs:  # so that the writes of their first values are live
            self._accessors[buffer].append(inner)
        self.schedule(inner)

    def _sink(self, copy: Copy) -> None:
        """Move a copy down to the next statement that accesses its target."""
        body = copy.parent.body
        accessors = {_holder(x, copy.parent) for x in self._accessors[copy.target]}
        place = body.index(copy)
        body.remove(copy)
        while body[place] not in accessors:
            place += 1
        body.insert(place, copy)

    def _insert(self, statement: S, before: Statement | None) -> S:
        assert statement.parent
        body = statement.parent.body
        if isinstance(before, Function):  # the whole setup runs before any function does
            before = next(x for x in body if isinstance(x, Function))
        body.insert(body.index(before) if before else len(body), statement)
        if isinstance(statement, Copy):
            self._accessors[statement.source].append(statement)
            self._accessors[statement.target].append(statement)
        elif isinstance(statement, Assign) and isinstance(statement.target.node, Contents):
            self._accessors[statement.buffer].append(statement)
        for ref in reads(statement):
            if isinstance(ref.node, Contents):
                self._accessors[ref.node.buffer].append(statement)
            elif isinstance(ref.node, Computed):
                self._uses[ref.node].append(Use(ref, statement))
        return statement

    def _nest(self, shape: Shape, cursor: Cursor, fuse: bool = False) -> tuple[list[Index], Cursor]:
        """Loops over `shape`: their counters, and the front of the innermost.

        With `fuse`, a loop of the right extent that comes next is entered, and none is made.
        """
        counters = []
        for size in shape:
            if size <= 1:
                counters.append(Index())
                continue
            loop = cursor.before
            if not (fuse and isinstance(loop, For) and loop.extent == size):
                loop = self._insert(For(cursor.scope, size), cursor.before)
            counters.append(index_of(loop))
            cursor = _front(loop)
        return counters, cursor

    def _write(
        self, write: Write, cursor: Cursor, masked: bool = False, fuse: bool = False
    ) -> Assign | Copy:
        if not masked and (source := _copied_buffer(write)):
            return self._insert(Copy(cursor.scope, write.buffer, source), cursor.before)
        # A loop of masked writes reads the temporaries of the carries. A write that was fused into
        # that loop could overwrite a carry before another write had read it.
        if fuse and cursor.before:
            fuse = not any(isinstance(x, Assign) and x.masked for x in walk(cursor.before))
        axes, (scope, before) = self._nest(write.shape, cursor, fuse)
        target = element(write.buffer, write.at.substitute(axes))
        guard = write.guard.substitute(axes) if write.guard else None
        values = [write.value.substitute(axes)]
        return self._insert(Assign(scope, target, values, write.op, guard, masked), before)

    def _node(self, node: Computed) -> None:
        uses = self._uses[node]
        if not uses:
            return
        first = _first(use.statement for use in uses)
        readers: dict[Ref, list[Statement]] = collections.defaultdict(list)  # of each element
        for ref, statement in uses:
            readers[ref].append(statement)
        if copy := self._copy_to_precede(node, first):
            self._store(node, [], copy)
        elif self._lanes > 1 and _has_long_latency(node):
            self._store(node, uses, first, own_loop=True)
        elif self._fits_in_registers(node, readers):
            for ref, statements in readers.items():
                axes = ref.at.unravel(node.shape)
                assert axes is not None
                cursor = _ahead_of(statements, earliest_scope([ref], node.scope))
                self._compute(node, ref.at, axes, cursor)
        else:
            self._store(node, uses, first)

    def _copy_to_precede(self, node: Computed, reader: Statement) -> Copy | None:
        """A copy of a table that the node reads a few entries of, if it comes before `reader`.

        That copy begins an update of the table. If the node is computed first, the old table is
        dead at the copy and is coalesced with the new. The update then costs only its entries.
        """
        sources = (source.node for ref in node.operands for source in ref.sources())
        entries = math.prod(node.shape) * math.prod(
            node.over if isinstance(node, Reduction) else ()
        )
        for table in (x.buffer for x in sources if isinstance(x, Contents)):
            accessors = self._accessors[table]
            copies = [x for x in accessors if isinstance(x, Copy) and x.parent is node.scope]
            if copies and table.size > _WORTH_COALESCING * entries:
                copy = min(copies, key=_position)
                if _position(copy) < _position(reader):
                    return copy
        return None

    def _fits_in_registers(self, node: Computed, readers: dict[Ref, list[Statement]]) -> bool:
        """Whether to compute each element where it is read, without a buffer."""
        size, evaluations = math.prod(node.shape), 0
        for ref, statements in readers.items():
            look_ups = ref.look_ups()
            # A varying index would turn the operands' loads into gathers, or on a GPU move small
            # operands from registers to memory.
            if uniformity_of(look_ups) == VARYING and (self._lanes > 1 or size <= _SMALL):
                return False
            if len(look_ups) > _MOST_LOOK_UPS or ref.at.unravel(node.shape) is None:
                return False
            if node.scope is self._graph.setup and any(map(_is_in_a_function, statements)):
                return False
            around = ancestors(earliest_scope([ref], node.scope))
            loops = [x for x in around if isinstance(x, Scope) and x.depth > node.scope.depth]
            evaluations += math.prod(x.extent for x in loops)
        return evaluations <= size and len(readers) <= _MOST_COPIES

    def _store(
        self, node: Computed, uses: Sequence[Use], first: Statement, own_loop: bool = False
    ) -> None:
        """Into a buffer, ahead of `first`. With `own_loop`, the innermost loop is not fused."""
        fused, node.stored_axes, scope = _fuse_with_reader(node, uses, first, own_loop)
        size = math.prod(node.shape[k] for k in node.stored_axes)
        node.buffer = Buffer(size, node.dtype, node.uniformity)
        cursor = Cursor(scope, _holder(first, scope))
        if not own_loop:
            fused, cursor = _fuse_with_earlier_loops(node.shape, fused, cursor)
        unfused = tuple(1 if k in fused else extent for k, extent in enumerate(node.shape))
        counters, (scope, before) = self._nest(unfused, cursor)
        axes = [fused.get(k, counter) for k, counter in enumerate(counters)]
        register = dataclasses.replace(node, buffer=None)  # the element, on its way to the buffer
        target = Ref(node, ravel(axes, node.shape))
        assign = self._insert(Assign(scope, target, [Ref(register)]), before)
        self._compute(register, Index(), axes, Cursor(scope, assign))

    def _compute(self, node: Computed, at: Index, axes: list[Index], cursor: Cursor) -> None:
        """The element at `axes`, into the register that readers know as `Ref(node, at)`."""
        scope, before = cursor
        if not isinstance(node, Reduction):
            self._insert(Let(scope, node, at, [x.substitute(axes) for x in node.operands]), before)
            return
        accumulator = element(Buffer(1, node.dtype, node.uniformity))
        neutral = self._graph.constant(neutral_element(node.op, node.dtype), node.dtype).ref
        self._insert(Assign(scope, accumulator, [neutral]), before)
        counters, inner = self._nest(node.over, cursor)
        terms = [x.substitute([*axes, *counters]) for x in node.operands]
        self._insert(Assign(inner.scope, accumulator, terms, node.op), inner.before)
        self._insert(Let(scope, node, at, [accumulator]), before)


def _fuse_with_reader(
    node: Computed, uses: Sequence[Use], first: Statement, own_loop: bool
) -> tuple[dict[int, Index], list[int], Scope]:
    """Enter the loops around `first` for as long as each runs along one axis of the node.

    Gives the counter of each fused axis, the axes that the buffer needs, and the innermost scope.
    """
    scope = node.scope
    fused: dict[int, Index] = {}
    stored_axes = list(range(len(node.shape)))
    places = [(ref.at.unravel(node.shape), statement) for ref, statement in uses]
    all_inside = True  # whether every reader is within the loops entered so far
    while isinstance(loop := _holder(first, scope), For):
        counter = index_of(loop)
        inside = [at for at, statement in places if _holder(statement, loop)]
        along = [
            k
            for k, size in enumerate(node.shape)
            if size == loop.extent and all(at and at[k] == counter for at in inside)
        ]
        left = math.prod(size for k, size in enumerate(node.shape) if k not in (*fused, *along))
        if len(along) != 1 or not inside or (own_loop and left == 1):
            break
        scope, fused[along[0]] = loop, counter
        all_inside = all_inside and len(inside) == len(places)
        if all_inside:  # a row is dead after its pass, so the next row takes its place
            stored_axes.remove(along[0])
    return fused, stored_axes, scope


def _fuse_with_earlier_loops(
    shape: Shape, fused: dict[int, Index], cursor: Cursor
) -> tuple[dict[int, Index], Cursor]:
    """Join the ends of loops of equal extent, so that the processor overlaps unrelated work."""
    fused = dict(fused)
    for axis, size in enumerate(shape):
        if size <= 1 or axis in fused:
            continue
        body = cursor.scope.body
        earlier = body[: body.index(cursor.before)] if cursor.before else body
        adjacent = itertools.takewhile(_carries_nothing, reversed(earlier))
        matching = [x for x in adjacent if isinstance(x, For) and x.extent == size]
        if not matching:
            break
        fused[axis], cursor = index_of(matching[-1]), Cursor(matching[-1], None)
    return fused, cursor


def _read_within(scope: Scope) -> Iterator[Buffer]:
    """The large buffers that a scope's graph reads."""
    for item in (*scope.items, *scope.results):
        if isinstance(item, Scope):
            yield from _read_within(item)
            continue
        for node, _ in (source for ref in item.operands for source in ref.sources()):
            if isinstance(node, Contents) and node.buffer.size > _SMALL:
                yield node.buffer


def _carries_nothing(statement: Statement) -> bool:
    return isinstance(statement, Scope) and not statement.outputs


def _copied_buffer(write: Write) -> Buffer | None:
    """The buffer that a write only copies, whole and in order."""
    source = write.value.node
    if write.op or write.guard or not isinstance(source, Contents):
        return None
    in_order = write.at == write.value.at == row_major(write.shape)
    whole = source.buffer.size == write.buffer.size == math.prod(write.shape)
    return source.buffer if in_order and whole else None


def _has_long_latency(node: Computed) -> bool:
    """In a loop of their own, several elements of such a node are in flight at once."""
    if not (isinstance(node, Elementwise) and node.uniformity == VARYING and len(node.shape) > 1):
        return False
    is_gather = node.op == "copy" and uniformity_of(node.operands[0].look_ups()) == VARYING
    return is_gather or node.op in _LONG_LATENCY


def _is_in_a_function(statement: Statement) -> bool:
    return any(isinstance(x, Function) for x in ancestors(statement))


def _position(statement: Statement) -> list[int]:
    """A key that sorts statements in program order."""
    return [x.parent.body.index(x) for x in ancestors(statement) if x.parent][::-1]


def _first(statements: Iterable[Statement]) -> Statement:
    distinct = list(dict.fromkeys(statements))
    return min(distinct, key=_position) if len(distinct) > 1 else distinct[0]


def _holder(statement: Statement, scope: Scope) -> Statement | None:
    """The statement of `scope` that is or contains this one."""
    return next((x for x in ancestors(statement) if x.parent is scope), None)


def _ahead_of(statements: Sequence[Statement], scope: Scope) -> Cursor:
    return Cursor(scope, _holder(_first(statements), scope) if statements else None)


def _front(scope: Scope) -> Cursor:
    return Cursor(scope, scope.body[0] if scope.body else None)
