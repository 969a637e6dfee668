"""An option's value as a number or a word, for labels, coordinates and messages."""

import enum
import functools
import json
import numbers
import re
from collections.abc import Mapping
from typing import Any

from jaxopt_rl.agents.tabular.sets import BUILT_IN
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.f_divergence import FDivergence
from jaxopt_rl.core.contents import parts_of
from jaxopt_rl.core.digests import digest


def spell(value: Any) -> str:
    """A value as the command line would write it."""
    value = setting(value)
    if isinstance(value, float):
        return repr(float(f"{value:.12g}"))
    quoted = isinstance(value, str) and re.search(r"[\s,=]", value)
    return json.dumps(value, ensure_ascii=False) if quoted else str(value)


def by_value(label: str) -> str:
    """The label with 1.0 written as 1, so that both spellings compare equal."""
    return re.sub(r"(?<=[=( -])(\d+)\.0(?=$|[,) \"])", r"\1", label)


def plain(value: Any) -> int | float | str:
    """A number, or else a word that is the same in every process."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str | None):
        return str(value)
    if isinstance(value, list | tuple):
        return f"({' '.join(str(plain(entry)) for entry in value)})"
    if hasattr(value, "shape"):
        return f"array{list(value.shape)}"
    return getattr(value, "__name__", type(value).__name__)


def setting(value: Any) -> int | float | str:
    """`plain`, but a confidence set has its options, as in `Ball(size=0.1 radius=rule)`."""
    if not isinstance(value, ConfidenceSet):
        return plain(value)
    options = {name: x for name, x in sorted(vars(value).items()) if not name.startswith("_")}
    if isinstance(value, FDivergence):
        generator = value._generator.function  # noqa: SLF001
        options |= {"generator": generator, "smoothing": value.smoothing}
    words = [f"{name}={_word(x)}" for name, x in options.items() if _is_plain(x)]
    if (rule := value._rule) is not None:  # noqa: SLF001
        words.append(f"radius={_word(rule)}")
    return f"{plain(value)}({' '.join(words)})" if words else plain(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    simple = isinstance(value, numbers.Real | str | ConfidenceSet)
    return simple or callable(value) or getattr(value, "shape", None) == ()


def _word(value: Any) -> str:
    if not isinstance(value, functools.partial):
        return str(setting(value))
    keywords = (f"{name}={plain(x)}" for name, x in sorted(value.keywords.items()))
    return f"{plain(value.func)}({' '.join([*map(_word, value.args), *keywords])})"


def identities(options: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each option that its word may not spell out: a function, an array or a set."""
    spelt = numbers.Real | str | None
    return {
        name: digest(parts_of(value))
        for name, value in options.items()
        if not isinstance(value, spelt) and getattr(value, "shape", None) != ()
        if not (isinstance(value, ConfidenceSet) and value in BUILT_IN)
    }
