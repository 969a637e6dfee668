"""`sweep`: every agent in every environment, over many seeds."""

import contextlib
import inspect
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import rich.console
import rich.progress
import xarray as xr

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.engines import hosts, signals
from jaxopt_rl.runner.records import Measure, Tally
from jaxopt_rl.runner.schedule import Records
from jaxopt_rl.storage import joining
from jaxopt_rl.storage.folders import Folder
from jaxopt_rl.storage.results import Results
from jaxopt_rl.sweeps.cells import time_units, trace
from jaxopt_rl.sweeps.curves import Curves, describe
from jaxopt_rl.sweeps.execution import Piece, Task, execute
from jaxopt_rl.sweeps.fingerprints import compare
from jaxopt_rl.sweeps.placement import Placement
from jaxopt_rl.sweeps.request import Environment, Request, check
from jaxopt_rl.sweeps.resuming import Checkpointer

Say = Callable[[str], None]


def sweep(
    agents: Mapping[str, Agent],
    envs: Mapping[str, Environment],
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
        envs: likewise. An environment may also be a function from the seed to an MDP.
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
        device: "cpu" or "gpu". "auto" takes the GPUs when the job is wide enough to gain.
        tile_size: how many runs advance together on a core, or on any device under XLA.
        out: a folder for results and checkpoints. A call computes only the runs that it lacks, and
            may ask for any agents, environments and seeds, or for more episodes, up to `budget`.
        refresh: compute again each cell, one agent in one environment, that has changed since it
            was stored in `out`. Without this, such a cell is refused.
        overwrite: discard the sweep that `out` holds. Other files in it stay.
        shard: (i, n) runs part i of n, counted from 0. `rl.load_results` merges the parts. Under
            `jax.distributed`, each process takes a part and all return the whole.
        checkpoint_seconds: the time between checkpoints.
        progress: whether to name the devices and show a bar. By default, in a terminal or notebook.

    Returns:
        An `xarray.Dataset` with `regret(env, agent, seed, episode)`, `optimal_value(env)`, the
        value of uniform play as `random_value(env)`, any diagnostics and measures, and the settings
        as coordinates. `pooled(env, agent)` says
        whether an agent shared its statistics among stages. A constraint adds `violation` and
        `net_violation`. If some MDP is continuing, `time_unit(env)` is "step" for it: `episode`
        then counts steps, and `optimal_value` is the gain.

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
    cells = trace(request, folder.manifest if folder else None)
    if folder and folder.manifest:
        compare(request, cells, folder, folder.manifest)
    return Placement(request, cells, folder), folder


def complete(request: Request, announce: Say | None = None) -> xr.Dataset:
    """Run a checked request to its end. `announce` is told what the sweep is about to do."""
    data = compute(*prepare(request), announce).dataset()
    joining.warn_of_outdated(data)
    _warn_of_faults(data)
    # The folder may have scale=1 in a label where the request has scale=1.0.
    return data.assign_coords(env=list(request.envs), agent=list(request.agents))


def compute(placement: Placement, folder: Folder | None, announce: Say | None = None) -> Results:
    display, distributed = (
        ProgressDisplay(placement.request.progress, announce),
        jax.process_count() > 1,
    )
    if distributed:
        first, *others = hosts.all_gather(describe(placement))
        for other in others:
            if key := joining.disagreement(first, other):
                raise ValueError(
                    f"The processes were given different sweeps: they differ in {key}."
                )
    with signals.deferred() as pending:
        if folder:
            results = _compute_in(folder, placement, display, pending)
            return folder.meet(results, pending.check) if distributed else results
        curves = Curves(placement)
        for piece in display.follow(placement, curves, curves.unplayed(), pending, None):
            curves.put(piece)
    return joining.join(hosts.all_gather(curves.so_far())) if distributed else curves.so_far()


def _compute_in(
    folder: Folder, placement: Placement, display: "ProgressDisplay", pending: signals.Signals
) -> Results:
    with folder.claimed():
        checkpointer = Checkpointer(folder, placement)
        if changed := checkpointer.settle_changes(pending):
            display.say(f"Computing again, as changed: {', '.join(map(str, changed))}.")
        curves = Curves(placement)
        tasks = checkpointer.resume(curves)
        with checkpointer.saving_on_failure():
            period = placement.request.checkpoint_seconds
            for piece in display.follow(placement, curves, tasks, pending, period):
                curves.put(piece)
                checkpointer.save(piece)
        return checkpointer.finish()


class ProgressDisplay:
    """What a sweep shows while it runs."""

    def __init__(self, progress: bool | None, announce: Say | None) -> None:
        self._console = rich.console.Console(stderr=True, force_terminal=progress or None)
        watched = (sys.stderr.isatty() or self._console.is_jupyter) and jax.process_index() == 0
        self._progress, self._announce = watched if progress is None else progress, announce

    def say(self, line: str) -> None:
        if self._announce:
            self._announce(line)
        else:
            self._console.out(line, highlight=False)

    def follow(
        self,
        placement: Placement,
        curves: Curves,
        tasks: list[Task],
        pending: signals.Signals,
        period: float | None,
    ) -> Iterator[Piece]:
        """Execute the tasks, with a bar."""
        if self._announce or self._progress:
            places = placement.places(task.cell for task in tasks)
            self.say(f"Running on {places}." if tasks else "All of these runs are stored already.")
        episodes = placement.request.episodes
        total = sum(map(len, placement.seeds.values())) * int(episodes[-1])
        size = f"{total:,} {time_units(placement.cells)}"
        played = int(curves.results.played.sum())
        pieces = execute(tasks, placement.engine, episodes, pending, period)
        # Drawn rarely, since drawing takes a core from the tiles.
        bar = rich.progress.Progress(
            console=self._console, disable=not self._progress, transient=True, refresh_per_second=2
        )
        with bar, contextlib.closing(pieces):
            line = bar.add_task("Compiling", total=total, completed=played)
            for piece in pieces:
                yield piece
                more = len(piece.task) * (piece.runs.done - piece.since)
                bar.update(line, advance=more, description=size)


def _warn_of_faults(data: xr.Dataset) -> None:
    manifest = json.loads(data.attrs["settings"])
    for fault in manifest["faults"]:
        unit = manifest["envs"][fault["env"]].get("time_unit", "episode")
        if data.regret.sel(env=fault["env"], agent=fault["agent"])[:, -1].isnull().any():
            warnings.warn(
                f"The agent '{fault['agent']}' is broken on '{fault['env']}', first in seed "
                f"{fault['seed']}, {unit} {fault['episode']}: {fault['cause']}. A run's regret "
                f"is NaN from that {unit} on. rl.learner steps through a run.",
                stacklevel=4,
            )
