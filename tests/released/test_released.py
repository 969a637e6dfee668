"""What a release stored opens whole, and resumes."""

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


@pytest.mark.parametrize("name", ["paused", "finished", "every_agent"])
def test_results_open_as_plain_xarray_reads_them(name):
    xr.testing.assert_equal(
        rl.load_results(HERE / name), xr.load_dataset(HERE / name / "results.nc")
    )


@pytest.mark.slow
def test_a_paused_sweep_goes_on(copy, played):
    folder = copy("paused")
    old = rl.load_results(folder)
    resumed = sweeps.paused(40, folder)
    assert played() == 4 * 3 * 20
    np.testing.assert_array_equal(resumed.regret[..., :2], old.regret)
    np.testing.assert_allclose(resumed.regret, sweeps.paused(40).regret, rtol=1e-4)


def test_an_interrupted_sweep_with_a_users_agent_and_measure_goes_on(copy, played):
    resumed = sweeps.mixed(copy("interrupted"))
    replayed = 2 * 4 * 17  # one tile of each agent, to tell an upgrade from an edit
    assert played() == 2 * 6 * 40 - (6 + 4) * 17 + replayed
    assert resumed.engine == "xla"
    xr.testing.assert_allclose(resumed, rl.load_results(HERE / "finished"), rtol=1e-4)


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
    assert played() == 2 * 40 + 2 * 4 * 40
    xr.testing.assert_equal(more.isel(seed=slice(6)), rl.load_results(HERE / "finished"))


def test_the_missing_shard_keeps_the_split_of_the_others(copy):
    folder = copy("shards")
    assert sweeps.sharded(folder, shard=(1, 3)).seed.values.tolist() == [4, 5, 6, 7]
    np.testing.assert_allclose(rl.load_results(folder).regret, sweeps.sharded().regret, rtol=1e-4)


@pytest.mark.slow
def test_every_agents_checkpoint_is_taken_up(copy, played):
    resumed = sweeps.every_agent(12, copy("every_agent"))
    assert played() == 10 * 2 * 6
    assert (resumed.regret[..., 1] >= rl.load_results(HERE / "every_agent").regret[..., 0]).all()


def test_models_open():
    models = sweeps.models()
    chex.assert_trees_all_close(rl.load_mdp(HERE / "factored.npz"), models["factored.npz"])
    table = rl.load_mdp(HERE / "river.csv", horizon=6)
    chex.assert_trees_all_close(table.to_arrays(), models["river.csv"].to_arrays())
