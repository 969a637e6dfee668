"""The choice of an action among Q-values that tie, or hold a NaN."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_rl.core import threefry

Chooser = Callable[[Array], Array]

# A stored sweep knows a user's agent by the program that it traces to, which holds our choice of
# actions. Digests are taken inside `for_digest(True)`, so that they outlive changes to it.
for_digest = jax.make_user_context(False)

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
    if for_digest.value:
        return _digested(key, shape)
    # A rank's low bits hold its action, signed, so that one minimum finds it. No value ties with a
    # NaN, which leaves the last rank, whose low bits read -1.
    low = (shape[1] - 1).bit_length() + 1
    ranks = lax.broadcasted_iota(jnp.int32, shape, 1)
    if key is not None:
        ranks |= (threefry.bits(key, shape).view(jnp.int32) ^ _LAST) >> low << low

    def choose(q_values: Array) -> Array:
        tied = ties_with(q_values, q_values.max(-1, keepdims=True))
        return jnp.where(tied, ranks, _LAST).min(-1) << (32 - low) >> (32 - low)

    return choose


def _digested(key: Array | None, shape: tuple[int, int]) -> Chooser:
    """The same choices among finite values, in the operations that format version 1 digests."""
    last = shape[1] - 1
    low, ranks = last.bit_length(), last - lax.broadcasted_iota(jnp.int32, shape, 1)
    if key is not None:
        ranks = (threefry.bits(key, shape) >> (low + 1) << low).astype(jnp.int32) | ranks

    def choose(q_values: Array) -> Array:
        best = q_values.max(-1, keepdims=True)
        tied = q_values >= best - 4 * jnp.finfo(best.dtype).eps * jnp.abs(best)
        return last - (jnp.where(tied, ranks, 0).max(-1) & ((1 << low) - 1))

    return choose
