import tracemalloc

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jaxopt_rl as rl

S, A, D, H = 11, 2, 3, 3


def parts(form, stages=(), signed=False):
    """Features, factors and weights, with the tables [H, S, A, S] and [H, S, A] that they mean."""
    rng = np.random.default_rng(0)
    rows, columns = ((S,), (A, D)) if form == "factored" else ((S, A), (D,))
    features = rng.dirichlet(np.ones(D), rows)
    factors = rng.dirichlet(np.ones(S), (*stages, *columns)) * (np.arange(S) % 5 != 0)
    factors, weights = factors / factors.sum(-1, keepdims=True), rng.random((*stages, *columns))
    left, right = ("sd", "ad") if form == "factored" else ("sad", "d")
    transitions = np.einsum(f"{left},...{right}t->...sat", features, factors)
    rewards = np.einsum(f"{left},...{right}->...sa", features, weights)
    if signed:
        turn = np.linalg.qr(rng.normal(size=(D, D)))[0]
        features, factors, weights = features @ turn, turn.T @ factors, weights @ turn
    tables = np.broadcast_to(transitions, (H, S, A, S)), np.broadcast_to(rewards, (H, S, A))
    return (features, factors, weights), *tables


@jax.jit
def observe(mdp):
    """Optimal values, their policy's occupancy, and 20,000 draws of one row at the last stage."""
    solution, keys = rl.solve(mdp), jax.random.split(jax.random.key(0), 20_000)
    draws, _ = jax.vmap(lambda key: mdp.step(key, H - 1, 4, 1))(keys)
    return solution, rl.occupancy(mdp, solution.policy), draws


def assert_behaves_as(mdp, transitions, rewards):
    solution, occupancy, draws = jax.device_get(observe(mdp))
    values, mass = np.zeros(S), np.eye(S)[0]
    for h in reversed(range(H)):
        expected = rewards[h] + transitions[h] @ values
        np.testing.assert_allclose(solution.q_values[h], expected, atol=1e-5)
        values = expected.max(-1)
    for h in range(H):
        pairs = mass[:, None] * np.eye(A)[solution.policy[h]]
        np.testing.assert_allclose(occupancy[h], pairs, atol=1e-6)
        mass = np.einsum("sa,sat->t", pairs, transitions[h])
    # Four standard errors, and so none at all for an impossible state.
    row, shares = transitions[-1, 4, 1], np.bincount(draws, minlength=S) / len(draws)
    assert (abs(shares - row) <= 4 * np.sqrt(row * (1 - row) / len(draws)) + 1e-9).all()


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(
    ("form", "stages"), [("factored", ()), ("factored", (H,)), ("state_action", (H,))]
)
def test_a_factored_mdp_is_the_product_of_its_factors(form, stages, signed):
    factors, transitions, rewards = parts(form, stages, signed)
    mdp = rl.MDP.from_factors(*factors, horizon=H)
    assert mdp.stationary == (not stages)
    assert (factors[1].min() < 0) == signed
    dense = np.broadcast_to(mdp.to_arrays()[0], transitions.shape)
    np.testing.assert_allclose(dense, transitions, atol=1e-6)
    assert_behaves_as(mdp, transitions, rewards)


@pytest.mark.parametrize("level", [0.3, 1.0])
def test_misspecification_mixes_in_one_stray_successor(level):
    options = {"form": "state_action", "seed": 3}
    linear, rewards = rl.envs.linear_mdp(S, A, D, H, **options).to_arrays()
    mdp = rl.envs.linear_mdp(S, A, D, H, misspecification=level, **options)
    mixed = mdp.to_arrays()[0]
    stray = (mixed - (1 - level) * linear) / level
    np.testing.assert_allclose(stray, np.eye(S)[stray.argmax(-1)], atol=1e-5)
    ranks = [np.linalg.matrix_rank(table.reshape(-1, S), 1e-5) for table in (linear, mixed)]
    assert ranks[0] == D < ranks[1]
    assert_behaves_as(mdp, np.stack([mixed] * H), np.stack([rewards] * H))


def largest_array(jaxpr):
    sizes = [name.aval.size for equation in jaxpr.eqns for name in equation.outvars]
    inner = [part for equation in jaxpr.eqns for part in jaxprs_in_params(equation.params)]
    return max([*sizes, *map(largest_array, inner)], default=0)


@pytest.mark.slow
def test_ten_thousand_states_never_need_a_square_table():
    tracemalloc.start()
    mdp = rl.envs.linear_mdp(10_000, 2, 16, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000**2 / 2  # bytes
    for agent in (rl.agents.lsvi_ucb(), rl.agents.eleanor(starts=4)):
        program = jax.make_jaxpr(lambda *args: rl.run(*args, num_episodes=3).regret)
        assert 10_000 < largest_array(program(jax.random.key(0), agent, mdp).jaxpr) < 10**6
    with pytest.raises(ValueError, match="to_arrays would need"):
        mdp.to_arrays()


def spoilt(table, index, value):
    table = table.copy()
    table[index] = value
    return table


FEATURES, FACTORS, WEIGHTS = parts("factored")[0]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (spoilt(FEATURES, (2, 1), np.nan), r"features\[2, 1\] is NaN"),
        (spoilt(FEATURES, 5, [1.5, 2, 0]), r"features\[5\] has norm 2.5.*divide .* by 2.5"),
        (FEATURES[:, 0], r"features has shape \(11,\)"),
        (np.zeros((S, A, D, 1)), r"features has shape \(11, 2, 3, 1\)"),
    ],
)
def test_bad_features_are_refused_by_name(features, message):
    with pytest.raises(ValueError, match=message):
        rl.envs.garnet(S, A).with_features(features)
    with pytest.raises(ValueError, match=message):
        rl.MDP.from_factors(features, FACTORS, WEIGHTS, horizon=H)


def test_the_divisor_in_the_message_mends_the_features():
    mdp, features = rl.envs.garnet(S, A), np.random.default_rng(0).normal(size=(S, A, 40))
    with pytest.raises(ValueError, match="divide the features by") as refusal:
        mdp.with_features(features)
    divisor = float(str(refusal.value).split()[-1].rstrip("."))
    mended = mdp.with_features(features / divisor).features
    assert np.linalg.norm(mended, axis=-1).max() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("factors", "weights", "message"),
    [
        (FACTORS[..., 1:], WEIGHTS, r"factors has shape .*\[A, D, S\]"),
        (FACTORS, WEIGHTS.T, r"reward_weights has shape .*\[A, D\]"),
        (FACTORS * 0.9, WEIGHTS, "sums to 0.9, not 1"),
        (FACTORS - np.eye(S)[0] + np.eye(S)[1], WEIGHTS, "negative probability -1"),
    ],
)
def test_bad_factors_are_refused(factors, weights, message):
    with pytest.raises(ValueError, match=message):
        rl.MDP.from_factors(FEATURES, factors, weights, horizon=H)
