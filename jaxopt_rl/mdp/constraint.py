"""Checks of a constraint: its costs, and that some policy meets its limit."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.dynamics import Factored, Sparse

_CLOSEST = 2**17  # roundings of their offset that the costs must span: 1/64 of it in float32


def constraint_tables(costs: Any, limit: Any, shape: tuple[int, int, int]) -> tuple[Array, Array]:
    """The costs and the limit as they are stored. `shape` is (H, S, A)."""
    if costs is None or limit is None:
        raise ValueError("A constraint needs both its costs and its limit.")
    table = checks.numbers("costs", costs)
    if table.shape not in (shape[1:], shape):
        raise ValueError(
            f"costs has shape {table.shape}; expected [S, A] = {shape[1:]} or [H, S, A] = {shape}."
        )
    limit = checks.numbers("limit", checks.number("limit", limit))
    if limit.ndim:
        raise ValueError(f"limit must be one number, not an array of shape {limit.shape}.")
    return jnp.asarray(table, float), jnp.asarray(limit, float)


def check_limit(
    dynamics: Sparse | Factored,
    initial: Array,
    available: Array,
    horizon: int,
    costs: Array,
    limit: Array,
) -> None:
    """Refuse a limit that no policy meets, unless something is traced."""
    if checks.traced(dynamics, initial, available, costs, limit):
        return
    with jax.enable_x64(True):
        least = float(_least_cost(dynamics, initial, available, costs, np.arange(horizon)))
    # The tables were rounded, so a limit of exactly the least cost may fall just short of it.
    eps, table = float(jnp.finfo(costs.dtype).eps), np.asarray(costs, float)
    table, playable = np.broadcast_arrays(table, available)
    used = table[playable]
    cancelled = np.finfo(float).eps * horizon * np.abs(used).max()
    if least - float(limit) > 8 * (eps * abs(least) + cancelled):
        raise ValueError(
            f"No policy meets the limit {float(limit):.7g}: the least expected cost that one can "
            f"have is {least:.7g}."
        )
    offset = np.clip(0, used.min(), used.max())
    if 0 < np.ptp(used) < _CLOSEST * eps * abs(offset):
        warnings.warn(
            f"Costs from {used.min():.7g} to {used.max():.7g} are too close for their size, so "
            f"rounding blurs values and violations. Subtract {offset:.7g} from the costs, and "
            f"{horizon} times that from the limit.",
            stacklevel=2,
        )


@jax.jit
def _least_cost(
    dynamics: Sparse | Factored, initial: Array, available: Array, costs: Array, stages: Array
) -> Array:
    def stage(ahead: Array, index: Array) -> tuple[Array, None]:
        changes = at_stage(costs, index, 2) + dynamics.drift(ahead, index)
        return ahead + jnp.where(at_stage(available, index, 2), changes, jnp.inf).min(-1), None

    least, _ = lax.scan(stage, jnp.zeros(len(initial)), stages, reverse=True)
    return (initial * least).sum() / initial.astype(float).sum()
