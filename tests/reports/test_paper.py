"""What an author needs of a figure that is one column wide."""

import itertools

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import jaxopt_rl as rl
from jaxopt_rl.reports import text
from tests.reports.datasets import dataset, finals, grid, noisy, with_finals
from tests.reports.test_figures import SIX, legend, legends

FIGURES = {
    "curves": lambda data, **options: rl.plot(data, **options),
    "log": lambda data, **options: rl.plot(data, log=True, **options),
    "setting": lambda data, **options: rl.plot(data, "error_bound", x="size", **options),
    "distribution": lambda data, **options: rl.plot_distribution(data, "error_bound", **options),
    "stopping": lambda data, **options: rl.plot_stopping(data, "error_bound", **options),
}


@pytest.fixture
def data():
    envs = [f"double_chain:num_states={n},horizon=5" for n in (5, 7, 9)]
    settings = {"env_size": [1000, 1010, 9000], "env_name": ["double_chain"] * 3}
    data = noisy(3, 6, 3, 2, agents=SIX, envs=envs, episodes=[125_000, 250_000], **settings)
    return data.assign(regret=1e5 * data.regret + 2e5, error_bound=1.2 + 0.001 / data.regret)


def ticks(axis):
    low, high = sorted(axis.get_view_interval())
    shown = [tick for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
    return [tick.label1 for tick in shown if tick.label1.get_text()]


@pytest.mark.parametrize("name", FIGURES)
def test_nothing_overprints_or_is_cut_off(data, name):
    with matplotlib.rc_context({"figure.figsize": (3.25, 2)}):
        figure = FIGURES[name](data)
    figure.draw_without_rendering()
    for panel in figure.axes:
        parts = [panel.title, panel.xaxis.label, panel.yaxis.label, *ticks(panel.xaxis)]
        boxes = [part.get_window_extent() for part in parts if part.get_text()]
        assert len(ticks(panel.xaxis)) >= 2
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
        for box in [*boxes, *(part.get_window_extent() for part in figure.legends)]:
            assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)


@pytest.mark.parametrize("name", FIGURES)
def test_the_title_can_be_dropped_or_replaced(data, name):
    one = data if name == "setting" else data.isel(env=0)
    for title in False, "Mine":
        figure = FIGURES[name](one, title=title)
        assert (figure.get_suptitle(), figure.axes[0].get_title()) == (title or "", "")
    with pytest.raises(ValueError, match="title must be"):
        FIGURES[name](one, title=3)


def test_panels_keep_their_names_and_a_legend_loses_its_title(data):
    assert all(panel.get_title() for panel in rl.plot_regret(data, title=False).axes)
    figure = rl.plot(data.isel(env=0), ax=Figure().subplots(), title=False)
    assert not legends(figure)[0].get_title().get_text()


@pytest.mark.parametrize("log", [False, True])
def test_both_axes_write_a_number_alike(log):
    figure = rl.plot(dataset([[[[10, 100_000]]]], episodes=[10, 100_000]), log=log)
    figure.draw_without_rendering()
    for axis in figure.axes[0].xaxis, figure.axes[0].yaxis:
        assert ticks(axis)[-1].get_text() == "100k"


def test_a_users_format_stays():
    (panel := Figure().subplots()).yaxis.set_major_formatter(own := PercentFormatter())
    rl.plot(noisy(1, 1, 2, 2), ax=panel)
    assert panel.yaxis.get_major_formatter() is own


def test_numbers_worked_by_hand():
    numbers = [-0.0, 0.1 + 0.2, 999, 1000, 1205, -250_000, 2.5e6, 3e9, 1e12, 1e-4, 2e-5]
    assert (
        " ".join(map(text.short, numbers)) == "0 0.3 999 1k 1.205k -250k 2.5M 3G 1e12 0.0001 2e-5"
    )


def test_a_name_keeps_only_the_options_that_tell_agents_apart():
    data, labels = noisy(1, 4, 2, 2, **grid("a", delta=[1, 2], scale=[3, 4])), {"a": "A"}
    assert legend(rl.plot(data.isel(agent=[0, 1]), labels=labels)) == ["A, scale=3", "A, scale=4"]
    assert legend(rl.plot(data, x="scale", labels=labels)) == ["A, delta=1", "A, delta=2"]
    assert "\nA & " in rl.to_latex(rl.summary(data)[:1], labels=labels)


def test_the_distribution_of_a_final_variable():
    (panel,) = rl.plot_distribution(with_finals(finals([[[1, 2, 9]]])), "gain").axes
    assert panel.lines[0].get_xdata() == np.array([-2])
    assert panel.get_xlabel() == "gain at episode 1"
