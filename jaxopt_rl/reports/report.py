"""What the command line prints and writes into a results folder: a summary, or the whole report.

Whatever draws is imported late, so that printing a table does not wait for matplotlib.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from jaxopt_rl.storage.disk import set_aside

from . import tables
from .families import swept
from .selection import Selection
from .summary import summary
from .tuning import tune

RECORD = ".report.json"  # The files that we wrote, with digests. Only those are ever removed.


def write_summary(data: xr.Dataset, folder: Path | None, tuned: bool = False) -> str:
    """Returns the text for a terminal, and writes a table and a figure into any `folder`.

    If `tuned`, the text shows each agent at its best scale, which gets a table and a figure too.
    """
    runs = Selection(data, None)
    shown, notes = runs, ["No agent has a scale that was left open to tune."] if tuned else []
    if tuned and "scale" in swept(runs, "agent"):
        best = tune(data, ["scale"], None, None)
        shown, notes = Selection(best.data), [best.method, *best.notices]
    table = summary(shown.data)
    parts = [tables.terminal(tables.layout(table), notes + tables.notes_for(table)), *_means(shown)]
    if folder is None:
        parts.append("Nothing was saved. Add --out FOLDER for a plot and the results.")
        return "\n\n".join(parts)
    from .page import overview

    files = {"summary.csv": tables.csv(table if shown is runs else summary(data)), **overview(runs)}
    if shown is not runs:
        files |= {"tuned.csv": tables.csv(table), **overview(shown)}
    publish(folder, files, _identity(runs, files["summary.csv"]), whole=False)
    parts.append(f"The results are in {folder}, with {', '.join(files)}.")
    if featured(runs):
        parts[-1] += f"\nFor figures of the other variables, run: jaxopt-rl report {folder}"
    return "\n\n".join(parts)


def beside_score(runs: Selection, named: Sequence[str] = ()) -> list[str]:
    """The named variables, or all, less a score that no environment has as a mere measure."""
    return [
        name
        for name in runs.variables
        if name in (named or runs.variables)
        and (name not in runs.scores or any(runs.has(name) & [x != name for x in runs.scores]))
    ]


def featured(runs: Selection, named: Sequence[str] = ()) -> list[str]:
    """The numbers beside the score that are printed. Diagnostics are too, if they are `named`."""
    numbers = [name for name in beside_score(runs, named) if not runs.axes(name)]
    return [name for name in numbers if named or runs.variables[name].section != "Diagnostics"]


def _means(runs: Selection, named: Sequence[str] = ()) -> list[str]:
    # The table of the score shows the violation already.
    variables = [name for name in featured(runs, named) if name != runs.limit]
    cells = tables.means_layout([summary(runs.data, name) for name in variables])
    notes = " ".join(filter(None, (runs.variables[name].comment for name in variables)))
    return [tables.terminal(cells, [notes] if notes else []).rstrip()] if cells else []


def write_report(data: xr.Dataset, folder: Path, **flags: Any) -> str:
    """Writes every figure and table and report.html, and returns the main tables for a terminal.

    The `flags` are the fields of `page.Request`.
    """
    from .page import Report, Request

    asked = Request(**flags)
    runs = Selection(data, None, asked.by, *asked.variables)
    # An array from `final=` may be a whole Q-table, so it is tabulated only on request.
    usual = [name for name in runs.variables if not (runs.is_final(name) and runs.axes(name))]
    measures = beside_score(runs, [*(asked.variables or usual), *filter(None, [asked.by])])
    report = Report(runs, asked, measures, featured(runs, asked.variables))
    document = report.document()
    files = report.files | {"report.html": document.encode()}
    publish(folder, files, _identity(runs, files["summary.csv"]), whole=True)
    parts = [report.printed.pop("summary"), *_means(runs, asked.variables)]
    if report.printed:
        parts += ["Tuned agents", *report.printed.values()]
    return "\n\n".join(parts)


def publish(folder: Path, files: Mapping[str, bytes], results: str, *, whole: bool) -> None:
    """Write `files`, and remove our other files unless they still belong with these.

    `results` is a digest of what they show. A `whole` report replaces an earlier one in any case.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        record = json.loads((folder / RECORD).read_bytes())
        shown, earlier = record["results"], dict(record["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        shown, earlier = None, {}
    kept = earlier if not whole and shown == results else {}
    written = {name: _digest(content) for name, content in files.items()}
    # Only the folder's own entries are candidates, whatever paths the record may hold.
    for path in sorted(folder.iterdir()):
        if path.name not in files and (path.name in kept or path.name not in earlier):
            continue
        content = path.read_bytes() if path.is_file() and not path.is_symlink() else None
        ours = earlier.get(path.name), written.get(path.name)
        if content and _digest(content) in ours:
            path.unlink()
        elif path.name in files:
            set_aside(path, f"{path} may be yours, or edited.")
    # The record goes first, so that it also covers a report that is interrupted.
    record = json.dumps({"results": results, "files": kept | written}, indent=1)
    for name, content in {RECORD: record.encode(), **files}.items():
        (folder / name).write_bytes(content)


def _identity(runs: Selection, table: bytes) -> str:
    finals = runs.data.isel(episode=-1)
    return _digest(table + b"".join(finals[x].values.tobytes() for x in sorted(runs.variables)))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
