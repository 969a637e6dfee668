import jax
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.linear.oracle import explore, fit, norms, q_values

LOCK = rl.envs.observed_lock(3, 3, 32, observation_dim=32)


@pytest.mark.slow
def test_trained_features_open_the_lock_sooner_than_frozen_ones():
    def second_half(**options):
        agent = rl.agents.neural_lsvi_ucb(scale=0.01, dim=8, **options)
        keys = map(jax.random.key, range(3))
        runs = [rl.run(key, agent, LOCK, num_episodes=400, records=2).regret for key in keys]
        return np.diff(np.mean(runs, axis=0)).item()

    # A uniformly random policy would lose 193 in these 200 episodes.
    assert second_half() < 10
    assert second_half(frozen=True) > 3 * 10


@pytest.mark.slow
@pytest.mark.parametrize("pooled", [True, False])
def test_each_training_rebuilds_the_last_layer_from_what_is_remembered(pooled):
    mdp, key = rl.envs.garnet(6, 2, 3, horizon=3), jax.random.key(0)
    agent = rl.agents.neural_lsvi_ucb(0.5, 0.1, dim=4, period=10, memory=12, steps=4, pooled=pooled)
    history, spec = explore(np.random.default_rng(0), mdp, 25), mdp.spec(25)

    @jax.jit
    def learn():
        def step(state, inputs):
            state = agent.update(key, state, spec, *inputs)
            return state, state.learned.features

        state, features = jax.lax.scan(step, agent.init(key, spec), (np.arange(25), history))
        return features, agent.plan(key, state, spec, 25)

    features, plan = learn()
    changed = np.abs(np.diff(features, axis=0)).max((1, 2)) > 0
    assert (np.flatnonzero(changed) + 2).tolist() == [10, 20]
    # The training after episode 20 keeps the last 12 episodes, and five more follow it.
    model = fit(features[-1], 2, jax.tree.map(lambda x: x[8:], history), 0.5, pooled)
    expected = q_values(model, 0.1 * norms(model), clip=True)
    np.testing.assert_allclose(plan.q_values, expected, atol=1e-4)


@pytest.mark.slow
def test_every_option_reaches_the_computation():
    def program(**options):
        agent = rl.agents.neural_lsvi_ucb(**options)
        run = jax.jit(lambda: rl.run(jax.random.key(0), agent, LOCK, num_episodes=1))
        return run.lower().as_text()

    plain = program()
    for option in "dim", "width", "period", "steps", "batch_size", "memory", "learning_rate":
        assert program(**{option: 3}) != plain, option
        with pytest.raises(ValueError, match=option):
            rl.agents.neural_lsvi_ucb(**{option: -1})


def test_a_memory_too_large_is_refused_before_it_is_built():
    agent = rl.agents.neural_lsvi_ucb(memory=10**9)
    with pytest.raises(ValueError, match="memory would need a table"):
        rl.run(jax.random.key(0), agent, LOCK, num_episodes=1)
