import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from jaxopt_rl.runner.schedule import schedule
from tests.support import awkward_mdp, keys, staged, values_of

KEY, RIVER, AGENT = jax.random.key(0), rl.envs.river_swim(4, 6), rl.agents.ucbvi(scale=0.1)


class Scripted(rl.Agent):
    """Plays its policies in turn, and keeps the last rewards that it saw."""

    policies: jax.Array

    def init(self, key, spec):
        return jnp.zeros(spec.horizon)

    def plan(self, key, state, spec, episode):
        return rl.Plan(self.policies[episode % len(self.policies)])

    def update(self, key, state, spec, episode, trajectory):
        return trajectory.rewards


def test_regret_is_exact_and_in_the_mdps_units():
    mdp = awkward_mdp()
    policies = (staged(mdp)[2] * np.random.default_rng(0).random((5, 4, 7, 3))).argmax(-1)
    policies[2] = rl.solve(mdp).policy
    result = rl.run(KEY, Scripted(jnp.asarray(policies)), mdp, num_episodes=5)
    losses = [np.asarray(mdp.initial) @ (values_of(mdp) - values_of(mdp, p))[0] for p in policies]
    np.testing.assert_allclose(result.regret, np.cumsum(losses), rtol=1e-5)
    assert result.regret[2] == result.regret[1]
    assert set(result.state.tolist()) <= {0, 1}
    unavailable = Scripted(jnp.zeros_like(policies))
    assert np.isnan(rl.run(KEY, unavailable, mdp, num_episodes=5).regret).all()


def test_a_million_small_regrets_add_up():
    bandit = rl.MDP.from_arrays(np.ones((1, 2, 1)), [[0.25, 0.251]], horizon=1)
    result = rl.run(KEY, Scripted(jnp.zeros((1, 1, 1), int)), bandit, num_episodes=10**6, records=1)
    assert result.regret[0] == pytest.approx(10**6 * float(np.diff(bandit.rewards)[0, 0]), rel=1e-6)


@pytest.mark.slow
def test_a_resumed_batch_equals_an_uninterrupted_one():
    def batch(stop, earlier=None):
        def one(key, earlier):
            return rl.run(
                key, AGENT, RIVER, num_episodes=stop, budget=100, records=10, resume=earlier
            )

        return jax.vmap(one)(keys(16), earlier)

    whole = batch(100)
    chex.assert_trees_all_equal(batch(100, batch(37)), whole)
    assert whole.episodes[0].tolist() == list(range(10, 101, 10))


@pytest.mark.slow
def test_vmap_over_keys_scales_and_mdps_equals_single_runs():
    mdps = [rl.envs.garnet(5, 2, branching, 4, seed=branching) for branching in (1, 2)]
    scales = jnp.array([0.01, 0.1, 1.0])

    def one(key, scale, mdp):
        return rl.run(key, rl.agents.ucbvi(scale=scale), mdp, num_episodes=30, records=1).regret[0]

    many = one
    for axes in (None, 0, None), (0, None, None), (None, None, 0):
        many = jax.vmap(many, axes)
    batch = jax.jit(many)(keys(4), scales, rl.stack_mdps(mdps))
    singles = [[[one(k, s, m) for s in scales] for k in keys(4)] for m in mdps]
    np.testing.assert_allclose(batch, singles, rtol=1e-5)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_episodes():
    def scratch(episodes):
        run = jax.jit(lambda key: rl.run(key, AGENT, RIVER, num_episodes=episodes, records=5))
        return run.lower(KEY).compile().memory_analysis().temp_size_in_bytes

    assert scratch(10**7) == scratch(100)


@pytest.mark.slow
def test_float64_and_old_style_keys():
    with jax.enable_x64():
        mdp, agent = rl.envs.river_swim(4, 6), rl.agents.kl_ucrl(scale=0.1)
        old = jax.vmap(jax.random.PRNGKey)(jnp.arange(3))
        result = jax.vmap(lambda k: rl.run(k, agent, mdp, num_episodes=20, diagnostics=True))(old)
        assert result.regret.dtype == jnp.float64
        assert (result.regret[:, -1] > 0).all()


@given(st.integers(1, 300), st.integers(1, 10**6), st.floats(0, 1), st.booleans())
def test_stopping_early_only_cuts_the_schedule_short(count, budget, share, log):
    stop = max(int(share * budget), 1)
    whole, part = schedule(count, budget, budget, log), schedule(count, stop, budget, log)
    assert whole[0] >= 1 and whole[-1] == budget and (np.diff(whole) > 0).all()
    assert log or len(whole) == min(count, budget)
    assert part.tolist() == [*whole[whole < stop], stop]


class Growing(Scripted):
    def update(self, key, state, spec, episode, trajectory):
        return trajectory.states


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_episodes": 0}, "num_episodes must be a whole number of at least 1"),
        ({"num_episodes": 10**9}, "limit of 2,147,483,647 steps"),
        ({"budget": 5}, "more than budget"),
        ({"records": [0, 3]}, "recorded episode"),
        ({"records": 0}, "records must be"),
        ({"key": 0}, "jax.random.key"),
        ({"key": keys(2)}, "jax.vmap or rl.sweep"),
        ({"agent": rl.agents.ucbvi}, "must be an rl.Agent"),
        ({"agent": Scripted("text")}, "pytree_node=False"),
        ({"agent": Scripted(jnp.zeros((1, 6, 3), int))}, r"\[H, S\] = \(6, 4\)"),
        ({"agent": Growing(jnp.zeros((1, 6, 4), int))}, "Growing.update must return a state"),
        ({"mdp": rl.stack_mdps([RIVER] * 2)}, "stack of MDPs"),
    ],
)
def test_bad_runs_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        rl.run(**{"key": KEY, "agent": AGENT, "mdp": RIVER, "num_episodes": 10, **change})


@pytest.mark.slow
def test_bad_resumes_are_refused():
    earlier = rl.run(KEY, AGENT, RIVER, num_episodes=10, budget=20, records=2)
    for change, message in [
        ({"budget": 30}, "had budget=20"),
        ({"num_episodes": 5}, "10 are already done"),
        ({"records": 4}, "episode 5, which"),
        ({"diagnostics": True}, "diagnostics=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            rl.run(
                KEY, AGENT, RIVER, resume=earlier, **{"num_episodes": 20, "records": 2, **change}
            )
