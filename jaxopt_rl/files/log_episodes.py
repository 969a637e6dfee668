"""Where the episodes of a log start, and which of its steps end one for good."""

import dataclasses

import numpy as np

from jaxopt_rl.files import csv_cells, labels
from jaxopt_rl.files.csv_cells import Column
from jaxopt_rl.files.options import spell_option

_INITIAL = f"give the start as {spell_option('initial', None)}"
_RESETS = (
    5  # times likelier that the log's first state follows such a row than that it is its state
)
_TERMINAL = spell_option("terminal", None)


@dataclasses.dataclass(frozen=True)
class Steps:
    """A log's rows, as indices. A step that ended its episode has its own state as the next."""

    lines: np.ndarray
    states: np.ndarray
    next_states: np.ndarray
    actions: np.ndarray
    ended: np.ndarray
    stopped: np.ndarray  # whether the episode stops here, by an end or by a time-out
    episodes: np.ndarray | None
    stages: np.ndarray | None  # counted from 0


def refuse(wrong: np.ndarray, lines: np.ndarray, problem: str) -> None:
    if wrong.any():
        raise ValueError(f"Line {lines[wrong].min()} {problem}")


def ends(columns: dict[str, Column], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Which steps end their episode, and which stop it in either way."""
    flags = {}
    for role in columns.keys() & {"terminated", "done", "truncated"}:
        column = columns[role]
        flags[role], blank = csv_cells.flags(column), column.has("")
        if role != "truncated" and (~flags[role] & ~blank).any():  # else a blank stands for false
            refuse(blank, column.lines, f"has neither true nor false for {role}.")
    never = np.zeros(count, bool)
    done, timed_out = flags.get("done", never), flags.get("truncated", never)
    if "terminated" in flags:
        return flags["terminated"], flags["terminated"] | done | timed_out
    # Some logs set `done` at every time-out too. In the others it marks only real ends.
    return done if (timed_out & ~done).any() else done & ~timed_out, done | timed_out


def stages(column: Column) -> np.ndarray:
    numbers = [labels.whole(text) for text in column.texts]
    if None in numbers:
        raise ValueError(f"The {column.cite(numbers.index(None))} is not a whole number.")
    found = np.array(numbers, float)[column.codes]
    return (found - (found.min() == 1)).clip(-1, 2**62).astype(int)


def positions(steps: Steps, horizon: int) -> np.ndarray:
    """How many steps of its episode precede each row. A log that leaves that open is refused."""
    rows = np.arange(len(steps.lines))
    episodes = np.zeros_like(rows) if steps.episodes is None else steps.episodes
    clock = rows if steps.stages is None else steps.stages
    restarts = 2 * (clock == 0).sum() > episodes.max() + 1
    if restarts and len(np.unique(clock)) < len(rows):  # the stages count within each episode
        return clock
    order = np.lexsort((clock, episodes))
    lines, same = steps.lines[order], np.r_[False, np.diff(episodes[order]) == 0]
    after_stop = np.r_[False, steps.stopped[order[:-1]]]
    since = rows - np.maximum.accumulate(np.where(after_stop | ~same, rows, 0))
    jumps = (since > 0) & (steps.states[order] != np.roll(steps.next_states[order], 1))
    if steps.episodes is not None:
        problem = f"goes on with an episode that has stopped. Mend it, or {_INITIAL}."
        refuse(same & after_stop, lines, problem)
    elif np.gcd.reduce(since[jumps]) == horizon:  # time-outs that no column marks
        since, jumps = since % horizon, jumps & False
    problem = (
        "does not go on from where the step before it led, so the log does not show where episodes "
        f"start. Add the columns episode and step, or {_INITIAL}."
    )
    refuse(jumps, lines, problem)
    return since[np.argsort(order)]


def check_repeats(steps: Steps) -> None:
    """A step that is logged twice would narrow the bounds as if it were new evidence."""
    if steps.episodes is not None and steps.stages is not None:
        order = np.lexsort((steps.stages, steps.episodes))
        twice = (np.diff(steps.episodes[order]) == 0) & (np.diff(steps.stages[order]) == 0)
        problem = (
            "has the episode and stage of an earlier line. Remove it or, if several runs share "
            f"their episodes' numbers, skip that column with {spell_option('ignore', None)}."
        )
        refuse(twice, steps.lines[order[1:]], problem)


def check_fillers(steps: Steps, reached: np.ndarray, unpaid: np.ndarray) -> None:
    """Refuse rows that follow an episode's last step and are no steps, but would pass for starts.

    `reached` is each row's next state as it was logged, also at an end.
    """
    size = max(steps.states.max(), reached.max()) + 1
    idle = unpaid & steps.ended & (reached == steps.states)
    only_idle = np.bincount(steps.states[~idle], minlength=size) == 0
    entered = np.bincount(reached[steps.ended & ~idle], minlength=size) > 0
    cure = f"Remove such rows or, if they are real steps, {_INITIAL}."
    problem = f"seems to pad an episode that has ended. {cure}"
    refuse((only_idle & entered)[steps.states], steps.lines, problem)

    # Some environments spend a step on each reset. It leads from the last state to the next start.
    after = np.flatnonzero(steps.stopped[:-1]) + 1
    resets = unpaid[after] & ~steps.stopped[after] & (steps.states[after] == reached[after - 1])
    left, found = ((x[after] == steps.states[0]).sum() for x in (steps.states, reached))
    if resets.all() and found > _RESETS * (left + 1):
        raise ValueError(
            f"Line {steps.lines[after[0]]} seems to be a reset, as does each row after an "
            f"episode's last: it pays 0, and leads from that episode's last state. {cure}"
        )


def check_time_outs(steps: Steps, last: np.ndarray, title: str) -> None:
    """Refuse a `done` that stops all the longest episodes, if chance cannot explain that."""
    if not steps.ended[last].all():
        return
    pairs = steps.states * (steps.actions.max() + 1) + steps.actions
    _, pairs, visits = np.unique(pairs, return_inverse=True, return_counts=True)
    # One of the longest episodes had to end, so the least likely end is no evidence.
    chances = np.sort((np.bincount(pairs, steps.ended) / visits)[pairs[last]])[1:]
    problem = (
        f"is done, as is the last step of all the longest episodes, so {title} seems to mark "
        "time-outs too. Add a column truncated, or pass "
        f"{spell_option('names', {'truncated': title})} and name any states that end an episode "
        f"in {_TERMINAL}. If all are real ends, pass "
        f"{spell_option('names', {'terminated': title})}."
    )
    refuse(last & (np.log(chances).sum() < np.log(1e-3)), steps.lines, problem)


def check_dead_ends(steps: Steps, last: np.ndarray, names: list[str]) -> None:
    """In a log that marks no ends, refuse a state that is often reached and never left.

    It may be a goal, which a pessimist would shun as unknown.
    """
    stuck = ~np.isin(steps.next_states, steps.states) & ~last
    arrivals = np.bincount(steps.next_states[stuck], minlength=1)
    if arrivals.max() >= max(3, stuck.sum() / 10):
        state = arrivals.argmax()
        problem = (
            f"leads to the state {names[state]!r}, which is reached {arrivals[state]:,} times and "
            "never left. Name the states that end an episode, as in "
            f"{spell_option('terminal', [names[state]])}. If none does, pass terminal=[] "
            "(--terminal '[]')."
        )
        refuse(steps.next_states == state, steps.lines, problem)
