"""Cells: each agent in each environment. One is the unit of storage, and of any change."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.core.digests import digest
from jaxopt_rl.engines.contract import Leaves
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.solutions import evaluate, solve
from jaxopt_rl.runner.episodes import agent_for, check_agent, check_mdp, warn_of_caveats
from jaxopt_rl.runner.schedule import check_length
from jaxopt_rl.storage.manifests import Described, Entry, Labels, Manifest
from jaxopt_rl.sweeps.programs import RunOptions, RunProgram, program_for, structure
from jaxopt_rl.sweeps.request import Environment, Request, check_room
from jaxopt_rl.sweeps.settings import by_value, describe_agent, describe_env


class HostMDP:
    """One MDP, with what a sweep needs of it more than once."""

    def __init__(self, mdp: MDP) -> None:
        self.mdp = mdp
        # Copied to the host, so that the tables survive a failure of the device.
        self.tables: Leaves = [np.asarray(x) for x in jax.tree.leaves(mdp)]
        self.kind = structure(mdp)
        self.spec = functools.cache(lambda budget: jax.eval_shape(lambda: mdp.spec(budget)))

    @functools.cached_property
    def digest(self) -> str:
        if self.mdp.is_continuing:  # without the last table, the derived bias gaps
            return digest(["continuing", self.mdp.reward_noise, *self.tables[:-1]])
        return digest([self.mdp.horizon, self.mdp.reward_noise, *self.tables])

    @functools.cached_property
    def names(self) -> str:
        """The tables' names. Without these, features could pass for observations."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self.mdp)]
        return "".join(map(jax.tree_util.keystr, paths))

    @functools.cached_property
    def values(self) -> tuple[float, float]:
        """The optimal value, and that of uniform play over the available actions."""
        mdp = self.mdp
        available = np.broadcast_to(mdp.available, (mdp.horizon, mdp.num_states, mdp.num_actions))
        uniform = available / available.sum(-1, keepdims=True)
        with jax.enable_x64(mdp.is_continuing or jax.enable_x64.value):  # like the bias gaps
            return float(solve(mdp).value), float(evaluate(mdp, uniform).value)


class HostMDPs:
    """An environment's MDP, or its MDP for each seed, which is built when it is first needed."""

    def __init__(self, label: str, env: Environment, seeds: np.ndarray) -> None:
        self._label, self._env, self.per_seed = label, env, callable(env)
        self._built: dict[int, HostMDP] = {}
        self.seeds = seeds  # of the request
        first = self[seeds[0]]
        if self.per_seed:  # each table also costs about 1 KiB as a Python object
            check_room(len(seeds) * sum(table.nbytes + 1024 for table in first.tables))
        self.described = describe_env(label, first.mdp, self.per_seed)

    def __getitem__(self, seed: int) -> HostMDP:
        seed = int(seed) if self.per_seed else 0
        if seed not in self._built:
            with blaming(f"'{self._label}'"):
                mdp = check_mdp(self._env(seed) if callable(self._env) else self._env)
            if mdp.rewards.dtype != jnp.result_type(float):
                advice = "Build it under the sweep's x64 setting."
                warnings.warn(
                    f"'{self._label}' was built in {mdp.rewards.dtype}. {advice}", stacklevel=2
                )
            self._check_setting(seed, mdp)
            self._built[seed] = HostMDP(mdp)
        return self._built[seed]

    def _check_setting(self, seed: int, mdp: MDP) -> None:
        """Seeds are averaged, so their regrets must mean the same."""
        if self._built:
            first_seed, first = next(iter(self._built.items()))
            if _setting_of(mdp) != _setting_of(first.mdp):
                raise ValueError(
                    f"'{self._label}' is {_setting_of(first.mdp)} for seed {first_seed} but "
                    f"{_setting_of(mdp)} for seed {seed}. Make them two environments."
                )

    def of(self, seeds: np.ndarray) -> list[HostMDP]:
        """One for each seed, or one for all."""
        return [self[seed] for seed in (seeds.tolist() if self.per_seed else [0])]

    def kinds(self, seeds: np.ndarray) -> list[np.ndarray]:
        """The seeds' positions, by the shapes of their MDPs. Only equal shapes share a tile, since
        padding would make a seed's rounding depend on its neighbours."""
        if not self.per_seed:
            return [np.arange(len(seeds))] if len(seeds) else []
        places: dict[Any, list[int]] = {}
        for place, model in enumerate(self.of(seeds)):
            places.setdefault(model.kind, []).append(place)
        return [np.array(x) for x in places.values()]


def _setting_of(mdp: MDP) -> str:
    if mdp.is_continuing:
        return "continuing"
    return "episodic with no constraint" if mdp.limit is None else "constrained"


@dataclasses.dataclass(eq=False)
class Cell:
    labels: Labels  # as the folder spells them
    agent: Agent
    described: Described  # the agent's settings
    models: HostMDPs
    options: RunOptions
    find_program: Callable[[Agent, HostMDP, RunOptions], RunProgram]
    stored: Entry | None
    changes: list[str] = dataclasses.field(default_factory=list)  # since the cell was stored
    needs_replay: bool = False  # whether only a replay can tell if the code has changed
    unedited: bool = False  # whether the source files show that the code has not changed

    def __str__(self) -> str:
        return f"'{self.labels[1]}' on '{self.labels[0]}'"

    @property
    def kept(self) -> Entry | None:
        """The cell's entry in the folder, unless the cell has changed since."""
        return None if self.changes else self.stored

    def program(self, seed: int) -> RunProgram:
        with blaming(self):
            program = self.find_program(self.agent, self.models[seed], self.options)
            program.outline  # noqa: B018  # traced here, where an error can be blamed
        return program

    def programs(self, seeds: np.ndarray) -> list[RunProgram]:
        return [self.program(seeds[places[0]]) for places in self.models.kinds(seeds)]

    @functools.cached_property
    def shared(self) -> Leaves:
        """The arguments that all runs of the cell have in common."""
        leaves = jax.tree.leaves(self.agent)
        fields = [np.asarray(x) if isinstance(x, jax.Array) else x for x in leaves]
        return fields if self.models.per_seed else [*fields, *self.models[0].tables]

    def pooled(self, seeds: np.ndarray) -> str:
        if self.models[seeds[0]].mdp.is_continuing:  # there are no stages to pool
            return ""
        firsts = (self.models[seeds[places[0]]] for places in self.models.kinds(seeds))
        with blaming(self):
            answers = {self.agent.pools_stages(model.spec(self.options.budget)) for model in firsts}
        return "" if len(answers) > 1 or None in answers else str(bool(answers.pop())).lower()


def trace(request: Request, stored: Manifest | None) -> list[Cell]:
    """Every cell of the request. A program is traced when it is first needed."""
    programs: dict[Any, RunProgram] = {}

    def find_program(agent: Agent, model: HostMDP, options: RunOptions) -> RunProgram:
        if (key := (structure(agent), model.kind, options.per_seed)) not in programs:
            programs[key] = program_for(agent, model.mdp, options)
        return programs[key]

    cells, entries = [], stored.entries if stored else {}
    stored_envs, stored_agents = (stored.envs, stored.agents) if stored else ({}, {})
    names = _stored_labels(request.agents, stored_agents)
    described: dict[str, Described] = {}
    for label, env in _stored_labels(request.envs, stored_envs).items():
        models = HostMDPs(label, request.envs[label], request.seeds)
        _keep_spelling(models.described, stored_envs.get(env))
        mdps = [model.mdp for model in models.of(request.seeds)]
        functions = request.measure, request.final, request.tally
        options = RunOptions(request.budget, request.diagnostics, *functions, models.per_seed)
        for asked, name in names.items():
            with blaming(f"'{name}' on '{env}'"):
                agent = check_agent(request.agents[asked])
                check_length(request.num_episodes, request.budget, max(x.horizon for x in mdps))
                agent_for(agent, mdps[0])  # a refusal comes before any caveat
                warn_of_caveats(agent, next(filter(agent.caveats, mdps), mdps[0]))
            if name not in described:
                described[name] = describe_agent(asked, agent)
                _keep_spelling(described[name], stored_agents.get(name))
            labels, entry = (env, name), entries.get((env, name))
            cells.append(Cell(labels, agent, described[name], models, options, find_program, entry))
    return cells


def _stored_labels(asked: Collection[str], stored: Collection[str]) -> dict[str, str]:
    """Each label as the folder has it, which may differ only in how a number is written."""
    others = {by_value(x): x for x in sorted(set(stored) - set(map(str, asked)))}
    return {x: str(x) if str(x) in stored else others.pop(by_value(x), str(x)) for x in asked}


def _keep_spelling(described: Described, stored: Described | None) -> None:
    """Equal numbers stay as they were first written."""
    if stored and stored.settings == described.settings:
        described.settings = stored.settings


def time_units(cells: Iterable[Cell]) -> str:
    """What the cells' runs count: "episodes", "steps" or "episodes and steps"."""
    return " and ".join(sorted({f"{cell.models.described.time_unit}s" for cell in cells}))


@contextlib.contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Name `culprit` in any exception, without changing the exception's type."""
    try:
        yield
    except Exception as error:
        if error.args == (str(error),):
            error.args = (f"{culprit}: {error}",)
        else:
            error.add_note(f"It was raised for {culprit}.")
        raise
