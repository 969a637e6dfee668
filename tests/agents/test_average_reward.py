"""Agents in continuing MDPs."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.agents.catalog import KINDS, settings_of
from jaxopt_rl.core.sums import Sum
from tests.mdp.programs import optimal_gains
from tests.support import keys

A, KEY, SLOW = rl.agents, jax.random.key(0), pytest.mark.slow
RIVER = rl.envs.river_swim().continuing()
SERVED = "ucrl2 ucrl2b kl_ucrl forward_kl_ucrl chi2_ucrl optimistic psrl epsilon_greedy"


class Mixture(rl.confidence.ConfidenceSet):
    def width(self, visits, num_states, log_term):
        return jnp.minimum(jnp.sqrt(num_states * log_term / visits), 1)

    def conjugate(self, values, center, radius):
        return radius * (values.max() - center @ values)


def test_agents_with_no_meaning_here_are_refused_by_name():
    assert {x for x in KINDS if "average reward" in settings_of(x)} == set(SERVED.split())
    for name in KINDS.keys() - set(SERVED.split()):
        agent = getattr(A, name)(*(0, 0.0) * (name == "dope"))
        with pytest.raises(ValueError, match=f"{name} has no meaning in a continuing MDP"):
            rl.sweep({"a": A.ucrl2(), "b": agent}, {"e": RIVER}, seeds=1, num_episodes=1)


def test_what_needs_stages_is_refused():
    spec = RIVER.spec(10)
    for call in (
        lambda: rl.run(KEY, A.ucrl2(), RIVER, num_episodes=1, diagnostics=True),
        lambda: rl.worst_case(RIVER, rl.confidence.L1(), 0.1),
        lambda: rl.pessimistic_plan(A.ucrl2(), rl.Counts.create(spec), spec),
        lambda: rl.bonuses(
            A.ucrl2(), rl.Counts.create(spec), spec, rl.Plan(jnp.zeros((1, 6), int))
        ),
    ):
        with pytest.raises(ValueError, match="continuing MDP has no"):
            call()


@pytest.mark.slow
def test_a_run_step_by_step():
    """The path is unbroken, plans follow the doubling rule, and regret sums the bias gaps."""
    loop, (transitions, rewards) = (
        rl.learner(A.ucrl2(scale=0.1), RIVER, budget=400),
        RIVER.to_arrays(),
    )
    best = rl.solve(RIVER)
    gaps = (
        float(best.value)
        + np.asarray(best.bias)[:, None]
        - rewards
        - transitions @ np.asarray(best.bias)
    )
    step, state = jax.jit(loop.step), loop.init(KEY)
    visits, earlier, position, epochs = np.zeros((6, 2)), np.zeros((6, 2)), 0, 1
    for t in range(400):
        planned, (state, outcome) = state.agent.plan.policy, step(KEY, state, t)
        row = position, int(planned[0, position])
        assert (outcome.trajectory.states[0], outcome.trajectory.actions[0]) == row
        assert outcome.regret == pytest.approx(gaps[row], abs=1e-5)
        position = int(outcome.trajectory.states[1])
        visits[row] += 1
        if visits[row] >= max(2 * earlier[row], 1):
            earlier, epochs = visits.copy(), epochs + 1
        else:
            np.testing.assert_array_equal(state.agent.plan.policy, planned)
        assert state.agent.epochs == epochs
    np.testing.assert_array_equal(state.agent.visits, visits)


def test_extended_value_iteration_finds_the_gain_of_the_extended_mdp():
    """In this set, a best model is an action for each state that the free mass may go to."""
    spec, rng = RIVER.spec(10**12), np.random.default_rng(0)
    transitions, rewards = RIVER.to_arrays()
    seen = np.array(
        [[rng.multinomial(3000, row / row.sum()) for row in x] for x in transitions.astype(float)]
    )
    slots = np.take_along_axis(seen, np.asarray(spec.successors), -1).astype(np.int32)
    counts, agent = (
        rl.Counts.create(spec).replace(_slots=slots),
        A.optimistic(Mixture(), known_rewards=True),
    )
    radius = np.asarray(agent.radius(counts, spec), float)[0, 0]
    models = ((1 - radius) * seen[:, :, None] / 3000 + radius * np.eye(6)).reshape(6, 12, 6)
    expected = optimal_gains(models, rewards.repeat(6, 1), np.ones((6, 12), bool))[0]
    assert agent.plan(KEY, counts, spec, jnp.int32(10**9)).info == pytest.approx(expected, abs=4e-5)


def test_a_model_with_two_gains_is_planned_in_and_a_backup_that_never_settles_says_so():
    spec = rl.Spec.create(2, 2, 1, 1, continuing=True)

    def stuck(_, values, stage):
        return jnp.array([[0, 1], [0.2, 0.1]]) + values[:, None]

    plan = rl.relative_value_iteration(None, spec, stuck, None, tolerance=0.01)
    assert plan.converged and plan.policy.tolist() == [[1, 0]] and np.isnan(plan.info)

    def flips(_, values, stage):
        return jnp.eye(2)[values.argmin()][:, None] * jnp.ones((2, 2)) + values[:, None]

    plan = rl.relative_value_iteration(None, spec, flips, None, tolerance=0.01)
    assert not plan.converged and (plan.policy == -1).all()


@pytest.mark.parametrize(
    "name", ["ucrl2", *(pytest.param(x, marks=SLOW) for x in SERVED.split()[1:])]
)
def test_agents_learn_and_regret_is_the_reward_that_was_missed(name):
    options = {"psrl": {}, "epsilon_greedy": {"epsilon": 0.5}}.get(name, {"scale": 0.3})
    agent = getattr(A, name)(*[Mixture()] * (name == "optimistic"), **options)

    def paid(outcome, mdp):
        return {"paid": outcome.trajectory.rewards[0]}

    sizes = {"seeds": 32, "num_episodes": 100_000, "records": 2}
    data = rl.sweep({"a": agent}, {"e": RIVER}, engine="kernel", tally=paid, **sizes).squeeze()
    noise = (data.regret - (data.optimal_value * data.episode - data.paid))[:, -1].values
    assert abs(noise.mean()) < 6.4 + 4.5 * noise.std() / 32**0.5  # the bias's span, and chance
    late = np.diff(data.regret.mean("seed"))[0] / 50_000
    assert 0.2 < late < 0.43 if name == "epsilon_greedy" else late < 0.01


@SLOW
def test_the_engines_agree_and_a_resumed_run_has_the_same_bits(tmp_path):
    players = {"ucrl2": A.ucrl2(scale=0.2), "psrl": A.psrl()}, {"e": RIVER}
    sizes, finals = {"seeds": 128, "budget": 2000, "records": 4}, []
    for engine in "kernel", "xla":
        whole = rl.sweep(*players, num_episodes=2000, engine=engine, **sizes)
        for steps in 1000, 2000:
            resumed = rl.sweep(
                *players, num_episodes=steps, engine=engine, out=tmp_path / engine, **sizes
            )
        xr.testing.assert_equal(resumed.regret, whole.regret)
        finals.append(whole.regret.values[0, :, :, -1])
    error = np.hypot(*(x.std(-1) for x in finals)) / 128**0.5
    assert (abs(finals[0].mean(-1) - finals[1].mean(-1)) < 4 * error).all()


@SLOW
def test_run_resumes_and_maps():
    agent = A.ucrl2(scale=0.2)
    half = rl.run(KEY, agent, RIVER, num_episodes=500, budget=1000)
    whole = rl.run(KEY, agent, RIVER, num_episodes=1000)
    chex.assert_trees_all_equal(rl.run(KEY, agent, RIVER, num_episodes=1000, resume=half), whole)
    many = jax.vmap(lambda key: rl.run(key, agent, RIVER, num_episodes=1000))(keys(4))
    assert (many.state.visits.sum((1, 2)) == 1000).all()
    assert len(np.unique(many.regret[:, -1])) == 4


def test_counts_and_sums_at_the_limit_of_steps():
    """One row has had all but 2,000 of the 2^31 - 1 steps, and has paid 0.3 in each."""
    mdp = rl.MDP.from_arrays([[0, 0]], [[0.3, 0.7]], horizon=1).continuing()

    class Stubborn(rl.Agent):
        def init(self, key, spec):
            return rl.Counts.create(spec)

        def plan(self, key, state, spec, episode):
            return rl.Plan(jnp.zeros((1, 1), int))

        def update(self, key, state, spec, episode, trajectory):
            return state.update(trajectory)

        def continuing(self):
            return rl.Epochs(self)

    end = 2**31 - 1
    done, first = end - 2000, rl.run(KEY, Stubborn(), mdp, num_episodes=1, budget=end, records=1)
    visits = jnp.array([[done, 0]], jnp.int32)
    counts = first.state.learned.replace(
        _slots=visits[..., None], _rewards=Sum.zeros((1, 2)).add(0.3 * visits)
    )
    limits = jnp.array([[2**30, 1]], jnp.int32) + jnp.array([[2**30, 0]], jnp.int32)  # overflows
    rule = first.state.rules[0].replace(limits=limits, remaining=limits - visits)
    before = Sum.zeros().add(jnp.float32(0.4 * done))
    late = first.replace(
        state=first.state.replace(learned=counts, rules=[rule]),
        progress=first.progress.replace(sums={"regret": before}),
        schedule=(done,),
    )
    last = rl.run(KEY, Stubborn(), mdp, num_episodes=end, records=1, resume=late)
    assert last.state.visits[0, 0] == end and last.state.epochs == first.state.epochs
    assert float(last.state.total_rewards[0, 0]) - float(
        counts.total_rewards[0, 0]
    ) == pytest.approx(600, abs=64)
    assert float(last.regret[-1]) - float(before.total) == pytest.approx(800, abs=64)


class EveryStep(rl.Agent):
    """It plays one action, which may be a bad one."""

    action: int

    def init(self, key, spec):
        return ()

    def plan(self, key, state, spec, episode):
        return rl.Plan(jnp.full(spec.num_states, self.action))

    def update(self, key, state, spec, episode, trajectory):
        return state

    def continuing(self):
        return self


def test_an_agent_may_act_at_every_step_and_its_faults_are_found():
    mask = np.array([[True, True, False]])
    mdp = rl.MDP.from_arrays([[0, 0, 0]], [[0.25, 1, 0]], horizon=1)
    mdp = mdp.replace(available=mask).continuing()
    with pytest.warns(UserWarning, match="is broken") as caught:
        data = rl.sweep(
            {str(x): EveryStep(x) for x in range(4)}, {"e": mdp}, seeds=1, num_episodes=4
        )
    np.testing.assert_array_equal(data.regret.values[0, :, 0, -1], [3, 0, np.nan, np.nan])
    assert "not available" in str(caught[0].message) and "out of range" in str(caught[1].message)


@SLOW
def test_a_bonus_that_exceeds_the_span_of_the_values_still_converges():
    result = rl.run(KEY, A.ucrl2(bonus="leading"), RIVER, num_episodes=200)
    assert 0 < result.regret[-1] < 200


@pytest.mark.slow
def test_psrl_does_not_keep_one_bad_draw_for_long():
    """In plain NumPy, doubling alone loses 22,127 +- 5,579 here, and both rules 2,316 +- 693."""
    transitions = np.zeros((7, 2, 7))
    for length, action, gained in itertools.product(range(7), range(2), range(4)):
        served, arrives = (0.1, 0.9)[action], (0.65, 0.2, 0.1, 0.05)[gained]
        for lost, chance in (1, served), (0, 1 - served):
            transitions[length, action, np.clip(length + gained - lost, 0, 6)] += arrives * chance
    costs = np.arange(7)[:, None] + np.array([[0, 3]])
    queue = rl.MDP.from_arrays(transitions, costs, horizon=1, costs=True).continuing()
    agents = {"psrl": rl.agents.psrl(known_rewards=True)}
    data = rl.sweep(agents, {"queue": queue}, seeds=64, num_episodes=50_000, records=1)
    assert data.regret.mean() == pytest.approx(2316, abs=1100)  # both samples' errors
