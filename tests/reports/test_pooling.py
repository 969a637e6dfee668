"""What tables and the page say when only some agents pooled stages."""

import pytest

import jaxopt_rl as rl
from jaxopt_rl.reports.report import write_report, write_summary
from tests.reports.datasets import cut_short, finals, grid, noisy

CELLS = ("env", "agent")


def mixed():
    data = noisy(3, 4, 2, 2, agents=["u:scale=1", "u:scale=2", "<q>", "mine"])
    pooled = [["true", "true", "false", ""]] * 2 + [["false", "false", "false", ""]]
    return data.assign_coords(pooled=(CELLS, pooled))


def test_every_table_names_the_agents_of_each_kind(tmp_path, figures):
    data = mixed()
    write_report(data, tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<q>" not in page
    latex = rl.to_latex(rl.summary(data)).replace("\n% ", " ")
    for said in (
        " ".join(write_summary(data, None).split()),
        latex,
        page.replace("&lt;q&gt;", "<q>"),
    ):
        assert "In env0, env1: u pooled stages; <q> did not. pooled=False compares like" in said


def test_only_what_is_compared_is_remarked_on():
    data = mixed().sel(env="env0")
    assert "pooled stages" in rl.to_latex(rl.summary(data))
    unrun = cut_short(mixed().isel(env=[0]), [[2], [2], [0], [2]])
    for alike in data.isel(agent=[0, 1, 3]), data.isel(agent=0), unrun:
        assert "pooled" not in rl.to_latex(rl.summary(alike))
    table = rl.summary(data)[["agent", "mean", "pooled"]]
    assert "In this table: u pooled" in rl.to_latex(table)


@pytest.mark.filterwarnings("ignore:.*edge of the grid")
def test_the_remarks_follow_the_choice():
    data = finals([[[2, 2], [1, 1]]], **grid("a", scale=[1, 2]))
    data = data.assign_coords(pooled=(CELLS, [["true", "false"]]))
    assert rl.summary(rl.best(data))["pooled"].tolist() == ["false"]
