"""Named arrays in .npz and .mat files. Sizes are checked first, and nothing is unpickled."""

import contextlib
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy.io
import scipy.sparse
from numpy.lib import format as npy

from jaxopt_rl.mdp.limits import MAX_ENTRIES, check_size

_MAX_BYTES = 8 * MAX_ENTRIES + 1024  # of one variable: the largest table in float64, and a header
_MAT_HEADER, _MAT_COMPRESSED = 128, 15


@contextlib.contextmanager
def _parsing(problem: str) -> Iterator[None]:
    # On a damaged file these parsers raise nearly every kind of exception.
    try:
        yield
    except Exception as error:
        raise ValueError(f"{problem} ({str(error).rstrip('.')}).") from None


def _check_bytes(what: str, size: int) -> None:
    if size > _MAX_BYTES:
        raise ValueError(f"{what} would unpack to {size:,} bytes; the limit is {_MAX_BYTES:,}.")


class Npz:
    """A NumPy archive. `shapes` lists its arrays, and `read` loads one."""

    first_label = 0
    _PROBLEM = "The file is damaged, or is not a .npz archive"

    def __init__(self, file: BinaryIO) -> None:
        with _parsing(self._PROBLEM):
            self._archive = zipfile.ZipFile(file)
            members = [name for name in self._archive.namelist() if name.endswith(".npy")]
            self._headers = {name[:-4]: self._header(name) for name in members}
        self.shapes: dict[str, tuple[int, ...]] = {k: h[0] for k, h in self._headers.items()}

    def _header(self, member: str) -> Any:
        with self._archive.open(member) as stream:
            short = npy.read_magic(stream) == (1, 0)
            return (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(stream)

    def read(self, key: str) -> Any:
        shape, _, dtype = self._headers[key]
        if dtype.hasobject:
            raise ValueError(
                f"{key} holds pickled Python objects, which could run code and are never loaded. "
                "Save plain arrays, or pass sparse matrices to MDP.from_arrays and use save_mdp."
            )
        check_size(key, *shape)
        _check_bytes(key, math.prod(shape) * dtype.itemsize)
        with _parsing(self._PROBLEM), self._archive.open(f"{key}.npy") as stream:
            return npy.read_array(stream, allow_pickle=False)


class Mat:
    """A MATLAB file, with the interface of `Npz`."""

    first_label = 1
    _PROBLEM = "The file is damaged, or is not in the format of MATLAB's save -v7"

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        with _parsing(self._PROBLEM):
            if scipy.io.matlab.matfile_version(file)[0] != 1:
                raise ValueError("versions 4 and 7.3 are not read")
            listed = scipy.io.whosmat(file)
            self._bytes = {entry[0]: n for entry, n in zip(listed, self._sizes(), strict=True)}
        self.shapes: dict[str, tuple[int, ...]] = {name: shape for name, shape, _ in listed}

    def _sizes(self) -> Iterator[int]:
        """Each variable's unpacked size. A cell array's shape says nothing about it."""
        self._file.seek(_MAT_HEADER - 2)
        tag = struct.Struct("<II" if self._file.read(2) == b"IM" else ">II")
        while head := self._file.read(tag.size):
            kind, size = tag.unpack(head)
            end = self._file.tell() + size
            if kind == _MAT_COMPRESSED:
                _, size = tag.unpack(zlib.decompressobj().decompress(self._file.read(4096), 8))
            yield size
            self._file.seek(end)

    def read(self, key: str) -> Any:
        check_size(key, *self.shapes[key])
        _check_bytes(key, self._bytes[key])
        with _parsing(self._PROBLEM):
            value = scipy.io.loadmat(self._file, variable_names=[key], spmatrix=False)[key]
            return value.toarray() if scipy.sparse.issparse(value) else value


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[Npz | Mat]:
    with path.open("rb") as file:
        yield Npz(file) if path.suffix.lower() == ".npz" else Mat(file)


def scalar(key: str, value: Any) -> Any:
    """A stored number or word as a Python value. MATLAB keeps whole numbers as floats."""
    if np.size(value) != 1:
        raise ValueError(f"{key} must be a single value, but has shape {np.shape(value)}.")
    item = np.asarray(value).item()
    return int(item) if isinstance(item, float) and item.is_integer() else item
