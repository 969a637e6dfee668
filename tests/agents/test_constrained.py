"""Agents under a constraint, and the violation of any agent."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.primal.cones import CONES
from tests.confidence.oracles import SETS
from tests.support import awkward_mdp, values_of

A, KEY, SLOW = rl.agents, jax.random.key(0), pytest.mark.slow
QUEUE = rl.envs.streaming_queue(6, 4, 1.5)
BANDIT = rl.MDP.from_arrays([[0, 0]], [[0.1, 1]], horizon=1).with_constraint([[0.2, 1]], 0.4)


class Mixture(rl.confidence.ConfidenceSet):
    """`(1 - radius) center + radius anything`."""

    def width(self, visits, num_states, log_term):
        return jnp.minimum(jnp.sqrt(log_term / visits), 1)

    def maximizer(self, values, center, radius):
        return (1 - radius) * center + radius * jax.nn.one_hot(values.argmax(), len(values))


def mixture_cone(cp, joint, q, p, radius):
    return [joint >= cp.multiply(cp.outer(q, np.ones(p.shape[1])), (1 - radius[:, None]) * p)]


def extended_program(spec, rewards, costs, inside):
    """Over `J = q P`. `inside(h, J, q)` gives a stage's constraints on its S A rows."""
    states, actions = spec.num_states, spec.num_actions
    shape = spec.horizon, states, actions
    rewards, costs, available = (
        np.broadcast_to(x, shape).reshape(spec.horizon, -1)
        for x in (rewards, costs, spec.available)
    )
    arrivals, constraints, value, cost = np.asarray(spec.initial, float), [], 0, 0
    for h in range(spec.horizon):
        joint = cp.Variable((states * actions, states), nonneg=True)
        q = cp.sum(joint, axis=1)
        constraints += [np.repeat(np.eye(states), actions, 1) @ q == arrivals, q <= available[h]]
        constraints += inside(h, joint, q)
        arrivals, value, cost = cp.sum(joint, axis=0), value + rewards[h] @ q, cost + costs[h] @ q
    problem = cp.Problem(cp.Maximize(value), [*constraints, cost <= float(spec.limit)])
    return problem.solve(cp.CLARABEL)


def optimistic_program(agent, counts, spec):
    cone = CONES.get(type(agent.confidence), mixture_cone)

    def inside(h, joint, q):
        here = counts.at(h)
        rows = np.flatnonzero(np.asarray(here.visits) > 0)
        weights = (
            np.asarray(here.dense()).reshape(-1, spec.num_states)[rows] + agent.confidence.smoothing
        )
        radius = np.asarray(agent.radius(here, spec), float).ravel()[rows]
        return cone(cp, joint[rows], q[rows], weights / weights.sum(-1, keepdims=True), radius)

    return extended_program(spec, spec.rewards, spec.costs, inside)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("name", ["l1", *(pytest.param(x, marks=SLOW) for x in [*SETS, "own"][1:])])
def test_the_planned_value_is_that_of_the_extended_program(name):
    agent = A.opt_cmdp(SETS.get(name, Mixture()), scale=0.3, known_rewards=True)
    loop = rl.learner(agent, QUEUE, budget=1000)
    step, state, prices = jax.jit(loop.step), loop.init(KEY), []
    for episode in range(1000):
        before, (state, outcome) = state, step(KEY, state, episode)
        if episode in (5, 60, 999):
            found = outcome.plan.info
            assert found.value == pytest.approx(
                optimistic_program(agent, before, loop.spec), abs=3e-5
            )
            assert found.cost <= 1.5 + 1e-5
            prices.append(found.multiplier)
    assert max(prices) > 0  # the constraint binds


@SLOW
def test_stages_and_unavailable_actions_and_signed_costs():
    costs = np.random.default_rng(0).normal(size=(4, 7, 3))
    mdp, agent = (
        awkward_mdp().with_constraint(costs, -1.0),
        A.opt_cmdp(scale=0.1, known_rewards=True),
    )
    state, spec = rl.run(KEY, agent, mdp, num_episodes=300).state, mdp.spec(300)
    found = agent.plan(KEY, state, spec, 300).info
    assert found.multiplier > 0
    assert found.value == pytest.approx(optimistic_program(agent, state, spec), abs=4e-5)


@SLOW
def test_dope_plans_by_its_program_and_else_plays_the_baseline():
    agent, spec = A.dope(1, 0.0, known_rewards=True), QUEUE.spec(10**6)
    seen = np.round(2e5 * QUEUE.to_arrays()[0])
    counts = rl.Counts.create(spec)
    counts = counts.replace(
        _slots=np.take_along_axis(seen, np.asarray(spec.successors), -1).astype(np.int32)
    )
    p, log_term = seen / 2e5, np.log(6 * 36 * 4 * 10**6 / 0.05)
    width = 2 * np.sqrt(log_term * p * (1 - p) / 2e5) + 14 * log_term / (3 * 2e5)

    def inside(h, joint, q):
        mass = cp.outer(q, np.ones(6))
        return [
            cp.abs(joint - cp.multiply(mass, p.reshape(-1, 6)))
            <= cp.multiply(mass, width.reshape(-1, 6))
        ]

    total = width.sum(-1)
    expected = extended_program(
        spec, spec.rewards + 16 * total / 1.5, spec.costs + 4 * total, inside
    )
    plan = jax.jit(agent.plan)
    late = plan(KEY, counts, spec, 2049)  # S^2 A H^3/1.5^2 = 2048
    assert late.info.value == pytest.approx(expected, abs=4e-5)
    assert 0.5 < rl.evaluate(QUEUE, late.policy).cost < 1.5
    for state, episode in (counts, 2047), (rl.Counts.create(spec), 10**5):
        assert (plan(KEY, state, spec, episode).policy[..., 1] == 1).all()


@SLOW
def test_dope_almost_never_violates_the_constraint():
    mdp = rl.envs.streaming_queue(2, 2, 0.8)
    agents = {"dope": A.dope(np.tile([0.1, 0.9], (2, 2, 1)), 0.2), "opt_cmdp": A.opt_cmdp()}
    last = rl.sweep(agents, {"queue": mdp}, seeds=2048, num_episodes=20_000, records=2).isel(env=0)
    dope = last.sel(agent="dope")
    assert (dope.violation[:, -1] > 0).mean() <= 0.05
    assert (np.diff(dope.net_violation) > -0.5 * 10_000).all()  # it has left the baseline's -0.6
    assert (last.sel(agent="opt_cmdp").violation[:, -1] > 0).mean() > 0.1  # so this test can fail


def test_a_baseline_is_checked():
    with pytest.warns(UserWarning, match="above baseline_cost"):
        rl.learner(A.dope(0, 0.1, warm_up=0), BANDIT, budget=1)
    for arguments, message in (
        ((1, 0.2), "not safe.* is 1, above the limit"),
        ((0, 0.2), "first 32 episodes.*budget of 1.*warm_up"),  # S^2 A H^3 (0.8/0.2)^2
        ((0, 0.4), "must be below the limit"),
        ((2, 0.2), "baseline: The policy"),
    ):
        with pytest.raises(ValueError, match=message):
            rl.learner(A.dope(*arguments), BANDIT, budget=1)


def test_what_is_missing_is_named():
    for name, agent in ("opt_cmdp", A.opt_cmdp()), ("dope", A.dope(0, 0.0)):
        with pytest.raises(ValueError, match=f"{name} needs an MDP with a constraint"):
            rl.run(KEY, agent, rl.envs.river_swim(), num_episodes=1)

    class Bare(rl.confidence.ConfidenceSet):
        pass

    with pytest.raises(ValueError, match="Bare to define maximizer"):
        A.opt_cmdp(Bare())


class Alternating(rl.Agent):
    def init(self, key, spec):
        return ()

    def plan(self, key, state, spec, episode):
        return rl.Plan(jnp.full((1, 1), episode % 2))

    def update(self, key, state, spec, episode, trajectory):
        return state


@pytest.mark.parametrize("engine", ["kernel", pytest.param("xla", marks=SLOW)])
def test_regret_and_violation_by_hand(engine):
    data = rl.sweep(
        {"a": Alternating()}, {"e": BANDIT}, seeds=1, num_episodes=3, engine=engine
    ).squeeze()
    np.testing.assert_allclose(data.regret, np.cumsum([0.225, -0.675, 0.225]), atol=1e-6)
    np.testing.assert_allclose(data.violation, [0, 0.6, 0.6], atol=1e-6)
    np.testing.assert_allclose(data.net_violation, [-0.2, 0.4, 0.2], atol=1e-6)
    assert data.optimal_value == pytest.approx(0.325)


@SLOW
def test_any_agents_violation_is_that_of_its_policies_and_resumes():
    agent = A.epsilon_greedy(0.5)
    loop = rl.learner(agent, QUEUE, budget=20)
    step, state, excess, values = jax.jit(loop.step), loop.init(KEY), [], []
    for episode in range(20):
        state, outcome = step(KEY, state, episode)
        excess.append(
            values_of(QUEUE.replace(rewards=QUEUE.costs), outcome.plan.policy)[0, 0] - 1.5
        )
        values.append(values_of(QUEUE, outcome.plan.policy)[0, 0])
    half = rl.run(KEY, agent, QUEUE, num_episodes=10, budget=20)
    result = rl.run(KEY, agent, QUEUE, num_episodes=20, resume=half)
    np.testing.assert_allclose(result.net_violation, np.cumsum(excess), atol=1e-4)
    np.testing.assert_allclose(result.violation, np.maximum(excess, 0).cumsum(), atol=1e-4)
    np.testing.assert_allclose(
        result.regret, np.cumsum(rl.solve(QUEUE).value - np.array(values)), atol=1e-4
    )
    with pytest.raises(ValueError, match="is constrained"):
        rl.run(KEY, agent, QUEUE.replace(costs=None, limit=None), num_episodes=20, resume=half)


def test_the_optimum_has_no_regret_and_no_violation():
    loop, policy = rl.learner(Alternating(), QUEUE, budget=1), rl.solve(QUEUE).policy
    assert not any(loop.setting.evaluate(policy).values())


@SLOW
def test_the_limit_of_passes_is_a_fault():
    with pytest.warns(UserWarning, match="did not converge"):
        data = rl.sweep({"a": A.opt_cmdp(max_passes=1)}, {"e": QUEUE}, seeds=4, num_episodes=50)
    assert data.regret[..., -1].isnull().all() and data.violation[..., -1].isnull().all()


def test_the_public_search_with_no_feasible_model_or_a_broken_one():
    def plan(transitions, **options):
        model = jnp.array([[0.1, 1]]), jnp.full((1, 2, 1), transitions)
        return rl.constrained_plan(None, BANDIT.spec(1), lambda *_: model, None, **options)

    cheapest = plan(1.0, costs=[[0.7, 0.9]], start=3.0)
    assert not cheapest.info.feasible and cheapest.policy.tolist() == [[[1, 0]]]
    assert np.isnan(plan(0.5).policy).all()
    with pytest.raises(ValueError, match=r"rewards \[S, A\] and transitions"):
        rl.constrained_plan(None, BANDIT.spec(1), lambda *_: jnp.ones((1, 2)), None)


@pytest.mark.slow
def test_dope_leaves_its_baseline_after_the_warm_up_and_stays_safe():
    def curves(warm_up):
        agent = A.dope(0, 0.2, warm_up=warm_up, scale=0.01)
        return rl.run(KEY, agent, BANDIT, num_episodes=400, records=400)

    result = curves(10)
    each = np.diff(result.regret, prepend=0)
    np.testing.assert_allclose(each[:10], 0.325 - 0.1, rtol=1e-5)
    assert each[-1] < 0.02 and result.violation[-1] == 0
    assert np.isnan(jax.jit(curves)(400.0).regret).all()


def test_a_run_is_not_resumed_under_another_limit_or_other_costs():
    half = rl.run(KEY, A.ucrl2(), BANDIT, num_episodes=2, budget=4, records=2)

    def resumed(**changes):
        mdp = BANDIT.replace(**changes)
        return rl.run(KEY, A.ucrl2(), mdp, num_episodes=4, records=2, resume=half).violation

    for name, other in ("limit", 0.5), ("costs", np.array([[0.2, 2]])):
        with pytest.raises(ValueError, match=f"differs in its {name}"):
            resumed(**{name: other})
    traced = jax.jit(lambda limit: resumed(limit=limit))
    assert np.isnan(traced(0.5)[-1]) and traced(0.4)[-1] == resumed()[-1]


def test_what_would_ignore_the_constraint_is_refused():
    spec, agent = BANDIT.spec(1), A.ucrl2()
    with pytest.raises(ValueError, match="value_bounds would ignore the constraint"):
        rl.value_bounds(agent, agent.init(KEY, spec), spec, rl.Plan(np.zeros((1, 1), int)))
    for name in "measure", "tally":
        with pytest.raises(ValueError, match="'violation', which the results already use"):
            rl.run(KEY, agent, BANDIT, num_episodes=1, **{name: lambda *_: {"violation": 0}})
    with pytest.raises(ValueError, match="a continuing spec has none"):
        rl.Spec.create(1, 2, 1, 1, continuing=True, costs=[[0, 1]], limit=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("horizon", [20_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_rounding_hides_no_violation_over_a_long_horizon(horizon):
    mdp = rl.MDP.from_arrays([[0, 0]], [[0, 1]], horizon=horizon)
    mdp = mdp.with_constraint([[0, 1]], horizon / 2)
    setting = rl.learner(Alternating(), mdp, budget=1).setting
    over = setting.evaluate((jnp.arange(horizon) <= horizon // 2).astype(int)[:, None])
    assert over["violation"] == 1 and over["regret"] == pytest.approx(-1, abs=0.01)
    assert not any(setting.evaluate(rl.solve(mdp).policy).values())
