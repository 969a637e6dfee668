"""Results as arrays, and as an `xarray.Dataset`."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import xarray as xr

from jaxopt_rl.runner.variables import VARIABLES
from jaxopt_rl.storage import manifests
from jaxopt_rl.storage.manifests import Described, Entry, Labels, Manifest, Settings, Shapes

DIMS = ("env", "agent", "seed", "episode")
PLAYED, TIME_UNIT, SAMPLED = "episodes_played", "time_unit", "sampled"
VALUES = "optimal_value", "random_value"
RESERVED = *DIMS, *VALUES, *VARIABLES, PLAYED, TIME_UNIT, SAMPLED, "pooled"  # from measures


@dataclasses.dataclass
class Runs:
    """Runs of one cell that have played equally long. Arrays have a first axis of runs."""

    labels: Labels
    seeds: np.ndarray
    done: int
    episodes: np.ndarray
    curves: dict[str, np.ndarray]
    finals: dict[str, np.ndarray]

    def only(self, chosen: np.ndarray) -> Self:
        """The runs that a mask selects."""
        if chosen.all():
            return self
        curves = {name: x[chosen] for name, x in self.curves.items()}
        finals = {name: x[chosen] for name, x in self.finals.items()}
        return dataclasses.replace(self, seeds=self.seeds[chosen], curves=curves, finals=finals)


@dataclasses.dataclass
class Results:
    """A Dataset's arrays. Their first axes are the manifest's environments and agents."""

    manifest: Manifest
    seeds: np.ndarray
    episodes: np.ndarray
    played: np.ndarray  # [env, agent, seed]: the episodes of each run; later records are NaN
    values: np.ndarray  # [env, seed, 2]: the `VALUES`, NaN where unknown
    curves: dict[str, np.ndarray]  # [env, agent, seed, episode, ...]
    finals: dict[str, np.ndarray]  # [env, agent, seed, ...]

    def __post_init__(self) -> None:
        self._envs = {label: place for place, label in enumerate(self.manifest.envs)}
        self._agents = {label: place for place, label in enumerate(self.manifest.agents)}
        self._order = np.argsort(self.seeds, stable=True)

    @classmethod
    def empty(cls, manifest: Manifest, seeds: np.ndarray, episodes: np.ndarray) -> Self:
        def unknown(leading: tuple[int, ...], shapes: Iterable[Shapes]) -> dict[str, np.ndarray]:
            sizes = manifests.largest(shapes).items()
            return {name: np.full((*leading, *x), np.nan, manifest.precision) for name, x in sizes}

        runs = len(manifest.envs), len(manifest.agents), len(seeds)
        values = np.full((runs[0], len(seeds), len(VALUES)), np.nan, manifest.precision)
        curves = unknown((*runs, len(episodes)), (cell.curves for cell in manifest.cells))
        finals = unknown(runs, (cell.finals for cell in manifest.cells))
        return cls(manifest, seeds, episodes, np.zeros(runs, np.int32), values, curves, finals)

    def place(self, labels: Labels) -> tuple[int, int]:
        return self._envs[labels[0]], self._agents[labels[1]]

    def rows(self, seeds: np.ndarray) -> Any:
        """The seeds' positions on their axis. Consecutive ones give a slice, which is faster."""
        first = self._order[np.searchsorted(self.seeds, seeds[:1], sorter=self._order)].sum()
        if np.array_equal(self.seeds[first : first + len(seeds)], seeds):
            return slice(first, first + len(seeds))
        return self._order[np.searchsorted(self.seeds, seeds, sorter=self._order)]

    def played_by(self, labels: Labels, seeds: np.ndarray) -> np.ndarray:
        return self.played[self.place(labels)][self.rows(seeds)]

    def has_played(self, labels: Labels, seeds: np.ndarray) -> bool:
        """Whether all of these runs are here, and have reached the budget."""
        known = np.isin(seeds, self.seeds).all()
        return bool(known and (self.played_by(labels, seeds) == self.manifest.budget).all())

    def get(self, cell: Entry, seeds: np.ndarray, done: int) -> Runs:
        place, rows = self.place(cell.labels), self.rows(seeds)
        episodes = self.episodes[self.episodes <= done]
        curves = {
            name: self.curves[name][place][rows, : len(episodes), *map(slice, shape)]
            for name, shape in cell.curves.items()
        }
        finals = {
            name: self.finals[name][place][rows, *map(slice, shape)]
            for name, shape in cell.finals.items()
        }
        return Runs(cell.labels, seeds, done, episodes, curves, finals)

    def runs(self, cell: Entry) -> Iterator[Runs]:
        """A cell's runs, grouped by how many episodes they have played."""
        played = self.played[self.place(cell.labels)]
        for done in np.unique(played[played > 0]).tolist():
            yield self.get(cell, self.seeds[played == done], done)

    def put(self, runs: Runs) -> None:
        """Write runs whose records are consecutive. A last record with no column is dropped."""
        place, rows = self.place(runs.labels), self.rows(runs.seeds)
        self.played[place][rows] = runs.done
        if len(kept := np.intersect1d(runs.episodes, self.episodes, assume_unique=True)):
            first = np.searchsorted(self.episodes, kept[0])
            for name, values in runs.curves.items():
                _copy_into(self.curves[name][place][:, first : first + len(kept)], rows, values)
        for name, values in runs.finals.items():
            _copy_into(self.finals[name][place], rows, values)

    def values_of(self, env: str) -> np.ndarray:
        return self.values[self._envs[env]]

    def take_values(self, source: "Results") -> None:
        """Fill in the unknown values of the environments that the cells of `source` have too."""
        _, rows, found = np.intersect1d(self.seeds, source.seeds, return_indices=True)
        for env in {cell.env for cell in source.manifest.cells} & self._envs.keys():
            ours, theirs = self.values_of(env), source.values_of(env)
            if self.manifest.envs[env].per_seed:
                ours[rows] = np.where(np.isnan(ours[rows]), theirs[found], ours[rows])
            else:
                np.copyto(ours, _known(theirs), where=np.isnan(ours))

    def dataset(self) -> xr.Dataset:
        manifest, envs = self.manifest, self.manifest.envs.values()
        variables: dict[str, Any] = {}
        for name, values in self.curves.items():
            shown = VARIABLES[name].attributes() if name in VARIABLES else {}
            variables[name] = (*DIMS, *array_dims(name, values.ndim - 4)), values, shown
        for name, values in self.finals.items():
            variables[name] = (*DIMS[:3], *array_dims(name, values.ndim - 3)), values, {"final": 1}
        values = self.values if any(env.per_seed for env in envs) else _known(self.values)
        for column, name in enumerate(VALUES):
            variables[name] = ("env", "seed")[: values.ndim - 1], values[..., column]
        sources = [source for cell in manifest.cells for source in cell.computed_with]
        attributes = {"format_version": manifests.FORMAT_VERSION, "settings": manifest.to_json()}
        attributes |= {"num_episodes": int(self.episodes[-1]), "budget": manifest.budget}
        for key in "engine", "device", "versions":
            attributes[key] = "; ".join(dict.fromkeys(getattr(x, key) for x in sources))
        return xr.Dataset(variables, self._coordinates(), attributes)

    def _coordinates(self) -> dict[str, Any]:
        manifest, envs = self.manifest, self.manifest.envs.values()
        coords: dict[str, Any] = {"seed": self.seeds, "episode": self.episodes}
        for axis, described in ("env", manifest.envs), ("agent", manifest.agents):
            coords |= {axis: list(described), **coordinates(axis, described.values())}
        pooled = np.zeros(self.played.shape[:2], "U5")
        for cell in manifest.cells:
            pooled[self.place(cell.labels)] = cell.pooled
        coords["pooled"] = DIMS[:2], pooled
        if any(env.time_unit != "episode" for env in envs):
            coords[TIME_UNIT] = "env", [env.time_unit for env in envs]
        if any(env.sampled for env in envs):
            coords[SAMPLED] = "env", [env.sampled for env in envs]
        if (self.played < self.episodes[-1]).any():
            coords[PLAYED] = DIMS[:3], self.played
        return coords

    @classmethod
    def of(cls, data: xr.Dataset, manifest: Manifest, source: object) -> Self:
        """From a Dataset with the labels and dimensions that a sweep gave it."""
        runs = {str(name): x for name, x in data.items() if x.dims[:3] == DIMS[:3]}
        curves = {name: x.values for name, x in runs.items() if x.dims[:4] == DIMS}
        finals = {name: x.values for name, x in runs.items() if name not in curves}
        seeds, episodes = data.seed.values, data.episode.values
        axes = manifest.envs, manifest.agents, manifests.recorded(manifest.records, episodes.max())
        found = [data[axis].values.tolist() for axis in ("env", "agent", "episode")]
        whole = all({*x.curves} <= {*curves} and {*x.finals} <= {*finals} for x in manifest.cells)
        if not whole or found != [list(axis) for axis in axes]:
            raise manifests.Damaged(f"{source} was changed after the sweep wrote it.")
        played = np.full([data.sizes[x] for x in DIMS[:3]], episodes[-1], np.int32)
        played = data[PLAYED].values if PLAYED in data.coords else played
        values = np.full((data.sizes["env"], len(seeds), len(VALUES)), np.nan, manifest.precision)
        for column, name in enumerate(VALUES):
            if name in data and name not in runs:
                values[..., column] = np.atleast_2d(data[name].values.T).T
        return cls(manifest, seeds, episodes, played, values, curves, finals)


def _known(values: np.ndarray) -> np.ndarray:
    """Values that are the same for every seed, from whichever seeds have them."""
    return np.fmax.reduce(values, axis=-2, initial=np.nan)


def _copy_into(target: np.ndarray, rows: Any, values: np.ndarray) -> None:
    """`target[rows] = values`, as far as both reach along the other axes."""
    common = [slice(min(a, b)) for a, b in zip(target.shape[1:], values.shape[1:], strict=True)]
    target[rows, *common] = values[:, *common]


def array_dims(name: str, count: int) -> list[str]:
    """The dimensions of a measure that is an array."""
    return [f"{name}_{axis}" for axis in range(count)]


def coordinates(axis: str, described: Iterable[Described]) -> dict[str, tuple[str, np.ndarray]]:
    """A coordinate for each option: numbers with NaN where it does not apply, or words with ""."""
    rows, columns = numbered(described), {}
    for option in dict.fromkeys(option for row in rows for option in row):
        if any(isinstance(row.get(option), str) for row in rows):
            column = np.array([str(row.get(option, "")) for row in rows])
        else:
            column = np.array([row.get(option, np.nan) for row in rows], float)
        columns[f"{axis}_{option}"] = axis, column
    return columns


def numbered(described: Iterable[Described]) -> list[Settings]:
    """Where one word stands for several functions or arrays, the later ones get #2, #3, ..."""
    meanings: dict[tuple[str, Any], list[str]] = {}
    rows = []
    for each in described:
        rows.append(row := dict(each.settings))
        for option in each.identities.keys() & row.keys():
            known = meanings.setdefault((option, row[option]), [])
            if each.identities[option] not in known:
                known.append(each.identities[option])
            if number := known.index(each.identities[option]):
                row[option] = f"{row[option]}#{number + 1}"
    return rows
