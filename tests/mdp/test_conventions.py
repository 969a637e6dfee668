"""Arrays in memory as people write them, and the refusals of models that are not what was meant."""

import jax
import mdptoolbox.example
import mdptoolbox.mdp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from tests.mdp.reference import FINAL, MASK, PAID, A, H, P, R, S, model, optimum, value
from tests.support import keys

ZEROED = P * MASK[..., None]


def build(transitions=P, rewards=R, **options):
    return rl.MDP.from_arrays(transitions, rewards, **{"horizon": H, **options})


def boxed(matrices):
    return np.fromiter(matrices, object)


@given(
    seed=st.integers(0, 999),
    layout=st.sampled_from(["sas", "ass", "ssa", "nas", "ans", "nsa", "asn"]),
    marked=st.sampled_from(["infinity", "zeros", "mask"]),
    junk=st.sampled_from([0, np.nan, -3]),
    by_outcome=st.booleans(),
    costs=st.booleans(),
    final=st.booleans(),
)
def test_conventions_combine(seed, layout, marked, junk, by_outcome, costs, final):
    chances, paid, mask = model(seed)
    paid, sign = PAID if by_outcome else paid, -1 if costs else 1
    axes = layout if "n" in layout else "n".join(layout.rsplit("s", 1))
    transitions = np.where(mask[..., None], chances, 0 if marked == "zeros" else junk)
    marker = {"infinity": -np.inf, "zeros": 99 * junk}.get(marked, junk)
    rewards = sign * np.where(mask[..., None] if by_outcome else mask, paid, marker)
    mdp = build(
        np.einsum(f"san->{axes}", transitions),
        np.einsum(f"san->{axes}", rewards) if by_outcome else rewards,
        layout=layout,
        costs=costs,
        available={"zeros": "nonzero", "mask": mask}.get(marked),
        terminal_rewards=sign * FINAL if final else None,
    )
    assert value(mdp) == optimum(chances, paid, mask, FINAL * final)
    np.testing.assert_array_equal(mdp.available, mask[:, mask.any(0)])


@pytest.mark.parametrize(
    ("rewards", "options", "expected"),
    [
        (np.where(MASK, -R, np.inf), {"costs": True}, optimum(mask=MASK)),
        (PAID * MASK[..., None], {"available": "nonzero"}, optimum(P, PAID, MASK)),
        (R, {"available": MASK, "terminal_rewards": FINAL}, optimum(mask=MASK, final=FINAL)),
    ],
)
def test_traced_arrays_follow_the_same_conventions(rewards, options, expected):
    solve = jax.jit(lambda *arrays: rl.solve(build(*arrays, **options)).value)
    assert solve(ZEROED, rewards) == expected


def test_minus_infinity_counts_only_where_it_can_be_paid():
    assert value(build(P, np.where(P > 0, PAID, -np.inf))) == optimum(P, PAID)
    risky = np.where(~MASK[..., None] & (P.max(-1, keepdims=True) == P), -np.inf, PAID)
    assert value(build(P, risky)) == optimum(P, PAID, MASK)
    staged = np.stack([R] * H)
    staged[0, 0, :2] = -np.inf
    mdp = build(P, staged)
    assert (rl.solve(mdp).policy[0, 0], mdp.available.sum()) == (2, H * S * A - 2)


def test_terminal_rewards_agree_with_pymdptoolbox_and_are_paid_as_they_fall():
    oracle = mdptoolbox.mdp.FiniteHorizon(P.swapaxes(0, 1), R, 1, H, h=FINAL)
    oracle.run()
    mdp = build(terminal_rewards=FINAL)
    np.testing.assert_allclose(rl.solve(mdp).values[:-1], oracle.V.T[:-1], rtol=1e-5)
    states, paid = jax.jit(jax.vmap(lambda key: mdp.step(key, H - 1, 0, 0)))(keys(30))
    assert len(set(states.tolist())) > 1
    np.testing.assert_allclose(paid, R[0, 0] + FINAL[np.asarray(states)], rtol=1e-6)


def test_a_range_of_costs_is_negated_too():
    assert build(P, -R, costs=True, reward_range=(-2, 9)).reward_range.tolist() == [-9, 2]


def test_a_state_with_only_zero_rows_is_terminal():
    dead, loops, paid = P.copy(), P.copy(), R.copy()
    dead[2], loops[2], paid[2] = 0, np.eye(S)[2], 0
    mdp = build(dead, paid, available="nonzero")
    assert (value(mdp), mdp.terminal.tolist()) == (optimum(loops, paid), [0, 0, 1, 0])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.lil_array])
def test_pairs_in_any_order(form):
    states, actions = np.random.default_rng(0).permutation(np.argwhere(MASK)).T
    rows = form(P[states, actions]), -R[states, actions]
    mdp = rl.MDP.from_pairs(states, actions, *rows, horizon=H, costs=True, terminal_rewards=-FINAL)
    assert value(mdp) == optimum(mask=MASK, final=FINAL)


@pytest.mark.parametrize(
    ("states", "actions", "message"),
    [
        ([0, 0, 1], [1, 1, 0], "state 0 and action 1 is listed twice"),
        ([1, 1, 2], [0, 1, 0], "states must be whole numbers from 0 to 1, but one is 2"),
        ([0, 0, 1], [0, -1, 0], "actions must be whole numbers"),
        ([0, 0, 0], [0, 1, 2], "State 1 is in no pair"),
        ([0, 1], [0, 0], "one entry for each of the 3 rows"),
        ([0, 0, 1], [0, 10**9, 0], "the limit is"),
    ],
)
def test_bad_pairs(states, actions, message):
    with pytest.raises(ValueError, match=message):
        rl.MDP.from_pairs(states, actions, np.full((3, 2), 0.5), [1, 2, 3], horizon=2)


@given(st.integers(0, 999))
def test_a_table_of_next_states_matches_a_recursion(seed):
    following = np.random.default_rng(seed).integers(-1, S, (S, A))

    def best(state, steps):
        if state == -1 or steps == 0:
            return 0 if state == -1 else FINAL[state]
        return max(R[state, a] + best(following[state, a], steps - 1) for a in range(A))

    mdp = build(following, initial=np.eye(S)[1], terminal_rewards=FINAL, features=np.eye(S))
    assert value(mdp) == pytest.approx(best(1, H), abs=1e-5)
    assert mdp.num_states == len(mdp.features) == S + (-1 in following)


def test_matrices_in_any_container():
    dense, csr = list(P.swapaxes(0, 1)), scipy.sparse.csr_matrix
    mixed = [csr(dense[0]), dense[1].tolist(), scipy.sparse.dok_array(dense[2])]
    for transitions in boxed(dense), mixed, boxed(mixed), tuple(map(csr, dense)):
        for layout in None, "ass":
            assert value(build(transitions, csr(R), layout=layout)) == optimum()
    paid = list(PAID.swapaxes(0, 1))
    for rewards in boxed(paid), [csr(paid[0]), *paid[1:]], paid:
        assert value(build(mixed, rewards)) == optimum(P, PAID)
    turned = ([csr(matrix.T) for matrix in matrices] for matrices in (dense, paid))
    assert value(build(*turned, layout="ans")) == optimum(P, PAID)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": ZEROED}, r"sum to 0, .*available='nonzero'"),
        ({"transitions": P.transpose(2, 1, 0)}, r"layout='nas'"),
        ({"rewards": np.where(MASK, R, np.inf)}, r"action 1 is inf.*costs=True"),
        ({"rewards": np.where(MASK, R, -np.inf), "costs": True}, "cost of state 0, action 1"),
        ({"rewards": np.array([0, -np.inf, 0, 0])}, "Every action is forbidden.*state 1"),
        ({"transitions": np.full((S, A), S)}, "from 0 to 3 or -1 for the end, but one is 4"),
        ({"transitions": np.full((S, A), -2)}, "but one is -2"),
        ({"transitions": np.eye(S), "rewards": R[:, 0]}, "no axis for the action"),
        ({"transitions": [scipy.sparse.eye(S), np.eye(3)]}, r"must be matrices \[S, S\]"),
        ({"rewards": scipy.sparse.csr_matrix((10**6, 10**6))}, "the limit is"),
        ({"terminal_rewards": [1, 2]}, r"terminal_rewards has shape \(2,\)"),
        ({"rewards": boxed(R.T)}, "by action or by state"),
        ({"transitions": [scipy.sparse.eye(S)] * A, "layout": "sas"}, "ass or ans, not sas"),
        ({"transitions": P.reshape(S, -1)[:, :S].T, "rewards": R}, "columns that sum to 1"),
        ({"transitions": P.transpose(2, 1, 0).reshape(S, -1)}, r"columns.*\[P1 P2 .*'nas'"),
        ({"terminal_rewards": FINAL > 0}, "holds booleans.*terminal="),
        ({"available": "zeros"}, "Choose from: nonzero"),
        ({"costs": "no"}, "costs must be true or false"),
    ],
)
def test_refusals_name_the_cure(change, message):
    with pytest.raises(ValueError, match=message):
        build(**change)


def test_terminal_rewards_are_refused_before_every_stage_is_listed():
    with pytest.raises(ValueError, match=r"for each stage.*the limit is"):
        build(
            np.full((40, A, 40), 1 / 40), np.ones(40), horizon=10**5, terminal_rewards=np.ones(40)
        )


def test_a_square_shape_does_not_tell_the_layout():
    transitions, rewards = mdptoolbox.example.forest(S=2)
    for make in (
        lambda: build(transitions, rewards),
        lambda: build(boxed(transitions), rewards),
        lambda: jax.eval_shape(lambda x: build(x, rewards), transitions),
        lambda: build(np.full((2, 2, 2), 0.5), transitions),  # only the rewards can tell
    ):
        with pytest.raises(ValueError, match=r"since S = A.*layout='ass'"):
            make()
    assert value(build(np.full((2, 2, 2), 0.5), rewards)) == optimum(
        np.full((2, 2, 2), 0.5), rewards
    )
    meant = optimum(transitions.swapaxes(0, 1), rewards)
    assert value(build(transitions, rewards, layout="ass")) == meant
    assert value(build(list(map(scipy.sparse.csr_array, transitions)), rewards)) == meant


@pytest.mark.filterwarnings("ignore:Rewards from -1e.30 .* are too large")
@pytest.mark.parametrize("penalty", [-1e4, -1e6, -1e30, R - 1e6])
def test_a_penalty_that_squeezes_the_rest_earns_a_notice(penalty):
    rewards = np.where(MASK, R, penalty)
    for make in build, lambda rewards: build().replace(rewards=rewards):
        with pytest.warns(UserWarning, match=r"squeezes the others.*`available`"):
            make(rewards=rewards)
    assert value(build(P, rewards, available=MASK)) == optimum(mask=MASK)
    build(P, np.where(MASK, R, -100))  # a cliff is no marker


def test_rewards_that_rounding_would_distort_are_refused():
    close = 1e8 + MASK
    for make in (
        lambda: build(P, close),
        lambda: build(P, 1e8 + PAID),
        lambda: build(np.full((S, A), -1), close),  # the end's 0 widens the range
        lambda: jax.eval_shape(lambda x: build(x, close), P),
        lambda: build().replace(rewards=close),
        lambda: rl.MDP.from_factors(np.eye(S), P.swapaxes(0, 1), close.T, horizon=H),
    ):
        with pytest.raises(ValueError, match=r"too close for their size.*Subtract a constant"):
            make()
    with jax.enable_x64():
        assert np.ptp(build(P, close).rewards) == 1


def test_a_constant_reward_by_outcome_leaves_a_range():
    rows = np.random.default_rng(0).dirichlet(np.ones(S), (S, A))
    np.testing.assert_array_equal(build(rows, np.full(P.shape, -1.0)).reward_range, [-1, 0])
