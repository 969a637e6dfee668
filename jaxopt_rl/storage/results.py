"""Results as an `xarray.Dataset`, and its file."""

import dataclasses
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr

from jaxopt_rl.storage import disk, manifests
from jaxopt_rl.storage.manifests import Damaged, Described, Entry, Labels, Manifest

DIMS = ("env", "agent", "seed", "episode")
PLAYED = "episodes_played"
# It follows the NetCDF file, whose readers ignore it, and a checksum of that file follows it.
_SEAL = b"jaxopt_rl crc32 "


@dataclasses.dataclass
class Results:
    """A Dataset's arrays. Their first axes are the manifest's environments and agents."""

    manifest: Manifest
    seeds: np.ndarray
    episodes: np.ndarray
    played: np.ndarray  # [env, agent, seed]: the episodes of each run; later records are NaN
    optimal: np.ndarray  # [env], or [env, seed] if some MDP depends on the seed
    curves: dict[str, np.ndarray]  # [env, agent, seed, episode, ...]
    finals: dict[str, np.ndarray]  # [env, agent, seed, ...]

    def __post_init__(self) -> None:
        axes = self.manifest.envs, self.manifest.agents
        self._places = [{label: place for place, label in enumerate(axis)} for axis in axes]

    @classmethod
    def empty(
        cls,
        manifest: Manifest,
        seeds: np.ndarray,
        episodes: np.ndarray,
        curves: Iterable[tuple[str, tuple[int, ...]]],
        finals: Iterable[tuple[str, tuple[int, ...]]],
        per_seed: bool,
    ) -> Self:
        """Room for variables of these names and shapes."""
        runs, dtype = (len(manifest.envs), len(manifest.agents), len(seeds)), manifest.precision
        optimal = np.full(runs[::2] if per_seed else runs[0], np.nan, dtype)
        shapes = largest(curves), largest(finals)
        if both := shapes[0].keys() & shapes[1].keys():
            raise ValueError(f"'{min(both)}' is the name of both a measure and a final one.")
        arrays = (
            {name: np.full((*lead, *shape), np.nan, dtype) for name, shape in own.items()}
            for lead, own in zip([(*runs, len(episodes)), runs], shapes, strict=True)
        )
        return cls(manifest, seeds, episodes, np.zeros(runs, np.int32), optimal, *arrays)

    def place(self, labels: Labels) -> tuple[int, int]:
        return self._places[0][labels[0]], self._places[1][labels[1]]

    def listing(self, labels: Iterable[Labels]) -> Self:
        """The same arrays, with entries for only these cells."""
        cells = self.manifest.only(labels).cells
        return dataclasses.replace(self, manifest=dataclasses.replace(self.manifest, cells=cells))

    def longest(self) -> int:
        """The most episodes that a run of a listed cell has played."""
        played = (self.played[self.place(x.labels)] for x in self.manifest.cells)
        return max((int(x.max(initial=0)) for x in played), default=0)

    def dataset(self) -> xr.Dataset:
        manifest, cells = self.manifest, self.manifest.cells
        coords: dict[str, Any] = {"seed": self.seeds, "episode": self.episodes}
        for axis, described in ("env", manifest.envs), ("agent", manifest.agents):
            coords |= {axis: list(described), **coordinates(axis, described.values())}
        variables: dict[str, Any] = {
            name: ((*dims, *own_axes(name, values.ndim - len(dims))), values, marks)
            for dims, arrays, marks in (
                (DIMS, self.curves, {}),
                (DIMS[:3], self.finals, {"final": 1}),
            )
            for name, values in arrays.items()
        }
        variables["optimal_value"] = ("env", "seed")[: self.optimal.ndim], self.optimal
        notes: dict[str, Any] = {"pooled": self._by_cell("pooled", "U5")}
        if any(cell.outdated for cell in cells):
            notes["outdated"] = self._by_cell("outdated", "?")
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
        return xr.Dataset(variables, coords, attributes)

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
        results = cls(manifest, seeds, episodes, played, data.optimal_value.values, curves, finals)
        if data.attrs["format_version"] in manifests.RELEASE_OF:
            for cell in manifest.cells:
                results._migrate(cell)
        return results

    def _migrate(self, cell: Entry) -> None:
        """Every cell had every variable, and just the runs that fell to the shard."""
        cell.variables = {name: x.shape[4:] for name, x in self.curves.items()}
        cell.per_seed = self.optimal.ndim > 1
        manifest, seeds = self.manifest, manifests.seeds_of(self.manifest.seeds)
        own = seeds[manifests.share(len(seeds), manifest.block, cell.turn, manifest.shard)]
        self.played[self.place(cell.labels)] *= np.isin(self.seeds, own)


def largest(shapes: Iterable[tuple[str, tuple[int, ...]]]) -> dict[str, tuple[int, ...]]:
    """For each name, the least shape that holds all of its own."""
    found: dict[str, tuple[int, ...]] = {}
    for name, shape in shapes:
        if len(found.setdefault(name, shape)) != len(shape):
            raise ValueError(f"The measure '{name}' must have as many axes in every cell.")
        found[name] = tuple(map(max, found[name], shape))
    return found


def copy_into(target: np.ndarray, rows: Any, values: np.ndarray) -> None:
    """`target[rows] = values`, as far as both reach along the other axes."""
    common = tuple(
        slice(min(sizes)) for sizes in zip(target.shape[1:], values.shape[1:], strict=True)
    )
    target[rows, *common] = values[:, *common]


def own_axes(name: str, count: int) -> list[str]:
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
    return data


def read_own(path: Path) -> Results:
    """Results to build on, which must be just as a sweep wrote them."""
    data = read(path)
    with path.open("rb") as file:
        file.seek(-len(_SEAL) - 4, os.SEEK_END)
        if file.read(len(_SEAL)) != _SEAL and data.attrs["format_version"] > 1:
            raise Damaged(f"{path} was changed after the sweep wrote it.")
    return Results.of(data, path)
