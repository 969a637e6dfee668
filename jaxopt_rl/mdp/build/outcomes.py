"""The list of outcomes, into which every tabular source of MDPs is read."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxopt_rl.mdp.detours import Detours
from jaxopt_rl.mdp.limits import check_outcomes

END = -1  # the next state of an outcome that ends the episode
EXACT = 1e-5  # a sum this close to 1 is off only by floating point
Spell = Callable[[str, Any], str]  # writes an option and its value, for a message that advises it


def keyword(name: str, value: Any) -> str:
    """None leaves the option's value open."""
    return f"{name}=" if value is None else f"{name}={value!r}"


def name_row(*index: int) -> str:
    """A row's place in words, from (state, action) or (stage, state, action)."""
    axes = ("stage", "state", "action")[-len(index) :]
    return ", ".join(f"{axis} {i}" for axis, i in zip(axes, index, strict=True))


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """Parallel arrays, one entry for each outcome. Repeated outcomes add up.

    A row is a state and an action, at one stage if the transitions depend on it.
    """

    shape: tuple[int, ...]  # of the rows: (S, A), or (H, S, A)
    rows: tuple[np.ndarray, ...]  # one index array for each axis of `shape`
    next_states: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray  # one for each outcome, or means [S, A] or [H, S, A], which stay exact
    listed: np.ndarray | None = None  # the rows that exist; a state with none is terminal
    describe: Callable[..., str] = name_row  # names a row in messages, given its index
    advice: str = ""  # added to the error if a row does not sum to 1
    spell: Spell = keyword
    by_state: bool = False  # whether the rewards were given for states, whatever the action
    detours: Detours | None = None  # from an array of rewards that covers impossible outcomes

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def has_means(self) -> bool:
        return self.rewards.ndim > 1

    def name(self, *index: Any) -> str:
        """A row's place in words. A stage is left out if the rows do not depend on it."""
        return self.describe(*map(int, (0, *index)[-len(self.shape) :]))

    def name_at(self, flat_index: Any) -> str:
        return self.name(*np.unravel_index(flat_index, self.shape))

    def rows_of(self, chosen: np.ndarray) -> np.ndarray:
        """A mask of the rows that have one of these outcomes."""
        mask = np.zeros(self.shape, bool)
        mask[tuple(axis[chosen] for axis in self.rows)] = True
        return mask

    def possible(self) -> np.ndarray:
        """A mask of the rows that are not all zero."""
        return self.rows_of(self.probabilities != 0)

    def ever(self, available: np.ndarray) -> np.ndarray:
        """A mask of the rows that are available at some stage at which they apply."""
        ever = available.any(axis=0) if available.ndim > len(self.shape) else available
        return np.broadcast_to(ever, self.shape)

    def paid(
        self, mask: np.ndarray, possible: bool = True
    ) -> tuple[np.ndarray, Callable[[Any], str]]:
        """The rewards of the masked rows, and a function that names the row of the i-th reward.

        With `possible=False`, they are the rewards of outcomes whose probability is 0.
        """
        if self.has_means:
            means, chosen = np.broadcast_arrays(self.rewards, mask)
            return means[chosen], lambda i: self.name(*np.argwhere(chosen)[i])
        chosen = self.ever(mask)[self.rows] & ((self.probabilities != 0) == possible)
        return self.rewards[chosen], lambda i: self.name(*(axis[chosen][i] for axis in self.rows))

    def negated(self) -> Self:
        """With costs as rewards. Unlike -x, 0 - x is never -0.0."""
        given: Any = self.detours
        detours = given and given.replace(rewards=0 - given.rewards, others=0 - given.others)
        return self.replace(rewards=0 - self.rewards, detours=detours)

    def with_rows(self, rows: np.ndarray, actions: np.ndarray) -> Self:
        """With only the outcomes of these rows, and only these actions, which are renumbered."""
        if rows.all() and actions.all():
            return self
        kept = np.broadcast_to(rows & actions, self.shape)[self.rows]
        *leading, moves = (axis[kept] for axis in self.rows)
        originals = np.flatnonzero(actions)
        return self.replace(
            shape=(*self.shape[:-1], len(originals)),
            rows=(*leading, np.searchsorted(originals, moves)),
            next_states=self.next_states[kept],
            probabilities=self.probabilities[kept],
            rewards=self.rewards[..., actions] if self.has_means else self.rewards[kept],
            listed=None,
            describe=lambda *index: self.describe(*index[:-1], int(originals[index[-1]])),
            detours=self.detours and self.detours.with_actions(actions),
        )

    def with_end(self) -> Self:
        """With one more state, which has no outcomes, in place of `END`."""
        *stages, num_states, num_actions = self.shape

        def padded(table: np.ndarray, blank: Any, axis: int = -3) -> np.ndarray:
            return np.insert(table, num_states, blank, axis=axis)

        return self.replace(
            shape=(*stages, num_states + 1, num_actions),
            next_states=np.where(self.next_states == END, num_states, self.next_states),
            rewards=padded(self.rewards, 0, -2) if self.has_means else self.rewards,
            listed=None,
            detours=self.detours and self.detours.with_rows(padded),
        )

    def with_loops(self, chosen: np.ndarray, probability: float = 1) -> Self:
        """With one more outcome in each of these rows, which stays put and pays 0."""
        if not chosen.any():
            return self
        loops, paid = np.nonzero(chosen), self.rewards
        zeros = np.zeros(len(loops[0]))
        return self.replace(
            rows=tuple(np.concatenate(pair) for pair in zip(self.rows, loops, strict=True)),
            next_states=np.concatenate([self.next_states, loops[-2]]),
            probabilities=np.concatenate([self.probabilities, zeros + probability]),
            rewards=np.where(chosen, 0, paid) if self.has_means else np.concatenate([paid, zeros]),
        )

    def by_stage(self, horizon: int) -> Self:
        """The same outcomes, listed for each stage."""
        if len(self.shape) == 3:
            return self
        count = len(self.next_states)
        check_outcomes("Listed for each stage, the transitions", horizon * count)
        return self.replace(
            shape=(horizon, *self.shape),
            rows=(np.repeat(np.arange(horizon), count), *(np.tile(i, horizon) for i in self.rows)),
            next_states=np.tile(self.next_states, horizon),
            probabilities=np.tile(self.probabilities, horizon),
            rewards=self.rewards if self.has_means else np.tile(self.rewards, horizon),
            listed=None if self.listed is None else np.tile(self.listed, (horizon, 1, 1)),
            describe=lambda _, *row: self.describe(*row),
        )

    def by_outcome(self) -> np.ndarray:
        """Each outcome's reward. Means that depend on the stage need outcomes that do."""
        if self.has_means:
            return np.broadcast_to(self.rewards, self.shape)[self.rows]
        return self.rewards
