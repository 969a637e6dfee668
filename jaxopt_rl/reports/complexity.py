"""Episodes against accuracy."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from . import panels
from .displays import display
from .estimates import describe_band
from .looks import Looks, Style, plain, styled
from .selections import included, labels_of, time_units
from .stopping import stopping_table, with_curve
from .text import plural
from .ticks import Decades, tidy

_LEVELS = 16
_CURVES, _STRIP = 0.72, 0.2  # Shares of a panel's height, from below and from above.


def plot_stopping(
    data: xr.Dataset,
    variable: str,
    below: float | Sequence[float] | None = None,
    *,
    ax: Axes | Sequence[Axes] | None = None,
    colors: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    title: str | bool = True,
) -> Figure:
    """Draw the episodes that each agent needs against the accuracy, from `rl.stopping_times`.

    A line is the median over seeds, between the 5% and 95% quantiles. A run that never stops counts
    as infinitely slow, so a band may pass the last episode, which is dotted, and a line ends where
    most runs never stop. A strip above counts those runs, with a marker wherever there is one. Only
    runs that reached the last record are used. The legend says if that is not all, or if a time is
    NaN.

    Args:
        data: the result of `rl.sweep` or `rl.best`, or a selection from it.
        variable: one number at each record, such as `error_bound` or `simple_regret`.
        below: the accuracies. By default they span the values of each environment.
        ax, colors, labels, title: as in `rl.plot`.

    Returns:
        The matplotlib Figure: a new one, or that of `ax`.

    Example:
        >>> rl.plot_stopping(data, "regret", [1, 10]).axes[0].get_xlabel()
        'regret at most'
    """
    data = with_curve(data, variable)
    looks, name = Looks(data, colors, labels), display(variable).name
    table = stopping_table(data, variable, below, _LEVELS)
    caption = describe_band("quantiles", included(data, variable))
    envs, seeds = labels_of(data, "env"), data.sizes["seed"]
    units = time_units(data)
    subject = f"{plural(units).capitalize()} to reach an accuracy"
    canvas = panels.Canvas(ax, envs, subject, caption, title)
    remarks: dict[str, Counter[str]] = defaultdict(Counter)
    parts = table.groupby("env", sort=False)
    for panel, unit, (_, part) in zip(canvas.axes, units, parts, strict=True):
        strip = _frame(panel, part["below"].to_numpy(), data.episode.values, seeds)
        panel.set_xlabel(plain(f"{name} at most"))
        panel.set_ylabel(f"{unit}s", y=_CURVES / 2)
        for agent, rows in part.groupby("agent", sort=False):
            label = str(agent)
            line = looks.style(label) | {"label": looks.name(label, canvas.letters)}
            _draw(panel, strip, rows, _range(data.episode.values)[1], line)
            remarks[label].update(_remarks(rows, seeds))
    entries = []
    for label, found in remarks.items():
        words = [
            x if n == len(envs) else f"{x} in {n} of {len(envs)} panels" for x, n in found.items()
        ]
        entries.append(
            (canvas.remarked(looks.name(label, canvas.letters), words), looks.style(label))
        )
    return canvas.finish(entries)


def _remarks(rows: pd.DataFrame, seeds: int) -> list[str]:
    """The legend's remarks on an agent. The finest accuracy has the most unknown times."""
    last = rows.iloc[-1]
    fewer = f"{last['seeds']:,} of {seeds:,} seeds" if 0 < last["seeds"] < seeds else ""
    never = "never stops" if (rows["never"] == last["seeds"]).all() and last["seeds"] else ""
    return [words for words in (last["remark"], fewer, never) if words]


def _range(episodes: np.ndarray) -> tuple[float, float]:
    return episodes[0] / 1.3, episodes[-1] * 1.3


def _frame(panel: Axes, levels: np.ndarray, episodes: np.ndarray, seeds: int) -> Axes:
    """Returns the strip that counts the runs which never stop."""
    low, high = _range(episodes)
    # The strip lies within the panel, where it needs no room in the layout of a user's figure.
    panel.set_ylim(low, low * (high / low) ** (1 / _CURVES))
    panel.set_yscale("log")
    ticks = Decades().tick_values(low, high)
    panel.yaxis.set_major_locator(FixedLocator(ticks[ticks <= high]))
    panel.yaxis.set_minor_locator(NullLocator())
    panel.spines["left"].set_bounds(low, high)
    # The axis must hold every accuracy, also one that nobody reaches.
    if levels.min() > 0:
        pad = (levels.max() / levels.min()) ** 0.05 if np.ptp(levels) else 2
        panel.set(xlim=(levels.min() / pad, levels.max() * pad), xscale="log")
    else:
        pad = 0.05 * np.ptp(levels) or 1
        panel.set_xlim(levels.min() - pad, levels.max() + pad)
    panel.axhline(episodes[-1], color="0.5", linewidth=0.6, linestyle=":")
    strip = panel.inset_axes((0, 1 - _STRIP, 1, _STRIP), sharex=panel)
    strip.set(ylim=(-0.15 * seeds, 1.15 * seeds), yticks=[0, seeds])
    strip.set_ylabel("never\nstop", fontsize="small")
    strip.tick_params(labelbottom=False, labelsize=styled("xtick.labelsize", "small"), which="both")
    for side in "top", "right":
        strip.spines[side].set_visible(panel.spines[side].get_visible())
    tidy(strip)
    return strip


def _draw(panel: Axes, strip: Axes, rows: pd.DataFrame, top: float, style: Style) -> None:
    x = rows["below"].to_numpy()
    low, median, high = (rows[column].to_numpy() for column in ("q05", "median", "q95"))
    panel.plot(x, np.where(np.isinf(median), np.nan, median), **style)
    low, high, color = np.where(np.isinf(low), np.nan, low), np.minimum(high, top), style["color"]
    if np.isfinite(low).sum() == 1:
        panel.vlines(x, low, high, color=color, linewidth=style["linewidth"])
    elif np.isfinite(low).any():
        panel.fill_between(x, low, high, color=color, alpha=0.18, linewidth=0)
    never = np.where(rows["remark"] == "", rows["never"], np.nan)
    strip.plot(x, never, markevery=(never > 0).tolist(), **style)
