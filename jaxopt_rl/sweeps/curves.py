"""The results of one call, while they are filled in."""

import dataclasses

import numpy as np

from jaxopt_rl.engines.cache import versions
from jaxopt_rl.storage import manifests
from jaxopt_rl.storage.manifests import Entry, Manifest, Provenance
from jaxopt_rl.storage.results import Results, Runs, largest
from jaxopt_rl.sweeps.cells import Cell
from jaxopt_rl.sweeps.execution import Piece, Task
from jaxopt_rl.sweeps.fingerprints import fingerprint, shared_settings, version_stamp
from jaxopt_rl.sweeps.placement import Placement


def describe(placement: Placement) -> Manifest:
    """The manifest of just this call."""
    return dataclasses.replace(
        shared_settings(placement.request),
        seeds=manifests.ranges(placement.request.seeds),
        block=placement.block,
        envs={cell.labels[0]: cell.models.described for cell in placement.cells},
        agents={cell.labels[1]: cell.described for cell in placement.cells},
        cells=[_entry(placement, cell) for cell in placement.cells],
    )


def _entry(placement: Placement, cell: Cell) -> Entry:
    request, kept, busy = placement.request, cell.kept, cell in placement.busy
    seeds = manifests.union(manifests.seeds_of(kept.seeds if kept else []), request.seeds)
    now = fingerprint(cell, seeds, traced=busy)
    if kept:
        old = kept.fingerprint
        now.agent = old.agent  # checkpoints are stamped with the digest as first stored
        if not busy and old.source == now.source and kept.seeds[0][0] == seeds[0]:
            now.tracer, now.code, now.measure = old.tracer, old.code, old.measure
    return Entry(
        *cell.labels,
        fingerprint=now,
        stamp=kept.stamp if kept else version_stamp(now, cell.stored),
        seeds=manifests.ranges(seeds),
        num_episodes=request.num_episodes,
        engine=kept.engine if kept else placement.engine(cell).name,  # type: ignore[arg-type]
        tile_size=kept.tile_size if kept else placement.engine(cell).identity,
        turn=placement.turns[cell],
        variables=largest([*placement.variables(cell), kept.variables if kept else {}]),
        per_seed=cell.models.per_seed,
        pooled=cell.pooled(seeds),
        outdated=False,
        fault=kept.fault if kept else None,
        computed_with=kept.computed_with if kept else [],
    )


class Curves:
    def __init__(self, placement: Placement) -> None:
        self._placement, manifest = placement, describe(placement)
        self.entries, episodes = manifest.entries, placement.request.episodes
        self.results = Results.empty(
            manifest, placement.shard_seeds, episodes, placement.all_variables()
        )

    def missing(self, cell: Cell) -> np.ndarray:
        """The seeds of this shard that have no records yet."""
        seeds = self._placement.seeds[cell]
        return seeds[self.results.played_by(cell.labels, seeds) == 0]

    def unplayed(self) -> list[Task]:
        """Tasks for the missing runs. Optimal values are filled in now, before a GPU can fail."""
        tasks = []
        for cell in self._placement.cells:
            optimal, models = self.results.optimal_of(cell.labels[0]), cell.models
            if len(unknown := np.flatnonzero(np.isnan(optimal).any(-1))):
                seeds = self.results.seeds[unknown] if models.per_seed else unknown
                optimal[unknown] = [model.values for model in models.of(seeds)]
            seeds = self.missing(cell)
            tasks += [Task(cell, seeds[places]) for places in models.kinds(seeds)]
        return tasks

    def put(self, piece: Piece) -> None:
        if piece.since == piece.task.done:
            seeds = manifests.ranges(piece.task.seeds)
            piece.runs.computed_with = [Provenance(piece.device, versions(), seeds)]
        self.adopt(piece.runs)

    def adopt(self, runs: Runs) -> None:
        self.results.put(runs)
        self.entries[runs.labels].note(runs.computed_with, runs.fault)

    def so_far(self) -> Results:
        for entry in self.entries.values():
            entry.merge_provenance()
        return self.results
