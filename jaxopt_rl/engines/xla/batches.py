"""A `Process` compiled by XLA, for a fixed number of runs on one device."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.engines.contract import Executable, Group, Leaves, Process, most_steps
from jaxopt_rl.engines.jaxprs import evaluate
from jaxopt_rl.engines.xla.lanes import runs_last

# For `compile`, by platform. Accelerators keep XLA's defaults until they are measured.
OPTIONS: dict[str, dict[str, Any]] = {"cpu": {"xla_cpu_prefer_vector_width": 512}}


class Functions(NamedTuple):
    start: Any
    advance: Any


def executable(process: Process, width: int, device: Any, options: Any = None) -> Executable:
    """Rounding may depend on `width`, so fewer runs are padded to it."""
    functions = compiled(process, width, device, options)
    return functools.partial(XlaBatch, functions, width, most_steps(process, width), device)


def compiled(process: Process, width: int, device: Any, options: Any = None) -> Functions:
    steps, size = most_steps(process, width), len(process.state)

    def start(shared: Leaves, own: Leaves) -> Leaves:
        return evaluate(process.start, *shared, *own)

    def advance(shared: Leaves, own: Leaves, state: Leaves, edges: Array, count: Array) -> Any:
        def step(k: Array, carried: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
            span = lax.dynamic_slice_in_dim(edges, k, 2)
            new = evaluate(process.step, *shared, *own, *carried[0], span)
            pairs = zip(carried[1], new[size:], strict=True)
            return new[:size], [lax.dynamic_update_index_in_dim(*x, k, 0) for x in pairs]

        records = [jnp.zeros((steps, *x.shape), x.dtype) for x in process.record]
        return lax.fori_loop(jnp.int32(0), count, step, (state, records))

    def build(function: Any, axes: tuple[int | None, ...], *shapes: Any) -> Any:
        def placed(x: Any, axis: int | None) -> Any:
            shape = x.shape if axis is None else (width, *x.shape)
            return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding)

        arguments = [
            jax.tree.map(functools.partial(placed, axis=axis), x)
            for x, axis in zip(shapes, axes, strict=True)
        ]
        batched = _alone(function, axes) if width == 1 else jax.vmap(function, axes)
        lowered = jax.jit(batched, out_shardings=sharding).lower(*arguments)
        return lowered.compile(OPTIONS.get(device.platform, {}) | (options or {}))

    sharding = jnp.zeros((), device=device).sharding
    fixed, times = (process.shared, process.own), (np.zeros(steps + 1, np.int32), np.int32(0))
    return Functions(
        build(start, (None, 0), *fixed),
        build(runs_last(advance), (None, 0, 0, None, None), *fixed, process.state, *times),
    )


def _alone(function: Any, axes: tuple[int | None, ...]) -> Any:
    """As `vmap` over one run, whose branches stay branches and whose products are the library's."""

    def batched(*arguments: Any) -> Any:
        pairs = zip(arguments, axes, strict=True)
        one = [x if axis is None else jax.tree.map(lambda y: y[0], x) for x, axis in pairs]
        return jax.tree.map(lambda y: y[None], function(*one))

    return batched


class XlaBatch:
    """One group.

    No call leaves a program running. At exit XLA's client would wait for one that never ends, but a
    daemon thread that is still in the call keeps the client from being freed. The waiting is done
    by `np.asarray`: a daemon thread in `block_until_ready` aborts Python as it exits.
    """

    def __init__(
        self, functions: Any, width: int, steps: int, device: Any, groups: Sequence[Group]
    ) -> None:
        ((shared, own, state),), (start, self._advance) = groups, functions
        self._runs, self.most_steps, self._device = len(own[0]), steps, device
        padded = [[x[np.arange(width) % len(x)] for x in part] for part in (own, state or [])]
        with _memory_errors():
            self._shared, self._own, self._state = jax.device_put((shared, *padded), device)
            if state is None:
                self._state = start(self._shared, self._own)
                np.asarray(min(self._state, key=np.size, default=0))  # waits for the program

    def advance(self, edges: np.ndarray) -> list[Leaves]:
        count = len(edges) - 1
        times = np.pad(edges.astype(np.int32), (0, self.most_steps - count)), np.int32(count)
        with _memory_errors():
            self._state, records = self._advance(self._shared, self._own, self._state, *times)
            if self._device.platform != "cpu":
                # A power of two, since each size of slice is a program of its own.
                records = [x[:, : 1 << (count - 1).bit_length()] for x in records]
            return [[np.asarray(x)[: self._runs, :count] for x in records]]

    def states(self) -> list[Leaves]:
        return [[np.asarray(x)[: self._runs] for x in self._state]]

    def cancel(self) -> None:
        """XLA cannot stop a program that it has begun."""

    def close(self) -> None:
        self._shared = self._own = self._state = None


@contextlib.contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            raise MemoryError("the device is out of memory") from error
        raise
