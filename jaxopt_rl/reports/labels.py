"""Labels as text: shortening them for display, and matching a user's keys against them.

No setting is ever read from a label. Settings come from the Dataset, through `settings.py`.
"""

import re
from collections.abc import Sequence

_VALUE = r'"(?:\\.|[^"\\])*"|[^,]*'
_OPTION = re.compile(rf"\w+=(?:{_VALUE})")
_GRID_LABEL = re.compile(rf"(.*?)[:, ]({_OPTION.pattern}(?:,{_OPTION.pattern})*)")


def stem(label: str) -> str:
    """The NAME of NAME:key=value,... Any other label is its own stem."""
    match = _GRID_LABEL.fullmatch(label)
    return match[1] if match else label


def qualifiers(label: str) -> list[str]:
    """Each key=value that follows the stem, as it is written."""
    return _OPTION.findall(label[len(stem(label)) :])


def covers(key: str, label: str) -> bool:
    """Whether `key` is `label` with some qualifiers left out, in any order."""
    return stem(key) == stem(label) and set(qualifiers(key)) <= set(qualifiers(label))


def without(label: str, options: Sequence[str]) -> str:
    """`label` less the qualifiers that name these options."""
    for option in options:
        qualifier = rf"{re.escape(option)}=(?:{_VALUE})"
        label = re.sub(rf",{qualifier}|(?<=:){qualifier},|:{qualifier}$", "", label, count=1)
    return label
