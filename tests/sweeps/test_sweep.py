import threading

import jax
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.engines import hardware, workers
from jaxopt_rl.engines.xla import batches
from tests.support import layout_of, values_of

A, RIVER = rl.agents, {"river": rl.envs.river_swim()}
ONE = {"ucbvi": A.ucbvi(scale=0.1)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "mdp", [rl.envs.river_swim(), rl.envs.garnet(20, 3, 20, 5)], ids=["sparse", "dense"]
)
@pytest.mark.parametrize("engine", ["kernel", "xla"])
def test_a_seed_is_the_same_alone_among_many_and_in_any_order(mdp, engine):
    agents = {"ucbvi": A.ucbvi(scale=0.02), "ucrl2": A.ucrl2(scale=0.02, bonus="bound")}
    common = {"envs": {"env": mdp}, "num_episodes": 60, "engine": engine}
    many = rl.sweep(agents, seeds=1000, **common)
    for seeds in [777], [999, 3, 258]:
        few = rl.sweep(dict(reversed(agents.items())), seeds=seeds, **common)
        np.testing.assert_array_equal(few.regret, many.regret.sel(seed=seeds, agent=few.agent))
    assert len(np.unique(many.regret[0, 0, :, -1])) > 100


def test_seed_i_is_the_run_of_key_i():
    data = rl.sweep(ONE, RIVER, seeds=[5], num_episodes=60)
    alone = rl.run(jax.random.key(5), ONE["ucbvi"], RIVER["river"], num_episodes=60)
    np.testing.assert_allclose(data.regret[0, 0, 0], alone.regret, rtol=1e-5)
    assert data.regret.dims == ("env", "agent", "seed", "episode")
    assert data.optimal_value.item() == pytest.approx(3.397264, abs=1e-6)


@pytest.mark.filterwarnings("ignore:.*edge of the grid")
def test_a_grid_compiles_once_and_its_settings_are_coordinates():
    agents = rl.grid(A.ucbvi, scale=np.float32([0.1, 0.3]), delta=[0.05, 0.1]) | {
        "mine": A.ucbvi(scale=2)
    }
    envs = rl.grid(rl.envs.river_swim, on=[0.35, 0.5])
    cells = layout_of(agents, envs, seeds=1, num_episodes=60).cells
    assert len({cell.program(0) for cell in cells}) == 1
    data = rl.sweep(agents, envs, seeds=4, num_episodes=60, records=4, spacing="log")
    assert data.agent.values[1] == "ucbvi:scale=0.1,delta=0.1"
    assert data.agent_scale.values.tolist() == [0.1, 0.1, 0.3, 0.3, 2]
    assert data.env_on.values.tolist() == [0.35, 0.5]
    assert data.episode.values.tolist() == [1, 4, 15, 60]
    assert rl.best(data).sizes["agent"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["kernel", "xla"])
def test_an_mdp_for_each_seed_and_a_measure(engine):
    def env(seed):
        return rl.envs.garnet(6, 2, 1 + seed % 2, 4, seed=seed)

    def measure(state, mdp):
        return {"steps": state.visits.sum(), "top": mdp.rewards.max()}

    data = rl.sweep(
        ONE, {"own": env}, seeds=5, num_episodes=40, measure=measure, tile_size=2, engine=engine
    ).squeeze()
    for seed in range(5):
        alone = rl.run(jax.random.key(seed), ONE["ucbvi"], env(seed), num_episodes=40)
        np.testing.assert_allclose(data.regret[seed], alone.regret, rtol=1e-5, atol=1e-6)
        assert data.optimal_value[seed] == rl.solve(env(seed)).value.item()
        assert (data.top[seed] == env(seed).rewards.max().item()).all()
    assert (data.steps == 4 * data.episode).all()


def test_a_factored_mdp_for_each_seed():
    def env(seed):
        return rl.envs.linear_mdp(5, 2, 3, 4, seed)

    agent = A.epsilon_greedy(1.0)  # uniformly random, so its regret is known
    data = rl.sweep({"a": agent}, {"e": env}, seeds=3, num_episodes=10, records=1).squeeze()
    for seed in range(3):
        lost = values_of(env(seed)) - values_of(env(seed), np.full((4, 5, 2), 0.5))
        assert data.regret[seed] == pytest.approx(10 * lost[0, 0], rel=1e-4)


@pytest.mark.parametrize(
    "agent", [A.ucbvi(), A.ucrl2b(pooled=False), A.psrl()], ids=["ucbvi", "ucrl2b", "psrl"]
)
@pytest.mark.slow
def test_the_memory_estimate_covers_what_the_compiler_allocates(agent):
    mdp = rl.envs.garnet(70, 3, 4, 10)
    layout = layout_of(
        {"a": agent}, {"e": mdp}, seeds=1, num_episodes=100, engine="xla", tile_size=32
    )
    process = layout.cells[0].program(0).process
    usage = batches.compiled(process, 32, jax.devices()[0]).advance.memory_analysis()
    used = usage.temp_size_in_bytes + usage.argument_size_in_bytes + usage.output_size_in_bytes
    assert used / 1.5 < layout.estimate().tiles < 4 * used


def test_a_tile_that_does_not_fit_the_device_is_refused(monkeypatch):
    monkeypatch.setattr(hardware.Device, "free_bytes", lambda self: 10**5)
    with pytest.raises(ValueError, match=r"the device has 0\.1 MB.*'ucbvi' on 'river'.*tile_size"):
        rl.sweep(ONE, RIVER, seeds=1, num_episodes=60, engine="xla")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": 0}, "seeds must be a whole number"),
        ({"seeds": [1, 1]}, "1 more than once"),
        ({"seeds": [-1]}, "A seed must be"),
        ({"seeds": [0.5]}, "whole number"),
        ({"seeds": 2 * 10**9}, "GB of memory.*lower seeds or records"),
        ({"tile_size": 2**30, "engine": "xla"}, "GB of memory.*lower tile_size"),
        ({"num_episodes": 0}, "num_episodes"),
        ({"spacing": "logs"}, "Did you mean 'log'"),
        ({"agents": {}}, "agents must be a dict"),
        ({"envs": RIVER["river"]}, "envs must be a dict"),
        ({"agents": {"a": A.ucbvi}}, "'a' on 'river': An agent must be"),
        ({"shard": (2, 2)}, "from 0 to 1"),
        ({"measure": lambda state, mdp: {"regret": 1.0}}, "already use"),
        ({"measure": lambda state, mdp: {"n": state}}, "'n' is neither"),
        ({"measure": lambda state, mdp: {"n": state.visits, "n_1": 0}}, "'n_1', which"),
        (
            {"measure": lambda state, mdp: {"n": jax.numpy.ones((9999, 9999))}, "seeds": 999},
            "GB of memory.*measure less",
        ),
        ({"final": lambda state, mdp: {"regret": 1.0}}, "final returned the name 'regret'"),
        ({"final": 3}, "final must be a function"),
        ({"refresh": True, "overwrite": True}, "pick one"),
        ({"engine": "kernal"}, "Did you mean 'kernel'"),
        ({"device": "cuda"}, "Choose from: auto, cpu, gpu"),
    ],
)
def test_bad_sweeps_are_refused_before_anything_is_written(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        rl.sweep(
            **{"agents": ONE, "envs": RIVER, "seeds": 2, "num_episodes": 60, **change}, out=tmp_path
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scal": 1}, "Did you mean 'scale'"),
        ({"scale": []}, "is empty"),
        ({"scale": [1, 1]}, "twice"),
        ({"scale": [1, -1]}, "ucbvi:scale=-1: scale must be"),
        ({"scale": range(10**9)}, "the limit is"),
    ],
)
def test_bad_grids_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        rl.grid(A.ucbvi, **options)


def test_the_value_of_uniform_play_counts_only_available_actions():
    rewards, mask = [[0.2, 0.6, 1], [0, 0, 0]], [[1, 1, 0], [1, 1, 1]]
    masked = rl.MDP.from_arrays([[0, 0, 0]] * 2, rewards, horizon=5, available=mask)
    data = rl.sweep(ONE, {"x": masked}, seeds=1, num_episodes=1)
    np.testing.assert_allclose([data.optimal_value, data.random_value], [[3], [2]], rtol=1e-6)


@pytest.mark.slow
def test_only_the_runners_variables_say_how_they_are_shown():
    data = rl.sweep(ONE, RIVER, seeds=1, num_episodes=1, measure=lambda state, mdp: {"n": 1.0})
    assert (data.regret.attrs["role"], data.n.attrs) == ("score", {})
    for name in "violation", "random_value":
        with pytest.raises(ValueError, match=name):
            rl.sweep(ONE, RIVER, seeds=1, num_episodes=1, measure=lambda *_, x=name: {x: 1.0})


def test_an_mdp_of_another_precision_is_refused():
    with jax.enable_x64(), pytest.raises(ValueError, match="built in float32, but the sweep runs"):
        rl.sweep(ONE, RIVER, seeds=1, num_episodes=1)


@pytest.mark.parametrize("progress", [True, None])
def test_a_slow_compilation_is_named_if_progress_is_shown(progress, monkeypatch, capsys):
    def slowly(*arguments):
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()
        return compile_now(*arguments)

    compile_now = workers.Workers._build
    monkeypatch.setattr(workers.Workers, "_build", slowly)
    rl.sweep(ONE, RIVER, seeds=1, num_episodes=60, progress=progress)
    assert ("Compiling 'ucbvi' on 'river'." in capsys.readouterr().err) == bool(progress)
