"""The options that the built-in agents share."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.simulation import as_policy, valid_rows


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


def noise_factor(spec: Spec) -> Float[Array, ""]:
    """How much more widely observed rewards spread than rewards in [0, 1] can: 1 without noise."""
    return 2 * spec.reward_spread


def noise_margin(spec: Spec, visits: Array) -> Array:
    """What noise adds to the width `1/sqrt(n)`, in quadrature. It is 0 up to a deviation of 1/2."""
    return jnp.sqrt((noise_factor(spec) ** 2 - 1) / visits)


def policy_option(name: str, policy: Any) -> Array:
    """A policy that a user gave, before its MDP is known."""
    table = checks.numbers(name, policy)
    if table.ndim == 3:
        return jnp.asarray(table, float)
    if table.ndim not in (0, 2) or not (checks.traced(table) or (table == table.round()).all()):
        raise ValueError(f"{name} must be one action, actions [H, S] or probabilities [H, S, A].")
    return jnp.asarray(table, jnp.int32)


def fixed_policy(name: str, policy: Array | None, spec: Spec) -> Float[Array, "H S A"]:
    """Its probabilities, or the uniform policy's. They are NaN where it is not allowed."""
    available = jnp.broadcast_to(spec.available, (spec.horizon, spec.num_states, spec.num_actions))
    if policy is None:
        return available / available.sum(-1, keepdims=True)
    try:
        policy = as_policy(spec, policy if policy.ndim else jnp.full(available.shape[:2], policy))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    chances = jax.nn.one_hot(policy, spec.num_actions) if policy.ndim == 2 else policy
    return jnp.where(valid_rows(chances, available)[..., None], chances, jnp.nan)
