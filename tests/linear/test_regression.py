"""Weighted rows, and features that are fewer than their dimension, against plain NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_rl as rl
from tests.linear.settled import gram_norms

Regression = rl.linear.Regression


@jax.jit
def learned(spec, paths, weights, ridge):
    def add(state, episode):
        return state.update(spec, *episode), None

    first = Regression.create(spec, ridge)
    return jax.lax.scan(add, first, (np.arange(len(weights)), paths, weights))[0].estimate()


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("states", "dim"), [(4, 9), (5, 3), (30, 3)])
@settings(max_examples=5)
@given(seed=st.integers(0, 999), exponent=st.floats(-3, 1))
def test_weighted_regressions(states, dim, seed, exponent):
    """The sizes take in turn the span of the features, all targets at once, and a late solve."""
    rng, ridge = np.random.default_rng(seed), 10**exponent
    features = rng.dirichlet(np.ones(dim), states)
    features[1] = features[0]
    spec = rl.Spec.create(states, 2, 6, 50, features=features, initial=np.full(states, 1 / states))
    visited, actions = rng.integers(states, size=(50, 7)), rng.integers(2, size=(50, 6))
    rewards, weights, values = (
        rng.random((50, 6)),
        rng.choice([0, 0.3, 5], (50, 6)),
        rng.random(states),
    )
    estimate = learned(
        spec, rl.Trajectory(visited, actions, rewards, visited[:, 1:]), weights, ridge
    )
    probes = np.vstack([features, np.eye(dim)])
    for action in range(2):
        rows, kept = features[visited[:, :-1]], weights * (actions == action)
        gram = ridge * np.eye(dim) + np.einsum("kh,khi,khj->ij", kept, rows, rows)
        sums = np.einsum("kh,khi->i", kept * (rewards + values[visited[:, 1:]]), rows)
        np.testing.assert_allclose(
            estimate.weights(values)[action], np.linalg.solve(gram, sums), atol=2e-3
        )
        np.testing.assert_allclose(
            estimate.norms(probes)[:, action], gram_norms(probes, gram), 1e-3
        )
        own = estimate.spanned().norms(features)[:, action]
        np.testing.assert_allclose(own, gram_norms(features, gram), 1e-3)
        assert estimate.log_det[action] == pytest.approx(np.linalg.slogdet(gram)[1], abs=1e-3)


def test_an_ellipsoids_weights():
    empty = rl.linear.Ellipsoid.create(2)
    np.testing.assert_allclose(
        empty.update(np.eye(2), [3, 8]).norm(np.eye(2)), [1 / 2, 1 / 3], 1e-6
    )
    for wrong in [1, -1], [1, 2, 3], [1, np.nan]:
        with pytest.raises(ValueError, match="weights"):
            empty.update(np.eye(2), weights=wrong)
    assert np.isnan(jax.jit(empty.update)(np.eye(2), np.array([1.0, -1])).log_det)


@pytest.mark.slow
def test_a_million_updates_with_rare_anchors_at_large_d():
    rng = np.random.default_rng(0)
    features = np.float32(rng.dirichlet(np.full(96, 0.3), 128)).astype(float)
    visited = rng.integers(np.where(rng.random((31_271, 33)) < 0.999, 3, 128), dtype=np.int32)
    spec = rl.Spec.create(
        128, 1, 32, len(visited), features=features, initial=np.full(128, 1 / 128)
    )
    rewards, values = rng.random(128)[visited[:, :-1]], rng.random(128)
    paths = rl.Trajectory(visited, 0 * visited[:, 1:], rewards, visited[:, 1:])
    estimate = learned(spec, paths, np.ones(len(visited)), 1e-2)
    states, targets = visited[:, :-1].ravel(), (rewards + values[visited[:, 1:]]).ravel()
    gram = 1e-2 * np.eye(96) + features.T * np.bincount(states) @ features
    fitted = features @ np.linalg.solve(gram, features.T @ np.bincount(states, targets))
    np.testing.assert_allclose(estimate.norms(features)[:, 0], gram_norms(features, gram), 0.01)
    np.testing.assert_allclose(features @ estimate.weights(values)[0], fitted, 0.01, 1e-3)


def test_large_matrices_run_on_xla_one_at_a_time():
    from tests.support import layout_of

    for states, name in (20, "kernel"), (200, "xla"):
        players = {"a": rl.agents.lsvi_ucb()}, {"e": rl.envs.linear_mdp(states, 2, 128, 3)}
        placement = layout_of(*players, seeds=8, num_episodes=1, device="cpu")
        engine = placement.engine(placement.cells[0])
        assert engine.name == name and (name == "kernel" or engine.width == 1)
