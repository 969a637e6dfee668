"""Each agent's colour, dashes, marker and name, the same in every selection from one sweep."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rcParams, rcParamsDefault
from matplotlib.colors import is_color_like, to_hex, to_rgb

from .. import text
from ..families import (
    checked,
    closest_key,
    known_agents,
    renamed,
    settings_by_label,
    stem,
    sweep_settings,
)
from ..selection import Selection

Style = dict[str, Any]  # Keywords for a matplotlib line.

# The three lengths share no factor, so 60 lines differ even without colour.
_MARKERS = "os^DvP<X>*dh"
_DASHES = ("-", (0, (5, 2)), (0, (1, 1.2)), (0, (6, 1.5, 1, 1.5)), (0, (2.5, 1.5)))
_COLORS = (
    *("#0072b2", "#d55e00", "#009e73", "#444444", "#b5579a", "#c98a00", "#4b3aa8"),
    *("#882255", "#6b7d1e", "#3aa0d8", "#8c564b", "#909090", "#d62750"),
)


def styled(key: Any, ours: Any) -> Any:
    """The user's matplotlib setting, or ours if they have left it at matplotlib's default."""
    return ours if rcParams[key] == rcParamsDefault[key] else rcParams[key]


class _Place(NamedTuple):
    """Where an agent stands among all those of its sweep."""

    hue: int
    shade: float  # Below 0 is towards white, and above 0 towards black.
    dashes: int
    marker: int


class Looks:
    """How to draw and name the agents of a selection, given the user's own choices."""

    def __init__(
        self,
        runs: Selection,
        colors: Mapping[str, Any] | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        self._members, self._shown = runs.tuning.members, runs.agents
        agents, shown = sweep_settings(runs), settings_by_label(runs, "agent")
        for label in self._untuned(self._shown):  # The user may have renamed or added some.
            agents.setdefault(label, shown.get(label, {}))
        self._places = _places(agents)
        self._colors = checked("colors", colors, known_agents(runs))
        self._labels = checked("labels", labels, known_agents(runs))
        for label, color in self._colors.items():
            if not is_color_like(color):
                raise ValueError(f"colors gives {label} {color!r}, which is no matplotlib colour.")

    def style(self, label: str, members: Sequence[str] = ()) -> Style:
        """The line of an agent, or of one that joins `members` under `label`."""
        places = [self._places[member] for member in self._untuned(members or [label])]
        place = min(places, key=lambda place: (place.hue, place.dashes, place.marker))
        shade = place.shade if all(other.shade == place.shade for other in places) else 0.0
        cycle = styled("axes.prop_cycle", None)
        cycle = cycle.by_key() if cycle else {}
        palette, dashes = cycle.get("color", _COLORS), cycle.get("linestyle", _DASHES)
        markers = cycle.get("marker", _MARKERS)
        key = closest_key(label, self._colors)
        color = palette[place.hue % len(palette)] if key is None else self._colors[key]
        marker = markers[place.marker % len(markers)]
        return {
            "color": color if key == label or not shade else _shaded(color, shade),
            "linestyle": dashes[place.dashes % len(dashes)],
            "linewidth": styled("lines.linewidth", 1.3),
            "marker": marker,
            "markersize": styled("lines.markersize", 4.5) * (1.4 if marker == "*" else 1),
            "markeredgewidth": styled("lines.markeredgewidth", 0.6),
        }

    def name(self, label: str, width: int = 48, shown: Sequence[str] = ()) -> str:
        """The agent's text for matplotlib. Only what the user gave may hold mathematics."""
        given, rest = renamed(label, self._labels, shown or self._shown)
        if rcParams["text.usetex"]:
            given = text.for_latex_with_math(given)
        return given + plain(rest, width)

    def _untuned(self, labels: Iterable[str]) -> list[str]:
        """The sweep's labels that these stand for, which differ after `rl.best`."""
        return [member for label in labels for member in self._members.get(label, [label])]


def plain(label: str, width: int = 1000) -> str:
    """`label` in lines of at most `width` letters, escaped so that matplotlib shows it as it is."""
    lines = text.wrapped(label, width)
    if rcParams["text.usetex"]:
        return "\n".join(map(text.for_latex, lines))
    whole = "\n".join(lines)
    return whole.replace("$", r"\$") if rcParams["text.parse_math"] else whole


def _places(agents: Mapping[str, Mapping[str, Any]]) -> dict[str, _Place]:
    """From each agent's settings. In a numeric grid one option sets shades, and the rest dashes."""
    places = {}
    for hue, grid in enumerate(_numeric_grids(agents)):
        points = list(grid.values())
        levels = {key: sorted({point[key] for point in points}) for key in points[0]}
        main = max(levels, key=lambda key: (len(levels[key]), key == "scale"), default="")
        rests = [tuple(x for key, x in point.items() if key != main) for point in points]
        others, count = sorted(set(rests)), len(levels.get(main, [0]))
        # Two shades need less contrast, and stay closer to the hue.
        shades = np.linspace(-0.55, 0.55, count) * min(1, 0.6 * (count - 1))
        for i, (label, point) in enumerate(grid.items()):
            level = levels[main].index(point[main]) if main else 0
            dashes = hue + others.index(rests[i]) + level // len(_MARKERS)
            places[label] = _Place(hue, float(shades[level]), dashes, hue + level)
    return places


def _numeric_grids(agents: Mapping[str, Mapping[str, Any]]) -> list[dict[str, dict[str, float]]]:
    """The agents that go by one name and differ only in numbers, each with those numbers."""
    grids: dict[Hashable, dict[str, dict[str, float]]] = defaultdict(dict)
    seen: Counter[Hashable] = Counter()
    for label, options in agents.items():
        numbers = {key: x for key, x in sorted(options.items()) if _is_number(x)}
        words = frozenset((key, str(x)) for key, x in options.items() if key not in numbers)
        grid = stem(label), words, tuple(numbers)
        # Agents at one point differ in something that is not recorded, and must not look alike.
        point = grid, tuple(numbers.values())
        seen[point] += 1
        grids[grid, seen[point]][label] = numbers
    return list(grids.values())


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _shaded(color: Any, shade: float) -> str:
    shade = min(shade, 0.8 * shade)  # Dark shades lose their hue sooner than light ones.
    mixed = (1 - abs(shade)) * np.array(to_rgb(color)) + max(-shade, 0)
    return to_hex(tuple(mixed.clip(0, 1)))
