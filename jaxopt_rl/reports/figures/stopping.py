"""Episodes against accuracy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from ..estimates import describe_band
from ..stopping import stopping_table, with_curve
from ..text import plural
from .canvas import Canvas, Decades, draw_band, remarks_on, tidy
from .looks import Looks, Style, plain, styled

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
    runs = with_curve(data, variable)
    looks = Looks(runs, colors, labels)
    table = stopping_table(runs, variable, below, _LEVELS)
    subject = f"{plural(runs.units).capitalize()} to reach an accuracy"
    caption = describe_band("quantiles", runs.present(variable))
    canvas = Canvas(runs.envs, subject, caption, ax, title)
    entries = [(looks.name(label, canvas.letters), looks.style(label)) for label in runs.agents]
    remarks = [remarks_on(runs, variable, env) for env in range(len(runs.envs))]
    for env, (_, part) in enumerate(table.groupby("env", sort=False)):
        panel, agents = canvas.axes[env], part.groupby("agent", sort=False)
        strip = _frame(panel, part["below"].to_numpy(), runs.episodes, runs.num_seeds)
        panel.set_xlabel(plain(f"{runs.label(variable, env)} at most"))
        panel.set_ylabel(f"{runs.units[env]}s", y=_CURVES / 2)
        for (_, rows), (name, style), said in zip(agents, entries, remarks[env], strict=True):
            _draw(panel, strip, rows, _range(runs.episodes)[1], style | {"label": name})
            if (rows["never"] == rows["seeds"]).all() and rows["seeds"].any():
                said.append("never stops")
    return canvas.finish(entries, remarks, low=True)


def _range(episodes: np.ndarray) -> tuple[float, float]:
    return max(episodes[0], 1) / 1.3, episodes[-1] * 1.3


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
    draw_band(panel, x, np.where(np.isinf(low), np.nan, low), np.minimum(high, top), style)
    never = np.where(rows["remark"] == "", rows["never"], np.nan)
    strip.plot(x, never, markevery=(never > 0).tolist(), **style)
