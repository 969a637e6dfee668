"""A box shaped like that of UCRL2B (Fruit, Pirotta & Lazaric), with constants of our own."""

import math

import jax.numpy as jnp
from jax import Array

from jaxopt_rl.confidence.arithmetic import ratio, sqrt
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.rows import Rows
from jaxopt_rl.confidence.search import fill
from jaxopt_rl.core.tables import sum_over


def _coin_variance(p: Array) -> Array:
    """`p (1 - p)`. Near 1, summing the other masses keeps digits that subtracting would lose."""
    others = jnp.where(p > 0.75, 0, p).sum(-1, keepdims=True)
    return p * jnp.where(p > 0.75, others, 1 - p)


def _distance_to_all(top: Array, gaps: Array) -> Array:
    """`sum |gap - top|` over all states. Each term is `2 max(gap, top) - gap - top`."""
    larger = sum_over(lambda gap: jnp.maximum(gap, top), gaps)
    return 2 * larger - gaps.sum() - len(gaps) * top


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
        radius = jnp.minimum(radius, 1)[..., None]
        width = sqrt(2 * radius * _coin_variance(rows.mass)) + radius
        down = jnp.minimum(width, rows.mass)
        return fill(rows.values, rows.all_values, down + width, down.sum(-1)) - down

    def conjugate_rows(self, rows: Rows, radius: Array) -> Array:
        return jnp.maximum((self._shift(rows, radius) * (rows.values - rows.best)).sum(-1), 0)

    def maximizer_rows(self, rows: Rows, radius: Array) -> Array:
        # A fused multiply-add can leave an emptied state just below 0.
        return jnp.maximum(rows.mass + self._shift(rows, radius), 0)

    def bound_rows(self, rows: Rows, radius: Array) -> Array:
        top = rows.top
        widths = sqrt(2 * radius[..., None] * _coin_variance(rows.mass))
        seen = rows.weigh(widths, lambda gap: jnp.abs(gap - top))
        return jnp.minimum(seen + radius * _distance_to_all(top, rows.best - rows.all_values), top)

    def leading_rows(self, rows: Rows, visits: Array) -> Array:
        top = rows.top
        return rows.weigh(sqrt(rows.mass / visits[..., None]), lambda gap: jnp.abs(gap - top))
