"""The parts of MATLAB's formats that SciPy does not write."""

import struct

import h5py
import numpy as np
import scipy.sparse


def append_object(path, name):
    """Put a variable of class string, as MATLAB stores its objects, before the others."""

    def element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    def head(matlab_class):
        return element(6, struct.pack("<II", matlab_class, 0))

    handle = (
        head(13) + element(5, struct.pack("<ii", 1, 1)) + element(1, b"") + element(6, bytes(4))
    )
    words = b"".join(element(1, word) for word in (name.encode(), b"MCOS", b"string"))
    content = path.read_bytes()
    path.write_bytes(
        content[:128] + element(14, head(17) + words + element(14, handle)) + content[128:]
    )
    return path


def save_v73(path, **variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            _store(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


def _store(group, name, value):
    if isinstance(value, dict):
        node, kind = group.create_group(name), "struct"
        for field, inner in value.items():
            _store(node, field, inner)
    elif scipy.sparse.issparse(value):
        node, kind, value = group.create_group(name), "double", value.tocsc()
        node.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
        node["data"], node["ir"], node["jc"] = (
            value.data,
            *map(np.uint64, (value.indices, value.indptr)),
        )
    elif isinstance(value, str):
        node, kind = group.create_dataset(name, data=np.zeros((1, 6), np.uint32)), "string"
    elif isinstance(value, tuple):  # only a shape, with nothing stored
        node, kind = group.create_dataset(name, value[::-1], float, chunks=True), "double"
    elif np.asarray(value).dtype == object:
        refs = group.file.require_group("#refs#")
        links = [[_store(refs, str(len(refs)), member).ref] for member in value]
        node, kind = group.create_dataset(name, data=links, dtype=h5py.ref_dtype), "cell"
    elif np.asarray(value).dtype == bool:
        node, kind = group.create_dataset(name, data=np.uint8(np.atleast_2d(value).T)), "logical"
    else:
        node, kind = group.create_dataset(name, data=np.atleast_2d(value).T * 1.0), "double"
    node.attrs["MATLAB_class"] = np.bytes_(kind)
    return node
