"""The report's page: its sections, with the figures and tables in each, as one HTML file."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure

from . import tables
from .estimates import Band, describe_band
from .families import families, read_pairs, settings_by_label, stem, swept
from .figures.curves import draw
from .figures.finals import draw_option, plot_distribution
from .figures.looks import Looks
from .figures.stopping import plot_stopping
from .selection import CELLS, Selection
from .stopping import accuracies, stopping_table
from .summary import summary
from .text import counted, for_html, number, plural, printable
from .tuning import tune

_HEAD = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc; }
p { color: #444; max-width: 50rem; }
nav a { margin-right: 1rem; color: #005a8e; white-space: nowrap; }
img { display: block; max-width: 100%; margin: 1.5rem 0; }
.scroll { overflow-x: auto; margin-bottom: 1.2rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
h4 { margin: 1.2rem 0.7rem 0.3rem; overflow-wrap: anywhere; }
th, td { padding: 0.2rem 0.7rem; text-align: right; white-space: nowrap; }
th:first-child, td:first-child, .facts td { text-align: left; }
td:first-child, .facts td { white-space: normal; overflow-wrap: anywhere; min-width: 11rem; }
thead th { border-top: 2px solid #333; border-bottom: 1px solid #333; }
tbody tr:nth-child(even) { background: #f3f4f6; }
</style>
"""
_DPI = 150
_BOUND = (
    "For the agents that have a bound, regret is at most the confidence widths summed along the "
    "paths plus a martingale term, as long as the confidence set covers the true model."
)
_MEASURES = (
    "Undefined means NaN in every seed: the agent does not define it, or it was not recorded for "
    "that cell. measures.csv has each entry of an array, or of a final one that --variable names."
)
_STOPPING = (
    "The median of the first recorded {} at which the {} is at most each accuracy. In "
    "brackets are the runs that never got there, which count as infinitely slow."
)


class Request(NamedTuple):
    """The flags of `jaxopt-rl report`."""

    variables: Sequence[str] = ()  # To show beside the score. By default, all.
    over: Sequence[str] = ()  # To tune. By default, all that were swept.
    by: str | None = None
    maximize: bool | None = None
    band: Band = "mean"
    colors: Sequence[str] = ()  # As AGENT=COLOR.
    labels: Sequence[str] = ()
    width: float | None = None  # Of each figure, in inches.
    title: bool = True
    worst: float | None = None
    below: Sequence[float] = ()


class Report:
    """Each section returns its pieces of HTML, and leaves its files in `files`.

    The `measures` are shown beside the score, and the `featured` ones also have a distribution.
    """

    def __init__(
        self, runs: Selection, asked: Request, measures: list[str], featured: list[str]
    ) -> None:
        describe_band(asked.band, runs.present(None))
        runs.require_scalar(asked.by)
        if asked.width is not None and not 2 <= asked.width <= 40:
            raise ValueError(f"width must be from 2 to 40 inches, not {asked.width:g}.")
        self.runs, self.asked, self.measures, self.featured = runs, asked, measures, featured
        self.timed = [
            name
            for name in featured
            if name in runs.having("accuracy")
            or (asked.below and asked.variables and not runs.is_final(name))
        ]
        if asked.below and not self.timed:
            raise ValueError("--below needs a variable that has a curve. Name one with --variable.")
        self.below = accuracies(asked.below).tolist() if asked.below else None
        self.colors = read_pairs("--color", asked.colors, runs)
        self.labels = read_pairs("--label", asked.labels, runs)
        self.looks = Looks(runs, self.colors, self.labels)
        self.files: dict[str, bytes] = {}
        self.printed: dict[str, str] = {}

    def document(self) -> str:
        """The whole page, with its images inside and no script."""
        runs, width = self.runs, self.asked.width
        name, score = _file(runs), runs.subject(None)
        with rc_context({} if width is None else {"figure.figsize": (width, width)}):
            # Tuning comes first, since it can still refuse the options.
            tuned, measured = self.tuned(), self.measured()
            last = {part: measured.pop(part, []) for part in ("Diagnostics", "Measures")}
            finals = self.table(self.summary(runs), "summary", printed=True)
            sections = {
                f"Final {score}": finals + self.with_violation(runs),
                **measured,
                "Curves": [self.curves(runs, name), self.curves(runs, f"{name}_log", log=True)],
                "Swept options": self.options(),
                "Tuned agents": tuned,
                "Spread over seeds": [self.distribution(runs, None)],
                "Regret bound": self.bound(),
                **last,
                "Setup": [_facts(name, facts) for name, facts in _setup(runs).items() if facts],
            }
        sections = {for_html(heading): pieces for heading, pieces in sections.items() if pieces}
        links = " ".join(f'<a href="#s{i}">{heading}</a>' for i, heading in enumerate(sections))
        title = for_html(f"{score.capitalize()} report")
        lines = [f"{_HEAD}<title>{title}</title>\n</head>\n<body>\n<h1>{title}</h1>"]
        lines += [_paragraph(_sizes(runs)), f"<nav>{links}</nav>"]
        for i, (heading, pieces) in enumerate(sections.items()):
            lines += [f'<h2 id="s{i}">{heading}</h2>', *pieces]
        return "\n".join([*lines, "</body>\n</html>\n"])

    def summary(self, runs: Selection, variable: str | None = None) -> pd.DataFrame:
        worst, chosen = self.asked.worst, runs.named(variable) == runs.named(self.asked.by)
        maximize = self.asked.maximize if worst and chosen else None
        return summary(runs.data, variable, worst=worst, maximize=maximize)

    def distribution(self, runs: Selection, variable: str | None) -> str:
        figure = plot_distribution(runs.data, variable, colors=self.colors, labels=self.labels)
        return self.figure(figure, f"distribution_{variable}" if variable else "distribution")

    def curves(self, runs: Selection, name: str, *variables: str | None, **options: Any) -> str:
        options.setdefault("log", any(x in runs.having("accuracy") for x in variables))
        looks = Looks(runs, self.colors, self.labels)
        return self.figure(draw(runs, variables or [None], looks, self.asked.band, **options), name)

    def with_violation(self, runs: Selection, suffix: str = "") -> list[str]:
        """The score beside the violation, in the environments that have a constraint."""
        if not runs.limit:
            return []
        runs = Selection(runs.data.isel(env=runs.constrained))
        return [self.curves(runs, f"{_file(runs)}_and_violation{suffix}", None, runs.limit)]

    def options(self) -> list[str]:
        suffixes = {self.asked.by: ""}
        if limit := self.runs.limit:
            suffixes.setdefault(limit, f"_{limit}")
        pieces = []
        for dim in CELLS[::-1]:
            for variable, suffix in suffixes.items():
                runs = _defining(self.runs, variable) or self.runs
                for option in swept(runs, dim):
                    figure = draw_option(runs, dim, option, variable, self.looks, self.asked.band)
                    pieces.append(self.figure(figure, f"by_{dim}_{option}{suffix}"))
        return pieces

    def tuned(self) -> list[str]:
        asked = self.asked
        over = list(asked.over) or (_gridded(self.runs) if self.runs.num_seeds > 1 else [])
        if not over:
            return []
        tuned = tune(self.runs.data, over, asked.by, asked.maximize)
        runs, notes = Selection(tuned.data), [tuned.method, *tuned.notices]
        pieces = self.table(self.summary(runs), "tuned", notes, printed=True)
        pieces += [self.curves(runs, f"{_file(runs)}_tuned"), *self.with_violation(runs, "_tuned")]
        criteria = [name for name in self.measures if name in (asked.by, *tuned.criteria)]
        if self.measures:
            table = pd.concat(self.summary(runs, name) for name in self.measures)
            pieces += self.table(table, "tuned_measures", shown=criteria, printed=bool(criteria))
        return pieces + [
            self.curves(runs, f"tuned_{x}", x) for x in criteria if not runs.is_final(x)
        ]

    def bound(self) -> list[str]:
        if not self.runs.has_bound():
            return []
        return [_paragraph(_BOUND), self.curves(self.runs, "regret_bound", log=True, bound=True)]

    def measured(self) -> dict[str, list[str]]:
        """The variables beside the score, by their sections."""
        parts = {name: self.summary(self.runs, name) for name in self.measures}
        sections: dict[str, list[str]] = {}
        if parts:
            self.table(pd.concat(parts.values()), "measures", shown=[])
        for name, table in parts.items():
            section = self.runs.variables[name].section
            key = tables.key(table) + (f" {_MEASURES}" if section == "Measures" else "")
            sections.setdefault(section, [_paragraph(key)]).extend(self.measure(name, table))
        return sections

    def measure(self, name: str, table: pd.DataFrame) -> list[str]:
        # If no agent has the variable, the table says so, and a figure would be empty.
        variable, runs = self.runs.variables[name], _defining(self.runs, name)
        pieces = [f"<h3>{for_html(variable.long_name)}</h3>"]
        pieces += [_paragraph(variable.comment)] if variable.comment else []
        if runs and not runs.is_final(name):
            pieces.append(self.curves(runs, f"measure_{name}", name))
        if not self.runs.axes(name):
            pieces.append(tables.html(tables.layout(table)))
        if runs and name in self.featured:
            pieces.append(self.distribution(runs, name))
        return pieces + (self.stopping(runs, name) if runs and name in self.timed else [])

    def stopping(self, runs: Selection, name: str) -> list[str]:
        figure = plot_stopping(runs.data, name, self.below, colors=self.colors, labels=self.labels)
        table = stopping_table(runs, name, self.below, count=5)
        cells = tables.stopping_layout(table)
        note = _STOPPING.format(plural(runs.units), runs.subject(name))
        file = quote(f"stopping_{name}", safe="")
        self.files[f"{file}.csv"] = tables.csv(table)
        self.files[f"{file}.tex"] = tables.latex(cells, [note], self.labels).encode()
        return [self.figure(figure, f"stopping_{name}"), _paragraph(note), tables.html(cells)]

    def table(
        self,
        table: pd.DataFrame,
        name: str,
        notes: Sequence[str] = (),
        *,
        shown: Sequence[str] | None = None,
        printed: bool = False,
    ) -> list[str]:
        """Adds CSV and LaTeX. The page and the terminal get only the variables in any `shown`."""
        notes = [*notes, *tables.notes_for(table)]
        self.files[f"{name}.csv"] = tables.csv(table)
        # An array can have thousands of entries, which only the CSV has room for.
        scalars = table[table["entry"].isna()] if "entry" in table else table
        if not scalars.empty:
            source = tables.latex(tables.layout(scalars), notes, self.labels)
            self.files[f"{name}.tex"] = source.encode()
        cells = tables.layout(scalars if shown is None else scalars[scalars.variable.isin(shown)])
        if printed:
            self.printed[name] = tables.terminal(cells, notes)
        return [*map(_paragraph, notes), tables.html(cells)] if cells else []

    def figure(self, figure: Any, name: str) -> str:
        """Adds PNG and PDF, and returns the image for the page."""
        name = quote(name, safe="")  # A measure or an option may have any name.
        heading = figure.get_suptitle()
        figure.retitle(self.asked.title)
        self.files[f"{name}.png"] = png = _png(figure)
        # Laying out is slow, and the PDF can keep the layout of the PNG.
        figure.set_layout_engine("none")
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        self.files[f"{name}.pdf"] = pdf.getvalue()
        source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        width = round(100 * figure.get_figwidth())
        image = f'<img alt="{for_html(heading)}" width="{width}" src="{source}">'
        return image if self.asked.title else _paragraph(heading) + image


def overview(runs: Selection) -> dict[str, bytes]:
    """The figure that a run writes, by its file's name."""
    figure = draw(runs, [None, runs.limit] if runs.limit else [None], Looks(runs), "mean")
    return {f"{_file(runs)}{'_tuned' if runs.tuning.over else ''}.png": _png(figure)}


def _file(runs: Selection) -> str:
    """What the figures of the score are called."""
    return next(name for name in runs.variables if name in runs.scores)


def _defining(runs: Selection, variable: str | None) -> Selection | None:
    """The environments in which some agent may have the variable, if there are any."""
    cells = (runs.cells(variable, env) for env in range(len(runs.envs)))
    envs = [any(not x.status.absent or x.status.nan_seeds for x in row) for row in cells]
    return Selection(runs.data.isel(env=envs)) if any(envs) else None


def _png(figure: Figure) -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", dpi=_DPI)
    return image.getvalue()


def _paragraph(words: str) -> str:
    return f"<p>{for_html(words)}</p>"


def _facts(title: str, values: Mapping[Any, Any]) -> str:
    rows = pd.DataFrame(values.items()).map(lambda cell: printable(str(cell)))
    table = rows.to_html(header=False, index=False, border=0, classes="facts")
    return f'<h4>{for_html(title)}</h4>\n<div class="scroll">{table}</div>'


def _gridded(runs: Selection) -> list[str]:
    """The swept options, less words that set apart agents with different names: algorithms."""
    stems = [stem(label) for label in runs.agents]

    def varies_under_one_name(option: str) -> bool:
        groups = families(runs, "agent", [option]).values()
        return any(len({stems[i] for i in group}) < len(group) for group in groups)

    return [
        option
        for option in swept(runs, "agent")
        if runs.data[f"agent_{option}"].dtype.kind in "iuf" or varies_under_one_name(option)
    ]


def _sizes(runs: Selection) -> str:
    nouns = {"env": "environment", "agent": "agent", "seed": "seed"}
    sizes = [counted(runs.data.sizes[dim], noun) for dim, noun in nouns.items()]
    lengths = [counted(runs.last_episode(None), unit) for unit in sorted(set(runs.units))]
    return ", ".join([*sizes, " or ".join(lengths)])


def _setup(runs: Selection) -> dict[str, dict[str, str]]:
    """The settings of each environment and agent, and how the results were computed."""
    described, optima = {}, {}
    for dim, title in (("env", "Environments"), ("agent", "Agents")):
        by_label = settings_by_label(runs, dim).items()
        described[title] = {label: _describe(options) for label, options in by_label if options}
    forms = {"episode": "value {} an episode", "step": "gain {} a step"}
    for env, unit, values in zip(runs.envs, runs.units, runs.optimal, strict=True):
        if (known := values[np.isfinite(values)]).size:
            averaged = " (mean over seeds)" if np.ptp(known) else ""
            optima[env] = forms[unit].format(number(known.mean())) + averaged
    return described | {"Optimal policies": optima, "Computation": runs.data.attrs}


def _describe(options: dict[str, Any]) -> str:
    return ", ".join(
        f"{option}={value:.10g}" if isinstance(value, float) else f"{option}={value}"
        for option, value in options.items()
    )
