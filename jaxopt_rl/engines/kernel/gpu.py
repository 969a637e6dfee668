"""Loading the PTX that `cuda` makes, and launching it. A block plays 32 runs."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxopt_rl.engines.contract import Executable, Group, Leaves, ceil_div, most_steps
from jaxopt_rl.engines.kernel.compiler import Compilation, unpack
from jaxopt_rl.engines.kernel.cpu import Tables
from jaxopt_rl.engines.kernel.cuda import ARGUMENTS, WARP, ptx
from jaxopt_rl.engines.kernel.driver import Gpu, Module, Stream

CAPS = 128, 168  # the most registers with which a multiprocessor holds 16 warps, and 12
_BLOCK_REGISTERS, _THREAD_REGISTERS = 2**16, 255  # the most that a block and a thread may have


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


def executable(compilation: Compilation, members: Sequence[Leaves], gpu: Gpu) -> Executable:
    tables = Tables(compilation, members)
    key = gpu.capability, tables.key
    build = functools.partial(ptx, compilation, tables.known, gpu.capability)
    text = compilation.cached(key, lambda: compilation.remembered(key, build))
    module = compilation.cached((gpu, key), lambda: load(text, gpu, compilation.target.warps))
    return functools.partial(GpuBatch, compilation, module, tables, gpu)


class GpuBatch:
    """Groups on a stream of their own. Only records come back, until the states are asked for."""

    def __init__(
        self,
        compilation: Compilation,
        module: Module,
        tables: Tables,
        gpu: Gpu,
        groups: Sequence[Group],
    ) -> None:
        self._compilation, self._module, self._stream = compilation, module, Stream(gpu)
        self._sizes = [len(group.own[0]) for group in groups]
        blocks = [ceil_div(size, WARP) for size in self._sizes]
        self._cuts, self._blocks = np.cumsum(blocks)[:-1], sum(blocks)
        runs = self._blocks * WARP
        self.most_steps = most_steps(compilation.process, runs)
        self._pointers: dict[str, int] = {}
        shared = {id(group.shared): group.shared for group in groups}
        numbers = {key: number for number, key in enumerate(shared)}
        members = np.repeat([numbers[id(group.shared)] for group in groups], blocks)
        try:
            self._upload("members", members.astype(np.int64))
            self._upload("tables", np.stack([tables.of(x) for x in shared.values()]))
            self._allocate("spans", self.most_steps + 1)
            self._upload("runs", np.concatenate([compilation.pack(x.own, x.state) for x in groups]))
            self._allocate("records", runs * self.most_steps * compilation.layout.record_words)
            self._allocate("scratch", runs * compilation.layout.scratch_words)
            if groups[0].state is None:
                self._launch("start", 0)
        except BaseException:
            self.close()
            raise

    def advance(self, edges: np.ndarray) -> list[Leaves]:
        steps, compilation = len(edges) - 1, self._compilation
        assert 0 < steps <= self.most_steps
        self._upload("spans", edges.astype(np.int32))
        self._launch("advance", steps)
        return self._fetch(
            "records", compilation.layout.record, steps, compilation.layout.record_words
        )

    def states(self) -> list[Leaves]:
        return self._fetch(
            "runs", self._compilation.layout.state, self._compilation.layout.run_words
        )

    def cancel(self) -> None:
        """The driver cannot stop a kernel, short of destroying the context that JAX shares."""

    def close(self) -> None:
        self._stream.close()

    def _allocate(self, name: str, words: int) -> None:
        self._pointers[name] = self._stream.allocate(4 * max(words, 1))

    def _upload(self, name: str, array: np.ndarray) -> None:
        if name not in self._pointers:
            self._allocate(name, array.nbytes // 4)
        self._stream.upload(self._pointers[name], array)

    def _launch(self, name: str, count: int) -> None:
        pointers = [self._pointers[x] for x in ARGUMENTS]
        block = WARP, self._compilation.target.warps, 1
        self._stream.launch(self._module, name, self._blocks, block, count, *pointers)

    def _fetch(self, name: str, fields: Any, *shape: int) -> list[Leaves]:
        words = self._stream.download(self._pointers[name], (self._blocks, *shape, WARP))
        parts = zip(np.split(words, self._cuts), self._sizes, strict=True)
        return [unpack(part, fields, size) for part, size in parts]
