import re

import numpy as np
import pandas as pd
import pytest

import jaxopt_rl as rl
from jaxopt_rl.reports.report import write_report, write_summary
from tests.reports.datasets import DIMS, cut_short, dataset, finals, grid, with_array, with_finals
from tests.reports.test_figures import band_at, legend, notes
from tests.reports.test_report import Page, names

INF, NAN = np.inf, np.nan


def errors(*agents):
    """One environment, from each agent's [seed, record] at episodes 10, 20, 40 and 80."""
    values = np.array([agents], np.float32)
    data = dataset(np.ones_like(values), episodes=[10, 20, 40, 80])
    return data.assign(error=(DIMS, values))


def test_times_worked_by_hand():
    data = errors([[4, 2, 1, 0.1], [1, 3, 3, 3], [INF, 1e30, 5, 2], [NAN, 9, 9, 9]])
    times = rl.stopping_times(data, "error", [2, 0.1, 1])
    assert times.dims == ("env", "agent", "seed", "below")
    assert times.below.values.tolist() == [2, 0.1, 1]
    assert times[0, 0].values.tolist() == [[20, 80, 40], [10, INF, 10], [80, INF, INF], [INF] * 3]
    assert times.status[0, 0, 1].values.tolist() == ["stopped", "never", "stopped"]
    assert (times.mean("seed") == INF).all()


def test_a_selection_keeps_its_shape_and_settings():
    data = errors([[4, 2, 1, 0]] * 2).assign_coords(agent_scale=("agent", [0.5]))
    times = rl.stopping_times(data.sel(env="env0", episode=[80, 10, 40]), "error", 2)
    assert times.dims == ("agent", "seed") and times.values.tolist() == [[40, 40]]
    assert (times.env.item(), times.below.item(), times.agent_scale.item()) == ("env0", 2, 0.5)


def test_what_is_not_known_never_passes_for_never():
    falling = [[4, 2, 1, 1]] * 4
    data = cut_short(errors(falling, [[NAN] * 4] * 4), [[[80, 80, 20, 0], [80] * 4]])
    data.regret[0, 0, 1, 2:] = NAN  # Its error of 1 comes after it broke.
    causes = "1 run broken, 1 run not run, 1 run unfinished, 4 runs undefined"
    with pytest.warns(UserWarning, match=causes):
        times = rl.stopping_times(data, "error", [2, 1, 0])[0]
    expected = [[20, 40, INF], [20, NAN, NAN], [20, NAN, NAN], [NAN] * 3]
    np.testing.assert_array_equal(times, [expected, np.full((4, 3), NAN)])
    assert times.status[0, :, 2].values.tolist() == ["never", "broken", "unfinished", "not run"]
    assert (times.status[1] == "undefined").all()


@pytest.mark.parametrize(
    ("variable", "below", "cause"),
    [
        ("eror", 1, "Did you mean 'error'"),
        ("gain", 1, "taken once"),
        ("values", 1, "extra dimension"),
        *(("error", x, "below must be") for x in (NAN, [], "1", None, [[1]], [1, [2]], [1, INF])),
    ],
)
def test_refusals(variable, below, cause):
    with pytest.raises(ValueError, match=cause):
        rl.stopping_times(with_array(with_finals(errors([[1, 1, 1, 1]]))), variable, below)


# It reaches 3 at episodes 10, 20, 20; then 2 at 20, 40 and never; and 1 at 40, never and never.
SLOW = [[3, 2, 1, 1], [4, 3, 2, 2], [4, 3, 3, 3]]


def test_the_figure_counts_the_runs_that_never_stop():
    figure = rl.plot_stopping(errors(SLOW, [[9] * 4] * 3), "error", [1, 3, 2])
    (panel,) = figure.axes
    lines, counts = panel.lines[1:], panel.child_axes[0].lines
    np.testing.assert_array_equal(lines[0].get_xydata(), [[3, 20], [2, 40], [1, NAN]])
    assert [line.get_ydata().tolist() for line in counts] == [[0, 1, 2], [3, 3, 3]]
    assert band_at(panel, 0, 3) == (10, 20) and band_at(panel, 0, 2)[1] > 80
    assert legend(figure) == ["agent0", "agent1 [never stops]"]


def test_the_figure_says_what_is_not_known():
    played = [[[80, 80, 80], [20, 80, 80], [20, 20, 0], [80] * 3]]
    data = cut_short(errors(SLOW, SLOW, SLOW, [[NAN] * 4] * 3), played)
    data.regret[0, 0, 1, 2:] = NAN
    figure = rl.plot_stopping(data, "error", [3, 2])
    remarks = ["NaN in 1 seed", "2 of 3 seeds", "not run past episode 20", "undefined"]
    assert legend(figure) == [f"agent{i} [{x}]" for i, x in enumerate(remarks)]
    medians = [line.get_ydata() for line in figure.axes[0].lines[1:]]
    np.testing.assert_array_equal(medians, [[20, NAN], [20, 40], [NAN] * 2, [NAN] * 2])


def test_one_vast_bound_does_not_set_the_accuracies():
    data = errors([[8, 4, 2, 0.5]], [[1e30, 1e20, 1e10, 1e5]])
    assert rl.plot_stopping(data, "error").axes[0].lines[1].get_xdata()[[0, -1]].tolist() == [
        8,
        0.5,
    ]


@pytest.mark.parametrize("value", [0, 1, NAN, INF])
def test_a_constant_can_be_drawn(value):
    rl.plot_stopping(errors([[value] * 4]), "error").draw_without_rendering()


@pytest.fixture
def recommending():
    """One agent has a bound, one only recommends, and one does neither."""
    data = errors(SLOW, SLOW, [[NAN] * 4] * 3).rename(error="simple_regret")
    bound = data.simple_regret.where(data.agent == "agent0")
    return data.assign(error_bound=bound, falls=7 * data.regret, widths=data.regret)


def test_the_terminal_says_who_does_not_recommend(recommending):
    printed = write_summary(recommending, None)
    assert [re.split(" {2,}", line) for line in printed.split("\n\n")[2].splitlines()[1:]] == [
        ["agent", "mean simple regret", "mean error bound", "mean falls"],
        ["agent0", "2.0 ± 2.5", "2.0 ± 2.5", "7.00 ± 0"],
        ["agent1", "2.0 ± 2.5", "gives no bound", "7.00 ± 0"],
        ["agent2", "does not recommend", "gives no bound", "7.00 ± 0"],
    ]
    assert "widths" not in printed


def test_the_report_times_the_bound(recommending, tmp_path, figures):
    write_report(recommending, tmp_path, below=[3, 2, 1])
    texts = Page((tmp_path / "report.html").read_text(encoding="utf-8")).texts
    assert {"Recommendations", "20", "40 (1 of 3)", "never (2 of 3)"} <= set(texts)
    assert not any("NaN in 3" in words for words in texts)
    table = pd.read_csv(tmp_path / "stopping_error_bound.csv")[:3]
    assert table[["median", "never"]].values.tolist() == [[20, 0], [40, 1], [INF, 2]]
    assert legend(figures["measure_simple_regret"])[2] == "agent2 [does not recommend]"
    assert notes(figures["distribution_simple_regret"].axes[0]) == "does not recommend"
    assert "distribution_falls" in figures and "distribution_widths" not in figures
    write_report(recommending, tmp_path, variables=["simple_regret"], below=[2])
    assert {x for x in names(tmp_path) if x.startswith(("stopping", "distribution_"))} == {
        *(f"stopping_simple_regret.{suffix}" for suffix in ("png", "csv", "tex")),
        "distribution_simple_regret.png",
    }


def test_the_table_counts_only_runs_that_reached_the_last_record(recommending, tmp_path, figures):
    write_report(cut_short(recommending, [20, 80, 80]), tmp_path, below=[3])
    assert "agent0 & 20 (0 of 2)" in (tmp_path / "stopping_error_bound.tex").read_text("utf-8")


def test_without_any_bound_there_is_nothing_to_time(recommending, tmp_path, figures):
    write_report(recommending.isel(agent=[1, 2]), tmp_path)
    assert not [name for name in figures if "error_bound" in name]
    with pytest.raises(ValueError, match="Name one with --variable"):
        write_report(recommending[["regret", "falls"]], tmp_path, below=[1])


def test_best_by_simple_regret_passes_over_an_agent_that_does_not_recommend():
    options = grid("a", scale=[1, 2, 3])
    data = finals(
        [[[1, 1], [2, 2], [3, 3], [4, 4]]],
        agents=[*options["agents"], "b"],
        agent_name=[*"aaab"],
        agent_scale=[1, 2, 3, 1],
    )
    data["simple_regret"] = data.regret * 0 + np.array([5, 4, 6, NAN])[:, None, None]
    assert rl.best(data, by="simple_regret").agent_scale.values.tolist() == [[2, 1]]
