"""The methods over many rows, on sparse rows, against the same methods on one dense row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.confidence import L1, Bernstein, ChiSquared, FDivergence, ForwardKL, ReverseKL

HELLINGER = FDivergence(lambda u: (jnp.sqrt(u) - 1) ** 2, ReverseKL().width)
SETS = [L1(), Bernstein(), ForwardKL(), ReverseKL(), ChiSquared(), HELLINGER]


def counts_in(mdp, seed):
    """Every row has visits; a third have them all on one state."""
    rng, counts = np.random.default_rng(seed), rl.Counts.create(mdp.spec(1))
    slots = rng.integers(0, 9, counts.sparse().shape) ** 2
    slots[::3] = 0
    slots[..., 0] += 1
    return counts.replace(_slots=jnp.asarray(slots, jnp.int32))


def test_the_box_gives_unlisted_states_their_width():
    """All mass is on the value 0. It gives up 0.1, which goes to the value 1."""
    rows = rl.confidence.Rows(jnp.zeros((1, 1)), jnp.ones((1, 1)), jnp.linspace(0, 1, 6))
    assert Bernstein().conjugate_rows(rows, jnp.array([0.1])) == pytest.approx(0.1)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("confidence", SETS, ids=lambda x: type(x).__name__)
@pytest.mark.parametrize("smoothing", [0.0, 1.0])
@pytest.mark.parametrize(
    "size",
    [(20, 3), *(pytest.param(x, marks=pytest.mark.slow) for x in [(6, 2), (5, 5), (90, 4)])],
    ids=str,
)
def test_sparse_rows_give_what_dense_ones_do(confidence, smoothing, size):
    states, rng = size[0], np.random.default_rng(0)
    counts = counts_in(rl.envs.garnet(states, 2, size[1], 2), 1)
    weights = np.asarray(counts.dense()) + smoothing
    centers = weights / weights.sum(-1, keepdims=True)
    radius = jnp.asarray(10 ** rng.uniform(-4, 0.5, (states, 2)), float)

    @jax.jit
    def both(values):
        def on_each(method):
            return jax.vmap(jax.vmap(lambda p, x: method(values, p, x)))(centers, radius)

        rows, names = counts.rows(values, smoothing), ("conjugate", "bound", "leading")
        sparse = [getattr(confidence, f"{name}_rows")(rows, radius) for name in names]
        return jnp.stack(sparse), jnp.stack([on_each(getattr(confidence, x)) for x in names])

    for values in rng.random(states), rng.integers(0, 3, states) / 2:
        np.testing.assert_allclose(*both(jnp.asarray(values, float)), atol=2e-5, rtol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("confidence", SETS, ids=lambda x: type(x).__name__)
def test_a_maximizer_takes_a_floor_and_refuses_sparse_rows(confidence):
    values, radius = jnp.linspace(0, 1, 5), jnp.full((5, 2), 0.1)
    with pytest.raises(ValueError, match="list 2 of 5 states"):
        confidence.maximizer_rows(counts_in(rl.envs.garnet(5, 2, 2, 2), 0).rows(values), radius)
    counts = counts_in(rl.envs.garnet(5, 2, 5, 2), 0)
    weights = counts.dense()[1, 0] + 1
    found = jax.jit(confidence.maximizer_rows)(counts.rows(values, 1.0), radius)[1, 0]
    expected = confidence.maximizer(values, weights / weights.sum(), 0.1)
    np.testing.assert_allclose(found, expected, atol=1e-5)
