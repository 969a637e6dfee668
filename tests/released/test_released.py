"""What a release stored opens whole, and resumes."""

import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from tests.released import sweeps

HERE = Path(__file__).parent


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(HERE / name, tmp_path / name)


@pytest.mark.parametrize(
    "name", ["paused", "finished", "every_agent", "measured_half", "measured_whole"]
)
def test_results_open_as_plain_xarray_reads_them(name):
    xr.testing.assert_equal(
        rl.load_results(HERE / name).drop_vars("random_value"),
        xr.load_dataset(HERE / name / "results.nc"),
    )


@pytest.mark.slow
def test_a_paused_sweep_goes_on(copy, played):
    folder = copy("paused")
    old = rl.load_results(folder)
    resumed = sweeps.paused(40, folder)
    assert played() == 4 * 3 * 20
    np.testing.assert_array_equal(resumed.regret[..., :2], old.regret)
    fresh = sweeps.paused(40).drop_sel(agent="psrl")  # whose draws have changed since
    np.testing.assert_allclose(resumed.regret.sel(agent=fresh.agent), fresh.regret, rtol=1e-4)
    half, whole = resumed.regret.sel(agent="psrl", episode=[20, 40]).values[0].mean(0)
    assert half <= whole < 1.5 * half  # without its posterior, it would lose as much again


def test_an_interrupted_sweep_with_a_users_agent_and_measure_goes_on(copy, played):
    resumed = sweeps.mixed(copy("interrupted"))
    replayed = 2 * 4 * 17  # one tile of each agent, to tell an upgrade from an edit
    assert played() == 2 * 6 * 40 - (6 + 4) * 17 + replayed
    assert resumed.engine == "xla"
    xr.testing.assert_allclose(
        resumed.drop_vars(["pooled", "random_value"]),
        rl.load_results(HERE / "finished").drop_vars("random_value"),
        rtol=1e-4,
    )


@pytest.mark.slow
def test_a_users_code_that_was_edited_since_is_refused(copy):
    folder = copy("interrupted")
    with pytest.raises(ValueError, match="played again, it gave another tried"):
        sweeps.mixed(folder, measure=lambda state, mdp: {"tried": (state.visits > 1).mean()})
    with pytest.raises(ValueError, match="or of the measure has changed"):
        sweeps.mixed(folder, measure=lambda state, mdp: {"other": 1.0})
    assert (folder / "sweep.json").read_bytes() == (HERE / "interrupted/sweep.json").read_bytes()


def test_a_finished_sweep_takes_more_seeds(copy, played):
    more = sweeps.mixed(copy("finished"), seeds=7)
    replayed = (4 + 6) * 40  # a tile of the user's agent; all of ucbvi, whose rounding was revised
    assert played() == 2 * 40 + replayed
    xr.testing.assert_equal(
        more.isel(seed=slice(6)).drop_vars(["pooled", "random_value"]),
        rl.load_results(HERE / "finished").drop_vars("random_value"),
    )


def test_the_missing_shard_keeps_the_split_of_the_others(copy):
    folder = copy("shards")
    assert sweeps.sharded(folder, shard=(1, 3)).seed.values.tolist() == [4, 5, 6, 7]
    np.testing.assert_allclose(rl.load_results(folder).regret, sweeps.sharded().regret, rtol=1e-4)


@pytest.mark.slow
def test_every_agents_checkpoint_is_taken_up(copy, played):
    resumed = sweeps.every_agent(12, copy("every_agent"))
    assert played() == 10 * 2 * 6
    assert (resumed.regret[..., 1] >= rl.load_results(HERE / "every_agent").regret[..., 0]).all()


def some(*names):
    return {name: sweeps.all_agents()[name] for name in names}


REDRAWN = "are from a release with other draws or rounding"


@pytest.mark.parametrize("name", ["measured_half", "measured_whole"])
@pytest.mark.parametrize(
    "agents",
    [some("own", "normal_gamma", "ucbmq"), pytest.param(None, marks=pytest.mark.slow)],
    ids=["some", "all"],
)
def test_a_folder_with_a_measure_outlives_new_draws(name, agents, copy, played):
    folder, old = copy(name), rl.load_results(HERE / name)
    with pytest.warns(UserWarning, match=f"'normal_gamma' on 'river'.* {REDRAWN}") as caught:
        data = sweeps.measured(40, folder, agents)
    assert len(caught) == 1
    runs, done = data.sizes["agent"] * 16, old.num_episodes
    assert played() == runs * done + runs * (40 - done)  # each is replayed, and then goes on
    xr.testing.assert_equal(
        rl.load_results(folder)
        .sel(episode=old.episode)[["regret", "planned"]]
        .reset_coords(drop=True),
        old[["regret", "planned"]].reset_coords(drop=True),
    )
    whole = rl.load_results(HERE / "measured_whole").sel(agent=data.agent)
    for agent in "own", "ucbmq":  # their states were taken up rightly
        close = np.isclose(data.regret.sel(agent=agent), whole.regret.sel(agent=agent), 1e-4)
        assert close.all(-1).mean() > 0.8
    xr.testing.assert_identical(sweeps.measured(40, folder, agents), data)  # and says nothing
    assert played() == 0
    sources = json.loads(data.settings)["cells"][0]["computed_with"]
    assert [x["versions"].split(",")[0][10:] for x in sources] == ["0.2.0", rl.__version__][
        : 1 + (done < 40)
    ]


class Edited(sweeps.RMax):
    def update(self, key, state, spec, episode, trajectory):
        return state.update(trajectory.replace(rewards=1 - trajectory.rewards))


Edited.__name__ = "RMax"


def rescaled(state, mdp, *, plan):
    """By far, since the values that normal_gamma samples have heavy tails."""
    return {"planned": 100 * plan.q_values[0, 0].max()}


@pytest.mark.parametrize(
    ("agents", "measure"),
    [
        ({"own": Edited()}, sweeps.planned),
        (some("normal_gamma"), rescaled),
        (some("ucbmq"), rescaled),
    ],
    ids=["an agent", "a measure, beside new draws", "a measure, beside new rounding"],
)
def test_an_edit_since_a_release_is_refused(agents, measure, copy):
    with pytest.raises(ValueError, match=r"(?s)played again, it gave another.*--refresh"):
        sweeps.measured(40, copy("measured_half"), agents, measure=measure)


def test_equal_numbers_are_one_setting_in_an_old_folder(copy, played):
    folder = copy("whole_numbers")
    data = sweeps.numbers([1.0, 2.0], folder, 40)
    assert played() == 4 * 4 * 20 + 2 * 4 * 20  # the user's two agents are replayed
    np.testing.assert_array_equal(data.regret, sweeps.numbers([1, 2], None, 40).regret)
    np.testing.assert_array_equal(sweeps.numbers([1, 2], folder, 40).regret, data.regret)
    assert rl.load_results(folder).regret.shape[:2] == (1, 4)


def test_models_open():
    models = sweeps.models()
    chex.assert_trees_all_close(rl.load_mdp(HERE / "factored.npz"), models["factored.npz"])
    table = rl.load_mdp(HERE / "river.csv", horizon=6)
    chex.assert_trees_all_close(table.to_arrays(), models["river.csv"].to_arrays())
