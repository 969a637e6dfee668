"""A sweep's folder: one writer at a time, who removes only what it can tell is ours."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import xarray as xr

from jaxopt_rl.storage import disk, manifests, results
from jaxopt_rl.storage.checkpoints import Checkpoints
from jaxopt_rl.storage.manifests import Damaged, Manifest
from jaxopt_rl.storage.results import RESULTS, SETTINGS

_WAY_OUT = "Choose another folder, or discard what is stored with --overwrite (overwrite=True)."


class Folder:
    """That of one shard, which is the root itself if there is only one."""

    def __init__(self, root: Path, shard: tuple[int, int]) -> None:
        if root.exists() and not root.is_dir():
            raise ValueError(f"{root} is a file, but results go into a folder.")
        self.root, self.shard, self.path = root, shard, results.shard_folder(root, shard)
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @contextlib.contextmanager
    def claimed(self, overwrite: bool) -> Iterator[None]:
        self._settle_layout(overwrite)
        with disk.locked(self.path):
            if overwrite:
                self.clear()
            yield

    def manifest(self) -> Manifest | None:
        """Of the work that is stored here."""
        try:
            if (self.path / SETTINGS).exists():
                return manifests.parse((self.path / SETTINGS).read_bytes(), self.path / SETTINGS)
        except ValueError as error:
            spare = isinstance(error, Damaged) and (self.path / RESULTS).exists()
            advice = f"Remove it to go on from {RESULTS}, which holds a copy. " * spare
            raise ValueError(f"{error} {advice}{_WAY_OUT}") from None
        with contextlib.suppress(FileNotFoundError, Damaged):
            return self._read_results()[1]
        return None

    def siblings(self) -> Iterator[Manifest]:
        """The manifests of the other shards."""
        for shard in results.shards_in(self.root):
            if shard != self.shard and shard[1] == self.shard[1]:
                with contextlib.suppress(ValueError, OSError):  # their own runs will say so
                    yield from filter(None, [Folder(self.root, shard).manifest()])

    def refuse(self, changes: Iterable[str]) -> None:
        if listed := "".join(f"\n  - {change}" for change in changes):
            raise ValueError(f"{self.path} holds a different sweep:{listed}\n{_WAY_OUT}")

    def finished(self) -> tuple[xr.Dataset, Manifest] | None:
        """The stored results, if they are whole."""
        try:
            return self._read_results()
        except FileNotFoundError:
            return None
        except Damaged as error:
            disk.set_aside(self.path / RESULTS, f"{error} What only it held is computed again.")
            return None

    def _read_results(self) -> tuple[xr.Dataset, Manifest]:
        try:
            return results.read_own(self.path / RESULTS)
        except ValueError as error:
            raise (
                error if isinstance(error, Damaged) else ValueError(f"{error} {_WAY_OUT}")
            ) from None

    def write_manifest(self, manifest: Manifest) -> None:
        disk.write(self.path / SETTINGS, json.dumps(manifest, indent=1).encode())

    def write_results(self, data: xr.Dataset) -> None:
        results.write(self.path / RESULTS, data)

    def meet(self, own: Manifest, meanwhile: Callable[[], None]) -> xr.Dataset:
        """Wait, however long it takes, for all shards of this sweep, and merge them."""
        parts: list[tuple[xr.Dataset, Manifest]] = []
        seen = None  # a file of an earlier sweep is not read again
        while len(parts) < self.shard[1]:
            path = results.shard_folder(self.root, (len(parts), self.shard[1])) / RESULTS
            with contextlib.suppress(FileNotFoundError, ValueError):
                if seen != (seen := (path, path.stat().st_mtime_ns)):
                    data, manifest = results.read_own(path)
                    if not results.disagreement(own, manifest):
                        parts.append((data, manifest))
                        continue
            meanwhile()
            time.sleep(0.5)
        return results.merge(*zip(*parts, strict=True))

    def clear(self) -> None:
        # The settings go last: until then, whatever is left still matches them.
        self._remove(RESULTS, results.read)
        self.checkpoints.keep_only()
        self._remove(SETTINGS, lambda path: manifests.parse(path.read_bytes(), path))

    def _remove(self, name: str, read: Callable[[Path], object]) -> None:
        try:
            read(self.path / name)
            (self.path / name).unlink()
        except FileNotFoundError:
            pass
        except ValueError as error:
            disk.set_aside(self.path / name, str(error))

    def _settle_layout(self, overwrite: bool) -> None:
        """Refuse, or discard, work that was split into another number of shards."""
        whole = [(0, 1)] * any((self.root / name).exists() for name in (SETTINGS, RESULTS))
        for shard in [*whole, *results.shards_in(self.root)]:
            if shard[1] == self.shard[1]:
                continue
            if not overwrite:
                raise ValueError(
                    f"{self.root} holds a sweep in {shard[1]} shard(s), not {self.shard[1]}. "
                    + _WAY_OUT
                )
            other = Folder(self.root, shard)
            # The other new shards may be clearing it at this moment.
            with disk.locked(other.path, patience=5 * (self.shard[1] > 1)):
                other.clear()
            if other.path != self.root:
                with contextlib.suppress(OSError):  # unless nothing else is in it
                    (other.path / ".lock").unlink(missing_ok=True)
                    other.path.rmdir()
