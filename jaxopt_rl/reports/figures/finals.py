"""The last record: against a swept option, and its distribution over seeds."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..estimates import Band, Spread, describe_band, describe_seeds, quantiles, spread
from ..families import families, settings
from ..selection import CELLS, Selection
from ..text import counted, suggestion
from .canvas import ALERT, Canvas, at_time, height_of, letters, remarks_on, symmetric_log
from .looks import Looks, Style, plain, styled

_WIDE = 30  # Values further apart than this factor get a logarithmic axis.


def whose_setting(runs: Selection, x: str) -> tuple[str, str]:
    """The dimension and the option that `rl.plot(x=)` names."""
    varying = [
        (dim, option)
        for dim in CELLS
        for option, values in settings(runs, dim).items()
        if option != "name" and len(set(values) - {None}) > 1
    ]
    found = [(dim, option) for dim, option in varying if x in (option, f"{dim}_{option}")]
    if not found:
        choices = dict.fromkeys(["episode", *(option for _, option in varying)])
        raise ValueError(f"x={x!r} is no setting that varies here. {suggestion(x, choices)}")
    if found[1:]:
        raise ValueError(f"Both environments and agents vary in {x}. Write env_{x} or agent_{x}.")
    return found[0]


def draw_option(
    runs: Selection,
    dim: str,
    option: str,
    variable: str | None,
    looks: Looks,
    band: Band,
    *,
    log: bool = False,
    **options: Any,
) -> Figure:
    """A final value against an option of the agents or of the environments, as `dim` says."""
    values, groups = settings(runs, dim)[option], _series(runs, dim, option)
    envs, agents = range(len(runs.envs)), runs.agents
    # `places[panel][line]` has the environment and the agent of each of the line's points.
    if dim == "agent":
        titles, names = runs.envs, list(groups)
        styles = [looks.style(name, [agents[i] for i in group]) for name, group in groups.items()]
        places = [[[(env, i) for i in group] for group in groups.values()] for env in envs]
    else:
        groups = {name: group for name, group in groups.items() if values[group[0]] is not None}
        titles, names, styles = list(groups), agents, [looks.style(label) for label in agents]
        places = [[[(env, i) for env in x] for i in range(len(agents))] for x in groups.values()]
    subject = f"Final {runs.subject(variable)} against {option}"
    canvas = Canvas(titles, subject, describe_band(band, runs.present(variable)), **options)
    said, remarks = [remarks_on(runs, variable, env) for env in envs], []
    finals = [[spread(cell.finals, band) for cell in runs.cells(variable, env)] for env in envs]
    for panel, lines in zip(canvas.axes, places, strict=True):
        spreads = [Spread(*np.hstack([finals[env][i] for env, i in line])) for line in lines]
        points = [[values[place[CELLS.index(dim)]] for place in line] for line in lines]
        _draw_points(panel, points, spreads, styles, log)
        _value_axis(panel, spreads, band, log)
        first, last = lines[0][0][0], runs.last_episode(variable)
        label = at_time(runs.label(variable, first), runs.units[first], last, height_of(panel))
        panel.set(xlabel=plain(option), ylabel=label)
        for env, i in (place for line in lines for place in line if panel.get_yscale() == "log"):
            said[env][i] += ["0"] if finals[env][i].center[0] == 0 else []
        remarks.append([_at_points([said[env][i] for env, i in line]) for line in lines])
    texts = [looks.name(name, canvas.letters, names) for name in names]
    return canvas.finish(list(zip(texts, styles, strict=True)), remarks)


def _at_points(remarks: list[list[str]]) -> list[str]:
    """The remarks on a line, from those on its points."""
    counts = Counter(remark for point in remarks for remark in point)
    return [x if n == len(remarks) else f"{x} at {counted(n, 'point')}" for x, n in counts.items()]


def _series(runs: Selection, dim: str, option: str) -> dict[str, list[int]]:
    """The positions along `dim` that one line joins."""
    known, groups = settings(runs, dim), families(runs, dim, [option])
    if len(groups) < runs.data.sizes[dim]:
        return groups
    # Other settings may follow from this one, as a horizon that grows with the number of states.
    joined = families(runs, dim, [name for name in known if name != "name"])
    values = known[option]
    distinct = all(
        len({values[i] for i in group} - {None}) == len(group) or not group[1:]
        for group in joined.values()
    )
    return joined if distinct else groups


def _draw_points(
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


def _value_axis(panel: Axes, lines: list[Spread], band: Band, log: bool) -> None:
    centers = np.concatenate([line.center for line in lines])
    if not (log or _is_wide(centers)) or symmetric_log(panel, lines, band):
        return
    if (centers > 0).any():
        top = np.nanmax(np.concatenate([centers, *(line.high for line in lines)]))
        panel.set_ylim(centers[centers > 0].min() / 1.5, top * 1.5)
        panel.set_yscale("log")


def _option_axis(panel: Axes, ticks: list[Any], log: bool) -> None:
    if isinstance(ticks[0], str):
        names = [
            plain(tick, letters(panel.bbox.width / panel.figure.dpi / len(ticks))) for tick in ticks
        ]
        panel.set_xticks(range(len(ticks)), names)
        panel.set_xlim(-0.5, len(ticks) - 0.5)
        return
    positive = [tick for tick in ticks if tick > 0]
    if ticks[0] >= 0 and positive and (log or positive[-1] >= 10 * positive[0]):
        if ticks[0] == 0:
            panel.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
        else:
            panel.set_xscale("log")
    if len(ticks) <= 8:
        panel.set_xticks(ticks)
        panel.set_xticks([], minor=True)


def plot_distribution(
    data: xr.Dataset,
    variable: str | None = None,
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
        variable: any that is one number for each run, also one from `final=`. By default the
            score, as in `rl.plot`.
        colors, labels, title: as in `rl.plot`.

    Returns:
        A new matplotlib Figure, with a panel for each environment.

    Example:
        >>> rl.plot_distribution(data).get_suptitle()
        'Final regret over 8 seeds (median, 25-75% and 5-95%)'
    """
    runs = Selection(data, variable)
    runs.require_scalar(variable)
    looks = Looks(runs, colors, labels)
    room = min(3.5, 0.45 * styled("figure.figsize", [9])[0])
    names = [looks.name(label, letters(room)) for label in runs.agents]
    lines = [name.split("\n") for name in names]
    margin = min(room, 0.07 * max(len(line) for name in lines for line in name))
    height = 0.9 + (0.2 + 0.14 * max(map(len, lines))) * len(names)
    subject = f"Final {runs.subject(variable)} over {describe_seeds(runs.present(variable))}"
    caption = "median, 25-75% and 5-95%"
    canvas = Canvas(runs.envs, subject, caption, title=title, height=height, margin=margin)
    for env, panel in enumerate(canvas.axes):
        cells = runs.cells(variable, env)
        drawn = {row: cell.finals[:, 0] for row, cell in enumerate(cells) if not cell.status.gap}
        medians = {row: np.median(samples.astype(float)) for row, samples in drawn.items()}
        log = _is_wide(np.array([*medians.values()])) and all(x.min() > 0 for x in drawn.values())
        if log:
            panel.set_xscale("log")
        for row, samples in drawn.items():
            _draw_spread(panel, row, samples, looks.style(runs.agents[row])["color"], log)
        for row, said in enumerate(remarks_on(runs, variable, env)):
            if said:
                right = row in drawn and _lies_left(panel, medians[row])
                _note(panel, row, plain(", ".join(said)), right)
        place: Any = panel.get_subplotspec()
        panel.set_yticks(*((range(len(names)), names) if place.is_first_col() else ([], [])))
        panel.grid(False, axis="y")
        panel.set_ylim(len(names) - 0.5, -0.8)
        width = (panel.figure.bbox.width / panel.figure.dpi - margin) / place.get_gridspec().ncols
        label, last = runs.label(variable, env), runs.last_episode(variable)
        panel.set_xlabel(at_time(label, runs.units[env], last, width - 0.3))
    return canvas.finish()


def _note(panel: Axes, row: int, words: str, right: bool) -> None:
    x, side = (0.98, "right") if right else (0.02, "left")
    where = panel.get_yaxis_transform()
    panel.text(x, row, words, transform=where, ha=side, va="center", **ALERT)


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
