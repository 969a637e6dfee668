"""The cells of a table: labels, numbers and flags, as people and spreadsheets write them."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from jaxopt_rl.mdp import validation

_GROUPED = re.compile(r"\W?[1-9]\d{0,2}[.,]\d{3}")  # 1,250 or 1.250: a thousand, or about one?
FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "1,0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "0,0", ""), False),
    # A tick, and what spreadsheets write in other languages.
    **dict.fromkeys(("x", "wahr", "vrai", "vero", "verdadero", "verdadeiro"), True),
    **dict.fromkeys(("falsch", "faux", "falso"), False),
}


@dataclasses.dataclass(frozen=True)
class Column:
    """A column as its distinct texts, in order of appearance, so that each is parsed once."""

    name: str
    texts: list[str]
    codes: np.ndarray  # for each row, an index into `texts`
    lines: np.ndarray  # for each row, its line in the file

    def has(self, *texts: str) -> np.ndarray:
        """Which rows hold one of these texts, in any case."""
        return np.array([text.lower() in texts for text in self.texts])[self.codes]

    def cite(self, code: int) -> str:
        """Where a text first appears."""
        line = self.lines[np.argmax(self.codes == code)]
        return f"{self.name} {self.texts[code]!r} on line {line}"


def clean(text: str) -> str:
    """Normalize a cell, so that texts that look the same are equal."""
    return unicodedata.normalize("NFC", text).replace("\0", "").strip()


def number(text: str) -> float:
    """The number that a cell spells, with a point or a comma, or else NaN."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{INFINITY}", "inf").replace(",", ".")
    try:
        above, slash, below = text.removesuffix("%").partition("/")
        value = float(above) / float(below) if slash else float(above)
    except (ValueError, ZeroDivisionError):
        return np.nan
    overflow = np.isinf(value) and "inf" not in text.lower()
    return np.nan if overflow else value / 100 if text.endswith("%") else value


def numbers(columns: Sequence[Column], separator: str) -> list[np.ndarray]:
    """Each row's number in columns that share a decimal mark. Only a reward may be infinite.

    A probability that is no finite number is NaN, since a forbidden action needs none.
    """
    found = []
    for column in columns:
        values = np.array([number(text) for text in column.texts])
        bad = ~(validation.finite(values) | (np.isinf(values) & (column.name == "reward")))
        if column.name != "probability":
            refuse_numbers(column, bad[column.codes])
        found.append(np.where(bad, np.nan, values)[column.codes])
    _check_decimal_mark(columns, separator)
    return found


def refuse_numbers(column: Column, rows: np.ndarray) -> None:
    if rows.any():
        text, line = column.texts[column.codes[rows][0]], column.lines[rows][0]
        raise ValueError(
            f"The {column.name} {text!r} on line {line} is not a finite number such as -1250.5, "
            "2e-3, 1/3 or 25%."
        )


def filled(column: Column, other: Column, rows: np.ndarray) -> Column:
    """`column`, with its empty or NaN cells in `rows` copied from `other`."""
    return replaced(column, other, rows & column.has("", "nan"))


def replaced(column: Column, other: Column, rows: np.ndarray) -> Column:
    """`column`, with its cells in `rows` copied from `other`."""
    if not rows.any():
        return column
    cells, spare = (np.array(x.texts, object)[x.codes] for x in (column, other))
    seen: dict[str, int] = {}
    codes = [seen.setdefault(text, len(seen)) for text in np.where(rows, spare, cells)]
    return dataclasses.replace(column, texts=list(seen), codes=np.array(codes))


def _check_decimal_mark(columns: Sequence[Column], separator: str) -> None:
    """Refuse a table in which a point or a comma might separate thousands."""
    marked = {
        mark: [(c, code) for c in columns for code, text in enumerate(c.texts) if mark in text]
        for mark in ".,"
    }
    first = [column.cite(code) for cells in marked.values() for column, code in cells[:1]]
    if len(first) == 2:
        raise ValueError(
            f"The {first[0]} has a point, but the {first[1]} has a comma. Use one decimal mark, "
            "and no separator of thousands."
        )
    # Locales that separate cells by semicolons use a point to group thousands.
    ambiguous = marked[","] or (marked["."] if separator == ";" else [])
    grouped = (c.name != "probability" and _GROUPED.fullmatch(c.texts[i]) for c, i in ambiguous)
    if ambiguous and all(grouped):
        raise ValueError(
            f"The {first[0]} could have decimals or a separator of thousands. Remove the "
            "separator, or add a fourth decimal."
        )


def flags(column: Column) -> np.ndarray:
    for code, text in enumerate(column.texts):
        if text.lower() not in FLAGS:
            raise ValueError(f"The {column.cite(code)} must be true or false, or 1 or 0.")
    return np.array([FLAGS[text.lower()] for text in column.texts])[column.codes]


def chances(column: Column) -> np.ndarray:
    """Probabilities, of which 0 and 1 may be written as flags."""
    values = np.array([FLAGS.get(text.lower(), number(text)) for text in column.texts], float)
    refuse_numbers(column, np.isnan(values)[column.codes])
    return values[column.codes]
