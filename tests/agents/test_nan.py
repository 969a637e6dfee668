"""No NaN turns into a valid policy, and none comes from a gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from jaxopt_rl.core import threefry
from tests.agents.histories import explored, random_episodes, state_after

A, C, KEY = rl.agents, rl.confidence, jax.random.key(0)
MDP = rl.envs.garnet(5, 2, 2, 3)
SPEC = MDP.spec(100)


@jax.jit
def choose(key, q_values):
    spec = rl.Spec.create(*q_values.shape, horizon=1, num_episodes=1)
    return rl.backward_induction(key, spec, lambda q, values, stage: q, q_values).policy[0]


@pytest.mark.parametrize("key", [None, KEY], ids=["first", "random"])
@given(st.sampled_from([1, 2, 5]), st.integers(0, 2**31))
def test_a_state_with_a_nan_gets_no_action_and_the_others_their_best(key, num_actions, seed):
    entries = [np.nan, -np.inf, -1, 0, 1, 1, np.inf]
    q_values = np.random.default_rng(seed).choice(entries, (40, num_actions))
    actions, broken = np.asarray(choose(key, q_values)), np.isnan(q_values).any(-1)
    np.testing.assert_array_equal(actions < 0, broken)
    assert (actions[broken] == -1).all()
    np.testing.assert_array_equal(
        q_values[np.arange(40), actions][~broken], q_values[~broken].max(-1)
    )
    if key is None:
        np.testing.assert_array_equal(actions[~broken], q_values[~broken].argmax(-1))


@pytest.mark.parametrize("num_actions", [4, 5])
def test_a_tie_goes_to_the_highest_draw_as_in_stored_results(num_actions):
    q_values = np.random.default_rng(0).choice([-1, 1, 1 + 2e-7], (2000, num_actions))
    tied = q_values > q_values.max(-1, keepdims=True) - 0.5
    draws = np.asarray(threefry.bits(KEY, q_values.shape), float)
    np.testing.assert_array_equal(choose(KEY, q_values), np.where(tied, draws, -1).argmax(-1))


class Broken(C.L1):
    def conjugate(self, values, center, radius):
        return jnp.nan


USERS = {
    "bonus": A.ucbvi(lambda visits, variance, remaining, log_term: visits * jnp.nan),
    "conjugate": A.optimistic(Broken()),
    "radius": A.optimistic(C.ReverseKL(lambda visits, num_states, log_term: jnp.nan)),
    "negative radius": A.optimistic(C.L1(lambda visits, num_states, log_term: -1.0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", USERS)
def test_a_users_nan_is_swallowed_by_no_row(case):
    plan = jax.jit(USERS[case].plan)
    for counts in rl.Counts.create(SPEC), explored(MDP, 30):
        assert (plan(KEY, counts, SPEC, 0).policy == -1).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [A.ucb_q(), A.ucbmq(), A.epsilon_greedy(1.0), A.eleanor(starts=2, steps=2), A.lsvi_phe(2)],
    ids=lambda agent: type(agent).__name__,
)
def test_agents_that_pick_actions_elsewhere_pass_a_nan_on(agent):
    def spoil(x):
        return x * jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else x

    state = jax.tree.map(spoil, agent.init(KEY, SPEC))
    assert not (jax.jit(agent.plan)(KEY, state, SPEC, 0).policy >= 0).any()


def test_eleanors_search_keeps_a_nan_radius():
    agent = A.eleanor(starts=2, steps=2).replace(scale=jnp.nan)
    assert (jax.jit(agent.plan)(KEY, agent.init(KEY, SPEC), SPEC, 0).policy == -1).any()


SETS = ["ucrl2", "ucrl2b", "kl_ucrl", "forward_kl_ucrl", "chi2_ucrl"]
HELLINGER = C.FDivergence(lambda u: (jnp.sqrt(u) - 1) ** 2, C.ReverseKL().width, smoothing=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ucbvi", {"bonus": "bernstein"}),
        ("kl_ucrl", {}),
        ("chi2_ucrl", {}),
        ("lsvi_ucb", {"ridge": 1.0}),
        *((name, {}) for name in ("ucrl2", "ucrl2b", "forward_kl_ucrl", "rlsvi")),
        *((name, {"bonus": bonus}) for name in SETS for bonus in ("bound", "leading")),
        *(("optimistic", {"confidence": HELLINGER, "bonus": x}) for x in ("exact", "bound")),
        ("eleanor", {"ridge": 1.0, "starts": 2, "steps": 2}),
        ("lsvi_phe", {}),
        ("neural_lsvi_ucb", {"dim": 2, "frozen": True}),
    ],
)
def test_the_gradient_of_a_plan_is_its_slope(name, options):
    """Some rows are unvisited or have one successor, and some features are 0."""
    spec = SPEC.replace(features=jnp.eye(5).at[4].set(0))
    agent = getattr(A, name)(scale=0.02, **options)
    state = state_after(agent, spec, random_episodes(MDP, 4))

    @jax.jit
    @jax.value_and_grad
    def total(agent):
        return agent.plan(KEY, state, spec, 0).q_values.sum()

    gradient = total(agent)[1]
    assert np.isfinite(jax.tree.leaves(gradient)).all()
    above, below = (total(agent.replace(scale=0.02 + step))[0] for step in (5e-4, -5e-4))
    assert gradient.scale == pytest.approx(float(above - below) / 1e-3, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"rewards": [7.0, 0]}, {"states": [0, 5, 1]}, {"actions": [0, 2]}, {"actions": [1, 1]}],
    ids=["other units", "an unknown state", "an unknown action", "an unavailable action"],
)
@pytest.mark.parametrize("name", ["ucbvi", "ucb_q", "lsvi_ucb"])
def test_update_refuses_a_wrong_episode_or_gives_nan_if_it_is_traced(name, changes):
    spec = rl.Spec.create(2, 2, 2, 9, available=[[1, 1], [1, 0]])
    agent, key = getattr(rl.agents, name)(), jax.random.key(0)
    sound = rl.Trajectory.from_steps(spec, [0, 1, 1], [0, 0], [1.0, 0])
    wrong = sound.replace(**{name: jnp.array(x) for name, x in changes.items()})

    def planned(path):
        return agent.plan(key, agent.update(key, agent.init(key, spec), spec, 0, path), spec, 1)

    with pytest.raises(ValueError, match=r"\[0, 1\]|from 0 to 1|not available"):
        planned(wrong)
    traced = jax.jit(planned)
    assert traced(wrong).policy.min() == -1 and traced(sound).policy.min() == 0
