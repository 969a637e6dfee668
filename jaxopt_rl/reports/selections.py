"""One shape for a sweep's Dataset and for any selection that a user makes from it."""

import numpy as np
import xarray as xr

from .text import suggestion

DIMS = ("env", "agent", "seed", "episode")


def complete(data: xr.Dataset, variable: str = "regret") -> xr.Dataset:
    """What was recorded of the runs, on all of `DIMS` in order, with episodes increasing.

    A selection such as `data.sel(env="river")` drops a dimension; it returns with length one.
    Where a run's regret is NaN the agent was broken, so its other variables become NaN too.
    """
    _check(data, variable)
    data = data[recorded(data)]
    for dim in DIMS:
        if dim not in data.dims:
            data = _restore(data, dim)
    if not data.indexes["episode"].is_monotonic_increasing:
        data = data.sortby("episode")
    data = data.transpose(*DIMS, ...)
    if "regret" in data and not np.isfinite(final(data)).all():
        sound = np.isfinite(data.regret)
        data = data.assign({name: data[name].where(sound) for name in data if name != "regret"})
    return data


def recorded(data: xr.Dataset) -> list[str]:
    """The variables that have a value, or an array, for each run and record."""
    dims = set(DIMS) & set(data.dims)
    return [
        str(name)
        for name, values in data.data_vars.items()
        if dims <= set(values.dims) and values.dtype.kind in "biuf" and name != "optimal_value"
    ]


def _check(data: xr.Dataset, variable: str) -> None:
    if not isinstance(data, xr.Dataset):
        raise ValueError(
            "Expected the Dataset from rl.sweep or rl.load_results, or a selection such as "
            f"data.sel(env=...), not a {type(data).__name__}."
        )
    if variable not in recorded(data):
        raise ValueError(
            f"This Dataset has no {variable!r} for each run and episode. "
            f"{suggestion(variable, recorded(data))} "
            "A sweep records more than regret with diagnostics=True or a measure."
        )
    for dim in DIMS:
        if dim not in data[variable].coords:
            raise ValueError(
                f"{variable} has no '{dim}' coordinate. Select with .sel or .isel, without "
                "drop=True, and do not average: the intervals need every seed."
            )
    for name, size in data[variable].sizes.items():
        if size == 0:
            raise ValueError(f"This selection is empty: it has no {name}.")
    if "regret" in data:
        require_scalar(data, "regret")


def _restore(data: xr.Dataset, dim: str) -> xr.Dataset:
    own = {
        name: coordinate.variable.set_dims((dim, *coordinate.dims))
        for name, coordinate in data.coords.items()
        if str(name).startswith(f"{dim}_")
    }
    return data.expand_dims(dim).assign_coords(own)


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
    return data[variable].isel(episode=-1).values


def broken(data: xr.Dataset) -> np.ndarray:
    """The runs whose regret ended NaN or infinite, as [env, agent, seed]."""
    if "regret" not in data:
        return np.zeros([data.sizes[dim] for dim in DIMS[:3]], bool)
    return ~np.isfinite(final(data))


def labels_of(data: xr.Dataset, dim: str) -> list[str]:
    return [str(label) for label in data[dim].values]


def has_bound(data: xr.Dataset) -> bool:
    return "widths" in data and "martingale" in data
