"""The exact conjugates in float32 on awkward sparse rows, against bisection in float64.

The oracles are the duals of docs/theory.md in plain NumPy, over every state. They share no code
with the searches, and cvxpy agrees with them.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_rl.confidence import Rows
from tests.confidence.oracles import SETS, holds
from tests.confidence.oracles import conjugate as solved


def lowest(dual, low, high):
    """The minimum over each row of a function with one valley, by ternary search."""
    for _ in range(90):
        left, right = low + (high - low) / 3, high - (high - low) / 3
        falls = dual(left) > dual(right)
        low, high = np.where(falls, left, low), np.where(falls, high, right)
    return dual(low)


def oracle(name, gaps, p, radius):
    """For gaps [S] in [0, 1], centers [N, S] and radii [N]."""
    mean, ones = p @ gaps, np.ones(len(p))
    if name == "bernstein":
        size = np.minimum(radius, 1)[:, None]
        width = np.sqrt(2 * size * p * (1 - p)) + size
        down, order = np.minimum(width, p), np.argsort(gaps)
        room = (down + width)[:, order]
        added = np.clip(down.sum(-1, keepdims=True) - (room.cumsum(-1) - room), 0, room)
        return down @ gaps - added @ gaps[order]

    def dual(x):
        t = np.exp(x)
        if name == "reverse_kl":
            return -np.expm1((p * np.log1p(t[:, None] * gaps)).sum(-1) - radius) / t
        if name == "forward_kl":
            return (radius + np.log((p * np.exp(-t[:, None] * gaps)).sum(-1))) / t
        return np.sqrt((1 + radius) * (p * np.maximum(t[:, None] - gaps, 0) ** 2).sum(-1)) - t

    return mean + np.minimum(
        lowest(dual, -22 * ones, 14 * ones if name == "chi2" else 22 * ones), 0
    )


def awkward_rows(rng, states, count, width=4):
    values = [rng.random(states), rng.integers(0, 4, states) / 3, rng.random(states) ** 12]
    values = np.float32(rng.permutation(np.append(values[rng.integers(3)][2:], [0, 1])))
    listed = np.argsort(
        rng.random((count, states)) - (values == 1) * (rng.random((count, 1)) < 0.4)
    )
    visits = np.floor(10 ** rng.uniform(-1, rng.uniform(0, 7, (count, 1)), (count, width)))
    visits[:, 1] += 1
    return values, listed[:, :width], visits, 10 ** rng.uniform(-8, 2.5, count)


@pytest.mark.parametrize(
    "states", [20, *(pytest.param(x, marks=pytest.mark.slow) for x in (5, 100, 1000))]
)
@pytest.mark.parametrize("name", ["bernstein", "chi2", "reverse_kl", "forward_kl"])
def test_conjugates_are_close_and_never_too_low(name, states):
    confidence, rng, count = SETS[name], np.random.default_rng(states), 8000 // states
    conjugate = jax.jit(confidence.conjugate_rows)
    for _ in range(6):
        values, listed, visits, radius = awkward_rows(rng, states, count)
        total = visits.sum(-1) + confidence.smoothing * states
        dense = np.full((count, states), confidence.smoothing)
        np.put_along_axis(dense, listed, visits + confidence.smoothing, -1)
        floor = jnp.asarray(1 / total) if confidence.smoothing else None
        rows = Rows(
            jnp.asarray(values[listed]),
            jnp.asarray(visits / total[:, None]),
            jnp.asarray(values),
            floor,
        )
        errors = conjugate(rows, jnp.asarray(radius)) - oracle(
            name, 1 - values.astype(float), dense / total[:, None], radius
        )
        assert -4e-6 < errors.min() <= errors.max() < 1e-5  # ln(1e8) rounds by 2e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bernstein", "chi2", "reverse_kl", "forward_kl"])
def test_the_oracles_agree_with_cvxpy(name):
    rng = np.random.default_rng(0)
    for radius in 1e-3, 0.05, 0.7:
        values, center = np.append(rng.random(7), [0, 1]), rng.dirichlet(np.ones(9))
        found = oracle(name, 1 - values, center[None], np.array([radius]))[0]
        assert found == pytest.approx(solved(name, values, center, radius), abs=1e-6)


@pytest.mark.parametrize("states", [6, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["reverse_kl", "forward_kl"])
def test_maximizers_lie_in_the_set_and_attain_the_conjugate(name, states):
    confidence, rng, count = SETS[name], np.random.default_rng(states), 6000 // states
    maximizer = jax.jit(confidence.maximizer_rows)
    for _ in range(6):
        values, listed, visits, radius = awkward_rows(rng, states, count)
        dense = np.full((count, states), confidence.smoothing)
        np.put_along_axis(dense, listed, visits + confidence.smoothing, -1)
        p, gaps = dense / dense.sum(-1, keepdims=True), 1 - values.astype(float)
        rows = Rows(jnp.asarray(values)[None], jnp.asarray(p), jnp.asarray(values))
        q = np.asarray(maximizer(rows, jnp.asarray(radius)), float)
        assert all(holds(name, *row) for row in zip(q, p, radius, strict=True))
        np.testing.assert_allclose((p - q) @ gaps, oracle(name, gaps, p, radius), atol=1e-5)
