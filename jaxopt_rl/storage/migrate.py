"""Reading results of any format. This file alone knows what earlier releases stored.

Their runs are kept, but cannot go on: an earlier cell has no traces, so no key equals its own.
"""

import collections
import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxopt_rl.core.digests import digest
from jaxopt_rl.runner.variables import VARIABLES
from jaxopt_rl.storage import disk, manifests
from jaxopt_rl.storage.checkpoints import Checkpoints
from jaxopt_rl.storage.joining import assembled
from jaxopt_rl.storage.manifests import FORMAT_VERSION, Damaged, Labels, Manifest, Ranges, seeds_of
from jaxopt_rl.storage.results import RESERVED, Results, Runs

Stored = dict[str, Any]  # a manifest or a cell, as format 3 has them
_DIAGNOSTICS = "optimistic_value", "optimism", "covered", "widths", "martingale"
_PAIRS = {"violation", "net_violation"}, {"simple_regret", "error_bound"}  # since format 3
_LATER = ".ends", ".detours"  # tables that format 3 lacked, and that change no transition or reward


def as_saved(path: Path) -> xr.Dataset | None:
    """The file's Dataset, if it needs no migration or a user has saved a part of one."""
    if not path.is_file():
        return None
    data, sealed = disk.read_dataset(path)
    if data.format_version == FORMAT_VERSION:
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
        if data is not None and data.format_version == FORMAT_VERSION:
            return Results.of(data, _checked(json.loads(data.settings)), path)
        return _migrated(data, path)
    except Damaged:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} is damaged: {error!r}.") from None


def mdp_digests(seeds: Ranges, mdps: Iterable[tuple[Any, dict[str, np.ndarray]]]) -> dict[str, str]:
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


def seeds_digested(cases: Iterable[str]) -> list[Ranges]:
    """The seeds of each of those digests, among the cases of an environment's version."""
    return [json.loads(x.removeprefix("tables ")) for x in cases if x.startswith("tables ")]


def _mdp_cases(seeds: Ranges, tables: str, names: str) -> dict[str, str]:
    cases = {"tables": tables, "names": names}
    return {f"{case} {json.dumps(seeds)}": found for case, found in cases.items() if found}


def _checked(stored: Stored) -> Manifest:
    import pydantic  # only here, since it is slow to import

    return pydantic.TypeAdapter(Manifest).validate_python(stored)


def _migrated(data: xr.Dataset | None, path: Path) -> Results | None:
    """The finished runs, with the records of the checkpoints beside them as unfinished runs."""
    finished = begun = None if data is None else _third(json.loads(data.settings), data)
    with contextlib.suppress(OSError, AttributeError, KeyError, TypeError, ValueError):
        begun = _third(json.loads(path.with_name(disk.SETTINGS).read_bytes()), data)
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
    for runs in stored:
        runs.labels = moved.get(runs.labels, runs.labels)
    seeds = np.concatenate([x.seeds for x in ([source] if source else []) + stored])
    whole = assembled(_fourth(old), np.array([*dict.fromkeys(seeds.tolist())], np.int32), stored)
    for env in source.manifest.envs.keys() & whole.manifest.envs.keys() if source else []:
        whole.take_values(source, env)  # type: ignore[arg-type]
    _rename_measures(whole)
    return whole


def _third(old: Stored, data: xr.Dataset | None) -> Stored:
    """A manifest of format 1, 2 or 3, as one of format 3 whose variables are told apart."""
    if old["format_version"] < 3:
        old = {"generator": "", **old, "cells": [_third_cell(old, x, data) for x in old["cells"]]}
    for cell in old["cells"]:
        present = {name: x for name, x in cell["variables"].items() if name in (data or {})}
        cell["curves"] = {name: x for name, x in present.items() if "episode" in data[name].dims}  # type: ignore[index]
        cell["finals"] = {name: x for name, x in present.items() if name not in cell["curves"]}
        cell.setdefault("elsewhere", [])
    return old


def _third_cell(old: Stored, cell: Stored, data: xr.Dataset | None) -> Stored:
    """Formats 1 and 2 gave every cell the same seeds and variables. Format 1 had only XLA."""
    release, seeds = f"0.{old['format_version']}.0", seeds_of(old["seeds"])
    block = old.get("block") or max(x["tile_size"] for x in old["cells"])
    shards = (np.arange(len(seeds)) // block + cell.get("turn", 0)) % old["shard"][1]
    labels = cell["env"], cell["agent"]
    faults = [x for x in old.get("faults", []) if (x["env"], x["agent"]) == labels]
    fingerprint = {
        "release": release,
        "diagnostics": old["diagnostics"],
        "mdp": old["envs"][cell["env"]]["digest"],
        "agent": old["agents"][cell["agent"]]["digest"],
        "source": "" if cell["code"] else release,  # only users' code was traced
        "code": cell["code"],
        "measure": cell["code"],
    } | dict.fromkeys(["tables", "tracer", "bytecode"], "")
    return {"engine": "xla", "stamp": "", "pooled": "", "outdated": False, **cell} | {
        **{key: old[key] for key in ("seeds", "num_episodes", "computed_with")},
        "fingerprint": fingerprint,
        "variables": {name: x.shape[4:] for name, x in (data or {}).items() if x.ndim > 3},
        "per_seed": data is None or data.optimal_value.ndim > 1,
        "fault": min(faults, key=lambda x: x["seed"], default=None),
        "elsewhere": seeds[shards != old["shard"][0]].tolist(),  # the seeds of other shards
    }


def _fourth(old: Stored) -> Manifest:
    new = {key: old[key] for key in ("budget", "records", "precision", "generator", "shard")}
    new |= {"envs": {}, "agents": {}, "measures": {}, "cells": []}
    for cell in old["cells"]:
        found, names = cell["fingerprint"], [*cell["curves"], *cell["finals"]]
        env, agent = (
            new[f"{x}s"].setdefault(cell[x], {"identities": {}, **old[f"{x}s"][cell[x]]})
            for x in ("env", "agent")
        )
        env["per_seed"] = cell["per_seed"]
        seeds = cell["seeds"] if cell["per_seed"] else []
        _add(env.setdefault("version", {}), _mdp_cases(seeds, found["mdp"], found["tables"]))
        # A trace was made in the cell's MDP, and only the same packages could make it again.
        case = digest([found["release"], found["tracer"], cell["env"], *sorted(names)])
        fields = digest([found["agent"], *sorted(agent["identities"].items())])
        cases = {manifests.FIELDS: fields, case: _traced(found["code"])}
        cases[f"bytecode {found['tracer']}"] = found["bytecode"]
        _add(agent.setdefault("version", {"contents": found["source"]}), cases)
        for name in _measures(names, found["diagnostics"]):
            traced = {f"{case} {cell['agent']}": _traced(found["measure"])}
            _add(new["measures"].setdefault(name, {}), traced)
        sources = [x | {"engine": cell["engine"]} for x in cell["computed_with"]]
        entry = {"traces": [], "computed_with": sources, "seeds": cell.get("asked", cell["seeds"])}
        new["cells"].append(cell | entry)
    for axis in "envs", "agents":
        new[axis] = {label: new[axis][label] for label in old[axis] if label in new[axis]}
    return _checked(new)


def _add(version: Stored, digests: dict[str, str]) -> None:
    version.setdefault("digests", {}).update((case, x) for case, x in digests.items() if x)


def _traced(found: str) -> str:
    return manifests.OPAQUE if found in ("", "callback") else found


def _measures(names: list[str], diagnostics: bool) -> list[str]:
    """The variables that a user's function gave."""
    ours = {"regret", *(_DIAGNOSTICS if diagnostics else ())}
    ours = ours.union(*(pair for pair in _PAIRS if pair <= set(names)))
    return [name for name in names if name not in ours]


def _unfinished(
    checkpoints: Checkpoints, old: Stored, begun: Stored, source: Results | None
) -> Iterator[Runs]:
    """The checkpoints' records, but for those of a refresh. New cells are added to `old`."""
    tiles = collections.defaultdict(list)
    for _, content in checkpoints.contents():
        for tile in content["tiles"] if content and content["format_version"] < 4 else []:
            tiles[tile["env"], tile["agent"]].append(tile)
    # A finished run may have a last record, or a final measure, that a longer run would displace.
    fixed = source and (source.finals or source.episodes[-1] not in old["records"])
    limit = source.episodes[-1] if source and fixed else old["budget"]
    finished = {(x["env"], x["agent"]): x for x in old["cells"]}
    for cell in begun["cells"]:
        labels = cell["env"], cell["agent"]
        if not (tiles[labels] and _all_of(cell, tiles[labels])):
            continue
        if labels not in finished:
            first = tiles[labels][0]
            cell["curves"] = {name: x.shape[2:] for name, x in first["curves"].items()}
            ends = (item for x in tiles[labels] for item in x.get("finals", {}).items())
            cell["finals"] = {name: x.shape[1:] for name, x in ends}
            if source and source.manifest.contradiction(_fourth(begun | {"cells": [cell]})):
                continue
            old["cells"].append(cell | {"asked": [], "num_episodes": 0})
            old |= {axis: old[axis] | begun[axis] for axis in ("envs", "agents")}
        elif finished[labels]["stamp"] != cell["stamp"]:
            continue
        for tile in tiles[labels]:
            if done := int(tile["episodes"].max(initial=0, where=tile["episodes"] <= limit)):
                finals = tile.get("finals", {}) if done == tile["done"] else {}
                yield Runs(labels, tile["seeds"], done, tile["episodes"], tile["curves"], finals)


def _all_of(cell: Stored, tiles: list[Stored]) -> bool:
    """Whether tiles are of the cell's version. A refresh gave its tiles another stamp, and left
    the cell's entry as it was until it had finished."""
    stamps, asked = dict[int, str](), set(seeds_of(cell["seeds"]).tolist())
    for tile in tiles:
        seeds = tile["seeds"].tolist()
        cases = seeds if cell["per_seed"] else [0]
        other = any(stamps.setdefault(case, tile["stamp"]) != tile["stamp"] for case in cases)
        if other or tile["done"] > cell["num_episodes"] or not asked.issuperset(seeds):
            return False
    return True


def _set_apart(old: Stored) -> dict[Labels, Labels]:
    """Give each outdated version of an agent or an environment a label of its own."""
    before = [(cell["env"], cell["agent"]) for cell in old["cells"]]
    outdated = [cell for cell in old["cells"] if cell["outdated"]]
    in_other_mdp = [x for x in outdated if _superseded(x, old, "env", "mdp")]
    # Where the environment is not the reason, the agent is, even if only a trace showed its edit.
    of_other_agent = [
        x
        for x in outdated
        if x not in in_other_mdp or _superseded(x, old, "agent", "agent", "bytecode")
    ]
    _relabel(old, "env", in_other_mdp, lambda cell: cell["fingerprint"]["mdp"])
    _relabel(old, "agent", of_other_agent, _agent_of)
    return {x: (cell["env"], cell["agent"]) for x, cell in zip(before, old["cells"], strict=True)}


def _superseded(cell: Stored, old: Stored, axis: str, *keys: str) -> bool:
    """Whether its label has other digests, and no current cell has the cell's own."""
    peers = [x for x in old["cells"] if x[axis] == cell[axis]]
    alike = [x for x in peers if all(x["fingerprint"][k] == cell["fingerprint"][k] for k in keys)]
    return len(alike) < len(peers) and all(x["outdated"] for x in alike)


def _agent_of(cell: Stored) -> str:
    """Nothing shows that a user's code was the same in two cells, so each is a version."""
    return cell["fingerprint"]["agent"] + (cell["fingerprint"]["source"] or cell["stamp"])


def _relabel(old: Stored, axis: str, cells: list[Stored], version: Callable[[Stored], str]) -> None:
    numbers, described = collections.defaultdict[str, dict[str, int]](dict), old[f"{axis}s"]
    for cell in cells:
        label = cell[axis]
        number = numbers[label].setdefault(version(cell), len(numbers[label]) + 1)
        cell[axis] = f"{label} (outdated)" if number == 1 else f"{label} (outdated {number})"
        described[cell[axis]] = described[label] | {
            "settings": {"name": cell[axis]},
            "identities": {},
        }


def _rename_measures(results: Results) -> None:
    """A measure whose name the results now use gets `_measure` after it."""
    manifest = results.manifest
    tables: list[dict[str, Any]] = [manifest.measures, results.curves, results.finals]
    tables += [shapes for cell in manifest.cells for shapes in (cell.curves, cell.finals)]
    for name in sorted(manifest.measures.keys() & RESERVED):
        for table in (x for x in tables if name in x):
            table[f"{name}_measure"] = table.pop(name)
