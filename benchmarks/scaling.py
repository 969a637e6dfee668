"""Time, memory and compilation as each size grows tenfold, on one core.

    python -m benchmarks.scaling

Memory is the kernel's buffers for a tile, plus the results. Compilation includes tracing. It also
times `jaxopt-rl --help`.
"""

import subprocess
import sys
import time
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import jaxopt_rl as rl
from benchmarks.common import FIGURES, machine, timed, use_cores
from jaxopt_rl.sweeps.api import prepare, request_for

TILE = 64
BASE = {"states": 20, "actions": 2, "horizon": 10, "branching": 3, "seeds": TILE, "episodes": 1000}


def measure(agent: Any, mdp: Any, seeds: int, episodes: int) -> tuple[float, int, float]:
    """CPU-seconds, bytes, and the CPU-seconds of compilation."""
    players, options = ({"a": agent}, {"e": mdp}), {"budget": episodes, "tile_size": TILE}

    def sweep(seeds: int, played: int) -> float:
        return timed(lambda: rl.sweep(*players, seeds=seeds, num_episodes=played, **options))

    rl.solve(mdp)
    compiling = sweep(1, 1) - sweep(1, 1)
    estimate = prepare(request_for(*players, seeds=seeds, num_episodes=episodes, **options))[
        0
    ].estimate()
    return min(sweep(seeds, episodes) for _ in range(2)), sum(estimate), compiling


def grow(axis: str, index: int) -> np.ndarray:
    """[factor, (time, memory, compilation)] at 1, 10 and 100 times the base."""
    rows = []
    for step, factor in enumerate((1, 10, 100)):
        size = BASE | ({"states": 300, "episodes": 40} if axis == "branching" else {})
        size[axis] *= factor
        mdp = rl.envs.garnet(*(size[x] for x in ("states", "actions", "branching", "horizon")))
        # A budget of its own for each point, so that none finds its program compiled already.
        episodes = size["episodes"] + (3 * index + step) * (axis != "branching")
        seconds, *rest = measure(rl.agents.ucbvi(), mdp, size["seeds"], episodes)
        rows.append([seconds * size["episodes"] / episodes, *rest])
    return np.array(rows)


def main() -> None:
    use_cores(1)
    print(machine())
    results = {axis: grow(axis, index) for index, axis in enumerate(BASE)}
    figure = Figure(figsize=(12, 4), layout="constrained")
    time_axes, memory_axes, compile_axes = figure.subplots(1, 3)
    for marker, (axis, rows) in zip("osD^v<", results.items(), strict=True):
        time_axes.loglog([1, 10, 100], rows[:, 0] / rows[0, 0], marker=marker, label=axis)
        memory_axes.loglog([1, 10, 100], rows[:, 1] / rows[0, 1], marker=marker)
        compile_axes.semilogx([1, 10, 100], rows[:, 2], marker=marker)
        growth = np.round(rows[1:, :2] / rows[0, :2], 1).T.tolist()
        print(
            f"{axis}: time x{growth[0]}, memory x{growth[1]}, compilation {rows[:, 2].round(1)} s"
        )
    for axes, label in (time_axes, "time"), (memory_axes, "memory"):
        axes.plot([1, 100], [1, 100], "k:", label="linear")
        axes.set(
            ylabel=f"{label}, as a multiple of the base", xlabel="size, as a multiple of the base"
        )
    compile_axes.set(
        ylabel="compilation (s)", xlabel="size, as a multiple of the base", ylim=(0, None)
    )
    time_axes.legend()
    figure.savefig(FIGURES / "scaling.png", dpi=100)

    command = [sys.executable, "-m", "jaxopt_rl", "--help"]
    calls = (lambda: subprocess.run(command, check=True, capture_output=True) for _ in range(5))
    print(f"--help answers in {np.median([timed(x, time.perf_counter) for x in calls]):.2f} s")


if __name__ == "__main__":
    main()
