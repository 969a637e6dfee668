"""Episodes in a finite MDP. Regret is the value of the policy for the gaps `V* - Q*`."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxopt_rl.agents.base import Agent, is_trusted, recommends
from jaxopt_rl.core.sums import LONG
from jaxopt_rl.mdp.interface import Spec, Trajectory
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import rollout
from jaxopt_rl.planning.exact import action_gaps, best_solution, follow
from jaxopt_rl.planning.greedy import ties_with
from jaxopt_rl.planning.induction import Plan
from jaxopt_rl.runner.faults import UNAVAILABLE, fault_of
from jaxopt_rl.runner.settings.base import Played, Sums
from jaxopt_rl.runner.settings.exact import Exact

_NOTICEABLE = 0.01  # a loss in one episode, in units of the rewards' range


class Episodic(Exact):
    name = "episodic"

    @classmethod
    def create(cls, agent: Agent, mdp: MDP, budget: int, **fields: Any) -> Self:
        gaps = action_gaps(mdp)
        if mdp.horizon > LONG and _chooses_by_values(agent, mdp):
            gaps = jnp.where(_lost_to_ties(mdp) < _NOTICEABLE, gaps, jnp.nan)
        return cls(mdp, gaps, is_trusted(agent), **fields)

    @classmethod
    def check(cls, agent: Agent, mdp: MDP, budget: int) -> None:
        if mdp.horizon <= LONG or (lost := float(_lost_to_ties(mdp))) < _NOTICEABLE:
            return
        if _chooses_by_values(agent, mdp):
            raise ValueError(
                f"At a horizon of {mdp.horizon:,}, Q-values in {mdp.rewards.dtype} cannot tell all "
                f"actions apart, which may cost {lost * float(np.ptp(mdp.reward_range)):.2g} in "
                "every episode. Use float64: set JAX_ENABLE_X64=1, or call "
                'jax.config.update("jax_enable_x64", True).'
            )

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


@jax.jit
def _lost_to_ties(mdp: MDP) -> Float[Array, ""]:
    """The regret, for rewards in [0, 1], of taking the worst action whose Q-value ties the best."""
    low, unit = mdp.reward_range[0], mdp.reward_range[1] - mdp.reward_range[0]
    left = jnp.arange(mdp.horizon, 0, -1)[:, None, None]
    best = (best_solution(mdp).values[:-1, :, None] - left * low) / unit
    gaps = action_gaps(mdp) / unit
    worst = jnp.where(ties_with(best - gaps, best), gaps, -1).argmax(-1)
    return (mdp.initial * follow(mdp, gaps, worst)[0]).sum()


def _chooses_by_values(agent: Agent, mdp: MDP) -> bool:
    """An agent that plays a policy of its own making, and hands none over, meets no such ties."""

    def first_plan(agent: Agent, spec: Spec) -> Any:
        key = jax.random.key(0)
        return agent.plan(key, agent.init(key, spec), spec, jnp.int32(0))

    plan = jax.eval_shape(first_plan, agent, mdp.spec(1))
    return recommends(agent) or any(
        getattr(plan, x, None) is not None for x in ("q_values", "info")
    )
