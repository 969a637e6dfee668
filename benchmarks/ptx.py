"""What each agent's GPU kernel needs of an H100, and its instructions. It needs no GPU.

    python -m tests.stand_in python -m benchmarks.ptx

Registers, spills and stack are from `ptxas`. Instructions are those of the PTX that one thread
executes in an episode, as the stand-in for the driver counts them. None of this is a timing.
"""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import CASES, cell_of
from jaxopt_rl.engines.contract import Group
from jaxopt_rl.engines.kernel import cpu, cuda, driver
from jaxopt_rl.engines.kernel.compiler import Program

AIMS = {("ucbvi", "river_swim"): 10_000, ("ucbvi", "garnet"): 250_000}
LARGEST_STACK = 8192
USAGE = r"for advance\s+(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"


def row(name: str, workload: str, folder: Path) -> str:
    cell = cell_of(name, workload)
    program, members = Program(cell.program(0).process, cuda.TARGET), [cell.shared]
    (folder / "kernel.ptx").write_text(cuda.ptx(program, cpu.Tables(program, members).known))
    command = os.environ["STAND_IN_PTXAS"], "-arch=sm_90", "-v", "kernel.ptx"
    report = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
    stack, spills, registers = map(int, re.search(USAGE, report, re.S).groups())
    executable = cuda.executable(program, members, driver.gpus()[0])
    batch = executable([Group(cell.shared, [np.arange(cuda.WARP, dtype=np.int32)])])
    for edges in (0, 1), (1, 3):  # they differ by one episode
        batch.advance(np.array(edges))
    short, long = map(json.loads, (folder / "log").read_text().splitlines()[-2:])
    count = (long["instructions"] - short["instructions"]) // cuda.WARP
    missed = " (missed)" * (count > AIMS.get((name, workload), count) or stack > LARGEST_STACK)
    return f"| {name} | {workload} | {count:,} | {registers} | {spills:,} | {stack:,}{missed} |"


def main() -> None:
    print("| Agent | Workload | Instructions | Registers | Spills (bytes) | Stack (bytes) |")
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STAND_IN_LOG"] = f"{folder}/log"
        for case in CASES:
            print(row(*case, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
