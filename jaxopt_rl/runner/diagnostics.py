"""The terms of the regret bound, tallied along a run."""

from typing import Any, Self

import chex
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float

from jaxopt_rl.agents.base import Agent, Audit
from jaxopt_rl.core.sums import Sum, sum_of
from jaxopt_rl.core.tables import take
from jaxopt_rl.mdp.interface import Spec, Trajectory, true_rewards
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.exact import follow
from jaxopt_rl.planning.induction import Plan, under_policy, values_of
from jaxopt_rl.planning.solutions import solve

_ROUNDING = 1e-5  # for each stage, in the agent's reward units


class Diagnostics(struct.PyTreeNode):
    """One entry a record, in the MDP's reward units; NaN where undefined for the agent.

    While `covered` is 1, `regret <= widths + martingale`.
    """

    optimistic_value: Float[Array, " R"]  # the start value that the recorded episode planned for
    optimism: Float[Array, " R"]  # 1 if that was at least V* in every episode so far, else 0
    covered: Float[Array, " R"]  # 1 if the true model lay in the set in every episode so far
    widths: Float[Array, " R"]  # the widths W, summed along all paths so far
    martingale: Float[Array, " R"]  # the noise of those paths; its mean is 0


class Ledger(struct.PyTreeNode):
    """`Diagnostics` while they are being summed."""

    optimistic_value: Array
    optimism: Array
    covered: Array
    widths: Sum
    martingale: Sum

    @classmethod
    def create(cls) -> Self:
        return cls(jnp.zeros(()), jnp.ones(()), jnp.ones(()), Sum.zeros(), Sum.zeros())

    def read(self) -> Diagnostics:
        sums = self.widths.total, self.martingale.total
        return Diagnostics(self.optimistic_value, self.optimism, self.covered, *sums)

    def add(
        self, agent: Agent, state: Any, spec: Spec, mdp: MDP, plan: Plan, trajectory: Trajectory
    ) -> Self:
        value = optimistic = covered = widths = noise = jnp.full((), jnp.nan)
        low, unit = mdp.reward_range[0], mdp.reward_range[1] - mdp.reward_range[0]
        if plan.q_values is not None:
            values = values_of(plan, spec)
            value = (spec.initial * values[0]).sum()
            optimal = solve(mdp.replace(rewards=spec.rewards)).value
            rounding = max(_ROUNDING, float(jnp.finfo(value.dtype).eps) * spec.horizon)
            optimistic = value >= optimal - rounding * spec.horizon
            audit = agent.audit(state, spec, values, mdp)
            if audit is not None:
                _check_audit(agent, audit, plan.q_values.shape)
                covered, widths = audit.covered, sum_of(take(audit.widths, *trajectory.rows))
                noise = martingale(mdp, spec, values, plan.policy, trajectory)
        return self.replace(
            optimistic_value=low * spec.horizon + unit * value,
            optimism=self.optimism * optimistic,
            covered=self.covered * covered,
            widths=self.widths.add(unit * widths),
            martingale=self.martingale.add(unit * noise),
        )


def _check_audit(agent: Agent, audit: Audit, shape: tuple[int, ...]) -> None:
    message = (
        f"{type(agent).__name__}.audit must return None, or an rl.Audit of one boolean and widths "
        f"[H, S, A] = {shape}."
    )
    if not isinstance(audit, Audit):
        raise ValueError(message)
    parts = [jnp.asarray(x) for x in audit]
    chex.assert_shape(parts, [(), shape], custom_message=message, exception_type=ValueError)


def martingale(mdp: MDP, spec: Spec, values: Array, policy: Array, trajectory: Trajectory) -> Array:
    """The sum of `E U(next) - U(next)` along the path and at its start, for `U = V+ - V^pi`."""
    played = under_policy(follow(mdp, true_rewards(spec), policy)[1], policy)
    excess = values - jnp.concatenate([played, jnp.zeros_like(played[:1])])
    stages = jnp.arange(spec.horizon + 1, dtype=jnp.int32)
    ahead = lax.map(lambda stage: mdp.dynamics.expect(excess[stage + 1], stage), stages[:-1])
    expected = jnp.append((spec.initial * excess[0]).sum(), take(ahead, *trajectory.rows))
    return sum_of(expected - take(excess, stages, trajectory.states))
