"""The settings of agents and environments, as the results record them."""

import dataclasses
from typing import Any

import numpy as np

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.epochs import Epochs
from jaxopt_rl.labels.spelling import identities, setting
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.storage.manifests import Described, Version


def describe_agent(label: str, agent: Agent) -> Described:
    replan = {}
    if isinstance(agent, Epochs) and type(agent).plan is Epochs.plan:  # shown as an option
        replan, agent = {"replan": agent.growth}, agent.agent
    fields = {x.name: getattr(agent, x.name) for x in dataclasses.fields(agent)} | replan
    options = {name: setting(value) for name, value in fields.items() if value is not None}
    settings = {**options, "name": type(agent).__name__, **getattr(label, "settings", {})}
    return Described(settings, {**identities(fields), **getattr(label, "identities", {})})


def describe_env(label: str, model: Any, per_seed: bool) -> Described:
    """The options that a grid gave, or else the sizes. With `per_seed`, `model` is one of many."""
    sampled = not isinstance(model, MDP)
    names = (
        ["num_states"] * (not sampled) + ["num_actions"] + ["horizon"] * (not model.is_continuing)
    )
    sizes = {name: getattr(model, name) for name in names}
    settings = getattr(label, "settings", {"name": str(label), **sizes})
    if not (sampled or model.limit is None or per_seed):
        # Through its shortest spelling, so that a float32 0.1 stays 0.1.
        settings = settings | {"limit": settings.get("limit", float(str(np.asarray(model.limit))))}
    unit: Any = "step" if model.is_continuing else "episode"
    identities = dict(getattr(label, "identities", {}))
    return Described(settings, identities, Version(), unit, per_seed, sampled)
