"""A `Process` as LLVM IR, and the layout of the arrays that its functions take.

There are three functions. `setup` fills in the tables that follow from the shared arrays. `start`
and `advance` do the rest, for one vector of runs or in one thread.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxopt_rl.engines.contract import Leaves, Process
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
    Unsupported,
    Write,
    whole,
)
from jaxopt_rl.engines.kernel.indices import Ref, affine, shifted
from jaxopt_rl.engines.kernel.loops import Scheduler
from jaxopt_rl.engines.kernel.lowering import carry_on, dtype_of, lower
from jaxopt_rl.engines.kernel.memory import Memory

Known = dict[Buffer, np.ndarray]
_COMPILED_IN = 64  # entries of an integer table; its look-ups can then become registers
_KEPT = 32


class Field(NamedTuple):
    shape: tuple[int, ...]
    buffer: Buffer


class Program:
    """A process, scheduled for one target. It raises `Unsupported` if that cannot be done."""

    def __init__(self, process: Process, target: Target) -> None:
        self.process, self.target, g = process, target, Graph()
        self.shared = _fields(process.shared, "tables", SHARED)
        runs = _fields([*process.own, *process.state], "runs", VARYING)
        self.own, self.state = runs[: len(process.own)], runs[len(process.own) :]
        self.record = _fields(process.record, "records", VARYING)
        self.run_words, self.record_words = (_words(x) for x in (runs, self.record))
        self.functions = {
            "setup": g.setup,
            "start": self._start(g, process),
            "advance": self._advance(g, process),
        }
        g.settle_levels()
        Scheduler(g, target.lanes).schedule(g.setup)
        self.memory = Memory(g.setup)
        if max((x.words for x in self.memory.buffers), default=0) * target.lanes > UNBOUNDED:
            raise Unsupported("an array too large for 32-bit positions")
        self._cache: dict[Any, Any] = {}
        self._lock = threading.RLock()

    def cached(self, key: Any, build: Callable[[], Any]) -> Any:
        """Code that is built from this program, once for all threads."""
        with self._lock:
            if key not in self._cache:
                self._cache = dict(list(self._cache.items())[-_KEPT:]) | {key: build()}
            return self._cache[key]

    def run_bytes(self) -> int:
        """Of one run's own arrays, state and scratch memory."""
        return 4 * (self.run_words + self.memory.scratch_words)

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
                at = shifted(counter, whole(shape), self.record_words)
                g.write(Write(buffer, at, x.ref, shape), steps, last=True)
            carry_on(g, steps, [x.buffer for x in self.state], results[: len(self.state)])
        return function

    def text(self, headers: dict[str, str], known: Known) -> str:
        """A module with the functions that `headers` open."""
        module = Module(self.memory, self.target, known)
        for name, header in headers.items():
            module.define(header, self.functions[name])
        return module.text()

    def tables(self, shared: Leaves) -> np.ndarray:
        """The words that `setup` starts from."""
        words = np.zeros(max(self.memory.table_words, 1), np.uint32)
        given = {field.buffer: x for field, x in zip(self.shared, shared, strict=True)}
        for buffer in self.memory.tables:
            if (value := given.get(buffer, buffer.value)) is not None:
                words[buffer.offset :][: buffer.words] = _to_words(value, buffer.dtype).ravel()
        return words

    def known(self, members: Iterator[np.ndarray]) -> Known:
        """What can be compiled in, from the finished tables of all who will share the code."""
        first, known = next(members), {}
        same = np.ones(len(first), bool)
        for other in members:
            same &= first == other
        for buffer in self.memory.tables:
            own = slice(buffer.offset, buffer.offset + buffer.words)
            entries = first[own][:1] if (first[own] == first[own][0]).all() else first[own]
            wanted = buffer.dtype != KEY and (buffer.dtype.kind != "f" or buffer.level == CONSTANT)
            if wanted and same[own].all() and len(entries) <= _COMPILED_IN:
                known[buffer] = _from_words(entries, buffer.dtype)
        return known

    def pack(self, own: Leaves, state: Leaves | None) -> np.ndarray:
        """[vectors, words, runs in a vector]. Spare places repeat the last run."""
        runs, width = len(own[0]), self.target.group
        words = np.zeros((-(-runs // width), self.run_words, width), np.uint32)
        rows = np.minimum(np.arange(len(words) * width), runs - 1)
        for (_, buffer), x in zip([*self.own, *self.state], [*own, *(state or [])], strict=False):
            part = _to_words(x, buffer.dtype)[rows].reshape(len(words), width, buffer.words)
            words[:, buffer.offset : buffer.offset + buffer.words] = part.swapaxes(1, 2)
        return words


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


def _words(fields: Sequence[Field]) -> int:
    return sum(field.buffer.words for field in fields)


def _read(g: Graph, fields: Sequence[Field], scope: Scope) -> list[Array]:
    return [g.read(buffer, shape, scope) for shape, buffer in fields]
