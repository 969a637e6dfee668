"""What an engine is given, and what it gives back."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import numpy as np

from jaxopt_rl.engines import cache, jaxprs
from jaxopt_rl.engines.hardware import Device

Leaves = list[Any]  # arrays, or their shapes and types
VECTOR, BLOCK = 16, 32  # the runs that take no longer than one, on a core and on a GPU


class Process:
    """One run, as the jaxprs of two pure functions of lists of arrays.

    `start(shared, own)` gives the state. `step(shared, own, state, span)` takes it from time
    `span[0]` to `span[1]`, and gives it with a record. The runs of a group have `shared` in common.
    The attributes `shared`, `own`, `state` and `record` hold shapes and types, for one run.
    `warning` is for the author of the functions, if those will be slow to compile.

    A `recipe` is a digest of all that the functions depend on. With one, they are traced only if
    the cache lacks what is asked for.
    """

    def __init__(
        self,
        start: Callable[[Leaves, Leaves], Leaves],
        step: Callable[[Leaves, Leaves, Leaves, Any], tuple[Leaves, Leaves]],
        shared: Leaves,
        own: Leaves,
        recipe: str | None = None,
    ) -> None:
        self._functions, self.shared, self.own = (start, step), _shapes(shared), _shapes(own)
        outline = cache.remembered(recipe and ["process", recipe], self._outline)
        self.state, self.record, self._largest, self.fingerprint, self.warning = outline
        self.compiled: dict[Any, Any] = {}  # each engine keeps its compiled code here

    @functools.cached_property
    def _traced(self) -> tuple[Any, Any, Leaves, Leaves]:
        start, state = jaxprs.trace(self._functions[0], self.shared, self.own)
        state, span = _shapes(state), jax.ShapeDtypeStruct((2,), np.int32)
        step, (_, record) = jaxprs.trace(self._functions[1], self.shared, self.own, state, span)
        return start, step, state, _shapes(record)

    @property
    def start(self) -> Any:
        return self._traced[0]

    @property
    def step(self) -> Any:
        return self._traced[1]

    def _outline(self) -> tuple[Leaves, Leaves, int, str | None, str | None]:
        start, step, state, record = self._traced
        per_run = [False] * len(self.shared) + [True] * (len(self.own) + len(state)) + [False]
        largest, fingerprint = jaxprs.largest_array(step, per_run), jaxprs.fingerprint(start, step)
        return state, record, largest, fingerprint, jaxprs.unrolling_warning(start, step)

    def run_bytes(self, temporaries: int = 2) -> int:
        """About what one run takes: old and new states, and so many of its largest array."""
        return (
            size_of(self.own) + 4 * size_of(self.state + self.record) + temporaries * self._largest
        )


def _shapes(leaves: Leaves) -> Leaves:
    types = map(jax.typeof, leaves)
    return [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]


def size_of(leaves: Leaves) -> int:
    """In bytes."""
    return sum(x.size * x.dtype.itemsize for x in leaves)


class Group(NamedTuple):
    """Runs with the same shared arrays. `own` and `state` have a first axis of runs."""

    shared: Leaves
    own: Leaves
    state: Leaves | None = None  # None: from the start

    def only(self, runs: slice) -> "Group":
        state = self.state and [x[runs] for x in self.state]
        return Group(self.shared, [x[runs] for x in self.own], state)


class Cancelled(Exception):
    """A batch was told to stop. Its states and its latest records mean nothing."""


class Batch(Protocol):
    """Groups that advance together. Their arrays stay on the device."""

    most_steps: int  # in one call

    def advance(self, edges: np.ndarray) -> Sequence[Leaves]:
        """Step from each edge to the next. For each group, records [runs, steps, ...].

        The process gets each pair as it is. A last edge that is only a pause is `~episode`.
        """

    def states(self) -> Sequence[Leaves]:
        """A copy of each group's state."""

    def cancel(self) -> None:
        """From any thread, at any time: end even an endless loop, and lose the states.

        `advance` and `states` then raise `Cancelled`. Only the kernel on a CPU can do this; other
        batches go on as before, and let Python exit if they are used from a daemon thread.
        """

    def close(self) -> None:
        """Give the device's memory back."""


Executable = Callable[[Sequence[Group]], Batch]


class MovableBatch(Batch, Protocol):
    """On a GPU whose runs have the same bits on a core."""

    def most_episodes(self) -> int:
        """For the next call."""

    def release(self, runs: int) -> list[Leaves]:
        """Go on without the last runs. Returns their states, for each group that had some."""

    def tune(self) -> None:
        """The batch will last, so it may pay to look for quicker code."""


class MovableExecutable(Protocol):
    room: int  # the runs that fill its share of the device

    def __call__(self, groups: Sequence[Group]) -> MovableBatch: ...


def most_steps(process: Process, runs: int) -> int:
    """How many records fit in the buffer of one call."""
    return int(np.clip(2**24 // max(runs * size_of(process.record), 1), 1, 128))


class Unsupported(Exception):
    """The message names what an engine cannot compile."""


class Unsound(Exception):
    """The message says why a device cannot be trusted with a process."""


class Demand(NamedTuple):
    """The work that an engine is chosen for."""

    seeds: int  # of one cell, in all shards
    cells: int
    shards: int
    peers: int  # the cells that share this process
    device: str  # "auto", "cpu" or "gpu"
    tile_size: int | None  # that the user chose
    kept: int | None  # the tile size that a folder began with


class Memory(NamedTuple):
    """In bytes."""

    host: int
    device: int  # on each accelerator


class Launch(NamedTuple):
    """Runs that advance together on one device: for each group, its number and a slice of it."""

    device: Device
    parts: list[tuple[int, slice]]


class Engine(Protocol):
    """An engine with its devices and its tile size. Equal ones compile alike."""

    name: ClassVar[str]

    @property
    def devices(self) -> tuple[Device, ...]: ...

    @property
    def width(self) -> int:
        """The runs in a tile."""

    @property
    def identity(self) -> int | None:
        """The tile size, if the bits of the results depend on it."""

    @staticmethod
    def supports(process: Process) -> None:
        """Raises `Unsupported` if not."""

    @classmethod
    def suited(cls, process: Process, demand: Demand, notify: Callable[[str], None]) -> Self:
        """Devices and tile size follow from the demand and the machine, never from a timing.

        GPUs that are followed by the CPU share their runs with it, as `dispatch` decides.
        """

    def memory(self, process: Process, runs: int) -> Memory:
        """At the peak, with so many runs in all."""

    def split(self, process: Process, sizes: list[int], turns: Iterator[int]) -> list[Launch]:
        """Share groups of so many runs among the devices, which take their `turns`."""

    def compile(
        self, process: Process, device: Device, members: Sequence[Leaves], sample: Group
    ) -> Executable:
        """For groups whose shared arrays are among `members`.

        With no `identity`, a GPU gets a `MovableExecutable`, or else `Unsound` is raised.
        """


def ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size


def power_of_two(most: int) -> int:
    """The largest power of two that is at most `most`, and at least 1."""
    return 1 << (max(most, 1).bit_length() - 1)


def tiles(sizes: list[int], width: int) -> list[tuple[int, slice]]:
    """Each group, cut into slices of `width` runs."""
    return [
        (group, slice(start, min(start + width, size)))
        for group, size in enumerate(sizes)
        for start in range(0, size, width)
    ]
