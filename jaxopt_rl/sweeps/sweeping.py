"""`sweep`: every agent in every environment, over many seeds."""

import dataclasses
import functools
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import rich.console
import rich.progress
import xarray as xr
from jax.experimental import multihost_utils

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.core import checks
from jaxopt_rl.engines.contract import Leaves
from jaxopt_rl.planning.exact import solve
from jaxopt_rl.runner.records import Measure
from jaxopt_rl.runner.schedule import Records
from jaxopt_rl.storage import manifests, results
from jaxopt_rl.storage.folders import Folder
from jaxopt_rl.storage.manifests import Manifest
from jaxopt_rl.sweeps import hardware, programs, signals
from jaxopt_rl.sweeps.execution import Execution
from jaxopt_rl.sweeps.jobs import Environment, Job, prepare
from jaxopt_rl.sweeps.plans import Plan
from jaxopt_rl.sweeps.resuming import Store
from jaxopt_rl.sweeps.work import Tile, Work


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
    diagnostics: bool = False,
    engine: str = "auto",
    device: str = "auto",
    tile_size: int | None = None,
    out: str | os.PathLike[str] | None = None,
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
        diagnostics: as in `rl.run`.
        engine: "kernel" compiles a whole run into one function; "xla" takes any JAX code, networks,
            float64 and TPUs. "auto" takes the kernel where it can, and what a folder began with.
        device: "cpu" or "gpu". "auto" takes the GPUs when the job is wide enough to gain.
        tile_size: how many runs advance together on a core, or on any device under XLA.
        out: a folder for results and checkpoints. The same call again resumes; with more seeds,
            agents, environments or episodes (up to `budget`) it computes only what is new.
        overwrite: discard the sweep that `out` holds. Other files in it stay.
        shard: (i, n) runs part i of n, counted from 0. `rl.load_results` merges the parts. Under
            `jax.distributed`, each process takes a part and all return the whole.
        checkpoint_seconds: the time between checkpoints.
        progress: whether to name the devices and show a bar. By default, in a terminal or notebook.

    Returns:
        An `xarray.Dataset` with `regret(env, agent, seed, episode)`, `optimal_value(env)`, any
        diagnostics and measures, and the settings as coordinates.

    Example:
        >>> agents = rl.grid(rl.agents.ucbvi, scale=[0.1, 1])
        >>> data = rl.sweep(agents, {"river": rl.envs.river_swim()}, seeds=8, num_episodes=200)
        >>> data.regret.shape
        (1, 2, 8, 200)
    """
    job = prepare(
        agents,
        envs,
        seeds=seeds,
        num_episodes=num_episodes,
        records=records,
        spacing=spacing,
        budget=budget,
        measure=measure,
        diagnostics=diagnostics,
        tile_size=tile_size,
        shard=shard,
        engine=engine,
        device=device,
    )
    return complete(job, out, overwrite, checkpoint_seconds, progress)


def complete(
    job: Job,
    out: str | os.PathLike[str] | None,
    overwrite: bool,
    checkpoint_seconds: float,
    progress: bool | None = None,
    announce: Callable[[str], None] | None = None,
) -> xr.Dataset:
    """The results of a job. `announce` is given its first line."""
    period = checks.number("checkpoint_seconds", checkpoint_seconds, 0)
    folder = None if out is None else Folder(Path(out).expanduser(), job.shard)
    plan = plan_for(job, folder, checks.flag("overwrite", overwrite))
    hosts = jax.process_count() > 1
    if hosts:
        # Now, since a process that finished first would time out while connecting to the rest.
        stored = _from_everyone(plan.manifest())
        if keys := [key for x in stored if (key := results.disagreement(stored[0], x))]:
            raise ValueError(
                f"The processes were given different sweeps: they differ in {keys[0]}."
            )
    with signals.deferred() as pending:
        sitting = Sitting(plan, pending, progress, announce)
        if folder:
            with folder.claimed(overwrite):
                data = sitting.in_folder(folder, period)
        else:
            data = sitting.play(Execution(sitting.work, pending))
        if hosts and folder:
            data = folder.meet(sitting.manifest, pending.check)
    data = _gather(data) if hosts and not folder else data
    _warn_of_faults(data)
    return data


def on_device(plan: Plan, *devices: hardware.Device) -> xr.Dataset:
    """The results of a plan on these devices alone, to check or to time them."""
    for part in plan.parts:
        part.devices = list(devices)
    with signals.deferred() as pending:
        sitting = Sitting(plan, pending, False, None)
        return sitting.play(Execution(sitting.work, pending))


def plan_for(job: Job, folder: Folder | None, overwrite: bool) -> Plan:
    """A new shard follows the others, unless they are of another sweep."""
    if folder is None:
        return Plan(job, meet=jax.process_count() > 1)
    others = (x for x in folder.siblings() if x["budget"] == job.budget)
    if not overwrite:
        return Plan(job, folder.manifest() or next(others, None), meet=True)
    own = manifests.ranges(job.seeds), [cell.labels for cell in job.cells]
    same = (x for x in others if (x["seeds"], list(manifests.cells_of(x))) == own)
    return Plan(job, None if jax.process_count() > 1 else next(same, None), meet=True)


class Sitting:
    """One call's work on a sweep."""

    def __init__(
        self,
        plan: Plan,
        pending: signals.Signals,
        progress: bool | None,
        announce: Callable[[str], None] | None,
    ) -> None:
        self.work, self.manifest, self._pending = Work(plan), plan.manifest(), pending
        self._console = rich.console.Console(stderr=True, force_terminal=progress or None)
        watched = (sys.stderr.isatty() or self._console.is_jupyter) and jax.process_index() == 0
        self._progress = watched if progress is None else progress
        if announce or self._progress:
            say = announce or functools.partial(self._console.out, highlight=False)
            say(f"Running on {plan.places()}.")

    def in_folder(self, folder: Folder, period: float) -> xr.Dataset:
        job, stored = self.work.job, folder.manifest()
        store = Store(folder, self.work, stored, self.manifest)
        self.manifest["computed_with"] = stored["computed_with"] if stored else []
        store.confirm_code(self._replay)
        execution = Execution(self.work, self._pending, store.save, period)
        data = self.play(execution, folder.write_manifest)
        if job.num_episodes < job.budget:
            execution.save()
        try:
            folder.write_results(data)
        except BaseException:
            execution.save()
            raise
        if job.num_episodes == job.budget:
            folder.checkpoints.keep_only()
        return data

    def _replay(self, tile: Tile, until: int) -> Leaves:
        """Its state then. On the CPU if that made the stored records, whose rounding is XLA's."""
        began_there = all(x["device"] == "cpu" for x in self.manifest["computed_with"])
        if tile.part.engine == "xla" and began_there and (cpus := hardware.xla_devices("cpu")):
            tile = dataclasses.replace(tile, part=dataclasses.replace(tile.part, devices=cpus))
        pieces: list[Tile] = []
        execution = Execution(self.work, self._pending, pieces.extend)
        execution.run([tile], until, lambda played: None)
        execution.save()
        order = manifests.locate(tile.rows, np.concatenate([x.rows for x in pieces]))
        states = (x.state() for x in pieces if x.state)
        return [np.concatenate(parts)[order] for parts in zip(*states, strict=True)]

    def play(
        self, execution: Execution, begin: Callable[[Manifest], None] = lambda manifest: None
    ) -> xr.Dataset:
        work, last = self.work, self.work.job.num_episodes
        work.tile_the_rest()
        before = list(self.manifest["computed_with"])
        self._credit(before, (x for tile in work.tiles for x in tile.part.devices))
        begin(self.manifest)
        total = int((work.done >= 0).sum()) * last
        played = int(work.done.clip(0).sum(dtype=np.int64))
        # Drawn rarely, since drawing takes a core from the tiles.
        with rich.progress.Progress(
            console=self._console, disable=not self._progress, transient=True, refresh_per_second=2
        ) as bar:
            task = bar.add_task("Compiling", total=total, completed=played)

            def report(more: int) -> None:
                if more:
                    bar.update(task, completed=played + more, description=f"{total:,} episodes")

            execution.run(work.tiles, last, report)
        self._credit(before, execution.devices)  # a GPU may have dropped out
        self.manifest["faults"] = list(work.faults.values())
        optimal = _optimal_values(work)
        return results.assemble(self.manifest, work.seeds, work.job.episodes, work.curves, optimal)

    def _credit(self, before: list[dict[str, str]], devices: Iterable[hardware.Device]) -> None:
        names = dict.fromkeys(device.name for device in devices)
        sources = ({"device": name, "versions": programs.versions()} for name in names)
        self.manifest["computed_with"] = before + [x for x in sources if x not in before]


def _optimal_values(work: Work) -> np.ndarray:
    values, envs, positions = [], work.job.envs.values(), work.plan.positions
    for models in envs:
        mdps = [models.mdps[i] for i in positions] if models.per_seed else models.mdps
        values.append(np.array([solve(mdp).value for mdp in mdps], work.curves["regret"].dtype))
    if any(models.per_seed for models in envs):
        return np.stack([np.broadcast_to(x, positions.shape) for x in values])
    return np.concatenate(values)


def _from_everyone(own: Any) -> list[Any]:
    content = np.frombuffer(pickle.dumps(own), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(content))).max())
    everyone = multihost_utils.process_allgather(np.pad(content, (0, longest - len(content))))
    return [pickle.loads(x.tobytes()) for x in everyone]


def _gather(own: xr.Dataset) -> xr.Dataset:
    """Every process's share, in one Dataset on each."""
    parts = _from_everyone(own)
    return results.merge(parts, [results.manifest_of(part, "A process") for part in parts])


def _warn_of_faults(data: xr.Dataset) -> None:
    faults = manifests.parse(data.attrs["settings"], "")["faults"]
    first = {(x["env"], x["agent"]): x for x in sorted(faults, key=lambda x: -x["seed"])}
    for (env, agent), fault in first.items():
        warnings.warn(
            f"The agent '{agent}' is broken on '{env}', first in seed {fault['seed']}, episode "
            f"{fault['episode']}: {fault['cause']}. A run's regret is NaN from such an episode on. "
            "rl.learner steps through a run.",
            stacklevel=4,
        )
