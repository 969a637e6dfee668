"""The statistics that tabular agents share."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxopt_rl.agents.base import check_spec
from jaxopt_rl.agents.logs import read_log
from jaxopt_rl.agents.slots import Slotted, checked_steps
from jaxopt_rl.confidence.rows import Rows
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.core.tables import add_at, at_stage, dot
from jaxopt_rl.mdp.dynamics import at_slots, to_states
from jaxopt_rl.mdp.interface import Spec, Trajectory, stage_axis
from jaxopt_rl.mdp.limits import check_size


class Counts(struct.PyTreeNode, Slotted):
    """Visits, next states and rewards for each row: the state of most tabular agents.

    `Counts.create(spec)` makes empty ones, and `update` adds an episode. A backup reads `visits`,
    `mean_rewards` and `expect`.

    A row is (state, action) if stages are pooled. Otherwise it is (stage, state, action), and
    tables have a leading axis H, which `at` removes. Visits are 32-bit integers.

    Example:
        >>> spec = rl.Spec.create(num_states=2, num_actions=1, horizon=2, num_episodes=10)
        >>> path = rl.Trajectory.from_steps(spec, [0, 0, 1], [0, 0], [1.0, 0.5])
        >>> counts = rl.Counts.create(spec).update(path)
        >>> print(counts.visits[0], counts.mean_rewards[0], counts.dense()[0])
        [2] [0.75] [[1 1]]
    """

    _slots: Int[Array, "... S A G"]  # how often each slot of a row was the next state
    _rewards: Sum  # [..., S, A]: the sum of each row's rewards
    successors: Int[Array, "... S A G"] | None  # the state in each slot, as in the spec

    @classmethod
    def create(cls, spec: Spec, pooled: bool | None = None) -> Self:
        """Empty counts.

        Args:
            spec: the agent's.
            pooled: share counts among stages. By default, if the MDP is stationary.

        Returns:
            Counts that cost the MDP's branching, not S, for each row.
        """
        rows = (*stage_axis(spec, pooled), spec.num_states, spec.num_actions)
        width = spec.num_states if spec.successors is None else spec.successors.shape[-1]
        check_size("A tabular agent's counts", *rows, width)
        return cls(jnp.zeros((*rows, width), jnp.int32), Sum.zeros(rows), spec.successors)

    @classmethod
    def from_transitions(
        cls,
        spec: Spec,
        states: Any,
        actions: Any,
        rewards: Any,
        next_states: Any,
        stages: Any = None,
        *,
        terminated: Any = None,
    ) -> Self:
        """The counts of a log, from its columns. A row that is wrong is refused by its number.

        `rl.load_log` reads a log in its own labels and units, with any number of states.

        Args:
            spec: the agent's.
            states: for each step, counted from 0.
            actions: likewise.
            rewards: mapped to [0, 1].
            next_states: where each step led.
            stages: each step's, to keep counts for each stage. Without them all are pooled.
            terminated: true where a step ended its episode, and false if time merely ran out. Such
                a step leads to a `terminal` state, which the spec must have.

        Returns:
            Counts for `rl.pessimistic_plan` and `rl.value_bounds`.
        """
        check_spec(spec)
        if stages is None and not spec.stationary:
            raise ValueError("This spec's stages differ, so the log needs its column of stages.")
        if spec.successors is None:
            table = *stage_axis(spec, stages is None), spec.num_states, spec.num_actions
            advice = "rl.load_log keeps only the transitions that were seen. These counts"
            check_size(advice, *table, spec.num_states)
        columns = {"states": states, "actions": actions, "rewards": rewards}
        optional = {"stages": stages, "terminated": terminated}
        columns |= {name: x for name, x in optional.items() if x is not None}
        rows, slots, paid = read_log(spec, columns | {"next_states": next_states})
        shape = cls.create(spec, pooled=stages is None).sparse().shape
        seen, totals = np.zeros(shape, np.int32), np.zeros(shape[:-1])
        np.add.at(seen, (*rows, slots), 1)
        np.add.at(totals, rows, paid)  # in float64, since a log may be long
        sums = Sum.zeros(totals.shape).add(jnp.asarray(totals, float))
        return cls(jnp.asarray(seen), sums, spec.successors)

    def update(self, trajectory: Trajectory) -> Self:
        """The counts after an episode, whose rewards are mapped to [0, 1]."""
        trajectory = checked_steps(self, trajectory)
        slots = add_at(self._slots, 1, *trajectory.rows, trajectory.slots)
        rewards = self._rewards.add_at(trajectory.rewards, *trajectory.rows)
        return self.replace(_slots=slots, _rewards=rewards)

    def at(self, stage: ArrayLike) -> Self:
        """The counts that apply at one stage, with tables [S, A]."""
        return self.replace(
            _slots=at_stage(self._slots, stage, 3),
            _rewards=jax.tree.map(lambda table: at_stage(table, stage, 2), self._rewards),
            successors=None if self.successors is None else at_stage(self.successors, stage, 3),
        )

    @property
    def visits(self) -> Int[Array, "... S A"]:
        """N."""
        return self._slots.sum(-1, dtype=jnp.int32)

    @property
    def total_rewards(self) -> Float[Array, "... S A"]:
        """The sum of each row's rewards."""
        return self._rewards.total

    @property
    def mean_rewards(self) -> Float[Array, "... S A"]:
        """Their mean; 0 where there are no visits."""
        return self._rewards.total / jnp.maximum(self.visits, 1)

    def expect(self, values: Float[Array, " S"], stage: ArrayLike) -> Float[Array, "S A"]:
        """The mean of `values` over the next states seen.

        Args:
            values: one for each state.
            stage: whose counts to use. Pooled counts ignore it.

        Returns:
            An array [S, A], which is 0 where there are no visits.
        """
        here = self.at(stage)
        return dot(here.frequencies, here.listed(values))

    def variance(self, values: Float[Array, " S"], stage: ArrayLike) -> Float[Array, "S A"]:
        """The variance of `values` over the next states seen, as `expect` is their mean."""
        here = self.at(stage)
        deviations = here.listed(values) - here.expect(values, stage)[..., None]
        return dot(here.frequencies, deviations**2)

    def rows(self, values: Float[Array, " S"], smoothing: float = 0.0) -> Rows:
        """One stage's estimated transitions, for the faster methods of a confidence set.

        Args:
            values: one for each state.
            smoothing: added to the count of every next state.

        Returns:
            Sparse `rl.confidence.Rows`, with leading axes [S, A].
        """
        values = jnp.asarray(values)
        if not smoothing:
            return Rows(self.listed(values), self.frequencies, values)
        total = self.visits + smoothing * len(values)
        return Rows(self.listed(values), self._slots / total[..., None], values, smoothing / total)

    def listed(self, values: Float[Array, " S"]) -> Float[Array, "#S #A G"]:
        """The values of the G next states that each row of one stage lists."""
        return at_slots(jnp.asarray(values), self.successors, 0)

    @property
    def frequencies(self) -> Float[Array, "... S A G"]:
        """The share of a row's visits that led to each listed state; 0 without visits."""
        return self._slots / jnp.maximum(self.visits, 1)[..., None]

    def sparse(self) -> Int[Array, "... S A G"]:
        """How often each listed state followed each row."""
        return self._slots

    def dense(self) -> Int[Array, "... S A S"]:
        """How often each next state followed each row."""
        return self.spread(self._slots)

    def spread(self, table: Array) -> Array:
        """A table over the listed states [..., S, A, G] as one over all [..., S, A, S]."""
        *rows, _ = self._slots.shape
        check_size("This agent weighs every next state in every row, and", *rows, rows[-2])
        return to_states(table, self.successors, rows[-2])
