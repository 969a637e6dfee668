"""The record of what a results folder holds: its settings, and an entry for each cell."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np

FORMAT_VERSION = 3
RELEASE_OF = {1: "0.1.0", 2: "0.2.0"}  # the earlier formats
OPAQUE = "callback"  # in place of a digest, for code that calls back into Python
Labels = tuple[str, str]  # of a cell's environment and agent
Ranges = list[tuple[int, int]]  # of seeds, each from the first to past the last
Settings = dict[str, int | float | str]
TimeUnit = Literal["episode", "step"]  # what the axis `episode` counts
T = TypeVar("T")


class Damaged(ValueError):
    """A file cannot be read, or is not what was written."""


@dataclasses.dataclass
class Described:
    """An agent or an environment, for people to read."""

    settings: Settings
    identities: dict[str, str]  # digests of the options that their word does not spell out
    time_unit: TimeUnit = "episode"  # of an environment


@dataclasses.dataclass
class Fingerprint:
    """What a cell's results depend on. All but the first two are digests, or "" if unknown."""

    release: str
    diagnostics: bool
    mdp: str  # of the MDP's tables, over the cell's seeds
    agent: str  # of the agent's fields
    tables: str = ""  # the names of those tables
    source: str = ""  # of the library's and agent's files, if no other code takes part
    tracer: str = ""  # of the libraries and the types of numbers, which also affect the next three
    code: str = ""  # of the traced run
    measure: str = ""  # of the traced run with its measures
    bytecode: str = ""  # of the agent's methods, which unlike a trace do not depend on the MDP

    def same_mdp(self, other: Self) -> bool:
        unnamed = not self.tables or not other.tables  # in the earlier formats
        return self.mdp == other.mdp and (unnamed or self.tables == other.tables)

    def comparable(self, other: Self) -> bool:
        """Whether only an edit could make the digests of their code differ."""
        return (self.release, self.tracer) == (other.release, other.tracer) and bool(self.tracer)


@dataclasses.dataclass
class Provenance:
    """Where, and by which release, some runs were computed."""

    device: str
    versions: str
    seeds: Ranges


@dataclasses.dataclass
class Fault:
    """A cell's first broken run."""

    seed: int
    episode: int
    cause: str


@dataclasses.dataclass
class Entry:
    """One cell: an agent in an environment."""

    env: str
    agent: str
    fingerprint: Fingerprint
    stamp: str  # names this version of the cell to its checkpoints; a refresh gives a new one
    seeds: Ranges  # every seed that was ever asked for
    num_episodes: int  # the most that were ever asked for
    engine: Literal["kernel", "xla"]
    tile_size: int | None  # only for an engine whose bits depend on it
    turn: int  # the shard that takes its first block of seeds
    variables: dict[str, tuple[int, ...]]  # the shape of each record
    per_seed: bool  # whether the MDP depends on the seed
    pooled: str
    outdated: bool  # whether its agent or environment has since been refreshed in other cells
    fault: Fault | None
    computed_with: list[Provenance]

    @property
    def labels(self) -> Labels:
        return self.env, self.agent

    def note(self, sources: Iterable[Provenance], fault: Fault | None) -> None:
        """Add the provenance of more runs, and keep the fault with the lowest seed."""
        self.computed_with = [*self.computed_with, *sources]
        if fault and (self.fault is None or fault.seed < self.fault.seed):
            self.fault = fault

    def merge_provenance(self) -> None:
        """Leave one entry in `computed_with` for each device and set of versions."""
        spans: dict[tuple[str, str], set[tuple[int, int]]] = {}
        for source in self.computed_with:
            spans.setdefault((source.device, source.versions), set()).update(
                (first, end) for first, end in source.seeds
            )
        self.computed_with = [
            Provenance(*key, ranges(np.unique(seeds_of(list(x))))) for key, x in spans.items()
        ]


@dataclasses.dataclass
class Manifest:
    budget: int
    records: list[int]  # the episodes that a run to the full budget records
    precision: str
    generator: str
    seeds: Ranges
    shard: tuple[int, int]
    block: int  # seeds that go to a shard at a time
    envs: dict[str, Described]
    agents: dict[str, Described]
    cells: list[Entry]

    @property
    def entries(self) -> dict[Labels, Entry]:
        return {cell.labels: cell for cell in self.cells}

    def only(self, labels: Iterable[Labels]) -> Self:
        """The manifest of just these cells, in the given order."""
        entries = self.entries
        cells = [entries[x] for x in labels if x in entries]
        envs, agents = {x.env for x in cells}, {x.agent for x in cells}
        return dataclasses.replace(
            self,
            envs={label: x for label, x in self.envs.items() if label in envs},
            agents={label: x for label, x in self.agents.items() if label in agents},
            cells=cells,
        )

    def updated(self, newer: Self) -> Self:
        """Both manifests merged. Under a label that both have, `newer` wins."""

        def merged(old: dict[Any, T], new: dict[Any, T]) -> dict[Any, T]:
            return new if old.keys() <= new.keys() else old | new

        return dataclasses.replace(
            newer,
            seeds=ranges(union(seeds_of(self.seeds), seeds_of(newer.seeds))),
            envs=merged(self.envs, newer.envs),
            agents=merged(self.agents, newer.agents),
            cells=list(merged(self.entries, newer.entries).values()),
        )

    def to_json(self, indent: int | None = None) -> str:
        """The stored text. It starts with a summary of the cells, for users' scripts."""
        sources = dict.fromkeys((x.device, x.versions) for c in self.cells for x in c.computed_with)
        summary = {
            "format_version": FORMAT_VERSION,
            "num_episodes": max((cell.num_episodes for cell in self.cells), default=0),
            "diagnostics": any(cell.fingerprint.diagnostics for cell in self.cells),
            "faults": [
                {"env": x.env, "agent": x.agent, **vars(x.fault)} for x in self.cells if x.fault
            ],
            "computed_with": [{"device": device, "versions": text} for device, text in sources],
        }
        return json.dumps(summary | vars(self), indent=indent, default=_as_stored)

    def differences(self, other: Self) -> Iterator[str]:
        """A sentence for each difference in the settings that all cells of a folder share."""
        if self.budget != other.budget:
            yield (
                f"the budget was {self.budget:,} and is now {other.budget:,} (it defaults to the "
                "number of episodes; to add episodes later, set a larger budget from the start)"
            )
        elif self.records != other.records:
            yield f"the records differ (it has {len(self.records):,}, now {len(other.records):,})"
        for key in "precision", "generator", "shard":
            was, now = getattr(self, key), getattr(other, key)
            if was != now and was and now:
                yield f"{key} was {was} and is now {now}"


def _as_stored(record: Any) -> dict[str, Any]:
    """A record's fields, without the default time unit."""
    return {key: x for key, x in vars(record).items() if (key, x) != ("time_unit", "episode")}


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
    import pydantic  # only here, since a sweep without a folder must do without it

    try:
        stored = json.loads(text)
    except ValueError:
        raise Damaged(f"{source} is damaged: it is not JSON.") from None
    check_version(stored.get("format_version") if isinstance(stored, dict) else None, source)
    try:
        stored = stored if stored["format_version"] == FORMAT_VERSION else _migrated(stored)
        manifest = pydantic.TypeAdapter(Manifest).validate_python(stored)
    except pydantic.ValidationError as error:
        place, problem = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"]
        raise Damaged(f"{source} is damaged at {place}: {problem}.") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Damaged(f"{source} is damaged: {error!r}.") from None
    cells = manifest.cells
    spans = [manifest.shard, *manifest.seeds, *(span for cell in cells for span in cell.seeds)]
    sizes = [manifest.block, *(cell.tile_size or 0 for cell in cells if cell.engine == "xla")]
    known = all(x.env in manifest.envs and x.agent in manifest.agents and x.seeds for x in cells)
    if not known or min(sizes) < 1 or not all(0 <= a < b <= 2**31 for a, b in spans):
        raise Damaged(f"{source} is damaged: a cell, a size or a range is not possible.")
    return manifest


def _migrated(old: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 gave every cell the same seeds and options. Format 1 had only XLA."""
    faults = sorted(old.get("faults", []), key=lambda x: -x["seed"])
    first_faults = {(x["env"], x["agent"]): x for x in faults}
    defaults = {"engine": "xla", "turn": 0, "variables": {}, "pooled": "", "outdated": False}
    common = {
        "stamp": "",
        "per_seed": False,
        "seeds": old["seeds"],
        "num_episodes": old["num_episodes"],
        "computed_with": [x | {"seeds": old["seeds"]} for x in old["computed_with"]],
    }
    new = {"generator": "", **old, "cells": []}
    new["block"] = old.get("block") or max(cell["tile_size"] for cell in old["cells"])
    for axis in "envs", "agents":
        new[axis] = {label: x | {"identities": {}} for label, x in old[axis].items()}
    for cell in old["cells"]:
        fingerprint = {
            "release": RELEASE_OF[old["format_version"]],
            "diagnostics": old["diagnostics"],
            "mdp": old["envs"][cell["env"]]["digest"],
            "agent": old["agents"][cell["agent"]]["digest"],
            "source": "" if cell["code"] else "released",
        }
        fault = first_faults.get((cell["env"], cell["agent"]))
        new["cells"].append(defaults | cell | common | {"fingerprint": fingerprint, "fault": fault})
    return new


def ranges(seeds: np.ndarray) -> Ranges:
    cuts = [0, *(np.flatnonzero(np.diff(seeds) != 1) + 1), len(seeds)]
    return [(int(seeds[a]), int(seeds[b - 1]) + 1) for a, b in itertools.pairwise(cuts) if a < b]


def seeds_of(spans: Ranges) -> np.ndarray:
    return np.concatenate([np.arange(*span, dtype=np.int32) for span in [(0, 0), *spans]])


def union(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """`new` if it includes `old`; otherwise `old`, followed by the rest of `new`."""
    return new if np.isin(old, new).all() else np.concatenate([old, new[~np.isin(new, old)]])


def share(num_seeds: int, block: int, turn: int, shard: Sequence[int]) -> np.ndarray:
    """A mask of a shard's seeds in a cell. Blocks go round robin, so added seeds move no others."""
    return (np.arange(num_seeds) // block + turn) % shard[1] == shard[0]


def locate(wanted: np.ndarray, among: np.ndarray, order: np.ndarray | None = None) -> np.ndarray:
    """The position of each wanted number in `among`, or -1. `order` is the argsort of `among`."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, stable=True) if order is None else order
    found = order[np.searchsorted(among, wanted, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[found] == wanted, found, -1)
