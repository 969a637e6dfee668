"""Simulators, which have returns, and regret only if they have an optimal value."""

import re

import numpy as np
import pandas as pd
import pytest

import jaxopt_rl as rl
from jaxopt_rl.reports.report import write_report, write_summary
from tests.reports.datasets import DIMS, cut_short, dataset, grid
from tests.reports.test_figures import legend

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")
# At episode 20, by agent and seed. With an optimal value of 1, the second has negative regret.
RETURNS = np.array([[1, 3, 2, 2], [21, 23, 24, 28], [9, 9, 9, 9]])[..., None] * [0.25, 1]


@pytest.fixture
def data():
    """An MDP, a simulator with an optimal value, and one without."""
    unknown, envs = RETURNS * np.nan, ["mdp", "rooms", "car"]
    regret = [RETURNS, [10, 20] - RETURNS, unknown]
    data = dataset(regret, envs=envs, episodes=[10, 20], **grid("a", scale=[1, 2, 3]))
    return data.assign(
        returns=(DIMS, [unknown, RETURNS, RETURNS]),
        optimal_value=("env", [1, 1, np.nan]),
        random_value=("env", [0, np.nan, np.nan]),
    ).assign_coords(sampled=("env", [False, True, True]))


@pytest.fixture
def car(data):
    return data.sel(env=["car"])[["returns"]]


def test_each_environment_is_ranked_by_its_own_score(data):
    table = rl.summary(data, worst=0.25)
    assert table["variable"].tolist() == ["regret"] * 6 + ["returns"] * 3
    assert table["mean"].tolist() == [2, 24, 9, 18, -4, 11, 2, 24, 9]
    assert table["difference"].tolist() == [0, 22, 7, 22, 0, 15, 22, 0, 15]
    assert table["worst_mean"].tolist() == [3, 28, 9, 19, -1, 11, 1, 21, 9]
    assert table.index[table["best"]].tolist() == [0, 4, 7] and not table["nan_seeds"].any()
    assert table["of_random"].notna().tolist() == [True] * 3 + [False] * 6
    assert rl.summary(data, "regret")["remark"].tolist() == [""] * 6 + ["no optimal value"] * 3


def test_tuning_takes_higher_returns_as_better(data, car):
    assert rl.best(data).agent_scale.values.ravel().tolist() == [1, 2, 2]
    assert rl.best(car).returns[..., -1].values.ravel().tolist() == [24, 28]
    assert rl.best(car, by="returns").agent_scale.item() == 2
    assert rl.best(car, maximize=False).agent_scale.item() == 1


def test_a_broken_run_is_told_by_its_score(data):
    data["steps"] = DIMS, np.ones(data.regret.shape)
    data.returns[2, 1, 0, 1] = np.nan
    for variable in None, "steps":
        assert rl.summary(data, variable)["nan_seeds"].tolist() == [0] * 7 + [1, 0]
    assert legend(rl.plot(data.sel(env="car")))[1] == "a:scale=2 [NaN in 1 seed]"
    with pytest.warns(UserWarning, match=r"in car: chosen without a:scale=2 \(NaN in 1 seed\)"):
        assert rl.best(data).agent_scale[2].item() == 3


def test_runs_without_any_value_keep_their_score(data):
    assert rl.summary(cut_short(data, 0))["variable"].tolist() == ["regret"] * 6 + ["returns"] * 3
    # A measure of this name must not hide that every run in an MDP broke.
    data.regret[0], data.returns[0] = np.nan, 1
    assert rl.summary(data)["remark"][0] == "NaN in 4 seeds"


def test_every_table_says_which_regret_is_sampled(data):
    printed, latex = write_summary(data, None), rl.to_latex(rl.summary(data))
    for text in printed, latex:
        assert re.findall(r"(\w+): 20 episodes, 4 seeds, regret from sampled", text) == ["rooms"]
    lines = printed.split("\n\n")[2].splitlines()
    header, worst = (re.split(" {2,}", line) for line in lines[1:3])
    assert (header[1], header[-1], worst[-1]) == ("mean returns", "below best", "22.0 ± 4.5")


@pytest.mark.parametrize(
    ("draw", "axis"),
    [
        (rl.plot, "yaxis"),
        (lambda data: rl.plot(data, x="scale"), "yaxis"),
        (rl.plot_distribution, "xaxis"),
        (lambda data: rl.plot_stopping(data, "regret"), "xaxis"),
    ],
)
def test_every_figure_says_which_regret_is_sampled(data, draw, axis):
    labels = [" ".join(getattr(x, axis).get_label_text().split()) for x in draw(data).axes]
    assert ["regret from sampled returns" in label for label in labels[:2]] == [False, True]


def test_each_panel_draws_its_own_score(data):
    figure = rl.plot(data, log=True)
    assert [panel.lines[1].get_ydata()[-1] for panel in figure.axes] == [24, -4, 24]
    assert [panel.get_yscale() for panel in figure.axes] == ["log", "symlog", "log"]
    assert figure.axes[2].get_ylabel() == "cumulative returns"
    assert legend(figure) == data.agent.values.tolist()
    assert len(rl.plot(data.assign_coords(env_size=("env", [1, 2, 3])), x="size").axes) == 3


def test_plot_regret_refuses_where_there_is_none(data, car):
    for lacking in data, car:
        with pytest.raises(ValueError, match=r"no regret in car,.*rl\.plot\(data\)"):
            rl.plot_regret(lacking)
    assert len(rl.plot_regret(data.sel(env=["mdp", "rooms"])).axes) == 2


def test_a_report_of_returns_never_says_regret(car, tmp_path, figures):
    printed = write_summary(car, tmp_path, tuned=True) + write_report(car, tmp_path)
    assert "highest mean returns" in printed
    assert {"returns", "returns_log", "returns_tuned"} <= figures.keys()
    assert pd.read_csv(tmp_path / "tuned.csv")["mean"].tolist() == [26]
    written = [path.name + path.read_text("utf-8") for path in tmp_path.glob("*.*")]
    assert "regret" not in "".join([printed.replace(str(tmp_path), ""), *written]).lower()


def test_a_mixed_report_shows_the_returns_beside_regret(data, tmp_path, figures):
    write_report(data, tmp_path)
    assert [panel.get_title() for panel in figures["measure_returns"].axes] == ["rooms", "car"]
    assert "measure_regret" not in figures
