"""The whole benchmark for whatever backend JAX finds: agreement with the CPU, then speed.

    python -m benchmarks.accelerator [--quick] [--out runs/accelerator]

It writes benchmark.json and benchmark.png, and fails if a check does. --quick ends within five
minutes. With no accelerator, the checks compare the CPU's batched path with its plain one.
"""

import argparse
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.stats
from matplotlib.figure import Figure

import jaxopt_rl as rl
from benchmarks.common import WORKLOADS, machine, timed
from jaxopt_rl.engines.xla.lanes import runs_last
from jaxopt_rl.sweeps.jobs import prepare
from jaxopt_rl.sweeps.programs import program_for

CHECKED = ["ucbvi", "ucrl2", "lsvi_ucb", "kl_ucrl", "ucrl2b", "chi2_ucrl", "forward_kl_ucrl"]
PLAN_TOLERANCE, LEAST_P_VALUE = 1e-3, 1e-4
RUNS, EPISODES = 256, 100


def check(name: str) -> dict[str, Any]:
    """Plans on the same statistics, and final regret on different seeds, here and on the CPU."""
    agent = getattr(rl.agents, name)(scale=0.01 if name == "lsvi_ucb" else 0.1)
    mdp = WORKLOADS["linear" if name == "lsvi_ucb" else "river_swim"]()
    spec, keys = mdp.spec(EPISODES), jax.random.split(jax.random.key(2**20), RUNS)

    def plan(spec: Any, key: Any, state: Any) -> Any:
        return agent.plan(key, state, spec, EPISODES).q_values

    with jax.default_device(jax.devices("cpu")[0]):
        reference = jax.jit(jax.vmap(lambda k: rl.run(k, agent, mdp, num_episodes=EPISODES)))(keys)
        regret, states = jax.device_get((reference.regret[:, -1], reference.state))
        expected = np.asarray(jax.jit(jax.vmap(plan, (None, 0, 0)))(spec, keys, states))
    planned = np.asarray(jax.jit(jax.vmap(runs_last(plan), (None, 0, 0)))(spec, keys, states))
    data = rl.sweep({"a": agent}, {"e": mdp}, seeds=RUNS, num_episodes=EPISODES, tile_size=RUNS)
    ours = data.regret.values[0, 0, :, -1]
    error = float(np.abs(planned - expected).max())
    # Rounded, so that equal regrets which differ in their last bits count as ties.
    p_value = float(scipy.stats.ks_2samp(ours.round(2), regret.round(2), method="asymp").pvalue)
    return {
        "plan_error": error,
        "mean_regret": float(ours.mean()),
        "cpu_mean_regret": float(regret.mean()),
        "p_value": p_value,
        "passed": error < PLAN_TOLERANCE and p_value > LEAST_P_VALUE,
    }


def rate(mdp: Any, runs: int, seconds: float) -> float | None:
    """Episodes a second of `ucbvi`, or None if it does not fit. An accelerator gets one tile."""
    tile = None if jax.default_backend() == "cpu" else runs
    options = {"seeds": runs, "budget": 10**6, "records": 1, "tile_size": tile}
    players = {"ucbvi": rl.agents.ucbvi()}, {"env": mdp}
    try:
        prepare(*players, num_episodes=1, **options)
    except ValueError:
        return None

    def sweep(episodes: int) -> float:
        return timed(
            lambda: rl.sweep(*players, num_episodes=episodes, progress=False, **options),
            time.perf_counter,
        )

    rl.sweep(*players, num_episodes=1, progress=False, **options | {"seeds": 1})
    episodes = 8
    while (elapsed := sweep(episodes)) < seconds and episodes < 10**5:
        episodes *= 4
    return runs * episodes / elapsed


def operations_per_episode(mdp: Any) -> int:
    """Kernels and copies in one pass of the episode loop. On a GPU each is a launch."""
    agent = rl.agents.ucbvi()
    text = program_for(agent, mdp, 10**6, False, None).compiled(agent, mdp, 256)[1].as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)\n\}", text, re.M | re.S))

    def count(body: str) -> int:
        total = len(re.findall(r" (?:fusion|copy|custom-call|dot|scatter|call)\(", bodies[body]))
        for inner, trips in re.findall(
            r'body=%([\w.-]+).*"known_trip_count":\{"n":"(\d+)"', bodies[body]
        ):
            total += int(trips) * count(inner)
        return total

    # Only the episode loop's length is unknown to the compiler.
    loops = re.findall(r" while\(.*body=%([\w.-]+)(?![\w.-]|.*known_trip_count)", text)
    return max(map(count, loops))


def plot(report: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for marker, (workload, rates) in zip(
        "osD", report["episodes_per_second"].items(), strict=False
    ):
        axes.loglog(list(rates), list(rates.values()), marker=marker, label=workload)
    hardware = report["hardware"]
    axes.set_title(
        f"ucbvi on {hardware['device']} ({hardware['cpu']})\n{hardware['versions']}", size=10
    )
    axes.set_xscale("log", base=2)
    axes.set(xlabel="runs", ylabel="episodes a second")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + (240 if options.quick else np.inf)
    report: dict[str, Any] = {
        "backend": jax.default_backend(),
        "hardware": machine(),
        "checks": {name: check(name) for name in CHECKED[: 3 if options.quick else None]},
        "operations_per_episode": operations_per_episode(WORKLOADS["river_swim"]()),
        "episodes_per_second": {},
    }
    for workload in ["river_swim"] if options.quick else ["river_swim", "garnet", "dense"]:
        rates, mdp = report["episodes_per_second"].setdefault(workload, {}), WORKLOADS[workload]()
        for runs in (2**power for power in range(8, 21, 2 if options.quick else 1)):
            speed = (
                rate(mdp, runs, 1 if options.quick else 3) if time.monotonic() < deadline else None
            )
            if speed is None:
                break
            rates[runs] = speed
    (options.out / "benchmark.json").write_text(json.dumps(report, indent=1))
    plot(report, options.out / "benchmark.png")
    print(json.dumps(report, indent=1))
    if failed := [name for name, result in report["checks"].items() if not result["passed"]]:
        sys.exit(f"These agents differ from the CPU's: {', '.join(failed)}")


if __name__ == "__main__":
    main()
