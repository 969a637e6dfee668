"""Digests that tell whether stored work is of the same computation."""

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.confidence import L1, Bernstein, ChiSquared, ForwardKL, ReverseKL
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import rollout
from jaxopt_rl.planning.greedy import for_digest
from jaxopt_rl.runner.episodes import Measure, begin
from jaxopt_rl.sweeps.settings import plain

_OUR_SETS = (L1(), Bernstein(), ForwardKL(), ReverseKL(), ChiSquared())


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


def of_code(agent: Agent, mdp: MDP, budget: int, measure: Measure | None) -> str:
    """Of the program that a user's own code traces to; empty if there is none.

    Built-in agents go by their settings alone, so that their work outlives an upgrade.
    """
    ours = _is_built_in(agent)
    if ours and measure is None:
        return ""

    def program(agent: Agent, mdp: MDP, key: jax.Array, episode: jax.Array) -> Any:
        spec = mdp.spec(budget)
        state = begin(key, agent, spec, False).state
        measured = measure(state, mdp) if measure else None
        if ours:
            return measured
        plan = agent.plan(key, state, spec, episode)
        path = rollout(key, mdp, jnp.zeros((mdp.horizon, mdp.num_states), jnp.int32))
        return measured, state, plan, agent.update(key, state, spec, episode, path)

    with for_digest(True):
        return digest([jax.jit(program).lower(agent, mdp, jax.random.key(0), 0).as_text()])


def _is_built_in(agent: Agent) -> bool:
    values = [getattr(agent, field.name) for field in dataclasses.fields(agent)]
    return type(agent).__module__.startswith("jaxopt_rl.") and not any(
        callable(x) or (isinstance(x, ConfidenceSet) and x not in _OUR_SETS) for x in values
    )
