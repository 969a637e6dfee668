"""Which engine computes each cell, on which devices, and which runs fall to this shard.

Choices follow from the job and the machine, never from a timing. A folder keeps those that the
bits of its results depend on.
"""

import collections
import dataclasses
import math
import warnings
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxopt_rl.agents.linear.neural_lsvi_ucb import NeuralLSVIUCB
from jaxopt_rl.engines.kernel import cpu
from jaxopt_rl.engines.kernel.graph import Unsupported
from jaxopt_rl.storage import digests, manifests
from jaxopt_rl.storage.manifests import Manifest
from jaxopt_rl.storage.settings import agent_settings, env_settings
from jaxopt_rl.sweeps import hardware, programs
from jaxopt_rl.sweeps.hardware import Device
from jaxopt_rl.sweeps.jobs import FEWER_RESULTS, PER_SEED, Cell, Job
from jaxopt_rl.sweeps.programs import Program

_LIBRARIES = 2**29  # bytes for Python, JAX and the compilers
_LARGEST_TILE = 2**30  # bytes
_CACHE = 2**22  # bytes that XLA's tiles should stay in, on the CPU
_CPU_TILE, _ACCELERATOR_TILE, _BLOCK = 256, 2**16, 16  # runs
# A thread is far slower than a lane, so a GPU needs about this many runs to match each core.
_RUNS_PER_CORE = 256


@dataclasses.dataclass(eq=False)
class Part:
    """A cell, as this process computes it."""

    cell: Cell
    engine: str
    devices: list[Device]
    width: int  # runs in a tile; only on XLA do the bits depend on it
    turn: int = 0  # the shard that takes its first block of seeds
    positions: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))

    def peak_bytes(self) -> int:
        return max(program.peak_bytes for program in self.cell.programs.values())


class Estimate(NamedTuple):
    """In bytes of the host's memory."""

    results: int
    tiles: int

    @property
    def total(self) -> int:
        return _LIBRARIES + self.results + self.tiles


class Plan:
    """`stored` is the manifest to keep to. Shards that `meet` may each take different cells."""

    def __init__(self, job: Job, stored: Manifest | None = None, meet: bool = False) -> None:
        self.job, self.cores, kept = job, hardware.cores(), manifests.cells_of(stored)
        seeds = -(-len(job.seeds) // job.shard[1])
        self._runs = collections.Counter[Program]()  # in this shard, about
        for cell in job.cells:
            self._runs[cell.programs[0]] += seeds
        self._notes: dict[str, None] = {}
        self.parts = [self._part(cell, kept.get(cell.labels, {})) for cell in job.cells]
        self.block = self._share(stored, meet)
        self.positions = np.unique(np.concatenate([part.positions for part in self.parts]))
        self._check_memory()

    def _note(self, message: str) -> None:
        if message not in self._notes:
            self._notes[message] = None
            warnings.warn(message, stacklevel=2)

    def _part(self, cell: Cell, kept: dict) -> Part:
        job = self.job
        wanted = kept.get("engine", "auto") if job.engine == "auto" else job.engine
        if self._takes_kernel(cell, wanted):
            devices = self._kernel_devices(cell)
            # Enough tiles to keep every core busy to the end.
            runs = max(self._runs.total() // (4 * self.cores), 1)
            fit = max(_CACHE * 16 // cell.programs[0].run_bytes, processor(cell.programs[0]).lanes)
            width = _power_of_two(min(max(runs, _BLOCK), _CPU_TILE, fit))
            return Part(cell, "kernel", devices, job.tile_size or width)
        devices = self._xla_devices(cell)
        suited = self._xla_width(cell, devices)
        width = job.tile_size or kept.get("tile_size") or suited
        if devices[0].kind != "cpu" and not job.tile_size and 4 * width <= suited:
            self._note(
                f"This folder was begun in tiles of {width:,} runs, which XLA's results depend on. "
                f"They leave most of the {devices[0].name} idle: a new folder would be faster."
            )
        return Part(cell, "xla", devices, width)

    def _takes_kernel(self, cell: Cell, wanted: str) -> bool:
        if wanted == "auto":
            on_tpu = self.job.device == "auto" and hardware.xla_devices()[0].kind == "tpu"
            if (
                on_tpu
                or jnp.result_type(float) != np.float32
                or isinstance(cell.agent, NeuralLSVIUCB)
            ):
                return False
        try:
            for program in cell.programs.values() if wanted != "xla" else ():
                program.kernel(processor(program).target)
        except Unsupported as error:
            problem = f"The kernel engine cannot compile {error}"
            if wanted == "kernel":
                raise ValueError(f"{cell}: {problem}. Use engine='xla' (--engine xla).") from None
            self._note(f"{problem}, so {type(cell.agent).__name__} runs on XLA, which is slower.")
            return False
        return wanted != "xla"

    def _kernel_devices(self, cell: Cell) -> list[Device]:
        if self.job.device == "cpu":
            return [hardware.CPU]
        gpus = hardware.gpus()
        if self.job.device == "gpu" and not gpus.usable:
            raise ValueError(f"No GPU can be used. {gpus.reason}")
        if gpus.mendable:
            self._note(f"An NVIDIA GPU is here, but cannot be used. {gpus.reason}")
        wide = self._runs[cell.programs[0]] >= _RUNS_PER_CORE * max(self.cores, 4)
        return gpus.usable if gpus.usable and (wide or self.job.device == "gpu") else [hardware.CPU]

    def _xla_devices(self, cell: Cell) -> list[Device]:
        wanted = self.job.device
        devices = hardware.xla_devices(None if wanted == "auto" else wanted)
        mend = f"It needs JAX's CUDA build: {hardware.xla_advice()}"
        if not devices:
            advice = mend if wanted == "gpu" else "JAX_PLATFORMS leaves it out."
            raise ValueError(f"{cell} runs on XLA, which finds no {wanted.upper()}. {advice}")
        if wanted == "auto" and devices[0].kind == "cpu":
            gpus = hardware.gpus()
            if gpus.usable or gpus.mendable:
                self._note(f"An NVIDIA GPU is here, but XLA cannot use it. {mend}")
        return devices

    def _xla_width(self, cell: Cell, devices: list[Device]) -> int:
        run_bytes, job = cell.programs[0].run_bytes, self.job
        most = _power_of_two(_LARGEST_TILE // run_bytes)
        if devices[0].kind == "cpu":  # whatever the seeds, so that a seed's bits are too
            return _power_of_two(min(max(_CACHE // run_bytes, 32), _CPU_TILE, most))
        # Whole cells go round the devices. Seeds are split only if that would be uneven.
        slots, cells = len(devices) * job.shard[1], len(job.cells)
        pieces = 1 if cells >= 4 * slots else slots // math.gcd(slots, cells)
        pieces *= -(-len(job.seeds) // (pieces * min(most, _ACCELERATOR_TILE)))
        return -(-len(job.seeds) // pieces)

    def _share(self, stored: Manifest | None, meet: bool) -> int:
        """Give each part its seeds, and return how many go to a shard at a time."""
        job, kept = self.job, manifests.cells_of(stored)
        size, count = len(job.seeds), job.shard[1]
        widths = (part.width if part.engine == "xla" else _BLOCK for part in self.parts)
        block = stored["block"] if stored else job.tile_size or max(widths)

        def even(blocks: int) -> bool:
            return count * min(-(-blocks // count) * block, size) <= 1.25 * size

        spread = meet and not even(-(-size // block)) and len(self.parts) > 1
        if not (stored or job.tile_size or even(-(-size // block))):
            enough = spread and len(self.parts) * size >= 4 * count * min(block, size)
            spread, block = enough, block if enough else max(size // (4 * count), 1)
        for number, part in enumerate(self.parts):
            # Each cell starts with the shard that follows the last one's.
            turn = number * -(-size // block) if spread else 0
            turn += spread * (number * math.gcd(-(-size // block), count) // count)
            part.turn = kept.get(part.cell.labels, {}).get("turn", turn % count)
            part.positions = manifests.share(size, block, part.turn, job.shard)
        return block

    def _estimate_results(self, seeds: float) -> int:
        job = self.job
        numbers = len(job.cells) * len(job.episodes) * sum(map(math.prod, job.variables.values()))
        return int(seeds * numbers * jnp.result_type(float).itemsize) + PER_SEED * len(job.seeds)

    def estimate(self) -> Estimate:
        held = [self._tile_bytes(part) * self._tiles_at_once(part) for part in self.parts]
        return Estimate(self._estimate_results(len(self.positions)), max(held))

    def _tile_bytes(self, part: Part) -> int:
        if part.engine == "xla":
            return part.width * part.peak_bytes()
        kernel = (program := part.cell.programs[0]).kernel(processor(program).target)
        runs, lanes = min(part.width, len(self.job.seeds)), kernel.target.lanes
        words = 3 * max(runs, lanes) * kernel.run_words + lanes * kernel.memory.scratch_words
        return 4 * (words + kernel.memory.table_words)

    def _tiles_at_once(self, part: Part) -> int:
        tiles = len(self.parts) * -(-len(self.job.seeds) // part.width)
        on_host = part.engine == "kernel" or part.devices[0].free_bytes() is None
        return min(tiles, self.cores) * on_host

    def _check_memory(self) -> None:
        estimate, largest = self.estimate(), max(self.parts, key=self._tile_bytes)
        advice = (
            f"Most is for {largest.cell} in tiles of {largest.width:,}: lower tile_size "
            "(--tile-size), or the model's size."
        )
        if largest.engine == "xla":
            room = largest.devices[0].free_bytes()
            hardware.check_memory(self._tile_bytes(largest), room, "device", advice)
        advice = FEWER_RESULTS if estimate.results >= estimate.tiles else advice
        hardware.check_memory(estimate.total, hardware.host_memory(), "machine", advice)

    def places(self) -> str:
        """The devices and engines in words, such as "2 x NVIDIA H100 (kernel engine)"."""

        def place(part: Part) -> str:
            first, engine = part.devices[0], "XLA" if part.engine == "xla" else "kernel"
            cores = f"the CPU, {self.cores} core{'s' * (self.cores > 1)}"
            name = cores if first.kind == "cpu" else f"{len(part.devices)} x {first.name}"
            return f"{name} ({engine} engine)"

        return " and ".join(dict.fromkeys(map(place, self.parts)))

    def manifest(self) -> Manifest:
        job = self.job
        everywhere = range(len(job.seeds))
        cells = [
            {
                "env": part.cell.labels[0],
                "agent": part.cell.labels[1],
                "engine": part.engine,
                "tile_size": part.width if part.engine == "xla" else None,
                "turn": part.turn,
                "code": part.cell.programs[0].code,
            }
            for part in self.parts
        ]
        return {
            "format_version": manifests.FORMAT_VERSION,
            "num_episodes": job.num_episodes,
            "budget": job.budget,
            "records": job.timetable.tolist(),
            "diagnostics": job.diagnostics,
            "precision": str(jnp.result_type(float)),
            "generator": programs.generator(),
            "seeds": manifests.ranges(job.seeds),
            "shard": list(job.shard),
            "block": self.block,
            "envs": {
                label: {"settings": env_settings(label, x.mdps[0]), "digest": x.digest(everywhere)}
                for label, x in job.envs.items()
            },
            "agents": {
                label: {"settings": agent_settings(label, x), "digest": digests.of_agent(x)}
                for label, x in job.agents.items()
            },
            "cells": cells,
            "code_basis": programs.code_basis() if any(x["code"] for x in cells) else "",
            "faults": [],
            "computed_with": [],
        }


def processor(program: Program) -> cpu.Processor:
    """This one, with fewer lanes if a vector of runs would be too large."""
    host = cpu.host()
    return host._replace(
        lanes=min(host.lanes, _power_of_two(4 * _LARGEST_TILE // program.run_bytes))
    )


def _power_of_two(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)
