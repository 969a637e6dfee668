"""Checks of users' options. They run on the host, and let traced numbers through."""

import contextlib
import difflib
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def nearest(word: object, choices: Iterable[object]) -> str:
    """A sentence that suggests the closest choice and lists them all."""
    names = [str(choice) for choice in choices]
    close = difflib.get_close_matches(str(word).lower(), names, n=1)
    hint = f"Did you mean '{close[0]}'? " if close else ""
    return f"{hint}Choose from: {', '.join(names)}."


def choice(name: str, value: Any, choices: Iterable[Any]) -> Any:
    choices = list(choices)
    if not any(type(value) is type(option) and value == option for option in choices):
        raise ValueError(f"{name}={value!r} is not known. {nearest(value, choices)}")
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be true or false, not {value!r}.")
    return bool(value)


def integer(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """`value` as an int in [low, high]."""
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
    problem = ValueError(f"{name} must be a whole number {span}, not {value!r}.")
    try:
        whole = operator.index(value)
    except TypeError:
        raise problem from None
    if isinstance(value, bool) or not low <= whole <= high:
        raise problem
    return whole


def number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, strict: bool = False
) -> Any:
    """`value` as a finite float in [low, high], or in (low, high) if `strict`."""
    if isinstance(value, jax.core.Tracer):
        return value
    array = np.asarray(value)
    inside = operator.lt if strict else operator.le
    if not (
        array.ndim == 0
        and array.dtype.kind in "iuf"
        and np.isfinite(array)
        and inside(low, array)
        and inside(array, high)
    ):
        span = ""
        if high < math.inf:
            span = f" {'strictly ' if strict else ''}between {low:g} and {high:g}"
        elif low > -math.inf:
            span = f" {'above' if strict else 'of at least'} {low:g}"
        raise ValueError(f"{name} must be a finite number{span}, not {value!r}.")
    return float(array)


def traced(*values: Any) -> bool:
    """Whether any of these, or of their entries, is not known until the program runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def numbers(name: str, value: Any) -> Any:
    """A float64 copy of `value` whose entries are all finite in float32, unless it is traced.

    It is a copy because `jnp.asarray` may share memory with an array that the caller edits later.
    """
    if traced(value):
        return jnp.asarray(value, float)
    try:
        array = np.asarray(value).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a rectangular array of real numbers.") from None
    bad = ~(np.abs(array) <= np.finfo(np.float32).max)
    if bad.any():
        index = [int(i) for i in np.unravel_index(bad.argmax(), bad.shape)]
        found = "NaN" if np.isnan(array[tuple(index)]) else f"{array[tuple(index)]:g}"
        raise ValueError(f"{name}{index or ''} is {found}; every entry must be a finite number.")
    return array


@contextlib.contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Name `culprit` in any exception, without changing the exception's type."""
    try:
        yield
    except Exception as error:
        if error.args == (str(error),):
            error.args = (f"{culprit}: {error}",)
        else:
            error.add_note(f"It was raised for {culprit}.")
        raise


def leaves_are_numbers(node: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(node):
        if not (isinstance(leaf, int | float) or hasattr(leaf, "dtype")):
            raise ValueError(
                f"{type(node).__name__}{jax.tree_util.keystr(path)} is {leaf!r}. Declare a field "
                "that is not a number with flax.struct.field(pytree_node=False)."
            )
