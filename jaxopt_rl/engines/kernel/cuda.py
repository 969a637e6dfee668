"""The GPU target: a run in each thread. A block is one warp, which spreads few runs widely."""

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxopt_rl.engines.contract import Executable, Group, Leaves, ceil_div, most_steps
from jaxopt_rl.engines.kernel import llvm
from jaxopt_rl.engines.kernel.codegen import Target
from jaxopt_rl.engines.kernel.compiler import Compilation, Known, unpack
from jaxopt_rl.engines.kernel.cpu import Tables
from jaxopt_rl.engines.kernel.driver import DriverError, Gpu

WARP, _GLOBAL = 32, "ptr addrspace(1)"
TARGET = Target(lanes=1, group=WARP, unroll=700, few=8, passes=5, space=_GLOBAL)
_NAMES = ["start", "advance"]
CAPS = 128, 168  # the most registers with which a multiprocessor holds 16 warps, and 12
_DECLARATIONS = """
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
"""
# `members` says whose tables each warp reads, so the points of a grid share a launch.
_ARGUMENTS = "members", "tables", "spans", "runs", "records", "scratch"  # in the header's order
_HEADER = """
define ptx_kernel void @{name}(i64 %count, {p} noalias readonly %members,
    {p} noalias readonly align 16 %all_tables, {p} noalias readonly %spans, {p} noalias %all_runs,
    {p} noalias %all_records, {p} noalias %all_scratch) {{
  %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %ctaid = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %lane = zext i32 %tid to i64
  %warp = zext i32 %ctaid to i64
  %place = getelementptr i64, {p} %members, i64 %warp
  %member = load i64, {p} %place
  %steps = mul i64 %warp, %count
  %tables = getelementptr [{tables} x i32], {p} %all_tables, i64 %member
  %runs = getelementptr [{runs} x i32], {p} %all_runs, i64 %warp, i64 %lane
  %records = getelementptr [{records} x i32], {p} %all_records, i64 %steps, i64 %lane
  %scratch = getelementptr [{scratch} x i32], {p} %all_scratch, i64 %warp, i64 %lane
"""


def ptx(compilation: Compilation, known: Known, capability: int = 8) -> str:
    """The kernel in PTX of an old architecture, which the driver compiles for the actual card."""
    sizes = {
        "tables": max(compilation.layout.table_words, 1),
        "runs": compilation.layout.run_words * WARP,
        "records": compilation.layout.record_words * WARP,
        "scratch": compilation.layout.scratch_words * WARP,
    }
    headers = {name: _HEADER.format(name=name, p=_GLOBAL, **sizes) for name in _NAMES}
    machine = llvm.machine("nvptx64-nvidia-cuda", "sm_80" if capability >= 8 else "sm_60", "+ptx70")
    return llvm.assembly(_DECLARATIONS + compilation.text(headers, known), machine)


def capped(text: str, registers: int) -> str:
    return re.sub(r"\.entry advance\([^)]*\)", rf"\g<0>\n.maxnreg {registers}", text)


def load(text: str, gpu: Gpu) -> dict[str, Any]:
    """Load under the lowest cap on registers that causes no spill, as the driver reports it."""
    uncapped = gpu.load(text, _NAMES)
    registers, local = gpu.usage(uncapped["advance"])
    for cap in (x for x in CAPS if x < registers):
        functions = gpu.load(capped(text, cap), _NAMES)
        if gpu.usage(functions["advance"])[1] <= local:
            return functions
    return uncapped


def executable(compilation: Compilation, members: Sequence[Leaves], gpu: Gpu) -> Executable:
    tables = Tables(compilation, members)
    key = gpu.capability, tables.key
    build = functools.partial(ptx, compilation, tables.known, gpu.capability)
    text = compilation.cached(key, lambda: compilation.remembered(key, build))
    functions = compilation.cached((gpu, key), lambda: load(text, gpu))
    return functools.partial(GpuBatch, compilation, functions, tables, gpu)


class GpuBatch:
    """All groups in one launch. Only records come back, until the states are asked for."""

    def __init__(
        self,
        compilation: Compilation,
        functions: dict[str, Any],
        tables: Tables,
        gpu: Gpu,
        groups: Sequence[Group],
    ) -> None:
        self._compilation, self._functions, self._gpu = compilation, functions, gpu
        self._sizes = [len(group.own[0]) for group in groups]
        warps = [ceil_div(size, WARP) for size in self._sizes]
        self._cuts, self._warps = np.cumsum(warps)[:-1], sum(warps)
        threads = self._warps * WARP
        self.most_steps = most_steps(compilation.process, threads)
        self._pointers: dict[str, int] = {}
        shared = {id(group.shared): group.shared for group in groups}
        numbers = {key: number for number, key in enumerate(shared)}
        members = np.repeat([numbers[id(group.shared)] for group in groups], warps)
        try:
            self._upload("members", members.astype(np.int64))
            self._upload("tables", np.stack([tables.of(x) for x in shared.values()]))
            self._allocate("spans", self.most_steps + 1)
            self._upload("runs", np.concatenate([compilation.pack(x.own, x.state) for x in groups]))
            self._allocate("records", threads * self.most_steps * compilation.layout.record_words)
            self._allocate("scratch", threads * compilation.layout.scratch_words)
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
        while self._pointers:
            # After a fault every call fails, and an error here would hide the first one.
            with contextlib.suppress(DriverError):
                self._gpu.call("cuMemFree", self._pointers.popitem()[1])

    def _allocate(self, name: str, words: int) -> None:
        self._pointers[name] = int(self._gpu.call("cuMemAlloc", 4 * max(words, 1)))

    def _upload(self, name: str, array: np.ndarray) -> None:
        if name not in self._pointers:
            self._allocate(name, array.nbytes // 4)
        self._gpu.call("cuMemcpyHtoD", self._pointers[name], array.ctypes.data, array.nbytes)

    def _launch(self, name: str, count: int) -> None:
        pointers = [self._pointers[x] for x in _ARGUMENTS]
        self._gpu.launch(self._functions[name], self._warps, WARP, count, *pointers)

    def _fetch(self, name: str, fields: Any, *shape: int) -> list[Leaves]:
        words = np.empty((self._warps, *shape, WARP), np.uint32)
        self._gpu.call("cuMemcpyDtoH", words.ctypes.data, self._pointers[name], words.nbytes)
        parts = zip(np.split(words, self._cuts), self._sizes, strict=True)
        return [unpack(part, fields, size) for part, size in parts]
