import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from jaxopt_rl.cli.grammar import parse
from tests.support import finish, python

TABLE = """state,action,next_state,probability,reward
home,stay,home,1,0.1
home,go,away,1,0
away,stay,away,1,{}
"""


def test_run_then_report(cli):
    printed = cli(
        "run river_swim:num_states=4 --agent ucbvi:scale=[0.01,.1] --seeds 8 --episodes 50 --out o"
    )
    data = rl.load_results("o")
    assert data.agent_scale.values.tolist() == [0.01, 0.1]
    mean, decimals = re.search(r"ucbvi:scale=0\.1 +(\d+\.(\d+)) ±", printed).groups()
    assert mean == f"{data.regret[0, 1, :, -1].mean():.{len(decimals)}f}"
    assert Path("o/regret.png").read_bytes().startswith(b"\x89PNG")
    assert "ucbvi:scale=0.01" in Path("o/summary.csv").read_text()
    cli("report o")
    assert "river_swim:num_states=4" in Path("o/report.html").read_text()


@pytest.mark.slow
def test_a_model_file_is_solved_run_and_watched_for_edits(cli):
    Path("m.csv").write_text(TABLE.format(1))
    assert json.loads(cli("solve m.csv --horizon 5 --json"))["optimal_value"] == 4
    assert json.loads(cli("solve m.csv --horizon 5 --initial away --json"))["optimal_value"] == 5
    line = "run m.csv --horizon 5 --agent optimistic:confidence=L1 --seeds 2 --episodes 9 --out o"
    cli(line)
    Path("m.csv").write_text(TABLE.format(0.5))
    assert "'m.csv' has changed" in cli(line, fails=True)
    cli(f"{line} --overwrite")
    assert rl.load_results("o").optimal_value.item() == 2


@pytest.mark.slow
def test_horizon_overrides_defaults_but_not_options(cli):
    sizes = cli(
        "run river_swim garnet:horizon=3 --horizon 7 --agent ucbvi --seeds 10 --episodes 100 "
        "--dry-run"
    )
    assert "steps         10,000\n" in sizes
    assert "memory        about" in sizes
    lake = json.loads(cli("solve gymnasium:id=FrozenLake-v1,is_slippery=false --horizon 20 --json"))
    assert (lake["optimal_value"], lake["horizon"]) == (1, 20)


def test_list_names_everything(cli):
    printed = cli("list")
    assert all(f"\n  {name} " in printed for name in [*rl.agents.__all__, *rl.envs.__all__])
    assert "bonus=exact" in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run river_swim --agent ucbv", "no agent 'ucbv'. Did you mean 'ucbvi'?"),
        ("run riverswim --agent ucbvi", "Did you mean 'river_swim'?"),
        ("run river_swim --agent ucrl2:scal=1", "no option 'scal'. Did you mean 'scale'?"),
        ("run river_swim --agent ucrl2:bonus=bund", "Did you mean 'bound'?"),
        ("run river_swim --agent ucbvi:scale=nan", "scale must be a finite number"),
        ("run river_swim --agent ucbvi:scale=0,1", "Cannot read '1'"),
        ("run river_swim --agent ucbvi:scale=[1,2", "brackets"),
        ("run river_swim --agent ucbvi --agent ucbvi", "given twice"),
        ("run river_swim --agent optimistic", "needs the option 'confidence'"),
        ("run river_swim --agent no.such.agent", "Cannot import 'no.such.agent'"),
        ("run river_swim --agent ucbvi --episodes 0", "num_episodes must be"),
        ("run river_swim --agent ucbvi --initial 3", "--initial is for model files"),
        ("run river_swim --agent ucbvi --shard 1", "I/N"),
        ("run river_swim --agent ucbvi --shard 0/2", "needs --out"),
        ("run river_swim:on=0.99 --agent ucbvi", "back + on must be at most 1"),
        ("run absent.csv --horizon 3 --agent ucbvi", "No such file"),
        ("solve river_swim:num_states=[3,4]", "a grid of 2"),
        ("report nowhere", "holds no results"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(cli, line, message):
    assert message in cli(line, fails=True)


def test_a_bad_file_is_named_once(cli, tmp_path):
    (tmp_path / "model.csv").write_text(TABLE.format("nan"))
    assert cli(f"solve {tmp_path / 'model.csv'} --horizon 3", fails=True).count("model.csv") == 1


@given(st.lists(st.one_of(st.integers(-99, 99), st.booleans(), st.text("a,=[]: ")), max_size=3))
def test_the_grammar_reads_toml_values(values):
    assert parse(f"x:a={json.dumps(values)}, b=word") == ("x", {"a": values, "b": "word"})


def test_help_and_import_load_nothing_heavy():
    check = "import sys, jaxopt_rl.cli; print({'jax', 'numpy', 'xarray'} & set(sys.modules))"
    assert finish(python("-c", check)) == "set()\n"
    assert "solve" in finish(python("-m", "jaxopt_rl", "--help"))
