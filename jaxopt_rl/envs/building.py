"""What the environments share. Their real-valued options may be traced, but never their sizes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.build.outcomes import Outcomes
from jaxopt_rl.mdp.build.successors import tabulate
from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.model import MDP, from_dynamics, from_outcomes
from jaxopt_rl.mdp.soundness import nan_unless


def generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(checks.integer("seed", seed, 0))


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """An option in [low, high]. A traced one outside is NaN, and so makes the whole MDP NaN."""
    if not checks.traced(value):
        return checks.number(name, value, low, high)
    if jnp.ndim(value):
        raise ValueError(f"{name} must be one number; use jax.vmap for many.")
    return nan_unless(jnp.isfinite(value) & (low <= value) & (value <= high), value * 1.0)


def array_module(*values: Any) -> Any:
    """NumPy, whose tables are summed in float64, unless one of these is traced."""
    return jnp if checks.traced(values) else np


def from_lists(
    successors: Any, probabilities: Any, rewards: Any, possible: Any = True, **options: Any
) -> MDP:
    """An MDP from next states and their probabilities, each [S, A, G]. Repeats add up.

    Traced probabilities cannot show their zeros, so `possible` says which entries may be positive.
    """
    shape = np.broadcast_shapes(np.shape(successors), jnp.shape(probabilities))
    successors = np.broadcast_to(successors, shape)
    states, actions, _ = np.indices(shape).reshape(3, -1)

    def listed(chances: Any, means: np.ndarray) -> Outcomes:
        chances = np.broadcast_to(chances, shape).ravel()
        return Outcomes(means.shape, (states, actions), successors.ravel(), chances, means)

    if not checks.traced(probabilities, rewards):
        return from_outcomes(listed(probabilities, rewards), **options)
    template = probabilities
    if checks.traced(probabilities):
        possible = np.broadcast_to(possible, shape)
        template = possible / possible.sum(axis=-1, keepdims=True)
    with jax.ensure_compile_time_eval():
        dynamics, _ = tabulate(listed(template, np.zeros(shape[:2])), np.ones(shape[:2], bool))
    if not checks.traced(probabilities):
        return from_dynamics(dynamics, rewards, **options)
    lists = dynamics.successors
    slots = (
        successors
        if lists is None
        else (successors[..., None] == np.asarray(lists)[:, :, None]).argmax(-1)
    )
    chances = jnp.where(possible, jnp.broadcast_to(probabilities, shape), 0).ravel()
    table = jnp.zeros(dynamics.probabilities.shape).at[states, actions, slots.ravel()].add(chances)
    sound = ~jnp.isnan(probabilities).any()
    return from_dynamics(Sparse.create(lists, table, None), rewards, sound=sound, **options)
