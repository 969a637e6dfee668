"""Intervals for a policy's value, and the bonuses behind a plan."""

import inspect
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from examples.own_confidence_set import Kolmogorov
from examples.upper_and_lower import Bracket
from tests.agents.histories import explored, random_episodes, state_after
from tests.support import ROOT, awkward_mdp, staged, values_of

A, C, KEY = rl.agents, rl.confidence, jax.random.key(0)
AWKWARD = awkward_mdp()
UNIT = AWKWARD.replace(rewards=AWKWARD.spec(1).rewards)


def hand_case(rows):
    """Three states that pay 0, 1/2 and 1, two stages, and counts for the actions of state 0."""
    options = {"horizon": 2, "num_episodes": 100, "rewards": np.repeat([[0], [0.5], [1]], 2, 1)}
    spec, one_step = rl.Spec.create(3, 2, **options), rl.Spec.create(3, 2, 1, 100)
    counts, update = rl.Counts.create(spec), jax.jit(rl.Counts.update)
    for action, row in enumerate(rows):
        for state in np.repeat(np.arange(3), row):
            counts = update(counts, rl.Trajectory.from_steps(one_step, [0, state], [action], [0]))
    return spec, counts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "radius", "action", "interval"),
    [
        (C.L1, 0.4, 0, (0.55, 0.9)),
        (C.Bernstein, 0.02, 0, (0.651010, 0.848990)),
        (C.ReverseKL, 0.1, 1, (0.662380, 0.877790)),
        (C.ChiSquared, 0.1, 1, (0.647413, 0.830848)),
    ],
)
def test_a_case_worked_by_hand_and_by_cvxpy(make, radius, action, interval):
    agent = A.optimistic(make(lambda visits, num_states, log_term: radius), known_rewards=True)
    plan = rl.Plan(np.full((2, 3), action))
    spec, counts = hand_case([(1, 3, 6), (0, 9, 11)])
    bounds = rl.value_bounds(agent, counts, spec, plan)
    assert (bounds.lower, bounds.upper) == pytest.approx(interval, abs=1e-5)
    unvisited = rl.Plan(np.ones((2, 3), int))
    bounds = rl.value_bounds(agent, hand_case([(1, 3, 6)])[1], spec, unvisited)
    assert (bounds.lower, bounds.upper) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("agent", [A.kl_ucrl(bonus="bound"), A.optimistic(Kolmogorov())])
def test_it_holds_any_policys_value_everywhere_and_narrows(agent):
    allowed, spec, widths = staged(AWKWARD)[2], AWKWARD.spec(4000), []
    best = np.eye(3)[np.asarray(rl.solve(UNIT).policy)]
    for counts in rl.Counts.create(spec), explored(AWKWARD, 200), explored(AWKWARD, 4000):
        for policy in allowed / allowed.sum(-1, keepdims=True), best:
            bounds = rl.value_bounds(agent, counts, spec, rl.Plan(policy))
            assert (bounds.lower_values <= values_of(UNIT, policy) + 1e-5).all()
            assert (bounds.upper_values >= values_of(UNIT) - 1e-5).all()
        widths.append(bounds.upper - bounds.lower)
    assert widths[0] == pytest.approx(4)
    assert widths[2] < 0.6 * widths[1]


def test_it_is_a_measure_and_holds_at_any_scale():
    mdp = rl.envs.river_swim(3, 4)

    def interval(sets):
        def measure(state, mdp):
            spec = mdp.spec(2000)
            bounds = rl.value_bounds(sets, state, spec, agent.plan(KEY, state, spec, 0))
            return {"lower": bounds.lower, "upper": bounds.upper}

        return measure

    agent, options = A.ucbvi(scale=0.1), {"seeds": 2, "num_episodes": 2000, "records": 2}
    data = rl.sweep({"a": agent}, {"e": mdp}, measure=interval(A.ucrl2(scale=0.01)), **options)
    assert ((data.lower > 0) & (data.lower < data.optimal_value)).all()
    assert (data.optimal_value < data.upper).all()
    at_one = rl.sweep({"a": agent}, {"e": mdp}, measure=interval(A.ucrl2()), **options)
    np.testing.assert_array_equal(data.lower, at_one.lower)


def test_refusals():
    spec, counts, plan = AWKWARD.spec(200), explored(AWKWARD, 200), rl.Plan(rl.solve(UNIT).policy)
    for arguments, message in [
        ((A.ucbvi(), counts, spec, plan), "with a confidence set"),
        ((A.ucrl2(bonus="leading"), counts, spec, plan), "bounds nothing"),
        ((A.ucrl2(), A.ucb_q().init(KEY, spec), spec, plan), "must be an rl.Counts"),
        ((A.ucrl2(), counts, AWKWARD.spec(199), plan), "more than spec.num_episodes = 199"),
        ((A.ucrl2(), counts, spec, plan.policy), r"rl.Plan\(policy\)"),
        ((A.ucrl2(), counts, spec, rl.Plan(plan.policy - 5)), "available action"),
    ]:
        with pytest.raises(ValueError, match=message):
            rl.value_bounds(*arguments)
    full = plan.replace(q_values=np.zeros((4, 7, 3)))
    with pytest.raises(ValueError, match="PSRL has no bonuses"):
        rl.bonuses(A.psrl(), A.psrl().init(KEY, spec), spec, full)
    with pytest.raises(ValueError, match="one run of LSVIUCB"):
        rl.bonuses(A.lsvi_ucb(), counts, spec, full)
    with pytest.raises(ValueError, match="plan must have q_values"):
        rl.bonuses(A.ucrl2(), counts, spec, plan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "width"),
    [("ucrl2", 0.860), ("ucrl2b", 0.449), ("kl_ucrl", 0.478), ("chi2_ucrl", 1.317)],
)
def test_widths_on_river_swim_are_those_of_a_numpy_implementation(name, width):
    agent, mdp = getattr(A, name)(), rl.envs.river_swim()
    state, spec = rl.run(KEY, agent, mdp, num_episodes=100_000, records=1).state, mdp.spec(100_000)
    bounds = rl.value_bounds(agent, state, spec, agent.plan(KEY, state, spec, 0))
    assert bounds.upper - bounds.lower == pytest.approx(width, abs=0.02)  # 4 deviations


@pytest.mark.slow
def test_the_gymnasium_examples_interval_holds_the_true_values():
    example = runpy.run_path(str(ROOT / "examples" / "certified_gymnasium.py"))
    transitions, rewards = np.zeros((4, 4, 4)), np.zeros((4, 4))
    for state, actions in example["env"].unwrapped.P.items():
        for action, outcomes in actions.items():
            for chance, following, reward, _ in outcomes:
                transitions[state, action, following] += chance
                rewards[state, action] += chance * reward
    mdp = rl.MDP.from_arrays(transitions, np.float32(rewards), horizon=6, layout="sas")
    bounds, played = example["bounds"], values_of(mdp, example["plan"].policy)[0, 0]
    assert 0.1 < bounds.lower < played <= values_of(mdp)[0, 0] < bounds.upper < 1.1


@jax.jit
def plan_and_bonuses(agent, state, spec):
    plan = agent.plan(KEY, state, spec, 0)
    return plan, rl.bonuses(agent, state, spec, plan)


@pytest.mark.parametrize(
    ("agent", "smoothing"), [(A.ucbvi("bernstein", scale=0.01), 0), (A.chi2_ucrl(scale=0.02), 1)]
)
def test_a_tabular_plan_is_its_estimate_plus_its_bonuses(agent, smoothing):
    counts = explored(AWKWARD, 200)
    plan, bonuses = plan_and_bonuses(agent, counts, AWKWARD.spec(200))
    dense, ahead = np.asarray(counts.dense()), np.pad(plan.q_values.max(-1)[1:], ((0, 1), (0, 0)))
    visits = dense.sum(-1, keepdims=True)
    center = (visits > 0) * (dense + smoothing) / np.maximum(visits + 7 * smoothing, 1)
    estimate = counts.mean_rewards + np.einsum("hsat,ht->hsa", center, ahead)
    expected = np.minimum(estimate + bonuses, np.arange(4, 0, -1)[:, None, None])
    allowed = staged(AWKWARD)[2]
    np.testing.assert_allclose(plan.q_values[allowed], expected[allowed], atol=1e-5)
    assert (bonuses[~allowed] == 0).all()
    assert (visits == 0)[allowed].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [
        A.lsvi_ucb(1.0, scale=0.02),
        A.eleanor(1.0, scale=0.02, starts=2, steps=1),
        A.neural_lsvi_ucb(1.0, scale=0.02, dim=3, frozen=True),
    ],
    ids=["lsvi_ucb", "eleanor", "neural"],
)
def test_a_linear_plan_is_its_fit_plus_its_bonuses(agent):
    mdp = rl.envs.linear_mdp(5, 2, 3, 3)
    state = state_after(agent, mdp.spec(20), random_episodes(mdp, 20))
    plan, bonuses = plan_and_bonuses(agent, state, mdp.spec(20))
    learned = getattr(state, "learned", None)
    features = learned.features if learned else mdp.features
    fit = jax.jit(rl.linear.Regression.estimate)(learned.regression if learned else state)
    ahead = np.pad(plan.q_values.max(-1)[1:], ((0, 1), (0, 0)))
    weights = np.asarray(fit.rewards) + np.einsum("adt,ht->had", fit.transitions, ahead)
    estimate = np.einsum("sd,had->hsa", features, weights)
    assert bonuses.max() > 0.01
    np.testing.assert_allclose(plan.q_values, estimate + bonuses, atol=1e-5)


@pytest.mark.parametrize("agent", [A.ucb_q("simplified"), A.ucbmq()], ids=["ucb_q", "ucbmq"])
def test_a_q_learners_bonus_is_that_of_the_last_visit(agent):
    spec = AWKWARD.spec(200)
    state = state_after(agent, spec, random_episodes(AWKWARD, 200))
    visits, left = np.maximum(state.visits, 1), np.arange(4, 0, -1)[:, None, None]
    expected = np.minimum(visits**-0.5 + left / visits, left) * staged(AWKWARD)[2]
    np.testing.assert_allclose(plan_and_bonuses(agent, state, spec)[1], expected, atol=1e-5)


@pytest.mark.slow
def test_the_example_brackets_its_policys_value_and_has_diagnostics():
    agent, mdp = Bracket(), rl.envs.garnet(4, 2, 2, 3, reward_noise="bernoulli")
    result = rl.run(KEY, agent, mdp, num_episodes=3000, diagnostics=True)
    plan, terms = jax.jit(agent.plan)(KEY, result.state, mdp.spec(3000), 0), result.diagnostics
    lower = jnp.take_along_axis(plan.info, plan.policy[..., None], -1)[..., 0]
    assert lower[0, 0] > 0
    assert (lower <= values_of(mdp, plan.policy)[:-1]).all()
    assert terms.covered[-1] == terms.optimism[-1] == 1
    assert (result.regret <= terms.widths + terms.martingale).all()
    assert len(inspect.getsourcelines(Bracket)[0]) <= 40
    assert len(inspect.getsourcelines(Kolmogorov)[0]) <= 15


def test_traced_counts_beyond_the_budget_give_nan():
    spec, counts = hand_case([(1, 3, 6), (0, 9, 11)])  # 30 steps, or 15 episodes
    bounds, plan = jax.jit(rl.value_bounds), rl.Plan(np.zeros((2, 3), int))
    within, beyond = (
        bounds(A.ucrl2(), counts, spec.replace(num_episodes=k), plan) for k in (15, 14)
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(within))
    assert all(np.isnan(x).all() for x in jax.tree.leaves(beyond))
