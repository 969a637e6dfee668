"""Digests, which tell whether two things are the same without keeping either."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np


def digest(parts: Iterable[Any]) -> str:
    """Of arrays, with their types and shapes, and of anything else as text. Folders store these."""
    state = hashlib.sha256()
    for part in parts:
        if hasattr(part, "__array__"):
            array = np.ascontiguousarray(part)
            state.update(f"{array.dtype}{array.shape}".encode())
            state.update(array.tobytes())
        else:
            state.update(f"{part}\0".encode(errors="backslashreplace"))
    return state.hexdigest()[:32]
