"""What each agent's GPU kernel needs of an H100, and its instructions. It needs no GPU.

    python -m tests.stand_in python -m benchmarks.ptx [AGENT or WORKLOAD ...]

Registers, spills and stack are from `ptxas`. Instructions are those of the PTX that one thread
executes in an episode, as the stand-in for the driver counts them. None of this is a timing.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import CASES, PAPERS, cell_of
from jaxopt_rl.engines.contract import Group
from jaxopt_rl.engines.kernel import cpu, cuda, driver, gpu
from jaxopt_rl.engines.kernel.compiler import Compilation

AIMS = {("ucbvi", "river_swim"): 10_000, ("ucbvi", "garnet"): 250_000}
LARGEST_STACK = 8192
ON_PAPERS = "ucbvi", "ucb_q", "psrl", "kl_ucrl"
USAGE = r"for advance\s+(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"


def usage(text: str, folder: Path) -> tuple[int, ...]:
    """Bytes of stack and of spills, and registers."""
    (folder / "kernel.ptx").write_text(text)
    command = os.environ["STAND_IN_PTXAS"], "-arch=sm_90", "-v", "kernel.ptx"
    report = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
    return tuple(map(int, re.search(USAGE, report, re.S).groups()))


def row(name: str, workload: str, folder: Path) -> str:
    cell = cell_of(name, workload)
    program, members = Compilation(cell.program(0).process, cuda.target(1)), [cell.shared]
    stack, spills, free = usage(cuda.ptx(program, cpu.Tables(program, members).known), folder)
    executable = gpu.executable(program, members, driver.gpus()[0])
    batch = executable([Group(cell.shared, [np.arange(cuda.WARP, dtype=np.int32)])])
    for edges in (0, 1), (1, 3):  # they differ by one episode
        batch.advance(np.array(edges))
    short, long = map(json.loads, (folder / "log").read_text().splitlines()[-2:])
    count = (long["instructions"] - short["instructions"]) // cuda.WARP
    missed = " (missed)" * (count > AIMS.get((name, workload), count) or stack > LARGEST_STACK)
    figures = f"{count:,} | {free} | {long['registers']} | {spills:,} | {stack:,}{missed}"
    return f"| `{name}` | {workload} | {figures} |"


def main() -> None:
    print("| Agent | Workload | Instructions | Registers | Capped | Spills | Stack |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STAND_IN_LOG"] = f"{folder}/log"
        for case in [*CASES, *itertools.product(ON_PAPERS, PAPERS)]:
            if sys.argv[1:] and not set(sys.argv[1:]) & set(case):
                continue
            print(row(*case, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
