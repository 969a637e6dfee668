"""Checkpoints: numbered files of tiles, in which a later copy of a run replaces an earlier one.

Many tiles share a file, since one file for each would cost more than computing a small one.
docs/formats.md describes the bytes.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import re
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from jaxopt_rl.storage import disk
from jaxopt_rl.storage.manifests import FORMAT_VERSION, Entry, Labels, Manifest, check_version
from jaxopt_rl.storage.results import Results, Runs

_NAME = re.compile(rf"(\d{{8}})\.ckpt({re.escape(disk.DRAFT)})?", re.ASCII)
_OPENING = b"\x82\xaeformat_version"  # of every checkpoint
_ARRAY = 1  # MessagePack's extension type, as flax numbers it


@dataclasses.dataclass
class Tile(Runs):
    """Runs as a checkpoint holds them."""

    state: Callable[[], list[np.ndarray]]  # read lazily, since states are large
    entry: Entry  # of their cell, as it was when they were saved


def _encode(array: np.ndarray) -> msgpack.ExtType:
    return msgpack.ExtType(_ARRAY, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))


def _decode_array(code: int, data: bytes) -> np.ndarray:
    shape, dtype, content = msgpack.unpackb(data)
    return np.frombuffer(content, dtype).reshape(shape)


def _read(path: Path) -> dict[str, Any] | None:
    """The file's content, or None if it is damaged."""
    data = memoryview(path.read_bytes())
    if data[: len(_OPENING)] != _OPENING or disk.checksum(data[:-4]) != data[-4:]:
        return None
    content = msgpack.unpackb(data[:-4], ext_hook=_decode_array)
    check_version(content["format_version"], path)
    return content


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return _OPENING.startswith(file.read(len(_OPENING)))


class Checkpoints:
    """The checkpoints of a results folder. Files that a user keeps among them are never touched."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "checkpoints"
        self._cached, self._lock = functools.lru_cache(2)(_read), threading.Lock()
        self._index: list[tuple[Labels, np.ndarray, Path]] = []  # the latest tile first
        self._spared: dict[Path, set[Labels]] = {}  # the cells that a file has under another key

    def files(self) -> list[Path]:
        paths = sorted(self._folder.iterdir()) if self._folder.is_dir() else []
        return [path for path in paths if _NAME.fullmatch(path.name) and path.is_file()]

    def any(self) -> bool:
        return any(map(_is_ours, self.files()))

    def contents(self) -> Iterator[tuple[Path, dict[str, Any] | None]]:
        """What each file holds, the latest first."""
        for path in reversed(self.files()):
            with contextlib.suppress(FileNotFoundError):  # a writer may be at work
                if path.suffix != disk.DRAFT:
                    yield path, _read(path)

    def read(self, now: Manifest) -> Iterator[Tile]:
        """Every tile that has the key of its cell, the latest first."""
        for path, content in self.contents():
            if content is None:
                warnings.warn(
                    f"The checkpoint {path} is truncated or damaged. What only it held is "
                    "computed again; all other work is kept.",
                    stacklevel=2,
                )
            elif content["format_version"] < FORMAT_VERSION:
                self._spared[path] = set()  # until the migrated results are stored
            else:
                then = Manifest.of(json.loads(content["work"]["settings"]))
                alike = then.alike(now)
                for place, stored in enumerate(content["work"]["tiles"]):
                    stored["labels"] = labels = tuple(stored["labels"])
                    stored["state"] = functools.partial(self._state, path, place)
                    if labels in alike:
                        self._index.append((labels, stored["seeds"], path))
                        yield Tile(**stored, entry=then.entries[labels])
                    else:
                        self._spared.setdefault(path, set()).add(labels)

    def _state(self, path: Path, place: int) -> list[Any]:
        with self._lock:
            content = self._cached(path)
        if content is None:
            raise OSError(f"{path} changed while the sweep ran. Run the same command again.")
        return content["work"]["tiles"][place]["state"]

    def write(self, manifest: Manifest, tiles: list[tuple[Runs, Any]], guard: disk.Guard) -> None:
        """Store runs with their states in a new file, and remove the files that they supersede."""
        work = {"settings": manifest.to_json(), "tiles": [vars(x) | {"state": y} for x, y in tiles]}
        data = msgpack.packb({"format_version": FORMAT_VERSION, "work": work}, default=_encode)
        number = max((int(path.name[:8]) + 1 for path in self.files()), default=0)
        path = self._folder / f"{number:08d}.ckpt"
        disk.write(path, guard, data, disk.checksum(data))
        self._index[:0] = [(runs.labels, runs.seeds, path) for runs, _ in tiles]
        self.prune()

    def discard(self, stored: Results, cells: Collection[Labels]) -> None:
        """Drop the tiles whose runs are `stored` to the budget, and these cells' other keys."""
        self._index = [x for x in self._index if not stored.has_played(*x[:2])]
        self._spared = {path: x for path, x in self._spared.items() if x.difference(cells)}
        self.prune()

    def prune(self) -> None:
        """Remove our files, but for those that were read or written and are still needed."""
        by_cell, kept = collections.defaultdict(list), set(self._spared)
        for labels, seeds, path in self._index:
            by_cell[labels].append((seeds, path))
        for tiles in by_cell.values():
            seeds, paths = zip(*tiles, strict=True)
            _, latest = np.unique(np.concatenate(seeds), return_index=True)
            holders = np.searchsorted(np.cumsum([*map(len, seeds)]), latest, "right")
            kept.update(paths[k] for k in np.unique(holders))
        self._index = [x for x in self._index if x[2] in kept]
        for path in self.files():
            if path not in kept and _is_ours(path):
                path.unlink()
        with contextlib.suppress(OSError):  # raised if the folder is not empty
            self._folder.rmdir()
