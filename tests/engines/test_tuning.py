"""A GPU's batch on a driver that does nothing but move a clock: its width, and its watchdog."""

import types

import jax
import numpy as np
import pytest

from jaxopt_rl.engines import threads
from jaxopt_rl.engines.contract import Group, Process, Unsound
from jaxopt_rl.engines.kernel import cuda, gpu, tuning
from jaxopt_rl.engines.kernel.compiler import Compilation

PROCESS = Process(lambda _, own: own, lambda _, own, x, span: (x, x), [], [np.int32(0)])


class Card:
    """A GPU, its stream and its clock. An episode takes `seconds(warps, blocks, card)`."""

    name, multiprocessors = "a card", 10

    def __init__(self, seconds, watchdog=False, broken=()):
        self.seconds, self.watchdog, self.broken = seconds, watchdog, broken
        self.now, self.done, self.loaded, self.launches = 0.0, 0, [], []

    def load(self, warps):
        self.loaded.append(warps)
        if warps in self.broken:
            raise Unsound("wrong bits")
        compilation = Compilation(PROCESS, cuda.target(1))
        compilation.target = cuda.target(warps)
        return gpu.Code(compilation, None, types.SimpleNamespace(of=lambda _: np.zeros(1)), self)

    def launch(self, module, name, blocks, shape, *arguments):
        if name == "advance":
            seconds = self.episodes * self.seconds(shape[1], blocks, self)
            self.launches.append((shape[1], blocks, seconds))
            self.now += seconds

    def download(self, address, shape):
        return np.zeros(shape, np.uint32)

    def allocate(self, size):
        return 0

    def upload(self, *arguments):
        pass

    free = wait = close = upload

    def play(self, blocks, calls, tune=True):
        """Returns the width of the last launch."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu, "Stream", lambda card: card)
            patch.setattr(gpu, "clock", lambda: self.now)
            kernels = tuning.Kernels(PROCESS, self, self.load, lambda code: 2**18, blocks)
            batch = kernels([Group([], [np.zeros(32 * blocks, np.int32)])])
            for _ in range(calls):
                self.episodes = min(batch.most_episodes(), 1000)
                batch.advance(np.array([self.done, ~(self.done + self.episodes)]))
                self.done += self.episodes
                if tune:
                    batch.tune()
        return self.launches[-1][0]


def taking(**milliseconds):
    return lambda warps, blocks, card: milliseconds[f"w{warps}"] / 1000


@pytest.fixture(autouse=True)
def three_widths(monkeypatch):
    monkeypatch.setattr(cuda, "WARPS", (1, 4, 16))
    monkeypatch.delenv("JAXOPT_RL_WARPS", raising=False)
    monkeypatch.setattr(threads, "start", lambda function, *x, awaited: function(*x))


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update("jax_enable_compilation_cache", True)
    yield
    jax.config.update("jax_enable_compilation_cache", False)


@pytest.mark.parametrize("best", [1, 4, 16])
def test_the_quickest_width_wins_and_is_remembered_for_its_size(best, disk):
    seconds = taking(**{"w1": 1.2, "w4": 1.2, "w16": 1.2} | {f"w{best}": 1})
    first, again, larger = (Card(seconds) for _ in range(3))
    assert first.play(8, 20) == best and sorted(first.loaded) == [1, 4, 16]
    assert again.play(7, 20) == best and again.loaded == [best]
    larger.play(64, 20)
    assert sorted(larger.loaded) == [1, 4, 16]


@pytest.mark.parametrize("best", [1, 4, 16])
@pytest.mark.parametrize("trouble", ["stall", "cheaper", "dearer"])
def test_neither_a_stall_nor_a_trend_decides_a_trial(best, trouble):
    def seconds(warps, blocks, card):
        turn = len(card.launches)
        stalls = warps == best and [x[0] for x in card.launches[3:]].count(best) == 1
        factor = {"stall": 1 + 50 * stalls, "cheaper": 0.8**turn, "dearer": 1.25**turn}[trouble]
        return factor * (1 if warps == best else 1.2) / 1000

    assert Card(seconds).play(8, 20) == best


def test_a_trial_is_short():
    card = Card(taking(w1=9, w4=3, w16=1))
    card.play(8, 30)
    assert 0 < sum(seconds for warps, _, seconds in card.launches if warps != 16) < 3


@pytest.mark.parametrize(("blocks", "guess"), [(8, 16), (64, 4), (4096, 1)])
def test_a_short_job_compiles_one_width(blocks, guess):
    card = Card(taking(w1=1, w4=1, w16=1))
    assert card.play(blocks, 20, tune=False) == guess and card.loaded == [guess]


def test_a_batch_goes_on_while_another_width_compiles(monkeypatch):
    started = []
    monkeypatch.setattr(threads, "start", lambda *x, awaited: started.append(x))
    card = Card(taking(w1=1, w4=1, w16=9))
    assert card.play(8, 20) == 16 and len(card.launches) == 20 and len(started) == 1


def test_a_width_with_wrong_bits_is_left_out():
    card = Card(taking(w1=1, w4=2, w16=3), broken=[1])
    with pytest.warns(UserWarning, match="not used with 1 warps to a block: wrong bits"):
        assert card.play(8, 20) == 4
    assert 1 not in [warps for warps, _, _ in card.launches]


def test_the_variable_fixes_the_width(monkeypatch, disk):
    seconds = taking(w1=1, w4=2, w16=3)
    assert Card(seconds).play(8, 20) == 1
    monkeypatch.setenv("JAXOPT_RL_WARPS", "4")
    assert (card := Card(seconds)).play(8, 20) == 4 and card.loaded == [4]
    monkeypatch.setenv("JAXOPT_RL_WARPS", "8")
    with pytest.raises(ValueError, match=r"JAXOPT_RL_WARPS is '8'\. Choose from: 1, 4, 16\."):
        tuning.widths()


@pytest.mark.parametrize("wave", [1e-5, 1e-3, 0.02, 0.15])
@pytest.mark.parametrize("blocks", [3, 25, 2000])
def test_launches_stay_under_a_watchdog_and_still_grow(wave, blocks):
    def seconds(warps, blocks, card):
        return wave * max(blocks / 10, 1) * {1: 8, 4: 3, 16: 1}[warps]

    card = Card(seconds, watchdog=True)
    assert card.play(blocks, 40) == 16
    assert max(x[2] for x in card.launches) < 1.5
    last = [x[2] for x in card.launches[-2:]]
    assert min(0.05, 1000 * seconds(16, blocks, card)) <= max(last) <= max(0.1001, wave)
