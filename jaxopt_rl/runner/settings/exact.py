"""The base of the settings whose model is known, so that their sums are exact."""

from typing import Any

from flax import struct
from jax import Array
from jaxtyping import Float

from jaxopt_rl.agents.base import Agent, unwrapped
from jaxopt_rl.core import checks
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import as_policy
from jaxopt_rl.planning.induction import Plan
from jaxopt_rl.runner.faults import CAUSES, UNCONVERGED
from jaxopt_rl.runner.settings.base import Setting


class Exact(Setting):
    mdp: MDP
    gaps: Float[Array, "H S A"]  # `V* - Q*`, against which policies are evaluated
    trusted: bool = struct.field(pytree_node=False)  # whether the agent is

    def checked(self, agent: Agent, plan: Any) -> Plan:
        name = type(unwrapped(agent)).__name__
        if not isinstance(plan, Plan):
            raise ValueError(f"{name}.plan must return an rl.Plan, not {type(plan).__name__}.")
        if not (plan.converged is None or checks.traced(plan.converged) or plan.converged):
            raise ValueError(f"{name} is broken: {CAUSES[UNCONVERGED]}.")
        return plan.replace(policy=as_policy(self.mdp, plan.policy))
