"""Sweeps on the stand-in for NVIDIA's driver. It shows that they are right, not how fast."""

import collections
import json
import re
import signal
import types

import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.engines.kernel import gpu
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


@pytest.mark.parametrize(
    "names", [QUICK, *(pytest.param([name], marks=pytest.mark.slow) for name in OTHERS)], ids=str
)
def test_every_agent_gives_the_cpus_bits(names, stand_in):
    assert finish(python("-c", EVERY_AGENT, *names, **stand_in)).split() == names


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


FIRST_LINE = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import jaxopt_rl as rl
from tests.support import layout_of
agents = rl.grid(rl.agents.ucbvi, scale=[0.1, 1])
layout = layout_of(agents, rl.grid(rl.envs.river_swim), seeds=10**5, num_episodes=1)
print(layout.places(layout.cells))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blocked", "environment", "place", "advice"),
    [
        ((), {}, "1 x stand-in", 0),
        ((), {"JAX_PLATFORMS": "cpu"}, "the CPU", 0),
        ((), {"CUDA_VISIBLE_DEVICES": ""}, "the CPU", 0),
        (("cuda.bindings.driver",), {}, "the CPU", 1),
    ],
)
def test_a_wide_job_takes_the_gpu_or_says_why_not(blocked, environment, place, advice, stand_in):
    with python("-c", FIRST_LINE, *blocked, **stand_in | environment) as process:
        printed, errors = process.communicate(timeout=200)
    assert printed.startswith(place)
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
    verdicts = {
        line[:13]: line.endswith(" ok") for line in lines if line.startswith(("kernel", "xla"))
    }
    assert verdicts == {"kernel  CPU  ": True, "kernel  GPU 0": not broken, "xla     CPU  ": True}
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
