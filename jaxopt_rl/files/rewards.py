"""Rewards from a second file: by state, by state and action, or by outcome."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxopt_rl.files import cells, keys, labels, sheets
from jaxopt_rl.files.containers import open_arrays
from jaxopt_rl.files.headers import Roles
from jaxopt_rl.files.options import Options, naming
from jaxopt_rl.mdp import layouts
from jaxopt_rl.mdp.outcomes import END, Outcomes

ROLES = ("stage", "state", "action", "next_state", "reward")


def is_table(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in sheets.SEPARATORS


def from_table(
    outcomes: Outcomes,
    states: Sequence[str],
    actions: Sequence[str],
    stages: Sequence[str] | None,
    options: Options,
    names: dict[str, str],
    order: Sequence[str] = (),
    *,
    second: bool = True,  # whether `where` has another table to apply to
) -> np.ndarray:
    """Each outcome's reward. A file with no header has the first of `order`, then the reward."""
    assert options.rewards is not None
    with naming(options.rewards):
        implied = [[*order[: count + 1], "reward"] for count in range(len(order))]
        roles = Roles(["state", "reward"], names, bool(options.costs), implied)
        table = sheets.read(options.rewards, roles, options.where, second=second)
        table.check_names(names, "reward")
        axes = {"state": (states, outcomes.rows[-2]), "action": (actions, outcomes.rows[-1])}
        axes["next_state"] = states, outcomes.next_states
        if "stage" in table.columns:
            if not stages:
                raise ValueError("The rewards have stages, so the transitions need a stage column.")
            axes["stage"] = stages, outcomes.rows[0]
        axes = {role: axis for role, axis in axes.items() if role in table.columns}
        places = [labels.find(table.columns[role], known) for role, (known, _) in axes.items()]
        (values,) = table.numbers("reward")
        wanted = np.stack([index for _, index in axes.values()], axis=1)
        paid = _join(np.stack(places, axis=1), values, wanted, table)
        if outcomes.listed is not None:
            _check_terminal(outcomes.listed, table.columns["state"], places[0], values)
        missing = np.isnan(paid) & (outcomes.probabilities != 0)
        if missing.any() and not isinstance(options.available, np.ndarray):  # else a mask decides
            place = ", ".join(
                f"{role} {'end' if (i := index[missing][0]) == END else known[i]!r}"
                for role, (known, index) in axes.items()
            )
            raise ValueError(f"There is no reward for {place}. Add its row, even if it pays 0.")
    _notice_matrix(table, len(states), len(actions))
    table.notice_ignored(*table.columns.keys() - set(ROLES))
    return paid


def _notice_matrix(table: sheets.Sheet, num_states: int, num_actions: int) -> None:
    """With no header, a list of rewards may have the shape of a matrix [S, A]."""
    shape = len(table.columns["reward"].lines), len(table.columns)
    fits = table.header.implied and sorted(shape) == sorted((num_states, num_actions))
    texts = (text for column in table.columns.values() for text in column.texts)
    if fits and not any(np.isnan(cells.number(text)) for text in texts):
        warnings.warn(
            f"Read the rewards, which have no header, as the columns {', '.join(table.columns)}. "
            "If they are a matrix of states and actions, save it as .npy; a header silences this.",
            stacklevel=2,
        )


def _join(
    held: np.ndarray, values: np.ndarray, wanted: np.ndarray, table: sheets.Sheet
) -> np.ndarray:
    """The value of each wanted row of indices, or NaN."""
    distinct, codes = np.unique(np.concatenate([held, wanted]), axis=0, return_inverse=True)
    own, others = np.split(codes.ravel(), [len(held)])
    found = np.full(len(distinct), np.nan)
    found[own] = values
    if (clash := found[own] != values).any():
        same, lines = own == own[clash.argmax()], table.columns["reward"].lines
        other = lines[same & (values != values[same][0])][0]
        problem = f"Lines {lines[same][0]} and {other} differ only in their rewards."
        advice = table.advise("next_state" if "action" in table.columns else "action")
        raise ValueError(f"{problem} {advice}".strip())
    return found[others]


def _check_terminal(
    listed: np.ndarray, column: cells.Column, states: np.ndarray, values: np.ndarray
) -> None:
    acting = np.asarray(listed.reshape(-1, *listed.shape[-2:]).any(axis=(0, 2)))
    if (lost := ~acting[states] & np.isfinite(values) & (values != 0)).any():
        raise ValueError(
            f"The {column.cite(column.codes[lost][0])} has a reward but no transitions, so no step "
            "would pay it. Give it rows, marked done if it pays only once."
        )


def from_arrays(
    outcomes: Outcomes,
    states: Sequence[str],
    actions: Sequence[str],
    options: Options,
    names: dict[str, str],
) -> np.ndarray:
    """Each outcome's reward, where the labels say which entry of an array is whose."""
    assert options.rewards is not None and options.horizon is not None
    with naming(options.rewards), open_arrays(options.rewards) as variables:
        found, left = keys.choose(variables, ["rewards"], names, options)
        sizes = layouts.axis_sizes((len(states), len(actions), len(states)), "sas", options.horizon)
        axes = keys.reward_axes(found["rewards"], sizes, "sas", options.reward_layout)
        for known in (states,) if axes == "s" else (states, actions):
            if not any(list(known) == [str(i + x) for i in range(len(known))] for x in (0, 1)):
                raise ValueError(
                    "An array has no labels, so the table must number its states and actions from "
                    "0 or 1, without gaps. Or else save the rewards as a table too."
                )
        table = keys.rewards(found["rewards"], sizes)
        paying = layouts.with_rewards(outcomes, table, options.horizon, "sas", axes)
        if len(paying.shape) != len(outcomes.shape) or getattr(paying.means, "ndim", 0) > len(
            outcomes.shape
        ):
            raise ValueError("The rewards have stages, so the transitions need a stage column.")
        ends = keys.ends(left, len(states), len(actions))
    keys.notice_ignored(left, 0, started=True, ends=ends)
    return paying.by_outcome()[: len(outcomes.next_states)]
