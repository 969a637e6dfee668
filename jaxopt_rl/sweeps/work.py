"""The runs that this process computes: their records so far, and the tiles that are left."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_rl.engines.contract import Group, Leaves
from jaxopt_rl.runner.faults import CAUSES
from jaxopt_rl.sweeps.plans import Part, Plan
from jaxopt_rl.sweeps.programs import Program


@dataclasses.dataclass(eq=False)
class Tile:
    """Runs of one cell that advance together."""

    part: Part
    kind: int  # which shapes its MDPs have
    rows: np.ndarray  # along the seed axis of the curves
    done: int = 0  # episodes
    state: Callable[[], Leaves] | None = None  # fetches it

    @property
    def program(self) -> Program:
        return self.part.cell.programs[self.kind]

    def take(self, which: Any) -> "Tile":
        fetch = self.state
        state = fetch and (lambda: [leaf[which] for leaf in fetch()])
        return dataclasses.replace(self, rows=self.rows[which], state=state)

    def cut(self, width: int) -> Iterator["Tile"]:
        return (self.take(slice(start, start + width)) for start in range(0, len(self.rows), width))


class Work:
    """A run's records are final up to the `done` of its tile."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.job = plan, plan.job
        self.seeds = self.job.seeds[plan.positions]
        shape = len(self.job.envs), len(self.job.agents), len(self.seeds)
        self.curves = {
            name: np.full((*shape, len(self.job.episodes), *own), np.nan, jnp.result_type(float))
            for name, own in self.job.variables.items()
        }
        self.done = np.full(shape, -1, np.int32)  # episodes of each run; -1 for another shard's
        for part in plan.parts:
            self.done[part.cell.index][np.searchsorted(plan.positions, part.positions)] = 0
        self.tiles: list[Tile] = []  # those with episodes left to play
        self.faults: dict[Part, dict[str, Any]] = {}  # of the first broken run in each cell

    def curve(self, tile: Tile, name: str) -> np.ndarray:
        """A view of the cell's records [rows, episodes, ...] in the tile's own shape."""
        own = tuple(map(slice, tile.program.variables[name]))
        return self.curves[name][tile.part.cell.index][:, :, *own]

    def split(self, part: Part, rows: np.ndarray) -> Iterator[Tile]:
        """A tile for each kind of MDP among these runs."""
        models = part.cell.models
        kinds = models.kinds[self.plan.positions[rows]] if models.per_seed else 0 * rows
        return (Tile(part, kind, rows[kinds == kind]) for kind in np.unique(kinds).tolist())

    def adopt(self, tile: Tile) -> None:
        self.done[tile.part.cell.index][tile.rows] = tile.done
        if tile.done < self.job.num_episodes:
            self.tiles.append(tile)

    def tile_the_rest(self) -> None:
        for part in self.plan.parts:
            self.tiles += self.split(part, np.flatnonzero(self.done[part.cell.index] == 0))

    def group(self, tile: Tile) -> Group:
        models = tile.part.cell.models
        mdps = [models.mdps[i] for i in self.plan.positions[tile.rows]] if models.per_seed else []
        own = tile.program.own(self.seeds[tile.rows], mdps)
        return Group(tile.part.cell.shared, own, tile.state() if tile.state else None)

    def record(self, tile: Tile, records: Leaves, columns: slice) -> None:
        """The records may end with one that is not kept."""
        *curves, faults = records
        for name, values in zip(tile.program.variables, curves, strict=True):
            self.curve(tile, name)[tile.rows, columns] = values[:, : columns.stop - columns.start]
        for run, step in np.argwhere(faults[..., 1])[:1]:
            (episode, cause), (env, agent) = faults[run, step].tolist(), tile.part.cell.labels
            where = {"seed": int(self.seeds[tile.rows[run]]), "episode": episode}
            self.note(
                tile.part, {"env": str(env), "agent": str(agent), **where, "cause": CAUSES[cause]}
            )

    def note(self, part: Part, fault: dict[str, Any] | None) -> None:
        known = filter(None, (self.faults.get(part), fault))
        if fault:
            self.faults[part] = min(known, key=lambda x: x["seed"])
