"""Gamma and Beta draws, by the method of Marsaglia & Tsang (2000)."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_rl.core import threefry


def gamma(key: Array, shape: Array, counters: Array | None = None) -> Array:
    """A Gamma(shape, 1) draw for each shape of at least 1. A shape of 0 gives 0, at no cost.

    Each draw is named by one of the distinct `counters`: by default, its position.
    """
    shape = jnp.asarray(shape, float)
    counters = threefry.counters(shape.shape) if counters is None else counters
    return jnp.vectorize(functools.partial(_draw, key))(counters, shape)


def _draw(key: Array, counter: Array, shape: Array) -> Array:
    """Over 95% of the proposals are accepted."""
    d = shape - 1 / 3

    def propose(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        attempt = carry[0] + 1
        first, second = threefry.words(key, counter, attempt)
        w = threefry.to_normal(first) * lax.rsqrt(9 * d)
        # The method's x^2/2 + d (1 - v + ln v), for v = (1 + w)^3. NaN below -1, which rejects.
        log_ratio = 3 * d * (jnp.log1p(w) - w * (1 - w * (1 / 2 - w * (1 / 3))))
        accepted = jnp.log(threefry.to_uniform(second)) < log_ratio
        # Expanded near the mode, where 1 + w would round away most of a large shape's spread.
        drawn = jnp.where(w > -0.5, d + d * w * (3 + w * (3 + w)), d * (1 + w) ** 3)
        return attempt, jnp.where(accepted, drawn, -1)

    pending = (shape >= 1) & (shape < jnp.inf)
    first = jnp.uint32(0), jnp.where(pending, -1, jnp.abs(shape))
    return lax.while_loop(lambda carry: carry[1] < 0, propose, first)[1]


def log_gamma(key: Array, shape: Array) -> Array:
    """The logarithm of a draw, for any shape. Below 1, the draw itself could underflow."""
    return jnp.log(gamma(key, shape + 1)) + jnp.log(threefry.uniform(key, shape.shape)) / shape


def draw_beta(key: Array, a: Array, b: Array) -> Array:
    """From Beta(a, b), for any positive a and b."""
    a, b = jnp.broadcast_arrays(a, b)
    return jax.nn.sigmoid(
        log_gamma(threefry.subkey(key, 0), a) - log_gamma(threefry.subkey(key, 1), b)
    )


def coin_posterior(key: Array, wins: Array, losses: Array) -> Array:
    """From Beta(1 + wins, 1 + losses). Most rows have only one kind, and then need no gammas."""
    mixed = (wins > 0) & (losses > 0)
    up, down = (
        gamma(threefry.subkey(key, k), jnp.where(mixed, 1 + x, 0))
        for k, x in enumerate((wins, losses))
    )
    # The least of n uniform draws is 1 - U^(1/n).
    least = -jnp.expm1(jnp.log(threefry.uniform(key, wins.shape)) / (1 + wins + losses))
    return jnp.where(mixed, up / (up + down), jnp.where(wins > 0, 1 - least, least))
