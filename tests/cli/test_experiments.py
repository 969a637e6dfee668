import shutil
from pathlib import Path

import pytest

import jaxopt_rl as rl
from tests.support import ROOT

GOOD = """
seeds = [4, 9]
episodes = 30
records = 3
spacing = "log"
horizon = 5
measure = "my_agent.coverage"
envs = ["river_swim:num_states=3"]

[[agents]]
name = "my_agent.RMax"
label = "=1+1 <b>"
known_after = [1, 2]
"""
BAD = """
seeds = "ten"
episode = 30
records = [3, 0]
measure = "nowhere.f"
envs = ["river_swim", "garnet:branchng=2", 3]

[[agents]]
name = "ucbvi"
scale = [0.1, -1]

[[agents]]
name = "ucrl"
"""


def test_an_experiment_finds_its_own_code_beside_it(cli):
    Path("study").mkdir()
    shutil.copy(ROOT / "examples" / "own_agent.py", "study/my_agent.py")
    Path("study/e.toml").write_bytes(GOOD.replace("\n", "\r\n").encode("utf-8-sig"))
    cli("sweep study/e.toml --out o")
    data = rl.load_results("o")
    assert data.agent.values.tolist() == ["=1+1 <b>:known_after=1", "=1+1 <b>:known_after=2"]
    assert data.agent_known_after.values.tolist() == [1, 2]
    assert (data.seed.values.tolist(), data.episode.values.tolist()) == ([4, 9], [1, 5, 30])
    assert data.env_horizon.item() == 5
    assert (data.tried[..., -1] > data.tried[..., 0]).any()


def test_all_errors_come_at_once_with_their_keys(cli):
    Path("e.toml").write_text(BAD)
    header, *errors = cli("sweep e.toml", fails=True).splitlines()
    assert header == "Error: e.toml has 9 error(s):"
    assert {line.split(":")[0].strip() for line in errors} == {
        *("seeds", "episode", "episodes", "records[1]", "measure"),
        *("envs[1]", "envs[2]", "agents[0]", "agents[1]"),
    }
    Path("e.toml").write_text("seeds = 3\nepisodes = ")
    assert "is not TOML" in cli("sweep e.toml", fails=True)


@pytest.mark.slow
def test_the_example_experiment_is_valid(cli):
    assert "runs          3,584 " in cli(f"sweep {ROOT / 'examples' / 'experiment.toml'} --dry-run")


@pytest.mark.slow
def test_recommendations_and_tallies_reach_the_terminal_and_the_report(cli):
    Path("counting.py").write_text(
        "def steps(outcome, mdp):\n    return {'steps': (outcome.trajectory.actions >= 0).sum()}\n"
    )
    Path("e.toml").write_text(
        'seeds = 2\nepisodes = 10\ntally = "counting.steps"\nagents = ["rf_ucrl", "ucbvi"]\n'
        'envs = ["double_chain:num_states=3,horizon=3"]'
    )
    row = [line for line in cli("sweep e.toml --out o").splitlines() if "ucbvi" in line][-1]
    assert " ".join(row.split()) == "ucbvi does not recommend gives no bound 30.0 ± 0"
    printed = cli("report o --variable error_bound --below 1e9 --below 0 --worst 0.5 --no-title")
    assert "highest 50%" in printed
    table = Path("o/stopping_error_bound.tex").read_text(encoding="utf-8")
    assert r"rf\_ucrl & 1 & never (2 of 2)" in table
