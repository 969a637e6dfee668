"""The chi-square set (Maillard, Mann & Mannor 2014), around a smoothed center."""

import math

import jax.numpy as jnp
from jax import Array

from jaxopt_rl.confidence.arithmetic import ratio, sqrt
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.kl import kl_budget
from jaxopt_rl.confidence.rows import Rows
from jaxopt_rl.confidence.search import lowest_level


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
        rows = rows.without_floor()
        return self._solve(rows, radius)[0]

    def maximizer_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.dense()
        return self._solve(rows, radius)[1]

    def bound_rows(self, rows: Rows, radius: Array) -> Array:
        return jnp.minimum(sqrt(radius * rows.variance), rows.top)
