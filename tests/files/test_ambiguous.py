"""Models that may mean something other than what is read: the refusal, and that its cures work."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from tests.files.conftest import CYCLE, EIGHT, LAST, table
from tests.mdp.reference import value


def refusal(make):
    try:
        make()
    except ValueError as error:
        return str(error)
    return ""


# [next, state, action]: action 0 moves round a ring, and action 1 stays. State 1 pays 1.
RING = np.stack([np.roll(np.eye(3), 1, 0), np.eye(3)], -1)
PAYS = np.tile([[0.0], [1], [0]], 2)


@pytest.mark.parametrize(
    ("axes", "read", "meant"), [("nsa", "ssa", "nsa"), ("nas", "sas", "nas"), ("ans", "ass", "ans")]
)
def test_a_file_that_fits_two_layouts_names_both(load_arrays, axes, read, meant):
    arrays = {"P": np.einsum(f"nsa->{axes}", RING), "R": PAYS}
    with pytest.raises(ValueError, match=f"--layout {read}.*--layout {meant}"):
        load_arrays(arrays, horizon=2)
    assert value(load_arrays(arrays, horizon=2, layout=meant)) == 1
    assert value(load_arrays(arrays, horizon=2, layout=read)) == 0


def test_stages_and_matrices_may_fit_two_layouts_too(load_arrays):
    with pytest.raises(ValueError, match="layout='hnsa'"):
        load_arrays({"P": np.stack([RING] * 2), "R": PAYS})
    matrices = [scipy.sparse.csr_matrix(RING[..., action]) for action in range(2)]
    for given_as in matrices, np.fromiter((x.toarray() for x in matrices), object):
        with pytest.raises(ValueError, match="layout='ans'"):
            rl.MDP.from_arrays(given_as, PAYS, horizon=2)
        assert value(rl.MDP.from_arrays(given_as, PAYS, horizon=2, layout="ans")) == 1


def test_a_cell_array_may_fit_two_layouts(tmp_path):
    scipy.io.savemat(
        tmp_path / "m.mat", {"P": np.fromiter(RING.transpose(2, 0, 1), object), "R": PAYS}
    )
    with pytest.raises(ValueError, match="layout='ans'"):
        rl.load_mdp(tmp_path / "m.mat", horizon=2)


def test_symmetric_transitions_are_one_model_unless_their_rewards_differ():
    walk = ((RING + RING.swapaxes(0, 1)) / 2).transpose(0, 2, 1)
    rl.MDP.from_arrays(walk, PAYS, horizon=2)
    rl.MDP.from_arrays(walk, walk, horizon=2)
    on_arrival = np.broadcast_to([0, 1, 0], walk.shape)
    rl.MDP.from_arrays(walk, on_arrival, horizon=2, reward_layout="sas")
    with pytest.raises(ValueError, match="layout='nas'"):
        rl.MDP.from_arrays(walk, on_arrival, horizon=2)


def test_a_cube_names_the_next_state_first_too():
    shifts = np.stack([np.roll(np.eye(3), step, 1) for step in range(3)], 1)
    for cube in shifts, shifts[:, ::-1]:  # the first is the same as [A, S, S]
        with pytest.raises(ValueError, match="layout='nas'"):
            rl.MDP.from_arrays(cube, np.eye(3), horizon=2)


def test_unavailable_actions_need_no_sum_in_either_layout():
    line = np.stack([np.eye(3, k=1), np.eye(3)], 1)  # moving on is impossible at the end
    with pytest.raises(ValueError, match="layout='nas'"):
        rl.MDP.from_arrays(line, np.zeros((3, 2)), horizon=2, available="nonzero")
    # Transposed, it would be impossible at the start, where the mask allows it.
    rl.MDP.from_arrays(line, np.zeros((3, 2)), horizon=2, available=line.any(-1))


@given(st.integers(0, 999), st.sampled_from(["any", "doubly stochastic", "symmetric"]))
def test_the_layout_is_needed_when_the_transpose_is_another_model(seed, kind):
    rng = np.random.default_rng(seed)
    moves = [rng.choice(4, 4, replace=kind == "any") for _ in range(4)]
    chances = np.eye(4)[np.reshape(moves, (2, 2, 4))].mean(0).swapaxes(0, 1)
    chances = (chances + chances.T) / 2 if kind == "symmetric" else chances
    expected = np.allclose(chances.sum(0), 1) and not np.allclose(chances, chances.T)
    found = refusal(lambda: rl.MDP.from_arrays(chances, np.ones(4), horizon=2))
    assert ("two models" in found) == bool(found) == expected


# Action 0 swaps the two states at a cost of 1. Action 1 has rows of zeros.
SWAP = np.stack([1 - np.eye(2), np.zeros((2, 2))], 1)
EXIT = np.array([[-1.0, 0], [-1, 10]])
ZERO_ROWS = {"horizon": 2, "available": "nonzero"}
LOST = r"row of zeros of state .*, action .* has the reward 10.*`available`.*terminal"


def test_every_reader_refuses_the_reward_of_a_row_of_zeros(load_arrays, tmp_path):
    pairs = [0, 0, 1, 1], [0, 1, 0, 1], SWAP.reshape(4, 2), EXIT.ravel()
    arrays, by_outcome = {"P": SWAP, "R": EXIT}, EXIT[..., None].repeat(2, -1)
    for make in (
        lambda: rl.MDP.from_arrays(SWAP, EXIT, layout="sas", **ZERO_ROWS),
        lambda: rl.MDP.from_arrays(
            SWAP, by_outcome, layout="sas", reward_layout="sas", **ZERO_ROWS
        ),
        lambda: rl.MDP.from_pairs(*pairs, **ZERO_ROWS),
        lambda: load_arrays(arrays, layout="sas", **ZERO_ROWS),
        lambda: load_arrays(arrays | {"available": np.ones((2, 2))}, layout="sas", **ZERO_ROWS),
        lambda: table(tmp_path, "0,0,1,1,-1", "1,0,0,1,-1", "1,1,1,0,10", **ZERO_ROWS),
    ):
        with pytest.raises(ValueError, match=LOST):
            make()
    assert value(load_arrays(arrays | {"available": SWAP.any(-1)}, layout="sas", **ZERO_ROWS)) == -2


def test_an_exit_written_as_advised_is_paid():
    chances = np.pad(SWAP, [(0, 1), (0, 0), (0, 1)])
    chances[1, 1, 2] = 1
    rewards = np.pad(EXIT, [(0, 1), (0, 0)])
    assert value(rl.MDP.from_arrays(chances, rewards, layout="sas", terminal=2, **ZERO_ROWS)) == 9


@pytest.mark.parametrize("costs", [False, True])
@pytest.mark.parametrize(
    ("marks", "refused"),
    [
        ([0, 0], False),
        ([-np.inf, np.inf], False),
        ([np.nan, 0], False),
        ([0, -999], False),
        ([-5, -6], False),  # as exits, they are worse than two steps
        ([0, -1.5], True),
        ([-1.5, -1.5], True),
        ([-999, 10], True),
    ],
)
def test_a_row_of_zeros_may_hold_only_a_reward_that_no_policy_would_take(marks, refused, costs):
    rewards = np.column_stack([[-1, -1], marks]) * (-1 if costs else 1)
    options = ZERO_ROWS | {"layout": "sas", "costs": costs}
    assert (
        "row of zeros" in refusal(lambda: rl.MDP.from_arrays(SWAP, rewards, **options))
    ) == refused


def test_a_reward_by_state_is_an_exit_only_where_no_action_is_left():
    assert value(rl.MDP.from_arrays(SWAP, [3, 4], layout="sas", **ZERO_ROWS)) == 7
    with pytest.raises(ValueError, match="state 1, action 0 has the reward 10"):
        rl.MDP.from_arrays(np.array([[[0, 1]], [[0, 0]]]), [-1, 10], **ZERO_ROWS)


def test_booleans_are_no_terminal_rewards(load_arrays):
    for make in (
        lambda: load_arrays(CYCLE | {"goal": LAST}, names={"terminal_rewards": "goal"}, **EIGHT),
        lambda: load_arrays(CYCLE | {"terminal_cost": LAST}, **EIGHT),
        lambda: load_arrays(CYCLE, terminal_rewards=LAST.tolist(), **EIGHT),
    ):
        with pytest.raises(ValueError, match=r"holds booleans.*--terminal\)"):
            make()
    assert value(load_arrays(CYCLE, terminal_rewards=LAST.astype(int), **EIGHT)) == 16


def test_gaps_between_action_numbers_are_closed(load_arrays):
    chances, paid = np.array([[0.5, 0.5], [0, 1], [0, 1]]), np.array([5.0, 10, -1])
    gapped = rl.MDP.from_pairs([0, 0, 1], [100, 500, 100], chances, paid, horizon=2)
    assert (value(gapped), gapped.action_names) == (9.5, ("100", "500"))
    pairs = {"s_indices": np.array([0, 0, 1]), "a_indices": np.array([0, 2, 0])}
    mdp = load_arrays(
        pairs | {"Q": chances, "R": paid, "fuel": paid}, horizon=2, constraint="fuel", limit=99
    )
    assert (mdp.action_names, mdp.costs.tolist()) == (("0", "2"), [[5, 10], [-1, 0]])


def test_an_action_that_only_terminal_states_offer_is_dropped(tmp_path):
    features = np.array([[[0.25], [0.5]]])
    for mdp, name in (
        (table(tmp_path, "a,go,b,1,1", "a,fly,b,1,-inf", horizon=2), "go"),
        (rl.MDP.from_arrays([[-1, 0]], [[1, -np.inf]], horizon=2), "0"),
        (
            rl.from_gymnasium(
                [[[(1, 0, -np.inf, False)], [(1, 0, 1, True)]]], horizon=2, initial=0
            ),
            "1",
        ),
        (
            rl.MDP.from_arrays(
                [[0, -1]], [[9, 1]], horizon=2, available=[[0, 1]], features=features
            ),
            "1",
        ),
    ):
        assert (value(mdp), mdp.action_names) == (1, (name,))
    assert mdp.features.tolist() == [[[0.5]], [[0]]]
