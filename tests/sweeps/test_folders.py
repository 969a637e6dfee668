"""Resuming, extending and refusing."""

import errno
import json
import os

import filelock
import pytest
import xarray as xr

import jaxopt_rl as rl

A = rl.agents
BASE = {
    "agents": {"a": A.ucbvi(scale=0.1)},
    "envs": {"river": rl.envs.river_swim(4, 6)},
    "seeds": 10,
    "num_episodes": 45,
    "budget": 100,
    "records": 10,
    "tile_size": 4,
}


def sweep(out=None, **changes):
    return rl.sweep(**BASE | changes, out=out)


def test_only_what_is_new_is_computed(tmp_path, played):
    two = BASE["agents"] | {"b": A.ucbvi(scale=0.3)}
    for changes, expected in [
        ({}, 450),
        ({}, 0),
        ({"seeds": 13}, 3 * 45),
        ({"seeds": 13, "agents": two}, 13 * 45),
        ({"seeds": 14, "agents": two, "num_episodes": 100}, 2 * (13 * 55 + 100)),
        ({"seeds": 15, "agents": two, "num_episodes": 100}, 2 * 100),
    ]:
        data = sweep(tmp_path, **changes)
        assert played() == expected
        xr.testing.assert_equal(data, sweep(**changes))
        xr.testing.assert_identical(data, rl.load_results(tmp_path))
        played()
    assert not (tmp_path / "checkpoints").exists()
    with xr.open_dataset(tmp_path / "results.nc") as plain:
        assert plain.format_version == 1
        assert "jax 0." in plain.versions
        assert json.loads(plain.settings)["agents"]["b"]["settings"]["scale"] == 0.3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agents": {"a": A.ucbvi(scale=0.2)}}, "scale was 0.1 and is now 0.2"),
        ({"agents": {"b": A.ucbvi(scale=0.1)}}, "the agent 'a', which is now missing"),
        ({"envs": {"river": rl.envs.river_swim(4, 6, on=0.3)}}, "'river' has changed: its tables"),
        ({"seeds": 9}, "1 are now missing"),
        ({"num_episodes": 40}, "45 episodes, more than 40"),
        ({"budget": 200}, "the budget was 100"),
        ({"records": 5}, "the records differ"),
        ({"diagnostics": True}, "diagnostics was False"),
        ({"tile_size": 8}, "tile_size was 4 and is now 8"),
        (
            {"measure": lambda state, mdp: {"n": state.visits.sum()}},
            "or of the measure has changed",
        ),
        ({"shard": (0, 2)}, r"in 1 shard\(s\), not 2"),
    ],
)
def test_other_changes_are_refused_and_nothing_is_lost(change, message, tmp_path):
    before = sweep(tmp_path)
    with pytest.raises(ValueError, match=f"(?s){message}.*--overwrite"):
        sweep(tmp_path, **change)
    xr.testing.assert_identical(rl.load_results(tmp_path), before)


def test_a_folder_keeps_its_tile_size(tmp_path):
    sweep(tmp_path)
    assert (
        json.loads(sweep(tmp_path, tile_size=None, seeds=11).settings)["cells"][0]["tile_size"] == 4
    )


def test_edited_code_never_gets_the_old_curve(tmp_path, played):
    weight = [1.0]
    agents = {"a": A.ucbvi(lambda visits, variance, remaining, log_term: weight[0] / visits)}
    first = sweep(tmp_path, agents=agents)
    sweep(tmp_path, agents=agents)
    assert played() == 450
    weight[0] = 9.0
    with pytest.raises(ValueError, match="the code of the agent 'a'"):
        sweep(tmp_path, agents=agents)
    assert not sweep(tmp_path, agents=agents, overwrite=True).regret.equals(first.regret)


def test_an_edited_function_of_the_seed_is_refused(tmp_path, played):
    def envs(odd):
        return {"own": lambda seed: rl.envs.river_swim(4, 6, on=odd if seed == 7 else 0.3)}

    sweep(tmp_path, envs=envs(0.4))
    sweep(tmp_path, envs=envs(0.4), seeds=11)
    assert played() == 11 * 45
    with pytest.raises(ValueError, match="'own' has changed"):
        sweep(tmp_path, envs=envs(0.5), seeds=11)


def test_a_truncated_checkpoint_costs_only_its_own_work(tmp_path, played):
    sweep(tmp_path, seeds=8)
    sweep(tmp_path)
    last = max((tmp_path / "checkpoints").iterdir())
    last.write_bytes(last.read_bytes()[:-20])
    played()
    with pytest.warns(UserWarning, match=f"{last.name} is truncated"):
        data = sweep(tmp_path, num_episodes=100)
    assert played() == 8 * 55 + 2 * 100
    xr.testing.assert_equal(data, sweep(num_episodes=100))


def test_a_full_disk_is_named_and_loses_no_saved_work(tmp_path, monkeypatch, played):
    before, sync, calls = sweep(tmp_path), os.fsync, []

    def filling(descriptor):
        calls.append(descriptor)
        if len(calls) > 1:  # the settings still fit
            raise OSError(errno.ENOSPC, "full")
        sync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*resume"):
        patch.setattr(os, "fsync", filling)
        sweep(tmp_path, num_episodes=100)
    xr.testing.assert_identical(rl.load_results(tmp_path), before)
    played()
    data = sweep(tmp_path, num_episodes=100)
    assert played() == 10 * 55
    xr.testing.assert_equal(data, sweep(num_episodes=100))


def test_a_second_writer_is_turned_away(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="Another sweep"):
        sweep(tmp_path, overwrite=True)


def test_shards_merge_and_missing_ones_are_named(tmp_path):
    sweep(tmp_path, shard=(1, 4))
    with pytest.raises(ValueError, match="shard 0/4, 2/4, 3/4"):
        rl.load_results(tmp_path)
    for index in 0, 2, 3:  # the last has no tile
        sweep(tmp_path, shard=(index, 4))
    xr.testing.assert_identical(rl.load_results(tmp_path).regret, sweep().regret)
    sweep(tmp_path, shard=(2, 4), num_episodes=50)
    with pytest.raises(ValueError, match=r"shards 0 and 2 .* differ in num_episodes"):
        rl.load_results(tmp_path)


def test_unreadable_results_say_why(tmp_path):
    with pytest.raises(ValueError, match="holds no results"):
        rl.load_results(tmp_path)
    path = tmp_path / "results.nc"
    sweep().assign_attrs(format_version=2).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        sweep(tmp_path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match="is truncated"):
        rl.load_results(tmp_path)
