"""Agents that recommend, and sums over episodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.engines import workers
from tests.support import awkward_mdp, staged, values_of

A, KEY = rl.agents, jax.random.key(0)
CHAIN = rl.envs.double_chain(5, slip=0.1, horizon=10)


def slow(*values):
    return [pytest.param(x, marks=pytest.mark.slow) for x in values]


def test_rf_ucrl_has_the_reference_bounds():
    """Twice F_0(start), from the authors' formulas in NumPy without a discount, over two seeds."""
    sizes = {"seeds": 16, "num_episodes": 1173, "records": [127, 452, 1173]}
    data = rl.sweep({"a": A.rf_ucrl(delta=0.1)}, {"e": CHAIN}, **sizes)
    np.testing.assert_allclose(
        data.error_bound.mean("seed")[0, 0] / 2, [24.61, 14.247, 9.378], 3e-3
    )


def test_rf_express_follows_its_formulas():
    mdp, agent = awkward_mdp(), A.rf_express(delta=0.1)
    result, (_, rewards, available) = (
        rl.run(KEY, agent, mdp, num_episodes=30, records=1),
        staged(mdp),
    )
    counts = np.asarray(result.state.dense(), float)
    n, (horizon, states, actions) = counts.sum(-1), rewards.shape
    p = np.where(n[..., None] > 0, counts / np.maximum(n, 1)[..., None], 1 / states)
    beta = np.log(3 * states * actions * horizon / 0.1) + states * np.log(8 * np.e * (n + 1))
    w, v, policy = np.zeros(states), np.zeros(states), np.zeros((horizon, states), int)
    for h in reversed(range(horizon)):
        w = 15 * horizon**2 * beta[h] / np.maximum(n[h], 1) + (1 + 1 / horizon) * p[h] @ w
        q = np.where(available[h], rewards[h] + p[h] @ v, -np.inf)
        w, v, policy[h] = np.where(available[h], w, 0).max(-1), q.max(-1), q.argmax(-1)
    w = w @ np.asarray(mdp.initial)
    assert result.error_bound == pytest.approx(5 * 2 * (3 * np.e * np.sqrt(w) + w), 1e-5)
    error = (values_of(mdp) - values_of(mdp, policy))[0] @ np.asarray(mdp.initial)
    assert result.simple_regret == pytest.approx(error, abs=1e-5) and error > 0.01


@pytest.mark.parametrize("name", ["rf_ucrl", *slow("rf_express")])
def test_reward_free_play_never_depends_on_rewards(name):
    envs = {"own": CHAIN, "other": CHAIN.replace(rewards=np.random.default_rng(0).random((5, 2)))}
    sizes = {"seeds": 8, "num_episodes": 200, "final": lambda state, mdp: {"n": state.sparse()}}
    data = rl.sweep({"a": getattr(A, name)()}, envs, **sizes)
    np.testing.assert_array_equal(*data.n)
    assert not np.array_equal(*data.regret)


def test_the_scale_changes_no_reward_free_choice_and_errors_are_no_optimistic_values():
    agents = rl.grid(A.rf_ucrl, scale=[0, 0.3, 1])
    data = rl.sweep(agents, {"e": CHAIN}, seeds=4, num_episodes=50, diagnostics=True).squeeze()
    assert (data.regret == data.regret[2]).all()
    assert (data.error_bound == data.error_bound[2]).all()
    assert data.optimistic_value.isnull().all() and data.optimism.isnull().all()


@pytest.mark.parametrize("name", ["bpi_ucrl", *slow("rf_ucrl", "rf_express", "offline")])
def test_the_error_stays_within_its_bound(name):
    mdp = rl.envs.garnet(4, 2, 2, 3, reward_noise="bernoulli")
    data = rl.sweep(
        rl.grid(getattr(A, name), scale=[0.01, 1]),
        {"e": mdp},
        seeds=2048,
        num_episodes=400,
        spacing="log",
        records=60,
    )
    assert (data.simple_regret > data.error_bound).any("episode").mean() <= 0.05
    assert data.simple_regret[..., 0].mean() > 0
    assert (data.error_bound[..., -1] < data.error_bound[..., 0]).all()


@pytest.mark.slow
def test_bpi_ucrl_plays_as_the_optimist_and_bounds_as_value_bounds():
    agents = {"bpi": A.bpi_ucrl(rl.confidence.L1(), known_rewards=False), "ucrl2": A.ucrl2()}

    def interval(state, mdp):
        plan = rl.pessimistic_plan(A.ucrl2(), state, mdp.spec(3000))
        bounds = rl.value_bounds(A.ucrl2(), state, mdp.spec(3000), plan)
        return {"width": bounds.upper - bounds.lower}

    data = rl.sweep(
        agents, {"e": CHAIN}, seeds=4, num_episodes=3000, records=3, measure=interval
    ).squeeze()
    np.testing.assert_array_equal(*data.regret)
    np.testing.assert_allclose(data.error_bound[0], data.width[0], 1e-5)
    assert data.simple_regret[1].isnull().all() and (data.width[0, :, -1] < 9).all()


class Fickle(rl.Agent):
    """It plays left, and recommends right. After `sound` episodes, that is an unknown action."""

    sound: int = 99
    only: int = -1  # or after just this many

    def init(self, key, spec):
        return ()

    def plan(self, key, state, spec, episode):
        return rl.Plan(jnp.zeros((spec.horizon, spec.num_states), int))

    def update(self, key, state, spec, episode, trajectory):
        return state

    def recommend(self, key, state, spec, episode):
        action = jnp.where((episode > self.sound) | (episode == self.only), 2, 1)
        return rl.Recommendation(jnp.full((spec.horizon, spec.num_states), action))


@pytest.mark.parametrize("engine", ["kernel", *slow("xla")])
def test_a_broken_recommendation_is_a_fault(engine, monkeypatch):
    """One between two records is never asked for, wherever the chunks end."""
    monkeypatch.setattr(workers, "_CHUNK_SECONDS", 0)
    agents = {"late": Fickle(sound=12), "between": Fickle(only=3)}
    options = {"seeds": 2, "num_episodes": 30, "records": 3, "tally": at_the_left_end}
    with pytest.warns(UserWarning, match="'late' is broken.*episode 20: it recommended") as caught:
        data = rl.sweep(agents, {"e": CHAIN}, engine=engine, **options)
    assert len(caught) == 1
    for name in "regret", "simple_regret", "left":
        assert data[name][0, :, 0].isnull().values.tolist() == [[False, True, True], [False] * 3]
    assert data.error_bound.isnull().all()


def test_a_sweep_without_recommendations_has_no_new_variables():
    data = rl.sweep({"a": A.ucbvi()}, {"e": CHAIN}, seeds=1, num_episodes=1)
    assert not {"simple_regret", "error_bound"} & set(data)


def test_a_method_of_that_name_with_other_arguments_is_an_error():
    class Older(Fickle):
        def recommend(self, state):
            raise AssertionError

    with pytest.raises(TypeError, match="recommend"):
        rl.run(KEY, Older(), CHAIN, num_episodes=1)


def at_the_left_end(outcome, mdp):
    states = outcome.trajectory.states[:-1]
    return {
        "left": (states == 0).sum(),
        "lost": outcome.regret,
        "seen": jnp.bincount(states, length=5),
    }


def test_tallies_are_summed_over_every_episode_and_resume(tmp_path):
    def visits(state, mdp):
        return {"visits": state.visits.sum(-1)}

    players = {"a": A.rf_ucrl()}, {"e": CHAIN}
    options = {"seeds": 3, "budget": 50, "records": 5, "tally": at_the_left_end, "measure": visits}
    rl.sweep(*players, num_episodes=23, out=tmp_path, **options)
    data = rl.sweep(*players, num_episodes=50, out=tmp_path, **options)
    xr.testing.assert_equal(data, rl.sweep(*players, num_episodes=50, **options))
    np.testing.assert_array_equal(data.seen, data.visits)
    np.testing.assert_array_equal(data.left, data.visits[..., 0])
    np.testing.assert_array_equal(data.lost, data.regret)
    with pytest.raises(ValueError, match="have changed"):
        rl.sweep(*players, num_episodes=50, out=tmp_path, **options | {"tally": None})


@pytest.mark.slow
def test_a_run_resumes_with_its_tallies_and_recommendations():
    options = {"budget": 20, "records": 4, "tally": at_the_left_end}
    half = rl.run(KEY, A.rf_ucrl(), CHAIN, num_episodes=10, **options)
    whole, resumed = (
        rl.run(KEY, A.rf_ucrl(), CHAIN, num_episodes=20, resume=x, **options) for x in (None, half)
    )
    np.testing.assert_array_equal(resumed.measures["seen"], whole.measures["seen"])
    np.testing.assert_allclose(resumed.error_bound, whole.error_bound, 1e-6)
    with pytest.raises(ValueError, match="The earlier run summed"):
        rl.run(KEY, A.rf_ucrl(), CHAIN, num_episodes=20, records=4, resume=half)
    with pytest.raises(ValueError, match=r"The earlier run recorded .*simple_regret"):
        rl.run(KEY, A.ucrl2(), CHAIN, num_episodes=20, resume=half, **options)
    options["tally"] = lambda outcome, mdp: at_the_left_end(outcome, mdp) | {"seen": 1}
    with pytest.raises(ValueError, match=r"The earlier run summed .*seen\[5\]"):
        rl.run(KEY, A.rf_ucrl(), CHAIN, num_episodes=20, resume=half, **options)
