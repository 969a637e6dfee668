"""Every engine on every device here: its bits against the CPU's, and the speed of a sweep on it.

    python -m benchmarks.accelerator [--quick] [--out runs/accelerator]

It needs only the plain install, writes benchmark.json as it goes, and fails if a check does.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxopt_rl as rl
from benchmarks.common import CASES, WORKLOADS, machine, timed
from jaxopt_rl.engines import hardware
from jaxopt_rl.engines.xla import batches
from jaxopt_rl.sweeps import programs

# With these, XLA compiles an episode for an NVIDIA GPU as one graph.
ONE_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,"
    "DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE",
    "xla_gpu_command_buffer_unroll_loops": True,
}
CHECKED_RUNS, CHECKED_EPISODES, BUDGET, RECORDS = 32, 8, 10**6, 200


class Contender(NamedTuple):
    name: str
    engine: str
    device: str


CPU = Contender("kernel on the CPU", "kernel", "cpu")


def contenders() -> Iterator[Contender]:
    """Each takes all devices of its kind, as a user's sweep does."""
    yield CPU
    if gpus := hardware.gpus().usable:
        yield Contender(f"kernel on {len(gpus)} x {gpus[0].name}", "kernel", "gpu")
    devices = hardware.xla_devices()
    yield Contender(f"XLA on {len(devices)} x {devices[0].name}", "xla", "auto")
    if devices[0].kind == "gpu":
        programs._programs.clear()  # noqa: SLF001  # they were compiled without the options
        batches.OPTIONS["gpu"] = ONE_GRAPH
        yield Contender(f"XLA as one graph on {len(devices)} x {devices[0].name}", "xla", "auto")
        del batches.OPTIONS["gpu"]


def sweep(case: tuple[str, str], on: Contender, runs: int, episodes: int) -> Any:
    """Through `rl.sweep`, so that the host's work of recording is timed too."""
    players = {"a": getattr(rl.agents, case[0])()}, {"e": WORKLOADS[case[1]]()}
    records = np.unique(np.linspace(1, episodes, RECORDS).astype(int))
    sizes = {"seeds": runs, "num_episodes": episodes, "budget": BUDGET, "records": records}
    return rl.sweep(*players, engine=on.engine, device=on.device, progress=False, **sizes)


def check(case: tuple[str, str], on: Contender) -> dict[str, Any]:
    """The kernel must give the CPU's bits. XLA rounds otherwise, which flips ties in some runs."""
    ours, theirs = (sweep(case, x, CHECKED_RUNS, CHECKED_EPISODES) for x in (on, CPU))
    same = bool(ours.regret.equals(theirs.regret))
    close = float(np.isclose(ours.regret, theirs.regret, rtol=1e-3).all(-1).mean())
    passed = same if on.engine == "kernel" else close >= 0.5
    took_over = on.device == "gpu" and ours.device == "cpu"
    return {"same_bits": same, "close_runs": close, "passed": passed and not took_over}


def rate(case: tuple[str, str], on: Contender, runs: int, seconds: float) -> float:
    """Episodes a second, in the first sweep that lasts long enough."""
    sweep(case, on, runs, 1)
    episodes = 2
    while True:
        elapsed = timed(lambda: sweep(case, on, runs, episodes), time.perf_counter)  # noqa: B023
        if elapsed > seconds or 4 * episodes > BUDGET:
            return runs * episodes / elapsed
        episodes *= 4


def rates(
    case: tuple[str, str], on: Contender, widths: list[int], seconds: float
) -> dict[int, Any]:
    """Until memory runs out, or one episode takes too long."""
    found: dict[int, Any] = {}
    for runs in widths:
        try:
            found[runs] = rate(case, on, runs, seconds)
        except (MemoryError, ValueError) as error:  # a sweep that would not fit is refused
            return found | {runs: str(error)}
        if runs / found[runs] > seconds:
            break
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only ucbvi on RiverSwim")
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    path, rows = options.out / "benchmark.json", []
    about = machine() | {"cores": hardware.cores(), "without_gpu": hardware.gpus().reason}
    for agent, workload in CASES[: 1 if options.quick else None]:
        for on in contenders():
            row: dict[str, Any] = {"agent": agent, "workload": workload, "on": on.name}
            powers = [8] if "cpu" in on.name.lower() else range(8, 21, 2 if agent == "ucbvi" else 4)
            try:
                row |= check((agent, workload), on)
                row["episodes_a_second"] = rates((agent, workload), on, [2**k for k in powers], 2)
            except Exception as error:  # the other devices still count
                row |= {"error": repr(error)[:2000], "passed": isinstance(error, MemoryError)}
            rows.append(row)
            print(row, flush=True)
            path.write_text(json.dumps(about | {"rows": rows}, indent=1))
    print(f"\nWrote {path}. It is the one file to send us.")
    if failed := [f"{x['agent']}: {x['on']}" for x in rows if not x["passed"]]:
        sys.exit(f"These failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
