"""Rewards from a second file: by state, by state and action, or by outcome."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np

from jaxopt_rl.files import array_keys, csv_cells, csv_text, labels
from jaxopt_rl.files.containers import open_arrays
from jaxopt_rl.files.csv_headers import ColumnSearch
from jaxopt_rl.files.options import LoadOptions, naming, spell_option
from jaxopt_rl.files.roles import REWARD_COLUMNS
from jaxopt_rl.files.source import ModelSource
from jaxopt_rl.mdp.build import arrays
from jaxopt_rl.mdp.build.axes import Axes
from jaxopt_rl.mdp.build.outcomes import END

_NO_STAGES = "The rewards have stages, so the transitions need a stage column."


def join(source: ModelSource, options: LoadOptions) -> ModelSource:
    """The source with each outcome's reward from the second file, if there is one."""
    if (path := options.second_file) is None or source.joined:
        return source
    with naming(path):
        paid = (_from_table if csv_text.is_table(path) else _from_arrays)(path, source, options)
    return dataclasses.replace(source, outcomes=source.outcomes.replace(rewards=paid))


def _from_table(path: Path, source: ModelSource, options: LoadOptions) -> np.ndarray:
    """A table with no header has the first few of the source's key columns, then the reward."""
    outcomes, order = source.outcomes, source.key_columns
    implied = [[*order[: count + 1], "reward"] for count in range(len(order))]
    search = ColumnSearch(["state", "reward"], source.names, options.costs, implied)
    table = csv_text.read(path, search, options.where, second=bool(order))
    table.check_names(source.names, "reward")
    if "stage" in table.columns and not source.stages:
        raise ValueError(_NO_STAGES)
    keys = {
        "state": (source.states, outcomes.rows[-2]),
        "action": (source.actions, outcomes.rows[-1]),
        "next_state": (source.states, outcomes.next_states),
        "stage": (source.stages or (), outcomes.rows[0]),
    }
    keys = {role: key for role, key in keys.items() if role in table.columns}
    places = [labels.find(table.columns[role], known) for role, (known, _) in keys.items()]
    (values,) = table.numbers("reward")
    wanted = np.stack([index for _, index in keys.values()], axis=1)
    paid = _look_up(np.stack(places, axis=1), values, wanted, table)
    if outcomes.listed is not None:
        _check_terminal(outcomes.listed, table.columns["state"], places[0], values)
    missing = np.isnan(paid) & (outcomes.probabilities != 0)
    masked = source.available is not None or isinstance(options.available, np.ndarray)
    if missing.any() and not masked:  # a mask may yet rule those outcomes out
        place = ", ".join(
            f"{role} {'end' if (i := index[missing][0]) == END else known[i]!r}"
            for role, (known, index) in keys.items()
        )
        raise ValueError(f"There is no reward for {place}. Add its row, even if it pays 0.")
    _notice_matrix(table, len(source.states), len(source.actions))
    table.notice_ignored(*table.columns.keys() - set(REWARD_COLUMNS))
    return paid


def _from_arrays(path: Path, source: ModelSource, options: LoadOptions) -> np.ndarray:
    """Rewards from an array, which needs the source's labels to be consecutive indices."""
    outcomes, (num_states, num_actions) = source.outcomes, source.outcomes.shape[-2:]
    axes = Axes.of((num_states, num_actions, num_states), "sas", source.horizon, spell_option)
    with open_arrays(path) as variables:
        search = array_keys.KeySearch(source.names, options)
        found, left = search.choose(variables, ["rewards"])
        layout = array_keys.reward_layout(found["rewards"], axes, options.reward_layout)
        for known in (source.states,) if layout == "s" else (source.states, source.actions):
            if not any(list(known) == [str(i + x) for i in range(len(known))] for x in (0, 1)):
                raise ValueError(
                    "An array has no labels, so the table must number its states and actions from "
                    "0 or 1, without gaps. Or else save the rewards as a table too."
                )
        table = array_keys.rewards(found["rewards"], axes)
        paying = arrays.with_rewards(outcomes, table, axes, layout)
        if "h" in layout and not source.stages:
            raise ValueError(_NO_STAGES)
    if left:
        warnings.warn(f"Ignored {', '.join(left)} in the file.", stacklevel=2)
    return paying.by_outcome()[: len(outcomes.next_states)]


def _notice_matrix(table: csv_text.CsvTable, num_states: int, num_actions: int) -> None:
    """With no header, a list of rewards may have the shape of a matrix [S, A]."""
    shape = len(table.columns["reward"].lines), len(table.columns)
    fits = table.header.implied and sorted(shape) == sorted((num_states, num_actions))
    texts = (text for column in table.columns.values() for text in column.texts)
    if fits and not any(np.isnan(csv_cells.number(text)) for text in texts):
        warnings.warn(
            f"Read the rewards, which have no header, as the columns {', '.join(table.columns)}. "
            "If they are a matrix of states and actions, save it as .npy; a header silences this.",
            stacklevel=2,
        )


def _look_up(
    held: np.ndarray, values: np.ndarray, wanted: np.ndarray, table: csv_text.CsvTable
) -> np.ndarray:
    """The value of each wanted row of indices, or NaN."""
    distinct, codes = np.unique(np.concatenate([held, wanted]), axis=0, return_inverse=True)
    in_table, in_model = np.split(codes.ravel(), [len(held)])
    found = np.full(len(distinct), np.nan)
    found[in_table] = values
    if (clash := found[in_table] != values).any():
        same, lines = in_table == in_table[clash.argmax()], table.columns["reward"].lines
        other = lines[same & (values != values[same][0])][0]
        problem = f"Lines {lines[same][0]} and {other} differ only in their rewards."
        raise ValueError(f"{problem} {table.advice}".strip())
    return found[in_model]


def _check_terminal(
    listed: np.ndarray, column: csv_cells.Column, states: np.ndarray, values: np.ndarray
) -> None:
    acting = np.asarray(listed.reshape(-1, *listed.shape[-2:]).any(axis=(0, 2)))
    if (lost := ~acting[states] & np.isfinite(values) & (values != 0)).any():
        raise ValueError(
            f"The {column.cite(column.codes[lost][0])} has a reward but no transitions, so no step "
            "would pay it. Give it rows, marked done if it pays only once."
        )
