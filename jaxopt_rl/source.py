"""A digest of this package's source, for as long as its files are those that were imported.

Modules load on first use, so a file that is edited while a process lives may or may not be the
code that runs in it.
"""

import functools
import hashlib
from pathlib import Path

_FILES = sorted(Path(__file__).parent.rglob("*.py"))


def _stamps() -> list[tuple[int, int]] | None:
    try:
        return [(x.st_mtime_ns, x.st_size) for x in map(Path.stat, _FILES)]
    except OSError:
        return None


_AT_IMPORT = _stamps()


@functools.cache
def _digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in _FILES)).hexdigest()


def as_imported() -> str | None:
    """The digest, or None once any file has changed."""
    return _digest() if _FILES and _stamps() == _AT_IMPORT else None
