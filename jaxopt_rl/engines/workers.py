"""Running jobs on every core and device, in chunks short enough to stop between."""

import collections
import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, cast

import numpy as np

from jaxopt_rl.engines import hardware, threads
from jaxopt_rl.engines.contract import (
    Batch,
    Executable,
    Leaves,
    MovableBatch,
    MovableExecutable,
    Process,
    Unsound,
)
from jaxopt_rl.engines.dispatch import Dispatcher, Play
from jaxopt_rl.engines.hardware import CPU, Device
from jaxopt_rl.engines.jobs import Build, Job
from jaxopt_rl.engines.signals import Signals

# Results do not depend on where chunks end, so their length can follow the clock.
_CHUNK_SECONDS = 0.25
_POLL_SECONDS = 0.1
_STOP_SECONDS = 10  # to wait for running chunks, since a user's loop may be endless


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
    """Threads that compile ahead, and threads that play what a `Dispatcher` gives them.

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
        self._turn = threading.Condition()  # at the dispatcher; it tells idle workers of changes
        # Chunks, errors, and None from each worker that ends. Bounded, since states are large.
        self._events: queue.Queue[Chunk | BaseException | None] = queue.Queue(2 * hardware.cores())
        self._builds: dict[Build, Future[list[Executable]]] = {}
        self._members: dict[Process, dict[int, Leaves]] = collections.defaultdict(dict)
        self._paces: dict[Any, Pace] = {}
        self._open: set[Batch] = set()
        self.rejected: list[tuple[Job, Exception]] = []  # by a GPU, which left them to the cores

    def run(self, jobs: list[Job]) -> Generator[Chunk, None, None]:
        """Whatever stops it, the chunks that were running end first and yield their states."""
        until, cores = int(self._episodes[-1]), hardware.cores()
        self._dispatcher = Dispatcher(jobs, until, cores, time.perf_counter)
        needed: dict[Build, Job] = {}
        optional: set[Device] = set()  # GPUs that compile only what may pay
        for job in jobs:
            build = job.build
            self._members[build.process] |= {id(part.shared): part.shared for part in job.parts}
            needed.setdefault(build.on_cores(), job._replace(build=build.on_cores()))
            if build.movable and CPU in build.engine.devices:
                optional.add(build.device)
            else:
                needed.setdefault(build, job)
        self._builds = {build: Future() for build in (*needed, *(job.build for job in jobs))}
        places = [x for x, count in self._dispatcher.workers().items() for _ in range(count)]
        try:
            # Threads overlap XLA's compilations. llvmlite has one lock, so LLVM's take turns.
            unbuilt = collections.deque(needed.values())
            for _ in range(cores):
                threads.start(self._build_all, unbuilt)
            for gpu in optional:
                threads.start(self._build_what_pays, gpu, awaited=True)
            for place in places:
                threads.start(self._work, place)
            yield from self._collect(len(places))
        finally:
            self._closed.set()
            self._halt()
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
                self._halt()
                deadline = time.monotonic() + _STOP_SECONDS
        if failure:
            raise failure
        self._signals.check()

    def _halt(self) -> None:
        with self._changing() as dispatcher:
            self._stop.set()
            dispatcher.stop()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Dispatcher]:
        """For a change that may give an idle worker something to do."""
        with self._turn:
            yield self._dispatcher
            self._turn.notify_all()

    def _emit(self, event: Chunk | BaseException | None) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(queue.Full):
                return self._events.put(event, timeout=_POLL_SECONDS)

    # Compiling

    def _build_all(self, waiting: collections.deque[Job]) -> None:
        with contextlib.suppress(IndexError):
            while not self._stop.is_set():
                with self._compiling(job := waiting.popleft()):
                    self._build(job)

    def _build_what_pays(self, gpu: Device) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            with self._turn:
                job = self._dispatcher.worth_building(gpu)
            if job:
                self._build(job)

    def _build(self, job: Job) -> None:
        """The run, and then any ending."""
        process, ending, engine, device = build = job.build
        try:
            members = list(self._members[process].values())
            sample = job.parts[0].sample(engine.width)
            built = [engine.compile(x, device, members, sample) for x in (process, ending) if x]
        except Unsound as error:
            self._reject(job, error)
        except BaseException as error:
            self._emit(error)
        else:
            self._builds[build].set_result(built)
            if build.movable:
                with self._changing() as dispatcher:
                    dispatcher.open(build, cast(MovableExecutable, built[0]).room)

    def _reject(self, job: Job, error: Exception) -> None:
        with self._changing() as dispatcher:
            self.rejected.append((job._replace(groups=None), error))
            dispatcher.bar(job.build)

    # Playing

    def _work(self, place: Device) -> None:
        try:
            while play := self._take(place):
                try:
                    self._start(play)
                finally:
                    with self._turn:
                        self._dispatcher.end(play)
                        if play.build.movable or not self._dispatcher.pending():
                            self._turn.notify_all()
        except BaseException as error:
            self._emit(error)
        self._emit(None)

    def _take(self, place: Device) -> Play | None:
        with self._turn:
            while not self._closed.is_set():
                play = self._dispatcher.take(place)
                if play and play.build.movable:  # the GPU may now be too full for other jobs
                    self._turn.notify_all()
                if play or not self._dispatcher.pending():
                    return play
                self._turn.wait()
        return None

    def _start(self, play: Play) -> None:
        building, job = self._builds[play.build], play.job
        while not (building.done() or self._stop.is_set()):
            with contextlib.suppress(TimeoutError):
                building.exception(_POLL_SECONDS)
        if self._stop.is_set() and not (job.groups and building.done()):
            return
        executable, *ending = building.result()
        groups = job.groups or [part.group() for part in job.parts]
        try:
            batch = executable(groups)
        except MemoryError as error:  # another process may have taken the GPU's memory
            if not play.build.movable:
                raise
            self._reject(job, error)
            with self._changing() as dispatcher:
                return dispatcher.offer(job)
        with self._turn:
            play.job = job._replace(groups=[x._replace(state=None) for x in groups])
        del job, groups  # the batch has the states now
        with self._opened(batch):
            self._play(play, batch, ending)

    @contextlib.contextmanager
    def _opened(self, batch: Batch) -> Iterator[Batch]:
        self._open.add(batch)
        try:
            yield batch
        finally:
            self._open.discard(batch)
            batch.close()

    def _play(self, play: Play, batch: Batch, ending: list[Executable]) -> None:
        episodes, until = self._episodes, int(self._episodes[-1])
        pace = self._paces.setdefault((play.build, play.job.runs()), Pace())
        on_gpu = cast(MovableBatch, batch) if play.build.movable else None
        saved_at, last = time.monotonic(), False
        while play.job.parts and not last:
            since, parts = play.job.done, play.job.parts
            ahead = episodes[np.searchsorted(episodes, since, "right") :][: batch.most_steps]
            length = min(pace.episodes, on_gpu.most_episodes()) if on_gpu else pace.episodes
            done = min(since + length, int(ahead.max(initial=since)))
            reached, clock = ahead[ahead <= done], time.perf_counter()
            # A job with no episodes left takes one empty step, and then its finals.
            edges = np.union1d([since, done], reached) if since < done else np.array([done, done])
            if done not in reached:
                edges[-1] = ~done  # marks a pause, at which no measure is needed
            records = batch.advance(edges)
            seconds = time.perf_counter() - clock
            pace.update(done - since, seconds)
            with self._turn:
                self._dispatcher.report(play, done, seconds)
                last = done == until or self._stop.is_set()
                surplus = 0 if last else self._dispatcher.surplus(play)
                if on_gpu and self._dispatcher.worth_tuning(play):
                    on_gpu.tune()
            nothing: list[Leaves] = [[] for _ in parts]
            states: Sequence[Leaves | None] = [None] * len(parts)
            if self._period is not None and (last or time.monotonic() - saved_at >= self._period):
                states = nothing if done == self._budget else batch.states()
                saved_at = time.monotonic()
            finals = (
                self._finals(ending[0], play.job, batch) if ending and done == until else nothing
            )
            for part, *arrays in zip(parts, records, finals, states, strict=True):
                self._emit(Chunk(part, play.build.device, since, done, reached, *arrays))  # type: ignore[arg-type]
            if surplus:  # after the chunks, so that each run's chunks arrive in order
                kept, given = play.job.cut(play.job.runs() - surplus)
                given = given.moved(on_gpu.release(surplus) if on_gpu else batch.states())
                with self._changing() as dispatcher:
                    dispatcher.move(play, kept, given)

    def _finals(self, ending: Executable, job: Job, played: Batch) -> list[Leaves]:
        groups = job.moved(played.states()).groups
        played.close()
        with self._opened(ending(groups or [])) as batch:
            records = batch.advance(self._episodes[[-1, -1]])
        return [[x[:, 0] for x in record] for record in records]
