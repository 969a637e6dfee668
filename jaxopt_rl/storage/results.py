"""Results as an `xarray.Dataset`, its file, and the merging of shards."""

import io
import json
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxopt_rl.storage import disk, manifests
from jaxopt_rl.storage.manifests import Damaged, Manifest
from jaxopt_rl.storage.settings import coordinates

RESULTS, SETTINGS = "results.nc", "sweep.json"
DIMS = ("env", "agent", "seed", "episode")
_SHARD = re.compile(r"shard-(0|[1-9]\d*)-of-([1-9]\d*)", re.ASCII)
# It follows the NetCDF file, whose readers ignore it, and a checksum of that file follows it.
_SEAL = b"jaxopt_rl crc32 "
# What shards of one sweep may differ in.
_OWN = "shard", "computed_with", "faults", "code_basis"


def shard_folder(folder: Path, shard: Sequence[int]) -> Path:
    return folder if shard[1] == 1 else folder / f"shard-{shard[0]}-of-{shard[1]}"


def shards_in(folder: Path) -> list[tuple[int, int]]:
    """Those that hold a sweep."""
    used = {
        path.parent.name for name in (RESULTS, SETTINGS) for path in folder.glob(f"shard-*/{name}")
    }
    return sorted((int(x[1]), int(x[2])) for x in map(_SHARD.fullmatch, used) if x)


def assemble(
    manifest: Manifest,
    seeds: np.ndarray,
    episodes: np.ndarray,
    curves: dict[str, np.ndarray],
    optimal_values: np.ndarray,
) -> xr.Dataset:
    coords: dict[str, Any] = {"seed": seeds, "episode": episodes}
    for axis in "env", "agent":
        entries = manifest[f"{axis}s"]
        coords[axis] = [str(label) for label in entries]
        coords |= coordinates(axis, (entry["settings"] for entry in entries.values()))
    variables: dict[str, Any] = {
        name: ((*DIMS, *own_axes(name, values.ndim - len(DIMS))), values)
        for name, values in curves.items()
    }
    variables["optimal_value"] = ("env", "seed")[: optimal_values.ndim], optimal_values
    sources = manifest["computed_with"]
    attributes = {
        **{key: manifest[key] for key in ("format_version", "num_episodes", "budget")},
        "engine": "; ".join(dict.fromkeys(cell["engine"] for cell in manifest["cells"])),
        **{x: "; ".join(dict.fromkeys(y[x] for y in sources)) for x in ("device", "versions")},
        "settings": json.dumps(manifest),
    }
    return xr.Dataset(variables, coords, attributes)


def own_axes(name: str, count: int) -> list[str]:
    """The dimensions of a measure that is an array."""
    return [f"{name}_{axis}" for axis in range(count)]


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


def read_own(path: Path) -> tuple[xr.Dataset, Manifest]:
    """Results to build on, which must be just as a sweep wrote them."""
    data = read(path)
    manifest = manifest_of(data, path)
    labels = [data[x].values.tolist() if x in data.dims else None for x in ("env", "agent")]
    with path.open("rb") as file:
        file.seek(-len(_SEAL) - 4, os.SEEK_END)
        sealed = file.read(len(_SEAL)) == _SEAL or data.attrs["format_version"] == 1
    if not sealed or labels != [list(manifest["envs"]), list(manifest["agents"])]:
        raise Damaged(f"{path} was changed after the sweep wrote it.")
    return data, manifest


def manifest_of(data: xr.Dataset, path: object) -> Manifest:
    return manifests.parse(data.attrs.get("settings", ""), path)


def load_results(out: str | os.PathLike[str]) -> xr.Dataset:
    """Open what a sweep stored.

    Args:
        out: the sweep's folder, or its `results.nc`. Shards are merged.

    Returns:
        The Dataset that `rl.sweep` returned. A damaged file, an unfinished sweep or a missing shard
        is an error that names it.
    """
    folder = Path(out).expanduser()
    if folder.is_file():
        return read(folder)
    if shards := shards_in(folder):
        return _load_shards(folder, shards)
    if (folder / RESULTS).exists():
        return read(folder / RESULTS)
    if (folder / SETTINGS).exists():
        raise ValueError(f"The sweep in {folder} has not finished. Run it again to resume it.")
    raise ValueError(f"{folder} holds no results: there is no {RESULTS} in it.")


def _load_shards(folder: Path, shards: list[tuple[int, int]]) -> xr.Dataset:
    counts = sorted({count for _, count in shards})
    if len(counts) > 1:
        raise ValueError(f"{folder} mixes sweeps of {' and '.join(map(str, counts))} shards.")
    paths = [shard_folder(folder, (index, counts[0])) / RESULTS for index in range(counts[0])]
    missing = [f"{index}/{counts[0]}" for index, path in enumerate(paths) if not path.exists()]
    if missing:
        raise ValueError(
            f"{folder} lacks the results of shard {', '.join(missing)}. Run the sweep again with "
            f"--shard {missing[0]}{', and likewise the others' if missing[1:] else ''}."
        )
    parts, stored = zip(*map(read_own, paths), strict=True)
    for index, other in enumerate(stored):
        if other["shard"] != [index, counts[0]]:
            raise ValueError(
                f"{paths[index]} holds shard {other['shard'][0]}/{other['shard'][1]}. Run the "
                f"sweep again with --shard {index}/{counts[0]} --overwrite."
            )
        if key := disagreement(stored[0], other):
            raise ValueError(
                f"In {folder}, shards 0 and {index} are of different sweeps: they differ in "
                f"{key}. Run every shard with the same settings."
            )
    if len({json.dumps([cell["code"] for cell in x["cells"]]) for x in stored}) > 1:
        warnings.warn(
            f"The shards in {folder} were computed under different packages, so an edit of your "
            "agent or measure between them would not show. Run each shard again to check it.",
            stacklevel=3,
        )
    return merge(parts, stored)


def disagreement(first: Manifest, second: Manifest) -> str | None:
    """A key that shows two shards to be of different sweeps."""
    comparable = first["code_basis"] == second["code_basis"]

    def text(manifest: Manifest, key: str) -> str:
        if key == "cells" and not comparable:
            return json.dumps(
                [x | {"code": bool(x["code"])} for x in manifest[key]], sort_keys=True
            )
        return json.dumps(manifest[key], sort_keys=key == "cells")

    keys = sorted(first.keys() & second.keys() - {*_OWN})
    keys = [key for key in keys if "" not in (first[key], second[key])]
    return next((key for key in keys if text(first, key) != text(second, key)), None)


def merge(parts: Sequence[xr.Dataset], stored: Sequence[Manifest]) -> xr.Dataset:
    """Every shard of a sweep, in order, as one Dataset."""
    first, seeds = parts[0], manifests.seeds_of(stored[0])
    whole: Manifest = stored[0] | {"shard": [0, 1]}
    whole |= {key: [x for each in stored for x in each[key]] for key in ("computed_with", "faults")}
    curves = {
        str(name): np.empty((*x.shape[:2], len(seeds), *x.shape[3:]), x.dtype)
        for name, x in first.items()
        if name != "optimal_value"
    }
    values = first.optimal_value.values
    optimal = np.empty((len(values), len(seeds)), values.dtype) if values.ndim > 1 else values
    for index, part in enumerate(parts):
        held = manifests.locate(part.seed.values, seeds)
        for place, cell in zip(np.ndindex(first.regret.shape[:2]), whole["cells"], strict=True):
            own = manifests.share(len(seeds), whole["block"], cell["turn"], (index, len(parts)))
            rows = manifests.locate(own, held)
            if (rows < 0).any() or part.data_vars.keys() != first.data_vars.keys():
                raise ValueError(f"Shard {index} lacks some of its runs. Run it again.")
            for name, merged in curves.items():
                merged[place][own] = part[name].values[place][rows]
        if values.ndim > 1:
            optimal[:, held] = part.optimal_value.values
    return assemble(whole, seeds, first.episode.values, curves, optimal)
