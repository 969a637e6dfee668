"""Checks of the parts of an MDP other than its transitions."""

import math
import warnings
from collections.abc import Sequence, Set
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.build.outcomes import EXACT, name_row
from jaxopt_rl.mdp.limits import MAX_STEPS, check_size
from jaxopt_rl.mdp.soundness import nan_unless, require, sound_parts

_NOISE = 1e-12  # a relative difference that float64's own rounding explains
_SLACK = 1e-6  # by which, for their size, rewards may leave their range
_PENALTY, _SQUEEZE = -100, 300  # a penalty this low, and this many times the rest, earns a notice
DEVIATIONS = 7  # noise passes so many standard deviations less than once in 10^10 draws
_FEW_STEPS = 2**24  # longer than any horizon, but reached by a run of a few seconds
_WORDS = "reward_noise", "state_names", "action_names"
_TYPES = {"available": bool, "ends": bool, "successors": jnp.int32}


def validate(horizon: int, num_states: int, num_actions: int, **parts: Any) -> dict[str, Any]:
    """Check these parts of an MDP or a spec, and return them as its fields, still in float64.

    Building, `replace`, saved files and `Spec.create` all come through here. `terminal` becomes
    the field `ends`. If a traced part is invalid, every table of numbers is returned as NaN.
    """
    fields: dict[str, Any] = {}
    for name, given in parts.items():
        match name:
            case "initial":
                fields[name] = start(given, num_states)
            case "available":
                fields[name] = mask(given, horizon, num_states, num_actions)
            case "rewards":
                fields[name] = checks.numbers(name, given)
                check_shape(name, fields[name], (num_states, num_actions), "S, A", horizon)
            case "reward_noise" if given is None or isinstance(given, str):
                fields |= {name: checks.choice(name, given, (None, "bernoulli")), "reward_std": 0.0}
            case "reward_noise":
                fields |= {name: "gaussian", "reward_std": checks.number(name, given, 0)}
            case "terminal":
                ends = terminal_states(given, num_states, parts.get("state_names"))
                fields["ends"] = ends if checks.traced(ends) or ends.any() else None
            case _ if given is None:
                fields[name] = None
            case "features":
                fields[name] = feature_table(given, num_states, num_actions)
            case "observations":
                fields[name] = _observation_table(given, num_states)
            case "state_names":
                fields[name] = labels(name, given, num_states)
            case "action_names":
                fields[name] = labels(name, given, num_actions)
            case _:
                raise TypeError(f"An MDP has no option {name!r}.")
    sound = sound_parts(num_states, **parts)
    return {
        name: x if x is None or name in _WORDS or name in _TYPES else nan_unless(sound, x)
        for name, x in fields.items()
    }


def on_device(fields: dict[str, Any]) -> dict[str, Any]:
    """Fields as they are stored: numbers as arrays in JAX's precision, and words as they are."""
    return {
        name: x if x is None or name in _WORDS else jnp.asarray(x, _TYPES.get(name, float))
        for name, x in fields.items()
    }


def start(initial: Any, num_states: int) -> np.ndarray:
    """The start distribution, from a state's index or from probabilities."""
    traced = checks.traced(initial)
    if (jnp.asarray(initial).ndim if traced else np.ndim(initial)) == 0:
        index: Any = initial if traced else checks.integer("initial", initial, 0, num_states - 1)
        return (index == np.arange(num_states)).astype(float)
    mass = checks.numbers("initial", initial)
    if mass.shape != (num_states,):
        raise ValueError(
            f"initial has shape {mass.shape}; expected a state's index, or {num_states} "
            "probabilities."
        )
    if not traced and (mass.min() < 0 or abs(mass.sum() - 1) > EXACT):
        raise ValueError(
            f"initial must be a distribution, but it sums to {mass.sum():.6g} and its least entry "
            f"is {mass.min():g}."
        )
    return mass / mass.sum()


def terminal_states(given: Any, num_states: int, state_names: Any = None) -> Any:
    """The mask [S] of terminal states, from a mask, indices or names."""
    if given is None:
        return np.zeros(num_states, bool)
    if checks.traced(given):
        listed, states = jnp.asarray(given).ravel(), jnp.arange(num_states)
        if jnp.asarray(given).shape == (num_states,):
            return jnp.where(is_mask(listed, num_states), listed != 0, jnp.isin(states, listed))
        if listed.dtype == bool:
            raise ValueError(f"terminal has {listed.size} flags, for {num_states} states.")
        return jnp.isin(states, listed)
    entries = listed_states(given, num_states)
    if entries.dtype == bool:
        return entries
    names = labels("state_names", state_names, num_states) or map(str, range(num_states))
    places, ends = {name: place for place, name in enumerate(names)}, np.zeros(num_states, bool)
    for entry in entries:
        if isinstance(entry, str):
            ends[places[checks.choice("terminal", str(entry), places)]] = True
        else:
            ends[checks.integer("An index in terminal", entry, 0, num_states - 1)] = True
    return ends


def listed_states(given: Any, num_states: int) -> np.ndarray:
    """The option `terminal` as a boolean mask [S], or else as a list of indices or labels."""
    given = sorted(given, key=str) if isinstance(given, Set) else given
    entries = np.array(np.asarray(given) if hasattr(given, "shape") else given, object)
    if entries.ndim > 1:
        raise ValueError(f"terminal has shape {entries.shape}; expected a mask [S] or some states.")
    if entries.ndim and is_mask(entries, num_states):
        return entries.astype(bool)
    if any(isinstance(x, bool | np.bool_) for x in entries.flat):
        raise ValueError(f"terminal has {entries.size} flags, for {num_states} states.")
    whole = [int(x) if isinstance(x, float) and x.is_integer() else x for x in entries.flat]
    if len(set(map(str, whole))) < len(whole):
        raise ValueError(
            f"terminal lists a state twice. A mask holds {num_states} booleans, or 0 and 1."
        )
    return np.array(whole, object)


def is_mask(entries: Any, num_states: int) -> Any:
    """S zeros and ones are a mask: as indices they would repeat, or would leave no other state."""
    return len(entries) == num_states and ((entries == 0) | (entries == 1)).all()


def mask(
    available: Any, horizon: int, num_states: int, num_actions: int, idle: Any = False
) -> np.ndarray:
    """Which actions may be taken: [S, A] or [H, S, A]. The `idle` states need none."""
    shape = num_states, num_actions
    if available is None:
        return np.ones(shape, bool)
    flags = isinstance(available, np.ndarray) and available.dtype == bool  # no copy in float64
    given = available if flags else checks.numbers("available", available)
    traced = checks.traced(given)
    check_shape("available", given, shape, "S, A", horizon)
    if not (traced or flags or np.isin(given, (0, 1)).all()):
        raise ValueError("available must hold booleans, or 0 and 1.")
    if not (checks.traced(given, idle) or (acting := given.any(-1) | np.asarray(idle)).all()):
        stuck = map(int, np.unravel_index(acting.argmin(), acting.shape))
        place = name_row(*stuck, 0).removesuffix(", action 0")
        raise ValueError(f"available leaves no action in {place}; every state needs one.")
    return given.astype(bool)


def check_shape(name: str, table: Any, shape: tuple[int, ...], axes: str, horizon: int) -> None:
    """Refuse a table that has neither this shape nor this shape for each stage."""
    if table.shape not in (shape, (horizon, *shape)):
        raise ValueError(
            f"{name} has shape {table.shape}; expected [{axes}] = {shape} or "
            f"[H, {axes}] = {(horizon, *shape)}."
        )


def finite(values: np.ndarray) -> np.ndarray:
    """Which entries are finite in float32 too."""
    return np.abs(values) <= np.finfo(np.float32).max


def check_precision(paid: np.ndarray, what: str = "reward") -> None:
    """Refuse numbers whose differences float32 would distort."""
    if not paid.size:
        return
    dtype = jnp.result_type(float)
    lost = np.ptp(paid.astype(dtype) - paid)
    # Terminal states pay 0, however far from 0 the other rewards are.
    real = paid[paid != 0]
    if lost > max(_NOISE * np.abs(paid).max(), 1e-6) and lost > 1e-3 * (np.ptp(real) or np.inf):
        raise ValueError(
            f"{what.capitalize()}s from {real.min():.12g} to {real.max():.12g} are too close for "
            f"their size: {dtype} changes their differences by up to {lost:.3g}. Subtract a "
            f"constant from every {what} if all episodes are equally long, or set JAX_ENABLE_X64=1."
        )


def check_scale(paid: np.ndarray, reward_range: Any = None) -> None:
    """Refuse rewards that float32 cannot hold, and mention a penalty that dwarfs the others."""
    _check_sums(paid.min(), paid.max())
    check_precision(paid)
    if reward_range is None and paid.min() <= _PENALTY:
        levels = np.unique(paid)
        below, above, top = levels[:-2], levels[1:-1], levels[-1]
        size = np.maximum(np.abs(above), abs(top))
        apart = (below <= _PENALTY) & (above - below > _SQUEEZE * size)
        if (apart := apart & (top - above > _NOISE * np.maximum(size, 1))).any():
            split = np.flatnonzero(apart)[-1]
            warnings.warn(
                f"The reward {below[split]:g} squeezes the others, {above[split]:g} to {top:g}, "
                f"into {(top - above[split]) / np.ptp(levels):.1g} of the range that agents see, "
                "so they will hardly learn. If it marks forbidden actions, write -inf (a cost of "
                "inf) or pass the mask `available`.",
                stacklevel=2,
            )


def _check_sums(low: float, high: float, std: float = 0) -> float:
    """How many steps a sum of rewards or regrets surely stays finite. Too few is an error."""
    dtype = jnp.result_type(float)
    size = max(float(high), 0) - min(float(low), 0) + DEVIATIONS * float(std)
    steps = float(np.finfo(dtype).max) / max(size, 1)
    if steps < _FEW_STEPS:
        raise ValueError(_overflow(low, high, std, steps))
    return steps


def check_range(low: Any, high: Any, std: Any) -> None:
    """Refuse or flag a range and noise that overflow, in the MDP's units or mapped to [0, 1]."""
    if checks.traced(low, high, std):
        return
    low, high, std = float(low), float(high), float(std)
    steps, floats = _check_sums(low, high, std), np.finfo(jnp.result_type(float))
    span = float(np.diff(np.array([low, high], floats.dtype))[0])
    # Agents sum the squares of the rewards that they see.
    if span < max(float(floats.tiny), std * math.sqrt(MAX_STEPS / float(floats.max))):
        raise ValueError(
            f"{_rewards(low, high, std)} cannot be mapped to [0, 1] in {floats.dtype}. Give a "
            f"wider reward_range{' or less noise' if std else ''}."
        )
    if steps < MAX_STEPS:
        warnings.warn(_overflow(low, high, std, steps), stacklevel=2)


def sound_range(low: Any, high: Any, std: Any, least: Any, most: Any, ends: Any) -> Any:
    """Whether a traced range would pass `bounds` and `check_range`, and any range holds an end."""
    sound: Any = True
    if ends is not None:
        problem = "A terminal state pays 0, so reward_range must hold 0."
        sound = require(~ends.any() | ((low <= 0) & (high >= 0)), problem)
    if not checks.traced(low, high, std, least, most):
        return sound
    floats, slack = np.finfo(jnp.result_type(float)), _SLACK * jnp.maximum(abs(low), abs(high))
    size = jnp.maximum(high, 0) - jnp.minimum(low, 0) + DEVIATIONS * std
    covers = (low - slack <= least) & (most <= high + slack)
    return sound & covers & (high - low >= floats.tiny) & (size <= floats.max / _FEW_STEPS)


def _rewards(low: float, high: float, std: float) -> str:
    return f"Rewards from {low:.7g} to {high:.7g}{f' with noise of {std:g}' if std else ''}"


def _overflow(low: float, high: float, std: float, steps: float) -> str:
    return (
        f"{_rewards(low, high, std)} are too large: values and regret may overflow "
        f"{jnp.result_type(float)} after {steps:.2g} steps. Divide the rewards by a constant or, "
        "if one marks forbidden actions, write -inf (a cost of inf)."
    )


def extremes(rewards: Any, possible: Any) -> tuple[Any, Any]:
    """The least and the most that is ever paid."""
    xp: Any = jnp if checks.traced(rewards, possible) else np
    rewards, possible = xp.broadcast_arrays(rewards, possible)
    return (
        xp.min(rewards, where=possible, initial=np.inf),
        xp.max(rewards, where=possible, initial=-np.inf),
    )


def bounds(reward_range: Any, least: Any, most: Any) -> tuple[Any, Any]:
    """The interval that agents see as [0, 1]."""
    traced = checks.traced(reward_range, least)
    if reward_range is None:
        xp: Any = jnp if traced else np
        least, most = lax.stop_gradient((least, most)) if traced else (least, most)
        unit = (least >= -1e-7) & (most <= 1 + 1e-7)
        # Means of one constant reward differ by rounding, and must not make an empty range.
        low, high = (xp.asarray(x, jnp.result_type(float)) for x in (least, most))
        varied = high - low > _NOISE * abs(high)
        return (
            xp.where(unit, 0.0, xp.where(varied, least, xp.minimum(least, 0.0))),
            xp.where(unit, 1.0, xp.where(varied, most, xp.maximum(most, 0.0))),
        )
    given = checks.numbers("reward_range", reward_range)
    if given.shape != (2,) or (not checks.traced(given) and given[0] >= given[1]):
        raise ValueError(f"reward_range must be (low, high) with low < high, not {reward_range}.")
    low, high = given
    if traced:
        return low, high
    slack = _SLACK * max(abs(low), abs(high))
    if least < low - slack or most > high + slack:
        hint = " A terminal state pays 0." * (0 in (least, most) and not low <= 0 <= high)
        raise ValueError(
            f"rewards run from {least:g} to {most:g}, outside reward_range=({low:g}, {high:g})."
            + hint
        )
    return low, high


def feature_table(features: Any, num_states: int, num_actions: int) -> np.ndarray:
    table = checks.numbers("features", features)
    if table.shape[:-1] not in ((num_states,), (num_states, num_actions)) or not table.size:
        raise ValueError(
            f"features has shape {table.shape}; expected [S, D] = ({num_states}, D) or "
            f"[S, A, D] = ({num_states}, {num_actions}, D)."
        )
    if checks.traced(table):
        return table
    norms = np.linalg.norm(table, axis=-1)
    if norms.max() > 1 + EXACT:
        row = [int(i) for i in np.unravel_index(norms.argmax(), norms.shape)]
        raise ValueError(
            f"features{row} has norm {norms.max():.7g}, and norms must be at most 1: "
            f"divide the features by {norms.max():.7g}."
        )
    return table


def kernels(basis: Any) -> np.ndarray:
    check_size("basis", *jnp.shape(basis) if hasattr(basis, "shape") else ())
    table = checks.numbers("basis", basis)
    if table.ndim != 4 or table.shape[1] != table.shape[3] or not table.size:
        raise ValueError(f"basis has shape {table.shape}; expected [D, S, A, S].")
    return table


def _observation_table(observations: Any, num_states: int) -> np.ndarray:
    table = checks.numbers("observations", observations)
    if table.ndim < 2 or len(table) != num_states:
        raise ValueError(
            f"observations has shape {table.shape}; expected an array for each of the "
            f"{num_states} states."
        )
    return table


def labels(name: str, given: Sequence[Any] | None, count: int) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = tuple(str(label) for label in given)
    if len(names) != count or len(set(names)) != count:
        raise ValueError(
            f"{name} must hold {count} different names; it has {len(names)}, of which "
            f"{len(set(names))} differ."
        )
    return names
