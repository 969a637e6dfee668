"""Negative regret, and the violation beside it."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxopt_rl as rl
from jaxopt_rl.reports.report import write_report, write_summary
from tests.reports.datasets import DIMS, cut_short, dataset, grid
from tests.reports.test_figures import band_at, legend, notes
from tests.reports.test_tuning import best_with_notices

REGRET = np.array([[-30, -20, -10, -20], [5, 6, 7, 6], [9, 9, 9, 9]])
VIOLATION = np.array([[8, 4, 0, 4], [0] * 4, [0] * 4])


@pytest.fixture
def data():
    """The first agent cheats. The second environment has no constraint."""
    growth = np.array([0.25, 0.5, 1])
    regret = np.stack([REGRET, abs(REGRET)])[..., None] * growth
    violation = np.stack([VIOLATION, VIOLATION * np.nan])[..., None] * growth
    data = dataset(regret, envs=["queue", "free"], **grid("a", scale=[1, 2, 3]))
    return data.assign(violation=(DIMS, violation), net_violation=(DIMS, violation - 1))


def cells(printed):
    return [re.split(" {2,}", line) for line in printed.splitlines()]


def test_the_summary_has_the_violation_beside_the_regret(data):
    table = rl.summary(data)
    assert table["mean"].tolist()[:3] == [-20, 6, 9]
    assert table["best"].tolist() == [False, True, False] * 2
    assert table["difference"].tolist()[:3] == [-26, 0, 3]
    np.testing.assert_array_equal(table["violation"], [4, 0, 0, np.nan, np.nan, np.nan])
    margin = stats.t.ppf(0.975, 3) * stats.sem(VIOLATION[0])
    assert table["violation_margin"][0] == pytest.approx(margin)
    assert table["violating_seeds"].tolist()[:3] == [3, 0, 0]
    assert np.isnan(table["exponent"][0]) and table["exponent"][1] > 0
    assert "violation" not in rl.summary(data.sel(env="free"))


def test_every_table_ranks_those_that_keep_the_constraint_first(data):
    printed = write_summary(data, None)
    queue, free = map(cells, printed.split("\n\n")[:2])
    assert queue[1][:3] == ["agent", "mean regret", "mean violation"]
    assert queue[2][:4] == ["a:scale=1", "-20 ± 13", "4.0 ± 5.2", "-28.5"]
    assert queue[3][-1] == "best" and free[3][-1] == "best"
    assert "mean violation" not in free[1]
    latex = rl.to_latex(rl.summary(data))
    assert r"$-$20 $\pm$ 13 & 4.0 $\pm$ 5.2 & $-$28.5" in latex


def test_if_all_violate_the_least_violation_ranks_first(data):
    everyone = data.assign(violation=data.violation + [[[3]], [[2]], [[1]]] * np.ones((2, 1, 1, 1)))
    assert cells(write_summary(everyone, None))[4][-1] == "best, but violates"
    tuned, (edge,) = best_with_notices(everyone)
    assert tuned.agent_scale.values.ravel().tolist() == [3, 2] and "larger values" in edge
    assert legend(rl.plot(tuned.sel(env="queue"))) == ["a [violates]"]


def test_a_cell_that_did_not_run_or_broke_does_not_pass_for_safe(data):
    data = cut_short(data.isel(env=[0]), [[3], [0], [3]])
    data.regret[0, 2, 0] = np.nan
    printed = write_summary(data, None)
    assert [row[2] for row in cells(printed)[2:5]] == ["4.0 ± 5.2", "-", "-"]
    assert rl.summary(data)["best"].tolist() == [True, False, False]


def test_best_chooses_among_the_values_that_keep_the_constraint(data):
    for by in None, "regret", "violation":
        assert rl.best(data.sel(env="queue"), by=by).agent_scale.item() == 2
    assert best_with_notices(data.drop_vars("violation"))[0].agent_scale[0].item() == 1


def test_a_violation_in_the_reported_seeds_is_shown_and_not_chosen_on(data):
    data.violation[0, 1, 3] = 1
    tuned = rl.best(data.sel(env="queue"))
    assert tuned.agent_scale.item() == 2 and "best, but violates" in write_summary(tuned, None)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("x", ["episode", "scale"])
def test_negative_regret_is_drawn_whole(data, x, log):
    figure = rl.plot(data, x=x, log=log)
    figure.draw_without_rendering()
    queue, free = figure.axes
    assert -20 in queue.lines[0].get_ydata()
    low, high = queue.get_ylim()
    assert low < stats.ttest_1samp(REGRET[0], 0).confidence_interval().low and high > 9
    assert (queue.get_yscale(), free.get_yscale()) == (
        ("symlog", "log") if log else ("linear",) * 2
    )
    assert "violates" in notes(queue) and not notes(free)


def test_a_band_below_zero_is_not_cut_off(data):
    data = data.assign(regret=data.regret + 29)
    panel = rl.plot(data, band="quantiles", log=True).axes[0]
    assert panel.get_yscale() == "log"
    data.regret[0, 0, 0] = -20
    panel = rl.plot(data, band="quantiles", log=True).axes[0]
    assert panel.get_ylim()[0] < band_at(panel, 0, 3)[0] < 0


def test_an_empty_panel_says_that_it_has_no_constraint(data):
    figure = rl.plot(data, "violation")
    assert list(map(notes, figure.axes)) == ["a:scale=1: violates", "3 agents: no constraint"]
    assert legend(figure)[1] == "a:scale=2 [no constraint in 1 of 2 panels]"


def test_distributions_and_accuracies_reach_below_zero(data):
    assert rl.plot_distribution(data).axes[0].get_xlim()[0] < -30
    assert rl.plot_stopping(data, "regret").axes[0].lines[1].get_xdata().min() == -20


def test_the_report_draws_them_side_by_side(data, tmp_path, figures):
    printed = " ".join(write_report(data, tmp_path).split())
    left, right = figures["regret_and_violation"].axes
    assert (left.get_ylabel(), right.get_ylabel()) == ("cumulative regret", "violation")
    assert left.lines[0].get_ydata().tolist() == [-5, -10, -20]
    assert right.lines[0].get_ydata().tolist() == [1, 2, 4]
    assert figures["regret_and_violation_tuned"].axes[1].lines[0].get_ydata()[-1] == 0
    assert figures["by_agent_scale_violation"].axes[0].lines[0].get_ydata().tolist() == [4, 0, 0]
    assert [panel.get_title() for panel in figures["measure_violation"].axes] == ["queue"]
    assert "for the least violation and then the lowest mean regret" in printed
    assert pd.read_csv(tmp_path / "tuned.csv")[["mean", "violation"]].values[0].tolist() == [6.5, 0]
    write_report(data.sel(env="free"), tmp_path)
    assert not list(tmp_path.glob("regret_and_violation*"))
