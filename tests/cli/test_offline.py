"""`jaxopt-rl offline`."""

import json
from pathlib import Path

import pytest

LOG = (
    "s;a;cost;sp;done\n" + "home;walk;3;shop;0\nshop;buy;1;;1\nhome;ride;2;shop;0\nshop;buy;1;;1\n"
)
COMMAND = "offline log.csv --horizon 2 --costs --agent ucrl2"


def test_it_prints_what_it_read_and_the_policy_by_label(cli):
    Path("log.csv").write_text(LOG)
    lines = [" ".join(line.split()) for line in cli(COMMAND).splitlines()]
    assert "Reward range -3 to 0, as observed; --reward-range sets it" in lines
    assert "Start home, estimated from 2 episodes" in lines
    assert "Policy's value at least -6" in lines
    assert any(line.startswith("Too few steps") for line in lines)
    assert lines[-2:] == ["home 2 -6 ride (0-1)", "shop 2 -6 buy (0-1)"]
    assert "-3 in the log's frequencies, which is no bound" in cli(f"{COMMAND}:scale=0")


def test_json(cli):
    Path("log.csv").write_text(LOG)
    found = json.loads(cli(f"{COMMAND}:scale=0 --json --initial shop --reward-range -1,5"))
    assert found["policy"] == {"home": ["ride", "ride"], "shop": ["buy", "buy"]}
    assert found["lower"] == pytest.approx(-1, abs=1e-5)
    assert (found["reward_range"], found["range_observed"]) == ([-5, 1], False)
    assert (found["start"], found["num_starts"], found["plug_in"]) == ({"shop": 1}, None, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("offline log.csv --horizon 2", "--costs"),
        ("offline log.csv --costs", "--horizon"),
        ("offline lost.csv --horizon 2", "lost.csv: No such file"),
        ("offline log.xlsx --horizon 2", "must end in .csv or .tsv"),
        (f"{COMMAND} --reward-range low,high", "reward_range must be a finite number"),
        (f"{COMMAND}:scale=[0,1]", "takes one agent"),
        ("solve log.csv --horizon 2 --costs", "jaxopt-rl offline"),
    ],
)
def test_a_mistake_names_its_cure(line, message, cli):
    Path("log.csv").write_text(LOG)
    assert message in cli(line, fails=True)
