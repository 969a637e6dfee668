"""Random draws for agents. On the kernel engine they are several times quicker than JAX's own."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.core import gamma as _gamma
from jaxopt_rl.core import threefry

__all__ = ["beta", "gamma"]


def gamma(key: Array, shape: ArrayLike) -> Array:
    """Independent draws from Gamma(shape, 1). Normalized along an axis, they are a Dirichlet draw.

    Args:
        key: a random key.
        shape: the parameter of each draw. 0 gives 0, at no cost, and a negative one NaN.

    Returns:
        An array like `shape`.
    """
    shape = jnp.asarray(shape, float)
    small = (shape > 0) & (shape < 1)
    boost = jnp.where(small, jnp.exp(jnp.log(threefry.uniform(key, shape.shape)) / shape), 1)
    return jnp.where(shape < 0, jnp.nan, _gamma.gamma(key, shape + small) * boost)


def beta(key: Array, a: ArrayLike, b: ArrayLike) -> Array:
    """Independent draws from Beta(a, b).

    Args:
        key: a random key.
        a: the first parameter of each draw. One that is not above 0 gives NaN.
        b: the second, likewise. The two broadcast.

    Returns:
        An array of numbers in [0, 1].
    """
    a, b = jnp.broadcast_arrays(jnp.asarray(a, float), jnp.asarray(b, float))
    return jnp.where((a > 0) & (b > 0), _gamma.draw_beta(key, a, b), jnp.nan)
