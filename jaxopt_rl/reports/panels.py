"""What the figures share: panels that follow the user's style, and TrueType fonts.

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

from . import legends
from .legends import Entries
from .looks import plain, styled
from .text import counted, wrapped
from .ticks import tidy

ALERT: dict[str, Any] = {"color": "#b00020", "fontsize": "small"}
_LONGEST = 48  # Letters in a line.


class ReflowingFigure(Figure):
    """A figure of our own, whose legend reflows when it is resized."""

    entries: Entries = ()

    def add_legend(self, entries: Entries) -> None:
        """A legend under the panels. The figure grows to hold it."""
        self.entries = entries
        height = legends.below_figure(self, entries).get_window_extent().height / self.dpi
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
            legends.below_figure(self, self.entries)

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
        self._new, self._caption = None, plain(caption) if title is True else title or ""
        if ax is None:
            self._new, self.axes = new_figure(titles, f"{subject} ({caption})", columns=columns)
            self._new.retitle(title)
        else:
            self.axes = _users_axes(ax, titles)
        self._figure: Any = self.axes[0].figure.figure  # The root, also from a subfigure.
        handles, names = self.axes[0].get_legend_handles_labels()
        self._earlier = list(zip(names, handles, strict=True))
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
        if self._new:
            self._new.add_legend(entries)
        else:
            embed_truetype(self._figure)
            legends.for_users_axes(self.axes[0], entries, self._caption, self._earlier)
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


def new_figure(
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


def alert(panel: Axes, notes: Sequence[str]) -> None:
    """Say in the panel what it could not draw. `notes` are ready for matplotlib."""
    if notes:
        backing = {"facecolor": panel.get_facecolor(), "edgecolor": "none", "alpha": 0.8, "pad": 1}
        words = "\n".join(notes)
        place: dict[str, Any] = {"transform": panel.transAxes, "va": "top", "in_layout": False}
        panel.text(0.02, 0.98, words, bbox=backing, **place, **ALERT)
