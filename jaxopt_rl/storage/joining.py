"""Several sets of results as one: a folder's old and new runs, its shards, or whole folders."""

import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxopt_rl.storage import manifests, results
from jaxopt_rl.storage.manifests import Entry, Manifest
from jaxopt_rl.storage.results import Results

RESULTS, SETTINGS = "results.nc", "sweep.json"
_SHARD = re.compile(r"shard-(0|[1-9]\d*)-of-([1-9]\d*)", re.ASCII)
Place = str | os.PathLike[str]


def load_results(out: Place | Iterable[Place]) -> xr.Dataset:
    """Open all that sweeps have stored in a folder, or in several.

    Args:
        out: a sweep's folder or its `results.nc`, or a list of those. Shards are merged. Folders
            must agree in their budget and records, and in what each label stands for.

    Returns:
        A Dataset like that of `rl.sweep`. Runs that were never played are NaN, and then the
        coordinate `episodes_played` tells them from broken ones. A damaged file, an unfinished
        sweep or a missing shard is an error that names it.
    """
    paths = [Path(x).expanduser() for x in ([out] if isinstance(out, str | os.PathLike) else out)]
    if not paths:
        raise ValueError("load_results needs at least one folder.")
    if len(paths) == 1:
        data = _load(paths[0])
    else:
        data = _join_folders({x: Results.of(_load(x), x) for x in paths}).dataset()
    warn_of_outdated(data)
    return data


def warn_of_outdated(data: xr.Dataset) -> None:
    if "outdated" in data.coords:
        cells = (
            f"'{data.agent[j].item()}' on '{data.env[i].item()}'"
            for i, j in np.argwhere(data.outdated.values)
        )
        warnings.warn(
            f"The runs of {', '.join(cells)} are of an earlier version of that agent or "
            "environment than other cells hold. Run them with --refresh (refresh=True).",
            stacklevel=3,
        )


def shard_folder(folder: Path, shard: Sequence[int]) -> Path:
    return folder if shard[1] == 1 else folder / f"shard-{shard[0]}-of-{shard[1]}"


def shards_in(folder: Path) -> list[tuple[int, int]]:
    """Those that hold a sweep."""
    used = {x.parent.name for name in (RESULTS, SETTINGS) for x in folder.glob(f"shard-*/{name}")}
    return sorted((int(x[1]), int(x[2])) for x in map(_SHARD.fullmatch, used) if x)


def _load(folder: Path) -> xr.Dataset:
    if folder.is_file():
        return results.read(folder)
    if shards := shards_in(folder):
        return _load_shards(folder, sorted({count for _, count in shards})).dataset()
    if (folder / RESULTS).exists():
        return results.read(folder / RESULTS)
    if (folder / SETTINGS).exists():
        raise ValueError(f"The sweep in {folder} has not finished. Run it again to resume it.")
    raise ValueError(f"{folder} holds no results: there is no {RESULTS} in it.")


def _load_shards(folder: Path, counts: list[int]) -> Results:
    if len(counts) > 1:
        raise ValueError(f"{folder} mixes sweeps of {' and '.join(map(str, counts))} shards.")
    shards = [(index, counts[0]) for index in range(counts[0])]
    paths = {f"{i}/{n}": shard_folder(folder, (i, n)) / RESULTS for i, n in shards}
    if missing := [name for name, path in paths.items() if not path.exists()]:
        raise ValueError(
            f"{folder} lacks the results of shard {', '.join(missing)}. Run the sweep again with "
            f"--shard {missing[0]}{', and likewise the others' if missing[1:] else ''}."
        )
    parts = [results.read_own(path) for path in paths.values()]
    for shard, (name, path), part in zip(shards, paths.items(), parts, strict=True):
        if part.manifest.shard != shard:
            raise ValueError(
                f"{path} holds shard {part.manifest.shard[0]}/{part.manifest.shard[1]}. Run the "
                f"sweep again with --shard {name} --overwrite."
            )
        if key := disagreement(parts[0].manifest, part.manifest):
            raise ValueError(
                f"In {folder}, shards 0 and {shard[0]} are of different sweeps: they differ in "
                f"{key}. Run every shard with the same settings."
            )
    _warn_if_unsure(parts, f"The shards in {folder}", "Run each shard again to check it.")
    return join(parts)


def disagreement(first: Manifest, second: Manifest) -> str | None:
    """What shows two shards to be of different sweeps."""
    for key in "budget", "records", "precision", "seeds", "block":
        if getattr(first, key) != getattr(second, key):
            return key
    if first.entries.keys() != second.entries.keys():
        return "their agents or environments"
    for one, other in zip(first.cells, second.only(first.entries).cells, strict=True):
        keys = [
            x
            for x in ("num_episodes", "seeds", "engine", "tile_size", "turn")
            if getattr(one, x) != getattr(other, x)
        ]
        if one.variables.keys() != other.variables.keys() and one.variables and other.variables:
            keys.append("their measures")
        for key in [*keys, *_conflicts(one, other)]:
            return key
    return None


def _conflicts(one: Entry, other: Entry) -> Iterator[str]:
    """What two entries show to be different things under one label."""
    a, b = one.fingerprint, other.fingerprint
    tables = a.tables != b.tables and a.tables and b.tables
    if one.env == other.env and (a.mdp != b.mdp or tables) and _same_draws(one, other):
        yield f"the environment '{one.env}'"
    if one.agent != other.agent:
        return
    traced = one.env == other.env and a.diagnostics == b.diagnostics and all([a.code, b.code])
    traced = traced and one.seeds[0][0] == other.seeds[0][0]  # whose MDP the trace was made in
    edited = (
        a.code != b.code if traced else a.bytecode != b.bytecode and not (a.source and b.source)
    )
    if a.agent != b.agent or (a.comparable(b) and edited):
        yield f"the agent '{one.agent}'"
    elif traced and a.comparable(b) and a.measure != b.measure and one.variables == other.variables:
        yield f"the measures of '{one.agent}' on '{one.env}'"


def _same_draws(one: Entry, other: Entry) -> bool:
    """Whether their digests cover the same MDPs, if an environment has one for each seed."""
    return one.seeds == other.seeds or not (one.per_seed and other.per_seed)


def _join_folders(parts: dict[Path, Results]) -> Results:
    listed = list(parts.items())
    for number, (path, part) in enumerate(listed):
        for earlier_path, earlier in listed[:number]:
            for key in "budget", "records":
                if getattr(earlier.manifest, key) != getattr(part.manifest, key):
                    raise ValueError(
                        f"{earlier_path} and {path} cannot be joined: they differ in their {key}."
                    )
            for thing in _clashes(earlier, part):
                raise ValueError(
                    f"{earlier_path} and {path} differ in {thing}, and one label cannot stand for "
                    "two things. Run one of them under another label."
                )
    _warn_if_unsure([*parts.values()], "These folders", "Check that they had the same code.")
    return join([*parts.values()])


def _clashes(first: Results, second: Results) -> Iterator[str]:
    entries = [[x for x in part.manifest.cells if not x.outdated] for part in (first, second)]
    rows = manifests.locate(first.seeds, second.seeds)
    for one in entries[0]:
        for other in (x for x in entries[1] if x.env == one.env or x.agent == one.agent):
            yield from _conflicts(one, other)
            if one.env == other.env and one.per_seed and other.per_seed:
                ours = first.optimal[first.place(one.labels)[0]][rows >= 0]
                theirs = second.optimal[second.place(other.labels)[0]][rows[rows >= 0]]
                settings = (x.manifest.envs[one.env].settings for x in (first, second))
                if (abs(ours - theirs) > 1e-5 * abs(ours)).any() or next(settings) != next(
                    settings
                ):
                    yield f"the environment '{one.env}'"
    for labels in first.manifest.entries.keys() & second.manifest.entries.keys():
        if first.manifest.entries[labels].outdated != second.manifest.entries[labels].outdated:
            yield f"the runs of '{labels[1]}' on '{labels[0]}', which are outdated in one"


def _warn_if_unsure(parts: Sequence[Results], subject: str, cure: str) -> None:
    """Users' code under one label can be compared only if the same packages traced it."""
    seen: dict[str, manifests.Fingerprint] = {}
    for part in parts:
        own = {x.agent: x.fingerprint for x in part.manifest.cells if not x.fingerprint.source}
        if any(
            x.release != seen[k].release or x.tracer != seen[k].tracer
            for k, x in own.items()
            if k in seen
        ):
            warnings.warn(
                f"{subject} were computed under different packages, so an edit of your agent or "
                f"measure between them would not show. {cure}",
                stacklevel=4,
            )
            return
        seen |= own


def join(parts: Sequence[Results], manifest: Manifest | None = None) -> Results:
    """Each run from the parts that played it longest. A part gives only the cells it lists."""
    manifest = manifest or _joined_manifest([part.manifest for part in parts])
    parts = [part.listing(manifest.entries) for part in parts]
    seeds = manifests.seeds_of(manifest.seeds)
    seeds = seeds[np.isin(seeds, np.concatenate([part.seeds for part in parts]))]
    last = max(part.longest() for part in parts) or max(x.num_episodes for x in manifest.cells)
    episodes = np.array([*(k for k in manifest.records if k < last), last], np.int32)
    curves, finals = variables(parts)
    per_seed = any(cell.per_seed for cell in manifest.cells)
    whole = Results.empty(manifest, seeds, episodes, curves.items(), finals.items(), per_seed)
    longest = np.zeros_like(whole.played)
    for part in parts:
        rows = manifests.locate(part.seeds, seeds)
        for cell in part.manifest.cells:
            played = part.played[part.place(cell.labels)]
            np.maximum.at(longest[whole.place(cell.labels)], rows[rows >= 0], played[rows >= 0])
    for part in reversed(parts):
        _copy(part, whole, longest)
    return whole


def variables(parts: Sequence[Results]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The shapes of the records and of the finals that the listed cells have."""
    shapes = [
        (x, item) for x in parts for cell in x.manifest.cells for item in cell.variables.items()
    ]
    curves = results.largest(item for part, item in shapes if item[0] in part.curves)
    finals = results.largest(item for part, item in shapes if item[0] in part.finals)
    if both := curves.keys() & finals.keys():
        raise ValueError(
            f"'{min(both)}' is the name of both a measure and a final one. Give one of them "
            "another name."
        )
    return curves, finals


def _joined_manifest(parts: Sequence[Manifest]) -> Manifest:
    whole = functools.reduce(
        lambda a, b: a.updated(b) if a.entries.keys() != b.entries.keys() else a, parts
    )
    seeds = functools.reduce(manifests.union, (manifests.seeds_of(x.seeds) for x in parts))
    listed, cells = [part.entries for part in parts], []
    for labels in whole.entries:
        same = [entries[labels] for entries in listed if labels in entries]
        cell = dataclasses.replace(same[0], num_episodes=max(x.num_episodes for x in same))
        cell.variables = results.largest(item for x in same for item in x.variables.items())
        cell.computed_with = manifests.pooled_sources(y for x in same for y in x.computed_with)
        cell.fault = min((x.fault for x in same if x.fault), key=lambda x: x.seed, default=None)
        cells.append(cell)
    precision = max(part.precision for part in parts)
    return dataclasses.replace(
        whole, seeds=manifests.ranges(seeds), shard=(0, 1), precision=precision, cells=cells
    )


def _copy(part: Results, whole: Results, longest: np.ndarray) -> None:
    rows = manifests.locate(part.seeds, whole.seeds)
    # Only a part's last record can be off the timetable, and so missing from the whole's.
    shared = int(np.isin(part.episodes, whole.episodes).sum())
    for cell in part.manifest.only(whole.manifest.entries).cells:
        source, target = part.place(cell.labels), whole.place(cell.labels)
        played = part.played[source]
        taken = np.flatnonzero((rows >= 0) & (played > 0))
        taken = taken[played[taken] == longest[target][rows[taken]]]
        counted = played[taken]
        if whole.episodes[-1] not in part.episodes:
            # A run without the last record must not look complete, and so broken.
            counted[counted == whole.episodes[-1]] = whole.episodes[:-1].max(initial=0)
        whole.played[target][rows[taken]] = counted
        for name in cell.variables:
            if name in part.curves:
                results.copy_into(
                    whole.curves[name][target],
                    rows[taken],
                    part.curves[name][source][taken, :shared],
                )
            else:
                results.copy_into(
                    whole.finals[name][target], rows[taken], part.finals[name][source][taken]
                )
        known = np.broadcast_to(part.optimal[source[0]], rows.shape)[taken]
        if whole.optimal.ndim > 1:
            whole.optimal[target[0], rows[taken]] = known
        elif len(known):
            whole.optimal[target[0]] = known[0]


def part_of(shards: Sequence[Manifest], asked: Manifest) -> Manifest:
    """The joined manifest of these shards, for only the cells and seeds of one call."""
    whole = _joined_manifest(shards).only(asked.entries)
    return dataclasses.replace(whole, seeds=asked.seeds, envs=asked.envs, agents=asked.agents)
