"""Every agent without a network, in every kind of MDP, is the same agent on both engines."""

import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.engines.contract import Group, Process
from jaxopt_rl.engines.kernel import compiler, cpu
from tests.support import UNCONSTRAINED, awkward_mdp, keys, staged

NAMES = [name for name in UNCONSTRAINED if name not in ("optimistic", "neural_lsvi_ucb")]
LINEAR = "lsvi_ucb", "lsvi_phe", "eleanor"
MDPS = {
    "sparse": lambda: rl.envs.garnet(8, 3, 2, 4, reward_noise=0.3),
    "dense": lambda: rl.envs.garnet(4, 2, 4, 3),
    "factored": lambda: rl.envs.linear_mdp(6, 2, 3, 4),
    "mixed": lambda: rl.envs.linear_mdp(6, 2, 3, 4, misspecification=0.2),
    "by stage": awkward_mdp,
    "for each seed": lambda: lambda seed: rl.envs.garnet(5, 2, 2, 3, seed=seed),
}


def agent_and_mdp(name):
    if name in ("opt_cmdp", "dope"):
        safe = {"baseline": 1, "baseline_cost": 0.0, "warm_up": 2} if name == "dope" else {}
        return getattr(rl.agents, name)(**safe, scale=0.01), rl.envs.streaming_queue(2, 2, 1.5)
    if name == "ucrl_vtr":
        return rl.agents.ucrl_vtr(scale=0.1), rl.envs.linear_mixture(6, 2, 3, 4)
    if name == "continuing":
        return rl.agents.ucrl2(scale=0.1), rl.envs.river_swim().continuing()
    options = {"starts": 3, "steps": 2} if name == "eleanor" else {}
    options |= {} if name in ("psrl", "opsrl", "randql", "epsilon_greedy") else {"scale": 0.1}
    return getattr(rl.agents, name)(**options), MDPS["mixed" if name in LINEAR else "by stage"]()


def scores(plan):
    """A fixed policy has no Q-values."""
    return plan.policy if plan.q_values is None else plan.q_values


def measure(state, mdp, *, plan):
    return {"q_values": scores(plan)}


def slow_but(*quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in NAMES]


def on_xla(agent, mdp):
    """A function that gives 256 runs' regrets, last states, and the Q-values planned from those."""

    def run(key):
        result = rl.run(key, agent, mdp, num_episodes=40, records=1, measure=measure)
        return result.regret[0], result.state, result.measures["q_values"][0]

    return functools.partial(jax.jit(jax.vmap(run)), keys(256))


def planned_on_the_kernel(agent, mdp, states):
    loop = rl.learner(agent, mdp, budget=40)
    leaves, layout = jax.tree.flatten(states)

    def start(shared, own):
        return [scores(loop.plan(jax.random.key(own[0]), jax.tree.unflatten(layout, own[1:]), 40))]

    own = [np.arange(256, dtype=np.int32), *map(np.asarray, leaves)]
    process = Process(start, lambda shared, own, state, span: (state, []), [], [x[0] for x in own])
    program, shared = compiler.Compilation(process, cpu.host().target), []
    return cpu.executable(program, [shared], cpu.host())([Group(shared, own)]).states()[0][0]


def planned_by_numpy(mdp, counts):
    """Epsilon-greedy's Q-values, from the counts' own arrays and the MDP's successor lists."""
    slots, rewards = np.asarray(counts.sparse(), float), np.asarray(counts.total_rewards, float)
    successors, available = np.asarray(mdp.dynamics.successors), staged(mdp)[2]
    visits = np.maximum(slots.sum(-1), 1)
    q_values, values = np.empty(visits.shape), np.zeros((len(slots), mdp.num_states))
    for h in reversed(range(mdp.horizon)):
        total = rewards[:, h] + (slots[:, h] * values[:, successors[h]]).sum(-1)
        q_values[:, h] = np.where(available[h], total / visits[:, h], -np.inf)
        values = q_values[:, h].max(-1)
    return q_values


def share_that_agrees(a, b):
    return float(np.isclose(a, b, rtol=1e-4, atol=1e-3).reshape(len(a), -1).all(1).mean())


def assert_plans_agree(name, agent, mdp, states, q_values, folder):
    """A failure says which opinion stands alone, and leaves every array in `folder`."""
    plans = {"xla": np.asarray(q_values), "kernel": planned_on_the_kernel(agent, mdp, states)}
    if name == "epsilon_greedy":
        plans["numpy"] = planned_by_numpy(mdp, states)
    else:  # a third way through the same code: one run at a time, with no lanes and no kernel
        loop = rl.learner(agent, mdp, budget=40)
        each = jax.jit(lambda *xs: jax.lax.map(lambda x: scores(loop.plan(*x, 40)), xs))
        plans["one by one"] = np.asarray(each(keys(256), states))
    agreeing = {
        f"{a} and {b}": share_that_agrees(plans[a], plans[b])
        for a, b in itertools.combinations(plans, 2)
    }
    # ELEANOR's search, and a sampler's rejections, turn on comparisons that rounding can flip.
    if min(agreeing.values()) < (0.9 if name in ("eleanor", "psrl", "opsrl") else 1):
        leaves = jax.tree.leaves_with_path({"agent": agent, "mdp": mdp, "states": states})
        arrays = {jax.tree_util.keystr(path): x for path, x in leaves}
        np.savez(path := folder / "plans.npz", **plans, **arrays)
        pytest.fail(f"The shares of runs that agree are {agreeing}. The arrays are in {path}.")


@pytest.mark.slow
def test_a_disagreement_is_attributed_and_saved(tmp_path):
    agent, mdp = agent_and_mdp("epsilon_greedy")
    _, states, q_values = on_xla(agent, mdp)()
    assert_plans_agree("epsilon_greedy", agent, mdp, states, q_values, tmp_path)
    with pytest.raises(
        pytest.fail.Exception, match=r"'xla and numpy': 0\.0, 'kernel and numpy': 1"
    ):
        assert_plans_agree("epsilon_greedy", agent, mdp, states, q_values + 1, tmp_path)
    with np.load(tmp_path / "plans.npz") as saved:
        np.testing.assert_array_equal(saved["xla"], q_values + 1)
        assert any(np.array_equal(x, states.sparse()) for x in saved.values())


@pytest.mark.slow
def test_plans_agree_again_and_again_under_load(tmp_path):
    """XLA's runtime has threads, so a race there would need busy cores and many tries.

    `PLAN_ROUNDS=20` compiles it so many times. A failure names the opinions that differ, among
    XLA, the kernel and NumPy, and saves every array.
    """
    agent, mdp = agent_and_mdp("epsilon_greedy")
    with ThreadPoolExecutor(4) as pool:
        for _ in range(int(os.environ.get("PLAN_ROUNDS", 3))):
            run = on_xla(agent, mdp)  # compiled anew
            calls = [pool.submit(lambda run=run: jax.device_get(run())) for _ in range(100)]
            checked = set()
            for _, states, q_values in (call.result() for call in calls):
                bits = b"".join(x.tobytes() for x in jax.tree.leaves((states, q_values)))
                if bits not in checked:
                    assert_plans_agree("epsilon_greedy", agent, mdp, states, q_values, tmp_path)
                    checked.add(bits)
            assert len(checked) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", slow_but("ucrl2b"))
def test_plans_agree_on_fixed_states_and_regret_in_distribution(name, tmp_path):
    agent, mdp = agent_and_mdp(name)
    regret, states, q_values = on_xla(agent, mdp)()
    assert_plans_agree(name, agent, mdp, states, q_values, tmp_path)

    others = range(1000, 1256)
    data = rl.sweep({"a": agent}, {"e": mdp}, seeds=others, num_episodes=40, engine="kernel")
    # Rounded, so that equal regrets count as ties. A sound engine fails once in 10^4.
    samples = data.regret.values[0, 0, :, -1].round(2), np.asarray(regret).round(2)
    assert scipy.stats.ks_2samp(*samples, method="asymp").pvalue > 1e-4


@pytest.mark.parametrize(
    "name",
    [
        *slow_but("ucrl2"),
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("opt_cmdp", "continuing")),
    ],
)
def test_a_seed_has_the_same_bits_at_any_width_and_with_any_instructions(name, monkeypatch):
    agent, mdp = agent_and_mdp(name)
    host = cpu.host()
    results = []
    for processor, tile_size in (
        (host, None),
        (cpu.Processor("", "", 4), 3),
        (host._replace(lanes=1), 7),
    ):
        monkeypatch.setattr(cpu, "host", lambda processor=processor: processor)
        options = {"seeds": 19, "num_episodes": 30, "tile_size": tile_size, "measure": measure}
        results.append(rl.sweep({"a": agent}, {"e": mdp}, engine="kernel", **options))
    for other in results[1:]:
        xr.testing.assert_equal(other, results[0])


@pytest.mark.parametrize("kind", MDPS)
@pytest.mark.slow
def test_diagnostics_and_measures_agree_in_every_kind_of_mdp(kind):
    def bounds(state, mdp, *, plan, episode):
        return {"top": jnp.sort(plan.q_values[0].max(-1))[-2:] + episode}

    players = {"a": rl.agents.ucrl2(scale=0.3)}, {"e": MDPS[kind]()}
    options = {"seeds": 16, "num_episodes": 20, "tile_size": 16}
    kernel, xla = (
        rl.sweep(*players, engine=engine, diagnostics=True, measure=bounds, **options)
        for engine in ("kernel", "xla")
    )
    for name in kernel.keys() - {"optimal_value", "random_value"}:
        close = np.isclose(kernel[name], xla[name], rtol=1e-4, atol=1e-3)
        assert close[0, 0].reshape(16, -1).all(-1).mean() > 0.8, name  # a tie may flip
    np.testing.assert_array_equal(kernel.regret, rl.sweep(*players, **options).regret)
