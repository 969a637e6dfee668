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

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rl.agents.base import preferred_engine
from jaxopt_rl.engines import hardware
from jaxopt_rl.engines.contract import Demand, Engine, Memory, Unsupported, ceil_div
from jaxopt_rl.engines.kernel.engine import Kernel
from jaxopt_rl.engines.xla.engine import Xla
from jaxopt_rl.storage import manifests
from jaxopt_rl.storage.folders import Folder
from jaxopt_rl.storage.manifests import Entry, Manifest
from jaxopt_rl.storage.results import Variables
from jaxopt_rl.sweeps.cells import Cell, blaming
from jaxopt_rl.sweeps.programs import RunProgram
from jaxopt_rl.sweeps.request import FEWER_RESULTS, PER_SEED, Request

_ENGINES: dict[str, type[Engine]] = {Kernel.name: Kernel, Xla.name: Xla}
_LIBRARIES = 2**29  # bytes for Python, JAX and the compilers
_BLOCK = 16  # seeds that go to a shard at a time, unless tiles are larger


class Footprint(NamedTuple):
    """What a sweep needs of the host's memory, in bytes."""

    results: int
    tiles: int

    @property
    def total(self) -> int:
        return _LIBRARIES + self.results + self.tiles


class Placement:
    """Where each cell runs. The constructor refuses a sweep that cannot be traced or would not fit.

    Attributes:
        busy: the cells that may have runs left. The others need neither a trace nor an engine.
        all_seeds: every seed of the folder, in the order in which shards take them.
        seeds: for each cell, the requested seeds that fall to this shard.
        shard_seeds: the union of those over the cells.
        block, turns: how many seeds a shard takes at a time, and which takes each cell's first.
    """

    def __init__(self, request: Request, cells: list[Cell], folder: Folder | None = None) -> None:
        self.request, self.cells, self._folder = request, cells, folder
        self.busy = [cell for cell in cells if not self._is_finished(cell)]
        self._peers = collections.Counter(map(self._program, self.busy))
        self._engines: dict[Cell, Engine] = {}
        self._notices: set[str] = set()
        sibling = self._sibling()
        precedent = folder.manifest if folder and folder.manifest else sibling
        self._begun = (sibling.entries if sibling else {}) | (
            precedent.entries if precedent else {}
        )
        earlier = manifests.seeds_of(precedent.seeds if precedent else [])
        self.all_seeds = manifests.union(earlier, request.seeds)
        self.block, self.turns = self._share(precedent)
        size, positions = len(self.all_seeds), manifests.locate(request.seeds, self.all_seeds)
        shares = {
            turn: request.seeds[manifests.share(size, self.block, turn, request.shard)[positions]]
            for turn in set(self.turns.values())
        }
        self.seeds = {cell: shares[self.turns[cell]] for cell in cells}
        self.shard_seeds = request.seeds[np.isin(request.seeds, np.concatenate([*shares.values()]))]
        self._check_memory()

    def _program(self, cell: Cell) -> RunProgram:
        return cell.program(self.request.seeds[0])

    def _is_finished(self, cell: Cell) -> bool:
        entry = self._folder.finished(cell.labels) if self._folder else None
        if not (entry and cell.unedited and entry.num_episodes == self.request.num_episodes):
            return False
        return bool(np.isin(self.request.seeds, manifests.seeds_of(entry.seeds)).all())

    def _sibling(self) -> Manifest | None:
        """The manifest of another shard of this sweep, whose placement this shard must follow."""
        request = self.request
        if self._folder is None or (request.overwrite and jax.process_count() > 1):
            return None
        others = (x for x in self._folder.siblings() if x.budget == request.budget)
        if request.overwrite:
            asked = manifests.ranges(request.seeds), [cell.labels for cell in self.cells]
            others = (x for x in others if (x.seeds, list(x.entries)) == asked)
        return next(others, None)

    def _share(self, precedent: Manifest | None) -> tuple[int, dict[Cell, int]]:
        """How many seeds go to a shard at a time, and which shard takes each cell's first."""
        request, cells = self.request, len(self.cells)
        size, count = len(self.all_seeds), request.shard[1]
        if precedent or request.tile_size:
            block = precedent.block if precedent else request.tile_size or 1
        else:
            block = max(self.engine(cell).identity or _BLOCK for cell in self.cells)
        # With too few blocks, the first shards would get more than their share of every cell. If a
        # folder or a gather joins the shards later, cells can start at different shards instead.
        largest_share = min(ceil_div(ceil_div(size, block), count) * block, size)
        uneven = count * largest_share > 1.25 * size
        rotate = uneven and cells > 1 and bool(self._folder or jax.process_count() > 1)
        if uneven and not (precedent or request.tile_size):
            rotate = rotate and cells * size >= 4 * count * min(block, size)
            block = block if rotate else max(size // (4 * count), 1)
        blocks, turns = ceil_div(size, block), {}
        for number, cell in enumerate(self.cells):
            # Round robin: a cell starts where the previous cell's blocks ended. That reaches only
            # every gcd-th shard, so the start moves on by one after each full cycle.
            cycles = number * math.gcd(blocks, count) // count
            turn = number * blocks + cycles if rotate else 0
            begun = self._begun.get(cell.labels)
            turns[cell] = begun.turn if begun else turn % count
        return block, turns

    def engine(self, cell: Cell) -> Engine:
        if cell not in self._engines:
            request, program = self.request, self._program(cell)
            kept = cell.kept if cell.stored else self._begun.get(cell.labels)
            sizes = len(request.seeds), len(self.busy) or 1, request.shard[1], self._peers[program]
            kept_size = kept.tile_size if kept else None
            demand = Demand(*sizes, request.device, request.tile_size, kept_size)
            kind = self._kind(cell, kept)
            with blaming(cell):
                self._engines[cell] = kind.suited(program.process, demand, self._notify)
        return self._engines[cell]

    def confine(self, device: hardware.Device) -> None:
        """Use only this device, to check it or to time it."""
        for cell in self.busy:
            self._engines[cell] = dataclasses.replace(self.engine(cell), devices=(device,))  # type: ignore[type-var]

    def _kind(self, cell: Cell, kept: Entry | None) -> type[Engine]:
        request, name = self.request, self.request.engine
        if name == "auto" and kept:
            name = kept.engine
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
            if cell.kept:
                cell.changes.append(f"engine was {name} and is now {Xla.name}")
            return Xla
        return _ENGINES[name]

    def _notify(self, message: str) -> None:
        if message not in self._notices:
            self._notices.add(message)
            warnings.warn(message, stacklevel=2)

    def variables(self, cell: Cell) -> Variables:
        if cell.kept and cell not in self.busy:
            return Variables(cell.kept.variables, {})
        outlines = [program.outline for program in cell.programs(self.request.seeds)]
        return Variables.holding(Variables(x.variables, x.finals) for x in outlines)

    def all_variables(self) -> Variables:
        return Variables.holding(map(self.variables, self.cells))

    def _memory(self, cell: Cell) -> Memory:
        runs = len(self.shard_seeds) * len(self.busy)
        return self.engine(cell).memory(self._program(cell).process, max(runs, 1))

    def estimate(self) -> Footprint:
        request, (curves, finals) = self.request, self.all_variables()
        numbers = len(request.episodes) * sum(map(math.prod, curves.values()))
        numbers += sum(map(math.prod, finals.values())) + 1
        size = len(self.shard_seeds) * len(self.cells) * numbers * jnp.result_type(float).itemsize
        copies = 3 if self._folder else 1  # the file is made in memory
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
            first, count = engine.devices[0], hardware.cores()
            cpu = "the CPU, 1 core" if count == 1 else f"the CPU, {count} cores"
            name = cpu if first.kind == "cpu" else f"{len(engine.devices)} x {first.name}"
            return f"{name} ({engine.name.replace('xla', 'XLA')} engine)"

        return " and ".join(dict.fromkeys(map(place, dict.fromkeys(map(self.engine, cells)))))
