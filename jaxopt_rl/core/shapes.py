"""The shapes of a model as JSON, from which code can be traced again without the model."""

import dataclasses
import sys
from typing import Any

import jax
from flax import struct

from jaxopt_rl.core.contents import parts_of
from jaxopt_rl.core.digests import digest

_OURS = __name__.partition(".")[0] + "."


def written(value: Any) -> Any:
    """A user's own object is only digested, and so cannot be rebuilt."""
    kind = type(value)
    if dataclasses.is_dataclass(value) and kind.__module__.startswith(_OURS):
        fields = [(x, getattr(value, x.name)) for x in dataclasses.fields(value)]
        given = {field.name: written(x) for field, x in fields if x is not field.default}
        return {"class": [kind.__module__, kind.__name__], "fields": given}
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return {"shape": list(value.shape), "dtype": str(value.dtype)}
    if kind is tuple:
        return [written(x) for x in value]
    plain = value is None or kind in (bool, int, float, str)
    return value if plain else {"contents": digest(parts_of(value))}


def rebuilt(stored: Any) -> Any:
    """With a `jax.ShapeDtypeStruct` for each array. It makes only this package's pytrees."""
    if isinstance(stored, list):
        return tuple(map(rebuilt, stored))
    if not isinstance(stored, dict):
        return stored
    if "shape" in stored:
        return jax.ShapeDtypeStruct(tuple(stored["shape"]), stored["dtype"])
    module, name = stored["class"]
    kind = vars(sys.modules[module])[name]
    if not (module.startswith(_OURS) and issubclass(kind, struct.PyTreeNode)):
        raise ValueError(f"{module}.{name} is no model.")
    return kind(**{field: rebuilt(x) for field, x in stored["fields"].items()})
