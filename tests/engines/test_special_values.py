"""NaN, infinities and signed zeros, in every triple, against `jax.vmap`."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.engines.driving import assert_close, case_of, on_kernel, on_lanes, on_xla

VALUES = 0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan
TRIPLES = np.float32(list(itertools.product(VALUES, repeat=3)))


def ranks(x):
    grid = -jnp.stack([x, x[::-1]])
    signed = [x, -x, -abs(x), jnp.where(x[::-1] > 0, -x, x), jnp.where(x > 0, -np.nan, x)]
    signed += [grid.T, grid.T.ravel(), grid[(x[0] > 0).astype(int)], jnp.copysign(x, x[1])]
    signed += [(-x).at[x.argmin()].set(x[0]), jnp.concatenate([x, -x])]
    return [(lax.top_k(y, 2), jnp.signbit(y), jnp.sort(y), y.argsort()) for y in signed]


FUNCTIONS = {
    "ranks": ranks,
    "order": lambda x: [
        *(x.argmax(), x.argmin(), (-x).argmax(), jnp.nanargmax(x), jnp.partition(x, 1)),
        *(lax.sort((-x, x[::-1]), num_keys=2), x.argsort(descending=True), jnp.unique(x, size=3)),
        *(jnp.searchsorted(x.sort(), -x, side) for side in ("left", "right")),
    ],
    "folds": lambda x: [
        fold(y) for y in (x[:1], x[:2], x) for fold in (jnp.sum, jnp.prod, jnp.max, jnp.min)
    ],
    "running": lambda x: [
        running(y, reverse=reverse)
        for y, reverse in ((x[:1], False), (x, False), (x, True))
        for running in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)
    ],
    "elements": lambda x: [
        *(lax.clamp(*x), lax.clamp(0.0, x, 1.0), lax.clamp(-1.0, x, -0.0), lax.sign(x)),
        *(f(x, y) for f in (lax.max, lax.min) for y in (x[::-1], 0.0, -0.0)),
        *(x + x[::-1], x - x[::-1], 0 - x, x * 0, x[0] * x[1] + x[2], x[2] - x[0] * x[1]),
        *(x / x[::-1], lax.rem(x, x[::-1]), x**3, x**-1, jnp.sqrt(x), x[:1] @ x[1:2]),
        *(f(x / 4) for f in (lax.round, jnp.rint, jnp.ceil, jnp.floor, jnp.trunc)),
    ],
    "updates": lambda x: [
        getattr(x.at[1 + (x[0] > 0)], name)(x[0])
        for name in ("add", "subtract", "multiply", "min", "max")
    ],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_equals_vmap(name):
    case = case_of(FUNCTIONS[name], [], [TRIPLES])
    expected = on_xla(case)
    assert_close(on_kernel(case), expected)
    assert_close(on_lanes(case), expected)


def test_a_long_fold_gives_what_a_short_one_does():
    """XLA's long maxima are no reference: some releases give either zero."""

    def folds(x):
        return jnp.copysign(0.0, x).sum(), x.max(), x.min()

    expected = on_xla(case_of(folds, [], [TRIPLES]))
    for copies in 30, (30, 1):
        case = case_of(lambda x, copies=copies: folds(jnp.tile(x, copies)), [], [TRIPLES])
        assert_close(on_kernel(case), expected)
        assert_close(on_lanes(case), expected)


def test_a_sum_of_products_starts_from_zero_on_the_kernel():
    """XLA's dots are no reference: some shapes keep a -0."""
    case = case_of(lambda x: (x @ abs(x), (x * abs(x)).sum()), [], [TRIPLES])
    with np.errstate(invalid="ignore"):
        expected = (TRIPLES * abs(TRIPLES)).sum(1, keepdims=True, initial=0)
    assert_close(on_kernel(case), [expected] * 2)


def test_the_sign_that_a_processor_gives_a_nan_does_not_show():
    def function(x):
        return [(jnp.signbit(y), lax.top_k(y, 1)[1]) for y in (x, x - x, -(x - x))]

    found = on_kernel(case_of(function, [], [np.float32([[1, -np.nan], [1, np.inf]])]))
    signs, best = np.stack(found[::2])[:, :, 0, 1], np.stack(found[1::2])[:, :, 0, 0]
    np.testing.assert_array_equal(signs, [[False, False], [False, False], [True, True]])
    np.testing.assert_array_equal(best, [[1, 1], [1, 1], [0, 0]])
