"""Whatever calls a folder has seen, it holds what one call would have computed."""

import collections
import contextlib
import itertools
import random
import re

import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.storage import disk
from tests.sweeps import helpers
from tests.sweeps.test_cells import AGENTS, ENVS, only, sweep, tried

A, E = rl.agents, rl.envs
FIRST, SECOND, X = only("a", AGENTS), only("b", AGENTS), only("x", ENVS)
RIVERS = [E.river_swim(4, 6, on=0.2 + number / 20) for number in range(7)]
STACKS = [rl.stack_mdps(RIVERS[:6]), rl.stack_mdps(RIVERS[1:])]
TRUTHS = {}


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


def test_a_refreshed_mdp_gets_its_own_values(tmp_path):
    def envs(on):
        return {"own": lambda seed: E.river_swim(4, 6, on=on + seed / 100), "x": ENVS["x"]}

    sweep(tmp_path, envs=envs(0.3))
    sweep(tmp_path, envs=envs(0.5), seeds=2, refresh=True)
    own = {"own": envs(0.5)["own"]}
    xr.testing.assert_equal(rl.load_results(tmp_path), sweep(envs=own | X))


def test_a_measure_becomes_a_final_one_beside_other_cells(tmp_path):
    sweep(tmp_path, SECOND, X)
    every = sweep(tmp_path, FIRST, X, measure=tried)
    sweep(tmp_path, FIRST, X, final=tried, refresh=True)
    stored = rl.load_results(tmp_path).tried.sel(agent=["a"])
    np.testing.assert_array_equal(stored, every.tried[..., -1])


def test_a_name_that_other_cells_use_otherwise_is_refused_before_any_work(tmp_path, played):
    sweep(tmp_path, envs=X, measure=tried)
    played()
    with pytest.raises(ValueError, match=r"(?s)the measure 'tried' has changed.*new label or name"):
        sweep(tmp_path, FIRST, X, final=tried, refresh=True)
    assert played() == 0


def test_a_join_keeps_a_measure_that_only_the_later_folder_has(tmp_path):
    sweep(tmp_path / "plain", FIRST, X)
    measured = sweep(tmp_path / "measured", FIRST, X, measure=tried)
    xr.testing.assert_equal(rl.load_results([tmp_path / "plain", tmp_path / "measured"]), measured)


class Killed(BaseException):
    pass


class World:
    """A user's code, in which each name has a version that an edit switches."""

    def __init__(self, chance, monkeypatch):
        self.chance, self.patch = chance, monkeypatch
        self.versions = dict.fromkeys(["field", "helper", "x", "own", "stack", "tried"], 0)

    def edit(self):
        self.versions[self.chance.choice(list(self.versions))] ^= 1

    def call(self, agents, envs, measured, final, **options):
        now = self.versions
        self.patch.setitem(helpers.AGENT, "side", now["helper"])
        self.patch.setitem(helpers.MEASURE, "least", now["tried"])
        every_agent = {"field": A.ucbvi(scale=0.1 + now["field"]), "helper": helpers.Sided()}
        every_env = {
            "x": RIVERS[now["x"]],
            "own": lambda seed, first=now["own"]: RIVERS[first + seed],
            "stack": STACKS[now["stack"]],
        }
        measure = {"final" if final else "measure": helpers.tried} if measured else {}
        players = only(agents, every_agent), only(envs, every_env)
        return sweep(options.pop("out", None), *players, **measure, **options)

    def check(self, stored, final):
        """Under each name is one version: some choice of them gives every stored number."""
        cells = [(env, agent) for env in stored.env.values for agent in stored.agent.values]
        fitting, current = {}, self.versions
        for env, agent in cells:
            cell = stored.sel(env=env, agent=agent)
            fitting[env, agent] = {
                choice
                for choice in itertools.product((0, 1), repeat=3)
                if self.gives(cell, dict(zip((env, agent, "tried"), choice, strict=True)), final)
            }
        self.versions = current
        choices = (dict(zip(current, x, strict=True)) for x in itertools.product((0, 1), repeat=6))
        assert any(
            all((x[env], x[agent], x["tried"]) in fitting[env, agent] for env, agent in cells)
            for x in choices
        )

    def gives(self, cell, versions, final):
        if (key := tuple(versions.items())) not in TRUTHS:
            self.versions = dict.fromkeys(self.versions, 0) | versions
            labels = [cell.agent.item()], [cell.env.item()]
            TRUTHS[key] = self.call(*labels, True, False, records=40).squeeze(["env", "agent"])
        truth = TRUTHS[key].sel(seed=cell.seed)
        played = cell.coords.get("episodes_played", xr.full_like(cell.seed, cell.episode[-1]))
        regret = truth.regret.sel(episode=cell.episode).where(cell.episode <= played)
        if not np.array_equal(cell.regret, regret, equal_nan=True):
            return False
        if not np.allclose(*(x.optimal_value.where(played > 0, 0) for x in (cell, truth))):
            return False
        if "tried" not in cell:
            return True
        ends = [15, 25, 40] if final else [cell.episode]
        matches = [(cell.tried == truth.tried.sel(episode=x)) | cell.tried.isnull() for x in ends]
        return bool(np.any(matches, axis=0).all())


@pytest.mark.slow
@pytest.mark.parametrize("number", range(4))
def test_random_calls_edits_kills_and_joins_never_show_a_stale_number(
    number, tmp_path, monkeypatch
):
    chance, write, writes_left = random.Random(number), disk.write, [0]
    world, final, shards = World(chance, monkeypatch), number % 2, 1 + number % 4 // 2
    folders, outcomes = [tmp_path / "a", tmp_path / "b"], collections.Counter()

    def crashing(path, *parts):
        writes_left[0] -= 1
        if writes_left[0] < 0:
            raise Killed
        write(path, *parts)

    def some(labels):
        return chance.sample(labels, chance.randint(1, len(labels)))

    monkeypatch.setattr(disk, "write", crashing)
    for _ in range(16):
        if chance.random() < 0.4:
            world.edit()
        asked = some(["field", "helper"]), some(["x", "own", "stack"]), chance.random() < 0.8, final
        options = {"seeds": some(range(6)), "num_episodes": chance.choice([15, 25, 25, 40])}
        expected = world.call(*asked, **options)
        options |= {"out": chance.choice(folders), "refresh": chance.random() < 0.8}
        try:
            for index in range(shards):
                call = options | {"shard": (index, shards), "checkpoint_seconds": 0}
                writes_left[0] = chance.choice([1, 2, 3, 5, 1000, 1000, 1000])
                with contextlib.suppress(Killed):
                    world.call(*asked, **call)
                if shards == 1 and writes_left[0] < 0 and chance.random() < 0.5:
                    break  # and the user asks for something else
                writes_left[0] = 10_000
                data = world.call(*asked, **call)
                outcomes["finished"] += 1
                if shards == 1:
                    xr.testing.assert_equal(data, expected)
        except ValueError as error:
            assert "holds a different sweep" in str(error)
        for opened in options["out"], folders:
            try:
                stored = rl.load_results(opened)
            except ValueError as error:
                assert re.search("cannot be joined|not finished|holds no results", str(error))
            else:
                world.check(stored, final)
                outcomes["opened"] += 1
    assert min(outcomes["finished"], outcomes["opened"]) >= 4
