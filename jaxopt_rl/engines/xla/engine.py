"""XLA as an `Engine`. Its rounding depends on the tile size, so runs are padded to one size."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Self

from jaxopt_rl.engines import hardware
from jaxopt_rl.engines.contract import (
    Demand,
    Executable,
    Group,
    Launch,
    Leaves,
    Memory,
    Process,
    ceil_div,
    power_of_two,
    tiles,
)
from jaxopt_rl.engines.hardware import Device
from jaxopt_rl.engines.xla import batches

_LARGEST_TILE = 2**30  # bytes, on a device that does not tell the size of its memory
_CACHE = 2**22  # bytes that a tile should stay in, on the CPU
_CPU_TILES, _ACCELERATOR_TILE = (32, 256), 2**16  # runs
_TEMPORARIES = 6  # copies of a run's largest array that XLA may hold at once


@dataclasses.dataclass(frozen=True)
class Xla:
    name: ClassVar[str] = "xla"
    devices: tuple[Device, ...]
    width: int

    @property
    def identity(self) -> int:
        return self.width

    @staticmethod
    def supports(process: Process) -> None:
        pass

    @classmethod
    def suited(cls, process: Process, demand: Demand, notify: Callable[[str], None]) -> Self:
        if process.warning:
            notify(process.warning)
        devices = _devices(demand.device, notify)
        best = _width(process, demand, devices)
        width = demand.tile_size or demand.kept or best
        if devices[0].kind != "cpu" and not demand.tile_size and 4 * width <= best:
            notify(
                f"This folder was begun in tiles of {width:,} runs, which XLA's results depend on. "
                f"They leave most of the {devices[0].name} idle: a new folder would be faster."
            )
        return cls(tuple(devices), width)

    def memory(self, process: Process, runs: int) -> Memory:
        tile, count = self.width * process.run_bytes(_TEMPORARIES), ceil_div(runs, self.width)
        if self.devices[0].free_bytes() is None:
            return Memory(tile * min(count, hardware.cores()), 0)
        # The host holds a tile's states and records on their way in and out.
        return Memory(self.width * process.run_bytes(0) * min(count, len(self.devices)), tile)

    def split(self, process: Process, sizes: list[int], turns: Iterator[int]) -> list[Launch]:
        devices = self.devices
        return [Launch(devices[next(turns) % len(devices)], [x]) for x in tiles(sizes, self.width)]

    def compile(
        self, process: Process, device: Device, members: Sequence[Leaves], sample: Group
    ) -> Executable:
        if (key := (self.name, self.width, device)) not in process.compiled:
            process.compiled[key] = batches.executable(process, self.width, device.handle)
        return process.compiled[key]


def _devices(wanted: str, notify: Callable[[str], None]) -> list[Device]:
    devices = hardware.xla_devices(None if wanted == "auto" else wanted)
    cure = f"It needs JAX's CUDA build: {hardware.xla_advice()}"
    if not devices:
        advice = cure if wanted == "gpu" else "JAX_PLATFORMS leaves it out."
        raise ValueError(f"It runs on XLA, which finds no {wanted.upper()}. {advice}")
    if wanted == "auto" and devices[0].kind == "cpu":
        gpus = hardware.gpus()
        if gpus.usable or gpus.fixable:
            notify(f"An NVIDIA GPU is here, but XLA cannot use it. {cure}")
    return devices


def _width(process: Process, demand: Demand, devices: list[Device]) -> int:
    most = power_of_two(_LARGEST_TILE // process.run_bytes())
    if devices[0].kind == "cpu":  # independent of the seed count, so a seed's bits are too
        cached = _CACHE // process.run_bytes()
        return power_of_two(min(max(cached, _CPU_TILES[0]), _CPU_TILES[1], most))
    if size := devices[0].free_bytes():
        # Half of the device, and of the host, through which every device's states pass.
        on_host = hardware.host_memory() // (len(devices) * process.run_bytes(0))
        most = max(min(size // process.run_bytes(_TEMPORARIES), on_host) // 2, 1)
    # Whole cells go round the devices. Seeds are split only if that would be uneven.
    slots = len(devices) * demand.shards
    pieces = 1 if demand.cells >= 4 * slots else slots // math.gcd(slots, demand.cells)
    pieces *= ceil_div(demand.seeds, pieces * min(most, _ACCELERATOR_TILE))
    return ceil_div(demand.seeds, pieces)
