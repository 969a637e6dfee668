"""Newton's method for the tilt at which a KL divergence reaches the radius. The method is ours.

The conjugate's dual is an upper bound at any tilt t, so optimism never depends on convergence. It
is convex in 1/t, with a slope of about `divergence - radius`, which tells when to stop.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_STEPS = 48  # at most. Two are usual; every eighth halves the bracket, whatever the others do
_TOLERANCE = {4: 1e-6, 8: 1e-12}  # in units of the span, by the bytes of a float


class Probe(NamedTuple):
    """One row at a point x, which grows with the tilt."""

    divergence: Array
    slope: Array  # of the divergence, in ln t
    stretch: Array  # of ln t, in ln x
    inverse_tilt: Array


def search(
    probe: Callable[[Array, Array, Array], Probe],
    p: Array,
    gaps: Array,
    radius: Array,
    start: Array,
    highest: float,
) -> Array:
    """For each row, the x up to `highest` that is best. A row that starts above it stays at it.

    The conjugate is stationary in x, so no gradient has to pass through the search.
    """
    one_row = jnp.vectorize(
        functools.partial(_search, probe, highest), signature="(g),(g),(),()->()"
    )
    return one_row(*lax.stop_gradient((*jnp.broadcast_arrays(p, gaps), radius, start)))


def _search(
    probe: Callable[..., Probe], highest: float, p: Array, gaps: Array, radius: Array, start: Array
) -> Array:
    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, low, high, left = carry
        spent, slope, stretch, inverse_tilt = probe(p, gaps, x)
        below = spent <= radius
        low, high = jnp.where(below, x, low), jnp.where(below, high, x)
        # The divergence goes as a power of x, between 1 and 2. This step is exact for 1.
        excess, rise = spent - radius, slope * stretch * (spent + radius)
        proposed = x * (rise - spent * excess) / (rise + spent * excess)
        proposed = jnp.where(below & ((proposed > highest) | (proposed < 0)), highest, proposed)
        inside = (low <= proposed) & (proposed <= high) & (spent > 0) & (left & 7 != 1)
        following = jnp.where(inside, proposed, jnp.sqrt(low * high))
        change = jnp.abs(following - x) * stretch / x
        # What the bound may still gain, in units of 1/t: after a small step, or else where it is.
        small = (change < 0.5) & (~inside | (jnp.abs(excess) < radius / 2))
        gain = jnp.where(
            small, jnp.where(inside, 4 * change**3, 4 * change), jnp.where(below, 1, jnp.inf)
        )
        close = ~(jnp.abs(excess) * inverse_tilt * gain > _TOLERANCE[x.dtype.itemsize])
        return jnp.where(close & ~small, x, following), low, high, jnp.where(close, 0, left - 1)

    steps = jnp.where(start <= highest, _STEPS, 0)
    bracket = start * 1e-6, jnp.full_like(start, highest)
    first: tuple[Array, ...] = jnp.minimum(start, highest), *bracket, steps
    return lax.while_loop(lambda carry: carry[3] > 0, step, first)[0]


def feasible_tilt(
    probe: Callable[[Array, Array, Array], tuple[Array, Array]],
    p: Array,
    gaps: Array,
    radius: Array,
    start: Array,
    highest: float,
) -> Array:
    """For each row, a tilt whose model lies in the set, and within the tolerance of the best.

    `probe` gives a tilt's divergence and its slope in ln t. A model falls short of the dual bound
    by `(radius - divergence)/t`, so the steps aim at the middle of what is allowed.
    """
    tolerance = _TOLERANCE[radius.dtype.itemsize] / 2

    def one_row(p: Array, gaps: Array, radius: Array, start: Array) -> Array:
        def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            t, low, high, left = carry
            spent, slope = probe(p, gaps, t)
            below = spent <= radius
            low, high = jnp.where(below, t, low), jnp.where(below, high, t)
            target = radius - jnp.minimum(tolerance * t, radius / 8) / 2
            proposed = jnp.minimum(t * jnp.exp(jnp.log(target / spent) * spent / slope), highest)
            untried = (proposed < high) | (high == highest) & below
            inside = (low < proposed) & untried & (left & 3 != 1)
            done = below & (radius - spent <= tolerance * t) | (high <= low * (1 + tolerance))
            following = jnp.where(inside, proposed, jnp.sqrt(low * high))
            return following, low, high, jnp.where(done | jnp.isnan(spent), 0, left - 1)

        low = jnp.sqrt(8 * radius)  # in the set, by Hoeffding's lemma
        first: tuple[Array, ...] = (
            jnp.clip(start, low, highest),
            low,
            jnp.full_like(low, highest),
            jnp.int32(2 * _STEPS),
        )
        return lax.while_loop(lambda carry: carry[3] > 0, step, first)[1]

    arguments = lax.stop_gradient((*jnp.broadcast_arrays(p, gaps), radius, start))
    return jnp.vectorize(one_row, signature="(g),(g),(),()->()")(*arguments)
