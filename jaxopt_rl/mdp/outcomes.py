"""From a list of outcomes to successor lists. Every tabular source of MDPs comes through here."""

import dataclasses
import json
import shlex
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.limits import MAX_ENTRIES, check_outcomes, check_size

END = -1  # the next state of an outcome that ends the episode
EXACT = 1e-5  # a sum this close to 1 is off only by floating point
_PER_ENTRY, _ROUNDED = 5e-4, 0.02  # what three decimals can explain: for one entry, and at most
_LARGE, _WASTEFUL = 2**22, 20  # entries, and their ratio to outcomes, that earn a notice


def name_row(*index: int) -> str:
    """A row's place in words, from (state, action) or (stage, state, action)."""
    axes = ("stage", "state", "action")[-len(index) :]
    return ", ".join(f"{axis} {i}" for axis, i in zip(axes, index, strict=True))


def spell_option(name: str, value: Any) -> str:
    """An option as Python and as the command line write it, for a message that advises it."""
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, dict):
        words = ",".join(f"{key}={entry}" for key, entry in value.items())
    else:
        words = ",".join(value) if isinstance(value, list) else value
    code = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else repr(value)
    return f"{name}={code} ({flag if value is True else f'{flag} {shlex.quote(words)}'})"


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """Parallel arrays, one entry for each outcome. Repeated outcomes add up."""

    shape: tuple[int, ...]  # of the rows: (S, A), or (H, S, A)
    rows: tuple[np.ndarray, ...]  # one index array for each axis of `shape`
    next_states: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray | None = None  # one for each outcome, or else there are
    means: np.ndarray | None = None  # [S, A] or [H, S, A]
    listed: np.ndarray | None = (
        None  # the rows that exist, if not all; a state with none is terminal
    )
    describe: Callable[..., str] = name_row  # names a row in messages, given its index
    advise: Callable[[], str] = str  # what may help if a row is no distribution
    layout: str | None = None  # of the array of probabilities that they were read from

    def name(self, *index: Any) -> str:
        """A row's place in words. A stage is left out if the rows do not depend on it."""
        return self.describe(*map(int, (0, *index)[-len(self.shape) :]))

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

    def map_rewards(self, change: Callable[[np.ndarray], np.ndarray]) -> Self:
        rewards, means = (x if x is None else change(x) for x in (self.rewards, self.means))
        return dataclasses.replace(self, rewards=rewards, means=means)

    def with_loops(self, chosen: np.ndarray, probability: float = 1) -> Self:
        """With one more outcome in each of these rows, which stays put and pays 0."""
        if not chosen.any():
            return self
        loops = np.nonzero(chosen)
        zeros = np.zeros(len(loops[0]))
        return dataclasses.replace(
            self,
            rows=tuple(np.concatenate(pair) for pair in zip(self.rows, loops, strict=True)),
            next_states=np.concatenate([self.next_states, loops[-2]]),
            probabilities=np.concatenate([self.probabilities, zeros + probability]),
            rewards=None if self.rewards is None else np.concatenate([self.rewards, zeros]),
            means=None if self.means is None else np.where(chosen, 0, self.means),
        )

    def by_stage(self, horizon: int) -> Self:
        """The same outcomes, listed for each stage."""
        if len(self.shape) == 3:
            return self
        count = len(self.next_states)
        check_size("Planning in this MDP", horizon, *self.shape)
        check_outcomes("Listed for each stage, the transitions", horizon * count)
        return dataclasses.replace(
            self,
            shape=(horizon, *self.shape),
            rows=(np.repeat(np.arange(horizon), count), *(np.tile(i, horizon) for i in self.rows)),
            next_states=np.tile(self.next_states, horizon),
            probabilities=np.tile(self.probabilities, horizon),
            rewards=None if self.rewards is None else np.tile(self.rewards, horizon),
            listed=None if self.listed is None else np.tile(self.listed, (horizon, 1, 1)),
            describe=lambda _, *row: self.describe(*row),
        )

    def by_outcome(self) -> np.ndarray:
        """Each outcome's reward. Means that depend on the stage need outcomes that do."""
        if self.rewards is not None:
            return self.rewards
        return np.broadcast_to(np.asarray(self.means), self.shape)[self.rows]

    def paid(self, available: np.ndarray) -> np.ndarray:
        """Every reward that an episode can meet."""
        if self.rewards is not None:
            return self.rewards[self.ever(available)[self.rows] & (self.probabilities != 0)]
        means, used = np.broadcast_arrays(np.asarray(self.means), available)
        return means[used]

    def compile(self, available: np.ndarray) -> tuple[Sparse, Any]:
        """The kernel and the mean rewards. Rows that are never available stay in place."""
        available = self.ever(available)
        num_states, num_rows = self.shape[-2], available.size
        rows = np.ravel_multi_index(self.rows, self.shape)
        used = available.ravel()[rows] & (self.probabilities != 0)
        rows, masses = rows[used], self.probabilities[used].astype(np.float64)
        masses = masses / self._totals(rows, masses, available.ravel())[rows]
        rewards = np.zeros(len(rows)) if self.rewards is None else self.rewards[used]

        idle = np.flatnonzero(~available)
        cells = np.concatenate([rows, idle]) * num_states + np.concatenate(
            [self.next_states[used], idle // self.shape[-1] % num_states]
        )
        masses = np.concatenate([masses, np.ones(len(idle))])
        rewards = np.concatenate([rewards, np.zeros(len(idle))])
        cells, merged = np.unique(cells, return_inverse=True)
        probabilities = np.bincount(merged, masses)
        payoffs = np.bincount(merged, masses * rewards) / probabilities
        rows, next_states = np.divmod(cells, num_states)
        means = np.bincount(rows, probabilities * payoffs, num_rows)

        lengths = np.bincount(rows)
        self._check_padding(lengths)
        varied = not np.allclose(payoffs, means[rows], rtol=1e-9, atol=1e-12)
        columns = [probabilities, payoffs] if varied else [probabilities]
        successors, tables = pad(self.shape, rows, next_states, columns, lengths.max())
        kernel = Sparse.create(successors, tables[0], tables[1] if varied else None)
        return kernel, self.means if self.rewards is None else means.reshape(self.shape)

    def _name(self, row: int | np.integer) -> str:
        return self.name(*np.unravel_index(row, self.shape))

    def _check_padding(self, lengths: np.ndarray) -> None:
        width, widest = int(lengths.max()), self._name(lengths.argmax())
        what = f"Padding every row to the {width:,} successors of {widest}"
        check_size(what, *self.shape, width)
        if width * len(lengths) > _LARGE and width > _WASTEFUL * lengths.mean():
            warnings.warn(
                f"{what} makes this MDP {width / lengths.mean():,.0f} times as large, in memory "
                "and in time, as its outcomes alone.",
                stacklevel=2,
            )

    def _totals(self, rows: np.ndarray, masses: np.ndarray, available: np.ndarray) -> np.ndarray:
        if (masses < 0).any():
            first = np.argmax(masses < 0)
            raise ValueError(
                f"The transitions of {self._name(rows[first])} have the negative probability "
                f"{masses[first]:g}."
            )
        totals = np.bincount(rows, masses, len(available))
        errors = np.where(available, np.abs(totals - 1), 0)
        lengths = np.bincount(rows, minlength=len(available))
        wrong = ~(errors <= np.minimum(_PER_ENTRY * lengths, _ROUNDED) + EXACT)
        if wrong.any():
            row = wrong.argmax()
            nonzero = spell_option("available", "nonzero")
            empty = f"If a row of zeros is an unavailable action, pass {nonzero}."
            advice = [self.advise() if totals[wrong].any() else "", "" if totals[row] else empty]
            total = "NaN" if np.isnan(totals[row]) else f"{totals[row]:.6g}"
            problem = f"The transition probabilities of {self._name(row)} sum to {total}, not 1."
            raise ValueError(" ".join(filter(None, [problem, *advice])))
        if errors.max() > EXACT:
            row = errors.argmax()
            warnings.warn(
                f"Renormalized {np.sum(errors > EXACT):,} row(s) of rounded probabilities; the "
                f"farthest from 1, {self._name(row)}, summed to {totals[row]:.6g}.",
                stacklevel=2,
            )
        return totals


def pad(
    shape: tuple[int, ...],
    rows: np.ndarray,
    next_states: np.ndarray,
    columns: list[np.ndarray],
    width: int,
) -> tuple[np.ndarray | None, list[np.ndarray]]:
    """Lay out distinct entries, sorted by row and next state, in tables of `width` slots a row.

    Spare slots get impossible states. Past half of S, slots are simply states: no look-ups.
    """
    num_states, num_rows = shape[-2], int(np.prod(shape))
    successors, slots = None, next_states
    if 2 * width > num_states and (width == num_states or num_rows * num_states <= MAX_ENTRIES):
        width = num_states
    else:
        # A row of n entries leaves at least width - n of the first `width` states free.
        free = np.ones((num_rows, width), bool)
        free[rows[next_states < width], next_states[next_states < width]] = False
        spare = width - np.bincount(rows, minlength=num_rows)
        fill_rows, fill_states = np.nonzero(free & (free.cumsum(axis=1) <= spare[:, None]))
        cells = rows * num_states + next_states
        ordered = np.sort(np.concatenate([cells, fill_rows * num_states + fill_states]))
        successors = (ordered % num_states).reshape(*shape, width)
        slots = np.searchsorted(ordered, cells) % width
    tables = [np.zeros((num_rows, width)) for _ in columns]
    for table, column in zip(tables, columns, strict=True):
        table[rows, slots] = column
    return successors, [table.reshape(*shape, width) for table in tables]
