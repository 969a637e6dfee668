"""What a log certifies, against hand-worked cases, NumPy and the MDP that made the log."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest

import jaxopt_rl as rl

QUICK, PLUG_IN = (rl.agents.ucrl2(scale=x, bonus="bound") for x in (1, 0))


def shop(times, actions=("wait", "sell", "burn")):
    """Waiting pays -1, selling pays 4 and ends, and burning pays -6."""
    table = pd.DataFrame({"s": "shop", "a": actions * times, "sp": "shop"})
    table["r"] = table.a.map({"wait": -1, "sell": 4, "burn": -6})
    return rl.load_log(table.assign(terminated=table.a == "sell"), horizon=10)


@pytest.mark.slow
def test_an_end_is_worth_0_in_both_bounds():
    best = shop(30_000).best_policy()
    assert best.policy[:, 0].tolist() == [1] * 10
    assert 3.7 < best.lower < 4 < best.upper < 4.1
    assert best.reward_range == (-6, 4)
    np.testing.assert_allclose([best.lower_values[:, 1], best.upper_values[:, 1]], 0, atol=1e-5)


def test_only_a_scale_of_0_gives_no_bound():
    log = shop(30_000)
    certified = log.best_policy()
    bold, estimated = (log.best_policy(rl.agents.kl_ucrl(scale=x)) for x in (0.01, 0))
    assert certified.lower == bold.lower < 3.99
    assert estimated.lower == pytest.approx(4, abs=1e-4)
    assert certified.upper == bold.upper == estimated.upper


@pytest.mark.slow
def test_ties_go_to_what_was_tried_and_then_to_what_paid():
    log = shop(1, ("burn", "burn", "wait", "sell"))
    assert log.by_label(log.best_policy(QUICK).policy) == {"shop": ["sell"] * 10}
    # In state 2 only the second action was tried, and it did as badly as an action can.
    table = pd.DataFrame({"s": [1, 2], "a": ["x", "y"], "r": [1, 0], "sp": [2, 3]})
    log = rl.load_log(table, horizon=2)
    assert log.by_label(log.best_policy(PLUG_IN).policy) == {"1": ["x", "x"], "2": ["y", "y"]}


def test_a_constant_reward():
    table = pd.DataFrame({"s": [1] * 50, "a": 1, "r": 3, "sp": 1})
    best = rl.load_log(table, horizon=2).best_policy(QUICK)
    assert (best.lower, best.upper, best.reward_range) == (6, 6, (3, 3))
    best = rl.load_log(table, horizon=2, reward_range=(0, 9)).best_policy(QUICK)
    assert 0 < best.lower < 6 < best.upper < 18


def test_a_state_that_the_log_does_not_show_may_be_a_trap():
    """A trap with a chance of 1 in 1,000 a step is missed by 1,000 steps in 37% of logs."""
    table = pd.DataFrame({"s": [1] * 1000, "a": 1, "r": 1, "sp": 1})
    best = rl.load_log(table, horizon=250, reward_range=(0, 1)).best_policy()
    assert 20 < best.lower < (0.999 ** np.arange(250)).sum()


def world(rng, staged):
    """Four states and an end. Every step costs, so 0 lies outside the rewards' range."""
    stages = (4,) * staged
    chances = rng.dirichlet(np.full(5, 0.5), (*stages, 5, 2))
    rewards = -rng.integers(10, 20, (*stages, 5, 2)).astype(float)
    chances[..., 4, :, :], rewards[..., 4, :] = np.eye(5)[4], 0
    return np.broadcast_to(chances, (4, 5, 2, 5)), np.broadcast_to(rewards, (4, 5, 2))


def simulate(rng, chances, rewards, episodes, length):
    """Action 1 is never tried in state 3. Labels count from 1, with gaps."""
    rows, alive, state = [], np.arange(episodes), rng.integers(2, size=episodes)
    for step in range(length):
        action = rng.integers(2, size=len(state)) * (state != 3)
        row = step % 4, state, action
        following = (rng.random((len(state), 1)) > chances[row].cumsum(-1)[:, :-1]).sum(-1)
        ended, paid = following == 4, rewards[row] + rng.choice([-1, 1], len(state))
        columns = {"episode": alive, "t": step, "s": 10 * state + 1, "a": action + 1, "r": paid}
        columns |= {"sp": 10 * following + 1, "done": ended, "truncated": step == length - 1}
        rows.append(pd.DataFrame(columns))
        alive, state = alive[~ended], following[~ended]
    return pd.concat(rows).sample(frac=1, random_state=0)


@pytest.mark.slow
@pytest.mark.parametrize("staged", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_bounds_hold_the_truth(staged):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        chances, rewards = world(rng, staged)
        table = simulate(rng, chances, rewards, 4000, 4 if staged else 6)
        log = rl.load_log(table, horizon=4, pooled=not staged, reward_range=(-20, -9))
        log = dataclasses.replace(log, spec=log.spec.replace(num_episodes=10**4))  # one program
        best, start = log.best_policy(), np.asarray(log.spec.initial[:5])
        assert start[0] == pytest.approx((table.s[table.t == 0] == 1).mean())
        mdp = rl.MDP.from_arrays(chances, rewards, horizon=4, initial=start, layout="hsas")
        value, optimum = rl.evaluate(mdp, best.policy[:, :5]).value, rl.solve(mdp).value
        assert best.lower <= value <= optimum + 1e-4 <= best.upper
        assert best.upper - best.lower < 40  # half of the 80 that is known with no data


def fitted_values(table, names, horizon):
    """Fitted Q-iteration on the rows. Whatever was not tried pays the least reward for good."""
    values = pd.Series(0.0, names)
    for left in range(1, horizon + 1):
        targets = table.r + np.where(table.done, 0, values.reindex(table.sp))
        best = targets.groupby([table.s, table.a]).mean().groupby(level=0).max()
        values = best.reindex(names, fill_value=left * table.r.min())
    return values.to_numpy()


@pytest.mark.slow
def test_a_large_log_with_hubs_and_many_actions():
    rng, size = np.random.default_rng(0), 20_000
    states = np.where(rng.random(size) < 0.3, 1, rng.integers(1, 50_000, size))
    actions = np.where(states == 1, 7, 7 * rng.integers(1, 30, size))
    columns = {"s": states, "a": actions, "r": rng.normal(size=size).round(2)}
    table = pd.DataFrame(columns | {"sp": rng.choice(states, size), "done": rng.random(size) < 0.1})
    log = rl.load_log(table, horizon=3, initial=1)
    assert max(block.sparse().shape[-1] for block in log.counts.blocks) > 2000
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(log.counts)) < 100 * size
    best, names = log.best_policy(PLUG_IN), [*map(int, log.state_names[:-2])]
    np.testing.assert_allclose(best.lower_values[0, :-2], fitted_values(table, names, 3), atol=1e-4)
    tried = set(zip(table.s.astype(str), table.a.astype(str), strict=True))
    assert {(s, a) for s, plan in log.by_label(best.policy).items() for a in plan} <= tried
    plan, (low, high) = rl.pessimistic_plan(PLUG_IN, log.counts, log.spec), log.reward_range
    np.testing.assert_array_equal(plan.policy, best.policy)
    upper = rl.value_bounds(PLUG_IN, log.counts, log.spec, plan).upper
    assert 3 * low + (high - low) * upper == pytest.approx(best.upper, abs=1e-4)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (rl.agents.ucbvi(), "confidence set"),
        (rl.agents.bpi_ucrl(), "known_rewards=False"),
        (rl.agents.kl_ucrl(pooled=False), r"load_log\(pooled=\)"),
        (rl.agents.kl_ucrl(bonus="leading"), "bounds nothing"),
    ],
)
def test_an_agent_that_certifies_nothing_is_refused(agent, message):
    with pytest.raises(ValueError, match=message):
        shop(1).best_policy(agent)
