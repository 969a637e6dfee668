"""Whatever calls a folder has seen, it holds what one call would have computed."""

import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.storage import disk
from tests.sweeps.test_cells import AGENTS, ENVS, only, sweep, tried

A, E = rl.agents, rl.envs
FIRST, SECOND, X = only("a", AGENTS), only("b", AGENTS), only("x", ENVS)
WEIGHT = 1.0


def test_a_record_that_the_results_dropped_does_not_pass_for_a_broken_run(tmp_path, played):
    before = sweep(tmp_path, envs=X, num_episodes=25)
    sweep(tmp_path, FIRST, X)  # the results now lack episode 25
    sweep(tmp_path, {"a": A.ucbvi(scale=0.5)}, X, num_episodes=25, refresh=True)
    stored = rl.load_results(tmp_path).sel(env="x")
    assert stored.episodes_played.values.tolist() == [[25] * 6, [20] * 6]
    played()
    xr.testing.assert_equal(sweep(tmp_path, SECOND, X, num_episodes=25), before.sel(agent=["b"]))
    assert played() == 0
    assert rl.load_results(tmp_path).regret.notnull().all()


def test_an_mdp_that_is_changed_back_gets_its_own_optimal_value(tmp_path):
    before = sweep(tmp_path, envs=X)
    sweep(tmp_path, FIRST, {"x": ENVS["y"]}, refresh=True)
    xr.testing.assert_equal(sweep(tmp_path, SECOND, X, refresh=True), before.sel(agent=["b"]))


def test_more_seeds_of_a_refreshed_mdp_get_their_own_optimal_values(tmp_path):
    def envs(on):
        return {"own": lambda seed: E.river_swim(4, 6, on=on + seed / 100)}

    sweep(tmp_path, envs=envs(0.3))
    sweep(tmp_path, FIRST, envs(0.5), seeds=2, refresh=True)
    xr.testing.assert_equal(sweep(tmp_path, FIRST, envs(0.5)), sweep(None, FIRST, envs(0.5)))


def test_a_measure_becomes_a_final_one_beside_other_cells(tmp_path):
    sweep(tmp_path, SECOND, X)
    every = sweep(tmp_path, FIRST, X, measure=tried)
    sweep(tmp_path, FIRST, X, final=tried, refresh=True)
    stored = rl.load_results(tmp_path).tried.sel(agent=["a"])
    np.testing.assert_array_equal(stored, every.tried[..., -1])


def test_a_name_that_other_cells_use_otherwise_is_refused_before_any_work(tmp_path, played):
    sweep(tmp_path, envs=X, measure=tried)
    played()
    with pytest.raises(ValueError, match=r"both a measure and a final one.*another name"):
        sweep(tmp_path, FIRST, X, final=tried, refresh=True)
    assert played() == 0


def test_a_join_keeps_a_measure_that_only_the_later_folder_has(tmp_path):
    sweep(tmp_path / "plain", FIRST, X)
    measured = sweep(tmp_path / "measured", FIRST, X, measure=tried)
    xr.testing.assert_equal(rl.load_results([tmp_path / "plain", tmp_path / "measured"]), measured)


def test_a_crash_after_the_results_are_stored_leaves_outdated_cells_marked(tmp_path, monkeypatch):
    sweep(tmp_path)
    write, written = disk.write, []

    def crashing(path, *parts):
        if "results.nc" in written:
            raise OSError("killed")
        write(path, *parts)
        written.append(path.name)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="killed"):
        patch.setattr(disk, "write", crashing)
        sweep(tmp_path, {"b": A.ucbvi(scale=0.5)}, X, refresh=True)
    sweep(tmp_path, FIRST, X, seeds=7)
    with pytest.warns(UserWarning, match="'b' on 'y' are of an earlier version"):
        rl.load_results(tmp_path)


def weighted(visits):
    return WEIGHT / visits


def test_an_edit_of_a_global_is_seen_in_another_environment(tmp_path, monkeypatch):
    agents = {"m": A.ucbvi(lambda visits, variance, remaining, log_term: weighted(visits))}
    sweep(tmp_path, agents, X)
    sweep(tmp_path, agents, only("y", ENVS))
    monkeypatch.setitem(globals(), "WEIGHT", 9.0)
    with pytest.raises(ValueError, match="the code of the agent 'm'"):
        sweep(tmp_path, agents, {"z": ENVS["x"]})
