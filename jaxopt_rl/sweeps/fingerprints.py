"""Telling whether stored work is of the same computation."""

import dataclasses
import itertools
import secrets
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxopt_rl
from jaxopt_rl.agents.base import Agent
from jaxopt_rl.core.digests import digest
from jaxopt_rl.core.releases import ADDED
from jaxopt_rl.engines import cache
from jaxopt_rl.storage.folders import Folder
from jaxopt_rl.storage.manifests import OPAQUE, Described, Entry, Fingerprint, Manifest, seeds_of
from jaxopt_rl.storage.results import Runs
from jaxopt_rl.sweeps.cells import Cell, HostMDPs, time_units
from jaxopt_rl.sweeps.programs import generator, source_of
from jaxopt_rl.sweeps.request import Request
from jaxopt_rl.sweeps.settings import bytecode, fields_of, plain


def fingerprint(cell: Cell, seeds: np.ndarray, traced: bool = True) -> Fingerprint:
    """The fingerprint of a cell with these seeds. Its code is traced in the first seed's MDP."""
    numbers = [type(x).__name__ for x in fields_of(cell.agent).values() if type(x) in (int, float)]
    source = source_of(cell.agent, cell.options)
    outline = cell.program(seeds[0]).outline if traced else None
    mdp, tables = _of_models(cell.models, seeds)
    return Fingerprint(
        release=jaxopt_rl.__version__,
        diagnostics=cell.options.diagnostics,
        mdp=mdp,
        agent=of_agent(cell.agent),
        tables=tables,
        source=source,
        tracer=digest([cache.libraries(), numbers]),
        code=outline.code if outline else "",
        measure=outline.measure if outline else "",
        bytecode="" if source else bytecode(cell.agent),
    )


def _of_models(models: HostMDPs, seeds: np.ndarray) -> tuple[str, str]:
    chosen = models.of(seeds)
    return digest(x.digest for x in chosen), digest(x.names for x in chosen)


def of_agent(agent: Agent) -> str:
    """A digest of the agent's class and fields. Its label plays no part."""
    fields = fields_of(agent)
    for field in dataclasses.fields(agent):
        if ADDED in field.metadata and fields[field.name] == field.default:
            del fields[field.name]
    words = (f"{name}={plain(value)}" for name, value in sorted(fields.items()))
    return digest([type(agent).__name__, *words, *map(np.asarray, jax.tree.leaves(agent))])


def _spellings(agent: Agent, described: Described) -> Iterator[str]:
    """The agent's digests with whole numbers as ints or floats, since 1 and 1.0 are one setting."""
    yield of_agent(agent)
    whole = {k: x for k, x in fields_of(agent).items() if type(x) in (int, float) and x % 1 == 0}
    stored = {k: described.settings[k] for k, x in whole.items() if described.settings.get(k) == x}
    yield of_agent(dataclasses.replace(agent, **stored))
    for kind in int, float:
        yield of_agent(dataclasses.replace(agent, **{k: kind(x) for k, x in whole.items()}))


def version_stamp(now: Fingerprint, replaced: Entry | None) -> str:
    """Names a new version of a cell. A repeated refresh gets the same stamp, and so resumes."""
    salt = secrets.token_hex() if replaced and now.measure == OPAQUE else ""
    earlier = replaced.stamp if replaced else None
    return digest([now.agent, now.measure, now.tables, earlier, salt])


def tile_stamp(cell: Cell, entry: Entry, request: Request, runs: Runs) -> str:
    """What a checkpoint must carry to be of these runs, in this version of the cell."""
    model: Any = cell.models[runs.seeds[0]].digest
    if cell.models.per_seed:
        model = None if runs.release == "0.1.0" else _of_models(cell.models, runs.seeds)[0]
    settings = entry.fingerprint.agent, request.budget, request.records, request.diagnostics
    version = [entry.stamp] if entry.stamp else []  # formats 1 and 2 had no stamp
    return digest([model, *settings, entry.tile_size or entry.engine, *version])


def compare(request: Request, cells: list[Cell], folder: Folder, stored: Manifest) -> None:
    """Note in each cell how it differs from what is stored, as far as digests can tell."""
    folder.refuse(stored.differences(shared_settings(request)))
    for cell in cells:
        if entry := cell.stored:
            cell.changes += _changed_env(cell, entry, stored) + _changed_agent(cell, entry, stored)
            cell.changes += _changed_options(request, entry)
            if not cell.changes:
                _compare_code(cell, entry)
    longest = max((x.kept.num_episodes for x in cells if x.kept), default=0)
    if longest > request.num_episodes:
        folder.refuse(
            [f"it has {longest:,} {time_units(cells)}, more than {request.num_episodes:,}"]
        )
    refuse_changes(request, cells, folder)


def refuse_changes(request: Request, cells: list[Cell], folder: Folder) -> None:
    if not request.refresh:
        changes = [*(cell.changes for cell in cells), *outdated(cells, folder.manifest).values()]
        folder.refuse(itertools.chain(*changes), refreshable=True)


def shared_settings(request: Request) -> Manifest:
    """A manifest with only what all cells of a folder have in common."""
    precision = "float64" if jax.enable_x64.value else "float32"
    budget, records, shard = request.budget, request.records.tolist(), request.shard
    return Manifest(budget, records, precision, generator(), [], shard, 1, {}, {}, [])


def _changed_env(cell: Cell, entry: Entry, stored: Manifest) -> list[str]:
    old, (mdp, tables) = entry.fingerprint, _of_models(cell.models, seeds_of(entry.seeds))
    if mdp == old.mdp and old.tables in ("", tables):
        return []
    return [_change("environment", entry.env, stored.envs[entry.env], cell.models.described)]


def _changed_agent(cell: Cell, entry: Entry, stored: Manifest) -> list[str]:
    if entry.fingerprint.agent in _spellings(cell.agent, stored.agents[entry.agent]):
        return []
    return [_change("agent", entry.agent, stored.agents[entry.agent], cell.described)]


def _change(kind: str, label: str, old: Described, new: Described) -> str:
    was, now = old.settings, new.settings
    changes = [
        f"{key} was {was.get(key, 'unset')} and is now {now.get(key, 'unset')}"
        for key in was | now
        if was.get(key) != now.get(key)
    ]
    if old.time_unit != new.time_unit:
        changes.insert(0, f"it counted {old.time_unit}s and now counts {new.time_unit}s")
    return f"the {kind} '{label}' has changed: {'; '.join(changes) or 'its tables differ'}"


def _changed_options(request: Request, entry: Entry) -> list[str]:
    pairs: dict[str, Any] = {"diagnostics": (entry.fingerprint.diagnostics, request.diagnostics)}
    if request.engine != "auto":
        pairs["engine"] = entry.engine, request.engine
    if request.tile_size and entry.tile_size:
        pairs["tile_size"] = entry.tile_size, request.tile_size
    return [f"{key} was {was} and is now {now}" for key, (was, now) in pairs.items() if was != now]


def _compare_code(cell: Cell, entry: Entry) -> None:
    """A trusted agent outlives an upgrade. Within a release, an edit of its source is traced."""
    old, source = entry.fingerprint, source_of(cell.agent, cell.options)
    if old.source and source and (old.source == source or old.release != jaxopt_rl.__version__):
        cell.unedited = True
        return
    now = fingerprint(cell, seeds_of(entry.seeds))
    if old.measure == now.measure != OPAQUE:
        return
    if old.comparable(now) and old.measure and OPAQUE not in (old.measure, now.measure):
        cell.changes.append(edited(entry.agent))
    else:
        cell.needs_replay = True


def edited(agent: str) -> str:
    return f"the code of the agent '{agent}' or of the measure has changed"


def outdated(cells: list[Cell], stored: Manifest | None) -> dict[tuple[str, str], list[str]]:
    """Stored cells that were not asked for, but whose agent or environment has changed."""
    if stored is None:
        return {}
    asked, found = {cell.labels for cell in cells}, {}
    by_env = {cell.labels[0]: cell for cell in cells}
    by_agent: dict[str, list[Cell]] = {}
    for cell in cells:
        by_agent.setdefault(cell.labels[1], []).append(cell)
    for entry in (x for x in stored.cells if x.labels not in asked and not x.outdated):
        changes = _changed_env(by_env[entry.env], entry, stored) if entry.env in by_env else []
        if same_label := by_agent.get(entry.agent):
            changes += _changed_agent(same_label[0], entry, stored)
            if not changes and _edited_elsewhere(same_label, entry):
                changes.append(edited(entry.agent))
        if changes:
            found[entry.labels] = changes
    return found


def _edited_elsewhere(cells: list[Cell], entry: Entry) -> bool:
    """Whether an agent's code differs from an entry's, whose MDP is not at hand to trace it in."""
    for cell in cells:
        if cell.stored and not cell.stored.outdated and cell.stored.fingerprint.code:
            if not cell.changes:
                return False
            old, now = cell.stored.fingerprint, fingerprint(cell, seeds_of(cell.stored.seeds))
            if old.comparable(now) and (old.mdp, old.diagnostics) == (now.mdp, now.diagnostics):
                return old.code != now.code
    old, now = entry.fingerprint, fingerprint(cells[0], cells[0].models.seeds[:1], traced=False)
    known = bool(old.bytecode and now.bytecode)
    return known and old.comparable(now) and old.bytecode != now.bytecode
