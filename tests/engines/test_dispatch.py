"""How cores and GPUs share runs, on machines that are simulated, with a clock of their own."""

import collections
import heapq
import itertools
from typing import NamedTuple

import hypothesis
import hypothesis.strategies as st
import pytest

from jaxopt_rl.engines.contract import BLOCK, VECTOR
from jaxopt_rl.engines.dispatch import LONG_SECONDS, STREAMS, Dispatcher
from jaxopt_rl.engines.hardware import CPU
from tests.engines.fakes import GPU, SECOND_GPU, Engine, job_of


class Program(NamedTuple):
    core: float  # seconds of one run's episode
    gpu: float  # seconds of an episode, for up to `full` runs
    full: int = 4096
    name: str = ""


class Machine:
    """Plays jobs as `Workers` do. A worker is a generator of the seconds that it is busy."""

    def __init__(self, jobs, episodes, cores, compiling=3.0, room=2**18):
        self.now, self.until, self.compiling, self.room = 0.0, episodes, compiling, room
        self.dispatcher = Dispatcher(jobs, episodes, cores, lambda: self.now)
        self.played, self.built, self.tuned = collections.Counter(), [], set()
        self.moves, self.finished, self.seconds = 0, [], 0.0
        self.on_gpu, self.busiest = set(), (0, 0)
        workers = [
            self.work(place) for place, n in self.dispatcher.workers().items() for _ in range(n)
        ]
        for job in jobs:
            if job.build.movable and CPU not in job.build.engine.devices:
                self.dispatcher.open(job.build, room)
        workers += map(self.build, dict.fromkeys(x.build.device for x in jobs if x.build.movable))
        events, turns = [(0.0, k, x) for k, x in enumerate(workers)], itertools.count(len(workers))
        while events:
            self.now, _, worker = heapq.heappop(events)
            assert self.now < 10**4
            if (seconds := next(worker, None)) is not None:
                heapq.heappush(events, (self.now + seconds, next(turns), worker))

    def build(self, gpu):
        while self.dispatcher.pending():
            job = self.dispatcher.worth_building(gpu)
            yield self.compiling if job else 0.1
            if job:
                self.built.append(job.build)
                self.dispatcher.open(job.build, self.room)

    def work(self, place):
        while (play := self.dispatcher.take(place)) or self.dispatcher.pending():
            if play:
                yield from self.play(play, place)
                self.on_gpu.discard(play)
                self.dispatcher.end(play)
            else:
                yield 0.1

    def play(self, play, place):
        program, dispatcher = play.build.process, self.dispatcher
        if place is not CPU:
            self.on_gpu.add(play)
            held = sum(x.job.runs(BLOCK) for x in self.on_gpu)
            self.busiest = tuple(map(max, self.busiest, (len(self.on_gpu), held)))
        while play.job.parts:
            each = program.core * play.job.runs(VECTOR)
            if place is not CPU:
                each = program.gpu * max(play.job.runs(BLOCK) / program.full, 1)
            episodes = min(max(int(0.25 / each), 1), self.until - play.job.done)
            yield episodes * each
            self.played[place] += episodes * play.job.runs()
            dispatcher.report(play, play.job.done + episodes, episodes * each)
            if play.job.done == self.until:
                self.finished += [(program, x) for part in play.job.parts for x in part.seeds]
                self.seconds = self.now
                return
            if place is not CPU and dispatcher.worth_tuning(play):
                self.tuned.add(program)
            if surplus := dispatcher.surplus(play):
                self.moves += 1
                dispatcher.move(play, *play.job.cut(play.job.runs() - surplus))


def machine(programs, runs, episodes, cores, devices=(GPU, CPU), width=64, **options):
    engine = Engine(devices, width)
    if devices == (CPU,):
        tiles = [range(runs)[start : start + width] for start in range(0, runs, width)]
        jobs = [job_of(x, engine, tile, device=CPU) for x in programs for tile in tiles]
    else:
        jobs = [job_of(x, engine, range(runs)) for x in programs]
    return Machine(jobs, episodes, cores, **options)


@pytest.mark.slow
@hypothesis.settings(max_examples=40)
@hypothesis.given(
    speeds=st.lists(st.tuples(st.floats(-1, 0), st.floats(-1.5, 4)), min_size=1, max_size=3),
    runs=st.sampled_from([5, 40, 300, 1024, 5000]),
    cores=st.sampled_from([1, 4, 16]),
    width=st.sampled_from([16, 64, 256]),
    seconds=st.sampled_from([15, 60]),
)
def test_a_gpu_of_any_speed_only_adds_speed(speeds, runs, cores, width, seconds):
    """From 30 times as quick as a core with a vector of runs, to 10,000 times as slow."""
    unit, episodes = seconds / max(runs * len(speeds) / cores, min(runs, width)) / 10**5, 10**5
    programs = [
        Program(unit * 10**core, VECTOR * unit * 10 ** (core + gpu), name=str(k))
        for k, (core, gpu) in enumerate(speeds)
    ]
    alone, both = (machine(programs, runs, episodes, cores, x, width) for x in [(CPU,), (GPU, CPU)])
    assert sorted(both.finished) == sorted(alone.finished)
    assert both.played.total() == len(programs) * runs * episodes
    # Timing a GPU holds up some runs for a few chunks, and tiles may pack a little worse.
    assert both.seconds <= 1.1 * alone.seconds + 1.5


def test_a_short_job_compiles_nothing_for_the_gpu_and_waits_for_nothing():
    programs = [Program(1e-6, 1e-9)]
    alone, both = (machine(programs, 1024, 30_000, 4, x) for x in [(CPU,), (GPU, CPU)])
    assert 0.7 * LONG_SECONDS < alone.seconds < LONG_SECONDS
    assert (both.built, both.seconds) == ([], alone.seconds)


def test_a_quick_gpu_takes_nearly_all_and_no_core_holds_it_up():
    both = machine([Program(1e-5, 1e-4)], 4096, 10**5, 4, width=256)
    assert both.played[GPU] > 0.99 * both.played.total()
    assert both.seconds < 3 + 10 + 2  # compiling, the GPU's own time, and moving the cores' tiles


def test_the_speeds_of_a_full_gpu_and_of_the_cores_add_up():
    program = Program(core=1e-5, gpu=1e-5 * 64 / 4, full=64)  # as quick as four cores
    alone, both = (machine([program], 4096, 10**4, 4, x) for x in [(CPU,), (GPU, CPU)])
    assert both.seconds < 0.56 * alone.seconds


def test_a_slow_gpu_is_emptied_without_being_tuned_for_a_job_that_will_soon_end():
    both = machine([Program(1e-6, 1.0)], 1024, 48_000, 4)
    assert both.built and not both.tuned
    assert both.played[GPU] < 0.001 * both.played.total()
    assert machine([Program(1e-6, 1.0)], 1024, 480_000, 4).tuned


@pytest.mark.parametrize(("gpu", "moves", "seconds"), [(1e-5, 1, 5), (1e-3, 2, 17.5)])
def test_a_single_tile_tries_the_gpu_and_ends_on_the_quicker_device(gpu, moves, seconds):
    both = machine([Program(1e-5, gpu)], 16, 10**5, 4)  # 16 seconds on a core
    assert both.moves == moves and both.seconds < seconds


def test_five_agents_run_side_by_side():
    programs = [Program(1e-5, 1e-4, name=name) for name in "abcde"]
    one, five = (machine(x, 1024, 10**5, 4, (GPU,)) for x in (programs[:1], programs))
    assert five.seconds == pytest.approx(one.seconds) and five.played[CPU] == 0


@pytest.mark.parametrize(("runs", "busiest"), [(33, (STREAMS, 512)), (400, (2, 832)), (2500, None)])
def test_a_gpu_gets_no_more_than_it_has_streams_and_memory_for(runs, busiest):
    programs = [Program(1e-5, 1e-4, name=str(k)) for k in range(12)]
    found = machine(programs, runs, 10**4, 4, (GPU,), room=1024)
    assert len(found.finished) == 12 * runs and found.busiest[1] <= 1024
    assert busiest in (found.busiest, None)


def test_a_shard_of_few_runs_uses_each_of_its_gpus():
    """128 runs are far too few to fill a GPU, but more than the shard's one core can match."""
    engine, program = Engine((GPU, SECOND_GPU, CPU), 16), Program(2.5e-5, 1.5e-3)
    jobs = [job_of(program, engine, range(64)), job_of(program, engine, range(64, 128))]
    jobs[1] = jobs[1]._replace(build=jobs[1].build._replace(device=SECOND_GPU))
    found = Machine(jobs, 10**5, 1)
    assert min(found.played.values()) > 0.1 * found.played.total() and len(found.played) == 3
    assert found.seconds < 0.5 * 128 * 10**5 * program.core


@hypothesis.given(st.lists(st.integers(1, 70), min_size=1, max_size=5), st.integers(0, 12))
def test_a_cut_loses_no_run_and_counts_whole_blocks(sizes, blocks):
    edges = [0, *itertools.accumulate(sizes)]
    job = job_of(None, Engine(), *itertools.starmap(range, itertools.pairwise(edges)))
    job = job._replace(groups=[part.group() for part in job.parts])
    first, rest = job.cut(blocks * BLOCK, BLOCK)
    assert first.runs(BLOCK) == min(blocks * BLOCK, job.runs(BLOCK))
    assert [x for part in first.parts + rest.parts for x in part.seeds] == [*range(sum(sizes))]
    for part, group in zip(first.parts + rest.parts, first.groups + rest.groups, strict=True):
        assert group.own[0].tolist() == list(part.seeds)
