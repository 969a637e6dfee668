"""From the graph to statements in loops, deciding what is stored and what shares a loop.

A scope is scheduled backwards, so all readers of a node are in place before it is. It then goes
just ahead of its first reader: as a plain number if no element would be computed twice, and else
into a buffer, from within as many of that reader's loops as run along its own axes.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxopt_rl.engines.kernel.graph import (
    IOTA,
    VARYING,
    Buffer,
    Graph,
    Node,
    Scope,
    Shape,
    Write,
    deepest,
    level_of,
    whole,
)
from jaxopt_rl.engines.kernel.indices import Index, Ref, affine, ravel
from jaxopt_rl.engines.kernel.rules import identity

_MOST_COPIES = 8  # of one node's code, for readers that take different parts of it
_WORTH_COALESCING = 4  # times a read's size, from which copying its table would cost more
_SLOW = "log", "log1p", "exp", "expm1"
_SMALL = 64  # entries that can stay in registers, where picking one is cheap


@dataclasses.dataclass(eq=False)
class Let:
    """Compute `ref`, an element of a node that has no buffer."""

    ref: Ref
    op: str
    operands: Sequence[Ref]
    parent: Any = None


@dataclasses.dataclass(eq=False)
class Store:
    """`target = op(target, product of the values)`, where `guard` holds."""

    target: Ref
    values: Sequence[Ref]
    op: str | None = None
    guard: Ref | None = None
    masked: bool = False  # it leaves a loop or a branch that only some lanes are in
    parent: Any = None

    @property
    def operands(self) -> list[Ref]:
        return [*self.values, Ref(IOTA, self.target.at), *([self.guard] if self.guard else [])]


@dataclasses.dataclass(eq=False)
class Copy:
    """All of one buffer to another. Most of these are dropped, by making the two one."""

    target: Ref
    operands: Sequence[Ref]
    parent: Any = None


def ancestors(statement: Any) -> Iterator[Any]:
    while statement is not None:
        yield statement
        statement = statement.parent


def _order(statement: Any) -> list[int]:
    return [x.parent.body.index(x) for x in ancestors(statement) if x.parent][::-1]


def _within(statement: Any, scope: Scope) -> Any:
    """The statement of `scope` that holds this one, if there is one."""
    return next((x for x in ancestors(statement) if x.parent is scope), None)


def _element(buffer: Buffer, at: Index) -> Ref:
    return Ref(Node("buffer", buffer.dtype, buffer=buffer), at)


class Scheduler:
    def __init__(self, graph: Graph, lanes: int) -> None:
        self._graph, self._lanes = graph, lanes
        # Of each node or buffer: what is read of it, and by which statement.
        self._readers: dict[Any, list[tuple[Ref, Any]]] = collections.defaultdict(list)

    def schedule(self, scope: Scope) -> None:
        masked = self._lanes > 1 and bool(scope.test) and level_of([scope.test]) == VARYING  # type: ignore[list-item]
        results, written = [], []
        for write in reversed(scope.results):
            leaves, front = write.buffer in scope.outputs, next(iter(scope.body), None)
            last = self._write(write, scope, front, masked and leaves, not leaves)
            results.append(_within(last, scope) if masked and leaves else last)
        for item in reversed(scope.items):
            if isinstance(item, Node):
                self._node(item)
            elif isinstance(item, Write):
                if first := self._first(self._readers[item.buffer]):
                    written.append(self._write(item, scope, _within(first, scope)))
            else:
                first = self._first([x for buffer in item.outputs for x in self._readers[buffer]])
                if item.kind == "function":
                    self._insert(item, scope, None)
                elif item.kind == "steps" or first:
                    self._insert(item, scope, first and _within(first, scope))
                else:
                    continue
                for buffer in item.outputs:
                    self._readers[buffer].append((_element(buffer, Index()), item))
                self.schedule(item)
        # Work has slipped in behind these. The later they come, the more can be done in place.
        for statement in reversed(results):
            statement.parent.body.remove(statement)
            statement.parent.body.append(statement)
        for copy in (x for x in written if isinstance(x, Copy)):
            users = {_within(x, scope) for _, x in self._readers[copy.target.node.buffer]}
            place = scope.body.index(copy)
            scope.body.remove(copy)
            while scope.body[place] not in users:
                place += 1
            scope.body.insert(place, copy)

    def _first(self, readers: Sequence[tuple[Ref, Any]]) -> Any:
        statements = [statement for _, statement in readers]
        return min(statements, key=_order) if len(statements) > 1 else next(iter(statements), None)

    def _insert(self, statement: Any, scope: Scope, before: Any) -> Any:
        if isinstance(before, Scope) and before.kind == "function":
            # The whole setup has run before any function does.
            before = next(x for x in scope.body if getattr(x, "kind", "") == "function")
        scope.body.insert(scope.body.index(before) if before else len(scope.body), statement)
        statement.parent = scope
        if isinstance(statement, Scope):
            refs = [statement.test] if statement.test else []
        else:
            refs = [
                *statement.operands,
                *([] if isinstance(statement, Let) else [statement.target]),
            ]
        for ref in refs:
            for source in ref.sources():
                node = source.node
                self._readers[node.buffer if node.op == "buffer" else node].append(
                    (source, statement)
                )
        return statement

    def _nest(
        self, shape: Shape, scope: Scope, before: Any, share: bool = False
    ) -> tuple[list[Index], Scope, Any]:
        """Loops over `shape`: their counters, and the place in the innermost."""
        counters = []
        for size in shape:
            if size > 1:
                if not (share and isinstance(before, Scope) and before.extent == size):
                    before = self._insert(Scope("for", scope, size), scope, before)
                scope, before = before, next(iter(before.body), None)
            counters.append(affine(0, [(scope, 1)]) if size > 1 else Index())
        return counters, scope, before

    def _write(
        self, write: Write, scope: Scope, before: Any, masked: bool = False, share: bool = False
    ) -> Any:
        source, plain = write.value.node, not (write.op or write.guard or masked)
        entire = write.at == write.value.at == whole(write.shape) and source.op == "buffer"
        if plain and entire and source.buffer.size == write.buffer.size == math.prod(write.shape):
            return self._insert(Copy(_element(write.buffer, Index()), [Ref(source)]), scope, before)
        share |= write.buffer in scope.outputs and not masked and source.op != "buffer"
        # A loop of masked copies reads the drafts, so nothing may join it.
        share &= not any(x.masked for x in _statements(before) if isinstance(x, Store))
        axes, scope, before = self._nest(write.shape, scope, before, share)
        target = _element(write.buffer, write.at.substitute(axes))
        guard = write.guard and write.guard.substitute(axes)
        store = Store(target, [write.value.substitute(axes)], write.op, guard, masked)
        return self._insert(store, scope, before)

    def _node(self, node: Node) -> None:
        readers = self._readers[node]
        by_element = collections.defaultdict(list)
        for reader in readers:
            by_element[reader[0]].append(reader)
        if readers and (copy := self._overtaken_copy(node, self._first(readers))):
            self._store(node, [], copy)
        elif readers and self._lanes > 1 and _is_slow(node):
            self._store(node, readers, self._first(readers), apart=True)
        elif self._computable_in_place(node, by_element):
            for ref, own in by_element.items():
                scope = deepest([ref], node.scope)
                before = _within(self._first(own), scope)
                self._compute(ref, ref.at.unravel(node.shape), scope, before)
        else:
            self._store(node, readers, self._first(readers))

    def _overtaken_copy(self, node: Node, reader: Any) -> Copy | None:
        """A copy of a table that this node reads a few entries of, if it comes before `reader`.

        That copy begins an update of the table. Reading ahead of it lets the two be coalesced, so
        that the update costs its entries and not the table.
        """
        sources = (source.node for ref in node.operands for source in ref.sources())
        size = math.prod(node.shape) * math.prod(node.over or ())
        for table in (x.buffer for x in sources if x.op == "buffer"):
            copies = [
                x for _, x in self._readers[table] if isinstance(x, Copy) and x.parent is node.scope
            ]
            if copies and table and table.size > _WORTH_COALESCING * size:
                copy = min(copies, key=_order)
                if _order(copy) < _order(reader):
                    return copy
        return None

    def _computable_in_place(self, node: Node, by_element: dict[Ref, Any]) -> bool:
        size, times = math.prod(node.shape), 0
        for ref, readers in by_element.items():
            looked_up = ref.sources()[1:]
            # A run's own index turns the loads behind it into gathers, or out of registers.
            own_index = level_of(looked_up) == VARYING and (self._lanes > 1 or size <= _SMALL)
            if own_index or len(looked_up) > 4 or ref.at.unravel(node.shape) is None:
                return False
            if node.scope is self._graph.setup and any(_in_run(x) for _, x in readers):
                return False
            loops = ancestors(deepest([ref], node.scope))
            times += math.prod(x.extent for x in loops if x.depth > node.scope.depth)
        return times <= size and len(by_element) <= _MOST_COPIES

    def _store(
        self, node: Node, readers: list[tuple[Ref, Any]], first: Any, apart: bool = False
    ) -> None:
        """Into a buffer, ahead of the statement `first`. If `apart`, in a last loop of its own."""
        scope = node.scope
        axes: dict[int, Index] = {}
        node.kept = list(range(len(node.shape)))
        places = [(ref.at.unravel(node.shape), statement) for ref, statement in readers]
        alone = True  # whether every reader is within the loops entered so far
        while isinstance(loop := _within(first, scope), Scope) and loop.kind == "for":
            counter = affine(0, [(loop, 1)])
            inside = [at for at, statement in places if _within(statement, loop)]
            along = [
                k
                for k, size in enumerate(node.shape)
                if size == loop.extent and all(at and at[k] == counter for at in inside)
            ]
            left = [size for k, size in enumerate(node.shape) if k not in (*axes, *along)]
            if len(along) != 1 or not inside or (apart and math.prod(left) == 1):
                break
            scope, axes[along[0]] = loop, counter
            if alone := alone and len(inside) == len(places):
                node.kept.remove(along[0])
        node.buffer = Buffer(math.prod(node.shape[k] for k in node.kept), node.dtype, node.level)
        rest = tuple(1 if k in axes else size for k, size in enumerate(node.shape))
        before = _within(first, scope)
        # Unrelated work shares a loop ahead, so that the processor can overlap the two.
        for k in (k for k, size in enumerate(rest) if size > 1 and not apart):
            earlier = scope.body[: scope.body.index(before) if before else None][::-1]
            plain = itertools.takewhile(lambda x: isinstance(x, Scope) and not x.outputs, earlier)
            if not (ahead := [x for x in plain if x.extent == rest[k]]):
                break
            scope, before, axes[k] = ahead[-1], None, affine(0, [(ahead[-1], 1)])
        rest = tuple(1 if k in axes else size for k, size in enumerate(node.shape))
        counters, scope, before = self._nest(rest, scope, before)
        counters = [axes.get(k, counter) for k, counter in enumerate(counters)]
        value = Ref(dataclasses.replace(node, buffer=None))
        store = self._insert(Store(Ref(node, ravel(counters, node.shape)), [value]), scope, before)
        self._compute(value, counters, scope, store)

    def _compute(self, ref: Ref, axes: Any, scope: Scope, before: Any) -> None:
        node = ref.node
        if node.over is None:
            operands = [x.substitute(axes) for x in node.operands]
            self._insert(Let(ref, node.op, operands), scope, before)
            return
        total = _element(Buffer(1, node.dtype, node.level), Index())
        neutral = self._graph.constant(identity(node.op, node.dtype), node.dtype).ref
        self._insert(Store(total, [neutral]), scope, before)
        counters, inner, place = self._nest(node.over, scope, before)
        terms = [x.substitute([*axes, *counters]) for x in node.operands]
        self._insert(Store(total, terms, node.op), inner, place)
        self._insert(Let(ref, "copy", [total]), scope, before)


def _is_slow(node: Node) -> bool:
    """Whether it has a long latency. In a loop of its own, several of its elements overlap."""
    gather = node.op == "copy" and level_of(node.operands[0].sources()[1:]) == VARYING
    return node.level == VARYING and len(node.shape) > 1 and (gather or node.op in _SLOW)


def _in_run(statement: Any) -> bool:
    return any(getattr(x, "kind", "") == "function" and x.parent for x in ancestors(statement))


def _statements(statement: Any) -> Iterator[Any]:
    yield statement
    for inner in getattr(statement, "body", ()):
        yield from _statements(inner)


def address(ref: Ref) -> Index:
    """Where in its buffer an element lies."""
    node = ref.node
    if node.kept is None or len(node.kept) == len(node.shape):
        return ref.at
    axes = ref.at.unravel(node.shape)
    assert axes is not None
    return ravel([axes[k] for k in node.kept], [node.shape[k] for k in node.kept])
