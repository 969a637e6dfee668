"""Files that survive a crash and show any damage, and a folder's lock."""

import contextlib
import errno
import io
import itertools
import os
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import xarray as xr

from jaxopt_rl.storage.manifests import Damaged, check_version

RESULTS, SETTINGS, DRAFT = "results.nc", "sweep.json", ".draft"
LEASE_SECONDS = 30.0
_NO_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP
# This marker and a checksum are appended to a NetCDF file, whose readers ignore both.
_SEAL = b"jaxopt_rl crc32 "
Guard = Callable[[], None]  # raises if this process no longer holds the folder's lock


def checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")


def write(path: Path, guard: Guard, *parts: bytes | memoryview) -> None:
    """A crash leaves either the old file or the new one."""
    draft = path.with_name(path.name + DRAFT)
    guard()
    try:
        path.parent.mkdir(exist_ok=True)
        draft.unlink(missing_ok=True)  # a writer that lost its lock may still have it open
        with draft.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        guard()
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


def write_dataset(path: Path, guard: Guard, data: xr.Dataset) -> None:
    # In memory first: HDF5 does not recover from a disk that fills while it writes.
    checked = {name: {"fletcher32": True} for name, values in data.items() if values.size}
    content = data.to_netcdf(engine="h5netcdf", encoding=checked)
    write(path, guard, content, _SEAL, checksum(content))


def read_dataset(path: Path) -> tuple[xr.Dataset, bool]:
    """The Dataset, and whether it has the seal that a sweep gives it."""
    content = path.read_bytes()
    end = len(content) - len(_SEAL) - 4
    sealed = content[end:-4] == _SEAL
    if sealed and checksum(memoryview(content)[:end]) != content[-4:]:
        raise Damaged(f"{path} is damaged: its checksum does not match.")
    try:
        data = xr.load_dataset(io.BytesIO(content), engine="h5netcdf")
    except MemoryError:
        raise
    except Exception as error:  # HDF5 raises nearly anything for a broken file
        raise Damaged(f"{path} is truncated or damaged, or is no results file ({error}).") from None
    check_version(data.attrs.get("format_version"), path)
    return data, sealed


def set_aside(path: Path, reason: str) -> None:
    """Make way for a new file, where we cannot tell that the old one is ours to remove."""
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    kept = path.rename(next(name for name in names if not name.exists()))
    warnings.warn(f"{reason} It is kept as {kept.name}.", stacklevel=2)


@contextlib.contextmanager
def locked(folder: Path, patience: float = 0) -> Iterator[Guard]:
    """One writer at a time. A writer that is killed loses its lock."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock, guard = _acquire(folder, patience)
    except filelock.Timeout:
        raise ValueError(
            f"Another sweep is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    with lock:
        yield guard


def _acquire(folder: Path, patience: float) -> tuple[filelock.AcquireReturnProxy, Guard]:
    try:
        lock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
        return lock.acquire(patience), lambda: None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    # Lustre and NFS may lack flock. A lease lapses unless its holder lives to renew it.
    marker = folder / ".lease"
    lease = filelock.SoftFileLease(marker, lease_duration=LEASE_SECONDS)
    held, claim = lease.acquire(timeout=1.5 * LEASE_SECONDS), marker.read_bytes()

    def guard() -> None:
        if not marker.exists() or marker.read_bytes() != claim:
            raise ValueError(
                f"This sweep stalled, and another has since taken over {folder}. It stops without "
                "writing. Run it again once the other has ended."
            )

    return held, guard
