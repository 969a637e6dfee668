"""What each agent's GPU kernel needs of an H100, and its instructions. It needs no GPU.

    python -m tests.stand_in python -m benchmarks.ptx [AGENT:WORKLOAD ...]

Instructions are those of the PTX in one episode of one run, as the stand-in for the driver counts
them: in all, and along the longest path from barrier to barrier. Registers and stack are from
`ptxas`. None of this is a timing.
"""

import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import cell_of
from jaxopt_rl.engines.contract import Group
from jaxopt_rl.engines.kernel import cuda, driver, gpu
from jaxopt_rl.engines.kernel.compiler import Compilation

GRIDS = "menard", "tiapkin"
# By how much 16 warps are to shorten the longest path.
AIMS = {
    **dict.fromkeys(itertools.product(["ucbvi"], GRIDS), 7),
    **dict.fromkeys(itertools.product(["psrl", "kl_ucrl"], GRIDS), 5),
    ("lsvi_ucb", "linear64"): 5,
}
OTHERS = [("ucbvi", "river_swim"), ("ucbvi", "garnet"), ("ucb_q", "menard"), ("lsvi_ucb", "linear")]
MOST_GROWTH = 1.5  # of all the instructions together
PLAYED = 2  # episodes before the one that is counted


def counts(name: str, workload: str, warps: int, log: Path) -> dict[str, int]:
    cell = cell_of(name, workload)
    compilation = Compilation(cell.program(0).process, cuda.target(warps))
    executable = gpu.executable(compilation, [cell.shared], driver.gpus()[0])
    batch = executable([Group(cell.shared, [np.arange(cuda.WARP, dtype=np.int32)])])
    for edges in (0, PLAYED), (PLAYED, PLAYED), (PLAYED, PLAYED + 1):
        batch.advance(np.array(edges))
    batch.close()
    idle, busy = map(json.loads, log.read_text().splitlines()[-2:])
    return busy | {x: busy[x] - idle[x] for x in ("instructions", "longest_path")}


def row(name: str, workload: str, log: Path) -> str:
    one, four, most = (counts(name, workload, warps, log) for warps in cuda.WARPS)
    gains = [one["longest_path"] / x["longest_path"] for x in (four, most)]
    growth = most["instructions"] / one["instructions"]
    aim = AIMS.get((name, workload))
    missed = " (missed)" * bool(aim and (gains[1] < aim or growth > MOST_GROWTH))
    cells = [
        f"{one['longest_path']:,}",
        *(f"{x:.1f}" for x in gains),
        f"{growth:.2f}{missed}",
        f"{one['registers']}, {most['registers']}",
        f"{one['stack']:,}, {most['stack']:,}",
    ]
    return f"| `{name}` | {workload} | {' | '.join(cells)} |"


def main() -> None:
    print(
        "| Agent | Workload | Path at W = 1 | Times shorter at 4 | At 16 | Growth of the total "
        "at 16 | Registers at 1, 16 | Stack bytes at 1, 16 |\n|---|---|--:|--:|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STAND_IN_LOG"] = f"{folder}/log"
        for case in [x.split(":") for x in sys.argv[1:]] or [*AIMS, *OTHERS]:
            print(row(*case, Path(folder) / "log"), flush=True)


if __name__ == "__main__":
    main()
