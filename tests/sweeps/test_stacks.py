"""A stack of MDPs as an environment: seed i plays MDP i."""

import jax
import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.runner.admission import admit
from tests.support import values_of
from tests.sweeps.test_cells import AGENTS, sweep

RIVERS = [rl.envs.river_swim(4, 6, on=0.2 + number / 20) for number in range(8)]


def stack(mdps):
    return {"rivers": rl.stack_mdps(mdps)}


def test_seed_i_plays_mdp_i():
    data = sweep(None, AGENTS, stack(RIVERS), seeds=[6, 1, 3]).sel(env="rivers")
    for seed in 6, 1, 3:
        mdp, here = RIVERS[seed], data.sel(seed=seed)
        alone = sweep(None, AGENTS, {"one": mdp}, seeds=[seed])
        np.testing.assert_allclose(here.regret, alone.regret[0, :, 0], rtol=1e-5)
        assert here.optimal_value == pytest.approx(values_of(mdp)[0, 0], rel=1e-6)
        uniform = values_of(mdp, np.full((6, 4, 2), 0.5))[0, 0]
        assert here.random_value == pytest.approx(uniform, rel=1e-6)


@pytest.mark.parametrize(
    ("setting", "best", "uniform"),
    [
        (lambda mdp: mdp.continuing(), [0.5, 1], [0.3, 0.55]),
        (lambda mdp: mdp.with_constraint([[0, 1]], 0.25), [0.2, 0.325], [0.3, 0.55]),
    ],
    ids=["continuing", "constrained"],
)
@pytest.mark.slow
def test_a_stack_in_another_setting(setting, best, uniform):
    bandits = [rl.MDP.from_arrays([[0, 0]], [[0.1, high]], horizon=1) for high in (0.5, 1)]
    data = sweep(None, {"a": rl.agents.ucrl2()}, stack(map(setting, bandits)), seeds=2)
    np.testing.assert_allclose(data.optimal_value[0], best, rtol=1e-5)
    np.testing.assert_allclose(data.random_value[0], uniform, rtol=1e-5)
    assert data.regret.notnull().all()


def test_a_stack_grows_and_is_sharded_like_a_function_of_the_seed(tmp_path, played):
    whole = sweep(envs={"rivers": RIVERS.__getitem__}, seeds=8)
    sweep(tmp_path / "grown", envs=stack(RIVERS[:5]), seeds=5)
    played()
    xr.testing.assert_equal(sweep(tmp_path / "grown", envs=stack(RIVERS), seeds=8), whole)
    assert played() == 2 * 3 * 40
    for index in 0, 1:
        sweep(tmp_path / "shards", envs=stack(RIVERS), seeds=8, shard=(index, 2))
    xr.testing.assert_equal(rl.load_results(tmp_path / "shards"), whole)
    with pytest.raises(ValueError, match="'rivers' has changed"):
        sweep(tmp_path / "grown", envs=stack([*RIVERS[:7], RIVERS[0]]), seeds=2)


def test_bad_stacks_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"stack of 3 MDPs.*none for seed 3"):
        sweep(tmp_path, envs=stack(RIVERS[:3]), seeds=4)
    nested = jax.tree.map(lambda x: x[None], rl.stack_mdps(RIVERS))
    with pytest.raises(ValueError, match="one leading axis"):
        sweep(tmp_path, envs={"rivers": nested}, seeds=1)
    assert not list(tmp_path.iterdir())


def test_the_caveats_of_every_mdp_are_heard():
    class Wary(type(AGENTS["a"])):
        def caveats(self, mdp):
            return ["Too easy."] if mdp.rewards[0, 0] > 0.1 else []

    mdps = [*RIVERS[:3], rl.envs.river_swim(4, 6, small_reward=0.5)]
    with pytest.warns(UserWarning, match="Too easy"):
        sweep(None, {"a": Wary(**vars(AGENTS["a"]))}, stack(mdps), seeds=4)


def test_checking_dope_in_another_mdp_compiles_nothing(caplog):
    mdps = [x.with_constraint([[0, 1]] * 4, 3) for x in RIVERS[:2]]
    agent = rl.agents.dope(np.zeros((6, 4), int), 0.0, warm_up=2)
    admit(agent, mdps[:1], 40)
    with jax.log_compiles():
        admit(agent, mdps[1:], 40)
    assert "Compiling" not in caplog.text
