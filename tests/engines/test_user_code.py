"""What users write in an agent means on each engine what it means under `jax.vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn, random
from jax.scipy import linalg, special

from jaxopt_rl.engines.contract import Unsupported
from tests.engines.driving import RUNS, assert_close, case_of, on_kernel, on_lanes, on_xla

RNG = np.random.default_rng(0)
SHARED = [RNG.normal(size=(4, 5)).astype(np.float32)]
OWN = [RNG.normal(size=(RUNS, 4, 5)).astype(np.float32), np.arange(RUNS, dtype=np.int32) - 7]


def sampler(function):
    return lambda w, x, i: function(random.key(i), abs(x[0]) + 0.1)


def definite(x):
    return x @ x.T + jnp.eye(len(x))


def rounding(w, x, i):
    halves = jnp.round(4 * x) / 2
    return [
        *(f(halves) for f in (jnp.round, lax.round, jnp.trunc, jnp.sign, jnp.signbit)),
        *(halves // 0.75, halves % -2, i // 3, i % -3, i // 0, jnp.power(i, 3), 2 ** abs(i)),
        *(x**-2, jnp.nextafter(x, w).view(jnp.int32), jnp.copysign(w, x), jnp.frexp(x)),
        *(jnp.nan_to_num(x / 0), (x * 1e10).astype(jnp.uint32), (x * 200).astype(jnp.int8)),
    ]


CASES = {
    "rounding": rounding,
    "statistics": lambda w, x, i: [
        *(f(x, axis=1) for f in (jnp.mean, jnp.var, jnp.std, jnp.prod, jnp.median, jnp.ptp)),
        *(jnp.quantile(x, 0.3), jnp.linalg.norm(x), jnp.cov(x), jnp.average(x, weights=abs(w))),
        *(jnp.bincount(x.argmax(0), length=4), jnp.nanmax(jnp.log(x)), jnp.count_nonzero(x > w)),
    ],
    "shapes": lambda w, x, i: [
        *(jnp.roll(x, i, 1), jnp.tile(x, (2, 1)), jnp.repeat(x, 2, 0), jnp.flip(x), jnp.tril(x)),
        *(jnp.diag(x[0]), jnp.trace(x), jnp.pad(x, 1, "edge"), jnp.diff(x), jnp.unstack(x)),
        *(jnp.outer(x[0], w[1]), jnp.kron(x[:2], w[:2]), jnp.linspace(x[0, 0], 3, 4), x[:0].sum()),
        *(jnp.einsum("ab,cb,cd->ad", x, w, x), lax.reshape(x, (20,), (1, 0)), x[:0] @ w.T),
    ],
    "order": lambda w, x, i: [
        *(jnp.sort(jnp.log(x)), jnp.argsort(x.round(), 0, descending=True), lax.top_k(x, 2)),
        *(jnp.log(x).argmax(1), (x > 0).argmin(0), jnp.cumsum(x), jnp.cumprod(x, 1)),
        *(lax.cumlogsumexp(x, 1), jnp.sort(x[:, :1]), jnp.lexsort(x.round())),
    ],
    "searches": lambda w, x, i: [
        *(jnp.searchsorted(x[0].sort(), w[1], method=m) for m in ("scan", "sort", "compare_all")),
        *(jnp.interp(x[1], w[0].sort(), w[1]), jnp.digitize(x, w[0].sort()), jnp.isin(i, w // 1)),
        *(jnp.nonzero(x > 0, size=6), jnp.unique(x.round(), size=3)),
    ],
    "indices": lambda w, x, i: [
        *(x[i], w[:, i], x[i, -i], x[0][jnp.array([i, 2 * i])], jnp.take(x, i, 1), x.at[i].set(1)),
        *(x.at[i, 2].add(w[0, 0]), x.at[:, i].divide(2), x.at[1:3].max(w[:2]), x.at[i].power(2)),
        *(jax.ops.segment_sum(x, x.argmax(1), 3), lax.dynamic_slice(x[0, 0], (), ())),
        *(x.at[i].get(mode="fill", fill_value=7), jnp.array([1, 0.5, 0.1, 0])[i + x.argmax(1)]),
    ],
    "linear algebra": lambda w, x, i: [
        *(jnp.linalg.solve(x[:, :4] + 4 * jnp.eye(4)[::-1], w), jnp.linalg.inv(definite(x))),
        *(jnp.linalg.cholesky(definite(x)), jnp.linalg.cholesky(-definite(x))),
        *(jnp.linalg.slogdet(definite(x)), jnp.linalg.det(x[:, 1:]), jnp.linalg.det(x[:2, :2])),
        linalg.cho_solve(linalg.cho_factor(definite(x)), w[:, 0]),
        linalg.solve_triangular(definite(x), w, trans=1, unit_diagonal=True),
        lax.linalg.triangular_solve(definite(x), w.T, lower=True),
    ],
    "networks": lambda w, x, i: [
        *(f(x) for f in (nn.softmax, nn.log_softmax, nn.relu, nn.sigmoid, nn.softplus, nn.gelu)),
        *(nn.elu(x), nn.one_hot(i, 4), nn.logsumexp(x), nn.standardize(x), special.ndtr(x)),
        *(special.xlogy(abs(x), abs(w)), special.betaln(abs(x), 2), special.entr(abs(x))),
        jax.grad(lambda x: jax.checkpoint(lambda x: nn.relu(jnp.tanh(x @ w.T))[i].sum())(x))(x),
    ],
    "loops under vmap": lambda w, x, i: [
        jax.vmap(lambda row: lax.while_loop(lambda r: abs(r).sum() < 9, lambda r: 2 * r, row))(x),
        jax.vmap(lambda row: lax.cond(row[0] > 0, jnp.cumsum, jnp.negative, row))(x),
        lax.associative_scan(jnp.add, x),
    ],
    "plain draws": sampler(
        lambda key, p: [
            *(f(key, (3,)) for f in (random.uniform, random.normal, random.gumbel)),
            *(random.exponential(key), random.laplace(key), random.cauchy(key)),
            *(random.randint(key, (4,), -2, 9), random.bernoulli(key, p / 3)),
        ]
    ),
    "choices": sampler(
        lambda key, p: [
            *(random.categorical(key, p), random.permutation(key, p), random.choice(key, 5, p=p)),
            random.choice(key, 5, (2,), replace=False),
            random.uniform(random.fold_in(random.PRNGKey(p.argmax()), 3)),
        ]
    ),
    "normal kin": sampler(
        lambda key, p: [
            *(random.truncated_normal(key, -p, 1.0), random.geometric(key, p / 4)),
            random.multivariate_normal(key, p[:2], jnp.diag(p[:2]) + 0.05),
        ]
    ),
    "gamma": sampler(lambda key, p: random.gamma(key, p)),
    "beta": sampler(lambda key, p: random.beta(key, p, 2.0)),
    "dirichlet": sampler(lambda key, p: random.dirichlet(key, p)),
    "t": sampler(lambda key, p: random.t(key, 3 + p, p.shape)),
    # With rates on both sides of 10 in one call, JAX's draws hang on the rounding of large sums.
    "poisson": sampler(lambda key, p: [random.poisson(key, x) for x in (2 * p, 10 + 9 * p)]),
    "binomial": sampler(lambda key, p: random.binomial(key, 60, p / 4)),
}
SLOW = "beta", "dirichlet", "t", "binomial"


@functools.cache
def expected(name):
    case = case_of(CASES[name], SHARED, OWN)
    return case, on_xla(case)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in CASES]
)
def test_on_the_kernel(name):
    case, results = expected(name)
    assert_close(on_kernel(case), results, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_in_lanes(name):
    case, results = expected(name)
    assert_close(on_lanes(case), results, 2e-5)


def with_a_reference(x):
    reference = jax.new_ref(x)
    reference[0] += 1
    return reference[...]


def printing_in_a_loop(x):
    lax.fori_loop(0, 2, lambda k, _: jax.debug.print("{}", k), None)
    return x


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: jax.pure_callback(np.sin, x, x), "pure_callback"),
        (lambda x: (jax.debug.print("{}", x), x), "debug_"),
        (printing_in_a_loop, "debug_"),
        (with_a_reference, "ref"),
        (lambda x: x.astype(jnp.float16).astype(float), "float16"),
        (lambda x: jnp.fft.fft(x).real, "complex64"),
        (lambda x: x * random.uniform(random.key(x.argmax(), impl="rbg")), "rbg"),
        (lambda x: jnp.linalg.eigh(definite(x)), "eigh"),
        (lambda x: jnp.convolve(x[0], x[1]), "conv_general_dilated"),
        (lambda x: x.at[x.argmax()].apply(jnp.sin), "apply"),
        (lambda x: x.view(jnp.uint8), "bitcast"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, named):
    with pytest.raises(Unsupported, match=named):
        on_kernel(case_of(function, [], OWN[:1]))
