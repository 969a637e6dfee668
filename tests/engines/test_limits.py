"""Programs that are very long, very large or empty, and loops that never end."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_rl.engines.contract import Cancelled, Group, Process, Unsupported
from jaxopt_rl.engines.kernel import cpu
from jaxopt_rl.engines.kernel.compiler import Compilation
from jaxopt_rl.engines.kernel.rules import write_of
from jaxopt_rl.engines.xla import batches
from tests.engines.driving import Case, assert_close, case_of, on_kernel, on_xla
from tests.support import finish, python

NUMBERS = np.arange(5, dtype=np.int32)


def chain(x, library):
    for k in range(1250):
        x = library.maximum(x * 3 + k, -(2**30)) ^ k
    return x


def look_ups(i, library):
    table = library.arange(50, dtype=np.int32) * 7 % 50 + i % 1
    for _ in range(300):
        i = table[i]
    return i


def large(i, library):
    x = library.arange(2**19, dtype=np.int32) ^ i
    return library.cumsum(x, dtype=np.int32)[::-1][i]


def settings():
    return sys.getrecursionlimit(), threading.stack_size(), dict(jax.config.values), np.geterr()


def in_a_small_thread(function):
    """In a process of its own, which an overflow would kill."""
    case, before = case_of(lambda i: function(i, jnp), [], [NUMBERS]), settings()
    threading.stack_size(2**19)  # as on macOS
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(on_kernel, case).result()[0][:, 0]
    assert threading.stack_size(0) == 2**19 and settings() == before
    np.testing.assert_array_equal(found, [function(i[None], np).item() for i in NUMBERS])


def is_never_entered():
    """In a process of its own, which is killed if it hangs."""

    def function(zero, x):
        def endless():
            return lax.while_loop(lambda k: k >= 0, lambda k: k * zero, zero)

        def within_a_scan():
            return lax.scan(lambda total, _: (total + endless(), None), zero, length=2)[0]

        passes = lax.fori_loop(0, zero, lambda _, y: y + endless(), x)
        return passes + lax.cond(zero > 0, within_a_scan, lambda: zero)

    case = case_of(function, [np.int32(0)], [NUMBERS])
    np.testing.assert_array_equal(on_kernel(case)[0][:, 0], NUMBERS)


def spins(i):
    """For ever in some runs, and not at all in the others."""
    return lax.while_loop(lambda k: k > 2, lambda k: k | 1, i)


def counts_for_ages(i):
    def count(_, k):
        return lax.fori_loop(0, 2**30, lambda n, k: k * k + n, k)

    return lax.fori_loop(0, 2**30, count, i)


def process_of(start, step):
    return Process(
        lambda shared, own: [start(own[0])],
        lambda shared, own, state, span: ([step(state[0])], state),
        [],
        [NUMBERS[0]],
    )


def is_cancelled():
    """In a process of its own, which is killed if it hangs."""
    for start, step in (abs, spins), (spins, abs), (abs, counts_for_ages):
        compilation, shared = Compilation(process_of(start, step), cpu.host().target), []
        executable = cpu.executable(compilation, [shared], cpu.host())
        batch = executable([Group(shared, [NUMBERS])])
        threading.Timer(0.2, batch.cancel).start()
        for call in lambda batch=batch: batch.advance(NUMBERS[:2]), batch.states:
            with pytest.raises(Cancelled):
                call()
        if step is spins:  # the code's other batches go on
            other = executable([Group(shared, [NUMBERS[:3]])])
            other.advance(NUMBERS[:2])
            np.testing.assert_array_equal(other.states()[0][0], NUMBERS[:3])


def is_left_behind_on_xla():
    """Nothing stops it, but in a daemon thread it lets Python exit."""

    def costly(i):  # so that XLA runs it in a thread of its own
        return spins(i + (jnp.sin(jnp.arange(10**5) * i).sum() > 1e9))

    def play(executable, advances):
        batch = executable([Group([], [NUMBERS])])
        if advances:
            batch.advance(NUMBERS[:2])

    processes = process_of(costly, abs), process_of(abs, costly)
    executables = [batches.executable(x, len(NUMBERS), jax.devices("cpu")[0]) for x in processes]
    for arguments in zip(executables, (False, True), strict=True):
        thread = threading.Thread(target=play, args=arguments, daemon=True)
        thread.start()
        thread.join(0.3)
        assert thread.is_alive()


IN_A_PROCESS = {
    "no stack overflows": "[in_a_small_thread(f) for f in (chain, look_ups, large)]",
    "an endless loop is not hoisted": "is_never_entered()",
    "an endless loop is cancelled": "is_cancelled()",
    "an endless loop does not delay the exit": "is_left_behind_on_xla()",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_A_PROCESS)
def test_in_a_process(name):
    code = f"from tests.engines.test_limits import *; {IN_A_PROCESS[name]}; print('ended')"
    assert finish(python("-c", code)) == "ended\n"


def test_a_program_that_does_nothing():
    assert on_kernel(case_of(lambda i: jnp.zeros((0, 3)), [], [NUMBERS]))[0].shape == (5, 1, 0, 3)


def test_an_array_too_large_to_index_is_refused():
    with pytest.raises(Unsupported, match="too large"):
        on_kernel(case_of(lambda i: (jnp.arange(2**30) ^ i).at[i].set(0)[i + 1], [], [NUMBERS]))


@pytest.mark.parametrize("changer", ["start", "step"])
def test_one_function_changes_a_table_that_the_other_reads(changer):
    def entry(name, shared, i):
        table = jnp.concatenate([shared[0], -shared[0]])
        return [(table.at[1].add(5) if name == changer else table)[i]]

    process = Process(
        lambda shared, own: entry("start", shared, *own),
        lambda shared, own, state, span: (state, entry("step", shared, *own)),
        [NUMBERS],
        [NUMBERS[0]],
    )
    case = Case(process, [NUMBERS], [NUMBERS], NUMBERS[:2])
    assert_close(on_kernel(case), on_xla(case))


@pytest.mark.parametrize("size", [3, 100], ids=["stack", "scratch"])
def test_a_read_before_a_write_would_show(size, monkeypatch):
    """With a compiler that forgets to begin its loops."""

    def function(x):
        return lax.fori_loop(0, 2, lambda _, y: y + x, x).sum()

    def unwritten(g, parent, values):
        return [write_of(x).buffer for x in values]

    monkeypatch.setattr("jaxopt_rl.engines.kernel.lowering._initial_carries", unwritten)
    monkeypatch.delenv("JAXOPT_RL_VERIFY")  # the verifier would catch it first
    assert np.isnan(on_kernel(case_of(function, [], [np.ones((5, size), np.float32)]))).all()
