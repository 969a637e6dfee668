"""Checkpoints: numbered files of tiles, in which a later copy of a run replaces an earlier one.

Many tiles share a file, since one file for each would cost more than computing a small one.
docs/formats.md describes the bytes.
"""

import contextlib
import functools
import re
import threading
import warnings
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

from flax import serialization

from jaxopt_rl.storage import disk
from jaxopt_rl.storage.manifests import FORMAT_VERSION, check_version

Entry = dict[str, Any]
_NAME = re.compile(rf"(\d{{8}})\.ckpt({re.escape(disk.DRAFT)})?", re.ASCII)
_OPENING = b"\x82\xaeformat_version"  # of every checkpoint


def _read(path: Path) -> list[Entry] | None:
    """The file's tiles, or None if it is damaged."""
    data = memoryview(path.read_bytes())
    if data[: len(_OPENING)] != _OPENING or disk.checksum(data[:-4]) != data[-4:]:
        return None
    content = serialization.msgpack_restore(data[:-4])  # type: ignore[arg-type]
    check_version(content["format_version"], path)
    return [entry | {"format_version": content["format_version"]} for entry in content["tiles"]]


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return _OPENING.startswith(file.read(len(_OPENING)))


class Checkpoints:
    """Users keep checkpoints in folders of this name too. Those are never touched."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cached, self._lock = functools.lru_cache(2)(_read), threading.Lock()

    def _files(self) -> list[tuple[int, Path]]:
        paths = sorted(self._folder.iterdir()) if self._folder.is_dir() else []
        return [(int(x.name[:8]), x) for x in paths if _NAME.fullmatch(x.name) and x.is_file()]

    def read(self) -> Iterator[tuple[int, Entry, Callable[[], list[Any]]]]:
        """Each tile, the latest first: its file's number, itself, and a way to its state."""
        for number, path in reversed(self._files()):
            if path.suffix == disk.DRAFT:
                continue
            if (entries := _read(path)) is None:
                warnings.warn(
                    f"The checkpoint {path} is truncated or damaged. What only it held is "
                    "computed again; all other work is kept.",
                    stacklevel=2,
                )
            for place, entry in enumerate(entries or []):
                yield number, entry, functools.partial(self._state, path, place)

    def _state(self, path: Path, place: int) -> list[Any]:
        with self._lock:
            entries = self._cached(path)
        if entries is None:
            raise OSError(f"{path} changed while the sweep ran. Run the same command again.")
        return entries[place]["state"]

    def write(self, entries: list[Entry]) -> int:
        """Store tiles in a new file, and return its number."""
        content = {"format_version": FORMAT_VERSION, "tiles": entries}
        data = serialization.msgpack_serialize(content, in_place=True)
        number = max((number + 1 for number, _ in self._files()), default=0)
        disk.write(self._folder / f"{number:08d}.ckpt", data, disk.checksum(data))
        return number

    def keep_only(self, numbers: Container[int] = ()) -> None:
        for number, path in self._files():
            if (number not in numbers or path.suffix == disk.DRAFT) and _is_ours(path):
                path.unlink()
        with contextlib.suppress(OSError):  # unless it is empty
            self._folder.rmdir()
