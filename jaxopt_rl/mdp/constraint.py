"""Checks of a constraint: its costs, and that some policy meets its limit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.dynamics import Factored, Sparse
from jaxopt_rl.mdp.limits import MAX_STEPS
from jaxopt_rl.mdp.validation import check_precision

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


def check_costs(costs: Any, horizon: int, used: Any = True) -> None:
    """Refuse costs that float32 cannot hold, among the `used` rows."""
    if checks.traced(costs, used):
        return
    table = checks.numbers("costs", costs)
    table, playable = np.broadcast_arrays(table, used)
    table, floats = table[playable != 0], np.finfo(jnp.result_type(float))
    low, high = (table.min(), table.max()) if table.size else (0, 0)
    size, offset = max(-low, high), np.clip(0, low, high)
    if size > float(floats.max) / MAX_STEPS or 0 < size < float(floats.tiny / floats.eps):
        raise ValueError(
            f"Costs from {low:.7g} to {high:.7g} are too {'large' if size > 1 else 'small'} to sum "
            f"in {floats.dtype}. Give the costs and the limit in another unit."
        )
    if 0 < high - low < _CLOSEST * floats.eps * abs(offset) and high - low > 1e-12 * size:
        raise ValueError(
            f"Costs from {low:.12g} to {high:.12g} are too close for their size: {floats.dtype} "
            f"would blur values and violations. Subtract {offset:.12g} from the costs, and "
            f"{horizon} times that from the limit, or set JAX_ENABLE_X64=1."
        )
    check_precision(table, "cost")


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


@jax.jit
def _least_cost(
    dynamics: Sparse | Factored, initial: Array, available: Array, costs: Array, stages: Array
) -> Array:
    def stage(ahead: Array, index: Array) -> tuple[Array, None]:
        changes = at_stage(costs, index, 2) + dynamics.drift(ahead, index)
        return ahead + jnp.where(at_stage(available, index, 2), changes, jnp.inf).min(-1), None

    least, _ = lax.scan(stage, jnp.zeros(len(initial)), stages, reverse=True)
    return (initial * least).sum() / initial.astype(float).sum()
