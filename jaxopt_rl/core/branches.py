"""A branch that stays a branch under `vmap`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")

# `grad` cannot go back through a `while`. Within `reversible(True)`, a branch is a plain `cond`.
reversible = jax.make_user_context(False)


def when(test: Array, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if `test` holds, at no cost unless it holds for some run of a batch.

    Under `vmap` a `cond` alone runs both branches, and a `while` runs only if some run needs it.
    Out of a `while` alone, a compiler would hoist whatever does not depend on `value`.
    """

    def once(carry: tuple[Array, T]) -> tuple[Array, T]:
        return jnp.array(False), lax.cond(carry[0], change, lambda same: same, carry[1])

    if reversible.value:
        return once((test, value))[1]
    return lax.while_loop(lambda carry: carry[0], once, (test, value))[1]
