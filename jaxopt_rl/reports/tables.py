"""A summary laid out for the terminal, a spreadsheet, LaTeX and HTML."""

import io
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd
import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from jaxopt_rl.runner.variables import Variable
from jaxopt_rl.storage.results import TIME_UNIT

from . import text
from .families import UNTUNED, checked, renamed, stem
from .selection import SAMPLED, declared, time_unit
from .summary import Row

Column = tuple[str, Callable[[Row], str]]  # A heading, and the cell of a row.
_WIDTH = 100
_KEYS = ("variable", "env", "episodes", "tuned")  # Rows that agree in these share a table.
_MARK = f" [{UNTUNED}]"
_PERCENTS = {"q05": "5%", "median": "median", "q95": "95%"}


class Table(NamedTuple):
    """One environment's cells, rounded but not yet escaped. The first column holds labels."""

    title: str
    cells: pd.DataFrame


def to_latex(table: pd.DataFrame, *, labels: Mapping[str, str] | None = None) -> str:
    r"""A summary as LaTeX, rounded to the precision that its intervals support.

    It shows the agent, any tuned options, the mean with its margin, any violation of a constraint,
    regret as a share of uniform play's, the 5%, 50% and 95% quantiles, any mean of the worst seeds,
    the exponent and the difference to the best agent. Drop columns or rows from `table` to leave
    them out; `agent` and `mean` must stay. Text from the data is escaped.

    Args:
        table: the result of `rl.summary`.
        labels: names for the agents, which may hold `$mathematics$`, as in `rl.plot`.

    Returns:
        A `tabular` for each environment, under a comment that explains the columns, and says if
        only some agents pooled stages. It needs `\usepackage{booktabs}`.

    Example:
        >>> table = rl.summary(data).drop(columns=["of_random", "q05", "q95", "exponent"])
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
    keys = [name for name in (*_KEYS, "seeds", "agent", "entry") if name in table]
    if table.duplicated(keys).any():
        raise ValueError("An agent has rows that nothing tells apart. Keep 'env' and 'entry'.")
    known = [*map(str, table["agent"].unique()), *table.attrs.get("agents", ())]
    labels = checked("labels", labels, list(dict.fromkeys(known)))
    return latex(layout(table), notes_for(table), labels)


def layout(summary: pd.DataFrame) -> list[Table]:
    """The report's table of each variable and environment, from the columns that are there."""
    return [_table(part, _columns(part)) for part in _parts(summary)]


def means_layout(summaries: list[pd.DataFrame]) -> list[Table]:
    """The means of several variables side by side, where some agent has them."""
    found: dict[tuple[str, int], pd.DataFrame] = {}
    for i, summary in enumerate(summaries):
        for part in (x for x in _parts(summary) if _filled(x, "mean") or x["nan_seeds"].any()):
            title, cells = _table(part, [(f"mean {_variable(part).long_name}", _mean)])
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
    for _, part in stopping.groupby("env", sort=False):
        columns = {}
        for level in part["below"].unique():
            rows = part[part["below"] == level].to_dict("records")
            columns["agent"] = list(map(_label, rows))
            columns[f"to {text.short(level)}"] = list(map(cell, rows))
        found.append(Table(_title(rows[0], [f"{_unit(rows[0])}s"]), pd.DataFrame(columns)))
    return found


def _parts(summary: pd.DataFrame) -> list[pd.DataFrame]:
    keys = [key for key in _KEYS if key in summary]
    return [x for _, x in summary.groupby(keys, sort=False, dropna=False)] if keys else [summary]


def _uneven(part: pd.DataFrame) -> bool:
    """Whether the cells that ran differ in their number of seeds."""
    return "seeds" in part and len(set(part["seeds"]) - {0}) > 1


def _table(part: pd.DataFrame, columns: list[Column]) -> Table:
    rows = part.to_dict("records")
    sizes = [text.counted(rows[0]["episodes"], _unit(rows[0]))] if "episodes" in part else []
    if "seeds" in part and part["seeds"].any():
        seeds = text.counted(part["seeds"].max(), "seed")
        sizes.append(f"up to {seeds}" if _uneven(part) else seeds)
    cells = [[_label(row), *(cell(row) for _, cell in columns)] for row in rows]
    headings = ["agent", *(heading for heading, _ in columns)]
    return Table(_title(rows[0], sizes), pd.DataFrame(cells, columns=headings))


def _title(row: Row, sizes: list[str]) -> str:
    if row.get("sampled") is True and row.get("variable", "regret") == "regret":
        sizes = [*sizes, f"regret {SAMPLED}"]
    return ": ".join(filter(None, [str(row.get("env", "")), ", ".join(sizes)]))


def _label(row: Row) -> str:
    return f"{row['agent']}{_MARK if row.get('untuned') is True else ''}"


def _variable(part: pd.DataFrame) -> Variable:
    name = part["variable"].iloc[0] if "variable" in part else ""
    return declared(name, part.attrs.get("variables", {}).get(name, {}))


def _columns(part: pd.DataFrame) -> list[Column]:
    def shown(name: str, form: str) -> Callable[[Row], str]:
        return lambda row: _or_dash(row[name], form)

    variable = _variable(part)
    columns: dict[str, Column] = {
        **{f"agent_{x}": (x, shown(f"agent_{x}", "g")) for x in _tuned(part)},
        "entry": ("entry", shown("entry", "g")),
        **({"seeds": ("seeds", shown("seeds", ","))} if _uneven(part) else {}),
        "mean": (f"mean {variable.long_name}".strip(), _mean),
        "violation": ("mean violation", lambda row: _interval(row, "violation")),
        "of_random": ("of random", _number("of_random")),
        **{name: (heading, _number(name)) for name, heading in _PERCENTS.items()},
        "worst_mean": (_tail_heading(part), _number("worst_mean")),
        "exponent": ("exponent", shown("exponent", "z.2f")),
        "difference": ("below best" if variable.better == "higher" else "above best", _difference),
    }
    # Joined summaries, and environments of different kinds, leave whole columns empty.
    return [x for name, x in columns.items() if name == "mean" or _filled(part, name)]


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


def _number(name: str) -> Callable[[Row], str]:
    return lambda row: "-" if pd.isna(row[name]) else text.number(row[name])


def _interval(row: Row, name: str) -> str:
    if pd.isna(row[name]):
        return "-"
    return text.with_margin(row[name], row.get(f"{name}_margin", math.nan))


def _mean(row: Row) -> str:
    return str(row.get("remark") or "NaN") if pd.isna(row["mean"]) else _interval(row, "mean")


def _difference(row: Row) -> str:
    if row.get("best"):
        return "best, but violates" if row.get("violation", 0) > 0 else "best"
    gap, paired = _interval(row, "difference"), row.get("paired_seeds", math.nan)
    if math.isnan(row["mean"]) or not paired < row.get("seeds", math.inf):
        return gap
    return f"{gap} ({text.counted(int(paired), 'seed')})" if paired else "no shared seed"


def _or_dash(value: Any, form: str) -> str:
    if isinstance(value, str | tuple):
        return str(value) or "-"
    return "-" if pd.isna(value) else format(value, form)


def notes_for(summary: pd.DataFrame) -> list[str]:
    """The paragraphs that go with a summary's tables."""
    return [*_pooling(summary), key(summary)]


def _pooling(summary: pd.DataFrame) -> list[str]:
    """A note on the environments in which some agents pooled stages, and others did not."""
    if "pooled" not in summary:
        return []
    ran = summary[summary["seeds"] > 0] if "seeds" in summary else summary
    places = defaultdict(list)
    for env, part in ran.groupby("env", sort=False) if "env" in ran else [("this table", ran)]:
        pooled, unpooled = (_agents(part, part["pooled"] == word) for word in ("true", "false"))
        if pooled and unpooled:
            places[f"{pooled} pooled stages; {unpooled} did not"].append(str(env))
    found = " ".join(f"In {', '.join(envs)}: {finding}." for finding, envs in places.items())
    return [f"{found} pooled=False compares like with like."] if found else []


def _agents(part: pd.DataFrame, chosen: pd.Series) -> str:
    """The chosen agents. A grid that is chosen whole goes by its name alone."""
    others = {stem(str(label)) for label in part["agent"][~chosen]}
    labels = map(str, part["agent"][chosen])
    return ", ".join(dict.fromkeys(x if stem(x) in others else stem(x) for x in labels))


def key(summary: pd.DataFrame) -> str:
    """What the columns of a summary's tables mean."""
    single = "seeds" in summary and summary["seeds"].max() == 1
    units = set(map(time_unit, summary.get(TIME_UNIT, [None])))
    time = min(units) if len(units) == 1 else "time"
    fit = f"mean regret ~ {time}^b over the second half of the {text.plural(units)}"
    sentences = [
        ("mean_margin", "± is a 95% t interval."),
        ("of_random", "Of random is mean regret as a share of uniform play's."),
        ("median", "5%, median and 95% are quantiles over seeds."),
        ("worst_mean", "A highest or lowest share is the mean of those seeds, rounded up."),
        ("violation", declared("violation", {}).comment),
        ("exponent", f"The exponent b fits {fit}, if that mean is positive."),
        ("difference", "The last column is the difference to the best agent, paired by seed."),
        ("violation", "Agents that keep the constraint rank first, and others by their violation."),
        ("tuned", "Tuned options were chosen on other seeds than these."),
    ]
    words = " ".join(sentence for column, sentence in sentences if _filled(summary, column))
    return f"One seed gives no interval. {words}" if single else words


def terminal(tables: list[Table], notes: list[str]) -> str:
    """Plain text. Long labels fold to fit 100 columns, and numbers are never cut."""
    rows = [[list(map(text.printable, row)) for row in _rows(table)] for table in tables]
    numbers = max(
        sum(2 + max(map(cell_len, column)) for column in list(zip(*cells, strict=True))[1:])
        for cells in rows
    )
    output = io.StringIO()
    width = max(_WIDTH, numbers + 32)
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


def csv(summary: pd.DataFrame) -> bytes:
    """Every column, unrounded. Where a row's numbers are empty, its `remark` says why."""
    cells = summary.astype(object).map(
        lambda cell: text.for_spreadsheet(cell) if isinstance(cell, str) else cell
    )
    return cells.to_csv(index=False, lineterminator="\n").encode()


def latex(tables: list[Table], notes: list[str], labels: Mapping[str, str]) -> str:
    """A booktabs `tabular` for each table, so that pages can break between them."""
    note = " ".join([r"Needs \usepackage{booktabs}.", *notes])
    comment = textwrap.wrap(text.printable(note), _WIDTH - 2)
    body = "\n\n\\medskip\n".join(_tabular(table, labels) for table in tables)
    return "".join(f"% {line}\n" for line in comment) + body + "\n"


def _tabular(table: Table, labels: Mapping[str, str]) -> str:
    def line(label: str, others: list[str]) -> str:
        cells = [re.sub(r"^-(?=\d)", "$-$", text.for_latex(cell)) for cell in others]
        return " & ".join([label, *cells]) + r" \\"

    def name(marked: str) -> str:
        given, rest = renamed(label := marked.removesuffix(_MARK), labels, shown)
        return text.for_latex_with_math(given) + text.for_latex(rest + marked[len(label) :])

    header, *body = _rows(table)
    shown = [row[0].removesuffix(_MARK) for row in body]
    title = rf"\multicolumn{{{len(header)}}}{{l}}{{{text.for_latex(table.title)}}} \\"
    lines = [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\toprule"]
    lines += [*([title] if table.title else []), line(header[0], header[1:]), r"\midrule"]
    lines += [line(name(label), others) for label, *others in body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def html(tables: list[Table]) -> str:
    return "\n".join(
        f'<h4>{text.for_html(title)}</h4>\n<div class="scroll">'
        + cells.map(text.printable).rename(columns=text.printable).to_html(index=False, border=0)
        + "</div>"
        for title, cells in tables
    )
