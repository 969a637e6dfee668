"""What tables and the page say of pooling, outdated cells and releases."""

import json

import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.reports.caveats import caveats
from jaxopt_rl.reports.releases import releases
from jaxopt_rl.reports.report import write_report, write_summary
from tests.reports.datasets import cut_short, finals, grid, noisy

CELLS = ("env", "agent")


def mixed():
    data = noisy(3, 4, 2, 2, agents=["u:scale=1", "u:scale=2", "<q>", "mine"])
    pooled = [["true", "true", "false", ""]] * 2 + [["false", "false", "false", ""]]
    outdated = np.arange(12).reshape(3, 4) == 9
    return data.assign_coords(pooled=(CELLS, pooled), outdated=(CELLS, outdated))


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
        assert "In env2: the runs of u:scale=2 are of an earlier version" in said
        assert "--refresh" in said


def test_the_columns_of_a_summary_are_only_added_to():
    old, new = rl.summary(mixed().drop_vars(["pooled", "outdated"])), rl.summary(mixed())
    assert new.iloc[:, :-2].equals(old)
    assert new["pooled"].tolist()[:4] == ["true", "true", "false", ""]


def test_only_what_is_compared_is_remarked_on():
    data = mixed().sel(env="env0")
    assert len(caveats(rl.summary(data))) == 1
    assert not caveats(rl.summary(data.isel(agent=[0, 1, 3])))
    assert not caveats(rl.summary(data.isel(agent=0)))
    assert not caveats(rl.summary(cut_short(mixed().isel(env=[0]), [[2], [2], [0], [2]])))
    table = rl.summary(data)[["agent", "mean", "pooled"]]
    assert "In this table: u pooled" in rl.to_latex(table)


def test_a_measure_named_pooled_is_a_measure():
    data = finals([[[1, 1], [0, 0]]])
    table = rl.summary(data.assign(pooled=data.regret), "pooled")
    assert table["mean"].tolist() == [1, 0] and "pooled" not in table


@pytest.mark.filterwarnings("ignore:.*edge of the grid")
def test_the_remarks_follow_the_choice():
    data = finals([[[2, 2], [1, 1]]], **grid("a", scale=[1, 2]))
    data = data.assign_coords(pooled=(CELLS, [["true", "false"]]))
    assert rl.summary(rl.best(data))["pooled"].tolist() == ["false"]
    with pytest.warns(UserWarning, match="outdated runs of a:scale=1"):
        tuned = rl.best(data.assign_coords(outdated=(CELLS, [[True, False]])))
    assert not caveats(rl.summary(tuned))


def test_the_page_says_which_release_computed_which_cells(tmp_path, figures):
    def source(release, *seeds):
        return {"device": "cpu", "versions": f"jaxopt_rl {release}, jax 1", "seeds": list(seeds)}

    data = noisy(1, 3, 4, 1)
    assert not releases(data)
    sources = [
        [source("0.1.0", [0, 4])],
        [source("0.1.0", [0, 2], [3, 4]), source("0.2.0", [2, 3])],
        [source("0.2.0", [0, 2]), source("0.2.0", [2, 4])],
    ]
    cells = [
        {"env": "env0", "agent": f"agent{i}", "computed_with": x} for i, x in enumerate(sources)
    ]
    data.attrs["settings"] = json.dumps(json.loads(data.attrs["settings"]) | {"cells": cells})
    assert releases(data) == {
        "jaxopt_rl 0.1.0 in env0": "agent0; agent1 (seeds 0-1, 3)",
        "jaxopt_rl 0.2.0 in env0": "agent1 (seeds 2); agent2",
    }
    assert not releases(data.isel(agent=[0, 1], seed=[0, 1]))
    write_report(data, tmp_path)
    assert "<td>agent1 (seeds 2); agent2</td>" in (tmp_path / "report.html").read_text("utf-8")
