"""Speed on one core beside rlberry, a textbook loop and each other.

    python -m benchmarks.peers --rlberry PYTHON [--only WORD]

Rates are episodes per CPU-second through `rl.sweep`, without compilation. A ratio is the median
over three rounds, in each of which both sides are timed.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import jaxopt_rl as rl
from benchmarks.common import WORKLOADS, machine, sweep_rate, timed, use_cores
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


def rlberry_rate(worker: subprocess.Popen[str], agent: str, mdp: Any) -> Callable[[], float]:
    transitions, rewards = mdp.to_arrays()
    request = {
        "agent": agent,
        "episodes": {"ucbvi": 2000, "psrl": 500, "lsvi_ucb": 200}[agent],
        "horizon": mdp.horizon,
        "transitions": transitions.tolist(),
        "rewards": rewards.tolist(),
        "features": None if mdp.features is None else mdp.features.tolist(),
    }

    def measure() -> float:
        print(json.dumps(request), file=worker.stdin, flush=True)
        return float(next(line for line in worker.stdout if line.startswith("rate")).split()[1])

    return measure


def own_vmap_rate(mdp: Any, runs: int, episodes: int) -> Callable[[], float]:
    agent, keys = rl.agents.ucbvi(), jax.random.split(jax.random.key(0), runs)
    many = jax.vmap(lambda key: rl.run(key, agent, mdp, num_episodes=episodes))
    compiled = jax.jit(many).lower(keys).compile()
    return lambda: runs * episodes / timed(lambda: jax.block_until_ready(compiled(keys)))


def contender(worker: subprocess.Popen[str], workload: str, name: str) -> Callable[[], float]:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rlberry", required=True, help="a Python that has rlberry 0.5.0 and numba"
    )
    parser.add_argument("--only", default="", help="the rows whose agent or workload holds this")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    use_cores(1)
    targets = [row for row in ROWS if options.only in f"{row[0]} {row[1]}"]
    command = [options.rlberry, Path(__file__).with_name("rlberry_worker.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as worker:
        keys = dict.fromkeys((row[0], name) for row in targets for name in row[1:3])
        measures = {key: contender(worker, *key) for key in keys}
        rounds = []
        for index in range(options.rounds):
            print(f"Round {index + 1} of {options.rounds}", file=sys.stderr)
            rounds.append({key: f() for key, f in measures.items()})
    print(machine(), "\n\n| Workload | Agent | Against | Ratio |")
    print("|---|---|---|--:|")
    for workload, ours, other in targets:
        ratio = statistics.median(x[workload, ours] / x[workload, other] for x in rounds)
        print(f"| {workload} | {ours} | {other} | {float(f'{ratio:.3g}'):,g} |")


if __name__ == "__main__":
    main()
