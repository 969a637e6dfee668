"""What an engine is given, and what it gives back."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxopt_rl.engines.jaxprs import trace

Leaves = list[Any]  # arrays, or their shapes and types


class Process:
    """One run, as the jaxprs of two pure functions of lists of arrays.

    `start(shared, own)` gives the state. `step(shared, own, state, span)` takes it from time
    `span[0]` to `span[1]`, and gives it with a record. The runs of a group have `shared` in common.
    The attributes `shared`, `own`, `state` and `record` hold shapes and types, for one run.
    """

    def __init__(
        self,
        start: Callable[[Leaves, Leaves], Leaves],
        step: Callable[[Leaves, Leaves, Leaves, Any], tuple[Leaves, Leaves]],
        shared: Leaves,
        own: Leaves,
    ) -> None:
        self.shared, self.own = _shapes(shared), _shapes(own)
        self.start, state = trace(start, self.shared, self.own)
        self.state, span = _shapes(state), jax.ShapeDtypeStruct((2,), np.int32)
        self.step, (_, self.record) = trace(step, self.shared, self.own, self.state, span)


def _shapes(leaves: Leaves) -> Leaves:
    types = map(jax.typeof, leaves)
    return [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]


def size_of(leaves: Leaves) -> int:
    """In bytes."""
    return sum(x.size * x.dtype.itemsize for x in leaves)


class Group(NamedTuple):
    """Runs with the same shared arrays. The others have a first axis of runs."""

    shared: Leaves
    own: Leaves
    state: Leaves | None = None  # None: from the start


class Cancelled(Exception):
    """A batch was told to stop. Its states and its latest records mean nothing."""


class Batch(Protocol):
    """Groups that advance together. Their arrays stay on the device."""

    most_steps: int  # in one call

    def advance(self, edges: np.ndarray) -> Sequence[Leaves]:
        """Step from each edge to the next. For each group, records [runs, steps, ...]."""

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


def most_steps(process: Process, runs: int) -> int:
    """How many records fit in the buffer of one call."""
    return int(np.clip(2**24 // max(runs * size_of(process.record), 1), 1, 128))
