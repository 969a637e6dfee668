"""Labels, lists and tables as plain text that fits on a screen."""

import itertools
from collections.abc import Sequence

STATES_SHOWN, _ITEMS_SHOWN, _LABEL_WIDTH = 20, 6, 30


def label(text: str) -> str:
    shown = text if text.isprintable() else repr(text)
    return shown if len(shown) <= _LABEL_WIDTH else f"{shown[:18]}...{shown[-9:]}"


def some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _ITEMS_SHOWN:,} more" if len(items) > _ITEMS_SHOWN else ""
    return ", ".join(items[:_ITEMS_SHOWN]) + more or "none"


def align(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(16, *map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def runs(choices: list[str]) -> list[str]:
    """Consecutive stages with one choice, as "left (0-17)"."""
    spans = []
    for choice, stages in itertools.groupby(range(len(choices)), choices.__getitem__):
        first, *rest = stages
        spans.append(f"{choice} ({first}-{rest[-1]})" if rest else f"{choice} ({first})")
    return spans
