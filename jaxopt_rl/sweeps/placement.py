"""Which engine computes each cell, on which devices, and which runs fall to this shard.

Choices follow from the request and the machine, never from a timing. A folder keeps those that the
bits of its results depend on.
"""

import collections
import dataclasses
import math
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxopt_rl.agents.base import preferred_engine
from jaxopt_rl.agents.linear.sizes import has_large_matrices
from jaxopt_rl.core.checks import blaming
from jaxopt_rl.engines import hardware
from jaxopt_rl.engines.contract import Demand, Engine, Memory, Unsupported
from jaxopt_rl.engines.kernel.engine import Kernel
from jaxopt_rl.engines.xla.engine import Xla
from jaxopt_rl.storage.manifests import Manifest, largest
from jaxopt_rl.sweeps.cells import Cell
from jaxopt_rl.sweeps.programs import RunProgram
from jaxopt_rl.sweeps.request import FEWER_RESULTS, PER_SEED, Request

_ENGINES: dict[str, type[Engine]] = {Kernel.name: Kernel, Xla.name: Xla}
_LIBRARIES = 2**29  # bytes for Python, JAX and the compilers
_BLOCK = 16  # seeds that go to a shard at a time


class Footprint(NamedTuple):
    """What a sweep needs of the host's memory, in bytes."""

    results: int
    tiles: int

    @property
    def total(self) -> int:
        return _LIBRARIES + self.results + self.tiles


def shares(request: Request, cells: int) -> list[np.ndarray]:
    """This shard's seeds in each cell. Block j of the seeds goes to shard j % n.

    With few seeds that would be uneven. If a folder joins the shards, block j of cell c then goes
    to shard (j + c) % n. Where cells are few too, blocks get smaller.
    """
    (index, count), size = request.shard, len(request.seeds)
    few, many_cells = size < 4 * count * _BLOCK, cells >= 4 * count
    rotate = few and request.out is not None and (many_cells or size < 4 * count)
    block = max(size // (4 * count), 1) if few and not (rotate and many_cells) else _BLOCK
    blocks, turns = np.arange(size) // block, min(count, cells) if rotate else 1
    found = [request.seeds[(blocks + turn) % count == index] for turn in range(turns)]
    return [found[cell % turns] for cell in range(cells)]


class Placement:
    """Where each cell runs. The constructor refuses a sweep that would not fit.

    Attributes:
        asked_seeds: the requested seeds that fall to this shard in some cell.
        seeds: for each cell, its share of those, and any others that a refresh owes.
        shard_seeds: the union of `seeds`.
        busy: the cells that have runs left. The others need no engine.
    """

    def __init__(self, request: Request, cells: list[Cell], manifest: Manifest) -> None:
        self.request, self.cells, self.manifest = request, cells, manifest
        self.seeds = dict(zip(cells, shares(request, len(cells)), strict=True))
        taken = np.concatenate([*self.seeds.values()][: request.shard[1]])
        self.asked_seeds = self.shard_seeds = request.seeds[np.isin(request.seeds, taken)]
        for cell in (x for x in cells if x.owed):
            self.seeds[cell] = _extended(self.seeds[cell], cell.owed)
            self.shard_seeds = _extended(self.shard_seeds, cell.owed)
        self.busy = dict.fromkeys(cell for cell in cells if not self._is_finished(cell))
        self._peers = collections.Counter(map(self._program, self.busy))
        self._engines: dict[Cell, Engine] = {}
        self._notices: set[str] = set()
        self._check_memory()

    def _program(self, cell: Cell) -> RunProgram:
        return cell.program(self.request.seeds[0])

    def _is_finished(self, cell: Cell) -> bool:
        complete = [x.seeds for x in cell.stored if x.done == self.request.num_episodes]
        return bool(complete) and bool(np.isin(self.seeds[cell], np.concatenate(complete)).all())

    def engine(self, cell: Cell) -> Engine:
        if cell not in self._engines:
            request, program = self.request, self._program(cell)
            begun = self.manifest.entries[cell.labels]  # with the engine of any stored runs
            sizes = len(request.seeds), len(self.busy) or 1, request.shard[1], self._peers[program]
            alone = not begun.engine and self._is_for_library_products(cell)
            size = 1 if alone else begun.tile_size
            demand = Demand(*sizes, request.device, request.tile_size, size)
            kind = self._kind(cell, Xla.name if alone else begun.engine)
            with blaming(cell):
                self._engines[cell] = kind.suited(program.process, demand, self._notify)
        return self._engines[cell]

    def confine(self, device: hardware.Device) -> None:
        """Use only this device, to check it or to time it."""
        for cell in self.busy:
            self._engines[cell] = dataclasses.replace(self.engine(cell), devices=(device,))  # type: ignore[type-var]

    def _is_for_library_products(self, cell: Cell) -> bool:
        """Whether the cell is to run on XLA, one run at a time. A GPU needs many runs at once."""
        request, kind = self.request, next(iter(cell.env.kinds(self.request.seeds[:1])))
        if request.engine == "kernel" or not has_large_matrices(cell.agent, kind.model):
            return False
        if request.device != "auto":
            return request.device == "cpu"
        return not hardware.gpus().usable and hardware.xla_devices()[0].kind == "cpu"

    def _kind(self, cell: Cell, kept: str) -> type[Engine]:
        request, name = self.request, self.request.engine
        if name == "auto" and kept:
            name = kept
        elif name == "auto":
            on_tpu = request.device == "auto" and hardware.xla_devices()[0].kind == "tpu"
            needs_xla = on_tpu or jnp.result_type(float) != np.float32
            name = Xla.name if needs_xla else preferred_engine(cell.agent)
        try:
            for program in cell.programs(request.seeds):
                for process in filter(None, [program.process, program.ending]):
                    _ENGINES[name].supports(process)
        except Unsupported as error:
            problem = f"The {name} engine cannot compile {error}"
            if request.engine != "auto":
                raise ValueError(f"{cell}: {problem}. Use engine='xla' (--engine xla).") from None
            self._notify(f"{problem}, so {type(cell.agent).__name__} runs on XLA, which is slower.")
            return Xla
        return _ENGINES[name]

    def _notify(self, message: str) -> None:
        if message not in self._notices:
            self._notices.add(message)
            warnings.warn(message, stacklevel=2)

    def _memory(self, cell: Cell) -> Memory:
        runs = len(self.shard_seeds) * len(self.busy)
        return self.engine(cell).memory(self._program(cell).process, max(runs, 1))

    def estimate(self) -> Footprint:
        request, entries = self.request, self.manifest.cells
        curves, finals = largest(x.curves for x in entries), largest(x.finals for x in entries)
        numbers = len(request.episodes) * sum(map(math.prod, curves.values()))
        numbers += sum(map(math.prod, finals.values())) + 1
        size = len(self.shard_seeds) * len(self.cells) * numbers * jnp.result_type(float).itemsize
        copies = 3 if request.out else 1  # the file is made in memory
        tiles = max((self._memory(cell).host for cell in self.busy), default=0)
        return Footprint(copies * size + PER_SEED * len(request.seeds), tiles)

    def _check_memory(self) -> None:
        def advice(cell: Cell) -> str:
            return (
                f"Most is for {cell} in tiles of {self.engine(cell).width:,}: lower tile_size "
                "(--tile-size), or the model's size."
            )

        for cell in self.busy:
            if needed := self._memory(cell).device:
                free = self.engine(cell).devices[0].free_bytes()
                hardware.check_memory(needed, free, "device", advice(cell))
        estimate, cure = self.estimate(), FEWER_RESULTS
        if estimate.tiles > estimate.results:
            cure = advice(max(self.busy, key=lambda cell: self._memory(cell).host))
        hardware.check_memory(estimate.total, hardware.host_memory(), "machine", cure)

    def places(self, cells: Iterable[Cell]) -> str:
        """The devices and engines in words, such as "2 x NVIDIA H100 (kernel engine)"."""

        def place(engine: Engine) -> str:
            name = hardware.describe(engine.devices)
            return f"{name} ({engine.name.replace('xla', 'XLA')} engine)"

        return " and ".join(dict.fromkeys(map(place, dict.fromkeys(map(self.engine, cells)))))


def _extended(seeds: np.ndarray, more: list[int]) -> np.ndarray:
    return np.concatenate([seeds, np.setdiff1d(more, seeds)]).astype(np.int32)
