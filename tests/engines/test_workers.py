"""The workers' threads, on devices that only count. Events decide the order, and never a clock."""

import collections
import random
import threading

import numpy as np
import pytest

from jaxopt_rl.engines import dispatch, hardware, workers
from jaxopt_rl.engines.contract import Unsound
from jaxopt_rl.engines.hardware import CPU
from jaxopt_rl.engines.signals import Signals, Stopped
from tests.engines.fakes import GPU, Engine, job_of

EPISODES = np.array([3, 10, 25, 40])
PATIENCE = 60  # seconds, after which a test has failed


class Counting:
    """A batch whose runs' state and record are 1000 x seed + episodes."""

    most_steps = 2

    def __init__(self, groups, before_advance):
        self.values = [x.state[0].copy() if x.state else 1000 * x.own[0] for x in groups]
        self.before_advance = before_advance

    def advance(self, edges):
        self.before_advance()
        gained = np.maximum(edges, ~edges)[1:] - edges[0]
        records = [[x[:, None] + gained] for x in self.values]
        self.values = [x + gained[-1] for x in self.values]
        return records

    def states(self):
        return [[x.copy()] for x in self.values]

    def release(self, runs):
        if runs < len(self.values[-1]):
            self.values[-1], last = np.split(self.values[-1], [-runs])
            return [[last]]
        last = self.values.pop()
        return [*(self.release(runs - len(last)) if runs > len(last) else []), [last]]

    def most_episodes(self):
        return 2

    def tune(self):
        pass

    cancel = close = tune


def engine_of(devices, on_gpu=lambda: None, on_core=lambda: None, building=lambda: None):
    """The functions are called ahead of each chunk, and of a compilation for the GPU."""

    def compile(process, device, members, sample):
        def executable(groups):
            return Counting(groups, on_core if device is CPU else on_gpu)

        if device is not CPU:
            building()
        executable.room = 256
        return executable

    return Engine(devices, 16, compile)


def pool(signals=None):
    return workers.Workers(EPISODES, 100, signals or Signals(), period=1e9)


def checked(chunks):
    """Each run's chunks must follow each other. Returns how far each has played, and was saved."""
    played, saved = collections.Counter(), collections.Counter()
    for chunk in chunks:
        seeds = np.array(chunk.part.seeds)
        assert {played[x] for x in seeds} == {chunk.since}
        records = chunk.records[0][:, : len(chunk.episodes)]
        np.testing.assert_array_equal(records, 1000 * seeds[:, None] + chunk.episodes)
        for arrays in filter(None, [chunk.state, chunk.finals]):
            np.testing.assert_array_equal(arrays[0], 1000 * seeds + chunk.done)
        for x in seeds:
            played[x], saved[x] = chunk.done, chunk.done if chunk.state else saved[x]
    return played, saved


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(hardware, "cores", lambda: 3)
    monkeypatch.setattr(workers, "_POLL_SECONDS", 0.01)


@pytest.fixture
def restless(monkeypatch):
    """The GPU compiles at once, and runs move at random. Returns the devices that they leave."""
    chance, left = random.Random(0), []

    def surplus(self, play):
        runs = play.job.runs()
        if chance.random() < 0.6:
            return 0
        left.append(play.build.device)
        return runs if play.build.device is CPU else chance.randint(1, runs)

    monkeypatch.setattr(dispatch, "LONG_SECONDS", 0)
    monkeypatch.setattr(dispatch.Dispatcher, "surplus", surplus)
    return left


def meeting():
    """The cores wait until the GPU has begun."""
    begun = threading.Event()
    return engine_of((GPU, CPU), on_gpu=begun.set, on_core=lambda: begun.wait(PATIENCE))


def test_runs_that_move_to_and_fro_play_each_episode_once(restless):
    parts = range(70), range(70, 75), range(75, 400)
    chunks = list(pool().run([job_of("a", meeting(), *parts, ending="the end")]))
    played, saved = checked(chunks)
    assert played == saved == dict.fromkeys(range(400), 40)
    assert set(restless) == {CPU, GPU}
    assert sum(len(x.finals[0]) for x in chunks if x.finals) == 400


@pytest.mark.parametrize("chunks", [5, 20, 60])
def test_a_signal_loses_no_episode_of_runs_that_are_moving(chunks, restless):
    signals, seen = Signals(), []
    with pytest.raises(Stopped):
        for chunk in pool(signals).run([job_of("a", meeting(), range(4000))]):
            seen.append(chunk)
            signals.count = int(len(seen) >= chunks)
    played, saved = checked(seen)
    assert played == saved


def test_five_programs_are_in_flight_on_one_gpu_at_once():
    together = threading.Barrier(5, timeout=PATIENCE)
    first = threading.local()

    def wait_once():
        if not vars(first):
            first.waited = together.wait()

    engine = engine_of((GPU,), on_gpu=wait_once)
    chunks = list(pool().run([job_of(str(k), engine, range(9 * k, 9 * k + 9)) for k in range(5)]))
    assert checked(chunks)[0] == dict.fromkeys(range(45), 40)
    assert {x.device for x in chunks} == {GPU}


def test_a_sweep_does_not_wait_for_a_compilation_that_comes_too_late(monkeypatch):
    monkeypatch.setattr(dispatch, "LONG_SECONDS", 0)
    begun, over = threading.Event(), threading.Event()

    def building():
        begun.set()
        over.wait(PATIENCE)
        over.set()

    engine = engine_of((GPU, CPU), on_core=lambda: begun.wait(PATIENCE), building=building)
    chunks = list(pool().run([job_of("a", engine, range(100))]))
    assert begun.is_set() and not over.is_set()
    over.set()
    assert checked(chunks)[0] == dict.fromkeys(range(100), 40)


@pytest.mark.parametrize("error", [Unsound, MemoryError])
def test_the_cores_play_what_a_gpu_cannot(error, monkeypatch):
    def fail():
        raise error("no good")

    def opened(self, groups, before_advance, init=Counting.__init__):
        if before_advance is fail:
            fail()
        init(self, groups, before_advance)

    monkeypatch.setattr(Counting, "__init__", opened)
    engine = engine_of((GPU,), **{"building" if error is Unsound else "on_gpu": fail})
    chunks = list((used := pool()).run([job_of("a", engine, range(100))]))
    assert checked(chunks)[0] == dict.fromkeys(range(100), 40)
    assert {(x.device, len(x.part) <= 16) for x in chunks} == {(CPU, True)}
    assert [str(cause) for _, cause in used.rejected] == ["no good"]
