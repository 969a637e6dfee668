"""Exact dynamic programming over a known MDP's horizon, in its own units and unconstrained."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from jaxopt_rl.core.sums import LONG, Sum
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.greedy import ties_with
from jaxopt_rl.planning.induction import (
    Plan,
    backward_induction,
    greedy_plan,
    policy_values,
    under_policy,
)


class Solution(struct.PyTreeNode):
    """A policy and its values."""

    value: Float[Array, ""]  # at the start
    values: Float[Array, "H+1 S"]  # the last row is 0
    q_values: Float[Array, "H S A"]  # -inf where an action is unavailable
    policy: Int[Array, "H S"] | Float[Array, "H S A"]
    cost: Float[Array, ""] | None = None  # of an episode, under a constraint
    gains: Float[Array, " S"] | None = None  # from each state, in a continuing MDP
    bias: Float[Array, " S"] | None = None


def _backup(mdp: MDP, next_values: Array, stage: Array) -> Array:
    return at_stage(mdp.rewards, stage, 2) + mdp.dynamics.expect(next_values, stage)


def _drift(mdp: MDP, values: Sum, stage: Array) -> Array:
    return mdp.dynamics.drift(values.total, stage) - mdp.dynamics.drift(values.excess, stage)


def _compensated(mdp: MDP, policy: Array | None) -> tuple[Array, Array, Array]:
    """V, Q and the gaps `V - Q` of a policy, or the optimal ones, over a long horizon.

    V is a compensated sum of its changes from stage to stage, `r + E V(next) - V(state)`. Those
    are small, and do not mind that a row of rounded probabilities misses 1.
    """

    def stage(ahead: Sum, index: Array) -> tuple[Sum, tuple[Array, Array, Array]]:
        rewards, available = at_stage(mdp.rewards, index, 2), at_stage(mdp.available, index, 2)
        drift = _drift(mdp, ahead, index)
        changes = jnp.where(available, rewards + drift, -jnp.inf)
        if policy is None:
            change = changes.max(-1)
        else:
            change = policy_values(changes, at_stage(policy, index, policy.ndim - 1), available)
        size, values = jnp.abs(rewards) + jnp.abs(drift), ahead.add(change)
        gaps = change[:, None] - changes
        gaps = jnp.where(ties_with(size - gaps, size), 0, gaps)
        q_values = ahead.total[:, None] + (changes - ahead.excess[:, None])
        return values, (values.total, q_values, gaps)

    stages = jnp.arange(mdp.horizon, dtype=jnp.int32)
    return lax.scan(stage, Sum.zeros((mdp.num_states,)), stages, reverse=True)[1]


def _solution(mdp: MDP, values: Array, q_values: Array, policy: Array) -> Solution:
    values = jnp.concatenate([values, jnp.zeros_like(values[:1])])
    return Solution((mdp.initial * values[0]).sum(), values, q_values, policy)


def solution_of(mdp: MDP, plan: Plan, greedy: bool) -> Solution:
    assert plan.q_values is not None
    values = (
        plan.q_values.max(-1)
        if greedy
        else policy_values(plan.q_values, plan.policy, mdp.available)
    )
    return _solution(mdp, values, plan.q_values, plan.policy)


@jax.jit
def best_solution(mdp: MDP) -> Solution:
    """The optimal values, and the optimal policy that prefers the first action."""
    if mdp.horizon > LONG:
        values, q_values, gaps = _compensated(mdp, None)
        return _solution(mdp, values, q_values, greedy_plan(None, mdp.spec(1), -gaps).policy)
    return solution_of(mdp, backward_induction(None, mdp.spec(1), _backup, mdp), True)


def _advanced(old: Sum, change: Array, new: Array) -> Sum:
    """Where an entry changes much, its plain new value is more accurate, and keeps a 0 exact."""
    slow, summed = jnp.abs(change) < jnp.abs(new) / 2, old.add(change)
    return Sum(jnp.where(slow, summed.total, new), jnp.where(slow, summed.excess, 0))


def follow(mdp: MDP, rewards: Array, policy: Array) -> tuple[Array, Array]:
    """A policy's V_0[S] and Q[H, S, A] for `rewards` [S, A] or [H, S, A], in the true kernel."""

    def stage(next_values: Array, index: Array) -> tuple[Array, Array]:
        q_values = at_stage(rewards, index, 2) + mdp.dynamics.expect(next_values, index)
        return under_policy(q_values, at_stage(policy, index, policy.ndim - 1)), q_values

    def compensated_stage(ahead: Sum, index: Array) -> tuple[Sum, Array]:
        values, q_values = stage(ahead.total, index)
        changes = at_stage(rewards, index, 2) + _drift(mdp, ahead, index)
        change = under_policy(changes, at_stage(policy, index, policy.ndim - 1))
        return _advanced(ahead, change, values), q_values

    stages = jnp.arange(mdp.horizon, dtype=jnp.int32)
    if mdp.horizon <= LONG:
        return lax.scan(stage, jnp.zeros(mdp.num_states), stages, reverse=True)
    start, q_values = lax.scan(
        compensated_stage, Sum.zeros((mdp.num_states,)), stages, reverse=True
    )
    return start.total, q_values


def policy_solution(mdp: MDP, policy: Array) -> Solution:
    if mdp.horizon > LONG:
        values, q_values, _ = _compensated(mdp, policy)
        return _solution(mdp, values, q_values, policy)
    return solution_of(
        mdp, backward_induction(None, mdp.spec(1), _backup, mdp, policy=policy), False
    )


def stage_occupancy(mdp: MDP, policy: Array) -> Float[Array, "H S A"]:
    chances = jax.nn.one_hot(policy, mdp.num_actions) if policy.ndim == 2 else policy

    def stage(states: Array, index: Array) -> tuple[Array, Array]:
        pairs = states[:, None] * chances[index]
        return mdp.dynamics.push(pairs, index), pairs

    def compensated_stage(states: Sum, index: Array) -> tuple[Sum, Array]:
        # What flows in less what flows out is the transpose of the drift. It never reads the chance
        # of staying, in whose rounding a slow leak is lost.
        pushed, pairs = stage(states.total, index)
        (change,) = jax.vjp(lambda values: mdp.dynamics.drift(values, index), pushed)[1](pairs)
        return _advanced(states, change, pushed), pairs

    stages = jnp.arange(mdp.horizon, dtype=jnp.int32)
    if mdp.horizon <= LONG:
        return lax.scan(stage, mdp.initial, stages)[1]
    pairs = lax.scan(compensated_stage, Sum.zeros(mdp.initial.shape).add(mdp.initial), stages)[1]
    return pairs / pairs.sum((1, 2), keepdims=True)


def action_gaps(mdp: MDP) -> Float[Array, "H S A"]:
    """`V* - Q*`: exactly 0 for optimal actions, and NaN for unavailable ones.

    A policy's value for these as rewards is its regret. Unlike `V* - V^pi` it is never negative,
    and small regrets are not lost in the rounding of large values.
    """
    if mdp.bias_gaps is not None:
        return mdp.bias_gaps[None]
    # Shifting rewards changes no gap, and values near 0 round the least.
    shift = jnp.clip(0, mdp.reward_range[0], mdp.reward_range[1])
    mdp = dataclasses.replace(mdp, rewards=mdp.rewards - shift)
    if mdp.horizon > LONG:
        _, q_values, gaps = _compensated(mdp, None)
    else:
        q_values = best_solution(mdp).q_values
        best = q_values.max(-1, keepdims=True)
        gaps = jnp.where(ties_with(q_values, best), 0, best - q_values)
    return jnp.where(jnp.isneginf(q_values), jnp.nan, gaps)
