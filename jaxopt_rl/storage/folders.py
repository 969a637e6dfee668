"""A sweep's folder: one writer at a time, who removes only what it can tell is ours."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxopt_rl.storage import disk, joining, migrate
from jaxopt_rl.storage.checkpoints import Checkpoints
from jaxopt_rl.storage.disk import RESULTS, SETTINGS
from jaxopt_rl.storage.loading import shard_folder, shards_in
from jaxopt_rl.storage.manifests import Damaged, Manifest
from jaxopt_rl.storage.results import Results, Runs

WAY_OUT = "Choose another folder, or discard all that is stored with --overwrite (overwrite=True)."


class Folder:
    """One shard's folder, which is the root itself if there is only one shard.

    Attributes:
        results: the finished runs. A commit keeps the cells that their manifest lists by then.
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

    def save(self, manifest: Manifest, tiles: list[tuple[Runs, Any]]) -> None:
        self.checkpoints.write(manifest, tiles, self._guard)

    def commit(self, new: Results, refresh: bool) -> None:
        """Store finished runs beside the others, by one rename."""
        asked = new.manifest.entries
        if old := self.results:
            new = joining.join([new, old], old.manifest.without(asked).updated(new.manifest))
        if not (old and old.manifest == new.manifest and np.array_equal(old.played, new.played)):
            disk.write_dataset(self.path / RESULTS, self._guard, new.dataset())
            _remove_settings(self.path)
            disk.write(self.path / SETTINGS, self._guard, new.manifest.to_json(indent=1).encode())
        self._guard()
        self.checkpoints.discard(new, asked if refresh else ())

    def meet(self, asked: Manifest, seeds: np.ndarray, meanwhile: Callable[[], None]) -> Results:
        """Wait, however long it takes, until the shards hold all runs of this call."""
        parts, read_at = {}, [0] * self.shard[1]
        while True:
            times = self._times()
            for index in np.flatnonzero(np.not_equal(times, read_at)):
                with contextlib.suppress(FileNotFoundError, ValueError):  # its sweep will mend it
                    parts[index] = migrate.read(self._files()[index])
            if times != read_at and (whole := _gathered([*parts.values()], asked, seeds)):
                return whole
            if all(times) and np.delete(np.not_equal(times, self._seen[0]), self.shard[0]).all():
                raise ValueError(
                    "The processes were given different sweeps, or one has begun another sweep in "
                    f"{self.root}. Give all the same call, and each such call its own folder."
                )
            read_at = times
            meanwhile()
            time.sleep(0.5)


def _gathered(shards: list[Results | None], asked: Manifest, seeds: np.ndarray) -> Results | None:
    """The runs of a call, if every shard has its cells and together they have all of its runs."""
    parts = [x for x in shards if x and x.manifest.alike(asked) == asked.entries.keys()]
    if len(parts) < asked.shard[1]:
        return None
    entries = joining.joined_manifest([asked, *(x.manifest for x in parts)]).entries
    manifest = dataclasses.replace(asked, shard=(0, 1), cells=[entries[x] for x in asked.entries])
    whole = joining.join(parts, manifest, seeds)
    return whole if (whole.played == asked.cells[0].num_episodes).all() else None


def _clear(folder: Path) -> None:
    Checkpoints(folder).prune()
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
