"""From arrays of transitions and rewards to outcomes, whatever their axes and their storage."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.build import impossible
from jaxopt_rl.mdp.build.axes import (
    BY_OUTCOME,
    Axes,
    brackets,
    layout_of_matrices,
    order,
    transposed,
)
from jaxopt_rl.mdp.build.outcomes import END, Outcomes
from jaxopt_rl.mdp.limits import check_outcomes, check_size


@dataclasses.dataclass(frozen=True)
class _Entries:
    """An array as its nonzero entries."""

    shape: tuple[int, ...]
    coords: tuple[np.ndarray, ...]
    data: np.ndarray


def with_axes(transitions: Any, layout: str | None, horizon: int) -> tuple[Any, Axes]:
    """Transitions in any form that `MDP.from_arrays` takes as one array, and its axes."""
    if checks.traced(transitions):
        transitions = jnp.asarray(transitions, float)
    elif is_matrices(transitions, layout):
        transitions, layout = stack("transitions", transitions), layout_of_matrices(layout)
    elif not is_sparse(transitions):
        transitions = _real("transitions", transitions)
    layout = layout or ("sa" if len(transitions.shape) == 2 else "sas")
    if 0 in transitions.shape:
        raise ValueError(f"transitions has shape {transitions.shape}, and so no entries.")
    return transitions, Axes.of(transitions.shape, layout, horizon)


def read_arrays(
    transitions: Any, rewards: Any, axes: Axes, reward_layout: str | None, first: int = 0
) -> Outcomes:
    """The outcomes and their rewards. A table of next states counts them from `first`."""
    if axes.layout not in BY_OUTCOME:
        return _next_states(dense("transitions", transitions), rewards, axes, reward_layout, first)
    entries = _entries("transitions", transitions)
    *rows, next_states = (entries.coords[axis] for axis in order(axes.layout))
    shape = axes.shape("hsa" if "h" in axes.layout else "sa")
    outcomes = Outcomes(shape, tuple(rows), next_states, entries.data, np.zeros(shape[-2:]))
    if "n" not in axes.layout:
        option = axes.spell("layout", transposed(axes.layout))
        outcomes = outcomes.replace(advice=f"If the next state's axis comes first, pass {option}.")
    return with_rewards(outcomes, rewards, axes, reward_layout)


def _next_states(
    table: np.ndarray, rewards: Any, axes: Axes, reward_layout: str | None, first: int
) -> Outcomes:
    check_outcomes("The transitions", table.size)
    what = f"Transitions of shape {table.shape} are next states {brackets(axes.layout)}, which"
    table = (table.T if axes.layout == "as" else table).astype(np.float64)
    ends, last = table == END, first + len(table) - 1
    known, grid = np.isin(table, np.arange(first, last + 1)), np.indices(table.shape)
    # Any other entry stays put, until the rewards show whether its action is forbidden.
    next_states = np.where(known, table - first, np.where(ends, END, grid[0])).astype(np.int64)
    listed = tuple(grid.reshape(2, -1)), next_states.ravel(), np.ones(table.size)
    outcomes = Outcomes(table.shape, *listed, np.zeros(table.shape))
    outcomes = with_rewards(outcomes, rewards, axes, reward_layout)
    forbidden = np.isinf(outcomes.rewards).reshape(-1, *table.shape).all(axis=0)
    _indices(what, table[~ends & ~forbidden], first, last, " or -1 for the end")
    return outcomes


def with_rewards(outcomes: Outcomes, rewards: Any, axes: Axes, layout: str | None) -> Outcomes:
    """The outcomes, paid by an array in this layout. Impossible ones may be added after them."""
    if is_matrices(rewards, layout or axes.layout):
        layout = layout_of_matrices(layout or ("ans" if axes.layout == "ans" else None))
        # Dense matrices need not fit the limit on outcomes.
        rewards = stack("rewards", rewards) if any(map(is_sparse, rewards)) else list(rewards)
    boxed = getattr(rewards, "dtype", None) == np.dtype(object) and rewards.ndim == 1
    if not isinstance(rewards, _Entries):
        rewards = dense("rewards", rewards)
    if boxed and len(rewards.shape) > 1 and layout is None:
        raise ValueError("The rewards' members may be by action or by state: pass reward_layout.")
    layout = axes.reward_layout(rewards.shape, layout)
    if layout not in BY_OUTCOME:
        means = by_pair(rewards.astype(np.float64), layout, axes)
        return outcomes.replace(rewards=means, by_state=layout == "s")
    if (outcomes.next_states == END).any():
        raise ValueError("Where -1 ends the episode, rewards cannot depend on the next state.")
    # An empty row gets an impossible outcome, whose reward may forbid the action.
    outcomes = outcomes.with_loops(~outcomes.possible(), probability=0)
    if "h" in layout:
        outcomes = outcomes.by_stage(axes.sizes["h"])
    index = (*outcomes.rows, outcomes.next_states)[-len(layout) :]
    coords = tuple(index[axis] for axis in np.argsort(order(layout)))
    if is_sparse(rewards):
        paid, places = _look_up(rewards, coords), tuple(rewards.coords[i] for i in order(layout))
        given = _look_up(rewards, rewards.coords)  # with repeated entries added up
        rows = "hsa" if "h" in layout else "sa"
        detours = impossible.from_entries(places, given, np.zeros(axes.shape(rows)), outcomes)
    else:
        paid = rewards[coords]
        detours = impossible.from_table(rewards.transpose(order(layout)), outcomes)
    return outcomes.replace(rewards=paid.astype(np.float64), detours=detours)


def read_pairs(
    states: Any, actions: Any, transitions: Any, rewards: Any, first: int = 0
) -> Outcomes:
    """The outcomes of one row for each available pair, whose indices count from `first`."""
    entries = _entries("transitions", transitions)
    if len(entries.shape) != 2 or 0 in entries.shape:
        raise ValueError(f"transitions has shape {entries.shape}; expected [pairs, S].")
    count, num_states = entries.shape
    given = {"states": states, "actions": actions, "rewards": rewards}
    vectors = {name: np.atleast_1d(dense(name, x).squeeze()) for name, x in given.items()}
    for name, vector in vectors.items():
        if vector.shape != (count,):
            raise ValueError(
                f"{name} has shape {vector.shape}; expected one entry for each of the {count:,} "
                "rows of transitions."
            )
    states = _indices("states", vectors["states"], first, first + num_states - 1) - first
    actions = _indices("actions", vectors["actions"], first, 2**31) - first
    shape = num_states, int(actions.max()) + 1
    check_size("The pairs", *shape)
    repeats, means = np.zeros(shape, np.int32), np.zeros(shape)
    np.add.at(repeats, (states, actions), 1)
    means[states, actions] = vectors["rewards"]
    if repeats.max() > 1:
        state, action = np.argwhere(repeats > 1)[0] + first
        raise ValueError(f"The pair of state {state} and action {action} is listed twice.")
    pairs, next_states = entries.coords
    rows = states[pairs], actions[pairs]
    return Outcomes(shape, rows, next_states, entries.data, means, listed=repeats > 0)


def check_paired(outcomes: Outcomes, terminal: np.ndarray, first: int = 0) -> None:
    """Refuse a state that is in no pair, unless it was named as terminal."""
    if not (paired := np.asarray(outcomes.listed).any(axis=1) | terminal).all():
        raise ValueError(
            f"State {paired.argmin() + first} is in no pair. Give it an action or, if the episode "
            f"ends there, name it in {outcomes.spell('terminal', None)}."
        )


def by_pair(rewards: Any, layout: str, axes: Axes) -> Any:
    """Rewards that do not depend on the next state as [(H,) S, A]."""
    if layout == "s":
        return rewards[:, None].repeat(axes.sizes["a"], axis=1)
    return rewards.T if layout == "as" else rewards


def _indices(name: str, values: np.ndarray, low: int, high: int, also: str = "") -> np.ndarray:
    valid = (values == np.round(values)) & (values >= low) & (values <= high)
    if not valid.all():
        raise ValueError(
            f"{name} must be whole numbers from {low} to {high:,}{also}, but one is "
            f"{values[~valid][0]:g}."
        )
    return values.astype(np.int64)


def is_sparse(array: Any) -> bool:
    return hasattr(array, "tocoo") or isinstance(array, _Entries)


def shape_of(rewards: Any) -> tuple[int, ...]:
    """The shape of rewards in any form."""
    if is_matrices(rewards, None):
        return len(rewards), *np.shape(rewards[0])
    return rewards.shape if is_sparse(rewards) else dense("rewards", rewards).shape


def dense(name: str, array: Any) -> np.ndarray:
    """A NumPy array of real numbers, which need not be finite."""
    if not is_sparse(array):
        return _real(name, array)
    check_size(name, *array.shape)
    entries, table = _entries(name, array), np.zeros(array.shape)
    np.add.at(table, entries.coords, entries.data)
    return table


def _real(name: str, value: Any) -> np.ndarray:
    check_size(name, *getattr(value, "shape", ()))
    try:
        array = np.asarray(value)
        array = np.array(array.tolist()) if array.dtype == object else array
    except (TypeError, ValueError):
        array = np.array(None)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise ValueError(f"{name} must be a rectangular array of real numbers.")
    check_size(name, *array.shape)
    return array


def _entries(name: str, array: Any) -> _Entries:
    if isinstance(array, _Entries):
        return array
    if is_sparse(array):
        check_outcomes("The sparse entries", array.nnz)
        listed = array.tocoo()
        coords, data = listed.coords, _real("A sparse matrix", listed.data)
    else:
        array = _real(name, array)
        check_outcomes("The transitions", np.count_nonzero(array))
        coords = np.nonzero(np.atleast_1d(array))
        data = np.atleast_1d(array)[coords]
    return _Entries(array.shape, coords, data.astype(np.float64))


def is_matrices(value: Any, layout: str | None) -> bool:
    """Whether this is pymdptoolbox's form, a matrix for each action. Nested lists are not."""
    boxed = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    if not (boxed or isinstance(value, list | tuple)) or not len(value):
        return False
    by_action = boxed and (layout or "a")[0] == "a" and np.ndim(value[0]) == 2
    return by_action or any(map(is_sparse, value))


def stack(name: str, matrices: Any) -> _Entries:
    """A matrix for each action as one array [A, S, S], which is never made dense."""
    matrices = [x if is_sparse(x) else _real(name, x) for x in matrices]
    shapes = [matrix.shape for matrix in matrices]
    if set(shapes) != {shapes[0][:1] * 2} or not shapes[0]:
        raise ValueError(
            f"{name} must be matrices [S, S], one for each action; their shapes are {shapes}."
        )
    count = sum(x.nnz if is_sparse(x) else np.count_nonzero(x) for x in matrices)
    check_outcomes(f"The {name}", count)
    parts = [_entries(name, matrix) for matrix in matrices]
    actions = np.repeat(np.arange(len(parts)), [len(part.data) for part in parts])
    coords = [np.concatenate([part.coords[axis] for part in parts]) for axis in (0, 1)]
    data = np.concatenate([part.data for part in parts])
    return _Entries((len(parts), *shapes[0]), (actions, *coords), data)


def _look_up(entries: _Entries, coords: tuple[np.ndarray, ...]) -> np.ndarray:
    held, wanted = (np.ravel_multi_index(x, entries.shape) for x in (entries.coords, coords))
    _, cells = np.unique(np.concatenate([wanted, held]), return_inverse=True)
    return np.bincount(cells[len(wanted) :], entries.data, len(cells))[cells[: len(wanted)]]
