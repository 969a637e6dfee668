"""Signals, devices and hosts, in processes of their own."""

import random
import signal
import socket
import time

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
from jaxopt_rl.sweeps import execution
execution._CHUNK_SECONDS = 0
cli.main()
"""


def command(out, seeds, episodes, entry=("-m", "jaxopt_rl")):
    job = f"run river_swim --agent ucbvi:scale=0.1 --seeds {seeds} --tile-size 16"
    return *entry, *job.split(), "--episodes", episodes, "--checkpoint-seconds", 0, "--out", out


def expected(seeds, episodes):
    agents, envs = rl.grid(rl.agents.ucbvi, scale=0.1), rl.grid(rl.envs.river_swim)
    return rl.sweep(agents, envs, seeds=seeds, num_episodes=episodes, tile_size=16)


def wait_for_a_new_checkpoint(process, folder):
    known, deadline = set(folder.glob("checkpoints/*.ckpt")), time.monotonic() + 120
    while set(folder.glob("checkpoints/*.ckpt")) <= known:
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


@posix
def test_ten_kills_and_two_interruptions_change_no_bit(tmp_path):
    out, chance, size = tmp_path / "out", random.Random(0), (37, 40_000)
    for stop in [signal.SIGINT, signal.SIGTERM, *[signal.SIGKILL] * 10]:
        with python(*command(out, *size, ("-c", SLOWLY)), XDG_CACHE_HOME=str(tmp_path)) as process:
            try:
                wait_for_a_new_checkpoint(process, out)
                time.sleep(chance.uniform(0, 0.15))
            finally:
                process.send_signal(stop)
            errors = process.communicate(timeout=60)[1]
        if stop != signal.SIGKILL:
            assert process.returncode == 130
            assert (
                errors.strip() == f"Interrupted. Run the same command again to resume from {out}."
            )
    with pytest.raises(ValueError, match="has not finished"):
        rl.load_results(out)
    finish(python(*command(out, *size), XDG_CACHE_HOME=str(tmp_path)))
    xr.testing.assert_equal(rl.load_results(out), expected(*size))


def test_four_devices_give_the_results_of_one_and_resume_its_work(tmp_path):
    agents, envs = rl.grid(rl.agents.ucbvi, scale=0.1), rl.grid(rl.envs.river_swim)
    rl.sweep(
        agents, envs, seeds=21, num_episodes=70, budget=200, tile_size=16, out=tmp_path / "out"
    )
    four = {"JAX_NUM_CPU_DEVICES": "4", "XDG_CACHE_HOME": str(tmp_path)}
    finish(python(*command(tmp_path / "out", 101, 200), **four))
    xr.testing.assert_equal(rl.load_results(tmp_path / "out"), expected(101, 200))


HOST = """
import sys, jax
address, index, out = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import jaxopt_rl as rl
agents, envs = rl.grid(rl.agents.ucbvi, scale=0.1), rl.grid(rl.envs.river_swim)
data = rl.sweep(agents, envs, seeds=101, num_episodes=200, tile_size=16, out=out)
data.to_netcdf(f"{out}/returned-{index}.nc", engine="h5netcdf")
"""


def test_two_processes_give_the_results_of_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for process in [python("-c", HOST, address, index, tmp_path) for index in range(2)]:
        finish(process)
    for source in tmp_path, tmp_path / "returned-0.nc", tmp_path / "returned-1.nc":
        xr.testing.assert_equal(rl.load_results(source), expected(101, 200))


def test_three_shards_give_the_results_of_one(tmp_path):
    agents, envs = rl.grid(rl.agents.ucbvi, scale=0.1), rl.grid(rl.envs.river_swim)
    for index in range(3):
        rl.sweep(
            agents, envs, seeds=101, num_episodes=200, tile_size=16, out=tmp_path, shard=(index, 3)
        )
    xr.testing.assert_equal(rl.load_results(tmp_path), expected(101, 200))
