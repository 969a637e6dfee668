"""A confidence set from any convex generator, solved in a fixed number of steps.

The method is ours. The best model is `q = p u` with `F'(u) = level - tilt gap`. Bisection finds the
tilt that reaches the edge of the set, and Newton's method the level that makes q sum to 1.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.confidence.arithmetic import ratio, sqrt
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.generator import Generator, tabulate
from jaxopt_rl.confidence.rows import Rows
from jaxopt_rl.core import checks

# Probes in each halving of the tilt's range. Early halvings jump far, so the level needs more.
_QUICK, _THOROUGH = (4, 4, 3, 3, 3, 2, 2, 2, 1, 1, 1, 1), (6,) * 22
# The best tilt is at least the radius, and stopping at 10^6 radii costs under 10^-6 of the span.
_LOG_RANGE = math.log(1e6)


class FDivergence(ConfidenceSet):
    """`sum p f(q/p) <= radius`, where p is the counts plus `smoothing`, normalized.

    The conjugate is found numerically (after Ben-Tal et al. 2013), and errs towards optimism.

    Args:
        generator: f, a strictly convex function with f(1) = 0, in `jax.numpy`.
        radius: a function of `(visits, num_states, log_term)`. The agent is optimistic if the true
            row leaves this radius with probability at most `exp(-log_term)`.
        smoothing: added to the count of every next state. 0 needs `f(u)/u` to stay bounded, since
            otherwise no radius admits an unseen next state.

    Example:
        >>> kl_radius = rl.confidence.ReverseKL().width  # squared Hellinger is at most KL
        >>> hellinger = rl.confidence.FDivergence(lambda u: (jnp.sqrt(u) - 1) ** 2, kl_radius)
        >>> print(f"{hellinger.conjugate([0.0, 1.0], [0.5, 0.5], 0.02):.3f}")
        0.140
    """

    needs_all_states = False

    def __init__(
        self,
        generator: Callable[[Array], Array],
        radius: Callable[..., Array],
        *,
        smoothing: float = 1.0,
    ) -> None:
        if radius is None:
            raise ValueError("radius must be a function of (visits, num_states, log_term).")
        super().__init__(radius)
        smoothing, tables = checks.number("smoothing", smoothing, 0), tabulate(generator)
        if not smoothing and not tables.pole:
            raise ValueError(
                "smoothing must be above 0 for this generator: f(u)/u does not level off, so no "
                "radius would admit a next state that has not been seen."
            )
        self._smoothing, self._generator = smoothing, tables

    @property
    def smoothing(self) -> float:  # type: ignore[override]
        return self._smoothing

    def divergence_rows(self, q: Array, center: Array) -> Array:
        f = self._generator
        unseen = q if f.pole else jnp.where(q > 0, jnp.inf, 0)
        return f.unit * jnp.where(center > 0, center * f(ratio(q, center)), unseen).sum(-1)

    def _problem(self, rows: Rows, radius: Array) -> "Problem":
        f = self._generator
        gaps = rows.gaps() if f.pole else rows.support_gaps()
        on_best = jnp.maximum(jnp.where(gaps == 0, rows.mass, 0).sum(-1), 1 / f.largest)
        size = jnp.clip(radius / f.unit, 1e-12, 1e6)
        ceiling = jnp.minimum(f.level(1 / on_best)[0], f.level_above(size / on_best))
        return Problem(f, rows.mass, gaps, size, ceiling)

    def conjugate_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.without_floor()
        gain, _, _ = self._problem(rows, radius).search(_QUICK)
        return jnp.where(radius <= 0, 0, rows.span * jnp.maximum(gain, 0))

    def maximizer_rows(self, rows: Rows, radius: Array) -> Array:
        rows = rows.dense()
        problem, p = self._problem(rows, radius), rows.mass
        _, tilt, level = problem.search(_THOROUGH)
        level = lax.fori_loop(0, 12, lambda _, level: problem.probe(tilt, level).level, level)
        q = p * problem.probe(tilt, level).ratios
        if problem.f.pole:
            q += jnp.maximum((p - q).sum(-1, keepdims=True), 0) * rows.best_vertex()
        q /= q.sum(-1, keepdims=True)
        # By convexity, a step back towards the center undoes any overshoot that rounding left.
        spent = self.divergence_rows(q, p)
        share = jnp.minimum((radius + 1e-6 * problem.f.unit) / spent, 1)
        share = jnp.where((radius > 0) & (rows.span > 0), share, 0)[..., None]
        return share * q + (1 - share) * p

    def bound_rows(self, rows: Rows, radius: Array) -> Array:
        """The set lies in a squared Hellinger ball, where Cauchy-Schwarz gives a closed form."""
        size = radius / (self._generator.unit * self._generator.over_hellinger)
        bernstein = 2 * sqrt(size * rows.variance) + size * rows.top
        return jnp.minimum(jnp.minimum(bernstein, rows.span * sqrt(size)), rows.top)


class TiltedModel(NamedTuple):
    """The model `q = p ratios` of one tilt and level. It may not sum to 1 yet."""

    ratios: Array
    upper: Array  # the dual value, which bounds the conjugate from above at any tilt and level
    inside: Array  # whether the model with this tilt, once it sums to 1, is in the set
    level: Array  # a better one, by a Newton step
    drift: Array  # how fast that level moves with the tilt


class Problem(NamedTuple):
    """`min q.gaps` subject to `sum p F(q/p) <= radius`. Gaps lie in [0, 1]; the least is 0."""

    f: Generator
    p: Array
    gaps: Array
    radius: Array
    ceiling: Array  # the level at which the best states alone would use up the mass or the radius

    def newton(self, level: Array, total: Array, rate: Array) -> Array:
        """A step towards `F'(total) = 0`, which unlike `total` is nearly linear in the level."""
        excess, curvature = self.f.level(jnp.maximum(total, 1e-7))
        return level - (excess + self.f.pole) / jnp.maximum(curvature * rate, 1e-20)

    def probe(self, tilt: Array, level: Array) -> TiltedModel:
        f, p, gaps = self.f, self.p, self.gaps
        level = jnp.clip(level, -f.pole, jnp.minimum(self.ceiling, tilt - f.pole))
        ratios, rates, costs = f.invert(level[..., None] - tilt[..., None] * gaps)
        total, rate = (p * ratios).sum(-1), (p * rates).sum(-1)
        wanted = self.newton(level, total, rate)
        if f.pole:
            # Near the pole a rare best state takes over the rate, and would make the steps tiny.
            others = jnp.where(gaps > 0, p, 0)
            rest = (others * ratios).sum(-1)
            without = self.newton(level, rest, (others * rates).sum(-1))
            wanted = jnp.where(rest > 1, jnp.minimum(wanted, without), wanted)
        # Missing mass goes where ratios rise fastest or, at the ceiling, to the best state.
        drift = jnp.where(wanted < self.ceiling, ratio((p * rates * gaps).sum(-1), rate), 0)
        slope, unused = level + f.pole, self.radius - (p * costs).sum(-1)
        return TiltedModel(
            ratios=ratios,
            upper=(p * (1 - ratios) * gaps).sum(-1) + (unused - slope * (1 - total)) / tilt,
            inside=(slope - tilt * drift) * (1 - total) <= unused,
            level=wanted,
            drift=drift,
        )

    def search(self, steps: tuple[int, ...]) -> tuple[Array, Array, Array]:
        """Bisect on the tilt, with `steps` probes in each halving.

        Returns the least dual value met, the last tilt inside the set, and a guess at its level.
        """

        def advance(carry: tuple[Array, ...], plan: tuple[Array, ...]) -> tuple[tuple, None]:
            (least, low, level), (factor, following, decides) = carry, plan
            tilt = low * factor
            found = self.probe(tilt, level)
            low = jnp.where(decides & found.inside, tilt, low)
            level = found.level + found.drift * (low * following - tilt)
            return (jnp.minimum(least, found.upper), low, level), None

        factors = np.repeat(np.exp(_LOG_RANGE / 2 ** np.arange(1, len(steps) + 1)), steps)
        following = np.append(factors[1:], [1])
        plan = jnp.asarray(factors, float), jnp.asarray(following, float), factors != following
        mean = (self.p * self.gaps).sum(-1)
        level = mean * self.radius * float(factors[0]) - self.f.pole
        return lax.scan(advance, (mean, self.radius, level), plan)[0]
