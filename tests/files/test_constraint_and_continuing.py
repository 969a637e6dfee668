"""Constraints and continuing MDPs, from files and to Gymnasium."""

import gymnasium
import numpy as np
import pytest
import scipy.io

import jaxopt_rl as rl
from tests.mdp.reference import MASK, A, H, P, R, S

# Going pays 1 and costs 0.25 * 4 + 0.75 * 0 = 1, so a limit of 0.5 allows it half of the time.
TRIP = """state,action,next_state,probability,reward,cost,done
home,stay,home,1,0,0,no
home,go,home,0.25,1,4,no
home,go,away,0.75,1,0,yes
away,stay,away,1,1,2,no
"""
# The gain is 2/3: state b, which pays 1, is left half of the time, and a always.
LOOP = "state,action,next_state,probability,reward\na,go,b,1,0\nb,go,a,0.5,1\nb,go,b,0.5,1\n"
FUEL = np.arange(S * A).reshape(S, A) / 4
LIMITED = {"horizon": 1, "constraint": "cost", "limit": 0.5}


@pytest.fixture
def table(tmp_path):
    def load(text, **options):
        (tmp_path / "m.csv").write_text(text)
        return rl.load_mdp(tmp_path / "m.csv", **options)

    return load


@pytest.fixture(params=["m.npz", "m.mat"])
def arrays(request, tmp_path):
    def load(saved, **options):
        path = tmp_path / request.param
        np.savez(path, **saved) if path.suffix == ".npz" else scipy.io.savemat(path, saved)
        return rl.load_mdp(path, **{"horizon": H, **options})

    return load


def test_a_column_of_costs_is_averaged_and_the_added_state_is_free(table):
    mdp = table(TRIP, **LIMITED)
    assert mdp.state_names == ("home", "away", "end")
    np.testing.assert_array_equal(mdp.costs, [[0, 1], [2, 0], [0, 0]])
    best = rl.solve(mdp)
    assert (best.value, best.cost) == pytest.approx((0.5, 0.5))
    header, rows = TRIP.split("\n", 1)
    np.testing.assert_array_equal(table(rows, names=header.split(","), **LIMITED).costs, mdp.costs)


def test_costs_may_depend_on_the_stage(table):
    mdp = table("stage,s,a,sp,p,r,c\n0,0,0,0,1,1,3\n1,0,0,0,1,1,5\n", constraint="C", limit=8)
    assert mdp.costs.tolist() == [[[3]], [[5]]]


def test_the_constraint_is_never_the_objective(table, arrays, tmp_path):
    mdp = table(TRIP.replace("reward", "c"), costs=True, **LIMITED)
    assert (mdp.rewards[0, 1], mdp.costs[0, 1], mdp.costs[1, 0]) == (-1, 1, 2)
    mdp = arrays({"P": P, "R": R, "costs": FUEL}, costs=True, constraint="costs", limit=99)
    np.testing.assert_allclose(mdp.rewards, -R, rtol=1e-6)
    np.testing.assert_array_equal(mdp.costs, FUEL)
    with pytest.raises(ValueError, match="rewards must be saved as"):
        arrays({"P": P, "C": FUEL}, costs=True, constraint="C", limit=99)
    np.savez(tmp_path / "second.npz", fuel=FUEL)
    with pytest.raises(ValueError, match="rewards must be saved as"):
        arrays({"P": P}, rewards=tmp_path / "second.npz", constraint="fuel", limit=99)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TRIP, {"constraint": "cots"}, "no 'cots' for the constraint. Did you mean 'cost'"),
        (TRIP, {"limit": None}, r"needs the limit.*--limit"),
        (LOOP, {"constraint": None}, "--constraint NAME"),
        (TRIP, {"constraint": FUEL}, "must be the name of a column"),
        (TRIP, {"limit": np.nan}, "limit must be a finite number"),
        (TRIP, {"limit": -1}, "least expected cost that one can have is 0"),
        (TRIP.replace(",4,", ",nan,"), {}, "'nan' on line 3 is not a finite number"),
        (TRIP.replace(",4,", ",inf,"), {}, "'inf' on line 3 is not a finite number"),
        ("s;a;sp;p;r;cost\n0;0;0;1;1;1.250\n", {}, "separator of thousands"),
        (TRIP.replace("reward", "x"), {"costs": True}, "lacks reward"),
        (TRIP, {"names": {"reward": "cost"}}, "it is the constraint"),
        (TRIP, {"horizon": None, "continuing": True}, "a continuing MDP has none"),
    ],
)
def test_refusals_of_a_constraint_in_a_table(table, text, options, message):
    with pytest.raises(ValueError, match=message):
        table(text, **LIMITED | options)


def test_costs_among_arrays(arrays):
    options = {"constraint": "fuel", "limit": 99}
    staged = np.arange(H)[:, None, None] * FUEL[None]
    states, actions = np.nonzero(MASK)
    pairs = {"s_indices": states, "a_indices": actions, "Q": P[MASK], "R": R[MASK]}
    for saved, layout, expected in (
        ({"P": P, "R": R, "fuel": staged}, None, staged),
        ({"P": P, "R": R.T, "fuel": FUEL.T}, "as", FUEL),
        (pairs | {"fuel": FUEL[MASK]}, None, FUEL * MASK),
    ):
        mdp = arrays(saved, reward_layout=layout, **options)
        np.testing.assert_array_equal(mdp.costs, expected)
    for saved, message in (
        ({"fual": FUEL}, "no 'fuel' for the constraint"),
        ({"fuel": FUEL.T}, rf"fuel has shape .* \[S, A\] = \({S}, {A}\)"),
        ({"fuel": FUEL * np.nan}, r"fuel\[0, 0\] is NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            arrays({"P": P, "R": R} | saved, **options)


def test_a_continuing_file_needs_no_horizon(table, arrays):
    assert rl.solve(table(LOOP, continuing=True)).value == pytest.approx(2 / 3)
    loop = {"P": np.array([[[0, 1]], [[0.5, 0.5]]]), "R": np.array([[0.0], [1]])}
    for saved in loop, loop | {"H": 7}:
        mdp = arrays(saved, horizon=None, continuing=True)
        assert rl.solve(mdp).value == pytest.approx(2 / 3)
    with pytest.raises(ValueError, match="has no horizon"):
        table(LOOP, continuing=True, horizon=3)
    with pytest.raises(ValueError, match="has no stages"):
        table("stage,s,a,sp,p,r\n0,0,0,0,1,1\n1,0,0,0,1,2\n", continuing=True)


def test_options_on_a_saved_setting(table, tmp_path):
    path, plain = tmp_path / "saved.npz", table(LOOP, horizon=2)

    rl.save_mdp(path, plain)
    assert rl.load_mdp(path, continuing=True).is_continuing
    with pytest.raises(ValueError, match="--constraint NAME"):
        rl.load_mdp(path, limit=1)
    rl.save_mdp(path, table(TRIP, **LIMITED))
    assert rl.solve(rl.load_mdp(path, limit=0.25)).value == pytest.approx(0.25)
    rl.save_mdp(path, plain.continuing())
    for options, message in ({"horizon": 2}, "no horizon"), ({"continuing": False}, "no episodes"):
        with pytest.raises(ValueError, match=message):
            rl.load_mdp(path, **options)


def test_gymnasium_shows_the_cost_and_never_ends_a_continuing_mdp(table):
    env = rl.to_gymnasium(table(TRIP, **LIMITED))
    for action, cost in (0, 0), (1, 1):
        env.reset(seed=0)
        assert env.step(action)[4]["cost"] == cost
    env = gymnasium.make(rl.to_gymnasium(table(LOOP, continuing=True)).spec)
    env.reset(seed=0)
    steps = [env.step(0) for _ in range(20)]
    assert not any(terminated or truncated for _, _, terminated, truncated, _ in steps)
    assert {state for state, *_ in steps} == {0, 1}
    assert rl.from_gymnasium(env).is_continuing
