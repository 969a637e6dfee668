"""Sweeps at scale: peak memory, the cost of checkpoints, and what a second core gives.

    python -m benchmarks.large_sweeps [memory] [overhead] [cores] [models] [host] [cache] [resume]
        [stack]

Memory and cores are measured in a fresh process for each case. Linux only.
"""

import functools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import unittest.mock
from pathlib import Path
from typing import Any

import jaxopt_rl as rl
from benchmarks.common import timed, use_cores
from jaxopt_rl.engines.kernel import cpu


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


def host_rate(seeds: int = 2**18, episodes: int = 10_000) -> float:
    """Episodes a second that the host's recording allows, if a launch takes no time."""
    players = {"ucbvi": rl.agents.ucbvi()}, {"river": rl.envs.river_swim()}
    job = functools.partial(
        rl.sweep, *players, num_episodes=episodes, tile_size=seeds, device="cpu"
    )
    job(seeds=1)
    with unittest.mock.patch.object(cpu.CpuBatch, "_call"):
        return seeds * episodes / timed(lambda: job(seeds=seeds), time.perf_counter)


def second_run(rounds: int = 5) -> list[float]:
    """The time of a tiny command in a new process, over that of the same with an empty cache."""
    tiny = "run river_swim --agent ucbvi --agent ucrl2 --agent psrl --seeds 16 --episodes 10"
    command, ratios = [sys.executable, "-m", "jaxopt_rl", *tiny.split()], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            options = {"env": os.environ | {"XDG_CACHE_HOME": folder}, "capture_output": True}
            call = functools.partial(subprocess.run, command, check=True, **options)
            first, second = (timed(call, time.perf_counter) for _ in range(2))
        ratios.append(second / first)
    return ratios


def resuming(seeds: int = 2**16) -> float:
    """The time to resume one wide tile, as a GPU leaves it, over that for the CPU's own tiles."""
    players = {"ucbvi": rl.agents.ucbvi()}, {"garnet": rl.envs.garnet(20, 3, 3, 10)}
    job, seconds = functools.partial(rl.sweep, *players, seeds=seeds, budget=4, records=2), []
    for width in seeds, None:
        with tempfile.TemporaryDirectory() as folder:
            job(num_episodes=2, tile_size=width, out=folder)
            seconds.append(timed(functools.partial(job, num_episodes=4, out=folder)))
    return seconds[0] / seconds[1]


def stacked(size: int = 2048, rounds: int = 5) -> list[float]:
    """CPU-seconds of a sweep over a stack of MDPs: with one episode, and with 1,000."""
    stack = rl.stack_mdps([rl.envs.garnet(6, 2, 3, 20, seed=seed) for seed in range(size)])
    players = {"psrl": rl.agents.psrl()}, {"garnets": stack}
    job = functools.partial(rl.sweep, *players, seeds=size, budget=1000)
    job(num_episodes=1)
    calls = (functools.partial(job, num_episodes=episodes) for episodes in (1, 1000))
    return [min(timed(call) for _ in range(rounds)) for call in calls]


def _median(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def main() -> None:
    parts = sys.argv[1:] or "memory overhead cores models host cache resume stack".split()  # noqa: SIM905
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
    if "host" in parts:
        print(f"The host can record {host_rate():.2g} episodes a second")
    if "cache" in parts:
        print(f"A second run takes {_median(second_run())} of the first's time")
    if "resume" in parts:
        print(f"Resuming one wide tile takes {resuming():.2f} times as long as narrow ones")
    if "stack" in parts:
        overhead_seconds, whole = stacked()
        print(
            f"A stack of 2,048 MDPs: {overhead_seconds:.2f} of {whole:.2f} CPU-seconds is overhead"
        )


if __name__ == "__main__":
    main()
