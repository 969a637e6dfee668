"""A sweep's folder: one writer at a time, who removes only what it can tell is ours."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxopt_rl.storage import disk, joining, manifests, results
from jaxopt_rl.storage.checkpoints import Checkpoints
from jaxopt_rl.storage.joining import RESULTS, SETTINGS
from jaxopt_rl.storage.manifests import Damaged, Entry, Labels, Manifest
from jaxopt_rl.storage.results import Results

_WAY_OUT = "Choose another folder, or discard what is stored with --overwrite (overwrite=True)."
_REFRESH = (
    "To compute just the changed cells again and keep the rest, pass --refresh (refresh=True). "
    "Or choose another folder, or discard all that is stored with --overwrite (overwrite=True)."
)


class Folder:
    """One shard's folder, which is the root itself if there is only one shard.

    Attributes:
        manifest: of all the work here, finished or not.
        results: of the finished runs. A cell changes only when this file is replaced.
    """

    def __init__(self, root: Path, shard: tuple[int, int], overwrite: bool = False) -> None:
        if root.exists() and not root.is_dir():
            raise ValueError(f"{root} is a file, but results go into a folder.")
        self.root, self.shard, self.path = root, shard, joining.shard_folder(root, shard)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.manifest: Manifest | None = None
        self.results: Results | None = None
        self._finished: dict[Labels, Entry] = {}
        self._overwrite, self._seen, self._damage = overwrite, self._times(), ""
        if not overwrite:
            self._read()

    def _times(self) -> list[int]:
        paths = self.path / SETTINGS, self.path / RESULTS
        return [path.stat().st_mtime_ns if path.exists() else 0 for path in paths]

    def _read(self) -> None:
        try:
            self.results = results.read_unchanged(self.path / RESULTS)
        except FileNotFoundError:
            pass
        except Damaged as error:
            self._damage = f"{error} What only it held is computed again."
        except ValueError as error:
            raise ValueError(f"{error} {_WAY_OUT}") from None
        try:
            self.manifest = _parse(self.path / SETTINGS)
        except FileNotFoundError:
            pass
        except ValueError as error:
            spare = isinstance(error, Damaged) and self.results is not None
            advice = f"Remove it to go on from {RESULTS}, which holds a copy. " if spare else ""
            raise ValueError(f"{error} {advice}{_WAY_OUT}") from None
        if self.results:
            self.manifest = _overlaid(self.manifest, self.results.manifest)
            self._finished = self.results.manifest.entries

    def siblings(self) -> Iterator[Manifest]:
        """The manifests of the other shards."""
        for shard in joining.shards_in(self.root):
            if shard != self.shard and shard[1] == self.shard[1]:
                with contextlib.suppress(ValueError, OSError):  # that shard's sweep will report it
                    yield _parse(joining.shard_folder(self.root, shard) / SETTINGS)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        self._settle_layout()
        with disk.locked(self.path):
            if self._overwrite:
                self.clear()
            elif self._times() != self._seen:
                raise ValueError(f"Another sweep has just written to {self.path}. Run this again.")
            elif self._damage:
                disk.set_aside(self.path / RESULTS, self._damage)
            if self.manifest is None:
                self.checkpoints.keep_only()
            yield

    def refuse(self, changes: Iterable[str], refreshable: bool = False) -> None:
        if listed := "".join(f"\n  - {change}" for change in dict.fromkeys(changes)):
            way_out = _REFRESH if refreshable else _WAY_OUT
            raise ValueError(f"{self.path} holds a different sweep:{listed}\n{way_out}")

    def finished(self, labels: Labels) -> Entry | None:
        """A cell's entry in the results."""
        return self._finished.get(labels)

    def write_manifest(self, manifest: Manifest) -> None:
        if manifest != self.manifest or not (self.path / SETTINGS).exists():
            disk.write(self.path / SETTINGS, manifest.to_json(indent=1).encode())
        self.manifest = manifest

    def commit(self, new: Results, whole: Manifest, replaced: set[Labels]) -> None:
        """Store finished runs beside the others. One rename swaps the `replaced` cells for new."""
        old, kept = self.results, [x for x in self._finished if x not in replaced]
        stored = {*kept, *new.manifest.entries}
        manifest = whole.only(x for x in whole.entries if x in stored)
        earlier = [old.listing(kept)] if old and kept else []
        if manifest != new.manifest or not all(np.isin(x.seeds, new.seeds).all() for x in earlier):
            new = joining.join([new, *earlier], manifest)
        same = old and old.manifest == new.manifest and np.array_equal(old.played, new.played)
        if replaced or not same:
            results.write(self.path / RESULTS, new.dataset())
        self.write_manifest(whole)

    def meet(self, this_shard: Results, meanwhile: Callable[[], None]) -> Results:
        """Wait, however long it takes, for all shards of this call, and join them."""
        asked = this_shard.manifest
        parts = [self._wait_for(index, asked, meanwhile) for index in range(self.shard[1])]
        whole = joining.joined_manifest([x.manifest for x in parts]).only(asked.entries)
        whole.seeds, whole.envs, whole.agents = asked.seeds, asked.envs, asked.agents
        return joining.join(parts, whole)

    def _wait_for(self, index: int, asked: Manifest, meanwhile: Callable[[], None]) -> Results:
        path = joining.shard_folder(self.root, (index, self.shard[1])) / RESULTS
        last_read = None  # a file of an earlier sweep is not read again
        while True:
            with contextlib.suppress(FileNotFoundError, ValueError):
                if (written := path.stat().st_mtime_ns) != last_read:
                    part, last_read = results.read_unchanged(path), written
                    if _progress(part.manifest.only(asked.entries)) == _progress(asked):
                        return part
            meanwhile()
            time.sleep(0.5)

    def clear(self) -> None:
        # The settings go last: until then, whatever is left still matches them.
        self._remove(RESULTS, results.read)
        self.checkpoints.keep_only()
        self._remove(SETTINGS, _parse)

    def _remove(self, name: str, read: Callable[[Path], object]) -> None:
        try:
            read(self.path / name)
            (self.path / name).unlink()
        except FileNotFoundError:
            pass
        except ValueError as error:
            disk.set_aside(self.path / name, str(error))

    def _settle_layout(self) -> None:
        """Refuse, or discard, work that was split into another number of shards."""
        unsharded = any((self.root / name).exists() for name in (SETTINGS, RESULTS))
        whole = [(0, 1)] if unsharded else []
        for shard in [*whole, *joining.shards_in(self.root)]:
            if shard[1] == self.shard[1]:
                continue
            if not self._overwrite:
                raise ValueError(
                    f"{self.root} holds a sweep in {shard[1]} shard(s), not {self.shard[1]}. "
                    + _WAY_OUT
                )
            other = Folder(self.root, shard, overwrite=True)
            # The other new shards may be clearing it at this moment.
            with disk.locked(other.path, patience=5 if self.shard[1] > 1 else 0):
                other.clear()
            if other.path != self.root:
                with contextlib.suppress(OSError):  # raised if other files are in the folder
                    (other.path / ".lock").unlink(missing_ok=True)
                    other.path.rmdir()


def _parse(path: Path) -> Manifest:
    return manifests.parse(path.read_bytes(), path)


def _overlaid(begun: Manifest | None, finished: Manifest) -> Manifest:
    """Merge the manifests of sweep.json and of the results.

    For each cell the results' entry counts, unless a later call has begun to extend that cell.
    """
    if begun is None or next(finished.differences(begun), None):
        return finished
    entries = begun.entries
    for cell in finished.cells:
        later = entries.get(cell.labels)
        if later and _continues(later, cell):
            # Earlier formats lack these fields, and after a crash sweep.json may be stale.
            later.variables = later.variables or cell.variables
            later.fault = later.fault or cell.fault
            later.per_seed |= cell.per_seed
            later.outdated |= cell.outdated
        else:
            entries[cell.labels] = cell
    envs, agents = begun.envs | finished.envs, begun.agents | finished.agents
    return dataclasses.replace(begun, envs=envs, agents=agents, cells=list(entries.values()))


def _continues(later: Entry, earlier: Entry) -> bool:
    new, old = later.fingerprint, earlier.fingerprint
    same_mdp = later.seeds != earlier.seeds or new.mdp == old.mdp  # the digest is over the seeds
    return later.stamp == earlier.stamp and new.agent == old.agent and same_mdp


def _progress(manifest: Manifest) -> list[object]:
    return [
        (x.fingerprint.mdp, x.fingerprint.agent, x.fingerprint.measure, x.seeds, x.num_episodes)
        for x in manifest.cells
    ]
