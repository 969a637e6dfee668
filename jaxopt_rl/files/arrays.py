"""Transition and reward arrays that other tools saved in .npz and .mat files."""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np
import scipy.sparse

from jaxopt_rl.core import checks
from jaxopt_rl.files import labels
from jaxopt_rl.files.containers import Mat, Npz, scalar
from jaxopt_rl.mdp.layouts import LAYOUTS, read_arrays
from jaxopt_rl.mdp.limits import MAX_HORIZON, check_size
from jaxopt_rl.mdp.model import MDP, from_outcomes
from jaxopt_rl.mdp.outcomes import name_row

_KEYS = {
    "transitions": ("P", "T", "transitions"),
    "rewards": ("R", "rewards"),
    "horizon": ("H", "horizon"),
    "initial": ("initial",),
    "available": ("available",),
}


def read(
    file: Npz | Mat, horizon: int | None, initial: Any, layout: Any, reward_layout: Any
) -> MDP:
    found = {role: file.read(key) for role, key in _choose(file.shapes).items()}
    transitions, rewards = _unpack(found["transitions"]), _unpack(found["rewards"])
    layout, sizes = _axes(transitions, layout)
    if horizon is None:
        horizon = scalar("horizon", found["horizon"]) if "horizon" in found else sizes.get("h")
    if horizon is None:
        raise ValueError("The file does not give a horizon, so it needs one (--horizon).")
    horizon = checks.integer("horizon", horizon, 1, MAX_HORIZON)
    check_size("Planning in this MDP", horizon, sizes["s"], sizes["a"])
    # MATLAB has no vectors, only thin matrices.
    thin = getattr(rewards, "shape", None) in ((sizes["s"], 1), (1, sizes["s"]))
    if isinstance(file, Mat) and thin and sizes["a"] > 1:
        rewards = rewards.ravel()
    outcomes, means = read_arrays(transitions, rewards, horizon, layout, reward_layout)
    first = file.first_label
    return from_outcomes(
        dataclasses.replace(outcomes, describe=lambda *row: name_row(*(first + i for i in row))),
        means,
        horizon=horizon,
        available=found.get("available"),
        **_labelled(first, sizes, initial, found.get("initial")),
    )


def _choose(shapes: dict[str, tuple[int, ...]]) -> dict[str, str]:
    """The key for each role."""
    chosen = {}
    for role, usual in _KEYS.items():
        keys = [key for key in shapes if key.lower() in map(str.lower, usual)]
        if len(keys) > 1:
            # Beside P, a lone number T is a time and no rival.
            keys = [key for key in keys if math.prod(shapes[key]) > 1] or keys
        if len(keys) > 1:
            raise ValueError(f"Both {keys[0]} and {keys[1]} could be the {role}; keep one.")
        if keys:
            chosen[role] = keys[0]
        elif role in ("transitions", "rewards"):
            raise ValueError(
                f"The {role} must be saved as {' or '.join(usual)}, but the file holds "
                f"{', '.join(shapes) or 'nothing'}."
            )
    ignored = [key for key in shapes if key not in chosen.values()]
    if ignored:
        warnings.warn(
            f"Ignored {', '.join(ignored)} in the file; only {', '.join(_KEYS)} are read.",
            stacklevel=2,
        )
    return chosen


def _unpack(value: np.ndarray) -> Any:
    """A MATLAB cell array as a list of sparse matrices, one for each action."""
    if value.dtype != object:
        return value
    cells = list(value.ravel())
    if not cells or len(cells) != max(value.shape) or not all(map(_is_matrix, cells)):
        raise ValueError("A cell array must be one row of matrices [S, S], one for each action.")
    return [cell if scipy.sparse.issparse(cell) else scipy.sparse.coo_array(cell) for cell in cells]


def _is_matrix(cell: Any) -> bool:
    return cell.ndim == 2 and cell.dtype.kind in "biuf"


def _axes(transitions: Any, layout: Any) -> tuple[str, dict[str, int]]:
    """The layout, and the size of each of its axes."""
    if not isinstance(transitions, list):
        layout = _layout(transitions.shape, layout)
        return layout, dict(zip(layout, transitions.shape, strict=True))
    if layout not in (None, "ass"):
        raise ValueError(f"A cell array has a matrix for each action: drop layout={layout!r}.")
    shapes, num_states = {matrix.shape for matrix in transitions}, transitions[0].shape[0]
    if shapes != {(num_states, num_states)} or not num_states:
        raise ValueError(f"The transitions' cells must all be [S, S], not {sorted(shapes)}.")
    return "ass", {"a": len(transitions), "s": num_states}


def _layout(shape: tuple[int, ...], layout: Any) -> str:
    fits = [
        name
        for name in LAYOUTS
        if len(name) == len(shape) and shape[name.index("s")] == shape[name.rindex("s")]
    ]
    if not fits or 0 in shape:
        raise ValueError(
            f"The transitions have shape {shape}; expected [S, A, S], [A, S, S] or [S, S, A], "
            "optionally with a leading H."
        )
    if layout is None and len(fits) > 1:
        raise ValueError(
            f"Transitions of shape {shape} fit more than one order of the axes. Say which with "
            f"layout (--layout): {', '.join(fits)}. The first s is the current state."
        )
    if layout is not None and checks.choice("layout", layout, LAYOUTS) not in fits:
        raise ValueError(f"Transitions of shape {shape} fit {' or '.join(fits)}, not {layout}.")
    return layout or fits[0]


def _labelled(first: int, sizes: dict[str, int], initial: Any, stored: Any) -> dict[str, Any]:
    """The names and the start, counted as the file's own language counts."""
    states, actions = ([str(first + i) for i in range(sizes[axis])] for axis in "sa")
    if initial is None and stored is not None:
        initial = scalar("initial", stored) if stored.size == 1 else stored.squeeze()
    return {
        "initial": 0 if initial is None else labels.start(initial, states),
        "state_names": labels.names(states),
        "action_names": labels.names(actions),
    }
