"""The results of one call, while they are filled in."""

import dataclasses
from typing import Any

import numpy as np

from jaxopt_rl.engines.cache import versions
from jaxopt_rl.runner.faults import CAUSES
from jaxopt_rl.storage import manifests
from jaxopt_rl.storage.checkpoints import Runs
from jaxopt_rl.storage.manifests import Entry, Fault, Manifest, Source
from jaxopt_rl.storage.results import Results, copy_into, largest
from jaxopt_rl.sweeps.cells import Cell
from jaxopt_rl.sweeps.execution import Piece, Task
from jaxopt_rl.sweeps.fingerprints import fingerprint, shared_settings, version_stamp
from jaxopt_rl.sweeps.placement import Layout


def describe(layout: Layout) -> Manifest:
    """The manifest of just this call."""
    return dataclasses.replace(
        shared_settings(layout.request),
        seeds=manifests.ranges(layout.request.seeds),
        block=layout.block,
        envs={cell.labels[0]: cell.models.described for cell in layout.cells},
        agents={cell.labels[1]: cell.described for cell in layout.cells},
        cells=[_entry(layout, cell) for cell in layout.cells],
    )


def _entry(layout: Layout, cell: Cell) -> Entry:
    request, kept, busy = layout.request, cell.kept, cell in layout.busy
    seeds = manifests.union(manifests.seeds_of(kept.seeds if kept else []), request.seeds)
    now, (curves, finals) = fingerprint(cell, seeds, traced=busy), layout.variables(cell)
    common: dict[str, Any] = {
        "fingerprint": now,
        "seeds": manifests.ranges(seeds),
        "num_episodes": request.num_episodes,
        "variables": largest(
            [*curves.items(), *finals.items(), *(kept.variables.items() if kept else ())]
        ),
        "per_seed": cell.models.per_seed,
        "pooled": cell.pooled(seeds),
        "outdated": False,
    }
    if kept:
        old = kept.fingerprint
        now.agent = old.agent  # its checkpoints have its numbers as they were first written
        if not busy and old.source == now.source and kept.seeds[0][0] == seeds[0]:
            now.tracer, now.code, now.measure = old.tracer, old.code, old.measure
        return dataclasses.replace(kept, **common)
    engine, stamp = layout.engine(cell), version_stamp(now, cell.stored)
    placed: dict[str, Any] = {
        "engine": engine.name,
        "tile_size": engine.identity,
        "turn": layout.turns[cell],
    }
    return Entry(
        cell.labels[0],
        cell.labels[1],
        stamp=stamp,
        fault=None,
        computed_with=[],
        **placed,
        **common,
    )


class Curves:
    def __init__(self, layout: Layout) -> None:
        self._layout, self.manifest = layout, describe(layout)
        self.entries = self.manifest.entries
        curves, finals = zip(*map(layout.variables, layout.cells), strict=True)
        self._results = Results.empty(
            self.manifest,
            layout.own_seeds,
            layout.request.episodes,
            (item for shapes in curves for item in shapes.items()),
            (item for shapes in finals for item in shapes.items()),
            any(cell.models.per_seed for cell in layout.cells),
        )
        self._order = np.argsort(layout.own_seeds, stable=True)

    def rows(self, seeds: np.ndarray) -> Any:
        """Their places on the axis of seeds: a slice if that can be, which is far quicker."""
        axis = self._results.seeds
        first = int(manifests.locate(seeds[:1], axis, self._order)[0])
        if np.array_equal(axis[first : first + len(seeds)], seeds):
            return slice(first, first + len(seeds))
        return manifests.locate(seeds, axis, self._order)

    def played(self) -> int:
        return int(self._results.played.sum(dtype=np.int64))

    def missing(self, cell: Cell) -> np.ndarray:
        """The seeds of this shard that have no records yet."""
        seeds, played = (
            self._layout.seeds[cell],
            self._results.played[self._results.place(cell.labels)],
        )
        return seeds[played[self.rows(seeds)] == 0] if len(seeds) else seeds

    def unplayed(self) -> list[Task]:
        """Tasks for those. The optimal values come first, since a device may fail in a task."""
        self._solve()
        missing = {cell: self.missing(cell) for cell in self._layout.cells}
        return [Task(cell, x[kind]) for cell, x in missing.items() for kind in cell.models.kinds(x)]

    def _solve(self) -> None:
        for cell in self._layout.cells:
            place = self._results.place(cell.labels)[0]
            optimal = self._results.optimal[place : place + 1].reshape(-1)
            unknown = np.flatnonzero(np.isnan(optimal))
            if len(unknown):
                seeds = self._results.seeds[unknown] if cell.models.per_seed else unknown
                optimal[unknown] = [model.optimal_value for model in cell.models.of(seeds)]

    def know_optimal(self, cell: Cell, stored: Results) -> None:
        """Take the optimal values of a cell's environment from stored results."""
        source, target = stored.place(cell.labels)[0], self._results.place(cell.labels)[0]
        known, rows = (
            np.atleast_1d(stored.optimal[source]),
            manifests.locate(self._results.seeds, stored.seeds),
        )
        if cell.models.per_seed:
            self._results.optimal[target, rows >= 0] = known[rows[rows >= 0]]
        elif len(known):
            self._results.optimal[target] = np.fmax.reduce(known)

    def put(self, piece: Piece) -> None:
        task, entry = piece.task, self.entries[piece.task.cell.labels]
        self._write(task.cell, task.seeds, piece.done, piece.columns, piece.records, piece.finals)
        if piece.since == task.done:
            source = Source(piece.device.name, versions(), manifests.ranges(task.seeds))
            entry.computed_with = [*entry.computed_with, source]
        if piece.faults is not None:
            for run, step in np.argwhere(piece.faults[..., 1])[:1]:
                episode, cause = piece.faults[run, step].tolist()
                _note(entry, Fault(int(task.seeds[run]), episode, CAUSES[cause]))

    def adopt(self, cell: Cell, runs: Runs, chosen: np.ndarray) -> None:
        """Take the chosen ones of some stored runs."""
        episodes = self._results.episodes[self._results.episodes <= runs.done]
        columns, some = (
            manifests.locate(episodes, runs.episodes),
            slice(None) if chosen.all() else chosen,
        )
        records = {name: x[some][:, columns] for name, x in runs.curves.items()}
        finals = {name: x[some] for name, x in runs.finals.items()}
        self._write(cell, runs.seeds[some], runs.done, slice(len(columns)), records, finals)
        entry = self.entries[cell.labels]
        entry.computed_with = [*entry.computed_with, *runs.computed_with]
        _note(entry, runs.fault)

    def _write(
        self,
        cell: Cell,
        seeds: np.ndarray,
        done: int,
        columns: slice,
        records: dict[str, Any],
        finals: dict[str, Any],
    ) -> None:
        results, rows = self._results, self.rows(seeds)
        place = results.place(cell.labels)
        results.played[place][rows] = done
        for name, values in records.items():
            copy_into(results.curves[name][place][:, columns], rows, values)
        for name, values in finals.items():
            copy_into(results.finals[name][place], rows, values)

    def runs(self, piece: Piece) -> Runs:
        """All that a piece's runs have recorded, up to its end."""
        task, results = piece.task, self._results
        place, rows, count = (
            results.place(task.cell.labels),
            self.rows(task.seeds),
            piece.columns.stop,
        )
        curves = {
            name: results.curves[name][place][rows, :count, *map(slice, x.shape[2:])]
            for name, x in piece.records.items()
        }
        return Runs(
            task.cell.labels, task.seeds, piece.done, results.episodes[:count], curves, piece.finals
        )

    def results(self) -> Results:
        for entry in self.manifest.cells:
            entry.computed_with = manifests.pooled_sources(entry.computed_with)
        return self._results


def _note(entry: Entry, fault: Fault | None) -> None:
    if fault and not (entry.fault and entry.fault.seed <= fault.seed):
        entry.fault = fault
