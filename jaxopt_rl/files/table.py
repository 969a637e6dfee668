"""Transition tables: one row for each outcome."""

import csv
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jaxopt_rl.files import cells, labels, values
from jaxopt_rl.files.listing import Listing
from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP

_MAX_ROWS = 2**22  # written; at about 60 bytes a row, this is what can be read back


def read(path: Path, horizon: int | None, initial: Any) -> MDP:
    listing = _listing(*cells.read_columns(path))
    if listing.stages:
        if horizon not in (None, len(listing.stages)):
            raise ValueError(
                f"The table has {len(listing.stages)} stages, but the horizon is {horizon!r}."
            )
        horizon = len(listing.stages)
    if horizon is None:
        raise ValueError("A table without a stage column needs a horizon (--horizon).")
    if initial is None:
        states = listing.rows[-2]
        initial = listing.states[(states[listing.rows[0] == 0] if listing.stages else states).min()]
    return listing.to_mdp(horizon, labels.start(initial, listing.states))


def _listing(columns: dict[str, cells.Column], separator: str) -> Listing:
    states, (sources, targets) = labels.index(columns["state"], columns["next_state"])
    actions, (moves,) = labels.index(columns["action"])
    stages, steps = _stages(columns["stage"]) if "stage" in columns else (None, [])
    probabilities, rewards = map(values.numbers, (columns["probability"], columns["reward"]))
    values.check_decimal_mark(columns["probability"], columns["reward"], separator)
    done = values.flags(columns["done"]) if "done" in columns else np.zeros(len(moves), bool)
    rows, lines = (*steps, sources, moves), columns["state"].lines
    return Listing(states, actions, stages, rows, targets, probabilities, rewards, done, lines)


def _stages(column: cells.Column) -> tuple[list[str], list[np.ndarray]]:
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


def write(path: Path, mdp: MDP, separator: str) -> list[str]:
    """Write the table, and return what it does not hold, as found by reading it back."""
    columns = _columns(mdp)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
    try:
        with warnings.catch_warnings(action="ignore"):
            copy = read(path, mdp.horizon, None)
    except ValueError as error:
        raise ValueError(f"A table cannot hold this MDP; save it as .npz. {error}") from None
    if copy.rewards.shape[-2] != mdp.num_states:
        raise ValueError("A table cannot tell this MDP's state names apart; save it as .npz.")
    return _losses(mdp, copy)


def _columns(mdp: MDP) -> dict[str, np.ndarray]:
    kernel, staged = mdp.dynamics, not mdp.stationary or mdp.available.ndim == 3
    shape = (*((mdp.horizon,) if staged else ()), mdp.num_states, mdp.num_actions)
    width = kernel.probabilities.shape[-1] if isinstance(kernel, Sparse) else mdp.num_states
    check_size("Listing this MDP's outcomes", *shape, width)
    chances = np.asarray(kernel.probabilities if isinstance(kernel, Sparse) else kernel.dense())
    kept = np.broadcast_to((chances > 0) & np.asarray(mdp.available)[..., None], (*shape, width))
    if kept.sum() > _MAX_ROWS:
        raise ValueError(
            f"The table would have {kept.sum():,} rows; the limit is {_MAX_ROWS:,}. Save as .npz."
        )

    def pick(table: Any) -> np.ndarray:
        return np.broadcast_to(table, kept.shape)[kept]

    *stages, sources, moves, slots = np.nonzero(kept)
    states = _cells(mdp.state_names, mdp.num_states)
    return {
        **({"stage": stages[0]} if staged else {}),
        "state": states[sources],
        "action": _cells(mdp.action_names, mdp.num_actions)[moves],
        "next_state": states[slots if kernel.successors is None else pick(kernel.successors)],
        "probability": pick(chances),
        "reward": pick(mdp.rewards[..., None] if kernel.payoffs is None else kernel.payoffs),
    }


def _cells(names: tuple[str, ...] | None, count: int) -> np.ndarray:
    return np.array([labels.escape(str(name)) for name in names or range(count)], object)


def _losses(mdp: MDP, copy: MDP) -> list[str]:
    def differ(field: str) -> bool:
        return labels.names(getattr(mdp, field) or ()) != labels.names(getattr(copy, field) or ())

    starts = np.flatnonzero(mdp.initial)
    start = "the start distribution"
    if len(starts) == 1:
        label = mdp.state_names[starts[0]] if mdp.state_names else int(starts[0])
        start = f"the start (load it with initial={label!r})"
    lost = {
        start: not np.array_equal(mdp.initial, copy.initial) or differ("state_names"),
        "the reward noise": mdp.reward_noise is not None,
        "the reward range": not np.allclose(mdp.reward_range, copy.reward_range),
        "the features": mdp.features is not None,
        "the observations": mdp.observations is not None,
        "the factors": not isinstance(mdp.dynamics, Sparse),
        "the order or spelling of the states": differ("state_names"),
        "the order or spelling of the actions": differ("action_names"),
        "actions that are never available": mdp.num_actions != copy.num_actions,
    }
    return [part for part, gone in lost.items() if gone]
