"""Checks of a saved MDP's arrays. Compiled code trusts every shape and index that passes here."""

from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.mdp import factors, parts
from jaxopt_rl.mdp.limits import MAX_HORIZON, check_size
from jaxopt_rl.mdp.outcomes import EXACT, name_row

Arrays = dict[str, Any]
_STAGED_RANKS = {"rewards": 3, "available": 3, "probabilities": 4, "factors": 4}
_SLACK = 10 * EXACT


def check(arrays: Arrays) -> None:
    horizon = checks.integer("horizon", _table(arrays, "horizon", (), "iu").item(), 1, MAX_HORIZON)
    rewards = _table(arrays, "rewards", (None, None), horizon=horizon)
    num_states, num_actions = rewards.shape[-2:]
    check_size("Planning in this MDP", horizon, num_states, num_actions)
    mask = _table(arrays, "available", (num_states, num_actions), "b", horizon)
    parts.mask(mask, horizon, num_states, num_actions)
    _table(arrays, "initial", (num_states,))
    _check_distributions(arrays, "initial")
    _check_rewards(arrays)
    if "factors" in arrays:
        _check_factors(arrays, horizon, num_states, num_actions)
    if "factors" not in arrays or {"mixing", "probabilities"} & set(arrays):
        _check_lists(arrays, horizon, num_states, num_actions)
    if "features" in arrays:
        parts.feature_table(arrays["features"], num_states, num_actions)
    if "observations" in arrays:
        parts.observation_table(arrays["observations"], num_states)
    for key, count in ("state_names", num_states), ("action_names", num_actions):
        if key in arrays:
            parts.labels(key, list(_table(arrays, key, (count,), "U")), count)


def new_horizon(arrays: Arrays, horizon: Any) -> int:
    """Another horizon for checked arrays, if none of them depends on the stage."""
    horizon = checks.integer("horizon", horizon, 1, MAX_HORIZON)
    staged = any(np.ndim(arrays.get(key, 0)) == rank for key, rank in _STAGED_RANKS.items())
    if staged and horizon != arrays["horizon"]:
        raise ValueError(f"The MDP has {arrays['horizon']} stages, but the horizon is {horizon}.")
    check_size("Planning in this MDP", horizon, *arrays["rewards"].shape[-2:])
    return horizon


def _table(
    arrays: Arrays, key: str, shape: tuple[int | None, ...], kinds: str = "f", horizon: int = 0
) -> np.ndarray:
    """An array of this shape (None is any size), with a leading `horizon` if that is given."""
    if key not in arrays:
        raise ValueError(f"The array {key} is missing.")
    table = arrays[key]
    wanted = (horizon, *shape) if horizon and table.ndim > len(shape) else shape
    if not (
        table.size
        and table.ndim == len(wanted)
        and all(size in (None, found) for size, found in zip(wanted, table.shape, strict=True))
    ):
        expected = str(wanted).replace("None", "any")
        raise ValueError(f"{key} has shape {table.shape}; expected {expected}.")
    if table.dtype.kind not in kinds:
        raise ValueError(f"{key} cannot have the type {table.dtype}.")
    return checks.numbers(key, table) if kinds == "f" else table


def _check_distributions(arrays: Arrays, key: str) -> None:
    mass = arrays[key]
    sums = np.cumsum(mass, axis=-1, dtype=np.float64)
    wrong = (mass.min(axis=-1) < 0) | (np.abs(sums[..., -1] - 1) > _SLACK)
    if wrong.any():
        place = f" in {name_row(*np.argwhere(wrong)[0])}" if wrong.ndim else ""
        raise ValueError(f"{key} is not a distribution{place}.")
    _check_close(f"{key}_cdf", _table(arrays, f"{key}_cdf", mass.shape), sums, key)


def _check_close(key: str, table: np.ndarray, expected: np.ndarray, source: str) -> None:
    if np.abs(table - expected).max() > _SLACK * max(np.abs(expected).max(), 1):
        raise ValueError(f"{key} does not agree with {source}.")


def _check_rewards(arrays: Arrays) -> None:
    span = tuple(_table(arrays, "reward_range", (2,)).tolist())
    paid, allowed = np.broadcast_arrays(arrays["rewards"], arrays["available"])
    parts.bounds(span, paid[allowed].min(), paid[allowed].max())
    checks.number("reward_std", _table(arrays, "reward_std", ()).item(), 0)
    if "reward_noise" in arrays:
        noise = _table(arrays, "reward_noise", (), "U").item()
        checks.choice("reward_noise", noise, ("bernoulli", "gaussian"))


def _check_lists(arrays: Arrays, horizon: int, num_states: int, num_actions: int) -> None:
    width = None if "successors" in arrays else num_states
    mass = _table(arrays, "probabilities", (num_states, num_actions, width), horizon=horizon)
    _check_distributions(arrays, "probabilities")
    if "successors" in arrays:
        states = _table(arrays, "successors", mass.shape, "iu")
        ordered = (states[..., 1:] > states[..., :-1]).all()
        if not ordered or states.min() < 0 or states.max() >= num_states:
            raise ValueError(f"successors must increase along each row, in 0..{num_states - 1}.")
    if "factors" in arrays:
        checks.number("mixing", _table(arrays, "mixing", ()).item(), 0, 1)
    elif "successor_rewards" in arrays:
        _check_payoffs(arrays, mass)


def _check_payoffs(arrays: Arrays, mass: np.ndarray) -> None:
    payoffs = _table(arrays, "successor_rewards", mass.shape)
    allowed, span = arrays["available"], tuple(arrays["reward_range"].tolist())
    paid, possible = np.broadcast_arrays(payoffs, (mass > 0) & allowed[..., None])
    parts.bounds(span, paid[possible].min(), paid[possible].max())
    # Large rewards may cancel in a mean, so rounding is measured against the range.
    unit = max(map(abs, span))
    means = (mass * payoffs).sum(axis=-1) * allowed / unit
    _check_close("rewards", arrays["rewards"] * allowed / unit, means, "successor_rewards")


def _check_factors(arrays: Arrays, horizon: int, num_states: int, num_actions: int) -> None:
    left = _table(arrays, "factor_features", (num_states, None, None))
    right = _table(arrays, "factors", (None, left.shape[-1], num_states), horizon=horizon)
    if {left.shape[1], right.shape[-3], 1} != {num_actions, 1}:
        raise ValueError(
            f"factor_features {left.shape} and factors {right.shape} do not fit "
            f"{num_actions} actions."
        )
    edges = _table(arrays, "factors_cdf", right.shape)
    _check_close("factors_cdf", edges, right.cumsum(axis=-1), "factors")
    factors.check_rows(left, right)
