"""The settings of agents and environments, as numbers and words."""

import dataclasses
import functools
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.f_divergence import FDivergence
from jaxopt_rl.mdp.model import MDP

Settings = dict[str, int | float | str]


class Label(str):
    """A label that remembers the settings behind it, also when dicts are merged."""

    settings: Settings


def plain(value: Any) -> int | float | str:
    """A number, or else a word that is the same in every process."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str):
        return value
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


def agent_settings(label: str, agent: Agent) -> Settings:
    fields = {field.name: getattr(agent, field.name) for field in dataclasses.fields(agent)}
    own = {name: setting(value) for name, value in fields.items() if value is not None}
    return {**own, "name": type(agent).__name__, **getattr(label, "settings", {})}


def env_settings(label: str, mdp: MDP) -> Settings:
    """The options that a grid gave, or else the sizes."""
    sizes = {"num_states": mdp.num_states, "num_actions": mdp.num_actions, "horizon": mdp.horizon}
    return getattr(label, "settings", {"name": str(label), **sizes})


def coordinates(axis: str, settings: Iterable[Settings]) -> dict[str, tuple[str, np.ndarray]]:
    """A coordinate for each option: numbers with NaN where it does not apply, or words with ""."""
    rows, columns = list(settings), {}
    for option in dict.fromkeys(option for row in rows for option in row):
        if any(isinstance(row.get(option), str) for row in rows):
            column = np.array([str(row.get(option, "")) for row in rows])
        else:
            column = np.array([row.get(option, np.nan) for row in rows], float)
        columns[f"{axis}_{option}"] = axis, column
    return columns
