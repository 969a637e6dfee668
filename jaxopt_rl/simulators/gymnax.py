"""A gymnax environment as a simulator. Only its methods are called, so nothing imports gymnax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxopt_rl.core import checks
from jaxopt_rl.simulators.base import Simulator, check_simulator


class Gymnax(Simulator):
    """A state is the observation, and gymnax's own state."""

    env: Any = struct.field(pytree_node=False)
    of_observation: Callable[[Any], Array] = struct.field(pytree_node=False)
    params: Any

    def reset(self, key: Array) -> Any:
        # gymnax may start with a Python 0 where its steps give a float.
        state = self.env.reset_env(key, self.params)
        stepped = jax.eval_shape(self.step, key, state, jnp.int32(0))[0]
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, stepped)

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Array, Array]:
        observation, inner, reward, done, _ = self.env.step_env(key, state[1], action, self.params)
        return (observation, inner), reward, done

    def features(self, state: Any) -> Array:
        return self.of_observation(state[0])


def from_gymnax(
    env: Any,
    params: Any,
    *,
    features: Callable[[Any], Array],
    horizon: int,
    reward_range: tuple[float, float],
) -> Simulator:
    """A simulator from a gymnax environment with discrete actions.

    Args:
        env: as from `gymnax.make`.
        params: likewise. Its numbers are leaves, so a grid over them compiles once.
        features: a function from an observation to [D] or [A, D], such as `rl.features.rbf` gives.
        horizon: the most steps in an episode. It takes the place of gymnax's own time limit.
        reward_range: the least and the most that a step pays.

    Returns:
        An `rl.Simulator`, with no `optimal_value`.
    """
    if not hasattr(env, "step_env"):
        raise ValueError(f"from_gymnax takes what gymnax.make returns, not {type(env).__name__}.")
    if (actions := getattr(env.action_space(params), "n", None)) is None:
        raise ValueError(f"{env.name} has continuous actions, and agents need a few discrete ones.")
    if not callable(features):
        raise ValueError(f"features must be a function of the observation, not {features!r}.")
    # Some environments count their time limit as an end, and would stop short of the horizon.
    if checks.integer("horizon", horizon) > getattr(params, "max_steps_in_episode", horizon):
        params = params.replace(max_steps_in_episode=horizon + 1)
    sizes = {"horizon": horizon, "num_actions": int(actions), "reward_range": tuple(reward_range)}
    return check_simulator(Gymnax(env, features, params, **sizes))
