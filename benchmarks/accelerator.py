"""Every engine on every device here: its bits against the CPU's, and its speed beside one core.

    python -m benchmarks.accelerator [--quick] [--out runs/accelerator]

It needs only the plain install, writes benchmark.json as it goes, and fails if a check does.
"""

import argparse
import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import CASES, cell_of, machine, timed
from jaxopt_rl.engines.contract import Executable, Group
from jaxopt_rl.engines.kernel import cpu, cuda
from jaxopt_rl.engines.xla import batches
from jaxopt_rl.sweeps import hardware
from jaxopt_rl.sweeps.jobs import Cell

# With these, XLA compiles an episode for an NVIDIA GPU as one graph.
ONE_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,"
    "DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE",
    "xla_gpu_command_buffer_unroll_loops": True,
}
CORE, CHECKED_RUNS, CHECKED_EPISODES = "kernel on one CPU core", 32, 8
Builder = Callable[[Cell, int], Executable]


def on_core(cell: Cell, runs: int) -> Executable:
    return cpu.executable(cell.programs[0].kernel(cpu.host().target), [cell.shared], cpu.host())


def on_gpu(gpu: Any, cell: Cell, runs: int) -> Executable:
    return cuda.executable(cell.programs[0].kernel(cuda.TARGET), [cell.shared], gpu)


def on_xla(device: Any, options: Any, cell: Cell, runs: int) -> Executable:
    return batches.executable(cell.programs[0].process, runs, device, options)


def contenders() -> Iterator[tuple[str, Builder]]:
    yield CORE, on_core
    for device in hardware.gpus().usable:
        yield f"kernel on {device}", functools.partial(on_gpu, device.handle)
    for device in hardware.xla_devices():
        yield f"XLA on {device}", functools.partial(on_xla, device.handle, None)
        if device.kind == "gpu":
            yield (
                f"XLA as one graph on {device}",
                functools.partial(on_xla, device.handle, ONE_GRAPH),
            )


def started(build: Builder, cell: Cell, runs: int) -> Any:
    return contextlib.closing(
        build(cell, runs)([Group(cell.shared, [np.arange(runs, dtype="i4")])])
    )


def check(name: str, build: Builder, cell: Cell) -> dict[str, Any]:
    """The kernel must give the CPU's bits. XLA rounds otherwise, which flips ties in some runs."""
    results = []
    for builder in build, on_core:
        with started(builder, cell, CHECKED_RUNS) as batch:
            regret = batch.advance(np.array([0, CHECKED_EPISODES]))[0][0]
            results.append((regret, [x.tobytes() for x in (regret, *batch.states()[0])]))
    (ours, bits), (theirs, reference) = results
    close = float(np.isclose(ours, theirs, rtol=1e-3).mean())
    passed = bits == reference if name.startswith("kernel") else close >= 0.5
    return {"same_bits": bits == reference, "close_runs": close, "passed": passed}


def rate(build: Builder, cell: Cell, runs: int, seconds: float) -> float:
    """Episodes a second, in the first call that lasts long enough."""
    with started(build, cell, runs) as batch:
        done, episodes = 1, 1
        batch.advance(np.array([0, 1]))
        while True:
            call = functools.partial(batch.advance, np.array([done, done + episodes]))
            if (elapsed := timed(call, time.perf_counter)) > seconds or done > 10**5:
                return runs * episodes / elapsed
            done, episodes = done + episodes, 4 * episodes


def rates(build: Builder, cell: Cell, widths: list[int], seconds: float) -> dict[int, Any]:
    """Until memory runs out, or one episode takes too long."""
    found: dict[int, Any] = {}
    for runs in widths:
        try:
            if runs * cell.programs[0].run_bytes > hardware.host_memory():
                raise MemoryError
            found[runs] = rate(build, cell, runs, seconds)
        except MemoryError:
            return found | {runs: "out of memory"}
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
        cell = cell_of(agent, workload)
        for name, build in contenders():
            row: dict[str, Any] = {"agent": agent, "workload": workload, "on": name}
            powers = [8] if "CPU" in name else range(8, 21, 2 if agent == "ucbvi" else 4)
            try:
                row |= check(name, build, cell)
                row["episodes_a_second"] = rates(build, cell, [2**k for k in powers], 0.5)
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
