"""Whatever calls a folder has seen, it holds what one call would have computed."""

import contextlib
import random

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


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The runs of .* are of an earlier version")
@pytest.mark.parametrize("number", range(3))
def test_random_calls_with_crashes_give_what_a_new_sweep_gives(number, tmp_path, monkeypatch):
    chance, write, writes_left = random.Random(number), disk.write, [0]
    final, shards = (tried if number % 2 else None), 1 + number % 4 // 2
    agents = {(name, k): A.ucbvi(scale=k / 10) for name in "ab" for k in (1, 3)}
    mdps = {
        (k, seed): E.river_swim(4, 6, on=k / 10 + seed / 50) for k in (1, 3) for seed in range(6)
    }
    envs = {("x", k): mdps[k, 0] for k in (1, 3)}
    envs |= {("y", k): lambda seed, k=k: mdps[k, seed] for k in (1, 3)}
    versions = dict.fromkeys("abxy", 1)

    def crashing(path, *parts):
        writes_left[0] -= 1
        if writes_left[0] < 0:
            raise Killed
        write(path, *parts)

    def some(labels, among):
        return {x: among[x, versions[x]] for x in chance.sample(labels, chance.randint(1, 2))}

    monkeypatch.setattr(disk, "write", crashing)
    for _ in range(12):
        if chance.random() < 0.4:
            versions[chance.choice("abxy")] = chance.choice([1, 3])
        players, seeds = (some("ab", agents), some("xy", envs)), chance.randint(1, 6)
        options = {"seeds": chance.sample(range(6), seeds), "final": final, "refresh": True}
        options["num_episodes"] = chance.choice([15, 25, 25, 40])
        expected = sweep(None, *players, **options)
        try:
            for index in range(shards):
                call = options | {"shard": (index, shards), "checkpoint_seconds": 0}
                writes_left[0] = chance.choice([1, 2, 3, 5, 1000, 1000, 1000])
                with contextlib.suppress(Killed):
                    sweep(tmp_path, *players, **call)
                if shards == 1 and writes_left[0] < 0 and chance.random() < 0.5:
                    break  # and the user asks for something else
                writes_left[0] = 1000
                data = sweep(tmp_path, *players, **call)
                if shards == 1:
                    xr.testing.assert_equal(data, expected)
        except ValueError as error:
            assert "episodes, more than" in str(error)
            continue
        if writes_left[0] >= 0:
            stored = rl.load_results(tmp_path)
            asked = {x: expected[x].values for x in ("env", "agent", "seed")}
            asked["episode"] = np.intersect1d(stored.episode, expected.episode)
            np.testing.assert_array_equal(stored.regret.sel(asked), expected.regret.sel(asked))
            played = stored.coords.get("episodes_played", stored.episode[-1].item())
            assert (stored.regret.notnull() == (stored.episode <= played)).all()
