"""Checks of a linear MDP's factors, made without an S x S table."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import einsum
from jaxopt_rl.mdp import validation
from jaxopt_rl.mdp.build.outcomes import EXACT, name_row
from jaxopt_rl.mdp.dynamics import Factored
from jaxopt_rl.mdp.limits import check_size

_BLOCK = 2**22  # transition probabilities held at once while signed factors are checked


def read_factors(
    features: Any, factors: Any, reward_weights: Any, horizon: int
) -> tuple[Factored, np.ndarray]:
    """The kernel, and the mean rewards [S, A] or [H, S, A]."""
    check_size("features", *getattr(features, "shape", ()))
    check_size("factors", *getattr(factors, "shape", ()))
    features = checks.numbers("features", features)
    factors = checks.numbers("factors", factors)
    weights = checks.numbers("reward_weights", reward_weights)
    if features.ndim not in (2, 3):
        raise ValueError(f"features has shape {features.shape}; expected [S, D] or [S, A, D].")
    num_states, dim = len(features), features.shape[-1]
    by_state = features.ndim == 2
    row: tuple[int, ...]
    if by_state:
        num_actions = factors.shape[-3] if factors.ndim >= 3 else 1
        row, axes = (num_actions, dim), "A, D"
    else:
        num_actions, row, axes = features.shape[1], (dim,), "D"
    validation.feature_table(features, num_states, num_actions)
    validation.check_shape("factors", factors, (*row, num_states), f"{axes}, S", horizon)
    validation.check_shape("reward_weights", weights, row, axes, horizon)
    if by_state:
        features = features[:, None]
    else:
        factors, weights = factors[..., None, :, :], weights[..., None, :]
    check_size("The rewards", *weights.shape[:-2], num_states, num_actions)
    if not checks.traced(features, factors):
        check_rows(features, factors)
    edges = jnp.asarray(factors.cumsum(axis=-1), float)
    kernel = Factored(jnp.asarray(features, float), jnp.asarray(factors, float), edges)
    contract: Any = einsum if checks.traced(features, weights) else np.einsum
    return kernel, contract("sad,...ad->...sa", features, weights)


def sound_rows(kernel: Factored) -> Array:
    """Whether traced factors would pass `check_rows`."""
    features, factors = lax.stop_gradient((kernel.features, kernel.factors))
    totals = einsum("sad,...ad->...sa", features, factors.sum(axis=-1))

    def visit(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        state, least = carry
        rows = einsum("ad,...adt->...at", features[state], factors)
        return state + 1, jnp.minimum(least, rows.min())

    # Only signed factors can give a negative probability, so others skip the pass over all rows.
    first = jnp.where((features.min() >= 0) & (factors.min() >= 0), len(features), 0)
    _, least = lax.while_loop(lambda x: x[0] < len(features), visit, (first, jnp.zeros(())))
    return (abs(totals - 1) <= 10 * EXACT).all() & (least >= -10 * EXACT)


def check_rows(features: np.ndarray, factors: np.ndarray) -> None:
    totals = np.einsum("sad,...ad->...sa", features, factors.sum(axis=-1))
    if np.abs(totals - 1).max() > 10 * EXACT:
        row = np.unravel_index(np.abs(totals - 1).argmax(), totals.shape)
        raise ValueError(
            f"features @ factors sums to {totals[row]:.6g}, not 1, in {name_row(*map(int, row))}."
        )
    if features.min() >= 0 and factors.min() >= 0:
        return
    step = max(_BLOCK // totals.size, 1)
    for first in range(0, len(features), step):
        block = features[first : first + step].swapaxes(0, 1) @ factors
        if block.min() < -EXACT / 10:
            *stage, action, state, _ = map(int, np.unravel_index(block.argmin(), block.shape))
            raise ValueError(
                f"features @ factors has the negative probability {block.min():g} in "
                f"{name_row(*stage, first + state, action)}."
            )
