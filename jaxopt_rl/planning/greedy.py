"""The choice of an action among Q-values that tie, or hold a NaN."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_rl.core import threefry

Chooser = Callable[[Array], Array]

_LAST = 2**31 - 1


def ties_with(q_values: Array, best: Array) -> Array:
    """Which values equal the best up to rounding, which must not be what breaks a tie."""
    rounding = 4 * float(jnp.finfo(best.dtype).eps)
    return q_values >= jnp.minimum(best * (1 - rounding), best * (1 + rounding))


def greedy(key: Array | None, shape: tuple[int, int]) -> Chooser:
    """A function from Q-values [S, A] to each state's best action, or -1 if one of them is NaN.

    Ties go to the first action in a random order, or in their own if `key` is None. All stages
    share that order.
    """
    # A rank's low bits hold its action, signed, so that one minimum finds it. No value ties with a
    # NaN, which leaves the last rank, whose low bits read -1.
    low = (shape[1] - 1).bit_length() + 1
    ranks = lax.broadcasted_iota(jnp.int32, shape, 1)
    if key is not None:
        ranks |= (threefry.bits(key, shape).astype(jnp.int32) ^ _LAST) >> low << low

    def choose(q_values: Array) -> Array:
        tied = ties_with(q_values, q_values.max(-1, keepdims=True))
        return jnp.where(tied, ranks, _LAST).min(-1) << (32 - low) >> (32 - low)

    return choose
