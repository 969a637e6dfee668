"""What a release stored opens whole, joins, reports, and takes new agents beside it."""

import shutil
from pathlib import Path

import chex
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.reports.report import write_report
from jaxopt_rl.runner.variables import VARIABLES
from tests.released import sweeps
from tests.support import values_of

HERE = Path(__file__).parent
NUMBERS = dict(np.load(HERE / "numbers.npz"))
FOLDERS = sorted({key.split()[0] for key in NUMBERS})
AXES = "env", "agent", "seed", "episode"
SIZES = {"seeds": 4, "num_episodes": 40, "records": 4}
# The labels and names under which runs now stand, where those had to change.
MOVED = {
    "outdated_3": {("long", "mine"): ("long", "mine (outdated)")},
    "replaced_3": {("river", "ucrl2"): ("river (outdated)", "ucrl2")},
}
RENAMED = {"replaced_3": {x: f"{x}_measure" for x in ("random_value", "violation")}}


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(HERE / name, tmp_path / name)


def stored(name):
    """The numbers that the folder's own release read from its results, by variable."""
    keys = (key.split() for key in NUMBERS)
    return {key[1]: NUMBERS[" ".join(key)] for key in keys if key[0] == name and len(key) == 2}


def assert_whole(data, name):
    numbers = stored(name)
    envs, agents, seeds, episodes = (numbers.pop(axis, []) for axis in AXES)
    for i, j in np.ndindex(len(envs), len(agents)):
        env, agent = MOVED.get(name, {}).get((envs[i], agents[j]), (envs[i], agents[j]))
        cell = data.sel(env=env, agent=agent, seed=seeds, episode=episodes)
        for variable, values in numbers.items():
            found = cell[RENAMED.get(name, {}).get(variable, variable)]
            if variable != "optimal_value":
                np.testing.assert_array_equal(found, values[i, j])
            elif env == envs[i]:
                np.testing.assert_array_equal(found, values[i])


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_opens_whole_and_joins_itself(name, copy):
    data = rl.load_results(HERE / name)
    assert_whole(data, name)
    assert data.format_version == 4 and data.random_value.isnull().all()
    for variable in data:
        expected = VARIABLES[variable].attributes() if variable in VARIABLES else {}
        assert {key: x for key, x in data[variable].attrs.items() if key != "final"} == expected
    xr.testing.assert_equal(rl.load_results([HERE / name, copy(name)]), data)


@pytest.mark.filterwarnings("ignore::UserWarning")  # of grids' edges and unfinished runs
@pytest.mark.parametrize("name", FOLDERS)
def test_a_summary_has_the_stored_means(name):
    data, numbers = rl.load_results(HERE / name), stored(name)
    if not numbers:
        numbers = {"env": ["river"], "agent": ["ucbvi"], "episode": [10]}
        tiles = [NUMBERS[f"{name} checkpoint river ucbvi {seed}"] for seed in range(6)]
        numbers["regret"] = np.array([[tiles]])
    table = rl.summary(data.sel(episode=numbers["episode"])).set_index(["env", "agent"])
    for i, j in np.ndindex(numbers["regret"].shape[:2]):
        labels = numbers["env"][i], numbers["agent"][j]
        mean = table["mean"][MOVED.get(name, {}).get(labels, labels)]
        assert mean == pytest.approx(numbers["regret"][i, j, :, -1].mean(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_is_reported(name, tmp_path):
    data = rl.load_results(HERE / name)
    write_report(data, tmp_path)
    means = pd.read_csv(tmp_path / "summary.csv")["mean"].dropna()
    expected = data.regret[..., -1].to_series().groupby(["env", "agent"]).mean().dropna()
    assert np.isclose(expected.to_numpy()[:, None], means.to_numpy(), 1e-4).any(1).all()


@pytest.mark.parametrize(
    ("name", "played"),
    [
        ("interrupted", {("river", "ucbvi"): [10] * 6, ("river", "own"): [10] * 4 + [0] * 2}),
        ("killed_3", {("river", "own"): [200_000] * 4, ("river", "kl_ucrl"): [82_000] * 4}),
        ("refreshing_3", {("short", "psrl"): [30] * 4, ("long", "psrl"): [30] * 4}),
    ],
)
def test_the_records_of_checkpoints_become_unfinished_runs(name, played):
    data = rl.load_results(HERE / name)
    for (env, agent), episodes in played.items():
        cell = data.sel(env=env, agent=agent)
        assert cell.episodes_played.values.tolist() == episodes
        for seed in np.flatnonzero(episodes):
            curve = cell.regret.sel(seed=seed).dropna("episode")
            np.testing.assert_array_equal(curve, NUMBERS[f"{name} checkpoint {env} {agent} {seed}"])


def test_the_checkpoints_of_an_unfinished_refresh_do_not_pass_for_the_stored_agent():
    mine = rl.load_results(HERE / "refreshing_3").sel(agent="mine")
    assert mine.agent_scale == 1
    assert mine.episodes_played.values.tolist() == [[20] * 4, [0] * 4]


def test_an_outdated_version_has_a_label_of_its_own():
    data = rl.load_results(HERE / "outdated_3")
    assert data.agent.values.tolist() == ["mine", "psrl", "mine (outdated)"]
    np.testing.assert_array_equal(data.agent_scale, [0.1, np.nan, np.nan])
    assert data.episodes_played[..., 0].values.tolist() == [[40, 40, 0], [0, 40, 40]]
    data = rl.load_results(HERE / "replaced_3")
    assert data.env.values.tolist() == ["river", "ended", "river (outdated)"]
    assert data.episodes_played[..., 0].values.tolist() == [[40, 0], [40, 40], [0, 40]]
    assert data.optimal_value[2].isnull()  # the folder had only the later MDP's


def test_a_copy_that_a_user_saved_has_its_outdated_versions_set_apart(tmp_path):
    copied = xr.load_dataset(HERE / "outdated_3/results.nc")
    copied.to_netcdf(tmp_path / "copy.nc", engine="h5netcdf")
    assert_whole(rl.load_results(tmp_path / "copy.nc"), "outdated_3")


def test_the_shards_of_an_incomplete_sweep_open_one_by_one():
    with pytest.raises(ValueError, match=r"lacks the results of shard 1/3.*list their folders"):
        rl.load_results(HERE / "shards")
    data = rl.load_results(sorted((HERE / "shards").iterdir()))
    assert data.seed.values.tolist() == [0, 1, 2, 3, 8, 9, 10, 11, 12, 13]
    np.testing.assert_allclose(data.regret, stored("shards_1")["regret"][:, :, data.seed], 1e-5)


@pytest.mark.parametrize(
    ("part", "whole"), [("measured_half", "measured_whole"), ("interrupted", "finished")]
)
def test_two_folders_of_one_release_are_joined(part, whole):
    assert_whole(rl.load_results([HERE / part, HERE / whole]), whole)


def test_two_releases_of_one_agent_are_not_joined():
    with pytest.raises(ValueError, match=r"the agent 'ucbvi:scale=0\.1'"):
        rl.load_results([HERE / "shards_1", HERE / "shards_3"])


def rivers(states, horizon, on=0.5):
    return {"river": lambda seed: rl.envs.river_swim(states, horizon, on=on + seed / 32)}


def limited_and_endless():
    river = rl.envs.river_swim(4, 6)
    return {"limited": river.with_constraint([[0, 1]] * 4, 3), "endless": river.continuing()}


@pytest.mark.parametrize(
    ("name", "envs"),
    [
        ("paused", lambda: {"river": rl.envs.river_swim(3, 4)}),
        ("interrupted", lambda: rivers(7, 9)),
        ("measured_half", lambda: {"river": rl.envs.river_swim(7, 9)}),
        ("finished_3", lambda: rivers(4, 6)),
        ("outdated_3", lambda: {"long": rl.envs.river_swim(4, 6)}),
        ("replaced_3", lambda: {"ended": sweeps.models()["ended.npz"]}),
        pytest.param("settings_3", limited_and_endless, marks=pytest.mark.slow),
    ],
)
def test_a_new_agent_is_swept_beside_the_baselines(name, envs, copy, tmp_path):
    folder, before, new = copy(name), rl.load_results(HERE / name), {"new": rl.agents.ucrl2()}
    data = rl.sweep(new, envs(), out=folder, **SIZES)
    after = rl.load_results(folder)
    assert_whole(after, name)
    for part in before, data:
        found = after.regret.sel({axis: part[axis].values for axis in AXES})
        np.testing.assert_array_equal(found, part.regret)
    assert after.random_value.sel(env=data.env).count() >= data.random_value.size
    assert not (folder / "checkpoints").exists()
    rl.sweep(new, envs(), out=tmp_path / "apart", **SIZES | {"seeds": before.seed.values})
    assert_whole(rl.load_results([HERE / name, tmp_path / "apart"]), name)


@pytest.mark.parametrize(
    ("name", "envs"),
    [
        ("paused", {"river": rl.envs.river_swim(3, 4, on=0.3)}),
        ("paused", {"river": lambda seed: rl.envs.river_swim(3, 4 + seed)}),
        ("finished_3", rivers(4, 6, on=0.4)),
        ("outdated_3", {"short": rl.envs.river_swim(3, 4).replace(reward_noise="bernoulli")}),
    ],
)
def test_another_mdp_under_an_old_label_is_refused(name, envs, copy, tmp_path):
    new, sizes = {"new": rl.agents.ucrl2()}, SIZES | {"seeds": 1}
    with pytest.raises(ValueError, match=r"the environment '\w+' has changed"):
        rl.sweep(new, envs, out=copy(name), refresh=True, **sizes)
    rl.sweep(new, envs, out=tmp_path / "apart", **sizes)
    with pytest.raises(ValueError, match="differ in the environment"):
        rl.load_results([HERE / name, tmp_path / "apart"])


@pytest.mark.slow
def test_an_old_cell_is_refused_as_edited_until_it_is_refreshed(copy):
    folder, river = copy("paused"), rl.envs.river_swim(3, 4)
    players, files = ({"psrl": rl.agents.psrl()}, {"river": river}), sorted(folder.rglob("*"))
    with pytest.raises(ValueError, match=r"(?s)'psrl' has changed.*jaxopt_rl 0\.1\.0.*--refresh"):
        rl.sweep(*players, out=folder, **SIZES)
    with pytest.raises(ValueError, match="It is also in 'psrl' on 'river'"):
        rl.sweep(players[0], {"other": river}, out=folder, refresh=True, **SIZES)
    assert sorted(folder.rglob("*")) == files
    assert_whole(rl.load_results(folder), "paused")
    rl.sweep(*players, out=folder, refresh=True, **SIZES | {"seeds": 1})
    data, fresh = rl.load_results(folder), rl.sweep(*players, **SIZES | {"seeds": 3})
    np.testing.assert_array_equal(data.regret.sel(agent=["psrl"]), fresh.regret)
    np.testing.assert_array_equal(data.regret[:, :2, :, :2], stored("paused")["regret"][:, :2])
    uniform = values_of(river, np.full((4, 3, 2), 0.5))[0, 0]
    assert data.random_value.item() == pytest.approx(uniform)


def test_a_last_record_that_cannot_be_had_again_is_not_displaced(copy):
    folder, written = copy("between_3"), xr.load_dataset(HERE / "between_3/results.nc").regret
    players = {"new": rl.agents.ucrl2()}, {"river": rl.envs.river_swim(4, 6)}
    with pytest.raises(ValueError, match=r"'ucbvi' on 'river' cannot go on.*episode 25"):
        rl.sweep(*players, out=folder, **SIZES)
    rl.sweep(*players, out=folder, budget=40, **SIZES | {"num_episodes": 25})
    np.testing.assert_array_equal(rl.load_results(folder).regret[:, :1], written)
    assert sweeps.plain(40, folder, refresh=True).episode.values.tolist() == [10, 20, 30, 40]


def test_an_unfinished_refresh_with_another_measure_is_left_out():
    data = rl.load_results(HERE / "remeasuring_3")
    assert "tried" not in data
    written = xr.load_dataset(HERE / "remeasuring_3/results.nc").regret
    np.testing.assert_array_equal(data.regret, written)


def test_an_old_measure_is_not_taken_for_todays(copy):
    with pytest.raises(ValueError, match="the measure 'tried'"):
        rl.sweep(
            {"new": sweeps.RMax()},
            rivers(7, 9),
            out=copy("finished"),
            measure=sweeps.tried,
            **SIZES,
        )


@pytest.mark.parametrize("name", ["paused", "settings_3"])
def test_a_part_that_a_user_saved_opens_as_it_is(name, tmp_path):
    part = xr.load_dataset(HERE / name / "results.nc").isel(agent=[1])
    part.to_netcdf(tmp_path / "part.nc", engine="h5netcdf")
    data = rl.load_results(tmp_path / "part.nc")
    np.testing.assert_array_equal(data.regret, stored(name)["regret"][:, [1]])
    assert data.regret.attrs["role"] == "score"


def test_models_open():
    models = sweeps.models()
    chex.assert_trees_all_close(rl.load_mdp(HERE / "factored.npz"), models["factored.npz"])
    table = rl.load_mdp(HERE / "river.csv", horizon=6)
    chex.assert_trees_all_close(table.to_arrays(), models["river.csv"].to_arrays())
