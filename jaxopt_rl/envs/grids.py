"""Grid worlds, with the rules of rlberry's, which published experiments use."""

import re

import numpy as np

from jaxopt_rl.engines.xla.meshes import on_any_mesh
from jaxopt_rl.envs.building import array_module, from_lists, number
from jaxopt_rl.mdp.model import MDP

FOUR_ROOMS = """
    S....#.....
    .....#.....
    ...........
    .....#.....
    .....#.....
    #.####.....
    .....###.##
    .....#.....
    .....#.....
    ...........
    .....#....G
"""
_MOVES = {"left": (0, -1), "right": (0, 1), "down": (1, 0), "up": (-1, 0)}


@on_any_mesh
def grid_world(layout: str = FOUR_ROOMS, *, slip: float = 0.1, horizon: int = 50) -> MDP:
    """A grid from a text map; four rooms by default.

    The actions are left, right, down and up. A move into a wall or the border stays put. These are
    rlberry's rules, which published experiments use.

    Args:
        layout: the map, whose rows end at white space or "/". "#" is a wall and "." is open. "S" is
            a start; several are equally likely. "G" pays 1 for each step taken from it, and does
            not absorb.
        slip: the chance that a move goes, evenly, to one of the other open neighbours.
        horizon: the number of steps in an episode.

    Returns:
        An MDP with a state for each open cell, named as in "r0c2".

    Example:
        >>> float(rl.solve(rl.envs.grid_world("S.#/..G", slip=0, horizon=5)).value)
        2.0
    """
    slip = number("slip", slip, 0, 1)
    cells = _read_map(layout)
    places = np.argwhere(cells != "#")
    kinds, staying = cells[cells != "#"], np.arange(len(places))
    numbers = np.full(cells.shape, -1)
    numbers[cells != "#"] = staying
    around = places[:, None] + np.array(list(_MOVES.values())) + 1
    neighbours = np.pad(numbers, 1, constant_values=-1)[around[..., 0], around[..., 1]]
    is_open, intended = neighbours >= 0, np.eye(4, dtype=bool)
    others = is_open[:, :, None] & is_open[:, None, :] & ~intended
    slips = slip * others / np.maximum(others.sum(-1, keepdims=True), 1)
    rest = 1 - slips.sum(-1, keepdims=True)
    return from_lists(
        np.where(is_open, neighbours, staying[:, None])[:, None],
        slips + intended[None] * array_module(slip).where(rest < 0, 0, rest),
        np.repeat((kinds == "G")[:, None], 4, axis=1).astype(float),
        possible=others | intended,
        horizon=horizon,
        initial=(kinds == "S") / np.sum(kinds == "S"),
        state_names=[f"r{row}c{column}" for row, column in places],
        action_names=list(_MOVES),
    )


def _read_map(layout: str) -> np.ndarray:
    if not isinstance(layout, str):
        raise ValueError(f"layout must be a text map such as 'S../.#./..G', not {layout!r}.")
    rows = re.findall(r"[^\s/]+", layout)
    for line, row in enumerate(rows, 1):
        if stray := re.search(r"[^#.SG]", row):
            raise ValueError(f"Row {line} of layout has '{stray[0]}'; a map holds only # . S G.")
        if len(row) != len(rows[0]):
            raise ValueError(
                f"Row {line} of layout has {len(row)} cells, but row 1 has {len(rows[0])}."
            )
    for letter, meaning in ("S", "start"), ("G", "goal"):
        if letter not in layout:
            raise ValueError(f"layout has no {meaning}: mark one with '{letter}'.")
    return np.array([list(row) for row in rows])
