"""The two KL sets. In both, the best model tilts the center, and a search finds the tilt t."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_rl.confidence.arithmetic import ratio, sqrt
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.rows import Rows
from jaxopt_rl.core.releases import revised

_STEEPEST = 1e8
_NOTHING = -60.0  # no sum can tell this exponent from a lower one, whose products would underflow
_BISECTIONS, _NEWTON_STEPS = 26, 40  # for the maximizer; and at most, for the conjugate
_TOLERANCE = {4: 2e-6, 8: 1e-12}  # in units of the span, by the bytes of a float
Probe = Callable[[Array, Array, Array], tuple[Array, Array]]


class ReverseKL(ConfidenceSet):
    """`sum p ln(p/q) <= radius`, the set of KL-UCRL (Filippi, Cappe & Garivier 2010).

    The best model is proportional to `p/(1 + t gap)`, plus any leftover on the best state, which
    may be unseen. The width is ours.

    Args:
        radius: a function of `(visits, num_states, log_term)` that replaces the width.
    """

    needs_all_states = False

    def width(self, visits: Array, num_states: int, log_term: Array) -> Array:
        return kl_budget(num_states, log_term) / visits

    def divergence_rows(self, q: Array, center: Array) -> Array:
        return _kl(center, q)

    def _tilt(self, p: Array, gaps: Array, t: Array) -> tuple[Array, Array]:
        """`E ln(1 + t gap)`, and the divergence of the model that t gives."""
        u = t[..., None] * gaps
        mean_log, weights = (p * _log_near_one(1 + u, u)).sum(-1), p / (1 + u)
        return mean_log, mean_log + _log_near_one(weights.sum(-1), -(weights * u).sum(-1))

    def _probe(self, p: Array, gaps: Array, t: Array) -> tuple[Array, Array]:
        """One row's divergence, and its derivative in ln t."""
        weights = 1 / (1 + t * gaps)
        total = (p * weights).sum()
        ratios = weights * (1 / total)  # q/p
        return self._tilt(p, gaps, t)[1], total * (p * (ratios - 1) ** 2).sum()

    def conjugate_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.without_floor()
        p, gaps, size = rows.mass, rows.gaps(), jnp.clip(radius, 1e-14, 20)
        # No tilt spends more than Var/(mean least). Any radius beyond goes to the best state.
        least = jnp.where(p > 0, gaps, 1).min(-1)
        t = _best_tilt(self._probe, p, gaps, size, size * (p * gaps).sum(-1) * least)
        left = jnp.maximum(jnp.expm1(self._tilt(p, gaps, t)[0] - size) / t, 0)
        return jnp.where(radius <= 0, 0, rows.span * jnp.maximum((p * gaps).sum(-1) - left, 0))

    def maximizer_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.dense()
        p, gaps, size = rows.mass, rows.gaps(), jnp.clip(radius, 1e-14, 20)
        t = _feasible_tilt(lambda t: self._tilt(p, gaps, t)[1], size)
        mean_log, used = self._tilt(p, gaps, t)
        q = p * jnp.exp(mean_log - size)[..., None] / (1 + t[..., None] * gaps)
        q = q + jnp.maximum(-jnp.expm1(used - size), 0)[..., None] * rows.best_vertex()
        moves = (radius > 0) & (rows.span > 0)
        return jnp.where(moves[..., None], q / q.sum(-1, keepdims=True), p)

    def bound_rows(self, rows: Rows, radius: Array) -> Array:
        bernstein = sqrt(2 * radius * rows.variance) + radius * rows.top
        return jnp.minimum(jnp.minimum(bernstein, rows.span * sqrt(radius / 2)), rows.top)


class ForwardKL(ConfidenceSet):
    """`sum q ln(q/p) <= radius`, as the talk writes it, where `p = (counts + 1)/(visits + S)`.

    The best model tilts the center: q is proportional to `p exp(-t gap)`. The width, which pays
    for the smoothing, is ours.

    Args:
        radius: a function of `(visits, num_states, log_term)` that replaces the width.
    """

    smoothing = 1.0

    def width(self, visits: Array, num_states: int, log_term: Array) -> Array:
        budget = kl_budget(num_states, log_term)
        return (budget * (1 + jnp.log1p(budget)) + num_states) / visits

    def divergence_rows(self, q: Array, center: Array) -> Array:
        return _kl(q, center)

    def _tilt(self, p: Array, gaps: Array, t: Array) -> tuple[Array, Array, Array]:
        """The weights `p exp(-t gap)`, the logarithm of their sum, and the model's divergence."""
        factors, changes = _exp_and_expm1(jnp.maximum(-t[..., None] * gaps, _NOTHING))
        weights = p * factors
        total = weights.sum(-1)
        log_total = _log_near_one(total, (p * changes).sum(-1))
        return weights, log_total, -t * (weights * gaps).sum(-1) / total - log_total

    def _probe(self, p: Array, gaps: Array, t: Array) -> tuple[Array, Array]:
        """One row's divergence, and its derivative in ln t."""
        weights, _, divergence = self._tilt(p, gaps, t)
        mean, square = ((weights * x).sum() / weights.sum() for x in (gaps, gaps * gaps))
        return divergence, t * t * (square - mean * mean)

    def conjugate_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.without_floor()
        p, gaps, size = rows.mass, rows.support_gaps(), jnp.clip(radius, 1e-14, 100)
        t = _best_tilt(self._probe, p, gaps, size, 0)
        gain = (p * gaps).sum(-1) + jnp.minimum((size + self._tilt(p, gaps, t)[1]) / t, 0)
        return jnp.where(radius <= 0, 0, rows.span * jnp.maximum(gain, 0))

    def maximizer_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.dense()
        p, gaps = rows.mass, rows.support_gaps()
        t = _feasible_tilt(lambda t: self._tilt(p, gaps, t)[2], jnp.clip(radius, 1e-14, 100))
        weights = self._tilt(p, gaps, t)[0]
        return jnp.where(radius[..., None] > 0, weights / weights.sum(-1, keepdims=True), p)

    def bound_rows(self, rows: Rows, radius: Array) -> Array:
        bernstein = sqrt(2 * radius * rows.variance) + radius / 3 * rows.top
        return jnp.minimum(jnp.minimum(bernstein, rows.span * sqrt(radius / 2)), rows.top)


def kl_budget(num_states: int, log_term: Array) -> Array:
    """A bound on `N KL(p_hat, P)` that fails with probability `exp(-log_term)`.

    The constants are ours, derived from the moment bound of Agrawal (2020).
    """
    return (num_states - 1) + jnp.sqrt(2 * (num_states - 1) * log_term) + log_term


def _kl(q: Array, p: Array) -> Array:
    """KL(q, p), as a sum of terms that are each at least 0."""
    near = jnp.abs(q - p) < p / 2
    logarithm = jnp.where(near, jnp.log1p(ratio(q - p, p)), jnp.log(q) - jnp.log(p))
    return (jnp.where(q > 0, q * logarithm, 0) - (q - p)).sum(-1)


@revised("0.3.0")
def _best_tilt(probe: Probe, p: Array, gaps: Array, radius: Array, negligible: ArrayLike) -> Array:
    """For the conjugate. Every t gives an upper bound, so the error is towards optimism.

    A row whose gaps have a `negligible` variance takes the steepest. The conjugate is stationary in
    t, so no gradient has to pass through the search.
    """
    p, gaps = jnp.broadcast_arrays(p, gaps)
    variance = (p * (gaps - (p * gaps).sum(-1, keepdims=True)) ** 2).sum(-1)
    settled = ~(variance > negligible)
    start = jnp.where(settled, _STEEPEST, jnp.minimum(jnp.sqrt(2 * radius / variance), _STEEPEST))
    search = jnp.vectorize(functools.partial(_newton, probe), signature="(g),(g),(),(),()->()")
    return search(*lax.stop_gradient((p, gaps, radius, start)), settled)


def _newton(
    probe: Probe, p: Array, gaps: Array, radius: Array, start: Array, settled: Array
) -> Array:
    """Newton's method on `sqrt(divergence) - sqrt(radius)` in ln t, within a bracket."""
    tolerance = _TOLERANCE[start.dtype.itemsize]

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        t, low, high, left = carry
        spent, slope = probe(p, gaps, t)
        spent = jnp.maximum(spent, 0)
        low, high = jnp.where(spent <= radius, t, low), jnp.where(spent <= radius, high, t)
        change = 2 * (jnp.sqrt(radius * spent) - spent) / jnp.maximum(slope, 1e-30)
        proposed = jnp.minimum(t * jnp.exp(jnp.clip(change, -8, 8)), _STEEPEST)
        inside = (low < proposed) & (proposed <= high) & (left % 8 != 1)
        following = jnp.where(inside, proposed, jnp.sqrt(low * high))
        # The bound is convex in 1/t, with a slope of about this excess.
        gain = jnp.abs(spent - radius) * jnp.abs(following - t)
        close = ~(gain > tolerance * t * following) & ((spent < radius + 1) | (t > 1 / tolerance))
        trusted = inside & (jnp.abs(change) < 0.5)
        return jnp.where(close & ~trusted, t, following), low, high, jnp.where(close, 0, left - 1)

    steps = jnp.where(settled, 0, _NEWTON_STEPS).astype(jnp.int32)
    first = start, jnp.sqrt(2 * radius), jnp.full_like(start, _STEEPEST), steps
    return lax.while_loop(lambda carry: carry[3] > 0, step, first)[0]


def _feasible_tilt(divergence: Callable[[Array], Array], radius: Array) -> Array:
    """For the maximizer, which must lie in the set: bisect ln t, and take the lower end."""

    def halve(low: Array, factor: Array) -> tuple[Array, None]:
        return jnp.where(divergence(low * factor) <= radius, low * factor, low), None

    low, steps = jnp.sqrt(8 * radius), _BISECTIONS * radius.dtype.itemsize // 4
    _, factors = lax.scan(lambda x, _: (jnp.sqrt(x),) * 2, _STEEPEST / low, length=steps)
    return lax.scan(halve, low, factors)[0]


def _exp_and_expm1(x: Array) -> tuple[Array, Array]:
    """Both, for the price of one exponential."""
    grown = jnp.exp(x)
    if x.dtype != jnp.float32:
        return grown, jnp.expm1(x)
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
    return grown, jnp.where(jnp.abs(x) < 0.25, series, grown - 1)


def _log_near_one(total: Array, excess: Array) -> Array:
    """`ln total`, where `excess` is `total - 1` as summed without cancellation."""
    near = total > 0.5
    rounded = jnp.where(near, 1 + excess, total)
    return jnp.log(rounded) + jnp.where(near, (excess - (rounded - 1)) / rounded, 0)
