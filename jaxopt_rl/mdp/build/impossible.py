"""The rewards that a model gives for impossible outcomes, gathered into sparse `Detours`."""

import math
from typing import Any

import numpy as np

from jaxopt_rl.mdp.build.outcomes import END, Outcomes
from jaxopt_rl.mdp.detours import SPARE, Detours
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.validation import finite


def from_table(table: np.ndarray, outcomes: Outcomes) -> Detours:
    """From dense rewards [(H,) S, A, S]. Those that equal their row's median take no slot."""
    *shape, num_states = table.shape
    table = np.where(finite(table), table, np.nan)
    others = np.partition(table, num_states // 2)[..., num_states // 2].copy()
    impossible = np.ones(table.shape, bool)
    impossible.flat[_possible_cells(outcomes, tuple(shape))] = False
    usual = (table == others[..., None]) | (np.isnan(table) & np.isnan(others[..., None]))
    cells = np.flatnonzero(impossible & ~usual)
    return _laid_out(cells, table.ravel()[cells], np.where(impossible.any(axis=-1), others, np.nan))


def from_entries(
    coords: tuple[np.ndarray, ...], rewards: np.ndarray, others: np.ndarray, outcomes: Outcomes
) -> Detours:
    """From rewards at the places ((stage,) state, action, next state), and those of all others."""
    cells = np.ravel_multi_index(coords, (*others.shape, others.shape[-2]))
    cells, first = np.unique(cells, return_index=True)
    kept = ~np.isin(cells, _possible_cells(outcomes, others.shape))
    return _laid_out(cells[kept], np.where(finite(rewards), rewards, np.nan)[first[kept]], others)


def needed(outcomes: Outcomes, offered: np.ndarray, terminal_rewards: Any) -> Detours | None:
    """The detours of the offered rows, unless the possible outcomes already tell all of them."""
    used = outcomes.ever(offered)
    if outcomes.has_means:
        return None if terminal_rewards is None else Detours(terminal_rewards=terminal_rewards)
    possible, detours = outcomes.probabilities != 0, outcomes.detours
    if detours is None:
        given = ~possible & used[outcomes.rows] & (outcomes.next_states != END)
        coords = tuple(axis[given] for axis in (*outcomes.rows, outcomes.next_states))
        unknown = np.full(outcomes.shape, np.nan)
        detours = from_entries(coords, outcomes.rewards[given], unknown, outcomes)
    assert detours.states is not None and detours.others is not None
    rows, paid = tuple(axis[possible] for axis in outcomes.rows), outcomes.rewards[possible]
    some = np.zeros(outcomes.shape)
    some[rows] = paid
    varies = (used[rows] & (paid != some[rows])).any()
    ruled = np.isnan(detours.others) | ((detours.others == some) & ~varies)
    tells = (used & ~(ruled & (detours.states == SPARE).all(axis=-1))).any()
    if terminal_rewards is None:
        return detours if tells else None
    return (detours if tells or varies else Detours()).replace(terminal_rewards=terminal_rewards)


def _possible_cells(outcomes: Outcomes, shape: tuple[int, ...]) -> np.ndarray:
    """The places of the possible outcomes in a table [*shape, S], if it has their stages."""
    if shape != outcomes.shape:
        return np.zeros(0, int)
    possible = (outcomes.probabilities != 0) & (outcomes.next_states != END)
    coords = tuple(axis[possible] for axis in (*outcomes.rows, outcomes.next_states))
    return np.ravel_multi_index(coords, (*shape, shape[-2]))


def _laid_out(cells: np.ndarray, rewards: np.ndarray, others: np.ndarray) -> Detours:
    """With a slot for each of these sorted places in a table [(H,) S, A, S]."""
    num_states, num_rows = others.shape[-2], math.prod(others.shape)
    lengths = np.diff(np.searchsorted(cells, np.arange(num_rows + 1) * num_states))
    width = max(int(lengths.max()), 1)
    check_size("The rewards of impossible outcomes", *others.shape, width)
    filled = np.arange(width) < lengths.reshape(*others.shape, 1)
    states, paid = np.full(filled.shape, SPARE, np.int32), np.full(filled.shape, np.nan)
    states[filled], paid[filled] = cells % num_states, rewards
    tables: tuple[Any, ...] = states, paid, others
    return Detours(*tables)
