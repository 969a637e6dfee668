"""Means over seeds with their intervals, quantiles, and the growth exponent of a curve.

Seeds are on the first axis. One NaN or infinity makes the result NaN, and no seed is dropped.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from .selection import among
from .text import counted

Band = Literal["mean", "quantiles"] | None
_LEVELS = {"q05": 0.05, "q25": 0.25, "median": 0.5, "q75": 0.75, "q95": 0.95}
_BLOCK = 2**18  # Entries widened to float64 at a time, so that a large sweep is never copied.


class MeanInterval(NamedTuple):
    mean: np.ndarray
    margin: np.ndarray  # Half the width of the 95% t interval; NaN with one seed.


class Spread(NamedTuple):
    """A line and its band. `low` and `high` are NaN where there is no band."""

    center: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate(samples: np.ndarray) -> MeanInterval:
    columns = samples.reshape(len(samples), -1)
    step = max(8, _BLOCK // len(samples))  # Fewer columns would waste most of each cache line.
    blocks = (columns[:, start : start + step] for start in range(0, columns.shape[1], step))
    with np.errstate(invalid="ignore"):
        # Measuring from one seed gives constant data a margin of exactly zero.
        offsets = (np.subtract(block, block[0], dtype=np.float64, order="F") for block in blocks)
        errors = np.concatenate([pd.DataFrame(x, copy=False).sem(skipna=False) for x in offsets])
    # The t quantile, without the slow import of scipy.stats.
    margin = special.stdtrit(len(samples) - 1, 0.975) * errors
    return MeanInterval(average(samples), margin.reshape(samples.shape[1:]))


def average(samples: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return _finite(samples.mean(0, dtype=np.float64))


def quantiles(samples: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(_LEVELS, np.quantile(_finite(samples), list(_LEVELS.values()), 0), strict=True))


def tail(samples: np.ndarray, share: float, *, low: bool) -> tuple[np.ndarray, int]:
    """The mean of the highest, or lowest, `share` of the seeds, and their number, rounded up."""
    count = max(1, math.ceil(round(share * len(samples), 6)))  # 0.07 * 100 is just above 7.
    ordered = np.sort(_finite(samples), 0)
    mean = (ordered[:count] if low else ordered[-count:]).mean(0)
    return np.where(np.isnan(ordered[-1]), np.nan, mean), count


def _finite(samples: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(samples), np.nan, samples).astype(np.float64, copy=False)


def spread(samples: np.ndarray, band: Band) -> Spread:
    if band == "quantiles" and len(samples) > 1:
        levels = quantiles(samples)
        return Spread(levels["median"], levels["q05"], levels["q95"])
    mean, margin = estimate(samples)
    margin = margin if band else np.full_like(mean, np.nan)
    return Spread(mean, mean - margin, mean + margin)


def ragged_spread(samples: np.ndarray, present: np.ndarray, band: Band) -> Spread:
    """`spread` of each column of [seed, column], over the seeds that are `present` in it."""
    changes = np.flatnonzero((present[:, 1:] != present[:, :-1]).any(0)) + 1
    blocks = zip(np.split(samples, changes, 1), np.split(present, changes, 1), strict=True)
    parts = [spread(among(block, seeds[:, 0]), band) for block, seeds in blocks]
    return Spread(*np.concatenate(parts, 1))


def describe_seeds(present: np.ndarray) -> str:
    """How many seeds the cells have, given the runs that count as [..., seed]."""
    counts = present.sum(-1)
    uneven = ((counts > 0) & (counts < present.shape[-1])).any()
    seeds = counted(present.shape[-1], "seed")
    return f"up to {seeds}" if uneven else seeds


def describe_band(band: Band, present: np.ndarray) -> str:
    """What `spread` shows of the runs that are `present`, in words. It refuses any other band."""
    if band not in ("mean", "quantiles", None):
        raise ValueError(f"band={band!r} is not known. Choose from: 'mean', 'quantiles', None.")
    if present.shape[-1] == 1:
        return "one seed, so no interval"
    if band == "quantiles":
        return f"median of {describe_seeds(present)}, 5-95% quantiles"
    return f"mean of {describe_seeds(present)}{', 95% interval' if band else ''}"


def leader(losses: np.ndarray) -> int:
    """The first lowest row of [rival, criterion], in which a later criterion only breaks ties.

    A row that holds a NaN is chosen only if there is nothing else.
    """
    return int(np.lexsort([*losses.T[::-1], np.isnan(losses).any(1)])[0])


def growth_exponent(episodes: np.ndarray, regret: np.ndarray) -> float:
    """The least-squares b in mean regret = a * episode^b, over the second half of the episodes.

    `regret` is [seed, episode]. The first half is left out because regret is linear until an
    agent has learnt something. NaN if there is one record, or if the mean is not positive.
    """
    start = max(episodes[-1] / 2, episodes[0])
    first = np.searchsorted(episodes, start, side="right") - 1
    mean = average(regret[:, first:])
    if len(mean) < 2 or not (mean > 0).all() or not episodes[first]:
        return np.nan
    # Resampling evenly in log episode makes the fit independent of how records are spaced.
    x = np.linspace(np.log(start), np.log(episodes[-1]), 64)
    y = np.interp(x, np.log(episodes[first:]), np.log(mean / mean[0]))
    return float(np.polyfit(x - x[0], y, 1)[0])
