"""Runs that never ran or stopped early, in every table and figure."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import jaxopt_rl as rl
from jaxopt_rl.reports.report import write_report, write_summary
from tests.reports.datasets import (
    cut_short,
    finals,
    grid,
    noisy,
    with_array,
    with_diagnostics,
    with_finals,
)


def rows(data):
    lines = write_summary(data, None).split("\n\n")[0].splitlines()
    return [re.split(" {2,}", line) for line in lines]


def legend(figure):
    return [label.get_text() for label in figure.legends[0].get_texts()]


def notes(panel):
    return [note.get_text() for note in panel.texts]


def best(data, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        return rl.best(data, **options), " ".join(str(x.message) for x in caught)


@pytest.mark.parametrize("seed", range(4))
def test_each_row_is_over_the_seeds_that_ran_that_far(seed):
    whole = with_diagnostics(noisy(2, 3, 12, 4))
    played = np.random.default_rng(seed).choice([0, 2, 4, 4, 4, 4], (2, 3, 12))
    data = cut_short(whole, played)
    for episode, selection in (4, data), (2, data.sel(episode=2)), (3, data.sel(episode=[3, 1])):
        table = rl.summary(selection)
        values, ran = whole.regret.values[..., episode - 1].astype(float), played >= episode
        for env, agent in np.ndindex(2, 3):
            row, own = table.iloc[3 * env + agent], values[env, agent, ran[env, agent]]
            leader = np.argmin(
                [x[seeds].mean() for x, seeds in zip(values[env], ran[env], strict=True)]
            )
            both = ran[env, agent] & ran[env, leader]
            gaps = (values[env, agent] - values[env, leader])[both]
            for name, x in ("mean", own), ("difference", gaps):
                margin = stats.t.ppf(0.975, len(x) - 1) * stats.sem(x)
                assert (row[name], row[f"{name}_margin"]) == pytest.approx((x.mean(), margin))
            counts = row[["seeds", "missing_seeds", "paired_seeds", "nan_seeds"]].tolist()
            assert counts == [len(own), 12 - len(own), len(gaps), 0]
            assert row["best"] == (agent == leader)
            assert row["median"] == pytest.approx(np.median(own))
            assert agent == 2 or row["bound"] == pytest.approx(3 * own.mean() - 1)
    one = rl.summary(data.sel(env="env1", agent="agent1")).iloc[0]
    alone = rl.summary(whole.isel(env=1, agent=1, seed=played[1, 1] == 4)).iloc[0]
    pd.testing.assert_series_equal(one[alone.index], alone)


def test_the_table_worked_by_hand(tmp_path):
    values = [[[11, 22, 33, 44], [10, 20, 30, 0], [0] * 4, [0] * 4, [0, 0, 0, 50]]]
    data = finals(values, agents=["all", "some", "never", "slow", "last"], episodes=[2000])
    data = cut_short(
        data, [[2000] * 4, [2000] * 3 + [7], [0] * 4, [0, 0, 9, 1500], [0, 0, 0, 2000]]
    )
    title, _, *body = rows(data)
    assert title == ["env0: 2,000 episodes, up to 4 seeds"]
    assert [[*row[:3], row[-1]] for row in body] == [
        ["all", "4", "28 ± 23", "2.0 ± 2.5 (3 seeds)"],
        ["some", "3", "20 ± 25", "best"],
        ["never", "0", "not run", "-"],
        ["slow", "0", "not run past episode 1,500", "-"],
        ["last", "1", "50.0", "no shared seed"],
    ]
    source = rl.to_latex(rl.summary(data))
    assert "never & 0 & not run & " in source and source.count("toprule") == 1
    write_summary(data, tmp_path)
    assert "NaN" not in source + (tmp_path / "summary.csv").read_text()
    joined = pd.concat([rl.summary(data), rl.summary(finals([[[1, 2]]], envs=["other"]))])
    assert "other: 1 episode, 2 seeds" in rl.to_latex(joined)


def test_a_run_that_broke_before_it_stopped_is_still_broken():
    data = cut_short(with_array(noisy(1, 2, 3, 4)), [[4, 4, 2], [4, 4, 2]])
    data.regret[0, 0, 2, 1:] = np.nan
    for variable in "regret", "values":
        table = rl.summary(data, variable).groupby("agent").first()
        assert table[["seeds", "nan_seeds"]].values.tolist() == [[3, 1], [2, 0]]
    assert legend(rl.plot(data)) == ["agent0 [NaN in 1 seed]", "agent1 [2 of 3 seeds]"]


def test_each_point_of_a_curve_is_over_the_seeds_that_reached_it():
    whole = with_array(with_diagnostics(noisy(1, 4, 4, 3)))
    data = cut_short(whole, [[3, 3, 3, 1], [0] * 4, [2] * 4, [3, 3, 0, 0]])
    figure = rl.plot(data)
    (panel,), runs = figure.axes, whole.regret.values[0]
    expected = [runs[0, :, 0].mean(), *runs[0, :3, 1:].mean(0)]
    np.testing.assert_allclose(panel.lines[0].get_ydata(), expected, 1e-6)
    x, y = panel.collections[0].get_paths()[0].vertices.T
    interval = stats.ttest_1samp(runs[0, :3, -1], 0).confidence_interval()
    np.testing.assert_allclose([y[x == 3].min(), y[x == 3].max()], interval, 1e-5)
    assert np.isnan(panel.lines[1].get_ydata()).all()
    np.testing.assert_allclose(panel.lines[2].get_ydata(), [*runs[2, :, :2].mean(0), np.nan], 1e-6)
    remarks = ["3 of 4 seeds", "not run", "not run past episode 2", "2 of 4 seeds"]
    assert legend(figure) == [f"agent{i} [{x}]" for i, x in enumerate(remarks)]
    assert "up to 4 seeds" in figure.get_suptitle()
    for other in figure, rl.plot(data, "values"), rl.plot_regret(data, bound=True, log=True):
        assert "NaN" not in " ".join(legend(other) + notes(other.axes[0]))


def test_figures_of_the_last_record_say_what_did_not_run():
    data = finals([[[1, 3, 9], [5, 7, 9], [2, 2, 2]]] * 2, **grid("a", scale=[1, 2, 3]))
    data = cut_short(data, [[[1, 1, 0], [1, 1, 1], [0, 0, 0]], [[1] * 3] * 3])
    figure = rl.plot(data, x="scale")
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), [2, 7, np.nan])
    assert notes(figure.axes[0]) == ["a: 2 of 3 seeds at 1 point\na: not run at 1 point"]
    assert legend(figure) == ["a [see the panels]"] and not notes(figure.axes[1])
    assert notes(rl.plot_distribution(data).axes[0]) == ["2 of 3 seeds", "not run"]
    figure = rl.plot(data, labels={"a:scale=1": "$A$"})
    assert legend(figure)[2] == "a:scale=3 [not run in 1 of 2 panels]"
    assert notes(figure.axes[0]) == ["$A$: 2 of 3 seeds\na:scale=3: not run"]


def test_what_did_not_run_is_never_chosen():
    means = np.array([1, 3, 2])[None, :, None] * np.ones((2, 3, 4))
    data = finals(means, **grid("a", scale=[1, 2, 3]), episodes=[10])
    data = cut_short(data, np.array([[0, 10, 10], [5, 0, 0]])[..., None])
    tuned, said = best(data)
    assert tuned.seed.values.tolist() == [2, 3]
    np.testing.assert_array_equal(tuned.agent_scale.values.ravel(), [3, np.nan])
    assert tuned.episodes_played.values.ravel().tolist() == [10, 10, 0, 0]
    assert "in env0: chosen without a:scale=1 (not run)" in said and "NaN" not in said
    assert "in env1: nothing could be chosen from a:scale=1 (not run past episode 5)" in said
    assert rows(tuned.sel(env="env1"))[2] == ["a", "not run"]
    xr.testing.assert_identical(best(data.sel(env="env1"))[0], tuned.sel(env="env1"))


def test_values_are_compared_on_shared_seeds_and_reported_on_others():
    # Over its own seeds the first value is worse, as it alone ran the hard ones. The third looks
    # best, but has no seed to be chosen on.
    values = [[[7, 1, 8, 1, 90, 90, 90, 90], [0, 2, 0, 2] + [0] * 4, [0] * 8]]
    played = [[1] * 8, [1] * 4 + [0] * 4, [1] + [0] * 7]
    tuned, said = best(cut_short(finals(values, **grid("a", scale=[1, 2, 3])), played))
    assert tuned.agent_scale.item() == 1 and "without a:scale=3 (1 of 8 seeds)" in said
    assert tuned.regret.squeeze().to_series().to_dict() == {0: 7, 2: 8, 4: 90, 6: 90}


def test_a_value_with_one_seed_is_not_passed_off_as_tuned():
    data = finals([[[1, 1], [2, 2]]], **grid("a", bonus=["x", "y"]))
    tuned, _ = best(cut_short(data, [1, 0]), over="bonus")
    assert tuned.agent_bonus.item() == "" and np.isnan(tuned.regret.item())


def test_a_measure_that_a_cell_lacks_did_not_break():
    data = noisy(1, 3, 4, 2, **grid("a", scale=[1, 2, 3]))
    data["cost"] = (0 * data.regret + data.agent_scale).where(data.agent_scale > 1)
    tuned, said = best(data, by="cost")
    assert tuned.agent_scale.item() == 2
    assert "without a:scale=1 (undefined)" in said and "NaN" not in said
    figure = rl.plot(data, "cost", x="scale")
    assert legend(figure) == ["a [undefined at 1 point]"]


@pytest.mark.parametrize("played", [0, [[3, 3, 3, 3], [3, 3, 2, 0], [0, 0, 0, 0]]])
def test_the_report_never_says_nan_of_what_did_not_run(tmp_path, figures, played):
    data = with_finals(with_diagnostics(noisy(1, 3, 4, 3, **grid("a", scale=[1, 2, 30]))))
    printed = write_report(cut_short(data, played), tmp_path, variables=["gain", "widths"])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    drawn = [x for figure in figures.values() for x in notes(figure.axes[0])]
    assert "not run" in printed and "<td>not run</td>" in page
    assert "NaN" not in printed + page.replace("means NaN", "") + " ".join(drawn)
