"""The statistics that tabular agents share."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxopt_rl.agents.base import Agent, pools
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.core.tables import add_at, at_stage, dot
from jaxopt_rl.mdp.dynamics import at_slots, to_states
from jaxopt_rl.mdp.interface import Spec, Trajectory
from jaxopt_rl.mdp.limits import check_size


class Counts(struct.PyTreeNode):
    """Visits, next states and rewards for each row.

    A row is (state, action) if stages are pooled, else (stage, state, action). Tables then have
    a leading axis H, which `at` removes.
    """

    _slots: Int[Array, "... S A G"]  # how often each slot of a row was the next state
    _rewards: Sum
    _successors: Int[Array, "... S A G"] | None

    @classmethod
    def create(cls, spec: Spec, pooled: bool | None = None) -> Self:
        """Empty counts. By default stages are pooled if the MDP is stationary."""
        stages = () if pools(spec, pooled) else (spec.horizon,)
        rows = (*stages, spec.num_states, spec.num_actions)
        width = spec.num_states if spec.successors is None else spec.successors.shape[-1]
        check_size("A tabular agent's counts", *rows, width)
        return cls(jnp.zeros((*rows, width), jnp.int32), Sum.zeros(rows), spec.successors)

    def update(self, trajectory: Trajectory) -> Self:
        rows = trajectory._rows
        earned = add_at(jnp.zeros_like(self._rewards.total), trajectory.rewards, *rows)
        slots = add_at(self._slots, 1, *rows, trajectory.slots)
        return self.replace(_slots=slots, _rewards=self._rewards.add(earned))

    def at(self, stage: ArrayLike) -> Self:
        """The counts that apply at one stage, with tables [S, A]."""
        return self.replace(
            _slots=at_stage(self._slots, stage, 3),
            _rewards=jax.tree.map(lambda table: at_stage(table, stage, 2), self._rewards),
            _successors=None if self._successors is None else at_stage(self._successors, stage, 3),
        )

    @property
    def visits(self) -> Int[Array, "... S A"]:
        return self._slots.sum(-1, dtype=jnp.int32)

    @property
    def mean_rewards(self) -> Float[Array, "... S A"]:
        """0 where there are no visits."""
        return self._rewards.total / jnp.maximum(self.visits, 1)

    def expect(self, values: Float[Array, " S"], stage: ArrayLike) -> Float[Array, "S A"]:
        """The mean of `values` over the next states seen; 0 where there are none."""
        here = self.at(stage)
        return dot(here._frequencies, here._at_slots(values))

    def variance(self, values: Float[Array, " S"], stage: ArrayLike) -> Float[Array, "S A"]:
        here = self.at(stage)
        deviations = here._at_slots(values) - here.expect(values, stage)[..., None]
        return dot(here._frequencies, deviations**2)

    def dense(self) -> Int[Array, "... S A S"]:
        """How often each next state followed each row."""
        *rows, _ = self._slots.shape
        check_size("This agent weighs every next state in every row, and", *rows, rows[-2])
        return to_states(self._slots, self._successors, rows[-2])

    @property
    def _frequencies(self) -> Array:
        return self._slots / jnp.maximum(self.visits, 1)[..., None]

    def _at_slots(self, values: Array) -> Array:
        return at_slots(jnp.asarray(values), self._successors, 0)


def with_successors(state: Any, successors: Array | None) -> Any:
    """Swap the successor table in any `Counts` of a state.

    A batch of states holds a copy for each run, which is slow to read and a waste to store.
    """

    def swap(node: Any) -> Any:
        return node.replace(_successors=successors) if isinstance(node, Counts) else node

    return jax.tree.map(swap, state, is_leaf=lambda node: isinstance(node, Counts))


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

    def _rewards(self, here: Counts, spec: Spec, stage: ArrayLike) -> Float[Array, "S A"]:
        return at_stage(spec.rewards, stage, 2) if self.known_rewards else here.mean_rewards
