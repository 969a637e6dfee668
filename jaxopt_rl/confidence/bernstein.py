"""A box shaped like that of UCRL2B (Fruit, Pirotta & Lazaric), with constants of our own."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rl.confidence.arithmetic import ratio, sqrt
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.rows import Rows
from jaxopt_rl.confidence.search import fill, last_rank, sorted_gaps, sums_before
from jaxopt_rl.core.tables import sum_over, take


def _coin_variance(p: Array, unlisted: Array | float = 0.0) -> Array:
    """`p (1 - p)`. Near 1, summing the other masses keeps digits that subtracting would lose."""
    others = jnp.where(p > 0.75, 0, p).sum(-1, keepdims=True) + unlisted
    return p * jnp.where(p > 0.75, others, 1 - p)


class _Parts(NamedTuple):
    """A center as its listed states' masses, and the one mass of every other state."""

    listed: Array
    listed_variance: Array
    other: Array  # [..., 1]
    other_variance: Array

    @classmethod
    def of(cls, rows: Rows) -> "_Parts":
        if rows.floor is None:
            nothing = jnp.zeros_like(rows.mass[..., :1])
            return cls(rows.mass, _coin_variance(rows.mass), nothing, nothing)
        floor, count = rows.floor[..., None], len(rows.all_values) - rows.mass.shape[-1]
        listed = rows.mass + floor
        return cls(listed, _coin_variance(listed, count * floor), floor, floor * (1 - floor))


def _limits(p: Array, variance: Array, radius: Array) -> tuple[Array, Array]:
    """How far a state's mass may fall, and then rise."""
    width = sqrt(2 * radius * variance) + radius
    down = jnp.minimum(width, p)
    return down, down + width


def _sparse_conjugate(rows: Rows, radius: Array) -> Array:
    """The same refill, at the cost of the listed states and of a search in the order of all.

    Every state has an unlisted one's limits, which all rows meet through the running sum of the
    sorted gaps. A listed state has the rest of its own limits too.
    """
    center, ordered, gaps = _Parts.of(rows), sorted_gaps(rows.all_values), rows.best - rows.values
    down, room = _limits(center.listed, center.listed_variance, radius[..., None])
    least_down, least_room = _limits(center.other, center.other_variance, radius[..., None])
    down, room, least_down, least_room = (
        down - least_down,
        room - least_room,
        least_down[..., 0],
        least_room[..., 0],
    )
    amount, count = down.sum(-1) + len(ordered) * least_down, len(ordered)

    def listed_before(rank: Array) -> Array:
        return jnp.where(gaps < take(ordered, rank)[..., None], room, 0)

    # The refill ends at the last state that has no more room than `amount` before it.
    rank = last_rank(
        count, lambda k: least_room * k + listed_before(k).sum(-1) <= amount, amount.shape
    )
    filled = listed_before(rank)
    rest = amount - least_room * rank - filled.sum(-1)
    lost = (
        least_room * take(sums_before(ordered), rank)
        + (filled * gaps).sum(-1)
        + rest * take(ordered, rank)
    )
    return jnp.maximum((down * gaps).sum(-1) + least_down * ordered.sum() - lost, 0)


def _weighted_distance(rows: Rows, listed: Array, everywhere: Array | None) -> Array:
    """`sum weight |v - p.v|`, with weights on the listed states and one more on every state."""
    top, gaps = rows.top, rows.best - rows.all_values
    distance = rows.weigh(listed, lambda gap: jnp.abs(gap - top))
    if everywhere is None:
        return distance
    # Each term is 2 max(gap, top) - gap - top.
    larger = sum_over(lambda gap: jnp.maximum(gap, top), gaps)
    return distance + everywhere * (2 * larger - gaps.sum() - len(gaps) * top)


class Bernstein(ConfidenceSet):
    """`|q - p| <= sqrt(2 radius p (1 - p)) + radius` in every state.

    The last term, which the talk's box lacks, admits next states that have not been seen. The
    width `(log_term + ln 2S)/N` is ours.

    Args:
        radius: a function of `(visits, num_states, log_term)` that replaces the width.
    """

    def width(self, visits: Array, num_states: int, log_term: Array) -> Array:
        return (log_term + math.log(2 * num_states)) / visits

    def divergence_rows(self, q: Array, center: Array) -> Array:
        distance, spread = jnp.abs(q - center), 2 * _coin_variance(center)
        return ratio(2 * distance, jnp.sqrt(spread) + jnp.sqrt(spread + 4 * distance)).max(-1) ** 2

    def _shift(self, rows: Rows, radius: Array) -> Array:
        """`q - p`: lower every state to its floor, then refill from the best."""
        down, room = _limits(
            rows.mass, _coin_variance(rows.mass), jnp.minimum(radius, 1)[..., None]
        )
        return fill(rows.values, rows.all_values, room, down.sum(-1)) - down

    def conjugate_rows(self, rows: Rows, radius: Array) -> Array:
        if not rows.lists_all:
            return _sparse_conjugate(rows, jnp.minimum(radius, 1))
        return jnp.maximum(
            (self._shift(rows.dense(), radius) * (rows.values - rows.best)).sum(-1), 0
        )

    def maximizer_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.dense()
        # A fused multiply-add can leave an emptied state just below 0.
        return jnp.maximum(rows.mass + self._shift(rows, radius), 0)

    def bound_rows(self, rows: Rows, radius: Array) -> Array:
        center, twice = _Parts.of(rows), 2 * radius[..., None]
        listed, other = sqrt(twice * center.listed_variance), sqrt(twice * center.other_variance)
        return jnp.minimum(
            _weighted_distance(rows, listed - other, other[..., 0] + radius), rows.top
        )

    def leading_rows(self, rows: Rows, visits: Array) -> Array:
        center = _Parts.of(rows)
        listed, other = (sqrt(p / visits[..., None]) for p in (center.listed, center.other))
        return _weighted_distance(
            rows, listed - other, None if rows.floor is None else other[..., 0]
        )
