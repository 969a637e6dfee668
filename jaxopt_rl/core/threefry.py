"""Random draws for the inner loop: Threefry-2x32 with 20 rounds (Salmon et al. 2011).

This is the generator behind `jax.random`. JAX compiles it for the CPU as a loop of its own, which
costs more than planning on a small MDP; written out, it fuses with its neighbours.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(key: Array, first: ArrayLike, second: ArrayLike) -> tuple[Array, Array]:
    """Two random words for each counter (first, second)."""
    data = jax.random.key_data(key)
    parts = [data[k % len(data)] for k in range(len(data) + len(data) % 2)]
    # Another generator's key is hashed, since under `vmap` its draws may depend on the batch.
    while len(parts) > 2:
        parts[:4] = rounds((parts[0], parts[1]), parts[2], parts[3])
    counter = (jnp.asarray(x).astype(jnp.uint32) for x in (first, second))
    return rounds((parts[0], parts[1]), *counter)


@functools.partial(jax.jit, inline=True)  # traced once for each shape
def rounds(key: tuple[Array, Array], x: Array, y: Array) -> tuple[Array, Array]:
    schedule = *key, key[0] ^ key[1] ^ jnp.uint32(_PARITY)
    x, y = x + schedule[0], y + schedule[1]
    for block in range(5):
        for turn in _ROTATIONS[block % 2]:
            x = x + y
            y = x ^ ((y << turn) | (y >> (32 - turn)))
        x = x + schedule[(block + 1) % 3]
        y = y + (schedule[(block + 2) % 3] + (block + 1))
    return x, y


def subkey(key: Array, first: ArrayLike, second: ArrayLike = 0) -> Array:
    """An independent key for each pair of numbers."""
    return jax.random.wrap_key_data(jnp.stack(threefry(key, first, second)), impl="threefry2x32")


def bits(key: Array, shape: tuple[int, ...], stream: ArrayLike = 0) -> Array:
    """Random words. Each `stream` of a key is independent of its others, and of its subkeys."""
    return words(key, counters(shape), stream)[1]


def counters(shape: tuple[int, ...]) -> Array:
    return lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


def words(key: Array, counter: Array, stream: ArrayLike) -> tuple[Array, Array]:
    """Both words for each counter of a stream."""
    return threefry(key, ~jnp.asarray(stream).astype(jnp.uint32), counter)


def to_uniform(word: Array) -> Array:
    """Strictly between 0 and 1, on a grid of 2^23 points."""
    return ((word >> 9).astype(jnp.int32).astype(float) + 0.5) * 2.0**-23


def to_normal(word: Array) -> Array:
    return math.sqrt(2) * lax.erf_inv(2 * to_uniform(word) - 1)


def uniform(key: Array, shape: tuple[int, ...], stream: ArrayLike = 0) -> Array:
    return to_uniform(bits(key, shape, stream))


def normal(key: Array, shape: tuple[int, ...], stream: ArrayLike = 0) -> Array:
    return to_normal(bits(key, shape, stream))


def many_normals(key: Array, shape: tuple[int, ...], stream: ArrayLike = 0) -> Array:
    """As `normal`, at half the cost: two from each pair of words, by Box and Muller's method."""
    size = math.prod(shape)
    first, second = words(key, counters(((size + 1) // 2,)), stream)
    radius = jnp.sqrt(-2 * jnp.log(to_uniform(first)))
    # A point on a half circle, by Taylor's series to 1e-7, and a bit that picks the half.
    angle = math.pi * to_uniform(second) - math.pi / 2
    square, radius = angle * angle, jnp.where(second & 1 == 1, radius, -radius)
    cosine, sine = (
        functools.reduce(
            lambda total, k: total * square + (-1) ** (k // 2) / math.factorial(k), powers, 0.0
        )
        for powers in (range(12, -1, -2), range(11, 0, -2))
    )
    return jnp.stack([radius * cosine, radius * angle * sine], -1).ravel()[:size].reshape(shape)
