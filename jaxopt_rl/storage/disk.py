"""Files that survive a crash, and a folder's lock."""

import contextlib
import errno
import itertools
import os
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

import filelock

DRAFT = ".draft"
LEASE_SECONDS = 30.0
_NO_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


def checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")


def write(path: Path, *parts: bytes | memoryview) -> None:
    """A crash leaves either the old file or the new one."""
    draft = path.with_name(path.name + DRAFT)
    try:
        path.parent.mkdir(exist_ok=True)
        with draft.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        reason = os.strerror(error.errno) if error.errno else error
        raise OSError(
            error.errno,
            f"Could not write {path}: {reason}. What was saved before is intact; once that is "
            "mended, run the same command again to resume.",
        ) from None
    # The new name lasts only once its folder is on the disk. Not every system can sync one.
    with contextlib.suppress(OSError):
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def set_aside(path: Path, reason: str) -> None:
    """Make way for a new file, where we cannot tell that the old one is ours to remove."""
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    kept = path.rename(next(name for name in names if not name.exists()))
    warnings.warn(f"{reason} It is kept as {kept.name}.", stacklevel=2)


@contextlib.contextmanager
def locked(folder: Path, patience: float = 0) -> Iterator[None]:
    """One writer at a time. A writer that is killed loses its lock."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire(folder, patience)
    except filelock.Timeout:
        raise ValueError(
            f"Another sweep is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    with lock:
        yield


def _acquire(folder: Path, patience: float) -> contextlib.AbstractContextManager[object]:
    try:
        return filelock.FileLock(folder / ".lock", fallback_to_soft=False).acquire(patience)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    # Lustre and NFS may lack flock. A lease lapses unless its holder lives to renew it.
    lease = filelock.SoftFileLease(folder / ".lease", lease_duration=LEASE_SECONDS)
    return lease.acquire(timeout=1.5 * LEASE_SECONDS)
