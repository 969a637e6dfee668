"""Rewards from a second file: by state, by state and action, or by outcome."""

import dataclasses
from pathlib import Path

import numpy as np

from jaxopt_rl.files import array_keys, csv_cells, csv_text, labels, roles
from jaxopt_rl.files.containers import open_arrays
from jaxopt_rl.files.csv_headers import ColumnSearch
from jaxopt_rl.files.options import LoadOptions, naming, spell_option
from jaxopt_rl.files.source import ModelSource
from jaxopt_rl.mdp.build import arrays, impossible
from jaxopt_rl.mdp.build.axes import Axes
from jaxopt_rl.mdp.build.outcomes import END

_NO_STAGES = "The rewards have stages, so the transitions need a stage column."
_KEYS = "stage", "state", "action", "next_state"


def join(source: ModelSource, options: LoadOptions) -> ModelSource:
    """The source with each outcome's reward from the second file, if there is one."""
    if (path := options.second_file) is None:
        return source
    roles.check_no_costs(path.name, options)
    if source.joined:
        return source
    with naming(path):
        return (_from_table if csv_text.is_table(path) else _from_arrays)(path, source, options)


def _from_table(path: Path, source: ModelSource, options: LoadOptions) -> ModelSource:
    """A table with no header has the first few of the source's key columns, then the reward."""
    import pandas as pd

    table, outcomes = _read_table(path, source, options), source.outcomes
    known = dict(
        zip(_KEYS, (source.stages or (), source.states, source.actions, source.states), strict=True)
    )
    keys = [role for role in _KEYS if role in table.columns]
    given = pd.DataFrame({role: labels.find(table.columns[role], known[role]) for role in keys})
    parts = table.by_row(["initial", "terminal"], (given.state,), (len(source.states),))
    given = given.assign(reward=table.numbers("reward")[0], line=table.columns["reward"].lines)
    given = given.drop_duplicates([*keys, "reward"])
    if len(clash := given[given.duplicated(keys, keep=False)].sort_values([*keys, "line"]).line):
        problem = f"Lines {clash.iloc[0]} and {clash.iloc[1]} differ only in their rewards."
        raise ValueError(f"{problem} {table.advice}".strip())
    if outcomes.listed is not None:
        acting = np.isin(np.arange(len(source.states)), outcomes.rows[-2])
        if len(
            lost := given[~acting[given.state] & np.isfinite(given.reward) & (given.reward != 0)]
        ):
            raise ValueError(
                f"The state {source.states[lost.state.iloc[0]]!r} on line {lost.line.iloc[0]} has "
                "a reward but no transitions, so no step would pay it. To pay it on arrival, give "
                f"it in {spell_option('terminal_rewards', None)}, and 0 here."
            )
    axes = _KEYS[-len(outcomes.rows) - 1 :]
    model = pd.DataFrame(dict(zip(axes, (*outcomes.rows, outcomes.next_states), strict=True)))
    paid = model.merge(given, "left", keys, validate="many_to_one").reward.to_numpy()
    # A mask, or a terminal state, may yet rule out the outcomes that have no reward.
    excuses = source.available, source.terminal, options.terminal, parts.get("terminal")
    excused = any(x is not None for x in excuses) or isinstance(options.available, np.ndarray)
    if len(missing := model[np.isnan(paid) & (outcomes.probabilities != 0)]) and not excused:
        row = missing.iloc[0]
        place = ", ".join(f"{x} {'end' if row[x] == END else known[x][row[x]]!r}" for x in keys)
        raise ValueError(f"There is no reward for {place}. Add its row, even if it pays 0.")
    outcomes = outcomes.replace(rewards=paid, by_state=keys == ["state"])
    if "next_state" in keys:  # it may also list outcomes that are impossible
        listed = model.drop(columns="next_state").drop_duplicates().merge(given)
        coords, unknown = tuple(listed[x].to_numpy() for x in axes), np.full(outcomes.shape, np.nan)
        detours = impossible.from_entries(coords, listed.reward.to_numpy(), unknown, outcomes)
        outcomes = outcomes.replace(detours=detours)
    source = dataclasses.replace(source, outcomes=outcomes)
    return source.with_file(table.header.titles, table.leftovers, **parts)


def _read_table(path: Path, source: ModelSource, options: LoadOptions) -> csv_text.CsvTable:
    order = source.key_columns
    implied = [[*order[: count + 1], "reward"] for count in range(len(order))]
    optional = ["stage", "action", "next_state", "initial", "terminal"]
    search = ColumnSearch(["state", "reward"], optional, source.names, options, implied)
    table = csv_text.read(path, search, options.where, second=bool(order))
    if "stage" in table.columns and not source.stages:
        raise ValueError(_NO_STAGES)
    if {"terminal", "next_state"} <= table.columns.keys():
        raise ValueError("A column of terminal states cannot stand beside next states here.")
    shape = len(table.columns["reward"].lines), len(table.columns)
    texts = (text for column in table.columns.values() for text in column.texts)
    fits = table.header.implied and sorted(shape) == sorted(source.outcomes.shape[-2:])
    if fits and not any(np.isnan(csv_cells.number(text)) for text in texts):
        raise ValueError(
            "With no header, these rewards may be a matrix of states and actions. If so, save "
            f"them as .npy. If they are a list, add the header {','.join(table.columns)}."
        )
    return table


def _from_arrays(path: Path, source: ModelSource, options: LoadOptions) -> ModelSource:
    """Rewards from an array, which needs the source's labels to be consecutive indices."""
    outcomes, (num_states, num_actions) = source.outcomes, source.outcomes.shape[-2:]
    axes = Axes.of((num_states, num_actions, num_states), "sas", source.horizon, spell_option)
    with open_arrays(path) as variables:
        keys = array_keys.search(variables, ["rewards"], source.names, options)
        unpack, layout = array_keys.rewards(keys.found["rewards"], axes, options.reward_layout)
        by_action = layout != "s" or "available" in keys.found
        for known in (source.states, source.actions)[: 1 + by_action]:
            if not any(list(known) == [str(i + x) for i in range(len(known))] for x in (0, 1)):
                raise ValueError(
                    "An array has no labels, so the table must number its states and actions from "
                    "0 or 1, without gaps. Or else save the rewards as a table too."
                )
        if "h" in layout and not source.stages:
            raise ValueError(_NO_STAGES)
        paying = arrays.with_rewards(outcomes, unpack(), axes, layout)
        paid = paying.by_outcome()[: len(outcomes.next_states)]
        outcomes = outcomes.replace(rewards=paid, by_state=paying.by_state, detours=paying.detours)
        return array_keys.with_stored(dataclasses.replace(source, outcomes=outcomes), keys, options)
