"""Between the work and its folder: taking up what is stored, and storing what is new."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxopt_rl.engines.contract import Leaves
from jaxopt_rl.storage import digests, manifests
from jaxopt_rl.storage.checkpoints import Entry
from jaxopt_rl.storage.folders import Folder
from jaxopt_rl.storage.manifests import Manifest
from jaxopt_rl.sweeps.plans import Part
from jaxopt_rl.sweeps.work import Tile, Work


class Store:
    """Making one refuses a folder that holds another computation."""

    def __init__(self, folder: Folder, work: Work, stored: Manifest | None, now: Manifest) -> None:
        self._folder, self._work, self._now = folder, work, now
        self._parts = {part.cell.labels: part for part in work.plan.parts}
        self._agents = {x: entry["digest"] for x, entry in now["agents"].items()}
        self._homes = np.full(work.done.shape, -1, np.int32)  # each run's latest checkpoint
        self._doubtful: set[tuple[str, str]] = set()
        self._taken: dict[tuple[str, str], list[Tile]] = {}
        if stored is None:
            folder.checkpoints.keep_only()
        else:
            self._compare(stored)
        # Short of the budget, a checkpoint is worth more than a result: runs can go on from it.
        loaders = [self._take_checkpoints, self._take_results]
        for load in loaders if work.job.num_episodes < work.job.budget else reversed(loaders):
            load()

    def _compare(self, stored: Manifest) -> None:
        envs = self._work.job.envs
        self._folder.refuse(
            manifests.differences(stored, self._now, lambda x, at: envs[x].digest(at))
        )
        self._doubtful |= manifests.doubtful(stored, self._now)

    def _misfit(self, part: Part) -> None:
        """Stored work does not have the shapes that the code gives now."""
        if part.cell.labels in self._doubtful:
            self._folder.refuse([manifests.edited(part.cell.labels[1])])

    def _stamp(self, part: Part, rows: np.ndarray, version: int) -> str:
        """What a checkpoint must carry to be of these runs."""
        job, models = self._work.job, part.cell.models
        model = None if models.per_seed else models.digests[0]
        if models.per_seed and version > 1:
            model = models.digest(self._work.plan.positions[rows])
        width = part.width if part.engine == "xla" else part.engine
        agent = self._agents[part.cell.labels[1]]
        return digests.digest([model, agent, job.budget, job.timetable, job.diagnostics, width])

    def _take_checkpoints(self) -> None:
        work, order = self._work, np.argsort(self._work.seeds)
        for number, entry, state in self._folder.checkpoints.read():
            part = self._parts.get((entry["env"], entry["agent"]))
            rows = manifests.locate(entry["seeds"], work.seeds, order)
            if part is None or (rows < 0).any() or entry["done"] > work.job.num_episodes:
                continue
            if entry["stamp"] == self._stamp(part, rows, entry["format_version"]):
                kind = next(work.split(part, rows)).kind
                self._take(Tile(part, kind, rows, entry["done"], state), entry, number)

    def _take(self, tile: Tile, entry: Entry, number: int) -> None:
        """Those of a tile's runs that have no later copy, if it has all that they need."""
        work, index = self._work, tile.part.cell.index
        episodes = work.job.episodes[work.job.episodes <= tile.done]
        columns, fresh = (
            manifests.locate(episodes, entry["episodes"]),
            work.done[index][tile.rows] == 0,
        )
        wanted = [] if tile.done == work.job.budget else tile.program.process.state
        fits = [(x.shape, x.dtype) for x in wanted] == [
            (x.shape[1:], x.dtype) for x in entry["state"]
        ]
        if (
            not fits
            or {x: y.shape[2:] for x, y in entry["curves"].items()} != tile.program.variables
        ):
            self._misfit(tile.part)
        elif (columns >= 0).all() and fresh.any():
            tile = tile.take(fresh)
            for name, values in entry["curves"].items():
                work.curve(tile, name)[tile.rows, : len(columns)] = values[fresh][:, columns]
            self._homes[index][tile.rows] = number
            work.note(tile.part, entry.get("fault"))
            self._adopt(tile)

    def _take_results(self) -> None:
        if not (finished := self._folder.finished()):
            return
        (data, stored), work = finished, self._work
        self._compare(stored)  # the file may have come from another folder
        if not np.array_equal(data.episode, work.job.episodes):
            return
        held, seeds = manifests.locate(work.seeds, data.seed.values), manifests.seeds_of(stored)
        places = np.ndindex(data.regret.shape[:2])
        for place, (labels, cell) in zip(places, manifests.cells_of(stored).items(), strict=True):
            part = self._parts[labels]
            computed = seeds[
                manifests.share(len(seeds), stored["block"], cell["turn"], stored["shard"])
            ]
            wanted = np.isin(work.seeds, computed) & (work.done[part.cell.index] == 0) & (held >= 0)
            for tile in work.split(part, np.flatnonzero(wanted)):
                if self._copy(tile, data, place, held[tile.rows]):
                    self._adopt(Tile(part, tile.kind, tile.rows, work.job.num_episodes))
        for fault in stored["faults"]:
            work.note(self._parts[fault["env"], fault["agent"]], fault)

    def _copy(self, tile: Tile, data: Any, place: tuple[int, ...], rows: np.ndarray) -> bool:
        for name, shape in tile.program.variables.items():
            own = data[name].values[place][rows] if name in data else np.empty(0)
            if own.ndim != 2 + len(shape) or np.less(own.shape[2:], shape).any():
                self._misfit(tile.part)
                return False
            self._work.curve(tile, name)[tile.rows] = own[:, :, *map(slice, shape)]
        return True

    def confirm_code(self, replay: Callable[[Tile, int], Leaves]) -> None:
        """Where digests cannot tell an edit from an upgrade, each cell's work must come back."""
        work = self._work
        for labels, tiles in self._taken.items():
            if labels not in self._doubtful:
                continue
            tile = next(max(tiles, key=lambda x: x.done).cut(tiles[0].part.width))
            curves = {name: work.curve(tile, name)[tile.rows] for name in tile.program.variables}
            state = replay(Tile(tile.part, tile.kind, tile.rows), tile.done)
            pairs = {x: ([work.curve(tile, x)[tile.rows]], [old]) for x, old in curves.items()}
            if tile.state and (stored := tile.state()):
                pairs["state"] = state, stored
            for name, (new, old) in pairs.items():
                if not _came_back(new, old, tile.part.engine):
                    change = manifests.edited(labels[1])
                    self._folder.refuse([f"{change}: played again, it gave another {name}"])
            for name, values in curves.items():
                work.curve(tile, name)[tile.rows] = values

    def _adopt(self, tile: Tile) -> None:
        self._taken.setdefault(tile.part.cell.labels, []).append(tile)
        self._work.adopt(tile)

    def save(self, tiles: list[Tile]) -> None:
        """Store tiles, and drop the files that this outdates."""
        last = self._work.job.num_episodes
        # Apart, so that finished tiles do not keep the outdated states of others on the disk.
        for finished in True, False:
            if some := [tile for tile in tiles if (tile.done == last) == finished]:
                number = self._folder.checkpoints.write([self._entry(tile) for tile in some])
                for tile in some:
                    self._homes[tile.part.cell.index][tile.rows] = number
        self._folder.checkpoints.keep_only(set(np.unique(self._homes).tolist()))

    def _entry(self, tile: Tile) -> Entry:
        work, labels = self._work, tile.part.cell.labels
        episodes = work.job.episodes[work.job.episodes <= tile.done]
        return {
            "env": str(labels[0]),
            "agent": str(labels[1]),
            "stamp": self._stamp(tile.part, tile.rows, manifests.FORMAT_VERSION),
            "seeds": work.seeds[tile.rows],
            "done": tile.done,
            "episodes": episodes,
            "curves": {
                name: work.curve(tile, name)[tile.rows, : len(episodes)]
                for name in tile.program.variables
            },
            "fault": work.faults.get(tile.part),
            "state": tile.state() if tile.state else [],
        }


def _came_back(new: Leaves, old: Leaves, engine: str) -> bool:
    pairs = [
        [x.reshape(len(x), -1).astype(float) for x in pair] for pair in zip(new, old, strict=True)
    ]
    if engine == "kernel":
        return all(np.array_equal(x, y, equal_nan=True) for x, y in pairs)
    # XLA's rounding depends on the processor and on its version, and may flip a tie in a few runs.
    largest = max(abs(x[np.isfinite(x)]).max(initial=0) for x in old if x.dtype.kind == "f")
    close = [np.isclose(x, y, 1e-4, 1e-6 * largest, equal_nan=True).all(-1) for x, y in pairs]
    return np.all(close, 0).mean() > 0.9
