"""One shape for a sweep's Dataset and for any selection that a user makes from it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxopt_rl.storage.results import DIMS, PLAYED, TIME_UNIT, VALUES

from .text import suggestion

CELLS, RUNS = DIMS[:2], DIMS[:3]


def complete(data: xr.Dataset, variable: str = "regret") -> xr.Dataset:
    """What was recorded of the runs, on all of `DIMS` in order, with episodes increasing.

    A selection such as `data.sel(env="river")` drops a dimension; it returns with length one.
    Variables from `final=` stay without `episode`. Where a run's regret is NaN the agent was
    broken, so its other variables become NaN too.
    """
    _check(data, variable)
    data = data[recorded(data)].assign_coords(episode=_episodes(data))
    finals = [name for name in recorded(data) if is_final(data, name)]
    for dim in DIMS:
        if dim not in data.dims:
            data = _restore(data, dim)
    data = data.assign(
        {name: data[name].isel(episode=0, drop=True, missing_dims="ignore") for name in finals}
    )
    if not data.indexes["episode"].is_monotonic_increasing:
        data = data.sortby("episode")
    data = data.transpose(*DIMS, ...)
    if (failed := broken(data)).any():
        sound, sound_runs = np.isfinite(data.regret), xr.DataArray(~failed, dims=RUNS)
        others = [name for name in data if name != "regret"]
        data = data.assign({x: data[x].where(sound_runs if x in finals else sound) for x in others})
    return data


def recorded(data: xr.Dataset) -> list[str]:
    """The variables that have a value, or an array, for each run."""
    dims = set(RUNS) & set(data.dims)
    return [
        str(name)
        for name, values in data.data_vars.items()
        if dims <= set(values.dims) and values.dtype.kind in "biuf" and name not in VALUES
    ]


def is_final(data: xr.Dataset, variable: str) -> bool:
    """Whether a variable was taken once, after the sweep's last episode."""
    values = data[variable]
    # Once one episode is selected, only the attribute tells it from the other variables.
    return "episode" not in values.dims and ("episode" in data.dims or "final" in values.attrs)


def _episodes(data: xr.Dataset) -> xr.Variable:
    """A selection of variables from `final=` alone has lost the coordinate."""
    if "episode" in data.coords:
        return data.episode.variable
    return xr.Variable("episode", [data.attrs["num_episodes"]])


def _check(data: xr.Dataset, variable: str) -> None:
    if not isinstance(data, xr.Dataset):
        raise ValueError(
            "Expected the Dataset from rl.sweep or rl.load_results, or a selection such as "
            f"data.sel(env=...), not a {type(data).__name__}."
        )
    if variable not in recorded(data):
        raise ValueError(
            f"This Dataset has no {variable!r} for each run. "
            f"{suggestion(variable, recorded(data))} "
            "A sweep records more than regret with diagnostics=True or a measure."
        )
    dated = is_final(data, variable) and ("episode" in data.coords or "num_episodes" in data.attrs)
    for dim in RUNS if dated else DIMS:
        if dim not in data[variable].coords:
            raise ValueError(
                f"{variable} has no '{dim}' coordinate. Select with .sel or .isel, without "
                "drop=True, and do not average: the intervals need every seed."
            )
    for name, size in {**data[variable].sizes, "episode": _episodes(data).size}.items():
        if size == 0:
            raise ValueError(f"This selection is empty: it has no {name}.")
    if "regret" in data:
        require_scalar(data, "regret")


def _restore(data: xr.Dataset, dim: str) -> xr.Dataset:
    settings = {
        name: coordinate.variable.set_dims((dim, *coordinate.dims))
        for name, coordinate in data.coords.items()
        if str(name).startswith(f"{dim}_")
    }
    return data.expand_dims(dim).assign_coords(settings)


def array_axes(data: xr.Dataset, variable: str) -> list[str]:
    """The axes of a measure that returns an array."""
    return [str(dim) for dim in data[variable].dims if dim not in DIMS]


def require_scalar(data: xr.Dataset, variable: str) -> None:
    if axes := array_axes(data, variable):
        raise ValueError(
            f"{variable} has the extra dimension '{axes[0]}'. Select one entry of it, as in "
            f"data.isel({axes[0]}=0), or reduce it, as in data.max('{axes[0]}', keep_attrs=True)."
        )


def final(data: xr.Dataset, variable: str = "regret") -> np.ndarray:
    """The last record, as [env, agent, seed, ...]."""
    return data[variable].isel(episode=-1, missing_dims="ignore").values


def last_episode(data: xr.Dataset, variable: str = "regret") -> int:
    """When `final(data, variable)` was taken. No selection of episodes moves one from `final=`."""
    last = int(data.episode[-1])
    return int(data.attrs.get("num_episodes", last)) if is_final(data, variable) else last


def played(data: xr.Dataset) -> np.ndarray:
    """How many episodes each run has played, as [env, agent, seed]. Infinite if all are done."""
    return coordinate_on(data, PLAYED, RUNS, np.inf)


def time_units(data: xr.Dataset) -> list[str]:
    """For each environment, what the axis `episode` counts: "episode" or "step"."""
    return list(map(time_unit, coordinate_on(data, TIME_UNIT, ["env"], None)))


def time_unit(recorded: Any) -> str:
    """Datasets and summaries without a continuing MDP record none, and joining them leaves NaN."""
    return recorded if isinstance(recorded, str) else "episode"


def broken(data: xr.Dataset) -> np.ndarray:
    """The runs whose regret is NaN or infinite at the last record that they reached."""
    if "regret" not in data:
        return np.zeros([data.sizes[dim] for dim in RUNS], bool)
    reached = np.searchsorted(data.episode.values, played(data), side="right") - 1
    regret = np.take_along_axis(data.regret.values, reached[..., None], -1)[..., 0]
    return (reached >= 0) & ~np.isfinite(regret)


def extent(data: xr.Dataset) -> np.ndarray:
    """The episode up to which each run counts. A broken run is never dropped for ending early."""
    return np.where(broken(data), np.inf, played(data))


def included(data: xr.Dataset, variable: str = "regret") -> np.ndarray:
    """The runs that count in `final(data, variable)`, as [env, agent, seed]."""
    return extent(data) >= last_episode(data, variable)


def coordinate_on(data: xr.Dataset, name: str, dims: Sequence[str], default: Any) -> np.ndarray:
    """An optional coordinate, on all of `dims`. A user's measure of that name is not one."""
    values = data.coords[name].variable if name in data.coords else xr.Variable((), default)
    return values.set_dims({dim: data.sizes[dim] for dim in dims}).values


def labels_of(data: xr.Dataset, dim: str) -> list[str]:
    return [str(label) for label in data[dim].values]


def has_bound(data: xr.Dataset) -> bool:
    return "widths" in data and "martingale" in data
