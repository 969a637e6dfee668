"""The L1 ball."""

import math

import jax.numpy as jnp
from jax import Array

from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.rows import Rows
from jaxopt_rl.confidence.search import fill


class L1(ConfidenceSet):
    """`sum |q - p| <= radius`, the set of UCRL2 (Jaksch, Ortner & Auer 2010).

    The width is `sqrt(2 (S ln 2 + log_term)/N)`, after Weissman et al. (2003).

    Args:
        radius: a function of `(visits, num_states, log_term)` that replaces the width.
    """

    scale_power = 1
    needs_all_states = False

    def width(self, visits: Array, num_states: int, log_term: Array) -> Array:
        return jnp.sqrt(2 * (num_states * math.log(2) + log_term) / visits)

    def divergence_rows(self, q: Array, center: Array) -> Array:
        return jnp.abs(q - center).sum(-1)

    def _moved(self, rows: Rows, radius: Array) -> Array:
        """The mass that leaves each state for the best one: radius/2 in all, worst states first."""
        return fill(-rows.values, -rows.all_values, rows.mass, radius / 2)

    def conjugate_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.without_floor()
        return (self._moved(rows, radius) * (rows.best - rows.values)).sum(-1)

    def maximizer_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.dense()
        moved = jnp.where(rows.values < rows.best, self._moved(rows, radius), 0)
        return jnp.maximum(rows.mass - moved, 0) + moved.sum(-1, keepdims=True) * rows.best_vertex()

    def bound_rows(self, rows: Rows, radius: Array) -> Array:
        return jnp.minimum(radius / 2 * rows.span, rows.top)

    def leading_rows(self, rows: Rows, visits: Array) -> Array:
        return jnp.sqrt(len(rows.all_values) / visits) * rows.span
