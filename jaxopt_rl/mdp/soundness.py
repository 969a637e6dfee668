"""Checks of traced numbers. Nothing can be raised there, so a model that fails one becomes NaN."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.build.outcomes import EXACT


def require(holds: Any, problem: str) -> Any:
    """Refuse a condition that is known to fail. A traced one is returned, for `nan_unless`."""
    if not (checks.traced(holds) or holds):
        raise ValueError(problem)
    return holds


def nan_unless(sound: Any, table: Any) -> Any:
    """The table, or NaN. The gradient of an unsound model is NaN too."""
    if not checks.traced(sound) and sound:
        return table
    # A product alone would not do: XLA turns one with a mask's zeros and ones into a choice.
    flaw = jnp.where(sound, 0, jnp.nan)
    return (jnp.asarray(table, float) + flaw) * (1 + flaw)


def sound_parts(num_states: int, **parts: Any) -> Any:
    """Whether the traced parts would pass `validation.validate`, which has checked their shapes."""
    sound: Any = True
    for name, given in parts.items():
        if checks.traced(given):
            sound &= _is_sound(name, jnp.asarray(given), num_states)
    return sound


def _is_sound(name: str, given: Any, num_states: int) -> Any:
    binary = ((given == 0) | (given == 1)).all()
    match name:
        case "initial" if given.ndim:
            return (given.min() >= 0) & (abs(given.sum() - 1) <= EXACT)
        case "terminal" if given.dtype == bool:
            return True
        case "initial" | "terminal":
            return jnp.isin(given, np.arange(num_states)).all() | (binary & (given.ndim > 0))
        case "available":
            return binary & given.any(axis=-1).all()
        case "features":
            return ((given**2).sum(axis=-1) <= (1 + EXACT) ** 2).all()
        case "reward_noise":
            return jnp.isfinite(given) & (given >= 0)
    return jnp.isfinite(given).all()
