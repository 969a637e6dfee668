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
