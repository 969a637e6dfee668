"""Robust planning where episodes end, rewards follow the next state, or the horizon is long."""

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxopt_rl as rl
from tests.confidence import oracles
from tests.files.conftest import table
from tests.support import random_tables

C = rl.confidence
S, A, H = 40, 2, 2
P = random_tables(0, S, A, 3)[0]
RANDOM = np.random.default_rng(0)
MEANS, FINAL = RANDOM.normal(size=(S, A)), RANDOM.normal(size=S)
ENDS = np.isin(np.arange(S), [5, 17])
DENSE = RANDOM.normal(size=P.shape)
# Most outcomes pay their row's own amount, and two of each row pay much more or much less.
FEW = MEANS[..., None] + RANDOM.permuted(np.tile([4, -2] + [0] * (S - 2), (S, A, 1)), axis=-1)


class Leaky(C.ConfidenceSet):
    """A user's set that is never a point: with probability 0.1 + radius, anything may happen."""

    def conjugate(self, values, center, radius):
        return (0.1 + radius) * (values.max() - center @ values)


def worst(mdp, radius, confidence=C.L1()):  # noqa: B008
    return float(rl.worst_case(mdp, confidence, radius).value)


def in_numpy(paid, final=0.0, ends=ENDS & False, radius=0.5):
    """V_0 in an L1 ball, whose worst model moves mass from the best outcomes to the worst."""
    values = np.zeros(S) + final
    for _ in range(H):
        worth = paid.reshape(S, A, -1) + values
        order = np.argsort(-worth, -1)
        mass, worth = (np.take_along_axis(x, order, -1) for x in (P, worth))
        moved = np.clip(radius / 2 - (mass.cumsum(-1) - mass), 0, mass)
        q_values = ((mass - moved) * worth + moved * worth[..., -1:]).sum(-1)
        values = np.where(ends, final, q_values.max(-1))
    return np.where(ends, 0, values)


def test_an_end_stays_an_end():
    mdp = rl.from_gymnasium([[[(1, 0, -1, True)]]], horizon=100, initial=0)
    assert worst(mdp, 0.1) == pytest.approx(-1 / 0.95)
    assert worst(mdp, 0.1, Leaky()) == pytest.approx(-1 / 0.8)
    assert worst(mdp.replace(terminal=None), 0.1) == pytest.approx(-5.95)


def test_a_reward_moves_with_its_next_state():
    coin = np.full((2, 1, 2), 0.5)
    for mdp in (
        rl.MDP.from_arrays(coin, [0, 0], horizon=1, terminal_rewards=[0, 1]),
        rl.MDP.from_arrays(coin, np.tile([0, 1], (2, 1, 1)), horizon=1, layout="sas"),
    ):
        assert worst(mdp, 0.4) == pytest.approx(0.3)


@pytest.mark.slow
@pytest.mark.parametrize("name", oracles.SETS)
def test_every_set_agrees_with_cvxpy(name):
    mdp = rl.MDP.from_arrays(P, FEW, horizon=H, terminal=ENDS, terminal_rewards=FINAL)
    assert mdp.detours.states.shape == (S, A, 2)
    found = rl.worst_case(mdp, oracles.SETS[name], 0.15)
    assert not found.q_values[:, ENDS].any()
    for stage, ahead in enumerate([np.asarray(found.values[1], float) + FINAL * ENDS, FINAL]):
        for state in 0, 9, 21:
            row, worth = P[state, 1], FEW[state, 1] + ahead
            loss = np.ptp(worth) * oracles.conjugate(name, -worth, row, 0.15)
            assert found.q_values[stage, state, 1] == pytest.approx(row @ worth - loss, abs=1e-4)


@pytest.mark.slow
def test_every_way_of_giving_rewards_agrees_with_numpy():
    """They are stacked, so that the blanks which stacking adds are tested too."""
    sparse = np.where((MEANS[..., None] != FEW) | (P > 0), FEW, 0)
    matrices = [scipy.sparse.csr_array(x) for x in sparse.swapaxes(0, 1)]
    ways = [(MEANS, MEANS), (DENSE, DENSE), (FEW, FEW), (matrices, sparse)]
    least = np.where(P > 0, DENSE, np.inf).min(-1, keepdims=True)
    ways.append((np.where(P > 0, DENSE, np.nan), np.where(P > 0, DENSE, least)))
    solve = jax.jit(jax.vmap(lambda mdp: rl.worst_case(mdp, C.L1(), 0.5).values[0]))
    for final in None, FINAL:
        options = {"horizon": H, "terminal": ENDS, "terminal_rewards": final}
        mdps = [rl.MDP.from_arrays(P, given, **options) for given, _ in ways]
        expected = [in_numpy(paid, 0.0 if final is None else final, ENDS) for _, paid in ways]
        np.testing.assert_allclose(solve(rl.stack_mdps(mdps)), expected, atol=1e-5)
    for mdp, values in list(zip(mdps, expected, strict=True))[::2]:
        np.testing.assert_allclose(rl.worst_case(mdp, C.L1(), 0.5).values[0], values, atol=1e-5)


@pytest.mark.slow
def test_costs_and_traced_rewards_move_too():
    def solve(costs):
        return rl.worst_case(rl.MDP.from_arrays(P, costs, horizon=H, costs=True), C.L1(), 0.5)

    for found in solve(-FEW), jax.jit(solve)(-FEW):
        np.testing.assert_allclose(found.values[0], in_numpy(FEW), atol=1e-5)


def test_rewards_that_tell_nothing_new_are_not_stored():
    assert rl.MDP.from_arrays(P, MEANS[..., None] + 0 * P, horizon=H).detours is None
    assert rl.MDP.from_arrays(0 * P + 1 / S, DENSE, horizon=H, layout="sas").detours is None


@pytest.mark.slow
def test_a_table_may_give_the_reward_of_an_impossible_outcome(tmp_path):
    rows = "top,go,top,0.5,1", "top,go,home,0.5,3", "cliff,go,top,1,0"
    assert worst(table(tmp_path, *rows, horizon=1), 0.2) == pytest.approx(0.6 * 1 + 0.4 * 3)
    listed = table(tmp_path, *rows, "top,go,cliff,0,-100", horizon=1)
    (tmp_path / "r.csv").write_text(
        "state,next,r\ntop,top,1\ntop,home,3\ntop,cliff,-100\ncliff,top,0"
    )
    mdps = [listed, table(tmp_path, *rows, horizon=1, rewards=tmp_path / "r.csv")]
    for name in "saved.csv", "saved.npz":
        rl.save_mdp(tmp_path / name, listed)
        mdps.append(rl.load_mdp(tmp_path / name, horizon=1))
    assert [worst(mdp, 0.2) for mdp in mdps] == pytest.approx([0.5 + 0.4 * 3 - 10] * 4)


@pytest.mark.slow
def test_a_saved_table_keeps_the_worst_case(tmp_path):
    mdp = rl.MDP.from_arrays(P, FEW, horizon=H, terminal=ENDS, terminal_rewards=FINAL)
    rl.save_mdp(tmp_path / "m.csv", mdp)
    found = rl.worst_case(rl.load_mdp(tmp_path / "m.csv"), C.L1(), 0.5)
    np.testing.assert_allclose(found.values[0], in_numpy(FEW, FINAL, ENDS), atol=1e-5)


def test_a_long_horizon_does_not_drift():
    """A fair coin leads to a state that pays 0.1 or 0.9, and the ball moves 0.1 of its mass."""
    horizon, coin = 100_000, np.full((2, 1, 2), 0.5)
    mdp = rl.MDP.from_arrays(coin, [0.1, 0.9], horizon=horizon)
    assert worst(mdp, 0.2) == pytest.approx(0.1 + (horizon - 1) * 0.42, rel=5e-7)
    river = rl.envs.river_swim(6, horizon)
    found, best = rl.worst_case(river, C.L1(), 0.0), rl.solve(river)
    np.testing.assert_allclose(found.values, best.values, rtol=5e-7)
    np.testing.assert_array_equal(found.policy, best.policy)


def test_small_losses_add_up_beside_a_distant_end():
    """In a reverse KL ball, a state that pays 1 leaks `1 - exp(-radius)` to the end."""
    mdp = rl.MDP.from_arrays([[0], [1]], [1, 0], horizon=100_000, terminal=[1], layout="sa")
    expected = np.expm1(-1) / np.expm1(-1e-5)
    assert worst(mdp, 1e-5, C.ReverseKL()) == pytest.approx(expected, rel=1e-5)
