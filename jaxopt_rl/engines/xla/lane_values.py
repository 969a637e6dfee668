"""An array inside a program that runs with the run axis last. See `lanes`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@dataclasses.dataclass
class Value:
    array: Any
    batched: bool  # whether the array ends in a run axis
    costly: bool = False  # whether it rests on a written-out sum that is not yet in memory

    def spread(self, width: int) -> Array:
        """The array with a run axis, whether or not it had one."""
        if self.batched:
            return self.array
        shape = jnp.shape(self.array)
        return lax.broadcast_in_dim(self.array, (*shape, width), tuple(range(len(shape))))

    def stored(self) -> "Value":
        """The value as a loop or a branch sees it: what enters one is in memory already."""
        return Value(self.array, self.batched)

    def store(self) -> None:
        """Have a costly array computed once, before its elements are each read many times.

        On the CPU, XLA would repeat the whole sum for each reading, and it drops
        `optimization_barrier` before it fuses. It does not fuse across a scatter.
        """
        if self.costly and self.array.dtype in (jnp.float32, jnp.float64, jnp.int32):
            self.array = lax.platform_dependent(self.array, cpu=_write_nothing, default=lambda x: x)
            self.costly = False


def _write_nothing(x: Array) -> Array:
    every = tuple(range(x.ndim))
    axes = lax.ScatterDimensionNumbers((), every, every)
    # With a single index, XLA would rewrite this as an update that it can fuse.
    beyond = np.array([x.shape] * 2, np.int32)
    return lax.scatter(x, beyond, np.zeros(2, x.dtype), axes, mode="drop") if x.size else x
