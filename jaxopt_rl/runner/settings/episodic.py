"""Episodes in a finite MDP. Regret is the value of the policy for the gaps `V* - Q*`."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxopt_rl.agents.base import Agent, is_trusted
from jaxopt_rl.mdp.interface import Trajectory
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import rollout
from jaxopt_rl.planning.exact import action_gaps, follow
from jaxopt_rl.planning.induction import Plan
from jaxopt_rl.runner.faults import UNAVAILABLE, fault_of
from jaxopt_rl.runner.settings.base import Played, Sums
from jaxopt_rl.runner.settings.exact import Exact


class Episodic(Exact):
    name = "episodic"

    @classmethod
    def create(cls, agent: Agent, mdp: MDP, budget: int, **fields: Any) -> Self:
        return cls(mdp, action_gaps(mdp), is_trusted(agent), **fields)

    def expected(self, table: Array, policy: Array) -> Float[Array, ""]:
        """The policy's expected sum of a table [S, A] or [H, S, A] over an episode."""
        return (self.mdp.initial * follow(self.mdp, table, policy)[0]).sum()

    def evaluate(self, policy: Array) -> Sums:
        return {"regret": self.expected(self.gaps, policy)}

    def score(self, plan: Plan) -> tuple[Array, Sums]:
        """A plan's fault and its exact sums. Both read whole tables, which `follow` does not."""
        fault, sums = fault_of(self.trusted, self.mdp.available, plan), self.evaluate(plan.policy)
        return jnp.where((fault == 0) & jnp.isnan(sums["regret"]), UNAVAILABLE, fault), sums

    def follow(self, key: Array, plan: Plan) -> Trajectory:
        path = rollout(key, self.mdp, plan.policy)
        return path.replace(rewards=self.mdp.to_unit(path.rewards))

    def play(self, key: Array, carry: None, plan: Plan) -> Played:
        return Played(carry, self.follow(key, plan), *self.score(plan))
