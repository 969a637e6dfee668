import jax
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.linear.oracle import explore, fit, norms, plan_after, q_values
from tests.linear.settled import feature_rows, gram_norms, visits


def radii(model, ridge, delta, cover):
    """The self-normalized radius of each pair's regression, as [H, 1, A]."""
    (horizon, _, num_actions), dim = model.rewards.shape, model.gram.shape[-1]
    information = np.linalg.slogdet(model.gram / ridge)[1]
    noise = np.sqrt(information + 2 * np.log(horizon * num_actions / delta) + 2 * cover) / 2
    return ((noise + np.sqrt(ridge * dim)) * np.arange(horizon, 0, -1)[:, None])[:, None]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("form", "pooled", "known_rewards"),
    [
        ("factored", True, False),
        ("factored", False, True),
        ("state_action", True, True),
        ("state_action", False, False),
    ],
)
def test_plans_match_a_regression_on_the_raw_history(form, pooled, known_rewards):
    mdp = rl.envs.linear_mdp(7, 3, 4, 5, form=form)
    history = explore(np.random.default_rng(0), mdp, 600)  # past two anchors of each stage
    model = fit(mdp.features, 3, history, 0.5, pooled)
    if known_rewards:
        model = model._replace(rewards=np.broadcast_to(mdp.rewards, (5, 7, 3)))
    clipped = []
    for scale in (0.0, 0.05, 1.0):
        agent = rl.agents.lsvi_ucb(
            0.5, scale=scale, delta=0.2, pooled=pooled, known_rewards=known_rewards
        )
        plan = plan_after(agent, mdp.spec(600), history)
        bonus = scale * radii(model, 0.5, 0.2, cover=7 * np.log(2)) * norms(model)
        expected = q_values(model, bonus, clip=True)
        np.testing.assert_allclose(plan.q_values, expected, atol=1e-4)
        played = np.take_along_axis(expected, np.asarray(plan.policy)[..., None], -1)[..., 0]
        np.testing.assert_allclose(played, expected.max(-1), atol=1e-4)
        clipped.append((expected[0] == 5).any())
    assert clipped == [False, False, True]


def test_one_hot_features_give_the_tabular_estimate_and_bonus():
    mdp = rl.envs.garnet(5, 2, 3, horizon=4)
    history = explore(np.random.default_rng(0), mdp, 70)
    counts, paid = np.zeros((5, 2, 5)), np.zeros((5, 2))
    np.add.at(counts, (history.states[:, :-1], history.actions, history.states[:, 1:]), 1)
    np.add.at(paid, (history.states[:, :-1], history.actions), history.rewards)
    shrunk, expected, values = counts.sum(-1) + 2.0, np.zeros((4, 5, 2)), np.zeros(5)
    for h in reversed(range(4)):
        expected[h] = np.minimum((paid + counts @ values) / shrunk + 0.3 / np.sqrt(shrunk), 4 - h)
        values = expected[h].max(-1)
    for same in (mdp, mdp.with_features(np.eye(10).reshape(5, 2, 10))):
        plan = plan_after(rl.agents.lsvi_ucb(2.0, beta=0.3), same.spec(70), history)
        np.testing.assert_allclose(plan.q_values, expected, atol=1e-5)


@jax.jit
def learned(agent, spec, history):
    def learn(state, step):
        return agent.update(None, state, spec, *step), None

    episodes = np.arange(len(history.actions))
    state, _ = jax.lax.scan(learn, agent.init(None, spec), (episodes, history))
    return state.estimate()


@pytest.mark.slow
@pytest.mark.parametrize(("spread", "ridge"), [(1.0, 1.0), (1e-3, 1.0), (1e-3, 1e-4)])
def test_bonuses_and_fitted_values_survive_a_million_updates(spread, ridge):
    rows, states = feature_rows(spread), visits(31_255, 33)  # it stops 7 episodes after an anchor
    rng = np.random.default_rng(2)
    rewards, values = rng.random(64)[states[:, :-1]], rng.random(64)
    history = rl.Trajectory(states, 0 * states[:, 1:], rewards, states[:, 1:])
    spec = rl.envs.linear_mdp(64, 1, 16, 32).with_features(rows).spec(len(states))
    estimate = learned(rl.agents.lsvi_ucb(ridge), spec, history)

    visited, targets = states[:, :-1].ravel(), (rewards + values[states[:, 1:]]).ravel()
    gram = ridge * np.eye(16) + rows.T * np.bincount(visited) @ rows
    fitted = rows @ np.linalg.solve(gram, rows.T @ np.bincount(visited, targets))
    np.testing.assert_allclose(estimate.norms(rows)[:, 0], gram_norms(rows, gram), 0.01)
    np.testing.assert_allclose(rows @ estimate.weights(values)[0], fitted, 0.01)


@pytest.mark.slow
def test_it_is_optimistic_at_scale_one_but_not_without_a_bonus():
    def diagnose(seed, scale):
        mdp, agent = rl.envs.linear_mdp(6, 2, 3, 3, seed), rl.agents.lsvi_ucb(1.0, scale=scale)
        result = rl.run(jax.random.key(seed), agent, mdp, num_episodes=3000, diagnostics=True)
        return result.regret, result.diagnostics

    for seed in range(4):
        regret, terms = diagnose(seed, 1.0)
        assert terms.optimism[-1] == terms.covered[-1] == 1
        assert terms.optimistic_value[-1] < 3  # so clipping at H is not what made it optimistic
        assert (regret <= terms.widths + terms.martingale).all()
    _, terms = diagnose(0, 0.0)
    assert terms.optimism[-1] == terms.covered[-1] == 0


@pytest.mark.parametrize("name", ["lsvi_ucb", "eleanor", "lsvi_phe", "neural_lsvi_ucb"])
def test_the_default_ridge_follows_the_scale(name):
    make = getattr(rl.agents, name)
    ridges = [make(scale=scale).ridge for scale in (0, 0.01, 1, 3)]
    assert ridges == pytest.approx([1e-8, 1e-4, 1, 1])
    traced = jax.vmap(lambda scale: make(scale=scale).ridge)(np.array([0, 0.01, 1, 3]))
    np.testing.assert_allclose(traced, ridges, rtol=1e-6)
    assert make(ridge=1, scale=0.01).ridge == 1


def test_features_of_norm_one_are_not_called_small():
    """Two states 0.1 apart in angle, with values 0 and H - 1."""
    features = [[1, 0], [np.cos(0.1), np.sin(0.1)]]
    mdp = rl.MDP.from_arrays([[0], [1]], [[0], [1]], horizon=5, features=features)
    (caveat,) = rl.agents.lsvi_ucb().caveats(mdp)
    assert "nearly collinear" in caveat and "divide" not in caveat


@pytest.mark.parametrize("form", ["factored", "state_action"])
def test_weights_beyond_the_widths_assumption_are_a_caveat(form):
    mdp, agent = rl.envs.linear_mdp(8, 2, 3, 5, form=form), rl.agents.lsvi_ucb()
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    shrunk = mdp.with_features(0.1 * mdp.features)
    for sound in mdp, mdp.with_features(mdp.features @ rotation), rl.envs.river_swim():
        assert agent.caveats(sound) == []
    # The largest weights are those of the constant next value H - 1: rho + 4.
    features, rewards = np.asarray(shrunk.features, float), np.asarray(mdp.rewards)
    table = rewards if form == "factored" else rewards.reshape(-1, 1)
    weights = np.linalg.lstsq(features.reshape(-1, 3), table + 4)[0]
    excess = np.linalg.norm(weights, axis=0).max() / (5 * 3**0.5)
    (caveat,) = agent.caveats(shrunk)
    assert f"reach {excess:.3g} times" in caveat and "divide the features" in caveat
    assert rl.agents.lsvi_ucb(scale=10).caveats(shrunk) == []
