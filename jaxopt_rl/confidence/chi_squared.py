"""The chi-square set (Maillard, Mann & Mannor 2014), around a smoothed center."""

import math

import jax.numpy as jnp
from jax import Array

from jaxopt_rl.confidence.arithmetic import ratio, sqrt
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.kl import kl_budget
from jaxopt_rl.confidence.rows import Rows
from jaxopt_rl.confidence.search import last_rank, lowest_level, sorted_gaps, sums_before
from jaxopt_rl.core.tables import take


class ChiSquared(ConfidenceSet):
    """`sum (q - p)^2 / p <= radius`, where `p = (counts + 1)/(visits + S)`.

    Around the plain frequencies, no radius would admit an unseen next state. The width, which
    pays for the smoothing, is ours.

    Args:
        radius: a function of `(visits, num_states, log_term)` that replaces the width.
    """

    smoothing = 1.0

    def width(self, visits: Array, num_states: int, log_term: Array) -> Array:
        budget = (log_term + math.log(2 * num_states)) * kl_budget(num_states, log_term)
        return (1 + num_states / visits) * (budget + num_states) / visits

    def divergence_rows(self, q: Array, center: Array) -> Array:
        return jnp.where(q == center, 0, (q - center) ** 2 / center).sum(-1)

    def _solve(self, rows: Rows, radius: Array) -> tuple[Array, Array]:
        """The conjugate and its maximizer, which is proportional to `p max(v - level, 0)`."""
        p, per_span = rows.mass, ratio(jnp.ones(()), rows.span)

        def keeps_mass(level: Array) -> Array:
            """Whether cutting at this level would leave the set, so that it must keep some mass."""
            height = jnp.maximum(rows.values - level[..., None], 0) * per_span
            first, second = (p * height).sum(-1), (p * height**2).sum(-1)
            return second >= (1 + radius) * first**2

        active = rows.values >= lowest_level(rows.all_values, keeps_mass, radius.shape)[..., None]
        kept, dropped = jnp.where(active, p, 0), jnp.where(active, 0, p)
        weights = kept / kept.sum(-1, keepdims=True)
        gaps = rows.support_gaps()
        mean = (weights * gaps).sum(-1, keepdims=True)
        lift = mean - gaps
        lift = lift - (weights * lift).sum(-1, keepdims=True)  # what rounding left of the mean
        deviation = sqrt((weights * lift**2).sum(-1))
        reach = sqrt(jnp.maximum(radius * kept.sum(-1) - dropped.sum(-1), 0))
        gain = jnp.minimum((dropped * -lift).sum(-1) + reach * deviation, (p * gaps).sum(-1))
        q = weights * jnp.maximum(1 + lift * ratio(reach, deviation)[..., None], 0)
        gain = jnp.where(radius <= 0, 0, gain * rows.span)
        return gain, jnp.where(radius[..., None] > 0, q / q.sum(-1, keepdims=True), p)

    def conjugate_rows(self, rows: Rows, radius: Array) -> Array:
        if rows.floor is not None and not rows.lists_all:
            return _sparse_conjugate(rows, rows.floor, radius)
        return self._solve(rows.without_floor(), radius)[0]

    def maximizer_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.dense()
        return self._solve(rows, radius)[1]

    def bound_rows(self, rows: Rows, radius: Array) -> Array:
        return jnp.minimum(sqrt(radius * rows.variance), rows.top)


def _sparse_conjugate(rows: Rows, floor: Array, radius: Array) -> Array:
    """`_solve`, at the cost of the listed states and of a search in the order of all.

    The floor on the k + 1 best states enters through running sums of the sorted gaps, which all
    rows share. Each adds terms of one sign only.
    """
    ordered, gaps = sorted_gaps(rows.all_values) * ratio(jnp.ones(()), rows.span), rows.gaps()
    ranks, steps = jnp.arange(len(ordered), dtype=float), jnp.diff(ordered, prepend=0)
    heights = jnp.cumsum(ranks * steps)  # of the better states, above the one at each rank
    squares = jnp.cumsum(steps * (2 * heights - ranks * steps))
    scatter = jnp.cumsum(heights**2 / jnp.maximum(ranks * (ranks + 1), 1))  # about their mean
    beyond = sums_before(ordered[::-1])[::-1]

    def keeps_mass(rank: Array) -> Array:
        height = jnp.maximum(take(ordered, rank)[..., None] - gaps, 0)
        first = (rows.mass * height).sum(-1) + floor * take(heights, rank)
        second = (rows.mass * height**2).sum(-1) + floor * take(squares, rank)
        return second >= (1 + radius) * first**2

    rank = last_rank(len(ordered), keeps_mass, jnp.shape(rows.top))
    level, count = take(ordered, rank), rank + 1.0
    kept = jnp.where(gaps <= level[..., None], rows.mass, 0)
    dropped, floor_gap = rows.mass - kept, level - take(heights, rank) / count
    total, lost = kept.sum(-1) + floor * count, dropped.sum(-1) + floor * (len(ordered) - count)
    mean = ((kept * gaps).sum(-1) + floor * count * floor_gap) / total
    variance = (kept * (gaps - mean[..., None]) ** 2).sum(-1)
    variance = (variance + floor * (count * (floor_gap - mean) ** 2 + take(scatter, rank))) / total
    freed = (dropped * gaps).sum(-1) + floor * take(beyond, rank) - lost * mean
    gain = freed + sqrt(jnp.maximum(radius * total - lost, 0)) * sqrt(variance)
    return jnp.where(radius <= 0, 0, jnp.minimum(gain * rows.span, rows.top))
