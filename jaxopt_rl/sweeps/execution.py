"""Running tasks on every core and device, in chunks short enough to stop between."""

import collections
import contextlib
import dataclasses
import itertools
import queue
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_rl.engines import hardware
from jaxopt_rl.engines.contract import Batch, Engine, Executable, Group, Leaves, Unsound
from jaxopt_rl.engines.hardware import Device
from jaxopt_rl.engines.kernel.driver import DriverError
from jaxopt_rl.sweeps.cells import Cell
from jaxopt_rl.sweeps.programs import Program
from jaxopt_rl.sweeps.signals import Signals

# Results do not depend on where chunks end, so their length can follow the clock.
_CHUNK_SECONDS = 0.25
_POLL_SECONDS = 0.1
_STOP_SECONDS = 10  # for chunks to end; a user's loop may never, and a scheduler soon kills


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """Runs of one cell, in MDPs of one shape, that have played equally long."""

    cell: Cell
    seeds: np.ndarray
    done: int = 0
    state: Callable[[np.ndarray], Leaves] | None = None  # fetches that of some of the seeds

    @property
    def program(self) -> Program:
        return self.cell.program(self.seeds[0])

    def group(self) -> Group:
        models = self.cell.models
        own = Program.own(
            self.seeds, [x.tables for x in models.of(self.seeds)] if models.per_seed else []
        )
        return Group(self.cell.shared, own, self.state(self.seeds) if self.state else None)


class Piece(NamedTuple):
    """What a task's runs gave in one chunk. Arrays have a first axis of runs."""

    task: Task
    device: Device
    since: int
    done: int
    columns: slice  # of the recorded episodes that it reached
    records: dict[str, np.ndarray]
    faults: np.ndarray | None
    finals: dict[str, np.ndarray]
    state: Leaves | None  # if it is time for a checkpoint; empty at the budget, where none follows


class _Job(NamedTuple):
    """Tasks that advance together on one device."""

    program: Program
    engine: Engine
    device: Device
    tasks: list[Task]


@dataclasses.dataclass
class Pace:
    """How many episodes make a chunk. A call costs a fixed time, and more for each episode."""

    episodes: int = 1
    first: float = np.inf  # seconds of the quickest call
    each: float | None = None  # seconds of one more episode

    def update(self, episodes: int, seconds: float) -> None:
        if episodes > 1 and self.first < np.inf:
            self.each = max(seconds - self.first, seconds / 64) / (episodes - 1)
        self.first = min(self.first, seconds)
        # A stall can make one episode seem to fill a chunk, so a chunk of two is timed again.
        if self.each is None or (episodes == self.episodes == 1 and seconds < 3 * _CHUNK_SECONDS):
            self.episodes = 2
        else:
            # Longer, where the fixed time would else be more than a tenth.
            target = np.clip(9 * (self.first - self.each), _CHUNK_SECONDS, 3 * _CHUNK_SECONDS)
            self.episodes = int(np.clip(target / self.each, 1, min(16 * self.episodes, 2**30)))


def execute(
    tasks: list[Task],
    engine_of: Callable[[Cell], Engine],
    episodes: np.ndarray,
    signals: Signals,
    period: float | None = None,
) -> Generator[Piece, None, None]:
    """Play the tasks to the last of `episodes`, with states every `period` seconds and at the end.

    Whatever stops it, the chunks that were running end first and yield their states.
    """
    execution = _Execution(episodes, signals, period)
    try:
        yield from execution.run(jobs(tasks, engine_of))
    except DriverError as error:
        kept = "Run" if period is None else "The checkpoints are kept: run"
        raise DriverError(
            f"The GPU failed: {error}. {kept} the same sweep again in a new process. With "
            "device='cpu' (--device cpu) it gives the same results."
        ) from None
    for problem in dict.fromkeys(execution.rejected.values()):
        warnings.warn(
            f"The GPU {problem}. The CPU takes over, with the same results. `jaxopt-rl doctor` "
            "checks the device.",
            stacklevel=2,
        )
    if execution.rejected:
        yield from execute(
            [*execution.rejected], lambda x: engine_of(x).on_cpu(), episodes, signals, period
        )


def jobs(tasks: list[Task], engine_of: Callable[[Cell], Engine]) -> list[_Job]:
    peers, found, turns = collections.defaultdict(list), [], itertools.count()
    for task in tasks:
        peers[task.program, engine_of(task.cell), task.done].append(task)
    for (program, engine, _), group in peers.items():
        for device, parts in engine.split(program.process, [len(x.seeds) for x in group], turns):
            cut = [dataclasses.replace(group[k], seeds=group[k].seeds[runs]) for k, runs in parts]
            found.append(_Job(program, engine, device, cut))
    return found


class _Execution:
    """Everything compiles ahead, while each device works through a queue of its own."""

    def __init__(self, episodes: np.ndarray, signals: Signals, period: float | None) -> None:
        self._episodes, self._signals, self._period = episodes, signals, period
        self._stop, self._closed = threading.Event(), threading.Event()
        # Pieces, errors, and None from each worker that ends. Bounded, since states are large.
        self._events: queue.Queue[Piece | BaseException | None] = queue.Queue(2 * hardware.cores())
        self._builds: dict[Any, Future[list[Executable]]] = {}
        self._paces: dict[Any, Pace] = {}
        self._open: set[Batch] = set()
        # JAX keeps these for each thread.
        self._settings = [
            (x, x.value)
            for x in (jax.enable_x64, jax.threefry_partitionable, jax.default_prng_impl)
        ]
        self.rejected: dict[Task, str] = {}  # why their device is not used

    def run(self, todo: list[_Job]) -> Iterator[Piece]:
        queues: dict[Any, collections.deque[_Job]] = collections.defaultdict(collections.deque)
        members: dict[Program, dict[Cell, Leaves]] = collections.defaultdict(dict)
        for job in todo:
            queues["cpu" if job.device.kind == "cpu" else job.device].append(job)
            members[job.program] |= {task.cell: task.cell.shared for task in job.tasks}
        compilers = ThreadPoolExecutor(hardware.cores())
        for job in todo:
            if job[:3] not in self._builds:
                shared = list(members[job.program].values())
                self._builds[job[:3]] = compilers.submit(self._configured, _compile, job, shared)
        # Daemons, so that a user's endless loop cannot keep Python from exiting.
        workers = [
            threading.Thread(target=self._configured, args=(self._work, waiting), daemon=True)
            for place, waiting in queues.items()
            for _ in range(min(hardware.cores(), len(waiting)) if place == "cpu" else 1)
        ]
        try:
            for worker in workers:
                worker.start()
            yield from self._collect(len(workers))
        finally:
            self._stop.set()
            self._closed.set()
            compilers.shutdown(wait=False, cancel_futures=True)
            for batch in list(self._open):
                batch.cancel()

    def _collect(self, working: int) -> Iterator[Piece]:
        failure, deadline = None, np.inf
        while (
            working
            and time.monotonic() < deadline
            and (self._signals.count < 2 or not self._events.empty())
        ):
            with contextlib.suppress(queue.Empty):
                event = self._events.get(timeout=_POLL_SECONDS)
                if isinstance(event, Piece):
                    yield event
                elif event is None:
                    working -= 1
                else:
                    failure = failure or event
            if (failure or self._signals.count) and not self._stop.is_set():
                self._stop.set()
                deadline = time.monotonic() + _STOP_SECONDS
        if failure:
            raise failure
        self._signals.check()

    def _configured(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in self._settings:
                stack.enter_context(setting(value))
            return function(*arguments)

    def _emit(self, event: Piece | BaseException | None) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(queue.Full):
                return self._events.put(event, timeout=_POLL_SECONDS)

    def _work(self, waiting: collections.deque[_Job]) -> None:
        try:
            while not self._stop.is_set():
                try:
                    job = waiting.popleft()
                except IndexError:
                    break
                self._start(job)
        except BaseException as error:
            self._emit(error)
        self._emit(None)

    def _start(self, job: _Job) -> None:
        building = self._builds[job[:3]]
        while not (building.done() or self._stop.is_set()):
            with contextlib.suppress(TimeoutError):
                building.exception(_POLL_SECONDS)
        if self._stop.is_set():
            return
        try:
            executable, *ending = building.result()
        except Unsound as error:
            problem = f"{job.device.name} is not used for {job.tasks[0].cell}: {error}"
            self.rejected.update(dict.fromkeys(job.tasks, problem))
            return
        groups = [task.group() for task in job.tasks]
        with self._opened(executable(groups)) as batch:
            self._play(job, batch, lambda states: self._finals(job, ending, groups, states))

    @contextlib.contextmanager
    def _opened(self, batch: Batch) -> Iterator[Batch]:
        self._open.add(batch)
        try:
            yield batch
        finally:
            self._open.discard(batch)
            batch.close()

    def _play(
        self, job: _Job, batch: Batch, finals_of: Callable[[Any], list[dict[str, Any]]]
    ) -> None:
        episodes, until, tasks = self._episodes, int(self._episodes[-1]), job.tasks
        names, done, saved = list(job.program.outline.variables), tasks[0].done, time.monotonic()
        pace = self._paces.setdefault((job[:3], sum(len(x.seeds) for x in tasks)), Pace())
        last = False
        while not last:
            first = int(np.searchsorted(episodes, done, "right"))
            ahead = episodes[first : first + batch.most_steps]
            since, done = done, min(done + pace.episodes, int(ahead.max(initial=done)))
            reached, clock = ahead[ahead <= done], time.perf_counter()
            # With no episodes left, it is here only for its finals.
            edges = np.union1d([since, done], reached) if since < done else np.array([done, done])
            records = batch.advance(edges)
            pace.update(done - since, time.perf_counter() - clock)
            last = done == until or self._stop.is_set()
            states: Any = [None] * len(tasks)
            if self._period is not None and (last or time.monotonic() - saved >= self._period):
                at_budget = done == tasks[0].cell.options.budget
                states, saved = [[]] * len(tasks) if at_budget else batch.states(), time.monotonic()
            finals = finals_of(batch) if done == until else [{}] * len(tasks)
            for task, (*curves, faults), final, state in zip(
                tasks, records, finals, states, strict=True
            ):
                # The last record is not kept if the chunk ends between two recorded episodes.
                kept = {name: x[:, : len(reached)] for name, x in zip(names, curves, strict=True)}
                broken = faults if np.isnan(curves[0][:, -1]).any() else None
                columns = slice(first, first + len(reached))
                self._emit(
                    Piece(task, job.device, since, done, columns, kept, broken, final, state)
                )

    def _finals(
        self, job: _Job, ending: list[Executable], groups: list[Group], played: Batch
    ) -> list[dict[str, Any]]:
        if not ending:
            return [{}] * len(groups)
        groups = [x._replace(state=state) for x, state in zip(groups, played.states(), strict=True)]
        with self._opened(ending[0](groups)) as batch:
            records = batch.advance(self._episodes[[-1, -1]])
        names = job.program.outline.finals
        return [{name: x[:, 0] for name, x in zip(names, own, strict=True)} for own in records]


def _compile(job: _Job, members: list[Leaves]) -> list[Executable]:
    """The run, and then any final measure."""
    task, processes = job.tasks[0], filter(None, [job.program.process, job.program.ending])
    sample = Task(task.cell, task.seeds[: job.engine.width]).group()
    return [job.engine.compile(process, job.device, members, sample) for process in processes]
