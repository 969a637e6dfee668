"""Saving: .npz keeps an MDP whole, and a table says what it leaves out."""

import csv
import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_rl as rl
from tests.support import ROOT

STORED = ROOT / "tests" / "released" / "sparse.npz"
H, S, A, D = 3, 6, 2, 4


def tabular(staged=False, **options):
    rng = np.random.default_rng(0)
    shape = (H, S, A, S) if staged else (S, A, S)
    transitions = rng.permuted(np.broadcast_to([1 / 3, 2 / 3, 0, 0, 0, 0], shape), axis=-1)
    layout = "hsas" if staged else "sas"
    return rl.MDP.from_arrays(
        transitions, rng.normal(size=shape), horizon=H, layout=layout, **options
    )


def factored(by_state=False):
    rng = np.random.default_rng(1)
    rows, lead = ((S,), (H, A)) if by_state else ((S, A), ())
    features, factors = rng.dirichlet(np.ones(D), rows), rng.dirichlet(np.ones(S), (*lead, D))
    return rl.MDP.from_factors(features, factors, rng.random((*lead, D)), horizon=H)


def mixed():
    mdp = factored()
    kernel = mdp.dynamics.replace(other=tabular().dynamics, mixing=jax.numpy.asarray(0.1, float))
    return mdp.replace(dynamics=kernel)


def everything():
    return tabular(
        initial=np.arange(S) / 15,
        reward_range=(-7.3, 9.1),
        reward_noise=0.3,
        available=np.arange(H * S * A).reshape(H, S, A) % 5 > 0,
        features=np.eye(S) / 3,
        observations=np.arange(S * 4).reshape(S, 2, 2) / 7,
        state_names=["a b", "\xe9", "1", "=x", "", "z\n"],
        action_names=["left", "right"],
    )


KINDS = {
    "everything": everything,
    "staged": lambda: tabular(staged=True, reward_noise="bernoulli"),
    "dense": lambda: rl.MDP.from_arrays(np.full((3, A, 3), 1 / 3), np.eye(3, A), horizon=H),
    "factored": factored,
    "factored by state": lambda: factored(by_state=True),
    "mixed": mixed,
    "constrained": lambda: tabular().with_constraint(np.arange(H * S * A).reshape(H, S, A) / 7, 9),
    "ended": lambda: tabular(terminal=[2], terminal_rewards=np.arange(S), reward_noise=0.5),
    "continuing": lambda: rl.envs.river_swim(3).continuing(),
}


def assert_identical(loaded, mdp):
    assert jax.tree.structure(loaded) == jax.tree.structure(mdp)
    for left, right in zip(jax.tree.leaves(loaded), jax.tree.leaves(mdp), strict=True):
        left, right = np.asarray(left), np.asarray(right)
        assert (left.dtype, left.shape) == (right.dtype, right.shape)
        assert left.tobytes() == right.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_npz_keeps_every_bit(tmp_path, kind, x64):
    with jax.enable_x64(x64):
        mdp = KINDS[kind]()
        rl.save_mdp(tmp_path / "new" / "model.NPZ", mdp)
        assert_identical(rl.load_mdp(tmp_path / "new" / "model.NPZ"), mdp)


def test_a_stored_version_1_file_still_loads():
    mdp = rl.load_mdp(STORED)
    assert mdp.state_names == ("new", "worn", "broken", "sold")
    assert (mdp.horizon, mdp.reward_noise, mdp.reward_std) == (2, "gaussian", 0.5)
    np.testing.assert_array_equal(mdp.features, np.eye(4))
    assert rl.solve(mdp).value == pytest.approx(10 + 0.7 * 10 + 0.3 * 2.9)


def test_the_end_of_a_stored_model_is_terminal():
    mdp = rl.load_mdp(STORED.with_name("ended.npz"))
    assert mdp.terminal.tolist() == [False, False, True]
    assert_identical(
        mdp, rl.MDP.from_arrays([[0, 1], [0, -1]], [[3, 1], [3, 2]], horizon=5, costs=True)
    )
    assert rl.load_mdp(STORED).ends is None
    assert rl.load_mdp(STORED, terminal="sold").terminal.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "change",
    [{"rewards": np.float32([[-3, -1], [-3, -2], [0, -1]])}, {"costs": 1000 + np.eye(3, 2)}],
)
def test_a_stored_end_that_pays_or_costs_opens_as_it_was(tmp_path, change):
    with np.load(STORED.with_name("ended.npz")) as file:
        arrays = dict(file) | change | ({"limit": 6000.0} if "costs" in change else {})
    np.savez(tmp_path / "old.npz", **arrays)
    mdp = rl.load_mdp(tmp_path / "old.npz")
    ((name, table),) = change.items()
    assert mdp.ends is None and (getattr(mdp, name) == table).all()


def test_horizon_and_start_can_be_replaced(tmp_path):
    mdp = rl.load_mdp(STORED, horizon=1, initial="broken")
    assert (mdp.horizon, rl.solve(mdp).value, mdp.reset(jax.random.key(0))) == (1, 15, 2)
    rl.save_mdp(tmp_path / "model.npz", everything())
    with pytest.raises(ValueError, match="3 stages, so its horizon is fixed"):
        rl.load_mdp(tmp_path / "model.npz", horizon=4)
    rl.save_mdp(tmp_path / "model.npz", KINDS["constrained"]())
    with pytest.raises(ValueError, match=r"costs has shape \(3, 6, 2\).*\(4, 6, 2\)"):
        rl.load_mdp(tmp_path / "model.npz", horizon=4)


@pytest.mark.parametrize(
    ("kind", "key", "change", "message"),
    [
        ("everything", "jaxopt_rl_format", lambda _: 4, "format version 4.*Upgrade"),
        ("everything", "rewards", None, "rewards is missing"),
        ("everything", "horizon", lambda _: 4, "available has shape"),
        ("everything", "successors", lambda x: x + 1, "successors must"),
        ("everything", "successors", lambda x: x[..., ::-1], "successors must"),
        ("everything", "successors", lambda x: x / 1, "cannot have the type"),
        ("everything", "probabilities", lambda x: x * 0.9, "not a distribution in state 0"),
        ("everything", "probabilities_cdf", lambda x: x**2, "does not agree"),
        ("everything", "initial", lambda x: x[::-1], "initial_cdf does not agree"),
        ("everything", "rewards", lambda x: x / 2, "rewards does not agree"),
        ("everything", "successor_rewards", lambda x: x * np.nan, "NaN"),
        ("everything", "reward_range", lambda x: x / 100, "outside reward_range"),
        ("everything", "reward_noise", lambda _: "cauchy", "reward_noise='cauchy'"),
        ("everything", "available", lambda x: x & False, "leaves no action"),
        ("everything", "state_names", lambda x: x[1:], "state_names has shape"),
        ("everything", "features", lambda x: x * 9, "norm"),
        ("ended", "terminal", lambda x: ~x, "does not stay put and pay 0"),
        ("ended", "detour_states", lambda x: x + 1, "detour_states must be in -1..5"),
        ("ended", "other_rewards", None, "other_rewards is missing"),
        ("constrained", "limit", None, "limit is missing"),
        ("constrained", "limit", lambda x: x / 9, "No policy meets the limit 1"),
        ("constrained", "costs", lambda x: x[1:], "costs has shape"),
        ("constrained", "costs", lambda x: x * np.nan, "NaN"),
        ("continuing", "continuing", lambda _: "yes", "cannot have the type"),
        ("mixed", "mixing", lambda _: 1.5, "mixing must be"),
        ("mixed", "probabilities", None, "probabilities is missing"),
        ("mixed", "factor_features", lambda x: x / 2, "sums to 0.5"),
        ("mixed", "factor_features", lambda x: x[:, [0, 1, 1]], "do not fit 2 actions"),
        ("mixed", "factors", lambda x: x[..., ::-1], "factors_cdf does not agree"),
    ],
)
def test_loading_checks_what_it_reads(tmp_path, kind, key, change, message):
    path = tmp_path / "model.npz"
    rl.save_mdp(path, KINDS[kind]())
    with np.load(path) as file:
        arrays = dict(file)
    old = arrays.pop(key)
    np.savez(path, **arrays, **({key: change(old)} if change else {}))
    with pytest.raises(ValueError, match=message):
        rl.load_mdp(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.csv", "model.tsv"])
@pytest.mark.parametrize("staged", [False, True])
def test_a_table_keeps_a_plain_mdp_without_a_notice(tmp_path, name, staged):
    mdp = tabular(staged, available=np.arange(S * A).reshape(S, A) != 4)
    rl.save_mdp(tmp_path / name, mdp)
    loaded = rl.load_mdp(tmp_path / name, horizon=H)
    for left, right in zip(loaded.to_arrays(), mdp.to_arrays(), strict=True):
        np.testing.assert_allclose(left, right, atol=1e-6)
    assert (np.asarray(loaded.available) == np.asarray(mdp.available)).all()


def test_a_table_says_what_it_cannot_hold(tmp_path):
    path = tmp_path / "model.csv"
    lost = "the reward noise; the reward range; the features; the observations"
    with pytest.warns(UserWarning, match=lost):
        rl.save_mdp(path, everything().replace(state_names=None, initial=0))
    with pytest.warns(UserWarning, match="order or spelling of the actions"):
        rl.save_mdp(path, tabular(action_names=[2, 1]))
    with pytest.warns(UserWarning, match="the features; the factors"):
        rl.save_mdp(path, mixed())
    loaded, _ = rl.load_mdp(path, horizon=H).to_arrays()
    np.testing.assert_allclose(loaded, mixed().to_arrays()[0], atol=1e-6)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text("=+-@',;\"#\t\n x", max_size=4), min_size=S, max_size=S))
def test_names_survive_a_table_and_are_never_formulas(tmp_path_factory, stems):
    names = tuple(f"{stem}s{i}".strip() for i, stem in enumerate(stems))
    path = tmp_path_factory.mktemp("names") / "model.csv"
    rl.save_mdp(path, tabular(state_names=names))
    assert rl.load_mdp(path, horizon=H).state_names == names
    with path.open(newline="") as file:
        assert not any(row[0][0] in "=+-@" for row in csv.reader(file))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("model.csv", everything, "A table cannot hold this MDP"),
        ("model.csv", lambda: tabular(initial=4), "lose this MDP's start; save it as .npz"),
        ("model.csv", lambda: tabular(initial=np.ones(S) / S), "lose this MDP's start"),
        ("model.npz", lambda: rl.stack_mdps([tabular()] * 2), "one at a time"),
        (
            "model.npz",
            lambda: dataclasses.replace(tabular(), rewards=np.zeros((S, A))),
            "does not agree",
        ),
        ("model.csv", KINDS["constrained"], "cannot hold a constraint's limit"),
        ("model.tsv", KINDS["continuing"], "cannot hold that an MDP is continuing"),
        ("model.mat", tabular, "must end in one of .csv, .tsv, .npz"),
    ],
)
def test_a_refusal_leaves_the_old_file(tmp_path, name, make, message):
    path = tmp_path / name
    path.write_text("earlier work")
    with pytest.raises(ValueError, match=message):
        rl.save_mdp(path, make())
    assert (path.read_text(), list(tmp_path.iterdir())) == ("earlier work", [path])


def test_a_table_never_drops_the_rewards_of_impossible_outcomes(tmp_path, monkeypatch):
    chances, paid = np.eye(3)[:, None], np.arange(9.0).reshape(3, 1, 3)
    mdp = rl.MDP.from_arrays(chances, paid, horizon=2, layout="sas")
    monkeypatch.setattr("jaxopt_rl.files.csv_writing._MAX_ROWS", 8)
    with pytest.raises(ValueError, match=r"impossible outcomes.*\.npz"):
        rl.save_mdp(tmp_path / "model.csv", mdp)
    assert not list(tmp_path.iterdir())
