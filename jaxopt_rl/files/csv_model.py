"""The reader of transition tables, which have one row for each outcome."""

import dataclasses
from pathlib import Path

import numpy as np

from jaxopt_rl.files import csv_cells, csv_text, labels, roles
from jaxopt_rl.files.csv_cells import Column
from jaxopt_rl.files.csv_headers import ColumnSearch
from jaxopt_rl.files.options import LoadOptions, spell_option
from jaxopt_rl.files.source import ModelSource, choose_horizon, from_listed
from jaxopt_rl.mdp.build.outcomes import Outcomes

_KEYS = ["state", "action", "next_state"]


def read(path: Path, options: LoadOptions) -> ModelSource:
    second = options.rewards is not None
    arrays = second and not csv_text.is_table(options.second_file)
    options.refuse("a table", "layout", *([] if arrays else ["reward_layout"]))
    if not isinstance(options.available, str | None):
        raise ValueError("A table takes available='nonzero' but no mask: leave those rows out.")
    search = _search(options, arrays)
    table = csv_text.read(path, search, options.where, second=False)
    search.check_implied(table.header)
    # Rewards with no header have the usual order, unless the transitions suggest another.
    usual_order = sorted(_KEYS, key=search.places(table.header.titles).__getitem__) == _KEYS
    key_columns = _KEYS if usual_order else _KEYS[:1]
    return dataclasses.replace(_source(table, options), names=search.names, key_columns=key_columns)


def _search(options: LoadOptions, arrays: bool) -> ColumnSearch:
    required = [*_KEYS, "probability"] if options.rewards else [*_KEYS, "probability", "reward"]
    optional = [role for role in (*roles.COLUMNS, "constraint") if role not in required]
    known = roles.COLUMNS | (roles.ARRAYS if arrays else {})
    return ColumnSearch(required, optional, {}, options).with_names(list(known))


def _source(table: csv_text.CsvTable, options: LoadOptions) -> ModelSource:
    columns = dict(table.columns)
    if options.rewards:
        columns.pop("reward", None)
    else:  # a forbidden action needs no next state
        infinite = np.isinf([csv_cells.number(text) for text in columns["reward"].texts])
        forbidden = infinite[columns["reward"].codes]
        columns["next_state"] = csv_cells.filled(columns["next_state"], columns["state"], forbidden)
    states, (sources, targets) = labels.index(columns["state"], columns["next_state"])
    actions, (moves,) = labels.index(columns["action"])
    labels.check_twins(columns["state"], sources, moves, np.isin(sources, targets))
    labels.check_twins(columns["action"], moves, sources, np.True_)
    stages, steps = _stages(columns["stage"]) if "stage" in columns else (None, [])
    numeric = [role for role in ("probability", "reward", "constraint") if role in columns]
    numbers = dict(zip(numeric, table.numbers(*numeric), strict=True))
    done = _done(columns, targets)
    outcomes = Outcomes(
        shape=tuple(len(axis) for axis in (stages, states, actions) if axis),
        rows=(*steps, sources, moves),
        next_states=targets,
        probabilities=numbers["probability"],
        rewards=numbers.get("reward", np.zeros(len(moves))),
        advice=table.advice,
    )
    start = states[(sources[steps[0] == 0] if stages else sources).min()]
    if stages and options.horizon not in (None, len(stages)):
        raise ValueError(
            f"The table has {len(stages)} stages, but the horizon is {options.horizon!r}."
        )
    horizon = len(stages) if stages else choose_horizon(options)
    costs = _means(outcomes, numbers["constraint"]) if "constraint" in numbers else None
    fields = {"states": states, "actions": actions, "stages": stages, "first_state": start}

    def check(outcomes: Outcomes, terminal: np.ndarray) -> None:
        _check_chances(columns["probability"], outcomes)
        rowless = ~(np.isin(targets, sources) | done | terminal[targets])
        labels.check_slips(columns["next_state"], rowless, columns["state"])

    lines = columns["state"].lines
    source = from_listed(
        outcomes, horizon, lines, done=done, constraint_costs=costs, check=check, **fields
    )
    parts = table.by_row(["initial"], sources, (len(states),))
    parts |= table.by_row(["available"], outcomes.rows, outcomes.shape)
    return source.with_file(table.header.titles, table.leftovers, **parts)


def _done(columns: dict[str, Column], targets: np.ndarray) -> np.ndarray:
    """Which outcomes end the episode. A column `terminal` must be about their next states."""
    done = csv_cells.flags(columns["done"]) if "done" in columns else np.zeros(len(targets), bool)
    if "terminal" not in columns:
        return done
    flags = csv_cells.flags(columns["terminal"])
    if (clash := ~flags & np.isin(targets, targets[flags])).any():
        raise ValueError(
            f"The next state on line {columns['terminal'].lines[clash][0]} is terminal on other "
            "lines. If the column marks the outcomes that end an episode, pass "
            f"{spell_option('names', {'done': 'NAME'})}. If it marks each line's own state, name "
            f"those states in {spell_option('terminal', None)}, which replaces the column."
        )
    return done | flags


def _means(outcomes: Outcomes, values: np.ndarray) -> np.ndarray:
    """Each row's mean of a value for each outcome, or 0 if the row has none."""
    chances = np.nan_to_num(outcomes.probabilities)
    totals, weighted = np.zeros(outcomes.shape), np.zeros(outcomes.shape)
    np.add.at(totals, outcomes.rows, chances)
    np.add.at(weighted, outcomes.rows, chances * values)
    return weighted / np.where(totals == 0, 1, totals)


def _check_chances(column: Column, outcomes: Outcomes) -> None:
    """Only a forbidden action may lack its probabilities."""
    if (lacking := np.isnan(outcomes.probabilities)).any():
        pairs = np.ravel_multi_index(outcomes.rows, outcomes.shape)
        forbidden = pairs[np.isinf(outcomes.rewards) & (outcomes.probabilities != 0)]
        csv_cells.refuse_numbers(column, lacking & ~np.isin(pairs, forbidden))


def _stages(column: Column) -> tuple[list[str], list[np.ndarray]]:
    for code, text in enumerate(column.texts):
        if labels.whole(text) is None:
            raise ValueError(f"The {column.cite(code)} is not a whole number.")
    stages, indices = labels.index(column)
    for expected, stage in enumerate(stages, int(int(stages[0]) > 0)):
        if int(stage) != expected:
            raise ValueError(
                f"Stages count from 0 or 1 without gaps, but the table has stage {stage} where "
                f"stage {expected} is due."
            )
    return stages, indices
