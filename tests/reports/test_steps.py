"""In a continuing MDP, the axis `episode` counts steps."""

import pandas as pd
import pytest

import jaxopt_rl as rl
from jaxopt_rl.reports.report import write_report, write_summary
from tests.reports.datasets import cut_short, grid, noisy
from tests.reports.test_figures import notes
from tests.reports.test_tuning import best_with_notices


@pytest.fixture
def data():
    data = noisy(2, 2, 4, 3, envs=["reset", "endless"], **grid("a", scale=[1, 2]))
    return data.assign_coords(time_unit=("env", ["episode", "step"]))


@pytest.mark.parametrize(
    ("draw", "axis", "label"),
    [
        (rl.plot, "xaxis", "{}"),
        (lambda data: rl.plot(data, x="scale"), "yaxis", "regret at {} 3"),
        (rl.plot_distribution, "xaxis", "regret at {} 3"),
        (lambda data: rl.plot_stopping(data, "regret"), "yaxis", "{}s"),
    ],
)
def test_each_panel_names_its_unit(data, draw, axis, label):
    def labels(selection):
        return [getattr(panel, axis).get_label_text() for panel in draw(selection).axes]

    assert labels(data) == [label.format("episode"), label.format("step")]
    assert labels(data.sel(env="endless")) == [label.format("step")]


def test_episodes_and_steps_never_share_a_panel(data):
    data = data.assign_coords(env_name=("env", ["river"] * 2), env_size=("env", [4, 6]))
    labels = [panel.get_ylabel() for panel in rl.plot(data, x="size").axes]
    assert labels == ["regret at episode 3", "regret at step 3"]


def test_each_table_names_its_unit(data):
    joined = pd.concat([rl.summary(data.sel(env="endless")), rl.summary(noisy(1, 2, 4, 3))])
    assert "endless: 3 steps" in rl.to_latex(joined) and "env0: 3 episodes" in rl.to_latex(joined)
    data = cut_short(data, [[3], [2]])
    printed, warnings = write_summary(data, None), best_with_notices(data)[1]
    for unit, panel in zip(["episode", "step"], rl.plot(data).axes, strict=True):
        assert f"not run past {unit} 2" in printed and f"past {unit} 2" in notes(panel)
        assert any(f"past {unit} 2" in warning for warning in warnings)


def test_the_report_of_a_continuing_mdp_never_says_episode(data, tmp_path, figures):
    data = data.assign(error=data.regret).sel(env="endless")
    printed = write_report(data, tmp_path, variables=["error"], below=[1])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "4 seeds, 3 steps" in page and "gain 1.00 a step" in page
    tables = [path.read_text(encoding="utf-8") for path in tmp_path.glob("*.tex")]
    drawn = [x.get_text() for f in figures.values() for x in f.findobj(type(f.texts[0]))]
    assert "episode" not in " ".join([printed, page, *tables, *drawn]).lower()
