import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_rl as rl
from tests.linear.settled import feature_rows, gram_norms, visits

Ellipsoid = rl.linear.Ellipsoid


@jax.jit
def feed(rows, batches, ridge):
    def add(ellipsoid, batch):
        return ellipsoid.reanchor().update(rows[batch]), None

    # It ends on a batch with no anchor after it, where the drift is greatest.
    return jax.lax.scan(add, Ellipsoid.create(16, ridge), batches)[0]


def gram_of(rows, visited, ridge=1.0):
    return ridge * np.eye(16) + rows.T * np.bincount(visited.ravel(), minlength=64) @ rows


def test_a_case_worked_by_hand():
    ellipsoid = Ellipsoid.create(2, ridge=2.0).update([[1.0, 1.0], [0.0, 0.0]])  # [[3, 1], [1, 3]]
    np.testing.assert_allclose(ellipsoid.norm([[1, 1], [1, -1]]) ** 2, [0.5, 1], rtol=1e-6)
    np.testing.assert_allclose(ellipsoid.solve([8, 0]), [3, -1], rtol=1e-6)
    assert ellipsoid.log_det == pytest.approx(np.log(8))


def test_draws_have_the_inverse_as_their_covariance():
    ellipsoid, key = Ellipsoid.create(2, ridge=2.0).update([[1.0, 1.0]]), jax.random.key(0)
    draws = ellipsoid.sample(key, (40_000,))
    # Four standard errors of either.
    np.testing.assert_allclose(draws.mean(0), 0, atol=0.013)
    np.testing.assert_allclose(np.cov(draws.T), np.array([[3, -1], [-1, 3]]) / 8, atol=0.011)
    assert ellipsoid.sample(key).shape == (2,)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**31), st.floats(-4, 2), st.lists(st.booleans(), min_size=1, max_size=8))
def test_it_matches_numpy_whenever_it_is_anchored(seed, exponent, anchors):
    rng, ridge = np.random.default_rng(seed), 10.0**exponent
    ellipsoid, gram = Ellipsoid.create(5, ridge), ridge * np.eye(5)
    for anchor in anchors:
        rows = rng.normal(size=(3, 5))
        ellipsoid, gram = ellipsoid.update(rows), gram + rows.T @ rows
        ellipsoid = ellipsoid.reanchor() if anchor else ellipsoid
    probes = rng.normal(size=(4, 5))
    solved = np.linalg.solve(gram, probes[0])
    np.testing.assert_allclose(ellipsoid.norm(probes), gram_norms(probes, gram), rtol=1e-3)
    np.testing.assert_allclose(ellipsoid.solve(probes[0]), solved, atol=1e-3 * abs(solved).max())
    assert ellipsoid.log_det == pytest.approx(np.linalg.slogdet(gram)[1], abs=1e-3)


@pytest.mark.parametrize(("spread", "ridge"), [(1.0, 1.0), (1e-3, 1.0), (1.0, 1e-6)])
def test_a_million_updates_stay_within_a_percent(spread, ridge):
    rows, visited = feature_rows(spread), visits(3907, 256)
    ellipsoid, gram = feed(rows, visited, ridge), gram_of(rows, visited, ridge)
    probes = np.vstack([rows, np.eye(16)])
    norms = ellipsoid.norm(probes)
    assert norms.dtype == np.float32
    np.testing.assert_allclose(norms, gram_norms(probes, gram), rtol=0.01)
    assert ellipsoid.log_det == pytest.approx(np.linalg.slogdet(gram)[1], abs=0.02)


def test_an_anchor_repairs_a_recursion_that_was_left_too_long():
    rows, visited = feature_rows(1.0), visits(300_000)
    drifted, truth = Ellipsoid.create(16).update(rows[visited]), gram_of(rows, visited)
    assert abs(drifted.norm(rows) / gram_norms(rows, truth) - 1).max() > 0.01
    np.testing.assert_allclose(drifted.reanchor().norm(rows), gram_norms(rows, truth), rtol=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Ellipsoid.create(0), "dim must be a whole number"),
        (lambda: Ellipsoid.create(2, ridge=0), "ridge must be a finite number above 0"),
        (lambda: Ellipsoid.create(10**5), "the limit is"),
        (lambda: Ellipsoid.create(2).update(np.ones((2, 3))), "must have 2 entries"),
        (lambda: Ellipsoid.create(2).norm(np.ones(3)), "must have 2 entries"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
