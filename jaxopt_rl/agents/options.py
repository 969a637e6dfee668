"""The options that the built-in agents share."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.interface import Spec


def shared_options(**options: Any) -> dict[str, Any]:
    """The same options, checked."""
    rules: dict[str, Any] = {
        "scale": lambda name, x: checks.number(name, x, 0),
        "delta": lambda name, x: checks.number(name, x, 0, 1, strict=True),
        "known_rewards": checks.flag,
        "pooled": lambda name, x: None if x is None else checks.flag(name, x),
        "ties": lambda name, x: checks.choice(name, x, ("random", "first")),
    }
    return {name: rules[name](name, value) for name, value in options.items()}


def tie_key(key: Array, ties: str) -> Array | None:
    return key if ties == "random" else None


def log_term(spec: Spec, delta: ArrayLike) -> Array:
    """`ln(3 S A H K / delta)`: a union bound over rows and visit counts."""
    events = 3 * spec.num_states * spec.num_actions * spec.horizon * spec.num_episodes
    return math.log(events) - jnp.log(delta)
