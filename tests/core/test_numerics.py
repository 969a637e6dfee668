import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from jaxopt_rl.core import threefry
from jaxopt_rl.core.gamma import log_gamma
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


@pytest.mark.parametrize("concentration", [0.002, 1 / 6, 1.0, 3.5, 1e6])
def test_gamma_draws(concentration):
    draws = jax.jit(log_gamma)(jax.random.key(0), jnp.full(10**5, concentration))
    law = scipy.stats.loggamma(concentration)
    assert scipy.stats.kstest(np.asarray(draws, float), law.cdf).pvalue > LEVEL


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
