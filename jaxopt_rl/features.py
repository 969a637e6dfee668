"""Features of a point in a box, for a simulator's `features`. All have norm 1."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.limits import check_size

__all__ = ["bins", "rbf"]
_WIDTH = 0.6  # of a Gaussian, in spacings of the centers


@dataclasses.dataclass(frozen=True)
class Box:
    """A grid over a box. It is equal to any other of its sizes, so programs are compiled once."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    counts: tuple[int, ...]

    @classmethod
    def checked(cls, low: Any, high: Any, counts: Any) -> Any:
        bounds = checks.numbers("low", low), checks.numbers("high", high)
        sizes = {np.size(x) for x in (*bounds, counts) if np.ndim(x)}
        if len(sizes) > 1 or max(map(np.ndim, (*bounds, counts))) > 1:
            raise ValueError("low, high and counts must each be a number, or one for each axis.")
        low, high, counts = (
            x.tolist() for x in np.broadcast_arrays(*np.atleast_1d(*bounds, counts))
        )
        if not all(a < b for a, b in zip(low, high, strict=True)):
            raise ValueError(f"low must be below high on every axis, not {low} and {high}.")
        counts = [checks.integer("counts", x) for x in counts]
        check_size("This grid", *counts)
        return cls(tuple(low), tuple(high), tuple(counts))

    def shares(self, point: Any) -> Array:
        """The place of a point along each axis, from 0 to 1. One outside counts as on the edge."""
        point, low, high = (
            jnp.atleast_1d(jnp.asarray(point, float)),
            *map(np.array, (self.low, self.high)),
        )
        if point.shape != low.shape:
            raise ValueError(
                f"This box has {len(low)} axes, but the point's shape is {point.shape}. Give low, "
                "high or counts an entry for each axis."
            )
        return jnp.clip((point - low) * (1 / (high - low)), 0, 1)

    def cell(self, point: Any) -> Array:
        """The number of the point's cell, with the last axis fastest."""
        counts = np.array(self.counts)
        places = jnp.minimum((self.shares(point) * counts).astype(jnp.int32), counts - 1)
        return (places * np.cumprod([1, *counts[:0:-1]])[::-1]).sum(dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class _Bins(Box):
    def __call__(self, point: Any) -> Array:
        found = jax.nn.one_hot(self.cell(point), math.prod(self.counts))
        return jnp.where(jnp.isnan(self.shares(point)).any(), jnp.nan, found)


@dataclasses.dataclass(frozen=True)
class _Gaussians(Box):
    def __call__(self, point: Any) -> Array:
        def along(share: Array, count: int) -> Array:
            bumps = jnp.exp(-((share * (count - 1) - jnp.arange(count)) ** 2) / (2 * _WIDTH**2))
            return bumps * jax.lax.rsqrt((bumps * bumps).sum())

        axes = map(along, self.shares(point), self.counts)
        return functools.reduce(lambda x, y: (x[:, None] * y[None]).ravel(), axes)


def rbf(low: Any, high: Any, counts: Any) -> Any:
    """Gaussian features, centered on a grid from `low` to `high` and 0.6 spacings wide.

    Args:
        low: the box's lower corner: a number for each axis, or one for all.
        high: its upper corner.
        counts: the centers along each axis. D is their product.

    Returns:
        A function from a point to features [D]. A point outside the box counts as on its edge.

    Example:
        >>> print(rl.features.rbf(0, 1, 2)(0.5).round(3))
        [0.707 0.707]
    """
    return _Gaussians.checked(low, high, counts)


def bins(low: Any, high: Any, counts: Any) -> Any:
    """One-hot features: which of a grid's equal cells holds the point.

    Args:
        low: the box's lower corner: a number for each axis, or one for all.
        high: its upper corner.
        counts: the cells along each axis. D is their product.

    Returns:
        A function from a point to features [D]. A point outside the box counts as on its edge.

    Example:
        >>> print(rl.features.bins([0, 0], [1, 1], 2)([0.9, 0.1]))
        [0. 0. 1. 0.]
    """
    return _Bins.checked(low, high, counts)
