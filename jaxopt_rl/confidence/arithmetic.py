"""Arithmetic that stays finite at 0, and whose gradient does too."""

import jax.numpy as jnp
from jax import Array


def ratio(numerator: Array, denominator: Array) -> Array:
    """A quotient that reads x/0 as 0."""
    empty = denominator == 0
    return jnp.where(empty, 0, numerator / jnp.where(empty, 1, denominator))


def sqrt(x: Array) -> Array:
    """A square root with slope 0 at 0, where a variance or a norm has its minimum."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))
