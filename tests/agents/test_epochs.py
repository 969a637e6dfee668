"""Planning rarely: when it plans and what that costs, against plain NumPy."""

import collections
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from tests.support import awkward_mdp, values_of

A, KEY = rl.agents, jax.random.key(0)
RIVER = rl.envs.river_swim(4, 6)
SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.partial(jax.jit, static_argnums=3)
def stepped(key, agent, mdp, episodes):
    """Each episode's outcome, and the number of plans after it."""
    loop = rl.learner(agent, mdp, budget=episodes)

    def episode(state, number):
        state, outcome = loop.step(key, state, number)
        return state, (outcome, state.epochs)

    return jax.lax.scan(episode, loop.init(key), jnp.arange(episodes))[1]


def plans_by_counts(paths, mdp, pooled, growth):
    visits = np.zeros((1 if pooled else mdp.horizon, mdp.num_states, mdp.num_actions))
    limits, plans = np.ones_like(visits), [1]
    for states, actions in zip(np.array(paths.states), np.array(paths.actions), strict=True):
        np.add.at(visits, (np.arange(mdp.horizon) * (not pooled), states[:-1], actions), 1)
        plans.append(plans[-1] + (due := (visits >= limits).any()))
        limits = np.maximum(1, np.ceil(growth * visits)) if due else limits
    return plans[1:]


@pytest.mark.slow
@pytest.mark.parametrize("pooled", [True, False])
@given(seed=st.integers(0, 999), growth=st.sampled_from([1.125, 1.5, 2.0, 4.0]))
def test_it_plans_when_a_count_has_grown(pooled, seed, growth):
    agent = A.ucbvi(scale=0.1, pooled=pooled, replan=growth)
    outcomes, plans = stepped(jax.random.key(seed), agent, RIVER, 300)
    assert plans.tolist() == plans_by_counts(outcomes.trajectory, RIVER, pooled, growth)
    kept = np.diff(plans[:-1], prepend=1) == 0
    assert not np.diff(outcomes.plan.q_values, axis=0)[kept].any()


@pytest.mark.slow
@pytest.mark.parametrize("pooled", [True, SLOW(False)])
def test_a_linear_agent_plans_when_a_determinant_has_grown(pooled):
    mdp = rl.envs.linear_mdp(6, 2, 3, 4)
    outcomes, plans = stepped(KEY, A.lsvi_ucb(pooled=pooled, replan=1.7), mdp, 600)
    grams = np.tile(np.eye(3), (1 if pooled else 4, 2, 1, 1))
    planned, expected, paths = np.linalg.det(grams), [1], outcomes.trajectory
    for states, actions in zip(np.array(paths.states), np.array(paths.actions), strict=True):
        rows = np.array(mdp.features, float)[states[:-1]]
        np.add.at(grams, (np.arange(4) * (not pooled), actions), rows[:, None] * rows[..., None])
        expected.append(expected[-1] + (due := (np.linalg.det(grams) >= 1.7 * planned).any()))
        planned = np.linalg.det(grams) if due else planned
    assert plans.tolist() == expected[1:] and plans[-1] < 100


class Own(rl.Agent):
    """It keeps counts for each stage without saying so, and plays probabilities."""

    def init(self, key, spec):
        return {"counts": rl.Counts.create(spec, pooled=False)}

    def plan(self, key, state, spec, episode):
        scores = jnp.where(spec.available[None], -jnp.sqrt(state["counts"].visits), -jnp.inf)
        return rl.Plan(jax.nn.softmax(scores))

    def update(self, key, state, spec, episode, trajectory):
        return {"counts": state["counts"].update(trajectory)}


def test_regret_is_that_of_each_kept_policy():
    mdp, agent = awkward_mdp(), rl.Epochs(Own(), growth=3)
    outcomes, plans = stepped(KEY, agent, mdp, 200)
    assert plans.tolist() == plans_by_counts(outcomes.trajectory, mdp, False, 3)
    best = values_of(mdp)[0] @ mdp.initial
    losses = [best - values_of(mdp, x)[0] @ mdp.initial for x in np.array(outcomes.plan.policy)]
    data = rl.sweep({"a": agent}, {"e": mdp}, seeds=1, num_episodes=200, records=200)
    np.testing.assert_allclose(data.regret.squeeze(), np.cumsum(losses), rtol=1e-5)


@pytest.mark.slow
def test_violation_is_that_of_each_kept_policy():
    mdp, agent = RIVER.with_constraint([[0, 1]] * 4, 3), A.opt_cmdp(scale=0.1, replan=2)
    policies = np.array(stepped(KEY, agent, mdp, 100)[0].plan.policy)
    costs = np.array([values_of(RIVER.replace(rewards=mdp.costs), x)[0, 0] for x in policies])
    result = rl.run(KEY, agent, mdp, num_episodes=100, records=100)
    np.testing.assert_allclose(result.net_violation, np.cumsum(costs - 3), atol=1e-3)
    assert result.state.epochs < 40


@pytest.mark.slow
def test_a_resumed_run_evaluates_its_kept_plan_in_the_new_world():
    agent = A.ucbvi(scale=0.1, replan=2)
    first = rl.run(KEY, agent, RIVER, num_episodes=500, budget=501, records=[500])
    changed = RIVER.replace(rewards=1 - RIVER.rewards)
    last = rl.run(KEY, agent, changed, num_episodes=501, records=[500], resume=first)
    loss = values_of(changed)[0, 0] - values_of(changed, first.state.plan.policy)[0, 0]
    assert np.diff(last.regret) == pytest.approx(loss, abs=1e-3) and loss > 0.4


@pytest.mark.parametrize("name", ["psrl", SLOW("lsvi_ucb")])
def test_a_seed_has_the_same_bits_alone_among_others_and_after_a_resume(name, tmp_path):
    agents = rl.grid(getattr(A, name), replan=[1.5, 2])
    sweep = functools.partial(rl.sweep, agents, {"e": RIVER}, budget=400, records=4)
    together = sweep(seeds=20, num_episodes=400)
    assert together.agent_replan.values.tolist() == [1.5, 2]
    sweep(seeds=[13], num_episodes=137, out=tmp_path)
    alone = sweep(seeds=[13], num_episodes=400, out=tmp_path)
    np.testing.assert_array_equal(alone.regret, together.regret.sel(seed=[13]))


@pytest.mark.parametrize("name", ["ucrl2", SLOW("kl_ucrl"), SLOW("ucbvi"), SLOW("lsvi_ucb")])
def test_kept_plans_are_optimistic_and_within_the_bound(name):
    agents = {name: getattr(A, name)(replan=2)}
    data = rl.sweep(agents, {"e": RIVER}, seeds=2048, num_episodes=200, records=1, diagnostics=True)
    assert data.optimism.all()
    if name != "ucbvi":
        assert data.covered.all() and (data.regret <= data.widths + data.martingale).all()


@pytest.mark.slow
def test_bonuses_and_certificates_are_those_of_the_kept_plan():
    agent, spec = A.bpi_ucrl(rl.confidence.L1(), replan=2), RIVER.spec(700)
    result = rl.run(KEY, agent, RIVER, num_episodes=700, records=1)
    state, plan = result.state, result.state.plan
    then = state.planned_from
    assert then.visits.sum() < state.visits.sum() == 700 * 6
    ahead = np.pad(plan.q_values.max(-1)[1:], ((0, 1), (0, 0)))
    estimate = RIVER.rewards[None] + jnp.stack([then.expect(values, 0) for values in ahead])
    found = rl.bonuses(agent, state, spec, plan)
    np.testing.assert_allclose(plan.q_values, estimate + found, atol=1e-5)
    assert rl.certify(agent, state, spec, plan).ok
    bounds = rl.value_bounds(agent, state, spec, rl.pessimistic_plan(agent, state, spec))
    width = float(bounds.upper - bounds.lower)
    assert result.simple_regret.item() <= result.error_bound.item() == pytest.approx(width, 1e-4)


def test_only_agents_with_a_plan_to_keep_take_the_option():
    lacking = {x for x in A.__all__ if "replan" not in inspect.signature(getattr(A, x)).parameters}
    assert lacking == {"ucb_q", "ucbmq", "randql", "greedy_ucbvi", "offline"}
    for wrong in 1, 0.5, True, "2":
        with pytest.raises(ValueError, match="replan must be a finite number above 1"):
            A.ucbvi(replan=wrong)
    with pytest.raises(ValueError, match="growth must be a finite number above 1"):
        rl.sweep({"a": rl.Epochs(Own(), 1)}, {"e": RIVER}, seeds=1, num_episodes=1)


def test_the_wrapped_agents_caveats_and_refusals_are_passed_on():
    mdp = rl.envs.linear_mdp(8, 2, 3, 5)
    with pytest.warns(UserWarning, match="guarantee does not hold"):
        rl.learner(A.lsvi_ucb(replan=2), mdp.with_features(0.1 * mdp.features), budget=1)
    with pytest.raises(ValueError, match="not safe"):
        rl.learner(A.dope(1, 0, replan=2), RIVER.with_constraint([[0, 1]] * 4, 3), budget=1)


def test_between_plans_nothing_passes_over_a_table():
    mdp = rl.envs.garnet(97, 3, 2, 5)
    for agent in A.ucbvi(replan=2), A.epsilon_greedy(replan=2), rl.Epochs(Own()):
        text = rl.kernel_text(agent, mdp, form="loops").split("for step in steps:")[1]
        episode, indent = text.split("function start")[0].splitlines(), None
        for line in episode[next(k for k, x in enumerate(episode) if "while" in x) + 1 :]:
            depth = len(line) - len(line.lstrip())
            if indent is None or depth <= indent:
                indent = depth if line.lstrip().startswith("if ") else None
                assert "[:]" not in line and "range(97)" not in line and "range(291)" not in line


class Restarting(rl.Epochs):
    def update(self, key, state, spec, episode, trajectory):
        return self.init(key, spec)


def test_a_subclass_that_plans_anew_within_an_epoch_is_scored_anew():
    agent = Restarting(A.ucbvi())
    each = stepped(KEY, agent, RIVER, 9)[0].regret
    assert len(np.unique(each)) > 1
    assert rl.run(KEY, agent, RIVER, num_episodes=9).regret[-1] == pytest.approx(each.sum())


class Keyed(rl.Agent):
    def init(self, key, spec):
        return {"key": key}

    def plan(self, key, state, spec, episode):
        return rl.Plan(jnp.zeros((spec.horizon, spec.num_states), int))


def test_the_agents_own_state_shows_through_and_is_not_hidden(monkeypatch):
    state = rl.learner(rl.Epochs(Keyed()), RIVER, budget=3).init(KEY)
    assert state["key"] == state.learned["key"]
    monkeypatch.setattr(Keyed, "init", lambda *_: collections.namedtuple("State", "epochs")(0))
    with pytest.raises(ValueError, match="would hide that of Keyed's own state"):
        rl.learner(rl.Epochs(Keyed()), RIVER, budget=3).init(KEY)


def test_a_grid_of_replan_may_hold_none():
    assert list(rl.grid(A.ucbvi, replan=[None, 2])) == ["ucbvi:replan=None", "ucbvi:replan=2"]
