import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from jaxopt_rl.core import threefry
from jaxopt_rl.core.gamma import coin_posterior, gamma, log_gamma
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.core.tables import inverse_cdf

# Seeds are fixed, and a wrong sampler gives p-values far below this at 10^5 draws.
LEVEL = 1e-3


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_published_vectors(key, counter, expected):
    words = threefry.threefry(jnp.array(key, jnp.uint32), *np.array(counter, np.uint32))
    assert tuple(map(int, words)) == expected


def test_streams_are_uniform_and_uncorrelated():
    draws = [np.asarray(threefry.uniform(jax.random.key(3), (10**5,), i)) for i in range(2)]
    assert scipy.stats.kstest(draws[0], "uniform").pvalue > LEVEL
    assert scipy.stats.pearsonr(*draws).pvalue > LEVEL


def test_normal_draws_with_another_generators_key():
    draws = threefry.normal(jax.random.key(0, impl="rbg"), (10**5,))
    assert scipy.stats.kstest(draws, "norm").pvalue > LEVEL


DRAWS = 10**6


def assert_follows(draws, law):
    """In the body by Kolmogorov and Smirnov's test, and in each tail by its count."""
    draws = np.asarray(draws, float).ravel()
    assert scipy.stats.kstest(draws[: 10**5], law.cdf).pvalue > LEVEL
    for tail in 1e-2, 1e-3, 1e-4, 1e-5:
        for count in (draws < law.ppf(tail)).sum(), (draws > law.isf(tail)).sum():
            assert scipy.stats.binomtest(count, len(draws), tail).pvalue > LEVEL / 10


@pytest.mark.parametrize("draw", [threefry.normal, threefry.many_normals])
def test_normal_draws(draw):
    draws = np.asarray(draw(jax.random.key(0), (DRAWS // 2 + 1, 3)))
    assert_follows(draws, scipy.stats.norm())
    pairs = draws.ravel()[:-1].reshape(-1, 2)  # neighbours are independent, in size too
    assert_follows((pairs**2).sum(-1), scipy.stats.chi2(2))
    assert_follows(pairs.sum(-1), scipy.stats.norm(scale=2**0.5))


@pytest.mark.parametrize("shape", [1.0, 1.5, 2.0, 7.0, 300.0, 1e6, 2e9])
def test_gamma_draws(shape):
    assert_follows(
        jax.jit(gamma)(jax.random.key(0), jnp.full(DRAWS, shape)), scipy.stats.gamma(shape)
    )


@pytest.mark.parametrize("shape", [1e-6, 0.002, 1 / 6, 0.9, 3.5, 1e6])
def test_logarithms_of_gamma_draws(shape):
    draws = jax.jit(log_gamma)(jax.random.key(0), jnp.full(DRAWS, shape))
    assert_follows(draws, scipy.stats.loggamma(shape))


@pytest.mark.slow
def test_the_public_draws_take_any_shape():
    key, shapes = jax.random.key(0), jnp.tile(jnp.array([0.3, 2.5, 0, -1]), (DRAWS // 4, 1))
    small, large, none, invalid = jax.jit(rl.draws.gamma)(key, shapes).T
    assert_follows(small, scipy.stats.gamma(0.3))
    assert_follows(large, scipy.stats.gamma(2.5))
    assert not none.any() and np.isnan(invalid).all()
    draws = jax.jit(rl.draws.beta)(key, shapes, 4.0)
    assert_follows(draws[:, 0], scipy.stats.beta(0.3, 4))
    assert np.isnan(draws[:, 2:]).all()


def test_a_shape_that_is_no_number_ends_the_search():
    shapes = jnp.array([0, jnp.nan, jnp.inf])
    np.testing.assert_array_equal(gamma(jax.random.key(0), shapes), shapes)


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (0, 5), (7, 0), (0, 1e7), (1, 1), (30, 900)])
def test_beta_draws(wins, losses):
    counts, law = (
        (jnp.full(DRAWS, x, float) for x in (wins, losses)),
        scipy.stats.beta(1 + wins, 1 + losses),
    )
    assert_follows(jax.jit(coin_posterior)(jax.random.key(0), *counts), law)


def test_a_sum_of_ten_million_terms_keeps_its_digits():
    total = jax.jit(lambda x: jax.lax.fori_loop(0, 10**7, lambda _, s: s.add(x), Sum.zeros()))(0.1)
    assert total.total == pytest.approx(1e6, rel=1e-7)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=20).filter(any))
def test_inverse_cdf_equals_searchsorted(weights):
    edges = np.ones(20, np.float32)
    edges[: len(weights)] = np.cumsum(weights) / sum(weights)
    draws = np.linspace(0, 1, 64, endpoint=False, dtype=np.float32)
    found = inverse_cdf(lambda i: jnp.asarray(edges)[i], len(weights), jnp.asarray(draws))
    np.testing.assert_array_equal(found, np.searchsorted(edges, draws, side="right"))


def test_with_rbg_keys_a_run_does_not_depend_on_the_others():
    keys = jax.vmap(lambda seed: jax.random.key(seed, impl="rbg"))(jnp.arange(3))
    together = jax.jit(jax.vmap(lambda key: threefry.bits(threefry.subkey(key, 5), (4,))))
    np.testing.assert_array_equal(together(keys)[2], together(keys[::-1])[0])
    assert len(np.unique(together(keys))) == 12
