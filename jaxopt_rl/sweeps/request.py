"""A sweep as it was asked for, by Python, by flags or by an experiment file."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxopt_rl import forks
from jaxopt_rl.agents.base import Agent
from jaxopt_rl.core import checks
from jaxopt_rl.engines import hardware
from jaxopt_rl.labels.grids import distinct
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.records import Measure, Tally, check_measure
from jaxopt_rl.runner.schedule import check_length, schedule
from jaxopt_rl.simulators.base import Simulator
from jaxopt_rl.storage.manifests import Entry, recorded

MAX_SEED = 2**31 - 1
PER_SEED = 64  # bytes of indices and bookkeeping
FEWER_RESULTS = (
    "Most is for the results: lower seeds or records, measure less, or split the sweep in shards."
)
Models = MDP | Simulator | Callable[[int], MDP | Simulator]


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `sweep`. They have these types once `check` has seen them."""

    agents: dict[str, Agent]
    envs: dict[str, Models]
    seeds: np.ndarray
    num_episodes: int
    records: np.ndarray  # the episodes that a run to the full budget records
    spacing: str
    budget: int
    measure: Measure | None
    final: Measure | None
    tally: Tally | None
    diagnostics: bool
    engine: str
    device: str
    tile_size: int | None
    out: Path | None
    refresh: bool
    overwrite: bool
    shard: tuple[int, int]
    checkpoint_seconds: float
    progress: bool | None

    @functools.cached_property
    def episodes(self) -> np.ndarray:
        """The episodes that this call records."""
        return recorded(self.records, self.num_episodes)

    def other_engine(self, stored: Entry) -> str:
        """How the request names another engine, or tile size, than stored runs have, if it does."""
        if self.engine not in ("auto", stored.engine):
            return f"engine was {stored.engine} and is now {self.engine}"
        if stored.tile_size and self.tile_size not in (None, stored.tile_size):
            return f"tile_size was {stored.tile_size} and is now {self.tile_size}"
        return ""


def check(given: Request) -> Request:
    if jax.config.values["jax_disable_jit"]:
        raise ValueError(
            "A sweep is always compiled, so it cannot run under jax.disable_jit(). To debug an "
            "agent, use rl.run or rl.learner."
        )
    forks.check()
    num_episodes, budget = check_length(given.num_episodes, given.budget, 1)
    log = checks.choice("spacing", given.spacing, ("linear", "log")) == "log"
    request = dataclasses.replace(
        given,
        agents=_labelled("agents", given.agents),
        envs=_labelled("envs", given.envs),
        num_episodes=num_episodes,
        records=schedule(given.records, budget, budget, log),
        budget=budget,
        measure=check_measure(given.measure),
        final=check_measure(given.final, "final"),
        tally=check_measure(given.tally, "tally"),
        engine=checks.choice("engine", given.engine, ("auto", "kernel", "xla")),
        device=checks.choice("device", given.device, ("auto", "cpu", "gpu")),
        tile_size=None if given.tile_size is None else checks.integer("tile_size", given.tile_size),
        out=None if given.out is None else Path(given.out).expanduser(),
        shard=_shard_of_this_process(given.shard),
        checkpoint_seconds=checks.number("checkpoint_seconds", given.checkpoint_seconds, 0),
        diagnostics=checks.flag("diagnostics", given.diagnostics),
        refresh=checks.flag("refresh", given.refresh),
        overwrite=checks.flag("overwrite", given.overwrite),
    )
    if request.refresh and request.overwrite:
        raise ValueError("refresh keeps the cells that are the same, and overwrite none: pick one.")
    if jax.process_count() > 1 and request.out is None:
        raise ValueError("Under jax.distributed a sweep needs out, a folder that all can reach.")
    records = len(request.agents) * len(request.envs) * len(request.episodes) / request.shard[1]
    return dataclasses.replace(request, seeds=_seeds(given.seeds, records))


def _shard_of_this_process(shard: tuple[int, int] | None) -> tuple[int, int]:
    if shard is None:
        return jax.process_index(), jax.process_count()
    if jax.process_count() > 1:
        raise ValueError("Under jax.distributed each process has its shard: leave shard out.")
    if np.shape(shard) != (2,):
        raise ValueError(f"shard must be (index, count), not {shard!r}.")
    count = checks.integer("The number of shards", shard[1], 1, 10**5)
    return checks.integer("The shard's index, counted from 0,", shard[0], 0, count - 1), count


def _labelled(name: str, entries: Any) -> dict[str, Any]:
    if not (isinstance(entries, Mapping) and entries and all(isinstance(x, str) for x in entries)):
        example = "{'ucbvi': rl.agents.ucbvi()}" if name == "agents" else "{'river': mdp}"
        raise ValueError(f"{name} must be a dict with at least one label, such as {example}.")
    return dict(zip(distinct(list(entries)), entries.values(), strict=True))


def _seeds(seeds: Any, records_per_seed: float) -> np.ndarray:
    if not isinstance(seeds, Iterable) or getattr(seeds, "ndim", 1) == 0:
        seeds = range(checks.integer("seeds", seeds, 1, MAX_SEED))
    seeds = seeds if hasattr(seeds, "__len__") else list(seeds)
    check_room(len(seeds) * (4 * records_per_seed + PER_SEED))
    if isinstance(seeds, range):  # which NumPy would read number by number
        seeds = np.arange(seeds.start, seeds.stop, seeds.step)
    array = np.asarray(seeds)
    if array.ndim != 1 or array.dtype.kind not in "iu" or not len(array):
        raise ValueError("seeds must be a count, or a sequence of at least one whole number.")
    for extreme in array.min(), array.max():
        checks.integer("A seed", int(extreme), 0, MAX_SEED)
    values, counts = np.unique(array, return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"seeds lists {values[counts.argmax()]} more than once.")
    return array.astype(np.int32)


def check_room(size: float) -> None:
    hardware.check_memory(size, hardware.host_memory(), "machine", FEWER_RESULTS)
