"""The two KL sets. In both, the best model tilts the center, and a search finds the tilt t."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.confidence import newton
from jaxopt_rl.confidence.arithmetic import ratio, sqrt
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.rows import Rows

_STEEPEST = 1e8
_LARGEST_X = 16 * (_STEEPEST ** (1 / 16) - 1)  # at which `_compound` reaches it
_NOTHING = -60.0  # no sum can tell this exponent from a lower one, whose products would underflow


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
        mean_log, weights = (p * jnp.log1p(u)).sum(-1), p / (1 + u)
        return mean_log, mean_log + _log_near_one(weights.sum(-1), -(weights * u).sum(-1))

    def _spent(self, p: Array, gaps: Array, t: Array) -> tuple[Array, Array]:
        """The divergence, and its slope in ln t."""
        weights = 1 / (1 + t * gaps)
        return self._tilt(p, gaps, t)[1], _variance(p, weights) / (p * weights).sum()

    def _probe(self, p: Array, gaps: Array, x: Array) -> newton.Probe:
        """For gaps in units of their mean."""
        t = _compound(x)
        weights = 1 / (1 + t * gaps)
        total = (p * weights).sum()
        ratios = weights * (1 / total)  # q/p
        slope, inverse = total * (p * (ratios - 1) ** 2).sum(), 1 / t
        return newton.Probe(
            (p * _rough_excess(ratios)).sum(), slope, (x + x * inverse) / (1 + x / 16), inverse
        )

    def _best_tilt(self, p: Array, gaps: Array, radius: Array) -> Array:
        """Measured from the best state that has mass, the divergence never levels off."""
        least = jnp.where(p > 0, gaps, 1).min(-1)
        above = gaps - least[..., None]
        mean = (p * above).sum(-1)
        variance = (p * (above - mean[..., None]) ** 2).sum(-1)
        start = jnp.minimum(mean * jnp.sqrt(2 * radius / variance) + 2 / 3 * radius, _LARGEST_X)
        # No tilt spends more than this bound. The rest of the radius then goes to the best state.
        spent = variance > radius * (mean + least) * least
        scaled = jnp.where(p > 0, above * (1 / mean[..., None]), 0)
        x = newton.search(
            self._probe, p, scaled, radius, jnp.where(spent, start, jnp.inf), _LARGEST_X
        )
        inverse = jnp.where(spent, mean / _compound(x) - least, 0)
        return 1 / jnp.maximum(inverse, 1 / _STEEPEST)

    def conjugate_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.without_floor()
        p, gaps, size = rows.mass, rows.gaps(), jnp.clip(radius, 1e-14, 20)
        t = self._best_tilt(*lax.stop_gradient((p, gaps, size)))
        left = jnp.maximum(jnp.expm1(self._tilt(p, gaps, t)[0] - size) / t, 0)
        return jnp.where(radius <= 0, 0, rows.span * jnp.maximum((p * gaps).sum(-1) - left, 0))

    def maximizer_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.dense()
        p, gaps, size = rows.mass, rows.gaps(), jnp.clip(radius, 1e-14, 20)
        least = jnp.where(p > 0, gaps, 1).min(-1)
        variance = _variance(p, gaps - least[..., None])
        room = jnp.sqrt(variance / (2 * size)) - least
        t = newton.feasible_tilt(self._spent, p, gaps, size, 1 / jnp.maximum(room, 0), _STEEPEST)
        mean_log, used = self._tilt(p, gaps, t)
        q = p * jnp.exp(mean_log - size)[..., None] / (1 + t[..., None] * gaps)
        q = q + jnp.maximum(-jnp.expm1(used - size), 0)[..., None] * rows.best_vertex()
        moves = (radius > 0) & (rows.span > 0)
        return jnp.where(moves[..., None], q / q.sum(-1, keepdims=True), p)

    def bound_rows(self, rows: Rows, radius: Array) -> Array:
        bernstein = sqrt(2 * radius * rows.variance) + radius * rows.top
        return jnp.minimum(jnp.minimum(bernstein, rows.span * sqrt(radius / 2)), rows.top)


class _PreciseReverseKL(ReverseKL):
    """The same conjugate, rounded relative to its own size and not to the span of the values.

    A long horizon adds up many small losses, while a terminal state makes that span large.
    """

    def conjugate_rows(self, rows: Rows, radius: Array) -> Array:
        p, gaps, size = rows.mass, rows.gaps(), jnp.clip(radius, 1e-14, 20)
        offset = 1 / self._best_tilt(*lax.stop_gradient((p, gaps, size)))[..., None]
        mean = (p * gaps).sum(-1, keepdims=True)
        # The loss is the arithmetic mean of `gaps + offset`, less exp(-size) of the geometric one.
        ratios = jnp.where(p > 0, (gaps + offset) / (mean + offset), 1)
        log_ratio = (p * (jnp.log(ratios) - (ratios - 1))).sum(-1)
        loss = jnp.minimum(-(mean + offset)[..., 0] * jnp.expm1(log_ratio - size), mean[..., 0])
        return jnp.where(radius <= 0, 0, rows.span * loss)


def precise(confidence: ConfidenceSet) -> ConfidenceSet:
    """The same set, in the form whose conjugates may be summed over a long horizon."""
    return _PreciseReverseKL() if confidence == ReverseKL() else confidence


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

    def _probe(self, p: Array, gaps: Array, t: Array) -> newton.Probe:
        weights, _, divergence = self._tilt(p, gaps, t)
        mean, square = ((weights * x).sum() / weights.sum() for x in (gaps, gaps * gaps))
        return newton.Probe(divergence, t * t * (square - mean * mean), jnp.ones(()), 1 / t)

    def _first_tilt(self, p: Array, gaps: Array, radius: Array) -> Array:
        # No tilt spends more than it takes to keep only the best states.
        spent = jnp.where(gaps == 0, p, 0).sum(-1) < jnp.exp(-radius)
        guess = jnp.minimum(jnp.sqrt(2 * radius / _variance(p, gaps)), _STEEPEST)
        return jnp.where(spent, guess, jnp.inf)

    def _best_tilt(self, p: Array, gaps: Array, radius: Array) -> Array:
        start = self._first_tilt(p, gaps, radius)
        return newton.search(self._probe, p, gaps, radius, start, _STEEPEST)

    def conjugate_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.without_floor()
        p, gaps, size = rows.mass, rows.support_gaps(), jnp.clip(radius, 1e-14, 100)
        t = self._best_tilt(*lax.stop_gradient((p, gaps, size)))
        gain = (p * gaps).sum(-1) + jnp.minimum((size + self._tilt(p, gaps, t)[1]) / t, 0)
        return jnp.where(radius <= 0, 0, rows.span * jnp.maximum(gain, 0))

    def maximizer_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.dense()
        p, gaps = rows.mass, rows.support_gaps()
        size = jnp.clip(radius, 1e-14, 100)
        start = self._first_tilt(p, gaps, size)
        t = newton.feasible_tilt(lambda *x: self._probe(*x)[:2], p, gaps, size, start, _STEEPEST)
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


def _variance(p: Array, values: Array) -> Array:
    return (p * (values - (p * values).sum(-1, keepdims=True)) ** 2).sum(-1)


def _compound(x: Array) -> Array:
    """`(1 + x/16)^16 - 1`: a cheap `expm1`. In x, the reverse KL grows nearly as a power."""
    grown = x / 16
    for _ in range(4):
        grown *= 2 + grown
    return grown


def _rough_excess(r: Array) -> Array:
    """`r - 1 - ln r` to 4 digits, which is enough to steer a search, at a third of the cost."""
    if r.dtype != jnp.float32:
        return (r - 1) - jnp.log(r)
    bits = r.view(jnp.int32)
    power = (bits - np.float32(0.5**0.5).view(np.int32)) >> 23
    f = (bits - (power << 23)).view(r.dtype) - 1  # r = 2^power (1 + f), with |f| < 0.42
    fit = 0.49996559 + f * (-0.33293636 + f * (0.25302326 + f * (-0.21677148 + f * 0.14260637)))
    return (r - 1 - f) - math.log(2) * power + f * f * fit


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
