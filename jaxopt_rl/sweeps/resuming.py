"""Between a sweep and its folder: taking up what is stored, and storing what is new.

A changed cell's new runs go to checkpoints under a new stamp, beside its old ones. Only when they
are complete do the results, and then the manifest, switch to them.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator

import numpy as np

import jaxopt_rl
from jaxopt_rl.engines.contract import Leaves, size_of
from jaxopt_rl.engines.signals import Signals
from jaxopt_rl.storage import manifests
from jaxopt_rl.storage.folders import Folder
from jaxopt_rl.storage.manifests import Entry, Labels, Manifest
from jaxopt_rl.storage.results import Results, Runs, Variables
from jaxopt_rl.sweeps import fingerprints, replays
from jaxopt_rl.sweeps.cells import Cell
from jaxopt_rl.sweeps.curves import Curves
from jaxopt_rl.sweeps.execution import Piece, Task
from jaxopt_rl.sweeps.placement import Placement

_UNSAVED_BYTES = 2**28


class Checkpointer:
    """Resumes a sweep from its folder, and saves checkpoints and results there."""

    def __init__(self, folder: Folder, placement: Placement) -> None:
        self._folder, self._placement, self._request = folder, placement, placement.request
        self._tiles: dict[Labels, list[Runs]] = {}
        for runs in folder.checkpoints.read():
            self._tiles.setdefault(runs.labels, []).append(runs)
        self._unsaved: dict[Task, Piece] = {}
        self._unsaved_bytes, self._saved_at = 0, time.monotonic()
        # The number of the checkpoint that holds each run of this call.
        self._file_of = {
            x: np.full(len(placement.shard_seeds), -1, np.int32) for x in placement.cells
        }

    def settle_changes(self, signals: Signals) -> list[Cell]:
        """The cells that digests or replays show to have changed. They need refresh=True."""
        cells = self._placement.cells
        to_replay = {x: list(self._stored(x, x.kept)) for x in cells if x.needs_replay and x.kept}
        replays.confirm(self._placement, to_replay, signals)
        fingerprints.refuse_changes(self._request, cells, self._folder)
        self._outdated = fingerprints.outdated(cells, self._folder.manifest)
        return [cell for cell in cells if cell.changes]

    def _stored(self, cell: Cell, entry: Entry) -> Iterator[Runs]:
        """The runs of one version of a cell. Checkpoints come first, since they hold a state."""
        for runs in self._tiles.get(cell.labels, []):
            if not np.isin(runs.seeds, manifests.seeds_of(entry.seeds)).all():
                continue
            if runs.stamp == fingerprints.tile_stamp(cell, entry, self._request, runs):
                yield runs
        if cell.kept and self._folder.results and (finished := self._folder.finished(cell.labels)):
            yield from self._folder.results.runs(finished)

    def resume(self, curves: Curves) -> list[Task]:
        """Fill in what is stored, and return what is left to do."""
        self._curves, tasks = curves, []
        if self._folder.results:
            self._build_on(self._folder.results)
        for cell in self._placement.cells:
            stored = self._stored(cell, curves.entries[cell.labels])
            needs_finals = bool(self._placement.variables(cell).finals)
            for runs in sorted(stored, key=lambda x: -x.done):
                tasks += self._adopt(cell, runs, needs_finals)
        self._sort_files()
        tasks += curves.unplayed()
        self._folder.write_manifest(self._whole(finished=False))
        return tasks

    def _build_on(self, finished: Results) -> None:
        # A name that other cells use otherwise is refused now, and not after the work.
        others = (x for x in finished.manifest.cells if x.labels not in self._curves.entries)
        Variables.holding([self._placement.all_variables(), *map(finished.variables, others)])
        # Beside an outdated cell, an optimal value may be that of another MDP.
        mixed = {x.env for x in finished.manifest.cells if x.outdated}
        for cell in self._placement.cells:
            if cell.kept and self._folder.finished(cell.labels) and cell.labels[0] not in mixed:
                self._curves.results.take_optimal(finished, cell.labels)

    def _adopt(self, cell: Cell, runs: Runs, needs_finals: bool) -> list[Task]:
        """Fill in missing runs from `runs`, if complete or resumable. The latter become a task."""
        request, chosen = self._request, np.isin(runs.seeds, self._curves.missing(cell))
        complete = runs.done == request.num_episodes and bool(runs.finals) == needs_finals
        resumable = runs.state_types and runs.done <= request.num_episodes
        recorded = np.isin(request.episodes[request.episodes <= runs.done], runs.episodes).all()
        if not (chosen.any() and recorded and (complete or resumable)):
            return []
        if cell in self._placement.busy and not replays.fits(cell, runs):
            return []
        taken = runs.only(chosen)
        self._curves.adopt(taken if complete else dataclasses.replace(taken, finals={}))
        if runs.file is not None:
            self._file_of[cell][self._curves.results.rows(taken.seeds)] = runs.file
        return [] if complete else [Task(cell, taken.seeds, runs.done, _state_reader(cell, runs))]

    def _sort_files(self) -> None:
        """Find the checkpoints to keep: of other cells or seeds, and for now of replaced cells."""
        self._others: set[int | None] = set()
        self._replaced: set[int | None] = set()
        asked = {cell.labels: cell for cell in self._placement.cells}
        for labels, tiles in self._tiles.items():
            for runs in _latest(tiles):
                if labels in asked and asked[labels].changes:
                    self._replaced.add(runs.file)
                elif labels not in asked or not np.isin(runs.seeds, self._request.seeds).all():
                    self._others.add(runs.file)
        self._tiles.clear()

    def _whole(self, finished: bool) -> Manifest:
        """The folder's manifest. Until this call has `finished`, changed cells are as they were."""
        counted = [x.labels for x in self._placement.cells if finished or not x.changes]
        current, stored = self._curves.so_far().manifest.only(counted), self._folder.manifest
        current.seeds = manifests.ranges(self._placement.all_seeds)
        if stored and not finished:
            current.envs = {label: stored.envs.get(label, x) for label, x in current.envs.items()}
            current.agents = {
                label: stored.agents.get(label, x) for label, x in current.agents.items()
            }
        whole, outdated = (
            stored.updated(current) if stored else current,
            self._outdated if finished else {},
        )
        whole.cells = [
            dataclasses.replace(x, outdated=x.outdated or x.labels in outdated) for x in whole.cells
        ]
        return whole

    def save(self, piece: Piece) -> None:
        """Store the piece's runs in a checkpoint, with others, when that is due."""
        waited, period = time.monotonic() - self._saved_at, self._request.checkpoint_seconds
        if piece.state is not None:
            self._unsaved[piece.task] = piece
            self._unsaved_bytes += size_of(piece.state)
            if not self._is_last(piece):  # a state in mid-run comes only once a period has passed
                period = min(period, 1)
        if waited >= period or self._unsaved_bytes > _UNSAVED_BYTES:
            self._flush()

    def _is_last(self, piece: Piece) -> bool:
        return piece.runs.done == self._request.num_episodes

    def _flush(self) -> None:
        checkpoints = self._folder.checkpoints
        # Finished tiles get a separate file, so that files of superseded states can be removed.
        for last in True, False:
            if pieces := [x for x in self._unsaved.values() if self._is_last(x) == last]:
                number = checkpoints.write([self._tile(piece) for piece in pieces])
                for task in (piece.task for piece in pieces):
                    self._file_of[task.cell][self._curves.results.rows(task.seeds)] = number
                    del self._unsaved[task]
                checkpoints.keep_only(self._others | self._replaced | self._files_in_use())
        self._unsaved_bytes, self._saved_at = 0, time.monotonic()

    def _files_in_use(self) -> set[int]:
        return set(np.unique(list(self._file_of.values())).tolist())

    def _tile(self, piece: Piece) -> Runs:
        """All that a piece's runs have recorded, with their state."""
        task, entry = piece.task, self._curves.entries[piece.runs.labels]
        variables = Variables(task.program.outline.variables, {})
        runs = self._curves.results.get(entry.labels, task.seeds, piece.runs.done, variables)
        entry.merge_provenance()
        runs.finals, runs.state = piece.runs.finals, lambda: piece.state or []
        runs.fault, runs.computed_with = entry.fault, entry.computed_with
        runs.release = jaxopt_rl.__version__
        runs.stamp = fingerprints.tile_stamp(task.cell, entry, self._request, runs)
        return runs

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):  # the first error says more
                self._flush()
            raise

    def finish(self) -> Results:
        """Store the results, and drop the checkpoints that they outdate."""
        extendable = self._request.num_episodes < self._request.budget
        if extendable:
            self._flush()
        results = self._curves.so_far()
        changed = {cell.labels for cell in self._placement.cells if cell.changes}
        with self.saving_on_failure():
            self._folder.commit(results, self._whole(finished=True), changed)
        self._folder.checkpoints.keep_only(
            self._others | (self._files_in_use() if extendable else set())
        )
        return results


def _latest(tiles: list[Runs]) -> Iterator[Runs]:
    """Of a cell's tiles, given latest first, those that hold the latest copy of some run."""
    seen: dict[str, set[int]] = {}
    for runs in tiles:
        seeds, known = runs.seeds.tolist(), seen.setdefault(runs.stamp, set())
        if not known.issuperset(seeds):
            yield runs
        known.update(seeds)


def _state_reader(cell: Cell, runs: Runs) -> Callable[[np.ndarray], Leaves]:
    """A function from seeds to their stored state. Arrays that later releases added are 0."""
    shapes, held = cell.program(runs.seeds[0]).process.state, replays.stored_leaves(cell, runs)
    read, among, order = runs.state, runs.seeds, np.argsort(runs.seeds)

    def state(seeds: np.ndarray) -> Leaves:
        stored, rows = iter(read()), manifests.locate(seeds, among, order)
        return [
            next(stored)[rows] if had else np.zeros((len(rows), *x.shape), x.dtype)
            for x, had in zip(shapes, held, strict=True)
        ]

    return state
