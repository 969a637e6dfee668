import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import stats

import jaxopt_rl as rl
from jaxopt_rl.reports.estimates import estimate, growth_exponent
from tests.reports.datasets import dataset, finals, noisy, with_array, with_diagnostics


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=2, min_side=2),
        elements=st.floats(0, 1e6, width=32),
    )
)
def test_interval_matches_scipy(samples):
    mean, margin = estimate(samples)
    wide, count = samples.astype(np.float64), len(samples)
    expected = stats.t.ppf(0.975, count - 1) * wide.std(axis=0, ddof=1) / np.sqrt(count)
    np.testing.assert_allclose(mean, wide.mean(axis=0), rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(margin, expected, rtol=1e-9, atol=1e-9)


def test_many_seeds_are_summed_accurately_without_a_copy():
    samples = 1e6 + np.random.default_rng(0).random((200_001, 40), np.float32)
    data = dataset(samples[None, None])
    rl.summary(data.isel(seed=[0, 1]))  # Imports are not counted.
    tracemalloc.start()
    row = rl.summary(data).iloc[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    last = samples[:, -1].astype(np.float64)
    low, high = stats.ttest_1samp(last, 0).confidence_interval()
    assert row["mean"] == pytest.approx(last.mean(), abs=1e-6)
    assert row["mean_margin"] == pytest.approx((high - low) / 2, rel=1e-5)
    assert peak < samples.nbytes / 2


def test_summary_worked_by_hand():
    slow, fast = rl.summary(finals([[[11, 22, 33], [10, 20, 30]]])).to_dict("records")
    t = 4.302653  # Student's 97.5% point with two degrees of freedom.
    assert (fast["best"], slow["best"]) == (True, False)
    assert (fast["mean"], fast["mean_margin"]) == pytest.approx((20, t * 10 / 3**0.5))
    assert [fast[q] for q in ("q05", "q25", "median", "q75", "q95")] == [11, 15, 20, 25, 29]
    # Pairing leaves the differences 1, 2, 3, far tighter than either agent's own spread.
    assert (slow["difference"], slow["difference_margin"]) == pytest.approx((2, t / 3**0.5))


def test_constant_regret_has_no_width_and_one_seed_has_no_interval():
    assert estimate(np.full(1000, 0.1, np.float32)).margin == 0
    assert np.isnan(estimate(np.ones(1)).margin)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_broken_seed_spoils_its_row_and_no_other(bad):
    broken, sound = rl.summary(finals([[[0, bad, 0], [5, 6, 7]]])).to_dict("records")
    assert broken["nan_seeds"] == 1 and not broken["best"]
    assert np.isnan([broken[name] for name in ("mean", "q05", "median", "difference")]).all()
    assert sound["best"] and sound["mean"] == 6
    assert not rl.summary(finals([[[bad, bad]]]))["best"].any()


@pytest.mark.parametrize("episodes", [np.arange(1, 1001), np.array([1, 10, 100, 1000])])
@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_exponent_recovers_a_power_law(episodes, power):
    regret = np.outer([2, 5], episodes**power)
    assert growth_exponent(episodes, regret) == pytest.approx(power, abs=1e-9)


def test_exponent_ignores_the_time_spent_learning():
    episodes = np.arange(1, 101)
    assert growth_exponent(episodes, np.minimum(episodes, 40)[None]) == 0


def test_exponent_is_undefined_for_zero_regret_or_one_record():
    assert np.isnan(growth_exponent(np.array([1, 2]), np.zeros((3, 2))))
    assert np.isnan(growth_exponent(np.array([7]), np.ones((3, 1))))


def test_diagnostics_and_settings_become_columns():
    data = with_diagnostics(noisy(2, 2, 4, 3, agent_scale=[0.1, 1], env_size=[6, 12]))
    data["covered"][0, 0, 0, -1] = 0
    summary = rl.summary(data)
    assert summary["bound"][0] == pytest.approx(3 * summary["mean"][0] - 1)
    np.testing.assert_array_equal(summary["covered"], [0.75, np.nan, 1, np.nan])
    assert summary["agent_scale"].tolist() == [0.1, 1, 0.1, 1]
    assert summary["env_size"].tolist() == [6, 6, 12, 12]


def test_the_order_of_dimensions_and_episodes_does_not_matter():
    data = noisy(2, 3, 4, 5)
    shuffled = data.transpose("episode", "agent", "seed", "env").isel(episode=[4, 0, 2, 1, 3])
    assert rl.summary(shuffled).equals(rl.summary(data))


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 3), st.integers(2, 5))
def test_each_row_of_any_variable_is_that_of_its_own_runs(seed, envs, agents, seeds):
    rng = np.random.default_rng(seed)
    data = noisy(envs, agents, seeds, 2, agent_scale=np.arange(agents))
    data["q"] = (*data.regret.dims, "q_0", "q_1"), rng.normal(size=(*data.regret.shape, 2, 3))
    table = rl.summary(data.transpose("q_0", "seed", ...), "q")
    assert len(table) == envs * agents * 6 and "best" not in table
    for row in table.itertuples():
        runs = data.q.values[int(row.env[-1]), int(row.agent[-1]), :, -1, *row.entry]
        low, high = stats.ttest_1samp(runs, 0).confidence_interval()
        expected = runs.mean(), (high - low) / 2, np.median(runs), int(row.agent[-1])
        assert (row.mean, row.mean_margin, row.median, row.agent_scale) == pytest.approx(expected)


def test_each_environment_has_its_own_best():
    table = rl.summary(finals([[[1, 3], [4, 8]], [[9, 9], [7, 5]]]))
    assert table["best"].tolist() == [True, False, False, True]
    assert table["difference"].tolist() == [0, 4, 3, 0]


def test_padding_is_no_number():
    table = rl.summary(with_array(finals([[[1, 3]], [[2, 4]]])), "values")
    assert table["entry"].tolist() == [0, 1, 2] * 2
    np.testing.assert_array_equal(table["mean"], [2, 4, np.nan, 3, 6, 9])


def test_a_broken_agents_measures_are_nan_too():
    data = finals([[[0, np.nan], [5, 6]]])
    data["visits"] = data.regret.dims, np.ones((1, 2, 2, 1), int)
    np.testing.assert_array_equal(rl.summary(data, "visits")["mean"], [np.nan, 1])
    assert rl.summary(data[["visits"]], "visits")["mean"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("variable", "cause"), [("widht", "Did you mean 'widths'"), ("optimal_value", "for each run")]
)
def test_unknown_variables_are_refused(variable, cause):
    with pytest.raises(ValueError, match=cause):
        rl.summary(with_diagnostics(noisy(1, 2, 2, 2)), variable)
