"""Cells: each agent in each environment. One is the unit of storage, and of any change."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable

import jax
import numpy as np

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.core.checks import blaming
from jaxopt_rl.engines.contract import Leaves
from jaxopt_rl.labels.spelling import by_value
from jaxopt_rl.runner.admission import admit, check_agent
from jaxopt_rl.runner.flat import RunOptions
from jaxopt_rl.runner.schedule import check_length
from jaxopt_rl.storage.manifests import Labels, Manifest
from jaxopt_rl.storage.results import Runs
from jaxopt_rl.sweeps.environments import Environment, Kind
from jaxopt_rl.sweeps.programs import RunProgram, program_for, structure
from jaxopt_rl.sweeps.request import Request


@dataclasses.dataclass(eq=False)
class Cell:
    """An agent in an environment. The fields with defaults say what a folder holds of it."""

    labels: Labels  # as the folder spells them
    asked: str  # the agent's label in the request
    agent: Agent
    env: Environment
    options: RunOptions
    find_program: Callable[[Agent, Kind, RunOptions], RunProgram]
    changes: list[str] = dataclasses.field(default_factory=list)  # since the cell was stored
    owed: list[int] = dataclasses.field(default_factory=list)  # the seeds of runs that it replaces
    stored: list[Runs] = dataclasses.field(default_factory=list)  # complete, or able to go on

    def __str__(self) -> str:
        return f"'{self.labels[1]}' on '{self.labels[0]}'"

    def program(self, seed: int) -> RunProgram:
        return self.programs(np.array([seed]))[0]

    def programs(self, seeds: np.ndarray) -> list[RunProgram]:
        return [self.traced(kind, self.options) for kind in self.env.kinds(seeds)]

    def traced(self, kind: Kind, options: RunOptions) -> RunProgram:
        with blaming(self):
            return self.find_program(self.agent, kind, options)

    @functools.cached_property
    def shared(self) -> Leaves:
        """The arguments that all runs of the cell have in common."""
        leaves = jax.tree.leaves(self.agent)
        return [
            *(np.asarray(x) if isinstance(x, jax.Array) else x for x in leaves),
            *self.env.shared,
        ]

    def pooled(self, kinds: Iterable[Kind]) -> str:
        if self.env.time_unit == "step":  # there are no stages to pool
            return ""
        with blaming(self):
            answers = {self.agent.pools_stages(kind.spec(self.options.budget)) for kind in kinds}
        return "" if len(answers) > 1 or None in answers else str(bool(answers.pop())).lower()


def cells_of(request: Request, stored: Manifest | None) -> list[Cell]:
    """Every cell of the request. A program is traced when it is first needed."""
    programs: dict[object, RunProgram] = {}

    def find_program(agent: Agent, kind: Kind, options: RunOptions) -> RunProgram:
        # A user's function may not be hashable, and a call has only one of each.
        key = structure(agent), kind.name, *map(bool, vars(options).values())
        if key not in programs:
            programs[key] = program_for(agent, kind.model, options)
        return programs[key]

    cells, names = [], _stored_labels(request.agents, stored.agents if stored else {})
    for label, env_name in _stored_labels(request.envs, stored.envs if stored else {}).items():
        env = Environment(label, request.envs[label], request.seeds)
        functions = request.measure, request.final, request.tally
        options = RunOptions(request.budget, request.diagnostics, *functions, env.per_seed)
        models = list(env.models(request.seeds))
        for asked, name in names.items():
            cell = Cell((env_name, name), asked, request.agents[asked], env, options, find_program)
            with blaming(cell):
                check_length(request.num_episodes, request.budget, max(x.horizon for x in models))
                admit(check_agent(cell.agent), models, request.budget)
            cells.append(cell)
    return cells


def _stored_labels(asked: Collection[str], stored: Collection[str]) -> dict[str, str]:
    """Each label as the folder has it, which may differ only in how a number is written."""
    others = {by_value(x): x for x in sorted(set(stored) - set(map(str, asked)))}
    return {x: str(x) if str(x) in stored else others.pop(by_value(x), str(x)) for x in asked}
