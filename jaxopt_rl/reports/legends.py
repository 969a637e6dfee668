"""Legends that fit: inside a user's axes if there is room, and otherwise below, in columns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from .looks import styled

# A legend's texts, ready for matplotlib, each with the `Style` of a line or with a user's artist.
Entries = Sequence[tuple[str, Any]]


def below_figure(figure: Figure, entries: Entries, title: str | None = None) -> Legend:
    """The figure must have the constrained layout, which makes room for the legend."""
    columns = _columns(figure, entries, figure.bbox.width)
    return _legend(figure, entries, ncols=columns, title=title, loc="outside lower center")


def for_users_axes(panel: Axes, entries: Entries, title: str, earlier: Entries) -> None:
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
        below_figure(figure, entries, title)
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
    unattached = Legend(owner, *_handles_and_labels(entries), **_style(), title=title, loc="center")
    return np.array(unattached.get_window_extent().size)


def _legend(owner: Axes | Figure, entries: Entries, **options: Any) -> Legend:
    handles, labels = _handles_and_labels(entries)
    return owner.legend(handles, labels, **_style(), **options)


def _handles_and_labels(entries: Entries) -> tuple[list[Any], list[str]]:
    handles = [Line2D([], [], **line) if isinstance(line, dict) else line for _, line in entries]
    return handles, [name for name, _ in entries]


def _style() -> dict[str, Any]:
    defaults = {"frameon": False, "handlelength": 2.8, "labelspacing": 0.3, "columnspacing": 1.0}
    size = styled("legend.fontsize", "small")
    return {
        "fontsize": size,
        "title_fontsize": styled("legend.title_fontsize", size),
        **{key: styled(f"legend.{key}", value) for key, value in defaults.items()},
    }
