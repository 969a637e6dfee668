"""The results of one call, while they are filled in."""

import dataclasses

import numpy as np

from jaxopt_rl.engines.cache import versions
from jaxopt_rl.storage import manifests
from jaxopt_rl.storage.manifests import Entry, Manifest, Source
from jaxopt_rl.storage.results import Results, Runs, largest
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
    now = fingerprint(cell, seeds, traced=busy)
    if kept:
        old = kept.fingerprint
        now.agent = old.agent  # its checkpoints have its numbers as they were first written
        if not busy and old.source == now.source and kept.seeds[0][0] == seeds[0]:
            now.tracer, now.code, now.measure = old.tracer, old.code, old.measure
    return Entry(
        *cell.labels,
        fingerprint=now,
        stamp=kept.stamp if kept else version_stamp(now, cell.stored),
        seeds=manifests.ranges(seeds),
        num_episodes=request.num_episodes,
        engine=kept.engine if kept else layout.engine(cell).name,  # type: ignore[arg-type]
        tile_size=kept.tile_size if kept else layout.engine(cell).identity,
        turn=layout.turns[cell],
        variables=largest([*layout.variables(cell), kept.variables if kept else {}]),
        per_seed=cell.models.per_seed,
        pooled=cell.pooled(seeds),
        outdated=False,
        fault=kept.fault if kept else None,
        computed_with=kept.computed_with if kept else [],
    )


class Curves:
    def __init__(self, layout: Layout) -> None:
        self._layout, manifest = layout, describe(layout)
        self.entries, episodes = manifest.entries, layout.request.episodes
        self.results = Results.empty(manifest, layout.own_seeds, episodes, layout.all_variables())

    def missing(self, cell: Cell) -> np.ndarray:
        """The seeds of this shard that have no records yet."""
        seeds = self._layout.seeds[cell]
        return seeds[self.results.played_by(cell.labels, seeds) == 0]

    def unplayed(self) -> list[Task]:
        """Tasks for those. The optimal values come first, since a device may fail in a task."""
        tasks = []
        for cell in self._layout.cells:
            optimal, models = self.results.optimal_of(cell.labels[0]), cell.models
            if len(unknown := np.flatnonzero(np.isnan(optimal))):
                seeds = self.results.seeds[unknown] if models.per_seed else unknown
                optimal[unknown] = [model.optimal_value for model in models.of(seeds)]
            seeds = self.missing(cell)
            tasks += [Task(cell, seeds[places]) for places in models.kinds(seeds)]
        return tasks

    def put(self, piece: Piece) -> None:
        if piece.since == piece.task.done:
            seeds = manifests.ranges(piece.task.seeds)
            piece.runs.computed_with = [Source(piece.device, versions(), seeds)]
        self.adopt(piece.runs)

    def adopt(self, runs: Runs) -> None:
        self.results.put(runs)
        self.entries[runs.labels].note(runs.computed_with, runs.fault)

    def so_far(self) -> Results:
        for entry in self.entries.values():
            entry.pool_sources()
        return self.results
