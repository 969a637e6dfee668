"""Tabular plans against a plain NumPy version on the same counts."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.engines.xla.lanes import runs_last
from tests.support import awkward_mdp, keys, staged

A, BUDGET, DELTA, SCALE = rl.agents, 500, 0.05, 0.07
SETS = ["ucrl2", "ucrl2b", "kl_ucrl", "forward_kl_ucrl", "chi2_ucrl"]
MDPS = {"pooled": rl.envs.garnet(7, 2, 3, 4, seed=1), "staged": awkward_mdp()}


def golden_minimum(f, low, high):
    for _ in range(70):
        a, b = low + 0.382 * (high - low), low + 0.618 * (high - low)
        low, high = (low, b) if f(a) < f(b) else (a, high)
    return f(low)


def best_expectation(name, v, p, eps):
    """`max q.v` over the set, from its Lagrange dual or by sorting: not as the library finds it."""
    gap = v.max() - v
    if name == "ucrl2":
        return min(eps / 2 * (v.max() - x) + p @ np.maximum(v, x) for x in v)
    if name == "ucrl2b":
        w = np.sqrt(2 * eps * p * (1 - p)) + eps
        return min(
            x + np.maximum((p + w) * (v - x), np.maximum(p - w, 0) * (v - x)).sum() for x in v
        )
    duals = {
        "chi2_ucrl": lambda x: np.sqrt((1 + eps) * (p @ np.maximum(x - gap, 0) ** 2)) - x,
        "forward_kl_ucrl": lambda x: x * (eps + np.log(p @ np.exp(-gap / x))),
        "kl_ucrl": lambda x: x - np.exp(p @ np.log(x + gap) - eps),
    }
    return v.max() + golden_minimum(lambda s: duals[name](np.exp(s)), -25, 12)


def width(name, n, states, log):
    b, wide = states - 1 + np.sqrt(2 * (states - 1) * log) + log, log + np.log(2 * states)
    return {
        "ucrl2": np.sqrt(2 * (states * np.log(2) + log) / n) * SCALE,
        "ucrl2b": wide / n * SCALE**2,
        "kl_ucrl": b / n * SCALE**2,
        "forward_kl_ucrl": (b * (1 + np.log(1 + b)) + states) / n * SCALE**2,
        "chi2_ucrl": (1 + states / n) * (wide * b + states) / n * SCALE**2,
    }[name]


def future(name, bonus, counts, v, remaining, horizon, log):
    """`center.v + bonus`, for a row with visits."""
    n, states = counts.sum(), len(v)
    smoothed = name in ("forward_kl_ucrl", "chi2_ucrl") and bonus != "leading"
    p = (counts + 1) / (n + states) if smoothed else counts / n
    mean, span = p @ v, np.ptp(v)
    variance, top = p @ (v - mean) ** 2, v.max() - mean
    if name == "ucbvi":
        rate = (log + np.log(3 * horizon)) / n
        return (
            mean
            + {
                "hoeffding": SCALE * remaining * np.sqrt((log + np.log(horizon)) / (2 * n)),
                "bernstein": SCALE * max(2.6 * np.sqrt(variance * rate), 6.76 * remaining * rate),
                "simplified": min(SCALE / np.sqrt(n) + (remaining + 1) / n, remaining + 1),
                own_bonus: SCALE * own_bonus(n, variance, remaining, log),
            }[bonus]
        )
    if bonus == "leading":
        forms = {"ucrl2": np.sqrt(states / n) * span, "ucrl2b": np.sqrt(p / n) @ abs(v - mean)}
        return mean + SCALE * forms.get(name, np.sqrt(states * variance / n))
    eps = width(name, n, states, log)
    if bonus == "exact":
        return best_expectation(name, v, p, eps)
    root, pinsker = np.sqrt(2 * eps * variance), span * np.sqrt(eps / 2)
    bounds = {
        "ucrl2": eps * span / 2,
        "ucrl2b": (np.sqrt(2 * eps * p * (1 - p)) + eps) @ abs(v - mean),
        "forward_kl_ucrl": min(root + eps * top / 3, pinsker),
        "kl_ucrl": min(root + eps * top, pinsker),
        "chi2_ucrl": np.sqrt(eps * variance),
    }
    return mean + min(top, bounds[name])


def own_bonus(visits, variance, remaining, log_term):
    return (variance + remaining + log_term) / visits


def reference_plan(name, bonus, mdp, path, known):
    """Q[H, S, A] from the raw history."""
    horizon, states, actions = mdp.horizon, mdp.num_states, mdp.num_actions
    counts, paid = (
        np.zeros((horizon, states, actions, states)),
        np.zeros((horizon, states, actions)),
    )
    rows = np.arange(horizon), path.states[:, :-1], path.actions
    np.add.at(counts, (*rows, path.states[:, 1:]), 1)
    np.add.at(paid, rows, path.rewards)
    if mdp.stationary:
        counts[:], paid[:] = counts.sum(0), paid.sum(0)
    _, true_rewards, available = staged(mdp)
    low, high = np.asarray(mdp.reward_range)
    log = np.log(3 * states * actions * horizon * BUDGET / DELTA)
    q, v = np.full(paid.shape, -np.inf), np.zeros(states)
    for h in reversed(range(horizon)):
        for s, a in zip(*np.nonzero(available[h]), strict=True):
            n, reward, ahead = counts[h, s, a].sum(), 1, v.max()
            if n:
                spread = {"leading": 1, "simplified": 0, own_bonus: 0}
                spread = spread.get(bonus, np.sqrt((log + np.log(2)) / 2))
                reward = min(1, paid[h, s, a] / n + SCALE * spread / np.sqrt(n))
                ahead = future(name, bonus, counts[h, s, a], v, horizon - 1 - h, horizon, log)
            if known:
                reward = (true_rewards[h, s, a] - low) / (high - low)
            q[h, s, a] = min(horizon - h, reward + ahead)
        v = q[h].max(-1)
    return q


@functools.cache
def histories(kind, runs):
    """Counts after random episodes, and the episodes."""
    mdp = MDPS[kind]
    available = staged(mdp)[2]
    policy = available / available.sum(-1, keepdims=True)

    def one(key):
        def episode(counts, key):
            path = rl.rollout(key, mdp, policy)
            path = path.replace(rewards=mdp.to_unit(path.rewards))
            return counts.update(path), path

        return jax.lax.scan(episode, rl.Counts.create(mdp.spec(BUDGET)), jax.random.split(key, 40))

    return jax.jit(jax.vmap(one))(keys(runs))


CASES = [
    *itertools.product(SETS, ["exact", "bound", "leading"]),
    *(("ucbvi", bonus) for bonus in ("hoeffding", "bernstein", "simplified", own_bonus)),
]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("index", "case"), list(enumerate(CASES)))
def test_plans_match_numpy(index, case):
    """On the batched path, in an odd batch. The cases take turns at the MDPs and known rewards."""
    (name, bonus), kind, known = case, ("pooled", "staged")[index % 2], index % 5 == 4
    runs = 40_001 if index % 6 == 0 else 37
    mdp, (counts, paths) = MDPS[kind], histories(kind, runs)
    agent = getattr(A, name)(bonus=bonus, scale=SCALE, known_rewards=known)
    plan = runs_last(lambda spec, key, counts: agent.plan(key, counts, spec, 0))
    plans = jax.jit(jax.vmap(plan, (None, 0, 0)))(mdp.spec(BUDGET), keys(runs), counts)
    for run in 0, runs // 2, runs - 1:
        path = jax.tree.map(lambda x, run=run: np.asarray(x[run]), paths)
        expected = reference_plan(name, bonus, mdp, path, known)
        np.testing.assert_allclose(plans.q_values[run], expected, atol=4e-5)
        chosen = np.take_along_axis(expected, np.asarray(plans.policy[run])[..., None], -1)
        np.testing.assert_allclose(chosen[..., 0], expected.max(-1), atol=4e-5)


@pytest.mark.parametrize("name", [*SETS, "ucbvi", "ucb_q"])
def test_with_no_data_values_are_the_steps_left(name):
    agent, spec, key = getattr(A, name)(), rl.envs.river_swim(3, 3).spec(10), jax.random.key(0)
    plan = jax.jit(lambda: agent.plan(key, agent.init(key, spec), spec, 0))()
    np.testing.assert_array_equal(plan.q_values, np.broadcast_to([[[3]], [[2]], [[1]]], (3, 3, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("bonus", ["exact", "bound"])
def test_the_planners_bonus_is_the_one_row_function(name, bonus):
    agent, mdp = getattr(A, name)(bonus=bonus, scale=SCALE), MDPS["pooled"]
    counts, spec = jax.tree.map(lambda x: x[0], histories("pooled", 37)[0]), mdp.spec(BUDGET)
    values, sets = jnp.array([0.3, 2, 1, 2, 0, 1.7, 0.3]), agent.confidence
    inside = jax.jit(lambda: agent.terms(counts, spec, values, 0).bonus)()
    log = np.log(3 * 7 * 2 * 4 * BUDGET / DELTA)
    for s, a in np.argwhere(counts.visits):
        radius = sets.radius(counts.visits[s, a], num_states=7, log_term=log, scale=SCALE)
        one_row = sets.conjugate if bonus == "exact" else sets.bound
        expected = one_row(values, sets.center(counts.dense()[s, a]), radius)
        assert inside[s, a] == pytest.approx(float(expected), abs=2e-5)


def test_counts_by_hand():
    mdp = rl.envs.river_swim(6, 3)
    path = rl.Trajectory(*map(jnp.array, ([0, 0, 1, 0], [1, 1, 0], [0.2, 0.6, 0.0], [0, 1, 0])))
    counts = rl.Counts.create(mdp.spec(1)).update(path)
    assert counts.visits[:2].tolist() == [[0, 2], [1, 0]]
    assert counts.dense()[0, 1].tolist() == [1, 1, 0, 0, 0, 0]
    assert counts.mean_rewards[0, 1] == pytest.approx(0.4)
    values = jnp.arange(6.0) * 4 + 1
    assert (counts.expect(values, 0)[0, 1], counts.variance(values, 0)[0, 1]) == (3, 4)
    apart = rl.Counts.create(mdp.spec(1), pooled=False).update(path)
    assert [apart.expect(values, stage)[0, 1] for stage in range(3)] == [1, 5, 0]
    with pytest.raises(ValueError, match="needs a stationary MDP"):
        rl.Counts.create(awkward_mdp().spec(1), pooled=True)
