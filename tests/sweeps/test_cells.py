"""Cells are independent: refreshing some, asking for part of a folder, and joining folders."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.engines import workers
from jaxopt_rl.storage import disk
from tests.support import finish, python

A, E = rl.agents, rl.envs
AGENTS = {"a": A.ucbvi(scale=0.1), "b": A.ucbvi(scale=0.3)}
ENVS = {"x": E.river_swim(4, 6), "y": E.river_swim(4, 6, on=0.5)}
SIZES = {"seeds": 6, "num_episodes": 40, "budget": 40, "records": 4, "tile_size": 4}


def sweep(out=None, agents=AGENTS, envs=ENVS, **changes):
    return rl.sweep(agents, envs, out=out, **SIZES | changes)


def only(labels, among):
    return {label: among[label] for label in labels}


def mine(weight):
    return A.ucbvi(lambda visits, variance, remaining, log_term: weight / visits)


def tried(state, mdp):
    return {"tried": (state.visits > 0).sum()}


@pytest.mark.slow
def test_an_edit_computes_only_its_own_cells(tmp_path, played, capsys):
    sweep(tmp_path, AGENTS | {"m": mine(1.0)})
    edited = AGENTS | {"m": mine(9.0)}
    with pytest.raises(ValueError, match=r"(?s)'m' has changed: its code.*--refresh.*--overwrite"):
        sweep(tmp_path, edited)
    played()
    data = sweep(tmp_path, edited, refresh=True)
    assert played() == 2 * 6 * 40
    assert "changed: 'm' on 'x', 'm' on 'y'." in capsys.readouterr().err
    written = (tmp_path / "results.nc").stat().st_mtime_ns
    xr.testing.assert_identical(sweep(tmp_path, edited, refresh=True), data)
    assert (played(), capsys.readouterr().err) == (0, "")
    assert (tmp_path / "results.nc").stat().st_mtime_ns == written
    xr.testing.assert_identical(rl.load_results(tmp_path), data)
    xr.testing.assert_equal(data, sweep(None, edited))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cells"),
    [
        ({"agents": AGENTS | {"b": A.ucbvi(scale=0.5)}}, 2),
        ({"envs": ENVS | {"x": E.river_swim(4, 6, on=0.2)}}, 2),
        ({"measure": tried}, 4),
        ({"final": tried}, 4),
    ],
)
def test_any_change_can_be_refreshed(change, cells, tmp_path, played):
    sweep(tmp_path, num_episodes=25)
    played()
    data = sweep(tmp_path, refresh=True, **change)
    assert played() == 6 * (cells * 40 + (4 - cells) * 15)
    xr.testing.assert_equal(data, sweep(**change))
    xr.testing.assert_identical(rl.load_results(tmp_path), data)


def test_part_of_a_folder_is_returned_and_the_rest_stays(tmp_path, played):
    whole = sweep(seeds=8)
    sweep(tmp_path, envs=only("x", ENVS))
    played()
    part = sweep(tmp_path, only("b", AGENTS), only("yx", ENVS), seeds=[7, 2])
    assert played() == 3 * 40
    xr.testing.assert_equal(part, whole.sel(env=["y", "x"], agent=["b"], seed=[7, 2]))
    stored = rl.load_results(tmp_path).sel(env=["x", "y"])
    expected = np.zeros((2, 2, 7), int)
    expected[0, :, :6] = expected[:, 1, [2, 6]] = 40
    np.testing.assert_array_equal(stored.episodes_played, expected)
    known = whole.regret.sel(seed=stored.seed).values
    np.testing.assert_array_equal(stored.regret, np.where(expected[..., None], known, np.nan))
    np.testing.assert_array_equal(stored.optimal_value, whole.optimal_value)
    xr.testing.assert_equal(sweep(tmp_path, seeds=8), whole)
    assert played() == (32 - 15) * 40


def test_cells_go_on_at_their_own_pace(tmp_path, played):
    sweep(tmp_path, num_episodes=25)
    sweep(tmp_path, only("a", AGENTS), seeds=3)
    stored = rl.load_results(tmp_path)
    assert stored.episode.values.tolist() == [10, 20, 30, 40]
    assert stored.episodes_played[0].values.tolist() == [[40] * 3 + [25] * 3, [25] * 6]
    assert sweep(tmp_path, only("b", AGENTS), num_episodes=25).episode[-1] == 25
    data = sweep(tmp_path)
    assert played() == 4 * 6 * 40
    xr.testing.assert_equal(data, sweep())
    assert not (tmp_path / "checkpoints").exists()


def test_a_refresh_computes_all_the_seeds_that_a_cell_had(tmp_path):
    edited = {"b": A.ucbvi(scale=0.5)}
    sweep(tmp_path)
    data = sweep(tmp_path, edited, seeds=[7, 1], refresh=True)
    xr.testing.assert_equal(data, sweep(None, edited, seeds=[7, 1]))
    stored = rl.load_results(tmp_path).regret.sel(agent=["b"])
    np.testing.assert_array_equal(stored, sweep(None, edited, seeds=[*range(6), 7]).regret)


def test_a_measure_is_added_to_some_cells(tmp_path):
    before = sweep(tmp_path)
    sweep(tmp_path, only("a", AGENTS), measure=tried, refresh=True)
    stored = rl.load_results(tmp_path)
    xr.testing.assert_equal(stored.regret, before.regret)
    assert stored.tried.notnull().all(["env", "seed", "episode"]).values.tolist() == [True, False]
    assert "tried" not in sweep(tmp_path, only("b", AGENTS))


def test_an_edit_of_an_mdp_for_a_seed_that_is_not_asked_for_is_seen(tmp_path):
    def envs(odd):
        return {"own": lambda seed: E.river_swim(4, 6, on=odd if seed == 5 else 0.3)}

    sweep(tmp_path, envs=envs(0.4))
    with pytest.raises(ValueError, match="'own' has changed"):
        sweep(tmp_path, envs=envs(0.5), seeds=[6])
    assert sweep(tmp_path, envs=envs(0.4), seeds=[6, 5]).optimal_value.notnull().all()
    xr.testing.assert_equal(rl.load_results(tmp_path), sweep(envs=envs(0.4), seeds=7))


def test_features_do_not_pass_for_observations(tmp_path):
    arrays, table = ENVS["x"].to_arrays(), np.eye(4)[:, :2]
    sweep(tmp_path, envs={"e": rl.MDP.from_arrays(*arrays, horizon=6, features=table)})
    with pytest.raises(ValueError, match="'e' has changed"):
        sweep(tmp_path, envs={"e": rl.MDP.from_arrays(*arrays, horizon=6, observations=table)})


@pytest.mark.slow
@pytest.mark.parametrize("episodes", [40, 25], ids=["at the budget", "short of it"])
def test_a_crash_at_any_write_of_a_refresh_leaves_old_runs_or_new(
    episodes, tmp_path, monkeypatch, played
):
    """Every state that a kill can leave, since each file appears by one rename."""
    monkeypatch.setattr(workers, "_CHUNK_SECONDS", 1e9)
    options = {
        "num_episodes": episodes,
        "checkpoint_seconds": 0,
        "envs": only("x", ENVS),
        "seeds": 5,
    }
    edited = AGENTS | {"b": A.ucbvi(scale=3.0)}
    old, new, snapshots = sweep(tmp_path / "live", **options), sweep(None, edited, **options), []
    write = disk.write

    def keeping(path, *parts):
        write(path, *parts)
        snapshots.append(
            [shutil.copytree(tmp_path / "live", tmp_path / f"{len(snapshots)}{x}") for x in "ab"]
        )

    with monkeypatch.context() as patch:
        patch.setattr(disk, "write", keeping)
        sweep(tmp_path / "live", edited, refresh=True, **options)
    assert len(snapshots) > 4
    for onward, back in snapshots:
        played()
        if rl.load_results(back).equals(old):
            xr.testing.assert_equal(
                sweep(back, **options | {"num_episodes": 40}).isel(episode=[0, 1]),
                old.isel(episode=[0, 1]),
            )
            assert played() == 2 * 5 * (40 - episodes)
        else:
            xr.testing.assert_equal(rl.load_results(back), new)
        xr.testing.assert_equal(sweep(onward, edited, refresh=True, **options), new)
        assert played() < 5 * episodes


@pytest.mark.parametrize("engine", ["kernel", pytest.param("xla", marks=pytest.mark.slow)])
def test_a_final_measure_is_the_last_record_of_the_same_measure(engine, tmp_path):
    def tables(state, mdp, *, plan, episode):
        return {"visits": state.visits, "q": plan.q_values[0], "at": episode}

    options = {"envs": only("x", ENVS), "engine": engine}
    every = sweep(measure=tables, **options)
    for episodes in 20, 40:
        data = sweep(tmp_path, final=tables, num_episodes=episodes, **options)
        assert data.visits.dims == ("env", "agent", "seed", "visits_0", "visits_1")
        for name in "visits", "q", "at":
            np.testing.assert_allclose(data[name], every[name].sel(episode=episodes), rtol=1e-6)
        xr.testing.assert_identical(rl.load_results(tmp_path), data)
    assert (data.visits.sum(["visits_0", "visits_1"]) == 40 * 6).all()


@pytest.mark.slow
def test_what_each_cell_pooled_is_recorded():
    class Silent(type(A.ucbvi())):
        pools_stages = rl.Agent.pools_stages

    staged = ENVS["x"].replace(rewards=jnp.broadcast_to(ENVS["x"].rewards, (6, 4, 2)))
    agents = {"vi": A.ucbvi(), "q": A.ucb_q(), "own": Silent(**vars(A.ucbvi()))}
    data = sweep(None, agents, {"x": ENVS["x"], "staged": staged}, seeds=1, num_episodes=1)
    assert data.pooled.values.tolist() == [["true", "false", ""], ["false", "false", ""]]


def test_folders_are_joined(tmp_path):
    first, second = tmp_path / "hers", tmp_path / "mine"
    sweep(first)
    sweep(second, {"b": AGENTS["b"], "m": mine(1.0)}, only("x", ENVS), seeds=8)
    joined, whole = (
        rl.load_results([first, second]),
        sweep(None, AGENTS | {"m": mine(1.0)}, seeds=8),
    )
    assert (joined.episodes_played > 0).sum("seed").values.tolist() == [[6, 8, 8], [6, 6, 0]]
    np.testing.assert_array_equal(
        joined.regret, whole.regret.where(joined.episodes_played.values[..., None] > 0)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agents": {"m": mine(2.0)}}, "the agent 'm'"),
        ({"agents": {"m": mine(2.0)}, "envs": {"z": ENVS["x"]}}, "the agent 'm'"),
        ({"agents": {"m": A.ucbvi()}}, "the agent 'm'"),
        ({"envs": {"x": ENVS["y"]}}, "the environment 'x'"),
        ({"records": 2}, "their records"),
    ],
)
def test_one_label_for_two_things_is_not_joined(change, message, tmp_path):
    sweep(tmp_path / "a", {"m": mine(1.0)})
    sweep(tmp_path / "b", **change)
    with pytest.raises(ValueError, match=f"differ in {message}"):
        rl.load_results([tmp_path / "a", tmp_path / "b"])


def test_shards_take_part_of_a_folder_and_a_refresh(tmp_path):
    edited = {"b": A.ucbvi(scale=0.5)}
    for index in 0, 1:
        sweep(tmp_path, shard=(index, 2))
    sweep(tmp_path, edited, shard=(0, 2), refresh=True)
    with pytest.raises(ValueError, match="differ in the agent 'b'"):
        rl.load_results(tmp_path)
    sweep(tmp_path, edited, shard=(1, 2), refresh=True)
    for index in 0, 1:
        sweep(tmp_path, only("a", AGENTS), shard=(index, 2), seeds=[5, 1])
    xr.testing.assert_equal(rl.load_results(tmp_path), sweep(None, AGENTS | edited))


def test_equal_numbers_are_one_setting(tmp_path, played):
    before = sweep(tmp_path, rl.grid(A.ucbvi, scale=[1, 2]))
    played()
    after = sweep(tmp_path, rl.grid(A.ucbvi, scale=[1.0, 2.0]))
    assert played() == 0
    assert after.agent.values.tolist() == ["ucbvi:scale=1.0", "ucbvi:scale=2.0"]
    np.testing.assert_array_equal(after.regret, before.regret)
    assert rl.load_results(tmp_path).sizes["agent"] == 2


class Weighted(rl.confidence.L1):
    def __init__(self, weights):
        super().__init__()
        self.weights = weights


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*edges? of the grid")
@pytest.mark.parametrize(
    "make",
    [
        lambda k: rl.confidence.L1(lambda visits, num_states, log_term: k / visits),
        lambda k: Weighted(np.full(2, k)),
    ],
    ids=["function", "array"],
)
def test_sets_that_differ_only_in_a_function_or_an_array_stay_apart(make):
    def grid(k, scale=[0.1, 1]):  # noqa: B006
        return rl.grid(A.optimistic, confidence=make(k), scale=scale)

    both = rl.grid(A.optimistic, confidence=[make(1.0), make(2.0)], scale=[0.1, 1])
    for agents, families in [
        (both, 2),
        (grid(1.0) | grid(2.0), 2),
        (grid(1.0, [0.1, 0.2]) | grid(2.0, [0.5, 1]), 2),
        (grid(1.0, [0.1, 0.2]) | grid(1.0, [0.5, 1]), 1),
    ]:
        data = sweep(None, agents, only("x", ENVS), seeds=2, num_episodes=1)
        assert data.indexes["agent"].is_unique and data.sizes["agent"] == 4
        assert rl.best(data).sizes["agent"] == families


def test_an_error_in_a_measure_names_its_cell():
    with pytest.raises(AttributeError, match=r"^'q' on 'x': .*mean_rewards"):
        sweep(None, AGENTS | {"q": A.ucb_q()}, measure=lambda state, mdp: {"r": state.mean_rewards})


def test_each_cell_records_what_computed_it(tmp_path):
    sweep(tmp_path, seeds=3)
    (source,) = json.loads(sweep(tmp_path).settings)["cells"][0]["computed_with"]
    assert (source["engine"], source["device"]) == ("kernel", "cpu")
    assert source["versions"].startswith(f"jaxopt_rl {rl.__version__}, jax ")


def test_results_open_without_jax(tmp_path):
    for index in 0, 1:
        sweep(tmp_path, shard=(index, 2))
    script = (
        "import sys, jaxopt_rl as rl; rl.load_results(sys.argv[1:]); print('jax' in sys.modules)"
    )
    assert finish(python("-c", script, tmp_path, tmp_path)) == "False\n"
