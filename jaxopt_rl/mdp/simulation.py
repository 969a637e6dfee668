"""One episode of a policy in an MDP."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.core import threefry
from jaxopt_rl.core.tables import at_stage, take
from jaxopt_rl.engines.xla.meshes import on_any_mesh
from jaxopt_rl.mdp.interface import Spec, Trajectory
from jaxopt_rl.mdp.model import MDP, draw_rewards, draw_start


def valid_rows(policy: Any, available: Any) -> Any:
    """Where actions [...] or probabilities [..., A] are a distribution over `available` [..., A].

    It takes NumPy's arrays or JAX's.
    """
    if policy.ndim < available.ndim:
        actions = np.arange(available.shape[-1], dtype=np.int32).reshape(*[1] * policy.ndim, -1)
        return (available & (policy[..., None] == actions)).any(-1)
    error = abs((policy * available).sum(-1) - 1) + abs(policy.sum(-1) - 1)
    return (policy >= 0).all(-1) & (error < 1e-4)


def as_policy(mdp: MDP | Spec, policy: Array) -> Array:
    """Check a policy's shape and type, and its entries too unless they are traced."""
    shape = mdp.horizon, mdp.num_states
    policy = jnp.asarray(policy)
    if mdp.horizon == 1 and policy.ndim == (1 if jnp.issubdtype(policy.dtype, jnp.integer) else 2):
        policy = policy[None]  # a single stage, as in a continuing MDP, needs no axis
    if policy.shape == shape and jnp.issubdtype(policy.dtype, jnp.integer):
        policy = policy.astype(jnp.int32)
    elif policy.shape == (*shape, mdp.num_actions):
        policy = policy.astype(float)
    else:
        raise ValueError(
            f"A policy is integer actions [H, S] = {shape} or probabilities [H, S, A] = "
            f"{(*shape, mdp.num_actions)}, not {policy.dtype} of shape {policy.shape}."
        )
    if not any(isinstance(x, jax.core.Tracer) for x in (policy, mdp.available)):
        available = np.broadcast_to(mdp.available, (*shape, mdp.num_actions))
        valid = valid_rows(np.asarray(policy), available)
        if not valid.all():
            stage, state = np.argwhere(~valid)[0]
            raise ValueError(
                f"The policy at stage {stage}, state {state} is {policy[stage, state]}: it must "
                "be an available action, or a distribution over the available actions."
            )
    return policy


@on_any_mesh
def rollout(key: Array, mdp: MDP, policy: Array) -> Trajectory:
    """Play a policy for one episode.

    Args:
        key: a random key.
        mdp: one MDP.
        policy: actions [H, S] or probabilities [H, S, A].

    Returns:
        An `rl.Trajectory` whose rewards are in the MDP's own units. Map them with `mdp.to_unit`
        before an agent sees them.
    """
    policy = as_policy(mdp, policy)
    stages = jnp.arange(mdp.horizon, dtype=jnp.int32)
    uniforms = threefry.uniform(key, (mdp.horizon + 1,))
    coins = threefry.uniform(key, (mdp.horizon,), 2)

    def step(state: Array, stage: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        if policy.ndim == 2:
            action = take(policy, stage, state)
        else:
            chances = take(policy, stage, state, jnp.arange(mdp.num_actions, dtype=jnp.int32))
            action = _draw_action(chances, at_stage(coins, stage, 0))
        next_state, slot = mdp.dynamics.sample(at_stage(uniforms, stage, 0), stage, state, action)
        return next_state, (state, action, slot)

    last, path = lax.scan(step, draw_start(mdp, uniforms[-1]), stages)
    states, actions, slots = path
    rewards = draw_rewards(mdp, key, stages, states, actions, slots)
    return Trajectory(jnp.append(states, last), actions, rewards, slots)


def step_from(key: Array, mdp: MDP, policy: Array, state: Array) -> Trajectory:
    """One step of a continuing MDP. `policy` is that state's: [1, 1] or [1, 1, A]."""
    uniforms = threefry.uniform(key, (2,))
    action = _draw_action(policy[0, 0], uniforms[1]) if policy.ndim == 3 else policy[0, 0]
    next_state, slot = mdp.dynamics.sample(uniforms[0], 0, state, action)
    reward = draw_rewards(mdp, key, 0, state, action, slot)
    return Trajectory(jnp.stack([state, next_state]), action[None], reward[None], slot[None])


def _draw_action(chances: Array, uniform: Array) -> Array:
    edges = jnp.cumsum(chances)
    return (edges <= uniform * edges[-1]).sum(dtype=jnp.int32)
