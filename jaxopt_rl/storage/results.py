"""Results as an `xarray.Dataset`, and its file."""

import dataclasses
import io
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from jaxopt_rl.runner.variables import VARIABLES
from jaxopt_rl.storage import disk, manifests
from jaxopt_rl.storage.manifests import (
    Damaged,
    Described,
    Entry,
    Fault,
    Labels,
    Manifest,
    Provenance,
)

DIMS = ("env", "agent", "seed", "episode")
PLAYED, TIME_UNIT = "episodes_played", "time_unit"
VALUES = "optimal_value", "random_value"
# This marker and a checksum are appended to the NetCDF file, whose readers ignore both.
_SEAL = b"jaxopt_rl crc32 "


class Variables(NamedTuple):
    """The shape of each record, and of each final measure."""

    curves: dict[str, tuple[int, ...]]
    finals: dict[str, tuple[int, ...]]

    @classmethod
    def holding(cls, several: Iterable["Variables"]) -> Self:
        several = list(several)
        curves, finals = largest(x.curves for x in several), largest(x.finals for x in several)
        if both := curves.keys() & finals.keys():
            raise ValueError(
                f"'{min(both)}' is the name of both a measure and a final one. Give one of them "
                "another name."
            )
        return cls(curves, finals)


@dataclasses.dataclass
class Runs:
    """Runs of one cell that have played equally long. Arrays have a first axis of runs."""

    labels: Labels
    seeds: np.ndarray
    done: int
    episodes: np.ndarray
    curves: dict[str, np.ndarray]
    finals: dict[str, np.ndarray]
    fault: Fault | None = None
    computed_with: list[Provenance] = dataclasses.field(default_factory=list)
    # The rest is only in checkpoints.
    stamp: str = ""
    release: str = ""
    state: Callable[[], list[np.ndarray]] = list  # read lazily, since states are large
    state_types: list[tuple[tuple[int, ...], np.dtype]] = dataclasses.field(default_factory=list)
    file: int | None = None

    def only(self, chosen: np.ndarray) -> Self:
        """The runs that a mask selects. Their state is not narrowed."""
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
    optimal: np.ndarray  # the `VALUES`: [env, 2], or [env, seed, 2] if some MDP has a seed
    curves: dict[str, np.ndarray]  # [env, agent, seed, episode, ...]
    finals: dict[str, np.ndarray]  # [env, agent, seed, ...]

    def __post_init__(self) -> None:
        self._envs = {label: place for place, label in enumerate(self.manifest.envs)}
        self._agents = {label: place for place, label in enumerate(self.manifest.agents)}
        self._order = np.argsort(self.seeds, stable=True)

    @classmethod
    def empty(
        cls, manifest: Manifest, seeds: np.ndarray, episodes: np.ndarray, variables: Variables
    ) -> Self:
        def unknown(*shape: int) -> np.ndarray:
            return np.full(shape, np.nan, manifest.precision)

        envs, per_seed = len(manifest.envs), any(cell.per_seed for cell in manifest.cells)
        runs = envs, len(manifest.agents), len(seeds)
        optimal = unknown(envs, len(seeds), 2) if per_seed else unknown(envs, 2)
        curves = {name: unknown(*runs, len(episodes), *x) for name, x in variables.curves.items()}
        finals = {name: unknown(*runs, *x) for name, x in variables.finals.items()}
        return cls(manifest, seeds, episodes, np.zeros(runs, np.int32), optimal, curves, finals)

    def place(self, labels: Labels) -> tuple[int, int]:
        return self._envs[labels[0]], self._agents[labels[1]]

    def rows(self, seeds: np.ndarray) -> Any:
        """The seeds' positions on their axis. Consecutive ones give a slice, which is faster."""
        first = int(manifests.locate(seeds[:1], self.seeds, self._order).max(initial=0))
        if np.array_equal(self.seeds[first : first + len(seeds)], seeds):
            return slice(first, first + len(seeds))
        return manifests.locate(seeds, self.seeds, self._order)

    def played_by(self, labels: Labels, seeds: np.ndarray) -> np.ndarray:
        return self.played[self.place(labels)][self.rows(seeds)]

    def variables(self, cell: Entry) -> Variables:
        curves = {name: x for name, x in cell.variables.items() if name in self.curves}
        finals = {name: x for name, x in cell.variables.items() if name in self.finals}
        return Variables(curves, finals)

    def listing(self, labels: Iterable[Labels]) -> Self:
        """The same arrays, with entries for only these cells."""
        cells = self.manifest.only(labels).cells
        return dataclasses.replace(self, manifest=dataclasses.replace(self.manifest, cells=cells))

    def get(self, labels: Labels, seeds: np.ndarray, done: int, variables: Variables) -> Runs:
        place, rows = self.place(labels), self.rows(seeds)
        episodes = self.episodes[self.episodes <= done]
        curves = {
            name: self.curves[name][place][rows, : len(episodes), *map(slice, shape)]
            for name, shape in variables.curves.items()
        }
        finals = {
            name: self.finals[name][place][rows, *map(slice, shape)]
            for name, shape in variables.finals.items()
        }
        return Runs(labels, seeds, done, episodes, curves, finals)

    def runs(self, cell: Entry) -> Iterator[Runs]:
        """A cell's runs, grouped by how many episodes they have played."""
        played = self.played[self.place(cell.labels)]
        for done in np.unique(played[played > 0]).tolist():
            yield self.get(cell.labels, self.seeds[played == done], done, self.variables(cell))

    def put(self, runs: Runs) -> None:
        """Write runs whose records are consecutive. A last record with no column is dropped."""
        place, rows = self.place(runs.labels), self.rows(runs.seeds)
        self.played[place][rows] = runs.done
        if len(runs.episodes):
            first, last = np.searchsorted(self.episodes, runs.episodes[[0, -1]])
            matches = last < len(self.episodes) and self.episodes[last] == runs.episodes[-1]
            columns = slice(first, first + len(runs.episodes) - (not matches))
            for name, values in runs.curves.items():
                copy_into(self.curves[name][place][:, columns], rows, values)
        for name, values in runs.finals.items():
            copy_into(self.finals[name][place], rows, values)

    def take_optimal(self, source: "Results", labels: Labels) -> None:
        """Fill in unknown optimal values, from the runs that a cell has played in `source`."""
        rows, place = manifests.locate(source.seeds, self.seeds, self._order), source.place(labels)
        taken = (rows >= 0) & (source.played[place] > 0)
        known = np.broadcast_to(source.optimal[place[0]], (len(rows), 2))[taken]
        optimal = self.optimal_of(labels[0])
        rows = rows[taken] if self.optimal.ndim > 2 else np.zeros(len(known), int)
        unknown = np.isnan(optimal[rows]).any(-1)
        optimal[rows[unknown]] = known[unknown]

    def optimal_of(self, env: str) -> np.ndarray:
        """A view of an environment's `VALUES`: a row for each seed, or a single one."""
        return self.optimal[self._envs[env], ...].reshape(-1, 2)

    def dataset(self) -> xr.Dataset:
        manifest, cells = self.manifest, self.manifest.cells
        coords: dict[str, Any] = {"seed": self.seeds, "episode": self.episodes}
        for axis, described in ("env", manifest.envs), ("agent", manifest.agents):
            coords |= {axis: list(described), **coordinates(axis, described.values())}
        variables: dict[str, Any] = {}
        for name, values in self.curves.items():
            variables[name] = (*DIMS, *array_dims(name, values.ndim - 4)), values
        for name, values in self.finals.items():
            variables[name] = (*DIMS[:3], *array_dims(name, values.ndim - 3)), values, {"final": 1}
        for column, name in enumerate(VALUES):
            variables[name] = ("env", "seed")[: self.optimal.ndim - 1], self.optimal[..., column]
        notes: dict[str, Any] = {"pooled": self._by_cell("pooled", "U5")}
        if any(cell.outdated for cell in cells):
            notes["outdated"] = self._by_cell("outdated", "?")
        units = [env.time_unit for env in manifest.envs.values()]
        if set(units) != {"episode"}:
            notes[TIME_UNIT] = "env", np.array(units)
        if (self.played < self.episodes[-1]).any():
            notes[PLAYED] = DIMS[:3], self.played
        coords |= {name: x for name, x in notes.items() if name not in variables}
        sources = [source for cell in cells for source in cell.computed_with]
        attributes = {
            "format_version": manifests.FORMAT_VERSION,
            "num_episodes": int(self.episodes[-1]),
            "budget": manifest.budget,
            "engine": "; ".join(dict.fromkeys(cell.engine for cell in cells)),
            "device": "; ".join(dict.fromkeys(x.device for x in sources)),
            "versions": "; ".join(dict.fromkeys(x.versions for x in sources)),
            "settings": manifest.to_json(),
        }
        return _annotated(xr.Dataset(variables, coords, attributes))

    def _by_cell(self, field: str, dtype: str) -> tuple[Any, np.ndarray]:
        table = np.zeros(self.played.shape[:2], dtype)
        for cell in self.manifest.cells:
            table[self.place(cell.labels)] = getattr(cell, field)
        return DIMS[:2], table

    @classmethod
    def of(cls, data: xr.Dataset, source: object) -> Self:
        """From a Dataset with the labels and dimensions that a sweep gave it."""
        manifest = manifests.parse(data.attrs.get("settings", ""), source)
        labels = [data[x].values.tolist() if x in data.dims else None for x in DIMS[:2]]
        as_written = "regret" in data and "optimal_value" in data and data.regret.dims == DIMS
        if not as_written or labels != [list(manifest.envs), list(manifest.agents)]:
            raise Damaged(f"{source} was changed after the sweep wrote it.")
        runs = {str(name): x for name, x in data.items() if x.dims[:3] == DIMS[:3]}
        curves = {name: x.values for name, x in runs.items() if "episode" in x.dims}
        finals = {name: x.values for name, x in runs.items() if name not in curves}
        seeds, episodes = data.seed.values, data.episode.values
        played = np.full(data.regret.shape[:3], episodes[-1], np.int32)
        played = data[PLAYED].values if PLAYED in data.coords else played
        values = np.stack([data[name].values for name in VALUES], -1)
        results = cls(manifest, seeds, episodes, played, values, curves, finals)
        if data.attrs["format_version"] in manifests.RELEASE_OF:
            for cell in manifest.cells:
                results._migrate(cell)
        return results

    def _migrate(self, cell: Entry) -> None:
        """In formats 1 and 2 every cell had every variable, and only the shard's seeds were run."""
        cell.variables = {name: x.shape[4:] for name, x in self.curves.items()}
        cell.per_seed = self.optimal.ndim > 2
        manifest, seeds = self.manifest, manifests.seeds_of(self.manifest.seeds)
        in_shard = seeds[manifests.share(len(seeds), manifest.block, cell.turn, manifest.shard)]
        self.played[self.place(cell.labels)][~np.isin(self.seeds, in_shard)] = 0


def largest(several: Iterable[dict[str, tuple[int, ...]]]) -> dict[str, tuple[int, ...]]:
    """For each name, the smallest shape that holds all shapes given for it."""
    found: dict[str, tuple[int, ...]] = {}
    for name, shape in (item for shapes in several for item in shapes.items()):
        if len(found.setdefault(name, shape)) != len(shape):
            raise ValueError(f"The measure '{name}' must have as many axes in every cell.")
        found[name] = tuple(map(max, found[name], shape))
    return found


def copy_into(target: np.ndarray, rows: Any, values: np.ndarray) -> None:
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


def numbered(described: Iterable[Described]) -> list[manifests.Settings]:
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


def write(path: Path, data: xr.Dataset) -> None:
    # In memory first: HDF5 does not recover from a disk that fills while it writes.
    checked = {name: {"fletcher32": True} for name, values in data.items() if values.size}
    content = data.to_netcdf(engine="h5netcdf", encoding=checked)
    disk.write(path, content, _SEAL, disk.checksum(content))


def read(path: Path) -> xr.Dataset:
    content = memoryview(path.read_bytes())
    end = len(content) - len(_SEAL) - 4
    if content[end:-4] == _SEAL and disk.checksum(content[:end]) != content[-4:]:
        raise Damaged(f"{path} is damaged: its checksum does not match.")
    try:
        data = xr.load_dataset(io.BytesIO(content.obj), engine="h5netcdf")  # type: ignore[arg-type]
    except MemoryError:
        raise
    except Exception as error:  # HDF5 raises nearly anything for a broken file
        raise Damaged(f"{path} is truncated or damaged, or is no results file ({error}).") from None
    version = data.attrs.get("format_version")
    manifests.check_version(int(version) if isinstance(version, np.integer) else version, path)
    if "optimal_value" in data and "random_value" not in data:
        data["random_value"] = xr.full_like(data.optimal_value, np.nan)
    return _annotated(data)


def _annotated(data: xr.Dataset) -> xr.Dataset:
    """The runner's variables say how they are to be shown."""
    for name in VARIABLES.keys() & data.keys():
        data[name].attrs |= VARIABLES[name].attributes()
    return data


def read_unchanged(path: Path) -> Results:
    """Results to build on, which must be just as a sweep wrote them."""
    data = read(path)
    with path.open("rb") as file:
        file.seek(-len(_SEAL) - 4, os.SEEK_END)
        if file.read(len(_SEAL)) != _SEAL and data.attrs["format_version"] > 1:
            raise Damaged(f"{path} was changed after the sweep wrote it.")
    return Results.of(data, path)
