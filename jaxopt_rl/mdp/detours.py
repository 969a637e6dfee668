"""What a row would pay for a next state that it cannot reach. Robust planning moves mass there."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.dynamics import Factored, Sparse

SPARE = -1  # the state of a slot that holds nothing


class Detours(struct.PyTreeNode):
    """The rewards that were given for impossible outcomes, which successor lists leave out.

    A reward of NaN was not given. The outcome then pays the least of the row's possible ones.
    The three tables are None if only the terminal rewards depend on the next state.
    """

    states: Int[Array, "... S A K"] | None = None
    rewards: Float[Array, "... S A K"] | None = None  # for reaching `states`
    others: Float[Array, "... S A"] | None = None  # for reaching any other state
    terminal_rewards: Float[Array, " S"] | None = None  # paid on top of those

    def with_rows(self, change: Callable[[Any, Any], Any]) -> Self:
        """With `change(table, blank)` for each table, given as [(H,) S, A, slots]."""
        if self.others is None:
            return self
        return self.replace(
            states=change(self.states, SPARE),
            rewards=change(self.rewards, jnp.nan),
            others=change(self.others[..., None], jnp.nan)[..., 0],
        )

    def stored(self) -> Self:
        """With JAX's arrays in its own precision."""
        return jax.tree.map(
            lambda x: jnp.asarray(x, jnp.int32 if x.dtype.kind in "iu" else float), self
        )

    def with_actions(self, kept: Any) -> Self:
        return self.with_rows(lambda table, _: table[..., kept, :])


class Payments(NamedTuple):
    """What the rows of one stage pay for each next state, before any terminal reward."""

    successors: Int[Array, "... G"]  # SPARE where the outcome is impossible
    payoffs: Float[Array, "... G"]
    detours: Int[Array, "... K"]
    detour_payoffs: Float[Array, "... K"]
    others: Float[Array, " ..."]

    def spread(self, num_states: int) -> Float[Array, " S"]:
        """One row's reward for every next state."""
        row = scatter(jnp.full(num_states, self.others), self.detours, self.detour_payoffs)
        return scatter(row, self.successors, self.payoffs)


def scatter(row: Float[Array, " S"], states: Array, entries: Array) -> Float[Array, " S"]:
    """The row with these entries, other than those of spare slots."""
    return row.at[jnp.where(states == SPARE, len(row), states)].set(entries, mode="drop")


def varies_by_outcome(dynamics: Sparse | Factored, detours: Detours | None) -> bool:
    """Whether a reward other than the terminal one depends on the next state."""
    return dynamics.payoffs is not None if detours is None else detours.others is not None


def on_arrival(
    detours: Detours | None, terminal: Bool[Array, " S"], stage: ArrayLike, horizon: int
) -> Float[Array, " S"]:
    """The terminal rewards that a step pays: it is an episode's last if its next state ends it."""
    if detours is None or detours.terminal_rewards is None:
        return jnp.zeros(terminal.shape)
    return jnp.where(terminal | (stage == horizon - 1), detours.terminal_rewards, 0)


def payments(
    dynamics: Sparse | Factored,
    chances: Float[Array, "S A G"],
    rewards: Array,
    detours: Detours | None,
    arrival: Float[Array, " S"],
    stage: ArrayLike,
) -> Payments:
    """The payments of the stage with these chances. `arrival` is taken out of stored rewards."""
    slots = jnp.broadcast_to(jnp.arange(chances.shape[-1], dtype=jnp.int32), chances.shape)
    successors = slots if dynamics.successors is None else at_stage(dynamics.successors, stage, 3)
    payoffs = at_stage(rewards, stage, 2)[..., None]
    payoffs = payoffs if dynamics.payoffs is None else at_stage(dynamics.payoffs, stage, 3)
    payoffs = payoffs - arrival[successors]
    least = payoffs.min(axis=-1, where=chances > 0, initial=jnp.inf)
    possible = jnp.where(chances > 0, successors, SPARE), payoffs
    if detours is None or detours.others is None:
        return Payments(*possible, jnp.full_like(slots[..., :1], SPARE), least[..., None], least)
    assert detours.states is not None and detours.rewards is not None
    given, others = at_stage(detours.rewards, stage, 3), at_stage(detours.others, stage, 2)
    return Payments(
        *possible,
        at_stage(detours.states, stage, 3),
        jnp.where(jnp.isnan(given), least[..., None], given),
        jnp.where(jnp.isnan(others), least, others),
    )


def reward_table(mdp: Any) -> Float[Array, "... S A S"]:
    """An MDP's reward for every next state, possible or not. It has stages if the MDP does."""

    def stage(index: Array) -> Array:
        arrival = on_arrival(mdp.detours, mdp.terminal, index, mdp.horizon)
        chances = at_stage(mdp.dynamics.probabilities, index, 3)
        paid = payments(mdp.dynamics, chances, mdp.rewards, mdp.detours, arrival, index)
        return jax.vmap(jax.vmap(lambda row: row.spread(mdp.num_states) + arrival))(paid)

    return stage(jnp.int32(0)) if mdp.stationary else jax.vmap(stage)(jnp.arange(mdp.horizon))
