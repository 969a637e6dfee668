"""The workloads, and the clock that the benchmarks share."""

import inspect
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
    "linear64": lambda: rl.envs.linear_mdp(20, 4, 64, 20),
}


def open_grid(rows: int, columns: int, slip: float, horizon: int) -> Any:
    """From one corner to the opposite one."""
    cells = "S" + "." * (rows * columns - 2) + "G"
    layout = "/".join(cells[start : start + columns] for start in range(0, len(cells), columns))
    return rl.envs.grid_world(layout, slip=slip, horizon=horizon)


# The sizes of recent papers: each MDP, and whether agents pool its stages.
PAPERS: dict[str, tuple[Callable[[], Any], bool]] = {
    "menard": (lambda: open_grid(5, 10, 0.15, 100), False),
    "tiapkin": (lambda: open_grid(10, 10, 0.2, 50), False),
    "tiapkin_pooled": (lambda: open_grid(10, 10, 0.2, 50), True),
    "river30": (lambda: rl.envs.river_swim(30, 120), True),
    "deep30": (lambda: rl.envs.deep_sea(30), True),
}
LINEAR = "lsvi_ucb", "lsvi_phe", "eleanor"
_APART = "optimistic", "neural_lsvi_ucb", "opt_cmdp", "dope", "ucrl_vtr"
TABULAR = [x for x in rl.agents.__all__ if x not in (*LINEAR, *_APART)]
# Every agent without a network, with its default options.
CASES = [
    *(("ucbvi", workload) for workload in ("river_swim", "garnet", "dense")),
    *((name, "river_swim") for name in TABULAR if name != "ucbvi"),
    *((name, "linear") for name in LINEAR),
]


class Floor(rl.Agent, trusted=True):
    """Each run plays a fixed policy of its own. All that is left is to play and to evaluate it."""

    def init(self, key: Any, spec: rl.Spec) -> Any:
        shape = spec.horizon, spec.num_states
        return jax.random.randint(key, shape, 0, spec.num_actions), 0

    def plan(self, key: Any, state: Any, spec: rl.Spec, episode: Any) -> rl.Plan:
        return rl.Plan(state[0] + state[1])

    def update(self, key: Any, state: Any, spec: rl.Spec, episode: Any, trajectory: Any) -> Any:
        # The shift stays 0, but no compiler can know that and evaluate the policy once. Changing
        # the table itself would have it copied twice in every episode, which is no floor.
        return state[0], trajectory.actions[0] // spec.num_actions


def players_of(agent: str, workload: str) -> tuple[Any, Any]:
    """An agent with its defaults, but for the workload's pooling; and the MDP."""
    make = Floor if agent == "floor" else getattr(rl.agents, agent)
    if workload in WORKLOADS:
        return make(), WORKLOADS[workload]()
    build, pooled = PAPERS[workload]
    return make(
        **{"pooled": pooled} if "pooled" in inspect.signature(make).parameters else {}
    ), build()


def cell_of(agent: str, workload: str) -> Cell:
    return cell_for(*players_of(agent, workload))


def cell_for(agent: Any, mdp: Any, budget: int = 10**6) -> Cell:
    players = {"label": agent}, {"label": mdp}
    return prepare(request_for(*players, seeds=1, num_episodes=1, budget=budget))[0].cells[0]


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


def steady_rate(agent: Any, mdp: Any, seconds: float = 1.0, seeds: int = 16) -> Callable[[], float]:
    """As `sweep_rate`, with as many episodes as take that long, less what a sweep of one takes."""

    def sweep(episodes: int) -> float:
        sizes = {"seeds": seeds, "num_episodes": episodes, "budget": 10**6, "records": 1}
        return timed(
            lambda: rl.sweep({"a": agent}, {"e": mdp}, progress=False, device="cpu", **sizes)
        )

    sweep(1)
    episodes = 4
    while (taken := sweep(episodes)) < seconds / 4:
        episodes *= 4
    episodes = max(int(episodes * seconds / taken), 4)
    return lambda: seeds * (episodes - 1) / (sweep(episodes) - sweep(1))


def machine() -> dict[str, str]:
    return {"cpu": cpu.host().name, "python": platform.python_version(), "versions": versions()}
