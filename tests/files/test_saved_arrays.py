"""NumPy and MATLAB files with the names and forms that people really give them."""

import tracemalloc

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import jaxopt_rl as rl
from tests.files.matlab import append_object, save_v73
from tests.mdp.reference import FINAL, MASK, PAID, START, A, H, P, R, S, optimum, value

ZEROED = P * MASK[..., None]
STATES, ACTIONS = np.nonzero(MASK)
FOLLOWING = np.array([[-1, 0, 2], [2, 1, 1], [2, 3, 0], [-1, 3, 1]])


@pytest.fixture(params=["npz", "v7", "v7.3"])
def save(request, tmp_path):
    def save(stem="model", **arrays):
        path = tmp_path / f"{stem}.{'npz' if request.param == 'npz' else 'mat'}"
        if request.param == "v7.3":
            return save_v73(path, **arrays)
        if request.param == "npz":
            np.savez_compressed(path, **arrays)
        else:
            scipy.io.savemat(path, arrays, do_compression=True)
        return path

    save.first = int(request.param != "npz")
    return save


matlab_only = pytest.mark.parametrize("save", ["v7", "v7.3"], indirect=True)


def load(path, **options):
    return value(rl.load_mdp(path, **{"horizon": H, **options}))


def test_own_keys_are_advised_and_then_read(save):
    path = save(r_mat=PAID, tx_mat=P, d_0=START, Q=np.zeros((S, A)))
    advice = "holds .*tx_mat.*--names transitions=NAME"
    with pytest.raises(ValueError, match=advice):
        load(path)
    names = {"transitions": "tx_mat", "rewards": "r_mat"}
    assert load(path, names=names, ignore=["Q"]) == optimum(P, PAID, start=START)
    with pytest.raises(ValueError, match="transitions must be saved as tx, but"):
        load(path, names=names | {"transitions": "tx"})
    with pytest.raises(ValueError, match="Did you mean 'transitions'"):
        load(path, names={"transition": "tx_mat"})


@pytest.mark.parametrize("key", ["d_0", "initial_state_distribution", "start", "InitialProbs"])
def test_the_start_is_read_under_its_usual_names(save, key):
    assert load(save(P=P, R=R, **{key: START})) == optimum(start=START)


def test_what_only_looks_like_a_start(save):
    with pytest.raises(ValueError, match=r"P0 is read as the initial, unless .*--ignore P0"):
        load(path := save(P=P, R=R, P0=P[:, 0]))
    assert load(path, ignore="P0") == optimum()
    with pytest.raises(ValueError, match=r"Both .* could be the initial"):
        load(path := save(P=P, R=R, d0=START, p0=START[::-1]))
    assert load(path, initial=save.first) == optimum()
    with pytest.raises(ValueError, match=r"p0 is read as the initial.*sums to 11.5"):
        load(save(P=P, R=R, p0=FINAL))


def test_h_is_a_terminal_reward_unless_it_is_one_number(save):
    by_action = P.swapaxes(0, 1)
    assert load(save(P=by_action, R=R, h=FINAL)) == optimum(final=FINAL)
    assert load(save(P=by_action, R=R, h=FINAL, H=H), horizon=None) == optimum(final=FINAL)
    assert load(save(P=by_action, R=R, h=H), horizon=None) == optimum()
    labelled = {i + save.first: x for i, x in enumerate(FINAL)}
    assert load(save(P=P, R=R), terminal_rewards=labelled) == optimum(final=FINAL)


def test_unavailable_actions(save):
    assert load(save(P=ZEROED, R=np.where(MASK, R, -np.inf))) == optimum(mask=MASK)
    path = save(P=ZEROED.swapaxes(0, 1), R=R * MASK)
    with pytest.raises(ValueError, match="--available nonzero"):
        load(path)
    assert load(path, available="nonzero") == optimum(mask=MASK)


@pytest.mark.parametrize("layout", ["nas", "ans"])
def test_the_next_states_axis_first(save, layout):
    path = save(T=np.asfortranarray(np.einsum(f"san->{layout}", P)), R=R)
    with pytest.raises(ValueError, match=f"--layout {layout}"):
        load(path)
    assert load(path, layout=layout) == optimum()


def test_costs_in_a_second_file(save):
    path, costs = save(P=ZEROED.transpose(0, 2, 1)), save("costs", G=np.where(MASK, -R, np.inf))
    with pytest.raises(ValueError, match="--rewards FILE"):
        load(path)
    with pytest.raises(ValueError, match=r"costs\.\w+: .*--costs"):
        load(path, rewards=costs)
    assert load(path, rewards=costs, costs=True) == optimum(mask=MASK)


def test_costs_that_are_named_as_rewards_are_refused(save):
    path, names = save(P=P, step_cost=R), {"rewards": "step_cost"}
    with pytest.raises(ValueError, match=r"step_cost would be read as rewards.*--costs"):
        load(path, names=names)
    with pytest.raises(ValueError, match=r"costs\.\w+ would be read as rewards"):
        load(save("chances", P=P), rewards=save("costs", R=R))
    assert load(path, names=names, costs=False) == optimum()
    assert load(path, names=names, costs=True) == optimum(P, -R)


def test_rewards_in_a_second_file_of_any_kind(save, tmp_path):
    path, first = save(P=P), save.first
    assert load(path, rewards=save("a", gain=R[:, 0])) == optimum(P, R[:, :1])
    assert load(path, rewards=save("b", R=PAID, h=FINAL)) == optimum(P, PAID, final=FINAL)
    np.save(tmp_path / "R.npy", R)
    assert load(path, rewards=tmp_path / "R.npy") == optimum()
    rows = (f"{a + first},{s + first},{R[s, a]}\n" for s, a in np.ndindex(S, A))
    (tmp_path / "R.csv").write_text("action,state,reward\n" + "".join(rows))
    assert load(path, rewards=tmp_path / "R.csv") == optimum()
    with pytest.raises(ValueError, match="where needs one column called 'model'"):
        load(path, rewards=tmp_path / "R.csv", where={"model": 1})


def test_two_npy_files(tmp_path):
    np.save(tmp_path / "chances.npy", P.astype(">f4"))
    np.save(tmp_path / "paid.npy", R)
    assert load(tmp_path / "chances.npy", rewards=tmp_path / "paid.npy") == optimum()


def test_state_action_pairs(save):
    rows = scipy.sparse.csc_array(P[MASK]) if save.first else P[MASK]
    pairs = {"s_indices": STATES + save.first, "a_indices": ACTIONS + save.first}
    with pytest.raises(ValueError, match="No role was found for fuel,"):
        load(save(**pairs, R=R[MASK], Q=rows, fuel=R[MASK]))
    assert load(save(**pairs, R=R[MASK], Q=rows, beta=1.0)) == optimum(mask=MASK)
    with pytest.raises(ValueError, match="also needs its actions"):
        load(save(s_indices=STATES, R=R[MASK], Q=rows))
    with pytest.raises(ValueError, match="states must be whole numbers"):
        load(save(**pairs | {"s_indices": STATES + 1 + save.first}, R=R[MASK], Q=rows))


def test_a_table_of_next_states(save):
    chances = np.eye(S + 1)[np.vstack([FOLLOWING, [-1] * A])]
    table = np.where(FOLLOWING < 0, -1, FOLLOWING + save.first)
    expected = optimum(chances, np.vstack([R, [0] * A]), start=np.append(START, [0]))
    assert load(save(transitions=table, rewards=R, d0=START)) == expected
    with pytest.raises(ValueError, match="must be whole numbers from"):
        load(save(transitions=np.where(FOLLOWING < 0, -1, FOLLOWING + 1 - save.first), rewards=R))


def test_matlab_objects_are_skipped(tmp_path):
    arrays = {"P": P.transpose(0, 2, 1), "R": R, "initial": 2}
    scipy.io.savemat(tmp_path / "old.mat", arrays)
    expected = optimum(start=np.eye(S)[1])
    assert load(append_object(append_object(tmp_path / "old.mat", "title"), "date")) == expected
    scipy.io.savemat(tmp_path / "old.mat", {"P": P, "R": R})
    with pytest.raises(ValueError, match="initial is a MATLAB object"):
        load(append_object(tmp_path / "old.mat", "initial"))
    assert load(save_v73(tmp_path / "new.mat", **arrays, title="A model")) == expected


@matlab_only
def test_structs_and_cells(save):
    cells = np.fromiter([scipy.sparse.csc_array(P[:, 0]), P[:, 1], P[:, 2]], object)
    model = {"P": cells, "R": scipy.sparse.csc_array(R), "d0": START}
    assert load(save(study={"mdp": model}, H=H), horizon=None) == optimum(start=START)
    path = save(one=model, two={"P": P, "R": -R})
    with pytest.raises(ValueError, match=r"Both one.P and two.P .*--names transitions=NAME"):
        load(path)
    assert load(path, ignore=["one"]) == optimum(P, -R)
    path = save(P=P, R=R, settings={"d0": START})
    with pytest.raises(ValueError, match=r"No role was found for settings\.d0"):
        load(path)
    assert load(path, names={"initial": "settings.d0"}) == optimum(start=START)


@matlab_only
def test_a_cell_of_rewards_is_by_action_even_if_the_shape_is_square(save):
    chances, paid = np.full((A, A, A), 1 / A), PAID[:A, :, :A]
    path = save(P=chances, R=np.fromiter(paid.swapaxes(0, 1), object))
    assert load(path, layout="sas") == optimum(chances, paid)


def test_a_vast_variable_of_version_7_3_is_not_allocated(tmp_path):
    with pytest.raises(ValueError, match="P would need"):
        load(save_v73(tmp_path / "model.mat", P=(10**5, 2, 10**5), R=(10**5, 2)))
    cells = np.fromiter([(10**4, 10**4)] * 2, object)
    with pytest.raises(ValueError, match="would unpack to 1,600,000,000 bytes"):
        load(save_v73(tmp_path / "model.mat", P=cells, R=(10**4, 2)))


VAST = np.broadcast_to(np.float32(0), (2000, 2, 2000))  # 32 MB, which packs into 32 KB


@pytest.mark.parametrize(
    ("saved", "change", "message"),
    [
        (False, {"P": VAST}, "rewards has shape"),
        (False, {"R": VAST}, "rewards has shape"),
        (False, {"P": VAST, "R": VAST}, "only zeros"),
        (False, {"available": VAST}, "as the available it must have"),
        (False, {"initial": VAST}, "as the initial it must have"),
        (True, {"probabilities": VAST}, "probabilities has shape"),
        (True, {"observations": VAST}, "observations has shape"),
        (True, {"jaxopt_rl_format": VAST}, "jaxopt_rl_format has shape"),
    ],
)
def test_a_small_archive_is_refused_before_it_is_unpacked(tmp_path, saved, change, message):
    path, arrays = tmp_path / "model.npz", {"P": P, "R": R}
    if saved:
        rl.save_mdp(path, rl.MDP.from_arrays(P, R, horizon=H))
        with np.load(path) as file:
            arrays = dict(file)
    np.savez_compressed(path, **arrays | change)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            rl.load_mdp(path, horizon=H)
        assert tracemalloc.get_traced_memory()[1] < VAST.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.npz", {"where": {"id": 1}}, "where does not apply"),
        ("model.npz", {"names": ["state"]}, "Only a table with no header"),
        ("model.npz", {"rewards": R}, "must be the path of a file"),
        ("saved.npz", {"costs": True}, "costs does not apply.*save_mdp"),
        ("model.parquet", {}, r"\.csv, \.tsv, \.npz, \.npy, \.mat"),
        ("model.pomdp", {}, "one row for each outcome"),
    ],
)
def test_options_that_would_do_nothing_are_refused(tmp_path, name, options, message):
    np.savez(tmp_path / "model.npz", P=P, R=R)
    rl.save_mdp(tmp_path / "saved.npz", rl.MDP.from_arrays(P, R, horizon=H))
    with pytest.raises(ValueError, match=message):
        load(tmp_path / name, **options)


def test_a_terminal_key_has_the_sign_of_its_name(save):
    assert load(save(P=P, costs=-R, terminal_rewards=FINAL), costs=True) == optimum(final=FINAL)
    assert load(save(P=P, costs=-R, final_cost=-FINAL), costs=True) == optimum(final=FINAL)
    assert load(save(P=P, R=-R, h=-FINAL), costs=True) == optimum(final=FINAL)
    assert load(save(P=P, R=R, terminal_cost=-FINAL)) == optimum(final=FINAL)
    path, names = save(P=P, R=R, end_penalty=-FINAL), {"terminal_rewards": "end_penalty"}
    with pytest.raises(ValueError, match="end_penalty would be read as rewards"):
        load(path, names=names)
    assert load(path, names=names, costs=False) == optimum(final=-FINAL)


def test_rewards_are_not_taken_for_costs(save):
    with pytest.raises(ValueError, match=r"Both . and . .*--names rewards=NAME"):
        load(save(P=P, R=R, C=2 * R), costs=True)
    with pytest.raises(ValueError, match=r'names={"rewards": "rewards"}'):
        load(path := save(P=P, rewards=R), costs=True)
    assert load(path, costs=True, names={"rewards": "rewards"}) == optimum(P, -R)


@matlab_only
def test_a_cube_of_rewards_beside_a_cell_array_is_refused(save):
    chances, paid = np.full((A, A, A), 1 / A), PAID[:A, :, :A]
    path = save(P=np.fromiter(chances, object), R=paid.transpose(0, 2, 1))
    with pytest.raises(ValueError, match="reward_layout='ssa'"):
        load(path, layout="ass")
    assert load(path, reward_layout="ssa") == optimum(chances, paid)


def test_a_mask_in_the_file_is_not_lost(save):
    even = np.arange(S)[:, None] % 2 == 0
    path = save(P=P * (MASK | even)[..., None], R=R * MASK, available=MASK | ~even)
    np.testing.assert_array_equal(rl.load_mdp(path, horizon=H, available="nonzero").available, MASK)


@pytest.mark.parametrize("junk", [99, np.nan, 0])
def test_a_forbidden_action_needs_no_next_state(save, junk):
    table, expected = np.where(MASK, FOLLOWING % S + save.first, junk), np.eye(S)[FOLLOWING % S]
    assert load(save(P=table, R=np.where(MASK, R, -np.inf))) == optimum(expected, mask=MASK)
    path = save(P=table, C=np.where(MASK, -R, np.inf))
    assert load(path, costs=True) == optimum(expected, mask=MASK)


@matlab_only
def test_pairs_with_a_state_0_count_from_0(save):
    path = save(s_indices=STATES, a_indices=ACTIONS, R=R[MASK], Q=P[MASK], s0=2)
    assert load(path) == optimum(mask=MASK, start=np.eye(S)[2])
