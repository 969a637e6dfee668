"""`--tune`, and `tune = true` in an experiment file."""

import re
from pathlib import Path

import pandas as pd
import pytest

import jaxopt_rl as rl
from jaxopt_rl.cli import experiments, names

EXPERIMENT = """
seeds = 2
episodes = 5
envs = ["river_swim"]
agents = ["psrl", "rf_ucrl", "ucrl2:scale=0.5", {name = "ucbvi", label = "U", delta = [0.1, 0.2]}]
"""


def test_a_run_is_reported_at_the_scale_that_was_best_on_other_seeds(cli):
    agents = "--agent ucbvi --agent ucbvi:scale=0.5,delta=0.1"
    printed = cli(f"run river_swim:num_states=4 {agents} --seeds 4 --episodes 50 --tune --out o")
    data = rl.load_results("o")
    assert data.agent_scale.values.tolist() == [*names.SCALES, 0.5]
    regret = data.regret.values[0, :-1, :, -1]
    winner, tuned = regret[:, :2].mean(1).argmin(), pd.read_csv("o/tuned.csv")
    assert tuned["agent_scale"].tolist() == [names.SCALES[winner], 0.5]
    assert tuned["mean"][0] == pytest.approx(regret[winner, 2:].mean())
    assert re.search(rf"\nucbvi +{names.SCALES[winner]} ", printed) and "of random" in printed
    assert re.search(r"\nucbvi:delta=0.1 \[scale not\s", printed) and "ucbvi:scale" not in printed
    assert Path("o/regret_tuned.png").exists() and len(pd.read_csv("o/summary.csv")) == 10


@pytest.mark.parametrize(("key", "flag"), [("tune = true", False), ("", True)])
def test_only_a_scale_that_is_left_open_and_matters_gets_the_grid(tmp_path, key, flag):
    (path := tmp_path / "e.toml").write_text(key + EXPERIMENT)
    job = experiments.read(path, tune=flag)
    grid = [f"U:delta={delta},scale={scale}" for delta in (0.1, 0.2) for scale in names.SCALES]
    assert job["tune"] and list(job["agents"]) == ["psrl", "rf_ucrl", "ucrl2:scale=0.5", *grid]


def test_what_cannot_be_tuned_is_refused_before_it_runs(cli):
    Path("e.toml").write_text(EXPERIMENT)
    assert "at least 2 seeds" in cli("sweep e.toml --tune --seeds 1 --out o", fails=True)
    twice = cli("run river_swim --agent ucbvi --agent ucbvi:scale=1 --tune --out o", fails=True)
    assert "given twice" in twice and "--tune" in twice and not Path("o").exists()
