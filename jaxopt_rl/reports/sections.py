"""The sections of the report's page, with the figures and tables in each."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import pandas as pd
import xarray as xr
from matplotlib import rc_context
from matplotlib.figure import Figure

from . import page, tables
from .complexity import plot_stopping
from .curves import draw, draw_with_violation
from .displays import VIOLATION, display
from .estimates import Band, describe_band
from .finals import plot_distribution, plot_option
from .labels import stem
from .looks import Looks
from .releases import releases
from .selections import (
    array_axes,
    complete,
    has_bound,
    included,
    is_final,
    labels_of,
    recorded,
    time_units,
)
from .settings import families, settings_by_label, swept
from .stopping import stopping_table
from .summary import summary
from .text import counted, number, plural
from .tuning import tune
from .violations import constrained

_DPI = 150
_BOUND = (
    "For the agents that have a bound, regret is at most the confidence widths summed along the "
    "paths plus a martingale term, as long as the true model stays in the confidence set. The "
    "last two columns count the seeds in which optimism held, and the model was in the set, in "
    "every episode. A dash marks what an agent does not define."
)
_MEASURES = (
    "Undefined means NaN in every seed: the agent does not define it, or it was not recorded for "
    "that cell. measures.csv has every entry of an array."
)
_STOPPING = (
    "The median of the first recorded {} at which the {} is at most each accuracy. In "
    "brackets are the runs that never got there, which count as infinitely slow."
)
_RELEASES = "Several releases computed these results, and they may differ in draws and last bits."


class Showing(NamedTuple):
    """What the report was asked to show."""

    measures: list[str]  # What is shown beside regret.
    featured: list[str]  # The measures whose distribution is drawn.
    timed: list[str]  # The measures that have stopping times.
    below: Any
    band: Band
    by: str
    maximize: bool
    worst: float | None
    title: bool
    optima: dict[str, str]  # As `optimal_values` gives them.


class Report:
    """Each section returns its pieces of HTML, and leaves its files in `files`."""

    def __init__(
        self,
        data: xr.Dataset,
        asked: Showing,
        colors: Mapping[str, Any],
        labels: Mapping[str, str],
    ) -> None:
        describe_band(asked.band, included(data))
        self.data, self.asked = data, asked
        self.measures, self.band = asked.measures, asked.band
        self.colors, self.labels, self.looks = colors, labels, Looks(data, colors, labels)
        self.files: dict[str, bytes] = {}
        self.printed: dict[str, str] = {}

    def document(self, over: list[str], width: float | None) -> str:
        """The whole page."""
        data, by = self.data, self.asked.by
        with rc_context({} if width is None else {"figure.figsize": (width, width)}):
            # Tuning comes first, since it can still refuse the options.
            tuned = self.tuned(over, by, self.asked.maximize)
            measured = self.measured()
            others = measured.pop("Measures")
            finals = self.table(self.summary(data), "summary", printed=True)
            setup = _setup(data, self.asked.optima)
            sections = {
                "Final regret": finals + self.with_violation(data, self.looks),
                **measured,
                "Regret curves": self.curves(),
                "Swept options": self.options(by),
                "Tuned agents": tuned,
                "Spread over seeds": [self.distribution("regret", "distribution")],
                "Regret bound": self.bound(),
                "Measures": others,
                "Releases": self.provenance(),
                "Setup": [page.facts(name, part) for name, part in setup.items() if part],
            }
        return page.page(_sizes(data), {name: part for name, part in sections.items() if part})

    def summary(self, data: xr.Dataset, variable: str = "regret") -> pd.DataFrame:
        asked = self.asked
        gain = asked.worst is not None and asked.maximize and variable == asked.by
        return summary(data, variable, worst=asked.worst, maximize=gain)

    def drawn(self, variable: str) -> xr.Dataset:
        """The environments that get a panel. Those without a constraint have no violation."""
        envs = constrained(self.data)
        of_constraint = display(variable).section == display(VIOLATION).section
        return self.data.isel(env=envs) if of_constraint and envs.any() else self.data

    def distribution(self, variable: str, name: str) -> str:
        figure = plot_distribution(
            self.drawn(variable), variable, colors=self.colors, labels=self.labels
        )
        return self.figure(figure, name)

    def curves(self) -> list[str]:
        return [
            self.figure(draw(self.data, "regret", self.looks, self.band, log=log), name)
            for name, log in (("regret", False), ("regret_log", True))
        ]

    def with_violation(self, data: xr.Dataset, looks: Looks, tuned: bool = False) -> list[str]:
        """Regret beside the violation, in the environments that have a constraint."""
        if not (envs := constrained(data)).any():
            return []
        when, suffix = ("after tuning", "_tuned") if tuned else ("", "")
        figure = draw_with_violation(data.isel(env=envs), looks, self.band, when)
        return [self.figure(figure, f"regret_and_violation{suffix}")]

    def options(self, by: str) -> list[str]:
        suffixes = {by: ""}
        if constrained(self.data).any():
            suffixes.setdefault(VIOLATION, f"_{VIOLATION}")
        return [
            self.figure(
                plot_option(self.drawn(variable), dim, option, variable, self.looks, self.band),
                f"by_{dim}_{option}{suffix}",
            )
            for dim in ("agent", "env")
            for variable, suffix in suffixes.items()
            for option in swept(self.drawn(variable), dim)
        ]

    def tuned(self, over: list[str], by: str, maximize: bool) -> list[str]:
        if not over and self.data.sizes["seed"] > 1:
            over = _gridded(self.data)
        if not over:
            return []
        best, notices = tune(self.data, over, by, maximize)
        kept = best.sizes["seed"]
        most = "" if included(self.data, by).all() else "up to "
        method = (
            f"{', '.join(over)}: chosen for the {'highest' if maximize else 'lowest'} mean {by} on "
            f"{most}{counted(self.data.sizes['seed'] - kept, 'seed')}. These figures come from the "
            f"other {kept:,}."
        )
        looks = Looks(best, self.colors, self.labels)
        figure = draw(best, "regret", looks, self.band, heading="Regret after tuning")
        pieces = self.table(self.summary(best), "tuned", [method, *notices], printed=True)
        pieces.append(self.figure(figure, "regret_tuned"))
        pieces += self.with_violation(best, looks, tuned=True)
        if self.measures:
            table = pd.concat(self.summary(best, name) for name in self.measures)
            pieces += self.table(table, "tuned_measures", shown=[by], printed=by != "regret")
        if by != "regret" and not is_final(best, by):
            shown = display(by)
            heading = f"{shown.name} after tuning"
            figure = draw(best, by, looks, self.band, log=shown.log, heading=heading)
            pieces.append(self.figure(figure, f"tuned_{by}"))
        return pieces

    def bound(self) -> list[str]:
        if not has_bound(self.data):
            return []
        figure = draw(self.data, "regret", self.looks, self.band, log=True, bound=True)
        audit = tables.html(tables.audit_layout(summary(self.data)))
        return [page.paragraph(_BOUND), audit, self.figure(figure, "regret_bound")]

    def measured(self) -> dict[str, list[str]]:
        """The variables beside regret, by their sections."""
        data = self.data
        parts = {name: self.summary(data, name) for name in self.measures}
        sections: dict[str, list[str]] = {"Measures": []}
        if parts:
            self.table(pd.concat(parts.values()), "measures", shown=[])
        for name, table in parts.items():
            pieces = sections.setdefault(section := display(name).section, [])
            if not pieces:
                key = tables.key(table)
                pieces.append(
                    page.paragraph(f"{key} {_MEASURES}" if section == "Measures" else key)
                )
            pieces += self.measure(name, table)
        arrays = [x for x in recorded(data) if is_final(data, x) and array_axes(data, x)]
        if omitted := ", ".join(x for x in arrays if x not in self.measures):
            note = (
                f"Final arrays that are not shown: {omitted}. --variable adds one to measures.csv."
            )
            sections["Measures"].insert(0, page.paragraph(note))
        return sections

    def measure(self, name: str, table: pd.DataFrame) -> list[str]:
        data, shown = self.drawn(name), display(name)
        pieces = [page.heading(shown.name), *([page.paragraph(shown.note)] if shown.note else [])]
        # If no agent has it, the table says so, and a figure would be empty.
        drawn = shown.absent == "undefined" or bool(data[name].notnull().any())
        if drawn and not is_final(data, name):
            figure = draw(data, name, self.looks, self.band, log=shown.log)
            pieces.append(self.figure(figure, f"measure_{name}"))
        if not array_axes(data, name):
            pieces.append(tables.html(tables.layout(table)))
        elif is_final(data, name):
            pieces.append(page.paragraph("This final array is in measures.csv."))
        if drawn and name in self.asked.featured:
            pieces.append(self.distribution(name, f"distribution_{name}"))
        return pieces + (self.stopping(name) if drawn and name in self.asked.timed else [])

    def stopping(self, name: str) -> list[str]:
        data, below = self.data, self.asked.below
        figure = plot_stopping(data, name, below, colors=self.colors, labels=self.labels)
        table = stopping_table(data, name, below, count=5)
        cells = tables.stopping_layout(table)
        note = _STOPPING.format(plural(time_units(data)), display(name).name)
        file = quote(f"stopping_{name}", safe="")
        self.files[f"{file}.csv"] = tables.csv(table).encode()
        self.files[f"{file}.tex"] = tables.latex(cells, [note], self.labels).encode()
        return [self.figure(figure, f"stopping_{name}"), page.paragraph(note), tables.html(cells)]

    def provenance(self) -> list[str]:
        cells = releases(self.data)
        return [page.paragraph(_RELEASES), page.facts("Computed by", cells)] if cells else []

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
        self.files[f"{name}.csv"] = tables.csv(table).encode()
        # An array can have thousands of entries, which only the CSV has room for.
        scalars = table[table["entry"].isna()] if "entry" in table else table
        if not scalars.empty:
            source = tables.latex(tables.layout(scalars), notes, self.labels)
            self.files[f"{name}.tex"] = source.encode()
        cells = tables.layout(scalars if shown is None else scalars[scalars.variable.isin(shown)])
        if printed:
            self.printed[name] = tables.terminal(cells, notes)
        return [*map(page.paragraph, notes), tables.html(cells)] if cells else []

    def figure(self, figure: Any, name: str) -> str:
        """Adds PNG and PDF, and returns the image for the page."""
        name = quote(name, safe="")  # A measure or an option may have any name.
        heading = figure.get_suptitle()
        figure.retitle(self.asked.title)
        self.files[f"{name}.png"] = png = as_png(figure)
        # Laying out is slow, and the PDF can keep the layout of the PNG.
        figure.set_layout_engine("none")
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        self.files[f"{name}.pdf"] = pdf.getvalue()
        image = page.image(png, heading, round(100 * figure.get_figwidth()))
        return image if self.asked.title else page.paragraph(heading) + image


def as_png(figure: Figure) -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", dpi=_DPI)
    return image.getvalue()


def _gridded(data: xr.Dataset) -> list[str]:
    """The swept options, less words that set apart agents with different names: algorithms."""
    stems = [stem(label) for label in labels_of(data, "agent")]

    def varies_under_one_name(option: str) -> bool:
        groups = families(data, "agent", [option]).values()
        return any(len({stems[i] for i in group}) < len(group) for group in groups)

    return [
        option
        for option in swept(data, "agent")
        if data[f"agent_{option}"].dtype.kind in "iuf" or varies_under_one_name(option)
    ]


def _sizes(data: xr.Dataset) -> str:
    nouns = {"env": "environment", "agent": "agent", "seed": "seed"}
    sizes = [counted(data.sizes[dim], noun) for dim, noun in nouns.items()]
    lengths = [counted(int(data.episode[-1]), unit) for unit in sorted(set(time_units(data)))]
    return ", ".join([*sizes, " or ".join(lengths)])


def optimal_values(data: xr.Dataset) -> dict[str, str]:
    """What regret is measured against in each environment, from a Dataset as a sweep gives it."""
    if "optimal_value" not in data:
        return {}
    whole, values = complete(data), data.optimal_value
    averaged = " (mean over seeds)" if "seed" in values.dims else ""
    means = values.mean([dim for dim in values.dims if dim != "env"]).values.reshape(-1)
    forms = {"episode": "value {} an episode", "step": "gain {} a step"}
    return {
        env: forms[unit].format(number(mean)) + averaged
        for env, unit, mean in zip(labels_of(whole, "env"), time_units(whole), means, strict=True)
    }


def _setup(data: xr.Dataset, optima: dict[str, str]) -> dict[str, dict[str, str]]:
    """The settings of each environment and agent, and how the results were computed."""
    described = {}
    for dim, title in (("env", "Environments"), ("agent", "Agents")):
        by_label = settings_by_label(data, dim).items()
        described[title] = {label: _describe(options) for label, options in by_label if options}
    return described | {"Optimal policies": optima, "Computation": data.attrs}


def _describe(options: dict[str, Any]) -> str:
    return ", ".join(
        f"{option}={value:.10g}" if isinstance(value, float) else f"{option}={value}"
        for option, value in options.items()
    )
