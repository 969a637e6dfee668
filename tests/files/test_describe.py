"""The summary that `jaxopt-rl solve` prints."""

import json

import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl import describe
from jaxopt_rl.cli.describe import as_json, render
from jaxopt_rl.files.gym import gymnasium


@pytest.mark.slow
def test_a_case_worked_by_hand(tmp_path):
    # The attic has the smallest gap, but nothing leads there.
    (tmp_path / "house.csv").write_text(
        "state,action,next_state,probability,reward\n"
        "hall,rest,hall,1,1\nhall,leave,hall,0.5,0\nhall,leave,out\x1b,0.5,6\n"
        "attic,rest,attic,1,0\nattic,leave,out\x1b,1,0.125\n"
    )
    found = describe(rl.load_mdp(tmp_path / "house.csv", horizon=3))
    assert json.loads(as_json(found)) == {
        "num_states": 3,
        "num_actions": 2,
        "horizon": 3,
        "stationary": True,
        "start": {"hall": 1},
        "terminal_states": ["out\x1b"],
        "reward_range": [0, 6],
        "reward_noise": None,
        "optimal_value": 5.5,
        "random_value": 2 + 0.75 * (2 + 0.75 * 2),
        "smallest_gap": {"gap": 0.25, "stage": 0, "state": "hall", "action": "leave"},
        "branching": {"max": 2, "mean": 7 / 6},
        "reachable_states": ["hall", "out\x1b"],
        "states": ["hall", "attic", "out\x1b"],
        "actions": ["rest", "leave"],
        "values": [5.5, 0.125, 0],
        "policy": [["rest"] * 3, ["leave", "rest", "rest"], ["leave", "leave", "rest"]],
        **dict.fromkeys(["limit", "cost", "probabilities", "bias", "bias_span", "diameter"]),
        "continuing": False,
        "costs": False,
    }
    text = render(found)
    assert text.splitlines()[-1].split() == ["hall", "5.5", "rest", "(0),", "leave", "(1-2)"]
    assert "\x1b" not in text


@pytest.mark.slow
def test_every_printed_digit_of_frozen_lake_is_right():
    found = describe(gymnasium(id="FrozenLake-v1"))
    assert "Optimal value V*  0.7441903\n" in render(found)
    assert found.terminal_states == ["5", "7", "11", "12", "15"]


@pytest.mark.slow
def test_a_large_factored_mdp_without_gaps_fits_on_a_screen():
    size = 10_000
    factors = np.full((1, size), 1 / size)
    mdp = rl.MDP.from_factors(np.ones((size, 2, 1)), factors, [0.5], horizon=4)
    found = describe(mdp)
    assert (found.smallest_gap, found.branching, found.terminal_states) == (None, None, [])
    assert found.optimal_value == pytest.approx(2)
    lines = render(found).splitlines()
    assert len(lines) < 40
    assert max(map(len, lines)) < 100
    assert "9,980 more" in lines[-1]


@pytest.mark.slow
@pytest.mark.parametrize("misspecification", [0, 0.3])
def test_factored_mdps_are_described_as_their_tables_are(misspecification):
    mdp = rl.envs.linear_mdp(6, 2, 3, 4, misspecification=misspecification)
    tables = rl.MDP.from_arrays(*mdp.to_arrays(), horizon=4, initial=mdp.initial)
    found, expected = describe(mdp), describe(tables)
    for key in "terminal_states", "reachable_states", "policy":
        assert getattr(found, key) == getattr(expected, key)
    assert found.values == pytest.approx(expected.values, abs=1e-5)
