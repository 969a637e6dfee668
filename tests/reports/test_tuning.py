import functools
import re
import warnings

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_rl as rl
from jaxopt_rl.reports.report import write_report
from jaxopt_rl.storage.results import coordinates
from jaxopt_rl.sweeps.settings import describe_agent
from tests.reports.datasets import DIMS, finals, grid, noisy, with_array, with_diagnostics

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")

GRID = {
    "agents": ["a:scale=0.1,bonus=x", "b:scale=0.1", "a:scale=1,bonus=x", "psrl", "b:scale=1"],
    "agent_name": ["a", "b", "a", "psrl", "b"],
    "agent_scale": [0.1, 0.1, 1, np.nan, 1],
    "agent_bonus": ["x", "", "x", "", ""],
}
PAIR = {"agents": ["a:scale=1", "a:scale=2"], "agent_scale": [1.0, 2.0]}


def best_with_notices(data, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return rl.best(data, **options), [str(warning.message) for warning in caught]


def test_the_choice_never_sees_the_seeds_that_are_returned():
    # The second scale is better over all seeds, and on the upper half.
    tuned = rl.best(finals([[[1, 1, 50, 60], [2, 2, 3, 3]]], **PAIR))
    assert tuned.agent_scale.item() == 1
    assert tuned.seed.values.tolist() == [2, 3]
    assert tuned.regret.values.ravel().tolist() == [50, 60]


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.integers(2, 7), st.integers(1, 3))
def test_matches_a_plain_loop_in_any_order_of_seeds(seed, num_seeds, num_envs):
    rng = np.random.default_rng(seed)
    values = rng.random((num_envs, 5, num_seeds), np.float32)
    tuned = rl.best(finals(values, **GRID).isel(seed=rng.permutation(num_seeds)))
    half = num_seeds // 2
    assert tuned.regret.dims == DIMS
    for env in range(num_envs):
        for label, members in {"a:bonus=x": [0, 2], "b": [1, 4], "psrl": [3]}.items():
            winner = min(members, key=lambda i, env=env: values[env, i, :half].mean())
            found = tuned.isel(env=env, episode=0).sel(agent=label)
            np.testing.assert_array_equal(found.regret, values[env, winner, half:])
            np.testing.assert_array_equal(found.agent_scale, GRID["agent_scale"][winner])


def test_other_variables_and_settings_follow_the_choice():
    data = with_diagnostics(noisy(2, 5, 6, 3, **GRID))
    tuned = rl.best(data)
    first = tuned.isel(agent=0)
    np.testing.assert_array_equal(first.widths, 3 * first.regret)
    assert tuned.agent_bonus.values.tolist() == ["x", "", ""]
    assert tuned.optimal_value.dims == ("env",) and tuned.attrs.items() >= data.attrs.items()
    xr.testing.assert_identical(rl.best(data.sel(env="env1")), tuned.sel(env="env1"))
    assert len(rl.plot_regret(first).axes) == 2


def test_an_option_may_be_a_word():
    data = finals([[[2, 2], [1, 1]]], agents=["u:bonus=h", "u:bonus=b"], agent_bonus=["h", "b"])
    assert rl.best(data, over="bonus").agent_bonus.sel(agent="u").item() == "b"


@pytest.mark.parametrize(
    ("agents", "names", "scales", "expected"),
    [
        (["small", "large"], "aa", [1, 2], ["a"]),
        (["small", "large", "a"], "aab", [1, 2, 1], ["small / large", "a"]),
        (["mine", "yours"], "aa", [np.nan, np.nan], ["mine", "yours"]),
        (["mine", "yours"], "aa", [1, 1], ["mine", "yours"]),
        (["f:scale=1", "f:scale=2", "g:scale=1", "g:scale=2"], "aaaa", [1, 2, 1, 2], ["f", "g"]),
        (["f:rescale=3,scale=1", "f:rescale=3,scale=2"], "aa", [1, 2], ["f:rescale=3"]),
        (["f:scale=1", "f"], "aa", [1, 2], ["f"]),
    ],
)
def test_only_one_agent_at_several_scales_is_merged(agents, names, scales, expected):
    data = noisy(1, len(agents), 2, 1, agents=agents, agent_name=list(names), agent_scale=scales)
    assert rl.best(data).agent.values.tolist() == expected


@pytest.mark.parametrize("broken", [[np.nan, 0], [0, np.nan], [-np.inf, 0]])
@pytest.mark.parametrize("by", ["regret", "cost"])
def test_a_broken_agent_is_not_chosen_and_not_hidden(broken, by):
    data = finals([[broken, [5, 6]]], **PAIR)
    data["cost"] = data.regret.dims, np.array([0, 0, 1, 1]).reshape(1, 2, 2, 1)
    tuned, notices = best_with_notices(data, by=by)
    assert tuned.regret.item() == 6 and "without a:scale=1 (NaN in 1 seed)" in notices[0]


@pytest.mark.parametrize("agents", [[0], [0, 1]])
def test_an_agent_that_broke_only_in_the_choosing_seeds_does_not_pass_for_sound(agents):
    data = finals([[[np.nan, 1], [np.nan, 2]]], **PAIR).isel(agent=agents)
    tuned, (notice,) = best_with_notices(data)
    assert np.isnan(tuned.regret.item()) and rl.summary(tuned)["remark"][0] == "NaN in 1 seed"
    assert "nothing could be chosen from a:scale=1 (NaN in 1 seed)" in notice


def test_an_agent_that_lacks_the_variable_is_tuned_by_its_regret():
    data = finals(np.array([1, 9, 2, 5, 3])[None, :, None].repeat(2, -1), **GRID)
    data["gain"] = data.regret.where(data.agent_name == "a")
    tuned, notices = best_with_notices(data, by="gain", maximize=True)
    assert tuned.regret.values.ravel().tolist() == [2, 3, 5]
    assert "b in env0: chosen by regret" in " ".join(notices) and "psrl" not in " ".join(notices)


def test_an_agent_that_recommends_is_tuned_by_its_simple_regret(tmp_path, figures):
    data = finals(np.array([1, 9, 2, 5, 3])[None, :, None].repeat(2, -1), **GRID)
    data["simple_regret"] = (1 / data.regret).where(data.agent_name == "a")
    assert rl.best(data).regret.values.ravel().tolist() == [2, 3, 5]
    assert rl.best(data, by="regret").regret.values.ravel().tolist() == [1, 3, 5]
    said = " ".join(write_report(data, tmp_path).split())
    assert "lowest mean simple regret (a:bonus=x) or the lowest mean regret (b)" in said
    assert figures["tuned_simple_regret"].axes[0].lines[0].get_ydata().tolist() == [0.5]


def test_of_values_that_end_alike_the_one_that_got_there_sooner_wins():
    data = noisy(1, 3, 2, 3, **grid("a", scale=[1, 2, 3]))
    errors = np.array([[3, 1, 0], [2, 0, 0], [0, 0, 0.1]])[None, :, None].repeat(2, 2)
    tuned, notices = best_with_notices(data.assign(simple_regret=(DIMS, errors)))
    assert tuned.agent_scale.item() == 2 and not notices


@given(st.integers(0, 10**6), st.booleans())
def test_several_options_are_chosen_jointly_by_any_variable(seed, maximize):
    scales, bonuses = [1, 2, 3], ["x", "y"]
    data = noisy(2, 12, 4, 2, **grid("a", scale=scales, ties=["p", "q"], bonus=bonuses))
    cost = np.random.default_rng(seed).normal(size=data.regret.shape)
    data["cost"] = DIMS, cost
    tuned = rl.best(with_array(data), ["bonus", "scale"], "cost", maximize=maximize)
    assert tuned.agent.values.tolist() == ["a:ties=p", "a:ties=q"]
    assert tuned["values"].dims == (*DIMS, "values_0")
    means = cost[:, :, :2, -1].mean(-1).reshape(2, 3, 2, 2) * (-1 if maximize else 1)
    for env, ties in np.ndindex(2, 2):
        scale, bonus = divmod(means[env, :, ties].argmin(), 2)
        found = tuned.isel(env=env, agent=ties)
        assert (found.agent_scale, found.agent_bonus) == (scales[scale], bonuses[bonus])
        np.testing.assert_array_equal(found.cost, cost[env, 4 * scale + 2 * ties + bonus, 2:])


def test_each_agent_is_tuned_over_the_options_that_it_has():
    options = {"agent_scale": [1, 2, np.nan, np.nan], "agent_epsilon": [np.nan, np.nan, 0.1, 0.2]}
    agents = ["u:scale=1", "u:scale=2", "e:epsilon=0.1", "e:epsilon=0.2"]
    data = finals(
        [[[2, 20], [1, 10], [3, 30], [4, 40]]], agents=agents, agent_name=list("uuee"), **options
    )
    tuned = rl.best(data, ["scale", "epsilon"])
    assert tuned.regret.squeeze().to_series().to_dict() == {"u": 10, "e": 30}


def test_tuning_one_option_after_another():
    means = np.array([4, 2, 1, 3])[None, :, None].repeat(4, -1)
    data = finals(means, **grid("a", scale=[1, 2], bonus=["x", "y"])).isel(env=0)
    twice = rl.best(rl.best(data, "scale"), "bonus")
    assert (twice.agent.item(), twice.agent_scale.item(), twice.agent_bonus.item()) == ("a", 2, "x")
    assert twice.seed.item() == 3


@pytest.mark.parametrize(
    ("scales", "means", "expected"),
    [
        ([1, 0.1, 10], [2, 1, 3], "the best scale, 0.1, is at the edge.*smaller"),
        ([1, 10, 0.1], [2, 1, 3], "the best scale, 10, is at the edge.*larger"),
        ([1, 0.1, 10], [1, 2, 3], None),
        ([0, 1, 2], [1, 2, 3], None),
        ([5], [1], None),
        ([1, 2, 3], [7, 7, 7], "scale does equally well at both edges of the grid, 1 and 3"),
    ],
)
def test_a_winner_at_the_edge_warns_with_the_direction(scales, means, expected):
    # The reported seed ranks the scales the other way round.
    values = np.column_stack([means, np.negative(means)])
    notices = best_with_notices(finals([values, values], **grid("a", scale=scales)))[1]
    assert len(notices) == bool(expected)
    assert all(re.match(f"a in env0, env1: {expected}", notice) for notice in notices)


def test_a_value_that_broke_still_belongs_to_the_grid():
    data = finals([[[0, np.nan], [1, 1], [2, 2]]], **grid("a", scale=[1, 2, 3]))
    assert best_with_notices(data)[1] == ["a in env0: chosen without a:scale=1 (NaN in 1 seed)."]


def test_the_edge_is_that_of_the_winning_words_own_grid():
    data = finals(
        np.array([3, 2, 1, 4, 5, 6])[None, :, None].repeat(2, -1),
        agent_scale=[1, 2, 3, 3, 4, 5],
        agent_bonus=list("xxxyyy"),
        agent_name=list("aaaaaa"),
    )
    (notice,) = best_with_notices(data, over=["scale", "bonus"])[1]
    assert "scale, 3, is at the edge of the grid; extend it to larger" in notice


def test_refusals():
    data = noisy(1, 5, 4, 2, **GRID)
    with pytest.raises(ValueError, match=r"'scael'.*scale, bonus"):
        rl.best(data, over="scael")
    with pytest.raises(ValueError, match="at least 2 seeds"):
        rl.best(data.sel(seed=0))
    with pytest.raises(ValueError, match="one agent"):
        rl.best(data.sel(agent="psrl"))
    with pytest.raises(ValueError, match="twice"):
        rl.best(data.sel(seed=[0, 0]))
    with pytest.raises(ValueError, match="Choose from: scale"):
        rl.best(data, over=[])
    with pytest.raises(ValueError, match="Did you mean 'regret'"):
        rl.best(data, by="regert")
    with pytest.raises(ValueError, match=r"isel\(values_0=0\)"):
        rl.best(with_array(data), by="values")


def test_a_setting_that_follows_the_option_does_not_stop_tuning_in_silence():
    data = finals([[[2, 2], [1, 1]]], **PAIR, agent_name=["a", "a"], agent_ridge=[1.0, 4.0])
    assert rl.summary(rl.best(data))["untuned"].tolist() == [True, True]
    assert rl.best(data, ["scale", "ridge"]).agent_scale.item() == 2


class Ball(rl.confidence.L1):
    def __init__(self, size):
        self.size, self._cache = size, 7


def test_sets_of_one_class_with_other_options_are_other_agents():
    sets = {"narrow": (Ball(0.1), 1.0), "wide": (Ball(5.0), 0.5)}
    rows = [describe_agent(x, rl.agents.optimistic(c, scale=s)) for x, (c, s) in sets.items()]
    columns = {name: column for name, (_, column) in coordinates("agent", rows).items()}
    tuned, _ = best_with_notices(finals([[[1, 1], [2, 2]]], agents=list(sets), **columns))
    assert tuned.agent.values.tolist() == ["narrow", "wide"]


def test_a_label_has_the_options_of_its_set():
    def rule(visits, num_states, log_term, c=1):
        return c / visits

    def pearson(u):
        return (u - 1) ** 2

    l1, f = rl.confidence.L1, rl.confidence.FDivergence(pearson, rule)
    sets = [Ball(0.1), Ball(5.0), l1(), l1(rule), l1(functools.partial(rule, c=2)), f]
    assert [x.partition("=")[2] for x in rl.grid(rl.agents.optimistic, confidence=sets)] == [
        '"Ball(size=0.1)"',
        '"Ball(size=5.0)"',
        "L1",
        '"L1(radius=rule)"',
        '"L1(radius=rule(c=2))"',
        '"FDivergence(generator=pearson smoothing=1.0 radius=rule)"',
    ]


def test_a_tuple_is_one_prior_in_a_grid():
    (agent,) = rl.grid(rl.agents.psrl, prior=(0.25, 0.75)).values()
    assert agent.prior.tolist() == [0.25, 0.75]
