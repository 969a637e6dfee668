"""Which device plays which runs next. `workers` does the playing, and reports its times here.

Most jobs have their device from the start. But the kernel gives a run the same bits on a core and
on a GPU, so those two can share a job, and runs can move between them at the end of any chunk:

- The cores start at once, and take one tile after another.
- A GPU compiles a program only if the cores have long to go. It then takes all runs that wait.
- A core that runs out of work gets a tile back from the GPU, if it would finish that sooner.
- A core gives its tile to the GPU, if the GPU would finish that much sooner.

So the cores are idle only while the GPU is quicker for every run that is left.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator

from jaxopt_rl.engines.contract import BLOCK, VECTOR, Process
from jaxopt_rl.engines.hardware import CPU, Device
from jaxopt_rl.engines.jobs import Build, Job

STREAMS = 8  # jobs at once on a GPU, which by default has this many queues
LONG_SECONDS = 10.0  # of work ahead, from which compiling more code may pay
_WINDOW_SECONDS = 0.2  # over which a speed is averaged
_MOVE_SECONDS = 0.5  # that a run may lose by moving
_MARGIN = 1.5  # by which a GPU must beat a core, so that noise moves nothing to and fro


@dataclasses.dataclass
class Meter:
    """Seconds for a unit of work, in the latest whole window."""

    began: float
    each: float | None = None
    _work: int = 0
    _seconds: float = 0.0

    def add(self, work: int, seconds: float, now: float) -> None:
        self._work, self._seconds = self._work + work, self._seconds + seconds
        if now - self.began >= _WINDOW_SECONDS and self._work and self._seconds:
            self.each = self._seconds / self._work
            self.began, self._work, self._seconds = now, 0, 0.0


@dataclasses.dataclass(eq=False)
class Play:
    """A job that a worker has taken."""

    job: Job  # its `done` follows the worker's reports
    build: Build  # the job's own, unless a core plays a GPU's job
    meter: Meter | None = None  # of an episode, on a GPU
    seconds: float = 0.0  # of its latest chunk


def place_of(device: Device) -> Device:
    """Both engines' jobs for the CPU share one set of cores."""
    return CPU if device.kind == "cpu" else device


class Dispatcher:
    """Jobs play to episode `until`. Its callers must take turns."""

    def __init__(self, jobs: list[Job], until: int, cores: int, clock: Callable[[], float]) -> None:
        self._until, self._cores, self._clock = until, cores, clock
        self._fixed: dict[Device, collections.deque[Job]] = collections.defaultdict(
            collections.deque
        )
        self._offered = [job for job in jobs if job.build.movable]  # to its GPU, and to the cores
        self._released: collections.deque[Job] = collections.deque()  # tiles, to the cores alone
        for job in jobs:
            if not job.build.movable:
                self._fixed[place_of(job.build.device)].append(job)
        self._plays: list[Play] = []
        self._room: dict[Build, int] = {}  # of each build that is ready: the runs that fill its GPU
        self._barred: set[Build] = set()
        self._on_core: dict[Process, Meter] = {}  # of one run's episode
        self._on_gpu: dict[Build, float] = {}  # seconds of a job's episode, as last measured
        self._stopped = False

    def workers(self) -> dict[Device, int]:
        """How many each place needs."""
        counts = {
            place: min(self._cores if place is CPU else 1, len(jobs))
            for place, jobs in self._fixed.items()
        }
        for job in self._offered:
            counts |= {CPU: self._cores, job.build.device: STREAMS}
        return counts

    # Taking and ending jobs

    def take(self, place: Device) -> Play | None:
        """None if there is nothing for it now."""
        if place is CPU and self._released:
            job = self._released.popleft()
        elif self._fixed[place]:
            job = self._fixed[place].popleft()
        elif not (found := self._tile() if place is CPU else self._launch(place)):
            return None
        else:
            job = found
        self._plays.append(Play(job, job.build.on_cores() if place is CPU else job.build))
        return self._plays[-1]

    def pending(self) -> bool:
        """Whether a worker that has found nothing may yet get runs from another device."""
        return next(self._movable(), None) is not None

    def end(self, play: Play) -> None:
        self._plays.remove(play)

    def stop(self) -> None:
        """Drop what has not begun. Runs that are moving still arrive, to give their states."""
        self._stopped = True
        self._fixed.clear()
        self._offered = [job for job in self._offered if job.groups]

    def _tile(self) -> Job | None:
        for number, job in enumerate(self._offered):
            if self._is_shared(job.build) and (self._stopped or not self._fits(job)):
                return self._withdraw(number, min(job.build.engine.width, len(job.parts[0])), 1)
        return None

    def _launch(self, gpu: Device) -> Job | None:
        for number, job in enumerate(self._offered):
            if job.build.device == gpu and self._fits(job):
                return self._withdraw(number, self._room[job.build], BLOCK)
        return None

    def _withdraw(self, number: int, runs: int, grain: int) -> Job:
        first, rest = self._offered[number].cut(runs, grain)
        self._offered[number : number + 1] = [rest] if rest.parts else []
        return first

    def _fits(self, job: Job) -> bool:
        """Whether its GPU can start it now, or else as much of it as fills the GPU."""
        if job.build not in self._room or job.build in self._barred:
            return False
        jobs = [x.job for x in self._plays if x.build.device == job.build.device]
        load = sum(x.runs(BLOCK) / self._room[x.build] for x in [*jobs, job])
        return not jobs or (len(jobs) < STREAMS and load <= 1)

    def _is_shared(self, build: Build) -> bool:
        return CPU in build.engine.devices or build in self._barred

    # Compiling for a GPU

    def worth_building(self, gpu: Device) -> Job | None:
        """The job that the cores would reach last, if they have long to go."""
        on_cores = [x.job for x in self._plays if x.build.device is CPU and x.job.build.movable]
        jobs = [x for x in (*on_cores, *self._released, *self._offered) if self._is_shared(x.build)]
        if self._stopped or self._cores_need(jobs) < LONG_SECONDS:
            return None
        tried = self._barred | self._room.keys()
        return next((x for x in jobs[::-1] if x.build.device == gpu and x.build not in tried), None)

    def worth_tuning(self, play: Play) -> bool:
        """Whether a GPU's job will last, also if the cores take runs from it."""
        each = play.meter and play.meter.each
        if not each or each * self._left(play.job) < LONG_SECONDS:
            return False
        jobs = list(self._movable())
        return not self._is_shared(play.build) or self._cores_need(jobs) >= LONG_SECONDS

    def open(self, build: Build, room: int) -> None:
        self._room[build] = room

    def bar(self, build: Build) -> None:
        """Leave its jobs to the cores."""
        self._barred.add(build)

    # Moving runs

    def report(self, play: Play, done: int, seconds: float) -> None:
        """A chunk has taken the play to episode `done`."""
        episodes, now = done - play.job.done, self._clock()
        play.job, play.seconds = play.job._replace(done=done), seconds
        if play.build.movable:
            play.meter = play.meter or Meter(now - seconds)
            play.meter.add(episodes, seconds, now)
            if play.meter.each:
                self._on_gpu[play.build] = play.meter.each
        elif play.job.build.movable:
            meter = self._on_core.setdefault(play.build.process, Meter(now - seconds))
            meter.add(episodes * play.job.runs(VECTOR), seconds, now)

    def surplus(self, play: Play) -> int:
        """How many of its last runs should go to the other side now."""
        if self._stopped or not (play.job.build.movable and self._is_shared(play.job.build)):
            return 0
        if play.build.movable:
            return min(self._wanted_by_cores(play), play.job.runs())
        return play.job.runs() if self._is_quicker_on_gpu(play.job) else 0

    def move(self, play: Play, kept: Job, given: Job) -> None:
        """The play goes on with `kept`."""
        size, play.job = self._tile_size(play) or VECTOR, kept
        if not play.build.movable:
            return self.offer(given)
        while given.parts:
            tile, given = given.cut(min(size, len(given.parts[0])))
            self._released.append(tile)

    def offer(self, job: Job) -> None:
        if job.groups or not self._stopped:
            self._offered.append(job)

    def _tile_size(self, play: Play) -> int:
        """The most runs of a GPU's job that a core would finish ahead of the GPU."""
        each = play.meter and play.meter.each
        if not each or (seconds := each * self._left(play.job) - _MOVE_SECONDS) <= 0:
            return 0
        vector = self._vector_seconds(play.job)
        vectors = 1 if vector is None else int(seconds / vector)  # one, to time it
        return min(vectors * VECTOR, play.build.engine.width)

    def _wanted_by_cores(self, play: Play) -> int:
        """The runs that the cores could start before the GPU's next chunk has ended."""
        if not (size := self._tile_size(play)) or self._fixed[CPU]:
            return 0
        horizon = play.seconds + _MOVE_SECONDS
        on_cores = (x.job for x in self._plays if x.build.device.kind == "cpu")
        busy = [self._core_needs(job) or horizon for job in on_cores]
        lasts = (self._vector_seconds(play.job) or horizon) * math.ceil(size / VECTOR)
        idle = [horizon] * (self._cores - len(busy)) + [horizon - x for x in busy if x < horizon]
        waiting = [x for x in (*self._released, *self._offered) if self._is_shared(x.build)]
        tiles = sum(math.ceil(seconds / lasts) for seconds in idle)
        return max(tiles - sum(math.ceil(x.runs() / size) for x in waiting), 0) * size

    def _is_quicker_on_gpu(self, job: Job) -> bool:
        seconds, gpu = self._core_needs(job), job.build.device
        is_free = self._fits(job) and not any(
            x.build.device == gpu and x.build in self._room for x in self._offered
        )
        if not (seconds and is_free):
            return False
        if job.build not in self._on_gpu:  # one tile goes, to time it
            return seconds >= LONG_SECONDS and all(x.build != job.build for x in self._plays)
        return seconds > _MARGIN * self._on_gpu[job.build] * self._left(job) + _MOVE_SECONDS

    # Estimates

    def _movable(self) -> Iterator[Job]:
        yield from (*self._offered, *self._released)
        yield from (x.job for x in self._plays if x.job.build.movable)

    def _left(self, job: Job) -> int:
        return self._until - job.done

    def _vector_seconds(self, job: Job) -> float | None:
        """What a core needs to finish one vector of its runs, if it has timed the program."""
        meter = self._on_core.get(job.build.process)
        return meter.each * VECTOR * self._left(job) if meter and meter.each else None

    def _core_needs(self, job: Job) -> float | None:
        vector = self._vector_seconds(job)
        return vector and vector * job.runs(VECTOR) / VECTOR

    def _cores_need(self, jobs: list[Job]) -> float:
        """Seconds for all cores together. A program that none has timed counts as an average."""
        timed = {process: x.each for process, x in self._on_core.items() if x.each}
        if not (timed and jobs):
            return 0.0
        usual = sum(timed.values()) / len(timed)
        total = longest = 0.0
        for job in jobs:
            seconds, runs = timed.get(job.build.process, usual) * self._left(job), job.runs(VECTOR)
            total += seconds * runs
            longest = max(longest, seconds * min(runs, job.build.engine.width))  # of a tile
        return max(total / self._cores, longest)
