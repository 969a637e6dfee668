"""The results of one call: taking up what is stored, filling in the rest, and saving it."""

import contextlib
import time
from collections.abc import Callable, Iterator

import numpy as np

from jaxopt_rl.engines.cache import versions
from jaxopt_rl.engines.contract import Leaves, size_of
from jaxopt_rl.storage.checkpoints import Key, Tile
from jaxopt_rl.storage.folders import Folder
from jaxopt_rl.storage.manifests import Manifest, Provenance
from jaxopt_rl.storage.results import Results, Runs
from jaxopt_rl.sweeps.cells import Cell
from jaxopt_rl.sweeps.execution import Piece, Task
from jaxopt_rl.sweeps.placement import Placement
from jaxopt_rl.sweeps.request import Request

_UNSAVED_BYTES = 2**28


def find_stored(request: Request, cells: list[Cell], now: Manifest, folder: Folder) -> None:
    """Give each cell the stored runs that have its key, and are complete or can go on."""
    by_labels = {cell.labels: cell for cell in cells}
    for cell in cells:
        if cell.kept and folder.results:
            cell.begun = cell.kept.engine, cell.kept.tile_size
            cell.stored = list(folder.results.runs(cell.kept))
    for tile in [] if request.overwrite else folder.checkpoints.read():
        if tile.key.fits(now, tile.labels, tile.seeds) and not request.other_engine(tile):
            cell = by_labels[tile.labels]
            cell.begun = cell.begun or (tile.engine, tile.tile_size)
            if cell.begun == (tile.engine, tile.tile_size):
                cell.stored.append(tile)
    for cell in cells:
        cell.stored = sorted((x for x in cell.stored if _serves(x, request)), key=lambda x: -x.done)


def _serves(runs: Runs, request: Request) -> bool:
    recorded = np.isin(request.episodes[request.episodes <= runs.done], runs.episodes).all()
    complete = runs.done == request.num_episodes and bool(runs.finals or not request.final)
    can_go_on = isinstance(runs, Tile) and runs.done < request.num_episodes
    return bool(recorded) and (complete or can_go_on)


def resume(placement: Placement, folder: Folder | None) -> tuple[Results, list[Task]]:
    """The call's results as far as they are stored, and the tasks that complete them."""
    manifest, request, tasks = placement.manifest, placement.request, []
    results = Results.empty(manifest, placement.shard_seeds, request.episodes)
    for env in {cell.labels[0] for cell in placement.cells if cell.kept}:
        results.take_values(folder.results, env)  # type: ignore[union-attr,arg-type]
    for cell, seeds in placement.seeds.items():
        entry, values = manifest.entries[cell.labels], results.values_of(cell.labels[0])
        # Solved now, before a GPU can fail.
        if len(unknown := seeds[np.isnan(values[results.rows(seeds)]).any(-1)]):
            values[results.rows(unknown) if cell.env.per_seed else ...] = cell.env.values(unknown)
        for runs in cell.stored:
            missing = seeds[results.played_by(cell.labels, seeds) == 0]
            taken = runs.only(np.isin(runs.seeds, missing))
            results.put(taken)
            if isinstance(runs, Tile) and len(taken.seeds):
                entry.note(runs.computed_with, runs.fault)
                if runs.done < request.num_episodes:
                    tasks.append(Task(cell, taken.seeds, runs.done, _state_reader(runs)))
        cell.stored.clear()
        missing = seeds[results.played_by(cell.labels, seeds) == 0]
        tasks += [Task(cell, x) for x in cell.env.kinds(missing).values()]
        if cell in placement.busy or not cell.begun:
            cell.begun = placement.engine(cell).name, placement.engine(cell).identity
        entry.engine, entry.tile_size = cell.begun
    return results, tasks


def _state_reader(tile: Tile) -> Callable[[np.ndarray], Leaves]:
    """A function from some of a tile's seeds to their stored state."""
    read, among, order = tile.state, tile.seeds, np.argsort(tile.seeds)
    return lambda seeds: [x[order[np.searchsorted(among, seeds, sorter=order)]] for x in read()]


def record(results: Results, piece: Piece) -> None:
    entry = results.manifest.entries[piece.runs.labels]
    results.put(piece.runs)
    entry.note([Provenance(entry.engine, piece.device, versions())], piece.fault)


class Checkpointer:
    """Saves the runs of a call to its folder while they are played."""

    def __init__(self, folder: Folder, request: Request, results: Results) -> None:
        self._folder, self._request, self._results = folder, request, results
        self._unsaved: dict[Task, Piece] = {}
        self._unsaved_bytes, self._saved_at = 0, time.monotonic()

    def save(self, piece: Piece) -> None:
        """Store the piece's runs in a checkpoint, with others, when that is due."""
        waited, period = time.monotonic() - self._saved_at, self._request.checkpoint_seconds
        if piece.state is not None:
            self._unsaved[piece.task] = piece
            self._unsaved_bytes += size_of(piece.state)
            if not self._is_last(piece):  # a state in mid-run comes only once a period has passed
                period = min(period, 1)
        if waited >= period or self._unsaved_bytes > _UNSAVED_BYTES:
            self.flush()

    def _is_last(self, piece: Piece) -> bool:
        return piece.runs.done == self._request.num_episodes

    def flush(self) -> None:
        # Finished tiles get a separate file, so that files of superseded states can be removed.
        # It comes second, since an unfinished piece may hold an earlier state of the same runs.
        for last in False, True:
            if pieces := [x for x in self._unsaved.values() if self._is_last(x) == last]:
                self._folder.save([self._tile(piece) for piece in pieces])
                for piece in pieces:
                    del self._unsaved[piece.task]
        self._unsaved_bytes, self._saved_at = 0, time.monotonic()

    def _tile(self, piece: Piece) -> Tile:
        """All that a piece's runs have recorded, with their state."""
        task, manifest = piece.task, self._results.manifest
        entry = manifest.entries[task.cell.labels]
        runs = self._results.get(entry, task.seeds, piece.runs.done)
        runs.finals = piece.runs.finals
        return Tile(
            **vars(runs),
            key=Key.of(manifest, entry, task.seeds, task.program.outline.digest),
            engine=entry.engine,
            tile_size=entry.tile_size,
            fault=entry.fault,
            computed_with=entry.computed_with,
            state=lambda: piece.state or [],
        )

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):  # the first error says more
                self.flush()
            raise
