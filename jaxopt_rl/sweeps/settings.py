"""The settings of agents and environments, as numbers and words."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.epochs import Epochs
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.spelling import identities, setting, spell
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


def describe_agent(label: str, agent: Agent) -> Described:
    replan = {}
    if isinstance(agent, Epochs) and type(agent).plan is Epochs.plan:  # shown as an option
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
