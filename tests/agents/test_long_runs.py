"""float32 after many episodes, and over many stages."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl

KEY = jax.random.key(0)


def bandit(horizon, rewards=(0.5, 0.6)):
    return rl.MDP.from_arrays(np.ones((1, 2, 1)), [rewards], horizon=horizon)


def continued(agent, state, mdp, episodes):
    """The state after more episodes that all take action 1."""
    spec = mdp.spec(10**7)
    steps = np.zeros(mdp.horizon + 1, int), np.ones(mdp.horizon, int), np.full(mdp.horizon, 0.6)
    path = rl.Trajectory.from_steps(spec, *steps)
    return jax.lax.fori_loop(0, episodes, lambda k, x: agent.update(KEY, x, spec, k, path), state)


def test_ucbmqs_average_of_values_does_not_stall():
    """From a late state, against the same recursion in float64. Steps are far below W's ulp."""
    agent, mdp, start, more = rl.agents.ucbmq(scale=0), bandit(2), 3_000_000, 100_000
    state = agent.init(KEY, mdp.spec(1))
    q, w = np.float32([1.2, 0.6]), np.float32(0.61)
    state = state.replace(
        q_values=state.q_values.replace(total=jnp.zeros((2, 1, 2)).at[:, 0, 1].set(q)),
        upper=jnp.zeros((2, 1, 2)),
        values=jnp.array([[1.2], [0.6], [0.0]]),
        bias_values=state.bias_values.replace(total=state.bias_values.total.at[0].set(w)),
        visits=state.visits + start,
    )
    state = continued(agent, state, mdp, more)
    q, w, ahead = float(q[0]), float(w), float(np.float32(0.6))
    for n in range(start + 1, start + more + 1):
        momentum = 2 * (n - 1) / (n * (2 + n))
        q += (0.6 + ahead - q) / n + momentum * (ahead - w)
        w += (1 / n + momentum) * (ahead - w)
    assert w < 0.6091
    assert state.bias_values.total[0, 0, 1, 0] == pytest.approx(w, abs=2e-7)
    assert state.q_values.total[0, 0, 1] == pytest.approx(q, abs=3e-7)


def test_ucb_qs_late_steps_add_up():
    agent, mdp, start, more = rl.agents.ucb_q(scale=0), bandit(1), 10**7, 100_000
    state = agent.init(KEY, mdp.spec(1))
    state = state.replace(q_values=state.q_values.add(-0.39), visits=state.visits + start)
    shrunk = np.prod(1 - 2 / (1 + np.arange(start + 1, start + more + 1)))
    found = continued(agent, state, mdp, more).q_values.total[0, 0, 1]
    assert found == pytest.approx(0.6 + 0.01 * shrunk, abs=2e-7)


def test_late_rewards_still_count():
    agent, mdp = rl.agents.ucbvi(), bandit(1)
    state = agent.init(KEY, mdp.spec(1))
    state = state.replace(_slots=state._slots + 10**8, _rewards=state._rewards.add(5e7))
    assert continued(agent, state, mdp, 10**5).total_rewards[0, 1] == pytest.approx(5e7 + 6e4, 1e-7)


class Stubborn(rl.Agent):
    """Takes action 0, and keeps every kind of statistic."""

    def init(self, key, spec):
        posterior = rl.agents.psrl(reward_prior="normal_gamma").init(key, spec)
        return posterior, rl.linear.Regression.create(spec)

    def plan(self, key, state, spec, episode):
        return rl.Plan(jnp.zeros((spec.horizon, spec.num_states), int))

    def update(self, key, state, spec, episode, trajectory):
        return state[0].update(key, trajectory), state[1].update(spec, episode, trajectory)


@pytest.mark.slow
def test_sums_over_100_000_stages_do_not_drift():
    result = rl.run(KEY, Stubborn(), bandit(100_000, (0.6, 0.7)), num_episodes=2)
    (posterior, regression), gap = result.state, float(np.float32(0.7)) - float(np.float32(0.6))
    np.testing.assert_allclose(result.regret, [1e5 * gap, 2e5 * gap], rtol=1e-6)
    assert posterior.counts.mean_rewards[0, 0] == pytest.approx(0.6, 3e-6)
    assert posterior.squares.total[0, 0] == pytest.approx(2e5 * 0.36, 3e-6)
    assert regression.estimate().rewards[0, 0] == pytest.approx(0.6 * 2e5 / (2e5 + 1), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["kernel", pytest.param("xla", marks=pytest.mark.slow)])
def test_over_a_long_horizon_an_optimal_policy_still_has_no_regret(engine):
    """State 1 is never reached, and the policy is poor there."""
    mdp = rl.MDP.from_arrays([[0, 0], [0, 1]], [[0.7, 0.6], [0.1, 0.9]], horizon=300, layout="sa")
    envs = {"best": mdp, "poor": mdp.replace(initial=1)}
    data = rl.sweep({"a": Stubborn()}, envs, seeds=1, num_episodes=1, engine=engine)
    assert data.regret[0].item() == 0
    assert data.regret[1].item() == pytest.approx(300 * 0.9 - 0.1 - 299 * 0.7, 1e-6)


@pytest.mark.slow
def test_actions_that_tie_only_by_rounding_are_refused():
    mdp, agent = bandit(5000, (0.999, 1)), rl.agents.ucbvi()
    with pytest.raises(ValueError, match=r"cannot tell all actions apart.*float64"):
        rl.learner(agent, mdp, budget=1)
    assert np.isnan(jax.jit(lambda x: rl.run(KEY, agent, x, num_episodes=1))(mdp).regret).all()
    rl.learner(agent, bandit(1000, (0.59, 0.6)), budget=1)
    with jax.enable_x64(True):
        exact = rl.agents.ucbvi(scale=0, known_rewards=True)
        regret = rl.run(KEY, exact, bandit(5000, (0.999, 1)), num_episodes=2).regret
    assert regret[1] == regret[0]


def test_a_pessimistic_plan_does_not_drift():
    spec = rl.Spec.create(2, 1, horizon=100_000, num_episodes=1)
    counts = rl.Counts.from_transitions(spec, [0, 0, 1], [0] * 3, [0.3] * 3, [0, 1, 0])
    plan = rl.pessimistic_plan(rl.agents.ucrl2(scale=0), counts, spec)
    np.testing.assert_allclose(plan.q_values[0], 30_000, rtol=3e-7)


def test_certified_values_hold_over_100_000_stages():
    mdp, agent = bandit(100_000, (0.3, 0.6)), rl.agents.ucrl2(known_rewards=True)
    counts = continued(agent, agent.init(KEY, mdp.spec(1)), mdp, 1)
    bounds = rl.value_bounds(agent, counts, mdp.spec(1), rl.Plan(jnp.ones((100_000, 1), int)))
    assert 59_999.9 < bounds.lower <= 60_000 <= bounds.upper < 60_000.1
