"""`jaxopt-rl doctor`: what this machine can run, and whether it gets the right numbers there."""

import os
import warnings

import jax
import numpy as np

from jaxopt_rl.agents import ucbvi
from jaxopt_rl.engines import cache, hardware
from jaxopt_rl.engines.hardware import Device
from jaxopt_rl.engines.kernel import cpu, tuning
from jaxopt_rl.envs import river_swim
from jaxopt_rl.progress import Display
from jaxopt_rl.sweeps.api import compute, prepare, request_for

_HORIZON = 10


def examine() -> bool:
    """Print the findings, and return whether every self-check passed."""
    try:
        accelerators = hardware.xla_devices()
    except (AssertionError, RuntimeError):
        advice = f"Unset JAX_PLATFORMS, or for an NVIDIA GPU run: {hardware.xla_advice()}"
        print(f"FAILED: JAX cannot start its backend. {advice}")
        return False
    host, gpus = cpu.host(), hardware.gpus()
    memory = hardware.in_words(hardware.host_memory())
    print(cache.versions())
    print(f"CPU: {host.name}, {hardware.cores()} cores of {host.lanes} lanes, {memory}\n")
    for_xla = dict.fromkeys([*hardware.xla_devices("cpu")[:1], *accelerators])
    checks = [("kernel", hardware.CPU, "")]
    checks += [("kernel", x, str(warps)) for x in gpus.usable for warps in tuning.widths()]
    checks += [("xla", x, "") for x in for_xla]
    reference = None  # the regrets of the first check: the kernel engine on the CPU
    passed = True
    for engine, device, warps in checks:
        if warps:
            os.environ[tuning.SWITCH] = warps
        try:
            with jax.enable_x64(False):
                regret = _regret(engine, device)
                reference = regret if reference is None else reference
                problem = _problem(engine, regret, reference)
        except Exception as error:  # a broken installation may raise anything; go on to the next
            problem = f"{type(error).__name__}: {error}"
        passed &= not problem
        place = f"{device}, W = {warps}" if warps else str(device)
        print(f"{engine:<8}{place:<47} {f'FAILED: {problem}' if problem else 'ok'}", flush=True)
    if not gpus.usable:
        print(f"\nThe kernel engine has no GPU. {gpus.reason}")
    if (gpus.usable or gpus.fixable) and accelerators[0].kind == "cpu":
        print(
            f"\nXLA has no GPU. Only rl.run, networks and float64 need it: {hardware.xla_advice()}"
        )
    return passed


def _regret(engine: str, device: Device) -> np.ndarray:
    agents, envs = {"ucbvi": ucbvi(scale=0.1, ties="first")}, {"river": river_swim(4, _HORIZON)}
    request = request_for(
        agents, envs, seeds=32, num_episodes=50, engine=engine, tile_size=32, progress=False
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "The GPU")
        placement = prepare(request)[0]
        placement.confine(device)
        return compute(placement, None, Display(False, None)).curves["regret"][0, 0]


def _problem(engine: str, regret: np.ndarray, reference: np.ndarray) -> str:
    """What is wrong, or "". Episode 1 is compared with NumPy, and every one with `reference`."""
    mdp = river_swim(4, _HORIZON)
    transitions, rewards = (np.asarray(x, float) for x in mdp.to_arrays())
    best = played = np.zeros(mdp.num_states)
    for _ in range(_HORIZON):  # with no data all actions tie, so the agent plays the first
        best, played = (
            (rewards + transitions @ best).max(-1),
            (rewards + transitions @ played)[:, 0],
        )
    if not np.allclose(regret[:, 0], (best - played) @ np.asarray(mdp.initial), 1e-5):
        return "its regret is not NumPy's"
    if engine == "kernel":
        return "" if np.array_equal(regret, reference) else "its bits are not the CPU's"
    # XLA rounds differently, which may flip a tie in a few runs.
    agreeing = np.isclose(regret, reference, 1e-3).all(-1).mean()
    return "" if agreeing > 0.75 else "its runs are not the kernel engine's"
