"""The optimistic Q-learning of Menard et al.'s (2021) experiment, to set beside `ucb_q`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

import jaxopt_rl as rl


class Table(NamedTuple):
    means: Array  # [H, S, A]; the averaged targets, without the row's own bonus
    visits: Array  # [H, S, A]


def upper(table: Table, left: Array) -> Array:
    """Q with the simplified bonus. An unvisited row gets all the steps left."""
    visits = jnp.maximum(table.visits, 1)
    return table.means + jnp.minimum(1 / jnp.sqrt(visits) + left / visits, left)


class LateBonusQ(rl.Agent):
    """It adds the latest bonus after averaging, where `ucb_q` averages it with the targets."""

    def init(self, key: Array, spec: rl.Spec) -> Table:
        shape = spec.horizon, spec.num_states, spec.num_actions
        return Table(jnp.zeros(shape), jnp.zeros(shape, jnp.int32))

    def plan(self, key: Array, state: Table, spec: rl.Spec, episode: Array) -> rl.Plan:
        def backup(table: Table, next_values: Array, stage: Array) -> Array:
            return upper(Table(table.means[stage], table.visits[stage]), spec.horizon - stage)

        return rl.backward_induction(key, spec, backup, state)

    def update(
        self, key: Array, state: Table, spec: rl.Spec, episode: Array, trajectory: rl.Trajectory
    ) -> Table:
        # A step reads only the next stage, which is not yet updated, so all steps go at once.
        rows, horizon = trajectory.rows, spec.horizon
        left = horizon - 1 - rows[0]
        there = jnp.minimum(rows[0] + 1, horizon - 1), trajectory.states[1:]
        ahead = upper(Table(state.means[there], state.visits[there]), left[:, None]).max(-1)
        error = trajectory.rewards + jnp.minimum(ahead, left) - state.means[rows]
        rate = (horizon + 1) / (horizon + state.visits[rows] + 1)
        return Table(state.means.at[rows].add(rate * error), state.visits.at[rows].add(1))
