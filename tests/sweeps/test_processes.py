"""Signals, devices and hosts, in processes of their own."""

import random
import signal
import socket
import time

import numpy as np
import pytest
import xarray as xr

import jaxopt_rl as rl
from tests.support import finish, python

posix = pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")


# Chunks of one episode, so that even a fast machine cannot finish a short sweep before a signal.
# XLA reads its log level once, on import, so this sets it earlier than the command line can.
SLOWLY = """
import os
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
from jaxopt_rl import cli
from jaxopt_rl.engines import workers
workers._CHUNK_SECONDS = 0
cli.main()
"""


def command(out, seeds, episodes, entry=("-m", "jaxopt_rl")):
    job = f"run river_swim --agent ucbvi:scale=0.1 --seeds {seeds} --tile-size 16"
    return *entry, *job.split(), "--episodes", episodes, "--checkpoint-seconds", 0, "--out", out


def expected(seeds, episodes, **options):
    agents, envs = rl.grid(rl.agents.ucbvi, scale=0.1), rl.grid(rl.envs.river_swim)
    return rl.sweep(agents, envs, seeds=seeds, num_episodes=episodes, tile_size=16, **options)


def wait_for_a_new_checkpoint(process, folder):
    known, deadline = set(folder.glob("checkpoints/*.ckpt")), time.monotonic() + 120
    while set(folder.glob("checkpoints/*.ckpt")) <= known:
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
@posix
def test_kills_and_two_interruptions_change_no_bit(tmp_path):
    out, chance, size = tmp_path / "out", random.Random(0), (37, 40_000)
    for stop in [signal.SIGINT, signal.SIGTERM, *[signal.SIGKILL] * 10]:
        with python(*command(out, *size, ("-c", SLOWLY)), XDG_CACHE_HOME=str(tmp_path)) as process:
            try:
                wait_for_a_new_checkpoint(process, out)
                time.sleep(chance.uniform(0, 0.15))
            finally:
                process.send_signal(stop)
                process.send_signal(stop)  # as an impatient user does
            errors = process.communicate(timeout=60)[1]
        if stop != signal.SIGKILL:
            assert process.returncode == 130
            said = [line for line in errors.splitlines() if not line.startswith("Compiling")]
            assert said == [f"Interrupted. Run the same command again to resume from {out}."]
    with pytest.raises(ValueError, match="has not finished"):
        rl.load_results(out)
    finish(python(*command(out, *size), XDG_CACHE_HOME=str(tmp_path)))
    xr.testing.assert_equal(rl.load_results(out), expected(*size))


@pytest.mark.slow
def test_four_devices_give_the_results_of_one_and_resume_its_work(tmp_path):
    agents, envs = rl.grid(rl.agents.ucbvi, scale=0.1), rl.grid(rl.envs.river_swim)
    options = {"tile_size": 16, "engine": "xla", "out": tmp_path / "out"}
    rl.sweep(agents, envs, seeds=21, num_episodes=70, budget=200, **options)
    four = {"JAX_NUM_CPU_DEVICES": "4", "XDG_CACHE_HOME": str(tmp_path)}
    finish(python(*command(tmp_path / "out", 101, 200), **four))
    xr.testing.assert_equal(rl.load_results(tmp_path / "out"), expected(101, 200, engine="xla"))


HOST = """
import sys, jax
address, index, out, seeds = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import jaxopt_rl as rl
agents, envs = rl.grid(rl.agents.ucbvi, scale=0.1), rl.grid(rl.envs.river_swim)
try:
    rl.sweep(agents, envs, seeds=1, num_episodes=1)
except ValueError as error:
    print(error)
data = rl.sweep(agents, envs, seeds=int(seeds), num_episodes=200, out=out)
data.to_netcdf(f"{out}/returned-{index}.nc", engine="h5netcdf")
"""


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(tmp_path):
    address = free_address()
    for process in [python("-c", HOST, address, index, tmp_path, 101) for index in range(2)]:
        assert "a sweep needs out" in finish(process)
    for source in tmp_path / "returned-0.nc", tmp_path / "returned-1.nc", tmp_path:
        xr.testing.assert_equal(rl.load_results(source), expected(101, 200))


@pytest.mark.slow
def test_processes_with_different_sweeps_do_not_wait_for_ever(tmp_path):
    address = free_address()
    processes = [python("-c", HOST, address, i, tmp_path, 200 - 99 * i) for i in range(2)]
    try:
        assert "were given different sweeps" in processes[0].communicate(timeout=120)[1]
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@pytest.mark.slow
def test_distributed_needs_a_folder():
    with python(*command("", 1, 1)[:-2], "--distributed") as process:
        assert "--distributed needs --out" in process.communicate(timeout=120)[1]


def test_three_shards_give_the_results_of_one(tmp_path):
    agents, envs = rl.grid(rl.agents.ucbvi, scale=0.1), rl.grid(rl.envs.river_swim)
    for index in range(3):
        rl.sweep(
            agents, envs, seeds=101, num_episodes=200, tile_size=16, out=tmp_path, shard=(index, 3)
        )
    xr.testing.assert_equal(rl.load_results(tmp_path), expected(101, 200))


@posix
@pytest.mark.slow
def test_a_slurm_job_with_a_gpu_for_each_task_saves_on_sigterm(tmp_path):
    out, size, address = tmp_path / "out", (64, 40_000), free_address()
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    slurm |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    slurm |= {"CUDA_VISIBLE_DEVICES": "0", "XDG_CACHE_HOME": str(tmp_path)}

    def start(*entry):
        tasks = ({"SLURM_PROCID": str(task), "SLURM_LOCALID": str(task)} for task in range(2))
        return [python(*command(out, *size, *entry), "--distributed", **slurm, **x) for x in tasks]

    tasks = start(("-c", SLOWLY))
    try:
        for index, task in enumerate(tasks):
            wait_for_a_new_checkpoint(task, out / f"shard-{index}-of-2")
    finally:
        for task in tasks:
            task.terminate()
    for task in tasks:
        assert "Interrupted. Run the same command" in task.communicate(timeout=60)[1]
        assert task.returncode == 130
    for task in start():
        finish(task)
    xr.testing.assert_equal(rl.load_results(out), expected(*size))


@posix
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_not_swallowed_during_start_up(stop, tmp_path):
    # A garbage collector's callback, such as JAX's, discards any exception.
    entry = f"""
import gc, signal, sys
from jaxopt_rl import cli
gc.callbacks.append(lambda *_: "jax" in sys.modules and signal.raise_signal({int(stop)}))
cli.main()
"""
    with python(*command(tmp_path, 16, 10, ("-c", entry))) as process:
        assert process.communicate(timeout=120) == ("", "Interrupted.\n")
    assert process.returncode == 130


@pytest.mark.slow
def test_a_truncated_entry_of_the_compilation_cache_is_replaced(tmp_path):
    arguments = *command(tmp_path / "out", 16, 10), "--engine", "xla", "--overwrite"
    finish(python(*arguments, XDG_CACHE_HOME=str(tmp_path)))
    entry = max(tmp_path.glob("jaxopt_rl/*-cache"), key=lambda path: path.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:100])
    finish(python(*arguments, XDG_CACHE_HOME=str(tmp_path)))
    assert entry.stat().st_size > 100


ENDLESS = """
import signal, sys, threading, jax, jaxopt_rl as rl
from jaxopt_rl.engines import workers
workers._STOP_SECONDS, play = 0.5, workers.Workers._play
def interrupted(*arguments):
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    play(*arguments)
workers.Workers._play = interrupted
def bonus(visits, variance, remaining, log_term):
    return jax.lax.while_loop(lambda x: (x > 0).all(), lambda x: abs(x * 1.5), visits)
players = {"a": rl.agents.ucbvi(bonus)}, {"e": rl.envs.river_swim(3, 2)}
try:
    rl.sweep(*players, seeds=1, num_episodes=1, engine=sys.argv[1])
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.mark.slow
@posix
@pytest.mark.parametrize("engine", ["kernel", "xla"])
def test_ctrl_c_ends_an_endless_loop_and_python_exits(engine):
    assert finish(python("-c", ENDLESS, engine)) == "stopped\n"


FORKED = """
import multiprocessing, jaxopt_rl as rl
players = {"a": rl.agents.ucbvi()}, {"e": rl.envs.river_swim()}
def work(seeds):
    return rl.sweep(*players, seeds=seeds, num_episodes=1)
with multiprocessing.get_context("fork").Pool(1) as pool:
    try:
        pool.map(work, [1])
    except ValueError as error:
        print(error)
"""


@pytest.mark.slow
@posix
def test_a_forked_worker_is_refused():
    assert 'get_context("spawn")' in finish(python("-c", FORKED))


@posix
@pytest.mark.slow
def test_kills_during_a_refresh_lose_no_cell_and_mix_no_runs(tmp_path):
    out, chance, file = tmp_path / "out", random.Random(0), tmp_path / "experiment.toml"
    text = """seeds = 37\nepisodes = 20000\ntile_size = 16\nenvs = ["river_swim"]
agents = ["ucbvi", {{name = "ucbvi", label = "mine", scale = {}}}]"""
    file.write_text(text.format(0.3))
    finish(python("-m", "jaxopt_rl", "sweep", file, "--out", out))
    old, job = (
        rl.load_results(out),
        ("sweep", file, "--out", out, "--refresh", "--checkpoint-seconds", 0),
    )
    file.write_text(text.format(0.1))
    for _ in range(5):
        with python("-c", SLOWLY, *job) as process:
            try:
                wait_for_a_new_checkpoint(process, out)
                time.sleep(chance.uniform(0, 0.15))
            finally:
                process.kill()
            process.communicate()
        xr.testing.assert_identical(rl.load_results(out), old)
    assert "changed: 'mine' on 'river_swim'." in finish(python("-m", "jaxopt_rl", *job))
    new = rl.load_results(out).regret[0]
    np.testing.assert_array_equal(new, [old.regret[0, 0], expected(37, 20_000).regret[0, 0]])
