"""A final value against a setting."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxopt_rl as rl
from tests.reports.datasets import finals, with_array, with_finals
from tests.reports.test_figures import legend

VALUES = [[[1, 3], [5, 7], [8, 10]], [[2, 4], [6, 8], [11, 13]]]


@pytest.fixture
def data():
    agents = {"agents": ["a:scale=1", "a:scale=0.5", "b"], "agent_name": ["a", "a", "b"]}
    envs = {"env_name": ["chain"] * 2, "env_size": [12, 6]}
    return with_finals(finals(VALUES, agent_scale=[1, 0.5, np.nan], **agents, **envs))


def points(panel):
    return [bars.lines[0].get_xydata().tolist() for bars in panel.containers]


@pytest.mark.parametrize("x", ["size", "env_size"])
@pytest.mark.parametrize("horizons", [[5, 5], [24, 12]])
def test_environments_share_a_panel_even_if_a_setting_follows(data, x, horizons):
    data = data.assign_coords(env_horizon=("env", horizons))
    (panel,) = rl.plot(data, "gain", x=x).axes
    assert points(panel) == [[[6, -3], [12, -2]], [[6, -7], [12, -6]], [[6, -12], [12, -9]]]
    assert (panel.get_xlabel(), panel.get_title()) == ("size", "chain")


def test_an_agent_without_the_option_is_a_level_line(data):
    panel = Figure().subplots()
    figure = rl.plot(data.isel(env=0), x="scale", ax=panel, labels={"a": "A"})
    assert points(panel) == [[[0.5, 6], [1, 2]]] and legend(figure) == ["A", "b"]
    assert set(panel.lines[-1].get_ydata()) == {9}
    assert panel.get_xlim()[0] > 0.4


def test_a_logarithmic_axis_says_what_it_hides(data):
    (panel,) = rl.plot(data.assign(regret=abs(data.regret - 2) - 1), x="size", log=True).axes
    assert (panel.get_xscale(), panel.get_yscale()) == ("log", "log")
    assert legend(panel.figure)[0] == "a:scale=1 [0]"


def test_refusals(data):
    with pytest.raises(ValueError, match="Did you mean 'size'"):
        rl.plot(data, x="sise")
    with pytest.raises(ValueError, match="no setting that varies"):
        rl.plot(data.isel(env=0), x="size")
    with pytest.raises(ValueError, match="env_scale or agent_scale"):
        rl.plot(data.assign_coords(env_scale=("env", [1, 2])), x="scale")
    with pytest.raises(ValueError, match="extra dimension"):
        rl.plot(with_array(data), "values", x="size")
