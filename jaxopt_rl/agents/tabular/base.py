"""The base of the agents that plan from counts alone."""

from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.interface import Spec, Trajectory, true_rewards


class CountingAgent(Agent):
    """An agent whose whole state is its counts."""

    known_rewards: bool = struct.field(pytree_node=False)
    pooled: bool | None = struct.field(pytree_node=False)
    ties: str = struct.field(pytree_node=False)

    def init(self, key: Array, spec: Spec) -> Counts:
        return Counts.create(spec, self.pooled)

    def update(
        self, key: Array, state: Counts, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> Counts:
        return state.update(trajectory)

    def rewards(self, here: Counts, spec: Spec, stage: ArrayLike) -> Float[Array, "S A"]:
        """The estimate of one stage's mean rewards, or the truth if it is known."""
        return at_stage(true_rewards(spec), stage, 2) if self.known_rewards else here.mean_rewards
