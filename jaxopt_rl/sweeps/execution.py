"""Running launches on every core and device, in chunks short enough to stop between."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from jaxopt_rl.engines.contract import Batch, Leaves, size_of
from jaxopt_rl.engines.kernel.driver import DriverError
from jaxopt_rl.sweeps.hardware import CPU, Device
from jaxopt_rl.sweeps.launches import Code, Launch, build, launches, on_cpu
from jaxopt_rl.sweeps.signals import Signals
from jaxopt_rl.sweeps.work import Tile, Work

# Results do not depend on where chunks end, so their length can follow the clock.
_CHUNK_SECONDS = 0.25
_POLL_SECONDS = 0.1
_STOP_SECONDS = 10  # for chunks to end; a user's loop may never, and a scheduler soon kills
_UNSAVED_BYTES = 2**28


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
        # Two are tried again and again, in case it was a stall that made one seem enough.
        if self.each is None or (episodes == self.episodes == 1 and seconds < 3 * _CHUNK_SECONDS):
            self.episodes = 2
        else:
            # Longer, where the fixed time would else be more than a tenth.
            target = np.clip(9 * (self.first - self.each), _CHUNK_SECONDS, 3 * _CHUNK_SECONDS)
            self.episodes = int(np.clip(target / self.each, 1, min(16 * self.episodes, 2**30)))


class Execution:
    """Workers advance the tiles; the calling thread reports and saves."""

    def __init__(
        self,
        work: Work,
        signals: Signals,
        save: Callable[[list[Tile]], None] | None = None,
        period: float = np.inf,
    ) -> None:
        self._work, self._signals, self._save, self._period = work, signals, save, period
        self._unsaved: dict[Tile, Tile] = {}  # each tile as it was at its latest snapshot
        self._unsaved_bytes, self._due = 0, False
        self._paces: dict[Any, Pace] = {}
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._pools: dict[Any, ThreadPoolExecutor] = {}
        self._builds: dict[Code, Future[Any]] = {}
        self._plays: list[Future[None]] = []
        # JAX keeps these for each thread.
        self._settings = [
            (x, x.value)
            for x in (jax.enable_x64, jax.threefry_partitionable, jax.default_prng_impl)
        ]
        self.played = 0  # episodes
        self.devices: dict[Device, int] = {}  # and on each

    def run(self, tiles: list[Tile], until: int, report: Callable[[int], None]) -> None:
        """Play the tiles up to an episode. Whatever stops this, it saves first."""
        self._until = until
        try:
            self._submit(launches(tiles))
            self._watch(report)
        except BaseException as error:
            self._stop.set()
            deadline = time.monotonic() + _STOP_SECONDS
            while self._running() and self._signals.count < 2 and time.monotonic() < deadline:
                wait(self._running(), _POLL_SECONDS)
            if not isinstance(error, OSError):
                self.save()
            if isinstance(error, DriverError):
                kept = "The checkpoints are kept: run" if self._save else "Run"
                raise DriverError(
                    f"The GPU failed: {error}. {kept} the same sweep again in a new process. With "
                    "device='cpu' (--device cpu) it gives the same results."
                ) from None
            raise
        finally:
            for pool in self._pools.values():
                pool.shutdown(wait=False, cancel_futures=True)

    def save(self) -> None:
        with self._lock:
            moments, self._unsaved, self._unsaved_bytes, self._due = self._unsaved, {}, 0, False
        try:
            if self._save and moments:
                self._save(list(moments.values()))
        except BaseException:
            with self._lock:
                self._unsaved = moments | self._unsaved
            raise

    def _submit(self, todo: list[Launch]) -> None:
        """Everything compiles ahead, while each device works through a queue of its own."""
        cores = self._work.plan.cores
        with self._lock:
            for launch in todo:
                code, device = launch.code, launch.code.device
                if code not in self._builds:
                    task = functools.partial(build, code, self._work, launch.tiles[0])
                    self._builds[code] = self._start("compilers", cores, task)
                queue, threads = (CPU, cores) if device.kind == "cpu" else (device, 1)
                self._plays.append(
                    self._start(queue, threads, functools.partial(self._play, launch))
                )

    def _start(self, queue: Any, threads: int, task: Callable[[], Any]) -> Future[Any]:
        def configured() -> Any:
            with contextlib.ExitStack() as stack:
                for setting, value in self._settings:
                    stack.enter_context(setting(value))
                return None if self._stop.is_set() else task()

        if queue not in self._pools:
            self._pools[queue] = ThreadPoolExecutor(threads)
        return self._pools[queue].submit(configured)

    def _running(self) -> list[Future[None]]:
        return [play for play in self._plays if not play.done()]

    def _watch(self, report: Callable[[int], None]) -> None:
        saved, seen, waiting = time.monotonic(), 0, set[Future[None]]()
        while waiting or seen < len(self._plays):
            new = self._plays[seen:]
            seen += len(new)
            finished, waiting = wait(waiting.union(new), _POLL_SECONDS, FIRST_EXCEPTION)
            for play in finished:
                play.result()
            self._signals.check()
            report(self.played)
            late = time.monotonic() - saved >= self._period or self._unsaved_bytes > _UNSAVED_BYTES
            if waiting and (late or self._due):
                self.save()
                saved = time.monotonic()

    def _play(self, launch: Launch) -> None:
        building = self._builds[launch.code]
        while not (building.done() or self._stop.is_set()):
            with contextlib.suppress(TimeoutError):
                building.exception(_POLL_SECONDS)
        if self._stop.is_set():
            return
        if (executable := building.result()) is None:
            self._submit(on_cpu(launch.tiles))
            return
        with contextlib.closing(executable([self._work.group(x) for x in launch.tiles])) as batch:
            self._advance(launch, batch)

    def _advance(self, launch: Launch, batch: Batch) -> None:
        (code, tiles), episodes = launch, self._work.job.episodes
        runs, done, snapped = sum(len(x.rows) for x in tiles), tiles[0].done, time.monotonic()
        pace = self._paces.setdefault((code, runs), Pace())
        while True:
            first = int(np.searchsorted(episodes, done, "right"))
            ahead = episodes[first : first + batch.most_steps]
            stop = min(done + pace.episodes, int(ahead[-1]), self._until)
            reached = ahead[ahead <= stop]
            clock = time.perf_counter()
            records = batch.advance(np.union1d([done, stop], reached))
            pace.update(stop - done, time.perf_counter() - clock)
            with self._lock:
                for tile, own in zip(tiles, records, strict=True):
                    self._work.record(tile, own, slice(first, first + len(reached)))
                self.played += runs * (stop - done)
                self.devices[code.device] = self.devices.get(code.device, 0) + runs * (stop - done)
            done, last = stop, stop == self._until or self._stop.is_set()
            if self._save and (last or time.monotonic() - snapped >= self._period):
                self._snapshot(tiles, batch, done, urgent=not last)
                snapped = time.monotonic()
            if last:
                return

    def _snapshot(self, tiles: list[Tile], batch: Batch, done: int, urgent: bool) -> None:
        # At the budget nothing can follow, so the state is not worth its space.
        states: Any = batch.states() if done < self._work.job.budget else [[]] * len(tiles)
        with self._lock:
            for tile, state in zip(tiles, states, strict=True):
                fetch: Callable[[], Leaves] = functools.partial(list, state)
                self._unsaved[tile] = dataclasses.replace(tile, done=done, state=fetch)
                self._unsaved_bytes += size_of(state)
            self._due |= urgent
