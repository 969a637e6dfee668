"""The settings of agents and environments, as numbers and words."""

import dataclasses
import enum
import functools
import json
import numbers
import re
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.epochs import Epochs
from jaxopt_rl.agents.tabular.sets import BUILT_IN
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.f_divergence import FDivergence
from jaxopt_rl.core.contents import parts_of
from jaxopt_rl.core.digests import digest
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.storage.manifests import Described, Settings, Version
from jaxopt_rl.storage.results import numbered


class Label(str):
    """A label that remembers the settings behind it, also when dicts are merged.

    Two that read alike but stand for different functions or arrays are different keys, so that
    neither is lost in a merge. `distinct` then numbers them.
    """

    settings: Settings
    identities: Mapping[str, str] = types.MappingProxyType({})
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        alike = not isinstance(other, Label) or self.identities == other.identities
        return alike and str.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other


def distinct(labels: list[str]) -> list[str]:
    """Labels that read alike get #2, #3, ... after the option in which they differ."""
    if len(set(map(str, labels))) == len(labels):
        return labels
    renamed: list[Any] = list(labels)
    ours = [(place, x) for place, x in enumerate(labels) if isinstance(x, Label)]
    rows = numbered(Described(x.settings, dict(x.identities)) for _, x in ours)
    for (place, label), row in zip(ours, rows, strict=True):
        text = str(label)
        for option in label.identities:
            word, numbered_word = spell(label.settings[option]), spell(row[option])
            text = text.replace(f"{option}={word}", f"{option}={numbered_word}")
        renamed[place] = Label(text)
        vars(renamed[place]).update(vars(label))
    if len(set(map(str, renamed))) < len(labels):
        raise ValueError("Two different things have one label: give them labels of your own.")
    return renamed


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


def identities(options: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each option that its word may not spell out: a function, an array or a set."""
    spelt = numbers.Real | str | None
    return {
        name: digest(parts_of(value))
        for name, value in options.items()
        if not isinstance(value, spelt) and getattr(value, "shape", None) != ()
        if not (isinstance(value, ConfidenceSet) and value in BUILT_IN)
    }


def describe_agent(label: str, agent: Agent) -> Described:
    replan = {}
    if (
        isinstance(agent, Epochs) and type(agent).plan is Epochs.plan
    ):  # it is an option of the agent within
        replan, agent = {"replan": agent.growth}, agent.agent
    fields = {x.name: getattr(agent, x.name) for x in dataclasses.fields(agent)} | replan
    options = {name: setting(value) for name, value in fields.items() if value is not None}
    settings = {**options, "name": type(agent).__name__, **getattr(label, "settings", {})}
    return Described(settings, {**identities(fields), **getattr(label, "identities", {})})


def describe_env(label: str, mdp: MDP, per_seed: bool) -> Described:
    """The options that a grid gave, or else the sizes. With `per_seed`, `mdp` is one of many."""
    sizes = {"num_states": mdp.num_states, "num_actions": mdp.num_actions, "horizon": mdp.horizon}
    if mdp.is_continuing:
        del sizes["horizon"]
    settings = getattr(label, "settings", {"name": str(label), **sizes})
    if mdp.limit is not None and not per_seed:
        # Through its shortest spelling, so that a float32 0.1 stays 0.1.
        settings = settings | {"limit": settings.get("limit", float(str(np.asarray(mdp.limit))))}
    unit: Any = "step" if mdp.is_continuing else "episode"
    return Described(settings, dict(getattr(label, "identities", {})), Version(), unit, per_seed)
