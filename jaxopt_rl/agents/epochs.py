"""The doubling rule of UCRL2 (Jaksch, Ortner & Auer 2010), around any agent."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Int

from jaxopt_rl.agents.base import Agent, updated
from jaxopt_rl.core.tables import add_at, take
from jaxopt_rl.core.threefry import subkey
from jaxopt_rl.mdp.interface import Spec, Trajectory
from jaxopt_rl.planning.induction import Plan


class Epoch(struct.PyTreeNode):
    """The state of `Epochs`. Any other attribute is that of `learned`."""

    learned: Any  # the agent's own state
    plan: Plan
    epochs: Int[Array, ""]  # how many plans were made
    _visits: Int[Array, "S A"]
    _earlier: Int[Array, "S A"]  # the visits when the plan was made

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "learned":
            raise AttributeError(name)
        return getattr(self.learned, name)


class Epochs(Agent):
    """An agent for a continuing MDP, which plans again only when some row's count has doubled.

    The agent's `update` gets every step, as an episode of one. Its `plan` gets the number of steps
    so far as `episode`, and costs nothing between epochs.

    Attributes:
        agent: the one that learns and plans. The state has its state as `learned`, and the number
            of its plans as `epochs`.
    """

    agent: Agent

    def continuing(self) -> "Epochs":
        return self

    def init(self, key: Array, spec: Spec) -> Epoch:
        if not spec.continuing:
            raise ValueError("rl.Epochs is for a continuing MDP: use mdp.continuing().")
        learned, none = self.agent.init(key, spec), jnp.zeros(spec.available.shape, jnp.int32)
        plan = self.agent.plan(subkey(key, 0), learned, spec, jnp.int32(0))
        return Epoch(learned, plan, jnp.int32(1), none, none)

    def plan(self, key: Array, state: Epoch, spec: Spec, episode: Array) -> Plan:
        return state.plan

    def update(
        self, key: Array, state: Epoch, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> Epoch:
        learned = updated(self.agent, key, state.learned, spec, episode, trajectory, state.plan)
        row = trajectory.states[0], trajectory.actions[0]
        visits, earlier = add_at(state._visits, 1, *row), take(state._earlier, *row)  # noqa: SLF001
        doubled = take(visits, *row) - earlier >= jnp.maximum(earlier, 1)

        def planned() -> tuple[Plan, Array]:
            return self.agent.plan(subkey(key, 0), learned, spec, episode + 1), visits

        def once(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            return jnp.array(False), lax.cond(carry[0], planned, lambda: carry[1])

        # Under vmap a `cond` alone runs both branches, and a `while` only if some run needs it. Out
        # of a `while` alone, a compiler would hoist the plan, which the loop does not change.
        current = state.plan, state._earlier  # noqa: SLF001
        _, (plan, earlier) = lax.while_loop(lambda carry: carry[0], once, (doubled, current))
        return Epoch(learned, plan, state.epochs + doubled, visits, earlier)
