"""The base of the agents that plan from counts alone."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.core.tables import at_stage, dot
from jaxopt_rl.mdp.interface import Spec, Trajectory, stage_axis, true_rewards


class CountingAgent(Agent):
    """An agent whose whole state is its counts."""

    known_rewards: bool = struct.field(pytree_node=False)
    pooled: bool | None = struct.field(pytree_node=False)
    ties: str = struct.field(pytree_node=False)

    def pools_stages(self, spec: Spec) -> bool:
        return not stage_axis(spec, self.pooled)

    def init(self, key: Array, spec: Spec) -> Counts:
        return Counts.create(spec, self.pooled)

    def update(
        self, key: Array, state: Counts, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> Counts:
        return state.update(trajectory)

    def rewards(self, here: Counts, spec: Spec, stage: ArrayLike) -> Float[Array, "S A"]:
        """The estimate of one stage's mean rewards, or the truth if it is known."""
        if not self.known_rewards:
            return here.mean_rewards
        return known_means(here, at_stage(true_rewards(spec), stage, 2))

    def model(
        self, here: Counts, spec: Spec, values: Array, stage: Array
    ) -> tuple[Array, Array, Array]:
        """`rewards`, `here.expect(values)` and 1/N, from one division: the divider is the limit."""
        inverse = 1 / jnp.maximum(here.visits, 1)
        rewards = (
            self.rewards(here, spec, stage) if self.known_rewards else here.total_rewards * inverse
        )
        return rewards, dot(here.sparse().astype(float), here.listed(values)) * inverse, inverse


def known_means(counts: Counts, means: Array) -> Array:
    """The true means, but NaN in a row with a miscounted step, which its NaN reward marks."""
    broken, means = jnp.broadcast_arrays(jnp.isnan(counts.total_rewards), means)
    return jnp.where(broken, jnp.nan, means)
