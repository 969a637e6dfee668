"""What every agent and every environment must do."""

import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.mdp.stacking import widen
from tests.support import FINITE, UNCONSTRAINED, awkward_mdp, keys, random_tables, values_of

NAMES = [name for name in UNCONSTRAINED if name != "optimistic"]
SMALL = {"eleanor": {"starts": 3, "steps": 2}}


def agent_named(name, **options):
    return getattr(rl.agents, name)(**{**SMALL.get(name, {}), **options})


def traced_runs(agent, mdp, episodes):
    many = jax.vmap(lambda k, a, m: rl.run(k, a, m, num_episodes=episodes), (0, None, None))
    return jax.jit(many).trace(keys(5), agent, mdp)


def assert_fit_for_accelerators(traced):
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "callback" not in text
    assert not re.search(r"[x<]f64>", text)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def assert_sound_regret(result, mdp):
    steps = np.diff(result.regret, axis=-1, prepend=0)
    worst = mdp.horizon * float(mdp.reward_range[1] - mdp.reward_range[0])
    assert ((steps >= -1e-5) & (steps <= worst)).all()
    assert steps.sum() > 0


COSTLY = """neural_lsvi_ucb eleanor lsvi_phe opsrl psrl forward_kl_ucrl chi2_ucrl kl_ucrl ucrl2b
    greedy_ucbvi randql bpi_ucrl rf_express offline rf_ucrl rlsvi ucbmq epsilon_greedy"""


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in COSTLY.split())) for x in NAMES]
)
def test_agent(name):
    agent, mdp = agent_named(name), awkward_mdp()
    traced = traced_runs(agent, mdp, 40)
    assert_fit_for_accelerators(traced)
    compiled = traced.lower().compile()
    result = compiled(keys(5), agent, mdp)
    assert_sound_regret(result, mdp)  # an unavailable action would make it NaN
    assert (len(np.unique(result.regret[:, -1])) > 1) == (name != "offline")  # its play is fixed
    # A run depends on its key alone.
    np.testing.assert_array_equal(compiled(keys(5)[::-1], agent, mdp).regret[::-1], result.regret)
    first = jax.eval_shape(lambda key: agent.init(key, mdp.spec(40)), jax.random.key(0))
    last = jax.tree.map(lambda x: x[0], result.state)
    chex.assert_trees_all_equal_shapes_and_dtypes(first, last)


@pytest.mark.slow
@pytest.mark.parametrize("name", FINITE)
def test_environment(name):
    mdp = getattr(rl.envs, name)()
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(mdp))
    transitions, rewards = mdp.to_arrays()
    assert transitions.min() >= 0
    np.testing.assert_allclose(transitions.sum(-1), 1, atol=1e-5)
    assert mdp.reward_range[0] <= rewards.min() <= rewards.max() <= mdp.reward_range[1]
    solution = rl.solve(mdp)
    values = values_of(mdp, None if mdp.costs is None else solution.policy)
    assert solution.value == pytest.approx(np.asarray(mdp.initial) @ values[0], rel=1e-5)
    paths = jax.jit(jax.vmap(lambda key: rl.rollout(key, mdp, solution.policy)))(keys(2000))
    assert (transitions[paths.states[:, :-1], paths.actions, paths.states[:, 1:]] > 0).all()
    returns = np.asarray(paths.rewards, float).sum(1)
    assert returns.mean() == pytest.approx(
        float(solution.value), abs=5 * returns.std() / 2000**0.5 + 1e-5
    )
    assert_fit_for_accelerators(traced_runs(rl.agents.ucbvi(), mdp, 3))


def trained_plan(agent, mdp, episodes=30):
    """The Q-values after the same random episodes, whatever the agent."""

    @jax.jit
    def plan(agent, mdp):
        spec, key = mdp.spec(episodes), jax.random.key(0)
        uniform = jnp.full((mdp.horizon, mdp.num_states, mdp.num_actions), 1 / mdp.num_actions)

        def learn(episode, state):
            path = rl.rollout(jax.random.fold_in(key, episode), mdp, uniform)
            return agent.update(key, state, spec, episode, path)

        state = jax.lax.fori_loop(0, episodes, learn, agent.init(key, spec))
        return agent.plan(key, state, spec, jnp.int32(episodes)).q_values

    return plan(agent, mdp)


TABULAR = ["ucbvi", "ucrl2", "ucrl2b", "kl_ucrl", "forward_kl_ucrl", "chi2_ucrl"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"scale": 0.05}) for name in TABULAR),
        *((name, {"scale": 0.05, "bonus": "bound"}) for name in ("ucrl2b", "chi2_ucrl")),
        ("psrl", {}),
    ],
)
def test_impossible_successors_change_no_plan(name, options):
    mdp = rl.MDP.from_arrays(*random_tables(1, 14, 2, 2), horizon=4)  # sparse methods take over
    plans = [trained_plan(agent_named(name, **options), m) for m in (mdp, widen(mdp, 4))]
    np.testing.assert_allclose(*plans, atol=2e-5)


CHANGES = {"known_rewards": True, "pooled": False, "ties": "first", "reward_prior": "normal_gamma"}


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name not in (*TABULAR[2:], "neural_lsvi_ucb")]
)
@pytest.mark.slow
def test_every_option_reaches_the_computation(name):
    """A number must change the results. A static option must change the live program."""
    mdp = rl.envs.garnet(4, 2, 2, 3, reward_noise="bernoulli")
    parameters = inspect.signature(getattr(rl.agents, name)).parameters
    base = {key: x for key, x in {"scale": 0.05, "ridge": 1.0}.items() if key in parameters}
    base |= {"bonus": "hoeffding"} if name == "ucb_q" else {}  # the only one that reads delta

    def lowered(agent):
        def outcome(agent):
            result = rl.run(jax.random.key(0), agent, mdp, num_episodes=50, records=1)
            plan = agent.plan(jax.random.key(1), result.state, mdp.spec(50), jnp.int32(50))
            found = plan.q_values, result.regret, result.error_bound, result.simple_regret
            return jnp.concatenate([x.ravel() for x in found if x is not None])

        return jax.jit(outcome).lower(agent)

    agent = agent_named(name, **base)
    program = lowered(agent)
    compiled, text = program.compile(), program.as_text()
    changes = CHANGES | {
        "bonus": "bound" if name in ("ucrl2", "bpi_ucrl", "offline") else "simplified",
        "confidence": rl.confidence.Bernstein(),
        "behavior": 1,
        "starts": 2,
        "steps": 3,
        "samples": 2,
        "replan": 2,
        # A bound is the same for any scale up to 1.
        "scale": 3.0 if name in ("offline", "rf_ucrl", "rf_express") else 0.3,
    }
    for option in parameters:
        value = changes.get(option, 0.3)
        if isinstance(value, bool) and value is parameters[option].default:
            value = not value
        changed = agent_named(name, **base | {option: value})
        if jax.tree.structure(changed) == jax.tree.structure(agent):
            assert not np.array_equal(compiled(changed), compiled(agent)), option
        else:
            assert lowered(changed).as_text() != text, option
        with pytest.raises(ValueError, match=option):
            agent_named(name, **{option: "nonsense"})
