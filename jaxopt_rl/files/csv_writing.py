"""An MDP as a transition table."""

import csv
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jaxopt_rl.files import csv_model, labels
from jaxopt_rl.files.options import LoadOptions
from jaxopt_rl.files.source import to_mdp
from jaxopt_rl.mdp.detours import reward_table
from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP

_MAX_ROWS = 2**22  # at about 60 bytes a row, the most that the reader's size limit admits


def write(path: Path, mdp: MDP, separator: str) -> list[str]:
    """Write the table, and return what it does not hold, as found by reading it back."""
    if mdp.is_continuing or mdp.costs is not None:
        what = "that an MDP is continuing" if mdp.is_continuing else "a constraint's limit"
        raise ValueError(f"A table cannot hold {what}; save the MDP as .npz.")
    columns = _columns(mdp)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
    options = LoadOptions(horizon=mdp.horizon)
    try:
        with warnings.catch_warnings(action="ignore"):
            copy = to_mdp(csv_model.read(path, options), options)
    except ValueError as error:
        raise ValueError(f"A table cannot hold this MDP; save it as .npz. {error}") from None
    if copy.rewards.shape[-2] != mdp.num_states:
        raise ValueError("A table cannot tell this MDP's state names apart; save it as .npz.")
    if _starts(mdp) != _starts(copy):
        raise ValueError(
            f"A table would start in its first state, {_starts(copy)[0]}, and so lose this MDP's "
            "start; save it as .npz."
        )
    return _losses(mdp, copy)


def _columns(mdp: MDP) -> dict[str, np.ndarray]:
    dynamics, staged = mdp.dynamics, not mdp.stationary or mdp.available.ndim == 3
    shape = (*((mdp.horizon,) if staged else ()), mdp.num_states, mdp.num_actions)
    width = dynamics.probabilities.shape[-1] if isinstance(dynamics, Sparse) else mdp.num_states
    check_size("Listing this MDP's outcomes", *shape, width)
    chances, successors = np.asarray(dynamics.probabilities), dynamics.successors
    paid: Any = mdp.rewards[..., None] if dynamics.payoffs is None else dynamics.payoffs
    kept = chances > 0
    if mdp.detours is not None:  # with probability 0, if leaving them out would change their reward
        if math.prod(shape) * mdp.num_states > _MAX_ROWS:
            raise ValueError(
                "This MDP is too large for a table to hold the rewards of its impossible outcomes, "
                "on which rl.worst_case depends; save it as .npz."
            )
        chances, successors = np.asarray(dynamics.dense()), None
        paid = np.asarray(reward_table(mdp))
        least = np.where(chances > 0, paid, np.inf).min(axis=-1, keepdims=True)
        kept = (chances > 0) | ((paid != least) & ~np.asarray(mdp.terminal)[:, None, None])
    kept = np.broadcast_to(kept & np.asarray(mdp.available)[..., None], (*shape, chances.shape[-1]))
    if kept.sum() > _MAX_ROWS:
        raise ValueError(
            f"The table would have {kept.sum():,} rows; the limit is {_MAX_ROWS:,}. Save as .npz."
        )

    def pick(table: Any) -> np.ndarray:
        return np.broadcast_to(table, kept.shape)[kept]

    *stages, sources, moves, slots = np.nonzero(kept)
    states = _cells(mdp.state_names, mdp.num_states)
    targets = slots if successors is None else pick(successors)
    return {
        **({"stage": stages[0]} if staged else {}),
        "state": states[sources],
        "action": _cells(mdp.action_names, mdp.num_actions)[moves],
        "next_state": states[targets],
        "probability": pick(chances),
        "reward": pick(paid),
        **({} if mdp.ends is None else {"done": np.asarray(mdp.ends)[targets]}),
    }


def _cells(names: tuple[str, ...] | None, count: int) -> np.ndarray:
    return np.array([labels.escape(str(name)) for name in names or range(count)], object)


def _starts(mdp: MDP) -> list[str]:
    return list(_cells(mdp.state_names, mdp.num_states)[np.asarray(mdp.initial) > 0])


def _losses(mdp: MDP, copy: MDP) -> list[str]:
    def differ(field: str) -> bool:
        return labels.names(getattr(mdp, field) or ()) != labels.names(getattr(copy, field) or ())

    lost = {
        "the reward noise": mdp.reward_noise is not None,
        "the reward range": not np.allclose(mdp.reward_range, copy.reward_range),
        "the features": mdp.features is not None,
        "the observations": mdp.observations is not None,
        "the basis": mdp.basis is not None,
        "the factors": not isinstance(mdp.dynamics, Sparse),
        "the order or spelling of the states": differ("state_names"),
        "the order or spelling of the actions": differ("action_names"),
        "actions that are never available": mdp.num_actions != copy.num_actions,
    }
    return [part for part, gone in lost.items() if gone]
