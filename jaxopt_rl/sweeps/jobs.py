"""A sweep as it was asked for, checked and traced before any of it runs."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.core import checks
from jaxopt_rl.engines.contract import Leaves
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.episodes import check_agent, check_mdp, warn_of_caveats
from jaxopt_rl.runner.records import Measure, check_measure
from jaxopt_rl.runner.schedule import Records, check_length, schedule
from jaxopt_rl.storage import digests
from jaxopt_rl.sweeps import hardware
from jaxopt_rl.sweeps.programs import Options, Program, program_for, structure

MAX_SEED = 2**31 - 1
PER_SEED = 64  # bytes of indices and bookkeeping
FEWER_RESULTS = (
    "Most is for the results: lower seeds or records, measure less, or split the sweep in shards."
)
Environment = MDP | Callable[[int], MDP]


@dataclasses.dataclass
class Models:
    """An environment's MDP, or its MDP for each seed."""

    mdps: list[MDP]
    per_seed: bool

    @functools.cached_property
    def digests(self) -> list[str]:
        return [digests.of_mdp(mdp) for mdp in self.mdps]

    def digest(self, positions: Iterable[int]) -> str:
        """Of the MDPs of the seeds at these positions."""
        return digests.digest(
            [self.digests[i] for i in positions] if self.per_seed else self.digests
        )

    @functools.cached_property
    def kinds(self) -> np.ndarray:
        """For each MDP, the first with its shapes. Only equal shapes share a tile: padding one MDP
        to another's would make a seed's rounding depend on its neighbours."""
        first: dict[Any, int] = {}
        return np.array([first.setdefault(structure(mdp), i) for i, mdp in enumerate(self.mdps)])


@dataclasses.dataclass(eq=False)
class Cell:
    """One agent in one environment."""

    index: tuple[int, int]
    labels: tuple[str, str]  # of the environment and the agent
    models: Models
    agent: Agent
    programs: dict[int, Program]  # for each of `models.kinds`
    shared: Leaves  # among its runs

    def __str__(self) -> str:
        return f"'{self.labels[1]}' on '{self.labels[0]}'"


@dataclasses.dataclass
class Job:
    envs: dict[str, Models]
    agents: dict[str, Agent]
    cells: list[Cell]
    seeds: np.ndarray
    budget: int
    timetable: np.ndarray  # the episodes that a run to the full budget records
    episodes: np.ndarray  # those that this one records
    diagnostics: bool
    shard: tuple[int, int]
    engine: str
    device: str
    tile_size: int | None

    @property
    def num_episodes(self) -> int:
        return int(self.episodes[-1])

    @functools.cached_property
    def variables(self) -> dict[str, tuple[int, ...]]:
        """The shape of each record: of a measure, the largest in any cell."""
        shapes: dict[str, tuple[int, ...]] = {}
        for program in dict.fromkeys(x for cell in self.cells for x in cell.programs.values()):
            for name, shape in program.variables.items():
                if len(shapes.setdefault(name, shape)) != len(shape):
                    raise ValueError(f"The measure '{name}' must have as many axes in every cell.")
                shapes[name] = tuple(map(max, shapes[name], shape))
        return shapes


def prepare(
    agents: Mapping[str, Agent],
    envs: Mapping[str, Environment],
    *,
    seeds: int | Iterable[int],
    num_episodes: int,
    records: Records = 200,
    spacing: str = "linear",
    budget: int | None = None,
    measure: Measure | None = None,
    diagnostics: bool = False,
    tile_size: int | None = None,
    shard: tuple[int, int] | None = None,
    engine: str = "auto",
    device: str = "auto",
) -> Job:
    """Check everything, and trace each program, without compiling or writing anything."""
    if jax.config.values["jax_disable_jit"]:
        raise ValueError(
            "A sweep is always compiled, so it cannot run under jax.disable_jit(). To debug an "
            "agent, use rl.run or rl.learner."
        )
    agents, envs, shard = _labelled("agents", agents), _labelled("envs", envs), _own_shard(shard)
    num_episodes, budget = check_length(num_episodes, budget, 1)
    log = checks.choice("spacing", spacing, ("linear", "log")) == "log"
    timetable = schedule(records, budget, budget, log)
    episodes = np.union1d(timetable[timetable < num_episodes], [num_episodes]).astype(np.int32)
    diagnostics, measure = checks.flag("diagnostics", diagnostics), check_measure(measure)
    choices = (
        checks.choice("engine", engine, ("auto", "kernel", "xla")),
        checks.choice("device", device, ("auto", "cpu", "gpu")),
        None if tile_size is None else checks.integer("tile_size", tile_size),
    )
    seeds = _seeds(seeds, len(agents) * len(envs) * len(episodes) / shard[1])
    models = {label: _models(label, env, seeds) for label, env in envs.items()}
    known: dict[Any, Program] = {}

    def program(agent: Agent, mdp: MDP, per_seed: bool) -> Program:
        check_length(num_episodes, budget, mdp.horizon)
        if (key := (structure((agent, mdp)), per_seed)) not in known:
            known[key] = program_for(agent, mdp, Options(budget, diagnostics, measure, per_seed))
        return known[key]

    def cell(index: tuple[int, int], labels: tuple[str, str]) -> Cell:
        source, agent = models[labels[0]], agents[labels[1]]
        made = Cell(index, labels, source, agent, {}, [])
        try:
            for kind in np.unique(source.kinds).tolist():
                made.programs[kind] = program(
                    check_agent(agent), source.mdps[kind], source.per_seed
                )
        except ValueError as error:
            raise ValueError(f"{made}: {error}") from error
        made.shared += made.programs[0].shared(agent, source.mdps[0])
        warn_of_caveats(agent, next(filter(agent.caveats, source.mdps), source.mdps[0]))
        return made

    cells = [cell((i, j), (e, a)) for i, e in enumerate(envs) for j, a in enumerate(agents)]
    times = budget, timetable, episodes
    return Job(models, agents, cells, seeds, *times, diagnostics, shard, *choices)


def _own_shard(shard: tuple[int, int] | None) -> tuple[int, int]:
    if shard is None:
        return jax.process_index(), jax.process_count()
    if jax.process_count() > 1:
        raise ValueError(
            "Under jax.distributed each process has its shard already: leave shard out."
        )
    if np.shape(shard) != (2,):
        raise ValueError(f"shard must be (index, count), not {shard!r}.")
    count = checks.integer("The number of shards", shard[1], 1, 10**5)
    return checks.integer("The shard's index, counted from 0,", shard[0], 0, count - 1), count


def _labelled(name: str, entries: Any) -> dict[str, Any]:
    if not (isinstance(entries, Mapping) and entries and all(isinstance(x, str) for x in entries)):
        example = "{'ucbvi': rl.agents.ucbvi()}" if name == "agents" else "{'river': mdp}"
        raise ValueError(f"{name} must be a dict with at least one label, such as {example}.")
    return dict(entries)


def _seeds(seeds: Any, records_per_seed: float) -> np.ndarray:
    if not isinstance(seeds, Iterable) or getattr(seeds, "ndim", 1) == 0:
        seeds = range(checks.integer("seeds", seeds, 1, MAX_SEED))
    seeds = seeds if hasattr(seeds, "__len__") else list(seeds)
    _check_room(len(seeds) * (4 * records_per_seed + PER_SEED))
    array = (
        np.arange(seeds.start, seeds.stop, seeds.step)
        if isinstance(seeds, range)
        else np.asarray(seeds)
    )
    if array.ndim != 1 or array.dtype.kind not in "iu" or not len(array):
        raise ValueError("seeds must be a count, or a sequence of at least one whole number.")
    for extreme in array.min(), array.max():
        checks.integer("A seed", int(extreme), 0, MAX_SEED)
    values, counts = np.unique(array, return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"seeds lists {values[counts.argmax()]} more than once.")
    return array.astype(np.int32)


def _models(label: str, env: Environment, seeds: np.ndarray) -> Models:
    def checked(mdp: Any) -> MDP:
        try:
            stored = check_mdp(mdp).rewards.dtype
        except ValueError as error:
            raise ValueError(f"'{label}': {error}") from None
        if stored != jnp.result_type(float):
            message = f"'{label}' was built in {stored}. Build it under the sweep's x64 setting."
            warnings.warn(message, stacklevel=2)
        return mdp

    if not callable(env):
        return Models([checked(env)], False)
    first = checked(env(int(seeds[0])))
    # Each of an MDP's tables is an object of its own.
    size = sum(table.nbytes + 1024 for table in jax.tree.leaves(first))
    _check_room(len(seeds) * size)
    return Models([first, *(checked(env(seed)) for seed in seeds[1:].tolist())], True)


def _check_room(size: float) -> None:
    hardware.check_memory(size, hardware.host_memory(), "machine", FEWER_RESULTS)
