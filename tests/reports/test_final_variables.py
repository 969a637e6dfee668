"""Variables from `final=`, which have no episode."""

import numpy as np
import pandas as pd
import pytest

import jaxopt_rl as rl
from jaxopt_rl.reports.report import write_report
from tests.reports.datasets import cut_short, grid, noisy, with_finals

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")


@pytest.fixture
def data():
    return with_finals(noisy(2, 3, 4, 5, **grid("a", scale=[1, 2, 3])))


@pytest.mark.parametrize(
    "select",
    [
        lambda data: data,
        lambda data: data.sel(episode=2),
        lambda data: data.sel(episode=[2, 1]),
        lambda data: data[["gain"]],
    ],
)
def test_a_final_value_is_of_the_last_episode_whatever_is_selected(data, select):
    last = data.regret.values[..., -1]
    table = rl.summary(select(cut_short(data, [5, 5, 5, 3])), "gain")
    np.testing.assert_allclose(table["mean"], -last[..., :3].mean(-1).ravel(), 1e-6)
    assert set(table["episodes"]) == {5} and set(table["seeds"]) == {3}
    with pytest.raises(ValueError, match=r"no curve.*rl\.summary\(data, 'gain'\)"):
        rl.plot(select(data), "gain")


def test_a_broken_run_has_no_final_value(data):
    data.regret[0, 0, 1, 3:] = np.nan
    assert rl.summary(data, "gain")["nan_seeds"].tolist() == [1, 0, 0, 0, 0, 0]
    assert rl.summary(data.sel(env="env0", agent="a:scale=1"), "visits")["nan_seeds"].sum() == 2


def test_best_chooses_by_one_and_keeps_them_all(data):
    last, tuned = data.regret.values[..., -1], rl.best(data, by="gain")
    for env, winner in enumerate(last[..., :2].mean(-1).argmax(1)):
        assert tuned.agent_scale[env].item() == winner + 1
        np.testing.assert_array_equal(tuned.visits[env, 0], np.outer(last[env, winner, 2:], [1, 2]))
    assert tuned.gain.dims == ("env", "agent", "seed") and tuned.gain.attrs == data.gain.attrs


def test_the_report_tabulates_numbers_and_named_arrays(data, tmp_path, figures):
    assert "mean gain" in write_report(data, tmp_path, by="gain")
    table = pd.read_csv(tmp_path / "measures.csv")
    np.testing.assert_allclose(table["mean"], data.gain.values.mean(-1).ravel(), 1e-6)
    write_report(data, tmp_path, variables=["visits"])
    assert len(pd.read_csv(tmp_path / "measures.csv")) == 12
