"""What the command line writes into a results folder: a quick summary, or the whole report.

Whatever draws is imported late, so that printing a table does not wait for matplotlib.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from . import tables
from .estimates import Band
from .folder import digest, publish
from .selections import array_axes, complete, final, is_final, recorded, require_scalar
from .summary import summary


def write_summary(data: xr.Dataset, folder: Path | None) -> str:
    """Returns the table for a terminal, and writes summary.csv and regret.png into any `folder`."""
    table = summary(data)
    if folder is not None:
        from .curves import plot_regret
        from .sections import as_png

        files = {"summary.csv": tables.csv(table).encode(), "regret.png": as_png(plot_regret(data))}
        publish(folder, files, _identity(complete(data), files["summary.csv"]), whole=False)
    return tables.terminal(tables.layout(table), tables.notes_for(table))


def write_report(
    data: xr.Dataset,
    folder: Path,
    *,
    variables: Sequence[str] = (),
    over: Sequence[str] = (),
    by: str = "regret",
    maximize: bool = False,
    band: Band = "mean",
    colors: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    width: float | None = None,
) -> str:
    """Writes every figure and table and report.html, and returns the main tables for a terminal.

    `variables` are shown beside regret, and `over` is tuned. By default they are all that was
    recorded, and all that was swept. `width` is that of each figure, in inches.
    """
    from .sections import Report

    for variable in (*variables, by):
        complete(data, variable)
    require_scalar(data, by)
    if width is not None and not 2 <= width <= 40:
        raise ValueError(f"width must be from 2 to 40 inches, not {width:g}.")
    data = complete(data)
    # An array from `final=` may be a whole Q-table, so it is tabulated only on request.
    usual = [x for x in recorded(data) if not (is_final(data, x) and array_axes(data, x))]
    measures = [x for x in dict.fromkeys([*(variables or usual), by]) if x != "regret"]
    report = Report(data, measures, band, colors or {}, labels or {})
    document = report.document(list(over), by, maximize, width)
    files = report.files | {"report.html": document.encode()}
    publish(folder, files, _identity(data, files["summary.csv"]), whole=True)
    printed = report.printed
    return "\n\n".join(
        [printed.pop("summary"), *(["Tuned agents"] if printed else []), *printed.values()]
    )


def _identity(data: xr.Dataset, table: bytes) -> str:
    return digest(
        b"".join([table, *(final(data, name).tobytes() for name in sorted(recorded(data)))])
    )
