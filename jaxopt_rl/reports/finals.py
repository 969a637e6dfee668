"""The last record: against a swept option, and its distribution over seeds."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import panels
from .estimates import Band, Spread, describe_band, quantiles, spread
from .looks import Looks, Style, plain, styled
from .selections import final, labels_of
from .settings import families, settings
from .text import counted

_WIDE = 30  # Values further apart than this factor get a logarithmic axis.


def plot_option(
    data: xr.Dataset, dim: str, option: str, variable: str, looks: Looks, band: Band
) -> Figure:
    """A final value against an option of the agents or of the environments, as `dim` says."""
    values, agents = settings(data, dim)[option], labels_of(data, "agent")
    groups = {name: group for name, group in families(data, dim, [option]).items() if group[1:]}
    finals = final(data, variable)
    # `runs[panel][line]` is the positions along `dim`, and their final values [position, seed].
    if dim == "agent":
        titles, names = labels_of(data, "env"), list(groups)
        styles = [looks.style(name, [agents[i] for i in group]) for name, group in groups.items()]
        runs = [[(group, env[group]) for group in groups.values()] for env in finals]
    else:
        titles, names, styles = list(groups), agents, [looks.style(label) for label in agents]
        by_agent = finals.swapaxes(0, 1)
        runs = [[(group, agent[group]) for agent in by_agent] for group in groups.values()]
    caption = describe_band(band, data.sizes["seed"])
    figure, axes = panels.sheet(titles, f"Final {variable} against {option} ({caption})")
    broken = np.zeros(len(names), bool)
    for panel, lines in zip(axes, runs, strict=True):
        spreads = [spread(samples.T, band) for _, samples in lines]
        _draw_option(panel, [[values[i] for i in group] for group, _ in lines], spreads, styles)
        panel.set(
            xlabel=plain(option), ylabel=plain(f"{variable} at episode {int(data.episode[-1]):,}")
        )
        missing = np.array([np.isnan(line.center).sum() for line in spreads])
        if missing.any():
            panels.alert(panel, [f"{variable} is NaN at {counted(missing.sum(), 'point')}"])
        broken |= missing > 0
    width = panels.letters(figure.get_figwidth() - 0.3)
    texts = [looks.name(name, width) + " [NaN]" * int(broken[i]) for i, name in enumerate(names)]
    figure.add_legend(list(zip(texts, styles, strict=True)))
    return figure


def _draw_option(
    panel: Axes, values: list[list[Any]], lines: list[Spread], styles: list[Style]
) -> None:
    ticks = sorted({value for line in values for value in line})
    for i, (own, line, style) in enumerate(zip(values, lines, styles, strict=True)):
        x = np.array(own)
        if isinstance(ticks[0], str):
            # Words have no order to draw a line through; their points stand side by side.
            x = np.array([ticks.index(word) for word in own]) + 0.5 * ((i + 0.5) / len(lines) - 0.5)
            style = style | {"linestyle": "none"}
        x, center, low, high = (part[np.argsort(x)] for part in (x, *line))
        panel.errorbar(x, center, [center - low, high - center], capsize=2, elinewidth=0.9, **style)
    _option_axis(panel, ticks)
    centers = np.concatenate([line.center for line in lines])
    if _is_wide(centers):
        top = np.nanmax(np.concatenate([centers, *(line.high for line in lines)]))
        panel.set_ylim(np.nanmin(centers) / 1.5, top * 1.5)
        panel.set_yscale("log")


def _option_axis(panel: Axes, ticks: list[Any]) -> None:
    if isinstance(ticks[0], str):
        names = [
            plain(tick, panels.letters(panel.bbox.width / panel.figure.dpi / len(ticks)))
            for tick in ticks
        ]
        panel.set_xticks(range(len(ticks)), names)
        panel.set_xlim(-0.5, len(ticks) - 0.5)
        return
    positive = [tick for tick in ticks if tick > 0]
    if ticks[0] >= 0 and positive[-1] >= 10 * positive[0]:
        if ticks[0] == 0:
            panel.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
        else:
            panel.set_xscale("log")
    if len(ticks) <= 8:
        panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        panel.set_xticks([], minor=True)


def plot_distribution(data: xr.Dataset, looks: Looks) -> Figure:
    """Each agent's final regret over seeds: a histogram, with its quantiles underneath."""
    agents, room = labels_of(data, "agent"), min(3.5, 0.45 * styled("figure.figsize", [9])[0])
    names = [looks.name(label, panels.letters(room)) for label in agents]
    lines = [name.split("\n") for name in names]
    figure, axes = panels.sheet(
        labels_of(data, "env"),
        f"Final regret over {counted(data.sizes['seed'], 'seed')} (median, 25-75% and 5-95%)",
        height=0.9 + (0.2 + 0.14 * max(map(len, lines))) * len(names),
        margin=min(room, 0.07 * max(len(line) for name in lines for line in name)),
    )
    for panel, finals in zip(axes, final(data), strict=True):
        log = _is_wide(np.median(finals, axis=1)) and not (finals <= 0).any()
        if log:
            panel.set_xscale("log")
        for row, (label, samples) in enumerate(zip(agents, finals, strict=True)):
            _draw_spread(panel, row, samples, looks.style(label)["color"], log)
        place = panel.get_subplotspec()
        if place is not None and place.is_first_col():
            panel.set_yticks(range(len(names)), names)
        else:
            panel.set_yticks([])
        panel.grid(False, axis="y")
        panel.set_ylim(len(names) - 0.5, -0.8)
        panel.set_xlabel(f"regret at episode {int(data.episode[-1]):,}")
    return figure


def _draw_spread(panel: Axes, row: int, samples: np.ndarray, color: Any, log: bool) -> None:
    if broken := int((~np.isfinite(samples)).sum()):
        note = f"NaN in {counted(broken, 'seed')}"
        where = panel.get_yaxis_transform()
        panel.text(0.02, row, note, transform=where, va="center", **panels.ALERT)
        return
    samples = samples.astype(np.float64)
    if samples.min() < samples.max():
        # A box alone would hide two modes, such as seeds that found the reward and seeds that
        # never did.
        bins = int(np.clip(np.sqrt(len(samples)), 5, 40))
        counts, edges = np.histogram(np.log(samples) if log else samples, bins)
        # A bin with one seed in a million must still show.
        heights = np.where(counts > 0, np.maximum(0.65 * counts / counts.max(), 0.04), 0)
        edges = np.exp(edges) if log else edges
        panel.stairs(row - heights, edges, baseline=row, fill=True, color=color, alpha=0.55)
    q, y, ink = quantiles(samples), row + 0.12, styled("text.color", "0.15")
    lows, highs = [q["q05"], q["q25"]], [q["q95"], q["q75"]]
    panel.hlines([y, y], lows, highs, color=ink, linewidth=[0.8, 2.6])
    panel.plot(q["median"], y, "o", color=ink, markerfacecolor="white", markersize=4)


def _is_wide(values: np.ndarray) -> bool:
    values = values[np.isfinite(values)]
    return bool(values.size and 0 < _WIDE * values.min() < values.max())
