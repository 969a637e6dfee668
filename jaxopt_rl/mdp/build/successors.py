"""From a list of outcomes to successor lists, whose rows are checked to be distributions."""

import warnings
from typing import Any

import numpy as np

from jaxopt_rl.mdp.build.outcomes import EXACT, Outcomes
from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.limits import MAX_ENTRIES, check_size

_PER_ENTRY, _ROUNDED = 5e-4, 0.02  # what three decimals can explain: for one entry, and at most
_LARGE, _WASTEFUL = 2**22, 20  # entries, and their ratio to outcomes, that earn a notice


def tabulate(outcomes: Outcomes, available: np.ndarray) -> tuple[Sparse, np.ndarray]:
    """The dynamics and the mean rewards. Rows that are never available stay in place."""
    available = outcomes.ever(available)
    num_states, num_rows = outcomes.shape[-2], available.size
    rows = np.ravel_multi_index(outcomes.rows, outcomes.shape)
    used = available.ravel()[rows] & (outcomes.probabilities != 0)
    rows = rows[used]
    masses = outcomes.probabilities[used] / row_totals(outcomes, available)[rows]
    rewards = np.zeros(len(rows)) if outcomes.has_means else outcomes.rewards[used]

    idle = np.flatnonzero(~available)
    cells = np.concatenate([rows, idle]) * num_states + np.concatenate(
        [outcomes.next_states[used], idle // outcomes.shape[-1] % num_states]
    )
    masses = np.concatenate([masses, np.ones(len(idle))])
    rewards = np.concatenate([rewards, np.zeros(len(idle))])
    cells, merged = np.unique(cells, return_inverse=True)
    probabilities = np.bincount(merged, masses)
    payoffs = np.bincount(merged, masses * rewards) / probabilities
    rows, next_states = np.divmod(cells, num_states)
    means = np.bincount(rows, probabilities * payoffs, num_rows)

    lengths = np.bincount(rows)
    _check_padding(outcomes, lengths)
    varied = not np.allclose(payoffs, means[rows], rtol=1e-9, atol=1e-12)
    columns = [probabilities, payoffs] if varied else [probabilities]
    successors, tables = pad(outcomes.shape, rows, next_states, columns, lengths.max())
    kernel = Sparse.create(successors, tables[0], tables[1] if varied else None)
    return kernel, outcomes.rewards if outcomes.has_means else means.reshape(outcomes.shape)


def _check_padding(outcomes: Outcomes, lengths: np.ndarray) -> None:
    width, widest = int(lengths.max()), outcomes.name_at(lengths.argmax())
    what = f"Padding every row to the {width:,} successors of {widest}"
    check_size(what, *outcomes.shape, width)
    if width * len(lengths) > _LARGE and width > _WASTEFUL * lengths.mean():
        warnings.warn(
            f"{what} makes this MDP {width / lengths.mean():,.0f} times as large, in memory "
            "and in time, as its outcomes alone.",
            stacklevel=2,
        )


def tolerance(lengths: Any) -> Any:
    """By how much rows of so many rounded probabilities may miss 1."""
    return (_PER_ENTRY * lengths).clip(max=_ROUNDED) + EXACT


def row_totals(outcomes: Outcomes, available: np.ndarray) -> np.ndarray:
    """The sum of each row, flattened. An available row that is no distribution is refused."""
    rows, available = np.ravel_multi_index(outcomes.rows, outcomes.shape), available.ravel()
    used = available[rows] & (outcomes.probabilities != 0)
    rows, masses = rows[used], outcomes.probabilities[used].astype(np.float64)
    if (masses < 0).any():
        first = np.argmax(masses < 0)
        raise ValueError(
            f"The transitions of {outcomes.name_at(rows[first])} have the negative probability "
            f"{masses[first]:g}."
        )
    totals = np.bincount(rows, masses, len(available))
    errors = np.where(available, np.abs(totals - 1), 0)
    lengths = np.bincount(rows, minlength=len(available))
    wrong = ~(errors <= tolerance(lengths))
    if wrong.any():
        row = wrong.argmax()
        nonzero = outcomes.spell("available", "nonzero")
        empty = f"If a row of zeros is an unavailable action, pass {nonzero}."
        total = "NaN" if np.isnan(totals[row]) else f"{totals[row]:.6g}"
        problem = f"The transition probabilities of {outcomes.name_at(row)} sum to {total}, not 1."
        raise ValueError(f"{problem} {outcomes.advice if totals[row] else empty}".strip())
    if errors.max() > EXACT:
        row = errors.argmax()
        warnings.warn(
            f"Renormalized {np.sum(errors > EXACT):,} row(s) of rounded probabilities; the "
            f"farthest from 1, {outcomes.name_at(row)}, summed to {totals[row]:.6g}.",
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
