"""Loading the PTX that `cuda` makes, and launching it. A block plays 32 runs."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from time import perf_counter as clock

import numpy as np

from jaxopt_rl.engines.contract import Group, Leaves, ceil_div, most_steps
from jaxopt_rl.engines.kernel.compiler import Compilation, Field, unpack
from jaxopt_rl.engines.kernel.cpu import Tables
from jaxopt_rl.engines.kernel.cuda import ARGUMENTS, WARP, ptx
from jaxopt_rl.engines.kernel.driver import Gpu, Module, Stream

CAPS = 128, 168  # the most registers with which a multiprocessor holds 16 warps, and 12
_BLOCK_REGISTERS, _THREAD_REGISTERS = 2**16, 255  # the most that a block and a thread may have
# A display's watchdog allows 2 seconds or more. A launch may meet several others, and slow down.
_WATCHED_SECONDS = 0.1


def capped(text: str, registers: int) -> str:
    """The same PTX, in which no kernel may take more than so many registers."""
    text = re.sub(r"\.maxnreg\s+\d+", "", text)
    return re.sub(r"\.entry \w+\([^)]*\)", rf"\g<0>\n.maxnreg {registers}", text)


def load(text: str, gpu: Gpu, warps: int) -> Module:
    """Load under the lowest cap on registers that adds no spill, as the driver reports it."""
    most = _BLOCK_REGISTERS // (WARP * warps)  # with more, the block could not be launched
    widest = gpu.load(capped(text, most) if most < _THREAD_REGISTERS else text)
    registers, local = widest.usage("advance")
    for cap in (x for x in CAPS if x < registers):
        module = gpu.load(capped(text, cap))
        if module.usage("advance")[1] <= local:
            return module
    return widest


def executable(compilation: Compilation, members: Sequence[Leaves], gpu: Gpu) -> "Code":
    tables = Tables(compilation, members)
    key = gpu.capability, tables.key
    build = functools.partial(ptx, compilation, tables.known, gpu.capability)
    text = compilation.cached(key, lambda: compilation.remembered(key, build))
    module = compilation.cached((gpu, key), lambda: load(text, gpu, compilation.target.warps))
    return Code(compilation, module, tables, gpu)


@dataclasses.dataclass(eq=False)
class Code:
    """A process that is loaded on a GPU, for blocks of one shape. Calling it opens a batch."""

    compilation: Compilation
    module: Module
    tables: Tables
    gpu: Gpu

    def __call__(self, groups: Sequence[Group]) -> "GpuBatch":
        return GpuBatch(self, groups)


@dataclasses.dataclass
class Allowance:
    """What one launch may do under a watchdog: first more blocks, and then more episodes."""

    fewest: int  # blocks; fewer would end no sooner
    blocks: int
    episodes: int = 1

    def update(self, blocks: int, episodes: int, seconds: float, whole: bool) -> None:
        """From a launch's time. It was `whole` if it had all of its batch's blocks."""
        factor = _WATCHED_SECONDS / max(seconds, _WATCHED_SECONDS / 4)
        if factor < 1 and episodes > 1:
            self.episodes = max(int(factor * episodes), 1)
        elif factor < 1:
            self.blocks, self.episodes = max(int(factor * blocks), self.fewest), 1
        elif whole:
            self.episodes = max(int(factor * episodes), self.episodes)
        else:
            self.blocks = max(int(factor * blocks), self.blocks)


class GpuBatch:
    """Groups on a stream of their own. Only records come back, until the states are asked for.

    Attributes:
        each: the seconds that the launches of the latest call took for an episode.
    """

    def __init__(self, code: Code, groups: Sequence[Group]) -> None:
        compilation, gpu = code.compilation, code.gpu
        self._layout = compilation.layout  # of runs and records, which all shapes of block share
        self._sizes = [len(group.own[0]) for group in groups]
        self._shared = {id(group.shared): group.shared for group in groups}
        least = gpu.multiprocessors
        self._allowance = Allowance(least, least) if gpu.watchdog else None
        runs, self.each = self.blocks * WARP, 0.0
        self.most_steps = most_steps(compilation.process, runs)
        numbers = {key: number for number, key in enumerate(self._shared)}
        members = np.repeat([numbers[id(x.shared)] for x in groups], np.diff(self._starts()))
        self._code: Code | None = None
        self._pointers: dict[str, int] = {}
        self._words: dict[str, int] = {}
        self._stream = Stream(gpu)
        try:
            self._upload("members", members.astype(np.int64))
            self._reserve("spans", self.most_steps + 1)
            self._reserve("runs", runs * self._layout.run_words)
            for group, start in zip(groups, self._starts(), strict=False):
                self._stream.upload(self._runs_at(start), compilation.pack(group.own, group.state))
            self._reserve("records", runs * self.most_steps * self._layout.record_words)
            self.use(code)
            if groups[0].state is None:
                self._launch("start", 0, 0)
        except BaseException:
            self.close()
            raise

    @property
    def blocks(self) -> int:
        return self._starts()[-1]

    def use(self, code: Code) -> None:
        """Launch this code from now on. If memory runs out, the batch keeps its old code."""
        if code is not self._code:
            self._reserve("scratch", self.blocks * WARP * code.compilation.layout.scratch_words)
            self._upload("tables", np.stack([code.tables.of(x) for x in self._shared.values()]))
            self._code = code

    def most_episodes(self) -> int:
        return self._allowance.episodes if self._allowance else 2**30

    def advance(self, edges: np.ndarray) -> list[Leaves]:
        steps, layout = len(edges) - 1, self._layout
        assert 0 < steps <= self.most_steps
        episodes = int(max(edges[-1], ~edges[-1]) - edges[0])
        self._upload("spans", edges.astype(np.int32))
        self.each = self._launch("advance", steps, episodes) / max(episodes, 1)
        return self._fetch("records", layout.record, (steps, layout.record_words))

    def states(self) -> list[Leaves]:
        return self._fetch("runs", self._layout.state, (self._layout.run_words,))

    def release(self, runs: int) -> list[Leaves]:
        """Only the blocks that hold these runs are copied."""
        layout, states = self._layout, []
        while runs:
            size, start = self._sizes[-1], self._starts()[-2]
            kept = max(size - runs, 0)
            address = self._runs_at(start + kept // WARP)
            blocks, skipped = ceil_div(size, WARP) - kept // WARP, kept % WARP
            words = self._stream.download(address, (blocks, layout.run_words, WARP))
            states.append([x[skipped:] for x in unpack(words, layout.state, skipped + size - kept)])
            self._sizes[-1:], runs = [kept] if kept else [], runs - (size - kept)
        return states[::-1]

    def cancel(self) -> None:
        """The driver cannot stop a kernel, short of destroying the context that JAX shares."""

    def close(self) -> None:
        self._stream.close()

    def _starts(self) -> list[int]:
        """Each group's first block, and then the number of blocks."""
        return [0, *itertools.accumulate(ceil_div(size, WARP) for size in self._sizes)]

    def _runs_at(self, block: int) -> int:
        return self._pointers["runs"] + 4 * WARP * self._layout.run_words * block

    def _reserve(self, name: str, words: int) -> None:
        """Make room for so many. What the buffer held is lost if it grows."""
        if words > self._words.get(name, -1):
            address = self._stream.allocate(4 * max(words, 1))
            if name in self._pointers:
                self._stream.free(self._pointers[name])
            self._pointers[name], self._words[name] = address, words

    def _upload(self, name: str, array: np.ndarray) -> None:
        self._reserve(name, array.nbytes // 4)
        self._stream.upload(self._pointers[name], array)

    def _launch(self, name: str, steps: int, episodes: int) -> float:
        """Run all blocks, in several launches if there is a watchdog. Returns the seconds."""
        assert self._code
        layout, allowance, total = self._layout, self._allowance, self.blocks
        strides = {  # in bytes, from block to block. Launches in turn can share their scratch
            "members": 8,
            "runs": 4 * WARP * layout.run_words,
            "records": 4 * WARP * layout.record_words * steps,
        }
        shape, first, elapsed = (WARP, self._code.compilation.target.warps, 1), 0, 0.0
        self._stream.wait()
        while first < total:
            blocks = min(allowance.blocks if allowance else total, total - first)
            pointers = [self._pointers[x] + first * strides.get(x, 0) for x in ARGUMENTS]
            began = clock()
            self._stream.launch(self._code.module, name, blocks, shape, steps, *pointers)
            self._stream.wait()
            seconds = clock() - began
            if allowance and episodes:
                allowance.update(blocks, episodes, seconds, blocks == total)
            first, elapsed = first + blocks, elapsed + seconds
        return elapsed

    def _fetch(self, name: str, fields: list[Field], shape: tuple[int, ...]) -> list[Leaves]:
        *starts, blocks = self._starts()
        words = self._stream.download(self._pointers[name], (blocks, *shape, WARP))
        parts = zip(np.split(words, starts[1:]), self._sizes, strict=True)
        return [unpack(part, fields, size) for part, size in parts]
