"""Any variable against episodes, and regret under its bound."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..estimates import Band, Spread, describe_band, ragged_spread, spread
from ..selection import BOUND_TERMS, SAMPLED, Cell, Selection
from .canvas import (
    Canvas,
    Entries,
    ReflowingFigure,
    at_time,
    draw_band,
    height_of,
    letters,
    remarks_on,
    symmetric_log,
)
from .finals import draw_option, whose_setting
from .looks import Looks, Style, plain

_POINTS = 400  # A curve keeps about one record a pixel, so that files stay small.
_MARKERS = 5
_BOUND: Style = {"linestyle": (0, (1, 2)), "linewidth": 0.9, "markerfacecolor": "none"}


def plot(
    data: xr.Dataset,
    variable: str | None = None,
    *,
    x: str = "episode",
    ax: Axes | Sequence[Axes] | None = None,
    band: Band = "mean",
    colors: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    log: bool = False,
    title: str | bool = True,
) -> Figure:
    r"""Draw a variable against episodes, with a line for each agent and a panel per environment.

    An agent keeps its colour, dashes and marker in every figure and selection of one sweep. The
    points of a numeric grid are shades of one colour, darker for larger values. Fonts, sizes and
    the colour cycle follow your matplotlib style. Each point is over the seeds that ran that far.
    A line stops where any of them is NaN. The figure says what did not run, and what is NaN.
    The panel of a continuing MDP counts steps.

    Args:
        data: the result of `rl.sweep` or `rl.best`, or a selection from it.
        variable: a diagnostic or a measure. By default the score: regret, or the returns of a
            simulator that has no optimal value. An array is drawn at the last record, against its
            entries; select one, as in `data.isel(values_0=2)`, to follow it over episodes.
        x: a setting, such as "num_states" or "scale", to draw the last record against it, or a
            variable from `final=`. Write "env_horizon" or "agent_horizon" if both have the name.
            Environments that differ only in it share a panel, and such agents a line. An agent
            without it is a level line. Values that lie far apart get logarithmic axes.
        ax: your own Axes, or a sequence with one for each environment.
        band: "mean" draws the mean over seeds in its 95% t interval, "quantiles" the median
            between the 5% and 95% quantiles, and None the mean alone. The figure says which.
        colors: matplotlib colours, by agent. A key may leave options out: `"ucbvi"` colours every
            `ucbvi:...`, in shades.
        labels: legend texts, with keys as in `colors`. A text replaces the whole label. Agents
            that share one keep the options in which they differ. It may hold `$mathematics$`,
            whereas labels from the data are shown as they are.
        log: make both axes logarithmic. A curve starts at its first positive value, and the figure
            says where else it is 0. A panel with negative values is logarithmic on both sides of 0.
        title: a text in place of the heading, or False for none. On your own axes this is the
            legend's title. Your caption must then say what the band is.

    Returns:
        The matplotlib Figure: a new one, or that of `ax`. Its `savefig` embeds TrueType fonts.

    Example:
        >>> names = {"ucbvi": "UCB-VI", "ucbvi:scale=0.1": r"UCB-VI, $c = 10^{-1}$"}
        >>> figure = rl.plot(data, band="quantiles", labels=names)
        >>> figure.get_suptitle()
        'Regret (median of 8 seeds, 5-95% quantiles)'
    """
    runs = Selection(data, variable)
    looks = Looks(runs, colors, labels)
    if x != "episode":
        runs.require_scalar(variable)
        dim, option = whose_setting(runs, x)
        return draw_option(runs, dim, option, variable, looks, band, ax=ax, log=log, title=title)
    runs.require_curve(variable)
    return draw(runs, [variable], looks, band, ax=ax, log=log, title=title)


def plot_regret(
    data: xr.Dataset,
    *,
    ax: Axes | Sequence[Axes] | None = None,
    band: Band = "mean",
    colors: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    log: bool = False,
    bound: bool = False,
    title: str | bool = True,
) -> Figure:
    """Draw cumulative regret as `rl.plot` does, and optionally its bound.

    A simulator with no optimal value has no regret, and is refused: `rl.plot` draws its returns.

    Args:
        data: the result of `rl.sweep` or `rl.best`, or a selection from it.
        ax, band, colors, labels, log, title: as in `rl.plot`.
        bound: also draw `widths + martingale`, dotted and with hollow markers. It needs a sweep
            with `diagnostics=True`. The bound is guaranteed only while `covered` is 1, and often
            lies far above regret: add `log=True`.

    Returns:
        The matplotlib Figure: a new one, or that of `ax`.
    """
    runs = Selection(data, None)
    if lacking := [env for env, x in zip(runs.envs, runs.scores, strict=True) if x != "regret"]:
        raise ValueError(
            f"There is no regret in {', '.join(lacking)}, since that needs an optimal value. "
            "rl.plot(data) draws the returns in its place."
        )
    if bound and not runs.has_bound():
        raise ValueError(
            f"bound=True needs the variables {' and '.join(BOUND_TERMS)}. "
            "Run the sweep with diagnostics=True (--diagnostics)."
        )
    looks = Looks(runs, colors, labels)
    return draw(runs, [None], looks, band, ax=ax, log=log, bound=bound, title=title)


def draw(
    runs: Selection,
    variables: Sequence[str | None],
    looks: Looks,
    band: Band,
    *,
    log: bool = False,
    bound: bool = False,
    **options: Any,
) -> Figure:
    """A panel for each environment, or for several variables a row with a panel for each."""
    heading = " and ".join(map(runs.subject, variables))
    heading += " under its bound" if bound else " after tuning" if runs.tuning.over else ""
    heading = heading.capitalize() if runs.named(variables[0]) in runs.scores else heading
    # A cell is uneven at some record if any of its runs ends before its furthest.
    ends = runs.ends.clip(max=runs.episodes[-1])
    caption = describe_band(band, ends == ends.max(-1, keepdims=True))
    places = [(env, variable) for env in range(len(runs.envs)) for variable in variables]
    if variables[1:]:
        options["columns"] = len(variables)
    canvas = Canvas([runs.envs[env] for env, _ in places], heading, caption, **options)
    entries = [(looks.name(label, canvas.letters), looks.style(label)) for label in runs.agents]
    remarks = [remarks_on(runs, variable, env) for env, variable in places]
    for panel, (env, variable), said in zip(canvas.axes, places, remarks, strict=True):
        cells = runs.cells(variable, env)
        x, lines = _spreads(runs, variable, cells, band, log)
        if log and not symmetric_log(panel, lines, band):
            panel.set_yscale("log")
        _frame(panel, runs, variable, env, log)
        _draw_lines(panel, x, lines, entries)
        for words, cell, line in zip(said, cells, lines, strict=True):
            words += _breaks(runs, cell) if not runs.axes(variable) else []
            words += _zeros(line) if panel.get_yscale() == "log" else []
    if bound:
        total: Any = sum(runs.data[name] for name in BOUND_TERMS)
        bounds = Selection(runs.data.assign(bound=total.drop_attrs()))
        for env, panel in enumerate(canvas.axes):
            cells = bounds.cells("bound", env)
            x, lines = _spreads(bounds, "bound", cells, band, log)
            _draw_lines(panel, x, lines, [("", style | _BOUND) for _, style in entries])
            for words, cell in zip(remarks[env], cells, strict=True):
                if cell.status.gap and cell.status.gap not in words:
                    words.append("NaN in bound" if cell.status.nan_seeds else "no bound")
        key = {"color": "0.4", "marker": "o", "markersize": 4.5} | _BOUND
        entries.append((f"bound: {' + '.join(BOUND_TERMS)}", key))
    return canvas.finish(entries, remarks)


def _breaks(runs: Selection, cell: Cell) -> list[str]:
    """A status tells of the last record, but a curve may be NaN before it."""
    missing = (cell.ends[:, None] >= runs.episodes) & ~np.isfinite(cell.curves[..., 0])
    told = cell.status.nan_seeds or cell.status.absent
    return ["partly NaN"] if missing.any() and not told else []


def _zeros(line: Spread) -> list[str]:
    """What a logarithmic axis hides. Zeros before a curve rises only make it start later."""
    risen = np.logical_or.accumulate(line.center > 0)
    hidden = (line.center == 0) & (risen | ~risen[-1])
    return ["partly 0" if risen[-1] else "always 0"] if hidden.any() else []


def _spreads(
    runs: Selection, variable: str | None, cells: list[Cell], band: Band, log: bool
) -> tuple[np.ndarray, list[Spread]]:
    """The horizontal positions, and each agent's line at them."""
    if axes := runs.axes(variable):
        x = runs.data[axes[0]].values
        if axes[1:] or x.dtype.kind not in "iuf":
            x = np.arange(cells[0].curves.shape[-1])
        return x, [spread(cell.finals, band) for cell in cells]
    x, kept = runs.episodes, np.arange(len(runs.episodes))
    if len(x) > _POINTS:
        kept = _records_at(np.log(x.clip(1)) if log else x, np.linspace(0, 1, _POINTS))
    return x[kept], [
        ragged_spread(cell.curves[:, kept, 0], cell.ends[:, None] >= x[kept], band)
        for cell in cells
    ]


def _frame(panel: Axes, runs: Selection, variable: str | None, env: int, log: bool) -> None:
    axes, label, unit = runs.axes(variable), runs.label(variable, env), runs.units[env]
    is_score = runs.named(variable, env) in runs.scores
    if axes:
        panel.set_xlabel(plain(", ".join(axes) + (" (flattened)" if axes[1:] else "")))
        panel.set_ylabel(at_time(label, unit, runs.last_episode(variable), height_of(panel)))
    else:
        # A user's axes may be too short for the longer label.
        if is_score and isinstance(panel.figure, ReflowingFigure):
            label = f"cumulative {label}"
        width = len(SAMPLED) if label.endswith(SAMPLED) else letters(height_of(panel) + 0.5)
        panel.set(xlabel=unit, ylabel=plain(label, width))
    if log and not axes:
        panel.set_xscale("log")
    elif panel.get_xscale() == "linear":
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        if is_score and panel.get_yscale() == "linear":
            panel.update_datalim([(0, 0)])


def _draw_lines(panel: Axes, x: np.ndarray, lines: list[Spread], entries: Entries) -> None:
    log = panel.get_yscale() == "log"
    position = np.log(x.clip(1)) if panel.get_xscale() == "log" else x
    for i, ((center, low, high), (name, style)) in enumerate(zip(lines, entries, strict=True)):
        if log:
            center, low = (np.where(center > 0, y, np.nan) for y in (center, low))
        # A legend that the user makes would skip a label that starts with an underscore.
        label = f" {name}" if name.startswith("_") else name
        panel.plot(
            x, center, markevery=_marked(position, center, i, len(lines)), label=label, **style
        )
        limits = panel.dataLim.frozen()
        draw_band(panel, x, low, high, style)
        if log:
            # A band that nears zero would stretch the axis without end.
            panel.dataLim = limits
            for edge in np.maximum(low, center / 3), high:
                panel.update_datalim(np.column_stack([x, edge])[center > 0])


def _marked(position: np.ndarray, center: np.ndarray, line: int, lines: int) -> list[int]:
    """Staggered markers keep curves apart where they coincide. A lone point has only its marker."""
    if len(position) <= 2 * _MARKERS:
        return list(range(len(position)))
    staggered = _records_at(position, (np.arange(_MARKERS) + (line + 1) / lines) / _MARKERS)
    drawn = np.pad(np.isfinite(center), 1)
    return np.union1d(staggered, np.flatnonzero(drawn[1:-1] & ~drawn[:-2] & ~drawn[2:])).tolist()


def _records_at(position: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """The first records at or after these fractions of the axis."""
    targets = np.interp(fractions, [0, 1], [position[0], position[-1]])
    return np.unique(np.searchsorted(position, targets).clip(max=len(position) - 1))
