"""Models that may mean something other than what is read: the notice, and that its cures work."""

import warnings

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from tests.files.matlab import save_v73
from tests.mdp.reference import value


@pytest.fixture(params=["npz", "v7", "v7.3"])
def load(request, tmp_path):
    """Save these arrays, and load them with these options."""

    def load(arrays, **options):
        path = tmp_path / f"model.{'npz' if request.param == 'npz' else 'mat'}"
        if request.param == "npz":
            np.savez(path, **arrays)
        elif request.param == "v7":
            scipy.io.savemat(path, arrays)
        else:
            save_v73(path, **arrays)
        return rl.load_mdp(path, **options)

    return load


def table(folder, *rows, header="state,action,next_state,probability,reward", **options):
    (folder / "model.csv").write_text("\n".join([header, *rows]))
    return rl.load_mdp(folder / "model.csv", **options)


def notices(make):
    with warnings.catch_warnings(record=True, action="always") as caught:
        make()
    return [str(notice.message) for notice in caught]


# [next, state, action]: action 0 moves round a ring, and action 1 stays. State 1 pays 1.
RING = np.stack([np.roll(np.eye(3), 1, 0), np.eye(3)], -1)
PAYS = np.tile([[0.0], [1], [0]], 2)


@pytest.mark.parametrize(
    ("axes", "read", "meant"), [("nsa", "ssa", "nsa"), ("nas", "sas", "nas"), ("ans", "ass", "ans")]
)
def test_a_file_that_fits_two_layouts_names_both(load, axes, read, meant):
    arrays = {"P": np.einsum(f"nsa->{axes}", RING), "R": PAYS}
    with pytest.warns(UserWarning, match=f"layout='{meant}'.*'{read}' silences"):
        assert value(load(arrays, horizon=2)) == 0
    assert value(load(arrays, horizon=2, layout=meant)) == 1
    assert value(load(arrays, horizon=2, layout=read)) == 0


def test_stages_and_matrices_may_fit_two_layouts_too(load):
    with pytest.warns(UserWarning, match="layout='hnsa'"):
        load({"P": np.stack([RING] * 2), "R": PAYS})
    matrices = [scipy.sparse.csr_matrix(RING[..., action]) for action in range(2)]
    for given_as in matrices, np.fromiter((x.toarray() for x in matrices), object):
        with pytest.warns(UserWarning, match="layout='ans'"):
            rl.MDP.from_arrays(given_as, PAYS, horizon=2)
        assert value(rl.MDP.from_arrays(given_as, PAYS, horizon=2, layout="ans")) == 1


def test_a_cell_array_may_fit_two_layouts(tmp_path):
    scipy.io.savemat(
        tmp_path / "m.mat", {"P": np.fromiter(RING.transpose(2, 0, 1), object), "R": PAYS}
    )
    with pytest.warns(UserWarning, match="layout='ans'"):
        rl.load_mdp(tmp_path / "m.mat", horizon=2)


def test_symmetric_transitions_are_one_model_unless_their_rewards_differ():
    walk = ((RING + RING.swapaxes(0, 1)) / 2).transpose(0, 2, 1)
    rl.MDP.from_arrays(walk, PAYS, horizon=2)
    rl.MDP.from_arrays(walk, walk, horizon=2)
    on_arrival = np.broadcast_to([0, 1, 0], walk.shape)
    rl.MDP.from_arrays(walk, on_arrival, horizon=2, reward_layout="sas")
    with pytest.warns(UserWarning, match="layout='nas'"):
        rl.MDP.from_arrays(walk, on_arrival, horizon=2)


def test_a_cube_gets_one_notice_that_names_the_next_state_first():
    shifts = np.stack([np.roll(np.eye(3), step, 1) for step in range(3)], 1)
    for cube in shifts, shifts[:, ::-1]:  # the first is the same as [A, S, S]
        (notice,) = notices(lambda x=cube: rl.MDP.from_arrays(x, np.eye(3), horizon=2))
        assert "layout='nas'" in notice


def test_unavailable_actions_need_no_sum_in_either_layout():
    line = np.stack([np.eye(3, k=1), np.eye(3)], 1)  # moving on is impossible at the end
    with pytest.warns(UserWarning, match="layout='nas'"):
        rl.MDP.from_arrays(line, np.zeros((3, 2)), horizon=2, available="nonzero")
    # Transposed, it would be impossible at the start, where the mask allows it.
    rl.MDP.from_arrays(line, np.zeros((3, 2)), horizon=2, available=line.any(-1))


@given(st.integers(0, 999), st.sampled_from(["any", "doubly stochastic", "symmetric"]))
def test_the_layout_notice_comes_when_the_transpose_is_another_model(seed, kind):
    rng = np.random.default_rng(seed)
    moves = [rng.choice(4, 4, replace=kind == "any") for _ in range(4)]
    chances = np.eye(4)[np.reshape(moves, (2, 2, 4))].mean(0).swapaxes(0, 1)
    chances = (chances + chances.T) / 2 if kind == "symmetric" else chances
    expected = np.allclose(chances.sum(0), 1) and not np.allclose(chances, chances.T)
    assert len(notices(lambda: rl.MDP.from_arrays(chances, np.ones(4), horizon=2))) == expected


# Action 0 swaps the two states at a cost of 1. Action 1 has rows of zeros.
SWAP = np.stack([1 - np.eye(2), np.zeros((2, 2))], 1)
EXIT = np.array([[-1.0, 0], [-1, 10]])
ZERO_ROWS = {"horizon": 2, "available": "nonzero"}
LOST = r"never paid, such as the 10 of state .*, action .*stays put.*make its reward 0 or -inf"


def exit_notices(rewards, **options):
    options |= ZERO_ROWS | {"layout": "sas"}
    found = notices(lambda: rl.MDP.from_arrays(SWAP, rewards, **options))
    return [notice for notice in found if "available in no state" not in notice]


@pytest.mark.filterwarnings("ignore:.*available in no state")
def test_every_reader_mentions_the_reward_of_a_row_of_zeros(load, tmp_path):
    pairs = [0, 0, 1, 1], [0, 1, 0, 1], SWAP.reshape(4, 2), EXIT.ravel()
    arrays, by_outcome = {"P": SWAP, "R": EXIT}, EXIT[..., None].repeat(2, -1)
    for make in (
        lambda: rl.MDP.from_arrays(SWAP, EXIT, layout="sas", **ZERO_ROWS),
        lambda: rl.MDP.from_arrays(
            SWAP, by_outcome, layout="sas", reward_layout="sas", **ZERO_ROWS
        ),
        lambda: rl.MDP.from_pairs(*pairs, **ZERO_ROWS),
        lambda: load(arrays, layout="sas", **ZERO_ROWS),
        lambda: load(arrays | {"available": np.ones((2, 2))}, layout="sas", **ZERO_ROWS),
        lambda: table(tmp_path, "0,0,1,1,-1", "1,0,0,1,-1", "1,1,1,0,10", **ZERO_ROWS),
    ):
        with pytest.warns(UserWarning, match=LOST):
            assert value(make()) == -2
    load(arrays | {"available": SWAP.any(-1)}, layout="sas", **ZERO_ROWS)


def test_an_exit_written_as_advised_is_paid():
    chances = np.pad(SWAP, [(0, 1), (0, 0), (0, 1)])
    chances[1, 1, 2] = chances[2, :, 2] = 1
    mdp = rl.MDP.from_arrays(chances, np.pad(EXIT, [(0, 1), (0, 0)]), layout="sas", **ZERO_ROWS)
    assert value(mdp) == 9


@pytest.mark.parametrize("costs", [False, True])
@pytest.mark.parametrize(
    ("marks", "count"),
    [
        ([0, 0], 0),
        ([-np.inf, np.inf], 0),
        ([np.nan, 0], 0),
        ([-1.5, -1.5], 0),
        ([0, -999], 0),
        ([0, -1.5], 1),  # as an exit, it beats two steps
        ([-1, -1], 1),
        ([-5, -6], 1),
        ([10, 10], 1),
        ([-999, 10], 1),
    ],
)
def test_only_the_usual_marks_of_forbidden_actions_are_quiet(marks, count, costs):
    rewards = np.column_stack([[-1, -1], marks])
    assert len(exit_notices(-rewards if costs else rewards, costs=costs)) == count


def test_a_state_with_only_zeros_mentions_its_reward():
    chances = np.array([[[0, 1]], [[0, 0]]])
    found = notices(lambda: rl.MDP.from_arrays(chances, [-1, 10], **ZERO_ROWS))
    assert any("the 10 of state 1" in notice for notice in found)


# The cycle 0, 1, 2, which is meant to end in state 2.
CYCLE = {"P": np.roll(np.eye(3), 1, 1)[:, None], "R": np.array([[-1.0], [6], [0]])}
LAST = np.arange(3) == 2
EIGHT = {"horizon": 8, "layout": "sas"}


@pytest.mark.parametrize(
    "flags",
    [
        {"is_terminal": LAST},
        {"is_terminal": LAST.astype(float)},
        {"terminal": LAST},
        {"done": LAST},
        {"dead": LAST},
        {"terminal_states": np.array([2])},
    ],
    ids=str,
)
def test_flags_of_terminal_states_are_no_rewards_and_no_start(load, flags):
    with pytest.warns(UserWarning, match="where episodes end, make every action in those states"):
        assert value(load(CYCLE | flags, **EIGHT)) == 15


def test_terminal_states_written_as_advised_end_the_episode(load):
    chances = np.where(LAST[:, None, None], np.eye(3)[:, None], CYCLE["P"])
    assert value(load(CYCLE | {"P": chances}, **EIGHT)) == 5


def test_flags_for_steps_are_no_mask_of_actions(load):
    with pytest.warns(UserWarning, match="Ignored done in the file.*where episodes end"):
        mdp = load({"P": RING, "R": PAYS, "done": PAYS > 0}, horizon=2, layout="nsa")
    assert mdp.available.all()


def test_booleans_are_never_terminal_rewards_in_silence(load):
    with pytest.raises(ValueError, match=r"is_terminal marks states.*stay put and pay 0"):
        load(CYCLE | {"is_terminal": LAST}, names={"terminal_rewards": "is_terminal"}, **EIGHT)
    for make in (
        lambda: load(CYCLE | {"goal": LAST}, names={"terminal_rewards": "goal"}, **EIGHT),
        lambda: load(CYCLE, terminal_rewards=LAST.tolist(), **EIGHT),
        lambda: rl.MDP.from_arrays(*CYCLE.values(), terminal_rewards=LAST, **EIGHT),
    ):
        with pytest.warns(UserWarning, match=r"holds booleans.*stay put and pay 0"):
            assert value(make()) == 16
    assert value(load(CYCLE, terminal_rewards=LAST.astype(int), **EIGHT)) == 16


def test_a_column_of_flags_is_offered_as_done(tmp_path):
    rows = "0,0,1,1,-1,no", "1,0,2,1,6,yes", "2,0,0,1,0,no"
    options = {"header": "s,a,s_next,p,r,is_terminal", "horizon": 8}
    with pytest.warns(UserWarning, match="'is_terminal'.*done.*--names ROLE=NAME"):
        table(tmp_path, *rows, **options)
    assert value(table(tmp_path, *rows, names={"done": "is_terminal"}, **options)) == 5


def test_gaps_between_action_numbers_earn_a_notice(load):
    chances, paid = np.array([[0.5, 0.5], [0, 1], [0, 1]]), np.array([5.0, 10, -1])
    with pytest.warns(
        UserWarning, match=r"499 of the 501 actions .*: 0, 1, 2, \.\.\..*without gaps"
    ):
        gapped = rl.MDP.from_pairs([0, 0, 1], [100, 500, 100], chances, paid, horizon=2)
    assert value(gapped) == 9.5
    pairs = {"s_indices": np.array([0, 0, 1]), "a_indices": np.array([0, 2, 0])}
    with pytest.warns(UserWarning, match="1 of the 3 actions are available in no state: 1"):
        load(pairs | {"Q": chances, "R": paid}, horizon=2)


def test_a_terminal_state_makes_no_action_available(tmp_path):
    for make, name in (
        (lambda: table(tmp_path, "a,go,b,1,1", "a,fly,b,1,-inf", horizon=2), "fly"),
        (lambda: rl.MDP.from_arrays([[-1, 0]], [[1, -np.inf]], horizon=2), "1"),
        (lambda: rl.MDP.from_arrays([[-1, 0]], [[1, 1]], horizon=2, available=[[0, 1]]), "0"),
        (
            lambda: rl.from_gymnasium(
                [[[(1, 0, 1, True)], [(1, 0, -np.inf, False)]]], horizon=2, initial=0
            ),
            "1",
        ),
    ):
        with pytest.warns(UserWarning, match=f"available in no state: {name}"):
            assert value(make()) > 0
