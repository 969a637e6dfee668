"""Which agents, or environments, are one thing at several values of its options, and their names.

Settings come from the Dataset's coordinates and attributes. None is ever read from a label, which
is only shortened for display, and matched against the keys of a user's colours and names.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from .selection import Selection
from .text import suggestion

UNTUNED = "scale not tuned"
# Their scale changes no choice. A sweep records the name of the function, or else of the class.
SCALE_FREE = "rf_ucrl", "rf_express", "RFUCRL", "RFExpress"
_VALUE = r'"(?:\\.|[^"\\])*"|[^,]*'
_OPTION = re.compile(rf"\w+=(?:{_VALUE})")
_GRID_LABEL = re.compile(rf"(.*?)[:, ]({_OPTION.pattern}(?:,{_OPTION.pattern})*)")


def settings(runs: Selection, dim: str) -> dict[str, list[Any]]:
    """Each untuned option's values along `dim`, with None where the option does not apply."""
    tuned = [f"agent_{option}" for option in runs.tuning.over]
    return {
        str(name).removeprefix(f"{dim}_"): [
            None if pd.isna(value) or value == "" else value for value in coordinate.values.tolist()
        ]
        for name, coordinate in runs.data.coords.items()
        if str(name).startswith(f"{dim}_") and coordinate.dims == (dim,) and name not in tuned
    }


def settings_by_label(runs: Selection, dim: str) -> dict[str, dict[str, Any]]:
    """`settings` for each label, with just the options that apply to it."""
    columns = settings(runs, dim)
    return {
        label: {option: values[i] for option, values in columns.items() if values[i] is not None}
        for i, label in enumerate(runs.envs if dim == "env" else runs.agents)
    }


def sweep_settings(runs: Selection) -> dict[str, dict[str, Any]]:
    """The settings of each agent of the sweep, also of those that the selection leaves out."""
    agents = json.loads(runs.data.attrs.get("settings", "{}")).get("agents", {})
    return {label: agent["settings"] for label, agent in agents.items()}


def has_scale(options: Mapping[str, Any]) -> bool:
    """Whether an agent with these settings has a scale that is worth tuning."""
    return "scale" in options and options.get("name") not in SCALE_FREE


def untuned(runs: Selection, env: int) -> list[bool]:
    """For each agent in a result of `rl.best`, whether it has a scale that was not chosen."""
    over, members, recorded = runs.tuning
    # The user may have joined agents of the sweep to the tuned ones.
    sweep = sweep_settings(runs) if over else {}
    return [
        runs.envs[env] in recorded.get(x, ()) if x in members else has_scale(sweep.get(x, {}))
        for x in runs.agents
    ]


def swept(runs: Selection, dim: str) -> list[str]:
    """The options that take several values while all the others stay fixed."""
    return [
        option
        for option in settings(runs, dim)
        if option != "name" and len(families(runs, dim, [option])) < runs.data.sizes[dim]
    ]


def families(runs: Selection, dim: str, options: Sequence[str]) -> dict[str, list[int]]:
    """The positions along `dim` that differ only in `options`, under a name for each group."""
    others = settings(runs, dim)
    values = list(zip(*(others.pop(option) for option in options), strict=True))
    fixed: list[Any] = list(others.values())
    if dim == "env":  # One axis cannot count both episodes and steps, or regret and returns.
        fixed += [runs.units, runs.sampled, runs.scores or runs.units]
    full = runs.envs if dim == "env" else runs.agents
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


def stem(label: str) -> str:
    """The NAME of NAME:key=value,... Any other label is its own stem."""
    match = _GRID_LABEL.fullmatch(label)
    return match[1] if match else label


def qualifiers(label: str) -> list[str]:
    """Each key=value that follows the stem, as it is written."""
    return _OPTION.findall(label[len(stem(label)) :])


def covers(key: str, label: str) -> bool:
    """Whether `key` is `label` with some qualifiers left out, in any order."""
    return stem(key) == stem(label) and set(qualifiers(key)) <= set(qualifiers(label))


def without(label: str, options: Sequence[str]) -> str:
    """`label` less the qualifiers that name these options."""
    for option in options:
        qualifier = rf"{re.escape(option)}=(?:{_VALUE})"
        label = re.sub(rf",{qualifier}|(?<=:){qualifier},|:{qualifier}$", "", label, count=1)
    return label


def known_agents(runs: Selection) -> list[str]:
    """Whatever an agent of this sweep may be called, before and after `rl.best`."""
    sweep = sweep_settings(runs)
    functions = [options["name"] for options in sweep.values()]
    return list(dict.fromkeys([*runs.agents, *runs.tuning.members, *sweep, *functions]))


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


def read_pairs(flag: str, pairs: Sequence[str], runs: Selection) -> dict[str, str]:
    """A flag's AGENT=VALUE pairs, in which both sides may hold more equals signs."""
    known, found = known_agents(runs), {}
    for pair in pairs:
        keys = [pair[:i] for i, character in enumerate(pair) if character == "="]
        if not keys:
            raise ValueError(f"{flag} takes AGENT=VALUE, such as {known[0]}=..., not '{pair}'.")
        covering = [key for key in keys if any(covers(key, label) for label in known)]
        key = (covering or keys)[-1]
        found[key] = pair[len(key) + 1 :]
    return dict(checked(flag, found, known))
