"""A cell is reused only if its key is equal, and a name has one version."""

import dataclasses
import enum
import os
import shutil

import flax
import jax
import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl import source
from jaxopt_rl.core import contents
from jaxopt_rl.core.contents import parts_of
from jaxopt_rl.core.digests import digest
from jaxopt_rl.engines import cache
from tests.support import ROOT, finish, python, values_of
from tests.sweeps import helpers
from tests.sweeps.test_cells import AGENTS, ENVS, mine, only, sweep

A, E = rl.agents, rl.envs
X, WIDE, OWN = only("x", ENVS), {"wide": E.river_swim(5, 6)}, {"m": helpers.Sided()}
BOTH_WAYS = r"It is also in '\w' on '\w'(?s:.*)--refresh.*new label"


def regret_of(action, mdp=ENVS["x"]):
    """Of 40 episodes of one action, in NumPy."""
    policy = np.eye(2)[np.full((mdp.horizon, mdp.num_states), action)]
    return pytest.approx(40 * (values_of(mdp) - values_of(mdp, policy))[0, 0], abs=1e-4)


@pytest.fixture
def edit(monkeypatch):
    return lambda name: monkeypatch.setitem(
        helpers.AGENT if name == "side" else helpers.MEASURE, name, 1
    )


class Side(enum.Enum):
    LEFT, RIGHT = 0, 1


@dataclasses.dataclass(frozen=True)
class Choice:
    value: int


class Chosen(helpers.Sided, trusted=True):
    choice: object = flax.struct.field(pytree_node=False)

    def action(self, spec):
        return self.choice.value


@pytest.mark.parametrize("make", [Side, Choice])
def test_a_static_field_of_a_trusted_agent_is_in_the_key(make, tmp_path):
    assert sweep(tmp_path, {"m": Chosen(make(0))}, X).regret[0, 0, 0, -1] == regret_of(0)
    with pytest.raises(ValueError, match=r"(?s)the agent 'm' has changed.*--refresh"):
        sweep(tmp_path, {"m": Chosen(make(1))}, X)
    data = sweep(tmp_path, {"m": Chosen(make(1))}, X, refresh=True, seeds=8)
    assert data.regret[0, 0, :, -1].values == regret_of(1)


def test_an_upgrade_keeps_a_cell_only_if_its_trace_stays(tmp_path, monkeypatch, edit, played):
    before = sweep(tmp_path, AGENTS | OWN, X)
    upgraded = cache.versions().replace(f"jaxopt_rl {rl.__version__}", "jaxopt_rl 9.0")
    monkeypatch.setattr(cache, "versions", lambda: upgraded)
    monkeypatch.setattr(source, "as_imported", lambda: "another comment")
    played()
    xr.testing.assert_equal(sweep(tmp_path, AGENTS | OWN, X), before)
    assert played() == 0
    sweep(tmp_path, only("a", AGENTS), WIDE)  # its other cell is traced again, from its shapes
    edit("side")
    with pytest.raises(ValueError, match=r"'m' has changed.* and this is jaxopt_rl 9\.0\)"):
        sweep(tmp_path, OWN, X)
    monkeypatch.setattr(source, "as_imported", lambda: "another bonus")
    monkeypatch.setattr("jaxopt_rl.agents.tabular.ucbvi.log_term", lambda *_: 0.1)
    with pytest.raises(ValueError, match="'b' has changed: its code differs"):
        sweep(tmp_path, only("b", AGENTS), X)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("refresh", [False, True])
@pytest.mark.parametrize("envs", [X, {"z": ENVS["x"]}, WIDE], ids=["part", "new", "new shape"])
@pytest.mark.parametrize("edited", [mine(9.0), mine(1.0).replace(scale=2.0)], ids=["code", "field"])
def test_a_call_that_would_leave_two_agents_under_a_label_is_refused(
    edited, envs, refresh, tmp_path
):
    before = sweep(tmp_path, {"m": mine(1.0)})
    with pytest.raises(ValueError, match=f"the agent 'm' has changed.*{BOTH_WAYS}"):
        sweep(tmp_path, {"m": edited}, envs, refresh=refresh)
    xr.testing.assert_identical(rl.load_results(tmp_path), before)
    sweep(tmp_path, {"other": edited}, envs)
    data = sweep(tmp_path, {"m": edited}, ENVS | envs, refresh=True)
    xr.testing.assert_equal(data, sweep(None, {"m": edited}, ENVS | envs))


def test_an_environment_is_refreshed_for_all_of_its_agents_or_for_none(tmp_path):
    sweep(tmp_path)
    with pytest.raises(ValueError, match=BOTH_WAYS):
        sweep(tmp_path, only("a", AGENTS), {"x": ENVS["y"]}, refresh=True)


class Configured(helpers.Sided):
    """Only a trace shows its edit, and only in an MDP of four states."""

    def action(self, spec):
        return int(os.environ["SIDE"]) if spec.num_states == 4 else 0


def test_an_agent_is_traced_again_with_the_shapes_of_its_other_cells(tmp_path, monkeypatch):
    monkeypatch.setenv("SIDE", "0")
    sweep(tmp_path, {"m": Configured()}, X)
    monkeypatch.setenv("SIDE", "1")
    with pytest.raises(ValueError, match=BOTH_WAYS):
        sweep(tmp_path, {"m": Configured()}, WIDE)


class Audited(type(AGENTS["a"])):
    def audit(self, state, spec, values, mdp):
        shape = spec.horizon, spec.num_states, spec.num_actions
        return rl.Audit(jax.numpy.array(True), jax.numpy.full(shape, 1.0 + helpers.side()))


@pytest.mark.slow
def test_an_edit_that_only_diagnostics_show_leaves_no_two_versions(tmp_path, edit):
    agents = {"m": Audited(**vars(AGENTS["a"]))}
    sweep(tmp_path / "a", agents, diagnostics=True)
    edit("side")
    with pytest.raises(ValueError, match=f"the agent 'm' has changed.*{BOTH_WAYS}"):
        sweep(tmp_path / "a", agents, X, diagnostics=True, refresh=True)
    sweep(tmp_path / "b", agents, X, diagnostics=True, seeds=[7])
    with pytest.raises(ValueError, match="differ in the agent 'm'"):
        rl.load_results([tmp_path / "a", tmp_path / "b"])


class Asking(helpers.Sided):
    def action(self, spec):
        return jax.pure_callback(lambda: np.int32(helpers.side()), np.int32(0))


@pytest.mark.slow
def test_shards_see_an_edit_behind_a_callback(tmp_path, edit):
    def run(index):
        sweep(tmp_path, {"m": Asking()}, X, shard=(index, 2), engine="xla", refresh=True)

    run(0)
    edit("side")
    run(1)
    with pytest.raises(ValueError, match="differ in their code"):
        rl.load_results(tmp_path)
    run(0)
    assert rl.load_results(tmp_path).regret[0, 0, :, -1].values == regret_of(1)


def contents_of(text):
    names = {"__name__": "__main__"}
    exec(text, names)
    return digest(parts_of(names["f"]))


def test_contents_see_code_and_attributes_but_no_docstring():
    plain = "def f(x):\n    return max(x, f.least, key=None) + 1\nf.least = 0"
    documented = plain.replace(":", ':\n    """What it does."""\n    # And why.')
    assert contents_of(plain) == contents_of(documented) == contents_of(plain.replace("(x", "(y"))
    for old, new in ("+ 1", "+ 2"), ("+", "-"), ("= 0", "= 1"), ("key", "default"), ("max", "min"):
        assert contents_of(plain.replace(old, new)) != contents_of(plain)


def test_contents_see_a_package_that_was_edited_and_installed_again(tmp_path, monkeypatch):
    """As after `pip install .`, which leaves the version as it was."""
    (notes := tmp_path / "my_agents-1.dist-info").mkdir()
    (notes / "direct_url.json").write_text("{}")
    (tmp_path / "my_agents.py").write_text("def side(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(contents, "_INSTALLED", (*contents._INSTALLED, str(tmp_path)))
    monkeypatch.setattr(contents, "_unreleased", contents._unreleased.__wrapped__)
    found = []
    for checksum in "first", "first", "edited":
        (notes / "RECORD").write_text(f"my_agents.py,sha256={checksum},15")
        found.append(contents_of("from my_agents import side as f"))
    assert found[0] == found[1] != found[2]


def test_code_that_is_only_written_otherwise_is_the_same(tmp_path, played):
    class Renamed(helpers.Sided, trusted=True):
        def action(self, spec):
            return 5 - 5

    sweep(tmp_path, OWN, X, measure=helpers.tried)
    played()
    for envs in WIDE, X:
        sweep(tmp_path, {"m": Renamed()}, envs, measure=lambda *given: helpers.tried(*given))
    assert played() == 6 * 40


@pytest.mark.parametrize(("agents", "envs"), [(AGENTS, X), (OWN, WIDE)], ids=["agent", "env"])
def test_a_measure_has_one_meaning(agents, envs, tmp_path, edit):
    for folder in "same", "edited":
        sweep(tmp_path / folder, OWN, X, measure=helpers.tried)
    sweep(tmp_path / "same", agents, envs, measure=helpers.tried)
    edit("least")
    with pytest.raises(ValueError, match=f"the measure 'tried' has changed.*{BOTH_WAYS}"):
        sweep(tmp_path / "edited", agents, envs, measure=helpers.tried, refresh=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"), [("side", "the agent 'm'"), ("least", "the measure 'tried'")]
)
@pytest.mark.parametrize("envs", [X, WIDE], ids=["other seeds", "other shapes"])
def test_a_join_sees_an_edit_of_a_helper(name, message, envs, tmp_path, edit):
    sweep(tmp_path / "a", OWN, X, seeds=2, measure=helpers.tried)
    sweep(tmp_path / "b", OWN, envs, seeds=[2, 3], measure=helpers.tried)
    joined = rl.load_results([tmp_path / "a", tmp_path / "b"])
    assert joined.regret[..., -1].count() == 4
    edit(name)
    sweep(tmp_path / "c", OWN, envs, seeds=[2, 3], measure=helpers.tried)
    with pytest.raises(ValueError, match=f"differ in {message}"):
        rl.load_results([tmp_path / "a", tmp_path / "c"])


def test_a_join_tells_functions_of_the_seed_apart(tmp_path):
    def envs(on):
        return {"own": lambda seed: E.river_swim(4, 6, on=on + seed / 100)}

    for folder, on, seeds in ("a", 0.3, [0, 1]), ("b", 0.3, [2, 3]), ("c", 0.4, [2, 3]):
        sweep(tmp_path / folder, envs=envs(on), seeds=seeds)
    joined = rl.load_results([tmp_path / "a", tmp_path / "b"])
    xr.testing.assert_equal(joined, sweep(envs=envs(0.3), seeds=4))
    with pytest.raises(ValueError, match="the environment 'own'"):
        rl.load_results([tmp_path / "a", tmp_path / "c"])


def test_folders_with_two_kinds_of_key_are_not_joined(tmp_path):
    sweep(tmp_path / "a", only("a", AGENTS), X)
    with jax.threefry_partitionable(False):
        sweep(tmp_path / "b", only("b", AGENTS), X, engine="xla")
    with pytest.raises(ValueError, match="differ in their generator"):
        rl.load_results([tmp_path / "a", tmp_path / "b"])


ANOTHER_PROCESS = """
import sys
from tests.sweeps import helpers, test_cells
envs = {"wide": test_cells.E.river_swim(5, 6)}
test_cells.sweep(sys.argv[1], {"m": helpers.Sided()}, envs, measure=helpers.tried)
"""


@pytest.mark.slow
def test_code_has_the_same_contents_in_another_process(tmp_path):
    sweep(tmp_path / "a", OWN, X, measure=helpers.tried)
    finish(python("-c", ANOTHER_PROCESS, tmp_path / "b"))
    assert rl.load_results([tmp_path / "a", tmp_path / "b"]).tried.notnull().all()


NOTEBOOK = """
import pathlib, sys
import jaxopt_rl as rl
agent = rl.agents.epsilon_greedy(0.0, ties="first")
if sys.argv[1:]:
    path = pathlib.Path(sys.modules[type(agent).__module__].__file__)
    path.write_text(path.read_text() + sys.argv[1])
data = rl.sweep({"a": agent}, {"x": rl.envs.river_swim(4, 6)}, seeds=1, num_episodes=40)
print(data.regret[0, 0, 0, -1].item())
"""
ALWAYS_RIGHT = """
import jax.numpy, jaxopt_rl
EpsilonGreedy.plan = lambda *_: jaxopt_rl.Plan(jax.numpy.ones((6, 4), int))
"""


@pytest.mark.slow
def test_a_file_that_is_edited_after_its_import_does_not_poison_the_cache(tmp_path):
    shutil.copytree(ROOT / "jaxopt_rl", tmp_path / "jaxopt_rl")
    options = {"cwd": tmp_path, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert float(finish(python("-c", NOTEBOOK, ALWAYS_RIGHT, **options))) == regret_of(0)
    assert float(finish(python("-c", NOTEBOOK, **options))) == regret_of(1)


def test_a_saved_join_knows_the_mdps_of_all_its_seeds(tmp_path):
    def envs(first):
        return {"own": lambda seed: E.river_swim(4, 6, on=0.3 if seed else first)}

    for folder, first, seeds in ("a", 0.3, [0]), ("b", 0.3, [1]), ("c", 0.4, [0, 1]):
        sweep(tmp_path / folder, envs=envs(first), seeds=seeds)
    joined = rl.load_results([tmp_path / "a", tmp_path / "b"])
    joined.to_netcdf(tmp_path / "joined.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match="differ in the environment 'own'"):
        rl.load_results([tmp_path / "joined.nc", tmp_path / "c"])


def test_a_saved_part_that_skips_records_is_not_joined(tmp_path):
    data = sweep(tmp_path / "a", only("a", AGENTS), X)
    data.isel(episode=[0, 1]).to_netcdf(tmp_path / "start.nc", engine="h5netcdf")
    xr.testing.assert_equal(rl.load_results([tmp_path / "start.nc", tmp_path / "a"]), data)
    data.isel(episode=[1, 3]).to_netcdf(tmp_path / "thinned.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match=r"thinned\.nc was changed after the sweep wrote it"):
        rl.load_results([tmp_path / "thinned.nc", tmp_path / "a"])
