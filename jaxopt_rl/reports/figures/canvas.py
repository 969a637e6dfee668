"""What the figures share: panels that follow the user's style, with legends and ticks that fit.

Figures are built without pyplot, so they leave no state behind and need no display.
"""

import functools
import io
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import Formatter, LogLocator, MaxNLocator, NullFormatter

from ..estimates import Band, Spread
from ..families import UNTUNED, untuned
from ..selection import Selection
from ..text import counted, short
from .looks import Style, plain, styled

# A legend's texts, ready for matplotlib, each with the `Style` of a line or with a user's artist.
Entries = Sequence[tuple[str, Any]]
Remarks = Sequence[Sequence[list[str]]]  # By panel, and then by line.
ALERT: dict[str, Any] = {"color": "#b00020", "fontsize": "small"}
_LONGEST = 48  # Letters in a line.


class ReflowingFigure(Figure):
    """A figure of our own, whose legend reflows when it is resized."""

    entries: Entries = ()

    def add_legend(self, entries: Entries) -> None:
        """A legend under the panels. The figure grows to hold it."""
        self.entries = entries
        height = _below_figure(self, entries).get_window_extent().height / self.dpi
        super().set_size_inches(self.get_figwidth(), self.get_figheight() + height)

    def retitle(self, title: str | bool) -> None:
        """Keep the heading, replace it or drop it. A lone panel's title goes with it."""
        if title is True:
            return
        heading = self.texts[0]
        heading.set(text=title or "", in_layout=bool(title))
        if len(self.axes) == 1:
            self.axes[0].set_title("")

    def set_size_inches(self, *size: Any, **options: Any) -> None:
        width = self.get_figwidth()
        super().set_size_inches(*size, **options)
        if self.entries and self.legends and self.get_figwidth() != width:
            self.legends[0].remove()
            _below_figure(self, self.entries)

    def _repr_png_(self) -> bytes:
        # A notebook draws plain figures only once pyplot has started its backend.
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


class Canvas:
    """The panels of one plot, which are the user's `ax` or those of a new figure.

    `caption` says what the lines and bands are. A new figure has it in its heading, after the
    `subject`, and the user's axes in their legend's title. A `title` replaces or drops either.
    """

    def __init__(
        self,
        titles: Sequence[str],
        subject: str,
        caption: str,
        ax: Any = None,
        title: str | bool = True,
        **shape: Any,
    ) -> None:
        self._new, self._caption = None, plain(caption) if title is True else title or ""
        if not isinstance(title, str | bool):
            raise ValueError(f"title must be a text, or False for none, not {title!r}.")
        if ax is None:
            self._new, self.axes = _new_figure(titles, f"{subject} ({caption})", **shape)
            self._new.retitle(title)
        else:
            self.axes = _users_axes(ax, titles)
        self._figure: Any = self.axes[0].figure.figure  # The root, also from a subfigure.
        handles, names = self.axes[0].get_legend_handles_labels()
        self._earlier = list(zip(names, handles, strict=True))
        self.letters = letters(self._figure.get_figwidth() - 0.3)  # In a line of the legend.

    def finish(self, entries: Entries = (), remarks: Remarks = (), low: bool = False) -> Figure:
        """Adds the legend, with the remarks on each line.

        A remark that does not hold in every panel is repeated in those where it does: at the top,
        or at the bottom if `low`.
        """
        texts = list(entries)
        local: list[dict[str, list[str]]] = [defaultdict(list) for _ in self.axes]
        for line, by_panel in enumerate(zip(*remarks, strict=True)):
            name, style = entries[line]
            counts = Counter(remark for said in by_panel for remark in said)
            words = [remark for remark, count in counts.items() if count == len(by_panel)]
            for notes, said in zip(local, by_panel, strict=True):
                for remark in (remark for remark in said if remark not in words):
                    notes[remark].append(name)
            if partial := [remark for remark in counts if remark not in words]:
                where = f"{partial[0]} in {counts[partial[0]]} of {len(by_panel)} panels"
                words.append("see the panels" if partial[1:] else where)
            texts[line] = self._remarked(name, words), style
        for panel, notes in zip(self.axes, local, strict=True):
            _alert(panel, notes, low)
            tidy(panel)
            panel.xaxis.label.set_wrap(True)
        if not self._new:
            embed_truetype(self._figure)
            _legend_for_users_axes(self.axes[0], texts, self._caption, self._earlier)
        elif texts:
            self._new.add_legend(texts)
        return self._figure

    def _remarked(self, name: str, remarks: Sequence[str]) -> str:
        """A legend's text. In a narrow figure, long remarks get lines of their own."""
        if not remarks:
            return name
        words = f"[{', '.join(remarks)}]"
        if self.letters == _LONGEST or len(name.split("\n")[-1] + words) < self.letters:
            return f"{name} {plain(words)}"
        return f"{name}\n{plain(words, self.letters)}"


def remarks_on(runs: Selection, variable: str | None, env: int) -> list[list[str]]:
    """For each agent, what any figure must say of it in one environment."""
    cells = runs.cells(variable, env)
    ranked = runs.variables[runs.named(variable, env)].role in ("score", "recommendation", "limit")
    found = []
    for agent, (cell, fixed) in enumerate(zip(cells, untuned(runs, env), strict=True)):
        violates = ranked and runs.limit and (runs.cells(runs.limit, env)[agent].finals > 0).any()
        marks = {cell.status.remark: True, "violates": violates, UNTUNED: fixed}
        found.append([words for words, applies in marks.items() if words and applies])
    return found


def _alert(panel: Axes, notes: dict[str, list[str]], low: bool) -> None:
    """Say in the panel to which lines each remark applies. Their names are ready for matplotlib."""
    lines = [
        f"{counted(len(names), 'agent') if names[1:] else names[0]}: {plain(remark)}"
        for remark, names in notes.items()
    ]
    if lines:
        backing = {"facecolor": panel.get_facecolor(), "edgecolor": "none", "alpha": 0.8, "pad": 1}
        y, side = (0.02, "bottom") if low else (0.98, "top")
        place: dict[str, Any] = {"transform": panel.transAxes, "va": side, "in_layout": False}
        panel.text(0.02, y, "\n".join(lines), bbox=backing, **place, **ALERT)


def draw_band(panel: Axes, x: np.ndarray, low: np.ndarray, high: np.ndarray, style: Style) -> None:
    """A band of one point would have no area, and so is a bar."""
    if np.isfinite(low).sum() == 1:
        panel.vlines(x, low, high, color=style["color"], linewidth=style["linewidth"])
    elif np.isfinite(low).any():
        panel.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)


def _users_axes(ax: Any, envs: Sequence[str]) -> list[Axes]:
    axes = list(np.ravel(ax))
    if not all(isinstance(panel, Axes) for panel in axes):
        raise ValueError(f"ax must be matplotlib Axes, not a {type(ax).__name__}.")
    if len(axes) != len(envs):
        raise ValueError(
            f"ax has {counted(len(axes), 'panel')} for {counted(len(envs), 'environment')}. Pass "
            f"one Axes for each, or select one, as in data.sel(env={envs[0]!r})."
        )
    for panel, env in zip(axes, envs, strict=True):
        if len(envs) > 1 and not panel.get_title():
            panel.set_title(plain(env, letters(panel.bbox.width / panel.figure.dpi)))
    return axes


def _new_figure(
    titles: Sequence[str],
    heading: str,
    *,
    columns: int | None = None,
    height: float | None = None,
    margin: float = 0,
) -> tuple[ReflowingFigure, list[Axes]]:
    """A panel for each of `titles`, `height` inches high, with `margin` inches on the left."""
    count = len(titles)
    columns = columns or (2 if count == 4 else min(count, 3))
    width = styled("figure.figsize", [(6.6 if count == 1 else 4.3 * columns) + margin])[0]
    columns = max(1, min(columns, int((width - margin) / 2.1)))
    rows = math.ceil(count / columns)
    height = height or min(3.5, 0.6 + 0.5 * width / columns)
    figure = ReflowingFigure(figsize=(width, 0.4 + height * rows), layout="constrained")
    embed_truetype(figure)
    figure.suptitle(plain(heading), fontsize=styled("figure.titlesize", "medium"), wrap=True)
    panels = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for panel, title in zip(panels, titles, strict=True):
        size = styled("axes.titlesize", "medium")
        panel.set_title(plain(title, letters((width - margin) / columns - 1)), fontsize=size)
        for side in "top", "right":
            panel.spines[side].set_visible(styled(f"axes.spines.{side}", False))
        panel.tick_params(labelsize=styled("xtick.labelsize", "small"), which="both")
        panel.grid(alpha=styled("grid.alpha", 0.25), linewidth=styled("grid.linewidth", 0.6))
        panel.set_axisbelow(True)
    return figure, panels


def letters(inches: float) -> int:
    """About how many letters fit on a line."""
    return max(8, min(_LONGEST, int(inches * 72 / (0.52 * rcParams["font.size"]))))


def at_time(name: str, unit: str, time: int, inches: float) -> str:
    """The label of an axis of this length, on more lines if it would stick out."""
    when = f"at {unit} {time:,}"
    joint = " " if len(name) + len(when) < letters(inches) else "\n"
    return plain(name, letters(inches + 0.5)) + joint + when


def height_of(panel: Axes) -> float:
    return panel.bbox.height / panel.figure.dpi


def embed_truetype(figure: Any) -> None:
    """Make this one figure save TrueType fonts: publishers reject matplotlib's default Type 3."""
    figure.savefig = functools.partial(_save, figure)


def _save(figure: Figure, fname: Any, **options: Any) -> None:
    # PdfPages writes its fonts when it closes, and they must be of the type that its pages used.
    fonts: Any = {} if isinstance(fname, PdfPages) else {"pdf.fonttype": 42, "ps.fonttype": 42}
    with rc_context(fonts):
        type(figure).savefig(figure, fname, **options)


def _below_figure(figure: Figure, entries: Entries, title: str | None = None) -> Legend:
    """The figure must have the constrained layout, which makes room for the legend."""
    columns = _columns(figure, entries, figure.bbox.width)
    return _legend(figure, entries, ncols=columns, title=title, loc="outside lower center")


def _legend_for_users_axes(panel: Axes, entries: Entries, title: str, earlier: Entries) -> None:
    """`earlier` holds the user's lines on the panel. Those in no figure legend are listed too."""
    figure: Any = panel.figure
    existing = [*figure.legends, *(axes.get_legend() for axes in figure.axes)]
    if not earlier and any(box and _explains(box, entries, title) for box in existing):
        return
    listed = {label.get_text() for box in figure.legends for label in box.get_texts()}
    entries = [*(entry for entry in earlier if entry[0] not in listed), *entries]
    if replaced := panel.get_legend():
        title = "\n".join(dict.fromkeys([*replaced.get_title().get_text().splitlines(), title]))
        replaced.remove()
    width, height = _size(panel, entries, title) / panel.bbox.size
    if max(width, height) <= 0.9 and width * height <= 0.3:
        _legend(panel, entries, title=title)
    elif figure.get_constrained_layout() and not figure.legends:
        _below_figure(figure, entries, title)
    else:
        _below_panel(panel, entries, title)


def _below_panel(panel: Axes, entries: Entries, title: str) -> None:
    figure: Any = panel.figure
    # The pad, in font sizes, clears the ticks and the axis label.
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4}
    _legend(panel, entries, ncols=_columns(panel, entries, panel.bbox.width), title=title, **place)
    if not figure.get_constrained_layout() and all(x.get_subplotspec() for x in figure.axes):
        # Without a layout, the legend would be cut off.
        figure.figure.set_layout_engine("tight", pad=0.4)


def _explains(box: Legend, entries: Entries, title: str) -> bool:
    """Whether a legend already has these lines, as it may for a neighbouring panel."""
    shown = [
        (label.get_text(), line.get_color(), line.get_marker())
        for label, line in zip(box.get_texts(), box.get_lines(), strict=False)
    ]
    wanted = [(name, style["color"], style["marker"]) for name, style in entries]
    return box.get_title().get_text() == title and repr(shown) == repr(wanted)


def _columns(owner: Axes | Figure, entries: Entries, width: float) -> int:
    """As many as fit into `width` pixels, less any that would not save a row."""
    fitting = max(1, int(width / (1.05 * _size(owner, entries)[0])))
    return math.ceil(len(entries) / math.ceil(len(entries) / fitting))


def _size(owner: Axes | Figure, entries: Entries, title: str | None = None) -> np.ndarray:
    """Of a legend in one column, in pixels. It is measured without being added to `owner`."""
    unattached = Legend(
        owner, *_handles_and_labels(entries), **_legend_style(), title=title, loc="center"
    )
    return np.array(unattached.get_window_extent().size)


def _legend(owner: Axes | Figure, entries: Entries, **options: Any) -> Legend:
    handles, labels = _handles_and_labels(entries)
    return owner.legend(handles, labels, **_legend_style(), **options)


def _handles_and_labels(entries: Entries) -> tuple[list[Any], list[str]]:
    handles = [Line2D([], [], **line) if isinstance(line, dict) else line for _, line in entries]
    return handles, [name for name, _ in entries]


def _legend_style() -> dict[str, Any]:
    defaults = {"frameon": False, "handlelength": 2.8, "labelspacing": 0.3, "columnspacing": 1.0}
    size = styled("legend.fontsize", "small")
    return {
        "fontsize": size,
        "title_fontsize": styled("legend.title_fontsize", size),
        **{key: styled(f"legend.{key}", value) for key, value in defaults.items()},
    }


def tidy(panel: Axes) -> None:
    """Call it once the scales are set. A format that the user chose stays."""
    for axis in panel.xaxis, panel.yaxis:
        if not axis.isDefault_majfmt:
            continue
        axis.set_major_formatter(_Numbers())
        axis.set_minor_formatter(NullFormatter())
        if axis.get_scale() == "log" and axis.isDefault_majloc:
            axis.set_major_locator(Decades())
        # So that a later plot on these axes, or matplotlib itself, may still change the scale.
        axis.isDefault_majfmt = True


def symmetric_log(panel: Axes, lines: Sequence[Spread], band: Band) -> bool:
    """If a line goes below 0, make the vertical axis logarithmic on both sides, and linear near 0.

    A t interval may reach below 0 although no run does, so only a band of quantiles counts.
    """
    values = np.concatenate(lines, 1)
    if not (values[: 3 if band == "quantiles" else 1] < 0).any():
        return False
    sizes = abs(values[np.isfinite(values) & (values != 0)])
    # A curve that crosses 0 comes arbitrarily near it, which must not add decades.
    smallest = max(sizes.min(), sizes.max() / 1000)
    panel.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(smallest)))
    return True


class _Numbers(Formatter):
    axis: Any

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self.fix_minus(short(x))

    def format_ticks(self, values: Sequence[float]) -> list[str]:
        """Matplotlib calls this at each drawing, so the labels always suit the figure's size."""
        ticks = np.array(values, float)
        if not ticks.size:
            return []
        if self.axis.get_scale() == "linear":
            ticks[abs(ticks) < 1e-12 * np.ptp(ticks)] = 0
        labels = np.array([self(tick) for tick in ticks], object)
        scale, panel = self.axis.get_transform(), self.axis.axes
        across = self.axis is panel.xaxis
        low, high = scale.transform(self.axis.get_view_interval())
        shares = (scale.transform(ticks) - low) / (high - low)
        points = shares * panel.bbox.size[0 if across else 1] * 72 / panel.figure.dpi
        letters = np.array([0.62 * len(label) + 0.3 if across else 1.1 for label in labels])
        room = letters * self.axis.get_major_ticks(1)[0].label1.get_size() / 2
        seen = np.flatnonzero(abs(shares - 0.5) < 0.5 + 1e-6)
        for step in range(1, len(seen) + 1):
            kept = seen[::step]
            if (abs(np.diff(points[kept])) >= room[kept[1:]] + room[kept[:-1]]).all():
                labels[np.setdiff1d(seen, kept)] = ""
                break
        return labels.tolist()


class Decades(LogLocator):
    """Powers of ten, or finer ticks where an axis would hold fewer than two."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        low, high = sorted([vmin, vmax])
        if high >= 100 * low:
            return super().tick_values(low, high)
        ticks = np.asarray(LogLocator(subs=(1, 2, 5), numticks=9).tick_values(low, high))
        if ((low <= ticks) & (ticks <= high)).sum() >= 3:
            return ticks
        ticks = np.asarray(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low, high))
        return ticks[ticks > 0]
