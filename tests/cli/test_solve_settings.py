"""What `jaxopt-rl solve` prints under a constraint, and for a continuing MDP."""

import dataclasses
import json
import math
import re

import pytest

import jaxopt_rl as rl
from jaxopt_rl.cli.describe import as_json, render


def rows(description):
    cells = (re.split(" {2,}", line) for line in render(description).splitlines())
    return {first: rest for first, *rest in cells}


def strict_json(description, **options):
    return json.loads(as_json(description, **options), parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def bandit():
    return rl.MDP.from_arrays([[0, 0]], [[0.1, 1]], horizon=1, action_names=["safe", "bold"])


@pytest.mark.slow
def test_a_mixed_policy_worked_by_hand(bandit):
    # 0.2 (1 - p) + p = 0.4 at p = 1/4.
    found = rl.describe(bandit.with_constraint([[0.2, 1]], 0.4))
    printed = rows(found)
    assert printed["Limit"] == ["0.4 on an episode's expected cost"]
    assert printed["Expected cost"] == ["0.4"]
    assert printed["0"] == ["0.325", "0.75 safe + 0.25 bold (0)"]
    stored = strict_json(found)
    assert (stored["limit"], stored["cost"], stored["bias"]) == (0.4, 0.4, None)
    assert stored["probabilities"][0][0] == pytest.approx([0.75, 0.25])


@pytest.mark.slow
def test_a_continuing_mdp_worked_by_hand():
    # Going round pays 1 in every two steps, and staying pays nothing.
    tables = [[0, 1], [1, 0]], [[0, 0], [0, 1]]
    mdp = rl.MDP.from_arrays(*tables, horizon=1, action_names=["stay", "move"])
    cycle = rl.describe(mdp.continuing())
    printed = rows(cycle)
    assert printed["Optimal gain"] == ["0.5 a step"] and printed["Random policy"] == ["0.25 a step"]
    assert printed["Span of the bias"] == ["0.5"] and printed["Diameter"] == ["1"]
    assert [printed["0"], printed["1"]] == [["-0.25", "move"], ["0.25", "move"]]
    assert "stage" not in render(cycle) and "V*" not in render(cycle)
    assert strict_json(cycle)["bias"] == [-0.25, 0.25]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("diameter", "words", "stored"),
    [(math.inf, "infinite: ", "infinite"), (None, "finite, but not computed above 300", None)],
)
def test_a_diameter_that_is_no_number(bandit, diameter, words, stored):
    fields = {"continuing": True, "bias": [0.0], "bias_span": 0.0, "diameter": diameter}
    found = dataclasses.replace(rl.describe(bandit), **fields)
    assert rows(found)["Diameter"][0].startswith(words)
    assert strict_json(found)["diameter"] == stored


@pytest.mark.slow
def test_a_plain_mdp_has_nulls_for_the_other_settings(bandit):
    found = rl.describe(bandit)
    stored = strict_json(found)
    assert [stored[key] for key in ("limit", "bias", "continuing", "costs")] == [None, None, 0, 0]
    assert strict_json(found, costs=True)["costs"]
    assert rows(found)["0"] == ["1", "bold (0)"] and "Limit" not in rows(found)
