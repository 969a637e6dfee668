"""What a file holds beside transitions and rewards is read, refused, or harmless."""

import json
import re

import numpy as np
import pytest
import scipy.io

import jaxopt_rl as rl
from jaxopt_rl.files import roles
from tests.cli.conftest import cli  # noqa: F401
from tests.files.conftest import CYCLE, EIGHT, LAST, table
from tests.mdp.reference import MASK, START, A, H, P, R, S, optimum, value
from tests.support import ROOT

MODEL = {"P": P, "R": R}
STEPS = "0,0,1,1,-1", "1,0,2,1,6", "2,0,0,1,0"  # the cycle


def with_column(folder, title, *cells, **options):
    rows = (f"{step},{cell}" for step, cell in zip(STEPS, cells, strict=True))
    return table(folder, *rows, header=f"s,a,sp,p,r,{title}", **{"horizon": 8} | options)


def test_flags_and_lists_of_terminal_states_are_read(load_arrays):
    last = 2 + load_arrays.first
    for flags in (
        {"is_terminal": LAST},
        {"isTerminal": LAST.astype(float)},
        {"done": LAST[:, None]},
        {"terminal_states": np.array([last])},
        {"terminal": last},
    ):
        mdp = load_arrays(CYCLE | flags, **EIGHT)
        assert (value(mdp), mdp.terminal.tolist()) == (5, LAST.tolist())
    assert value(load_arrays(CYCLE | {"dead": LAST}, names={"terminal": "dead"}, **EIGHT)) == 5
    assert value(load_arrays(CYCLE | {"terminal": ~LAST}, terminal=[last], **EIGHT)) == 5
    assert value(load_arrays(CYCLE | {"terminal": LAST}, ignore="terminal", **EIGHT)) == 15


def test_starts_and_masks_are_read(load_arrays):
    def load(**more):
        return value(load_arrays(MODEL | more, horizon=H))

    assert load(mu=START) == load(p_start=START) == optimum(start=START)
    for key in "x0", "start", "s_init":
        assert load(**{key: 2 + load_arrays.first}) == optimum(start=np.eye(S)[2])
    assert load(mask=MASK) == load(action_mask=MASK.astype(float)) == optimum(mask=MASK)


@pytest.mark.parametrize(
    "leftover",
    [
        {"gamma": 0.9},
        {"gamma": 0},
        {"df": 0.99},
        {"ok": MASK},
        {"w": START},
        {"bonus": R.ravel()},
        {"start_states": np.array([1, 2])},
        {"mu": S},
        {"absorbing": np.arange(S) % 2 == 1},
        {"goal": A},
        {"gammas": np.full(9, 0.9)},
    ],
    ids=lambda leftover: next(iter(leftover)),
)
def test_a_leftover_that_could_belong_to_the_model_is_refused(load_arrays, leftover):
    (key,) = leftover
    with pytest.raises(ValueError, match=f"No role .* {key}, .*--names .*--ignore {key}"):
        load_arrays(MODEL | leftover, horizon=H)
    assert value(load_arrays(MODEL | leftover, horizon=H, ignore=[key])) == optimum()


def test_matlabs_last_state_is_not_taken_for_a_size(tmp_path):
    scipy.io.savemat(tmp_path / "m.mat", MODEL | {"goal": S, "S": S})
    with pytest.raises(ValueError, match="No role was found for goal,"):
        rl.load_mdp(tmp_path / "m.mat", horizon=H)


def test_a_record_is_no_text(tmp_path):
    np.savez(tmp_path / "m.npz", **MODEL, params=np.array((0.9,), [("gamma", float)]))
    with pytest.raises(ValueError, match="No role was found for params,"):
        rl.load_mdp(tmp_path / "m.npz", horizon=H)


def test_text_sizes_and_indices_are_skipped(load_arrays):
    harmless = {
        "title": "A model",
        "n_states": S,
        "nA": A,
        "shape": np.array(P.shape),
        "episodes": 1000,
        "states": np.arange(S) + load_arrays.first,
        "seed": 1,
        "gamma": 1.0,
        "history": np.ones(9),
    }
    if not load_arrays.first:
        harmless["labels"] = np.array(list("abcd"))
    assert value(load_arrays(MODEL | harmless, horizon=H)) == optimum()


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ({"done": MASK}, {}, r"done is read as the terminal.*--ignore done.*expected a mask \[S\]"),
        ({"terminal": np.array([0, 0, 5.0, 0])}, {}, "lists a state twice"),
        ({"mask": START > 0}, {}, "mask is read as the available"),
        ({"gamma": 0.9}, {"ignore": "gama"}, "no 'gama' for ignore. Did you mean 'gamma'"),
        ({}, {"names": {"initial": "d0"}}, "no 'd0' for the initial"),
    ],
)
def test_a_name_that_does_not_fit_is_refused(load_arrays, more, options, message):
    with pytest.raises(ValueError, match=message):
        load_arrays(MODEL | more, horizon=H, **options)


@pytest.mark.parametrize("title", ["is_done", "Terminated", "is_terminal"])
def test_a_column_of_flags_ends_the_episode(tmp_path, title):
    assert value(with_column(tmp_path, title, "no", "yes", "")) == 5


def test_a_column_that_marks_each_lines_own_state_is_refused(tmp_path):
    rows, header = ("a,go,b,1,1,0", "b,go,b,1,1,1"), "s,a,sp,p,r,terminal"
    with pytest.raises(ValueError, match=r"line 2 is terminal on other lines.*--terminal\)"):
        table(tmp_path, *rows, header=header, horizon=10)
    assert value(table(tmp_path, *rows, header=header, horizon=10, terminal="b")) == 1


def test_columns_give_the_start_and_the_mask(tmp_path):
    assert with_column(tmp_path, "start", "", "1/4", "75%").initial.tolist() == [0, 0.25, 0.75]
    rows, header = ("a,go,a,1,1,yes", "a,fly,a,1,9,no"), "s,a,sp,p,r,available"
    assert value(table(tmp_path, *rows, header=header, horizon=2)) == 2
    with pytest.raises(ValueError, match="initial on line 2 differs"):
        table(tmp_path, *rows, header=header.replace("available", "initial"), horizon=2)


@pytest.mark.parametrize(
    "cells",
    [("no", "yes", "no"), (0.9, 0.9, 0.9), (3, "NA", 1), ("", "x", ""), ("FAUX", "VRAI", "FAUX")],
    ids=str,
)
def test_a_column_of_numbers_or_flags_is_refused(tmp_path, cells):
    with pytest.raises(ValueError, match=r"No role .* Over, .*--names .*--ignore Over"):
        with_column(tmp_path, "Over", *cells)
    assert value(with_column(tmp_path, "Over", *cells, ignore=["over"])) == 15


@pytest.mark.parametrize(
    "column",
    [
        ("note", "fine", "no", "odd"),
        ("n", 1, 2, 3),
        ("id", 17, 4, 9),
        ("gamma", 1, 1, 1),
        ("x", "", "", ""),
    ],
    ids=str,
)
def test_a_column_of_text_or_row_numbers_is_skipped(tmp_path, column):
    assert value(with_column(tmp_path, *column)) == 15


def test_the_rewards_file_may_hold_the_start_and_the_ends(tmp_path, load_arrays):
    def cycle(second):
        chances = (step.rpartition(",")[0] for step in STEPS)
        return table(tmp_path, *chances, header="s,a,sp,p", horizon=8, rewards=tmp_path / second)

    np.savez(tmp_path / "r.npz", R=CYCLE["R"], d_0=[0, 1, 0], is_terminal=LAST)
    (tmp_path / "r.csv").write_text("state,reward,start,terminal\n0,-1,,\n1,6,yes,\n2,0,,yes\n")
    assert value(cycle("r.npz")) == value(cycle("r.csv")) == 6
    options = EIGHT | {"rewards": tmp_path / "r.npz"}
    assert value(load_arrays({"P": CYCLE["P"], "mu": np.eye(3)[1]}, **options)) == 6
    with pytest.raises(ValueError, match="two files differ in the initial"):
        load_arrays({"P": CYCLE["P"], "mu": np.eye(3)[0]}, **options)

    np.savez(tmp_path / "r.npz", R=CYCLE["R"], s0=1, gamma=0.5)
    with pytest.raises(ValueError, match="counts from 0, unlike" if load_arrays.first else "gamma"):
        load_arrays({"P": CYCLE["P"]}, **options)


@pytest.mark.slow
def test_the_flags(cli):  # noqa: F811
    np.savez("m.npz", **CYCLE, gamma=0.9, policy=LAST)
    line = "--horizon 8 --layout sas --json"
    assert "--ignore gamma,policy" in cli(f"solve m.npz {line}", fails=True)
    for model in (
        "m.npz --ignore gamma,policy --terminal 2",
        "m.npz:ignore=[gamma,policy],terminal=2",
    ):
        found = json.loads(cli(f"solve {model} {line}"))
        assert (found["optimal_value"], found["terminal_states"]) == (5, ["2"])


def test_the_manual_lists_every_name():
    page = (ROOT / "docs" / "your-mdp.md").read_text()
    listed = {roles.plain(name) for name in re.findall("`([^`\n]+)`", page)}
    tables = roles.COLUMNS, roles.ARRAYS, roles.NUMBERS, roles.WITH_COSTS
    groups = [group for names in tables for groups in names.values() for group in groups]
    assert roles.words(" ".join([*groups, roles.COUNTERS])) - listed == set()
