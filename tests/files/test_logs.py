"""Logs as people save them."""

import io

import numpy as np
import pandas as pd
import pytest

import jaxopt_rl as rl

# State 7 pays 2.5. One episode is 3, 7, end, and two are 3, 7, 7 until time runs out.
LOG = """episode,state,action,reward,next_state,terminated,truncated
1,3,go,-1,7,False,False
1,7,go,2.5,,True,False
2,3,go,-1,7,False,False
2,7,go,2.5,7,False,True
3,3,go,-1,7,False,False
3,7,go,2.5,7,False,True
"""
HEADER, *ROWS = LOG.splitlines()
FRAME = pd.read_csv(io.StringIO(LOG))
STAGED = FRAME.assign(step=[1, 2] * 3)


@pytest.fixture
def load(tmp_path):
    def read(source, horizon=4, **options):
        if isinstance(source, str):
            (tmp_path / "log.csv").write_bytes(source.encode())
            source = tmp_path / "log.csv"
        return rl.load_log(source, horizon=horizon, **options)

    return read


def assert_is_the_log(log, starts=3):
    assert (log.state_names, log.action_names) == (("3", "7", "(end)", "(unseen)"), ("go",))
    assert log.counts.dense()[:2, 0].tolist() == [[0, 3, 0, 0], [0, 2, 1, 0]]
    assert log.counts.mean_rewards[:2, 0].tolist() == [0, 1]
    assert (log.reward_range, log.num_starts) == ((-1, 2.5), starts)
    assert log.spec.initial.tolist() == [1, 0, 0, 0]
    assert log.spec.terminal.tolist() == [False, False, True, False]
    assert log.spec.end_reward == pytest.approx(1 / 3.5)


@pytest.mark.parametrize(
    "source",
    [
        LOG,
        "\N{BYTE ORDER MARK}" + LOG.replace("\n", "\r\n"),
        "sep=;\nMy log;;\n\n"
        + LOG.replace(",", ";").replace("2.5", "2,5").upper().replace("GO", "go"),
        LOG.replace(",", "\t"),
        LOG.replace(",", ", ") + ",,,,,,\n\n",
        LOG.replace("True", "1").replace("False", "0"),
        LOG.replace("False", ""),
        *(LOG.replace(",,True", f",{x},True") for x in (7, -1, "None", "NA")),
        LOG.replace(HEADER, "ep,s,a,r,sp,done,timeout"),
        LOG.replace(HEADER, "Trajectory,obs,act,rew,next_obs,terminals,TimeLimit.truncated"),
        LOG.replace("terminated", "done").replace("False,True", "True,True"),
        LOG.replace("truncated", "done").replace("True,False", "True,True"),
        LOG.replace("True,False", "True,True"),  # it ended just as time ran out
        "\n".join([HEADER, *ROWS[::2], *ROWS[1::2]]),  # parallel episodes
        FRAME.to_csv(),  # with an index, and with next states such as 7.0
        FRAME,
        FRAME.set_index("episode"),
        FRAME.drop(columns="episode"),
        FRAME.convert_dtypes().astype({"action": "category"}),
    ],
    ids=lambda _: "",
)
def test_every_form_is_the_same_log(source, load):
    assert_is_the_log(load(source))


def test_options(load):
    assert_is_the_log(load("\n".join(ROWS), names=HEADER.split(",")))
    assert_is_the_log(load(FRAME.rename(columns={"reward": "gain"}), names={"reward": "gain"}))
    assert_is_the_log(load(FRAME.assign(prob=0.5), ignore="prob"))
    assert_is_the_log(load(pd.concat([FRAME.assign(run=1), FRAME.assign(run=2)]), where={"run": 2}))
    costs = FRAME.assign(cost=-FRAME.reward).drop(columns="reward")
    assert_is_the_log(load(costs, costs=True, reward_range=(-2.5, 1)))
    unmarked = FRAME.drop(columns=["terminated", "truncated"]).fillna(9)
    assert_is_the_log(load(unmarked, terminal=[9]))
    assert load(LOG, initial={3: 0.25, 7: 0.75}).spec.initial.tolist() == [0.25, 0.75, 0, 0]


def test_rows_out_of_order(load):
    assert_is_the_log(load(STAGED[::-1], pooled=True))
    assert_is_the_log(load(STAGED[::-1].drop(columns="episode"), pooled=True))
    assert_is_the_log(load(FRAME.assign(t=range(50, 56))[::-1], pooled=True))
    for table in FRAME[::-1], FRAME.drop(columns="episode").sort_values("state"):
        with pytest.raises(ValueError, match=r"Line 3 .* initial \(--initial\)"):
            load(table)
        assert_is_the_log(load(table, initial=3), starts=None)


def test_time_outs_at_the_horizon_need_no_column(load):
    table = FRAME.drop(columns=["episode", "truncated"])
    assert_is_the_log(load(table, horizon=2))
    with pytest.raises(ValueError, match="Line 6 does not go on"):
        load(table, horizon=1)


def test_stages_are_kept_apart_and_give_the_horizon(load):
    log = load(STAGED, horizon=None)
    assert not log.spec.stationary
    assert log.counts.visits[:, :2, 0].tolist() == [[3, 0], [0, 3]]
    assert log.by_label(np.zeros((2, 4), int)) == {"3": ["go", None], "7": [None, "go"]}


def test_the_budget_covers_every_count(load):
    assert load(FRAME, horizon=1).spec.num_episodes == 6  # episodes longer than the horizon
    assert load(FRAME, horizon=50).spec.num_episodes == 3
    uneven = FRAME.drop(columns="episode").assign(step=[0, 1, 1, 1, 1, 1])
    assert load(uneven, horizon=50).spec.num_episodes == 5


def test_the_range_holds_0_only_if_episodes_may_end(load):
    table = pd.DataFrame({"s": 1, "a": [1, 2], "r": [100, 101], "sp": 1})
    assert load(table).reward_range == (100, 101)
    assert load(table, reward_range=(90, 110)).reward_range == (90, 110)
    assert load(table.assign(done=False)).reward_range == (0, 101)
    assert load(table.assign(done=False, r=-3)).reward_range == (-3, 0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2,,go,2.5,7,False,True", "Line 5 has no state"),
        ("2,NaN,go,2.5,7,False,True", "'NaN' on line 5 is a missing value"),
        ("2,7,go,2.5,NA,False,True", "'NA' on line 5 is a missing value"),
        ("2,7,Go,2.5,7,False,True", "'Go' on line 5 looks like"),
        ("2,7,go,,7,False,True", "line 5 is not a finite number"),
        ("2,7,go,-inf,7,False,True", "line 5 is not a finite number"),
        ("2,7,go,3.5,7,False,True", "Line 5 has a reward outside reward_range"),
        ("2,7,go,2.5,,False,True", "Line 5 has no next_state"),
        ("2,7,go,2.5,7,,True", "Line 5 has neither true nor false"),
        ("2,7,go,2.5,7,maybe,True", "line 5 must be true or false"),
        ("2,7,go,2,5,7,False,True", "Line 5 has more cells"),
        ("2,7,go", "Line 5 "),
        (",7,go,2.5,7,False,True", "Line 5 has no episode"),
        ("2,3,go,2.5,7,False,True", "Line 5 does not go on"),
        ("1,7,go,0,7,True,False", "Line 5 goes on with an episode that has stopped"),
        (HEADER, "line 5"),
    ],
)
def test_a_bad_row_is_named(line, message, load):
    with pytest.raises(ValueError, match=message):
        load(LOG.replace(ROWS[3], line), reward_range=(-1, 3))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (FRAME, {"horizon": None}, "needs one"),
        (FRAME, {"reward_range": (3, -1)}, "at least 3"),
        (FRAME, {"reward_range": 3}, "the least and the most"),
        (FRAME, {"initial": 0}, "is not a state"),
        (FRAME, {"names": {"reward": "gain"}}, "no 'gain'"),
        (FRAME.assign(weight=2), {}, "No role was found for weight"),
        (FRAME.assign(probability=1), {}, "rl.load_mdp"),
        (FRAME.rename(columns={"reward": "cost"}), {}, r"costs=True \(--costs\)\.( With|$)"),
        (FRAME.drop(columns="next_state"), {}, "lacks next_state"),
        (FRAME[:0], {}, "no rows"),
        (FRAME.values, {}, "a path or a DataFrame"),
        (STAGED, {"horizon": 1}, "Line 3 has a stage outside the horizon.*pooled=True"),
        (STAGED.assign(step=0.5), {}, "line 2 is not a whole number"),
        (FRAME.assign(step=range(6)), {"horizon": None}, "Line 4 has a stage that does not count"),
        (FRAME.assign(t=range(10**12, 10**12 + 6)), {"horizon": None}, "Line 2 has a stage out"),
        (pd.concat([STAGED, STAGED[:1]]), {}, "Line 8 has the episode and stage of an earlier"),
    ],
)
def test_a_mistake_is_refused(source, options, message, load):
    with pytest.raises(ValueError, match=message):
        load(source, **options)


def test_a_done_that_also_marks_time_outs_is_not_taken_for_an_end(load):
    table = pd.DataFrame({"s": 1, "a": 1, "r": 1, "sp": 1, "done": [0, 0, 0, 1] * 20})
    with pytest.raises(ValueError, match=r"Line 5 is done.*time-outs too"):
        load(table)
    assert load(table, names={"truncated": "done"}).state_names == ("1", "(unseen)")
    assert load(table, names={"terminated": "done"}).counts.dense()[0, 0].tolist() == [60, 20, 0]
    for seed in range(10):  # ends by chance, and ends that the state explains, pass
        load(table.assign(done=np.random.default_rng(seed).random(80) < 0.1))
    load(table.assign(s=[1, 2, 3, 4] * 20, sp=[2, 3, 4, 5] * 20))


def test_a_goal_that_is_not_marked_is_not_taken_for_an_unknown_state(load):
    table = pd.DataFrame({"s": "home", "a": "go", "r": -1, "sp": ["home", "goal"] * 3})
    with pytest.raises(ValueError, match=r"Line 3 leads to the state 'goal'.*--terminal goal"):
        load(table, initial="home")
    assert load(table, terminal="goal").state_names == ("home", "(end)", "(unseen)")
    assert load(table, terminal=[], initial="home").state_names == ("home", "goal", "(unseen)")


def test_padding_and_resets_are_not_taken_for_starts(load):
    def table(*rows, flag="terminated"):
        return pd.DataFrame([*rows] * 10, columns=["s", "a", "r", "sp", flag])

    padded = table((1, 1, 5, 2, 1), (2, 1, 0, 2, 1))
    with pytest.raises(ValueError, match="Line 3 seems to pad"):
        load(padded)
    with pytest.raises(ValueError, match="Line 3 acts in a terminal state"):
        load(padded.drop(columns="terminated"), terminal=[2], initial=1)
    for flag in "terminated", "truncated":
        with pytest.raises(ValueError, match="Line 3 seems to be a reset"):
            load(table((1, 1, 5, 2, 1), (2, 1, 0, 1, 0), flag=flag))
    # An end may also be logged with the next episode's start as its next state.
    restarting = table((1, 1, 0, 2, 0), (2, 1, 5, 1, 1))
    assert load(restarting).spec.initial.tolist() == [1, 0, 0, 0]


def test_load_mdp_points_to_load_log(tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    for options in {}, {"names": HEADER.split(",")}:
        with pytest.raises(ValueError, match=r"rl\.load_log \(jaxopt-rl offline\)"):
            rl.load_mdp(tmp_path / "log.csv", horizon=4, **options)
