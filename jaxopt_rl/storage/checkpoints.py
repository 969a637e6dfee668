"""Checkpoints: numbered files of tiles, in which a later copy of a run replaces an earlier one.

Many tiles share a file, since one file for each would cost more than computing a small one.
docs/formats.md describes the bytes.
"""

import contextlib
import functools
import re
import threading
import warnings
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from jaxopt_rl.storage import disk
from jaxopt_rl.storage.manifests import FORMAT_VERSION, RELEASE_OF, Fault, Provenance, check_version
from jaxopt_rl.storage.results import Runs

_NAME = re.compile(rf"(\d{{8}})\.ckpt({re.escape(disk.DRAFT)})?", re.ASCII)
_OPENING = b"\x82\xaeformat_version"  # of every checkpoint
_ARRAY = 1  # MessagePack's extension type, as flax numbers it
_CHUNKED = "__msgpack_chunked_array__"  # flax cut arrays of over 1 GiB into parts


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        array = value.shape, value.dtype.name, value.tobytes()
        return msgpack.ExtType(_ARRAY, msgpack.packb(array))
    return vars(value)


def _decode_array(code: int, data: bytes) -> np.ndarray:
    shape, dtype, content = msgpack.unpackb(data)
    return np.frombuffer(content, dtype).reshape(shape)


def _decode_table(table: dict[str, Any]) -> Any:
    if _CHUNKED not in table:
        return table
    return np.concatenate([*table["chunks"].values()]).reshape([*table["shape"].values()])


def _read(path: Path) -> list[dict[str, Any]] | None:
    """The file's tiles, or None if it is damaged."""
    data = memoryview(path.read_bytes())
    if data[: len(_OPENING)] != _OPENING or disk.checksum(data[:-4]) != data[-4:]:
        return None
    content = msgpack.unpackb(data[:-4], ext_hook=_decode_array, object_hook=_decode_table)
    check_version(content["format_version"], path)
    return [{"release": RELEASE_OF.get(content["format_version"])} | x for x in content["tiles"]]


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return _OPENING.startswith(file.read(len(_OPENING)))


class Checkpoints:
    """A folder of checkpoints. Files that a user keeps in it are never touched."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cached, self._lock = functools.lru_cache(2)(_read), threading.Lock()

    def _files(self) -> list[tuple[int, Path]]:
        paths = sorted(self._folder.iterdir()) if self._folder.is_dir() else []
        return [(int(x.name[:8]), x) for x in paths if _NAME.fullmatch(x.name) and x.is_file()]

    def read(self) -> Iterator[Runs]:
        """Every tile, the latest first."""
        for number, path in reversed(self._files()):
            if path.suffix == disk.DRAFT:
                continue
            if (entries := _read(path)) is None:
                warnings.warn(
                    f"The checkpoint {path} is truncated or damaged. What only it held is "
                    "computed again; all other work is kept.",
                    stacklevel=2,
                )
            for place, tile in enumerate(entries or []):
                fault = tile.get("fault")
                yield Runs(
                    (tile["env"], tile["agent"]),
                    **{key: tile[key] for key in ("seeds", "done", "episodes", "curves")},
                    finals=tile.get("finals", {}),
                    stamp=tile["stamp"],
                    release=tile["release"],
                    fault=Fault(fault["seed"], fault["episode"], fault["cause"]) if fault else None,
                    computed_with=[Provenance(**x) for x in tile.get("computed_with", [])],
                    state=functools.partial(self._state, path, place),
                    state_types=[(x.shape[1:], x.dtype) for x in tile["state"]],
                    file=number,
                )

    def _state(self, path: Path, place: int) -> list[Any]:
        with self._lock:
            entries = self._cached(path)
        if entries is None:
            raise OSError(f"{path} changed while the sweep ran. Run the same command again.")
        return entries[place]["state"]

    def write(self, tiles: list[Runs]) -> int:
        """Store tiles in a new file, and return its number."""
        kept = "stamp", "release", "seeds", "done", "episodes", "curves", "finals", "fault"
        stored = [
            {"env": x.labels[0], "agent": x.labels[1], "state": x.state()}
            | {key: getattr(x, key) for key in (*kept, "computed_with")}
            for x in tiles
        ]
        data = msgpack.packb({"format_version": FORMAT_VERSION, "tiles": stored}, default=_encode)
        number = max((number + 1 for number, _ in self._files()), default=0)
        disk.write(self._folder / f"{number:08d}.ckpt", data, disk.checksum(data))
        return number

    def keep_only(self, numbers: Container[int | None] = ()) -> None:
        for number, path in self._files():
            if (number not in numbers or path.suffix == disk.DRAFT) and _is_ours(path):
                path.unlink()
        with contextlib.suppress(OSError):  # raised if the folder is not empty
            self._folder.rmdir()
