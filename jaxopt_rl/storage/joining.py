"""Several sets of results as one: a folder's old and new runs, its shards, or whole folders."""

import dataclasses
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from jaxopt_rl.storage import manifests, results
from jaxopt_rl.storage.manifests import Entry, Labels, Manifest
from jaxopt_rl.storage.results import Results, Variables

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
        envs, agents = data.env.values, data.agent.values
        cells = (f"'{agents[j]}' on '{envs[i]}'" for i, j in np.argwhere(data.outdated.values))
        warnings.warn(
            f"The runs of {', '.join(cells)} are of an earlier version of that agent or "
            "environment than other cells hold. Run them with --refresh (refresh=True).",
            stacklevel=3,
        )


def shard_folder(folder: Path, shard: Sequence[int]) -> Path:
    return folder if shard[1] == 1 else folder / f"shard-{shard[0]}-of-{shard[1]}"


def shards_in(folder: Path) -> list[tuple[int, int]]:
    """The index and count of each shard whose folder holds a sweep."""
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
    parts = [results.read_unchanged(path) for path in paths.values()]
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
    """The first difference which shows that two shards are of different sweeps, if any."""
    for key in "budget", "records", "precision", "seeds", "block":
        if getattr(first, key) != getattr(second, key):
            return key
    if first.entries.keys() != second.entries.keys():
        return "their agents or environments"
    for one, other in zip(first.cells, second.only(first.entries).cells, strict=True):
        for key in "num_episodes", "seeds", "engine", "tile_size", "turn":
            if getattr(one, key) != getattr(other, key):
                return key
        if one.variables and other.variables and one.variables.keys() != other.variables.keys():
            return "their measures"
        if conflict := _conflict(one, other):
            return conflict
    return None


def _conflict(one: Entry, other: Entry) -> str | None:
    """The environment, agent or measure that has one label in both entries but differs."""
    a, b, same_env = one.fingerprint, other.fingerprint, one.env == other.env
    # With an MDP for each seed, the digests cover the same MDPs only if the seeds are the same.
    same_draws = one.seeds == other.seeds or not (one.per_seed and other.per_seed)
    if same_env and same_draws and not a.same_mdp(b):
        return f"the environment '{one.env}'"
    if one.agent != other.agent:
        return None
    # A trace is made in the MDP of the first seed.
    same_seed = one.seeds[0][0] == other.seeds[0][0]
    by_trace = same_env and same_seed and a.diagnostics == b.diagnostics and all([a.code, b.code])
    edited = a.code != b.code if by_trace else a.bytecode != b.bytecode
    if a.agent != b.agent or (a.comparable(b) and edited):
        return f"the agent '{one.agent}'"
    if by_trace and a.comparable(b) and a.measure != b.measure and one.variables == other.variables:
        return f"the measures of '{one.agent}' on '{one.env}'"
    return None


def _join_folders(parts: dict[Path, Results]) -> Results:
    for (path, first), (other_path, second) in itertools.combinations(parts.items(), 2):
        for key in "budget", "records":
            if getattr(first.manifest, key) != getattr(second.manifest, key):
                raise ValueError(
                    f"{path} and {other_path} cannot be joined: they differ in their {key}."
                )
        if clash := _clash(first, second):
            raise ValueError(
                f"{path} and {other_path} differ in {clash}, and one label cannot stand for "
                "two things. Run one of them under another label."
            )
    _warn_if_unsure([*parts.values()], "These folders", "Check that they had the same code.")
    return join([*parts.values()])


def _clash(first: Results, second: Results) -> str | None:
    for one, other in itertools.product(first.manifest.cells, second.manifest.cells):
        if one.labels == other.labels and one.outdated != other.outdated:
            return f"the runs of '{one.agent}' on '{one.env}', which are outdated in one"
        if one.outdated or other.outdated or (one.env != other.env and one.agent != other.agent):
            continue
        if conflict := _conflict(one, other):
            return conflict
        both_per_seed = one.env == other.env and one.per_seed and other.per_seed
        if both_per_seed and _other_generator(one.env, first, second):
            return f"the environment '{one.env}'"
    return None


def _other_generator(env: str, first: Results, second: Results) -> bool:
    """Where the seeds differ, only settings and optimal values can tell two functions apart."""
    one, other = first.manifest.envs[env], second.manifest.envs[env]
    if (one.settings, one.time_unit) != (other.settings, other.time_unit):
        return True
    _, rows, other_rows = np.intersect1d(first.seeds, second.seeds, return_indices=True)
    ours, theirs = first.optimal_of(env)[rows, 0], second.optimal_of(env)[other_rows, 0]
    return bool((abs(ours - theirs) > 1e-5 * abs(ours)).any())


def _warn_if_unsure(parts: Sequence[Results], subject: str, cure: str) -> None:
    """Users' code under one label can be compared only if the same packages traced it."""
    seen: dict[str, tuple[str, str]] = {}
    for part in parts:
        cells = (x for x in part.manifest.cells if not x.fingerprint.source)
        packages = {x.agent: (x.fingerprint.release, x.fingerprint.tracer) for x in cells}
        if any(seen.setdefault(agent, x) != x for agent, x in packages.items()):
            warnings.warn(
                f"{subject} were computed under different packages, so an edit of your agent or "
                f"measure between them would not show. {cure}",
                stacklevel=4,
            )
            return


def join(parts: Sequence[Results], manifest: Manifest | None = None) -> Results:
    """Each run from the parts that played it longest. A part gives only the cells it lists."""
    manifest = manifest or joined_manifest([part.manifest for part in parts])
    wanted = manifest.entries
    cells = [(part, x) for part in parts for x in part.manifest.cells if x.labels in wanted]
    seeds = manifests.seeds_of(manifest.seeds)
    seeds = seeds[np.isin(seeds, np.concatenate([part.seeds for part in parts]))]
    last = max(part.played[part.place(cell.labels)].max(initial=0) for part, cell in cells)
    last = last or max(cell.num_episodes for cell in manifest.cells)
    episodes = np.array([*(k for k in manifest.records if k < last), last], np.int32)
    variables = Variables.holding(part.variables(cell) for part, cell in cells)
    whole = Results.empty(manifest, seeds, episodes, variables)
    found: dict[Labels, list[tuple[Results, Entry]]] = {}
    for part, cell in cells:
        whole.take_optimal(part, cell.labels)
        found.setdefault(cell.labels, []).append((part, cell))
    for labels, holders in found.items():
        # Among equally long runs the first part's are written last, and so win.
        stored = [runs for part, cell in reversed(holders) for runs in part.runs(cell)]
        for runs in stored:
            if runs.done == last and last not in runs.episodes:
                # These runs lack the last record. As complete runs, their NaN would mean broken.
                runs.done = int(runs.episodes.max(initial=0))
        for runs in sorted(stored, key=lambda x: -x.done):
            runs = runs.only(np.isin(runs.seeds, seeds))
            whole.put(runs.only(whole.played_by(labels, runs.seeds) <= runs.done))
    return whole


def joined_manifest(parts: Sequence[Manifest]) -> Manifest:
    whole, seeds = parts[0], manifests.seeds_of(parts[0].seeds)
    for part in parts[1:]:
        seeds = manifests.union(seeds, manifests.seeds_of(part.seeds))
        if part.entries.keys() != whole.entries.keys():
            whole = whole.updated(part)
    listed, cells = [part.entries for part in parts], []
    for labels in whole.entries:
        same = [entries[labels] for entries in listed if labels in entries]
        cell = dataclasses.replace(same[0], num_episodes=max(x.num_episodes for x in same))
        cell.variables = results.largest(x.variables for x in same)
        for other in same[1:]:
            cell.note(other.computed_with, other.fault)
        cell.merge_provenance()
        cells.append(cell)
    precision = max(part.precision for part in parts)
    return dataclasses.replace(
        whole, seeds=manifests.ranges(seeds), shard=(0, 1), precision=precision, cells=cells
    )
