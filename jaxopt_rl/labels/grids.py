"""Grids of agents or environments, labelled with their settings."""

import inspect
import itertools
import math
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.labels.spelling import identities, setting, spell
from jaxopt_rl.storage.manifests import Described, Settings
from jaxopt_rl.storage.results import numbered

MAX_POINTS = 10_000


class Label(str):
    """A label that remembers the settings behind it, also when dicts are merged.

    Two that read alike but stand for different functions or arrays are different keys, so that
    neither is lost in a merge. `distinct` then numbers them.
    """

    settings: Settings
    identities: Mapping[str, str] = types.MappingProxyType({})
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        alike = not isinstance(other, Label) or self.identities == other.identities
        return alike and str.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other


def distinct(labels: list[str]) -> list[str]:
    """Labels that read alike get #2, #3, ... after the option in which they differ."""
    if len(set(map(str, labels))) == len(labels):
        return labels
    renamed: list[Any] = list(labels)
    ours = [(place, x) for place, x in enumerate(labels) if isinstance(x, Label)]
    rows = numbered(Described(x.settings, dict(x.identities)) for _, x in ours)
    for (place, label), row in zip(ours, rows, strict=True):
        text = str(label)
        for option in label.identities:
            word, numbered_word = spell(label.settings[option]), spell(row[option])
            text = text.replace(f"{option}={word}", f"{option}={numbered_word}")
        renamed[place] = Label(text)
        vars(renamed[place]).update(vars(label))
    if len(set(map(str, renamed))) < len(labels):
        raise ValueError("Two different things have one label: give them labels of your own.")
    return renamed


def grid(function: Callable[..., Any], /, **options: Any) -> dict[str, Any]:
    """Call `function` with each combination of the options that are lists.

    Args:
        function: makes an agent or an MDP.
        **options: those of `function`. Ranges and one-axis arrays count as lists; tuples are passed
            on whole.

    Returns:
        A dict of at most 10,000 points. In a sweep, the options in its labels become coordinates.

    Example:
        >>> list(rl.grid(rl.agents.ucbvi, scale=[0.1, 1], ties="first"))
        ['ucbvi:scale=0.1,ties=first', 'ucbvi:scale=1,ties=first']
    """
    name = getattr(function, "__name__", type(function).__name__)
    return labelled(name, function, options)


def labelled(
    name: str,
    function: Callable[..., Any],
    options: Mapping[str, Any],
    unlabelled: Mapping[str, Any] | None = None,
    resolve: Callable[[str, Any], Any] = lambda key, value: value,
) -> dict[str, Any]:
    """`grid` under any name. `unlabelled` options are passed too, but stay out of the labels.

    `resolve` turns an option's value into what the function takes.
    """
    given = {**(unlabelled or {}), **options}
    defaults = _defaults(name, function, given)
    axes = {key: _values(key, value) for key, value in options.items()}
    count = math.prod(map(len, axes.values()))
    if count > MAX_POINTS:
        raise ValueError(f"The grid of {name} has {count:,} points; the limit is {MAX_POINTS:,}.")
    built: dict[str, Any] = {}
    for combination in itertools.product(*axes.values()):
        point = dict(zip(axes, combination, strict=True))
        text = ",".join(f"{key}={spell(value)}" for key, value in point.items())
        label = Label(f"{name}:{text}" if text else name)
        label.identities = identities(point)
        if label in built:
            raise ValueError(f"The grid holds {label} twice.")
        arguments = given | point
        settings = {**defaults, **arguments, "name": name}
        label.settings = {key: setting(x) for key, x in settings.items() if x is not None}
        try:
            built[label] = function(**{key: resolve(key, x) for key, x in arguments.items()})
        except ValueError as error:
            named = f"{label}: " in str(error)  # a loader names its file itself
            raise ValueError(str(error) if named else f"{label}: {error}") from None
    return dict(zip(distinct(list(built)), built.values(), strict=True))


def _defaults(name: str, function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The function's defaults, once it is clear that it takes these options and needs no other."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    problems = [
        f"{name} needs the option '{key}'."
        for key, parameter in named.items()
        if parameter.default is parameter.empty and key not in given
    ]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        unknown = [key for key in given if key not in named]
        problems[:0] = [
            f"{name} has no option '{key}'. {checks.nearest(key, named)}" for key in unknown
        ]
    if problems:
        raise ValueError("\n".join(problems))
    return {key: p.default for key, p in named.items() if isinstance(p.default, str | int | float)}


def _values(key: str, value: Any) -> Any:
    if getattr(value, "ndim", None) == 1:
        # Through its shortest spelling, so that a float32 0.1 is labelled 0.1.
        value = [float(str(x)) if x.dtype.kind == "f" else x.item() for x in np.asarray(value)]
    if not isinstance(value, list | range):
        return [value]
    if not value:
        raise ValueError(f"The list of values for {key} is empty.")
    return value
