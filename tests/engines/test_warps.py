"""Warps that share a run's rows give the CPU's bits, with no race, on the stand-in for a GPU."""

import itertools
import os
import re
import subprocess
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxopt_rl as rl
from benchmarks.common import cell_for
from jaxopt_rl.engines.kernel import compiler, cpu, cuda, driver, gpu, memory, verifier, warps
from jaxopt_rl.engines.kernel.barriers import insert_barriers
from jaxopt_rl.engines.kernel.dependences import Dependences
from jaxopt_rl.engines.kernel.graph import REAL, Buffer, For, Region, Role, Setup, While
from jaxopt_rl.engines.kernel.indices import affine
from jaxopt_rl.engines.kernel.loads import loads_first
from jaxopt_rl.engines.kernel.statements import Assign, Barrier, element, walk
from tests.engines.driving import RUNS, Case, assert_same_bits, case_of, on_kernel, played
from tests.engines.programs import random_case
from tests.support import finish, python

A = rl.agents
SLOW = pytest.mark.slow
UNCACHED = {"JAX_ENABLE_COMPILATION_CACHE": "0"}  # these tests change the compiler


def sweeps():
    """Each run smooths a row for as long as its own data say, so the runs of a warp diverge."""

    def function(w, x):
        def smooth(carry):
            y, passes = carry
            return jnp.sqrt(jnp.roll(y, 1) ** 2 + w**2) / 2 + y[y.argmax() // 2] / 4, passes + 1

        y, passes = lax.while_loop(lambda c: c[1] < 3 * x[0] + 1, smooth, (x, 0))
        return y, passes, (y[:, None] * x[None]).max()

    w, *x = np.random.default_rng(0).normal(size=(RUNS + 1, 70)).astype(np.float32)
    return case_of(function, [w], [np.stack(x)])


def lone_work():
    """The first warp needs a large temporary, while the others may still be in the rows before."""

    def function(w, x):
        def step(total, scale):
            sums = lax.scan(lambda c, v: (c * scale + v,) * 2, total, x[:100])[1]
            return lax.scan(lambda c, v: (c / 2 + v, None), 0.0, sums, reverse=True)[0], None

        total, y = lax.scan(step, 0.0, w[:3])[0], jnp.sqrt(x**2 + w**2)
        return y * y[::-1], total

    w, *x = np.random.default_rng(0).normal(size=(RUNS + 1, 400)).astype(np.float32)
    return case_of(function, [w], [np.stack(x)])


def run_of(name):
    """Some episodes of an agent, in an MDP whose rows are worth splitting."""
    name, _, variant = name.partition(":")
    mdp = rl.envs.garnet(18, 2, 3, 3)
    options = {"replan": 1.5} if variant == "replan" else {}
    if name in ("lsvi_ucb", "lsvi_phe", "eleanor"):
        mdp = rl.envs.linear_mdp(18, 2, 5, 3)
        options |= {"starts": 2, "steps": 1} if name == "eleanor" else {}
    if name == "ucrl_vtr":
        mdp = rl.envs.linear_mixture(18, 2, 3, 3)
    if variant == "simulator":
        mdp = rl.envs.twin_rooms(2, 3)
    if name in ("opt_cmdp", "dope"):
        mdp = mdp.with_constraint([[0, 1]] * 18, 1)
        options |= {"baseline": 0, "baseline_cost": 0, "warm_up": 1} if name == "dope" else {}
    mdp = mdp.continuing() if variant == "endless" else mdp
    cell = cell_for(getattr(A, name)(**options), mdp, budget=5)
    seeds = np.arange(RUNS, dtype=np.int32)
    return Case(cell.program(0).process, cell.shared, [seeds], np.int32([0, 2, 5]))


def on_gpu(case, width):
    compilation = compiler.Compilation(case.process, cuda.target(width))
    return played(case, gpu.executable(compilation, [case.shared], driver.gpus()[0]))


def compare(names, widths):
    """In a process of its own. The random programs are small, so every loop is worth sharing."""
    for name in names:
        with pytest.MonkeyPatch.context() as patch:
            if name.isdigit():
                case = random_case(int(name))
                for constant, value in ("_BARRIER", 0), ("_LONG_PASS", 1), ("_GAIN", 1):
                    patch.setattr(warps, constant, value)
                patch.setattr(warps, "_REPEATED", (0, 10, 160)[int(name) % 3])
                for constant in ("_STACK", "_BLOCK")[int(name) % 4 :]:
                    patch.setattr(memory, constant, 0)
            else:
                by_hand = {"sweeps": sweeps, "lone_work": lone_work}
                case = by_hand[name]() if name in by_hand else run_of(name)
            expected = on_kernel(case)
            for width in widths:
                assert_same_bits(on_gpu(case, width), expected)
        print(name)


AGENTS = [x for x in A.__all__ if x not in ("optimistic", "neural_lsvi_ucb")]
VARIANTS = ["ucrl2:replan", "lsvi_ucb:replan", "psrl:endless", "lsvi_ucb:simulator"]
PROGRAMS = [str(seed) for seed in range(2000, 2000 + int(os.environ.get("RANDOM_PROGRAMS", 12)))]


@pytest.mark.parametrize(
    ("names", "widths"),
    [
        (["sweeps", "lone_work", "200", "201"], [4]),
        (["ucbvi:replan"], [16]),
        # tests/sweeps/test_gpu.py runs every agent at W = 1.
        *(pytest.param(AGENTS[k::6], [4, 16], marks=SLOW) for k in range(6)),
        pytest.param(VARIANTS, cuda.WARPS, marks=SLOW),
        *(pytest.param(PROGRAMS[k::2], cuda.WARPS, marks=SLOW) for k in range(2)),
    ],
)
def test_every_width_gives_the_cpus_bits(names, widths, stand_in):
    code = f"from tests.engines.test_warps import *; compare({names}, {widths})"
    assert finish(python("-c", code, **stand_in | UNCACHED), timeout=3000).split() == names


def without_a_barrier(setup, allocation):
    insert_barriers(setup, allocation)
    *_, last = (x for x in walk(setup) if isinstance(x, Barrier) and isinstance(x.parent, While))
    last.parent.body.remove(last)


def test_the_stand_in_catches_a_removed_barrier(stand_in):
    code = """
from tests.engines.test_warps import *
compiler.insert_barriers = without_a_barrier
on_gpu(sweeps(), 4)
"""
    process = python("-c", code, **stand_in | UNCACHED | {"JAXOPT_RL_VERIFY": ""})
    assert "race" in process.communicate(timeout=300)[1] and process.returncode


@pytest.mark.slow
def test_the_verifier_catches_each_removed_barrier_and_a_wrong_split():
    schedule = compiler.Schedule(run_of("ucbvi").process, cuda.target(4))
    setup, caught = schedule.setup, 0
    barriers = [x for x in walk(setup) if isinstance(x, Barrier)]
    for barrier in barriers:
        place = barrier.parent.body.index(barrier)
        barrier.parent.body.remove(barrier)
        try:
            verifier.check_warps(setup, schedule.allocation)
        except verifier.Malformed:
            caught += 1
        barrier.parent.body.insert(place, barrier)
    assert caught >= len(barriers) / 2 > 1  # another barrier covers for some
    rollout = next(x for x in walk(setup) if isinstance(x, For) and x.outputs and not x.reverse)
    rollout.role = Role.SPLIT
    with pytest.raises(verifier.Malformed, match=r"carries a dependence|stays with one warp"):
        verifier.check_warps(setup, schedule.allocation)


def test_the_listing_shows_the_rows_shared_and_the_values_where_the_block_sees_them():
    text = rl.kernel_text(A.ucbvi(), rl.envs.river_swim(50, 30), form="warps")
    stage = text[re.search(r"together for i\d+ in reversed\(range\(30\)\)", text).start() :]
    assert re.search(r"split for i\d+ in range\(50\)", stage) and "barrier" in stage
    assert re.search(r"varying f32\[50\], block", text)
    assert re.search(r"first for i\d+ in range\(30\)", text)  # the rollout


places = st.tuples(st.integers(0, 12), *[st.sampled_from([0, 1, 2, 3, 4, 6, 12, -1, -3])] * 3)


@settings(max_examples=500)
@given(st.lists(places, min_size=1, max_size=2), st.tuples(*[st.integers(2, 4)] * 3))
def test_no_two_passes_of_a_parallel_loop_write_one_word(positions, extents):
    setup, buffer = Setup(), Buffer(1000, REAL, region=Region.RUNS)
    loops = [setup]
    for extent in extents:
        loops[-1].body.append(For(loops[-1], extent))
        loops.append(loops[-1].body[0])
    for offset, *steps in positions:
        at = affine(100 + offset, zip(loops[1:], steps, strict=True))
        loops[-1].body.append(Assign(loops[-1], element(buffer, at), []))
    if Dependences(setup, lambda x: x).is_parallel(loops[2]):
        writers = {}
        for (offset, *steps), counters in itertools.product(positions, np.ndindex(*extents)):
            word = counters[0], offset + np.dot(steps, counters)
            assert writers.setdefault(word, counters[1]) == counters[1]


def test_a_load_stays_behind_a_store_that_it_may_read():
    lines = [
        "  %a = fdiv float %x, %y",
        "  store float %a, ptr addrspace(1) %p, align 4, !tbaa !1",
        "  %q = getelementptr i32, ptr addrspace(1) %p, i64 1",
        "  %b = load float, ptr addrspace(1) %q, align 4, !tbaa !2",
        "  %c = load float, ptr addrspace(1) %p, align 4, !tbaa !1",
        "  %i = fptosi float %a to i64",
        "  %r = getelementptr i32, ptr addrspace(1) %p, i64 %i",
        "  %d = load float, ptr addrspace(1) %r, align 4, !tbaa !2",
    ]
    assert loads_first("\n".join(lines)).splitlines() == [*lines[2:4], *lines[:2], *lines[4:]]


def test_in_the_sass_a_rows_loads_come_before_its_divisions(stand_in, tmp_path, monkeypatch):
    tools = Path(stand_in["STAND_IN_PTXAS"]).parent
    cell = cell_for(A.ucbvi(pooled=False), rl.envs.garnet(40, 4, 4, 20))
    compilation = compiler.Compilation(cell.program(0).process, cuda.target(1))

    def trips():
        """How often a division or a root is followed by a global load."""
        text = cuda.ptx(compilation, cpu.Tables(compilation, [cell.shared]).known)
        (tmp_path / "k.ptx").write_text(text)
        subprocess.check_call(
            [tools / "ptxas", "-arch=sm_90", "k.ptx", "-o", "k.cubin"], cwd=tmp_path
        )
        sass = subprocess.check_output([tools / "nvdisasm", "-c", tmp_path / "k.cubin"], text=True)
        # The subroutines for rare operands follow the kernel, and load nothing.
        order = "".join(x[0] for x in re.findall(r"\b(LDG|MUFU\.R)", sass))
        return order.count("ML")

    hoisted = trips()
    monkeypatch.setattr(cuda, "loads_first", lambda text: text)
    assert hoisted <= trips() - 3  # of a state's four actions, only the first still waits
