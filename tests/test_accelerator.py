"""`python -m benchmarks.accelerator`, on the stand-in for a GPU and at small sizes."""

import itertools
import json

import pytest

from jaxopt_rl.engines.kernel import cuda
from tests.support import finish, python

SMALL = "--horizon", 2, "--seconds", 0.05, "--minutes", 60
WIDTHS = [f"W={warps}" for warps in cuda.WARPS]


def benchmark(out, *arguments, **environment):
    """Its exit code, all that it printed, and its rows."""
    with python("-m", "benchmarks.accelerator", *arguments, "--out", out, **environment) as process:
        printed = "".join(process.communicate(timeout=1500))
    path = out / "benchmark.json"
    return process.returncode, printed, path.exists() and json.loads(path.read_text())["rows"]


@pytest.mark.slow
def test_every_column_is_timed_and_checked_in_every_case(stand_in, tmp_path):
    log = tmp_path / "log"
    code, printed, rows = benchmark(
        tmp_path, *SMALL, "--runs", 35, **stand_in, STAND_IN_LOG=str(log)
    )
    assert code == 0, printed
    columns = ["cores", *WIDTHS, "xla", "xla_no_lanes"]
    cases = [
        *itertools.product(["ucbvi", "psrl"], ["river_swim", "menard"]),
        ("lsvi_ucb", "linear"),
    ]
    found = [(x["column"], (x["agent"], x["workload"])) for x in rows]
    assert sorted(found) == sorted(itertools.product(columns, cases))
    assert all(x["episodes_a_second"] > 0 and x["compared"] >= 2 for x in rows)
    assert all(x["same_bits"] and "stand-in" in x["on"] for x in rows if x["column"] in WIDTHS)
    assert {json.loads(x)["block"][1] for x in log.read_text().splitlines()} == set(cuda.WARPS)
    assert f"| Agent | Workload | Runs | {' | '.join(columns)} |" in printed
    assert printed.count("| 35 |") == 5


@pytest.mark.slow
def test_a_gpu_with_wrong_bits_fails_it(stand_in, tmp_path):
    words = "--quick", "cores", "W=1", *SMALL, "--runs", 40, 8
    code, printed, rows = benchmark(tmp_path, *words, **stand_in, STAND_IN_WRONG_BIT="1")
    assert code == 1 and "These columns failed a check: W=1." in printed
    assert [(x["runs"], x["passed"]) for x in rows] == [(8, 1), (40, 1), (8, 0), (40, 0)]


@pytest.mark.slow
def test_it_ends_when_its_time_is_up_and_names_a_wrong_word(tmp_path):
    code, printed, rows = benchmark(tmp_path / "wrong", "ucrl2")
    assert code == 2 and "unknown: ucrl2. Choose from: lsvi_ucb, psrl" in printed and not rows
    code, printed, rows = benchmark(tmp_path, "--minutes", 0, CUDA_VISIBLE_DEVICES="")
    assert code == 0 and [x["missing"] for x in rows] == ["no time"] * 3 * 15
    assert "| `psrl` | menard | 65,536 | no time | no time | no time |" in printed


BY_HAND = """
import types, numpy as np, pandas as pd
from benchmarks.accelerator import Stopwatch, verdict

class Part:
    def __init__(self, *seeds): self.seeds = np.array(seeds)
    def __len__(self): return len(self.seeds)

watch, first, second = Stopwatch(), Part(0, 1, 2), Part(17, 18)
for part, now, done in (first, 5, 1), (second, 6, 1), (first, 7, 101), (second, 10, 41):
    records = [np.full((len(part), 1), 0.5, np.float32)]
    chunk = types.SimpleNamespace(part=part, done=done, episodes=[1] * (done == 1), records=records)
    watch.add(chunk, now)
assert watch.rate() == 3 * 100 / 2 + 2 * 40 / 4
off = pd.DataFrame({1: np.float32([0.5, 0.50000006])}, index=[0, 17])
print(*(verdict(watch.regrets, off, engine)["passed"] for engine in ("kernel", "xla")))
"""


@pytest.mark.slow
def test_a_rate_and_a_verdict_by_hand():
    assert finish(python("-c", BY_HAND)) == "False True\n"
