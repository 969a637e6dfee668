"""Linear agents in simulators, against the same agents in a table."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.agents.linear.simulated import Stored
from jaxopt_rl.cli.commands import app
from tests.simulators.wrapped import Exit, wrapped

A, KEY = rl.agents, jax.random.key(0)
SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)
EXIT = Exit(reward_range=(-3, -1))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "form", "pooled"),
    [
        ("lsvi_ucb", "factored", True),
        ("lsvi_ucb", "state_action", False),
        SLOW("lsvi_ucb", "factored", False),
        SLOW("lsvi_ucb", "state_action", True),
        SLOW("lsvi_phe", "factored", True),
    ],
)
def test_a_wrapped_mdp_gives_the_q_values_of_the_table(name, form, pooled):
    """The budget is no whole number of blocks, and the table's agent gets the same episodes."""
    mdp, budget = rl.envs.linear_mdp(7, 3, 4, 5, form=form), 135
    options = {"beta": 0.3} if name == "lsvi_ucb" else {"scale": 0}
    make = functools.partial(getattr(A, name), ridge=0.1, pooled=pooled, **options)
    loop, agent, spec = (
        rl.learner(make(replan=1.00001), wrapped(mdp), budget=budget),
        make(),
        mdp.spec(budget),
    )

    def episode(states, number):
        state, outcome = loop.step(KEY, states[0], number)
        path, plan = outcome.trajectory, outcome.plan
        each = jax.vmap(jax.vmap(plan.q_values, (0, None)), (None, 0))
        found = each(mdp.features, jnp.arange(5)), agent.plan(KEY, states[1], spec, number).q_values
        steps = rl.Trajectory(path.states, path.actions, path.rewards, path.states[1:])
        return (state, agent.update(KEY, states[1], spec, number, steps)), found

    first = loop.init(KEY), agent.init(KEY, spec)
    (last, _), (found, expected) = jax.lax.scan(episode, first, jnp.arange(budget))
    np.testing.assert_allclose(found, expected, atol=2e-4 if pooled else 1e-3)
    expected = np.asarray(expected)
    assert np.mean((expected > 0) & (expected < np.arange(5, 0, -1)[:, None, None])) > 0.5
    plan = last.plan.q_values(mdp.features[0], 0)
    assert last.epochs == budget + 1 and np.isfinite(plan).all()


@pytest.mark.slow
@pytest.mark.parametrize("pooled", [True, SLOW(False)])
def test_redundant_features_and_a_small_ridge_against_numpy(pooled):
    """There are more features than states, so only the ridge keeps the Gram matrix definite."""
    mdp, count = rl.envs.linear_mdp(7, 3, 12, 5), 4000
    agent, simulator = A.lsvi_ucb(beta=30, scale=0.001, pooled=pooled), wrapped(mdp)
    state = rl.run(KEY, agent, simulator, num_episodes=count, records=1).state.learned
    plan = jax.jit(Stored(agent).plan)(KEY, state, simulator.spec(count), count)
    path, features = jax.tree.map(np.asarray, state.paths), np.asarray(mdp.features, float)
    rows, values = features[path.states[:, :-1]], np.zeros(7)
    for h in reversed(range(5)):
        targets, q_values = path.rewards + values[path.states[:, 1:]], np.zeros((7, 3))
        for action in range(3):
            used = (path.actions == action) & (pooled | (np.arange(5) == h))
            solved = np.linalg.solve(1e-6 * np.eye(12) + rows[used].T @ rows[used], features.T)
            bonus = 0.03 * np.sqrt((features.T * solved).sum(0))
            q_values[:, action] = (targets[used] @ rows[used] @ solved + bonus).clip(0, 5 - h)
        found = jax.vmap(plan.q_values, (0, None))(mdp.features, h)
        np.testing.assert_allclose(found, q_values, atol=3e-3)
        values = q_values.max(-1)


@pytest.mark.slow
@pytest.mark.parametrize(("staying", "leaving", "best"), [(-1, -3, -3), (-0.1, -3, -1), (1, 3, 12)])
def test_an_end_is_worth_0_in_the_simulators_own_units(staying, leaving, best):
    simulator = Exit(staying, leaving, reward_range=(-3, 3), optimal_value=best)
    result = rl.run(KEY, A.lsvi_ucb(scale=0.01), simulator, num_episodes=400, records=4)
    assert np.diff(result.returns)[-1] == pytest.approx(100 * best, rel=0.02)
    np.testing.assert_allclose(result.regret, best * result.episodes - result.returns, atol=0.01)


@pytest.mark.slow
def test_uniform_play_earns_its_value_on_both_engines():
    """It leaves at each step with a chance of 1/2. Only negative rewards are in its range."""
    value = sum(0.5**h * -2 for h in range(10))
    for engine, agent in ("kernel", A.epsilon_greedy(1)), ("xla", A.offline()):
        data = rl.sweep({"a": agent}, {"e": EXIT}, seeds=32, num_episodes=500, engine=engine)
        assert "regret" not in data and data.sampled.all()
        assert data.returns[..., -1].mean() / 500 == pytest.approx(value, abs=0.05)  # 4 errors


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"staying": -0.5}, "reward that is NaN or outside"),
        ({"leaving": np.nan}, "reward that is NaN or outside"),
        ({"size": 1.01}, "norm above 1"),
        ({"size": np.nan}, "features that are NaN"),
    ],
)
def test_a_broken_simulator_is_a_fault_with_its_cause(changes, cause):
    with pytest.warns(UserWarning, match=f"The environment 'e' is broken.*{cause}"):
        data = rl.sweep(
            {"a": A.lsvi_ucb()}, {"e": EXIT.replace(**changes)}, seeds=2, num_episodes=30
        )
    assert data.returns[..., -1].isnull().all()


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (A.ucbvi(replan=2), r"ucbvi needs a finite MDP, which rl\.discretize"),
        (A.eleanor(), "eleanor needs a finite MDP"),
        (A.epsilon_greedy(0.1), "only with epsilon=1"),
        (A.lsvi_ucb(known_rewards=True), "needs a table of rewards"),
    ],
)
def test_other_agents_are_refused(agent, message):
    with pytest.raises(ValueError, match=message):
        rl.run(KEY, agent, EXIT, num_episodes=1)


def test_a_history_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match=r"A history .* the limit is"):
        rl.sweep({"a": A.lsvi_phe()}, {"e": EXIT}, seeds=1, num_episodes=1, budget=10**8)


@pytest.mark.slow
def test_an_episode_past_the_budget_gives_nan():
    loop = rl.learner(A.lsvi_ucb(replan=1.001), EXIT, budget=2)
    step = functools.partial(loop.step, KEY)
    outcomes = jax.lax.scan(step, loop.init(KEY), jnp.arange(4))[1]
    assert np.isnan(outcomes.returns).tolist() == [False] * 3 + [True]


def test_a_folder_resumes_a_simulator_and_sees_an_edit_of_its_code(tmp_path):
    class Edited(Exit):
        def reset(self, key):
            return {"steps": 1}

    Edited.__name__ = "Exit"
    agents, sizes = {"a": A.lsvi_ucb(scale=0.1)}, {"seeds": 3, "budget": 30, "records": 3}
    rl.sweep(agents, {"e": EXIT}, num_episodes=13, out=tmp_path, **sizes)
    resumed = rl.sweep(agents, {"e": EXIT}, num_episodes=30, out=tmp_path, **sizes)
    whole = rl.sweep(agents, {"e": EXIT}, num_episodes=30, **sizes)
    np.testing.assert_array_equal(rl.load_results(tmp_path).returns, whole.returns)
    np.testing.assert_array_equal(resumed.returns, whole.returns)
    edited = {"e": Edited(reward_range=(-3, -1))}
    with pytest.raises(ValueError, match="'e'"):
        rl.sweep({"b": A.epsilon_greedy(1)}, edited, num_episodes=30, out=tmp_path, **sizes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The kernel engine cannot")
@pytest.mark.parametrize("edit", ["optimal_value", "callback"])
def test_a_folder_sees_an_edit_that_no_step_shows(edit, tmp_path):
    def simulator(number):
        class Mine(Exit):
            @property
            def optimal_value(self):
                return number if edit == "optimal_value" else None

            def reset(self, key):
                if edit == "callback":
                    return {"steps": jax.pure_callback(lambda: np.int32(number), np.int32(0))}
                return {"steps": 0}

        return {"e": Mine(reward_range=(-3, -1))}

    options = {"seeds": 1, "num_episodes": 2, "out": tmp_path, "engine": "xla"}
    rl.sweep({"a": A.epsilon_greedy(1)}, simulator(1), **options)
    with pytest.raises(ValueError, match="'e' has changed: its fields or its code differ"):
        rl.sweep({"b": A.epsilon_greedy(1)}, simulator(2), **options)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Exit, "is a class"),
        (lambda seed: EXIT.replace(optimal_value=seed or None), "without an optimal value for"),
    ],
)
def test_seeds_that_would_not_mean_the_same_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        rl.sweep({"a": A.lsvi_ucb()}, {"e": given}, seeds=2, num_episodes=1)


def test_a_run_goes_on_only_in_the_same_units():
    run = functools.partial(rl.run, KEY, A.epsilon_greedy(1), budget=2)
    first = run(EXIT, num_episodes=1)
    for name, value in {"reward_range": (-9, 0), "horizon": 11, "optimal_value": -3}.items():
        with pytest.raises(ValueError, match=f"differs in its {name}"):
            run(EXIT.replace(**{name: value}), num_episodes=2, resume=first)


def test_a_state_may_hold_a_key():
    class Keyed(Exit):
        def reset(self, key):
            return {"steps": 0, "key": key}

        def step(self, key, state, action):
            reached, *rest = super().step(key, state, action)
            return state | reached, *rest

    envs = {"plain": EXIT, "keyed": Keyed(reward_range=(-3, -1))}
    data = rl.sweep({"a": A.lsvi_ucb(scale=0.1)}, envs, seeds=2, num_episodes=20)
    np.testing.assert_array_equal(*data.returns)


@pytest.mark.slow
def test_the_command_line_tunes_by_returns_and_reports(tmp_path):
    from typer.testing import CliRunner

    name = "tests.simulators.test_agents.EXIT"
    words = f"run {name} twin_rooms:resolution=2 --agent lsvi_ucb --agent epsilon_greedy:epsilon=1"
    sizes = ["--tune", "--seeds", "8", "--episodes", "40", "--out", str(tmp_path)]
    result = CliRunner().invoke(app, [*words.split(), *sizes])
    assert result.exit_code == 0 and "returns" in result.output and "sampled" in result.output
    assert CliRunner().invoke(app, ["report", str(tmp_path)]).exit_code == 0
    assert (tmp_path / "regret_tuned.png").exists() and (tmp_path / "measure_returns.png").exists()


@pytest.mark.slow
def test_the_car_learns_to_get_out():
    agents = {"ucb": A.lsvi_ucb(scale=0.001), "phe": A.lsvi_phe(scale=0.01)}
    data = rl.sweep(agents, {"e": rl.envs.mountain_car()}, seeds=8, num_episodes=60, records=6)
    assert (data.returns.diff("episode").isel(episode=-1).mean("seed") > 9).all()
