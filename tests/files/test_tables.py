"""Transition tables: what they mean, how they may be written, and what is refused."""

from pathlib import Path

import chex
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_rl as rl
from jaxopt_rl.files import csv_text

MODELS = Path(__file__).parents[2] / "examples" / "models"
MACHINE = (MODELS / "machine.csv").read_text()
HEADER = "state,action,next_state,probability,reward\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def load(text, name="model.csv", **options):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return rl.load_mdp(folder / name, **{"horizon": 2, **options})

    return load


def test_named_sample_matches_a_case_worked_by_hand():
    mdp = rl.load_mdp(MODELS / "machine.csv", horizon=2)
    assert mdp.state_names == ("new", "worn", "broken", "sold")
    assert mdp.action_names == ("run", "repair", "sell")
    np.testing.assert_array_equal(mdp.available, [[1, 0, 0], [1, 1, 0], [0, 1, 1], [1, 1, 1]])
    # With one step left the values are 10, 2.9, 15 and 0.
    expected = [10 + 7 + 0.3 * 2.9, 2.9 + 0.6 * 2.9 + 0.4 * 15, 15, 0]
    np.testing.assert_allclose(rl.solve(mdp).values[0], expected, rtol=1e-6)


def test_staged_sample_stops_paying_when_done():
    mdp = rl.load_mdp(MODELS / "offers.tsv")
    assert (mdp.horizon, mdp.state_names) == (3, ("low", "high", "end"))
    assert rl.solve(mdp).value == -50 + 0.5 * 2500 + 0.5 * (-50 + 0.75 * 1000 + 0.25 * 2500)
    with pytest.raises(ValueError, match="3 stages, but the horizon is 4"):
        rl.load_mdp(MODELS / "offers.tsv", horizon=4)


def test_craam_headers():
    mdp = rl.load_mdp(MODELS / "river.csv", horizon=2)
    transitions, rewards = mdp.to_arrays()
    np.testing.assert_allclose(transitions[1], [[1, 0, 0], [0.05, 0.6, 0.35]])
    np.testing.assert_allclose(rewards, [[0.005, 0], [0, 0], [0, 0.6]])
    assert mdp.state_names is None


def each_line(change):
    return "".join(change(line) + "\n" for line in MACHINE.splitlines())


ORDINARY = {
    "decimal commas": MACHINE.replace(",", ";").replace(".", ","),
    "quoted decimal commas": each_line(
        lambda line: ",".join(f'"{cell.replace(".", ",")}"' for cell in line.split(","))
    ),
    "tabs": MACHINE.replace(",", "\t"),
    "byte-order mark": "\ufeff" + MACHINE,
    "title": 'A 12" lathe; its state, by year\n\n' + MACHINE,
    "empty rows": MACHINE.replace("\nworn", "\n,,,,\n  \n\n# a note\nworn"),
    "header's case": MACHINE.replace(HEADER, "# STATE,Action,Next State,Probability ,REWARD\n"),
    "windows": MACHINE.replace("\n", "\r\n"),
    "old mac": MACHINE.replace("\n", "\r"),
    "spaces": MACHINE.replace(",", " , "),
    "reversed": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "pandas index": each_line(lambda line: ("," if line.startswith("state") else "7,") + line),
    "trailing separator": each_line(lambda line: line + ","),
    "spellings": MACHINE.replace("0.5", "1/2").replace("0.7", "70%").replace("-", "\u2212"),
    "repeats": MACHINE.replace("new,run,new,0.7,10", "new,run,new,0.35,8\nnew,run,new,0.35,12"),
}


@pytest.mark.parametrize("form", ORDINARY)
def test_ordinary_forms_give_the_same_mdp(load, form):
    mdp, clean = load(ORDINARY[form], "MODEL.CSV"), load(MACHINE)
    chex.assert_trees_all_close(mdp, clean)
    assert (mdp.state_names, mdp.action_names) == (clean.state_names, clean.action_names)


def test_numbers_are_sorted_labels_and_gaps_cost_nothing(load):
    text = HEADER + "10,1,1000000000000,1,3\n2.0,2,1e+01,1,1\n10,2,-1,1,0\n"
    mdp = load(text)
    assert mdp.state_names == ("-1", "2", "10", "1000000000000")
    assert mdp.action_names == ("1", "2")
    np.testing.assert_array_equal(mdp.initial, [0, 1, 0, 0])
    for initial in (10, "10", 10.0):
        np.testing.assert_array_equal(load(text, initial=initial).initial, [0, 0, 1, 0])
    spread = load(text, initial={2: 0.25, "10": 0.75})
    np.testing.assert_array_equal(spread.initial, [0, 0.25, 0.75, 0])
    with pytest.raises(ValueError, match="initial='0' is not a state"):
        load(text, initial=0)


def test_names_stay_text(load):
    mdp = load(HEADER + "NA,go,1,1,0\n1,go,01,1,0\n01,go,e\u0301,1,0\n\xe9,go,NA,1,0\n")
    assert mdp.state_names == ("NA", "1", "01", "\xe9")


def test_rounded_probabilities_are_renormalized_with_a_notice(load):
    with pytest.warns(UserWarning, match=r"state 'a', action 'go' \(lines 2, 3, 4\).* 0.999"):
        mdp = load(HEADER + "a,go,a,0.333,0\na,go,b,0.333,0\na,go,c,0.333,3\n")
    np.testing.assert_allclose(mdp.to_arrays()[0][0, 0], 1 / 3, rtol=1e-6)
    assert mdp.rewards[0, 0] == pytest.approx(1)


def test_names_that_look_alike_are_two_if_they_meet(load):
    assert load(HEADER + "a,go,A,1,1\nA,go,a,1,0\n").num_states == 2
    assert load(HEADER + "a,go,a,1,1\na,Go,a,1,0\n").num_actions == 2


@pytest.mark.parametrize("slip", ["wron", "wor", "worm", "wornn", "Worn"])
def test_a_misspelt_next_state_is_refused_unless_it_is_named_as_terminal(load, slip):
    text = MACHINE.replace("run,worn,0.3", f"run,{slip},0.3")
    with pytest.raises(ValueError, match=f"'{slip}' on line 3 looks like .*--terminal {slip}"):
        load(text)
    assert rl.solve(load(text, terminal=slip)).value == pytest.approx(10 + 0.7 * 10)


@pytest.mark.parametrize(("state", "end"), [("s1", "s2"), ("(1 10)", "(1 1)"), ("a", "b"), (1, 11)])
def test_numbered_and_short_names_are_no_slips(load, state, end):
    assert load(HEADER + f"{state},go,{end},1,1\n").terminal.tolist() == [False, True]


SEMICOLONS = HEADER.replace(",", ";")
REFUSED = [
    (
        "Title\n\n" + MACHINE.replace("0.6", "0.5"),
        r"model.csv: .*state 'worn', action 'run' \(lines 6, 7\) sum to 0.9,",
    ),
    (HEADER + "a,go,a,1.5,0\na,go,b,-0.5,0\n", "negative probability"),
    (HEADER + "a,go,a,0,0\n", "sum to 0,"),
    (MACHINE.replace("6.5", "nan"), "reward 'nan' on line 4"),
    (MACHINE.replace("6.5", "1e39"), "reward '1e39' on line 4"),
    (MACHINE.replace("6.5", ""), "reward '' on line 4"),
    (MACHINE.replace("6.5", "6,5"), "Line 4 has more cells"),
    (MACHINE.replace("6.5", '"6.5'), "Line 4 .* quotes"),
    (MACHINE.replace("run,worn,0.3", "run,Worn,0.3"), "'Worn' on line 3 looks like"),
    (HEADER + "a,go,A,1,0\nA,stay,a,1,0\n", "state 'A' on line 3 looks like"),
    (HEADER + "a,go,b,1,0\nb,Go,a,1,0\n", "action 'Go' on line 3 looks like"),
    (HEADER + "#0,0,1,1,9\n0,0,1,1,0\n", "looks like the state '#0' on line 2"),
    (HEADER + "01,0,2,1,0\n02,0,1,1,1\n", "same number format"),
    (MACHINE + "Total,,,5,7\n", "Line 11 has no next_state"),
    (SEMICOLONS + "a;go;a;1;1.250\n", "'1.250' on line 2 could have"),
    (HEADER + 'a,go,a,1,"1,250"\n', "'1,250' on line 2 could have"),
    (SEMICOLONS + "a;go;a;0,5;1.250\na;go;b;0,5;0\n", "one decimal mark"),
    ("done," + HEADER + "maybe,a,go,a,1,0\n", "done 'maybe' on line 2"),
    ("stage," + HEADER + "0,a,go,a,1,0\n2,a,go,a,1,0\n", "stage 2 where stage 1"),
    ("stage," + HEADER + "1000000000000,a,go,a,1,0\n", "without gaps"),
    ("stage," + HEADER + "last,a,go,a,1,0\n", "'last' on line 2 is not a whole"),
    ("stage," + HEADER + "1,a,go,a,1,0\n2,b,go,b,1,0\n", "can reach stage 2, state 'a', but"),
    ("prob," + MACHINE, "Two columns hold the probability"),
    (MACHINE.replace("reward", "cost"), "line 1 lacks reward"),
    (HEADER, "no rows"),
    ("", "No header"),
    (MACHINE.encode("utf-16"), "not UTF-8"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[case[1] for case in REFUSED])
def test_refusals_name_the_cause(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_three_decimals_are_not_thousands_once_the_mark_is_known(load):
    assert load(SEMICOLONS + "a;go;a;0,5;1,250\na;go;b;0,5;1,250\n").rewards[0, 0] == 1.25
    assert load(HEADER + "a,go,a,1,1.250\n").rewards[0, 0] == 1.25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": None}, "does not give a horizon"),
        ({"horizon": 0}, "horizon must be"),
        ({"initial": "worm"}, "'worm' is not a state. The states are new, worn, broken, sold"),
        ({"initial": {"new": 0.5}}, "sums to 0.5"),
        ({"layout": "sas"}, "this is a table"),
        ({"name": "model.xlsx"}, "must end in one of .csv"),
    ],
)
def test_bad_options(load, options, message):
    with pytest.raises(ValueError, match=message):
        load(MACHINE, **options)


def with_reset(num_states):
    chain = [f"{s},{a},{s},1,0\n" for s in range(num_states) for a in range(4) if (s, a) != (7, 3)]
    return HEADER + "".join([f"7,3,{s},1/{num_states},0\n" for s in range(num_states)] + chain)


def test_a_very_wide_row_is_named(load):
    place = r"successors of state '7', action '3' \(lines 2, 3, .*\)"
    with pytest.raises(ValueError, match=f"10,000 {place} would need"):
        load(with_reset(10_000))
    with pytest.warns(UserWarning, match=f"1,100 {place} makes"):
        load(with_reset(1_100))


def test_impossible_sizes_are_refused(load, monkeypatch):
    with pytest.raises(ValueError, match="2 x 10,000 x 10,000"):
        load(HEADER + "".join(f"{i},{i},{i},1,0\n" for i in range(10_000)))
    monkeypatch.setattr(csv_text, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="the limit is 100"):
        load(MACHINE)


OUTCOME = st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(-9, 9), st.booleans())
ROWS = st.dictionaries(
    st.tuples(st.integers(1, 3), st.sampled_from("xy")),
    st.lists(OUTCOME, min_size=1, max_size=4),
    min_size=1,
)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(rows=ROWS, random=st.randoms(use_true_random=False))
def test_values_match_a_recursion_on_the_rows(load, rows, random):
    def value(state, steps):
        choices = [outcomes for (s, _), outcomes in rows.items() if s == state and steps]
        returns = [
            sum(w * (r + (0 if done else value(t, steps - 1))) for t, w, r, done in outcomes)
            / sum(w for _, w, _, _ in outcomes)
            for outcomes in choices
        ]
        return max(returns, default=0)

    lines = [
        f"{done},{s},{a},{t},{w}/{sum(outcome[1] for outcome in outcomes)},{r}\n"
        for (s, a), outcomes in rows.items()
        for t, w, r, done in outcomes
    ]
    random.shuffle(lines)
    mdp = load("done," + HEADER + "".join(lines), horizon=3)
    (transitions, rewards), values = mdp.to_arrays(), np.zeros(mdp.num_states)
    for _ in range(3):
        values = np.where(np.asarray(mdp.available), rewards + transitions @ values, -99).max(-1)
    assert np.asarray(mdp.initial) @ values == pytest.approx(value(min(rows)[0], 3), abs=1e-4)
