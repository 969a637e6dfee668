"""When each run first reaches an accuracy."""

import math
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxopt_rl.storage.results import TIME_UNIT

from .displays import display
from .selections import (
    RUNS,
    broken,
    complete,
    included,
    is_final,
    labels_of,
    played,
    require_scalar,
    time_units,
)
from .text import counted, not_run, printable

UNKNOWN = ("broken", "not run", "unfinished", "undefined")  # Why a stopping time is NaN.


def stopping_times(data: xr.Dataset, variable: str, below: float | Sequence[float]) -> xr.DataArray:
    """For each run, the first recorded episode at which a variable is at most `below`.

    Only records are seen, so a time is rounded up to the next one: sweep with `spacing="log"` for
    an even relative error. The variable may rise again afterwards.

    Args:
        data: the result of `rl.sweep` or `rl.best`, or a selection from it.
        variable: one number at each record, such as `error_bound` or `simple_regret`.
        below: an accuracy, in the variable's units, or a list of them.

    Returns:
        Episodes, or steps in a continuing MDP, on the `env`, `agent` and `seed` of `data`, and for
        a list on `below`. A time is infinite if the run reached the last record and never stopped,
        and so is any mean that includes it. It is NaN if it cannot be known. The coordinate
        `status` says which: "stopped", "never", or for a NaN "broken", "not run", "unfinished" or
        "undefined". A run that stopped before it broke or was interrupted keeps its time.

    Warns:
        UserWarning: if a time is NaN, because xarray's statistics skip those unless they are
            given `skipna=False`.

    Example:
        >>> times = rl.stopping_times(data, "regret", below=[1e6, -1])
        >>> times.dims
        ('env', 'agent', 'seed', 'below')
        >>> times.status[0, 0, 0].values.tolist()
        ['stopped', 'never']
    """
    whole, levels = with_curve(data, variable), accuracies(below)
    times, status = stops(whole, variable, levels)
    dims = (*RUNS, "below")
    coords = {name: x.variable for name, x in whole.coords.items() if set(x.dims) <= set(RUNS)}
    coords |= {"below": xr.Variable("below", levels), "status": xr.Variable(dims, status)}
    if notices := _unknown(whole, status):
        warnings.warn(
            f"Some stopping times of {printable(variable)} are NaN: {'; '.join(notices)}. "
            "xarray's statistics skip them unless given skipna=False.",
            stacklevel=2,
        )
    selected = [dim for dim in RUNS if dim not in data.dims]
    if np.ndim(below) == 0:
        selected.append("below")
    return xr.DataArray(times, coords, dims, name="stopping_time").squeeze(selected)


def with_curve(data: xr.Dataset, variable: str) -> xr.Dataset:
    """`complete`, for a variable that is one number at each record."""
    data = complete(data, variable)
    require_scalar(data, variable)
    if is_final(data, variable):
        raise ValueError(
            f"{variable} was taken once, after the last episode (final=), so it has no stopping "
            "time. A sweep's measure= records a curve."
        )
    return data


def accuracies(below: Any) -> np.ndarray:
    levels = np.atleast_1d(np.asarray(below, object))
    if not levels.size or not all(isinstance(x, Real) and math.isfinite(x) for x in levels):
        raise ValueError(f"below must be a finite number, or a list of them, not {below!r}.")
    return levels.astype(float)


def stops(data: xr.Dataset, variable: str, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The time and the status of each run of a complete Dataset, as [env, agent, seed, level]."""
    values, episodes, ends = data[variable].values, data.episode.values, played(data)
    # The status of a run that has not stopped. The first reason that applies is given.
    reasons = [broken(data), ends == 0, ends < episodes[-1], np.isnan(values[..., -1])]
    otherwise = np.select(reasons, UNKNOWN, "never")[..., None]
    # A Python float takes the records' precision, so that a stored 0.1 is at most 0.1.
    hits = (values <= level for level in levels.tolist())
    times = np.stack([np.where(x.any(-1), episodes[x.argmax(-1)], np.inf) for x in hits], -1)
    status = np.where(np.isfinite(times), "stopped", otherwise)
    return np.where(np.isin(status, UNKNOWN), np.nan, times), status


def stopping_table(data: xr.Dataset, variable: str, below: Any, count: int) -> pd.DataFrame:
    """A row for each cell and accuracy. Without `below`, each environment gets up to `count`.

    A row is over the runs that reached the last record, as in a summary: to count those that
    stopped before they were interrupted would favour the quick ones. If it has no statistics, its
    `remark` says why.
    """
    rows = []
    for i, (env, unit) in enumerate(zip(labels_of(data, "env"), time_units(data), strict=True)):
        in_env = data.isel(env=[i])
        levels = _spanning(in_env[variable].values, count) if below is None else accuracies(below)
        levels = np.unique(levels)[::-1]
        (times,), (status,) = stops(in_env, variable, levels)
        for j, (agent, present) in enumerate(
            zip(labels_of(in_env, "agent"), included(in_env, variable)[0], strict=True)
        ):
            for k, level in enumerate(levels):
                row = _row(times[j, present, k], status[j, present, k], variable)
                row["missing_seeds"] = int((~present).sum())
                if not present.any():
                    row["remark"] = not_run(played(in_env)[0, j].max(), unit)
                if TIME_UNIT in data.coords:
                    row[TIME_UNIT] = unit
                rows.append(
                    {"env": env, "agent": agent, "variable": variable, "below": level, **row}
                )
    return pd.DataFrame(rows)


def _row(times: np.ndarray, status: np.ndarray, variable: str) -> dict[str, Any]:
    unknown, shares = int(np.isnan(times).sum()), {"q05": 0.05, "median": 0.5, "q95": 0.95}
    row: dict[str, Any] = {"seeds": len(times), "never": int(np.isinf(times).sum())}
    row |= {"nan_seeds": unknown, **dict.fromkeys(shares, np.nan), "remark": ""}
    if (status == "undefined").all():
        return row | {"nan_seeds": 0, "remark": display(variable).absent}
    if unknown:
        return row | {"remark": f"NaN in {counted(unknown, 'seed')}"}
    # Each quantile is some run's time, since nothing lies between a number and infinity.
    return row | {name: np.quantile(times, q, method="inverted_cdf") for name, q in shares.items()}


def _spanning(values: np.ndarray, count: int) -> np.ndarray:
    """Accuracies over the range of the agents' median curves, from [1, agent, seed, episode]."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a cell that is NaN
        medians = np.nanmedian(values, 2)
    finite = medians[np.isfinite(medians)].astype(float)
    if (finite < 0).any():
        return _rounded_up(np.linspace(finite.min(), finite.max(), count))
    curves = [x[np.isfinite(x) & (x > 0)].astype(float) for x in medians[0]]
    if not (curves := [x for x in curves if x.size]):
        return np.ones(1)
    # One agent's values may be so far above the others' that no one would ask for that accuracy.
    start = np.quantile([x.max() for x in curves], 0.5, method="lower")
    return _rounded_up(np.geomspace(min(x.min() for x in curves), start, count))


def _rounded_up(levels: np.ndarray) -> np.ndarray:
    """To two digits. Rounding down would leave the finest accuracy out of every agent's reach."""
    unit = 10 ** (np.floor(np.log10(np.where(levels == 0, 1, abs(levels)))) - 1)
    return np.array([float(f"{level:.2g}") for level in np.ceil(levels / unit) * unit])


def _unknown(data: xr.Dataset, status: np.ndarray) -> list[str]:
    """For each agent and reason, how many runs lack a time."""
    counts = {why: (status == why).any(-1).sum((0, 2)) for why in UNKNOWN}
    return [
        f"{counted(int(runs[i]), 'run')} of {printable(label)} ({why})"
        for i, label in enumerate(labels_of(data, "agent"))
        for why, runs in counts.items()
        if runs[i]
    ]
