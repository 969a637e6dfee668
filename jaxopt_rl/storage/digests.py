"""Digests that tell whether stored work is of the same computation."""

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.storage.settings import plain


def digest(parts: Iterable[Any]) -> str:
    """Of arrays, with their types and shapes, and of anything else as text."""
    state = hashlib.sha256()
    for part in parts:
        if hasattr(part, "shape"):
            array = np.ascontiguousarray(part)
            state.update(f"{array.dtype}{array.shape}".encode())
            state.update(array.data)
        else:
            state.update(f"{part}\0".encode())
    return state.hexdigest()[:32]


def of_mdp(mdp: MDP) -> str:
    return digest([mdp.horizon, mdp.reward_noise, *jax.tree.leaves(mdp)])


def of_agent(agent: Agent) -> str:
    """Of its class and its fields, whatever it is labelled."""
    fields = {field.name: getattr(agent, field.name) for field in dataclasses.fields(agent)}
    words = (f"{name}={plain(value)}" for name, value in sorted(fields.items()))
    return digest([type(agent).__name__, *words, *map(np.asarray, jax.tree.leaves(agent))])
