"""Arrays from other tools: pymdptoolbox's lists, .npz archives and MATLAB files."""

import io
import struct
import zipfile
import zlib

import mdptoolbox.example
import mdptoolbox.mdp
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import jaxopt_rl as rl
from jaxopt_rl.mdp import limits

P, R = mdptoolbox.example.forest(S=5)  # [A, S, S] and [S, A]
SPARSE = [scipy.sparse.csr_matrix(matrix) for matrix in P]


def cell(matrices):
    row = np.empty(len(matrices), object)
    for i, matrix in enumerate(matrices):
        row[i] = matrix
    return row


@pytest.fixture(params=[".npz", ".mat"])
def path(request, tmp_path):
    return tmp_path / f"model{request.param}"


def save(path, **arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        scipy.io.savemat(path, arrays, do_compression=True)
    return path


def assert_is_forest(mdp):
    oracle = mdptoolbox.mdp.FiniteHorizon(P, R, 1, 8)
    oracle.run()
    np.testing.assert_allclose(rl.solve(mdp).values, oracle.V.T, rtol=1e-5)


def test_forest_agrees_with_pymdptoolbox():
    assert_is_forest(rl.MDP.from_arrays(P, R, horizon=8, layout="ass"))
    sparse = mdptoolbox.example.forest(S=5, is_sparse=True)
    assert_is_forest(rl.MDP.from_arrays(*sparse, horizon=8))


def test_sparse_matrices_are_never_made_dense():
    # Dense, these transitions would take 160 GB.
    mdp = rl.MDP.from_arrays(*mdptoolbox.example.forest(S=100_000, is_sparse=True), horizon=2)
    assert mdp.spec(1).successors.shape == (100_000, 2, 2)
    assert rl.solve(mdp).values[0, -1] == pytest.approx(4 + 0.9 * 4)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2), (1, 2, 0)])
def test_the_only_layout_that_fits_is_used(path, axes):
    assert_is_forest(rl.load_mdp(save(path, T=P.transpose(axes), rewards=R), horizon=8))


def test_two_layouts_are_never_guessed(path):
    transitions, rewards = mdptoolbox.example.forest(S=2)
    save(path, P=transitions, R=rewards)
    with pytest.raises(ValueError, match=r"layout \(--layout\): sas, ass, ssa"):
        rl.load_mdp(path, horizon=3)
    loaded, _ = rl.load_mdp(path, horizon=3, layout="ass").to_arrays()
    np.testing.assert_allclose(loaded, transitions.swapaxes(0, 1))


def test_horizon_start_and_mask_come_from_the_file(path):
    first = int(path.suffix == ".mat")
    mask = np.arange(10).reshape(5, 2) != 3
    save(path, P=P, R=R, T=30, H=8.0, initial=2, available=mask)
    mdp = rl.load_mdp(path)
    assert (mdp.horizon, mdp.initial.argmax()) == (8, 2 - first)
    np.testing.assert_array_equal(mdp.available, mask)
    save(path, transitions=np.stack([P] * 8), R=R, initial=np.full(5, 0.2))
    assert_is_forest(rl.load_mdp(path))
    np.testing.assert_allclose(rl.load_mdp(path).initial, 0.2)
    assert rl.load_mdp(path, initial="4").initial.argmax() == 4 - first


def test_reward_shapes(path):
    by_state = rl.load_mdp(save(path, P=P, R=np.arange(5)), horizon=1)
    np.testing.assert_array_equal(by_state.rewards[:, 1], np.arange(5))
    with pytest.raises(ValueError, match="reward_layout='as'"):
        rl.load_mdp(save(path, P=P, R=R.T), horizon=8)
    assert_is_forest(rl.load_mdp(path, horizon=8, reward_layout="as"))


def test_matlab_cells_of_sparse_and_dense_matrices(tmp_path):
    payoffs = [scipy.sparse.csr_matrix(np.tile(R[:, [a]], 5)) for a in range(2)]
    for rewards in (cell(payoffs), scipy.sparse.csr_matrix(R)):
        path = save(tmp_path / "model.mat", P=cell([SPARSE[0], P[1]]), R=rewards)
        mdp = rl.load_mdp(path, horizon=8)
        assert_is_forest(mdp)
    assert mdp.action_names == ("1", "2")
    with pytest.raises(ValueError, match="one row of matrices"):
        rl.load_mdp(save(path, P=cell(["left", "right"]), R=R), horizon=8)


def test_matrices_side_by_side_are_read_as_advised(tmp_path):
    wide = np.hstack(P.swapaxes(1, 2))
    with pytest.raises(ValueError, match=r"P.reshape\(5, -1, 5\).*reshape\(P, 5, 5, \[\]\)"):
        rl.load_mdp(save(tmp_path / "m.mat", P=scipy.sparse.csc_array(wide), R=R), horizon=8)
    assert_is_forest(rl.MDP.from_arrays(wide.reshape(5, -1, 5), R, horizon=8, layout="nas"))
    as_in_matlab = wide.reshape(5, 5, -1, order="F")
    assert_is_forest(rl.MDP.from_arrays(as_in_matlab, R, horizon=8, layout="nsa"))


def test_matlab_sparse_logical_mask(tmp_path):
    # MATLAB files list these as logical, not as sparse.
    mask = np.ones((5, 2), bool)
    mask[2, 1] = False
    path = save(tmp_path / "model.mat", P=P, R=R, available=scipy.sparse.csc_array(mask))
    assert (rl.load_mdp(path, horizon=8).available == mask).all()


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"P": P, "costs": R}, {}, "R or rewards, but the file holds P, costs"),
        ({"P": P, "T": P, "R": R}, {}, "Both P and T"),
        ({"P": P[0], "R": R}, {}, r"shape \(5, 5\)"),
        ({"P": np.hstack(P.swapaxes(1, 2)), "R": R}, {}, r"columns that sum to 1.*\[P1 P2"),
        ({"P": np.vstack(P), "R": R}, {}, "rows that sum to 1, but no axis for the action"),
        ({"P": P, "R": R}, {"layout": "sas"}, "layout='sas' means .* It fits ass"),
        ({"P": P, "R": R}, {"horizon": None}, "does not give a horizon"),
        ({"P": P, "R": R}, {"initial": 9}, "not a state"),
        ({"P": P.swapaxes(1, 2), "R": R}, {}, "sum to 0.5, not 1"),
        ({"P": P, "R": R * np.nan}, {}, "NaN"),
    ],
)
def test_refusals_name_the_cause(path, arrays, options, message):
    with pytest.raises(ValueError, match=message):
        rl.load_mdp(save(path, **arrays), **{"horizon": 8, **options})


def test_messages_count_as_the_file_does(path):
    leaky = P.copy()
    leaky[1, 3] *= 0.9
    place = "state 4, action 2" if path.suffix == ".mat" else "state 3, action 1"
    with pytest.raises(ValueError, match=f"{place} sum to 0.9"):
        rl.load_mdp(save(path, P=leaky, R=R), horizon=8)


def test_damaged_files(path):
    whole = save(path, P=P, R=R).read_bytes()
    for content in (b"", b"# Created by Octave\n" * 20, whole[:-30]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged, or is not"):
            rl.load_mdp(path, horizon=8)


def test_pickles_are_never_loaded(tmp_path):
    with pytest.raises(ValueError, match="P holds pickled"):
        rl.load_mdp(save(tmp_path / "model.npz", P=cell(SPARSE), R=R), horizon=8)


@pytest.mark.parametrize(("shape", "kind"), [((10**6, 4, 10**6), "<f8"), ((10**4,), "<U99999999")])
def test_a_huge_array_in_a_small_archive_is_not_allocated(tmp_path, shape, kind):
    path, header = save(tmp_path / "model.npz", R=R), io.BytesIO()
    fields = {"descr": kind, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("P.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"P would .* the limit is"):
        rl.load_mdp(path, horizon=8)


def test_too_many_outcomes_are_refused_before_they_are_listed(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OUTCOMES", 14)
    with pytest.raises(ValueError, match="15 nonzero entries; the limit is 14"):
        rl.load_mdp(save(path, P=P, R=R), horizon=8)


def test_huge_matlab_variables_are_not_allocated(tmp_path):
    path = save(tmp_path / "model.mat", P=P, R=scipy.sparse.csc_matrix((10**9, 2)))
    with pytest.raises(ValueError, match=r"rewards has shape \(1000000000, 2\)"):
        rl.load_mdp(path, horizon=8)

    # A cell array of shape (1, 2) whose tag announces 4 GB.
    content = save(path, P=cell(SPARSE), R=R).read_bytes()
    end = 136 + struct.unpack("<I", content[132:136])[0]
    inner = zlib.decompress(content[136:end])
    packed = zlib.compress(inner[:4] + struct.pack("<I", 4 * 10**9) + inner[8:])
    path.write_bytes(content[:132] + struct.pack("<I", len(packed)) + packed + content[end:])
    with pytest.raises(ValueError, match="P would unpack to 4,000,000,000 bytes"):
        rl.load_mdp(path, horizon=8)
