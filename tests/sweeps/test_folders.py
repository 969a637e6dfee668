"""Resuming, extending and refusing."""

import errno
import json
import os
import shutil
import subprocess
import sys

import filelock
import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.engines.workers import Workers
from jaxopt_rl.storage import disk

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
        assert plain.format_version == 4
        assert "jax 0." in plain.versions
        assert json.loads(plain.settings)["agents"]["b"]["settings"]["scale"] == 0.3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agents": {"a": A.ucbvi(scale=0.2)}}, "scale was 0.1 and is now 0.2"),
        ({"envs": {"river": rl.envs.river_swim(4, 6, on=0.3)}}, "'river' has changed: its tables"),
        ({"num_episodes": 40}, "45 episodes, more than 40"),
        ({"budget": 200}, "the budget was 100"),
        ({"records": 5}, "the records differ"),
        ({"diagnostics": True}, "recorded regret and now records regret, optimistic_value"),
        ({"engine": "xla"}, "engine was kernel and is now xla"),
        (
            {"measure": lambda state, mdp: {"n": state.visits.sum()}},
            "now records regret, n",
        ),
        ({"shard": (0, 2)}, r"in 1 shard\(s\), not 2"),
    ],
)
def test_other_changes_are_refused_and_nothing_is_lost(change, message, tmp_path):
    before = sweep(tmp_path)
    with pytest.raises(ValueError, match=f"(?s){message}.*--overwrite"):
        sweep(tmp_path, **change)
    xr.testing.assert_identical(rl.load_results(tmp_path), before)


def test_a_folder_on_xla_keeps_its_engine_and_its_tile_size(tmp_path):
    sweep(tmp_path, engine="xla")
    (cell,) = json.loads(sweep(tmp_path, tile_size=None, seeds=11).settings)["cells"]
    assert (cell["engine"], cell["tile_size"]) == ("xla", 4)
    with pytest.raises(ValueError, match="tile_size was 4 and is now 8"):
        sweep(tmp_path, tile_size=8, seeds=11)


def test_the_kernel_resumes_at_any_tile_size(tmp_path, played):
    sweep(tmp_path, tile_size=10)
    sweep(tmp_path, tile_size=3, num_episodes=70)
    data = sweep(tmp_path, tile_size=None, num_episodes=100)
    assert played() == 10 * 100
    xr.testing.assert_equal(data, sweep(num_episodes=100))


def test_edited_code_never_gets_the_old_curve(tmp_path, played):
    weight = [1.0]
    agents = {"a": A.ucbvi(lambda visits, variance, remaining, log_term: weight[0] / visits)}
    first = sweep(tmp_path, agents=agents)
    sweep(tmp_path, agents=agents)
    assert played() == 450
    weight[0] = 9.0
    with pytest.raises(ValueError, match="'a' has changed: its code differs"):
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
    before = sweep(tmp_path)

    def filling(descriptor):
        raise OSError(errno.ENOSPC, "full")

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
    for index in 0, 2, 3:
        sweep(tmp_path, shard=(index, 4))
    xr.testing.assert_identical(rl.load_results(tmp_path).regret, sweep().regret)
    sweep(tmp_path, shard=(2, 4), num_episodes=50)
    with pytest.raises(ValueError, match=r"shards 0 and 2 .* differ in num_episodes"):
        rl.load_results(tmp_path)


def test_unreadable_results_say_why(tmp_path):
    with pytest.raises(ValueError, match="holds no results"):
        rl.load_results(tmp_path)
    path = tmp_path / "results.nc"
    sweep().assign_attrs(format_version=5).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"format version 5.*Upgrade"):
        sweep(tmp_path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match="is truncated"):
        rl.load_results(tmp_path)


@pytest.mark.parametrize("shard", [None, (0, 2)])
def test_users_files_are_never_removed(shard, tmp_path):
    home = tmp_path / "shard-0-of-2" if shard else tmp_path
    names = "policy.ckpt", "best.ckpt.bak", "00000009 copy.ckpt", "mine.draft", "../notes.txt"
    own = [home / "checkpoints" / name for name in (*names, "00000000.ckpt")]
    own[0].parent.mkdir(parents=True)
    for path in own:
        path.write_text("mine")
    for episodes in 45, 100:
        with pytest.warns(UserWarning, match="00000000.ckpt is truncated or damaged"):
            sweep(tmp_path, shard=shard, num_episodes=episodes)
    own.pop().rename(own[0].with_name("kept"))
    sweep(tmp_path, overwrite=True, seeds=3)
    assert all(path.read_text() == "mine" for path in [*own, own[0].with_name("kept")])
    assert rl.load_results(tmp_path).sizes["seed"] == 3


def test_overwriting_keeps_files_of_our_names_that_are_not_ours(tmp_path):
    xr.Dataset({"x": 1}).to_netcdf(tmp_path / "results.nc", engine="h5netcdf")
    (tmp_path / "sweep.json").write_text('{"lr": 3}')
    with pytest.raises(ValueError, match="not written by jaxopt_rl"):
        sweep(tmp_path)
    with pytest.warns(UserWarning, match="It is kept as"):
        sweep(tmp_path, overwrite=True)
    assert (tmp_path / "sweep.json.old").read_text() == '{"lr": 3}'
    assert xr.load_dataset(tmp_path / "results.nc.old").x == 1


def test_a_flipped_bit_never_loads_as_other_results(tmp_path):
    data, path = sweep(tmp_path), tmp_path / "results.nc"
    sound = path.read_bytes()
    for place in [*np.random.default_rng(0).integers(len(sound) - 20, size=200), -1]:
        damaged = bytearray(sound)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"results\.nc is damaged"):
            rl.load_results(tmp_path)
    path.write_bytes(sound)
    xr.load_dataset(path).isel(seed=[1]).to_netcdf(tmp_path / "part.nc", engine="h5netcdf")
    xr.testing.assert_equal(rl.load_results(tmp_path / "part.nc"), data.isel(seed=[1]))


@pytest.mark.parametrize(("episodes", "again"), [(45, 0), (100, 1000)])
def test_truncated_results_are_made_again(episodes, again, tmp_path, played):
    data, path = sweep(tmp_path, num_episodes=episodes), tmp_path / "results.nc"
    path.write_bytes(path.read_bytes()[:2000])
    played()
    with pytest.warns(UserWarning, match=r"results\.nc is truncated"):
        sweep(tmp_path, num_episodes=episodes)
    assert played() == again
    xr.testing.assert_identical(rl.load_results(tmp_path), data)


def test_results_copied_from_another_sweep_are_not_taken(tmp_path):
    sweep(tmp_path / "a")
    sweep(tmp_path / "b", agents={"a": A.ucbvi(scale=0.2)})
    shutil.copy(tmp_path / "b/results.nc", tmp_path / "a")
    with pytest.raises(ValueError, match=r"scale was 0\.2"):
        sweep(tmp_path / "a")


def test_the_settings_file_is_only_for_people(tmp_path, played):
    data = sweep(tmp_path)
    assert json.loads((tmp_path / "sweep.json").read_text()) == json.loads(data.settings)
    (tmp_path / "sweep.json").write_text('{"format_version": 4, "cells": [')
    played()
    xr.testing.assert_identical(sweep(tmp_path), data)
    assert played() == 0


def test_a_checkpoint_with_another_key_is_ignored_and_stays_until_a_refresh(tmp_path, played):
    edited = {"agents": {"a": A.ucbvi(scale=0.2)}, "num_episodes": 100}
    sweep(tmp_path)
    (tmp_path / "results.nc").unlink()  # as after a kill
    xr.testing.assert_equal(sweep(tmp_path, **edited), sweep(**edited))
    played()
    xr.testing.assert_equal(sweep(tmp_path, refresh=True), sweep())
    assert played() == 10 * 45  # only the sweep without a folder
    (tmp_path / "results.nc").unlink()
    sweep(tmp_path, refresh=True, **edited)
    assert not (tmp_path / "checkpoints").exists()


def test_unfinished_runs_on_xla_keep_their_engine_and_their_tile_size(tmp_path, played):
    sweep(tmp_path, engine="xla")
    (tmp_path / "results.nc").unlink()
    played()
    data = sweep(tmp_path, tile_size=None, num_episodes=100)
    assert played() == 10 * 55
    xr.testing.assert_equal(data, sweep(engine="xla", num_episodes=100))


def test_a_duplicated_shard_is_named(tmp_path):
    sweep(tmp_path, shard=(0, 2))
    for name in "shard-1-of-2", "shard-00-of-2", "shard-0-of-2 copy":
        shutil.copytree(tmp_path / "shard-0-of-2", tmp_path / name)
    with pytest.raises(ValueError, match=r"shard-1-of-2.* holds shard 0/2"):
        rl.load_results(tmp_path)
    with pytest.raises(ValueError, match=r"shard was \(0, 2\)"):
        sweep(tmp_path, shard=(1, 2))
    sweep(tmp_path, shard=(1, 2), overwrite=True)
    xr.testing.assert_equal(rl.load_results(tmp_path), sweep())


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_without_flock_a_killed_writers_lock_lapses(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    monkeypatch.setattr(disk, "LEASE_SECONDS", 1.0)
    with disk.locked(tmp_path), pytest.raises(ValueError, match="Another sweep"):
        sweep(tmp_path)
    killed = "import filelock, os, sys; x = filelock.SoftFileLease(sys.argv[1], lease_duration=1.0)"
    command = [sys.executable, "-c", f"{killed}; x.acquire(); os._exit(0)", tmp_path / ".lease"]
    subprocess.run(command, check=True)
    assert (tmp_path / ".lease").exists()
    xr.testing.assert_equal(sweep(tmp_path), sweep())


def test_a_writer_whose_lease_has_lapsed_stops_before_it_writes(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "no flock")

    def overtaken(self, jobs):
        (tmp_path / ".lease").unlink()
        (tmp_path / ".lease").write_text("the next writer's claim")
        return run(self, jobs)

    sweep(tmp_path)
    before, run = {x: x.read_bytes() for x in tmp_path.rglob("*.*")}, Workers.run
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    monkeypatch.setattr(Workers, "run", overtaken)
    with pytest.raises(ValueError, match="another has since taken over"):
        sweep(tmp_path, num_episodes=100)
    after = {x: x.read_bytes() for x in tmp_path.rglob("*.*")}
    assert after.pop(tmp_path / ".lease") == b"the next writer's claim"
    assert {**after, tmp_path / ".lock": b""} == {**before, tmp_path / ".lock": b""}


def test_a_rename_is_followed_by_a_sync_of_its_folder(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda x: synced.append((os.fstat(x).st_ino, path.exists())))
    disk.write(path := tmp_path / "file", lambda: None, b"x")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_shards_with_few_seeds_share_out_the_cells(tmp_path, played):
    grid = {"agents": rl.grid(A.ucbvi, scale=np.linspace(0.1, 1, 12)), "tile_size": None}
    for index in range(3):
        sweep(tmp_path, shard=(index, 3), **grid)
        assert played() == 4 * 10 * 45
    xr.testing.assert_equal(rl.load_results(tmp_path), sweep(**grid))
    played()
    for index in range(3):
        sweep(tmp_path, shard=(index, 3), seeds=20, **grid)
    assert played() == 12 * 10 * 45
    xr.testing.assert_equal(rl.load_results(tmp_path), sweep(seeds=20, **grid))


def test_a_shard_that_is_overwritten_completes_the_others(tmp_path):
    for seeds, index, overwrite in (4, 0, False), (4, 1, False), (64, 0, False), (64, 1, True):
        sweep(tmp_path, seeds=seeds, shard=(index, 2), overwrite=overwrite, tile_size=None)
    xr.testing.assert_equal(rl.load_results(tmp_path), sweep(seeds=64))


def test_results_that_were_saved_again_are_not_built_on(tmp_path):
    options = {"agents": {"z": A.ucbvi(scale=0.1), "a": A.ucbvi()}, "num_episodes": 100}
    data = sweep(tmp_path, **options)
    data.sortby("agent").to_netcdf(tmp_path / "results.nc", engine="h5netcdf")
    with pytest.warns(UserWarning, match="was changed after the sweep wrote it"):
        xr.testing.assert_equal(sweep(tmp_path, **options), data)
