"""Choosing engines and devices, and sharing the work."""

import collections
import types

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.cli.launch import own_gpus
from jaxopt_rl.engines import hardware
from jaxopt_rl.engines.kernel import driver
from jaxopt_rl.engines.workers import Pace, Workers
from jaxopt_rl.sweeps import resuming
from jaxopt_rl.sweeps.execution import jobs
from jaxopt_rl.sweeps.resuming import resume
from tests.support import layout_of, values_of

A, RIVER = rl.agents, {"river": rl.envs.river_swim(4, 6)}
ONE = {"ucbvi": A.ucbvi(scale=0.1)}


def layout(cells, seeds, **options):
    agents = rl.grid(A.ucbvi, scale=np.linspace(0.1, 1, cells))
    return layout_of(agents, RIVER, seeds=seeds, num_episodes=10, records=1, **options)


def places(found):
    return found.places(found.cells)


@pytest.mark.slow
@hypothesis.given(st.integers(1, 40), st.integers(1, 3000), st.integers(2, 9), st.booleans())
@hypothesis.example(1, 10_000, 8, True)
@hypothesis.example(32, 3, 8, True)
@hypothesis.example(2, 256, 7, False)
def test_shards_take_every_run_once_and_about_equally_many(cells, seeds, count, meet):
    out = "a folder that is never made" if meet else None
    shards = [layout(cells, seeds, shard=(index, count), out=out) for index in range(count)]
    for parts in zip(*(shard.seeds.values() for shard in shards), strict=True):
        assert sorted(np.concatenate(parts)) == list(range(seeds))
    loads = [sum(map(len, shard.seeds.values())) for shard in shards]
    if seeds >= 4 * count or (meet and cells >= 4 * count):
        assert max(loads) <= 1.25 * np.mean(loads)
    if not meet:  # users join those along the seeds
        assert all(
            len(x) == len(shard.shard_seeds) for shard in shards for x in shard.seeds.values()
        )


@pytest.fixture
def eight_gpus(monkeypatch):
    cards = [driver.Gpu(number, None, "a GPU", 9, 132, False, True, 2**30) for number in range(8)]
    gpus = [hardware.Device("gpu", "a GPU", card) for card in cards]
    monkeypatch.setattr(hardware, "xla_devices", lambda platform=None: gpus)
    monkeypatch.setattr(hardware, "gpus", lambda: hardware.Gpus(gpus))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr(hardware, "cores", lambda: 8)
    monkeypatch.setattr(hardware.Device, "free_bytes", lambda self: 2**34)


@pytest.mark.parametrize("engine", ["kernel", "xla"])
@pytest.mark.parametrize(("cells", "seeds"), [(1, 10_000), (3, 1000), (40, 256), (1, 200_000)])
def test_eight_gpus_get_equal_shares_and_little_padding(engine, cells, seeds, eight_gpus):
    found, loads = layout(cells, seeds, engine=engine), collections.Counter()
    todo = jobs(resume(found, None)[1], found.engine)
    for job in todo:
        loads[job.build.device] += job.build.engine.identity or sum(map(len, job.parts))
    assert cells * seeds <= loads.total() <= 1.01 * cells * seeds
    assert max(loads.values()) <= 1.25 * cells * seeds / 8
    assert engine == "xla" or len(todo) == 8  # a grid shares a launch


def test_even_a_narrow_shard_may_use_its_gpus(eight_gpus):
    found = layout(1, 2048, shard=(3, 8))
    assert places(found) == "the CPU, 8 cores, with 8 x a GPU where that gains (kernel engine)"
    assert places(layout(2, 64, device="cpu")) == "the CPU, 8 cores (kernel engine)"
    assert places(layout(2, 64, device="gpu")) == "8 x a GPU (kernel engine)"


def test_a_folder_does_not_hold_a_gpu_to_narrow_tiles_without_a_word(request, tmp_path):
    agents, sizes = rl.grid(A.ucbvi, scale=0.1), {"num_episodes": 10, "records": 1}
    rl.sweep(agents, RIVER, seeds=1, engine="xla", tile_size=256, out=tmp_path, **sizes)
    request.getfixturevalue("eight_gpus")
    with pytest.warns(UserWarning, match="begun in tiles of 256"):
        found = layout(1, 20_000, out=tmp_path)
    assert found.engine(found.cells[0]).width == 256


def test_jaxs_preallocation_is_named_where_it_cuts_a_launch(eight_gpus, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    layout(2, 64)
    with pytest.warns(UserWarning, match="XLA_PYTHON_CLIENT_PREALLOCATE=false"):
        layout(2, 10**6)


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_chosen_share_of_the_memory_is_no_cause_for_a_warning(name, eight_gpus, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    assert hardware.reservation()
    monkeypatch.setenv(name, "0.2")
    assert not hardware.reservation()


def test_a_driver_that_runs_out_of_memory_leaves_the_cpu(monkeypatch):
    def fail():
        raise MemoryError("the GPU is out of memory")

    monkeypatch.setattr(driver, "version", lambda: 13000)
    monkeypatch.setattr(driver, "gpus", fail)
    monkeypatch.setattr(hardware, "gpus", hardware._all_gpus.__wrapped__)
    with pytest.warns(UserWarning, match="ran out of memory as it started"):
        assert places(layout(1, 10**5)).startswith("the CPU")


@pytest.mark.parametrize("engine", ["kernel", "xla"])
def test_a_gpu_that_cannot_be_had_is_an_error(engine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(hardware, "xla_devices", lambda platform=None: [])
    with pytest.raises(ValueError, match=r"No GPU can be used|finds no GPU.*pip install"):
        rl.sweep(ONE, RIVER, seeds=1, num_episodes=1, engine=engine, device="gpu")


def test_code_that_the_kernel_cannot_compile_is_named_once():
    def bonus(visits, variance, remaining, log_term):
        return jnp.fft.fft(1 / visits).real

    agents = rl.grid(A.ucbvi, bonus=bonus, scale=[0.1, 1])
    with pytest.warns(UserWarning, match="cannot compile (fft|arrays of complex64)") as caught:
        assert rl.sweep(agents, RIVER, seeds=2, num_episodes=3).engine == "xla"
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"cannot compile (fft|arrays of complex64)"):
        rl.sweep(agents, RIVER, seeds=2, num_episodes=3, engine="kernel")


def test_x64_reaches_the_workers():
    with jax.enable_x64():
        mdp = rl.envs.river_swim(4, 6)
        data = rl.sweep({"a": A.epsilon_greedy(1.0)}, {"e": mdp}, seeds=2, num_episodes=10)
        lost = values_of(mdp) - values_of(mdp, np.full((6, 4, 2), 0.5))
    np.testing.assert_allclose(data.regret[0, 0, :, -1], 10 * lost[0, 0], rtol=1e-13)


def test_a_sweep_without_jit_points_to_run():
    with jax.disable_jit(), pytest.raises(ValueError, match=r"use rl\.run"):
        rl.sweep(ONE, RIVER, seeds=1, num_episodes=1)


@pytest.mark.parametrize(("fixed", "each"), [(1e-4, 1e-5), (0.05, 1e-4), (0.13, 0.01), (1e-3, 2.0)])
def test_chunks_are_short_enough_to_stop_and_long_enough_to_pay(fixed, each):
    pace = Pace()
    for _ in range(12):
        pace.update(pace.episodes, fixed + each * pace.episodes)
    assert pace.episodes == 1 or pace.episodes * each < 1
    assert fixed < 0.2 * pace.episodes * each


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/slurm/job_7/step_0/task_0\n",
            "sys/fs/cgroup/slurm/job_7/step_0/task_0/memory.max": "max\n",
            "sys/fs/cgroup/slurm/job_7/memory.max": "1000000\n",
            "sys/fs/cgroup/slurm/memory.max": "2000000\n",
            "sys/fs/cgroup/slurm/job_7/step_0/cpu.max": "max 100000\n",
            "sys/fs/cgroup/slurm/job_7/cpu.max": "250000 100000\n",
        },
        {
            "proc/self/cgroup": "5:memory:/slurm/job_7\n3:cpu,cpuacct:/docker/a\n1:name=x:/\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
            "sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes": "1000000\n",
            "sys/fs/cgroup/cpu/docker/cpu.cfs_quota_us": "-1\n",
            "sys/fs/cgroup/cpu/docker/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_cores_and_memory_are_those_that_the_scheduler_grants(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "_quotas", hardware._quotas.__wrapped__)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    assert (hardware.cores(), hardware.host_memory()) == (3, 10**6)


def test_a_task_keeps_the_gpus_that_slurm_bound_to_it():
    assert own_gpus({"CUDA_VISIBLE_DEVICES": "0", "SLURM_LOCALID": "3"}) == [0]
    assert own_gpus({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}) == [0, 1]
    assert own_gpus({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}) is None  # JAX shares those out
    assert own_gpus({}) is None
    unbound = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_LOCALID": "1"}  # it sees the whole node's
    assert own_gpus(unbound | {"SLURM_GPUS_PER_TASK": "1"}) == [1]
    assert own_gpus(unbound | {"SLURM_GPUS_PER_TASK": "a100:2"}) == [2, 3]


def test_runs_that_leave_their_batch_keep_their_latest_checkpoint(played, monkeypatch, tmp_path):
    """As when cores finish a GPU's runs, whose earlier state is still waiting to be saved."""
    run, options = Workers.run, {"seeds": 8, "budget": 20, "records": [10, 20], "out": tmp_path}

    def parting(self, jobs):
        self._period = 0
        for chunk in run(self, jobs):
            yield chunk._replace(part=chunk.part[:]) if chunk.done == 10 else chunk

    monkeypatch.setattr(Workers, "run", parting)
    monkeypatch.setattr(resuming, "time", types.SimpleNamespace(monotonic=lambda: 0.0))
    rl.sweep(ONE, RIVER, num_episodes=10, **options)
    rl.sweep(ONE, RIVER, num_episodes=20, **options)
    assert played() == 8 * 20


def test_chunks_recover_from_a_stall():
    pace = Pace()
    for call in range(20):
        pace.update(pace.episodes, 0.2 + 1e-4 * pace.episodes + 60 * (call == 1))
    assert 0.5 < 1e-4 * pace.episodes < 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The kernel engine cannot")
def test_an_edit_behind_a_callback_never_gets_the_old_numbers(tmp_path):
    answer = [1.0]

    def measure(state, mdp):
        def ask(visits):
            return np.float32(answer[0])

        return {"x": jax.pure_callback(ask, np.float32(0), state.visits, vmap_method="sequential")}

    options = {"seeds": 2, "num_episodes": 2, "measure": measure, "tile_size": 2}
    assert (rl.sweep(ONE, RIVER, out=tmp_path, **options).x == 1).all()
    answer[0] = 2.0
    assert (rl.sweep(ONE, RIVER, **options).x == 2).all()
    with pytest.raises(ValueError, match=r"(?s)calls back into Python.*--refresh"):
        rl.sweep(ONE, RIVER, out=tmp_path, **options)
    assert (rl.sweep(ONE, RIVER, out=tmp_path, refresh=True, **options).x == 2).all()
    assert (rl.load_results(tmp_path).x == 2).all()
