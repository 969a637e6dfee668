import numpy as np
import pytest

import jaxopt_rl as rl
from tests.reports.datasets import DIMS, cut_short, dataset, with_array, with_finals

INF, NAN = np.inf, np.nan


def errors(*agents):
    """One environment, from each agent's [seed, record] at episodes 10, 20, 40 and 80."""
    values = np.array([agents], np.float32)
    data = dataset(np.ones_like(values), episodes=[10, 20, 40, 80])
    return data.assign(error=(DIMS, values))


def test_times_worked_by_hand():
    data = errors([[4, 2, 1, 0.1], [1, 3, 3, 3], [INF, 1e30, 5, 2], [NAN, 9, 9, 9]])
    times = rl.stopping_times(data, "error", [2, 0.1, 1])
    assert times.dims == ("env", "agent", "seed", "below")
    assert times.below.values.tolist() == [2, 0.1, 1]
    assert times[0, 0].values.tolist() == [[20, 80, 40], [10, INF, 10], [80, INF, INF], [INF] * 3]
    assert times.status[0, 0, 1].values.tolist() == ["stopped", "never", "stopped"]
    assert (times.mean("seed") == INF).all()


def test_a_selection_keeps_its_shape_and_settings():
    data = errors([[4, 2, 1, 0]] * 2).assign_coords(agent_scale=("agent", [0.5]))
    times = rl.stopping_times(data.sel(env="env0", episode=[80, 10, 40]), "error", 2)
    assert times.dims == ("agent", "seed") and times.values.tolist() == [[40, 40]]
    assert (times.env.item(), times.below.item(), times.agent_scale.item()) == ("env0", 2, 0.5)


def test_what_is_not_known_never_passes_for_never():
    falling = [[4, 2, 1, 1]] * 4
    data = cut_short(errors(falling, [[NAN] * 4] * 4), [[[80, 80, 20, 0], [80] * 4]])
    data.regret[0, 0, 1, 2:] = NAN  # Its error of 1 comes after it broke.
    causes = r"1 run of agent0 \(broken\).*\(not run\).*\(unfinished\); 4 runs of agent1 \(undef"
    with pytest.warns(UserWarning, match=causes):
        times = rl.stopping_times(data, "error", [2, 1, 0])[0]
    expected = [[20, 40, INF], [20, NAN, NAN], [20, NAN, NAN], [NAN] * 3]
    np.testing.assert_array_equal(times, [expected, np.full((4, 3), NAN)])
    assert times.status[0, :, 2].values.tolist() == ["never", "broken", "unfinished", "not run"]
    assert (times.status[1] == "undefined").all()


@pytest.mark.parametrize(
    ("variable", "below", "cause"),
    [
        ("eror", 1, "Did you mean 'error'"),
        ("gain", 1, "taken once"),
        ("values", 1, "extra dimension"),
        *(("error", x, "below must be") for x in (NAN, [], "1", None, [[1]], [1, [2]], [1, INF])),
    ],
)
def test_refusals(variable, below, cause):
    with pytest.raises(ValueError, match=cause):
        rl.stopping_times(with_array(with_finals(errors([[1, 1, 1, 1]]))), variable, below)
