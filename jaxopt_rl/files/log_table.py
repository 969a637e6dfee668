"""The reader of logs, which have one row for each step."""

import dataclasses
import io
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.ragged import RaggedCounts
from jaxopt_rl.core import checks
from jaxopt_rl.files import csv_cells, csv_text, labels, log_episodes, roles
from jaxopt_rl.files.api import check_options
from jaxopt_rl.files.csv_cells import Column
from jaxopt_rl.files.csv_headers import ColumnSearch
from jaxopt_rl.files.log import Log
from jaxopt_rl.files.log_episodes import Steps, refuse
from jaxopt_rl.files.options import LoadOptions, naming, spell_option
from jaxopt_rl.files.source import check_names, choose_horizon
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.limits import MAX_HORIZON

_REQUIRED = "state", "action", "reward", "next_state"
_MISSING = {"nan", "na", "n/a", "#n/a", "<na>", "null", "none"}
_DENSE = 2**18  # entries, up to which counts of every next state plan as quickly as ragged ones


def load_log(
    source: Any,
    *,
    horizon: int | None = None,
    names: Mapping[str, str] | Sequence[str] | None = None,
    reward_range: tuple[float, float] | None = None,
    initial: Any = None,
    terminal: Any = None,
    pooled: bool = False,
    costs: bool | None = None,
    ignore: str | Sequence[str] | None = None,
    where: Mapping[str, Any] | None = None,
) -> Log:
    """A log of steps, from which `best_policy` gives a policy and its certified value.

    The table has a state, action, reward and next_state in each row, under their usual names. It
    may have an episode, a stage, and the flags terminated, truncated or done. Nothing is paid after
    an end, while a time-out is an ordinary step. A row that is wrong is refused by its line.

    Args:
        source: the path of a .csv or .tsv file, or a DataFrame.
        horizon: the steps to plan for. By default, the number of stages if they are kept apart.
        names: the log's own headers, as in `{"reward": "profit"}`. A list names the columns of a
            table with no header, with "_" for one to skip.
        reward_range: the least and the most that a step can pay. The bounds assume it. By default
            it is the observed range. It is stretched to hold 0 if episodes may end.
        initial: the start state's label, or a dict from labels to probabilities. By default, the
            frequencies of the first states of the log's episodes.
        terminal: the labels of states that end the episode, for a log that does not mark its ends.
        pooled: share counts among the stages, which is valid only if the stage changes nothing.
            A log without stages is always pooled.
        costs: whether the numbers, and `reward_range`, are costs. They are negated, as are values.
        ignore: columns to skip. Any other column of numbers or flags is refused.
        where: keeps only the rows that have these values, as in `{"machine": 1}`.

    Returns:
        An `rl.Log`.

    Example:
        >>> import pandas as pd
        >>> steps = [("shop", "wait", -1, "shop", False), ("shop", "sell", 4, None, True)] * 9000
        >>> table = pd.DataFrame(steps, columns=["s", "a", "r", "sp", "done"])
        >>> log = rl.load_log(table, horizon=3)
        >>> best = log.best_policy()
        >>> print(log.by_label(best.policy), 3.5 < best.lower < 4 <= best.upper)
        {'shop': ['sell', 'sell', 'sell']} True
    """
    given = {"names": names, "costs": costs, "ignore": ignore, "where": where}
    options = LoadOptions(horizon=horizon, initial=initial, terminal=terminal, **given)  # type: ignore[arg-type]
    is_path = isinstance(source, str | os.PathLike)
    if not (is_path or hasattr(source, "to_csv")):
        raise ValueError(f"source must be a path or a DataFrame, not {type(source).__name__}.")
    with naming(source if is_path else "The DataFrame, whose first row counts as line 2"):
        check_options(options)
        table = _table(Path(source).expanduser() if is_path else source, options)
        return _log(table, options, reward_range, checks.flag("pooled", pooled))


def _table(source: Any, options: LoadOptions) -> csv_text.CsvTable:
    optional = [role for role in roles.LOG_COLUMNS if role not in _REQUIRED]
    search = ColumnSearch(_REQUIRED, optional, {}, options, known=roles.LOG_COLUMNS)
    search = search.with_names(list(roles.LOG_COLUMNS))
    if not isinstance(source, Path):
        text = source.to_csv(index=any(source.index.names))
        table = csv_text.parse(io.StringIO(text, newline=""), search, options.where, second=False)
    elif csv_text.is_table(source):
        table = csv_text.read(source, search, options.where, second=False)
    else:
        raise ValueError("A log's name must end in .csv or .tsv. Pass any other as a DataFrame.")
    search.check_implied(table.header)
    if chances := [x for x in table.leftovers if roles.plain(x) in roles.CHANCES]:
        raise ValueError(
            "A table of outcomes and their probabilities is a model, for rl.load_mdp (jaxopt-rl "
            f"solve). If it is a log, pass {spell_option('ignore', options.ignored + chances)}."
        )
    check_names(table.header.titles, search.names, table.leftovers, options)
    return table


def _log(table: csv_text.CsvTable, options: LoadOptions, given_range: Any, pooled: bool) -> Log:
    columns = table.columns
    steps, states, actions = _steps(columns, options.terminal)
    stages = None if pooled else steps.stages
    length = None if stages is None else min(int(stages.max()) + 1, MAX_HORIZON)
    horizon = choose_horizon(options, length)
    try:
        positions = log_episodes.positions(steps, horizon)
    except ValueError:
        if options.initial is None:
            raise
        positions = None
    if stages is not None:
        cure = f"If the stage changes nothing, pass {spell_option('pooled', True)}."
        outside = f"has a stage outside the horizon of {horizon:,}, counted from 0 or 1. {cure}"
        refuse((stages < 0) | (stages >= horizon), steps.lines, outside)
        if positions is not None:
            problem = f"has a stage that does not count its episode's steps from 0 or 1. {cure}"
            refuse(stages != positions, steps.lines, problem)
    last = np.zeros_like(steps.ended) if positions is None else positions == positions.max()
    flags = columns.keys() & {"terminated", "done", "truncated"}
    # At the last stage, an end and a time-out are worth the same, unless stages share that step.
    if flags == {"done"} and (stages is None or stages.max() < horizon - 1):
        log_episodes.check_time_outs(steps, last, table.titles["done"])
    if not flags - {"truncated"} and options.terminal is None:
        log_episodes.check_dead_ends(steps, last, states)

    may_end = bool(flags - {"truncated"} or steps.ended.any())
    rewards, (low, high) = _rewards(table, given_range, bool(options.costs), may_end)
    if options.initial is None:
        log_episodes.check_fillers(steps, _reached(columns, states), rewards == 0)
    width = high - low or 1.0
    starts = steps.states[:0] if positions is None else steps.states[positions == 0]
    if options.initial is None:
        initial = np.bincount(starts, minlength=len(states)) / len(starts)
    else:
        initial = labels.start(options.initial, states)
    # No row leads to "(unseen)", but the sets may, and nothing is known of what follows there.
    added = ["(end)"] * may_end + ["(unseen)"]
    # The widths cover visit counts up to K H in a pooled row, and up to K in a stage's.
    needed = math.ceil(len(rewards) / horizon) if stages is None else np.bincount(stages).max()
    spec = Spec.create(
        len(states) + len(added),
        len(actions),
        horizon,
        max(len(starts), int(needed)),
        stationary=stages is None,
        initial=np.pad(initial, (0, len(added))),
        terminal=[len(states)] if may_end else None,
        end_reward=-low / width if may_end else None,
    )
    following = np.where(steps.ended, len(states), steps.next_states)
    counts = _counts(spec, steps, (rewards - low) / width, following)
    num_starts = len(starts) if options.initial is None else None
    named = (*states, *added), tuple(actions)
    return Log(counts, spec, *named, (low, high), given_range is None, num_starts)


def _steps(columns: dict[str, Column], terminal: Any) -> tuple[Steps, list[str], list[str]]:
    """The steps, and the labels of their states and actions."""
    state, following = columns["state"], columns["next_state"]
    ended, stopped = log_episodes.ends(columns, len(state.lines))
    if terminal is not None:
        known, (left, reached) = labels.index(state, csv_cells.filled(following, state, ended))
        is_terminal = labels.terminal(terminal, known)
        refuse(is_terminal[left], state.lines, "acts in a terminal state. Remove such rows.")
        ended = ended | is_terminal[reached]
    # Whatever stands for the next state of an end, such as a blank or -1, is no state.
    states, (sources, targets) = _index(state, csv_cells.replaced(following, state, ended))
    actions, (moves,) = _index(columns["action"])
    episodes = labels.index(columns["episode"])[1][0] if "episode" in columns else None
    stages = log_episodes.stages(columns["stage"]) if "stage" in columns else None
    steps = Steps(state.lines, sources, targets, moves, ended, stopped | ended, episodes, stages)
    log_episodes.check_repeats(steps)
    return steps, states, actions


def _reached(columns: dict[str, Column], states: list[str]) -> np.ndarray:
    """Each row's next state as it was logged. Any label that is no state has one more index."""
    column, places = columns["next_state"], {name: k for k, name in enumerate(states)}
    spelled = (x if x in places else str(labels.whole(x)) for x in column.texts)
    return np.array([places.get(x, len(states)) for x in spelled])[column.codes]


def _index(*columns: Column) -> tuple[list[str], list[np.ndarray]]:
    """`labels.index`, without missing numbers or look-alikes, which would pass for new labels."""
    names, indices = labels.index(*columns)
    codes, lines = np.concatenate(indices), np.concatenate([column.lines for column in columns])
    joined = dataclasses.replace(columns[0], texts=names, codes=codes, lines=lines)
    words = [code for code, name in enumerate(names) if labels.whole(name) is None]
    if 0 < len(words) < len(names) and all(names[code].lower() in _MISSING for code in words):
        raise ValueError(f"The {joined.cite(words[0])} is a missing value. Fill it in.")
    labels.check_twins(joined, codes, codes, np.False_)
    return names, indices


def _rewards(
    table: csv_text.CsvTable, given: Any, costs: bool, may_end: bool
) -> tuple[np.ndarray, tuple[float, float]]:
    """Each step's reward, and the range that is mapped to [0, 1]."""
    column, (paid,) = table.columns["reward"], table.numbers("reward")
    csv_cells.refuse_numbers(column, np.isinf(paid))
    low, high = paid.min(), paid.max()
    if given is not None:
        if np.shape(given) != (2,):
            raise ValueError(f"reward_range must be the least and the most, not {given!r}.")
        low = checks.number("The least of reward_range", given[0])
        high = checks.number("The most of reward_range", given[1], low)
        rounding = 1e-6 * (high - low)  # as of a reward that was logged in float32
        problem = f"has a reward outside reward_range, {low:g} to {high:g}."
        refuse((paid < low - rounding) | (paid > high + rounding), column.lines, problem)
    if costs:
        paid, low, high = -paid, -high, -low
    if may_end:
        low, high = min(low, 0), max(high, 0)
    return paid.clip(low, high), (float(low) + 0, float(high) + 0)


def _counts(
    spec: Spec, steps: Steps, rewards: np.ndarray, following: np.ndarray
) -> Counts | RaggedCounts:
    stages = [] if spec.stationary or steps.stages is None else [steps.stages]
    shape = (*[spec.horizon] * len(stages), spec.num_states, spec.num_actions)
    rows = steps.states, steps.actions
    if math.prod(shape) * spec.num_states <= _DENSE:
        return Counts.from_transitions(spec, *rows, rewards, following, *stages)
    return RaggedCounts.from_steps(shape, (*stages, *rows), rewards, following)
