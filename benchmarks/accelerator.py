"""A GPU at each W, XLA with and without `lanes`, and all of the cores: their speed and their bits.

    python -m benchmarks.accelerator [WORD ...] [--runs N ...] [--minutes 8] [--out FOLDER]

Words choose among the agents, the workloads and the columns, as in `psrl menard cores W=16`.
It needs only the plain install, writes benchmark.json as it goes, and fails if a check does.

A rate is that of a sweep's workers once they are under way, without compiling and starting.
Each column has a process of its own, which gets an equal share of the time that is left.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxopt_rl as rl
from benchmarks.common import machine, players_of
from jaxopt_rl.engines import hardware
from jaxopt_rl.engines.kernel import cuda, tuning
from jaxopt_rl.engines.signals import Signals, Stopped
from jaxopt_rl.engines.workers import Chunk, Workers
from jaxopt_rl.engines.xla import batches
from jaxopt_rl.sweeps.api import prepare, request_for
from jaxopt_rl.sweeps.execution import Task, jobs

CASES = [
    ("ucbvi", "river_swim"),
    ("ucbvi", "menard"),
    ("lsvi_ucb", "linear"),
    ("psrl", "river_swim"),
    ("psrl", "menard"),
]
RUNS = 1024, 4096, 65_536
BUDGET = 10**7  # episodes
CHECKED_EPISODES = [1, 2, 4, 8, 16, 32]
CHECKED_SEEDS = np.arange(0, 1024, 17)  # in every block of the first 32, and in every lane
SPARE_SECONDS = 15  # to start this process, and to end the last one
Row = dict[str, Any]


class Column(NamedTuple):
    name: str
    engine: str
    device: str
    warps: str = ""
    lanes: bool = True


COLUMNS = [
    Column("cores", "kernel", "cpu"),
    *(Column(f"W={warps}", "kernel", "gpu", str(warps)) for warps in cuda.WARPS),
    Column("xla", "xla", "auto"),
    Column("xla_no_lanes", "xla", "auto", lanes=False),
]


class Point(NamedTuple):
    agent: str
    workload: str
    runs: int


class Stopwatch:
    """Each part's rate from its first chunk to its last, and the regrets of the checked seeds."""

    def __init__(self) -> None:
        self.marks: dict[Task, list[tuple[float, int]]] = {}
        self.regrets: dict[tuple[int, int], float] = {}  # by seed and episode

    def add(self, chunk: Chunk, now: float) -> None:
        self.marks.setdefault(chunk.part, []).append((now, chunk.done))
        seeds = chunk.part.seeds
        for row in np.flatnonzero(np.isin(seeds, CHECKED_SEEDS)):
            for episode, regret in zip(chunk.episodes, chunk.records[0][row], strict=False):
                self.regrets[int(seeds[row]), int(episode)] = regret

    def has_run_for(self, seconds: float) -> bool:
        """Or until a part ends, since the rates of parts add up only while all of them run."""
        if any(marks[-1][1] == BUDGET for marks in self.marks.values()):
            return True
        spans = [marks[-1][0] - marks[0][0] for marks in self.marks.values()]
        return min(map(len, self.marks.values())) > 2 and max(spans) >= seconds

    def rate(self) -> float:
        ends = [
            (len(part), *marks[0], *marks[-1]) for part, marks in self.marks.items() if marks[1:]
        ]
        return sum(runs * (done - since) / (now - then) for runs, then, since, now, done in ends)


@functools.cache
def players(agent: str, workload: str, horizon: int | None) -> tuple[dict, dict]:
    player, mdp = players_of(agent, workload)
    return {agent: player}, {workload: mdp.replace(horizon=horizon) if horizon else mdp}


@functools.cache
def expected(agent: str, workload: str, horizon: int | None) -> Any:
    """The regrets of the checked seeds, on the cores."""
    sizes = {"num_episodes": CHECKED_EPISODES[-1], "records": CHECKED_EPISODES, "budget": BUDGET}
    place = {"engine": "kernel", "device": "cpu", "progress": False}
    data = rl.sweep(*players(agent, workload, horizon), seeds=CHECKED_SEEDS, **sizes, **place)
    return data.regret[0, 0].to_pandas()


def verdict(regrets: dict[tuple[int, int], float], reference: Any, engine: str) -> Row:
    """The kernel must give the cores' bits. XLA rounds otherwise, which flips ties in some runs."""
    last = CHECKED_EPISODES[-1] if engine == "kernel" else 2
    ours, theirs = np.array([(x, reference.at[at]) for at, x in regrets.items() if at[1] <= last]).T
    same, close = bool((ours == theirs).all()), float(np.isclose(ours, theirs, rtol=1e-3).mean())
    passed = same if engine == "kernel" else close >= 0.5
    return {"compared": len(ours), "same_bits": same, "close": close, "passed": passed}


def measured(point: Point, column: Column, options: argparse.Namespace) -> Row:
    case = point.agent, point.workload, options.horizon
    sizes = {"seeds": point.runs, "num_episodes": BUDGET, "records": [*CHECKED_EPISODES, BUDGET]}
    request = request_for(*players(*case), engine=column.engine, device=column.device, **sizes)
    placement = prepare(request)[0]
    work = jobs([Task(placement.cells[0], request.seeds)], placement.engine)
    signals, watch, began = Signals(), Stopwatch(), time.perf_counter()
    workers = Workers(request.episodes, BUDGET, signals, None)
    with contextlib.suppress(Stopped):
        for chunk in workers.run(work):
            if not signals.count:
                watch.add(chunk, time.perf_counter())
                signals.count = int(watch.has_run_for(options.seconds) or bool(workers.rejected))
    if workers.rejected:
        raise workers.rejected[0][1]
    return {
        "on": placement.places(placement.cells),
        "episodes_a_second": watch.rate(),
        "runs_at_once": sum(map(len, watch.marks)),
        "seconds_to_start": min(marks[0][0] for marks in watch.marks.values()) - began,
        **verdict(watch.regrets, expected(*case), column.engine),
    }


def measure_all(
    points: list[Point], column: Column, options: argparse.Namespace, cache: str, pipe: Connection
) -> None:
    """In a process of its own, which shares traces and the cores' code with the others."""
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", cache)
    os.environ[tuning.SWITCH] = column.warps
    if not column.lanes:
        batches.runs_last = lambda function: function
    for point in points:
        try:
            pipe.send(measured(point, column, options))
        except Exception as error:  # the other points still count
            is_too_large = isinstance(error, MemoryError) or "of memory" in str(error)
            outcome = "no memory" if is_too_large else "failed"
            pipe.send({"missing": outcome, "error": repr(error)[:2000], "passed": is_too_large})


def rows_of(
    points: list[Point], column: Column, options: argparse.Namespace, cache: str, deadline: float
) -> Iterator[Row]:
    """Only a process can be stopped in the middle of a compilation, or of a launch."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=measure_all, args=(points, column, options, cache, sender))
    process.start()
    sender.close()
    try:
        for point in points:
            row: Row = {"missing": "no time", "passed": True}
            try:
                if (left := deadline - time.monotonic()) > 0 and receiver.poll(left):
                    row = receiver.recv()
            except EOFError:
                row = {"missing": "failed", "error": "its process died", "passed": False}
            yield point._asdict() | {"column": column.name} | row
    finally:
        process.kill()
        process.join()


def cell(row: Row) -> str:
    if "missing" in row:
        return row["missing"]
    rate = float(f"{row['episodes_a_second']:.3g}")
    return f"{rate:,.{0 if rate >= 100 else 1}f}{'' if row['passed'] else ' (wrong)'}"


def table(points: list[Point], columns: list[Column], rows: list[Row]) -> str:
    cells = {(x["agent"], x["workload"], x["runs"], x["column"]): cell(x) for x in rows}
    lines = [["Agent", "Workload", "Runs", *(column.name for column in columns)]]
    lines.append(["---", "---", *["--:"] * (1 + len(columns))])
    for point in sorted(points, key=lambda x: (CASES.index(x[:2]), x.runs)):
        figures = (cells[*point, column.name] for column in columns)
        lines.append([f"`{point.agent}`", point.workload, f"{point.runs:,}", *figures])
    places = {f"- {x['column']}: {x['on']}": None for x in rows if "on" in x}
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *places])


def chosen(parser: argparse.ArgumentParser, words: set[str]) -> tuple[list[Any], list[Column]]:
    """The cases and the columns. A kind of name of which no word is one is not narrowed."""
    kinds = [*map(set, zip(*CASES, strict=True)), {column.name for column in COLUMNS}]
    if unknown := words.difference(*kinds):
        known = ", ".join(name for kind in kinds for name in sorted(kind))
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from: {known}.")
    agents, workloads, names = (kind & words or kind for kind in kinds)
    cases = [case for case in CASES if case[0] in agents and case[1] in workloads]
    if not cases:
        parser.error(f"the cases are: {', '.join(' on '.join(case) for case in CASES)}.")
    columns, gpus = [column for column in COLUMNS if column.name in names], hardware.gpus()
    if not gpus.usable:
        if any(column.warps and column.name in words for column in columns):
            parser.error(f"the kernel has no GPU. {gpus.reason}")
        print(f"The kernel has no GPU. {gpus.reason}")
    return cases, [column for column in columns if gpus.usable or not column.warps]


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--quick", action="store_true", help="only ucbvi on RiverSwim")
    parser.add_argument("--runs", type=int, nargs="+", default=RUNS, metavar="N")
    parser.add_argument("--minutes", type=float, default=8, help="for everything (8)")
    parser.add_argument("--seconds", type=float, default=1, help="for which a rate is timed (1)")
    parser.add_argument("--horizon", type=int, help="for every MDP, to try the command cheaply")
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator"), metavar="FOLDER")
    options = parser.parse_args()
    cases, columns = chosen(parser, {*options.words, *CASES[0] * options.quick})
    # The largest come last, so that they are the ones to be left out if time runs short.
    points = [Point(*case, runs) for runs in sorted(set(options.runs)) for case in cases]
    options.out.mkdir(parents=True, exist_ok=True)
    path, rows = options.out / "benchmark.json", []
    about = machine() | {"cores": hardware.cores(), "without_gpu": hardware.gpus().reason}
    about |= {"horizon": options.horizon}
    end = began + 60 * options.minutes - SPARE_SECONDS
    with tempfile.TemporaryDirectory() as cache:
        for number, column in enumerate(columns):
            share = (end - time.monotonic()) / (len(columns) - number)
            for row in rows_of(points, column, options, cache, time.monotonic() + share):
                rows.append(row)
                path.write_text(json.dumps(about | {"rows": rows}, indent=1))
                case = f"{row['agent']} on {row['workload']}, {row['runs']:,} runs"
                print(
                    f"{column.name}: {case}: {cell(row)} {row.get('error', '')}".strip(), flush=True
                )
    print(f"\nEpisodes a second:\n\n{table(points, columns, rows)}")
    print(f"\nWrote {path}. It is the one file to send us.")
    if any(row.get("missing") == "no time" for row in rows):
        print("To fill the gaps, name their columns or raise --minutes.")
    if failed := dict.fromkeys(row["column"] for row in rows if not row["passed"]):
        sys.exit(f"These columns failed a check: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
