"""The sections of the report's page, with the figures and tables in each."""

import io
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import pandas as pd
import xarray as xr
from matplotlib import rc_context
from matplotlib.figure import Figure

from . import page, tables
from .curves import draw
from .estimates import Band, describe_band
from .finals import plot_distribution, plot_option
from .looks import Looks
from .names import parse_label
from .releases import releases
from .selections import array_axes, has_bound, included, is_final, labels_of, recorded
from .settings import settings, swept
from .summary import summary
from .text import counted
from .tuning import tune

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
_RELEASES = "Several releases computed these results, and they may differ in draws and last bits."


class Report:
    """Each section returns its pieces of HTML, and leaves its files in `files`."""

    def __init__(
        self,
        data: xr.Dataset,
        measures: list[str],
        band: Band,
        colors: Mapping[str, Any],
        labels: Mapping[str, str],
    ) -> None:
        describe_band(band, included(data))
        self.data, self.measures, self.band = data, measures, band
        self.colors, self.labels, self.looks = colors, labels, Looks(data, colors, labels)
        self.files: dict[str, bytes] = {}
        self.printed: dict[str, str] = {}

    def document(self, over: list[str], by: str, maximize: bool, width: float | None) -> str:
        """The whole page."""
        data = self.data
        with rc_context({} if width is None else {"figure.figsize": (width, width)}):
            # Tuning comes first, since it can still refuse the options.
            tuned = self.tuned(over, by, maximize)
            sections = {
                "Final regret": self.table(summary(data), "summary", printed=True),
                "Regret curves": self.curves(),
                "Swept options": self.options(by),
                "Tuned agents": tuned,
                "Spread over seeds": [
                    self.figure(plot_distribution(data, self.looks), "distribution")
                ],
                "Regret bound": self.bound(),
                "Measures": self.measured(),
                "Releases": self.provenance(),
                "Setup": [page.facts(name, part) for name, part in _setup(data).items() if part],
            }
        return page.page(_sizes(data), {name: part for name, part in sections.items() if part})

    def curves(self) -> list[str]:
        return [
            self.figure(draw(self.data, "regret", self.looks, self.band, log=log), name)
            for name, log in (("regret", False), ("regret_log", True))
        ]

    def options(self, by: str) -> list[str]:
        return [
            self.figure(plot_option(self.data, dim, x, by, self.looks, self.band), f"by_{dim}_{x}")
            for dim in ("agent", "env")
            for x in swept(self.data, dim)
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
        pieces = self.table(summary(best), "tuned", [method, *notices], printed=True)
        pieces.append(self.figure(figure, "regret_tuned"))
        if self.measures:
            table = pd.concat(summary(best, name) for name in self.measures)
            pieces += self.table(table, "tuned_measures", shown=[by], printed=by != "regret")
        return pieces

    def bound(self) -> list[str]:
        if not has_bound(self.data):
            return []
        figure = draw(self.data, "regret", self.looks, self.band, log=True, bound=True)
        audit = tables.html(tables.audit_layout(summary(self.data)))
        return [page.paragraph(_BOUND), audit, self.figure(figure, "regret_bound")]

    def measured(self) -> list[str]:
        data = self.data
        arrays = [x for x in recorded(data) if is_final(data, x) and array_axes(data, x)]
        omitted = ", ".join(x for x in arrays if x not in self.measures)
        note = f"Final arrays that are not shown: {omitted}. --variable adds one to measures.csv."
        pieces = [page.paragraph(note)] if omitted else []
        if not self.measures:
            return pieces
        parts = {name: summary(data, name) for name in self.measures}
        self.table(pd.concat(parts.values()), "measures", shown=[])
        pieces.insert(0, page.paragraph(f"{tables.key(parts[self.measures[0]])} {_MEASURES}"))
        for name, table in parts.items():
            pieces.append(page.heading(name))
            if not is_final(data, name):
                figure = draw(data, name, self.looks, self.band)
                pieces.append(self.figure(figure, f"measure_{name}"))
            elif name in arrays:
                pieces.append(page.paragraph("This final array is in measures.csv."))
            if not array_axes(data, name):
                pieces.append(tables.html(tables.layout(table)))
        return pieces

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

    def figure(self, figure: Figure, name: str) -> str:
        """Adds PNG and PDF, and returns the image for the page."""
        name = quote(name, safe="")  # A measure or an option may have any name.
        self.files[f"{name}.png"] = png = as_png(figure)
        # Laying out is slow, and the PDF can keep the layout of the PNG.
        figure.set_layout_engine("none")
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        self.files[f"{name}.pdf"] = pdf.getvalue()
        return page.image(png, figure.get_suptitle(), round(100 * figure.get_figwidth()))


def as_png(figure: Figure) -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", dpi=_DPI)
    return image.getvalue()


def _gridded(data: xr.Dataset) -> list[str]:
    """The swept options, less words that no label names: those tell algorithms apart."""
    named = {option for label in labels_of(data, "agent") for option in parse_label(label)[1]}
    return [x for x in swept(data, "agent") if x in named or data[f"agent_{x}"].dtype.kind in "iuf"]


def _sizes(data: xr.Dataset) -> str:
    nouns = {"env": "environment", "agent": "agent", "seed": "seed"}
    sizes = [counted(data.sizes[dim], noun) for dim, noun in nouns.items()]
    return ", ".join([*sizes, counted(int(data.episode[-1]), "episode")])


def _setup(data: xr.Dataset) -> dict[str, dict[str, str]]:
    """The settings of each environment and agent, and how the results were computed."""
    described = {}
    for dim, title in (("env", "Environments"), ("agent", "Agents")):
        options = settings(data, dim)
        lines = {label: _describe(options, i) for i, label in enumerate(labels_of(data, dim))}
        described[title] = {label: line for label, line in lines.items() if line}
    return described | {"Computation": data.attrs}


def _describe(options: dict[str, list], position: int) -> str:
    values = {option: column[position] for option, column in options.items()}
    return ", ".join(
        f"{option}={value:.10g}" if isinstance(value, float) else f"{option}={value}"
        for option, value in values.items()
        if value is not None
    )
