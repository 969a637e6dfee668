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
    words = [data[k % len(data)] for k in range(len(data) + len(data) % 2)]
    # Another generator's key is hashed, since under `vmap` its draws may depend on the batch.
    while len(words) > 2:
        words[:4] = rounds((words[0], words[1]), words[2], words[3])
    counter = (jnp.asarray(x).astype(jnp.uint32) for x in (first, second))
    return rounds((words[0], words[1]), *counter)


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
    counter = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    return threefry(key, ~jnp.asarray(stream).astype(jnp.uint32), counter)[1]


def uniform(key: Array, shape: tuple[int, ...], stream: ArrayLike = 0) -> Array:
    """Uniform draws strictly between 0 and 1, on a grid of 2^23 points."""
    grid = (bits(key, shape, stream) >> 9).astype(jnp.int32)
    return (grid.astype(float) + 0.5) * 2.0**-23


def normal(key: Array, shape: tuple[int, ...], stream: ArrayLike = 0) -> Array:
    return math.sqrt(2) * lax.erf_inv(2 * uniform(key, shape, stream) - 1)
