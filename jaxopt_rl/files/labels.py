"""The labels of states, actions and stages, and the indices that they stand for."""

import decimal
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files.csv_cells import Column, clean
from jaxopt_rl.files.options import spell_option
from jaxopt_rl.mdp import validation

# A leading zero makes a name: the paths "1" and "01" in a tree are different states.
_NUMBER = re.compile(r"[+-]?(0|[1-9]\d{0,30})(\.\d*)?([eE][+-]?\d{1,2})?")
_FORMATTED = re.compile(r"[0-9]+|[0-9]{1,3}([,.\s][0-9]{3})+")
_FORMULA = re.compile(r"'*[=+\-@]")


def whole(text: str) -> int | None:
    """The integer that 12, 12.0 or 1.2e+01 spells."""
    if not _NUMBER.fullmatch(text):
        return None
    number = decimal.Decimal(text)
    return int(number) if number == int(number) else None


def escape(label: str) -> str:
    """A label that a spreadsheet will not run as a formula. `index` undoes this."""
    return f"'{label}" if _FORMULA.match(label) and not _NUMBER.fullmatch(label) else label


def _unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def index(*columns: Column) -> tuple[list[str], list[np.ndarray]]:
    """The labels that these columns share, and each row's index in them.

    Whole numbers are sorted, and gaps between them cost nothing. Names keep the file's order.
    """
    for column in columns:
        if "" in column.texts:
            line = column.lines[np.argmax(column.codes == column.texts.index(""))]
            raise ValueError(
                f"Line {line} has no {column.name}. Fill it in, or remove the line if it is not "
                "an outcome, as with totals or units."
            )
    spelled: dict[str, Any] = {text: whole(text) for column in columns for text in column.texts}
    if None in spelled.values():
        _check_number_formats(columns[0], columns[-1])
        spelled = {text: _unescape(text) for text in spelled}
        ordered = list(dict.fromkeys(spelled.values()))
    else:
        ordered = sorted(set(spelled.values()))
    places = {label: place for place, label in enumerate(ordered)}
    indices = [np.array([places[spelled[text]] for text in c.texts])[c.codes] for c in columns]
    return [str(label) for label in ordered], indices


def _normal_form(text: str) -> str | int:
    plain = unicodedata.normalize("NFKC", text).casefold().lstrip("#").rstrip(".")
    number = whole(plain)
    return " ".join(plain.split()) if number is None else number


def check_twins(column: Column, own: np.ndarray, beside: np.ndarray, usable: Any) -> None:
    """Refuse labels that look alike, such as "Worn" and "worn", unless they are plainly two.

    They are if `usable` rows give both the same label `beside` them, as two states have one action.
    """
    first: dict[str | int, int] = {}
    for code, text in enumerate(column.texts):
        if (twin := first.setdefault(_normal_form(text), code)) == code:
            continue
        rows, others = column.codes == code, column.codes == twin
        meet = np.isin(beside[rows & usable], beside[others & usable]).any()
        if own[rows][0] != own[others][0] and not meet:
            raise ValueError(
                f"The {column.cite(code)} looks like the {column.cite(twin)}. Spell them alike, "
                "or give them clearly different names."
            )


def check_slips(targets: Column, rowless: np.ndarray, states: Column) -> None:
    """Refuse a next state with no rows, which would be terminal, if it may be a misspelt state."""
    codes = np.unique(targets.codes[rowless])
    suspects = {form: code for code in codes for form in _slips(targets.texts[code])}
    for code, text in enumerate(states.texts if suspects else ()):
        if alike := suspects.keys() & _slips(text):
            suspect = min(suspects[form] for form in alike)
            raise ValueError(
                f"The {targets.cite(suspect)} looks like the {states.cite(code)}, and has no rows. "
                "Mend it or, if it ends the episode, name it in "
                f"{spell_option('terminal', [targets.texts[suspect]])}."
            )


def _slips(text: str) -> set[str | int]:
    """Two labels share one of these if they differ in case, or by one letter or swap of letters."""
    if isinstance(word := _normal_form(text), int) or len(word) < 3:
        return {word}
    return {word, *(word[:i] + word[i + 1 :] for i, x in enumerate(word) if not x.isdigit())}


def _check_number_formats(left: Column, right: Column) -> None:
    """A spreadsheet that shows 007 or 1,000 in one column only would split states in two."""

    def unshared(column: Column, other: Column) -> dict[str, int]:
        shared = set(other.texts)
        return {
            re.sub(r"\D", "", text).lstrip("0"): code
            for code, text in enumerate(column.texts)
            if text not in shared and _FORMATTED.fullmatch(text)
        }

    targets = unshared(right, left)
    for digits, code in unshared(left, right).items():
        if digits in targets:
            raise ValueError(
                f"The {left.cite(code)} looks like the {right.cite(targets[digits])}. Give both "
                "columns the same number format."
            )


def names(labels: Sequence[str]) -> Sequence[str] | None:
    """The labels, unless they are just the indices."""
    return None if all(label == str(i) for i, label in enumerate(labels)) else labels


def start(initial: Any, states: Sequence[str]) -> np.ndarray:
    """The start distribution, from a label, a dict from labels to probabilities, or a vector."""
    if not isinstance(initial, Mapping):
        if np.ndim(initial) > 0:
            return validation.start(initial, len(states))
        initial = {str(initial): 1}
    places = {label: place for place, label in enumerate(states)}
    mass = np.zeros(len(states))
    for label, chance in initial.items():
        mass[_find(str(label), places, f"initial={str(label)!r}")] += checks.number(
            f"initial[{label!r}]", chance, 0, 1
        )
    return validation.start(mass, len(states))


def terminal(given: Any, states: Sequence[str]) -> np.ndarray:
    """The mask of terminal states, from a mask or from labels."""
    if (
        listed := validation.listed_states([] if given is None else given, len(states))
    ).dtype == bool:
        return listed
    places = {label: place for place, label in enumerate(states)}
    found = [_find(str(label), places, f"terminal={str(label)!r}") for label in listed]
    return np.isin(np.arange(len(states)), found)


def by_state(values: Any, states: Sequence[str]) -> Any:
    """Terminal rewards as a vector. A dict from labels leaves the other states at 0."""
    if not isinstance(values, Mapping):
        return values
    places, vector = {label: place for place, label in enumerate(states)}, np.zeros(len(states))
    for label, value in values.items():
        name = f"terminal_rewards[{label!r}]"
        vector[_find(str(label), places, name)] = checks.number(name, value)
    return vector


def find(column: Column, known: Sequence[str]) -> np.ndarray:
    """Each row's index among the labels of another file."""
    places = {label: place for place, label in enumerate(known)}
    kind = column.name.removeprefix("next_")
    found = [_place(_unescape(text), places) for text in column.texts]
    if None in found:
        code = found.index(None)
        _find(column.texts[code], places, f"The {column.cite(code)}", kind)
    return np.array(found)[column.codes]


def _place(label: str, places: dict[str, int]) -> int | None:
    spellings = label, clean(label), label if (number := whole(label)) is None else str(number)
    return next((places[spelling] for spelling in spellings if spelling in places), None)


def _find(label: str, places: dict[str, int], what: str, kind: str = "state") -> int:
    if (place := _place(label, places)) is not None:
        return place
    known = list(places)
    shown = known if len(known) <= 10 else [*known[:5], "...", known[-1]]
    article = "an" if kind == "action" else "a"
    raise ValueError(f"{what} is not {article} {kind}. The {kind}s are {', '.join(shown)}.")
