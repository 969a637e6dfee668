"""Gains, biases and diameters, against linear programs and cases worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from jaxopt_rl.mdp import long_run
from tests.mdp import programs
from tests.support import awkward_mdp, digest_of, random_tables

SLOW = pytest.mark.slow


def endless(transitions, rewards, **options):
    layout = {} if np.ndim(transitions) == 2 else {"layout": "sas"}
    return rl.MDP.from_arrays(transitions, rewards, horizon=1, **layout, **options).continuing()


def test_a_periodic_chain():
    best = rl.solve(endless([[1], [2], [0]], [[3], [0], [0]]))
    np.testing.assert_allclose([best.value, *best.bias], [1, 1, -1, 0], atol=1e-6)


def test_rare_moves():
    mdp = endless([[[1 - 1e-8, 1e-8]], [[3e-8, 1 - 3e-8]]], [[1], [0]])
    assert rl.solve(mdp).value == pytest.approx(0.75, abs=1e-6)
    np.testing.assert_allclose(rl.occupancy(mdp, np.zeros(2, int)).ravel(), [0.75, 0.25], atol=1e-6)


FORK = np.array([[[0, 0.25, 0.75]] * 2, [[0, 1, 0], [1, 0, 0]], [[0, 0, 1], [1, 0, 0]]])
FORK_PAYS = np.array([[0, 0], [1, 0], [0.2, 0]])


def test_a_policy_may_have_several_recurrent_classes():
    found = rl.evaluate(endless(FORK, FORK_PAYS), np.zeros(3, int))
    np.testing.assert_allclose([found.value, *found.gains], [0.4, 0.4, 1, 0.2], atol=1e-6)
    np.testing.assert_allclose(found.bias, [-0.4, 0, 0], atol=1e-6)


def test_optimal_gains_that_differ_are_refused_only_for_a_run():
    with pytest.raises(ValueError, match=r"is 1 from state b but 0\.2 from state c"):
        mdp = endless(FORK[:, :1], FORK_PAYS[:, :1], state_names="abc")
        rl.learner(rl.agents.ucrl2(), mdp, budget=1)
    mdp = endless(FORK[:, :1], FORK_PAYS[:, :1], initial=2)  # the others cannot be reached
    assert rl.solve(mdp).value == pytest.approx(0.2)
    rl.learner(rl.agents.ucrl2(), mdp, budget=1)
    with pytest.raises(ValueError, match="both can be reached"):
        rl.learner(rl.agents.ucrl2(), mdp.replace(initial=0), budget=1)
    traced = jax.jit(lambda start: mdp.replace(initial=start))(0)
    assert np.isnan(traced.bias_gaps).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("states", "diameter"),
    [
        (6, 14.722338),
        *(pytest.param(*x, marks=SLOW) for x in ((12, 34.72), (40, 128.06), (100, 328.06))),
    ],
)
def test_river_swim(states, diameter):
    """Swimming right, each inner state is 7 times as likely as the one before it."""
    mdp = rl.envs.river_swim(states).continuing()
    shares = np.cumprod([1, 12, *[7.0] * (states - 3), 0.875])
    gain, best, found = shares[-1] / shares.sum(), rl.solve(mdp), rl.describe(mdp)
    steps = gain * shares.cumsum()[:-1] / shares[:-1] / np.array([0.6, *[0.35] * (states - 2)])
    assert best.value.dtype == np.float32
    assert (best.value, found.optimal_value) == pytest.approx((gain, gain), abs=2e-7)
    assert (np.ptp(best.bias), found.bias_span) == pytest.approx([steps.sum()] * 2, rel=2e-6)
    assert found.diameter == pytest.approx(diameter, abs=0.005)
    if states == 6:
        assert (gain, steps.sum()) == pytest.approx((0.4286224338, 6.310324))
        assert found.diameter == pytest.approx(programs.diameter(mdp.to_arrays()[0]), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("last", "diameter"), [([0, 1, 0], 12), ([0, 0, 1], np.inf)])
def test_the_diameter_counts_expected_steps(last, diameter):
    rows = [[[0.9, 0.1, 0], [1, 0, 0]], [[0, 0.5, 0.5], [1, 0, 0]], [[0, 0, 1], last]]
    assert rl.describe(endless(rows, np.zeros((3, 2)))).diameter == pytest.approx(diameter)


@SLOW
@given(st.integers(0, 10**6), st.integers(1, 3), st.booleans())
def test_gains_are_those_of_a_linear_program(seed, branching, ties):
    """So few successors often give periods and several classes."""
    transitions, rewards = random_tables(seed, 7, 2, branching)
    rewards, available = (rewards.round() if ties else rewards), np.ones((7, 2), bool)
    available[seed % 7, seed % 2] = False
    mdp = rl.MDP.from_arrays(transitions, rewards, horizon=1, available=available)
    gains = programs.optimal_gains(transitions, rewards, available)
    found = long_run.optimum(mdp.dynamics, mdp.rewards, mdp.available)
    assert found.converged
    np.testing.assert_allclose(found.gains, gains, atol=2e-6)

    links = (transitions * available[..., None]).any(1) | np.eye(7, dtype=bool)
    reached = np.linalg.matrix_power(links, 7)[0]
    mdp = mdp.continuing()
    best = rl.solve(mdp)
    for solution in best, rl.evaluate(mdp, best.policy):
        np.testing.assert_allclose(solution.gains, gains, atol=2e-6)
    if np.ptp(gains[reached]) > 1e-5:
        with pytest.raises(ValueError, match="both can be reached"):
            rl.learner(rl.agents.ucrl2(), mdp, budget=100)
        return
    bias = np.asarray(best.bias, float)
    gaps = np.where(available, gains[0] + bias[:, None] - rewards - transitions @ bias, np.nan)
    np.testing.assert_allclose(np.nanmin(gaps[reached], -1), 0, atol=1e-5 * (1 + np.ptp(bias)))
    assert (np.nanmin(mdp.bias_gaps[reached], -1) == 0).all()


def test_a_random_policy_has_the_gain_and_the_bias_of_its_fundamental_matrix():
    transitions, rewards = random_tables(3, 7, 3, 7)
    policy = np.random.default_rng(0).dirichlet(np.ones(3), 7)
    chain, paid = np.einsum("sa,sat->st", policy, transitions), (policy * rewards).sum(-1)
    limit = np.linalg.matrix_power(chain, 1000)
    found = rl.evaluate(endless(transitions, rewards), policy)
    np.testing.assert_allclose(found.gains, limit @ paid, atol=1e-6)
    bias = np.linalg.solve(np.eye(7) - chain + limit, paid - limit @ paid)
    np.testing.assert_allclose(found.bias, bias, atol=1e-6)


def rooms(leaving, faster, loss, penalty):
    """Two pairs of states, of which the second pays 1. Action 1 leaves the first sooner."""
    moving = np.full((4, 3, 1), leaving)
    moving[:2, 1] *= faster
    swap, cross = np.eye(4)[[1, 0, 3, 2], None], np.eye(4)[[2, 3, 0, 1], None]
    rewards = [[0, -loss, penalty]] * 2 + [[1, 1, penalty]] * 2
    return endless((1 - moving) * swap + moving * cross, rewards)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*reward")
@pytest.mark.parametrize("case", [(1e-6, 2, 0.1, -100), (5e-5, 1.02, 0.001, 0), (1e-9, 2, 0.1, 0)])
def test_large_biases_do_not_hide_the_best_action(case):
    mdp, (_, faster, loss, _) = rooms(*case), case
    gain = (faster - loss) / (faster + 1)
    assert rl.solve(mdp).value == pytest.approx(gain, abs=1e-6)
    assert mdp.bias_gaps[0, 0] == pytest.approx(2 * (gain - 0.5), rel=1e-3)
    assert jax.jit(rl.solve)(mdp).value == pytest.approx(gain, abs=1e-6)


@SLOW
def test_a_changed_stack_keeps_its_gaps():
    stack = rl.stack_mdps([rooms(5e-5, 1.02, 0.001, 0)] * 2)
    np.testing.assert_array_equal(stack.replace(rewards=stack.rewards).bias_gaps, stack.bias_gaps)


@SLOW
@pytest.mark.filterwarnings("ignore:.*reward")
def test_a_penalty_does_not_hide_that_gains_differ():
    mdp = endless([[1, 2], [1, 1], [2, 2]], [[0, 0.5], [1, -1e6], [0.2, 0.2]])
    np.testing.assert_allclose(rl.solve(mdp).gains, [1, 1, 0.2], atol=1e-6)
    with pytest.raises(ValueError, match=r"is 1 from state 0 but 0\.2 from state 2"):
        rl.learner(rl.agents.ucrl2(), mdp, budget=100)


@SLOW
def test_two_deep_wells_share_the_time():
    states, moves = np.arange(100), np.zeros((100, 1, 100))
    up = np.where(states < 50, 0.2, 0.8)
    moves[states, 0, np.minimum(states + 1, 99)] += up
    moves[states, 0, np.maximum(states - 1, 0)] += 1 - up
    mdp = endless(moves, np.zeros((100, 1)))
    assert rl.occupancy(mdp, np.zeros(100, int))[0, :50].sum() == pytest.approx(0.5, abs=1e-4)


def test_stages_and_sizes_are_refused():
    for mdp, message in (
        (awkward_mdp(), "depend on the stage"),
        (rl.envs.river_swim(2049, 1), "2,048"),
    ):
        with pytest.raises(ValueError, match=message):
            mdp.continuing()
    with pytest.raises(ValueError, match="no horizon"):
        rl.envs.river_swim().continuing().replace(horizon=5)


def test_changes_stacks_and_digests():
    bandit = rl.MDP.from_arrays([[0, 0]], [[0.1, 1]], horizon=1)
    first = bandit.continuing()
    second = first.replace(rewards=jnp.array([[0.5, 0.25]]))
    np.testing.assert_allclose(second.bias_gaps, [[0, 0.25]])
    np.testing.assert_allclose(jax.vmap(rl.solve)(rl.stack_mdps([first, second])).value, [1, 0.5])
    assert len({digest_of(x) for x in (bandit, first, second)}) == 3
    with pytest.raises(ValueError, match="being continuing"):
        rl.stack_mdps([bandit, first])


@pytest.mark.slow
def test_any_model_is_planned_in():
    split = endless([[[0, 0.8, 0.2]], [[0, 1, 0]], [[0, 0, 1]]], [[0], [1], [0]])
    for found in rl.solve(split), rl.evaluate(split, np.zeros(3, int)), jax.jit(rl.solve)(split):
        np.testing.assert_allclose(found.gains, [0.8, 1, 0], atol=1e-6)
        assert found.value == pytest.approx(0.8)
    # A walk that drifts away from the middle. By symmetry it spends half its time on each side.
    states, walk = np.arange(41), np.zeros((41, 1, 41))
    up = 0.5 + 0.4 * np.sign(states - 20)
    np.add.at(walk, (states, 0, np.minimum(states + 1, 40)), up)
    np.add.at(walk, (states, 0, np.maximum(states - 1, 0)), 1 - up)
    for actions in 1, 2:  # a second action that only pays less
        mdp = endless(walk.repeat(actions, 1), (states > 20)[:, None] - 0.1 * np.arange(actions))
        assert rl.solve(mdp).value == pytest.approx(0.5, abs=1e-5)


def test_a_run_far_shorter_than_the_bias_span_is_refused():
    """Action 1 leads to a trap that pays nothing, and is left with a chance of 1e-8."""
    mdp = endless([[[1, 0], [0, 1]], [[1e-8, 1 - 1e-8]] * 2], [[1, 1], [0, 0]])

    def regret(mdp):
        return rl.run(jax.random.key(0), rl.agents.ucrl2(), mdp, num_episodes=1000).regret

    with pytest.raises(ValueError, match=r"span of 1e\+08.*run's 1,000"):
        regret(mdp)
    assert np.isnan(jax.jit(regret)(mdp)[-1])
    rl.learner(rl.agents.ucrl2(), mdp, budget=10**9)
