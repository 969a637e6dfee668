"""Regret as a share of uniform play's, and agents that were not tuned."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from jaxopt_rl.reports.families import SCALE_FREE
from jaxopt_rl.reports.report import write_report, write_summary
from tests.reports.datasets import cut_short, dataset, finals, grid, noisy
from tests.reports.test_figures import legend, notes
from tests.reports.test_report import Page

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")


def test_of_random_worked_by_hand_in_every_table(tmp_path, figures):
    # Uniform play loses 1 - 0.6 in each of 100 episodes.
    data = finals([[[9, 11], [49, 51]]], episodes=[100]).assign(random_value=("env", [0.6]))
    assert rl.summary(data)["of_random"].tolist() == pytest.approx([0.25, 1.25])
    for printed in write_summary(data, None), write_report(data, tmp_path):
        header, row = (re.split(" {2,}", line) for line in printed.splitlines()[1:3])
        assert row[header.index("of random")] == "0.250"
    assert "& 1.25 &" in rl.to_latex(rl.summary(data))
    assert "1.25" in Page((tmp_path / "report.html").read_text(encoding="utf-8")).texts
    assert pd.read_csv(tmp_path / "summary.csv")["of_random"][1] == pytest.approx(1.25)


@given(st.integers(0, 10**6))
def test_uniform_play_is_1_on_whichever_seeds_and_episodes_it_ran(seed):
    rng = np.random.default_rng(seed)
    gaps = rng.uniform(0.1, 1, (2, 6))  # Each seed has its own MDP.
    data = dataset((gaps[:, None, :, None] * [1, 2, 3]).repeat(2, 1))
    data = cut_short(data, np.where(np.arange(6) < 2, 3, rng.choice([0, 2, 3], (2, 2, 6))))
    data = data.assign(random_value=(("env", "seed"), 1 - gaps))
    for selection in data, data.sel(episode=2), data.isel(env=1, agent=0), data.isel(seed=1):
        np.testing.assert_allclose(rl.summary(selection)["of_random"], 1, rtol=1e-6)


@pytest.mark.parametrize("random_value", [np.nan, 1, 2, None])
def test_there_is_no_share_unless_uniform_play_has_a_regret(random_value):
    data = finals([[[1, 2]]])
    data = data if random_value is None else data.assign(random_value=("env", [random_value]))
    assert np.isnan(rl.summary(data)["of_random"][0])
    assert "random" not in write_summary(data, None)


@pytest.fixture
def data():
    """`a` has a grid, `b` and `rf_ucrl` have one scale, and `psrl` has none."""
    agents = ["a:scale=0.1", "a:scale=1", "b", "psrl", "rf_ucrl"]
    settings = {"agent_name": ["a", "a", *agents[2:]], "agent_scale": [0.1, 1, 1, np.nan, 1]}
    data = noisy(2, 5, 4, 3, agents=agents, env_size=[4, 8], **settings)
    return data.assign(error_bound=1 / data.regret, random_value=("env", [0, 0]))


def test_every_table_names_the_agent_that_was_not_tuned(data, tmp_path, figures):
    table = rl.summary(rl.best(data))
    assert table["untuned"].tolist() == [False, True, False, False] * 2
    assert table["of_random"].tolist() == pytest.approx(table["mean"] / 3)
    assert rl.to_latex(table, labels={"b": "$B$"}).count("\n$B$ {[}scale not tuned{]} & ") == 2
    # Each environment has a table of regret, and one of the other variables.
    assert write_summary(data, None, tuned=True).count("\nb [scale not tuned] ") == 4
    write_report(data, tmp_path)
    assert "b [scale not tuned]" in Page((tmp_path / "report.html").read_text("utf-8")).texts
    assert legend(figures["regret_tuned"]) == ["a", "b [scale not tuned]", "psrl", "rf_ucrl"]
    assert "not tuned" not in (tmp_path / "summary.tex").read_text("utf-8")


def test_every_figure_names_it(data):
    tuned = rl.best(data)
    stopping = rl.plot_stopping(tuned, "error_bound", 100)
    for figure in rl.plot(tuned, "error_bound"), rl.plot(tuned, x="size"), stopping:
        assert legend(figure)[:2] == ["a", "b [scale not tuned]"]
    assert notes(rl.plot_distribution(tuned).axes[1]) == "scale not tuned"


def test_an_agent_of_the_sweep_that_is_joined_to_tuned_ones_is_named(data):
    data = data.isel(env=0)
    parts = [rl.best(data.isel(agent=[0, 1])), data.isel(agent=[2, 3], seed=[2, 3])]
    joined = xr.concat(parts, "agent", data_vars="all", coords="different", compat="equals")
    assert rl.summary(joined)["untuned"].tolist() == [False, True, False]


def test_a_scale_is_tuned_only_where_two_values_were_compared():
    data = noisy(2, 4, 8, 1, **grid("a", scale=[1, 2], bonus=["x", "y"]))
    assert rl.summary(rl.best(data, "bonus"))["untuned"].all()
    assert not rl.summary(rl.best(rl.best(data, "bonus").isel(env=0)))["untuned"].any()
    fixed = rl.best(data.isel(env=0, agent=[0, 1]))
    assert rl.summary(rl.best(fixed, "bonus"))["untuned"].all()
    with pytest.warns(UserWarning, match="chosen without"):
        tuned = rl.best(cut_short(data, [[[1]] * 4, [[1], [1], [0], [0]]]), ["scale", "bonus"])
    assert rl.summary(tuned)["untuned"].tolist() == [False, True]


def test_the_agents_whose_scale_changes_no_choice_exist():
    made = rl.agents.rf_ucrl, rl.agents.rf_express
    assert set(SCALE_FREE) == {name for f in made for name in (f.__name__, type(f()).__name__)}
