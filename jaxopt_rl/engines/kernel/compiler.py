"""A `Process` as LLVM IR, and the layout of the arrays that its functions take.

There are three functions. `setup` fills in the tables that follow from the shared arrays. `start`
and `advance` do the rest, for one vector of runs or in one thread.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxopt_rl.core.digests import digest
from jaxopt_rl.engines import cache
from jaxopt_rl.engines.contract import Leaves, Process, Unsupported
from jaxopt_rl.engines.kernel.codegen import Module, Target
from jaxopt_rl.engines.kernel.graph import (
    CONSTANT,
    INT,
    KEY,
    SHARED,
    UNBOUNDED,
    VARYING,
    Array,
    Buffer,
    Graph,
    Scope,
    Write,
    whole,
)
from jaxopt_rl.engines.kernel.indices import Ref, affine, shifted
from jaxopt_rl.engines.kernel.loops import Scheduler
from jaxopt_rl.engines.kernel.lowering import carry_on, dtype_of, lower
from jaxopt_rl.engines.kernel.memory import Memory

Known = dict[int, np.ndarray]  # tables that are compiled in, by their offsets
T = TypeVar("T")
_COMPILED_IN = 64  # entries of an integer table; its look-ups can then become registers
_KEPT = 32


class Field(NamedTuple):
    shape: tuple[int, ...]
    buffer: Buffer


class Layout(NamedTuple):
    """Where a program's arrays lie. With its machine code, this is all that running it takes."""

    shared: list[Field]
    own: list[Field]
    state: list[Field]
    record: list[Field]
    tables: list[Buffer]
    table_words: int
    scratch_words: int  # like the next two, for one run
    run_words: int
    record_words: int


class Program:
    """A process for one target. It raises `Unsupported` if it cannot be scheduled.

    It is scheduled only if the cache lacks its layout or some code that is asked for.
    """

    def __init__(self, process: Process, target: Target) -> None:
        self.process, self.target = process, target
        self._built: dict[Any, Any] = {}
        self._lock = threading.RLock()
        self.layout = self.remembered("layout", lambda: self.schedule.layout)

    @functools.cached_property
    def schedule(self) -> "Schedule":
        return Schedule(self.process, self.target)

    def remembered(self, key: Any, build: Callable[[], T]) -> T:
        """Data that is built from this program, once for all processes."""
        known = self.process.fingerprint
        return cache.remembered(known and [known, self.target, key], build)

    def cached(self, key: Any, build: Callable[[], T]) -> T:
        """Code that is loaded for this program, once for all threads."""
        with self._lock:
            if key not in self._built:
                self._built = dict(list(self._built.items())[-_KEPT:]) | {key: build()}
            return self._built[key]

    def text(self, headers: dict[str, str], known: Known) -> str:
        """A module with the functions that `headers` open."""
        schedule = self.schedule
        if _places(schedule.layout) != _places(self.layout):
            raise RuntimeError("The cache holds another layout of this kernel. Delete the cache.")
        tables = {x: known[x.offset] for x in schedule.memory.tables if x.offset in known}
        module = Module(schedule.memory, self.target, tables)
        for name, header in headers.items():
            module.define(header, schedule.functions[name])
        return module.text()

    def tables(self, shared: Leaves) -> np.ndarray:
        """The words that `setup` starts from."""
        words = np.zeros(max(self.layout.table_words, 1), np.uint32)
        given = {field.buffer: x for field, x in zip(self.layout.shared, shared, strict=True)}
        for buffer in self.layout.tables:
            if (value := given.get(buffer, buffer.value)) is not None:
                words[buffer.offset :][: buffer.words] = _to_words(value, buffer.dtype).ravel()
        return words

    def known(self, members: Iterator[np.ndarray]) -> Known:
        """What can be compiled in, from the finished tables of all who will share the code."""
        first, known = next(members), Known()
        same = np.ones(len(first), bool)
        for other in members:
            same &= first == other
        for buffer in self.layout.tables:
            own = slice(buffer.offset, buffer.offset + buffer.words)
            entries = first[own][:1] if (first[own] == first[own][0]).all() else first[own]
            wanted = buffer.dtype != KEY and (buffer.dtype.kind != "f" or buffer.level == CONSTANT)
            if wanted and same[own].all() and len(entries) <= _COMPILED_IN:
                known[buffer.offset] = _from_words(entries, buffer.dtype)
        return known

    def pack(self, own: Leaves, state: Leaves | None) -> np.ndarray:
        """[vectors, words, runs in a vector]. Spare places repeat the last run."""
        runs, width = len(own[0]), self.target.group
        words = np.zeros((-(-runs // width), self.layout.run_words, width), np.uint32)
        rows = np.minimum(np.arange(len(words) * width), runs - 1)
        for (_, buffer), x in zip(
            [*self.layout.own, *self.layout.state], [*own, *(state or [])], strict=False
        ):
            part = _to_words(x, buffer.dtype)[rows].reshape(len(words), width, buffer.words)
            words[:, buffer.offset : buffer.offset + buffer.words] = part.swapaxes(1, 2)
        return words


class Schedule:
    """The loops and the memory of a process's three functions."""

    def __init__(self, process: Process, target: Target) -> None:
        g = Graph()
        self.shared = _fields(process.shared, "tables", SHARED)
        runs = _fields([*process.own, *process.state], "runs", VARYING)
        self.own, self.state = runs[: len(process.own)], runs[len(process.own) :]
        self.record = _fields(process.record, "records", VARYING)
        self.functions = {
            "setup": g.setup,
            "start": self._start(g, process),
            "advance": self._advance(g, process),
        }
        g.settle_levels()
        Scheduler(g, target.lanes).schedule(g.setup)
        self.memory = memory = Memory(g.setup)
        if max((x.words for x in memory.buffers), default=0) * target.lanes > UNBOUNDED:
            raise Unsupported("an array too large for 32-bit positions")
        sizes = memory.table_words, memory.scratch_words, _words(runs), _words(self.record)
        self.layout = Layout(self.shared, self.own, self.state, self.record, memory.tables, *sizes)

    def _start(self, g: Graph, process: Process) -> Scope:
        with g.inside(function := Scope("function", g.setup)):
            state = lower(
                g, process.start, [*_read(g, self.shared, g.setup), *_read(g, self.own, function)]
            )
            carry_on(g, function, [x.buffer for x in self.state], state)
        return function

    def _advance(self, g: Graph, process: Process) -> Scope:
        function = Scope("function", g.setup)
        with g.inside(function), g.inside(steps := Scope("steps", function)):
            counter = affine(0, [(steps, 1)])
            edges = g.read(Buffer(UNBOUNDED, INT, SHARED, "spans"), (), steps).ref.node
            span = Array(Ref(edges, shifted(whole((2,)), counter)), (2,))
            fixed = [*_read(g, self.shared, g.setup), *_read(g, self.own, function)]
            results = lower(g, process.step, [*fixed, *_read(g, self.state, steps), span])
            for (shape, buffer), x in zip(self.record, results[len(self.state) :], strict=True):
                at = shifted(counter, whole(shape), _words(self.record))
                g.write(Write(buffer, at, x.ref, shape), steps, last=True)
            carry_on(g, steps, [x.buffer for x in self.state], results[: len(self.state)])
        return function


def unpack(words: np.ndarray, fields: Sequence[Field], runs: int) -> Leaves:
    """From [vectors, ..., words, runs in a vector] to arrays [runs, ..., *shape]."""
    arrays = []
    for shape, buffer in fields:
        part = np.moveaxis(words[..., buffer.offset : buffer.offset + buffer.words, :], -1, 1)
        part = part.reshape(len(words) * words.shape[-1], *words.shape[1:-2], *shape)[:runs]
        arrays.append(_from_words(part, buffer.dtype))
    return arrays


def _to_words(x: Any, dtype: np.dtype) -> np.ndarray:
    x = np.ascontiguousarray(x, dtype)
    return (x if dtype.itemsize >= 4 else x.astype(INT)).view(np.uint32)


def _from_words(words: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f":
        return words.astype(dtype)
    x = words.view(dtype)
    return np.where(x == x, x, dtype.type(np.nan))  # processors differ in which NaN they make


def _fields(shapes: Leaves, region: str, level: int) -> list[Field]:
    fields, offset = [], 0
    for x in shapes:
        if (dtype := dtype_of(x)) == KEY:
            raise Unsupported("a key in a run's state or records")
        fields.append(Field(x.shape, Buffer(math.prod(x.shape), dtype, level, region, offset)))
        offset += fields[-1].buffer.words
    return fields


def _places(layout: Layout) -> str:
    tables = ((x.offset, x.size, x.dtype, x.value) for x in layout.tables)
    return digest([*(part for table in tables for part in table), layout.scratch_words])


def _words(fields: Sequence[Field]) -> int:
    return sum(field.buffer.words for field in fields)


def _read(g: Graph, fields: Sequence[Field], scope: Scope) -> list[Array]:
    return [g.read(buffer, shape, scope) for shape, buffer in fields]
