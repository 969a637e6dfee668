"""The agents of the published experiments, against their rules step by step in NumPy."""

import jax
import numpy as np
import pytest
import scipy.stats

import jaxopt_rl as rl
from benchmarks.studies import published
from examples import published_agents as agents
from tests.support import keys, random_tables

H, S, A = 5, 4, 2
LEFT = np.arange(H, 0, -1.0)
CEILING = np.broadcast_to(LEFT[:, None, None], (H, S, A))
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def world():
    """A spec and 30 random episodes, which never try action 1 in state 0."""
    transitions, rewards = random_tables(3, states=S, actions=A)
    mdp = rl.MDP.from_arrays(transitions, rewards.round(), horizon=H, layout="sas", initial=0)
    policy = np.full((H, S, A), 0.5)
    policy[:, 0] = 1, 0
    play = jax.jit(lambda key: rl.rollout(key, mdp, policy))
    return mdp.spec(30), [play(key) for key in keys(30)]


def steps(path):
    states, actions, rewards = map(np.asarray, (path.states, path.actions, path.rewards))
    return zip(range(H), states, actions, rewards, states[1:], strict=False)


def trained(agent, spec, paths, key=KEY):
    def step(state, inputs):
        return agent.update(inputs[0], state, spec, 0, inputs[1]), None

    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *paths)
    inputs = jax.random.split(key, len(paths)), stacked
    return jax.lax.scan(step, agent.init(key, spec), inputs)[0]


def planned(agent, spec, paths):
    return agent.plan(KEY, trained(agent, spec, paths), spec, 0).q_values


def tallies(paths):
    counts, totals = np.zeros((S, A, S)), np.zeros((S, A))
    for path in paths:
        for _, x, a, r, y in steps(path):
            counts[x, a, y] += 1
            totals[x, a] += r
    return counts, totals


def assert_same_laws(ours, theirs):
    """Entry by entry, over the first axis."""
    ours, theirs = (np.reshape(x, (len(x), -1)).astype(float).round(4) for x in (ours, theirs))
    for one, other in zip(ours.T, theirs.T, strict=True):
        assert scipy.stats.ks_2samp(one, other, method="asymp").pvalue > 1e-4


def test_late_bonus_q(world):
    spec, paths = world
    means, upper, visits = np.zeros((H, S, A)), CEILING.copy(), np.zeros((H, S, A))
    for path in paths:
        for h, x, a, r, y in steps(path):
            n = visits[h, x, a] = visits[h, x, a] + 1
            ahead = min(upper[h + 1, y].max(), H - h - 1) if h + 1 < H else 0
            means[h, x, a] += (H + 1) / (H + n) * (r + ahead - means[h, x, a])
            upper[h, x, a] = means[h, x, a] + min(n**-0.5 + (H - h) / n, H - h)
    np.testing.assert_allclose(planned(agents.LateBonusQ(), spec, paths), upper, rtol=1e-5)


BONUSES = {
    "simplified": lambda n, left, variance: n**-0.5 + left / n,
    "hoeffding": lambda n, left, variance: left / 2 / n**0.5,
    "bernstein": lambda n, left, variance: (variance / n) ** 0.5 + left / n,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "bonus", "pooled", "greedy"),
    [
        (agents.StoredBonusVI(pooled=False), "simplified", False, False),
        (agents.StoredBonusVI(), "simplified", True, False),
        (agents.StoredBonusVI("hoeffding"), "hoeffding", True, False),
        (agents.BernsteinVI(), "bernstein", True, False),
        (agents.PooledGreedyVI(), "simplified", True, True),
    ],
)
def test_value_iteration_with_stored_bonuses(world, agent, bonus, pooled, greedy):
    spec, paths = world
    counts, totals, bonuses = np.zeros((H, S, A, S)), np.zeros((H, S, A)), CEILING.copy()
    values = np.vstack([CEILING[..., 0], np.zeros(S)])

    def q(h):
        n = counts[h].sum(-1)
        p = np.where(n[..., None] > 0, counts[h] / np.maximum(n, 1)[..., None], 1 / S)
        return totals[h] / np.maximum(n, 1) + bonuses[h] + p @ values[h + 1]

    for path in paths:
        if greedy:
            for h, x, *_ in steps(path):
                values[h, x] = min(values[h, x], q(h)[x].max())
        for h, x, a, r, y in steps(path):
            stages = slice(None) if pooled else h
            counts[stages, x, a, y] += 1
            totals[stages, x, a] += r
            n = counts[h, x, a].sum()
            variance = np.cov(values[h + 1], aweights=counts[h, x, a], ddof=0)
            bonuses[h, x, a] = min(BONUSES[bonus](n, H - h, variance), H - h)
        if not greedy:
            for h in reversed(range(H)):
                values[h] = np.minimum(q(h).max(-1), H)
    np.testing.assert_allclose(planned(agent, spec, paths), [q(h) for h in range(H)], rtol=1e-5)


def test_an_unknown_bonus_is_refused(world):
    with pytest.raises(ValueError, match="'bernstein'"):
        agents.StoredBonusVI("bernstein").init(KEY, world[0])


def test_scheduled_randql(world):
    (spec, paths), rng, runs = world, np.random.default_rng(0), 4000
    table = np.tile(CEILING, (runs, 1, 1, 1))
    for path in paths:
        for h, x, a, r, y in steps(path):
            ahead = table[:, h + 1, y].max(-1) if h + 1 < H else 0
            rates = rng.beta(1, 1 + 1 / S, (10, runs))
            members = (1 - rates) * (H - h) + rates * (r + ahead)
            table[:, h, x, a] = np.minimum(table[:, h, x, a], members.max(0))
    ours = jax.vmap(lambda key: trained(agents.ScheduledRandQL(), spec, paths, key))(keys(runs))
    assert_same_laws(ours, table)


@pytest.mark.slow
def test_sampled_randql(world):
    """Its members are independent, so one large ensemble is a sample."""
    (spec, paths), rng, samples = world, np.random.default_rng(0), 2000
    table, visits = np.tile(CEILING, (samples, 1, 1, 1)), np.zeros((H, S, A))
    for path in paths[:8]:
        for h, x, a, r, y in steps(path):
            visits[h, x, a] += 1
            m = visits[h, x, a] + 1 / S
            ahead = table[:, h + 1, y].max(-1) if h + 1 < H else 0
            trust, rate = rng.beta(m, 1 / S, samples), rng.beta(H + 1, m, samples)
            target = trust * (r + ahead) + (1 - trust) * (H - h)
            table[:, h, x, a] += rate * (target - table[:, h, x, a])
    agent = agents.SampledRandQL(samples)
    state = trained(agent, spec, paths[:8])
    assert_same_laws(state.q_values, table)
    assert_same_laws(plans(agent, spec, state, 200), state.q_values)


def plans(agent, spec, state, count):
    return jax.jit(jax.vmap(lambda key: agent.plan(key, state, spec, 0).q_values))(keys(count))


def test_rlsvi_with_the_bonus_as_its_noise(world):
    (spec, paths), rng, runs = world, np.random.default_rng(0), 4000
    counts, totals = tallies(paths[:6])
    n = counts.sum(-1) + 1
    q, values = np.zeros((runs, H, S, A)), np.zeros((runs, S))
    for h in reversed(range(H)):
        noisy = rng.normal(totals / n, n**-0.5 + (H - h) / n, (runs, S, A))
        q[:, h] = totals / n + noisy + np.einsum("xay,ky->kxa", counts + 1 / S, values) / n
        values = np.minimum(q[:, h].max(-1), H)
    agent = agents.BonusNoiseVI()
    assert_same_laws(plans(agent, spec, trained(agent, spec, paths[:6]), runs), q)


@pytest.mark.slow
def test_best_of_psrl_against_dense_dirichlet_draws(world):
    (spec, paths), rng, runs, samples = world, np.random.default_rng(0), 1500, 2
    counts, wins = tallies(paths[:3])
    p = rng.gamma(counts + 1 / S, size=(samples, runs, S, A, S))
    p /= p.sum(-1, keepdims=True)
    rewards = rng.beta(1 + wins, 1 + counts.sum(-1) - wins, (samples, runs, S, A))
    q, values = np.zeros((runs, H, S, A)), np.zeros((runs, S))
    for h in reversed(range(H)):
        q[:, h] = (rewards + np.einsum("jkxay,ky->jkxa", p, values)).max(0)
        values = q[:, h].max(-1)
    agent = agents.BestOfPSRL(samples)
    assert_same_laws(plans(agent, spec, trained(agent, spec, paths[:3]), runs), q)


def test_the_study_keeps_the_times_of_finished_agents(tmp_path):
    envs = {"river": rl.envs.river_swim()}
    job = {"agents": {"Q": rl.agents.ucb_q()}, "envs": envs, "seeds": 2, "num_episodes": 3}
    _, first = published.timed_sweep(job, tmp_path / "runs")
    assert published.timed_sweep(job, tmp_path / "runs")[1] == first
    data, more = published.timed_sweep(job | {"seeds": 4}, tmp_path / "runs")
    assert more["Q"] > first["Q"] > 0
    assert data.sizes["seed"] == 4
