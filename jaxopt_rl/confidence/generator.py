"""A user's convex function f: checked once on the host, and tabulated in float64.

Inverting f' for every entry of every row would be too slow for an agent, and in float32 f loses
its digits near u = 1, where small radii need them.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.core.tables import take

_CELLS, _DROPPED_BITS = 256, 15  # cells in an octave, and the bits of a float32 that they ignore
_OCTAVES = 44  # tables reach 2^44, and 2^-44 near a pole
_LARGEST_RATIO = 2.0**_OCTAVES


def _knots(first: int, last: int) -> np.ndarray:
    """The cells' edges from 2^first to 2^last."""
    octave, step = np.divmod(np.arange(first * _CELLS, last * _CELLS + 1), _CELLS)
    return np.ldexp(1 + step / _CELLS, octave)


def _locate(x: Array, first: int, last: int) -> tuple[Array, Array]:
    """The cell of x among `_knots(first, last)`, read from its bits, and x's offset in it."""
    x = jnp.clip(x, 2.0**first, 2.0**last)
    cell = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) >> _DROPPED_BITS
    knot = lax.bitcast_convert_type(cell << _DROPPED_BITS, jnp.float32)
    return cell - (127 + first) * _CELLS, x - knot


def _read(table: np.ndarray, cell: Array) -> Array:
    return take(jnp.asarray(table, float), cell)


def _rates(heights: np.ndarray, knots: np.ndarray) -> np.ndarray:
    return np.append(np.diff(heights) / np.diff(knots), [0])


@dataclasses.dataclass(frozen=True, eq=False)
class Generator:
    """`F(u) = (f(u) - f'(1)(u - 1))/unit`, which gives f's divergence in other units.

    F' either grows without bound, or levels off at 1. In that case the inverse has a pole there,
    and slopes are kept as their distance from it: a *level* is `F' - pole`.
    """

    function: Callable[[Array], Array]
    tangent: float  # f'(1)
    unit: float
    pole: int  # 1 if F' levels off, else 0
    at_zero: float  # F(0), perhaps infinite
    largest: float  # the largest ratio u in the tables
    over_hellinger: float  # the least F(u)/(sqrt(u) - 1)^2
    by_ratio: tuple[np.ndarray, ...]  # the level and its rate
    by_cost: np.ndarray  # the level, for ratios above 1
    by_level: tuple[np.ndarray, ...]  # the ratio, its rate and F

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Generator) and other.function == self.function

    def __hash__(self) -> int:
        return hash(self.function)

    def __call__(self, ratios: Array) -> Array:
        inside = jnp.where(ratios > 0, ratios, 1)
        costs = (self.function(inside) - self.tangent * (inside - 1)) / self.unit
        return jnp.where(ratios > 0, jnp.maximum(costs, 0), self.at_zero)

    def level(self, ratios: Array) -> tuple[Array, Array]:
        """The level at some ratios, and its derivative."""
        cell, offset = _locate(ratios, -_OCTAVES, _OCTAVES)
        level, rate = (_read(table, cell) for table in self.by_ratio)
        return level + rate * offset, rate

    def level_above(self, costs: Array) -> Array:
        """A level just above that of the ratio u > 1 with `F(u) = cost`."""
        return _read(self.by_cost, _locate(1.1 * costs + 1e-5, -_OCTAVES, 2 * _OCTAVES)[0])

    def invert(self, levels: Array) -> tuple[Array, Array, Array]:
        """The ratio u that maximizes `slope u - F(u)`, its derivative, and F(u)."""
        cell, offset = _locate(jnp.abs(levels) + (1 - self.pole), -_OCTAVES * self.pole, _OCTAVES)
        if not self.pole:
            cell = jnp.where(levels > 0, cell + (_OCTAVES * _CELLS + 1), cell)
        offset = jnp.where(levels > 0, offset, -offset)
        ratio, rate, cost = (_read(table, cell) for table in self.by_level)
        step = rate * offset
        return jnp.maximum(ratio + step, 0), rate, cost + step * (levels + self.pole - offset / 2)


def tabulate(function: Callable[[Array], Array]) -> Generator:
    """Check that f is a generator that we can solve for, and build its tables."""
    ratios = np.exp(np.arange(-37_000, 37_001) / 1000)
    costs, slopes = _sample(function, ratios)
    _check(ratios, costs, slopes)
    one = len(ratios) // 2
    tangent = slopes[one]
    costs, slopes = costs - costs[one] - tangent * (ratios - 1), slopes - tangent
    pole = int(
        np.isfinite(slopes[-1]) and slopes[ratios > _LARGEST_RATIO][0] > (1 - 1e-4) * slopes[-1]
    )
    unit = slopes[-1] if pole else (slopes[one + 1] - slopes[one - 1]) / (2 * np.sinh(1e-3))
    levels = slopes / unit - pole
    kept = (ratios <= _LARGEST_RATIO) & (levels <= (-1e-11 if pole else 2.0 ** (_OCTAVES - 4)))
    kept &= np.isfinite(costs) & np.isfinite(levels)
    ratios, costs, levels = ratios[kept], costs[kept] / unit, np.maximum.accumulate(levels[kept])
    away = np.abs(ratios - 1) > 1e-6
    return Generator(
        function=function,
        tangent=float(tangent),
        unit=float(unit),
        pole=pole,
        at_zero=float(costs[0]) if costs[0] < 1.01 * costs[5000] else math.inf,
        largest=float(ratios[-1]),
        over_hellinger=float((costs[away] / (np.sqrt(ratios[away]) - 1) ** 2).min()),
        by_ratio=_by_ratio(ratios, levels),
        by_cost=np.interp(_knots(-_OCTAVES, 2 * _OCTAVES), costs[ratios >= 1], levels[ratios >= 1]),
        by_level=_by_level(function, ratios, levels, pole, tangent, unit),
    )


def _sample(function: Callable[[Array], Array], ratios: np.ndarray) -> tuple[np.ndarray, ...]:
    """f and f', in float64 whatever precision the program runs in."""
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        points = jnp.asarray(ratios)
        try:
            costs, slopes = jax.jvp(function, (points,), (jnp.ones_like(points),))
        except TypeError as error:
            raise ValueError(
                "generator must be a function of one array, written with jax.numpy and applied to "
                f"each entry. Calling it gave: {str(error).splitlines()[0]}"
            ) from error
    if np.shape(costs) != ratios.shape:
        raise ValueError("generator must return f(u) for each entry of its argument, not a sum.")
    return np.asarray(costs), np.asarray(slopes)


def _check(ratios: np.ndarray, costs: np.ndarray, slopes: np.ndarray) -> None:
    core = (ratios > 0.01) & (ratios < 10)
    bad = core & ~(np.isfinite(costs) & np.isfinite(slopes))
    if bad.any():
        raise ValueError(
            f"generator and its derivative must be finite, but are not at u = {ratios[bad][0]:.3g}."
        )
    at_one = costs[len(ratios) // 2]
    if abs(at_one) > 1e-6 * np.abs(costs[(ratios > 0.5) & (ratios < 2)]).max():
        raise ValueError(f"generator must have f(1) = 0, but f(1) = {at_one:.6g}.")
    finite = np.isfinite(slopes)
    rise, size = np.diff(slopes[finite]), np.abs(slopes[finite][1:])
    falls = rise < -1e-6 * (size + np.abs(slopes[core]).min() + 1e-3 * np.ptp(slopes[core]))
    if falls.any():
        where = ratios[finite][1:][falls]
        raise ValueError(
            "generator must be convex, but its slope falls at "
            f"u = {where[np.abs(np.log(where)).argmin()]:.3g}."
        )
    curvature = np.diff(slopes[core]) / np.diff(ratios[core])
    near = curvature[np.abs(np.log(ratios[core][1:])) < 0.1]
    if curvature.min() <= 0 or near.max() > 100 * near.min():
        raise ValueError(
            "generator must be strictly convex, and smooth at 1 with f''(1) > 0. For total "
            "variation, use rl.confidence.L1."
        )


def _by_ratio(ratios: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, ...]:
    knots = _knots(-_OCTAVES, _OCTAVES)
    heights = np.interp(knots, ratios, levels)
    return heights, np.maximum(_rates(heights, knots), 1e-30)


def _by_level(
    function: Callable[[Array], Array],
    ratios: np.ndarray,
    levels: np.ndarray,
    pole: int,
    tangent: float,
    unit: float,
) -> tuple[np.ndarray, ...]:
    distances = _knots(-_OCTAVES * pole, _OCTAVES) - (1 - pole)
    sides = [-distances] if pole else [-distances, distances]
    found = [np.interp(side, levels, ratios) for side in sides]
    rates = [_rates(heights, side) for heights, side in zip(found, sides, strict=True)]
    heights = np.concatenate(found)
    costs = _sample(function, np.append(heights, [1]))[0]
    return heights, np.concatenate(rates), (costs[:-1] - costs[-1] - tangent * (heights - 1)) / unit
