"""Reading transition and reward arrays, whatever the order of their axes."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.limits import MAX_OUTCOMES, check_size
from jaxopt_rl.mdp.outcomes import Outcomes

LAYOUTS = ("sas", "ass", "ssa", "hsas", "hass", "hssa")
REWARD_LAYOUTS = ("sa", "hsa", "as", "s", *LAYOUTS)


def read_arrays(
    transitions: Any, rewards: Any, horizon: int, layout: str, reward_layout: str | None
) -> tuple[Outcomes, np.ndarray | None]:
    """The outcomes, and the mean rewards [S, A] or [H, S, A] unless the outcomes carry them."""
    checks.choice("layout", layout, LAYOUTS)
    if _is_sparse(transitions):
        layout, outcomes = "ass", _sparse_outcomes(transitions)
    else:
        outcomes = _dense_outcomes(transitions, layout, horizon)
    sizes = {"h": horizon, "s": outcomes.shape[-2], "a": outcomes.shape[-1]}
    if _is_sparse(rewards):
        payoffs = _sparse_rewards(rewards, outcomes)
        return dataclasses.replace(outcomes, rewards=payoffs), None

    rewards = checks.numbers("rewards", rewards)
    axes = _reward_axes(rewards.shape, sizes, layout, reward_layout)
    if axes not in LAYOUTS:
        return outcomes, _by_pair(rewards, axes, sizes["a"])
    rewards = _in_order(rewards, axes)
    if rewards.ndim == 4:
        outcomes = by_stage(outcomes, horizon)
    payoffs = rewards[(*outcomes.rows, outcomes.next_states)[-rewards.ndim :]]
    return dataclasses.replace(outcomes, rewards=payoffs), None


def read_traced(
    transitions: Any, rewards: Any, horizon: int, layout: str, reward_layout: str | None
) -> tuple[Sparse, Array]:
    """Dense dynamics and the mean rewards, from arrays whose entries are not known yet."""
    checks.choice("layout", layout, LAYOUTS)
    if _is_sparse(transitions):
        layout, transitions = "ass", np.stack([matrix.toarray() for matrix in transitions])
    table = _transition_table(jnp.asarray(transitions, float), layout, horizon)
    rewards, payoffs = jnp.asarray(rewards, float), None
    sizes = {"h": horizon, "s": table.shape[-3], "a": table.shape[-2]}
    axes = _reward_axes(rewards.shape, sizes, layout, reward_layout)
    if axes in LAYOUTS:
        table, payoffs = jnp.broadcast_arrays(table, _in_order(rewards, axes))
        return Sparse.create(None, table, payoffs), (table * payoffs).sum(-1)
    return Sparse.create(None, table, None), _by_pair(rewards, axes, sizes["a"])


def _by_pair(rewards: Any, axes: str, num_actions: int) -> Any:
    if axes == "s":
        return rewards[:, None].repeat(num_actions, axis=1)
    return rewards.T if axes == "as" else rewards


def by_stage(outcomes: Outcomes, horizon: int) -> Outcomes:
    """The same outcomes, listed for each stage."""
    if len(outcomes.shape) == 3:
        return outcomes
    count = len(outcomes.next_states)
    _check_count("Listed for each stage, the transitions", horizon * count)
    return Outcomes(
        (horizon, *outcomes.shape),
        (np.repeat(np.arange(horizon), count), *(np.tile(i, horizon) for i in outcomes.rows)),
        np.tile(outcomes.next_states, horizon),
        np.tile(outcomes.probabilities, horizon),
        None if outcomes.rewards is None else np.tile(outcomes.rewards, horizon),
    )


def _check_count(what: str, count: int) -> None:
    if count > MAX_OUTCOMES:
        raise ValueError(f"{what} have {count:,} nonzero entries; the limit is {MAX_OUTCOMES:,}.")


def _spell(layout: str) -> str:
    return f"[{', '.join(layout.upper())}]"


def _in_order(array: Any, layout: str) -> Any:
    return array.__array_namespace__().moveaxis(array, layout.index("a"), -2)


def _dense_outcomes(transitions: Any, layout: str, horizon: int) -> Outcomes:
    check_size("transitions", *getattr(transitions, "shape", ()))
    if hasattr(transitions, "__array__"):
        _check_count("The transitions", int(np.count_nonzero(np.asarray(transitions))))
    table = _transition_table(checks.numbers("transitions", transitions), layout, horizon)
    *rows, next_states = np.nonzero(table)
    return Outcomes(table.shape[:-1], tuple(rows), next_states, table[(*rows, next_states)])


def _transition_table(given: Any, layout: str, horizon: int) -> Any:
    check_size("transitions", *given.shape)
    table = _in_order(given, layout) if given.ndim == len(layout) else None
    if table is None or table.shape[-1] != table.shape[-3] or not table.size:
        raise ValueError(
            f"transitions has shape {given.shape}, but layout='{layout}' means {_spell(layout)}. "
            f"Other layouts: {', '.join(other for other in LAYOUTS if other != layout)}."
        )
    if table.ndim == 4 and len(table) != horizon:
        raise ValueError(f"transitions has {len(table)} stages, but the horizon is {horizon}.")
    return table


def _reward_axes(
    shape: tuple[int, ...], sizes: dict[str, int], layout: str, reward_layout: str | None
) -> str:
    candidates = ["sa", "hsa", layout, "s"]
    if reward_layout is not None:
        candidates = [checks.choice("reward_layout", reward_layout, REWARD_LAYOUTS)]
    shapes = {axes: tuple(sizes[axis] for axis in axes) for axes in candidates}
    fits = [axes for axes in candidates if shapes[axes] == shape]
    if not fits:
        wanted = " or ".join(f"{_spell(axes)} = {shapes[axes]}" for axes in candidates)
        turned = shape == (sizes["a"], sizes["s"])
        hint = " If it is [A, S], transpose it or pass reward_layout='as'." if turned else ""
        raise ValueError(f"rewards has shape {shape}; expected {wanted}.{hint}")
    if len(fits) > 1:
        raise ValueError(
            f"rewards of shape {shape} could be {' or '.join(map(_spell, fits))}: "
            f"pass reward_layout='{fits[0]}' or reward_layout='{fits[1]}'."
        )
    return fits[0]


def _is_sparse(matrices: Any) -> bool:
    """Whether this is pymdptoolbox's form: one SciPy sparse matrix [S, S] for each action."""
    listed = isinstance(matrices, list | tuple) or (
        isinstance(matrices, np.ndarray) and matrices.dtype == object and matrices.ndim == 1
    )
    return listed and len(matrices) > 0 and all(hasattr(m, "tocoo") for m in matrices)


def _check_square(name: str, matrices: Any, num_states: int, num_actions: int) -> None:
    shapes = [matrix.shape for matrix in matrices]
    if shapes != [(num_states, num_states)] * num_actions:
        raise ValueError(
            f"{name} must be {num_actions} sparse matrices of shape {(num_states, num_states)}, "
            f"one for each action; their shapes are {shapes}."
        )


def _sparse_outcomes(matrices: Any) -> Outcomes:
    shape = matrices[0].shape[0], len(matrices)
    _check_square("transitions", matrices, *shape)
    check_size("transitions", *shape)
    parts = [matrix.tocoo() for matrix in matrices]
    actions = np.repeat(np.arange(len(parts)), [len(part.data) for part in parts])
    return Outcomes(
        shape,
        (np.concatenate([part.row for part in parts]), actions),
        np.concatenate([part.col for part in parts]),
        checks.numbers("transitions", np.concatenate([part.data for part in parts])),
    )


def _sparse_rewards(matrices: Any, outcomes: Outcomes) -> np.ndarray:
    _check_square("rewards", matrices, *outcomes.shape[-2:])
    *_, states, actions = outcomes.rows
    payoffs = np.zeros(len(states))
    for action in np.unique(actions):
        own = actions == action
        found = matrices[action].tocsr()[states[own], outcomes.next_states[own]]
        payoffs[own] = np.asarray(found).ravel()
    return checks.numbers("rewards", payoffs)
