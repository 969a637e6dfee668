"""Enforces the source's shape annotations, through jaxtyping's import hook."""

import functools
import inspect
import types
import typing

import jax
import jaxtyping


def enforce(*packages):
    jaxtyping.install_import_hook([f"jaxopt_rl.{x}" for x in packages], "tests.shapes.check")


def _array_types(annotation):
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if union else [annotation]
    return tuple(
        x for x in options if inspect.isclass(x) and issubclass(x, jaxtyping.AbstractArray)
    )


def check(function):
    """Only calls that return are checked, since users' bad shapes must get our own messages.

    That leaves out constructors too, which JAX calls with extra axes.
    """
    signature = inspect.signature(function)
    wanted = {name: _array_types(x.annotation) for name, x in signature.parameters.items()}
    returned = _array_types(signature.return_annotation)
    finished = (
        signature.return_annotation is not signature.empty and function.__name__ != "__init__"
    )
    if not (finished and any([*wanted.values(), returned])):
        return function

    @functools.wraps(function)
    def checked(*arguments, **keywords):
        result = function(*arguments, **keywords)
        given = signature.bind(*arguments, **keywords).arguments
        for value, options in [
            *((x, wanted[name]) for name, x in given.items()),
            (result, returned),
        ]:
            if options and isinstance(value, jax.Array) and not isinstance(value, options):
                raise TypeError(f"{value.dtype}{list(value.shape)} is no {options[0].__name__}")
        return result

    return checked
