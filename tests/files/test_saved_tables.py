"""Tables with their own headers or none, several models, costs, and rewards in a second file."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from jaxopt_rl.cli import experiments, names
from tests.cli.conftest import cli  # noqa: F401
from tests.mdp.reference import FINAL, MASK, PAID, A, H, P, R, S, optimum, value

COLUMNS = ["state", "action", "next_state", "probability"]
NAMES, MOVES = ["(2, 0)", "r", "(1, 1)", "target"], ["N", "E", "W"]
OUTCOMES = [
    (NAMES[s], MOVES[a], NAMES[t], P[s, a, t], PAID[s, a, t]) for s, a, t in np.argwhere(P > 0)
]
CHANCES = [row[:4] for row in OUTCOMES]
REWARDS = {
    "state": ([(NAMES[s], R[s, 0]) for s in range(S)], optimum(P, R[:, :1])),
    "state,action": ([(NAMES[s], MOVES[a], R[s, a]) for s, a in np.ndindex(S, A)], optimum()),
    "state,action,next_state": ([(*row[:3], row[4]) for row in OUTCOMES], optimum(P, PAID)),
}


def sheet(rows, separator=",", mark=".", title="", end="\n", margin=False, quoted=False):
    """Rows as a spreadsheet might save them."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=end, quoting=int(quoted))
    for row in [[title], []] * bool(title) + list(rows):
        cells = [str(x).replace(".", mark) if isinstance(x, float) else x for x in row]
        writer.writerow(["", *cells, ""] if margin else cells)
    return text.getvalue()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def load(text, second=None, **options):
        (folder / "model.csv").write_bytes(text.encode())
        if second is not None:
            options["rewards"] = folder / "rewards.csv"
            options["rewards"].write_bytes(second.encode())
        return value(rl.load_mdp(folder / "model.csv", horizon=H, **options))

    return load


STYLES = st.fixed_dictionaries(
    {
        "separator": st.sampled_from(",;\t"),
        "mark": st.sampled_from(".,"),
        "title": st.sampled_from(["", "Our model"]),
        "end": st.sampled_from(["\n", "\r\n"]),
        "margin": st.booleans(),
        "quoted": st.booleans(),
    }
)


@given(STYLES, STYLES, st.sampled_from(list(REWARDS)), st.booleans(), st.booleans())
def test_two_files_however_they_are_saved(load, first, second, by, headed, second_headed):
    rows, expected = REWARDS[by]
    options = (
        {"names": {"reward": "value"} if second_headed else None} if headed else {"names": COLUMNS}
    )
    title = "Value" if headed else "Reward"
    transitions = sheet([COLUMNS] * headed + CHANCES, **first)
    rewards = sheet([[*by.split(","), title]] * second_headed + rows[::-1], **second)
    assert load(transitions, "\ufeff" + rewards, **options) == expected


@pytest.mark.parametrize("header", ["s,a,s_next,prob,reward", "S,A,S',P,R", "from,action,to,p,r"])
def test_short_headers(load, header):
    assert load(sheet([header.split(","), *OUTCOMES])) == optimum(P, PAID)


def test_a_long_title_wins_over_a_short_one(load):
    text = sheet([["p", *COLUMNS, "reward"], *((7, *row) for row in OUTCOMES)])
    with pytest.raises(ValueError, match="No role was found for p,"):
        load(text)
    assert load(text, ignore="p") == optimum(P, PAID)


def test_own_headers_are_advised_and_then_read(load):
    text = sheet([["origin", "action", "goal", "probability", "gain"], *OUTCOMES])
    own = {"state": "origin", "next_state": "goal", "reward": "gain"}
    with pytest.raises(ValueError, match=r"lacks state, next_state, reward.*--names state=NAME"):
        load(text)
    assert load(text, names=own) == optimum(P, PAID)
    rows = [(i, row[1], row[0], *row[2:]) for i, row in enumerate(OUTCOMES)]
    order = ["_", "action", "state", "next_state", "prob", "reward"]
    assert load(sheet(rows), names=order) == optimum(P, PAID)


@pytest.mark.parametrize("spelling", [1, 1.0, "01", "1,00"])
def test_one_of_several_models(load, spelling):
    rows = [
        (i, *row[:4], row[4] * sign) for i, sign in ((0, -1), (spelling, 1)) for row in OUTCOMES
    ]
    text = sheet([["idoutcome", *COLUMNS, "reward"], *rows])
    with pytest.raises(ValueError, match=r"sum to 2, .*idoutcome.*--where NAME=VALUE"):
        load(text)
    assert load(text, where={"idoutcome": 1}) == optimum(P, PAID)
    by_state = [(i, name, paid * i) for i in (0, 1) for name, paid in REWARDS["state"][0]]
    rewards = sheet([["idoutcome", "state", "reward"], *by_state])
    assert load(text, rewards, where={"idoutcome": 1}) == optimum(P, R[:, :1])


def test_costs_and_forbidden_actions(load):
    costs = np.where(MASK, -R, np.inf)
    rows = [(*row, costs[NAMES.index(row[0]), MOVES.index(row[1])]) for row in CHANCES]
    text = sheet([[*COLUMNS, "Cost"], *rows]).replace("inf", "Inf")
    with pytest.raises(ValueError, match=r"costs=True \(--costs\)"):
        load(text)
    final = dict(zip(NAMES, -FINAL, strict=True))
    assert load(text, costs=True, terminal_rewards=final) == optimum(mask=MASK, final=FINAL)


def test_rows_of_zeros_and_terminal_rewards_after_done(load):
    text = "state,action,next_state,probability,reward,done\na,go,b,1,1,yes\na,bad,b,0,0,no\n"
    with pytest.raises(ValueError, match=r"line 2.* marked done.*terminal reward.*--terminal"):
        load(text, available="nonzero", terminal_rewards={"b": 5})
    assert load(text.replace("yes", "no"), available="nonzero", terminal_rewards={"b": 5}) == 6


def test_a_numbered_table_takes_an_array_of_rewards(load, tmp_path):
    np.savez(tmp_path / "R.npz", R=R)
    numbered = [(s + 1, a + 1, t + 1, P[s, a, t]) for s, a, t in np.argwhere(P > 0)[::-1]]
    assert load(sheet([COLUMNS, *numbered]), rewards=tmp_path / "R.npz") == optimum()
    with pytest.raises(ValueError, match="An array has no labels"):
        load(sheet([COLUMNS, *CHANCES]), rewards=tmp_path / "R.npz")


TWO = "state,action,next_state,probability\na,go,b,1\nb,go,c,1\n"
BARE = "a,go,b,1,2\nb,go,c,1,3\n"
LISTED = {"names": [*COLUMNS, "reward"]}


@pytest.mark.parametrize(
    ("text", "second", "options", "message"),
    [
        (TWO, None, {}, "--rewards FILE"),
        (TWO, "state,value\na,1\nb,2\n", {}, r'rewards.csv: .*names={"reward": "NAME"}'),
        (TWO, "state,cost\na,1\nb,2\n", {"names": {"reward": "cost"}}, "maximized.*--costs"),
        (TWO, "a,1\n", {}, "no reward for state 'b'"),
        (TWO, "a,1\nb,2\nB,3\n", {}, "state 'B' on line 3 is not a state"),
        (TWO, "a,1\nb,2\na,3\n", {}, "Lines 1 and 3 differ only"),
        (TWO, "a,1\nb,2\nc,3\n", {}, "'c' on line 3 has a reward but no transitions"),
        (TWO, "a,1,5\nb,2,5\n", {}, "'1' on line 1 is not an action"),
        (TWO, "a;1.250\nb;2\n", {}, "separator of thousands"),
        (TWO, "stage,state,reward\n0,a,1\n", {}, "need a stage column"),
        (TWO, "state,reward\na,1\nb,2\n", {"names": {"reward": "gain"}}, "no 'gain'"),
        (BARE, None, {}, "--names state,action,next_state,probability,reward"),
        (BARE, None, {"names": COLUMNS}, "names lacks reward"),
        ("a,stay,a,,1\n" + BARE, None, LISTED, "Line 1 is not a row like line 2"),
        ("v,w,x,y,z\n" + BARE, None, LISTED, "Line 1 .*If it is a header.*--names"),
        ("s,a,sp,p,r\n" + BARE, None, LISTED, "Line 1 is a header"),
        (BARE, None, LISTED | {"where": {"id": 1}}, "one column called 'id'"),
        (
            BARE,
            None,
            LISTED | {"where": {"action": "run"}},
            "No row has action = 'run'; it is go",
        ),
        ("id,s,a,sp,p,r\n1,a,go,b,1,2\n,a,run,b,1,3\n", None, {"where": {"id": 1}}, "3 has no id"),
        (
            "id,s,a,sp,p,r\n1.1,a,x,b,1,2\n1.10,a,y,b,1,3\n",
            None,
            {"where": {"id": 1.1}},
            "looks like",
        ),
        (TWO, None, {"names": {"state": "s", "action": "s"}}, "one name two roles"),
        (BARE, None, LISTED | {"terminal_rewards": {"d": 1}}, "is not a state"),
        (BARE.replace("1,2", "1,inf"), None, LISTED, r"\(line 1\) is inf.*--costs"),
    ],
)
def test_refusals_name_the_cure(load, text, second, options, message):
    with pytest.raises(ValueError, match=message):
        load(text, second, **options)


def write_pair(folder, sign=1):
    folder.mkdir(exist_ok=True)
    rows = [(i, *row) for i in (0, 1) for row in CHANCES]
    (folder / "m.csv").write_text(sheet(rows))
    costs = [
        (i, *row[:2], -sign * i * row[2]) for i in (0, 1) for row in REWARDS["state,action"][0]
    ]
    (folder / "c.csv").write_text(sheet([["id", "state", "action", "cost"], *costs]))


@pytest.mark.slow
def test_options_as_flags_and_after_the_files_name(cli):  # noqa: F811
    write_pair(Path())
    final, titles = ",".join(map(str, -FINAL)), ",".join(["id", *COLUMNS])
    flags = f"--names {titles} --rewards c.csv --costs --where id=1 --available nonzero"
    inline = f"names=[{titles}],rewards=c.csv,costs=true,where={{id=1}},terminal_rewards=[{final}]"
    for line in f"m.csv {flags} --terminal-rewards={final}", f"m.csv:{inline}":
        found = json.loads(cli(f"solve {line} --horizon {H} --json"))
        assert (found["optimal_value"], found["costs"]) == (optimum(final=FINAL), True)
    assert "minus an expected cost" in cli(f"solve m.csv {flags} --horizon {H}")
    np.savez("m.npz", tx=P, gain=R)
    for own in (
        "--names transitions=tx --names rewards=gain",
        """'m.npz:names={"transitions": "tx", rewards=gain}'""",
    ):
        line = f"solve {'m.npz ' * own.startswith('--')}{own} --horizon {H} --json"
        assert json.loads(cli(line))["optimal_value"] == optimum()
    assert "--costs is for model files" in cli("solve river_swim --costs", fails=True)


def test_options_in_an_experiment_file_and_an_edited_second_file(tmp_path, capsys):
    (path := tmp_path / "experiment.toml").write_text(
        f'agents = ["ucbvi"]\nseeds = 1\nepisodes = 1\nhorizon = {H}\n[[envs]]\nname = "m.csv"\n'
        f'label = "m"\nnames = {["id", *COLUMNS]}\nrewards = "c.csv"\ncosts = true\n'
        "where = [{id = 0}, {id = 1}]\n"
    )
    for sign in 1, -1:
        write_pair(tmp_path, sign)
        envs = experiments.read(path)["envs"]
        assert "values are costs negated" in capsys.readouterr().err
        found = {label: value(mdp) for label, mdp in envs.items()}
        assert found == {"m:where={id:0}": 0, "m:where={id:1}": optimum(P, sign * R)}


@pytest.mark.slow
def test_stored_results_are_not_reused_once_the_second_file_changes(cli):  # noqa: F811
    write_pair(Path())
    model = f"m.csv:names=[id,{','.join(COLUMNS)}],where={{id=1}} --rewards c.csv --costs"
    line = f"run {model} --horizon 2 --agent ucbvi --seeds 2 --episodes 3 --out o"
    first, second = (cli(line).split("\n", 1) for _ in range(2))
    assert "stored already" in second[0] and first[1] == second[1]
    write_pair(Path(), -1)
    assert "has changed" in cli(line, fails=True)


def test_a_plain_file_keeps_its_settings(tmp_path):
    np.savez(path := tmp_path / "m.npz", P=P, R=R)
    (label,) = names.environments([str(path)], {"horizon": H})
    assert label.settings == {"horizon": H, "name": str(path)}


def test_a_reward_column_beside_a_cost_column_is_not_the_cost(load):
    text = "s,a,s_next,p,r,c\n0,0,0,1,1,3\n"
    with pytest.raises(ValueError, match=r"'r', 'c'.*--names reward=NAME"):
        load(text, costs=True)
    assert load(text, costs=True, ignore=["r"]) == -3 * H


@pytest.mark.parametrize("row", ["0,1,0,", "0,1,0,NaN", "0,1,,", "0,1,NaN,NaN"])
def test_a_forbidden_action_needs_no_outcome(load, row):
    assert load(f"s,a,s_next,p,r\n0,0,0,1,1\n{row},-inf\n") == H
    assert load(f"{row},Inf\n0,0,0,1,1\n", costs=True, **LISTED) == -H


def test_only_a_forbidden_action_may_lack_its_probability(load):
    text = "s,a,s_next,p\n0,0,0,1\n0,1,0,\n"
    assert load(text, "s,a,r\n0,0,1\n0,1,-inf\n") == H
    with pytest.raises(ValueError, match="probability '' on line 3 is not a finite number"):
        load(text, "s,a,r\n0,0,-inf\n0,1,1\n")


def test_rewards_that_may_be_a_matrix_are_refused(load):
    text = "s,a,s_next,p\n0,0,0,1\n0,1,1,1\n1,0,0,1\n1,1,1,1\n"
    with pytest.raises(ValueError, match=r"may be a matrix.*add the header state,reward"):
        load(text, "0,5\n1,2\n")
    assert load(text, "state,reward\n0,5\n1,2\n") == 5 * H


def test_a_where_that_misses_the_rewards_is_refused(load):
    text, where = "s,a,s_next,p,model\n0,0,0,1,1\n0,0,0,1,2\n", {"model": 1}
    for other in "2", "second":
        with pytest.raises(ValueError, match="No role was found for model_id"):
            load(text, f"s,a,r,model_id\n0,0,3,{other}\n", where=where)
    assert load(text, "s,a,r\n0,0,3\n", where=where) == 3 * H
