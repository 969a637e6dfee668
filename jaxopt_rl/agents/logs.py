"""Checks of a log of transitions, which name the first row that is wrong."""

from typing import Any

import numpy as np

from jaxopt_rl.mdp.interface import Spec

_DEVIATIONS = 7  # noise passes so many standard deviations less than once in 10^10 draws


def read_log(spec: Spec, **given: Any) -> tuple[tuple[np.ndarray, ...], np.ndarray, np.ndarray]:
    """Each step's row, with any stage; the slot of its next state; and its reward."""
    columns = {name: _numbers(name, x) for name, x in given.items() if x is not None}
    shortest, longest = (pick(columns, key=lambda x: len(columns[x])) for pick in (min, max))
    if len(columns[shortest]) < len(columns[longest]):
        raise ValueError(
            f"Row {len(columns[shortest])} of the log has no entry in {shortest}: that column has "
            f"{len(columns[shortest]):,} rows, and {longest} has {len(columns[longest]):,}."
        )
    sizes = {"stages": spec.horizon, "actions": spec.num_actions}
    for name, column in columns.items():
        _refuse(np.isnan(column), column, f"has no number in {name}")
        if name != "rewards":
            last = sizes.get(name, spec.num_states) - 1
            outside = (column < 0) | (column > last) | (column != np.round(column))
            problem = f"has {{:g}} in {name}, which must be whole numbers from 0 to {last}"
            _refuse(outside, column, problem)
    rewards = columns.pop("rewards")
    slack = _DEVIATIONS * float(spec.reward_spread) if spec.noisy_rewards else 1e-5
    _refuse(abs(rewards - 0.5) > 0.5 + slack, rewards, "has the reward {:g}. Map rewards to [0, 1]")
    following = columns.pop("next_states").astype(int)
    names = [name for name in ("stages", "states", "actions") if name in columns]
    rows = tuple(columns[name].astype(int) for name in names)
    available = np.asarray(spec.available)
    if available.ndim > len(rows):
        available = np.asarray(available.any(0))
    forbidden = ~available[rows[-available.ndim :]]
    _refuse(forbidden, rows[-1], "has the action {}, which is not available there")
    if spec.successors is None:
        return rows, following, rewards
    found = np.asarray(spec.successors)[rows[1 - spec.successors.ndim :]] == following[:, None]
    unlisted = ~found.any(-1)
    _refuse(unlisted, following, "leads to state {}, which the spec's MDP cannot reach from there")
    return rows, found.argmax(-1), rewards


def _numbers(name: str, column: Any) -> np.ndarray:
    """With NaN for a cell that is empty or holds no number."""
    cells = np.asarray(column)
    if cells.ndim != 1:
        raise ValueError(
            f"{name} must be one column, with a row for each step, not of shape {cells.shape}."
        )
    numbers = cells if cells.dtype.kind in "biuf" else np.array([*map(_number, cells)])
    return np.where(np.ma.getmask(column), np.nan, numbers.astype(float))


def _number(cell: Any) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return np.nan


def _refuse(wrong: np.ndarray, column: np.ndarray, problem: str) -> None:
    if wrong.any():
        row = wrong.argmax()
        others = f" In all, {wrong.sum():,} rows do." if wrong.sum() > 1 else ""
        raise ValueError(
            f"Row {row} of the log, counted from 0, {problem.format(column[row])}.{others}"
        )
