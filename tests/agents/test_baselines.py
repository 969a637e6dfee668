import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.agents.histories import random_episodes, state_after
from tests.support import awkward_mdp, keys, staged, values_of

A, KEY = rl.agents, jax.random.key(0)
COIN = rl.MDP.from_arrays(np.full((2, 1, 2), 0.5), [[0.0], [1.0]], horizon=2)


def after(agent, mdp, *episodes):
    """The state after episodes of (states, rewards), in an MDP with one action."""
    spec = mdp.spec(10)
    state = agent.init(KEY, spec)
    for states, rewards in episodes:
        states = jnp.array(states)
        path = rl.Trajectory(states, jnp.zeros(len(rewards), int), jnp.array(rewards), states[1:])
        state = agent.update(KEY, state, spec, 0, path)
    return jax.jit(jax.vmap(lambda key: agent.plan(key, state, spec, 0).q_values))(keys(40_000))


@pytest.mark.slow
def test_psrl_draws_from_the_posterior():
    history = [([0, 1, 1], [0.0, 1.0])] * 3 + [([0, 0, 1], [0.0, 0.0])]
    # With known rewards, Q_0(0) is the drawn P(1 | 0): Beta(4 + 1/2, 1 + 1/2).
    moves = after(A.psrl(known_rewards=True), COIN, *history)[:, 0, 0, 0]
    assert (moves.mean(), moves.var()) == pytest.approx((0.75, 0.75 * 0.25 / 7), rel=0.03)
    rewards = after(A.psrl(), COIN, *history)[:, 1, 1, 0]  # Beta(1 + 3, 1)
    assert (rewards.mean(), rewards.var()) == pytest.approx((0.8, 0.8 * 0.2 / 6), rel=0.03)
    # Five zeros and the prior's 1: a Student t with 6 degrees and scale^2 = (1 + 5/6)/36.
    rewards = after(A.psrl(reward_prior="normal_gamma"), COIN, *history)[:, 1, 0, 0]
    assert (rewards.mean(), rewards.var()) == pytest.approx((1 / 6, 11 / 6 / 36 * 1.5), rel=0.05)


def test_psrl_takes_a_weight_for_each_transition():
    history, prior = [([0, 1, 1], [0.0, 1.0])] * 3, np.array([[[2.0, 1.0]], [[0.0, 1.0]]])
    q_values = after(A.psrl(prior, known_rewards=True), COIN, *history)[:, 0, :, 0]
    moves = q_values[:, 0]  # Beta(1 + 3, 2)
    assert (moves.mean(), moves.var()) == pytest.approx((2 / 3, 2 / 9 / 7), rel=0.03)
    assert (q_values[:, 1] == 2).all()  # state 1 never leaves
    for bad in -prior, 0 * prior, [], [1, np.nan]:
        with pytest.raises(ValueError, match="prior"):
            A.psrl(bad)
    with pytest.raises(ValueError, match=r"prior has shape \(3,\)"):
        after(A.psrl(np.ones(3)), COIN)


@pytest.mark.slow
def test_opsrl_takes_the_best_of_its_draws():
    history = [([0, 0, 0], [0.0, 0.0])] * 2
    # State 0 has only led to itself, 4 times. The imaginary state gets Beta(1, 4), and pays 1.
    best = after(A.opsrl(3, known_rewards=True), COIN, *history)[:, 0, :, 0]
    assert best[:, 0].mean() == pytest.approx(3 / 5 - 3 / 9 + 1 / 13, rel=0.01)
    assert (best[:, 1] == 2).all()  # without visits, it leads there for certain
    rewards = after(A.opsrl(3), COIN, *history)[:, 1, :, 0]  # of Beta(1, 5), and of Beta(1, 1)
    assert rewards.mean(0) == pytest.approx([3 / 6 - 3 / 11 + 1 / 16, 3 / 4], rel=0.01)


@pytest.mark.slow
def test_lsvi_phe_draws_as_refits_to_perturbed_histories_do():
    features, history = np.array([[0.6, 0.8], [1.0, 0.0]]), [([0, 1, 0], [0.5, 0.5])] * 4
    agent = A.lsvi_phe(2, ridge=0.5, scale=0.2)
    ours = after(agent, COIN.with_features(features), *history)[..., 0]
    rng, rows, values = np.random.default_rng(0), features[[0, 1] * 4], np.zeros((40_000, 2))
    for left in 1, 2:
        targets = 0.5 + values[:, None, [1, 0] * 4] + 0.2 * left * rng.normal(size=(40_000, 2, 8))
        sums = targets @ rows + 0.2 * left * 0.5**0.5 * rng.normal(size=(40_000, 2, 2))
        fits = sums @ np.linalg.inv(rows.T @ rows + 0.5 * np.eye(2)) @ features.T
        values = fits.max(1).clip(0, left)
        np.testing.assert_allclose(ours[:, -left].mean(0), values.mean(0), atol=0.005)
        np.testing.assert_allclose(np.cov(ours[:, -left].T), np.cov(values.T), atol=0.001)


def test_ucbmq_matches_the_online_recursion():
    mdp, agent = awkward_mdp(), A.ucbmq(scale=0.3)
    paths, left, available = random_episodes(mdp, 200), np.arange(4, -1, -1.0), staged(mdp)[2]
    q, visits, bias = np.zeros((4, 7, 3)), np.zeros((4, 7, 3)), np.zeros((4, 7, 3, 7))
    upper, v = np.where(available, left[:4, None, None], -np.inf), np.repeat(left[:, None], 7, 1)
    for states, actions, rewards, _ in zip(*jax.device_get(jax.tree.leaves(paths)), strict=True):
        for h, following in enumerate(states[1:]):
            row = h, states[h], actions[h]
            visits[row] = n = visits[row] + 1
            alpha, gamma, ahead = 1 / n, 4 * (n - 1) / (n * (4 + n)), v[h + 1, following]
            q[row] = (1 - alpha) * q[row] + alpha * (rewards[h] + ahead)
            q[row] += gamma * (ahead - bias[row][following])
            bias[row] = (alpha + gamma) * v[h + 1] + (1 - alpha - gamma) * bias[row]
            upper[row] = q[row] + min(0.3 / n**0.5 + left[h] / n, left[h])
            v[row[:2]] = np.clip(upper[row[:2]].max(), 0, v[row[:2]])
    state = state_after(agent, mdp.spec(200), paths)
    np.testing.assert_allclose(agent.plan(KEY, state, mdp.spec(200), 0).q_values, upper, atol=1e-5)
    np.testing.assert_allclose(state.values, v, atol=1e-5)


def test_rlsvi_adds_independent_noise_at_each_stage():
    q_values = after(A.rlsvi(scale=0.5), COIN, *[([1, 1, 1], [1.0, 1.0])] * 4)[..., 0]
    np.testing.assert_allclose(q_values.mean(0), [[0, 2], [0, 1]], atol=0.02)
    np.testing.assert_allclose(q_values.var(0), [[1, (1 + 0.25) / 9], [0.25, 0.25 / 9]], rtol=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("bonus", ["hoeffding", "simplified"])
def test_q_learning_matches_the_online_recursion(bonus):
    mdp, agent, horizon = rl.envs.garnet(4, 2, 3, 3), A.ucb_q(bonus, scale=0.02), 3
    spec, left = mdp.spec(60), np.arange(3, -1, -1)
    state, update = agent.init(KEY, spec), jax.jit(agent.update)
    q, visits = np.broadcast_to(left[:, None, None], (4, 4, 2)).astype(float), np.zeros((3, 4, 2))
    paths = jax.vmap(lambda key: rl.rollout(key, mdp, np.full((3, 4, 2), 0.5)))(keys(60))
    for path in zip(*jax.device_get(jax.tree.leaves(paths)), strict=True):
        state = update(KEY, state, spec, 0, rl.Trajectory(*path))
        for h, (s, a, reward) in enumerate(zip(*path[:3], strict=False)):
            visits[h, s, a] = t = visits[h, s, a] + 1
            extra = 0.02 * np.sqrt(27 * np.log(3 * 4 * 2 * 3 * 60 / 0.05) / t)
            if bonus == "simplified":
                extra = min(0.02 / np.sqrt(t) + left[h] / t, left[h])
            ahead = min(left[h + 1], q[h + 1, path[0][h + 1]].max())
            q[h, s, a] += (horizon + 1) / (horizon + t) * (reward + ahead + extra - q[h, s, a])
    np.testing.assert_allclose(agent.plan(KEY, state, spec, 60).q_values, q[:3], atol=1e-5)


def test_epsilon_greedy_pays_the_regret_of_its_randomized_policy():
    mdp = awkward_mdp()
    available = staged(mdp)[2]
    uniform = available / available.sum(-1, keepdims=True)
    loss = np.asarray(mdp.initial) @ (values_of(mdp) - values_of(mdp, uniform))[0]
    result = rl.run(KEY, A.epsilon_greedy(1.0), mdp, num_episodes=5)
    np.testing.assert_allclose(result.regret, loss * np.arange(1, 6), rtol=1e-5)


@pytest.mark.parametrize(
    ("agent", "mean", "error", "deviation"),
    [
        (rl.agents.greedy_ucbvi(ties="first", pooled=False), 1278, 10, 72),  # rlberry-scool
        (rl.agents.randql(ties="first"), 1944, 13, 92),  # the authors' code, d-tiapkin/rand-ql
    ],
    ids=["greedy_ucbvi", "randql"],
)
def test_regret_on_river_swim_is_that_of_the_reference(agent, mean, error, deviation):
    data = rl.sweep(
        {"a": agent}, {"e": rl.envs.river_swim()}, seeds=128, num_episodes=1000, engine="kernel"
    )
    assert abs(data.regret[0, 0, :, -1].mean() - mean) < 4 * np.hypot(error, deviation / 128**0.5)


def test_greedy_ucbvi_by_hand():
    """One action. State 0 leads to state 1, which then pays 0.25."""
    spec, key = rl.Spec.create(2, 1, horizon=2, num_episodes=9), jax.random.key(0)
    agent, path = (
        rl.agents.greedy_ucbvi(scale=0.0),
        rl.Trajectory.from_steps(spec, [0, 1, 1], [0, 0], [0, 0.25]),
    )
    update = jax.jit(lambda state: agent.update(key, state, spec, 0, path))
    state = agent.init(key, spec)
    for _ in range(5):
        state = update(state)
    # The fifth episode sees four visits. V_1 had fallen to 0.25 + 1/3 in the fourth.
    np.testing.assert_allclose(
        state.values, [[2 / 4 + 0.25 + 1 / 3, 2], [1, 0.25 + 1 / 4], [0, 0]], 1e-6
    )


def test_update_gets_the_plan_that_was_played():
    class Keeper(rl.Agent):
        def init(self, key, spec):
            return 0.0

        def plan(self, key, state, spec, episode):
            return rl.Plan(
                np.zeros((spec.horizon, spec.num_states), int), info=jax.random.uniform(key)
            )

        def update(self, key, state, spec, episode, trajectory, *, plan):
            return plan.info

    loop = rl.learner(Keeper(), rl.envs.river_swim(2, 1), budget=1)
    state, outcome = jax.jit(loop.step)(jax.random.key(0), 0.0, 0)
    assert 0 < state == outcome.plan.info
