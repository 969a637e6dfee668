"""Running a function of one run on each engine, and comparing what comes out."""

from typing import NamedTuple

import jax
import numpy as np
from llvmlite import binding

from jaxopt_rl.engines.contract import Group, Process
from jaxopt_rl.engines.jaxprs import evaluate
from jaxopt_rl.engines.kernel import cpu
from jaxopt_rl.engines.kernel.compiler import Compilation
from jaxopt_rl.engines.xla.lanes import runs_last

RUNS = 19  # more than a vector, and not a whole number of them
# Compiling takes nearly all of the time.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    _QUICKLY["xla_cpu_use_fusion_emitters"] = False


class Case(NamedTuple):
    """A process with its arrays. `own` has a first axis of runs."""

    process: Process
    shared: list
    own: list
    edges: np.ndarray


def case_of(function, shared, own):
    """One step that records `function(*shared, *own)`."""

    def step(shared, own, state, span):
        return [], jax.tree.leaves(function(*shared, *own))

    process = Process(lambda shared, own: [], step, shared, [x[0] for x in own])
    return Case(process, shared, own, np.arange(2, dtype=np.int32))


def played(case, executable):
    """The records [runs, steps, ...], and then the last state."""
    batch = executable([Group(case.shared, case.own)])
    results = [*batch.advance(case.edges)[0], *batch.states()[0]]
    batch.close()
    return results


def on_kernel(case, processor=None):
    processor = processor or cpu.host()
    compilation = Compilation(case.process, processor.target)
    return played(case, cpu.executable(compilation, [case.shared], processor))


def quickly(function):
    return jax.jit(function, compiler_options=_QUICKLY)


def on_xla(case, wrap=lambda function: function):
    """What `played` gives, by `jax.jit(jax.vmap(wrap(...)))`."""
    process, size = case.process, len(case.process.state)

    def run(shared, own, spans):
        def step(state, span):
            results = evaluate(process.step, *shared, *own, *state, span)
            return results[:size], results[size:]

        state, records = jax.lax.scan(step, evaluate(process.start, *shared, *own), spans)
        return [*records, *state]

    arguments = case.shared, case.own, np.stack([case.edges[:-1], case.edges[1:]], -1)
    return list(map(np.asarray, quickly(jax.vmap(wrap(run), (None, 0, None)))(*arguments)))


def on_lanes(case):
    return on_xla(case, runs_last)


def processors():
    """Each width on this processor, and each older instruction set that it can run."""
    host = cpu.host()
    found = [host._replace(lanes=lanes) for lanes in (16, 8, 4, 1)]
    if binding.get_process_triple().startswith("x86_64"):
        found.append(cpu.Processor("x86-64", "", 4))
        if {"+avx2", "+fma"} <= set(host.features.split(",")):
            found.append(cpu.Processor("x86-64", "+avx2,+fma", 8))
    return found


def assert_close(actual, expected, tolerance=0.0):
    """Floats may differ by `tolerance`, relatively or absolutely. All else is equal.

    With no tolerance, so are the signs of zeros.
    """
    for k, (x, y) in enumerate(zip(actual, expected, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), f"result {k}"
        if tolerance and jax.dtypes.issubdtype(x.dtype, np.floating):
            x, y = x.astype(float), y.astype(float)
            np.testing.assert_allclose(x, y, tolerance, tolerance, err_msg=f"result {k}")
        else:
            np.testing.assert_array_equal(x, y, f"result {k}")
            signs = (np.signbit(z) & (z == 0) for z in (x, y))
            np.testing.assert_array_equal(*signs, f"the negative zeros of result {k}")


def assert_same_bits(actual, expected):
    for k, (x, y) in enumerate(zip(actual, expected, strict=True)):
        np.testing.assert_array_equal(*(z.view(f"u{z.itemsize}") for z in (x, y)), f"result {k}")
