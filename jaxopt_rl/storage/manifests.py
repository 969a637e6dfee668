"""The record of what a set of results holds: its settings, its names, and its cells."""

import copy
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self

import numpy as np

FORMAT_VERSION = 4
OPAQUE = "opaque"  # in place of the digest of code that no trace shows, such as a callback
FIELDS, EVERY_SEED = "fields", "all"  # cases of an agent's version, and of a single model's
Labels = tuple[str, str]  # of a cell's environment and agent
Ranges = list[tuple[int, int]]  # of seeds, each from the first to past the last
Settings = dict[str, int | float | str]
Shapes = dict[str, tuple[int, ...]]
Name = tuple[str, str]  # "environment", "agent" or "measure", and what it is called


class Damaged(ValueError):
    """A file cannot be read, or is not what was written."""


@dataclasses.dataclass
class Version:
    """What a label, or the name of a measure, stands for.

    Attributes:
        digests: of what it was in each case that it met. An environment's cases are seeds, and
            those of code are the shapes that it was traced with.
        contents: a digest of the Python objects behind it, or "" if those are unknown.
    """

    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    contents: str = ""

    def contradicts(self, other: Self) -> bool:
        return any(other.digests.get(case, found) != found for case, found in self.digests.items())

    def covers(self, other: Self) -> bool:
        return other.digests.keys() <= self.digests.keys() and OPAQUE not in other.digests.values()

    def agrees(self, other: Self) -> bool:
        """Whether both are shown to be one thing. If each met a case that the other did not, only
        equal contents can show that."""
        same_contents = bool(self.contents) and self.contents == other.contents
        shown = same_contents or self.covers(other) or other.covers(self)
        return shown and not self.contradicts(other)

    def merged(self, other: "Version") -> "Version":
        widest = other if other.covers(self) else self
        return Version(self.digests | other.digests, widest.contents)


@dataclasses.dataclass
class Described:
    """An agent or an environment. Only an environment has the last three fields."""

    settings: Settings
    identities: dict[str, str]  # digests of the options that their word does not spell out
    version: Version = dataclasses.field(default_factory=Version)
    time_unit: Literal["episode", "step"] = "episode"  # what the axis `episode` counts
    per_seed: bool = False  # whether each seed has its own model
    sampled: bool = False  # whether its records are of sampled paths, and not exact


@dataclasses.dataclass(frozen=True)
class Provenance:
    engine: str
    device: str
    versions: str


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
    traces: list[str]  # a digest of the run with its measures, for each shape of the environment
    seeds: Ranges  # all that finished calls have asked for, in any shard
    num_episodes: int  # the most that they have asked for
    curves: Shapes  # of each record. The first is the one that is NaN from a fault on
    finals: Shapes
    pooled: str
    engine: str = ""
    tile_size: int | None = None  # only for an engine whose bits depend on it
    fault: Fault | None = None
    computed_with: list[Provenance] = dataclasses.field(default_factory=list)

    @property
    def labels(self) -> Labels:
        return self.env, self.agent

    def note(self, sources: Iterable[Provenance], fault: Fault | None) -> None:
        """Add the provenance of more runs, and keep the fault with the lowest seed."""
        self.computed_with = list(dict.fromkeys([*self.computed_with, *sources]))
        if fault and (self.fault is None or fault.seed < self.fault.seed):
            self.fault = fault


@dataclasses.dataclass
class Manifest:
    budget: int
    records: list[int]  # the episodes that a run to the full budget records
    precision: str
    generator: str  # of random keys, or "" if unknown
    shard: tuple[int, int]
    envs: dict[str, Described] = dataclasses.field(default_factory=dict)
    agents: dict[str, Described] = dataclasses.field(default_factory=dict)
    measures: dict[str, Version] = dataclasses.field(default_factory=dict)
    shapes: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the agents' cases
    cells: list[Entry] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def entries(self) -> dict[Labels, Entry]:
        return {cell.labels: cell for cell in self.cells}

    def versions(self, cells: Iterable[Entry]) -> dict[Name, Version]:
        """The version of each name that these cells use."""
        found = {}
        for cell in cells:
            found["environment", cell.env] = self.envs[cell.env].version
            found["agent", cell.agent] = self.agents[cell.agent].version
            for name in filter(self.measures.__contains__, cell.curves | cell.finals):
                found["measure", name] = self.measures[name]
        return found

    def pairs(self, other: Self) -> Iterator[tuple[Name, Version, Version]]:
        """Each name that the cells of both manifests use, with its version in each."""
        ours, theirs = self.versions(self.cells), other.versions(other.cells)
        return ((name, ours[name], theirs[name]) for name in ours if name in theirs)

    def contradiction(self, other: Self) -> Name | None:
        return next((name for name, a, b in self.pairs(other) if a.contradicts(b)), None)

    def without(self, labels: Iterable[Labels]) -> Self:
        """The same names, with no entries for these cells."""
        dropped = set(labels)
        return dataclasses.replace(self, cells=[x for x in self.cells if x.labels not in dropped])

    def updated(self, newer: Self, replacing: bool = False) -> Self:
        """Both as one, in which the cells of `newer` win. The versions of a name must agree, unless
        `newer` is `replacing` all of our cells that use the name."""
        whole = dataclasses.replace(
            newer,
            envs={label: copy.copy(x) for label, x in (self.envs | newer.envs).items()},
            agents={label: copy.copy(x) for label, x in (self.agents | newer.agents).items()},
            measures=self.measures | newer.measures,
            shapes=self.shapes | newer.shapes,
            cells=list((self.entries | newer.entries).values()),
        )
        for (kind, name), old, new in self.without(newer.entries if replacing else ()).pairs(newer):
            if kind == "measure":
                whole.measures[name] = old.merged(new)
            else:
                (whole.agents if kind == "agent" else whole.envs)[name].version = old.merged(new)
        return whole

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

    def to_json(self, indent: int | None = None) -> str:
        whole = {"format_version": FORMAT_VERSION, **_as_stored(self)}
        return json.dumps(whole, indent=indent, default=_as_stored)


def _as_stored(record: Any) -> dict[str, Any]:
    """A record's fields, but for those that have their default."""
    values = ((x, getattr(record, x.name)) for x in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != field.default}


def check_version(version: Any, source: object) -> None:
    if not isinstance(version, int | np.integer):
        raise ValueError(f"{source} was not written by jaxopt_rl: it has no format version.")
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"{source} has format version {version}, and this jaxopt_rl reads versions up to "
            f"{FORMAT_VERSION}. Upgrade jaxopt_rl."
        )


def ranges(seeds: np.ndarray) -> Ranges:
    cuts = [0, *(np.flatnonzero(np.diff(seeds) != 1) + 1), len(seeds)]
    return [(int(seeds[a]), int(seeds[b - 1]) + 1) for a, b in itertools.pairwise(cuts) if a < b]


def seeds_of(spans: Ranges) -> np.ndarray:
    return np.concatenate([np.arange(*span, dtype=np.int32) for span in [(0, 0), *spans]])


def largest(several: Iterable[Shapes]) -> Shapes:
    """For each name, the smallest shape that holds all shapes given for it."""
    found: Shapes = {}
    for name, shape in (item for shapes in several for item in shapes.items()):
        if len(found.setdefault(name, shape)) != len(shape):
            raise ValueError(f"The measure '{name}' must have as many axes in every cell.")
        found[name] = tuple(map(max, found[name], shape))
    return found
