"""Named arrays in NumPy and MATLAB files. Sizes are known first, and nothing is unpickled."""

import contextlib
import dataclasses
import functools
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy.io
import scipy.sparse
from numpy.lib import format as npy

from jaxopt_rl.files.roles import plain
from jaxopt_rl.mdp.limits import MAX_ENTRIES, check_outcomes, check_size

SUFFIXES = (".npz", ".npy", ".mat")
_MAX_BYTES = 8 * MAX_ENTRIES + 1024  # of one variable: the largest table in float64, and a header
_BLOCK = 2**20  # entries unpacked at once
_MAT_HEADER, _MAT_COMPRESSED, _MAT_OBJECT = 128, 15, 17
_NUMERIC = ("double", "single", "logical", "sparse", "int", "uint")
_NOT_NUMPY = "The file is damaged, or is not in NumPy's format"
_NOT_MATLAB = "The file is damaged, or is not in a format of MATLAB's save -v7 or -v7.3"


@dataclasses.dataclass(frozen=True)
class Variable:
    """What a file's header says about a variable, and how to load it."""

    name: str
    shape: tuple[int, ...]
    kind: str  # "array", "sparse", "cell", "struct", "char", or what else it holds
    size: int  # in bytes, unpacked
    load: Callable[[], Any]  # a struct loads as a dict of Variables
    dtype: Any = None  # this and `blocks` are known only in NumPy's files
    blocks: Callable[[], Iterator[np.ndarray]] | None = None  # the entries, in `order`
    order: Any = "C"

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_single(self) -> bool:
        return self.count == 1 and len(self.shape) < 3 and self.kind != "cell"

    @property
    def is_text(self) -> bool:
        """MATLAB's strings and dates are objects, so all of those count."""
        numeric = self.dtype is None or self.dtype.kind in "biufO"
        return not (numeric and self.kind in ("array", "sparse", "cell", "pickle"))

    @property
    def first(self) -> int:
        """What its language counts states and actions from."""
        return int(self.dtype is None)

    @property
    def scope(self) -> str:
        """The struct that holds it, as "mdp.", if any."""
        return self.name[: self.name.rfind(".") + 1]

    @property
    def word(self) -> str:
        """Its name as aliases are compared."""
        return plain(self.name.removeprefix(self.scope))

    def read(self) -> Any:
        self.check()
        return self.load()

    def read_nonzero(self) -> Any:
        """The array, sparse if it can be read so: a small archive may hold a vast one."""
        if self.blocks is None or self.dtype.kind not in "biuf":
            return self.read()
        self.check()
        check_outcomes("The transitions", sum(map(np.count_nonzero, self.blocks())))
        found = [
            (i * _BLOCK + np.flatnonzero(block), block[block != 0].astype(float))
            for i, block in enumerate(self.blocks())
        ]
        places, values = map(np.concatenate, zip(*found, strict=True))
        coords = np.unravel_index(places, self.shape, self.order)
        return scipy.sparse.coo_array((values, coords), shape=self.shape)

    def check(self) -> None:
        """Refuse what cannot be read, or is too large."""
        if self.kind == "pickle":
            raise ValueError(
                f"{self.name} holds pickled Python objects, which could run code and are never "
                "loaded. Save plain arrays, or pass sparse matrices to MDP.from_arrays and use "
                "save_mdp."
            )
        if self.kind not in ("array", "sparse", "cell", "struct"):
            raise ValueError(f"{self.name} is a MATLAB {self.kind}, not an array of numbers.")
        if self.kind != "sparse" or len(self.shape) > 2:
            check_size(self.name, *self.shape)
        if self.size > _MAX_BYTES:
            raise ValueError(
                f"{self.name} would unpack to {self.size:,} bytes; the limit is {_MAX_BYTES:,}."
            )


Variables = dict[str, Variable]


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[Variables]:
    """The variables of a file, which can be read while it is open."""
    suffix = path.suffix.lower()
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        with _parsing(_NOT_MATLAB if suffix == ".mat" else _NOT_NUMPY):
            if suffix == ".npy":
                variables = [_npy(path.stem, functools.partial(path.open, "rb"))]
            elif suffix == ".npz":
                archive = zipfile.ZipFile(file)
                members = [name for name in archive.namelist() if name.endswith(".npy")]
                variables = [_npy(x[:-4], functools.partial(archive.open, x)) for x in members]
            elif (version := scipy.io.matlab.matfile_version(file)[0]) == 2:
                import h5py

                variables = list(_hdf5_fields(stack.enter_context(h5py.File(file))).values())
            elif version == 1:
                variables = list(_mat_variables(file))
            else:
                raise ValueError("version 4 and text are not read")
        yield {variable.name: variable for variable in variables}


@contextlib.contextmanager
def _parsing(problem: str) -> Iterator[None]:
    # On a damaged file these parsers raise nearly every kind of exception.
    try:
        yield
    except Exception as error:
        raise ValueError(f"{problem} ({str(error).rstrip('.')}).") from None


def _npy(name: str, reopen: Callable[[], Any]) -> Variable:
    with reopen() as stream:
        short = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
        (shape, fortran, dtype), start = header(stream), stream.tell()
    count = math.prod(shape)

    def load() -> np.ndarray:
        with _parsing(_NOT_NUMPY), reopen() as stream:
            return npy.read_array(stream, allow_pickle=False)

    def blocks() -> Iterator[np.ndarray]:
        with _parsing(_NOT_NUMPY), reopen() as stream:
            stream.read(start)
            for first in range(0, count, _BLOCK):
                length = min(_BLOCK, count - first)
                yield np.frombuffer(stream.read(length * dtype.itemsize), dtype, length)

    kind, order = "pickle" if dtype.hasobject else "array", "F" if fortran else "C"
    return Variable(name, shape, kind, count * dtype.itemsize, load, dtype, blocks, order)


def _kind(matlab_class: str) -> str:
    if matlab_class in ("sparse", "logical"):  # a sparse logical is listed as logical
        return "sparse"
    return "array" if matlab_class.startswith(_NUMERIC) else matlab_class


def _mat_variables(file: BinaryIO) -> Iterator[Variable]:
    """One variable at a time: SciPy lists no sizes, and fails on objects such as strings."""

    def load(name: str, logical: bool) -> Any:
        with _parsing(_NOT_MATLAB):
            value = scipy.io.loadmat(file, variable_names=[name], spmatrix=False)[name]
        if logical:
            return value.astype(bool)
        return _mat_fields(name, value) if value.dtype.names else value

    file.seek(0)
    header = file.read(_MAT_HEADER)
    tag = struct.Struct("<II" if header.endswith(b"IM") else ">II")
    while head := file.read(tag.size):
        kind, size = tag.unpack(head)
        end, body = file.tell() + size, file.read(min(size, 4096))
        head = (
            zlib.decompressobj().decompress(body, 4096) if kind == _MAT_COMPRESSED else head + body
        )
        if tag.unpack_from(head, 16)[0] & 0xFF == _MAT_OBJECT:
            packed, length = tag.unpack_from(head, 24)  # a short name shares its tag's 8 bytes
            name = (head[28 : 28 + (packed >> 16)] if packed >> 16 else head[32:][:length]).decode()
            yield Variable(name, (1, 1), "object", 0, dict)
        else:
            name, shape, matlab_class = scipy.io.whosmat(io.BytesIO(header + head))[0]
            if name != "__function_workspace__":
                unpacked = tag.unpack_from(head)[1]
                read = functools.partial(load, name, matlab_class == "logical")
                yield Variable(name, shape, _kind(matlab_class), unpacked, read)
        file.seek(end)


def _mat_fields(name: str, record: np.ndarray) -> Variables:
    """The fields of a struct that is already in memory. Of several structs, none is the model."""
    fields = {}
    for field in (record.dtype.names or ()) if record.size == 1 else ():
        value, key = record[field].item(), f"{name}.{field}"
        if type(value) is not np.ndarray and not scipy.sparse.issparse(value):
            continue
        kinds = {"O": "cell", "V": "struct", "U": "char"}
        kind = kinds.get(value.dtype.kind, "sparse" if scipy.sparse.issparse(value) else "array")
        held = _mat_fields(key, value) if kind == "struct" else value
        fields[key] = Variable(key, value.shape, kind, 0, functools.partial(lambda x: x, held))
    return fields


def _hdf5_fields(group: Any, prefix: str = "") -> Variables:
    """The variables of a version 7.3 file, or the fields of a struct in it."""
    import h5py

    names = [x for x in group if x[0] != "#" and type(group.get(x, getlink=True)) is h5py.HardLink]
    return {prefix + name: _hdf5_variable(prefix + name, group[name]) for name in names}


def _hdf5_variable(name: str, node: Any) -> Variable:
    """HDF5 holds a MATLAB array with its axes reversed, and a sparse one by columns."""
    matlab_class = np.asarray(node.attrs.get("MATLAB_class", "object"), str).item()
    kind = _kind(matlab_class)
    load: Callable[[], Any]
    if "MATLAB_sparse" in node.attrs:
        shape = int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
        size = sum(part.nbytes for part in node.values())
        load = functools.partial(_hdf5_sparse, node, shape)
    elif not hasattr(node, "shape"):
        shape, size, load = (1, 1), 0, functools.partial(_hdf5_fields, node, f"{name}.")
    elif "MATLAB_empty" in node.attrs:
        shape, size, load = (0, 0), 0, functools.partial(np.zeros, (0, 0))
    elif kind == "cell":
        shape, size, load = node.shape[::-1], node.nbytes, functools.partial(_hdf5_cell, name, node)
    elif matlab_class == "logical":
        shape, size, load = node.shape[::-1], node.nbytes, lambda: node[()].T.astype(bool)
    else:
        shape, size, load = node.shape[::-1], node.nbytes, lambda: node[()].T
    return Variable(name, shape, kind, size, _parsing(_NOT_MATLAB)(load) if size else load)


def _hdf5_sparse(node: Any, shape: tuple[int, int]) -> Any:
    parts = tuple(np.asarray(node.get(key, [])) for key in ("data", "ir", "jc"))
    matrix = scipy.sparse.csc_array(parts, shape=shape)
    matrix.check_format()
    return matrix


def _hdf5_cell(name: str, node: Any) -> np.ndarray:
    members = [_hdf5_variable(name, node.file[link]) for link in node[()].T.ravel()]
    if (size := sum(member.size for member in members)) > _MAX_BYTES:
        raise ValueError(f"{name} would unpack to {size:,} bytes; the limit is {_MAX_BYTES:,}")
    matrices = (x.read() if x.kind in ("array", "sparse") else None for x in members)
    return np.fromiter(matrices, object).reshape(node.shape[::-1])
