"""Who owns what: a process its constants, and compiled code its share of LLVM."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_rl.engines.kernel import cpu, cuda
from jaxopt_rl.engines.kernel.compiler import Compilation
from tests.engines.driving import case_of, on_kernel, on_xla
from tests.support import finish, python

NUMBERS = np.arange(6, dtype=np.float32).reshape(3, 2)


def jitted(w):
    return jax.jit(lambda x: x * w)


# Each gives a function that multiplies by `w`.
HOLDERS = {
    "a constant": lambda w: lambda x: x * w,
    "a literal": lambda w: lambda x: x * w[:1].reshape(()),
    "a view in a JAX array": lambda w: jitted(jax.device_put(w, may_alias=True)),
    "a jitted function": jitted,
    "a branch": lambda w: lambda x: lax.cond(x[0] > 1, jitted(w), jitted(w), x),
    "a loop": lambda w: lambda x: lax.fori_loop(0, 1, lambda _, y: jitted(w)(y), x),
    "a solver": lambda w: (
        lambda x: lax.custom_linear_solve(lambda y: y / w, x, lambda _, y: jitted(w)(y))
    ),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_process_keeps_the_values_that_it_was_traced_with(name):
    w = cpu._aligned(2).view(np.float32)  # XLA does not copy an aligned array
    w[:] = 2
    case = case_of(HOLDERS[name](w), [], [NUMBERS])
    w[:] = 50
    for engine in on_kernel, on_xla:
        np.testing.assert_array_equal(engine(case)[0][:, 0], 2 * NUMBERS)


def test_a_process_outlives_the_arrays_that_it_was_traced_with():
    w = jnp.array([2.0, 3.0])
    case = case_of(lambda x: x * w, [], [NUMBERS])
    w.delete()
    np.testing.assert_array_equal(on_kernel(case)[0][:, 0], NUMBERS * [[2, 3]])


def collect_code_in_cycles():
    """In a process of its own, which freeing anything twice would kill."""
    process = case_of(lambda x: x + 1, [], [NUMBERS]).process
    compilation = Compilation(process, cpu.host().target)
    gc.disable()  # so that the collector meets the parts in the order of their making
    for _ in range(5):
        code = cpu.MachineCode(compilation, cpu.host(), ["start", "advance"], {})
        code.cycle, alive = code, weakref.ref(code)
        del code
        gc.collect()
        assert alive() is None


@pytest.mark.slow
def test_code_that_dies_in_a_cycle_is_freed_once():
    code = "from tests.engines.test_ownership import *; collect_code_in_cycles(); print('ended')"
    assert finish(python("-c", code)) == "ended\n"


@pytest.mark.slow
def test_code_that_lives_until_exit_goes_quietly():
    code = """
import jaxopt_rl as rl
rl.sweep({"a": rl.agents.ucbvi()}, {"e": rl.envs.river_swim(3, 2)}, seeds=1, num_episodes=1)
"""
    assert python("-c", code).communicate(timeout=300) == ("", "")


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_malformed_module_is_an_exception(target, monkeypatch):
    """It parses, but a value is used ahead of its definition."""
    process, text = case_of(lambda x: x + 1, [], [NUMBERS]).process, Compilation.text
    wrong = "\ndefine i32 @wrong() {\n%a = add i32 %b, 1\n%b = add i32 1, 1\nret i32 %a\n}"
    monkeypatch.setattr(Compilation, "text", lambda *arguments: text(*arguments) + wrong)
    with pytest.raises(RuntimeError, match="does not dominate"):
        if target == "cpu":
            cpu.MachineCode(Compilation(process, cpu.host().target), cpu.host(), ["setup"], {})
        else:
            cuda.ptx(Compilation(process, cuda.target(1)), {})
