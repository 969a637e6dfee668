"""The runner's own episode, and measures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_rl as rl
from tests.support import awkward_mdp, values_of

KEY, AGENT, MDP = jax.random.key(3), rl.agents.ucbvi(scale=0.1), awkward_mdp()


@pytest.mark.slow
def test_a_users_loop_repeats_run_and_a_measure_sees_its_next_plan():
    def measure(state, mdp, *, plan, episode):
        return {"policy": plan.policy, "episode": episode}

    loop = rl.learner(AGENT, MDP, budget=12)
    last, outcomes = lax.scan(lambda x, k: loop.step(KEY, x, k), loop.init(KEY), jnp.arange(12))
    result = rl.run(KEY, AGENT, MDP, num_episodes=12, measure=measure)
    np.testing.assert_allclose(np.cumsum(outcomes.regret), result.regret, rtol=1e-5)
    np.testing.assert_array_equal(last.dense(), result.state.dense())
    np.testing.assert_array_equal(result.measures["policy"][:-1], outcomes.plan.policy[1:])
    np.testing.assert_array_equal(result.measures["episode"], result.episodes)
    lost = (values_of(MDP) - values_of(MDP, outcomes.plan.policy[5]))[0] @ np.asarray(MDP.initial)
    assert outcomes.regret[5] == pytest.approx(lost, rel=1e-5)

    half = rl.run(KEY, AGENT, MDP, num_episodes=6, budget=12, measure=measure)
    whole = rl.run(KEY, AGENT, MDP, num_episodes=12, resume=half, measure=measure)
    np.testing.assert_array_equal(whole.measures["policy"], result.measures["policy"])


@pytest.mark.slow
def test_run_without_jit_shows_an_agent_concrete_values():
    seen = []

    def bonus(visits, *_):
        seen.append(float(visits.max()))
        return 1 / visits

    with jax.disable_jit():
        rl.run(KEY, rl.agents.ucbvi(bonus), rl.envs.river_swim(2, 1), num_episodes=2)
    assert seen == [1, 1]


def test_records_that_would_not_fit_are_refused():
    with pytest.raises(ValueError, match="measure 'big'"):
        rl.run(KEY, AGENT, MDP, num_episodes=200, measure=lambda *_: {"big": jnp.ones(10**8)})


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["kernel", pytest.param("xla", marks=pytest.mark.slow)])
def test_arrays_come_last_in_the_dataset_and_survive_the_folder(engine, tmp_path):
    def measure(state, mdp, plan):
        return {"visits": state.visits, "value": plan.q_values[0].max(-1)}

    envs = rl.grid(rl.envs.river_swim, num_states=[3, 4], horizon=5)
    given = {"seeds": 2, "budget": 8, "measure": measure, "engine": engine, "out": tmp_path}
    for episodes in 4, 8, 8:
        data = rl.sweep({"a": AGENT}, envs, num_episodes=episodes, **given)
    assert data.visits.dims[4:] == ("visits_0", "visits_1")
    assert (data.visits.sum(["visits_0", "visits_1"]) == 5 * data.episode).all()
    assert data.value[:, 0, 0, -1].isnull().values.tolist() == [[0, 0, 0, 1], [0, 0, 0, 0]]


def test_a_table_of_the_users_own_in_counts_is_left_alone():
    class Dense(rl.Agent):
        def init(self, key, spec):
            return rl.Counts.create(spec.replace(successors=spec.successors[::-1]))

        def plan(self, key, state, spec, episode):
            return rl.Plan(jnp.zeros((spec.horizon, spec.num_states), int))

        def update(self, key, state, spec, episode, trajectory):
            return state

    def measure(state, mdp):
        return {"table": jax.tree.leaves(state)[-1]}

    mdp = rl.envs.river_swim(8, 2)
    data = rl.sweep({"a": Dense()}, {"e": mdp}, seeds=1, num_episodes=1, measure=measure)
    np.testing.assert_array_equal(data.table.squeeze(), mdp.spec(1).successors[::-1])
