import io
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy import stats

import jaxopt_rl as rl
from jaxopt_rl.reports.text import printable
from tests.reports.datasets import AWKWARD, dataset, finals, noisy, with_array, with_diagnostics

SIX = [f"{name}:scale=0.1" for name in ("ucbvi", "ucrl2", "ucrl2b", "chi2_ucrl")]
SIX += ["kl_ucrl:scale=0.1,bonus=bound", "forward_kl_ucrl:scale=0.1,bonus=bound"]


def legends(figure):
    return [*figure.legends, *(panel.get_legend() for panel in figure.axes if panel.get_legend())]


def legend(figure):
    return [label.get_text() for label in legends(figure)[0].get_texts()]


def band_at(panel, line, episode):
    x, y = panel.collections[line].get_paths()[0].vertices.T
    return y[x == episode].min(), y[x == episode].max()


def notes(panel):
    return " ".join(note.get_text() for note in panel.texts)


def test_each_panel_shows_its_means_and_t_intervals():
    data = noisy(2, 3, 5, 4)
    figure = rl.plot_regret(data)
    assert [panel.get_title() for panel in figure.axes] == ["env0", "env1"]
    assert legend(figure) == ["agent0", "agent1", "agent2"]
    runs, panel = data.regret.values[1, 2], figure.axes[1]
    np.testing.assert_allclose(panel.lines[2].get_ydata(), runs.mean(axis=0), rtol=1e-6)
    expected = stats.ttest_1samp(runs[:, -1], 0).confidence_interval()
    np.testing.assert_allclose(band_at(panel, 2, 4), expected, rtol=1e-5)


def test_quantiles_surround_the_median_of_a_measure():
    data = dataset(np.ones((1, 1, 21, 2)))
    data["error"] = data.regret * (data.seed - 5) ** 3
    figure = rl.plot(data, "error", band="quantiles")
    (panel,) = figure.axes
    assert panel.lines[0].get_ydata().tolist() == [5**3] * 2
    assert band_at(panel, 0, 2) == (-(4**3), 14**3)
    assert figure.get_suptitle() == "error (median of 21 seeds, 5-95% quantiles)"
    bare = rl.plot(data, "error", band=None)
    assert bare.get_suptitle() == "error (mean of 21 seeds)" and not bare.axes[0].collections
    assert bare.axes[0].lines[0].get_ydata()[0] == pytest.approx(data.error.mean().item())


def test_an_array_is_drawn_against_its_entries_and_padding_is_no_alarm():
    data = with_array(dataset([[[[0, 1], [0, 3]]]] * 2))
    figure = rl.plot(data, "values")
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), [2, 4, np.nan])
    assert figure.axes[1].lines[0].get_xydata().tolist() == [[0, 2], [1, 4], [2, 6]]
    assert legend(figure) == ["agent0"] and not notes(figure.axes[0])
    followed = rl.plot(data.isel(values_0=1), "values").axes[0].lines[0]
    assert followed.get_xydata().tolist() == [[1, 0], [2, 4]]


def test_a_negative_measure_is_drawn_on_a_log_axis_and_an_undefined_one_is_named():
    figure = rl.plot(with_diagnostics(noisy(1, 2, 3, 4)), "martingale", log=True)
    assert legend(figure) == ["agent0", "agent1 [undefined]"]
    assert figure.axes[0].get_yscale() == "symlog" and figure.axes[0].lines[0].get_ydata()[0] == -1
    figure.draw_without_rendering()


@pytest.mark.parametrize(
    ("panels", "remark"),
    [
        ([[0, 0, 1, 2]], ""),
        ([[0, 0, 1, 2], [0, 0, 0, 0]], " [always 0 in 1 of 2 panels]"),
        ([[0, 0, 0, 0], [0, 0, 0, 0]], " [always 0]"),
        ([[1, 1, 0, 0]], " [partly 0]"),
    ],
)
def test_a_log_axis_says_which_zeros_it_hides(panels, remark):
    figure = rl.plot(dataset(np.array(panels)[:, None, None]), log=True)
    assert legend(figure) == [f"agent0{remark}"]
    for panel, values in zip(figure.axes, panels, strict=True):
        assert np.isfinite(panel.lines[0].get_ydata()).tolist() == [x > 0 for x in values]


def test_a_band_through_zero_does_not_stretch_a_log_axis():
    panel = rl.plot(dataset([[[[0, 0], [0, 0], [30, 60]]]]), log=True).axes[0]
    low, high = panel.get_ylim()
    assert 1 < low < 10 and high > band_at(panel, 0, 2)[1]


@pytest.mark.parametrize("band", ["mean", "quantiles"])
def test_one_seed_says_that_it_has_no_interval(band):
    figure = rl.plot_regret(noisy(1, 1, 1, 4), band=band)
    assert "no interval" in figure.get_suptitle()
    assert not figure.axes[0].collections


def test_the_bound_is_widths_plus_martingale():
    figure = rl.plot_regret(with_diagnostics(noisy(1, 2, 5, 4)), bound=True)
    regret, _, bound, _ = (line.get_ydata() for line in figure.axes[0].lines)
    np.testing.assert_allclose(bound, 3 * regret - 1, rtol=1e-6)
    assert legend(figure)[:2] == ["agent0", "agent1 [no bound]"]


def test_what_cannot_be_drawn_is_named():
    data = noisy(2, 3, 4, 5)
    data.regret[1, 0, 2, 3:] = np.nan
    data.regret[0, 1] = 0
    figure = rl.plot_regret(data, log=True)
    assert legend(figure)[0] == "agent0 [NaN in 1 seed in 1 of 2 panels]"
    assert list(map(notes, figure.axes)) == ["agent1: always 0", "agent0: NaN in 1 seed"]
    assert (figure.axes[0].get_xscale(), figure.axes[0].get_yscale()) == ("log", "log")
    assert notes(rl.plot_distribution(data).axes[1]) == "NaN in 1 seed"


def test_a_nan_before_the_last_record_is_named():
    data = noisy(1, 2, 2, 3)
    data["error"] = data.regret.where((data.episode > 1) | (data.agent == "agent0"))
    assert legend(rl.plot(data, "error")) == ["agent0", "agent1 [partly NaN]"]


def test_remarks_that_differ_are_in_their_panels():
    figure = rl.plot(finals([[[1, np.nan]], [[np.nan, np.nan]]]))
    assert legend(figure) == ["agent0 [see the panels]"]
    assert list(map(notes, figure.axes)) == ["agent0: NaN in 1 seed", "agent0: NaN in 2 seeds"]


@pytest.mark.parametrize("log", [False, True])
def test_long_curves_are_thinned_but_keep_their_ends(log):
    line = rl.plot_regret(noisy(1, 1, 2, 50_000), log=log).axes[0].lines[0]
    assert 200 < len(line.get_xdata()) <= 400
    assert line.get_xdata()[[0, -1]].tolist() == [1, 50_000]


@pytest.mark.parametrize("selection", [{"env": "env1"}, {"agent": "agent1"}, {"episode": 2}])
def test_a_selection_draws_the_same_values(selection):
    data = noisy(2, 2, 3, 2)
    lines = rl.plot_regret(data.sel(selection)).axes[-1].lines
    last = [line for line in lines if line.get_marker() in ("o", "s")][-1]
    assert last.get_ydata()[-1] == pytest.approx(data.regret[1, 1, :, -1].mean().item())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.regret, "not a DataArray"),
        (lambda data: data.drop_vars("regret"), "no 'regret'"),
        (lambda data: data.mean("seed"), "no 'seed'"),
        (lambda data: data.isel(agent=[]), "no agent"),
        (lambda data: data.expand_dims(trial=2), "'trial'"),
        (lambda data: data, "diagnostics=True"),
    ],
)
def test_refusals(change, cause):
    with pytest.raises(ValueError, match=cause):
        rl.plot_regret(change(noisy(1, 2, 3, 4)), bound=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"band": "std"}, "'mean', 'quantiles', None"),
        ({"labels": {"agnt0": "A"}}, "Did you mean 'agent0'"),
        ({"labels": ["A", "B"]}, "must be a dict"),
        ({"colors": {"agent0": "bleu"}}, "'bleu'"),
        ({"ax": Figure().subplots()}, r"1 panel for 2 environments.*sel\(env='env0'\)"),
        ({"ax": Figure()}, "not a Figure"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        rl.plot(noisy(2, 2, 2, 2), **options)


def test_the_users_axes_keep_their_content_and_share_a_legend_that_names_the_band():
    data, figure = with_diagnostics(noisy(2, 1, 3, 4)), Figure()
    top, bottom = figure.subplots(2, 2)
    top[0].plot([1, 4], [-50, 100])
    top[0].set_title("mine")
    assert rl.plot(data, ax=top) is figure
    rl.plot_regret(data, ax=bottom)
    assert [panel.get_title() for panel in top] == ["mine", "env1"]
    assert top[0].get_ylim()[0] < -50 and top[0].spines["top"].get_visible()
    np.testing.assert_allclose(top[1].lines[0].get_ydata(), data.regret[1, 0].mean("seed"), 1e-6)
    rl.plot(data.sel(env="env1"), ax=bottom[1], band="quantiles")
    titles = [box.get_title().get_text() for box in legends(figure)]
    assert titles == ["mean of 3 seeds, 95% interval", "median of 3 seeds, 5-95% quantiles"]


def test_the_legend_keeps_what_the_axes_already_show():
    data, panel = noisy(1, 2, 4, 3), Figure().subplots()
    panel.plot([1, 3], [0, 2], label="theory")
    rl.plot(data.isel(agent=0), ax=panel)
    figure = rl.plot(data.isel(agent=1, seed=[2, 3]), ax=panel, band=None)
    assert legend(figure) == ["theory", "agent0", "agent1"]
    title = panel.get_legend().get_title().get_text()
    assert title.splitlines() == ["mean of 4 seeds, 95% interval", "mean of 2 seeds"]


def test_the_users_style_is_followed():
    style = {
        "font.size": 7,
        "lines.linewidth": 3,
        "figure.figsize": (3.25, 2),
        "legend.fontsize": 5,
    }
    with matplotlib.rc_context(style | {"axes.prop_cycle": matplotlib.cycler(color="rg")}):
        figure = rl.plot(noisy(1, 2, 2, 2))
    (panel,) = figure.axes
    assert [(line.get_color(), line.get_linewidth()) for line in panel.lines] == [
        ("r", 3),
        ("g", 3),
    ]
    assert (figure.get_figwidth(), panel.xaxis.label.get_size()) == (3.25, 7)
    assert figure.legends[0].get_texts()[0].get_size() == 5


@pytest.mark.parametrize("layout", ["ours", "resized", "constrained", "tight", None])
def test_six_agents_are_legible_at_column_width(layout):
    data = noisy(1, 6, 3, 4, agents=SIX)
    if layout == "ours":
        with matplotlib.rc_context({"figure.figsize": (3.25, 2)}):
            figure = rl.plot(data)
    elif layout == "resized":
        (figure := rl.plot(data)).set_size_inches(3.25, 3.25)
    else:
        figure = rl.plot(data, ax=Figure((3.25, 3), layout=layout).subplots())
    figure.draw_without_rendering()
    (box,), (panel,) = legends(figure), figure.axes
    assert legend(figure) == SIX
    for part in box, panel.xaxis.label, panel.yaxis.label, *figure.texts:
        extent = part.get_window_extent()
        assert figure.bbox.contains(*extent.min) and figure.bbox.contains(*extent.max)
    assert box.get_window_extent().y1 <= panel.xaxis.label.get_window_extent().y0
    assert min(panel.bbox.size / figure.dpi) > 1.1
    assert min(words.get_size() for words in figure.findobj(Text) if words.get_text()) >= 8


@pytest.mark.parametrize("own_axes", [False, True])
def test_pdfs_embed_truetype_fonts(own_axes):
    figure = rl.plot(noisy(1, 1, 2, 2), ax=Figure().subplots() if own_axes else None)
    figure.savefig(pdf := io.BytesIO(), format="pdf")
    assert b"/FontFile2" in pdf.getvalue() and b"/Type3" not in pdf.getvalue()


def test_pdfpages_keeps_one_type_of_font_for_all_its_pages():
    def saved(figure):
        with PdfPages(pdf := io.BytesIO(), metadata={"CreationDate": None}) as pages:
            pages.savefig(figure)
        return pdf.getvalue()

    figure = rl.plot(noisy(1, 1, 2, 2), ax=Figure().subplots())
    ours = saved(figure)
    del figure.savefig
    assert ours == saved(figure)


def test_only_given_labels_are_mathematics():
    def widths(figure):
        return [label.get_window_extent().width for label in figure.legends[0].get_texts()]

    data = noisy(1, 2, 2, 2, agents=[r"$\varepsilon$", "b"])
    verbatim, typeset = widths(rl.plot(data, labels={"b": r"$\varepsilon$"}))
    assert verbatim > 8 * typeset


def test_labels_stay_text():
    # Typesetting $\nope$ as mathematics would raise when the figure is drawn.
    shared = {"agents": AWKWARD, "envs": [r"$\nope$"], "agent_word": AWKWARD}
    data = noisy(1, len(AWKWARD), 3, 2, **shared)
    curves = rl.plot_regret(data)
    for figure in (curves, rl.plot_distribution(data), rl.plot(data, x="word")):
        figure.draw_without_rendering()
    assert [x.replace(r"\$", "$") for x in legend(curves)] == list(map(printable, AWKWARD))
    # A legend that the user makes from the lines is as safe, and as complete.
    assert len(curves.axes[0].legend().get_texts()) == len(AWKWARD)
    curves.draw_without_rendering()


def test_the_legend_of_dozens_of_agents_fits():
    agents = [f"ucbvi:scale={i},bonus=bernstein{',ties=first' * (i % 7)}" for i in range(36)]
    figure = rl.plot_regret(noisy(1, 36, 2, 3, agents=agents))
    figure.draw_without_rendering()
    box, panel = figure.legends[0].get_window_extent(), figure.axes[0].get_tightbbox()
    assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
    assert box.y1 <= panel.y0 and panel.height > 3 * figure.dpi


def test_final_regret_is_drawn_against_sorted_values():
    values = [[[1, 3], [5, 7], [9, 9]], [[2, 4], [6, 8], [np.nan, 9]]]
    data = finals(values, agent_scale=[1, 0.01, np.nan], env_size=[12, 6], env_name=["a", "a"])
    by_scale = rl.plot(data, x="scale").axes[1]
    assert by_scale.lines[0].get_xydata().tolist() == [[0.01, 7], [1, 3]]
    assert by_scale.get_xscale() == "log"
    by_size = rl.plot(data, x="size")
    assert by_size.axes[0].lines[0].get_xydata().tolist() == [[6, 3], [12, 2]]
    assert legend(by_size)[-1] == "agent2 [NaN in 1 seed at 1 point]"


def test_the_distribution_shows_two_modes():
    panel = rl.plot_distribution(finals([[[1] * 15 + [9] * 10]])).axes[0]
    heights, edges, baseline = panel.patches[0].get_data()
    assert (baseline - heights) / (baseline - heights[0]) == pytest.approx([1, 0, 0, 0, 2 / 3])
    assert edges[[0, -1]].tolist() == [1, 9]


def test_a_figure_saves_and_displays_without_changing_settings():
    before = matplotlib.rcParams.copy()
    figure = rl.plot_regret(dataset(np.ones((1, 1, 2, 2))))
    figure.savefig(image := io.BytesIO(), format="svg")
    assert b"<svg" in image.getvalue()
    assert figure._repr_png_().startswith(b"\x89PNG")
    # Reading "backend" through rcParams itself would start pyplot.
    assert dict.__eq__(matplotlib.rcParams, before)


@pytest.mark.slow
def test_a_table_loads_no_matplotlib_and_a_figure_neither_jax_nor_pyplot():
    code = """
import sys
from jaxopt_rl.reports.report import write_summary
from tests.reports.datasets import noisy
write_summary(noisy(1, 2, 3, 4), None)
print(sorted({'jax', 'matplotlib', 'scipy.stats'} & set(sys.modules)))
import jaxopt_rl.reports.page
print(sorted({'jax', 'matplotlib.pyplot'} & set(sys.modules)))
"""
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root)
    assert printed.split() == ["[]", "[]"]


@pytest.mark.parametrize("variable", ["error", "values"])
def test_an_agent_that_broke_in_all_seeds_is_not_called_undefined(variable):
    data = with_array(finals([[[1, 2], [np.nan, np.nan]]]))
    data = data.assign(error=data.regret * 2)
    assert legend(rl.plot(data, variable)) == ["agent0", "agent1 [NaN in 2 seeds]"]
    assert "NaN in 2 seeds" in rl.to_latex(rl.summary(data, variable))


def test_padding_is_no_nan_seed():
    table = rl.summary(with_array(finals([[[1, 2]]])), "values")
    assert table["nan_seeds"].tolist() == [0, 0, 0]
    assert rl.to_latex(table).count("undefined") == 1
