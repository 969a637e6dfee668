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
from jaxopt_rl.storage import joining, manifests
from jaxopt_rl.storage.checkpoints import Runs
from jaxopt_rl.storage.folders import Folder
from jaxopt_rl.storage.manifests import Entry, Labels, Manifest
from jaxopt_rl.storage.results import Results
from jaxopt_rl.sweeps import fingerprints, replays
from jaxopt_rl.sweeps.cells import Cell
from jaxopt_rl.sweeps.curves import Curves
from jaxopt_rl.sweeps.execution import Piece, Task
from jaxopt_rl.sweeps.placement import Layout
from jaxopt_rl.sweeps.signals import Signals

_UNSAVED_BYTES = 2**28


class Store:
    def __init__(self, folder: Folder, layout: Layout) -> None:
        self._folder, self._layout, self._request = folder, layout, layout.request
        self._tiles: dict[Labels, list[Runs]] = {}
        for runs in folder.checkpoints.read():
            self._tiles.setdefault(runs.labels, []).append(runs)
        self._unsaved: dict[Task, Piece] = {}
        self._unsaved_bytes, self._saved_at = 0, time.monotonic()

    def settle_changes(self, signals: Signals) -> list[Cell]:
        """The cells that have changed, once replays have settled any doubt. They may be refused."""
        cells = self._layout.cells
        doubted = {x: list(self._stored(x, x.kept)) for x in cells if x.needs_replay and x.kept}
        replays.confirm(self._layout, doubted, signals)
        fingerprints.refuse_changes(self._request, cells, self._folder)
        self._outdated = fingerprints.outdated(cells, self._folder.manifest)
        return [cell for cell in cells if cell.changes]

    def _stored(self, cell: Cell, entry: Entry) -> Iterator[Runs]:
        """The runs of one version of a cell."""
        for runs in self._tiles.get(cell.labels, []):
            known = np.isin(runs.seeds, manifests.seeds_of(entry.seeds)).all()
            if known and runs.stamp == fingerprints.tile_stamp(
                cell, entry, self._request, runs.seeds, runs.release
            ):
                yield runs
        if cell.kept and self._finished_entry(cell):
            yield from self._folder.finished(cell.labels)

    def _finished_entry(self, cell: Cell) -> bool:
        return bool(self._folder.results and cell.labels in self._folder.results.manifest.entries)

    def resume(self, curves: Curves) -> list[Task]:
        """Fill in what is stored, and return what is left to do."""
        self._curves, cells, tasks = curves, self._layout.cells, []
        self._checkpoint_of = {x: np.full(len(self._layout.own_seeds), -1, np.int32) for x in cells}
        finished = self._folder.results
        if finished:  # a clash of names is refused now, and not after the work
            others = finished.manifest.entries.keys() - curves.entries.keys()
            joining.variables([curves.results(), finished.listing(others)])
        # Beside an outdated cell, an optimal value may be that of another MDP.
        mixed = {x.env for x in finished.manifest.cells if x.outdated} if finished else set()
        for cell in cells:
            if (
                cell.kept
                and finished
                and self._finished_entry(cell)
                and cell.labels[0] not in mixed
            ):
                curves.know_optimal(cell, finished)
            # A checkpoint comes before equal results, since runs can go on from it.
            for runs in sorted(
                self._stored(cell, curves.entries[cell.labels]), key=lambda x: -x.done
            ):
                tasks += self._adopt(cell, runs)
        # Files that also hold runs of other cells or seeds stay. So do old versions, until the end.
        unchanged = {cell.labels for cell in cells if not cell.changes}
        asked = {cell.labels for cell in cells}
        tiles = [runs for same_cell in self._tiles.values() for runs in _latest(same_cell)]
        self._others = {
            x.file
            for x in tiles
            if x.labels not in asked
            or (x.labels in unchanged and not np.isin(x.seeds, self._request.seeds).all())
        }
        self._replaced = {x.file for x in tiles if x.labels not in unchanged}
        self._tiles.clear()
        tasks += curves.unplayed()
        self._folder.write_manifest(self._whole(finished=False))
        return tasks

    def _adopt(self, cell: Cell, runs: Runs) -> list[Task]:
        """Take those of the runs that are still missing, if they are complete or can go on."""
        request, chosen = self._request, np.isin(runs.seeds, self._curves.missing(cell))
        complete = runs.done == request.num_episodes and bool(runs.finals) == bool(
            self._layout.variables(cell)[1]
        )
        usable = complete or (runs.layout and runs.done <= request.num_episodes)
        recorded = np.isin(request.episodes[request.episodes <= runs.done], runs.episodes).all()
        if not (chosen.any() and usable and recorded) or (
            cell in self._layout.busy and not replays.fits(cell, runs)
        ):
            return []
        self._curves.adopt(cell, runs if complete else dataclasses.replace(runs, finals={}), chosen)
        if runs.file is not None:
            self._checkpoint_of[cell][self._curves.rows(runs.seeds[chosen])] = runs.file
        if complete:
            return []
        return [Task(cell, runs.seeds[chosen], runs.done, _state_reader(cell, runs))]

    def _whole(self, finished: bool) -> Manifest:
        """The folder's manifest. Until this call has `finished`, changed cells are as they were."""
        own, stored = self._curves.manifest, self._folder.manifest
        cells = [x for x in self._layout.cells if finished or not x.changes]
        own = own.only(cell.labels for cell in cells)
        own.seeds, own.cells = (
            manifests.ranges(self._layout.all_seeds),
            [dataclasses.replace(x) for x in own.cells],
        )
        for entry in own.cells:
            entry.computed_with = manifests.pooled_sources(entry.computed_with)
        if stored is None:
            return own
        for new, old in (own.envs, stored.envs), (own.agents, stored.agents):
            for label in new.keys() & old.keys():
                # Equal numbers stay as they were first written.
                settings = old[label].settings
                if not finished or settings == new[label].settings:
                    new[label] = dataclasses.replace(new[label], settings=settings)
        whole, outdated = stored.updated(own), self._outdated if finished else {}
        whole.cells = [
            dataclasses.replace(x, outdated=True) if x.labels in outdated else x
            for x in whole.cells
        ]
        return whole

    def save(self, piece: Piece) -> None:
        """Store the piece's runs in a checkpoint, with others, when that is due."""
        if piece.state is not None:
            self._unsaved[piece.task] = piece
            self._unsaved_bytes += size_of(piece.state)
        waited, period = time.monotonic() - self._saved_at, self._request.checkpoint_seconds
        # A state in mid-run comes only once a period has passed.
        overdue = piece.state is not None and piece.done < self._request.num_episodes and waited > 1
        if waited >= period or overdue or self._unsaved_bytes > _UNSAVED_BYTES:
            self._flush()

    def _flush(self) -> None:
        # Apart, so that finished tiles do not keep the outdated states of others on the disk.
        for finished in True, False:
            pieces = [
                x
                for x in self._unsaved.values()
                if (x.done == self._request.num_episodes) == finished
            ]
            if pieces:
                number = self._folder.checkpoints.write([self._tile(piece) for piece in pieces])
                for task in (piece.task for piece in pieces):
                    self._checkpoint_of[task.cell][self._curves.rows(task.seeds)] = number
                    del self._unsaved[task]
                self._folder.checkpoints.keep_only(
                    self._others | self._replaced | self._own_files()
                )
        self._unsaved_bytes, self._saved_at = 0, time.monotonic()

    def _own_files(self) -> set[int]:
        return set(np.unique(list(self._checkpoint_of.values())).tolist())

    def _tile(self, piece: Piece) -> Runs:
        task, entry = piece.task, self._curves.entries[piece.task.cell.labels]
        runs = self._curves.runs(piece)
        runs.release, runs.fault, runs.state = (
            jaxopt_rl.__version__,
            entry.fault,
            lambda: piece.state or [],
        )
        runs.stamp = fingerprints.tile_stamp(
            task.cell, entry, self._request, task.seeds, runs.release
        )
        runs.computed_with = entry.computed_with = manifests.pooled_sources(entry.computed_with)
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
        results, goes_on = self._curves.results(), self._request.num_episodes < self._request.budget
        if goes_on:
            self._flush()
        whole = self._whole(finished=True)
        for axis in "envs", "agents":
            described = getattr(results.manifest, axis)
            described |= {label: getattr(whole, axis)[label] for label in described}
        with self.saving_on_failure():
            self._folder.commit(results, whole, {x.labels for x in self._layout.cells if x.changes})
        self._folder.checkpoints.keep_only(self._others | (self._own_files() if goes_on else set()))
        return results


def _latest(tiles: list[Runs]) -> Iterator[Runs]:
    """Those of a cell's tiles, the latest first, that hold a run which no later one does."""
    seen: dict[str, set[int]] = {}
    for runs in tiles:
        seeds, known = runs.seeds.tolist(), seen.setdefault(runs.stamp, set())
        if not known.issuperset(seeds):
            yield runs
        known.update(seeds)


def _state_reader(cell: Cell, runs: Runs) -> Callable[[np.ndarray], Leaves]:
    """From some of the seeds to their state, with zeros for what later releases added."""
    shapes, held = cell.program(runs.seeds[0]).process.state, replays.held(cell, runs)
    read, among, order = runs.state, runs.seeds, np.argsort(runs.seeds)

    def state(seeds: np.ndarray) -> Leaves:
        stored, rows = iter(read()), manifests.locate(seeds, among, order)
        return [
            next(stored)[rows] if had else np.zeros((len(rows), *x.shape), x.dtype)
            for x, had in zip(shapes, held, strict=True)
        ]

    return state
