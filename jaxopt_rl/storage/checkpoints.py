"""Checkpoints: numbered files of tiles, in which a later copy of a run replaces an earlier one.

Many tiles share a file, since one file for each would cost more than computing a small one.
docs/formats.md describes the bytes.
"""

import collections
import contextlib
import dataclasses
import functools
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np

from jaxopt_rl.core.digests import digest
from jaxopt_rl.storage import disk
from jaxopt_rl.storage.manifests import (
    EVERY_SEED,
    FIELDS,
    FORMAT_VERSION,
    OPAQUE,
    Entry,
    Fault,
    Labels,
    Manifest,
    Provenance,
    check_version,
)
from jaxopt_rl.storage.results import Runs

_NAME = re.compile(rf"(\d{{8}})\.ckpt({re.escape(disk.DRAFT)})?", re.ASCII)
_OPENING = b"\x82\xaeformat_version"  # of every checkpoint
_ARRAY = 1  # MessagePack's extension type, as flax numbers it


class Key(NamedTuple):
    """What the runs of a tile are of."""

    mdps: dict[str, str | None]  # the digests of their MDPs, as in the environment's version
    fields: str  # a digest of the agent's, and of the settings that all cells share
    trace: str

    @classmethod
    def of(cls, manifest: Manifest, entry: Entry, seeds: np.ndarray, trace: str) -> "Key":
        env, agent = manifest.envs[entry.env], manifest.agents[entry.agent]
        cases = map(str, seeds.tolist()) if env.per_seed else [EVERY_SEED]
        shared = np.array(manifest.records), manifest.precision, manifest.generator
        fields = digest([agent.version.digests[FIELDS], *shared])
        return cls({x: env.version.digests.get(x) for x in cases}, fields, trace)

    def fits(self, manifest: Manifest, labels: Labels, seeds: np.ndarray) -> bool:
        """Whether it is the key of the manifest's cell, as far as that knows these seeds."""
        entry = manifest.entries.get(labels)
        if entry is None or self.trace == OPAQUE or self.trace not in entry.traces:
            return False
        now = self.of(manifest, entry, seeds, self.trace)
        same_mdps = all(x in (None, self.mdps.get(case)) for case, x in now.mdps.items())
        return same_mdps and self.fields == now.fields


@dataclasses.dataclass
class Tile(Runs):
    """Runs as a checkpoint holds them."""

    key: Key
    engine: str
    tile_size: int | None
    fault: Fault | None
    computed_with: list[Provenance]
    state: Callable[[], list[np.ndarray]]  # read lazily, since states are large


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        array = value.shape, value.dtype.name, value.tobytes()
        return msgpack.ExtType(_ARRAY, msgpack.packb(array))
    return value() if callable(value) else vars(value)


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
        self._index: list[tuple[Labels, Key, np.ndarray, Path]] = []  # the latest tile first
        self._earlier: set[Path] = set()  # files of an earlier format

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

    def read(self) -> Iterator[Tile]:
        """Every tile, the latest first."""
        for path, content in self.contents():
            if content is None:
                warnings.warn(
                    f"The checkpoint {path} is truncated or damaged. What only it held is "
                    "computed again; all other work is kept.",
                    stacklevel=2,
                )
            elif content["format_version"] < FORMAT_VERSION:
                self._earlier.add(path)
            else:
                yield from (self._tile(path, *x) for x in enumerate(content["tiles"]))

    def _tile(self, path: Path, place: int, stored: dict[str, Any]) -> Tile:
        stored["state"] = functools.partial(self._state, path, place)
        tile = Tile(**stored)
        tile.labels, tile.key = tuple(stored["labels"]), Key(*stored["key"])
        tile.fault = stored["fault"] and Fault(**stored["fault"])
        tile.computed_with = [Provenance(**x) for x in stored["computed_with"]]
        self._index.append((tile.labels, tile.key, tile.seeds, path))
        return tile

    def _state(self, path: Path, place: int) -> list[Any]:
        with self._lock:
            content = self._cached(path)
        if content is None:
            raise OSError(f"{path} changed while the sweep ran. Run the same command again.")
        return content["tiles"][place]["state"]

    def write(self, tiles: list[Tile], guard: disk.Guard) -> None:
        """Store tiles in a new file, and remove the files that they supersede."""
        data = msgpack.packb({"format_version": FORMAT_VERSION, "tiles": tiles}, default=_encode)
        number = max((int(path.name[:8]) + 1 for path in self.files()), default=0)
        path = self._folder / f"{number:08d}.ckpt"
        disk.write(path, guard, data, disk.checksum(data))
        self._index[:0] = [(x.labels, x.key, x.seeds, path) for x in tiles]
        self._prune()

    def discard(self, spent: Callable[[Labels, Key, np.ndarray], bool]) -> None:
        """Drop the tiles that are `spent`, and all of an earlier format."""
        self._index = [x for x in self._index if not spent(*x[:3])]
        self._earlier.clear()
        self._prune()

    def _prune(self) -> None:
        """Keep the files that hold the latest copy of some run."""
        alike, kept = collections.defaultdict(list), set(self._earlier)
        for labels, key, seeds, path in self._index:
            alike[labels, key.fields, key.trace].append((seeds, path))
        for tiles in alike.values():
            seeds, paths = zip(*tiles, strict=True)
            _, latest = np.unique(np.concatenate(seeds), return_index=True)
            holders = np.searchsorted(np.cumsum([*map(len, seeds)]), latest, "right")
            kept.update(paths[k] for k in np.unique(holders))
        self._index = [x for x in self._index if x[3] in kept]
        for path in self.files():
            if path not in kept and _is_ours(path):
                path.unlink()
        with contextlib.suppress(OSError):  # raised if the folder is not empty
            self._folder.rmdir()
