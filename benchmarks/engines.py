"""The kernel engine beside XLA, on one core, through `rl.sweep`.

    python -m benchmarks.engines [--only WORD] [--rounds N]

Rates are episodes per CPU-second, without compilation. A ratio is the median over the rounds, in
each of which both engines are timed. Compilation is all that a first sweep takes beyond a second.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jaxopt_rl as rl
from benchmarks.common import CASES, LINEAR, WORKLOADS, machine, sweep_rate, timed, use_cores

AIMS = {("ucbvi", "river_swim"): 3, ("ucbvi", "garnet"): 2.2, ("ucbvi", "dense"): 1.3}
SECONDS = 0.7  # of the kernel's side of a round


def verdict(value: float, aim: float, least: bool = True) -> str:
    return f"{value:.2f}" + ("" if (value >= aim if least else value <= aim) else f" (aim: {aim})")


def compared(first: Callable[[], float], second: Callable[[], float], rounds: int) -> list[float]:
    """The median of each, and of their ratio."""
    pairs = [(first(), second()) for _ in range(rounds)]
    return [statistics.median(x) for x in (*zip(*pairs, strict=True), [a / b for a, b in pairs])]


def row(name: str, workload: str, rounds: int) -> str:
    agent, mdp = getattr(rl.agents, name)(), WORKLOADS[workload]()
    seeds = 32 if name == "eleanor" else 256  # whole tiles, so that XLA pads nothing

    def sweep(engine: str, seeds: int = 1, episodes: int = 1) -> float:
        options = {"seeds": seeds, "num_episodes": episodes, "engine": engine, "device": "cpu"}
        return timed(lambda: rl.sweep({"a": agent}, {"e": mdp}, budget=10**6, **options))

    rl.solve(mdp)  # for `optimal_value`: it is compiled once for all agents
    compiling = [sweep(engine) - sweep(engine) for engine in ("kernel", "xla")]
    episodes = 4
    while (seconds := sweep("kernel", seeds, episodes)) < SECONDS / 4:
        episodes *= 4
    episodes = max(int(episodes * SECONDS / seconds), 8)

    def rate(engine: str) -> Callable[[], float]:
        return lambda: seeds * episodes / sweep(engine, seeds, episodes)

    *rates, ratio = compared(rate("kernel"), rate("xla"), rounds)
    cells = [
        *(f"{float(f'{x:.3g}'):,.0f}" for x in rates),
        verdict(ratio, AIMS.get((name, workload), 2)),
        verdict(compiling[0], 4 if name in LINEAR else 2, least=False),
        f"{compiling[1]:.1f}",
    ]
    return f"| {name} | {workload} | {' | '.join(cells)} |"


def demo(engine: str) -> float:
    """Seconds of `make demo`, from an empty cache."""
    recipe = ["make", "--dry-run", "--silent", "--old-file=.venv/.run", "demo"]
    root = Path(__file__).parent.parent
    words = shlex.split(subprocess.check_output(recipe, cwd=root, text=True).replace("\\\n", ""))
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "jaxopt_rl",
            *words[1:],
            "--engine",
            engine,
            "--out",
            folder,
        ]
        quiet = {"XDG_CACHE_HOME": folder, "TF_CPP_MIN_LOG_LEVEL": "3"}
        options = {"env": os.environ | quiet, "stdout": subprocess.DEVNULL}
        return timed(lambda: subprocess.run(command, check=True, **options), time.perf_counter)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the rows whose agent or workload holds this")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    use_cores(1)
    print(machine(), "\n\n| Agent | Workload | Kernel | XLA | Ratio | Compiles in | XLA's |")
    print("|---|---|--:|--:|--:|--:|--:|")
    players = rl.agents.ucbvi(), WORKLOADS["river_swim"]()
    few, many = sweep_rate(*players, 16, 128_000), sweep_rate(*players, 1024, 2000)
    for name, workload in CASES:
        if options.only in f"{name} {workload}":
            print(row(name, workload, options.rounds), flush=True)
    if options.only in "seeds":
        print(f"\n16 seeds against 1,024: {verdict(compared(few, many, options.rounds)[2], 0.7)}")
    if options.only in "demo":
        kernel, xla = demo("kernel"), demo("xla")
        print(f"make demo: {kernel:.1f} s, on XLA {xla:.1f} s: {verdict(xla / kernel, 2)}")


if __name__ == "__main__":
    main()
