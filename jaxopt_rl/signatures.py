"""Short signatures for the public classes, since `help()` prints one ahead of each docstring."""

import functools
import inspect
from typing import Any

_WIDEST = 90  # characters


def shorten(*members: Any) -> None:
    """Drop the annotations of each class's constructor, which spell out jaxtyping's types.

    A class with many fields, or with private ones, is made by functions, so its fields go too.
    """
    classes: list[Any] = [x for x in members if inspect.isclass(x)]
    for cls in classes:
        _shorten(cls)


@functools.cache  # The package asks at every use of a name.
def _shorten(cls: Any) -> None:
    constructor: Any = cls.__new__ if issubclass(cls, tuple) else cls.__init__
    own, *fields = (
        x.replace(annotation=x.empty) for x in inspect.signature(constructor).parameters.values()
    )
    if len(str(inspect.Signature(fields))) > _WIDEST or any(x.name[0] == "_" for x in fields):
        fields = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
    # On the class itself, a signature would be inherited by subclasses with other fields.
    constructor.__signature__ = inspect.Signature([own, *fields])
