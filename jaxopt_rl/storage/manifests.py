"""The record of what a set of results holds: its settings, its names, and its cells."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, Self

import numpy as np

FORMAT_VERSION = 4
OPAQUE = "opaque"  # for a trace that is unknown or hides a callback. Such runs never go on
SHARED = "budget", "records", "generator"  # by all results that are put together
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
    """An agent, a measure or an environment. Only an environment has the last three fields."""

    settings: Settings = dataclasses.field(default_factory=dict)
    identities: dict[str, str] = dataclasses.field(default_factory=dict)  # of unspelt options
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

    def __str__(self) -> str:
        return f"'{self.agent}' on '{self.env}'"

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
    measures: dict[str, Described] = dataclasses.field(default_factory=dict)
    shapes: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the agents' cases
    cells: list[Entry] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def entries(self) -> dict[Labels, Entry]:
        return {cell.labels: cell for cell in self.cells}

    def named(self, kind: str) -> dict[str, Described]:
        return {"environment": self.envs, "agent": self.agents, "measure": self.measures}[kind]

    def names(self, cell: Entry) -> list[Name]:
        measures = [("measure", x) for x in cell.curves | cell.finals if x in self.measures]
        return [("environment", cell.env), ("agent", cell.agent), *measures]

    def pairs(self, other: Self) -> Iterator[tuple[Name, Version, Version]]:
        """Each name that the cells of both manifests use, with its version in each."""
        ours, theirs = ({x for cell in y.cells for x in y.names(cell)} for y in (self, other))
        for kind, name in sorted(ours & theirs):
            yield (kind, name), self.named(kind)[name].version, other.named(kind)[name].version

    def alike(self, other: Self) -> set[Labels]:
        """The cells that have one key in both, though either may have met more seeds."""
        if any(getattr(self, key) != getattr(other, key) for key in SHARED):
            return set()
        differing = {name for name, a, b in self.pairs(other) if a.contradicts(b)}
        found = set()
        for env, agent in self.entries.keys() & other.entries.keys():
            ours, theirs = (set(x.entries[env, agent].traces) for x in (self, other))
            fields = {x.agents[agent].version.digests[FIELDS] for x in (self, other)}
            same_run = len(fields) == 1 and (ours <= theirs or theirs <= ours)
            if same_run and ("environment", env) not in differing:
                found.add((env, agent))
        return found

    def without(self, labels: Collection[Labels]) -> Self:
        """The same names, with no entries for these cells."""
        return dataclasses.replace(self, cells=[x for x in self.cells if x.labels not in labels])

    def updated(self, newer: Self) -> Self:
        """Both as one, in which the cells of `newer` win. The versions of a name must agree."""
        keys, entries = ("envs", "agents", "measures", "shapes"), self.entries | newer.entries
        tables = {key: getattr(self, key) | getattr(newer, key) for key in keys}
        order = itertools.product(tables["envs"], tables["agents"])
        whole = dataclasses.replace(newer, cells=[*filter(None, map(entries.get, order))], **tables)
        for (kind, name), old, new in self.pairs(newer):
            table = whole.named(kind)
            table[name] = dataclasses.replace(table[name], version=old.merged(new))
        met = {case for agent in whole.agents.values() for case in agent.version.digests}
        return dataclasses.replace(
            whole, shapes={k: x for k, x in whole.shapes.items() if k in met}
        )

    def to_json(self, indent: int | None = None) -> str:
        whole = {"format_version": FORMAT_VERSION, **_as_stored(self)}
        return json.dumps(whole, indent=indent, default=_as_stored)

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        import pydantic  # only here, since it is slow to import

        return pydantic.TypeAdapter(cls).validate_python(stored)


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


def recorded(records: Any, last: int) -> np.ndarray:
    """The episodes that runs record if they stop after the `last`."""
    return np.append(np.extract(np.less(records, last), records), [last]).astype(np.int32)
