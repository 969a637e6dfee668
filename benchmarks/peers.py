"""Speed on one core beside rlberry, a textbook loop and each other.

    python -m benchmarks.peers --rlberry PYTHON [small] [papers] [growth] [rooms] [--only WORD]

Rates are episodes per CPU-second through `rl.sweep`, without compilation. A ratio is the median
over three rounds, in each of which both sides are timed.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

import jaxopt_rl as rl
from benchmarks.common import (
    PAPERS,
    WORKLOADS,
    machine,
    players_of,
    steady_rate,
    sweep_rate,
    timed,
    use_cores,
)
from benchmarks.textbook import textbook_rate

SETS = ("ucrl2", "ucrl2b", "chi2_ucrl", "kl_ucrl", "forward_kl_ucrl")
SIZES = {
    "river_swim": (1024, 2000),
    "garnet": (128, 1000),
    "dense": (64, 500),
    "linear": (512, 200),
}
# (workload, ours, the other side)
ROWS = [
    ("river_swim", "ucbvi", "rlberry ucbvi"),
    ("garnet", "ucbvi", "rlberry ucbvi"),
    ("dense", "ucbvi", "rlberry ucbvi"),
    ("river_swim", "psrl", "rlberry psrl"),
    ("linear", "lsvi_ucb", "rlberry lsvi_ucb"),
    ("river_swim", "ucbvi", "textbook"),
    ("river_swim", "ucbvi", "jit(vmap(run))"),
    *((env, f"{x} bound", "ucbvi") for env in ("river_swim", "garnet") for x in SETS),
    ("linear", "lsvi_ucb 20000", "lsvi_ucb 2000"),
]
IN_RLBERRY = "ucbvi", "greedy_ucbvi", "ucb_q", "rlsvi", "psrl"
# What each agent's cost is held against.
COSTS = {
    "ucb_q": "floor",
    "ucbmq": "floor",
    "randql": "floor",
    "opsrl": "psrl",
    "kl_ucrl": "ucbvi",
    "rf_ucrl": "ucbvi",
    "rf_express": "ucbvi",
    "offline": "ucbvi",
    "bpi_ucrl": "kl_ucrl",
}
GROWING = "ucbvi", "ucrl2", "ucrl2b", "chi2_ucrl", "kl_ucrl", "psrl"
Worker = subprocess.Popen[str]


def start_rlberry(python: str) -> Worker:
    command = [python, Path(__file__).with_name("rlberry_worker.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def rlberry_rates(python: str, mdp: Any, pooled: bool, names: Iterable[str]) -> dict[str, float]:
    """Episodes per CPU-second, each the median of three rounds."""
    with start_rlberry(python) as worker:
        rounds = interleaved({x: rlberry_rate(worker, x, mdp, pooled) for x in names}, 3)
    return {name: statistics.median(x[name] for x in rounds) for name in rounds[0]}


def rlberry_rate(worker: Worker, agent: str, mdp: Any, pooled: bool = True) -> Callable[[], float]:
    transitions, rewards = mdp.to_arrays()
    request = {
        "agent": agent,
        "episodes": 200 if agent == "lsvi_ucb" else None,  # its cost grows with them
        "pooled": pooled,
        "horizon": mdp.horizon,
        "transitions": transitions.tolist(),
        "rewards": mdp.to_unit(rewards).clip(0, 1).tolist(),
        "features": None if mdp.features is None else mdp.features.tolist(),
    }
    return lambda: asked(worker, request)


def asked(worker: Worker, request: dict[str, Any]) -> float:
    print(json.dumps(request), file=worker.stdin, flush=True)
    return float(next(line for line in worker.stdout if line.startswith("rate")).split()[1])


def own_vmap_rate(mdp: Any, runs: int, episodes: int) -> Callable[[], float]:
    agent, keys = rl.agents.ucbvi(), jax.random.split(jax.random.key(0), runs)
    many = jax.vmap(lambda key: rl.run(key, agent, mdp, num_episodes=episodes))
    compiled = jax.jit(many).lower(keys).compile()
    return lambda: runs * episodes / timed(lambda: jax.block_until_ready(compiled(keys)))


def contender(worker: Worker, workload: str, name: str) -> Callable[[], float]:
    mdp, (seeds, episodes) = WORKLOADS[workload](), SIZES[workload]
    first, _, variant = name.partition(" ")
    if first == "rlberry":
        return rlberry_rate(worker, variant, mdp)
    if first == "textbook":
        return textbook_rate(mdp, seeds, episodes // 4)
    if first == "jit(vmap(run))":
        return own_vmap_rate(mdp, seeds, episodes)
    if variant.isdigit():
        seeds, episodes = 16, int(variant)
    elif name == "psrl":
        seeds, episodes = 256, 500
    agent = getattr(rl.agents, first)(**({"bonus": "bound"} if variant == "bound" else {}))
    return sweep_rate(agent, mdp, seeds, episodes)


def interleaved(measures: dict[Any, Callable[[], float]], rounds: int) -> list[dict[Any, float]]:
    return [{key: measure() for key, measure in measures.items()} for _ in range(rounds)]


def figure(rounds: list[dict[Any, float]], over: Any, under: Any = None) -> str:
    """The median of a rate, or of its ratio to another, to three digits."""
    value = statistics.median(x[over] / x.get(under, 1) for x in rounds)
    return f"{float(f'{value:.3g}'):,.7g}"


def small(worker: Worker, only: str, count: int) -> None:
    targets = [row for row in ROWS if only in f"{row[0]} {row[1]}"]
    keys = dict.fromkeys((row[0], name) for row in targets for name in row[1:3])
    rounds = interleaved({key: contender(worker, *key) for key in keys}, count)
    print("\n| Workload | Agent | Against | Ratio |\n|---|---|---|--:|")
    for workload, ours, other in targets:
        ratio = figure(rounds, (workload, ours), (workload, other))
        print(f"| {workload} | {ours} | {other} | {ratio} |")


def papers(worker: Worker, only: str, count: int) -> None:
    chosen = [x for x in dict.fromkeys(["floor", *IN_RLBERRY, *COSTS]) if only in x]
    names = dict.fromkeys([*chosen, *(COSTS[x] for x in chosen if x in COSTS)])
    columns = []
    for workload, (build, pooled) in PAPERS.items():
        measures = {name: steady_rate(*players_of(name, workload)) for name in names}
        peers = [name for name in chosen if name in IN_RLBERRY]
        measures |= {f"rlberry {x}": rlberry_rate(worker, x, build(), pooled) for x in peers}
        rounds = interleaved(measures, count)
        column = {f"{name}, episodes a second": figure(rounds, name) for name in measures}
        column |= {f"{x}, times rlberry": figure(rounds, x, f"rlberry {x}") for x in peers}
        column |= {
            f"{x}, in costs of {y}": figure(rounds, y, x) for x, y in COSTS.items() if x in chosen
        }
        columns.append(column)
        print(workload, column, file=sys.stderr)
    print(f"\n| | {' | '.join(PAPERS)} |\n|---|{'--:|' * len(PAPERS)}")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")


def growth(worker: Worker, only: str, count: int) -> None:
    """On garnets with 4 actions, 5 successors and a horizon of 20."""
    print("\n| Agent | 100 states | 1,000 states | Times the cost |\n|---|--:|--:|--:|")
    mdps = {size: rl.envs.garnet(size, 4, 5, 20) for size in (100, 1000)}
    for name in (x for x in GROWING if only in x):
        agent = getattr(rl.agents, name)()
        rounds = interleaved({size: steady_rate(agent, x) for size, x in mdps.items()}, count)
        figures = figure(rounds, 100), figure(rounds, 1000), figure(rounds, 100, 1000)
        print(f"| {name} | {' | '.join(figures)} |", flush=True)


def rooms(worker: Worker, only: str, count: int) -> None:
    """Twin rooms with 50 features, over 200 episodes. One round takes rlberry minutes."""
    ours = sweep_rate(rl.agents.lsvi_ucb(scale=0.001), rl.envs.twin_rooms(5), 16, 200)()
    theirs = asked(worker, {"horizon": 20, "episodes": 200})
    print(f"\nTwin rooms: {ours:,.0f} episodes a second against {theirs:.2f}: {ours / theirs:,.0f}")


def main() -> None:
    parts = {part.__name__: part for part in (small, papers, growth, rooms)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument(
        "--rlberry", required=True, help="a Python that has rlberry 0.5.0 and numba"
    )
    parser.add_argument("--only", default="", help="the rows whose agent or workload holds this")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    use_cores(1)
    print(machine())
    with start_rlberry(options.rlberry) as worker:
        for name in options.parts:
            parts[name](worker, options.only, options.rounds)


if __name__ == "__main__":
    main()
