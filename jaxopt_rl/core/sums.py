"""Compensated sums. A plain float32 total stops growing once it is 2^24 times its terms."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxopt_rl.core.tables import add_at, put, take

LONG = 256  # a plain sum of more terms than this may drift beyond 1e-5 of itself
_SWEPT = 4  # entries for each term, up to which a pass over the table is quicker than look-ups
T = TypeVar("T")


class Sum(struct.PyTreeNode):
    """Kahan's running sum: `total` is within rounding of the true sum, however long it is."""

    total: Array
    excess: Array  # what rounding has added to `total` so far

    @classmethod
    def zeros(cls, shape: tuple[int, ...] = ()) -> Self:
        return cls(jnp.zeros(shape), jnp.zeros(shape))

    def add(self, term: Array) -> Self:
        corrected = term - self.excess
        total = self.total + corrected
        return self.replace(total=total, excess=(total - self.total) - corrected)

    def take(self, *indices: Array) -> Self:
        return jax.tree.map(lambda table: take(table, *indices), self)

    def put(self, sums: Self, *indices: Array) -> Self:
        return jax.tree.map(lambda table, new: put(table, new, *indices), self, sums)

    def add_at(self, terms: Array, *indices: Array) -> Self:
        """Add each term of a path to its entry. The first index is the stage, as for `take`.

        A step may have several terms, along further axes, if they go to different entries.
        """
        if self.total.ndim == len(indices) or len(terms) == 1:  # no two steps share an entry
            return self.put(self.take(*indices).add(terms), *indices)

        if self.total.size > _SWEPT * terms.size:

            def add_step(sums: Self, step: tuple[Array, ...]) -> tuple[Self, None]:
                return sums.put(sums.take(*step[1:]).add(step[0]), *step[1:]), None

            return lax.scan(add_step, self, (terms, *indices))[0]

        def add_block(sums: Self, block: tuple[Array, ...]) -> Self:
            return sums.add(add_at(jnp.zeros_like(sums.total), *block))

        return in_blocks(add_block, self, (terms, *indices))


def in_blocks(add: Callable[[T, Any], T], total: T, columns: Any) -> T:
    """Fold `add` over a pytree of columns, in blocks short enough for plain sums."""
    length = len(jax.tree.leaves(columns)[0])
    if length <= LONG:
        return add(total, columns)
    whole = length - length % LONG
    blocks = jax.tree.map(lambda x: x[:whole].reshape(-1, LONG, *x.shape[1:]), columns)
    total, _ = lax.scan(lambda total, block: (add(total, block), None), total, blocks)
    return total if whole == length else add(total, jax.tree.map(lambda x: x[whole:], columns))


def sum_of(terms: Array) -> Array:
    """The sum of a list of any length."""
    if len(terms) <= LONG:
        return terms.sum()
    return lax.scan(lambda total, term: (total.add(term), None), Sum.zeros(), terms)[0].total
