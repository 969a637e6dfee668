"""Agents' labels, and the keys by which a user gives agents a colour or a name."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xarray as xr

from .selections import labels_of
from .settings import tuning_of
from .text import suggestion

_OPTION = re.compile(r'(\w+)=("(?:\\.|[^"\\])*"|[^,]*)')
_GRID_LABEL = re.compile(rf"(.*?)[:, ]({_OPTION.pattern}(?:,{_OPTION.pattern})*)")


def parse_label(label: str) -> tuple[str, dict[str, str]]:
    """The name and options of NAME:key=value,... Any other label is all name."""
    match = _GRID_LABEL.fullmatch(label)
    return (match[1], dict(_OPTION.findall(match[2]))) if match else (label, {})


def sweep_agents(data: xr.Dataset) -> dict[str, Any]:
    """The manifest's entry for each agent of the sweep, also for those that `data` leaves out."""
    return json.loads(data.attrs.get("settings", "{}")).get("agents", {})


def known_agents(data: xr.Dataset) -> list[str]:
    """Whatever an agent of this sweep may be called, before and after `rl.best`."""
    sweep = sweep_agents(data)
    functions = [agent["settings"]["name"] for agent in sweep.values()]
    labels = [*labels_of(data, "agent"), *tuning_of(data).members, *sweep, *functions]
    return list(dict.fromkeys(labels))


def closest_key(label: str, keys: Iterable[str]) -> str | None:
    """The key that says most about `label`: `ucbvi` covers `ucbvi:scale=0.1`, but less closely."""
    covering = [key for key in keys if _covers(key, label)]
    return max(covering, key=lambda key: (key == label, len(parse_label(key)[1])), default=None)


def _covers(key: str, label: str) -> bool:
    (name, some), (function, options) = parse_label(key), parse_label(label)
    return name == function and some.items() <= options.items()


def renamed(label: str, labels: Mapping[str, str], shown: Iterable[str]) -> tuple[str, str]:
    """The user's text for an agent, and any options that tell it from others `shown` under it."""
    key = closest_key(label, labels)
    if key is None:
        return "", label
    rivals = [parse_label(x)[1] for x in shown if closest_key(x, labels) == key]
    options = parse_label(label)[1].items()
    differing = [f", {k}={v}" for k, v in options if any(other.get(k) != v for other in rivals)]
    return str(labels[key]), "".join(differing)


def checked(option: str, given: Mapping[str, Any] | None, known: list[str]) -> Mapping[str, Any]:
    """A user's dict by agent, once it is clear that each key covers some agent."""
    if given is not None and not isinstance(given, Mapping):
        raise ValueError(f"{option} must be a dict from agents' labels, not {given!r}.")
    for key in given or {}:
        if not (isinstance(key, str) and any(_covers(key, label) for label in known)):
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
        covering = [key for key in keys if any(_covers(key, label) for label in known)]
        key = (covering or keys)[-1]
        found[key] = pair[len(key) + 1 :]
    return dict(checked(flag, found, known))
