"""Checks of a log of transitions, which name the first row that is wrong."""

from typing import Any

import numpy as np

from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.validation import DEVIATIONS

_ROUNDING = 1e-5  # by which a reward that was mapped to [0, 1] may miss it
_WORDS = {"true": 1.0, "false": 0.0}  # one blank or misspelt flag leaves its whole column as text

Rows = tuple[np.ndarray, ...]


def read_log(spec: Spec, given: dict[str, Any]) -> tuple[Rows, np.ndarray, np.ndarray]:
    """Each step's row, with any stage; the slot of its next state; and its reward."""
    columns = {name: _numbers(name, x) for name, x in given.items()}
    _check_lengths(columns)
    if "terminated" in columns:
        columns["next_states"] = _with_ends(spec, columns)
    sizes = {"stages": spec.horizon, "states": spec.num_states, "actions": spec.num_actions}
    rows = tuple(_indices(name, columns[name], sizes[name]) for name in sizes if name in columns)
    following = _indices("next_states", columns["next_states"], spec.num_states)
    _check_rewards(spec, rows, columns["rewards"])
    available = np.asarray(spec.available)
    if available.ndim > len(rows):
        available = np.asarray(available.any(0))
    forbidden = ~available[rows[-available.ndim :]]
    _refuse(forbidden, rows[-1], "has the action {}, which is not available there")
    return rows, _slots(spec, rows, following), columns["rewards"]


def _numbers(name: str, column: Any) -> np.ndarray:
    """With NaN for a cell that is empty or holds no number."""
    cells, missing = np.asarray(column), np.broadcast_to(np.ma.getmask(column), np.shape(column))
    if cells.shape[1:] == (1,):
        cells, missing = cells[:, 0], missing[:, 0]
    if cells.ndim != 1:
        raise ValueError(
            f"{name} must be one column, with a row for each step, not of shape {cells.shape}."
        )
    numbers = cells if cells.dtype.kind in "biuf" else np.array([*map(_number, cells)])
    return np.where(missing, np.nan, numbers.astype(float))


def _number(cell: Any) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return _WORDS.get(str(cell).strip().lower(), np.nan)


def _check_lengths(columns: dict[str, np.ndarray]) -> None:
    shortest, longest = (pick(columns, key=lambda x: len(columns[x])) for pick in (min, max))
    if len(columns[shortest]) < len(columns[longest]):
        raise ValueError(
            f"Row {len(columns[shortest])} of the log has no entry in {shortest}: that column has "
            f"{len(columns[shortest]):,} rows, and {longest} has {len(columns[longest]):,}."
        )


def _with_ends(spec: Spec, columns: dict[str, np.ndarray]) -> np.ndarray:
    """The next states, with a terminal one after each step that terminated."""
    flags, following = columns["terminated"], columns["next_states"]
    _refuse((flags != 0) & (flags != 1), flags, "has neither true nor false in terminated")
    ends = np.flatnonzero(spec.terminal)
    if not len(ends):
        problem = (
            "terminated, but the spec does not say what an end is worth. Give it one more state, "
            "as in Spec.create(S + 1, ..., terminal=[S], end_reward=what a reward of 0 was mapped "
            "to), or read the log in its own units with rl.load_log"
        )
        _refuse(flags == 1, flags, problem)
        return following
    arrived, left = np.isin(following, ends), np.isin(columns["states"], ends)
    problem = "goes on from or through a terminal state. Give the spec one more state for the end"
    _refuse(left | (arrived & (flags == 0)), flags, problem)
    return np.where((flags == 1) & ~arrived, ends[-1], following)


def _indices(name: str, column: np.ndarray, size: int) -> np.ndarray:
    _refuse(np.isnan(column), column, f"has no number in {name}")
    outside = (column < 0) | (column >= size) | (column != np.round(column))
    problem = f"has {{:.10g}} in {name}, which must be whole numbers from 0 to {size - 1}"
    _refuse(outside, column, problem)
    return column.astype(int)


def _check_rewards(spec: Spec, rows: Rows, rewards: np.ndarray) -> None:
    _refuse(np.isnan(rewards), rewards, "has no number in rewards")
    noise = DEVIATIONS * float(spec.reward_spread) * spec.noisy_rewards
    outside = abs(rewards - 0.5) > 0.5 + _ROUNDING + noise
    _refuse(outside, rewards, "has the reward {:g}. Map rewards to [0, 1]")
    if noise:  # it can hide other units in one step, but not in the mean of many
        pairs = rows[-2] * spec.num_actions + rows[-1]
        visits = np.bincount(pairs)[pairs]
        means = np.bincount(pairs, rewards)[pairs] / visits
        problem = "has a state and action whose mean reward is {:g}. Map rewards to [0, 1]"
        _refuse(abs(means - 0.5) > 0.5 + noise / np.sqrt(visits), means, problem)


def _slots(spec: Spec, rows: Rows, following: np.ndarray) -> np.ndarray:
    if spec.successors is None:
        return following
    found = np.asarray(spec.successors)[rows[1 - spec.successors.ndim :]] == following[:, None]
    problem = "leads to state {}, which the spec's MDP cannot reach from there"
    _refuse(~found.any(-1), following, problem)
    return found.argmax(-1)


def _refuse(wrong: np.ndarray, column: np.ndarray, problem: str) -> None:
    if wrong.any():
        row = wrong.argmax()
        others = f" In all, {wrong.sum():,} rows do." if wrong.sum() > 1 else ""
        raise ValueError(
            f"Row {row} of the log, counted from 0, {problem.format(column[row])}.{others}"
        )
