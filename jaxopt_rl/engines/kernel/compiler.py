"""A `Process` as LLVM IR, and the layout of the arrays that its functions take.

There are three functions. `setup` fills in the tables that follow from the shared arrays. `start`
and `advance` do the rest, for one vector of runs or in one thread.
"""

import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxopt_rl.core.digests import digest
from jaxopt_rl.engines import cache
from jaxopt_rl.engines.contract import Leaves, Process, Unsupported, ceil_div
from jaxopt_rl.engines.kernel import loops, printer, verifier
from jaxopt_rl.engines.kernel.barriers import insert_barriers
from jaxopt_rl.engines.kernel.codegen import Module, Target
from jaxopt_rl.engines.kernel.graph import (
    CONSTANT,
    INT,
    KEY,
    SHARED,
    UNBOUNDED,
    VARYING,
    Buffer,
    Contents,
    Function,
    Graph,
    Region,
    Scope,
    Steps,
    Tensor,
    Uniformity,
    Write,
)
from jaxopt_rl.engines.kernel.indices import Ref, index_of, row_major, shifted
from jaxopt_rl.engines.kernel.jamming import jam
from jaxopt_rl.engines.kernel.lowering import dtype_of, lower, write_carries
from jaxopt_rl.engines.kernel.memory import Allocation
from jaxopt_rl.engines.kernel.warps import free_reductions

Known = dict[int, np.ndarray]  # tables that are compiled in, by their offsets
T = TypeVar("T")
_COMPILED_IN = 64  # entries of an integer table; its look-ups can then become registers
_KEPT = 32  # pieces of loaded code, for each compilation


class Field(NamedTuple):
    shape: tuple[int, ...]
    buffer: Buffer


class KernelLayout(NamedTuple):
    """Where a kernel's arrays lie. With the machine code, this is all that running it takes."""

    shared: list[Field]
    own: list[Field]
    state: list[Field]
    record: list[Field]
    tables: list[Buffer]
    table_words: int
    scratch_words: int  # like the next two, for one run
    run_words: int
    record_words: int


class Compilation:
    """A process for one target. Making one raises `Unsupported` if the process cannot be lowered.

    The passes run only if the cache lacks the layout, or some code that is asked for.
    """

    def __init__(self, process: Process, target: Target) -> None:
        self.process, self.target = process, target
        self._loaded: dict[Any, Any] = {}
        self._lock = threading.RLock()
        self.layout = self.remembered("layout", lambda: self.schedule.layout)

    @functools.cached_property
    def schedule(self) -> "Schedule":
        return Schedule(self.process, self.target)

    def remembered(self, key: Any, build: Callable[[], T]) -> T:
        """Data that is built once, and kept in the cache on the disk."""
        fingerprint = self.process.fingerprint
        return cache.remembered([fingerprint, self.target, key] if fingerprint else None, build)

    def cached(self, key: Any, build: Callable[[], T]) -> T:
        """Code that is loaded once, for all threads."""
        with self._lock:
            if key not in self._loaded:
                self._loaded[key] = build()
                if len(self._loaded) > _KEPT:
                    del self._loaded[next(iter(self._loaded))]  # the oldest
            return self._loaded[key]

    def text(self, headers: dict[str, str], known: Known) -> str:
        """A module with the functions that `headers` open."""
        schedule = self.schedule
        if _layout_digest(schedule.layout) != _layout_digest(self.layout):
            raise RuntimeError("The cache holds another layout of this kernel. Delete the cache.")
        tables = {x: known[x.offset] for x in schedule.allocation.tables if x.offset in known}
        module = Module(schedule.allocation, self.target, tables)
        for name, header in headers.items():
            module.define(header, schedule.functions[name])
        return module.text()

    def tables(self, shared: Leaves) -> np.ndarray:
        """The words that `setup` starts from."""
        words = np.zeros(max(self.layout.table_words, 1), np.uint32)
        given = {field.buffer: x for field, x in zip(self.layout.shared, shared, strict=True)}
        for buffer in self.layout.tables:
            if (value := given.get(buffer, buffer.value)) is not None:
                words[_place_of(buffer)] = _to_words(value, buffer.dtype).ravel()
        return words

    def known(self, members: Iterator[np.ndarray]) -> Known:
        """What can be compiled in, given the finished tables of every group that shares the code.

        Floats from the shared arrays never are, so that a change of a number compiles nothing.
        """
        first, known = next(members), Known()
        same = np.ones(len(first), bool)
        for other in members:
            same &= first == other
        for buffer in self.layout.tables:
            entries = first[_place_of(buffer)]
            if (entries == entries[0]).all():
                entries = entries[:1]
            wanted = (
                buffer.uniformity == CONSTANT if buffer.dtype.kind == "f" else buffer.dtype != KEY
            )
            if wanted and same[_place_of(buffer)].all() and len(entries) <= _COMPILED_IN:
                known[buffer.offset] = _from_words(entries, buffer.dtype)
        return known

    def pack(self, own: Leaves, state: Leaves | None) -> np.ndarray:
        """[vectors, words, runs in a vector]. Spare lanes repeat the last run."""
        runs, width = len(own[0]), self.target.group
        words = np.zeros((ceil_div(runs, width), self.layout.run_words, width), np.uint32)
        rows = np.minimum(np.arange(len(words) * width), runs - 1)
        fields, arrays = [*self.layout.own, *self.layout.state], [*own, *(state or [])]
        for (_, buffer), x in zip(fields, arrays, strict=False):
            part = _to_words(x, buffer.dtype)[rows].reshape(len(words), width, buffer.words)
            words[:, _place_of(buffer)] = part.swapaxes(1, 2)
        return words


class Schedule:
    """The passes, from a process's jaxprs to the loops and the memory of its three functions."""

    def __init__(self, process: Process, target: Target) -> None:
        self._shared = _fields(process.shared, Region.TABLES, SHARED)
        runs = _fields([*process.own, *process.state], Region.RUNS, VARYING)
        self._own, self._state = runs[: len(process.own)], runs[len(process.own) :]
        self._record = _fields(process.record, Region.RECORDS, VARYING)
        self._spans = Buffer(UNBOUNDED, INT, SHARED, Region.SPANS)

        g = Graph()
        self.setup = g.setup
        start, advance = self._start(g, process), self._advance(g, process)
        self.functions: dict[str, Scope] = {"setup": g.setup, "start": start, "advance": advance}
        _verify(verifier.check_graph, g.setup)
        g.infer_uniformity()
        _verify(verifier.check_uniformity, g.setup)
        loops.schedule(g, target.lanes)
        if target.warps > 1:
            free_reductions(g)
        _verify(verifier.check_loops, g.setup)
        self.allocation = allocation = Allocation(g.setup, target.warps)
        _verify(verifier.check_memory, g.setup, allocation)
        if target.lanes > 1:
            jam(g.setup, allocation)
        insert_barriers(g.setup, allocation)
        _verify(verifier.check_warps, g.setup, allocation)

        if max((x.words for x in allocation.buffers), default=0) * target.lanes > UNBOUNDED:
            raise Unsupported("an array too large for 32-bit positions")
        self.layout = KernelLayout(
            shared=self._shared,
            own=self._own,
            state=self._state,
            record=self._record,
            tables=allocation.tables,
            table_words=allocation.table_words,
            scratch_words=allocation.scratch_words,
            run_words=_words(runs),
            record_words=_words(self._record),
        )

    def graph_text(self) -> str:
        return printer.graph_text(self.setup, self._names())

    def loops_text(self, allocated: bool = True) -> str:
        """If not `allocated`, as they were before coalescing."""
        return printer.loops_text(self.setup, self._names(), self.allocation if allocated else None)

    def arguments_text(self) -> str:
        fields = self._arguments().items()
        return "\n".join(
            f"{name}: {printer.type_text(x.buffer.dtype, x.shape)}" for name, x in fields
        )

    def _arguments(self) -> dict[str, Field]:
        kinds = dict(shared=self._shared, own=self._own, state=self._state, record=self._record)
        return {f"{kind}{k}": x for kind, fields in kinds.items() for k, x in enumerate(fields)}

    def _names(self) -> printer.Names:
        return {self._spans: "spans"} | {x.buffer: name for name, x in self._arguments().items()}

    def _fixed(self, g: Graph, function: Function) -> list[Tensor]:
        return [*_read(g, self._shared, g.setup), *_read(g, self._own, function)]

    def _start(self, g: Graph, process: Process) -> Function:
        function = Function(g.setup, "start")
        with g.inside(function):
            state = lower(g, process.start, self._fixed(g, function))
            write_carries(g, function, [x.buffer for x in self._state], state)
        return function

    def _advance(self, g: Graph, process: Process) -> Function:
        function = Function(g.setup, "advance")
        steps, size = Steps(function), len(self._state)
        with g.inside(function), g.inside(steps):
            counter, edges = index_of(steps), Contents(self._spans, (), steps)
            span = Tensor(Ref(edges, shifted(row_major((2,)), counter)), (2,))
            inputs = [*self._fixed(g, function), *_read(g, self._state, steps), span]
            results = lower(g, process.step, inputs)
            for (shape, buffer), x in zip(self._record, results[size:], strict=True):
                at = shifted(counter, row_major(shape), _words(self._record))
                g.write_result(Write(buffer, at, x.ref, shape), steps)
            write_carries(g, steps, [x.buffer for x in self._state], results[:size])
        return function


def _verify(check: Callable[..., None], *arguments: Any) -> None:
    if os.environ.get("JAXOPT_RL_VERIFY"):
        check(*arguments)


def unpack(words: np.ndarray, fields: Sequence[Field], runs: int) -> Leaves:
    """From [vectors, ..., words, runs in a vector] to arrays [runs, ..., *shape]."""
    arrays = []
    for shape, buffer in fields:
        part = np.moveaxis(words[..., _place_of(buffer), :], -1, 1)
        part = part.reshape(len(words) * words.shape[-1], *words.shape[1:-2], *shape)[:runs]
        arrays.append(_from_words(part, buffer.dtype))
    return arrays


def _place_of(buffer: Buffer) -> slice:
    return slice(buffer.offset, buffer.offset + buffer.words)


def _to_words(x: Any, dtype: np.dtype) -> np.ndarray:
    x = np.ascontiguousarray(x, dtype)
    return (x if dtype.itemsize >= 4 else x.astype(INT)).view(np.uint32)


def _from_words(words: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f":
        return words.astype(dtype)
    x = words.view(dtype)
    return np.where(np.isnan(x), dtype.type(np.nan), x)  # processors differ in which NaN they make


def _fields(shapes: Leaves, region: Region, uniformity: Uniformity) -> list[Field]:
    fields, offset = [], 0
    for x in shapes:
        if (dtype := dtype_of(x)) == KEY:
            raise Unsupported("a key in a run's state or records")
        fields.append(Field(x.shape, Buffer(math.prod(x.shape), dtype, uniformity, region, offset)))
        offset += fields[-1].buffer.words
    return fields


def _layout_digest(layout: KernelLayout) -> str:
    tables = ((x.offset, x.size, x.dtype, x.value) for x in layout.tables)
    return digest([*(part for table in tables for part in table), layout.scratch_words])


def _words(fields: Sequence[Field]) -> int:
    return sum(field.buffer.words for field in fields)


def _read(g: Graph, fields: Sequence[Field], scope: Scope) -> list[Tensor]:
    return [g.read(buffer, shape, scope) for shape, buffer in fields]
