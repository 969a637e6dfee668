"""The counts of a large log, which cost what the log holds, however uneven its rows are."""

from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.core.sums import Sum

_PADDING = 3  # a block has at most this many slots for each distinct outcome in the log


class Block(Counts):
    """R visited rows, as counts [1, R, G]. The lists hold what was seen, and are no support."""

    places: tuple[Int[Array, "1 R"], ...]  # each row's stage if stages differ, state and action
    num_states: int = struct.field(pytree_node=False)

    def dense(self) -> Int[Array, "1 R S"]:
        rows = jnp.arange(self.visits.size)[None, :, None]
        empty = jnp.zeros((1, rows.size, self.num_states), jnp.int32)
        return empty.at[0, rows, self.successors].add(self.sparse())


class RaggedCounts(struct.PyTreeNode):
    """Visited rows only, in blocks of similar width, so that one wide row pads few others.

    `rl.pessimistic_plan` and `rl.value_bounds` take them as they do an `rl.Counts`.
    """

    blocks: tuple[Block, ...]
    shape: tuple[int, ...] = struct.field(pytree_node=False)  # [S, A], or [H, S, A] by stage

    @classmethod
    def from_steps(
        cls,
        shape: tuple[int, ...],
        rows: tuple[np.ndarray, ...],
        rewards: np.ndarray,
        next_states: np.ndarray,
    ) -> Self:
        """From each step's index into a table of this shape, reward in [0, 1] and next state."""
        size = shape[-2]
        places, row_of_step = np.unique(np.ravel_multi_index(rows, shape), return_inverse=True)
        outcomes, seen = np.unique(row_of_step * size + next_states, return_counts=True)
        widths, totals = np.bincount(outcomes // size), np.bincount(row_of_step, rewards)
        firsts, left, blocks = widths.cumsum() - widths, np.argsort(-widths, kind="stable"), []
        while len(left):
            slots = np.arange(widths[left[0]])
            taken, left = np.split(left, [_PADDING * len(outcomes) // len(slots)])
            # A spare slot repeats its row's last state, with a count of 0.
            width = widths[None, taken, None]
            entries = firsts[None, taken, None] + np.minimum(slots, width - 1)
            block = Block(
                jnp.asarray(seen[entries] * (slots < width), jnp.int32),
                Sum.zeros((1, len(taken))).add(jnp.asarray(totals[None, taken], float)),
                jnp.asarray(outcomes[entries] % size, jnp.int32),
                tuple(map(jnp.int32, np.unravel_index(places[None, taken], shape))),
                size,
            )
            blocks.append(block)
        return cls(tuple(blocks), shape)

    def table(
        self, of_block: Callable[[Block], Array], unvisited: ArrayLike, stage: ArrayLike | None
    ) -> Array:
        """A number for each row, as one stage's table [S, A], or without a stage as the whole."""
        table = jnp.broadcast_to(unvisited, self.shape if stage is None else self.shape[-2:])
        for block in self.blocks:
            places = block.places
            if len(places) > table.ndim:  # the rows of other stages go out of bounds
                places = jnp.where(places[0] == stage, places[1], len(table)), places[2]
            table = table.at[places].set(of_block(block), mode="drop")
        return table

    @property
    def visits(self) -> Int[Array, "... S A"]:
        """N."""
        return self.table(lambda block: block.visits, jnp.int32(0), None)

    @property
    def mean_rewards(self) -> Float[Array, "... S A"]:
        """The mean of each row's rewards; 0 where there are no visits."""
        return self.table(lambda block: block.mean_rewards, jnp.zeros(()), None)


def visited(counts: Counts | RaggedCounts, stage: ArrayLike) -> Array:
    """Which rows [S, A] of a stage have visits."""
    if isinstance(counts, Counts):
        return counts.at(stage).visits > 0
    return counts.table(lambda block: block.visits > 0, False, stage)
