"""From transition and reward arrays to outcomes, whatever their axes and their storage."""

import dataclasses
import functools
import math
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.limits import check_outcomes, check_size
from jaxopt_rl.mdp.outcomes import END, EXACT, Outcomes, spell_option

CURRENT_FIRST = ("sas", "ass", "ssa", "hsas", "hass", "hssa")  # the second s is the next state
NEXT_FIRST = ("nas", "ans", "nsa", "hnas", "hans", "hnsa")
BY_OUTCOME = (*CURRENT_FIRST, *NEXT_FIRST, "san", "asn", "sna", "hsan", "hasn", "hsna")
LAYOUTS = (*BY_OUTCOME, "sa", "as")  # the last two are tables of next states
REWARD_LAYOUTS = (*LAYOUTS, "hsa", "s")


@dataclasses.dataclass(frozen=True)
class _Entries:
    """An array as its nonzero entries."""

    shape: tuple[int, ...]
    coords: tuple[np.ndarray, ...]
    data: np.ndarray


def read_arrays(
    transitions: Any,
    rewards: Any,
    horizon: int,
    layout: str | None,
    reward_layout: str | None,
    first: int = 0,
) -> Outcomes:
    """The outcomes and their rewards. A table of next states counts them from `first`."""
    if _is_matrices(transitions, layout):
        transitions, layout = _stack("transitions", transitions), _matrices_layout(layout)
    elif not is_sparse(transitions):
        transitions = _real("transitions", transitions)
    if len(transitions.shape) == 2 and layout not in BY_OUTCOME:
        _check_not_chances(transitions, rewards, layout)
        layout = checks.choice("layout", layout or "sa", LAYOUTS)
        table = dense("transitions", transitions)
        return _next_states(table, rewards, horizon, layout, reward_layout, first)
    layout = layout or "sas"
    outcomes = _chances(transitions, layout, horizon)
    return with_rewards(outcomes, rewards, horizon, layout, reward_layout)


def read_pairs(
    states: Any, actions: Any, transitions: Any, rewards: Any, first: int = 0
) -> Outcomes:
    """The outcomes of one row for each available pair, whose indices count from `first`."""
    if checks.traced(states, actions, transitions, rewards):
        raise ValueError("from_pairs cannot take traced arrays; from_arrays can.")
    entries = _entries(transitions if is_sparse(transitions) else _real("transitions", transitions))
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
    if not repeats.any(axis=1).all():
        state = repeats.any(axis=1).argmin() + first
        raise ValueError(f"State {state} is in no pair; every state needs an action.")
    pairs, next_states = entries.coords
    rows = states[pairs], actions[pairs]
    return Outcomes(shape, rows, next_states, entries.data, means=means, listed=repeats > 0)


def read_traced(
    transitions: Any, rewards: Any, horizon: int, layout: str | None, reward_layout: str | None
) -> tuple[Array, Array]:
    """Transitions [(H,) S, A, S], and rewards [(H,) S, A, S or 1], of arrays not yet known."""
    if not checks.traced(transitions) and _is_matrices(transitions, layout):
        transitions, layout = _stack("transitions", transitions), _matrices_layout(layout)
    table, rewards = (
        jnp.asarray(x if checks.traced(x) else dense(name, x), float)
        for name, x in (("transitions", transitions), ("rewards", rewards))
    )
    layout = checks.choice("layout", layout or "sas", BY_OUTCOME)
    check_size("transitions", *table.shape)
    sizes = axis_sizes(table.shape, layout, horizon)
    axes = reward_axes(rewards.shape, sizes, layout, reward_layout)
    if axes in BY_OUTCOME:
        return table.transpose(_order(layout)), rewards.transpose(_order(axes))
    return table.transpose(_order(layout)), _by_pair(rewards, axes, sizes["a"])[..., None]


def fits(shape: tuple[int, ...], layout: str) -> bool:
    """Whether transitions of this shape can have this layout."""
    if len(shape) != len(layout) or 0 in shape:
        return False
    return len({size for size, axis in zip(shape, layout, strict=True) if axis in "sn"}) == 1


def axis_sizes(shape: tuple[int, ...], layout: str, horizon: int) -> dict[str, int]:
    """The size of each axis, by its letter, once the transitions' shape is known to fit."""
    if not fits(shape, checks.choice("layout", layout, LAYOUTS)):
        others = [other for other in CURRENT_FIRST if fits(shape, other)]
        raise ValueError(
            f"transitions has shape {shape}, but layout='{layout}' means {_spell(layout)}. "
            + (f"It fits {' or '.join(others)}." if others else "No other layout fits it either.")
        )
    sizes = {"h": horizon, **dict(zip(layout, shape, strict=True))}
    if sizes["h"] != horizon:
        raise ValueError(f"transitions has {sizes['h']} stages, but the horizon is {horizon}.")
    check_size("Planning in this MDP", horizon, sizes["s"], sizes["a"])
    return sizes | {"n": sizes["s"]}


def reward_axes(
    shape: tuple[int, ...], sizes: dict[str, int], layout: str, reward_layout: str | None
) -> str:
    """The one layout that rewards of this shape can have."""
    candidates = list(dict.fromkeys(["sa", "hsa", layout, "s"]))
    if reward_layout is not None:
        candidates = [checks.choice("reward_layout", reward_layout, REWARD_LAYOUTS)]
    shapes = {axes: tuple(sizes[axis] for axis in axes) for axes in REWARD_LAYOUTS}
    found = [axes for axes in candidates if shapes[axes] == shape]
    if not found:
        wanted = " or ".join(f"{_spell(axes)} = {shapes[axes]}" for axes in candidates)
        other = next((axes for axes in shapes if shapes[axes] == shape), None)
        hint = f" If it is {_spell(other)}, pass {_reward_option(other)}." if other else ""
        raise ValueError(f"rewards has shape {shape}; expected {wanted}.{hint}")
    if len(found) > 1:
        raise ValueError(
            f"rewards of shape {shape} could be {' or '.join(map(_spell, found))}: "
            f"pass {' or '.join(map(_reward_option, found))}."
        )
    return found[0]


def is_sparse(array: Any) -> bool:
    return hasattr(array, "tocoo") or isinstance(array, _Entries)


def dense(name: str, array: Any) -> np.ndarray:
    """A NumPy array of real numbers, which need not be finite."""
    if not is_sparse(array):
        return _real(name, array)
    check_size(name, *array.shape)
    entries, table = _entries(array), np.zeros(array.shape)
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


def _entries(array: Any) -> _Entries:
    if isinstance(array, _Entries):
        return array
    if is_sparse(array):
        check_outcomes("The sparse entries", array.nnz)
        listed = array.tocoo()
        coords, data = listed.coords, _real("A sparse matrix", listed.data)
    else:
        check_outcomes("The transitions", np.count_nonzero(array))
        coords = np.nonzero(np.atleast_1d(array))
        data = np.atleast_1d(array)[coords]
    return _Entries(array.shape, coords, data.astype(np.float64))


def _is_matrices(value: Any, layout: str | None) -> bool:
    """Whether this is pymdptoolbox's form, a matrix for each action. Nested lists are not."""
    boxed = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    if not (boxed or isinstance(value, list | tuple)) or not len(value):
        return False
    by_action = boxed and (layout or "a")[0] == "a" and np.ndim(value[0]) == 2
    return by_action or any(map(is_sparse, value))


def _stack(name: str, matrices: Any) -> _Entries:
    matrices = [x if is_sparse(x) else _real(name, x) for x in matrices]
    shapes = [matrix.shape for matrix in matrices]
    if set(shapes) != {shapes[0][:1] * 2} or not shapes[0]:
        raise ValueError(
            f"{name} must be matrices [S, S], one for each action; their shapes are {shapes}."
        )
    count = sum(x.nnz if is_sparse(x) else np.count_nonzero(x) for x in matrices)
    check_outcomes(f"The {name}", count)
    parts = list(map(_entries, matrices))
    actions = np.repeat(np.arange(len(parts)), [len(part.data) for part in parts])
    coords = [np.concatenate([part.coords[axis] for part in parts]) for axis in (0, 1)]
    data = np.concatenate([part.data for part in parts])
    return _Entries((len(parts), *shapes[0]), (actions, *coords), data)


def _matrices_layout(layout: str | None) -> str:
    # A list of matrices has always overridden the layouts that put the current state first.
    if layout is None or checks.choice("layout", layout, LAYOUTS) in CURRENT_FIRST:
        return "ass"
    if layout not in ("asn", "ans"):
        raise ValueError(f"A matrix for each action has the layout ass or ans, not {layout}.")
    return layout


def notice_square(transitions: Any) -> bool:
    """Whether the shape would have allowed another layout than the default. If so, say so."""
    read, table = "sas", jnp.asarray(transitions) if checks.traced(transitions) else transitions
    if not checks.traced(table) and _is_matrices(table, None):
        if any(map(is_sparse, table)):
            return False
        read, table = "ass", np.array(list(table))
    shape = np.shape(table)
    if len(shape) != 3 or shape[0] != shape[1] or shape[0] == 1:
        return False
    known = not (checks.traced(table) or is_sparse(table))
    if known and np.array_equal(table, np.swapaxes(table, 0, 1)):
        return False
    warnings.warn(
        f"Read transitions of shape {shape} as {_spell(read)}, though with S = A the shape cannot "
        "tell. Pass layout='sas' for [S, A, S], layout='ass' for [A, S, S], as in pymdptoolbox, "
        f"or layout='{_transposed(read)}' if the next state comes first.",
        stacklevel=3,
    )
    return True


def notice_transposed(
    outcomes: Outcomes, available: np.ndarray | None, reward_layout: str | None
) -> None:
    """Say so if the sums also allow the two state axes to swap, and that is another model.

    Without a mask, any row may be all zeros, as under `available="nonzero"`. Rewards by
    outcome swap too, unless they have a layout of their own.
    """
    if outcomes.layout is None:
        return
    *stages, states, actions = outcomes.rows
    size, chances = math.prod(outcomes.shape), outcomes.probabilities
    rows = np.ravel_multi_index(outcomes.rows, outcomes.shape)
    columns = np.ravel_multi_index((*stages, outcomes.next_states, actions), outcomes.shape)

    def reading(places: np.ndarray) -> tuple[float, np.ndarray]:
        """By how much the sums miss 1, and which outcomes count."""
        totals = np.bincount(places, chances, size)
        used = totals != 0 if available is None else outcomes.ever(available).ravel()
        return np.abs(totals[used] - 1).max(initial=0), used[places]

    (error, ours), (other_error, theirs) = reading(rows), reading(columns)
    if not other_error <= 2 * error + EXACT:  # rounded probabilities may miss 1 either way
        return
    cells = np.concatenate([rows[ours], columns[theirs]]) * outcomes.shape[-2]
    cells += np.concatenate([outcomes.next_states[ours], states[theirs]])
    _, cells = np.unique(cells, return_inverse=True)

    def differs(weights: np.ndarray) -> bool:
        signed = np.concatenate([weights[ours], -weights[theirs]])
        return (np.abs(np.bincount(cells, signed)) > EXACT * np.abs(signed).max(initial=0)).any()

    paid = None if reward_layout else outcomes.rewards
    with np.errstate(invalid="ignore"):  # rows of unavailable actions may hold anything
        paying = paid is not None and differs(chances * paid)
    if paying or differs(chances):
        read, other = outcomes.layout, _transposed(outcomes.layout)
        warnings.warn(
            f"Read the transitions as {_spell(read)}, whose first S is the current state. They "
            f"also sum to 1 as {_spell(other)}, where N is the next state, and that is another "
            f"model. For it, pass {spell_option('layout', other)}; {read!r} silences this.",
            stacklevel=3,
        )


def _transposed(layout: str) -> str:
    return layout.replace("s", "n", 1)


def _spell(layout: str) -> str:
    return f"[{', '.join(layout.upper())}]"


def _reward_option(layout: str) -> str:
    return spell_option("reward_layout", layout)


def _order(layout: str) -> list[int]:
    """Where the stage, the state, the action and the next state stand in a layout."""
    following = layout.index("n") if "n" in layout else layout.rindex("s")
    return [*(layout.index(axis) for axis in "hsa" if axis in layout), following]


def _chances(transitions: Any, layout: str, horizon: int) -> Outcomes:
    sizes = axis_sizes(transitions.shape, checks.choice("layout", layout, BY_OUTCOME), horizon)
    entries = _entries(transitions)
    *rows, next_states = (entries.coords[axis] for axis in _order(layout))
    shape = tuple(sizes[axis] for axis in "hsa" if axis in layout)
    advise = functools.partial(_other_layout, entries, layout)
    return Outcomes(shape, tuple(rows), next_states, entries.data, advise=advise, layout=layout)


def _other_layout(entries: _Entries, layout: str) -> str:
    """Advice for rows that are no distributions: the layouts under which they would be."""
    found = []
    for other in (*CURRENT_FIRST, *NEXT_FIRST):
        if fits(entries.shape, other) and _order(other)[-1] != _order(layout)[-1]:
            axes = _order(other)[:-1]
            rows = np.ravel_multi_index(
                [entries.coords[i] for i in axes], [entries.shape[i] for i in axes]
            )
            totals = np.bincount(rows, entries.data)
            if totals.any() and np.allclose(totals[totals != 0], 1, atol=0.01):
                found.append(spell_option("layout", other))
    return f"They do along another axis, the next state's: pass {' or '.join(found)}." * bool(found)


def _check_not_chances(table: Any, rewards: Any, layout: str | None) -> None:
    """A matrix whose rows are distributions is hardly a table of next states."""
    values = dense("transitions", table)
    stochastic = values.size and values.min() >= 0 and np.allclose(values.sum(axis=1), 1, atol=0.02)
    typed = values.dtype.kind in "iu" and values.shape == np.shape(rewards)
    if stochastic and layout is None and not typed:
        raise ValueError(
            f"transitions has shape {values.shape} and rows that sum to 1, but no axis for the "
            "action. Give it one, or list its rows' states and actions as MDP.from_pairs does. "
            f"If it holds next states [S, A], pass {spell_option('layout', 'sa')}."
        )


def _indices(name: str, values: np.ndarray, low: int, high: int, also: str = "") -> np.ndarray:
    valid = (values == np.round(values)) & (values >= low) & (values <= high)
    if not valid.all():
        raise ValueError(
            f"{name} must be whole numbers from {low} to {high:,}{also}, but one is "
            f"{values[~valid][0]:g}."
        )
    return values.astype(np.int64)


def _next_states(
    table: np.ndarray,
    rewards: Any,
    horizon: int,
    layout: str,
    reward_layout: str | None,
    first: int,
) -> Outcomes:
    if not table.size:
        raise ValueError(f"transitions has shape {table.shape}, and so no entries.")
    check_outcomes("The transitions", table.size)
    what = f"Transitions of shape {table.shape} are next states {_spell(layout)}, which"
    table = (table.T if layout == "as" else table).astype(np.float64)
    ends, last = table == END, first + len(table) - 1
    known, grid = np.isin(table, np.arange(first, last + 1)), np.indices(table.shape)
    # Any other entry stays put, until the rewards show whether its action is forbidden.
    next_states = np.where(known, table - first, np.where(ends, END, grid[0])).astype(np.int64)
    outcomes = Outcomes(
        table.shape, tuple(grid.reshape(2, -1)), next_states.ravel(), np.ones(table.size)
    )
    outcomes = with_rewards(outcomes, rewards, horizon, layout, reward_layout)
    paid = outcomes.means if outcomes.rewards is None else outcomes.rewards
    forbidden = np.isinf(np.asarray(paid)).reshape(-1, *table.shape).all(axis=0)
    _indices(what, table[~ends & ~forbidden], first, last, " or -1 for the end")
    return outcomes


def _by_pair(rewards: Any, axes: str, num_actions: int) -> Any:
    if axes == "s":
        return rewards[:, None].repeat(num_actions, axis=1)
    return rewards.T if axes == "as" else rewards


def with_rewards(
    outcomes: Outcomes, rewards: Any, horizon: int, layout: str, reward_layout: str | None
) -> Outcomes:
    """The outcomes of transitions in this layout, followed by any impossible ones, and paid."""
    if _is_matrices(rewards, reward_layout or layout):
        reward_layout = _matrices_layout(reward_layout or ("ans" if layout == "ans" else None))
        # Dense matrices need not fit the limit on outcomes.
        rewards = _stack("rewards", rewards) if any(map(is_sparse, rewards)) else list(rewards)
    boxed = getattr(rewards, "dtype", None) == np.dtype(object) and rewards.ndim == 1
    if not isinstance(rewards, _Entries):
        rewards = dense("rewards", rewards)
    if boxed and len(rewards.shape) > 1 and reward_layout is None:
        raise ValueError("The rewards' members may be by action or by state: pass reward_layout.")
    num_states, num_actions = outcomes.shape[-2:]
    sizes = {"h": horizon, "s": num_states, "n": num_states, "a": num_actions}
    axes = reward_axes(rewards.shape, sizes, layout, reward_layout)
    if axes not in BY_OUTCOME:
        means = _by_pair(rewards.astype(np.float64), axes, num_actions)
        return dataclasses.replace(outcomes, rewards=None, means=means)
    if (outcomes.next_states == END).any():
        raise ValueError("Where -1 ends the episode, rewards cannot depend on the next state.")
    # An empty row gets an impossible outcome, whose reward may forbid the action.
    outcomes = outcomes.with_loops(~outcomes.possible(), probability=0)
    if "h" in axes:
        outcomes = outcomes.by_stage(horizon)
    index = (*outcomes.rows, outcomes.next_states)[-len(axes) :]
    coords = tuple(index[axis] for axis in np.argsort(_order(axes)))
    paid = _look_up(rewards, coords) if is_sparse(rewards) else rewards[coords]
    return dataclasses.replace(outcomes, rewards=paid.astype(np.float64), means=None)


def _look_up(entries: _Entries, coords: tuple[np.ndarray, ...]) -> np.ndarray:
    held, wanted = (np.ravel_multi_index(x, entries.shape) for x in (entries.coords, coords))
    _, cells = np.unique(np.concatenate([wanted, held]), return_inverse=True)
    return np.bincount(cells[len(wanted) :], entries.data, len(cells))[cells[: len(wanted)]]
