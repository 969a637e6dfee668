"""Exact dynamic programming in a known MDP, in its own reward units."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from jaxopt_rl.core.tables import at_stage, choose
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import as_policy
from jaxopt_rl.planning.induction import backward_induction, ties_with


class Solution(struct.PyTreeNode):
    """A policy and its values."""

    value: Float[Array, ""]  # at the start
    values: Float[Array, "H+1 S"]  # the last row is 0
    q_values: Float[Array, "H S A"]  # -inf where an action is unavailable
    policy: Int[Array, "H S"] | Float[Array, "H S A"]


def _backup(mdp: MDP, next_values: Array, stage: Array) -> Array:
    return at_stage(mdp.rewards, stage, 2) + mdp.dynamics.expect(next_values, stage)


def _solution(mdp: MDP, values: Array, q_values: Array, policy: Array) -> Solution:
    values = jnp.concatenate([values, jnp.zeros_like(values[:1])])
    return Solution((mdp.initial * values[0]).sum(), values, q_values, policy)


@jax.jit
def solve(mdp: MDP) -> Solution:
    """The optimal values, and the optimal policy that prefers the first action."""
    plan = backward_induction(None, mdp.spec(1), _backup, mdp)
    assert plan.q_values is not None
    return _solution(mdp, plan.q_values.max(-1), plan.q_values, plan.policy)


def under_policy(table: Float[Array, "... A"], policy: Array) -> Array:
    """The mean of a table over the actions of a policy, given as actions or probabilities."""
    if policy.ndim < table.ndim:
        return choose(table, policy)
    return jnp.where(policy > 0, policy * table, 0).sum(-1)


def follow(mdp: MDP, rewards: Array, policy: Array) -> tuple[Array, Array]:
    """A policy's V_0[S] and Q[H, S, A] for `rewards` [S, A] or [H, S, A], in the true kernel."""

    def stage(next_values: Array, index: Array) -> tuple[Array, Array]:
        q_values = at_stage(rewards, index, 2) + mdp.dynamics.expect(next_values, index)
        return under_policy(q_values, at_stage(policy, index, policy.ndim - 1)), q_values

    stages = jnp.arange(mdp.horizon, dtype=jnp.int32)
    return lax.scan(stage, jnp.zeros(mdp.num_states), stages, reverse=True)


def evaluate(mdp: MDP, policy: Array) -> Solution:
    """The values of actions [H, S] or probabilities [H, S, A]."""
    policy = as_policy(mdp, policy)
    _, q_values = follow(mdp, mdp.rewards, policy)
    q_values = jnp.where(jnp.broadcast_to(mdp.available, q_values.shape), q_values, -jnp.inf)
    return _solution(mdp, under_policy(q_values, policy), q_values, policy)


def occupancy(mdp: MDP, policy: Array) -> Float[Array, "H S A"]:
    """The probability of each state and action at each stage."""
    policy = as_policy(mdp, policy)
    chances = jax.nn.one_hot(policy, mdp.num_actions) if policy.ndim == 2 else policy

    def stage(states: Array, index: Array) -> tuple[Array, Array]:
        pairs = states[:, None] * chances[index]
        return mdp.dynamics.push(pairs, index), pairs

    return lax.scan(stage, mdp.initial, jnp.arange(mdp.horizon, dtype=jnp.int32))[1]


def action_gaps(mdp: MDP) -> Float[Array, "H S A"]:
    """`V* - Q*`: exactly 0 for optimal actions, and NaN for unavailable ones.

    A policy's value for these as rewards is its regret. Unlike `V* - V^pi` it is never negative,
    and small regrets are not lost in the rounding of large values.
    """
    # Shifting rewards changes no gap, and values near 0 round the least.
    shift = jnp.clip(0, mdp.reward_range[0], mdp.reward_range[1])
    q_values = solve(dataclasses.replace(mdp, rewards=mdp.rewards - shift)).q_values
    best = q_values.max(-1, keepdims=True)
    gaps = jnp.where(ties_with(q_values, best), 0, best - q_values)
    return jnp.where(jnp.isneginf(q_values), jnp.nan, gaps)
