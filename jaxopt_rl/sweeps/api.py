"""`sweep`: every agent in every environment, over many seeds."""

import collections
import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.engines import signals
from jaxopt_rl.progress import Display
from jaxopt_rl.runner.faults import BAD_FEATURES, BAD_REWARD, CAUSES
from jaxopt_rl.runner.records import Measure, Tally
from jaxopt_rl.runner.schedule import Records
from jaxopt_rl.storage import joining
from jaxopt_rl.storage.folders import Folder
from jaxopt_rl.storage.results import Results
from jaxopt_rl.sweeps import keys
from jaxopt_rl.sweeps.cells import cells_of
from jaxopt_rl.sweeps.execution import Chunks, Task, execute, record
from jaxopt_rl.sweeps.placement import Placement
from jaxopt_rl.sweeps.request import Models, Request, check
from jaxopt_rl.sweeps.resuming import find_stored, resume, store


def sweep(
    agents: Mapping[str, Agent],
    envs: Mapping[str, Models],
    *,
    seeds: int | Iterable[int],
    num_episodes: int,
    records: Records = 200,
    spacing: str = "linear",
    budget: int | None = None,
    measure: Measure | None = None,
    final: Measure | None = None,
    tally: Tally | None = None,
    diagnostics: bool = False,
    engine: str = "auto",
    device: str = "auto",
    tile_size: int | None = None,
    out: str | os.PathLike[str] | None = None,
    refresh: bool = False,
    overwrite: bool = False,
    shard: tuple[int, int] | None = None,
    checkpoint_seconds: float = 30.0,
    progress: bool | None = None,
) -> xr.Dataset:
    """Run every agent in every environment, on all cores or devices.

    On the kernel engine a seed's curve is the same bit for bit on every processor and GPU, whatever
    else is in the sweep and however often it is interrupted. On XLA that holds at one tile size,
    backend and version. A broken agent's regret is NaN, and a warning says where and why.

    Args:
        agents: a dict from labels, as `rl.grid` makes them.
        envs: likewise. An environment is an MDP, an `rl.Simulator`, a function from the seed to
            an MDP, or a stack from `rl.stack_mdps` or `jax.vmap`, in which seed i plays MDP i.
        seeds: a count, or the seeds themselves. Seed i is the run of `jax.random.key(i)`.
        num_episodes: in each run.
        records: as in `rl.run`.
        spacing: "linear" or "log": how a count of records is spread.
        budget: as in `rl.run`. Set it from the start to add episodes to a folder later.
        measure: as in `rl.run`. An array's axes come last, as dimensions `NAME_0`, `NAME_1`, ...
        final: a measure that is taken once, after the last episode. It has no `episode` axis.
        tally: as in `rl.run`.
        diagnostics: as in `rl.run`.
        engine: "kernel" compiles a whole run into one function; "xla" takes any JAX code, networks,
            float64 and TPUs. "auto" takes the kernel where it can, and what a folder began with.
        device: "cpu" or "gpu". With "auto", GPUs join the cores wherever they turn out to gain.
        tile_size: how many runs advance together on a core, or on any device under XLA.
        out: a folder for results and checkpoints. A call computes only the runs that it lacks, and
            may ask for any agents, environments and seeds, or for more episodes, up to `budget`.
        refresh: compute again each cell, one agent in one environment, that has changed since it
            was stored in `out`, with all the seeds that it had. Without this, it is refused.
        overwrite: discard the sweep that `out` holds. Other files in it stay.
        shard: (i, n) runs part i of n, counted from 0. `rl.load_results` merges the parts. Under
            `jax.distributed`, each process takes a part, and all return the whole from `out`.
        checkpoint_seconds: the time between checkpoints.
        progress: whether to name the devices and show a bar. By default, in a terminal or notebook.

    Returns:
        An `xarray.Dataset` with `regret(env, agent, seed, episode)`, `optimal_value(env)`, the
        value of uniform play as `random_value(env)`, any diagnostics and measures, and the settings
        as coordinates. `pooled(env, agent)` says whether an agent shared its statistics among
        stages. A constraint adds `violation` and `net_violation`. If some MDP is continuing,
        `time_unit(env)` is "step" for it: `episode` then counts steps, and `optimal_value` is the
        gain. A simulator adds `returns`. Its regret comes from those sampled returns, and needs its
        `optimal_value`.

    Example:
        >>> agents = rl.grid(rl.agents.ucbvi, scale=[0.1, 1])
        >>> data = rl.sweep(agents, {"river": rl.envs.river_swim()}, seeds=8, num_episodes=200)
        >>> data.regret.shape
        (1, 2, 8, 200)
    """
    return complete(check(Request(**locals())))


def request_for(*arguments: Any, **options: Any) -> Request:
    """The arguments of `sweep`, checked."""
    bound = inspect.signature(sweep).bind(*arguments, **options)
    bound.apply_defaults()
    return check(Request(**bound.arguments))


def prepare(request: Request) -> tuple[Placement, Folder | None]:
    """All that can be decided, or refused, before anything is written."""
    folder = Folder(request.out, request.shard, request.overwrite) if request.out else None
    stored = folder.results.manifest if folder and folder.results else None
    cells = cells_of(request, stored)
    manifest = keys.describe(request, cells, stored)
    if folder and stored:
        keys.compare(request, cells, manifest, folder)
    if folder:
        find_stored(request, cells, manifest, folder)
    return Placement(request, cells, manifest), folder


def complete(request: Request, announce: Callable[[str], None] | None = None) -> xr.Dataset:
    """Run a checked request to its end. `announce` is told what the sweep is about to do."""
    display = Display(request.progress, announce)
    with display.bar("Tracing and compiling"):
        placement, folder = prepare(request)
    results = compute(placement, folder, display)
    _warn_of_faults(results)
    # The folder may have scale=1 in a label where the request has scale=1.0.
    return results.dataset().assign_coords(env=list(request.envs), agent=list(request.agents))


def compute(placement: Placement, folder: Folder | None, display: Display) -> Results:
    request = placement.request
    with signals.deferred() as pending, folder.claimed() if folder else contextlib.nullcontext():
        if changed := [cell for cell in placement.cells if cell.changes]:
            display.say(f"Computing again, as changed: {', '.join(map(str, changed))}.")
        results, tasks = resume(placement, folder)
        chunks = _play(placement, results, tasks, pending, display)
        if folder is None:
            collections.deque(chunks, maxlen=0)
        else:
            store(chunks, results, request, folder)
            if jax.process_count() > 1:
                return folder.meet(results.manifest, request.seeds, pending.check)
    if len(results.seeds) > len(placement.asked_seeds):
        return joining.join([results], results.manifest, placement.asked_seeds)
    return results


def _play(
    placement: Placement,
    results: Results,
    tasks: list[Task],
    pending: signals.Signals,
    display: Display,
) -> Chunks:
    """Each chunk, once it is in the results."""
    request = placement.request
    if display.shown:
        places = placement.places(task.cell for task in tasks)
        display.say(f"Running on {places}." if tasks else "All of these runs are stored already.")
    total = sum(map(len, placement.seeds.values())) * request.num_episodes
    period = request.checkpoint_seconds if request.out else None
    chunks = execute(tasks, placement.engine, request.episodes, pending, period, display.compiling)
    units = " and ".join(sorted({f"{cell.env.time_unit}s" for cell in placement.cells}))
    with display.bar(f"{total:,} {units}", total, results.played.sum()), contextlib.closing(chunks):
        for chunk in chunks:
            record(results, chunk)
            yield chunk
            display.advance(len(chunk.part) * (chunk.done - chunk.since))


def _warn_of_faults(results: Results) -> None:
    for cell in results.manifest.cells:
        name, unit = next(iter(cell.curves)), results.manifest.envs[cell.env].time_unit
        if cell.fault and np.isnan(results.curves[name][results.place(cell.labels)][:, -1]).any():
            culprit = f"The agent '{cell.agent}' is broken on '{cell.env}'"
            if cell.fault.cause in (CAUSES[BAD_REWARD], CAUSES[BAD_FEATURES]):
                culprit = f"The environment '{cell.env}' is broken under '{cell.agent}'"
            verb = "are" if name == "returns" else "is"
            warnings.warn(
                f"{culprit}, first in seed {cell.fault.seed}, {unit} {cell.fault.episode}: "
                f"{cell.fault.cause}. A run's {name} {verb} NaN from that {unit} on. rl.learner "
                "steps through a run.",
                stacklevel=4,
            )
