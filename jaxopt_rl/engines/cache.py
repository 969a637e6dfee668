"""Compiled kernels on the disk, beside XLA's programs, so that a new process compiles nothing.

An entry's name is a digest of all that it was built from, this package's source included. Its
checksum covers that name, so neither a damaged entry nor one that was built for another program,
processor or release is ever used.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pickle
import platform
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import jax

import jaxopt_rl
from jaxopt_rl import source
from jaxopt_rl.core.digests import digest

MAX_BYTES = 2**29
_CHECKSUM = hashlib.sha256().digest_size
T = TypeVar("T")


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxopt_rl"


@functools.cache
def versions() -> str:
    names = "jax", "jaxlib", "flax", "numpy", "llvmlite"
    listed = (f"{name} {importlib.metadata.version(name)}" for name in names)
    return ", ".join([f"jaxopt_rl {jaxopt_rl.__version__}", *listed])


def libraries() -> str:
    """All but our own source that a trace, or a function's bytecode, depends on."""
    return f"{versions()}, Python {platform.python_version_tuple()[:2]}"


def remembered(key: Iterable[Any] | None, build: Callable[[], T]) -> T:
    """What `build` gives, which must depend on `key` alone. With no key, nothing is kept."""
    chosen = jax.config.values["jax_compilation_cache_dir"]
    enabled = jax.config.values["jax_enable_compilation_cache"] and "://" not in f"{chosen}"
    if key is None or not enabled or not (ours := source.as_imported()):
        return build()
    # A jaxpr does not show this setting, which changes how its random bits are made.
    name = digest([ours, libraries(), jax.threefry_partitionable.value, *key])
    path = Path(chosen or default_folder()) / "kernels" / name
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        # Code from another user's file would run with our rights.
        mine = not hasattr(os, "getuid") or path.stat().st_uid == os.getuid()
        if mine and content[:_CHECKSUM] == _checksum(path, content[_CHECKSUM:]):
            path.touch()
            return pickle.loads(content[_CHECKSUM:])
    built = build()
    with contextlib.suppress(OSError):  # a full or read-only disk only costs time
        if source.as_imported():  # building may have imported a file that was just edited
            _store(path, pickle.dumps(built))
    return built


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _store(path: Path, content: bytes) -> None:
    """Then drop the entries that were used longest ago, down to the limit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(_checksum(path, content) + content)
    os.replace(file.name, path)
    entries = sorted(os.scandir(path.parent), key=lambda entry: entry.stat().st_mtime_ns)
    excess = sum(entry.stat().st_size for entry in entries) - MAX_BYTES
    for entry in entries:
        if excess <= 0:
            break
        excess -= entry.stat().st_size
        os.unlink(entry)


def recalled(key: Iterable[Any] | None) -> Any:
    """What is `remembered` under the key, or None. It builds and keeps nothing."""

    def absent() -> None:
        raise LookupError

    with contextlib.suppress(LookupError):
        return remembered(key, absent)
