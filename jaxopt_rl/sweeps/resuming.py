"""The results of one call: taking up what is stored, and saving the rest as it is played."""

import contextlib
import time
from collections.abc import Callable

import numpy as np

from jaxopt_rl.engines.contract import Leaves, size_of
from jaxopt_rl.engines.workers import Chunk
from jaxopt_rl.storage.checkpoints import Tile
from jaxopt_rl.storage.folders import Folder
from jaxopt_rl.storage.manifests import OPAQUE, Entry, Manifest
from jaxopt_rl.storage.results import Results, Runs
from jaxopt_rl.sweeps.cells import Cell
from jaxopt_rl.sweeps.execution import Chunks, Task
from jaxopt_rl.sweeps.placement import Placement
from jaxopt_rl.sweeps.request import Request

_UNSAVED_BYTES = 2**28


def find_stored(request: Request, cells: list[Cell], now: Manifest, folder: Folder) -> None:
    """Give each cell the stored runs that have its key, and are complete or can go on."""
    by_labels, whole = {cell.labels: cell for cell in cells}, now
    if finished := folder.results:
        for labels in by_labels.keys() & finished.manifest.entries.keys():
            cell, entry = by_labels[labels], finished.manifest.entries[labels]
            if cell.changes:
                cell.owed = finished.seeds[finished.played[finished.place(labels)] > 0].tolist()
            else:
                _follows(now.entries[labels], entry)
                cell.stored = list(finished.runs(entry))
        finished.manifest = finished.manifest.without({x.labels for x in cells if x.changes})
        whole = finished.manifest.without(by_labels).updated(now)
    for tile in [] if request.overwrite else folder.checkpoints.read(whole):
        usable = OPAQUE not in tile.entry.traces and not request.other_engine(tile.entry)
        if usable and tile.labels in by_labels and _follows(now.entries[tile.labels], tile.entry):
            by_labels[tile.labels].stored.append(tile)
    for cell in cells:
        cell.stored = sorted((x for x in cell.stored if _serves(x, request)), key=lambda x: -x.done)


def _follows(new: Entry, stored: Entry) -> bool:
    """Take on the engine and the history of stored runs, unless others have another engine."""
    if new.engine and (new.engine, new.tile_size) != (stored.engine, stored.tile_size):
        return False
    new.engine, new.tile_size = stored.engine, stored.tile_size
    new.note(stored.computed_with, stored.fault)
    return True


def _serves(runs: Runs, request: Request) -> bool:
    recorded = np.isin(request.episodes[request.episodes <= runs.done], runs.episodes).all()
    complete = runs.done == request.num_episodes and bool(runs.finals or not request.final)
    can_go_on = isinstance(runs, Tile) and runs.done < request.num_episodes
    return bool(recorded) and (complete or can_go_on)


def resume(placement: Placement, folder: Folder | None) -> tuple[Results, list[Task]]:
    """The call's results as far as they are stored, and the tasks that complete them."""
    manifest, request, tasks = placement.manifest, placement.request, []
    results = Results.empty(manifest, placement.shard_seeds, request.episodes)
    if folder and folder.results:
        results.take_values(folder.results)
    for cell, seeds in placement.seeds.items():
        entry, values = manifest.entries[cell.labels], results.values_of(cell.labels[0])
        # Solved now, before a GPU can fail.
        if len(unknown := seeds[np.isnan(values[results.rows(seeds)]).any(-1)]):
            values[results.rows(unknown) if cell.env.per_seed else ...] = cell.env.values(unknown)
        for runs in cell.stored:
            missing = seeds[results.played_by(cell.labels, seeds) == 0]
            taken = runs.only(np.isin(runs.seeds, missing))
            results.put(taken)
            if isinstance(runs, Tile) and len(taken.seeds) and runs.done < request.num_episodes:
                tasks.append(Task(cell, taken.seeds, runs.done, _state_reader(runs)))
        cell.stored.clear()
        missing = seeds[results.played_by(cell.labels, seeds) == 0]
        tasks += [Task(cell, x) for x in cell.env.kinds(missing).values()]
        if cell in placement.busy or not entry.engine:
            engine = placement.engine(cell)
            entry.engine, entry.tile_size = engine.name, engine.identity
    return results, tasks


def _state_reader(tile: Tile) -> Callable[[np.ndarray], Leaves]:
    """A function from some of a tile's seeds to their stored state."""
    read, among, order = tile.state, tile.seeds, np.argsort(tile.seeds)
    return lambda seeds: [x[order[np.searchsorted(among, seeds, sorter=order)]] for x in read()]


def store(chunks: Chunks, results: Results, request: Request, folder: Folder) -> None:
    """Save checkpoints while the chunks are played, or when anything stops them. Then commit."""
    unsaved: dict[Task, Chunk] = {}
    size, saved_at = 0, time.monotonic()

    def flush() -> None:
        # Finished tiles get a separate file, so that files of superseded states can be removed.
        # It comes second, since an unfinished chunk may hold an earlier state of the same runs.
        for last in False, True:
            if due := [x for x in unsaved.values() if (x.done == request.num_episodes) == last]:
                folder.save(results.manifest, [(_so_far(results, x), x.state) for x in due])
                for chunk in due:
                    del unsaved[chunk.part]

    try:
        with contextlib.closing(chunks):
            for chunk in chunks:
                period = request.checkpoint_seconds
                if chunk.state is not None:
                    unsaved[chunk.part], size = chunk, size + size_of(chunk.state)
                    # A state in mid-run comes only once a period has passed.
                    period = period if chunk.done == request.num_episodes else min(period, 1)
                if time.monotonic() - saved_at >= period or size > _UNSAVED_BYTES:
                    flush()
                    size, saved_at = 0, time.monotonic()
        if request.num_episodes < request.budget:  # a later call may go on from these states
            flush()
        folder.commit(results, request.refresh)
    except BaseException:
        with contextlib.suppress(OSError):  # the first error says more
            flush()
        raise


def _so_far(results: Results, chunk: Chunk) -> Runs:
    """All that a chunk's runs had recorded by its end."""
    task = chunk.part
    runs = results.get(results.manifest.entries[task.cell.labels], task.seeds, chunk.done)
    runs.finals = runs.finals if chunk.finals else {}
    return runs
