"""Results that are not those of an MDP."""

import numpy as np
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.storage import disk
from jaxopt_rl.storage.manifests import Described, Entry, Manifest, Version
from jaxopt_rl.storage.results import Results, Runs


def stored(path, env, variable, sampled):
    """Two runs of one cell, whose records are 1 to 4."""
    version = Version({"all": env})
    manifest = Manifest(2, [1, 2], "float32", "threefry2x32", (0, 1))
    manifest.envs[env] = Described({}, {}, version, sampled=sampled)
    manifest.agents["a"] = Described({}, {}, Version({"fields": "a"}))
    manifest.cells.append(Entry(env, "a", ["trace"], [(0, 2)], 2, {variable: ()}, {}, ""))
    seeds, episodes = np.arange(2), np.array([1, 2])
    results = Results.empty(manifest, seeds, episodes)
    results.put(Runs((env, "a"), seeds, 2, episodes, {variable: np.array([[1, 2], [3, 4]])}, {}))
    disk.write_dataset(path, lambda: None, results.dataset())
    return path


def test_results_need_neither_regret_nor_an_optimal_value(tmp_path):
    car = stored(tmp_path / "car.nc", "car", "returns", True)
    river = stored(tmp_path / "river.nc", "river", "regret", False)
    assert "sampled" not in rl.load_results(river).coords
    xr.testing.assert_equal(rl.load_results([car, car]), rl.load_results(car))
    both = rl.load_results([car, river]).isel(agent=0, episode=-1)
    assert both.sampled.values.tolist() == [True, False] and both.optimal_value.isnull().all()
    np.testing.assert_array_equal(both.returns, [[2, 4], [np.nan, np.nan]])
    np.testing.assert_array_equal(both.regret, [[np.nan, np.nan], [2, 4]])
