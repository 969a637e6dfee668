"""From a list of outcomes to successor lists. Every tabular source of MDPs comes through here."""

import dataclasses
import warnings
from collections.abc import Callable

import numpy as np

from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.limits import MAX_ENTRIES, check_size

EXACT = 1e-5  # a sum this close to 1 is off only by floating point
_PER_ENTRY, _ROUNDED = 5e-4, 0.02  # what three decimals can explain: for one entry, and at most
_LARGE, _WASTEFUL = 2**22, 20  # entries, and their ratio to outcomes, that earn a notice


def name_row(*index: int) -> str:
    """A row's place in words, from (state, action) or (stage, state, action)."""
    axes = ("stage", "state", "action")[-len(index) :]
    return ", ".join(f"{axis} {i}" for axis, i in zip(axes, index, strict=True))


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """Parallel arrays, one entry for each outcome. Repeated outcomes add up."""

    shape: tuple[int, ...]  # of the rows: (S, A), or (H, S, A)
    rows: tuple[np.ndarray, ...]  # one index array for each axis of `shape`
    next_states: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray | None = None
    describe: Callable[..., str] = name_row  # names a row in messages, given its index

    def compile(self, available: np.ndarray) -> tuple[Sparse, np.ndarray | None]:
        """The kernel, and the rows' mean rewards if outcomes have rewards.

        `available` is a mask shaped like the rows. Other rows are ignored, and stay in place.
        """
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
        return kernel, None if self.rewards is None else means.reshape(self.shape)

    def _name(self, row: int | np.integer) -> str:
        return self.describe(*(int(i) for i in np.unravel_index(row, self.shape)))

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
            raise ValueError(
                f"The transition probabilities of {self._name(row)} sum to {totals[row]:.6g}, "
                "not 1."
            )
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
