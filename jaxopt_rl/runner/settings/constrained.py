"""Episodes under a limit on the expected cost. Regret is against the best policy within it."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxopt_rl.agents.base import Agent, recommends
from jaxopt_rl.agents.catalog import name_of
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.constrained import constrained_optimum, constraint_of, relative_rounding
from jaxopt_rl.runner.settings.base import Sums
from jaxopt_rl.runner.settings.episodic import Episodic


class Constrained(Episodic):
    price: Float[Array, ""]  # the value that the best policy gives up in order to meet the limit

    name = "constrained"

    @classmethod
    def create(cls, agent: Agent, mdp: MDP, budget: int, **fields: Any) -> Self:
        return super().create(agent, mdp, budget, price=-constrained_optimum(mdp).info.value)

    @property
    def sums(self) -> tuple[str, ...]:
        return "regret", "violation", "net_violation"

    @classmethod
    def agent_for(cls, agent: Agent, mdp: MDP) -> Agent:
        if recommends(agent):
            raise ValueError(
                f"Nothing holds the policy that {name_of(agent)} recommends to the limit, so it "
                "cannot be scored under a constraint. To drop the constraint, pass "
                "mdp.replace(costs=None, limit=None)."
            )
        return agent

    @classmethod
    def fixed(cls, mdp: MDP) -> dict[str, Array]:
        return dict(zip(("costs", "limit"), constraint_of(mdp, "This"), strict=True))

    def evaluate(self, policy: Array) -> Sums:
        """Within rounding of 0, both the regret and the excess cost are exactly 0."""
        costs, limit = constraint_of(self.mdp, "This")
        rounding, loss = relative_rounding(self.mdp.horizon), self.expected(self.gaps, policy)
        regret = _snapped(loss - self.price, rounding * loss)
        size = self.expected(jnp.abs(costs), policy)
        excess = _snapped(self.expected(costs, policy) - limit, 2 * rounding * size)
        return {"regret": regret, "violation": jnp.maximum(excess, 0), "net_violation": excess}


def _snapped(difference: Array, rounding: Array) -> Array:
    return jnp.where(jnp.abs(difference) <= rounding, 0, difference)
