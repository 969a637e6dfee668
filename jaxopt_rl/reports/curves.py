"""Any variable against episodes, and regret under its bound."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from . import panels
from .displays import VIOLATION, Display, display
from .estimates import Band, Spread, describe_band, ragged_spread
from .finals import plot_setting
from .legends import Entries
from .looks import Looks, Style, plain
from .selections import (
    array_axes,
    broken,
    complete,
    extent,
    final,
    has_bound,
    is_final,
    labels_of,
    time_units,
)
from .text import counted, not_run
from .ticks import symmetric_log
from .violations import signed

_POINTS = 400  # A curve keeps about one record a pixel, so that files stay small.
_MARKERS = 5
_BOUND: Style = {"linestyle": (0, (1, 2)), "linewidth": 0.9, "markerfacecolor": "none"}


def plot(
    data: xr.Dataset,
    variable: str = "regret",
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
        variable: regret, a diagnostic or a measure. An array is drawn at the last record, against
            its entries; select one, as in `data.isel(values_0=2)`, to follow it over episodes.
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
            says what else is 0 or negative. Under a constraint, a panel with negative regret or net
            violation is logarithmic on both sides of 0 instead.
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
    data = complete(data, variable)
    looks = Looks(data, colors, labels)
    if x != "episode":
        return plot_setting(data, x, variable, looks, band, ax=ax, log=log, title=title)
    if is_final(data, variable):
        raise ValueError(
            f"{variable} was taken once, after the last episode (final=), so it has no curve. "
            f"rl.summary(data, {variable!r}) tabulates it, and x= draws it against a setting; a "
            "sweep's measure= records a curve."
        )
    return draw(data, variable, looks, band, ax=ax, log=log, title=title)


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

    Args:
        data: the result of `rl.sweep` or `rl.best`, or a selection from it.
        ax, band, colors, labels, log, title: as in `rl.plot`.
        bound: also draw `widths + martingale`, dotted and with hollow markers. It needs a sweep
            with `diagnostics=True`. The bound is guaranteed only while `covered` is 1, and often
            lies far above regret: add `log=True`.

    Returns:
        The matplotlib Figure: a new one, or that of `ax`.
    """
    data = complete(data)
    if bound and not has_bound(data):
        raise ValueError(
            "bound=True needs the variables 'widths' and 'martingale'. "
            "Run the sweep with diagnostics=True (--diagnostics)."
        )
    looks = Looks(data, colors, labels)
    return draw(data, "regret", looks, band, ax=ax, log=log, bound=bound, title=title)


class _Curve(NamedTuple):
    x: np.ndarray
    spread: Spread
    omitted: list[str]  # Why it is not drawn in full.
    shortfall: str  # What of it did not run.

    def on_log_scale(self) -> "_Curve":
        """With what that scale hides. Zeros before a curve rises only make it start later."""
        center = self.spread.center
        risen = np.logical_or.accumulate(center > 0)
        if risen[-1]:
            hidden = {"partly 0": center[risen] == 0, "partly negative": center < 0}
        else:
            hidden = {"0": center == 0, "negative": center < 0}
        reasons = [why for why, points in hidden.items() if points.any()]
        return self._replace(omitted=[*self.omitted, *reasons])


def draw(
    data: xr.Dataset,
    variable: str,
    looks: Looks,
    band: Band,
    *,
    ax: Axes | Sequence[Axes] | None = None,
    log: bool = False,
    bound: bool = False,
    heading: str | None = None,
    title: str | bool = True,
) -> Figure:
    """`plot` and `plot_regret`, for a complete Dataset."""
    subject = "Regret" if variable == "regret" else display(variable).name
    heading = heading or subject + (" under its bound" if bound else "")
    canvas = panels.Canvas(ax, labels_of(data, "env"), heading, _caption(data, band), title)
    entries = _draw_panels(canvas, canvas.axes, data, variable, looks, band, log=log, bound=bound)
    if bound:
        key = {"color": "0.4", "marker": "o", "markersize": 4.5} | _BOUND
        entries.append(("bound: widths + martingale", key))
    return canvas.finish(entries)


def draw_with_violation(data: xr.Dataset, looks: Looks, band: Band, when: str = "") -> Figure:
    """A row for each environment, with regret on the left and the violation on the right."""
    titles = [env for env in labels_of(data, "env") for _ in range(2)]
    heading = f"Regret and violation {when}".strip()
    canvas = panels.Canvas(None, titles, heading, _caption(data, band), columns=2)
    entries = _draw_panels(canvas, canvas.axes[::2], data, "regret", looks, band)
    _draw_panels(canvas, canvas.axes[1::2], data, VIOLATION, looks, band)
    return canvas.finish(entries)


def _caption(data: xr.Dataset, band: Band) -> str:
    # A cell is uneven at some record if any of its runs ends before its furthest.
    ends = extent(data).clip(max=data.episode.values[-1])
    return describe_band(band, ends == ends.max(-1, keepdims=True))


def _draw_panels(
    canvas: panels.Canvas,
    axes: Sequence[Axes],
    data: xr.Dataset,
    variable: str,
    looks: Looks,
    band: Band,
    *,
    log: bool = False,
    bound: bool = False,
) -> list[tuple[str, Style]]:
    """Draws each environment on one of `axes`, and returns the legend's entries."""
    agents, shown = labels_of(data, "agent"), display(variable)
    curves = _curves(data, variable, band, log)
    bounds = _curves(_with_bound(data), "bound", band, log) if bound else [[] for _ in axes]
    symmetric = [
        log and is_signed and any(curve.spread.has_negatives() for curve in in_env)
        for is_signed, in_env in zip(signed(data, variable), curves, strict=True)
    ]
    for env, is_symmetric in enumerate(symmetric):
        if log and not is_symmetric:
            curves[env] = [curve.on_log_scale() for curve in curves[env]]
    entries = []
    for i, label in enumerate(agents):
        remarks = _remarks(curves, bounds, i, shown.absent)
        name = canvas.remarked(looks.name(label, canvas.letters), remarks)
        entries.append((name, looks.style(label)))
    for env, (panel, unit) in enumerate(zip(axes, time_units(data), strict=True)):
        if symmetric[env]:
            symmetric_log(panel, np.concatenate([curve.spread for curve in curves[env]], 1))
        elif log:
            panel.set_yscale("log")
        _frame(panel, data, variable, unit, log)
        positive = log and not symmetric[env]
        _draw_curves(panel, curves[env], entries, positive)
        _draw_curves(panel, bounds[env], [("", style | _BOUND) for _, style in entries], positive)
        notes = [
            *_omission_notes(curves[env], shown),
            *_shortfall_notes(curves[env], agents, looks),
        ]
        panels.alert(panel, notes)
    return entries


def _with_bound(data: xr.Dataset) -> xr.Dataset:
    return data.assign(bound=data.widths + data.martingale)


def _curves(data: xr.Dataset, variable: str, band: Band, log: bool) -> list[list[_Curve]]:
    """By environment, and then by agent."""
    is_array = bool(array_axes(data, variable))
    kept: slice | np.ndarray = slice(None)
    if is_array:
        values = final(data, variable)
        values = values.reshape(*values.shape[:3], -1)
        x = _entries(data, variable)
        episodes = np.full(len(x), data.episode.values[-1])
    else:
        values, x = data[variable].values, data.episode.values
        episodes = x
        if len(x) > _POINTS:
            kept = _records_at(np.log(x) if log else x, np.linspace(0, 1, _POINTS))

    def curve(runs: np.ndarray, ends: np.ndarray, failed: bool, unit: str) -> _Curve:
        present = ends[:, None] >= episodes
        line, finite = ragged_spread(runs[:, kept], present[:, kept], band), np.isfinite(runs)
        shortfall = _shortfall(present.sum(0), ends, unit)
        if not present.any():
            return _Curve(x[kept], line, [], shortfall)
        # An array is padded with NaN in environments where it is smaller.
        expected = present & finite.any(0) if is_array else present
        undefined = not failed and bool(np.isnan(runs).all())
        omitted = {
            "undefined": undefined,
            "NaN": not undefined and (not finite.any() or (expected & ~finite).any()),
        }
        return _Curve(
            x[kept], line, [why for why, applies in omitted.items() if applies], shortfall
        )

    ends, failed = extent(data), np.asarray(broken(data).any(-1))
    agents = range(data.sizes["agent"])
    return [
        [curve(values[env, i], ends[env, i], failed[env, i], unit) for i in agents]
        for env, unit in enumerate(time_units(data))
    ]


def _shortfall(seeds: np.ndarray, ends: np.ndarray, unit: str) -> str:
    """What a curve lacks, from its number of seeds at each point and each seed's last episode."""
    words = []
    if seeds.any() and (fewest := seeds[seeds > 0].min()) < len(ends):
        falling = fewest < seeds[0]
        words.append(
            f"{seeds[0]:,} seeds falling to {fewest:,}"
            if falling
            else f"{fewest:,} of {len(ends):,} seeds"
        )
    if not seeds[-1]:
        words.append(not_run(ends.max(), unit))
    return ", ".join(words)


def _omission_notes(curves: list[_Curve], shown: Display) -> list[str]:
    """The legend names the agents that do not define a variable. An empty panel says so too."""
    reasons = Counter(why for curve in curves for why in curve.omitted)
    undefined = reasons.pop("undefined", 0)
    if undefined and not reasons and all(np.isnan(x.spread.center).all() for x in curves):
        return [plain(shown.absent)]
    return [plain(f"{shown.name} is {why} for {counted(n, 'agent')}") for why, n in reasons.items()]


def _shortfall_notes(curves: list[_Curve], agents: list[str], looks: Looks) -> list[str]:
    affected = defaultdict(list)
    for label, curve in zip(agents, curves, strict=True):
        if curve.shortfall:
            affected[curve.shortfall].append(label)
    return [
        f"{counted(len(labels), 'agent') if labels[1:] else looks.name(labels[0], 32)}: {what}"
        for what, labels in affected.items()
    ]


def _entries(data: xr.Dataset, variable: str) -> np.ndarray:
    first, *others = array_axes(data, variable)
    if others or data[first].dtype.kind not in "iuf":
        return np.arange(np.prod(data[variable].shape[4:]))
    return data[first].values


def _frame(panel: Axes, data: xr.Dataset, variable: str, unit: str, log: bool) -> None:
    axes, last = array_axes(data, variable), int(data.episode[-1])
    if axes:
        panel.set_xlabel(plain(", ".join(axes) + (" (flattened)" if axes[1:] else "")))
        panel.set_ylabel(panels.at_time(variable, unit, last, panels.height_of(panel)))
    else:
        panel.set_xlabel(unit)
        # A user's axes may be too short for the longer label.
        name = plain(display(variable).name, panels.letters(panels.height_of(panel) + 0.5))
        in_full = variable == "regret" and isinstance(panel.figure, panels.ReflowingFigure)
        panel.set_ylabel("cumulative regret" if in_full else name)
    if log and not axes:
        panel.set_xscale("log")
    elif panel.get_xscale() == "linear":
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        if variable == "regret" and panel.get_yscale() == "linear":
            panel.update_datalim([(0, 0)])


def _draw_curves(panel: Axes, curves: list[_Curve], entries: Entries, log: bool) -> None:
    for i, ((x, (center, low, high), *_), (name, style)) in enumerate(
        zip(curves, entries, strict=False)
    ):
        if log:
            center = np.where(center > 0, center, np.nan)
            low = np.where(center > 0, low, np.nan)
        marked = _marked(np.log(x) if panel.get_xscale() == "log" else x, center, i, len(curves))
        # A legend that the user makes would skip a label that starts with an underscore.
        label = f" {name}" if name.startswith("_") else name
        panel.plot(x, center, markevery=marked, label=label, **style)
        limits, color = panel.dataLim.frozen(), style["color"]
        if np.isfinite(low).sum() == 1:
            panel.vlines(x, low, high, color=color, linewidth=style["linewidth"])
        elif np.isfinite(low).any():
            panel.fill_between(x, low, high, color=color, alpha=0.18, linewidth=0)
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


def _remarks(
    curves: list[list[_Curve]], bounds: list[list[_Curve]], agent: int, absent: str
) -> list[str]:
    """What the legend adds to an agent's name, for curves that are missing."""
    found = []
    for why, count in Counter(why for env in curves for why in env[agent].omitted).items():
        words = absent if why == "undefined" else why
        if why in ("undefined", "0", "negative") and count < len(curves):
            found.append(f"{words} in {count} of {len(curves)} panels")
        else:
            found.append(f"{words}, off this scale" if why in ("0", "negative") else words)
    short = [env[agent].shortfall for env in curves]
    if len(set(short)) > 1:
        # Each panel has the details.
        what = "not run" if set(short) == {"", "not run"} else "incomplete"
        found.append(f"{what} in {sum(map(bool, short))} of {len(curves)} panels")
    elif short[0]:
        found.append(short[0])
    missing = {why for env in bounds if env for why in env[agent].omitted}
    found += [
        x for why, x in (("undefined", "no bound"), ("NaN", "NaN in bound")) if why in missing
    ]
    return found
