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
from tests.mdp.reference import optimum, value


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
    with pytest.warns(UserWarning, match="layout='nas'"):
        rl.MDP.from_arrays(walk, np.broadcast_to([0, 1, 0], walk.shape), horizon=2)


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
