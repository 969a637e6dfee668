"""Sweeps on the stand-in for NVIDIA's driver. It shows that they are right, not how fast."""

import collections
import json
import os
import random
import re
import signal
import threading
import types

import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.engines import dispatch, hardware, threads
from jaxopt_rl.engines.kernel import cuda, driver, gpu
from tests.support import ROOT, finish, python
from tests.sweeps.test_processes import SLOWLY, wait_for_a_new_checkpoint

MACHINE = ROOT / "examples/models/machine.csv"
JOB = "run", MACHINE, "--horizon", 10, "--agent", "ucrl2", "--seeds", 40, "--episodes", 30


def on_cpu(seeds=40, episodes=30):
    envs = {"e": rl.load_mdp(MACHINE, horizon=10)}
    return rl.sweep({"a": rl.agents.ucrl2()}, envs, seeds=seeds, num_episodes=episodes).regret


def launches(log):
    return [x for x in map(json.loads, log.read_text().splitlines()) if x["kernel"] == "advance"]


@pytest.mark.slow
def test_the_command_line_gives_the_cpus_bits(stand_in, tmp_path):
    printed = finish(
        python("-m", "jaxopt_rl", *JOB, "--device", "gpu", "--out", tmp_path, **stand_in)
    )
    assert printed.startswith("Running on 1 x stand-in, not a GPU (kernel engine).\n")
    data = rl.load_results(tmp_path)
    assert (data.device, data.engine) == ("stand-in, not a GPU", "kernel")
    np.testing.assert_array_equal(data.regret, on_cpu())


EVERY_AGENT = """
import sys, warnings
import numpy as np
import jaxopt_rl as rl
from tests.test_engines import agent_and_mdp, measure
warnings.simplefilter("error")
for name in sys.argv[1:]:
    agent, mdp = agent_and_mdp(name)
    options = {"seeds": 5, "num_episodes": 70 if name == "lsvi_ucb" else 9, "measure": measure}
    cpu, gpu = (rl.sweep({"a": agent}, {"e": mdp}, device=x, **options) for x in ("cpu", "gpu"))
    assert gpu.device.startswith("stand-in") and cpu.equals(gpu), name
    print(name)
"""
QUICK = ["ucbvi"]
OTHERS = sorted({*rl.agents.__all__, "continuing"} - {*QUICK, "optimistic", "neural_lsvi_ucb"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [QUICK, *(pytest.param([name], marks=pytest.mark.slow) for name in OTHERS)], ids=str
)
def test_every_agent_gives_the_cpus_bits(names, stand_in):
    assert (
        finish(python("-c", EVERY_AGENT, *names, **stand_in, JAXOPT_RL_WARPS="1")).split() == names
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("switch", "message"),
    [
        ("STAND_IN_WRONG_BIT", "its first episodes differ from the CPU's"),
        pytest.param(
            "STAND_IN_NO_MODULES", "CUDA_ERROR_INVALID_PTX (ptxas fatal", marks=pytest.mark.slow
        ),
    ],
)
def test_a_gpu_that_fails_its_trial_is_left_out(switch, message, stand_in, tmp_path):
    arguments = "-m", "jaxopt_rl", *JOB, "--device", "gpu", "--out", tmp_path
    with python(*arguments, **stand_in, **{switch: "1"}) as process:
        assert message in process.communicate(timeout=200)[1]
    data = rl.load_results(tmp_path)
    assert data.device == "cpu"
    np.testing.assert_array_equal(data.regret, on_cpu())


@pytest.mark.slow
def test_a_fault_in_mid_run_keeps_the_checkpoints(stand_in, tmp_path):
    arguments = "-c", SLOWLY, *JOB, "--out", tmp_path, "--checkpoint-seconds", 0
    with python(*arguments, "--device", "gpu", **stand_in, STAND_IN_FAULT_AT="12") as process:
        errors = process.communicate(timeout=200)[1]
    assert "Error: The GPU failed" in errors and "--device cpu" in errors
    assert list(tmp_path.glob("checkpoints/*.ckpt"))
    finish(python(*arguments))
    np.testing.assert_array_equal(rl.load_results(tmp_path).regret, on_cpu())


@pytest.mark.slow
def test_four_gpus_share_an_experiment_which_is_killed_and_resumes_on_the_cpu(stand_in, tmp_path):
    job = "sweep", ROOT / "examples/experiment.toml", "--seeds", 128, "--episodes", 12
    four, log = stand_in | {"STAND_IN_DEVICES": "4"}, tmp_path / "log"
    finish(python("-m", "jaxopt_rl", *job, "--out", tmp_path / "cpu"))
    job += "--checkpoint-seconds", 0
    with python(
        "-c", SLOWLY, *job, "--out", tmp_path / "out", "--device", "gpu", **four
    ) as process:
        try:
            for _ in range(3):
                wait_for_a_new_checkpoint(process, tmp_path / "out")
        finally:
            process.send_signal(signal.SIGKILL)
        process.communicate()
    finish(python("-m", "jaxopt_rl", *job, "--out", tmp_path / "out", "--device", "cpu"))
    arguments = "-m", "jaxopt_rl", *job, "--out", tmp_path / "gpu", "--device", "gpu"
    finish(python(*arguments, **four, STAND_IN_LOG=str(log)))
    for name in "out", "gpu":
        xr.testing.assert_equal(rl.load_results(tmp_path / name), rl.load_results(tmp_path / "cpu"))
    loads = collections.Counter()
    for launch in launches(log):
        loads[launch["device"]] += launch["instructions"]
    assert max(loads.values()) <= 1.25 * loads.total() / 4
    assert max(x["blocks"] for x in launches(log)) == 3  # a grid of three, in one launch


def in_a_process(function, stand_in, tmp_path, **environment):
    """Returns its launches of `advance`."""
    code = f"from tests.sweeps.test_gpu import *; {function.__name__}(ROOT / {str(tmp_path)!r})"
    log = tmp_path / "log"
    finish(python("-W", "error", "-c", code, **stand_in, STAND_IN_LOG=str(log), **environment))
    return launches(log)


def visited(state, mdp):
    return {"visited": (state.visits > 0).sum()}


def small_sweep(device, **options):
    players = rl.grid(rl.agents.ucbvi, scale=[0.03, 0.1]), {"e": rl.envs.river_swim(3, 3)}
    sizes = {"seeds": 75, "num_episodes": 120, "budget": 200, "records": range(5, 201, 5)}
    return rl.sweep(*players, device=device, **sizes | options)


def share_the_work(folder):
    """A short job, and then one that counts as long, whose runs move at random."""
    expected = small_sweep("cpu", final=visited)
    dispatch.LONG_SECONDS = np.inf
    assert small_sweep("auto", final=visited).device == "cpu"
    assert "_context" not in vars(hardware.gpus().usable[0].handle)

    def surplus(self, play):
        if play.build.movable:  # the first block stays
            return max(min(chance.choice([0, 0, 7, 40]), play.job.runs() - 20), 0)
        return play.job.runs() * (chance.random() < 0.3)

    chance, take, start = random.Random(0), dispatch.Dispatcher.take, threads.start
    dispatch.LONG_SECONDS, dispatch.Dispatcher.surplus = 0, surplus
    # The cores wait for the GPU's code, and the GPU for that of its other widths.
    dispatch.Dispatcher.take = lambda self, place: take(self, place) if self._room else None
    dispatch.Dispatcher.worth_tuning = lambda self, play: True
    gpu.GpuBatch.most_episodes = lambda self: 4
    threads.start = lambda f, *x, **y: f(*x) if f.__name__ == "_compile" else start(f, *x, **y)
    shared = small_sweep("auto", final=visited, out=folder / "out")
    assert shared.equals(expected) and "cpu" in shared.device and "stand-in" in shared.device
    dispatch.Dispatcher.take = take
    more = small_sweep("cpu", final=visited, num_episodes=200, out=folder / "out")
    assert more.equals(small_sweep("cpu", final=visited, num_episodes=200))


@pytest.mark.slow
def test_runs_move_between_cores_and_widths_and_keep_their_bits(stand_in, tmp_path):
    found = in_a_process(share_the_work, stand_in, tmp_path)
    assert {x["block"][1] for x in found if x["blocks"] > 1} == set(cuda.WARPS)
    assert len({x["blocks"] for x in found}) > 2  # the batch has shrunk


def beside_a_display(folder):
    """The clock counts instructions. At its rate, the watchdog allows 0.25 seconds."""
    rate = int(os.environ["STAND_IN_WATCHDOG"]) / 0.25
    gpu.clock = lambda: sum(x["instructions"] for x in launches(folder / "log")) / rate
    (folder / "log").touch()
    options = {"seeds": 200, "num_episodes": 10}
    assert small_sweep("gpu", **options).equals(small_sweep("cpu", **options))


@pytest.mark.slow
def test_a_watchdog_ends_no_launch(stand_in, tmp_path):
    card = {"STAND_IN_MULTIPROCESSORS": "2", "STAND_IN_NO_POOLS": "1", "JAXOPT_RL_WARPS": "1"}
    found = in_a_process(beside_a_display, stand_in, tmp_path, STAND_IN_WATCHDOG="600000", **card)
    each = max(x["instructions"] / x["blocks"] for x in found)
    assert 14 * each > 600_000 and 2 < max(x["blocks"] for x in found) < 14


def five_at_once(folder):
    """No program's kernel is waited for until all five have been launched."""
    together, launch = threading.Barrier(5, timeout=200), driver.Stream.launch

    def launch_and_meet(self, module, name, blocks, *arguments):
        launch(self, module, name, blocks, *arguments)
        if name == "start" and blocks > 1:
            together.wait()

    driver.Stream.launch = launch_and_meet
    envs = {str(n): rl.envs.river_swim(3, n) for n in range(1, 6)}
    card = hardware.gpus().usable[0].handle
    rl.sweep({"a": rl.agents.ucb_q()}, envs, seeds=40, num_episodes=2, device="gpu")
    stacks = max(json.loads(x)["stack"] for x in (folder / "log").read_text().splitlines())
    assert card.free_bytes() == card.total_bytes - stacks * 132 * 2048


@pytest.mark.slow
def test_five_programs_have_a_stream_each_and_give_their_memory_back(stand_in, tmp_path):
    found = in_a_process(five_at_once, stand_in, tmp_path)
    assert len({x["stream"] for x in found if x["blocks"] == 2}) == 5
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert max(x["in_flight"] for x in lines) == 5


FIRST_LINE = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import jaxopt_rl as rl
from jaxopt_rl.engines import hardware
from tests.support import layout_of
hardware.cores = lambda: 2
agents = rl.grid(rl.agents.ucbvi, scale=[0.1, 1])
layout = layout_of(agents, rl.grid(rl.envs.river_swim), seeds=10**5, num_episodes=1)
print(layout.places(layout.cells))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blocked", "environment", "place", "advice"),
    [
        ((), {}, "with 1 x stand-in, not a GPU where that gains (kernel engine)", 0),
        ((), {"JAX_PLATFORMS": "cpu"}, "the CPU, 2 cores (kernel engine)", 0),
        ((), {"CUDA_VISIBLE_DEVICES": ""}, "the CPU, 2 cores (kernel engine)", 0),
        (("cuda.bindings.driver",), {}, "the CPU, 2 cores (kernel engine)", 1),
    ],
)
def test_a_job_may_take_the_gpu_or_says_why_not(blocked, environment, place, advice, stand_in):
    with python("-c", FIRST_LINE, *blocked, **stand_in | environment) as process:
        printed, errors = process.communicate(timeout=200)
    assert printed.strip().endswith(place)
    assert errors.count('pip install "cuda-bindings>=13"') == advice


@pytest.mark.slow
@pytest.mark.parametrize("broken", [False, True])
def test_doctor(broken, stand_in, tmp_path):
    switch = {"STAND_IN_WRONG_BIT": "1"} if broken else {}
    with python(
        "-m", "jaxopt_rl", "doctor", **stand_in, **switch, XDG_CACHE_HOME=str(tmp_path)
    ) as x:
        lines = x.communicate(timeout=200)[0].splitlines()
    assert x.returncode == broken
    verdicts = [(x[:13], x.endswith(" ok")) for x in lines if x.startswith(("kernel", "xla"))]
    on_gpu = [("kernel  GPU 0", not broken)] * len(cuda.WARPS)
    assert verdicts == [("kernel  CPU  ", True), *on_gpu, ("xla     CPU  ", True)]
    assert 'pip install "jax[cuda13]"' in lines[-1]


class Card:
    """Its assembler needs `least` registers to spill none, and takes 200 if it may."""

    def __init__(self, least):
        self.least = least

    def load(self, text):
        found = re.search(r"advance\(a,\n b\)\s+\.maxnreg (\d+)\s+{", text)
        registers = int(found[1]) if found else 200
        local = 64 + 4 * max(self.least - registers, 0)
        return types.SimpleNamespace(usage={"advance": (registers, local)}.get)


@pytest.mark.parametrize(
    ("least", "warps", "taken"), [(100, 1, 128), (129, 4, 168), (169, 4, 200), (169, 16, 128)]
)
def test_registers_are_capped_where_none_spill_or_the_block_needs_it(least, warps, taken):
    text = ".visible .entry advance(a,\n b)\n{"
    assert gpu.load(text, Card(least), warps).usage("advance")[0] == taken
