"""When each run first reaches an accuracy."""

import math
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxopt_rl.storage.results import VALUES

from .selection import RUNS, Selection, Status
from .summary import notes
from .text import counted, printable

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
    runs, levels = with_curve(data, variable), accuracies(below)
    found = [_stops(runs, variable, env, levels) for env in range(len(runs.envs))]
    times, status = map(np.stack, zip(*found, strict=True))
    dims, kept = (*RUNS, "below"), runs.data.drop_vars(VALUES, errors="ignore").coords
    coords = {name: x.variable for name, x in kept.items() if set(x.dims) <= set(RUNS)}
    coords |= {"below": xr.Variable("below", levels), "status": xr.Variable(dims, status)}
    counts = {why: int((status == why).any(-1).sum()) for why in UNKNOWN}
    if causes := ", ".join(f"{counted(n, 'run')} {why}" for why, n in counts.items() if n):
        warnings.warn(
            f"Some stopping times of {printable(variable)} are NaN ({causes}): see their `status`. "
            "xarray's statistics skip them unless given skipna=False.",
            stacklevel=2,
        )
    selected = [dim for dim in RUNS if dim not in data.dims]
    if np.ndim(below) == 0:
        selected.append("below")
    return xr.DataArray(times, coords, dims, name="stopping_time").squeeze(selected)


def with_curve(data: xr.Dataset, variable: str) -> Selection:
    """The selection, for a variable that is one number at each record."""
    runs = Selection(data, variable)
    runs.require_scalar(variable)
    runs.require_curve(variable)
    return runs


def accuracies(below: Any) -> np.ndarray:
    levels = np.atleast_1d(np.asarray(below, object))
    if not levels.size or not all(isinstance(x, Real) and math.isfinite(x) for x in levels):
        raise ValueError(f"below must be a finite number, or a list of them, not {below!r}.")
    return levels.astype(float)


def _stops(
    runs: Selection, variable: str, env: int, levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The time and the status of each run in one environment, as [agent, seed, level]."""
    values = np.array([cell.curves[..., 0] for cell in runs.cells(variable, env)])
    episodes, ends = runs.episodes, runs.played[env]
    # The status of a run that has not stopped. The first reason that applies is given.
    reasons = [runs.broken[env], ends == 0, ends < episodes[-1], np.isnan(values[..., -1])]
    otherwise = np.select(reasons, UNKNOWN, "never")[..., None]
    # A Python float takes the records' precision, so that a stored 0.1 is at most 0.1.
    hits = (values <= level for level in levels.tolist())
    times = np.stack([np.where(x.any(-1), episodes[x.argmax(-1)], np.inf) for x in hits], -1)
    status = np.where(np.isfinite(times), "stopped", otherwise)
    return np.where(np.isin(status, UNKNOWN), np.nan, times), status


def stopping_table(runs: Selection, variable: str, below: Any, count: int) -> pd.DataFrame:
    """A row for each cell and accuracy. Without `below`, each environment gets up to `count`.

    A row is over the runs that reached the last record, as in a summary: to count those that
    stopped before they were interrupted would favour the quick ones. If it has no statistics, its
    `remark` says why.
    """
    rows, described = [], notes(runs)
    for env in range(len(runs.envs)):
        cells = runs.cells(variable, env)
        curves = [cell.curves[..., 0] for cell in cells]
        levels = np.unique(_spanning(curves, count) if below is None else accuracies(below))[::-1]
        times = _stops(runs, variable, env, levels)[0]
        for agent, k in np.ndindex(len(cells), len(levels)):
            row = {"env": runs.envs[env], "agent": runs.agents[agent], "variable": variable}
            row |= _row(levels[k], times[agent, cells[agent].present, k], cells[agent].status)
            rows.append(row | {name: column[env, agent] for name, column in described.items()})
    return pd.DataFrame(rows)


def _row(level: float, times: np.ndarray, status: Status) -> dict[str, Any]:
    # A run that broke after it had stopped keeps its time.
    if not status.absent:
        status = status._replace(nan_seeds=int(np.isnan(times).sum()))
    row: dict[str, Any] = {"below": level, "seeds": len(times), "never": np.isinf(times).sum()}
    row["nan_seeds"] = status.nan_seeds
    for name, share in {"q05": 0.05, "median": 0.5, "q95": 0.95}.items():
        # Each quantile is some run's time, since nothing lies between a number and infinity.
        row[name] = np.nan if status.gap else np.quantile(times, share, method="inverted_cdf")
    return row | {"remark": status.gap, "missing_seeds": status.swept - status.seeds}


def _spanning(values: list[np.ndarray], count: int) -> np.ndarray:
    """Accuracies over the range of the agents' median curves, from each one's [seed, episode]."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a cell that is NaN
        medians = np.nanmedian(values, 1)
    finite = medians[np.isfinite(medians)].astype(float)
    if (finite < 0).any():
        return _rounded_up(np.linspace(finite.min(), finite.max(), count))
    curves = [x[np.isfinite(x) & (x > 0)].astype(float) for x in medians]
    if not (curves := [x for x in curves if x.size]):
        return np.ones(1)
    # One agent's values may be so far above the others' that no one would ask for that accuracy.
    start = np.quantile([x.max() for x in curves], 0.5, method="lower")
    return _rounded_up(np.geomspace(min(x.min() for x in curves), start, count))


def _rounded_up(levels: np.ndarray) -> np.ndarray:
    """To two digits. Rounding down would leave the finest accuracy out of every agent's reach."""
    unit = 10 ** (np.floor(np.log10(np.where(levels == 0, 1, abs(levels)))) - 1)
    return np.array([float(f"{level:.2g}") for level in np.ceil(levels / unit) * unit])
