"""From a CSV or TSV file to the columns that play a role, each cell with its line."""

import array
import csv
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files import csv_cells, roles
from jaxopt_rl.files.csv_cells import Column, clean
from jaxopt_rl.files.csv_headers import ColumnSearch, Header
from jaxopt_rl.files.options import spell_option
from jaxopt_rl.files.roles import titled

SEPARATORS = {".csv": ",", ".tsv": "\t"}
MAX_BYTES = 2**28
_TITLE_LINES = 100  # the header is among this many lines

Lines = Iterator[tuple[int, list[str]]]


@dataclasses.dataclass(frozen=True)
class CsvTable:
    """A table's columns, under the names of their roles."""

    columns: dict[str, Column]
    titles: dict[str, str]  # the file's own title for each role
    header: Header
    others: list[str]  # the titles of the columns that have no role
    leftovers: list[str]  # those of them that may belong to the model

    def numbers(self, *names: str) -> list[np.ndarray]:
        return csv_cells.numbers([self.columns[role] for role in names], self.header.separator)

    def by_row(self, names: list[str], index: Any, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Tables of those of these roles that it has. Lines with one `index` must agree."""
        parts = {}
        for role in self.columns.keys() & set(names):
            column = self.columns[role]
            values = csv_cells.chances(column) if role == "initial" else csv_cells.flags(column)
            parts[role] = np.zeros(shape, values.dtype)
            parts[role][index] = values
            if (clash := parts[role][index] != values).any():
                raise ValueError(
                    f"The {role} on line {column.lines[clash][0]} differs from that of a later "
                    f"line for the same {'action' if len(shape) > 1 else 'state'}."
                )
        return parts

    @property
    def advice(self) -> str:
        """For rows that conflict: another column may be what tells them apart."""
        if not self.others:
            return ""
        return (
            f"If a column ({', '.join(self.others)}) tells several models apart, keep one with "
            f"{spell_option('where', {'NAME': 'VALUE'})}."
        )


def is_table(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in SEPARATORS


def read(
    path: Path, search: ColumnSearch, where: Mapping[str, Any] | None, *, second: bool
) -> CsvTable:
    """The rows that `where` keeps. A second file need not have the columns that it tests."""
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise ValueError(f"The table has {size:,} bytes; the limit is {MAX_BYTES:,}.")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return parse(file, search, where, second=second)


def parse(
    file: Iterator[str], search: ColumnSearch, where: Mapping[str, Any] | None, *, second: bool
) -> CsvTable:
    """As `read`, from the lines of a text."""
    try:
        top = list(itertools.islice(file, _TITLE_LINES))
        header = search.header(top)
        rows = _rows(itertools.chain(top[header.above :], file), header)
        tests = _tests(where or {}, header.titles, second)
        for place, wanted in tests.items():
            rows = _kept(rows, header.titles[place], place, wanted)
        places = search.places(header.titles)
        used = {*places.values(), *tests, *search.ignored(header.titles)}
        others = {i: x for i, x in enumerate(header.titles) if x.strip("_") and i not in used}
        columns = _collect(rows, {place: role for role, place in places.items()} | others)
    except UnicodeDecodeError:
        raise ValueError("The file is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise ValueError(f"The file is not a CSV or TSV table: {error}.") from None
    if "reward" in search.required:
        roles.check_no_costs(header.titles[places["reward"]], search.options)
    # Any column, under another title, may be the one that `where` did not find in a second file.
    untested = len(tests) < len(where or ())
    leftovers = [x for place, x in others.items() if untested or _may_belong(columns[place])]
    found = {role: columns[x] for role, x in places.items() if not search.options.replaces(role)}
    titles = {role: header.titles[place] for role, place in places.items()}
    return CsvTable(found, titles, header, list(others.values()), leftovers)


def _may_belong(column: Column) -> bool:
    """Whether a leftover holds numbers or flags, other than a row index or a discount of 1."""
    word, values = roles.plain(column.name), np.array([*map(csv_cells.number, column.texts)])
    distinct = len(values) == len(column.codes)
    counts = distinct and len(values) > 2 and values[0] in (0, 1) and (np.diff(values) == 1).all()
    if counts or (distinct and word in roles.words(roles.COUNTERS)):
        return False
    if roles.is_discount(word) and (values == 1).all():
        return False
    filled = np.array([bool(text) for text in column.texts])
    plain = ~np.isnan(values) | [text.lower() in csv_cells.FLAGS for text in column.texts]
    return bool(filled.any() and plain[column.codes][filled[column.codes]].mean() >= 0.5)


def _rows(file: Iterable[str], header: Header) -> Lines:
    """The rows that hold data, as wide as the header, with their first lines."""
    # Without `strict`, a quote left open would swallow the rows below it.
    reader = csv.reader(file, delimiter=header.separator, skipinitialspace=True, strict=True)
    width = max(place for place, title in enumerate(header.titles) if title) + 1
    line = header.above + 1
    try:
        for row in reader:
            if "".join(row[width:]).strip():
                raise ValueError(
                    f"Line {line} has more cells than the header's {width}. A cell that contains "
                    "the separator, as in a decimal comma, needs quotes."
                )
            if "".join(row[1:]).strip() or (row and row[0].strip()[:1] not in ("", "#")):
                yield line, row + [""] * (width - len(row))
            line = header.above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Line {line} cannot be read ({error}). Check its quotes.") from None


def _tests(where: Mapping[str, Any], titles: list[str], second: bool) -> dict[int, Any]:
    tests: dict[int, Any] = {}
    for title, wanted in where.items():
        if not isinstance(wanted, str | int | float | np.generic):
            raise ValueError(f"where takes one value for {title!r}, not {wanted!r}.")
        places = titled(titles, str(title))
        if len(places) > 1 or not (places or second):
            hint = checks.nearest(title, filter(None, titles))
            raise ValueError(f"where needs one column called {title!r}. {hint}")
        tests |= dict.fromkeys(places, wanted)
    return tests


def _kept(rows: Lines, title: str, place: int, wanted: Any) -> Lines:
    @functools.cache
    def value(cell: str) -> Any:
        """What a cell means, however a spreadsheet has rewritten it."""
        text = clean(cell)
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if text.isdecimal():  # as an int, since a float would round a long identifier
            return int(text)
        return text if np.isnan(found := csv_cells.number(text)) else found

    target, others, found = value(str(wanted)), dict[str, None](), None
    for line, row in rows:
        if value(row[place]) == target:
            found = found or row[place]
            if row[place] != found and clean(row[place]) != clean(found):
                raise ValueError(
                    f"The {title} {row[place]!r} on line {line} looks like {found!r} above it. "
                    "Spell them alike, or clearly apart."
                )
            yield line, row
        elif value(row[place]) == "":  # as below a merged cell
            raise ValueError(f"Line {line} has no {title}, so it may belong to any model.")
        elif len(others) < 10:
            others[clean(row[place])] = None
    if not found:
        raise ValueError(f"No row has {title} = {wanted!r}; it is {', '.join(others) or 'empty'}.")


def _collect(rows: Lines, names: dict[int, str]) -> dict[int, Column]:
    seen: dict[int, dict[str, int]] = {place: {} for place in names}
    codes = {place: array.array("i") for place in names}
    lines = array.array("i")
    for line, row in rows:
        lines.append(line)
        for place, texts in seen.items():
            codes[place].append(texts.setdefault(row[place], len(texts)))
    if not lines:
        raise ValueError("The table has a header but no rows.")
    return {
        place: Column(name, list(map(clean, seen[place])), np.array(codes[place]), np.array(lines))
        for place, name in names.items()
    }
