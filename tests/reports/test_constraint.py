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
    assert table["mean"].tolist()[:3] == [-20, 6, 9] and table["difference"][1] == 26
    np.testing.assert_array_equal(table["violation"], [4, 0, 0, np.nan, np.nan, np.nan])
    margin = stats.t.ppf(0.975, 3) * stats.sem(VIOLATION[0])
    assert table["violation_margin"][0] == pytest.approx(margin)
    assert table["violating_seeds"].tolist()[:3] == [3, 0, 0]
    assert np.isnan(table["exponent"][0]) and table["exponent"][1] > 0
    assert "violation" not in rl.summary(data.sel(env="free"))


def test_every_table_says_that_the_best_violates(data):
    printed = write_summary(data, None)
    queue, free = map(cells, printed.split("\n\n")[:2])
    assert queue[1][:3] == ["agent", "mean regret", "mean violation"]
    assert queue[2][:4] == ["a:scale=1", "-20 ± 13", "4.0 ± 5.2", "-28.5"]
    assert queue[2][-1] == "best, but violates" and free[3][-1] == "best"
    assert "mean violation" not in free[1]
    latex = rl.to_latex(rl.summary(data))
    assert r"$-$20 $\pm$ 13 & 4.0 $\pm$ 5.2 & $-$28.5" in latex and "best, but violates" in latex
    caveat = "In queue: a:scale=1 has the lowest regret but violates the constraint; of those that "
    for said in " ".join(printed.split()), latex.replace("\n% ", " "):
        assert f"{caveat}never do, a:scale=2 has the lowest." in said
    assert "violates" not in write_summary(data.isel(agent=[1, 2]), None)


def test_a_cell_that_did_not_run_or_broke_does_not_pass_for_safe(data):
    data = cut_short(data.isel(env=[0]), [[3], [0], [3]])
    data.regret[0, 2, 0] = np.nan
    printed = write_summary(data, None)
    assert [row[2] for row in cells(printed)[2:5]] == ["4.0 ± 5.2", "-", "NaN"]
    assert "never do" not in " ".join(printed.split())


def test_best_warns_of_a_winner_that_violates(data):
    tuned, (warning, *others) = best_with_notices(data)
    assert tuned.agent_scale.values.ravel().tolist() == [1, 2]
    assert warning == (
        "a in queue: the winner, a:scale=1, violates the constraint in 3 of 4 seeds (mean "
        "violation 4.00). The best that never does is a:scale=2."
    )
    assert "violates" not in " ".join(others + best_with_notices(data, by="violation")[1])
    everyone = data.assign(violation=data.violation + 1).sel(env="queue")
    assert "No other value stays within it" in best_with_notices(everyone)[1][0]
    assert "it violates the constraint" in best_with_notices(data.isel(agent=[0]))[1][0]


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
    assert not notes(queue) and "[" not in "".join(legend(figure))


def test_a_band_below_zero_is_not_cut_off(data):
    data = data.assign(regret=data.regret + 29)
    panel = rl.plot(data, band="quantiles", log=True).axes[0]
    assert panel.get_yscale() == "log"
    data.regret[0, 0, 0] = -20
    panel = rl.plot(data, band="quantiles", log=True).axes[0]
    assert panel.get_ylim()[0] < band_at(panel, 0, 3)[0] < 0


def test_an_empty_panel_says_that_it_has_no_constraint(data):
    figure = rl.plot(data, "violation")
    assert list(map(notes, figure.axes)) == ["", "no constraint"]
    assert legend(figure)[0] == "a:scale=1 [no constraint in 1 of 2 panels]"


def test_distributions_and_accuracies_reach_below_zero(data):
    assert rl.plot_distribution(data).axes[0].get_xlim()[0] < -30
    assert rl.plot_stopping(data, "regret").axes[0].lines[1].get_xdata().min() == -20


def test_the_report_draws_them_side_by_side(data, tmp_path, figures):
    printed = " ".join(write_report(data, tmp_path).split())
    left, right = figures["regret_and_violation"].axes
    assert (left.get_ylabel(), right.get_ylabel()) == ("cumulative regret", "violation")
    assert left.lines[0].get_ydata().tolist() == [-5, -10, -20]
    assert right.lines[0].get_ydata().tolist() == [1, 2, 4]
    assert figures["regret_and_violation_tuned"].axes[1].lines[0].get_ydata()[-1] == 2
    assert figures["by_agent_scale_violation"].axes[0].lines[0].get_ydata().tolist() == [4, 0, 0]
    assert [panel.get_title() for panel in figures["measure_violation"].axes] == ["queue"]
    assert "the winner, a:scale=1, violates" in printed
    assert pd.read_csv(tmp_path / "tuned.csv")[["mean", "violation"]].values[0].tolist() == [-15, 2]
    write_report(data.sel(env="free"), tmp_path)
    assert not list(tmp_path.glob("regret_and_violation*"))
