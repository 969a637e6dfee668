"""Datasets that no sweep made, and variables that a user adds to one."""

import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.reports.report import write_report
from jaxopt_rl.runner.variables import VARIABLES
from tests.reports.datasets import DIMS

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")
VALUES = np.array([[[4, 6], [1, 3]]])[..., None] * [0, 1, 2]  # Whole numbers, from episode 0.


def by_hand(name="regret", **attributes):
    coords = {"agent": ["slow", "fast"], "episode": [0, 50, 100]}
    return xr.Dataset({name: (DIMS, VALUES, attributes)}, coords)


@pytest.mark.parametrize(("name", "best"), [("regret", "fast"), ("returns", "slow")])
def test_a_score_with_its_episodes_is_enough(name, best, tmp_path, figures):
    data = by_hand(name).transpose("seed", ...)
    table = rl.summary(data)
    assert table["mean"].tolist() == [10, 4] and table["agent"][table["best"]].item() == best
    assert rf"mean {name} & " in rl.to_latex(table)
    assert rl.stopping_times(data, name, -1).shape == (1, 2, 2)
    assert rl.plot(data).axes[0].lines[1].get_xydata().tolist() == [[0, 0], [50, 2], [100, 4]]
    rl.plot_stopping(data, name).draw_without_rendering()
    data = data.assign_coords(agent_name=("agent", ["a", "a"]), agent_scale=("agent", [1, 2]))
    assert rl.best(data).agent_scale.item() == {"slow": 1, "fast": 2}[best]
    write_report(data, tmp_path)
    figures[f"{name}_log"].draw_without_rendering()


def test_attributes_say_how_to_show_a_variable_of_any_name():
    data = by_hand("points", role="score", better="higher", long_name="game score")
    table = rl.summary(data)
    assert table["best"].tolist() == [True, False] and "mean game score &" in rl.to_latex(table)
    assert rl.plot(data).axes[0].get_ylabel() == "cumulative game score"
    data["risk"] = DIMS, VALUES > 7, {"role": "limit"}
    assert rl.summary(data)["best"].tolist() == [False, True]


def test_a_derived_variable_does_not_pass_for_its_source():
    data = by_hand(**VARIABLES["regret"].attributes())
    data["gain"] = data.regret.copy(data=-VALUES).assign_attrs(better="higher")
    table = rl.summary(data, "gain", worst=0.5)
    assert "best" not in table and "mean gain &" in rl.to_latex(table)
    assert table["worst_mean"].tolist() == [-12, -6]
    data["rate"] = data.regret.copy(data=VALUES / 100).assign_attrs(long_name="regret a step")
    assert rl.plot(data, "rate").axes[0].get_ylabel() == "regret a step"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.drop_vars("episode"), "no 'episode' coordinate"),
        (lambda data: data.isel(env=0), "needs the dimensions env, agent, seed, episode"),
        (lambda data: data.assign_coords(episode=["a", "b", "c"]), "how many episodes"),
        (lambda data: data.rename(regret="Regret"), "Did you mean 'Regret'"),
        (lambda data: data.rename(regret="returns").expand_dims(trial=2), "one curve a run"),
    ],
)
def test_what_is_missing_is_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        rl.summary(change(by_hand()))
