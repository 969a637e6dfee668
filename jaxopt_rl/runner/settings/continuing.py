"""One endless run. An episode is a step, which starts where the last one ended."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rl.agents.base import Agent, is_trusted, recommends
from jaxopt_rl.agents.catalog import name_of, serving
from jaxopt_rl.core.tables import take
from jaxopt_rl.mdp.continuing import checked_span
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import step_from
from jaxopt_rl.planning.exact import action_gaps
from jaxopt_rl.planning.induction import Plan
from jaxopt_rl.runner.faults import fault_of
from jaxopt_rl.runner.settings.base import Played
from jaxopt_rl.runner.settings.exact import Exact


class Continuing(Exact):
    """Its carry is the MDP's state."""

    name = "continuing"

    @classmethod
    def create(cls, agent: Agent, mdp: MDP, budget: int) -> Self:
        gaps = action_gaps(mdp)
        # No gap exceeds the bias's span by more than one reward.
        unit = mdp.reward_range[1] - mdp.reward_range[0]
        gaps = jnp.where(gaps > (_longest_span(budget) + 1) * unit, jnp.nan, gaps)
        return cls(mdp, gaps, is_trusted(agent))

    @classmethod
    def check(cls, agent: Agent, mdp: MDP, budget: int) -> None:
        span = checked_span(mdp.dynamics, mdp.rewards, mdp.available, mdp.initial, mdp.state_names)
        if (steps := span / float(np.ptp(mdp.reward_range))) > _longest_span(budget):
            raise ValueError(
                f"This MDP's bias has a span of {span:.3g}, so the effect of one step may last "
                f"{steps:.2g} steps or more, and the regret would count losses far beyond the "
                f"run's {budget:,}. Run longer, or give the MDP a horizon."
            )

    @classmethod
    def agent_for(cls, agent: Agent, mdp: MDP) -> Agent:
        if (stand_in := agent.continuing()) is None:
            raise ValueError(
                f"{name_of(agent)} has no meaning in a continuing MDP. These have: "
                f"{serving('average reward')}. An agent of your own says so by its method "
                "`continuing`."
            )
        if recommends(agent):
            raise ValueError(f"{name_of(agent)}.recommend cannot be scored in a continuing MDP.")
        return stand_in

    def start(self, key: Array) -> Array:
        return self.mdp.reset(key)

    def play(self, key: Array, carry: Array, plan: Plan) -> Played:
        """It reads the plan in the current state only, so that its cost does not grow with S."""
        actions = jnp.arange(self.mdp.num_actions, dtype=jnp.int32)

        def row(table: Array) -> Array:
            return take(table, 0, carry, actions)[None, None]

        policy, q_values = plan.policy, plan.q_values
        policy = row(policy) if policy.ndim == 3 else take(policy, 0, carry)[None, None]
        q_values = row(q_values) if q_values is not None and self._fits(q_values) else None
        here = plan.replace(policy=policy, q_values=q_values)
        path = step_from(key, self.mdp, policy, carry)
        return Played(
            path.states[-1],
            path.replace(rewards=self.mdp.to_unit(path.rewards)),
            fault_of(self.trusted, row(self.mdp.available), here),
            {"regret": take(self.gaps, 0, carry, path.actions[0])},
        )

    def _fits(self, q_values: Array) -> bool:
        return jnp.shape(q_values) == self.gaps.shape


def _longest_span(budget: int) -> float:
    """Of the bias, in units of the rewards' range: ten times what the whole run could earn."""
    return 10.0 * max(budget, 10)
