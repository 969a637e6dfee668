"""The workloads, and the clock that the benchmarks share."""

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import jaxopt_rl as rl
from jaxopt_rl.engines.cache import versions
from jaxopt_rl.engines.kernel import cpu
from jaxopt_rl.sweeps.api import prepare, request_for
from jaxopt_rl.sweeps.cells import Cell

# Compilation is timed too, so nothing may come from an earlier process.
jax.config.update("jax_enable_compilation_cache", False)

FIGURES = Path(__file__).parent.parent / "docs" / "figures"
WORKLOADS: dict[str, Callable[[], Any]] = {
    "river_swim": lambda: rl.envs.river_swim(6, 20),
    "garnet": lambda: rl.envs.garnet(50, 4, 5, 20),
    "dense": lambda: rl.envs.garnet(50, 4, 50, 20),
    "linear": lambda: rl.envs.linear_mdp(20, 4, 8, 20),
}
LINEAR = "lsvi_ucb", "lsvi_phe", "eleanor"
TABULAR = [x for x in rl.agents.__all__ if x not in (*LINEAR, "optimistic", "neural_lsvi_ucb")]
# Every agent without a network, with its default options.
CASES = [
    *(("ucbvi", workload) for workload in ("river_swim", "garnet", "dense")),
    *((name, "river_swim") for name in TABULAR if name != "ucbvi"),
    *((name, "linear") for name in LINEAR),
]


def cell_of(agent: str, workload: str) -> Cell:
    players = {agent: getattr(rl.agents, agent)()}, {workload: WORKLOADS[workload]()}
    return prepare(request_for(*players, seeds=1, num_episodes=1, budget=10**6))[0].cells[0]


def use_cores(count: int) -> None:
    """Confine this process and its children. Call it before JAX starts. Linux only."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def timed(action: Callable[[], Any], clock: Callable[[], float] = time.process_time) -> float:
    start = clock()
    action()
    return clock() - start


def sweep_rate(
    agent: Any, mdp: Any, seeds: int, episodes: int, **options: Any
) -> Callable[[], float]:
    """A function that measures episodes per CPU-second through `rl.sweep`, once compiled."""

    def sweep(seeds: int, played: int) -> None:
        sizes = {"seeds": seeds, "num_episodes": played, "budget": episodes}
        rl.sweep({"a": agent}, {"e": mdp}, progress=False, device="cpu", **sizes, **options)

    sweep(1, 1)
    return lambda: seeds * episodes / timed(lambda: sweep(seeds, episodes))


def machine() -> dict[str, str]:
    return {"cpu": cpu.host().name, "python": platform.python_version(), "versions": versions()}
