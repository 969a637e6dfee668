"""`load_results`: opening a folder, its shards, or several folders."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import xarray as xr

from jaxopt_rl.storage import migrate
from jaxopt_rl.storage.checkpoints import Checkpoints
from jaxopt_rl.storage.disk import RESULTS
from jaxopt_rl.storage.joining import join, joined_manifest
from jaxopt_rl.storage.manifests import SHARED, Manifest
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
    files = {path: path if path.is_file() else path / RESULTS for path in paths}
    if len(paths) == 1 and (data := migrate.as_saved(files[paths[0]])) is not None:
        return data
    parts = {path: _load(path, file) for path, file in files.items()}
    for (path, first), (other, second) in itertools.combinations(parts.items(), 2):
        if problem := next(_conflicts(first.manifest, second.manifest, shards=False), None):
            raise ValueError(
                f"{path} and {other} cannot be joined: they differ in {problem}. Folders must "
                "agree in their settings, and a label or a name cannot stand for two things."
            )
    return _joined([*parts.values()]).dataset()


def shard_folder(folder: Path, shard: Sequence[int]) -> Path:
    return folder if shard[1] == 1 else folder / f"shard-{shard[0]}-of-{shard[1]}"


def shards_in(folder: Path) -> list[tuple[int, int]]:
    """The index and count of each shard that has stored something. (0, 1) is the folder itself."""
    names = (_SHARD.fullmatch(x.name) for x in folder.glob("shard-*"))
    shards = [(0, 1), *sorted((int(x[1]), int(x[2])) for x in names if x)]
    paths = {shard: shard_folder(folder, shard) for shard in shards}
    return [x for x, path in paths.items() if (path / RESULTS).exists() or Checkpoints(path).any()]


def _joined(parts: list[Results]) -> Results:
    return join(parts, joined_manifest([x.manifest for x in parts])) if parts[1:] else parts[0]


def _load(folder: Path, file: Path) -> Results:
    counts = sorted({count for _, count in shards_in(folder)})
    if len(counts) > 1:
        raise ValueError(f"{folder} mixes sweeps of {' and '.join(map(str, counts))} shards.")
    if counts and counts[0] > 1:
        return _load_shards(folder, counts[0])
    if found := migrate.read(file, sealed=False):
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
        if key := next(_conflicts(parts[0].manifest, manifest, shards=True), None):
            raise ValueError(
                f"In {folder}, shards 0 and {index} are of different sweeps: they differ in "
                f"{key}. Run every shard with the same settings."
            )
    return _joined(parts)


def _conflicts(first: Manifest, second: Manifest, shards: bool) -> Iterator[str]:
    """What keeps two sets of results apart. Shards must also have finished the same calls."""
    for key in SHARED:
        if len({str(value) for x in (first, second) if (value := getattr(x, key))}) > 1:
            yield f"their {key}"
    for (kind, name), a, b in first.pairs(second):
        if a.contradicts(b):
            yield f"the {kind} '{name}'"
        elif not shards and not a.agrees(b):
            yield f"the {kind} '{name}', or nothing shows that it is the same in both"
    if shards:
        ours, theirs = ({x.labels: x for x in y.cells if x.num_episodes} for y in (first, second))
        if ours.keys() != theirs.keys():
            yield "their agents or environments"
        for labels, key in itertools.product(ours, ("num_episodes", "seeds", "traces")):
            if getattr(ours[labels], key) != getattr(theirs[labels], key):
                yield "their code or measures" if key == "traces" else key
