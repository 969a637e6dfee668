"""Reading results of any format. This file alone knows what earlier releases stored.

Their runs are kept, but cannot go on: an earlier cell's trace is opaque, so no key equals its own.
"""

import collections
import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxopt_rl.core.digests import digest
from jaxopt_rl.runner.variables import VARIABLES
from jaxopt_rl.storage import disk, manifests
from jaxopt_rl.storage.checkpoints import Checkpoints
from jaxopt_rl.storage.joining import assembled
from jaxopt_rl.storage.manifests import FIELDS, OPAQUE, Damaged, Described, Labels, Manifest
from jaxopt_rl.storage.results import RESERVED, Results, Runs

Stored = dict[str, Any]  # a manifest, a cell or an MDP's tables, as format 3 has them
_DIAGNOSTICS = "optimistic_value", "optimism", "covered", "widths", "martingale"
_PAIRS = {"violation", "net_violation"}, {"simple_regret", "error_bound"}  # since format 3
_MALFORMED = AttributeError, KeyError, TypeError, ValueError
_LATER = ".ends", ".detours"  # tables that format 3 lacked, and that change no transition or reward


def as_saved(path: Path) -> xr.Dataset | None:
    """The file's Dataset, if it needs no migration or a user has saved a part of one."""
    if not path.is_file():
        return None
    data, sealed = disk.read_dataset(path)
    if data.format_version == manifests.FORMAT_VERSION:
        return data
    may_be_whole = data.format_version == 1 or "outdated" in data.coords  # format 1 had no seal
    with contextlib.suppress(Damaged):
        if sealed or (may_be_whole and read(path, sealed=False)):
            return None
    for name in VARIABLES.keys() & data.keys():
        data[name].attrs |= VARIABLES[name].attributes()
    return data


def read(path: Path, sealed: bool = True) -> Results | None:
    """What a results.nc holds, if anything. With `sealed`, it must be as a sweep wrote it."""
    data = None
    if path.exists():
        data, intact = disk.read_dataset(path)
        if sealed and not intact and data.format_version > 1:
            raise Damaged(f"{path} was changed after the sweep wrote it.")
    try:
        if data is not None and data.format_version == manifests.FORMAT_VERSION:
            return Results.of(data, Manifest.of(json.loads(data.settings)), path)
        return _migrated(data, path)
    except Damaged:
        raise
    except _MALFORMED as error:
        raise Damaged(f"{path} is damaged: {error!r}.") from None


def mdp_digests(seeds: manifests.Ranges, mdps: Iterable[tuple[Any, Stored]]) -> dict[str, str]:
    """The digests by which earlier releases knew the MDPs of these seeds, given with their tables.

    They show that a label of an earlier folder has the same MDPs today.
    """
    contents, names = [], []
    for mdp, tables in mdps:
        setting = "continuing" if mdp.is_continuing else mdp.horizon
        known = {name: x for name, x in tables.items() if not name.startswith(_LATER)}
        names.append("".join(known))
        known.pop(".bias_gaps", None)
        contents.append(digest([setting, mdp.reward_noise, *known.values()]))
    return _mdp_cases(seeds, digest(contents), digest(names))


def seeds_digested(cases: Iterable[str]) -> list[manifests.Ranges]:
    """The seeds of each of those digests, among the cases of an environment's version."""
    return [json.loads(x.removeprefix("tables ")) for x in cases if x.startswith("tables ")]


def _mdp_cases(seeds: manifests.Ranges, tables: str, names: str) -> dict[str, str]:
    cases = {"tables": tables, "names": names}
    return {f"{case} {json.dumps(seeds)}": found for case, found in cases.items() if found}


def _migrated(data: xr.Dataset | None, path: Path) -> Results | None:
    """The finished runs, with the records of the checkpoints beside them as unfinished runs."""
    finished = begun = None if data is None else _third(data.settings, data)
    with contextlib.suppress(OSError, *_MALFORMED):
        begun = _third(path.with_name(disk.SETTINGS).read_bytes(), data or xr.Dataset())
    if begun is None:
        return None
    old, stored, source = finished or begun | {"cells": []}, [], None
    if data is not None:
        source = Results.of(data, _fourth(old), path)
        for cell, entry in zip(old["cells"], source.manifest.cells, strict=True):
            stored += [x.only(~np.isin(x.seeds, cell["elsewhere"])) for x in source.runs(entry)]
    if path.name == disk.RESULTS:
        stored += _unfinished(Checkpoints(path.parent), old, begun, source)
    if not old["cells"]:
        return None
    moved = _set_apart(old)
    stored = [dataclasses.replace(x, labels=moved.get(x.labels, x.labels)) for x in stored]
    seeds = np.concatenate([x.seeds for x in ([source] if source else []) + stored])
    whole = assembled(_fourth(old), np.array([*dict.fromkeys(seeds.tolist())], np.int32), stored)
    if source:
        whole.take_values(source)
    _rename_measures(whole)
    return whole


def _third(text: str | bytes, data: xr.Dataset) -> Stored:
    """A manifest of format 1, 2 or 3, as one of format 3 whose variables are told apart."""
    old = {"generator": ""} | json.loads(text)
    for cell in old["cells"]:
        cell |= _lacking(cell, old, data) if old["format_version"] < 3 else {"elsewhere": []}
        present = {name: x for name, x in cell["variables"].items() if name in data}
        cell["curves"] = {name: x for name, x in present.items() if "episode" in data[name].dims}
        cell["finals"] = {name: x for name, x in present.items() if name not in cell["curves"]}
    return old


def _lacking(cell: Stored, old: Stored, data: xr.Dataset) -> Stored:
    """Formats 1 and 2 gave every cell the same seeds and variables. Format 1 had only XLA."""
    release, seeds = f"0.{old['format_version']}.0", manifests.seeds_of(old["seeds"])
    block = old.get("block") or max(x["tile_size"] for x in old["cells"])
    shards = (np.arange(len(seeds)) // block + cell.get("turn", 0)) % old["shard"][1]
    faults = [x for x in old.get("faults", []) if _labels(x) == _labels(cell)]
    fingerprint = dict.fromkeys(["tables", "tracer", "bytecode"], "") | {
        "release": release,
        "diagnostics": old["diagnostics"],
        "mdp": old["envs"][cell["env"]]["digest"],
        "agent": old["agents"][cell["agent"]]["digest"],
        "source": "" if cell["code"] else release,  # only users' code was traced
        "code": cell["code"],
        "measure": cell["code"],
    }
    return {"engine": cell.get("engine", "xla"), "stamp": "", "pooled": "", "outdated": False} | {
        **{key: old[key] for key in ("seeds", "num_episodes", "computed_with")},
        "fingerprint": fingerprint,
        "variables": {name: x.shape[4:] for name, x in data.items() if x.ndim > 3},
        "per_seed": not data or data.optimal_value.ndim > 1,
        "fault": min(faults, key=lambda x: x["seed"], default=None),
        "elsewhere": seeds[shards != old["shard"][0]].tolist(),  # the seeds of other shards
    }


def _labels(cell: Stored) -> Labels:
    return cell["env"], cell["agent"]


def _fourth(old: Stored) -> Manifest:
    tables: Stored = {"cells": []}
    for cell in old["cells"]:
        sources = [x | {"engine": cell["engine"]} for x in cell["computed_with"]]
        seeds = cell["seeds"] if cell["num_episodes"] else []
        tables["cells"] += [cell | {"traces": [OPAQUE], "computed_with": sources, "seeds": seeds}]
    for axis in "env", "agent":
        used = {cell[axis] for cell in old["cells"]}
        tables[f"{axis}s"] = {label: x for label, x in old[f"{axis}s"].items() if label in used}
    new = Manifest.of(old | tables)
    for cell in old["cells"]:
        _add_versions(new, cell, cell["fingerprint"])
    return new


def _add_versions(new: Manifest, cell: Stored, found: Stored) -> None:
    """Turn a cell's fingerprint into cases of its environment, its agent and its measures."""
    env, agent = new.envs[cell["env"]], new.agents[cell["agent"]]
    env.per_seed, seeds = cell["per_seed"], cell["seeds"] if cell["per_seed"] else []
    env.version.digests |= _mdp_cases(seeds, found["mdp"], found["tables"])
    names = {*cell["curves"], *cell["finals"]}
    # A trace was made in the cell's MDP, and only the same packages could make it again.
    case = digest([found["release"], found["tracer"], cell["env"], *sorted(names)])
    traced = {x: OPAQUE if found[x] in ("", "callback") else found[x] for x in ("code", "measure")}
    fields = digest([found["agent"], *sorted(agent.identities.items())])
    cases = {FIELDS: fields, case: traced["code"], f"bytecode {found['tracer']}": found["bytecode"]}
    agent.version.contents = agent.version.contents if agent.version.digests else found["source"]
    agent.version.digests |= {case: x for case, x in cases.items() if x}
    ours = {"regret", *(_DIAGNOSTICS if found["diagnostics"] else ())}
    for name in sorted(names.difference(ours, *filter(names.issuperset, _PAIRS))):
        measure = new.measures.setdefault(name, Described())
        measure.version.digests[f"{case} {cell['agent']}"] = traced["measure"]


def _unfinished(
    checkpoints: Checkpoints, old: Stored, begun: Stored, source: Results | None
) -> Iterator[Runs]:
    """The checkpoints' records, but for those of a refresh. New cells are added to `old`."""
    tiles = collections.defaultdict(list)
    for _, content in checkpoints.contents():
        for tile in content["tiles"] if content and content["format_version"] < 4 else []:
            tiles[_labels(tile)].append(tile)
    # A finished run may have a last record, or a final measure, that a longer run would displace.
    fixed = source and (source.finals or source.episodes[-1] not in old["records"])
    limit = source.episodes[-1] if source and fixed else old["budget"]
    finished = {_labels(x): x for x in old["cells"]}
    for cell in begun["cells"]:
        if not (tiles[labels := _labels(cell)] and _all_of(cell, tiles[labels])):
            continue
        if labels not in finished:
            cell["curves"] = {name: x.shape[2:] for name, x in tiles[labels][0]["curves"].items()}
            ends = (item for x in tiles[labels] for item in x.get("finals", {}).items())
            cell["finals"] = {name: x.shape[1:] for name, x in ends}
            versions = source.manifest.pairs(_fourth(begun | {"cells": [cell]})) if source else []
            if any(ours.contradicts(theirs) for _, ours, theirs in versions):
                continue
            old["cells"].append(cell | {"num_episodes": 0})
            old |= {axis: old[axis] | begun[axis] for axis in ("envs", "agents")}
        elif finished[labels]["stamp"] != cell["stamp"]:
            continue
        for tile in tiles[labels]:
            done = int(tile["episodes"].max(initial=0, where=tile["episodes"] <= limit))
            finals = tile.get("finals", {}) if done == tile["done"] else {}
            runs = Runs(labels, tile["seeds"], done, tile["episodes"], tile["curves"], finals)
            if source and labels in finished:  # a second copy of a run may be that of a refresh
                complete = source.seeds[source.played[source.place(labels)] >= done]
                runs = runs.only(~np.isin(runs.seeds, complete))
            if done and len(runs.seeds):
                yield runs


def _all_of(cell: Stored, tiles: list[Stored]) -> bool:
    """Whether tiles are of the cell's version. A refresh gave its tiles another stamp, and left
    the cell's entry as it was until it had finished."""
    stamps, asked = dict[int, str](), set(manifests.seeds_of(cell["seeds"]).tolist())
    for tile in tiles:
        seeds = tile["seeds"].tolist()
        cases = seeds if cell["per_seed"] else [0]
        other = any(stamps.setdefault(case, tile["stamp"]) != tile["stamp"] for case in cases)
        if other or tile["done"] > cell["num_episodes"] or not asked.issuperset(seeds):
            return False
    return True


def _set_apart(old: Stored) -> dict[Labels, Labels]:
    """Give each outdated version of an agent or an environment a label of its own."""
    moved, numbers = {}, collections.defaultdict[tuple[str, str], dict[str, int]](dict)

    def label_for(cell: Stored, axis: str, version: str) -> str:
        known, described = numbers[axis, cell[axis]], old[f"{axis}s"]
        number = known.setdefault(version, len(known) + 1)
        label = f"{cell[axis]} (outdated{f' {number}' if number > 1 else ''})"
        described[label] = described[cell[axis]] | {"settings": {"name": label}, "identities": {}}
        return label

    for cell in (x for x in old["cells"] if x["outdated"]):
        (env, agent), found = _labels(cell), cell["fingerprint"]
        if _superseded(cell, old, "env", "mdp"):
            env = label_for(cell, "env", found["mdp"])
        # Where the environment is not the reason, the agent is, even if only a trace showed that.
        # Nothing shows that a user's code was the same in two cells, so each is a version.
        if env == cell["env"] or _superseded(cell, old, "agent", "agent", "bytecode"):
            agent = label_for(cell, "agent", found["agent"] + (found["source"] or cell["stamp"]))
        moved[_labels(cell)] = env, agent
    for cell in old["cells"]:
        cell["env"], cell["agent"] = moved.get(_labels(cell), _labels(cell))
    return moved


def _superseded(cell: Stored, old: Stored, axis: str, *keys: str) -> bool:
    """Whether its label has other digests, and no current cell has the cell's own."""
    peers = [x for x in old["cells"] if x[axis] == cell[axis]]
    alike = [x for x in peers if all(x["fingerprint"][k] == cell["fingerprint"][k] for k in keys)]
    return len(alike) < len(peers) and all(x["outdated"] for x in alike)


def _rename_measures(results: Results) -> None:
    """A measure whose name the results now use gets `_measure` after it."""
    manifest = results.manifest
    tables: list[dict[str, Any]] = [manifest.measures, results.curves, results.finals]
    tables += [shapes for cell in manifest.cells for shapes in (cell.curves, cell.finals)]
    for name in sorted(manifest.measures.keys() & RESERVED):
        for table in (x for x in tables if name in x):
            table[f"{name}_measure"] = table.pop(name)
