"""Our own .npz format, which keeps any MDP bit for bit. docs/formats.md lists its arrays.

Cumulative tables are stored, because they were summed before rounding: rebuilding them from the
rounded probabilities would change some draws. Compiled code trusts every shape and index that
passes the checks here.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files import labels
from jaxopt_rl.files.containers import Variables
from jaxopt_rl.files.options import FLAGS, NO_HORIZON, LoadOptions
from jaxopt_rl.files.source import with_setting
from jaxopt_rl.mdp import validation
from jaxopt_rl.mdp.build import factors
from jaxopt_rl.mdp.build.outcomes import EXACT, name_row
from jaxopt_rl.mdp.detours import SPARE, Detours
from jaxopt_rl.mdp.dynamics import Factored, Sparse, at_rest
from jaxopt_rl.mdp.limits import check_horizon, check_size
from jaxopt_rl.mdp.model import MDP

MARKER = "jaxopt_rl_format"
VERSION = 3
_SLACK = 10 * EXACT

# Keys in the file, and the fields that they hold. The keys are a promise; the fields are not.
_SPARSE = {
    "successors": "successors",
    "probabilities": "probabilities",
    "probabilities_cdf": "edges",
    "successor_rewards": "payoffs",
}
_FACTORED = {"factor_features": "features", "factors": "factors", "factors_cdf": "edges"}
_TABLES = {
    "rewards": "rewards",
    "initial": "initial",
    "initial_cdf": "initial_edges",
    "available": "available",
    "reward_range": "reward_range",
    "reward_std": "reward_std",
    "features": "features",
    "observations": "observations",
    "basis": "basis",
    "terminal": "ends",
}
_DETOURS = {
    "detour_states": "states",
    "detour_rewards": "rewards",
    "other_rewards": "others",
    "terminal_rewards": "terminal_rewards",
}
_CONSTRAINT = {"costs": "costs", "limit": "limit"}
_SETTINGS = {key: key for key in ("horizon", "reward_noise", "state_names", "action_names")}


def write(path: Path, mdp: MDP) -> None:
    setting = {"continuing": True} if mdp.is_continuing else _keys(mdp, _CONSTRAINT)
    stored = {MARKER: VERSION, **_keys(mdp, _TABLES | _SETTINGS), **setting}
    stored |= _keys(mdp.detours or Detours(), _DETOURS)
    dynamics: Any = mdp.dynamics
    if isinstance(dynamics, Factored):
        stored |= _keys(dynamics, _FACTORED)
        if dynamics.other is not None:
            stored["mixing"] = jnp.asarray(dynamics.mixing, float)
        dynamics = dynamics.other
    if dynamics is not None:
        stored |= _keys(dynamics, _SPARSE)
    arrays: dict[str, Any] = {key: np.asarray(value) for key, value in stored.items()}
    # An MDP edited with `replace` may be inconsistent; say so now, not when it is loaded.
    _check_shapes(arrays, mdp.horizon)
    _check_entries(arrays.__getitem__, set(arrays), mdp.horizon)
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def _keys(source: Any, fields: dict[str, str]) -> dict[str, Any]:
    values = {key: getattr(source, field) for key, field in fields.items()}
    return {key: value for key, value in values.items() if value is not None}


def read(variables: Variables, options: LoadOptions) -> MDP:
    """Every shape is judged from the headers, before any table is unpacked."""
    taken = "horizon", "initial", "terminal", "limit", "continuing"
    options.refuse("a file from save_mdp", *(name for name in FLAGS if name not in taken))
    load = functools.cache(lambda key: variables[key].read())
    _check_shape(variables, MARKER, (), "biufU")
    _check_version(load(MARKER).item())
    _check_shape(variables, "horizon", (), "iu")
    horizon = check_horizon(load("horizon").item())
    _check_shapes(variables, horizon)
    if "continuing" in variables and load("continuing"):
        if options.horizon is not None:
            raise ValueError(NO_HORIZON)
        if options.continuing is not None and not options.continuing:
            raise ValueError("The file holds a continuing MDP, which has no episodes to return to.")
        options = dataclasses.replace(options, continuing=True)
    keys = {*_SPARSE, *_FACTORED, *_TABLES, *_DETOURS, *_SETTINGS, "mixing"} & set(variables)
    states, actions = _check_entries(load, keys, horizon)
    arrays = {key: load(key) for key in keys}
    detours = {field: arrays[key] for key, field in _DETOURS.items() if key in arrays}
    mdp = MDP(
        dynamics=_dynamics(arrays),
        **_fields(arrays, _TABLES),
        detours=Detours(**detours).stored() if detours else None,
        horizon=horizon,
        reward_noise=str(arrays["reward_noise"]) if "reward_noise" in arrays else None,
        state_names=states,
        action_names=actions,
    )
    if "costs" in variables:  # as they were stored, even if they would not be accepted as new ones
        mdp = dataclasses.replace(mdp, **validation.on_device({x: load(x) for x in _CONSTRAINT}))
    if load(MARKER) < 3 and states and re.fullmatch("end_*", states[-1]):
        mdp = _with_end(mdp)
    elif mdp.ends is not None and (mdp.ends & ~at_rest(mdp)).any():
        raise ValueError("terminal marks a state that does not stay put and pay 0.")
    return _with_options(mdp, options)


def _with_options(mdp: MDP, options: LoadOptions) -> MDP:
    """`replace` also checks a stored constraint, even if no option changes anything."""
    known = mdp.state_names or [str(i) for i in range(mdp.num_states)]
    changes: dict[str, Any] = {"horizon": mdp.horizon}
    if options.horizon is not None:
        changes["horizon"] = options.horizon
    if options.initial is not None:
        changes["initial"] = labels.start(options.initial, known)
    if options.terminal is not None:
        changes["terminal"] = labels.terminal(options.terminal, known) | np.asarray(mdp.terminal)
    if options.limit is not None and mdp.costs is not None:
        changes["limit"], options = options.limit, dataclasses.replace(options, limit=None)
    return with_setting(mdp.replace(**changes), None, options)


def _with_end(mdp: MDP) -> MDP:
    """Versions 1 and 2 do not mark the last state, "end", which the loader added as terminal."""
    ends = (np.arange(mdp.num_states) == mdp.num_states - 1) & at_rest(mdp)
    free = mdp.costs is None or not mdp.costs[..., -1, :].any()
    return dataclasses.replace(mdp, ends=jnp.asarray(ends)) if free and ends.any() else mdp


def _check_version(version: Any) -> None:
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"The file has format version {version}, and this jaxopt_rl reads up to version "
            f"{VERSION}. Upgrade it: pip install --upgrade jaxopt_rl"
        )
    if version not in range(1, VERSION + 1):
        raise ValueError(f"{MARKER} is {version!r}, which is not a format version.")


def _fields(arrays: dict[str, Any], fields: dict[str, str]) -> dict[str, Any]:
    return validation.on_device({field: arrays.get(key) for key, field in fields.items()})


def _dynamics(arrays: dict[str, Any]) -> Sparse | Factored:
    if "factors" not in arrays:
        return Sparse(**_fields(arrays, _SPARSE))
    linear = Factored(**_fields(arrays, _FACTORED))
    if "probabilities" not in arrays:
        return linear
    other = Sparse(**_fields(arrays, _SPARSE))
    return linear.replace(other=other, mixing=jnp.asarray(arrays["mixing"], float))


def _check_shape(
    arrays: dict[str, Any],
    key: str,
    shape: tuple[int | None, ...],
    kinds: str = "f",
    horizon: int = 0,
) -> tuple[int, ...]:
    """An array's shape, if it is this one (None is any size), perhaps after a `horizon`."""
    if key not in arrays:
        raise ValueError(f"The array {key} is missing.")
    found, dtype = arrays[key].shape, np.dtype(arrays[key].dtype)
    wanted = (horizon, *shape) if horizon and len(found) > len(shape) else shape
    if not (
        math.prod(found)
        and len(found) == len(wanted)
        and all(size in (None, actual) for size, actual in zip(wanted, found, strict=True))
    ):
        expected = str(wanted).replace("None", "any")
        raise ValueError(f"{key} has shape {found}; expected {expected}.")
    if dtype.kind not in kinds or (not shape and dtype.itemsize > 100):
        raise ValueError(f"{key} cannot have the type {dtype}.")
    check_size(key, *found)
    return found


def _check_shapes(arrays: dict[str, Any], horizon: int) -> None:
    """Check arrays or their headers alike: only `shape` and `dtype` are read."""
    check = functools.partial(_check_shape, arrays)
    *_, num_states, num_actions = check("rewards", (None, None), horizon=horizon)
    check_horizon(horizon, num_states, num_actions)
    check("available", (num_states, num_actions), "b", horizon)
    check("initial_cdf", check("initial", (num_states,)))
    check("reward_range", (2,))
    check("reward_std", ())
    optional: dict[str, tuple[tuple[int | None, ...], str]] = {
        "continuing": ((), "b"),
        "terminal": ((num_states,), "b"),
        "terminal_rewards": ((num_states,), "f"),
        "reward_noise": ((), "U"),
        "state_names": ((num_states,), "U"),
        "action_names": ((num_actions,), "U"),
    }
    if {"costs", "limit"} & set(arrays):
        check("costs", (num_states, num_actions), horizon=horizon)
        check("limit", ())
    if {"detour_states", "detour_rewards", "other_rewards"} & set(arrays):
        detours = check("detour_states", (num_states, num_actions, None), "i", horizon)
        check("detour_rewards", detours)
        check("other_rewards", detours[:-1])
    if "features" in arrays:
        rows = (num_states, num_actions)[: 1 + (len(arrays["features"].shape) > 2)]
        check("features", (*rows, None), "biuf")
    if "observations" in arrays:
        rest = [None] * max(len(arrays["observations"].shape) - 1, 1)
        check("observations", (num_states, *rest), "biuf")
    if "basis" in arrays:
        check("basis", (None, num_states, num_actions, num_states))
    if "factors" in arrays:
        left = check("factor_features", (num_states, None, None))
        right = check("factors", (None, left[-1], num_states), horizon=horizon)
        check("factors_cdf", right)
        if {left[1], right[-3], 1} != {num_actions, 1}:
            raise ValueError(
                f"factor_features {left} and factors {right} do not fit {num_actions} actions."
            )
    if "factors" not in arrays or {"mixing", "probabilities"} & set(arrays):
        width = None if "successors" in arrays else num_states
        slots = check("probabilities", (num_states, num_actions, width), horizon=horizon)
        if slots[-1] > num_states:
            raise ValueError(f"probabilities has shape {slots}: more successors than states.")
        check("probabilities_cdf", slots)
        optional |= {"successors": (slots, "iu"), "successor_rewards": (slots, "f")}
        if "factors" in arrays:
            check("mixing", ())
    for key in optional.keys() & set(arrays):
        check(key, *optional[key])


def _check_entries(load: Callable[[str], Any], keys: set[str], horizon: int) -> tuple[Any, Any]:
    """Each large table is unpacked only once those before it have passed. Returns the labels."""

    def table(key: str) -> np.ndarray:
        return checks.numbers(key, load(key))

    num_states, num_actions = load("available").shape[-2:]
    validation.mask(load("available"), horizon, num_states, num_actions)
    _check_distributions(load, "initial")
    span = tuple(table("reward_range").tolist())
    validation.bounds(span, *validation.extremes(table("rewards"), load("available")))
    low, high = span
    validation.check_range(low, high, checks.number("reward_std", table("reward_std").item(), 0))
    if "reward_noise" in keys:
        checks.choice("reward_noise", load("reward_noise").item(), ("bernoulli", "gaussian"))
    if "factors" in keys:
        _check_close("factors_cdf", table("factors_cdf"), table("factors").cumsum(-1), "factors")
        factors.check_rows(table("factor_features"), table("factors"))
    if "probabilities" in keys:
        _check_distributions(load, "probabilities")
        if "successors" in keys:
            states = load("successors")
            ordered = (states[..., 1:] > states[..., :-1]).all()
            if not ordered or states.min() < 0 or states.max() >= num_states:
                raise ValueError(
                    f"successors must increase along each row, in 0..{num_states - 1}."
                )
        if "factors" in keys:
            checks.number("mixing", table("mixing").item(), 0, 1)
        elif "successor_rewards" in keys:
            _check_payoffs(table, span)
    detours = load("detour_states") if "detour_states" in keys else SPARE
    if not SPARE <= np.min(detours) <= np.max(detours) < num_states:
        raise ValueError(f"detour_states must be in {SPARE}..{num_states - 1}.")
    if "basis" in keys:
        validation.kernels(load("basis"))
    optional = "features", "observations", "state_names", "action_names"
    parts = {key: load(key) if key in keys else None for key in optional}
    fields = validation.validate(horizon, num_states, num_actions, **parts)
    return fields["state_names"], fields["action_names"]


def _check_distributions(load: Callable[[str], Any], key: str) -> None:
    mass = load(key)
    wrong = ~((mass.min(axis=-1) >= 0) & (np.abs(mass.sum(-1, np.float64) - 1) <= _SLACK))
    if wrong.any():
        place = f" in {name_row(*np.argwhere(wrong)[0])}" if wrong.ndim else ""
        raise ValueError(f"{key} is not a distribution{place}.")
    edges = checks.numbers(f"{key}_cdf", load(f"{key}_cdf"))
    _check_close(f"{key}_cdf", edges, np.cumsum(mass, axis=-1, dtype=np.float64), key)


def _check_close(key: str, table: np.ndarray, expected: np.ndarray, source: str) -> None:
    if np.abs(table - expected).max() > _SLACK * max(np.abs(expected).max(), 1):
        raise ValueError(f"{key} does not agree with {source}.")


def _check_payoffs(table: Callable[[str], np.ndarray], span: tuple[float, ...]) -> None:
    mass, payoffs, allowed = map(table, ("probabilities", "successor_rewards", "available"))
    validation.bounds(span, *validation.extremes(payoffs, (mass > 0) & (allowed[..., None] > 0)))
    # Large rewards may cancel in a mean, so rounding is measured against the range.
    unit = max(map(abs, span))
    means = (mass * payoffs).sum(axis=-1) * allowed / unit
    _check_close("rewards", table("rewards") * allowed / unit, means, "successor_rewards")
