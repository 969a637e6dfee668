"""What the command line writes into a results folder: a quick summary, or the whole report.

Whatever draws is imported late, so that printing a table does not wait for matplotlib.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from . import tables
from .displays import DIAGNOSTICS, VIOLATION, display, in_order
from .estimates import Band
from .folder import digest, publish
from .selections import array_axes, complete, final, is_final, recorded, require_scalar
from .stopping import accuracies
from .summary import check_share, summary
from .violations import constrained


def write_summary(data: xr.Dataset, folder: Path | None) -> str:
    """Returns tables for a terminal, and writes summary.csv and regret.png into any `folder`."""
    data = complete(data)
    table = summary(data)
    if folder is not None:
        from .curves import draw_with_violation, plot_regret
        from .looks import Looks
        from .sections import as_png

        if constrained(data).any():
            figure = draw_with_violation(data, Looks(data), "mean")
        else:
            figure = plot_regret(data)
        files = {"summary.csv": tables.csv(table).encode(), "regret.png": as_png(figure)}
        publish(folder, files, _identity(data, files["summary.csv"]), whole=False)
    printed = tables.terminal(tables.layout(table), tables.notes_for(table))
    return "\n\n".join([printed, *_means(data, featured(data))])


def featured(data: xr.Dataset, named: Sequence[str] = ()) -> list[str]:
    """The numbers beside regret that are printed. Diagnostics are too, if they are `named`."""
    names = named or [x for x in recorded(data) if x not in DIAGNOSTICS]
    found = [x for x in dict.fromkeys(names) if x != "regret" and not array_axes(data, x)]
    return in_order(found)


def _means(data: xr.Dataset, variables: list[str]) -> list[str]:
    if constrained(data).any():  # The table of regret shows the violation already.
        variables = [name for name in variables if name != VIOLATION]
    cells = tables.means_layout([summary(data, name) for name in variables])
    notes = " ".join(filter(None, (display(name).note for name in variables)))
    return [tables.terminal(cells, [notes] if notes else []).rstrip()] if cells else []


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
    title: bool = True,
    worst: float | None = None,
    below: Sequence[float] = (),
) -> str:
    """Writes every figure and table and report.html, and returns the main tables for a terminal.

    `variables` are shown beside regret, and `over` is tuned. By default they are all that was
    recorded, and all that was swept. `width` is that of each figure, in inches. `worst` is as in
    `summary`, and `below` are the accuracies for the variables that have stopping times.
    """
    from .sections import Report, Showing, optimal_values

    for variable in (*variables, by):
        complete(data, variable)
    require_scalar(data, by)
    if width is not None and not 2 <= width <= 40:
        raise ValueError(f"width must be from 2 to 40 inches, not {width:g}.")
    check_share(worst)
    optima, data = optimal_values(data), complete(data)
    # An array from `final=` may be a whole Q-table, so it is tabulated only on request.
    usual = [x for x in recorded(data) if not (is_final(data, x) and array_axes(data, x))]
    measures = in_order([x for x in dict.fromkeys([*(variables or usual), by]) if x != "regret"])
    main = featured(data, variables)
    timed = [
        x for x in main if display(x).accuracy or (below and variables and not is_final(data, x))
    ]
    if below and not timed:
        raise ValueError("--below needs a variable that has a curve. Name one with --variable.")
    levels = accuracies(below) if below else None
    contents = Showing(measures, main, timed, levels, band, by, maximize, worst, title, optima)
    report = Report(data, contents, colors or {}, labels or {})
    document = report.document(list(over), width)
    files = report.files | {"report.html": document.encode()}
    publish(folder, files, _identity(data, files["summary.csv"]), whole=True)
    printed = report.printed
    parts = [printed.pop("summary"), *_means(data, main)]
    if printed:
        parts += ["Tuned agents", *printed.values()]
    return "\n\n".join(parts)


def _identity(data: xr.Dataset, table: bytes) -> str:
    return digest(
        b"".join([table, *(final(data, name).tobytes() for name in sorted(recorded(data)))])
    )
