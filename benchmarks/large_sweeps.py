"""Sweeps at scale: peak memory, the cost of checkpoints, and what a second core gives.

    python -m benchmarks.large_sweeps [memory] [overhead] [cores] [models]

Memory and cores are measured in a fresh process for each case. Linux only.
"""

import functools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jaxopt_rl as rl
from benchmarks.common import timed, use_cores


def load(model: str, folder: Path) -> Any:
    if model == "taxi":
        import gymnasium

        return rl.from_gymnasium(gymnasium.make("Taxi-v4"), horizon=50)
    if model == "table":
        rl.save_mdp(folder / "table.csv", rl.envs.garnet(10_000, 4, 5, 50))
        return rl.load_mdp(folder / "table.csv", horizon=50)
    return rl.envs.river_swim()


def case(seeds: int, episodes: int, cores: int, model: str, agent: str) -> None:
    use_cores(cores)
    with tempfile.TemporaryDirectory() as folder:
        players = {agent: getattr(rl.agents, agent)()}, {model: load(model, Path(folder))}
        rl.sweep(*players, seeds=1, num_episodes=1, budget=episodes, out=f"{folder}/warm")
        out = f"{folder}/out"
        seconds = timed(
            lambda: rl.sweep(*players, seeds=seeds, num_episodes=episodes, out=out, progress=True),
            time.perf_counter,
        )
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9]))


def spawn(
    seeds: int, episodes: int, cores: int = 2, model: str = "river", agent: str = "ucbvi"
) -> list[float]:
    """Seconds after compilation, and the process's peak memory in GB."""
    arguments = seeds, episodes, cores, model, agent
    code = f"from benchmarks.large_sweeps import case; case{arguments!r}"
    return json.loads(
        subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout
    )


def overhead(rounds: int = 7) -> list[float]:
    """Time with checkpoints every second, results and a progress bar, over time without."""
    players = {"ucbvi": rl.agents.ucbvi()}, {"river": rl.envs.river_swim()}
    job = functools.partial(rl.sweep, *players, num_episodes=5000, checkpoint_seconds=1)

    def seconds(stored: bool, seeds: int = 4096) -> float:
        with tempfile.TemporaryDirectory() as folder:
            out = folder if stored else None
            return timed(lambda: job(seeds=seeds, out=out, progress=stored), time.perf_counter)

    seconds(True, seeds=1)
    # The order alternates, so that a machine's drift favours neither side.
    pairs = [{x: seconds(x) for x in (i % 2 == 0, i % 2 == 1)} for i in range(rounds)]
    return [pair[True] / pair[False] for pair in pairs]


def _median(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def main() -> None:
    parts = sys.argv[1:] or ["memory", "overhead", "cores", "models"]
    if "memory" in parts:
        for size in (1_000_000, 100), (32, 100_000), (32, 1_000_000):
            print("{:,} seeds x {:,} episodes: {:.0f} s, {:.2f} GB".format(*size, *spawn(*size)))
    if "overhead" in parts:
        print(f"With a folder and a progress bar: {_median(overhead())} times as long")
    if "cores" in parts:
        ratios = [spawn(4096, 3000, cores=1)[0] / spawn(4096, 3000)[0] for _ in range(3)]
        print(f"Two cores: {_median(ratios)} times as fast as one")
    if "models" in parts:
        for model, seeds in ("taxi", 256), ("table", 64):
            for agent in "ucbvi", "ucrl2":
                seconds, memory = spawn(seeds, 20, model=model, agent=agent)
                print(f"{agent}, {model}, {seeds} x 20 episodes: {seconds:.1f} s, {memory:.2f} GB")


if __name__ == "__main__":
    main()
