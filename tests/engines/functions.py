"""Arguments for the functions of `mathematics`, over the whole of float32."""

import functools

import numpy as np
from jax import lax

from jaxopt_rl.engines.kernel.mathematics import FUNCTIONS
from tests.engines.driving import case_of

BINARY = "atan2", "pow", "rem"
_TINY, _HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
_SPECIAL = np.float32([0, 1e-45, _TINY, 0.5, 1, 2, 3, 2**24 - 1, 2**24, _HUGE, np.inf, np.nan])
# Zeros, poles, overflows, and places where a function changes its method.
_EDGES = np.float32([0.5**0.5, 1, 1.4616321, np.pi / 2, 2, 2.4570247, 2.7476826, 3, np.pi, 10.05])
_EDGES = np.float32([*_EDGES, 0.5040830, 0.99662, 87.33654, 88.72284, 89.41599, 103.97208, 128])


def operation(name):
    """Older releases of JAX lack some of these primitives."""
    return getattr(lax, name, None) or (lambda x: lax.log(x) / np.float32(np.log(2)))


def arguments(name, count):
    rng, special = np.random.default_rng(0), np.concatenate([_SPECIAL, -_SPECIAL])

    def drawn():
        anything = rng.integers(2**32, size=count, dtype=np.uint32).view(np.float32)
        near = _EDGES.view(np.int32)[:, None] + np.arange(-count // 512, count // 512)
        near = near.astype(np.int32).view(np.float32).ravel()
        usual = rng.uniform(-1, 1, count) * rng.choice([1, 4, 12, 160], count)
        parts = np.where(np.isnan(anything), 1, anything), near, -near, usual, usual[::8].round()
        return rng.permutation(np.concatenate(parts, dtype=np.float32))

    firsts = [x.ravel() for x in np.meshgrid(special, special)]
    return [np.concatenate([x, drawn()]) for x in firsts[: 1 + (name in BINARY)]]


@functools.cache
def every_function():
    def function(x, y):
        return [operation(name)(*(x, y)[: 1 + (name in BINARY)]) for name in FUNCTIONS]

    return case_of(function, [], arguments("pow", 1024))
