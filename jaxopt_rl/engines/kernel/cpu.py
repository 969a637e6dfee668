"""The CPU target: a run in each lane of a vector."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite.binding as binding
import numpy as np

from jaxopt_rl.core.digests import digest
from jaxopt_rl.engines.contract import Cancelled, Executable, Group, Leaves, most_steps
from jaxopt_rl.engines.kernel import llvm
from jaxopt_rl.engines.kernel.codegen import POINTERS, Target
from jaxopt_rl.engines.kernel.compiler import Compilation, Known, unpack

_ARRAYS = *POINTERS, "cancelled"
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 2, *[ctypes.c_void_p] * len(_ARRAYS))
# Another thread writes to %cancelled, so that one is not `noalias`.
_PARAMETERS = ", ".join([*(f"ptr noalias %{region}" for region in POINTERS), "ptr %cancelled"])
_WIDE = '"prefer-vector-width"="512" "min-legal-vector-width"="512" nounwind noinline'
# One call loops over all vectors, so the thread does not wait for the GIL between them.
_EACH = """
define void @each_{name}(i64 %vectors, i64 %count, {pointers}) {{
entry:
  br label %loop
loop:
  %k = phi i64 [0, %entry], [%next, %loop]
  %steps = mul i64 %k, %count
  %run = getelementptr [{run_words} x i32], ptr %runs, i64 %k
  %record = getelementptr [{record_words} x i32], ptr %records, i64 %steps
  call void @{name}(i64 %count, ptr %tables, ptr %spans, ptr %run, ptr %record, ptr %scratch,
    ptr %cancelled)
  %next = add i64 %k, 1
  %more = icmp ult i64 %next, %vectors
  br i1 %more, label %loop, label %done
done:
  ret void
}}
"""
_CACHE_LINE = 64  # bytes
_KEPT_BYTES = 2**28  # of finished tables


class Processor(NamedTuple):
    name: str
    features: str
    lanes: int

    @property
    def target(self) -> Target:
        avx512 = self.lanes == 16 and "+avx512dq" in self.features
        return Target(self.lanes, self.lanes, unroll=700, few=8, avx512=avx512, polls=True)


@functools.cache
def host() -> Processor:
    features = binding.get_host_cpu_features().flatten()
    return Processor(binding.get_host_cpu_name(), features, 16 if "+avx512f" in features else 8)


class MachineCode:
    """Some of a kernel's functions, loaded into this process."""

    def __init__(
        self, compilation: Compilation, processor: Processor, names: Sequence[str], known: Known
    ) -> None:
        key = processor, names, _key(known)
        code = compilation.remembered(
            key, lambda: _object_code(compilation, processor, names, known)
        )
        self._library = llvm.Library(code, _machine(processor, 0))
        self._functions = {x: _SIGNATURE(self._library.address(f"each_{x}")) for x in names}

    def __call__(self, name: str, vectors: int = 1, count: int = 0, **regions: np.ndarray) -> None:
        pointers = (regions[x].ctypes.data if x in regions else None for x in _ARRAYS)
        self._functions[name](vectors, count, *pointers)


def _machine(processor: Processor, level: int) -> Any:
    triple = binding.get_process_triple()
    return llvm.machine(triple, processor.name, processor.features, opt=level, jit=True)


def module_text(compilation: Compilation, names: Sequence[str], known: Known) -> str:
    """The LLVM IR of some of the kernel's functions."""
    headers = {x: f"define void @{x}(i64 %count, {_PARAMETERS}) {_WIDE} {{" for x in names}
    layout, width = compilation.layout, compilation.target.group
    sizes = {"run_words": layout.run_words * width, "record_words": layout.record_words * width}
    each = [_EACH.format(name=name, pointers=_PARAMETERS, **sizes) for name in names]
    return "".join([*each, compilation.text(headers, known)])


def _object_code(
    compilation: Compilation, processor: Processor, names: Sequence[str], known: Known
) -> bytes:
    # A small setup is quicker to run as it is than to optimize.
    level = 0 if "setup" in names and compilation.layout.table_words < 2**15 else 2
    text = module_text(compilation, names, known)
    return llvm.object_code(text, _machine(processor, level), optimize=level > 0)


def _key(known: Known) -> str:
    return digest(part for item in known.items() for part in item)


def _aligned(*shape: int) -> np.ndarray:
    """Words that start on a cache line."""
    size = math.prod(shape)
    words = np.zeros(size + _CACHE_LINE // 4, np.uint32)
    skipped = (-words.ctypes.data % _CACHE_LINE) // 4
    return words[skipped : skipped + size].reshape(shape)


def _scratch(compilation: Compilation) -> np.ndarray:
    return _aligned(compilation.layout.scratch_words * compilation.target.group)


class Tables:
    """The finished tables of `members`, which are the shared arrays of all groups to come.

    The setup runs on the CPU, whatever the target.
    """

    def __init__(self, compilation: Compilation, members: Sequence[Leaves]) -> None:
        self._compilation = compilation
        self._members = members  # kept alive, since their ids are keys
        self._code = compilation.cached(
            "setup", lambda: MachineCode(compilation, host(), ["setup"], {})
        )
        self._kept: dict[int, np.ndarray] = {}
        self.known = compilation.known(map(self.of, members))
        self.key = _key(self.known)

    def of(self, shared: Leaves) -> np.ndarray:
        if (tables := self._kept.get(id(shared))) is None:
            assert any(shared is member for member in self._members)
            tables = self._compilation.tables(shared)
            self._code("setup", tables=tables, scratch=_scratch(self._compilation))
            if len(self._kept) * tables.nbytes < _KEPT_BYTES:
                self._kept[id(shared)] = tables
        return tables


def executable(
    compilation: Compilation, members: Sequence[Leaves], processor: Processor
) -> Executable:
    tables, names = Tables(compilation, members), ["start", "advance"]
    key = processor, tables.key
    code = compilation.cached(key, lambda: MachineCode(compilation, processor, names, tables.known))
    return functools.partial(CpuBatch, compilation, code, tables)


class CpuBatch:
    def __init__(
        self, compilation: Compilation, code: MachineCode, tables: Tables, groups: Sequence[Group]
    ) -> None:
        self._compilation, self._code, scratch = compilation, code, _scratch(compilation)
        self.most_steps = most_steps(compilation.process, sum(len(x.own[0]) for x in groups))
        self._cancelled = np.zeros(1, bool)
        self._groups, self._unstarted = [], []
        for group in groups:
            packed = compilation.pack(group.own, group.state)
            runs = _aligned(*packed.shape)
            runs[:] = packed
            regions = {"tables": tables.of(group.shared), "runs": runs, "scratch": scratch}
            if group.state is None:
                self._unstarted.append(regions)
            self._groups.append((regions, len(group.own[0])))

    def advance(self, edges: np.ndarray) -> list[Leaves]:
        compilation, steps, results = self._compilation, len(edges) - 1, []
        spans = np.ascontiguousarray(edges, np.int32)
        self._start()
        for regions, runs in self._groups:
            vectors = len(regions["runs"])
            records = _aligned(
                vectors, steps, compilation.layout.record_words, compilation.target.group
            )
            self._call("advance", steps, spans=spans, records=records, **regions)
            results.append(unpack(records, compilation.layout.record, runs))
        return results

    def states(self) -> list[Leaves]:
        self._start()
        self._check()
        return [unpack(x["runs"], self._compilation.layout.state, runs) for x, runs in self._groups]

    def cancel(self) -> None:
        self._cancelled[0] = True

    def close(self) -> None:
        self._groups.clear()
        self._unstarted.clear()

    def _start(self) -> None:
        """Not in the constructor, where an endless `start` could not be cancelled."""
        while self._unstarted:
            self._call("start", 0, **self._unstarted.pop())

    def _call(self, name: str, steps: int, **regions: np.ndarray) -> None:
        self._check()
        self._code(name, len(regions["runs"]), steps, cancelled=self._cancelled, **regions)
        self._check()

    def _check(self) -> None:
        if self._cancelled[0]:
            raise Cancelled
