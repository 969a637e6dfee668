"""Posterior draws by broken sticks, against NumPy's dense Dirichlet."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

import jaxopt_rl as rl
from jaxopt_rl.agents.tabular.sticks import SparseDraw
from tests.support import keys


def test_a_rows_value_has_the_dense_draws_distribution():
    states, rng = 40, np.random.default_rng(0)
    counts = rl.Counts.create(rl.envs.garnet(states, 1, 3, 2).spec(1))
    seen = [[0, 0, 0], [1, 0, 0], [2, 1, 0], [50, 3, 700]]
    counts = counts.replace(_slots=counts._slots.at[:4, 0].set(jnp.array(seen)))
    values = jnp.asarray(rng.random(states) ** 4, float)
    draws = jax.jit(
        jax.vmap(lambda key: SparseDraw.create(key, counts).expect(counts, values)[:4, 0])
    )(keys(20_000))
    for ours, row in zip(
        np.asarray(draws, float).T, np.asarray(counts.dense())[:4, 0], strict=True
    ):
        theirs = rng.dirichlet(row + 1 / states, 100_000) @ np.asarray(values, float)
        # The sparse prior leaves atoms in this distribution, which rounding would split.
        assert scipy.stats.ks_2samp(ours.round(4), theirs.round(4)).pvalue > 1e-3
