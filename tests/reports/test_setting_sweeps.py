"""Real sweeps under a constraint and in a continuing MDP, through their folders."""

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.reports.report import write_summary

PLAIN = rl.MDP.from_arrays([[0, 0]], [[0.25, 1]], horizon=1)
COSTS = [[0, 1]]


class Bold(rl.Agent):
    """It always takes the better paid action, which is the costly one."""

    action: int = 1

    def init(self, key, spec):
        return jnp.zeros(())

    def plan(self, key, state, spec, episode):
        return rl.Plan(jnp.full((1, 1), self.action))

    def update(self, key, state, spec, episode, trajectory):
        return state

    def continuing(self):
        return self

    def pools_stages(self, spec):
        return True


def sweep(envs, out=None, agent=None, **options):
    options = {"seeds": 2, "num_episodes": 8, "records": 2} | options
    return rl.sweep({"bold": agent or Bold()}, envs, out=out, **options)


@pytest.mark.slow
def test_a_folder_notices_each_change_of_setting(tmp_path):
    plain = sweep({"e": PLAIN}, tmp_path)
    assert "time_unit" not in plain.coords
    # With a limit of 1/2, the best policy earns 5/8 and Bold 1, at a cost of 1.
    for mdp, change, regret, violation in [
        (PLAIN.with_constraint(COSTS, 0.5), "limit was unset and is now 0.5", -3, 4),
        (PLAIN.with_constraint(COSTS, 0.75), "limit was 0.5 and is now 0.75", -1.5, 2),
        (PLAIN.with_constraint([[0, 1.5]], 0.75), "its tables differ", -3, 6),
        (PLAIN.continuing(), "time unit was episode and is now step", 0, None),
        (PLAIN, "time unit was step and is now episode", 0, None),
    ]:
        with pytest.raises(ValueError, match=change):
            sweep({"e": mdp}, tmp_path)
        data = sweep({"e": mdp}, tmp_path, refresh=True)
        xr.testing.assert_identical(data, rl.load_results(tmp_path))
        (row,) = rl.summary(data).to_dict("records")
        assert (row["mean"], row.get("violation")) == pytest.approx((regret, violation))
        assert row.get("time_unit") == ("step" if mdp.is_continuing else None)
        assert ("env_horizon" in row) != mdp.is_continuing
    xr.testing.assert_equal(data, plain)


@pytest.mark.slow
def test_each_environment_keeps_its_unit_through_folders(tmp_path):
    def endless(size):
        return lambda seed: PLAIN.continuing()

    sweep({"limited": PLAIN.with_constraint(COSTS, 0.5)}, tmp_path / "a")
    for shard in (0, 2), (1, 2):
        sweep(rl.grid(endless, size=5), tmp_path / "b", shard=shard)
    data = rl.load_results([tmp_path / "a", tmp_path / "b"])
    assert data.time_unit.values.tolist() == ["episode", "step"]
    assert data.pooled.values.ravel().tolist() == ["true", ""]
    np.testing.assert_array_equal(data.env_limit, [0.5, np.nan])
    printed = write_summary(data, None)
    assert "limited: 8 episodes" in printed and "endless:size=5: 8 steps" in printed
    assert "best, but violates" in printed


@pytest.mark.slow
def test_the_bar_and_a_fault_count_steps(capsys):
    with pytest.warns(UserWarning, match="first in seed 0, step 1: .* from that step on"):
        sweep({"e": PLAIN.continuing()}, agent=Bold(action=7), progress=True)
    assert "16 steps" in capsys.readouterr().err


def test_the_seeds_of_an_environment_share_a_setting():
    limited = PLAIN.with_constraint(COSTS, 0.5)
    with pytest.raises(ValueError, match="constrained for seed 0 but episodic for seed 1"):
        sweep({"e": lambda seed: PLAIN if seed else limited})
