"""The last record: against a swept option, and its distribution over seeds."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import panels
from .displays import display
from .estimates import Band, Spread, describe_band, describe_seeds, quantiles, ragged_spread
from .looks import Looks, Style, plain, styled
from .selections import (
    CELLS,
    broken,
    complete,
    final,
    included,
    labels_of,
    last_episode,
    played,
    require_scalar,
    time_units,
)
from .settings import families, settings
from .text import counted, not_run, suggestion
from .ticks import symmetric_log, tidy
from .violations import signed

_WIDE = 30  # Values further apart than this factor get a logarithmic axis.


def plot_setting(
    data: xr.Dataset, x: str, variable: str, looks: Looks, band: Band, **options: Any
) -> Figure:
    """`rl.plot(x=)`, which finds out whose setting `x` is."""
    require_scalar(data, variable)
    varying = [
        (dim, option)
        for dim in CELLS
        for option, values in settings(data, dim).items()
        if option != "name" and len(set(values) - {None}) > 1
    ]
    found = [(dim, option) for dim, option in varying if x in (option, f"{dim}_{option}")]
    if not found:
        choices = dict.fromkeys(["episode", *(option for _, option in varying)])
        raise ValueError(f"x={x!r} is no setting that varies here. {suggestion(x, choices)}")
    if found[1:]:
        raise ValueError(f"Both environments and agents vary in {x}. Write env_{x} or agent_{x}.")
    return plot_option(data, *found[0], variable, looks, band, **options)


def plot_option(
    data: xr.Dataset,
    dim: str,
    option: str,
    variable: str,
    looks: Looks,
    band: Band,
    *,
    ax: Any = None,
    log: bool = False,
    title: str | bool = True,
) -> Figure:
    """A final value against an option of the agents or of the environments, as `dim` says."""
    values, agents = settings(data, dim)[option], labels_of(data, "agent")
    groups = _series(data, dim, option)
    finals, present = final(data, variable), included(data, variable)
    # `cells[panel][line]` indexes [env, agent] at each of the line's points.
    cells: list[list[tuple[Any, Any]]]
    if dim == "agent":
        titles, names = labels_of(data, "env"), list(groups)
        styles = [looks.style(name, [agents[i] for i in group]) for name, group in groups.items()]
        cells = [[(env, group) for group in groups.values()] for env in range(len(titles))]
        panel_envs = [[env] for env in range(len(titles))]
    else:
        groups = {name: group for name, group in groups.items() if values[group[0]] is not None}
        titles, names, styles = list(groups), agents, [looks.style(label) for label in agents]
        cells = [[(group, agent) for agent in range(len(agents))] for group in groups.values()]
        panel_envs = list(groups.values())
    shown, units, last = display(variable), time_units(data), last_episode(data, variable)
    is_signed = signed(data, variable)
    subject = f"Final {shown.name} against {option}"
    canvas = panels.Canvas(ax, titles, subject, describe_band(band, present), title)
    flaws, remarks = _flaws(data, variable), [set[str]() for _ in names]
    words = {"NaN": "NaN", "undefined": shown.absent}
    for panel, lines, envs in zip(canvas.axes, cells, panel_envs, strict=True):
        spreads = [ragged_spread(finals[line].T, present[line].T, band) for line in lines]
        points = [[values[i] for i in line[CELLS.index(dim)]] for line in lines]
        _draw_option(panel, points, spreads, styles, log)
        hidden = _value_axis(panel, spreads, log, bool(is_signed[envs].any()))
        label = panels.at_time(shown.name, units[envs[0]], last, panels.height_of(panel))
        panel.set(xlabel=plain(option), ylabel=label)
        counts = Counter(flaw for line in lines for flaw in flaws[line] if flaw)
        counts["0 or negative"] = hidden
        del counts["undefined"]  # That is no fault, and the legend says it.
        notes = [f"{why} at {counted(n, 'point')}" for why, n in counts.items() if n]
        panels.alert(panel, list(map(plain, notes)))
        for remarked, line in zip(remarks, lines, strict=True):
            remarked.update(words.get(flaw, "incomplete") for flaw in flaws[line] if flaw)
    texts = [
        canvas.remarked(looks.name(name, canvas.letters, names), sorted(remarked))
        for name, remarked in zip(names, remarks, strict=True)
    ]
    return canvas.finish(list(zip(texts, styles, strict=True)))


def _series(data: xr.Dataset, dim: str, option: str) -> dict[str, list[int]]:
    """The positions along `dim` that one line joins."""
    known, groups = settings(data, dim), families(data, dim, [option])
    if len(groups) < data.sizes[dim]:
        return groups
    # Other settings may follow from this one, as a horizon that grows with the number of states.
    joined = families(data, dim, [name for name in known if name != "name"])
    values = known[option]
    distinct = all(
        len({values[i] for i in group} - {None}) == len(group) or not group[1:]
        for group in joined.values()
    )
    return joined if distinct else groups


def _flaws(data: xr.Dataset, variable: str) -> np.ndarray:
    """For each [env, agent], why its point is missing or has fewer seeds, or else ""."""
    finals, present = final(data, variable), included(data, variable)
    seeds = present.sum(-1)
    flaws = {
        "not run": seeds == 0,
        "undefined": np.isnan(finals).all(-1) & ~broken(data).any(-1),
        "NaN": (present & ~np.isfinite(finals)).any(-1),
    }
    fewer = [[f"{n:,} of {present.shape[-1]:,} seeds" for n in env] for env in seeds]
    return np.select(list(flaws.values()), list(flaws), np.where(present.all(-1), "", fewer))


def _draw_option(
    panel: Axes, values: list[list[Any]], lines: list[Spread], styles: list[Style], log: bool
) -> None:
    ticks = sorted({value for line in values for value in line} - {None})
    for i, (points, line, style) in enumerate(zip(values, lines, styles, strict=True)):
        if points[0] is None:
            # An agent without the option is the same at every value.
            across = panel.get_yaxis_transform()
            panel.plot(
                [0, 0.5, 1], line.center[[0, 0, 0]], transform=across, markevery=[1], **style
            )
            if np.isfinite(line.low[0]):
                panel.axhspan(line.low[0], line.high[0], color=style["color"], alpha=0.18, lw=0)
            continue
        x = np.array(points)
        if isinstance(ticks[0], str):
            # Words have no order to draw a line through; their points stand side by side.
            offset = 0.5 * ((i + 0.5) / len(lines) - 0.5)
            x = np.array([ticks.index(word) for word in points]) + offset
            style = style | {"linestyle": "none"}
        x, center, low, high = (part[np.argsort(x)] for part in (x, *line))
        panel.errorbar(x, center, [center - low, high - center], capsize=2, elinewidth=0.9, **style)
    _option_axis(panel, ticks, log)


def _value_axis(panel: Axes, lines: list[Spread], log: bool, is_signed: bool) -> int:
    """Chooses the vertical scale, and returns how many points it hides."""
    centers = np.concatenate([line.center for line in lines])
    if is_signed and any(line.has_negatives() for line in lines):
        if log:
            symmetric_log(panel, np.concatenate(lines, 1))
        return 0
    if not (centers > 0).any() or not (log or _is_wide(centers)):
        return 0
    top = np.nanmax(np.concatenate([centers, *(line.high for line in lines)]))
    panel.set_ylim(centers[centers > 0].min() / 1.5, top * 1.5)
    panel.set_yscale("log")
    return int((centers <= 0).sum())


def _option_axis(panel: Axes, ticks: list[Any], log: bool) -> None:
    if isinstance(ticks[0], str):
        names = [
            plain(tick, panels.letters(panel.bbox.width / panel.figure.dpi / len(ticks)))
            for tick in ticks
        ]
        panel.set_xticks(range(len(ticks)), names)
        panel.set_xlim(-0.5, len(ticks) - 0.5)
        return
    positive = [tick for tick in ticks if tick > 0]
    if ticks[0] >= 0 and (log or positive[-1] >= 10 * positive[0]):
        if ticks[0] == 0:
            panel.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
        else:
            panel.set_xscale("log")
    if len(ticks) <= 8:
        panel.set_xticks(ticks)
        panel.set_xticks([], minor=True)


def plot_distribution(
    data: xr.Dataset,
    variable: str = "regret",
    *,
    colors: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    title: str | bool = True,
) -> Figure:
    """Draw how a variable's last record is spread over seeds, with a row for each agent.

    A row is a histogram above its median, quartiles, and 5% and 95% quantiles. Even a bin of one
    seed shows. An agent with a NaN has a remark in place of its row.

    Args:
        data: the result of `rl.sweep` or `rl.best`, or a selection from it.
        variable: any that is one number for each run, also one from `final=`.
        colors, labels, title: as in `rl.plot`.

    Returns:
        A new matplotlib Figure, with a panel for each environment.

    Example:
        >>> rl.plot_distribution(data).get_suptitle()
        'Final regret over 8 seeds (median, 25-75% and 5-95%)'
    """
    data = complete(data, variable)
    require_scalar(data, variable)
    panels.check_title(title)
    looks, shown, flaws = Looks(data, colors, labels), display(variable), _flaws(data, variable)
    agents, room = labels_of(data, "agent"), min(3.5, 0.45 * styled("figure.figsize", [9])[0])
    names = [looks.name(label, panels.letters(room)) for label in agents]
    lines, present = [name.split("\n") for name in names], included(data, variable)
    margin = min(room, 0.07 * max(len(line) for name in lines for line in name))
    figure, axes = panels.new_figure(
        labels_of(data, "env"),
        f"Final {shown.name} over {describe_seeds(present)} (median, 25-75% and 5-95%)",
        height=0.9 + (0.2 + 0.14 * max(map(len, lines))) * len(names),
        margin=margin,
    )
    figure.retitle(title)
    furthest, units, last = played(data).max(-1), time_units(data), last_episode(data, variable)
    for env, (panel, finals) in enumerate(zip(axes, final(data, variable), strict=True)):
        runs = [samples[seeds] for samples, seeds in zip(finals, present[env], strict=True)]
        medians = np.array([np.median(samples) for samples in runs if samples.size])
        log = _is_wide(medians) and not (finals <= 0).any()
        if log:
            panel.set_xscale("log")
        for row, (label, samples) in enumerate(zip(agents, runs, strict=True)):
            if not samples.size:
                _note(panel, row, not_run(furthest[env, row], units[env]))
            elif flaws[env, row] == "undefined":
                _note(panel, row, shown.absent, color="0.4")
            elif failed := int((~np.isfinite(samples)).sum()):
                _note(panel, row, f"NaN in {counted(failed, 'seed')}")
            else:
                _draw_spread(panel, row, samples, looks.style(label)["color"], log)
        for row, samples in enumerate(runs):
            if 0 < len(samples) < finals.shape[-1] and np.isfinite(samples).all():
                words = f"{len(samples):,} of {finals.shape[-1]:,} seeds"
                _note(panel, row, words, right=_lies_left(panel, np.median(samples)))
        place: Any = panel.get_subplotspec()
        columns = place.get_gridspec().ncols
        if place.is_first_col():
            panel.set_yticks(range(len(names)), names)
        else:
            panel.set_yticks([])
        panel.grid(False, axis="y")
        panel.set_ylim(len(names) - 0.5, -0.8)
        inches = (figure.get_figwidth() - margin) / columns - 0.3
        panel.set_xlabel(panels.at_time(shown.name, units[env], last, inches))
        tidy(panel)
    return figure


def _note(panel: Axes, row: int, words: str, *, right: bool = False, **style: Any) -> None:
    x, side = (0.98, "right") if right else (0.02, "left")
    where = panel.get_yaxis_transform()
    panel.text(x, row, words, transform=where, ha=side, va="center", **panels.ALERT | style)


def _lies_left(panel: Axes, x: float) -> bool:
    low, high, place = panel.xaxis.get_transform().transform([*panel.get_xlim(), x])
    return bool(place < (low + high) / 2)


def _draw_spread(panel: Axes, row: int, samples: np.ndarray, color: Any, log: bool) -> None:
    samples = samples.astype(np.float64)
    if np.ptp(samples) > 1e-9 * abs(samples).max():  # Mere rounding cannot be split into bins.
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
