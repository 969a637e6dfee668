"""Next-state values under a set's center, for any number of rows at once."""

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float

from jaxopt_rl.confidence.arithmetic import ratio
from jaxopt_rl.core.tables import sum_over


class Rows(struct.PyTreeNode):
    """Many rows' centers, and the values of their next states, for a set's `*_rows` methods.

    A center puts `mass` on each of G listed states, and `floor` more on each of all S. Leading
    axes are rows. A row without visits may have no mass at all; its result is not used.

    Attributes:
        values: of the listed states. Leading axes have length 1 if all rows share one list.
        mass: on the listed states.
        all_values: of all states.
        floor: from smoothing, or None.
    """

    values: Float[Array, "... G"]
    mass: Float[Array, "... G"]
    all_values: Float[Array, " S"]
    floor: Float[Array, " ..."] | None = None

    @property
    def best(self) -> Array:
        """`max v`, over all states."""
        return self.all_values.max()

    @property
    def span(self) -> Array:
        """`max v - min v`."""
        return self.best - self.all_values.min()

    @property
    def mean(self) -> Array:
        """`p.v`, for each center p."""
        return self.best - self.top

    @functools.cached_property
    def top(self) -> Array:
        """`max v - p.v`: the most that any model can add."""
        listed = self.weigh(self.mass, lambda gap: gap)
        if self.floor is None:
            return listed
        return listed + self.floor * (self.best - self.all_values).sum()

    @property
    def variance(self) -> Array:
        """Of v, under each center."""
        top = self.top
        listed = self.weigh(self.mass, lambda gap: (gap - top) ** 2)
        if self.floor is None:
            return listed
        gaps = self.best - self.all_values
        spread = ((gaps - gaps.mean()) ** 2).sum() + len(gaps) * (gaps.mean() - top) ** 2
        return listed + self.floor * spread

    def weigh(self, weights: Float[Array, "... G"], f: Callable[[Array], Array]) -> Array:
        """`sum weights f(max v - v)` over the listed states."""
        best = self.best
        return sum_over(lambda weight, value: weight * f(best - value), weights, self.values)

    def without_floor(self) -> Self:
        """The same centers, with the floor as S more entries unless all states are listed.

        Splitting a state's mass among entries of one value changes no f-divergence's conjugate.
        """
        if self.floor is None:
            return self
        if self.lists_all:
            return self.replace(mass=self.mass + self.floor[..., None], floor=None)
        shape = self.mass.shape[:-1]

        def joined(listed: Array, everywhere: Array) -> Array:
            sizes = self.mass.shape[-1], len(self.all_values)
            parts = zip((listed, everywhere), sizes, strict=True)
            return jnp.concatenate([jnp.broadcast_to(x, (*shape, size)) for x, size in parts], -1)

        values, mass = (
            joined(self.values, self.all_values),
            joined(self.mass, self.floor[..., None]),
        )
        return self.replace(values=values, mass=mass, floor=None)

    @property
    def lists_all(self) -> bool:
        """Whether the rows list every state."""
        return self.mass.shape[-1] == len(self.all_values)

    def dense(self) -> Self:
        """For a method that returns a distribution over all states. Other rows are refused."""
        if not self.lists_all:
            raise ValueError(
                f"These rows list {self.mass.shape[-1]} of {len(self.all_values)} states, and a "
                "maximizer needs them all: use Rows(values[None, None], center, values), with "
                "center = confidence.center(counts.dense())."
            )
        return self.without_floor()

    def gaps(self) -> Array:
        """Distances below the best state, in units of the span."""
        return (self.best - self.values) * ratio(jnp.ones(()), self.span)

    def support_gaps(self) -> Array:
        """Distances below the best state that has mass, in units of the span; 0 without mass."""
        best = jnp.where(self.mass > 0, self.values, -jnp.inf).max(-1, keepdims=True)
        return jnp.where(self.mass > 0, best - self.values, 0) * ratio(jnp.ones(()), self.span)

    def best_vertex(self) -> Array:
        """The point mass on the best state."""
        return jax.nn.one_hot(self.values.argmax(-1), len(self.all_values))
