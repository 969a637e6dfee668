"""Numbers as people read them, and users' labels made harmless for each kind of output."""

import difflib
import html
import math
import re
import unicodedata
from collections.abc import Iterable

_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi - pi rho "
    "varsigma sigma tau upsilon varphi chi psi omega"
)
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        # After a row's closing \\, a bare [ or * would be read as its argument.
        **{character: f"{{{character}}}" for character in "[]*"},
        # pdfLaTeX stops at a Greek letter, and labels often name an epsilon or a delta.
        **{chr(0x3B1 + i): f"$\\{name}$" for i, name in enumerate(_GREEK.split()) if name != "-"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "'": r"\textquotesingle{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
    }
)


def printable(label: str) -> str:
    """`label` on one line, with control characters spelt out."""
    return "".join(
        repr(character)[1:-1] if unicodedata.category(character) == "Cc" else character
        for character in label
    )


def wrapped(label: str, width: int) -> list[str]:
    """`printable(label)` in lines, which end after a colon, comma or space where they can."""
    return re.findall(rf".{{1,{width}}}(?:$|(?<=[:, ]))|.{{{width}}}", printable(label))


def for_html(label: str) -> str:
    return html.escape(printable(label))


def for_latex(label: str) -> str:
    # Two hyphens would join into a dash.
    return re.sub("-(?=-)", "-{}", printable(label).translate(_LATEX))


def for_latex_with_math(text: str) -> str:
    """`for_latex`, except between a pair of dollar signs."""
    pieces = re.split(r"((?<!\\)\$[^$]+\$)", text)
    return "".join(
        piece if i % 2 else for_latex(piece.replace(r"\$", "$")) for i, piece in enumerate(pieces)
    )


def for_spreadsheet(label: str) -> str:
    """`label`, behind an apostrophe if a spreadsheet would run it as a formula."""
    label = printable(label)
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label


def suggestion(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the closest choice and lists them all."""
    names = [printable(choice) for choice in choices]
    close = difflib.get_close_matches(str(word), names, n=1)
    hint = f"Did you mean '{close[0]}'? " if close else ""
    return f"{hint}Choose from: {', '.join(names) or '(there are none)'}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def plural(units: Iterable[str]) -> str:
    """One word for what several environments count, or else "episodes or steps"."""
    return " or ".join(f"{unit}s" for unit in sorted(set(units)))


def number(value: float) -> str:
    """Three significant digits, or the whole number if that has more."""
    if not math.isfinite(value):
        return "NaN"
    if value == 0 or not 1e-4 <= abs(value) < 1e9:
        return f"{value:z.3g}"
    return f"{value:,.{max(0, 2 - _magnitude(value))}f}"


def short(value: float) -> str:
    """A tick's number, in full but with k, M or G for its thousands."""
    value = float(f"{value:.10g}")
    for unit, size in ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.10g}{unit}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:z.10g}")


def with_margin(mean: float, margin: float) -> str:
    """`mean ± margin`, rounded to two digits of the margin."""
    if not math.isfinite(mean) or not math.isfinite(margin):
        return number(mean)
    if margin == 0:
        return f"{number(mean)} ± 0"
    if not 1e-4 <= margin < 1e9:
        digits = min(12, max(2, _magnitude(mean or margin) - _magnitude(margin) + 2))
        return f"{mean:#.{digits}g} ± {margin:.1e}"
    decimals = max(0, 1 - _magnitude(margin))
    return f"{mean:z,.{decimals}f} ± {margin:,.{decimals}f}"


def _magnitude(value: float) -> int:
    return math.floor(math.log10(abs(value)))
