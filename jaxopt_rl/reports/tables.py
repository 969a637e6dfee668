"""A summary laid out for the terminal, a spreadsheet, LaTeX and HTML."""

import io
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd
import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from jaxopt_rl.storage.results import TIME_UNIT

from . import text
from .caveats import caveats
from .displays import VIOLATION, display
from .estimates import LEVELS
from .names import checked, renamed
from .selections import time_unit

Row = dict[Any, Any]
Column = tuple[str, Callable[[Row], str]]  # A heading, and the cell of a row.
_WIDTH = 100
_KEYS = ("variable", "env", "episodes", "seeds")  # Rows that agree in these share a table.
_PERCENTS = {"q05": "5%", "median": "median", "q95": "95%"}


class Table(NamedTuple):
    """One environment's cells, rounded but not yet escaped. The first column holds labels."""

    title: str
    cells: pd.DataFrame


def to_latex(table: pd.DataFrame, *, labels: Mapping[str, str] | None = None) -> str:
    r"""A summary as LaTeX, rounded to the precision that its intervals support.

    It shows the agent, any tuned options, the mean with its margin, any violation of a constraint,
    the 5%, 50% and 95% quantiles, any mean of the worst seeds, the exponent and the difference to
    the best agent. Drop columns or rows from `table` to leave them out; `agent` and `mean` must
    stay. Text from the data is escaped.

    Args:
        table: the result of `rl.summary`.
        labels: names for the agents, which may hold `$mathematics$`, as in `rl.plot`.

    Returns:
        A `tabular` for each environment, under a comment that explains the columns, and says if
        the best agent violates a constraint, only some agents pooled stages, or some cells are
        outdated. It needs `\usepackage{booktabs}`.

    Example:
        >>> table = rl.summary(data).drop(columns=["q05", "q95", "exponent"])
        >>> print(next(line for line in rl.to_latex(table).splitlines() if "&" in line))
        agent & mean regret & median & above best \\
    """
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"Expected the DataFrame from rl.summary, not a {type(table).__name__}.")
    table = table.reset_index(drop=not any(table.index.names))
    if missing := [name for name in ("agent", "mean") if name not in table]:
        raise ValueError(f"This table has no column '{missing[0]}'. Pass the result of rl.summary.")
    if table.empty:
        raise ValueError("This table has no rows.")
    if table.duplicated(list(table.columns.intersection([*_KEYS, "agent", "entry"]))).any():
        raise ValueError("An agent has rows that nothing tells apart. Keep 'env' and 'entry'.")
    known = [*map(str, table["agent"].unique()), *table.attrs.get("agents", ())]
    labels = checked("labels", labels, list(dict.fromkeys(known)))
    return latex(layout(table), notes_for(table), labels)


def layout(summary: pd.DataFrame) -> list[Table]:
    """The report's table of each variable and environment, from the columns that are there."""
    return [_table(part, _columns(part)) for part in _parts(summary)]


def audit_layout(summary: pd.DataFrame) -> list[Table]:
    """Final regret beside its bound, and how often the bound's premises held."""

    def share(row: Row, name: str) -> str:
        # A count, because a percentage would round a few failures away.
        held = row.get(name, math.nan) * row["seeds"]
        return "-" if math.isnan(held) else f"{round(held):,} of {row['seeds']:,}"

    columns: list[Column] = [
        ("mean regret", lambda row: _not_run(row) or text.number(row["mean"])),
        ("mean bound", lambda row: "-" if math.isnan(row["bound"]) else text.number(row["bound"])),
        ("optimism held", lambda row: share(row, "optimism")),
        ("model in set", lambda row: share(row, "covered")),
    ]
    return [_table(part, columns) for part in _parts(summary)]


def means_layout(summaries: list[pd.DataFrame]) -> list[Table]:
    """The means of several variables side by side, a few to a table."""
    found: dict[tuple[str, int], pd.DataFrame] = {}
    for i, summary in enumerate(summaries):
        heading = f"mean {display(summary['variable'].iloc[0]).name}"
        for part in _parts(summary):
            title, cells = _table(part, [(heading, _mean)])
            if (place := (title, i // 3)) in found:
                cells = pd.concat([found[place], cells.iloc[:, 1:]], axis=1)
            found[place] = cells
    return [Table(title, cells) for (title, _), cells in found.items()]


def stopping_layout(stopping: pd.DataFrame) -> list[Table]:
    """The median stopping time of each agent, with a column for each accuracy."""

    def cell(row: Row) -> str:
        if row["remark"]:
            return row["remark"]
        time = "never" if math.isinf(row["median"]) else f"{row['median']:,.0f}"
        count = f" ({row['never']:,} of {row['seeds']:,})"
        return time + (count if row["never"] or row["missing_seeds"] else "")

    found = []
    for env, part in stopping.groupby("env", sort=False):
        columns = {"agent": list(part["agent"].unique())}
        for level in part["below"].unique():
            rows = part[part["below"] == level]
            columns[f"to {text.short(level)}"] = list(map(cell, rows.to_dict("records")))
        title = f"{env}: {part[TIME_UNIT].iloc[0]}s" if TIME_UNIT in part else str(env)
        found.append(Table(title, pd.DataFrame(columns)))
    return found


def _parts(summary: pd.DataFrame) -> list[pd.DataFrame]:
    keys = [_swept_seeds(summary) if x == "seeds" else summary[x] for x in _KEYS if x in summary]
    return [part for _, part in summary.groupby(keys, sort=False)] if keys else [summary]


def _swept_seeds(summary: pd.DataFrame) -> pd.Series:
    """The seeds that a complete cell has."""
    if "missing_seeds" not in summary:
        return summary["seeds"]
    # Joining summaries leaves NaN for those that were complete.
    return summary["seeds"] + summary["missing_seeds"].fillna(0).astype(int)


def _uneven(summary: pd.DataFrame) -> bool:
    """Whether a cell has some seeds, but not all."""
    return "seeds" in summary and bool(
        summary["seeds"].between(0, _swept_seeds(summary), "neither").any()
    )


def _table(part: pd.DataFrame, columns: list[Column]) -> Table:
    rows = part.to_dict("records")
    sizes = [text.counted(rows[0]["episodes"], _unit(rows[0]))] if "episodes" in part else []
    if "seeds" in part:
        seeds = text.counted(_swept_seeds(part).iloc[0], "seed")
        sizes.append(f"up to {seeds}" if _uneven(part) else seeds)
    title = ": ".join(filter(None, [str(rows[0].get("env", "")), ", ".join(sizes)]))
    cells = [[str(row["agent"]), *(cell(row) for _, cell in columns)] for row in rows]
    return Table(title, pd.DataFrame(cells, columns=["agent", *(name for name, _ in columns)]))


def _columns(part: pd.DataFrame) -> list[Column]:
    def shown(name: str, form: str) -> Callable[[Row], str]:
        return lambda row: _or_dash(row[name], form)

    def level(name: str) -> Callable[[Row], str]:
        return lambda row: "-" if _undefined(row) else text.number(row[name])

    variable = part["variable"].iloc[0] if "variable" in part else ""
    columns = {
        **{f"agent_{x}": (x, shown(f"agent_{x}", "g")) for x in _tuned(part)},
        **({"entry": ("entry", shown("entry", "g"))} if _filled(part, "entry") else {}),
        **({"seeds": ("seeds", shown("seeds", ","))} if _uneven(part) else {}),
        "mean": (f"mean {display(variable).name}".strip(), _mean),
        **({VIOLATION: ("mean violation", _violation)} if _filled(part, VIOLATION) else {}),
        **{name: (heading, level(name)) for name, heading in _PERCENTS.items()},
    }
    if _filled(part, "worst_mean"):
        columns["worst_mean"] = _tail_heading(part), level("worst_mean")
    if variable in ("regret", ""):
        columns["exponent"] = "exponent", shown("exponent", "z.2f")
        columns["difference"] = "above best", _difference
    return [column for name, column in columns.items() if name in part]


def _tail_heading(part: pd.DataFrame) -> str:
    """Names the tail, since the reader cannot otherwise tell which was taken for the worst."""
    row = part.iloc[0]
    share = f" {100 * row['worst_share']:g}%" if "worst_share" in row else ""
    return f"{row.get('worst_tail', 'worst')}{share}"


def _filled(summary: pd.DataFrame, name: str) -> bool:
    return name in summary and bool(summary[name].notna().any())


def _tuned(summary: pd.DataFrame) -> list[str]:
    lists = summary["tuned"].dropna().unique() if "tuned" in summary else []
    return list(dict.fromkeys(option for options in lists for option in options.split(",")))


def _unit(row: Row) -> str:
    return time_unit(row.get(TIME_UNIT))


def _not_run(row: Row) -> str:
    return text.not_run(row.get("episodes_played", 0), _unit(row)) if row.get("seeds") == 0 else ""


def _undefined(row: Row) -> bool:
    return 0 in (row.get("nan_seeds"), row.get("seeds")) and math.isnan(row["mean"])


def _mean(row: Row) -> str:
    if _undefined(row):
        return _not_run(row) or display(row.get("variable", "")).absent
    if row.get("nan_seeds"):
        return f"NaN in {text.counted(row['nan_seeds'], 'seed')}"
    return text.with_margin(row["mean"], row.get("mean_margin", math.nan))


def _violation(row: Row) -> str:
    if _not_run(row):
        return "-"
    return text.with_margin(row[VIOLATION], row.get("violation_margin", math.nan))


def _difference(row: Row) -> str:
    if _not_run(row):
        return "-"
    if row.get("best"):
        return "best, but violates" if row.get(VIOLATION, 0) > 0 else "best"
    gap = text.with_margin(row["difference"], row.get("difference_margin", math.nan))
    paired = row.get("paired_seeds", math.nan)
    if math.isnan(row["mean"]) or not paired < row.get("seeds", math.inf):
        return gap
    return f"{gap} ({text.counted(int(paired), 'seed')})" if paired else "no shared seed"


def _or_dash(value: Any, form: str) -> str:
    if isinstance(value, str | tuple):
        return str(value) or "-"
    return "-" if pd.isna(value) else format(value, form)


def notes_for(summary: pd.DataFrame) -> list[str]:
    """The paragraphs that go with a summary's tables."""
    return [*caveats(summary), key(summary)]


def key(summary: pd.DataFrame) -> str:
    """What the columns of a summary's tables mean."""
    single = "seeds" in summary and summary["seeds"].max() == 1
    units = set(map(time_unit, summary.get(TIME_UNIT, [None])))
    time = min(units) if len(units) == 1 else "time"
    fit = f"mean regret ~ {time}^b over the second half of the {text.plural(units)}"
    sentences = {
        "One seed gives no interval.": single,
        "± is a 95% t interval.": _filled(summary, "mean_margin"),
        "5%, median and 95% are quantiles over seeds.": not single and _filled(summary, "median"),
        "A highest or lowest share is the mean of that share of the seeds, rounded up.": (
            _filled(summary, "worst_mean")
        ),
        display(VIOLATION).note: _filled(summary, VIOLATION),
        f"The exponent b fits {fit}.": "exponent" in summary,
        "There is none unless that mean is positive throughout.": (
            "exponent" in summary and (_filled(summary, VIOLATION) or (summary["mean"] < 0).any())
        ),
        "Above best is the difference, paired by seed, to the agent with the lowest mean.": (
            "difference" in summary
        ),
        "Each row is over the seeds that ran this far.": _uneven(summary),
        "Tuned options were chosen on other seeds than these.": _filled(summary, "tuned"),
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def terminal(tables: list[Table], notes: list[str]) -> str:
    """Plain text. Labels fold to fit 100 columns, and numbers are never cut."""
    rows = [[list(map(text.printable, row)) for row in _rows(table)] for table in tables]
    numbers = max(
        sum(2 + max(map(cell_len, column)) for column in list(zip(*cells, strict=True))[1:])
        for cells in rows
    )
    output = io.StringIO()
    width = max(_WIDTH, numbers + 20)
    console = Console(file=output, width=width, color_system=None, force_jupyter=False)
    for table, (header, *body) in zip(tables, rows, strict=True):
        grid = rich.table.Table(box=None, padding=(0, 0, 0, 2), pad_edge=False)
        grid.add_column(Text(header[0]), overflow="fold")
        for heading in header[1:]:
            grid.add_column(Text(heading), justify="right", no_wrap=True)
        for row in body:
            grid.add_row(*map(Text, row))
        console.print(Text(text.printable(table.title)), grid, "", sep="\n")
    for note in notes:
        console.print(Text(text.printable(note)), width=_WIDTH)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _rows(table: Table) -> Iterator[list[str]]:
    yield list(table.cells.columns)
    yield from table.cells.to_numpy().tolist()


def csv(summary: pd.DataFrame) -> str:
    """Every column, unrounded. A cell is NaN where a run was, and empty where it has no value."""
    cells = summary.astype(object).map(
        lambda cell: text.for_spreadsheet(cell) if isinstance(cell, str) else cell
    )
    measured = summary.columns.intersection(["mean", *LEVELS, "worst_mean", "difference"])
    for name in measured:
        paired = name == "difference" and "paired_seeds" in summary
        ran = summary["paired_seeds" if paired else "seeds"] > 0
        cells[name] = cells[name].mask(ran & summary[name].isna(), "NaN")
    return cells.to_csv(index=False, lineterminator="\n")


def latex(tables: list[Table], notes: list[str], labels: Mapping[str, str]) -> str:
    """A booktabs `tabular` for each table, so that pages can break between them."""
    note = " ".join([r"Needs \usepackage{booktabs}.", *notes])
    comment = textwrap.wrap(text.printable(note), _WIDTH - 2)
    body = "\n\n\\medskip\n".join(_tabular(table, labels) for table in tables)
    return "".join(f"% {line}\n" for line in comment) + body + "\n"


def _tabular(table: Table, labels: Mapping[str, str]) -> str:
    def line(given: str, label: str, *others: str) -> str:
        cells = [re.sub(r"^-(?=\d)", "$-$", text.for_latex(cell)) for cell in others]
        return (
            " & ".join([text.for_latex_with_math(given) + text.for_latex(label), *cells]) + r" \\"
        )

    header, *body = _rows(table)
    shown = [row[0] for row in body]
    title = rf"\multicolumn{{{len(header)}}}{{l}}{{{text.for_latex(table.title)}}} \\"
    return "\n".join(
        [
            rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
            r"\toprule",
            *([title] if table.title else []),
            line("", *header),
            r"\midrule",
            *(line(*renamed(label, labels, shown), *others) for label, *others in body),
            r"\bottomrule",
            r"\end{tabular}",
        ]
    )


def html(tables: list[Table]) -> str:
    return "\n".join(
        f'<h4>{text.for_html(title)}</h4>\n<div class="scroll">'
        + cells.map(text.printable).rename(columns=text.printable).to_html(index=False, border=0)
        + "</div>"
        for title, cells in tables
    )
