"""From a CSV or TSV file to the columns that play a role, each cell with its line."""

import array
import csv
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files import csv_cells
from jaxopt_rl.files.csv_cells import Column, clean
from jaxopt_rl.files.csv_headers import ColumnSearch, Header, titled
from jaxopt_rl.files.options import spell_option
from jaxopt_rl.files.roles import COLUMNS

SEPARATORS = {".csv": ",", ".tsv": "\t"}
MAX_BYTES = 2**28
_TITLE_LINES = 100  # the header is among this many lines
_HOW_TO_USE = f"To give a column a role, pass {spell_option('names', {'ROLE': 'NAME'})}."

Lines = Iterator[tuple[int, list[str]]]


@dataclasses.dataclass(frozen=True)
class CsvTable:
    """A table's columns, under the names of their roles."""

    columns: dict[str, Column]
    header: Header
    ignored: list[str]  # the other columns' titles
    untested: list[str]  # the titles in `where` that a second file lacks

    def numbers(self, *roles: str) -> list[np.ndarray]:
        return csv_cells.numbers([self.columns[role] for role in roles], self.header.separator)

    @property
    def advice(self) -> str:
        """For rows that conflict: an ignored column may be what tells them apart."""
        if not self.ignored:
            return ""
        return (
            f"If a column ({', '.join(self.ignored)}) tells several models apart, keep one with "
            f"{spell_option('where', {'NAME': 'VALUE'})}. {_HOW_TO_USE}"
        )

    def check_names(self, names: dict[str, str], *roles: str) -> None:
        """Refuse a title that the user gave for one of these roles, if the table lacks it."""
        for role in roles:
            if role in names and not titled(self.header.titles, names[role]):
                hint = checks.nearest(names[role], filter(None, self.header.titles))
                raise ValueError(f"The table has no {names[role]!r} for the {role}. {hint}")

    def notice_ignored(self, *unused: str) -> None:
        if not (ignored := ", ".join(map(repr, [*self.ignored, *unused]))):
            return
        notice = f"Ignored the column(s) {ignored}; a table has {', '.join(COLUMNS)}. {_HOW_TO_USE}"
        if untested := ", ".join(map(repr, self.untested)):
            notice += (
                f" where was not applied to the rewards, which have no column {untested}: if one "
                "of theirs tells the models apart, give it that title."
            )
        warnings.warn(notice, stacklevel=2)


def is_table(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in SEPARATORS


def read(
    path: Path, search: ColumnSearch, where: Mapping[str, Any] | None, *, second: bool
) -> CsvTable:
    """The rows that `where` keeps. A second file need not have the columns that it tests."""
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise ValueError(f"The table has {size:,} bytes; the limit is {MAX_BYTES:,}.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            top = list(itertools.islice(file, _TITLE_LINES))
            header = search.header(top)
            rows = _rows(itertools.chain(top[header.above :], file), header)
            tests = _tests(where or {}, header.titles, second)
            for place, wanted in tests.items():
                rows = _kept(rows, header.titles[place], place, wanted)
            places = search.places(header.titles)
            columns = _collect(rows, places)
    except UnicodeDecodeError:
        raise ValueError("The file is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise ValueError(f"The file is not a CSV or TSV table: {error}.") from None
    used = {*places.values(), *tests}
    ignored = [x for i, x in enumerate(header.titles) if x not in ("", "_") and i not in used]
    untested = [str(x) for x in where or () if not titled(header.titles, str(x))]
    return CsvTable(columns, header, ignored, untested)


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


def _collect(rows: Lines, places: dict[str, int]) -> dict[str, Column]:
    seen: dict[str, dict[str, int]] = {name: {} for name in places}
    codes = {name: array.array("i") for name in places}
    lines = array.array("i")
    for line, row in rows:
        lines.append(line)
        for name, place in places.items():
            codes[name].append(seen[name].setdefault(row[place], len(seen[name])))
    if not lines:
        raise ValueError("The table has a header but no rows.")
    return {
        name: Column(name, list(map(clean, seen[name])), np.array(codes[name]), np.array(lines))
        for name in places
    }
