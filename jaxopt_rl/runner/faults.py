"""Telling a broken policy, which must never get a regret."""

import jax.numpy as jnp
from jax import Array

from jaxopt_rl.mdp.simulation import valid_rows
from jaxopt_rl.planning.induction import Plan

CAUSES = (
    "",
    "its Q-values hold a NaN",
    "it chose an action out of range (backward_induction gives -1 where Q-values hold a NaN)",
    "its probabilities are NaN, negative or do not sum to 1",
    "it chose an action that is not available",
    "its state was gathered in an MDP with other possible transitions (see rl.align_mdps)",
    "it recommended a policy that is no distribution over the available actions",
    "its search for a plan did not converge within its limit of steps",
    "the simulator paid a reward that is NaN or outside its reward_range",
    "the simulator gave features that are NaN or have a norm above 1",
)
NAN_VALUES, OUT_OF_RANGE, NO_DISTRIBUTION, UNAVAILABLE = range(1, 5)
FOREIGN_STATE, BAD_RECOMMENDATION, UNCONVERGED, BAD_REWARD, BAD_FEATURES = range(5, len(CAUSES))


def fault_of(trusted: bool, available: Array, plan: Plan) -> Array:
    """The number of a cause, or 0 for a sound plan."""
    fault = _fault_of_policy(trusted, available, plan)
    return fault if plan.converged is None else jnp.where(plan.converged, fault, UNCONVERGED)


def _fault_of_policy(trusted: bool, available: Array, plan: Plan) -> Array:
    policy, num_actions = plan.policy, available.shape[-1]
    if policy.ndim == 3:
        malformed, cause = ~valid_rows(policy, jnp.ones(policy.shape, bool)).all(), NO_DISTRIBUTION
    else:
        malformed, cause = policy.astype(jnp.uint32).max() >= num_actions, OUT_OF_RANGE
    if trusted:  # the agent keeps to the available actions, and passes any NaN on to the policy
        return malformed * jnp.int32(NAN_VALUES)
    available = jnp.broadcast_to(available, (*policy.shape[:2], num_actions))
    allowed = valid_rows(policy, available) | available.all(-1)
    fault = jnp.where(malformed, cause, jnp.where(allowed.all(), 0, UNAVAILABLE))
    if plan.q_values is not None:
        read = available if jnp.shape(plan.q_values) == available.shape else True
        fault = jnp.where((jnp.isnan(plan.q_values) & read).any(), NAN_VALUES, fault)
    return fault.astype(jnp.int32)
