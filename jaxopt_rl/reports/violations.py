"""Regret under a constraint: it may be negative, and it means little without the violation."""

import numpy as np
import xarray as xr

from .displays import VIOLATION, display
from .estimates import MeanInterval, among, estimate
from .selections import array_axes, final, included, is_final, recorded


def constrained(data: xr.Dataset) -> np.ndarray:
    """For each environment of a complete Dataset, whether any run has recorded a violation."""
    if VIOLATION not in recorded(data) or array_axes(data, VIOLATION) or is_final(data, VIOLATION):
        return np.zeros(data.sizes["env"], bool)
    return ~np.isnan(data[VIOLATION].values).all((1, 2, 3))


def signed(data: xr.Dataset, variable: str) -> np.ndarray:
    """For each environment, whether the variable's negative values are results to be drawn."""
    return constrained(data) & display(variable).signed


def mean_violations(data: xr.Dataset) -> MeanInterval:
    """At the last record, as [env, agent]. They are NaN where there is no constraint."""
    values, present = final(data, VIOLATION), included(data)
    cells = [estimate(among(values[cell], present[cell])) for cell in np.ndindex(values.shape[:2])]
    return MeanInterval(*np.transpose(cells).reshape(2, *values.shape[:2]))


def violating_seeds(data: xr.Dataset) -> np.ndarray:
    """How many runs have violated the constraint by the last record, as [env, agent]."""
    return ((final(data, VIOLATION) > 0) & included(data)).sum(-1)
