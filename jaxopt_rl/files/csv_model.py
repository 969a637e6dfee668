"""The reader of transition tables, which have one row for each outcome."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from jaxopt_rl.files import csv_cells, csv_text, labels, roles
from jaxopt_rl.files.csv_cells import Column
from jaxopt_rl.files.csv_headers import ColumnSearch
from jaxopt_rl.files.options import LoadOptions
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
    if search.implied and table.header.titles[-len(search.implied[0]) :] != search.implied[0]:
        raise ValueError(f"Line {table.header.above} is a header, so drop the list of names.")
    shared = roles.REWARD_COLUMNS if second else ()  # their titles may be in the second file
    table.check_names(search.names, *(role for role in roles.COLUMNS if role not in shared))
    if options.constraint is not None:
        table.check_names({"constraint": options.constraint}, "constraint")
    # Rewards with no header have the usual order, unless the transitions suggest another.
    usual_order = sorted(_KEYS, key=search.places(table.header.titles).__getitem__) == _KEYS
    unused = ["reward"] if second and "reward" in table.columns else []
    return dataclasses.replace(
        _source(table, options),
        names=search.names,
        key_columns=_KEYS if usual_order else _KEYS[:1],
        check=functools.partial(_check_chances, table.columns["probability"]),
        notice=lambda _: table.notice_ignored(*unused),
    )


def _search(options: LoadOptions, arrays: bool) -> ColumnSearch:
    required = [*_KEYS, "probability"] if options.rewards else [*_KEYS, "probability", "reward"]
    if not isinstance(options.names, list | tuple):
        names = roles.named(options, [*roles.COLUMNS, *(["rewards"] if arrays else [])])
        return ColumnSearch(required, names, options.costs, constraint=options.constraint)
    titles = [str(title) for title in options.names]
    search = ColumnSearch(required, {}, options.costs, [titles], options.constraint)
    if missing := [role for role in required if role not in search.places(titles)]:
        raise ValueError(f"names lacks {', '.join(missing)}. {roles.OTHER_REWARDS}")
    return search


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
    stages, steps = _stages(columns["stage"]) if "stage" in columns else (None, [])
    numeric = [role for role in ("probability", "reward", "constraint") if role in columns]
    numbers = dict(zip(numeric, table.numbers(*numeric), strict=True))
    done = csv_cells.flags(columns["done"]) if "done" in columns else np.zeros(len(moves), bool)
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
    fields = {"states": states, "actions": actions, "stages": stages, "initial": start}
    lines = columns["state"].lines
    return from_listed(outcomes, horizon, lines, done=done, constraint_costs=costs, **fields)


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
