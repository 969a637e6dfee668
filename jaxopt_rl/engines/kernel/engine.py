"""The kernel as an `Engine`. A run has the same bits at any tile size, and on any device."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Self

import numpy as np

from jaxopt_rl.engines import hardware
from jaxopt_rl.engines.contract import (
    Demand,
    Executable,
    Group,
    Launch,
    Leaves,
    Memory,
    Process,
    Unsound,
    ceil_div,
    most_steps,
    power_of_two,
    tiles,
)
from jaxopt_rl.engines.hardware import CPU, Device
from jaxopt_rl.engines.kernel import cpu, cuda, gpu
from jaxopt_rl.engines.kernel.codegen import Target
from jaxopt_rl.engines.kernel.compiler import Compilation
from jaxopt_rl.engines.kernel.driver import DriverError

_LARGEST_VECTOR, _LARGEST_TILE = 2**32, 2**26  # bytes
_TILES = 16, 256  # the fewest and the most runs
# A thread is far slower than a lane, so a GPU needs about this many runs to match each core.
_RUNS_PER_CORE = 256
_FULL_GPU = 2**18  # threads
_TRIAL_RUNS, _TRIAL_EPISODES = 4, 3
Parts = list[tuple[int, slice]]


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: ClassVar[str] = "kernel"
    devices: tuple[Device, ...]
    width: int  # on the CPU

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
        return cls(tuple(_devices(demand.device, seeds * demand.peers, notify)), width)

    def on_cpu(self) -> Self:
        return dataclasses.replace(self, devices=(CPU,))

    def memory(self, process: Process, runs: int) -> Memory:
        # States are packed on their way in, and unpacked and encoded on their way to a checkpoint.
        if self.devices[0] is CPU:
            host = processor(process)
            layout, lanes = compilation(process, host.target).layout, host.lanes
            tile = max(min(self.width, runs), lanes)
            words = 3 * tile * layout.run_words + lanes * layout.scratch_words + layout.table_words
            return Memory(4 * words * min(ceil_div(runs, self.width), hardware.cores()), 0)
        layout = compilation(process, cuda.target(1)).layout
        warps = _warps_per_launch(process, self.devices[0], 1)
        runs = min(runs, warps * cuda.WARP * len(self.devices))
        words = 4 * layout.run_words + 4 * most_steps(process, runs) * layout.record_words
        return Memory(4 * runs * words, 0)  # launches are cut to fit the device

    def split(self, process: Process, sizes: list[int], turns: Iterator[int]) -> list[Launch]:
        if self.devices[0] is CPU:
            return [Launch(CPU, [tile]) for tile in tiles(sizes, self.width)]
        # Every GPU gets an equal share of each process, since processes differ in cost.
        launches, warps = [], [ceil_div(size, cuda.WARP) for size in sizes]
        whole = [(group, slice(0, size)) for group, size in enumerate(sizes)]
        for share in _bundles(whole, ceil_div(sum(warps), len(self.devices))):
            device = self.devices[next(turns) % len(self.devices)]
            launches += [
                Launch(device, x)
                for x in _bundles(share, _warps_per_launch(process, device, min(warps)))
            ]
        return launches

    def compile(
        self, process: Process, device: Device, members: Sequence[Leaves], sample: Group
    ) -> Executable:
        host = processor(process)
        reference = cpu.executable(compilation(process, host.target), members, host)
        if device is CPU:
            return reference
        try:
            executable = gpu.executable(
                compilation(process, cuda.target(1)), members, device.handle
            )
            if _trial(executable, sample) != _trial(reference, sample):
                raise Unsound("its first episodes differ from the CPU's")
        except (DriverError, MemoryError) as error:
            raise Unsound(str(error)) from None
        return executable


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
    """The kernel for this processor, as its "graph", its "loops" or its "llvm" IR."""
    compiled = compilation(process, processor(process).target)
    if form == "llvm":
        return cpu.module_text(compiled, ["start", "advance"], cpu.Tables(compiled, [shared]).known)
    schedule = compiled.schedule
    body = schedule.graph_text() if form == "graph" else schedule.loops_text()
    return f"{schedule.arguments_text()}\n\n{body}"


def _devices(wanted: str, runs: int, notify: Callable[[str], None]) -> list[Device]:
    if wanted == "cpu":
        return [CPU]
    gpus = hardware.gpus()
    if wanted == "gpu" and not gpus.usable:
        raise ValueError(f"No GPU can be used. {gpus.reason}")
    if gpus.fixable:
        notify(f"An NVIDIA GPU is here, but cannot be used. {gpus.reason}")
    if not gpus.usable or (wanted == "auto" and runs < _RUNS_PER_CORE * max(hardware.cores(), 4)):
        return [CPU]
    if advice := hardware.reservation():
        notify(advice)
    return gpus.usable


def _bundles(parts: Parts, warps: int) -> Iterator[Parts]:
    """The same runs in order, in lists of that many warps. A warp has runs of one group only."""
    bundle: Parts = []
    left = warps
    for group, runs in parts:
        start = runs.start
        while start < runs.stop:
            stop = min(start + left * cuda.WARP, runs.stop)
            bundle.append((group, slice(start, stop)))
            left, start = left - ceil_div(stop - start, cuda.WARP), stop
            if not left:
                yield bundle
                bundle, left = [], warps
    if bundle:
        yield bundle


def _warps_per_launch(process: Process, device: Device, warps_per_group: int) -> int:
    """What fits in half of the free memory. The driver's stacks and the records get the rest."""
    layout = compilation(process, cuda.target(1)).layout
    words = cuda.WARP * (layout.run_words + layout.scratch_words + layout.record_words)
    try:
        free = device.free_bytes() or 0
    except (DriverError, MemoryError):  # `compile` will report the device as unsound
        free = 0
    each = 4 * (words + layout.table_words // warps_per_group)
    return int(np.clip(free // 2 // each, 1, _FULL_GPU // cuda.WARP))


def _trial(executable: Executable, sample: Group) -> list[bytes]:
    """The bits of a few runs' first records and states."""
    state = sample.state and [x[:_TRIAL_RUNS] for x in sample.state]
    batch = executable([Group(sample.shared, [x[:_TRIAL_RUNS] for x in sample.own], state)])
    try:
        records = batch.advance(np.array([0, _TRIAL_EPISODES]))[0]
        return [x.tobytes() for x in (*records, *batch.states()[0])]
    finally:
        batch.close()
