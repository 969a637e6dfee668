"""The keys by which a user gives agents a colour or a name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xarray as xr

from .labels import covers, qualifiers
from .selections import labels_of
from .settings import sweep_settings, tuning_of
from .text import suggestion


def known_agents(data: xr.Dataset) -> list[str]:
    """Whatever an agent of this sweep may be called, before and after `rl.best`."""
    sweep = sweep_settings(data)
    functions = [options["name"] for options in sweep.values()]
    labels = [*labels_of(data, "agent"), *tuning_of(data).members, *sweep, *functions]
    return list(dict.fromkeys(labels))


def closest_key(label: str, keys: Iterable[str]) -> str | None:
    """The key that says most about `label`: `ucbvi` covers `ucbvi:scale=0.1`, but less closely."""
    covering = [key for key in keys if covers(key, label)]
    return max(covering, key=lambda key: (key == label, len(qualifiers(key))), default=None)


def renamed(label: str, labels: Mapping[str, str], shown: Iterable[str]) -> tuple[str, str]:
    """The user's text for an agent, and the qualifiers that tell apart those `shown` under it."""
    key = closest_key(label, labels)
    if key is None:
        return "", label
    rivals = [qualifiers(other) for other in shown if closest_key(other, labels) == key]
    differing = [f", {x}" for x in qualifiers(label) if any(x not in rival for rival in rivals)]
    return str(labels[key]), "".join(differing)


def checked(option: str, given: Mapping[str, Any] | None, known: list[str]) -> Mapping[str, Any]:
    """A user's dict by agent, once it is clear that each key covers some agent."""
    if given is not None and not isinstance(given, Mapping):
        raise ValueError(f"{option} must be a dict from agents' labels, not {given!r}.")
    for key in given or {}:
        if not (isinstance(key, str) and any(covers(key, label) for label in known)):
            raise ValueError(
                f"{option} names {key!r}, which is no agent of this sweep. {suggestion(key, known)}"
            )
    return given or {}


def read_pairs(flag: str, pairs: Sequence[str], data: xr.Dataset) -> dict[str, str]:
    """A flag's AGENT=VALUE pairs, in which both sides may hold more equals signs."""
    known, found = known_agents(data), {}
    for pair in pairs:
        keys = [pair[:i] for i, character in enumerate(pair) if character == "="]
        if not keys:
            raise ValueError(f"{flag} takes AGENT=VALUE, such as {known[0]}=..., not '{pair}'.")
        covering = [key for key in keys if any(covers(key, label) for label in known)]
        key = (covering or keys)[-1]
        found[key] = pair[len(key) + 1 :]
    return dict(checked(flag, found, known))
