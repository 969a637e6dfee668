"""Choosing how many warps share a block's runs, by timing each number on episodes that count.

Every number of warps gives the same bits from the same memory, so a batch can change it between two
launches. A batch starts with the first kernel that is ready, and never waits for another.
"""

import os
import statistics
import threading
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from jaxopt_rl.engines import cache, threads
from jaxopt_rl.engines.contract import Group, Leaves, Process, Unsound, ceil_div
from jaxopt_rl.engines.kernel import cuda
from jaxopt_rl.engines.kernel.driver import Gpu
from jaxopt_rl.engines.kernel.gpu import Code, GpuBatch

SWITCH = "JAXOPT_RL_WARPS"
_TURN_SECONDS = 0.05  # of a launch in a trial: long enough to time, short enough to be slow in
_RESIDENT_WARPS = 32  # on a multiprocessor, for a first guess


def widths() -> tuple[int, ...]:
    """The numbers of warps to choose from."""
    fixed = os.environ.get(SWITCH, "").strip()
    if fixed and fixed not in map(str, cuda.WARPS):
        listed = ", ".join(map(str, cuda.WARPS))
        raise ValueError(f"{SWITCH} is {fixed!r}. Choose from: {listed}.")
    return (int(fixed),) if fixed else cuda.WARPS


class Trial:
    """The widths take turns, there and back twice.

    The median of a width's four times passes over a stall. The two middle turns mirror each other,
    so no width gains if episodes get steadily cheaper, as they do for an agent that plans rarely.
    """

    def __init__(self, candidates: list[int], episodes: int) -> None:
        self.episodes = episodes  # in each turn
        self.turns = (candidates + candidates[::-1]) * 2
        self._times: dict[int, list[float]] = {warps: [] for warps in candidates}

    def record(self, seconds: float) -> None:
        self._times[self.turns.pop(0)].append(seconds)

    def winner(self) -> int:
        return min(self._times, key=lambda warps: statistics.median(self._times[warps]))


class Kernels:
    """A process on one GPU, at each width that has been compiled. Calling it opens a batch.

    `load` gives the checked code of a width, and `room` the runs that some code has memory for.
    `blocks` is the size of batch to expect.
    """

    def __init__(
        self,
        process: Process,
        gpu: Gpu,
        load: Callable[[int], Code],
        room: Callable[[Code], int],
        blocks: int,
    ) -> None:
        self._process, self._gpu, self._load, self._widths = process, gpu, load, widths()
        self._choices: dict[int, int | None] = {}
        self._compiling = threading.Lock()
        self._failed: set[int] = set()
        first = self._preferred(blocks)
        self.ready = {first: load(first)}
        self.room = room(self.ready[first])

    def __call__(self, groups: Sequence[Group]) -> "TunedBatch":
        blocks = sum(ceil_div(len(group.own[0]), cuda.WARP) for group in groups)
        code = self.ready.get(self._preferred(blocks)) or next(iter(self.ready.values()))
        return TunedBatch(self, code, groups)

    def choice(self, blocks: int) -> int | None:
        """The width that won a trial at about this size, in any process."""
        if len(self._widths) == 1:
            return self._widths[0]
        if (size := _size_class(blocks)) not in self._choices:
            self._choices[size] = cache.recalled(self._key(size))
        return self._choices[size]

    def choose(self, blocks: int, warps: int) -> None:
        self._choices[_size_class(blocks)] = warps
        cache.remembered(self._key(_size_class(blocks)), lambda: warps)

    def missing(self, blocks: int) -> list[int]:
        """The widths that a batch of this size still needs."""
        wanted = [chosen] if (chosen := self.choice(blocks)) else self._widths
        return [x for x in wanted if x not in self.ready and x not in self._failed]

    def prepare(self, blocks: int) -> None:
        """Compile one of those in the background, unless one is on its way."""
        if (missing := self.missing(blocks)) and self._compiling.acquire(blocking=False):
            threads.start(self._compile, missing[0], awaited=True)

    def _compile(self, warps: int) -> None:
        try:
            self.ready = self.ready | {warps: self._load(warps)}
        except Unsound as error:
            warnings.warn(
                f"The GPU {self._gpu.name} is not used with {warps} warps to a block: {error}. "
                "Other blocks give the same results. `jaxopt-rl doctor` checks the device.",
                stacklevel=1,
            )
        finally:
            self._failed |= {warps} - self.ready.keys()
            self._compiling.release()

    def _preferred(self, blocks: int) -> int:
        """Without a trial, the widest with which all blocks might still be resident."""
        most = _RESIDENT_WARPS * self._gpu.multiprocessors // blocks
        guess = max((x for x in self._widths if x <= most), default=min(self._widths))
        return self.choice(blocks) or guess

    def _key(self, size: int) -> list[object] | None:
        card, fingerprint = (self._gpu.name, self._gpu.multiprocessors), self._process.fingerprint
        return ["warps", fingerprint, *card, size, self._widths] if fingerprint else None


def _size_class(blocks: int) -> int:
    return (blocks - 1).bit_length()


class TunedBatch(GpuBatch):
    """It holds a trial once all widths are ready, unless there is a choice for its size."""

    def __init__(self, kernels: Kernels, code: Code, groups: Sequence[Group]) -> None:
        super().__init__(code, groups)
        self._kernels, self._size = kernels, self.blocks
        self._trial: Trial | None = None
        self._settled = False

    def tune(self) -> None:
        self._kernels.prepare(self._size)

    def most_episodes(self) -> int:
        most = super().most_episodes()
        return min(most, self._trial.episodes) if self._trial else most

    def advance(self, edges: np.ndarray) -> list[Leaves]:
        records, kernels = super().advance(edges), self._kernels
        if self._trial:
            self._trial.record(self.each)
            if not self._trial.turns:
                kernels.choose(self._size, self._trial.winner())
                self._trial = None
        elif not (self._settled or kernels.choice(self._size) or kernels.missing(self._size)):
            episodes = int(np.clip(_TURN_SECONDS / max(self.each, 1e-9), 1, 2**20))
            self._trial = Trial(sorted(kernels.ready), episodes)
        warps = self._trial.turns[0] if self._trial else kernels.choice(self._size)
        if warps in kernels.ready and not self._settled:
            try:
                self.use(kernels.ready[warps])
            except MemoryError:  # the kernel that it has will do
                self._trial, self._settled = None, True
        return records
