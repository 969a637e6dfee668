"""The mean of the worst seeds."""

import numpy as np
import pandas as pd
import pytest

import jaxopt_rl as rl
from jaxopt_rl.reports.report import write_report
from tests.reports.datasets import cut_short, finals, with_array, with_finals


@pytest.mark.parametrize(
    ("seeds", "share", "count", "highest", "lowest"),
    [(300, 0.01, 3, 299, 2), (100, 0.07, 7, 97, 4), (150, 0.01, 2, 149.5, 1.5), (8, 0.01, 1, 8, 1)],
)
def test_both_tails_worked_by_hand(seeds, share, count, highest, lowest):
    data = finals([[np.random.default_rng(0).permutation(seeds) + 1]])
    for maximize, mean, tail in (False, highest, "highest"), (True, lowest, "lowest"):
        table = rl.summary(data, worst=share, maximize=maximize)
        assert table[["worst_mean", "worst_seeds"]].values.tolist() == [[mean, count]]
        assert rf"& {tail} {round(100 * share)}\% &" in rl.to_latex(table)
    assert "worst_mean" not in rl.summary(data)


@pytest.mark.parametrize("maximize", [False, True])
def test_a_broken_seed_spoils_either_tail_and_a_missing_one_does_not(maximize):
    data = finals([[[1, 2, 3, np.nan], [5, 5, 0, 0], [1, 2, 3, 4]]])
    data = cut_short(data, [[[1] * 4, [1, 1, 0, 0], [0] * 4]])
    table = rl.summary(data, worst=0.5, maximize=maximize)
    np.testing.assert_array_equal(table["worst_mean"], [np.nan, 5, np.nan])
    assert table["worst_seeds"].tolist() == [2, 1, 0]


def test_each_entry_of_an_array_has_its_own():
    table = rl.summary(with_array(finals([[[1, 4, 2, 3]]])), "values", worst=0.5)
    np.testing.assert_array_equal(table["worst_mean"], [3.5, 7, np.nan])


def test_refusals():
    for share in 0, 1, 5, True, "1%", np.nan:
        with pytest.raises(ValueError, match=r"0\.01 for 1%"):
            rl.summary(finals([[[1, 2]]]), worst=share)
    with pytest.raises(ValueError, match="Add worst="):
        rl.summary(finals([[[1, 2]]]), maximize=True)


def test_the_report_takes_the_lowest_only_of_what_is_maximized(tmp_path, figures):
    data = with_finals(finals([[[1, 2, 3, 4]]]))
    write_report(data.assign(cost=data.regret), tmp_path, by="gain", maximize=True, worst=0.5)
    assert pd.read_csv(tmp_path / "summary.csv")["worst_mean"].tolist() == [3.5]
    assert pd.read_csv(tmp_path / "measures.csv")["worst_mean"].tolist() == [-3.5, 3.5]
