"""A branch that stays a branch under `vmap`."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def when(test: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `test` holds, at no cost unless it holds for some run of a batch.

    Under `vmap` a `cond` alone runs both branches, and a `while` runs only if some run needs it.
    Out of a `while` alone, a compiler would hoist `compute`, which the loop does not change.
    """

    def once(carry: tuple[Array, T]) -> tuple[Array, T]:
        return jnp.array(False), lax.cond(carry[0], compute, lambda: carry[1])

    return lax.while_loop(lambda carry: carry[0], once, (test, otherwise))[1]
