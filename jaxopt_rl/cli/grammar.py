"""The grammar `NAME[:key=value,...]`. A value is TOML or a bare word; a list is a grid."""

import contextlib
import re
import tomllib
from typing import Any

_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)
_ENTRY = re.compile(r"""("[^"]*"|'[^']*'|[^=:]+?)\s*[=:]\s*(.+)""", re.DOTALL)
_DEPTH = {"[": 1, "{": 1, "]": -1, "}": -1}


def parse(text: str) -> tuple[str, dict[str, Any]]:
    # A colon before a path separator belongs to a file's name, as in C:\models.
    name, *rest = re.split(r":(?![\\/])", text, maxsplit=1)
    options: dict[str, Any] = {}
    for item in _split("".join(rest), text):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not (equals and key.isidentifier() and value):
            raise ValueError(
                f"Cannot read '{item}' in '{text}'. Write NAME:key=value,key=value, with a list "
                "of values as key=[a,b]."
            )
        if key in options:
            raise ValueError(f"'{text}' gives {key} twice. For a grid, write {key}=[a,b].")
        options[key] = _value(value, text)
    return name.strip(), options


def parse_collection(text: str) -> Any:
    """The value of a flag that takes a table or a list, with or without its brackets."""
    text = text.strip()
    if not text.startswith(("[", "{")):
        text = f"{{{text}}}" if "=" in text else f"[{text}]"
    return _value(text, text)


def _split(text: str, whole: str) -> list[str]:
    """The items between commas that are outside brackets and quotes."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += _DEPTH.get(token, 0)
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    if depth:
        raise ValueError(f"The brackets in '{whole}' do not match.")
    return [item.strip() for item in items if item.strip()]


def _value(text: str, whole: str) -> Any:
    if text.startswith("[") and text.endswith("]"):
        return [_value(item, whole) for item in _split(text[1:-1], whole)]
    with contextlib.suppress(ValueError):
        return tomllib.loads(f"value = {text}")["value"]
    if text.startswith("{") and text.endswith("}"):
        return _table(text[1:-1], whole)
    with contextlib.suppress(ValueError):
        return float(text)  # TOML has no .5
    return {"True": True, "False": False, "None": None}.get(text, text)


def _table(text: str, whole: str) -> dict[str, Any]:
    """Unlike TOML's, it takes bare words, and a colon as in Python."""
    table = {}
    for item in _split(text, whole):
        if not (entry := _ENTRY.fullmatch(item)):
            raise ValueError(f"Cannot read '{item}' in '{whole}'. Write {{key=value,key=value}}.")
        key = entry[1][1:-1] if entry[1][0] in "'\"" else entry[1]
        if key in table:
            raise ValueError(f"'{whole}' gives {key} twice.")
        table[key] = _value(entry[2], whole)
    return table
