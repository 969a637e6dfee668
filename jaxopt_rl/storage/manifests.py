"""The record of what a results folder holds, and of whether another sweep may build on it.

A manifest is a dict, stored as JSON. docs/formats.md lists its keys.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

FORMAT_VERSION = 2
Manifest = dict[str, Any]
OPAQUE = "callback"  # in place of a digest, for code that calls back into Python
_ENTRY = {"settings": dict, "digest": str}
_FORM = {
    **dict.fromkeys(("num_episodes", "budget", "block"), int),
    **dict.fromkeys(("precision", "generator", "code_basis"), str),
    **dict.fromkeys(("records", "shard"), [int]),  # noqa: RUF024
    "diagnostics": bool,
    "seeds": [[int]],
    "envs": {str: _ENTRY},
    "agents": {str: _ENTRY},
    "cells": [
        {"env": str, "agent": str, "engine": str, "tile_size": int | None, "turn": int, "code": str}
    ],
    "faults": [{"env": str, "agent": str, "seed": int, "episode": int, "cause": str}],
    "computed_with": [{"device": str, "versions": str}],
}


class Damaged(ValueError):
    """A file cannot be read, or is not what was written."""


def check_version(version: Any, source: object) -> None:
    if type(version) is not int:
        raise ValueError(f"{source} was not written by jaxopt_rl: it has no format version.")
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"{source} has format version {version}, and this jaxopt_rl reads versions up to "
            f"{FORMAT_VERSION}. Upgrade jaxopt_rl."
        )


def parse(text: str | bytes, source: object) -> Manifest:
    """A stored manifest, in today's format."""
    try:
        manifest = json.loads(text)
    except ValueError:
        raise Damaged(f"{source} is damaged: it is not JSON.") from None
    check_version(manifest.get("format_version") if isinstance(manifest, dict) else None, source)
    try:
        manifest = _from_version_1(manifest) if manifest["format_version"] == 1 else manifest
        _check_form(manifest, _FORM)
        pairs = [(cell["env"], cell["agent"]) for cell in manifest["cells"]]
        if pairs != list(itertools.product(manifest["envs"], manifest["agents"])):
            raise ValueError("its cells are not those of its environments and agents")
        if any(len(x) != 2 or x[0] >= x[1] for x in [*manifest["seeds"], manifest["shard"]]):
            raise ValueError("its seeds or its shard are no ranges")
        sizes = [
            manifest["block"],
            *(x["tile_size"] for x in manifest["cells"] if x["engine"] != "kernel"),
        ]
        if min(sizes) < 1 or {x["engine"] for x in manifest["cells"]} - {"kernel", "xla"}:
            raise ValueError("an engine or a tile size is not possible")
    except KeyError as error:
        raise Damaged(f"{source} is damaged: it lacks the key {error}.") from None
    except (TypeError, ValueError) as error:
        raise Damaged(f"{source} is damaged: {error}.") from None
    return manifest


def _from_version_1(old: Manifest) -> Manifest:
    """It had one engine, and every cell gave the same seeds to a shard."""
    return old | {
        "format_version": FORMAT_VERSION,
        "generator": "",
        "code_basis": "",
        "block": max(cell["tile_size"] for cell in old["cells"]),
        "cells": [cell | {"engine": "xla", "turn": 0} for cell in old["cells"]],
        "faults": [],
    }


def _check_form(value: Any, form: Any) -> None:
    if not isinstance(value, type(form) if isinstance(form, list | dict) else form):
        raise TypeError(f"the value {value!r:.40} is out of place")
    if isinstance(form, list):
        for item in value:
            _check_form(item, form[0])
    elif isinstance(form, dict):
        for key in value if str in form else form:
            _check_form(value[key], form.get(str) or form[key])


def ranges(seeds: np.ndarray) -> list[list[int]]:
    """Runs of consecutive seeds, as [first, past the last]."""
    cuts = [0, *(np.flatnonzero(np.diff(seeds) != 1) + 1), len(seeds)]
    return [[int(seeds[a]), int(seeds[b - 1]) + 1] for a, b in itertools.pairwise(cuts)]


def seeds_of(manifest: Manifest) -> np.ndarray:
    return np.concatenate([np.arange(*span, dtype=np.int32) for span in manifest["seeds"]])


def cells_of(manifest: Manifest | None) -> dict[tuple[str, str], dict[str, Any]]:
    return {(cell["env"], cell["agent"]): cell for cell in (manifest["cells"] if manifest else [])}


def share(num_seeds: int, block: int, turn: int, shard: Any) -> np.ndarray:
    """Which of a cell's seeds a shard takes: blocks in turn, so that more seeds move none."""
    return np.flatnonzero((np.arange(num_seeds) // block + turn) % shard[1] == shard[0])


def locate(wanted: np.ndarray, among: np.ndarray, order: np.ndarray | None = None) -> np.ndarray:
    """The position of each wanted number among distinct ones, or -1. `order` sorts those."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among) if order is None else order
    found = order[np.searchsorted(among, wanted, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[found] == wanted, found, -1)


def differences(
    stored: Manifest, now: Manifest, digest_of: Callable[[str, np.ndarray], str]
) -> Iterator[str]:
    """What `now` changes. More seeds, episodes, agents or environments are no change.

    `digest_of` gives an environment's digest for the seeds at some positions.
    """
    if stored["budget"] != now["budget"]:
        yield (
            f"the budget was {stored['budget']:,} and is now {now['budget']:,} (it defaults to the "
            "number of episodes; to add episodes later, set a larger budget from the start)"
        )
        return
    if stored["num_episodes"] > now["num_episodes"]:
        yield f"it has {stored['num_episodes']:,} episodes, more than {now['num_episodes']:,}"
    if stored["records"] != now["records"]:
        yield f"the records differ (it has {len(stored['records']):,}, now {len(now['records']):,})"
    for key in "diagnostics", "precision", "generator", "shard":
        if stored[key] not in (now[key], ""):
            yield f"{key} was {stored[key]} and is now {now[key]}"
    count = sum(end - start for start, end in stored["seeds"])
    seeds = seeds_of(now)
    positions = locate(seeds_of(stored), seeds) if count <= len(seeds) else None
    if positions is None or (positions < 0).any():
        missing = count - sum(((a <= seeds) & (seeds < b)).sum() for a, b in stored["seeds"])
        yield f"it has {count:,} seeds, of which {missing:,} are now missing"
        return
    envs = {x: env | {"digest": digest_of(x, positions)} for x, env in now["envs"].items()}
    changed = [*_entries("environment", stored["envs"], envs)]
    changed += _entries("agent", stored["agents"], now["agents"])
    yield from changed or dict.fromkeys(_cells(stored, now))


def _entries(kind: str, stored: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for label, old in stored.items():
        if label not in now:
            yield f"it has the {kind} '{label}', which is now missing"
        elif old["digest"] != now[label]["digest"]:
            was, new = old["settings"], now[label]["settings"]
            changes = [
                f"{key} was {was.get(key, 'unset')} and is now {new.get(key, 'unset')}"
                for key in {**was, **new}
                if was.get(key) != new.get(key)
            ]
            yield f"the {kind} '{label}' has changed: {'; '.join(changes) or 'its tables differ'}"


def _cells(stored: Manifest, now: Manifest) -> Iterator[str]:
    current, doubts = cells_of(now), doubtful(stored, now)
    for labels, old in cells_of(stored).items():
        changed = [key for key in ("engine", "tile_size") if old[key] != current[labels][key]]
        for key in changed[:1]:
            yield f"{key} was {old[key]} and is now {current[labels][key]}"
        if old["code"] != current[labels]["code"] and labels not in doubts:
            yield edited(labels[1])


def doubtful(stored: Manifest, now: Manifest) -> set[tuple[str, str]]:
    """The cells whose digests of users' code differ, but under other packages, or cannot be had."""
    current = cells_of(now)
    return {
        labels
        for labels, old in cells_of(stored).items()
        if (
            stored["code_basis"] != now["code_basis"]
            and "" != old["code"] != current[labels]["code"] != ""
        )
        or old["code"] == current[labels]["code"] == OPAQUE
    }


def edited(agent: str) -> str:
    return f"the code of the agent '{agent}' or of the measure has changed"
