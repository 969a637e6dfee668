"""A draw from `Dirichlet(counts + 1/S)`, at the cost of the counts and not of S. It is ours.

Before it is normalized, the draw is a sum of two independent parts: a Gamma(n) on each successor
that was seen n times, and an exponential weight on a draw from the prior. That one is made by
breaking sticks: a uniform share of what is left goes to a uniform state, again and again.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.core import threefry
from jaxopt_rl.core.gamma import gamma
from jaxopt_rl.core.tables import dot, take

# The last atom takes all that is left, which keeps every mean and adds 3^-11 to relative variances.
ATOMS = 12
_DRAW, _LOOK_UP = 300, 25  # what a gamma draw and a look-up cost, in terms of a plain product


def sticks_pay(num_states: int, uses: int) -> bool:
    """Whether they are cheaper than a dense draw, for a sparse row that so many stages use."""
    return 4 * _DRAW + ATOMS * _LOOK_UP * (1 + uses) < num_states * (_DRAW + uses)


class SparseDraw(NamedTuple):
    """One stage's rows."""

    seen: Float[Array, "S A G"]  # the chances of the listed states
    unseen: Float[Array, "S A"]  # the chance of the prior's part
    atoms: Int[Array, "T S A"]
    breaks: Float[Array, "T S A"]  # the share of a stick that each atom leaves to those before it

    @classmethod
    def create(cls, key: Array, counts: Counts) -> Self:
        shape = counts.visits.shape
        # Named by their next states, where 32 bits allow, so that the layout changes no draw.
        names = threefry.counters(shape)[..., None] * shape[0] + counts.listed(
            jnp.arange(shape[0], dtype=float)
        ).astype(jnp.uint32)
        fits = math.prod(shape) * shape[0] <= 2**32
        seen = gamma(threefry.subkey(key, 0), counts.sparse(), names if fits else None)
        unseen = -jnp.log(threefry.uniform(key, shape))
        share = 1 / (seen.sum(-1) + unseen)
        places, breaks = map(
            threefry.to_uniform, threefry.words(key, threefry.counters((ATOMS, *shape)), 1)
        )
        atoms = jnp.minimum((places * shape[0]).astype(jnp.int32), shape[0] - 1)
        return cls(seen * share[..., None], unseen * share, atoms, breaks)

    def expect(self, counts: Counts, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        def mix(rest: Array, stick: tuple[Array, Array]) -> tuple[Array, None]:
            atom = take(values, stick[0])
            return atom + stick[1] * (rest - atom), None

        prior, _ = lax.scan(mix, take(values, self.atoms[0]), (self.atoms[1:], self.breaks[1:]))
        return dot(self.seen, counts.listed(values)) + self.unseen * prior
