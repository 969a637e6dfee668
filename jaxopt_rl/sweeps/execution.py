"""A cell's runs as jobs for the engines' workers, and what those give back."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Generator

import numpy as np

from jaxopt_rl.engines.cache import versions
from jaxopt_rl.engines.contract import Engine, Group, Leaves
from jaxopt_rl.engines.jobs import Build, Job
from jaxopt_rl.engines.kernel.driver import DriverError
from jaxopt_rl.engines.signals import Signals
from jaxopt_rl.engines.workers import Chunk, Workers
from jaxopt_rl.runner.faults import CAUSES
from jaxopt_rl.storage.manifests import Fault, Provenance
from jaxopt_rl.storage.results import Results, Runs
from jaxopt_rl.sweeps.cells import Cell
from jaxopt_rl.sweeps.programs import RunProgram

Chunks = Generator[Chunk, None, None]


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """Runs of one cell, in MDPs of one shape, that have played equally long."""

    cell: Cell
    seeds: np.ndarray
    done: int = 0
    state: Callable[[np.ndarray], Leaves] | None = None  # from seeds to their stored state

    @functools.cached_property
    def program(self) -> RunProgram:
        return self.cell.program(self.seeds[0])

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, runs: slice) -> "Task":
        return dataclasses.replace(self, seeds=self.seeds[runs])

    @property
    def shared(self) -> Leaves:
        return self.cell.shared

    def group(self) -> Group:
        state = self.state(self.seeds) if self.state else None
        return Group(self.shared, [self.seeds, *self.cell.env.tables(self.seeds)], state)

    def sample(self, runs: int) -> Group:
        return Task(self.cell, self.seeds[:runs]).group()


def execute(
    tasks: list[Task],
    engine_of: Callable[[Cell], Engine],
    episodes: np.ndarray,
    signals: Signals,
    period: float | None,
    compiling: Callable[[Cell], contextlib.AbstractContextManager[None]],
) -> Chunks:
    """Play the tasks as `Workers` do, and tell of a GPU that fails."""
    if not tasks:
        signals.check()
        return
    budget = tasks[0].cell.options.budget
    workers = Workers(episodes, budget, signals, period, lambda job: compiling(job.parts[0].cell))
    try:
        yield from workers.run(jobs(tasks, engine_of))
    except DriverError as error:
        kept = "Run" if period is None else "The checkpoints are kept: run"
        raise DriverError(
            f"The GPU failed: {error}. {kept} the same sweep again in a new process. With "
            "device='cpu' (--device cpu) it gives the same results."
        ) from None
    problems = (
        f"{job.build.device.name} is not used for {job.parts[0].cell}: {error}"
        for job, error in workers.rejected
    )
    for problem in dict.fromkeys(problems):
        warnings.warn(
            f"The GPU {problem}. The CPU takes over, with the same results. `jaxopt-rl doctor` "
            "checks the device.",
            stacklevel=2,
        )


def jobs(tasks: list[Task], engine_of: Callable[[Cell], Engine]) -> list[Job[Task]]:
    alike, found, turns = collections.defaultdict(list), [], itertools.count()
    for task in tasks:
        alike[task.program, engine_of(task.cell), task.done].append(task)
    for (program, engine, done), peers in alike.items():
        for device, slices in engine.split(program.process, [*map(len, peers)], turns):
            parts = [peers[k][x] for k, x in slices]
            found.append(Job(Build(program.process, program.ending, engine, device), done, parts))
    return found


def record(results: Results, chunk: Chunk) -> None:
    task, (*records, faults) = chunk.part, chunk.records
    outline, count = task.program.outline, len(chunk.episodes)
    curves = {name: x[:, :count] for name, x in zip(outline.curves, records, strict=True)}
    finals = dict(zip(outline.finals, chunk.finals, strict=False))
    results.put(Runs(task.cell.labels, task.seeds, chunk.done, chunk.episodes, curves, finals))
    entry, fault = results.manifest.entries[task.cell.labels], None
    if np.isnan(records[0][:, -1]).any() and faults[..., 1].any():
        run, step = np.argwhere(faults[..., 1])[0]
        episode, cause = faults[run, step].tolist()
        fault = Fault(int(task.seeds[run]), episode, CAUSES[cause])
    entry.note([Provenance(entry.engine, chunk.device.name, versions())], fault)
