"""`load_results`: opening a folder, its shards, or several folders."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import xarray as xr

from jaxopt_rl.storage import migrate
from jaxopt_rl.storage.checkpoints import Checkpoints
from jaxopt_rl.storage.disk import RESULTS
from jaxopt_rl.storage.joining import join, joined_manifest
from jaxopt_rl.storage.manifests import Manifest
from jaxopt_rl.storage.results import Results

_SHARD = re.compile(r"shard-(0|[1-9]\d*)-of-([1-9]\d*)", re.ASCII)
Place = str | os.PathLike[str]


def load_results(out: Place | Iterable[Place]) -> xr.Dataset:
    """Open all that sweeps have stored in a folder, or in several.

    Args:
        out: a sweep's folder or its `results.nc`, or a list of those. Shards are merged. Folders
            must agree in their budget, records and kind of random key, and in what each label and
            each measure's name stands for.

    Returns:
        A Dataset like that of `rl.sweep`. Runs that were never played are NaN, and then the
        coordinate `episodes_played` tells them from broken ones. A damaged file, an unfinished
        sweep or a missing shard is an error that names it.
    """
    paths = [Path(x).expanduser() for x in ([out] if isinstance(out, str | os.PathLike) else out)]
    if not paths:
        raise ValueError("load_results needs at least one folder.")
    if len(paths) == 1 and (data := migrate.as_saved(_file_of(paths[0]))) is not None:
        return data
    parts = {path: _load(path) for path in paths}
    for (path, first), (other, second) in itertools.combinations(parts.items(), 2):
        if problem := _obstacle(first.manifest, second.manifest):
            raise ValueError(f"{path} and {other} cannot be joined: {problem}")
    return _joined([*parts.values()]).dataset()


def shard_folder(folder: Path, shard: Sequence[int]) -> Path:
    return folder if shard[1] == 1 else folder / f"shard-{shard[0]}-of-{shard[1]}"


def shards_in(folder: Path) -> list[tuple[int, int]]:
    """The index and count of each shard that has stored something. (0, 1) is the folder itself."""
    names = (_SHARD.fullmatch(x.name) for x in folder.glob("shard-*"))
    shards = [(0, 1), *sorted((int(x[1]), int(x[2])) for x in names if x)]
    paths = {shard: shard_folder(folder, shard) for shard in shards}
    return [x for x, path in paths.items() if (path / RESULTS).exists() or Checkpoints(path).any()]


def _file_of(path: Path) -> Path:
    return path if path.is_file() else path / RESULTS


def _joined(parts: list[Results]) -> Results:
    return join(parts, joined_manifest([x.manifest for x in parts])) if parts[1:] else parts[0]


def _load(folder: Path) -> Results:
    counts = sorted({count for _, count in shards_in(folder)})
    if len(counts) > 1:
        raise ValueError(f"{folder} mixes sweeps of {' and '.join(map(str, counts))} shards.")
    if counts and counts[0] > 1:
        return _load_shards(folder, counts[0])
    if found := migrate.read(_file_of(folder), sealed=False):
        return found
    if counts:
        raise ValueError(f"The sweep in {folder} has not finished. Run it again to resume it.")
    raise ValueError(f"{folder} holds no results: there is no {RESULTS} in it.")


def _load_shards(folder: Path, count: int) -> Results:
    found = [migrate.read(shard_folder(folder, (i, count)) / RESULTS) for i in range(count)]
    if missing := [f"{index}/{count}" for index, part in enumerate(found) if part is None]:
        raise ValueError(
            f"{folder} lacks the results of shard {', '.join(missing)}. Run the sweep again with "
            f"--shard {missing[0]}{', and likewise the others' if missing[1:] else ''}. To open "
            "only the finished shards, list their folders."
        )
    parts = list(filter(None, found))
    for index, manifest in enumerate(part.manifest for part in parts):
        if manifest.shard != (index, count):
            raise ValueError(
                f"{shard_folder(folder, (index, count))} holds shard {manifest.shard[0]}/"
                f"{manifest.shard[1]}. Run it again with --shard {index}/{count} --overwrite."
            )
        if key := _unshared(parts[0].manifest, manifest) or _uneven(parts[0].manifest, manifest):
            raise ValueError(
                f"In {folder}, shards 0 and {index} are of different sweeps: they differ in "
                f"{key}. Run every shard with the same settings."
            )
    return _joined(parts)


def _unshared(first: Manifest, second: Manifest) -> str | None:
    """What shows that two sets of results cannot be one."""
    for key in "budget", "records", "generator":
        ours, theirs = getattr(first, key), getattr(second, key)
        if ours and theirs and ours != theirs:
            return f"their {key}"
    name = first.contradiction(second)
    return name and "the {} '{}'".format(*name)


def _uneven(first: Manifest, second: Manifest) -> str | None:
    """What shows that two shards have not finished the same calls."""
    ours, theirs = ({x.labels: x for x in y.cells if x.num_episodes} for y in (first, second))
    if ours.keys() != theirs.keys():
        return "their agents or environments"
    for labels, key in itertools.product(ours, ("num_episodes", "seeds", "traces")):
        if getattr(ours[labels], key) != getattr(theirs[labels], key):
            return "their measures" if key == "traces" else key
    return None


def _obstacle(first: Manifest, second: Manifest) -> str | None:
    if key := _unshared(first, second):
        return f"they differ in {key}. One label or name cannot stand for two things."
    for (kind, name), ours, theirs in first.pairs(second):
        if not ours.agrees(theirs):
            return (
                f"they differ in the {kind} '{name}', or nothing shows that it is the same in "
                "both. Give it another name in one, or run one folder's sweep into the other."
            )
    return None
