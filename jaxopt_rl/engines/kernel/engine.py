"""The kernel as an `Engine`. A run has the same bits at any tile size, and on any device."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Self

import numpy as np

from jaxopt_rl.engines import hardware
from jaxopt_rl.engines.contract import (
    VECTOR,
    Batch,
    Demand,
    Executable,
    Group,
    Launch,
    Leaves,
    Memory,
    Process,
    Unsound,
    ceil_div,
    power_of_two,
    tiles,
)
from jaxopt_rl.engines.hardware import CPU, Device
from jaxopt_rl.engines.kernel import cpu, cuda, gpu, tuning
from jaxopt_rl.engines.kernel.codegen import Target
from jaxopt_rl.engines.kernel.compiler import Compilation
from jaxopt_rl.engines.kernel.driver import DriverError

_LARGEST_VECTOR, _LARGEST_TILE = 2**32, 2**26  # bytes
_TILES = VECTOR, 256  # the fewest and the most runs
_FULL_GPU = 2**13  # blocks
_HOST_COPIES = 4  # of a GPU's states: packed, then unpacked and encoded for a checkpoint
_CHECKED_RUNS = 4


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: ClassVar[str] = "kernel"
    devices: tuple[Device, ...]
    width: int  # on the CPU
    runs: int  # of a process in this shard, as far as the demand tells

    @property
    def identity(self) -> None:
        return None

    @staticmethod
    def supports(process: Process) -> None:
        compilation(process, processor(process).target)

    @classmethod
    def suited(cls, process: Process, demand: Demand, notify: Callable[[str], None]) -> Self:
        if process.warning:
            notify(process.warning)
        seeds = ceil_div(demand.seeds, demand.shards)
        # Enough tiles to keep every core busy to the end.
        runs = max(seeds * demand.cells // (4 * hardware.cores()), _TILES[0])
        fit = max(_LARGEST_TILE // process.run_bytes(), processor(process).lanes)
        width = demand.tile_size or power_of_two(min(runs, fit, _TILES[1]))
        runs = seeds * max(demand.peers, 1)
        return cls(_devices(demand.device, runs * process.run_bytes(), notify), width, runs)

    @property
    def _gpus(self) -> list[Device]:
        return [device for device in self.devices if device is not CPU]

    def memory(self, process: Process, runs: int) -> Memory:
        # States are packed on their way in, and unpacked and encoded on their way to a checkpoint.
        host = processor(process)
        layout, lanes = compilation(process, host.target).layout, host.lanes
        tile = max(min(self.width, runs), lanes)
        words = 3 * tile * layout.run_words + lanes * layout.scratch_words + layout.table_words
        on_cores = 4 * words * min(ceil_div(runs, self.width), hardware.cores())
        packed = 4 * _HOST_COPIES * layout.run_words * runs
        for_gpus = min(packed, _host_share()) if self._gpus else 0
        return Memory(on_cores * (CPU in self.devices) + for_gpus, 0)  # a GPU takes what fits

    def split(self, process: Process, sizes: list[int], turns: Iterator[int]) -> list[Launch]:
        if not (gpus := self._gpus):
            return [Launch(CPU, [tile]) for tile in tiles(sizes, self.width)]
        # Every GPU gets an equal share of each process, since processes differ in cost.
        blocks = sum(ceil_div(size, cuda.WARP) for size in sizes)
        shares = _bundles(sizes, ceil_div(blocks, len(gpus)))
        return [Launch(gpus[next(turns) % len(gpus)], share) for share in shares]

    def compile(
        self, process: Process, device: Device, members: Sequence[Leaves], sample: Group
    ) -> Executable:
        host = processor(process)
        reference = cpu.executable(compilation(process, host.target), members, host)
        if device is CPU:
            return reference
        load = functools.partial(_checked, process, members, device, reference, sample)
        room = functools.partial(_room, members=len(members), gpus=len(self._gpus))
        blocks = min(ceil_div(self.runs, cuda.WARP * len(self._gpus)), _FULL_GPU)
        try:
            return tuning.Kernels(process, device.handle, load, room, blocks)
        except (DriverError, MemoryError) as error:
            raise Unsound(str(error)) from None


def processor(process: Process) -> cpu.Processor:
    """The host's processor, with fewer lanes if a vector of runs would be too large."""
    host = cpu.host()
    return host._replace(
        lanes=min(host.lanes, power_of_two(_LARGEST_VECTOR // process.run_bytes()))
    )


def compilation(process: Process, target: Target) -> Compilation:
    if target not in process.compiled:
        process.compiled[target] = Compilation(process, target)
    return process.compiled[target]


def listing(process: Process, shared: Leaves, form: str) -> str:
    """The kernel for this processor, as its "graph", its "loops" or its "llvm" IR.

    The form "warps" is the loops for a GPU's widest block.
    """
    target = cuda.target(max(cuda.WARPS)) if form == "warps" else processor(process).target
    compiled = compilation(process, target)
    if form == "llvm":
        return cpu.module_text(compiled, ["start", "advance"], cpu.Tables(compiled, [shared]).known)
    schedule = compiled.schedule
    body = schedule.graph_text() if form == "graph" else schedule.loops_text()
    return f"{schedule.arguments_text()}\n\n{body}"


def _devices(wanted: str, size: int, notify: Callable[[str], None]) -> tuple[Device, ...]:
    """For runs of so many bytes. Nothing is done on a GPU yet, so a short job need not wait."""
    if wanted == "cpu":
        return (CPU,)
    tuning.widths()  # refuses a wrong setting before any work is done
    gpus = hardware.gpus()
    if wanted == "gpu" and not gpus.usable:
        raise ValueError(f"No GPU can be used. {gpus.reason}")
    if gpus.fixable:
        notify(f"An NVIDIA GPU is here, but cannot be used. {gpus.reason}")
    # A batch takes up to half of the quarter that JAX may have left.
    is_large = gpus.usable and 8 * size > sum(x.handle.total_bytes for x in gpus.usable)
    if is_large and (advice := hardware.reservation()):
        notify(advice)
    return (*gpus.usable, CPU) if wanted == "auto" else tuple(gpus.usable)


def _bundles(sizes: list[int], blocks: int) -> Iterator[list[tuple[int, slice]]]:
    """Groups in order, cut into lists of that many blocks. A block has runs of one group only."""
    bundle, left = [], blocks
    for group, size in enumerate(sizes):
        start = 0
        while start < size:
            stop = min(start + left * cuda.WARP, size)
            bundle.append((group, slice(start, stop)))
            left, start = left - ceil_div(stop - start, cuda.WARP), stop
            if not left:
                yield bundle
                bundle, left = [], blocks
    if bundle:
        yield bundle


def _host_share() -> int:
    """The bytes of the host's memory through which all GPUs' states pass."""
    return hardware.host_memory() // 4


def _room(code: gpu.Code, members: int, gpus: int) -> int:
    """The runs that fit in half of the free memory. Stacks and records get the rest."""
    layout, words = code.compilation.layout, code.gpu.free_bytes() // 8
    each = cuda.WARP * (layout.run_words + layout.scratch_words + layout.record_words)
    # There are tables for each block or for each member, whichever are fewer.
    tables = layout.table_words
    on_gpu = max(words // (each + tables), (words - members * tables) // each)
    on_host = _host_share() // (4 * _HOST_COPIES * cuda.WARP * layout.run_words * gpus)
    return cuda.WARP * max(min(on_gpu, on_host, _FULL_GPU), 1)


def _checked(
    process: Process,
    members: Sequence[Leaves],
    device: Device,
    reference: Executable,
    sample: Group,
    warps: int,
) -> gpu.Code:
    """The code for a GPU, once a few runs' first episodes have had the bits of `reference`."""
    groups = [sample.only(slice(_CHECKED_RUNS))]
    try:
        code = gpu.executable(compilation(process, cuda.target(warps)), members, device.handle)
        # Under a watchdog, nobody knows yet whether a launch has time for two episodes.
        edges = [0, 1, 2] if device.handle.watchdog else [0, 1, 3]
        bits = _bits(code(groups), edges)
    except Exception as error:  # a GPU must not end a sweep that the cores can play
        raise Unsound(str(error) or repr(error)) from error
    if bits != _bits(reference(groups), edges):
        raise Unsound("its first episodes differ from the CPU's")
    return code


def _bits(batch: Batch, edges: list[int]) -> list[bytes]:
    """Of the records at the edges, and of the last state."""
    with contextlib.closing(batch):
        records = [batch.advance(np.array(span))[0] for span in itertools.pairwise(edges)]
        return [x.tobytes() for arrays in (*records, batch.states()[0]) for x in arrays]
