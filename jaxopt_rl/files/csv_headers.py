"""Where a table starts, and which of its columns plays which role in the model."""

import csv
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Self

from jaxopt_rl.files import roles
from jaxopt_rl.files.csv_cells import clean, number
from jaxopt_rl.files.options import LoadOptions, spell_option
from jaxopt_rl.files.roles import COLUMNS, aliases, how_to_supply, plain, titled


@dataclasses.dataclass(frozen=True)
class Header:
    """A table's titles, whether the file holds them or not."""

    titles: list[str]
    separator: str
    above: int  # the number of lines before the rows
    implied: bool = False  # whether the file has no header, and the titles were assumed

    @property
    def has_several_cells(self) -> bool:
        return sum(map(bool, self.titles)) > 1


@dataclasses.dataclass(frozen=True)
class ColumnSearch:
    """The columns that are looked for."""

    required: Sequence[str]
    optional: Sequence[str]
    names: dict[str, str]  # the file's own title for a role
    options: LoadOptions
    implied: Sequence[Sequence[str]] = ()  # the titles that a file with no header may have
    known: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=COLUMNS.copy)

    def with_names(self, choices: Sequence[str]) -> Self:
        """With the option `names`: titles for some of these roles, or a list of all the titles."""
        options = self.options
        if not isinstance(options.names, list | tuple):
            return dataclasses.replace(self, names=roles.named(options, choices))
        titles = [str(title) for title in options.names]
        names = {} if options.constraint is None else {"constraint": options.constraint}
        search = dataclasses.replace(self, names=names, implied=[titles])
        if missing := [role for role in self.required if role not in search.places(titles)]:
            hint = roles.A_LOG if missing == ["probability"] else self._other_rewards
            raise ValueError(f"names lacks {', '.join(missing)}. {hint}")
        return search

    def check_implied(self, header: Header) -> None:
        if self.implied and header.titles[-len(self.implied[0]) :] != self.implied[0]:
            raise ValueError(f"Line {header.above} is a header, so drop the list of names.")

    @property
    def _other_rewards(self) -> str:
        """A log cannot have its rewards in a second file."""
        return f"{roles.COSTS}." if self.known is roles.LOG_COLUMNS else roles.OTHER_REWARDS

    def header(self, top: list[str]) -> Header:
        """The first line that names the required columns. It also settles the separator."""
        lines = [
            Header([clean(cell) for cell in cells], separator, line)
            for line, text in enumerate(top, 1)
            for separator in "\t;,"
            for cells in csv.reader([text], delimiter=separator, skipinitialspace=True)
        ]
        for line in lines:
            # In a file with no header, labels such as s and r could be mistaken for titles.
            if not self._missing(line.titles) and not (self.implied and self._holds_number(line)):
                return line
        for line in lines:
            if titles := self._implied_by(line.titles):
                self._check_titles_above(line, lines, titles)
                return Header(titles, line.separator, line.above - 1, implied=True)
        raise ValueError(self._explain(lines))

    def places(self, titles: list[str]) -> dict[str, int]:
        found = self._candidates(titles)
        for role, places in found.items():
            if len(places) > 1:
                raise ValueError(
                    f"Two columns hold the {role}: {titles[places[0]]!r}, {titles[places[1]]!r}. "
                    f"Say which with {spell_option('names', {role: 'NAME'})}."
                )
        return {role: places[0] for role, places in found.items()}

    def ignored(self, titles: list[str]) -> set[int]:
        return {place for name in self.options.ignored for place in titled(titles, name)}

    def _candidates(self, titles: list[str]) -> dict[str, list[int]]:
        named = {role: titled(titles, name) for role, name in self.names.items()}
        taken = self.ignored(titles).union(*named.values())
        free = {place: plain(title) for place, title in enumerate(titles) if place not in taken}
        found = {}
        for role in *self.required, *self.optional:
            groups = aliases(self.known, role, self.options.costs)
            usual = ([place for place, word in free.items() if word in group] for group in groups)
            if places := named.get(role) or next(filter(None, usual), None):
                found[role] = places
        return found

    def _missing(self, titles: list[str]) -> list[str]:
        found = self._candidates(titles)
        return [role for role in self.required if role not in found]

    def _holds_number(self, line: Header) -> bool:
        return any(_is_number(cell) for cell in line.titles if cell not in self.names.values())

    def _implied_by(self, cells: list[str]) -> list[str] | None:
        """The titles that fit this row, if one of the lists does."""
        filled = [place for place, cell in enumerate(cells) if cell]
        for names in self.implied if filled else ():
            for titles in list(names), [""] * filled[0] + list(names):
                places = self.places(titles)
                row = cells + [""] * len(titles)
                numeric = [row[places[x]] for x in ("probability", "reward") if x in places]
                forbidden = "reward" in places and math.isinf(number(row[places["reward"]]))
                if filled[-1] < len(titles) and (forbidden or all(map(_is_number, numeric))):
                    return titles
        return None

    def _check_titles_above(self, first: Header, lines: list[Header], titles: list[str]) -> None:
        """Refuse to skip a line of several cells above the first row: it may be mistyped data."""
        role = self.required[-1]
        for line in lines:
            above = line.above < first.above and line.separator == first.separator
            if above and line.has_several_cells and not line.titles[0].startswith("#"):
                raise ValueError(
                    f"Line {line.above} is not a row like line {first.above}, which has "
                    f"{', '.join(filter(None, titles))}: it holds "
                    f"{', '.join(map(repr, line.titles))}. Mend it, or remove it if it is a title. "
                    f"If it is a header, it needs a {role}. {how_to_supply(role)}"
                )

    def _explain(self, lines: list[Header]) -> str:
        """Why no line starts the table, and the options that would help."""
        needs = (
            f"The table needs the columns {', '.join(self.required)}, separated by commas, "
            "semicolons or tabs."
        )
        text = f"No header. {needs}"
        if worded := [x for x in lines if x.has_several_cells and not self._holds_number(x)]:
            best = min(worded, key=lambda line: len(self._missing(line.titles)))
            missing = self._missing(best.titles)
            cure = how_to_supply(missing[0], self._other_rewards)
            cure += f" {roles.A_LOG}" if "probability" in missing else ""
            text = f"The header on line {best.above} lacks {', '.join(missing)}. {needs} {cure}"
        if self.implied:
            forms = " or ".join(f"({', '.join(names)})" for names in self.implied)
            text += f" With no header, a row must be {forms}, with numbers where they are due."
        elif "action" in self.required:  # a table of rewards takes no list
            option = spell_option("names", list(self.required))
            text += f" With no header, list the columns, as in {option}."
        return text


def _is_number(cell: str) -> bool:
    return not math.isnan(number(cell))
