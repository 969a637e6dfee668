"""One number format for every axis, and ticks that never overprint."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import Formatter, LogLocator, MaxNLocator, NullFormatter

from .text import short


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


def symmetric_log(panel: Axes, values: np.ndarray) -> None:
    """A vertical axis that is logarithmic on both sides of 0, and linear near it."""
    sizes = abs(values[np.isfinite(values) & (values != 0)])
    # A curve that crosses 0 comes arbitrarily near it, which must not add decades.
    smallest = max(sizes.min(), sizes.max() / 1000)
    panel.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(smallest)))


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
