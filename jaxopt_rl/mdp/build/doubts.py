"""Arrays that fit more than one layout are refused, unless every reading gives the same model."""

import math
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.build import arrays
from jaxopt_rl.mdp.build.axes import BY_OUTCOME, Axes, brackets, transposed
from jaxopt_rl.mdp.build.outcomes import EXACT, Outcomes, Spell


def check_square(transitions: Any, rewards: Any, axes: Axes, reward_layout: str | None) -> None:
    """With S = A, refuse a cube that changes when its first two axes swap."""
    size = axes.sizes["s"]
    listed = not checks.traced(transitions) and arrays.is_matrices(transitions, None)
    if axes.layout not in BY_OUTCOME or size != axes.sizes["a"] or size == 1:
        return
    if listed and any(map(arrays.is_sparse, transitions)):  # only pymdptoolbox's form has those
        return
    paid_cube = not reward_layout and _rank(rewards) == 3 and len(rewards) == size
    if not _is_symmetric(transitions) or (paid_cube and not _is_symmetric(rewards)):
        raise ValueError(
            f"Transitions of shape {(size,) * 3} fit more than one layout, since S = A. Pass "
            "layout='sas' for [S, A, S], layout='ass' for [A, S, S], as in pymdptoolbox, or "
            f"layout='{transposed(axes.layout)}' if the next state comes first."
        )


def _rank(array: Any) -> int:
    if isinstance(array, list | tuple) or getattr(array, "dtype", None) == np.dtype(object):
        return 1 + _rank(array[0]) if len(array) else 1
    return getattr(array, "ndim", 0)


def _is_symmetric(cube: Any) -> bool:
    if checks.traced(cube) or arrays.is_sparse(cube) or any(map(arrays.is_sparse, cube)):
        return False
    table = arrays.dense("rewards", cube)
    return np.array_equal(table, table.swapaxes(0, 1))


def check_transposed(
    outcomes: Outcomes, axes: Axes, reward_layout: str | None, allowed: np.ndarray, nonzero: bool
) -> None:
    """Refuse transitions whose sums also allow the two state axes to swap, into another model.

    Only the `allowed` rows count, and with `nonzero` any of them may be all zeros. Rewards by
    outcome swap too, unless they have a layout of their own.
    """
    if axes.layout not in BY_OUTCOME:
        return
    *stages, states, actions = outcomes.rows
    size, chances = math.prod(outcomes.shape), outcomes.probabilities
    rows = np.ravel_multi_index(outcomes.rows, outcomes.shape)
    columns = np.ravel_multi_index((*stages, outcomes.next_states, actions), outcomes.shape)

    def reading(places: np.ndarray) -> tuple[float, np.ndarray]:
        """By how much the sums miss 1, and which outcomes count."""
        totals = np.bincount(places, chances, size)
        used = outcomes.ever(allowed).ravel() & ((totals != 0) | (not nonzero))
        return np.abs(totals[used] - 1).max(initial=0), used[places]

    (error, kept), (other_error, moved) = reading(rows), reading(columns)
    if not other_error <= 2 * error + EXACT:  # rounded probabilities may miss 1 either way
        return
    cells = np.concatenate([rows[kept], columns[moved]]) * outcomes.shape[-2]
    cells += np.concatenate([outcomes.next_states[kept], states[moved]])
    _, cells = np.unique(cells, return_inverse=True)

    def differs(weights: np.ndarray) -> bool:
        signed = np.concatenate([weights[kept], -weights[moved]])
        return (np.abs(np.bincount(cells, signed)) > EXACT * np.abs(signed).max(initial=0)).any()

    swapped = not (reward_layout or outcomes.has_means)
    with np.errstate(invalid="ignore"):  # rows of unavailable actions may hold anything
        paying = swapped and differs(chances * outcomes.rewards)
    if paying or differs(chances):
        read, other = axes.layout, transposed(axes.layout)
        raise ValueError(
            "The transitions sum to 1 along both state axes, which gives two models. Pass "
            f"{axes.spell('layout', read)} for {brackets(read)}, whose first S is the current "
            f"state, or {axes.spell('layout', other)} for {brackets(other)}, where N is the next."
        )


def check_not_chances(table: Any, reward_shape: tuple[int, ...], spell: Spell) -> None:
    """Refuse to read a matrix of probabilities, dense or sparse, as a table of next states."""
    (rows, columns), paid_alike = table.shape, table.shape == reward_shape
    if table.dtype.kind not in "biuf" or 0 in table.shape or not table.min() >= 0:
        return
    across, down = (np.allclose(table.sum(axis=axis), 1, atol=0.02) for axis in (1, 0))
    by_rows = across and not (table.dtype.kind in "iu" and paid_alike)
    if not (by_rows or (down and rows > 1 and not paid_alike)):
        return
    if by_rows:
        cure = "Give it one, or list its rows' states and actions as MDP.from_pairs does"
    elif columns % rows:
        cure = f"Give it one, and mark the next state's axis in {spell('layout', None)}"
    else:
        cure = (
            "If it is [P1 P2 ...], a matrix for each action side by side, pass "
            f"{spell('layout', 'nas')} with P.reshape({rows}, -1, {rows}) in NumPy, or "
            f"{spell('layout', 'nsa')} with reshape(P, {rows}, {rows}, []) in MATLAB"
        )
    raise ValueError(
        f"transitions has shape {table.shape} and {'rows' if by_rows else 'columns'} that sum to "
        f"1, but no axis for the action. {cure}. If it holds next states [S, A], pass "
        f"{spell('layout', 'sa')}."
    )
