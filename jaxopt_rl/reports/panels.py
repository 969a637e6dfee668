"""What the figures share: panels that follow the user's style, legends that fit, TrueType fonts.

Figures are built without pyplot, so they leave no state behind and need no display.
"""

import functools
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from .looks import plain, styled
from .text import counted, wrapped
from .ticks import tidy

# A legend's texts, ready for matplotlib, each with the `Style` of a line or with a user's artist.
Entries = Sequence[tuple[str, Any]]
ALERT: dict[str, Any] = {"color": "#b00020", "fontsize": "small"}
_LONGEST = 48  # Letters in a line.


class Sheet(Figure):
    """A figure of our own, whose legend reflows when it is resized."""

    entries: Entries = ()

    def add_legend(self, entries: Entries) -> None:
        """A legend under the panels. The figure grows to hold it."""
        self.entries = entries
        height = _legend_below(self, entries).get_window_extent().height / self.dpi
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
            _legend_below(self, self.entries)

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
        ax: Any,
        titles: Sequence[str],
        subject: str,
        caption: str,
        title: str | bool = True,
        columns: int | None = None,
    ) -> None:
        check_title(title)
        self._sheet, self._caption = None, plain(caption) if title is True else title or ""
        if ax is None:
            self._sheet, self.axes = sheet(titles, f"{subject} ({caption})", columns=columns)
            self._sheet.retitle(title)
        else:
            self.axes = _users_axes(ax, titles)
        self._figure: Any = self.axes[0].figure.figure  # The root, also from a subfigure.
        self._earlier = self.axes[0].get_legend_handles_labels()
        self.letters = letters(self._figure.get_figwidth() - 0.3)  # In a line of the legend.

    def remarked(self, name: str, remarks: Sequence[str]) -> str:
        """A legend's text. In a narrow figure, long remarks get lines of their own."""
        if not remarks:
            return name
        words = f"[{', '.join(remarks)}]"
        if self.letters == _LONGEST or len(name.split("\n")[-1] + words) < self.letters:
            return f"{name} {words}"
        return "\n".join([name, *wrapped(words, self.letters)])

    def finish(self, entries: Entries) -> Figure:
        for panel in self.axes:
            tidy(panel)
            panel.xaxis.label.set_wrap(True)
        if self._sheet:
            self._sheet.add_legend(entries)
        else:
            embed_truetype(self._figure)
            legend_for(self.axes[0], entries, self._caption, self._earlier)
        return self._figure


def check_title(title: Any) -> None:
    if not isinstance(title, str | bool):
        raise ValueError(f"title must be a text, or False for none, not {title!r}.")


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


def sheet(
    titles: Sequence[str],
    heading: str,
    *,
    columns: int | None = None,
    height: float | None = None,
    margin: float = 0,
) -> tuple[Sheet, list[Axes]]:
    """A panel for each of `titles`, `height` inches high, with `margin` inches on the left."""
    count = len(titles)
    columns = columns or (2 if count == 4 else min(count, 3))
    width = styled("figure.figsize", [(6.6 if count == 1 else 4.3 * columns) + margin])[0]
    columns = max(1, min(columns, int((width - margin) / 2.1)))
    rows = math.ceil(count / columns)
    height = height or min(3.5, 0.6 + 0.5 * width / columns)
    figure = Sheet(figsize=(width, 0.4 + height * rows), layout="constrained")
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


def legend_for(panel: Axes, entries: Entries, title: str, earlier: tuple[list, list]) -> None:
    """A legend for a user's axes: inside them if it leaves room for the curves, else below.

    It also lists what `earlier` handles and labels of theirs the figure's legends do not.
    """
    figure: Any = panel.figure
    legends = [*figure.legends, *(axes.get_legend() for axes in figure.axes)]
    if not earlier[0] and any(box and _says(box, entries, title) for box in legends):
        return
    listed = {label.get_text() for box in figure.legends for label in box.get_texts()}
    entries = [*((x, line) for line, x in zip(*earlier, strict=True) if x not in listed), *entries]
    if replaced := panel.get_legend():
        title = "\n".join(dict.fromkeys([*replaced.get_title().get_text().splitlines(), title]))
    inside = _legend(panel, entries, title=title)
    across, up = np.divide(inside.get_window_extent().size, panel.bbox.size)
    if max(across, up) <= 0.9 and across * up <= 0.3:
        return
    inside.remove()
    if figure.get_constrained_layout() and not figure.legends:
        _legend_below(figure, entries, title=title)
        return
    # The pad, in font sizes, clears the ticks and the axis label.
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4, "title": title}
    _in_columns(panel, entries, panel.bbox.width, **below)
    if not figure.get_constrained_layout() and all(x.get_subplotspec() for x in figure.axes):
        # Without a layout, the legend would be cut off.
        figure.figure.set_layout_engine("tight", pad=0.4)


def _says(box: Legend, entries: Entries, title: str) -> bool:
    """Whether a legend already explains these lines, as it may for a neighbouring panel."""
    shown = [
        (label.get_text(), line.get_color(), line.get_marker())
        for label, line in zip(box.get_texts(), box.get_lines(), strict=False)
    ]
    wanted = [(name, style["color"], style["marker"]) for name, style in entries]
    return box.get_title().get_text() == title and repr(shown) == repr(wanted)


def _legend_below(figure: Figure, entries: Entries, **options: Any) -> Legend:
    return _in_columns(figure, entries, figure.bbox.width, loc="outside lower center", **options)


def _in_columns(owner: Axes | Figure, entries: Entries, width: float, **options: Any) -> Legend:
    """A legend in as many columns as fit into `width` pixels."""
    single = _legend(owner, entries, loc="center")
    fitting = max(1, int(width / (1.05 * single.get_window_extent().width)))
    single.remove()
    rows = math.ceil(len(entries) / fitting)
    return _legend(owner, entries, ncols=math.ceil(len(entries) / rows), **options)


def _legend(owner: Axes | Figure, entries: Entries, **options: Any) -> Legend:
    ours = {"frameon": False, "handlelength": 2.8, "labelspacing": 0.3, "columnspacing": 1.0}
    size = styled("legend.fontsize", "small")
    return owner.legend(
        [Line2D([], [], **line) if isinstance(line, dict) else line for _, line in entries],
        [name for name, _ in entries],
        fontsize=size,
        title_fontsize=styled("legend.title_fontsize", size),
        **{key: styled(f"legend.{key}", value) for key, value in ours.items()},
        **options,
    )


def alert(panel: Axes, notes: Sequence[str]) -> None:
    """Say in the panel what it could not draw. `notes` are ready for matplotlib."""
    if notes:
        backing = {"facecolor": panel.get_facecolor(), "edgecolor": "none", "alpha": 0.8, "pad": 1}
        words = "\n".join(notes)
        place: dict[str, Any] = {"transform": panel.transAxes, "va": "top", "in_layout": False}
        panel.text(0.02, 0.98, words, bbox=backing, **place, **ALERT)
