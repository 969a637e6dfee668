"""A sweep's folder: one writer at a time, who removes only what it can tell is ours."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxopt_rl.storage import disk, joining, migrate
from jaxopt_rl.storage.checkpoints import Checkpoints, Key, Tile
from jaxopt_rl.storage.disk import RESULTS, SETTINGS
from jaxopt_rl.storage.loading import shard_folder, shards_in
from jaxopt_rl.storage.manifests import OPAQUE, Damaged, Labels, Manifest
from jaxopt_rl.storage.results import Results

WAY_OUT = "Choose another folder, or discard all that is stored with --overwrite (overwrite=True)."


class Folder:
    """One shard's folder, which is the root itself if there is only one shard.

    Attributes:
        results: the finished runs. They change only when their file is replaced.
    """

    def __init__(self, root: Path, shard: tuple[int, int], overwrite: bool = False) -> None:
        if root.exists() and not root.is_dir():
            raise ValueError(f"{root} is a file, but results go into a folder.")
        self.root, self.shard, self.path = root, shard, shard_folder(root, shard)
        self.checkpoints, self._overwrite = Checkpoints(self.path), overwrite
        self._seen, self._damage = (self._times(), self.checkpoints.files()), ""
        self.results: Results | None = None
        try:
            self.results = None if overwrite else migrate.read(self.path / RESULTS)
        except Damaged as error:
            self._damage = f"{error} What only it held is computed again."
        except ValueError as error:
            raise ValueError(f"{error} {WAY_OUT}") from None

    def _files(self) -> list[Path]:
        """The results of every shard."""
        return [shard_folder(self.root, (i, self.shard[1])) / RESULTS for i in range(self.shard[1])]

    def _times(self) -> list[int]:
        return [path.stat().st_mtime_ns if path.exists() else 0 for path in self._files()]

    def refuse(self, reasons: Iterable[str], way_out: str = WAY_OUT) -> None:
        if listed := "".join(f"\n  - {reason}" for reason in dict.fromkeys(reasons)):
            raise ValueError(f"{self.path} holds a different sweep:{listed}\n{way_out}")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        self._settle_layout()
        with disk.locked(self.path) as self._guard:
            (times, files), index = self._seen, self.shard[0]
            if self._overwrite:
                _clear(self.path)
            elif (self._times()[index], self.checkpoints.files()) != (times[index], files):
                raise ValueError(f"Another sweep has just written to {self.path}. Run this again.")
            elif self._damage:
                disk.set_aside(self.path / RESULTS, self._damage)
            yield

    def _settle_layout(self) -> None:
        """Refuse, or discard, work that was split into another number of shards."""
        for shard in (x for x in shards_in(self.root) if x[1] != self.shard[1]):
            if not self._overwrite:
                self.refuse([f"it is in {shard[1]} shard(s), not {self.shard[1]}"])
            # The other new shards may be clearing it at this moment.
            with disk.locked(shard_folder(self.root, shard), patience=5):
                _clear(shard_folder(self.root, shard))

    def save(self, tiles: list[Tile]) -> None:
        self.checkpoints.write(tiles, self._guard)

    def commit(self, new: Results, replaced: Collection[Labels]) -> None:
        """Store finished runs beside the others. One rename swaps the `replaced` cells for new."""
        if old := self.results:
            whole = old.manifest.updated(new.manifest, replacing=True)
            kept = dataclasses.replace(old, manifest=old.manifest.without(replaced))
            new = joining.join([new, kept], whole)
        same = old and old.manifest == new.manifest and np.array_equal(old.played, new.played)
        if replaced or not same:
            disk.write_dataset(self.path / RESULTS, self._guard, new.dataset())
            _remove_settings(self.path)
            disk.write(self.path / SETTINGS, self._guard, new.manifest.to_json(indent=1).encode())

        def spent(labels: Labels, key: Key, seeds: np.ndarray) -> bool:
            if not key.fits(new.manifest, labels, seeds):
                return labels in replaced or key.trace == OPAQUE
            known = np.isin(seeds, new.seeds).all()
            return bool(known and (new.played_by(labels, seeds) == new.manifest.budget).all())

        self._guard()
        self.checkpoints.discard(spent)

    def meet(self, asked: Manifest, seeds: np.ndarray, meanwhile: Callable[[], None]) -> Results:
        """Wait, however long it takes, until the shards hold all runs of this call."""
        parts, read_at = {}, [0] * self.shard[1]
        while True:
            times = self._times()
            for index in np.flatnonzero(np.not_equal(times, read_at)):
                with contextlib.suppress(FileNotFoundError, ValueError):  # its sweep will mend it
                    parts[index] = migrate.read(self._files()[index])
            alike = [part for part in parts.values() if part and _is_of(part.manifest, asked)]
            if times != read_at and all(_finished(alike, x, seeds, asked) for x in asked.entries):
                cells = joining.joined_manifest([asked, *(x.manifest for x in alike)]).cells
                whole = dataclasses.replace(asked, shard=(0, 1), cells=cells[: len(asked.cells)])
                return joining.join(alike, whole, seeds)
            if all(times) and np.delete(np.not_equal(times, self._seen[0]), self.shard[0]).all():
                raise ValueError(
                    "The processes were given different sweeps, or one has begun another sweep in "
                    f"{self.root}. Give all the same call, and each such call its own folder."
                )
            read_at = times
            meanwhile()
            time.sleep(0.5)


def _is_of(stored: Manifest, asked: Manifest) -> bool:
    traces = {cell.labels: set(cell.traces) for cell in stored.cells}
    same_runs = all(traces.get(cell.labels, set()) >= set(cell.traces) for cell in asked.cells)
    return same_runs and stored.records == asked.records and not stored.contradiction(asked)


def _finished(parts: list[Results], labels: Labels, seeds: np.ndarray, asked: Manifest) -> bool:
    episodes = asked.entries[labels].num_episodes
    done = (part.seeds[part.played[part.place(labels)] == episodes] for part in parts)
    return bool(np.isin(seeds, np.concatenate([[], *done])).all())


def _clear(folder: Path) -> None:
    Checkpoints(folder).discard(lambda *_: True)
    try:
        disk.read_dataset(folder / RESULTS)
        (folder / RESULTS).unlink()
    except FileNotFoundError:
        pass
    except ValueError as error:
        disk.set_aside(folder / RESULTS, str(error))
    _remove_settings(folder)


def _remove_settings(folder: Path) -> None:
    path = folder / SETTINGS
    if path.exists() and b'"format_version"' not in path.read_bytes()[:32]:
        disk.set_aside(path, f"{path} was not written by jaxopt_rl.")
    path.unlink(missing_ok=True)
