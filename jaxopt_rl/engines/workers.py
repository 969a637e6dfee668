"""Running jobs on every core and device, in chunks short enough to stop between."""

import collections
import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from jaxopt_rl.engines import hardware
from jaxopt_rl.engines.contract import Batch, Engine, Executable, Group, Leaves, Process, Unsound
from jaxopt_rl.engines.hardware import Device
from jaxopt_rl.engines.signals import Signals

# Results do not depend on where chunks end, so their length can follow the clock.
_CHUNK_SECONDS = 0.25
_POLL_SECONDS = 0.1
_STOP_SECONDS = 10  # to wait for running chunks, since a user's loop may be endless


class Part(Protocol):
    """A group whose arrays are fetched only when it starts, since states are large."""

    @property
    def shared(self) -> Leaves: ...

    def __len__(self) -> int: ...

    def group(self) -> Group: ...

    def sample(self, runs: int) -> Group:
        """Its first runs, from the start."""


class Build(NamedTuple):
    """What is compiled once, for any number of jobs."""

    process: Process
    ending: Process | None  # one more step, from the last state
    engine: Engine
    device: Device


P = TypeVar("P", bound=Part)


class Job(NamedTuple, Generic[P]):
    """Parts that advance together on one device."""

    build: Build
    done: int  # episodes
    parts: list[P]


class Chunk(NamedTuple):
    """What one part gave in one call. Arrays have a first axis of runs."""

    part: Any
    device: Device
    since: int
    done: int
    episodes: np.ndarray  # the recorded episodes that the call reached
    records: Leaves  # at those episodes, and at `done` if the call paused between two
    finals: Leaves  # the ending's record, after the last episode
    state: Leaves | None  # if it is time for a checkpoint; empty at the budget, where none follows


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
            # A chunk is longer if a call's fixed time would otherwise be over a tenth of it.
            target = np.clip(9 * (self.first - self.each), _CHUNK_SECONDS, 3 * _CHUNK_SECONDS)
            self.episodes = int(np.clip(target / self.each, 1, min(16 * self.episodes, 2**30)))


class Workers:
    """Everything compiles ahead, while each device works through a queue of its own.

    Jobs play to the last of `episodes`, with states every `period` seconds and at the end.
    """

    def __init__(
        self,
        episodes: np.ndarray,
        budget: int,
        signals: Signals,
        period: float | None,
        compiling: Callable[[Job], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._episodes, self._budget, self._compiling = episodes, budget, compiling
        self._signals, self._period = signals, period
        self._stop, self._closed = threading.Event(), threading.Event()
        # Chunks, errors, and None from each worker that ends. Bounded, since states are large.
        self._events: queue.Queue[Chunk | BaseException | None] = queue.Queue(2 * hardware.cores())
        self._builds: dict[Build, Future[list[Executable]]] = {}
        self._paces: dict[Any, Pace] = {}
        self._open: set[Batch] = set()
        # These settings of JAX are thread-local, so each worker gets a copy.
        self._settings = [
            (x, x.value)
            for x in (jax.enable_x64, jax.threefry_partitionable, jax.default_prng_impl)
        ]
        self.rejected: list[tuple[Job, Unsound]] = []  # whose device failed its trial

    def run(self, jobs: list[Job]) -> Generator[Chunk, None, None]:
        """Whatever stops it, the chunks that were running end first and yield their states."""
        queues: dict[Any, collections.deque[Job]] = collections.defaultdict(collections.deque)
        members: dict[Process, dict[int, Leaves]] = collections.defaultdict(dict)
        for job in jobs:
            device = job.build.device
            queues["cpu" if device.kind == "cpu" else device].append(job)
            members[job.build.process] |= {id(part.shared): part.shared for part in job.parts}
        unbuilt: collections.deque[Job] = collections.deque()
        for job in jobs:
            if job.build not in self._builds:
                self._builds[job.build] = Future()
                unbuilt.append(job)
        workers = [
            self._thread(self._work, waiting)
            for place, waiting in queues.items()
            for _ in range(min(hardware.cores(), len(waiting)) if place == "cpu" else 1)
        ]
        # Threads overlap XLA's compilations. llvmlite has one lock, so LLVM's take turns.
        compilers = [self._thread(self._build, unbuilt, members) for _ in range(hardware.cores())]
        try:
            for thread in compilers + workers:
                thread.start()
            yield from self._collect(len(workers))
        finally:
            self._stop.set()
            self._closed.set()
            for batch in list(self._open):
                batch.cancel()

    def _collect(self, working: int) -> Iterator[Chunk]:
        failure, deadline = None, np.inf
        while working and time.monotonic() < deadline:
            if self._signals.count > 1 and self._events.empty():  # a second signal: stop at once
                break
            with contextlib.suppress(queue.Empty):
                event = self._events.get(timeout=_POLL_SECONDS)
                if isinstance(event, Chunk):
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

    def _thread(self, function: Callable[..., None], *arguments: Any) -> threading.Thread:
        """A daemon, so that a user's endless loop cannot keep Python from exiting."""

        def configured() -> None:
            with contextlib.ExitStack() as stack:
                for setting, value in self._settings:
                    stack.enter_context(setting(value))
                function(*arguments)

        return threading.Thread(target=configured, daemon=True)

    def _next(self, waiting: collections.deque[Job]) -> Iterator[Job]:
        with contextlib.suppress(IndexError):
            while not self._stop.is_set():
                yield waiting.popleft()

    def _build(self, waiting: collections.deque[Job], members: dict[Process, Any]) -> None:
        for job in self._next(waiting):
            building, shared = self._builds[job.build], members[job.build.process].values()
            try:
                with self._compiling(job):
                    executables = _compile(job, list(shared))
                building.set_result(executables)
            except BaseException as error:
                building.set_exception(error)

    def _emit(self, event: Chunk | BaseException | None) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(queue.Full):
                return self._events.put(event, timeout=_POLL_SECONDS)

    def _work(self, waiting: collections.deque[Job]) -> None:
        try:
            for job in self._next(waiting):
                self._start(job)
        except BaseException as error:
            self._emit(error)
        self._emit(None)

    def _start(self, job: Job) -> None:
        building = self._builds[job.build]
        while not (building.done() or self._stop.is_set()):
            with contextlib.suppress(TimeoutError):
                building.exception(_POLL_SECONDS)
        if self._stop.is_set():
            return
        try:
            executable, *ending = building.result()
        except Unsound as error:
            self.rejected.append((job, error))
            return
        groups = [part.group() for part in job.parts]
        with self._opened(executable(groups)) as batch:
            self._play(job, batch, lambda: self._finals(ending, groups, batch))

    @contextlib.contextmanager
    def _opened(self, batch: Batch) -> Iterator[Batch]:
        self._open.add(batch)
        try:
            yield batch
        finally:
            self._open.discard(batch)
            batch.close()

    def _play(self, job: Job, batch: Batch, get_finals: Callable[[], Sequence[Leaves]]) -> None:
        episodes, until = self._episodes, int(self._episodes[-1])
        pace = self._paces.setdefault((job.build, sum(map(len, job.parts))), Pace())
        nothing: list[Leaves] = [[] for _ in job.parts]
        done, saved_at, last = job.done, time.monotonic(), False
        while not last:
            ahead = episodes[np.searchsorted(episodes, done, "right") :][: batch.most_steps]
            since, done = done, min(done + pace.episodes, int(ahead.max(initial=done)))
            reached, clock = ahead[ahead <= done], time.perf_counter()
            # A job with no episodes left takes one empty step, and then its finals.
            edges = np.union1d([since, done], reached) if since < done else np.array([done, done])
            if done not in reached:
                edges[-1] = ~done  # marks a pause, at which no measure is needed
            records = batch.advance(edges)
            pace.update(done - since, time.perf_counter() - clock)
            last = done == until or self._stop.is_set()
            states: Sequence[Leaves | None] = [None] * len(job.parts)
            if self._period is not None and (last or time.monotonic() - saved_at >= self._period):
                states = nothing if done == self._budget else batch.states()
                saved_at = time.monotonic()
            finals = get_finals() if done == until else nothing
            for part, *arrays in zip(job.parts, records, finals, states, strict=True):
                self._emit(Chunk(part, job.build.device, since, done, reached, *arrays))  # type: ignore[arg-type]

    def _finals(self, ending: list[Executable], groups: list[Group], played: Batch) -> list[Leaves]:
        if not ending:
            return [[] for _ in groups]
        groups = [x._replace(state=state) for x, state in zip(groups, played.states(), strict=True)]
        with self._opened(ending[0](groups)) as batch:
            records = batch.advance(self._episodes[[-1, -1]])
        return [[x[:, 0] for x in record] for record in records]


def _compile(job: Job, members: list[Leaves]) -> list[Executable]:
    """The run, and then any ending."""
    process, ending, engine, device = job.build
    sample = job.parts[0].sample(engine.width)
    return [engine.compile(x, device, members, sample) for x in (process, ending) if x]
