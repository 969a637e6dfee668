"""A state that is carried from one MDP into another."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.support import random_tables

KEY, A = jax.random.key(0), rl.agents
AGENTS = {"ucbvi": A.ucbvi(), "ucbmq": A.ucbmq(), "psrl": A.psrl()}


def ring(step):
    return rl.MDP.from_arrays((np.arange(5)[:, None] + step) % 5, np.zeros(5), horizon=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ucbvi", *(pytest.param(x, marks=pytest.mark.slow) for x in ("ucbmq", "psrl"))]
)
def test_a_state_of_another_mdp_is_refused_or_a_fault(name):
    agent = AGENTS[name]
    loop = rl.learner(agent, ring(2), budget=2)
    before = rl.run(KEY, agent, ring(1), num_episodes=1, budget=2)
    with pytest.raises(ValueError, match=r"other possible transitions.*rl\.align_mdps"):
        rl.run(KEY, agent, ring(2), num_episodes=2, resume=before)
    with pytest.raises(ValueError, match=r"rl\.align_mdps"):
        loop.step(KEY, before.state, 1)
    outcome = jax.jit(loop.step)(KEY, before.state, 1)[1]
    assert outcome.fault == 5 and np.isnan(outcome.regret)
    assert jax.jit(loop.step)(KEY, loop.init(KEY), 1)[1].regret == 0


def test_a_traced_resume_in_another_mdp_has_no_regret():
    before = rl.run(KEY, A.ucbvi(), ring(1), num_episodes=1, budget=2)
    resume = jax.jit(lambda mdp: rl.run(KEY, A.ucbvi(), mdp, num_episodes=2, resume=before).regret)
    np.testing.assert_array_equal(resume(ring(2)), [0, np.nan])
    np.testing.assert_array_equal(resume(ring(1)), [0, 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [A.ucbvi, A.ucbmq, *(pytest.param(x, marks=pytest.mark.slow) for x in (A.psrl, A.opsrl))],
)
@pytest.mark.parametrize(
    "other", [ring(1).spec(2), rl.Spec.create(5, 1, 2, 2)], ids=["lists", "none"]
)
def test_a_traced_update_by_hand_leaves_no_plan(make, other):
    agent, spec = make(known_rewards=True), ring(2).spec(2)
    path = rl.rollout(KEY, ring(2), np.zeros((2, 5), int))

    @jax.jit
    def policy(state, path):
        return agent.plan(KEY, agent.update(KEY, state, spec, 0, path), spec, 1).policy

    assert policy(agent.init(KEY, other), path)[0, 0] == -1


@pytest.mark.slow
def test_aligned_mdps_count_by_the_true_states():
    first, second = rl.align_mdps([ring(1), ring(2)])
    before = rl.run(KEY, A.ucbvi(), first, num_episodes=1, budget=2)
    counts = rl.run(KEY, A.ucbvi(), second, num_episodes=2, resume=before).state.dense()
    assert np.argwhere(counts[:, 0]).tolist() == [[0, 1], [0, 2], [1, 2], [2, 4]]


@hypothesis.given(st.integers(0, 99), st.sampled_from([2, 12]), st.sampled_from([(), (3,)]))
def test_aligning_changes_no_model(seed, branching, stages):
    tables = random_tables(seed, 12, 2, 2), random_tables(seed + 1, 12, 2, branching, stages)
    layouts = "sas", "hsas" if stages else "sas"
    mdps = [
        rl.MDP.from_arrays(p, p.cumsum(-1), horizon=3, layout=layout)
        for (p, _), layout in zip(tables, layouts, strict=True)
    ]
    aligned = rl.align_mdps(mdps)
    np.testing.assert_array_equal(*(x.dynamics.successors for x in aligned))
    for old, new in zip(mdps, aligned, strict=True):
        np.testing.assert_array_equal(old.to_arrays()[0], new.to_arrays()[0])
        paid = (new.dynamics.probabilities * new.dynamics.payoffs).sum(-1)
        np.testing.assert_allclose(paid, old.rewards, rtol=1e-6)


def test_mdps_of_other_sizes_are_not_aligned():
    with pytest.raises(ValueError, match="needs one size"):
        rl.align_mdps([ring(1), rl.envs.river_swim()])
