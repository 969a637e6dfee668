"""What is left of an accelerator's memory, and how much of it XLA's tiles take."""

import os

import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl import forks, preallocation
from jaxopt_rl.engines import hardware
from jaxopt_rl.engines.contract import Demand, Process
from jaxopt_rl.engines.xla.engine import Xla
from tests.support import finish, python

FIRST_USE = f"""
import os
os.environ.pop("{preallocation.SWITCH}", None)
before = dict(os.environ)
import jaxopt_rl as rl
assert rl.__version__ and not hasattr(rl, "_repr_html_") and dict(os.environ) == before
rl.draws
print(os.environ["{preallocation.SWITCH}"])
"""


@pytest.mark.slow
def test_preallocation_is_turned_off_by_the_first_use_and_not_by_the_import():
    assert finish(python("-c", FIRST_USE)) == "false\n"


def test_preallocation_is_left_to_a_user_who_chose_and_to_a_jax_that_has_started(monkeypatch):
    rl.envs.river_swim()
    monkeypatch.delenv(preallocation.SWITCH, raising=False)
    preallocation.decline()
    assert preallocation.is_default()  # so the sweep can still warn
    monkeypatch.setattr(forks, "jax_has_started", lambda: False)
    monkeypatch.setenv(preallocation.SWITCH, "true")
    preallocation.decline()
    assert os.environ[preallocation.SWITCH] == "true"


@pytest.mark.parametrize(("device", "host"), [(16, 1024), (64, 1024), (64, 16)])
def test_xlas_tile_follows_the_memory(device, host, monkeypatch):
    tpu = hardware.Device("tpu", "a TPU")
    monkeypatch.setattr(hardware, "xla_devices", lambda platform=None: [tpu])
    monkeypatch.setattr(hardware.Device, "free_bytes", lambda self: device * 2**30)
    monkeypatch.setattr(hardware, "host_memory", lambda: host * 2**30)
    megabyte = [np.zeros(2**18, np.float32)]
    process = Process(lambda _, own: own, lambda _, own, x, span: ([x[0] + 1], []), [], megabyte)
    engine = Xla.suited(process, Demand(10**6, 1, 1, 1, "auto", None, None), pytest.fail)
    needed = engine.memory(process, 10**6)
    assert 0.45 < max(needed.device / device, needed.host / host) / 2**30 <= 0.5
