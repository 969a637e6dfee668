"""Which agents, or environments, are one thing at several values of its options."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr

from .labels import without
from .selections import labels_of, time_units


class Tuning(NamedTuple):
    """What `rl.best` did to a Dataset, which keeps it as JSON in the attribute `tuning`."""

    over: list[str]
    members: dict[str, list[str]]  # For each new label, the sweep's labels that it stands for.


def tuning_of(data: xr.Dataset) -> Tuning:
    return Tuning(**json.loads(data.attrs["tuning"])) if "tuning" in data.attrs else Tuning([], {})


def settings(data: xr.Dataset, dim: str) -> dict[str, list[Any]]:
    """Each untuned option's values along `dim`, with None where the option does not apply."""
    tuned = [f"agent_{option}" for option in tuning_of(data).over]
    return {
        str(name).removeprefix(f"{dim}_"): [
            None if pd.isna(value) or value == "" else value for value in coordinate.values.tolist()
        ]
        for name, coordinate in data.coords.items()
        if str(name).startswith(f"{dim}_") and coordinate.dims == (dim,) and name not in tuned
    }


def sweep_settings(data: xr.Dataset) -> dict[str, dict[str, Any]]:
    """The settings of each agent of the sweep, also of those that `data` leaves out."""
    agents = json.loads(data.attrs.get("settings", "{}")).get("agents", {})
    return {label: agent["settings"] for label, agent in agents.items()}


def settings_by_label(data: xr.Dataset, dim: str) -> dict[str, dict[str, Any]]:
    """`settings` for each label, with just the options that apply to it."""
    columns = settings(data, dim)
    return {
        label: {option: values[i] for option, values in columns.items() if values[i] is not None}
        for i, label in enumerate(labels_of(data, dim))
    }


def swept(data: xr.Dataset, dim: str) -> list[str]:
    """The options that take several values while all the others stay fixed."""
    return [
        option
        for option in settings(data, dim)
        if option != "name" and len(families(data, dim, [option])) < data.sizes[dim]
    ]


def families(data: xr.Dataset, dim: str, options: Sequence[str]) -> dict[str, list[int]]:
    """The positions along `dim` that differ only in `options`, under a name for each group."""
    others = settings(data, dim)
    values = list(zip(*(others.pop(option) for option in options), strict=True))
    # Episodes and steps are never one thing, whatever the settings say.
    fixed = [*others.values(), time_units(data)] if dim == "env" else [*others.values()]
    full = labels_of(data, dim)
    short = [without(label, options) for label in full]

    def identity(i: int) -> Hashable:
        applies = any(value is not None for value in values[i])
        return tuple(column[i] for column in fixed) if applies else i

    groups = _split(range(len(full)), identity)
    # Two members at one value differ in something that no coordinate records, such as a user's
    # bonus function. Their labels are then all that tells them apart.
    for tiebreak in (short, full):
        groups = [
            part
            for group in groups
            for part in (_split(group, tiebreak.__getitem__) if _repeat(values, group) else [group])
        ]
    groups.sort()
    names = [_name(group, short, others.get("name")) for group in groups]
    # A name must not pass for another group's name or label.
    uses = Counter(names)
    for name, group in zip(names, groups, strict=True):
        uses.update(full[i] for i in group if full[i] != name)
    return {
        name if name and uses[name] == 1 else " / ".join(full[i] for i in group): group
        for name, group in zip(names, groups, strict=True)
    }


def _split(positions: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for position in positions:
        groups[key(position)].append(position)
    return list(groups.values())


def _repeat(values: list[Any], group: list[int]) -> bool:
    return len({values[i] for i in group}) < len(group)


def _name(group: list[int], short: list[str], functions: list[Any] | None) -> str | None:
    if len({short[i] for i in group}) == 1:
        return short[group[0]]
    return functions[group[0]] if functions else None
