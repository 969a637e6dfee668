"""Nothing leaves a terminal state, in any confidence set."""

import jax
import numpy as np
import pytest

import jaxopt_rl as rl

A, KEY = rl.agents, jax.random.key(0)
SETS = ["ucrl2", "ucrl2b", "kl_ucrl", "forward_kl_ucrl", "chi2_ucrl"]


def one_way_out(episodes, end_reward=None):
    """Action 0 pays 1/2 and ends, in a log of so many episodes."""
    spec = rl.Spec.create(2, 1, 10, episodes, terminal=[1], end_reward=end_reward)
    zeros, ones = np.zeros((episodes, 1), int), np.ones(episodes)
    return spec, rl.Counts.from_transitions(spec, zeros, zeros, ones / 2, zeros, terminated=ones)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETS)
def test_the_interval_closes_on_an_episode_that_ends(name):
    spec, counts = one_way_out(10**6, end_reward=0.25)
    agent = getattr(A, name)()
    bounds = rl.value_bounds(agent, counts, spec, rl.pessimistic_plan(agent, counts, spec))
    assert 2.73 < bounds.lower <= 0.5 + 9 * 0.25 <= bounds.upper < 2.77
    for values in bounds.lower_values, bounds.upper_values:
        np.testing.assert_allclose(values[:, 1], 0.25 * np.arange(10, -1, -1))


def test_an_end_is_worth_what_a_reward_of_0_is_mapped_to():
    """Action 0 pays -1, action 1 pays 4 and ends, and action 2 pays -6."""
    log = [0] * 3, [0, 1, 2], [0.5, 1, 0], [0] * 3
    spec = rl.Spec.create(2, 3, 10, 3, terminal=[1], end_reward=0.6)
    counts = rl.Counts.from_transitions(spec, *log, terminated=[0, 1, 0])
    plan = rl.pessimistic_plan(A.ucrl2(scale=0), counts, spec)
    assert plan.policy[0, 0] == 1 and 10 * plan.q_values[0, 0, 1] - 60 == pytest.approx(4)
    with pytest.raises(ValueError, match=r"Row 1 .* does not say what an end is worth"):
        rl.Counts.from_transitions(rl.Spec.create(2, 3, 10, 3), *log, terminated=[0, 1, 0])


@pytest.mark.slow
def test_the_main_theorem_holds_with_an_end():
    (spec, counts), agent = one_way_out(300), A.kl_ucrl()
    plan = agent.plan(KEY, counts, spec, 0)
    certificate = rl.certify(agent, counts, spec, plan)
    assert certificate.ok and (certificate.model[:, 1, 0, 1] == 1).all()
    best = rl.primal.optimistic(agent, counts, spec).value
    assert best == pytest.approx(float(plan.q_values[0, 0, 0]), abs=1e-5) and best < 1
    assert not rl.bonuses(agent, counts, spec, plan)[:, 1].any()


def test_an_episode_that_reaches_a_terminal_state_pads_itself():
    spec = rl.Spec.create(2, 1, 3, 1, terminal=[1], end_reward=0.25)
    assert rl.Trajectory.from_steps(spec, [0, 1], [0], [1]).rewards.tolist() == [1, 0.25, 0.25]
    with pytest.raises(ValueError, match="pass pad_reward"):
        rl.Trajectory.from_steps(spec, [0, 0], [0], [1])
