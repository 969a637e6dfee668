"""A cell's key: its MDP, its agent's fields and its traced run. Only an equal key is reused."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np

from jaxopt_rl import source
from jaxopt_rl.core import shapes
from jaxopt_rl.core.contents import parts_of
from jaxopt_rl.core.digests import digest
from jaxopt_rl.engines import cache
from jaxopt_rl.runner.flat import RunOptions
from jaxopt_rl.storage import manifests
from jaxopt_rl.storage.folders import WAY_OUT, Folder
from jaxopt_rl.storage.manifests import FIELDS, OPAQUE, Described, Entry, Manifest, Version
from jaxopt_rl.sweeps.cells import Cell
from jaxopt_rl.sweeps.environments import Kind
from jaxopt_rl.sweeps.programs import generator
from jaxopt_rl.sweeps.request import Request
from jaxopt_rl.sweeps.settings import describe_agent

_REFRESH = "To compute just the changed cells again, pass --refresh (refresh=True). " + WAY_OUT
_NO_LONGER = "Ask for no more episodes than that, refresh those cells, or choose another folder."
_BOTH_WAYS = (
    "A label, or a measure's name, has one version in a folder. Either ask for those cells too, "
    "with --refresh (refresh=True), or take a new label or name."
)


def describe(request: Request, cells: list[Cell], stored: Manifest | None) -> Manifest:
    """The manifest of this call. Each cell is traced for all the seeds that it has or will have."""
    precision = "float64" if jax.enable_x64.value else "float32"
    now = Manifest(request.budget, request.records.tolist(), precision, generator(), request.shard)
    packages = source.as_imported(), cache.libraries()

    def contents(*code: object) -> str:
        return digest([*packages, *parts_of(code)]) if all(packages) else ""

    functions = {x: contents(x, getattr(request, x)) for x in ("measure", "final", "tally")}
    asked = manifests.ranges(np.sort(request.seeds))
    for cell in cells:
        (env, agent), before = cell.labels, stored.entries.get(cell.labels) if stored else None
        if env not in now.envs:
            now.envs[env] = cell.env.describe(stored.envs.get(env) if stored else None)
        if agent not in now.agents:
            now.agents[agent] = describe_agent(cell.asked, cell.agent)
            fields = digest(map(np.asarray, jax.tree.leaves(cell.agent)))
            now.agents[agent].version = Version({FIELDS: fields}, contents(cell.agent))
        spans, seeds = asked, request.seeds
        if before and before.seeds != asked:
            spans = manifests.ranges(seeds := np.union1d(seeds, manifests.seeds_of(before.seeds)))
        kinds = cell.env.kinds(seeds)
        outlines = [cell.traced(kind, cell.options).outline for kind in kinds]
        for kind, outline in zip(kinds, outlines, strict=True):
            for name, role in outline.measures.items():
                now.measures.setdefault(name, Described(version=Version({}, functions[role])))
            _add_case(now, cell, kind, cell.options)
        traces = sorted(outline.digest for outline in outlines)
        if OPAQUE in traces:  # no trace shows an edit between two shards, but the contents do
            traces.append(digest([now.agents[agent].version.contents, *functions.values()]))
        curves = manifests.largest(x.curves for x in outlines)
        finals = manifests.largest(x.finals for x in outlines)
        entry = env, agent, traces, spans, request.num_episodes, curves, finals, cell.pooled(kinds)
        now.cells.append(Entry(*entry))
    return now


def _add_case(now: Manifest, cell: Cell, kind: Kind, options: RunOptions) -> None:
    """Note what the cell's agent, and each of its measures, trace to with these shapes."""
    now.shapes[kind.name], cases = kind.shapes, now.agents[cell.labels[1]].version.digests
    cases[kind.name] = cell.traced(kind, RunOptions(options.budget)).outline.digest
    if options.diagnostics:  # which call the agent's `audit` too
        audited = cell.traced(kind, RunOptions(options.budget, diagnostics=True))
        cases[f"{kind.name} diagnostics"] = audited.outline.digest
    whole = cell.traced(kind, options).outline
    case = digest([kind.name, cases[kind.name], options.per_seed, *whole.curves, "", *whole.finals])
    for name in whole.measures.keys() & now.measures.keys():
        now.measures[name].version.digests[case] = whole.digest


def compare(request: Request, cells: list[Cell], now: Manifest, folder: Folder) -> None:
    """Note how each cell differs from what is stored, and refuse what the folder cannot take."""
    assert folder.results
    stored = folder.results.manifest
    folder.refuse(_other_settings(stored, now))
    others = stored.without(now.entries)
    _trace_elsewhere(cells, now, others)
    for cell in cells:
        if entry := stored.entries.get(cell.labels):
            cell.changes = [x + _upgrades(entry) for x in _changes(request, cell, stored, now)]
            if not cell.changes and entry.num_episodes > request.num_episodes:
                length = f"{entry.num_episodes:,} {cell.env.time_unit}s"
                folder.refuse([f"it has {length}, more than {request.num_episodes:,}"])
    folder.refuse(_second_versions(others, now), _BOTH_WAYS)
    # Longer runs displace a last record that is off the schedule. Only a checkpoint restores it.
    if (last := folder.results.episodes[-1]) < request.num_episodes and last not in now.records:
        ended = (x for x in others.cells if x.num_episodes == last and OPAQUE in x.traces)
        lost = (f"{x} cannot go on, and would lose its episode {last:,}" for x in ended)
        folder.refuse(lost, _NO_LONGER)
    if not request.refresh:
        folder.refuse((change for cell in cells for change in cell.changes), _REFRESH)
    # A measure with two numbers of axes is refused now, and not after the work.
    manifests.largest(x.curves | x.finals for x in [*others.cells, *now.cells])


def _other_settings(stored: Manifest, now: Manifest) -> Iterator[str]:
    """A sentence for each difference in the settings that all cells of a folder share."""
    if stored.budget != now.budget:
        yield (
            f"the budget was {stored.budget:,} and is now {now.budget:,} (it defaults to the "
            "number of episodes; to add episodes later, set a larger budget from the start)"
        )
    elif stored.records != now.records:
        yield f"the records differ (it has {len(stored.records):,}, now {len(now.records):,})"
    for key in "precision", "generator", "shard":
        if getattr(stored, key) not in ("", getattr(now, key)):
            yield f"{key} was {getattr(stored, key)} and is now {getattr(now, key)}"


def _trace_elsewhere(cells: list[Cell], now: Manifest, others: Manifest) -> None:
    """Trace each agent with the shapes of its other cells, whose models are not at hand."""
    kinds = functools.cache(lambda name: Kind(shapes.rebuilt(others.shapes[name])))
    by_label = {cell.labels[1]: cell for cell in cells}
    for label in by_label.keys() & {entry.agent for entry in others.cells}:
        cell, cases = by_label[label], others.agents[label].version.digests
        for name in cases.keys() & others.shapes.keys():
            # What cannot be traced is left to the contents, which an edit changes too.
            with contextlib.suppress(Exception):
                _add_case(now, cell, kinds(name), dataclasses.replace(cell.options, per_seed=False))


def _changes(request: Request, cell: Cell, stored: Manifest, now: Manifest) -> Iterator[str]:
    """Each part of the cell's key that differs, and any other engine that is asked for."""
    old, new = stored.entries[cell.labels], now.entries[cell.labels]
    ours, theirs = stored.agents[old.agent].version, now.agents[old.agent].version
    same_run = set(old.traces) <= set(new.traces)
    if not stored.envs[old.env].version.agrees(now.envs[old.env].version):
        yield _change("environment", old.env, stored, now)
    elif ours.digests[FIELDS] != theirs.digests[FIELDS]:
        yield _change("agent", old.agent, stored, now)
    elif OPAQUE in new.traces:
        yield f"{cell} calls back into Python, where an edit would not show"
    elif not same_run and ours.contradicts(theirs):
        yield _change("agent", old.agent, stored, now)
    elif not same_run:
        was, names = (", ".join(x.curves | x.finals) for x in (old, new))
        details = f": it recorded {was} and now records {names}" if was != names else ""
        yield f"the measures or the traced run of {cell} have changed{details}"
    if other := request.other_engine(old):
        yield other


def _change(kind: str, name: str, stored: Manifest, now: Manifest) -> str:
    if kind == "measure":
        return f"the measure '{name}' has changed, or nothing shows that it has not"
    old, new = (x.named(kind)[name] for x in (stored, now))
    was, settings = ({"the time unit": x.time_unit, **x.settings} for x in (old, new))
    details = [
        f"{key} was {was.get(key, 'unset')} and is now {settings.get(key, 'unset')}"
        for key in was | settings
        if was.get(key) != settings.get(key)
    ]
    same_fields = old.version.digests.get(FIELDS) == new.version.digests.get(FIELDS)
    part = "its code differs" if same_fields else "its fields or its code differ"
    if kind != "agent":
        part = "its fields or its code differ" if new.sampled else "its tables differ"
    return f"the {kind} '{name}' has changed: {'; '.join(details) or part}"


def _upgrades(entry: Entry) -> str:
    """The packages that computed a cell and have been replaced since."""
    used = dict.fromkeys(x for source in entry.computed_with for x in source.versions.split(", "))
    installed = cache.versions().split(", ")
    if was := [x for x in used if x not in installed]:
        names = {x.split()[0] for x in was}
        now = [x for x in installed if x.split()[0] in names]
        return f" (it was computed with {', '.join(was)}, and this is {', '.join(now)})"
    return ""


def _second_versions(others: Manifest, now: Manifest) -> Iterator[str]:
    """Each name that this call would give another meaning than the cells that it leaves out."""
    for name, old, new in others.pairs(now):
        if not old.agrees(new):
            users = [x for x in others.cells if name in others.names(x)]
            listed = ", ".join(map(str, users))
            yield f"{_change(*name, others, now)}{_upgrades(users[0])}. It is also in {listed}"
