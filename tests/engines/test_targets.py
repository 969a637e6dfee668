"""The same bits at every width, with every instruction set, and in PTX."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn, random

from jaxopt_rl.engines.kernel import cuda, driver, gpu
from jaxopt_rl.engines.kernel.compiler import Compilation
from tests.engines.driving import RUNS, assert_same_bits, case_of, on_kernel, played, processors
from tests.engines.functions import BINARY, arguments, every_function
from tests.engines.programs import random_case
from tests.support import finish, python


def rounding():
    """Here the order of a sum, and whether a product is fused with it, would show."""

    def function(w, x):
        draws = random.normal(random.key(x.argmax()), x.shape)
        halved = lax.while_loop(lambda y: y.var() > 0.01, lambda y: y * 0.7 + w[0] / 99, x[0])
        square = x @ w.T / 70 + jnp.eye(3)
        return x.sum(), x * w - draws, nn.softmax(x), x.cumsum(1), halved, jnp.linalg.inv(square)

    w, *x = np.random.default_rng(0).normal(size=(RUNS + 1, 3, 70)).astype(np.float32)
    return case_of(function, [w], [np.stack(x)])


def edge_cases():
    """What processors disagree on: NaN, zeros' signs, subnormals, overflow and long shifts."""

    def function(x, y):
        results = [f(x, y) for f in (lax.max, lax.min, lax.div, lax.mul, lax.nextafter)]
        results += [jnp.signbit(-(x / y)), *lax.top_k(-jnp.stack([x - y, x * y]), 1)]
        results += [lax.sqrt(x), lax.floor(x), lax.round(x), (x - y).view(jnp.int32), x + 0 * y]
        for dtype in jnp.int32, jnp.uint32, jnp.int8, jnp.uint16:
            a, b = x.astype(dtype), y.astype(dtype)
            results += [lax.div(a, b), lax.rem(a, b), a << b, a >> b, lax.clz(a), a.astype(float)]
        return results

    return case_of(function, [], arguments(BINARY[0], 512))


def wild_indices():
    def function(w, x, i):
        reads = [y.at[i, ~i].get(mode="promise_in_bounds") for y in (w, x)]
        writes = x.at[i].set(1, mode="promise_in_bounds"), lax.dynamic_update_slice(x, w[:2], i)
        return reads, writes, lax.dynamic_slice(w, i, (2, 2)), x.ravel()[i.astype(jnp.uint32)]

    rng = np.random.default_rng(0)
    w, *x = rng.normal(size=(RUNS + 1, 9, 9)).astype(np.float32)
    indices = rng.choice(np.int32([-(2**31), -(2**20), -10, 8, 9, 2**26, 2**31 - 1]), (RUNS, 2))
    return case_of(function, [w], [np.stack(x), indices])


NAMED = {x.__name__: x for x in (rounding, edge_cases, wild_indices, every_function)}
QUICK = ["edge_cases", "wild_indices", "100", "101"]
SLOW = ["rounding", "every_function", *map(str, range(102, 114))]


def case_named(name):
    return NAMED[name]() if name in NAMED else random_case(int(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_on_each_processor(name):
    case = case_named(name)
    first, *others = (on_kernel(case, processor) for processor in processors())
    for other in others:
        assert_same_bits(other, first)


def compare_with_the_gpu(names):
    """In a process of its own. The stand-in faults if an access leaves its allocation."""
    for name in names:
        case = case_named(name)
        compilation = Compilation(case.process, cuda.target(1))
        executable = gpu.executable(compilation, [case.shared], driver.gpus()[0])
        assert_same_bits(played(case, executable), on_kernel(case))
        print(name)


@pytest.mark.parametrize("names", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)])
def test_in_ptx(names, stand_in):
    code = f"from tests.engines.test_targets import *; compare_with_the_gpu({names})"
    assert finish(python("-c", code, **stand_in)).split() == names


@pytest.mark.parametrize("horizon", [8, pytest.param(32, marks=pytest.mark.slow)])
def test_a_loop_of_whole_bytes_of_passes_compiles(horizon):
    """LLVM's search for CRC loops never returned from this one. `finish` gives up on a hang."""
    script = f"""
import jaxopt_rl as rl
from benchmarks.compile_times import compilers
agent, mdp = rl.agents.ucbvi(), rl.envs.garnet(10, 3, 10, {horizon})
print(*(name for name, build in compilers(agent, mdp).items() if build()))
"""
    assert finish(python("-c", script)).split() == ["AVX2", "AVX-512", "PTX"]
