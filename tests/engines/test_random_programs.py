"""Both engines give exactly what `jax.jit(jax.vmap(f))` gives, on programs that do not round."""

import os

import pytest

from jaxopt_rl.engines.kernel import cpu
from jaxopt_rl.engines.kernel.compiler import Schedule
from tests.engines.driving import assert_close, on_kernel, on_lanes, on_xla
from tests.engines.programs import random_case, seeds


@pytest.mark.parametrize("seed", seeds(quick=8, slow=10))
def test_equals_vmap(seed, capfd, monkeypatch):
    case = random_case(seed)
    expected = on_xla(case)
    assert_close(on_lanes(case), expected)
    capfd.readouterr()
    assert_close(on_kernel(case), expected)
    assert not capfd.readouterr().err  # LLVM prints its warnings
    # With no room on the stack, many more buffers take turns in scratch memory.
    monkeypatch.setattr("jaxopt_rl.engines.kernel.memory._STACK", 0)
    assert_close(on_kernel(case, cpu.host()._replace(lanes=1 + 3 * (seed % 2))), expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1000 + int(os.environ.get("RANDOM_PROGRAMS", 100))))
def test_the_kernel_equals_vmap(seed, monkeypatch):
    """Each program is compiled in one way only, which leaves time for many."""
    case = random_case(seed, size=(5, 8, 14)[seed % 3])
    if seed % 5 < 2:
        monkeypatch.setattr("jaxopt_rl.engines.kernel.memory._STACK", 0)
    processor = cpu.host()._replace(lanes=(16, 8, 4, 1)[seed % 4])
    assert_close(on_kernel(case, processor), on_xla(case))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_each_pass_keeps_its_promises_on_a_longer_program(seed, monkeypatch):
    """The verifier raises if not. Among its checks is that no position leaves its buffer."""
    monkeypatch.setenv("JAXOPT_RL_VERIFY", "1")
    Schedule(random_case(seed, size=20).process, cpu.host().target)
