"""Regret against figures from other implementations, and that agents learn at all.

Unless a test names rlberry, its figures are from our own unpublished prototypes, which were written
apart from this package. They are no paper's.
"""

import numpy as np
import pytest

import jaxopt_rl as rl

A, RIVER = rl.agents, {"river": rl.envs.river_swim()}


def mean_curves(agents, envs, episodes, **options):
    data = rl.sweep(
        agents, envs, seeds=32, num_episodes=episodes, records=10, tile_size=32, **options
    )
    return data.regret.mean("seed", skipna=False).values.reshape(-1, 10)


def assert_learns(curves):
    tenths = np.diff(curves, prepend=0)
    assert (tenths[:, -1] < tenths[:, 0] / 5).all()


def test_regret_at_scale_one_is_that_of_two_prototypes():
    finals = mean_curves({"ucbvi": A.ucbvi(), "ucrl2": A.ucrl2()}, RIVER, 2000)[:, -1]
    np.testing.assert_allclose(finals, [2240, 605], rtol=0.02)  # 4 standard errors


@pytest.mark.parametrize(
    "name",
    [
        "ucbvi",
        "ucrl2",
        "ucrl2b",
        "chi2_ucrl",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("kl_ucrl", "forward_kl_ucrl")),
    ],
)
def test_at_a_tenth_of_the_scale_every_agent_learns_river_swim(name):
    assert_learns(mean_curves({name: getattr(A, name)(scale=0.1)}, RIVER, 2000))


def test_a_sweep_takes_an_array_as_psrls_prior():
    truth = RIVER["river"].to_arrays()[0]
    agents = {"flat": A.psrl(np.ones_like(truth)), "informed": A.psrl(1000 * truth)}
    flat, informed = mean_curves(agents, RIVER, 100)[:, -1]
    assert informed < flat / 2


@pytest.mark.slow
def test_psrl_has_rlberrys_regret():
    # rlberry 0.5.0's policies, evaluated exactly over 64 seeds: 49.9, with a standard error of 1.2.
    data = rl.sweep({"psrl": A.psrl()}, RIVER, seeds=256, num_episodes=500)
    assert data.regret[..., -1].mean().item() == pytest.approx(49.9, abs=2.5)


LINEAR = rl.envs.linear_mdp(30, 3, 5, 6, seed=11)
REFERENCES = {  # episodes; the mean regret, its standard error, and one run's deviation
    "ucbmq": (A.ucbmq(ties="first"), RIVER["river"], 5000, 2609, 3, 63),
    "opsrl": (A.opsrl(), RIVER["river"], 1000, 179.7, 0.6, 14),
    "opsrl, one draw": (A.opsrl(1), RIVER["river"], 1000, 159.3, 0.6, 14),
    "lsvi_phe": (A.lsvi_phe(scale=0.1), LINEAR, 1000, 51.13, 0.13, 2.9),
    "lsvi_phe, one draw": (A.lsvi_phe(1, scale=0.1), LINEAR, 1000, 46.64, 0.13, 2.9),
    "lsvi_phe, lock": (A.lsvi_phe(scale=0.1), rl.envs.linear_lock(), 1000, 25.70, 0.08, 1.7),
    "scaled ridge": (A.lsvi_ucb("scaled", scale=0.01), LINEAR, 5000, 9.7, 0.6, 2.4),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", REFERENCES)
def test_regret_is_that_of_a_prototype(case):
    agent, mdp, episodes, mean, error, deviation = REFERENCES[case]
    data = rl.sweep({case: agent}, {"mdp": mdp}, seeds=64, num_episodes=episodes, tile_size=64)
    found = data.regret[..., -1].mean(skipna=False).item()
    assert found == pytest.approx(mean, abs=4 * np.hypot(error, deviation / 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "horizon", "episodes"), [("FrozenLake-v1", 20, 6000), ("CliffWalking-v1", 20, 1000)]
)
def test_gymnasium_tasks_are_learnt_in_their_own_units(name, horizon, episodes):
    gymnasium = pytest.importorskip("gymnasium")
    mdp = rl.from_gymnasium(gymnasium.make(name), horizon=horizon)
    curves = mean_curves({"ucbvi": A.ucbvi(scale=0.002)}, {name: mdp}, episodes)
    assert_learns(curves)
    if name.startswith("Cliff"):
        assert curves[0, -1] > 1000  # each of the 11 steps into the cliff costs 100
