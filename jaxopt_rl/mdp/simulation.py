"""One episode of a policy in an MDP."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.core import threefry
from jaxopt_rl.core.tables import at_stage, take
from jaxopt_rl.mdp.interface import Trajectory
from jaxopt_rl.mdp.model import MDP, draw_rewards, draw_start


def as_policy(mdp: MDP, policy: Array) -> Array:
    """Check a policy's shape and type, and its entries too unless they are traced."""
    shape = mdp.horizon, mdp.num_states
    policy = jnp.asarray(policy)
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
        chances = np.asarray(policy)
        if chances.ndim == 2:
            chances = chances[..., None] == np.arange(mdp.num_actions)
        allowed = np.where(np.asarray(mdp.available), chances, 0).sum(-1)
        valid = (chances >= 0).all(-1) & (abs(allowed - 1) + abs(chances.sum(-1) - 1) < 1e-4)
        if not valid.all():
            stage, state = np.argwhere(~valid)[0]
            raise ValueError(
                f"The policy at stage {stage}, state {state} is {policy[stage, state]}: it must "
                "be an available action, or a distribution over the available actions."
            )
    return policy


def rollout(key: Array, mdp: MDP, policy: Array) -> Trajectory:
    """Play actions [H, S] or probabilities [H, S, A] for one episode, in the MDP's own units."""
    policy = as_policy(mdp, policy)
    stages = jnp.arange(mdp.horizon, dtype=jnp.int32)
    uniforms = threefry.uniform(key, (mdp.horizon + 1,))
    if policy.ndim == 3:
        policy = _draw_actions(policy, threefry.uniform(key, (mdp.horizon, 1), 2))

    def step(state: Array, stage: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        action = take(policy, stage, state)
        next_state, slot = mdp.dynamics.sample(at_stage(uniforms, stage, 0), stage, state, action)
        return next_state, (state, action, slot)

    last, path = lax.scan(step, draw_start(mdp, uniforms[-1]), stages)
    states, actions, slots = path
    rewards = draw_rewards(mdp, key, stages, states, actions, slots)
    return Trajectory(jnp.append(states, last), actions, rewards, slots)


def _draw_actions(chances: Array, uniforms: Array) -> Array:
    """An action for each stage and state. One state is met at a stage, so they share a draw."""
    edges = jnp.cumsum(chances, axis=-1)
    passed = edges <= uniforms[..., None] * edges[..., -1:]
    return passed.sum(-1, dtype=jnp.int32)
