"""Compile every agent over seeded shapes, to find any at which the kernel's compiler stalls.

    python -m benchmarks.compile_times [--shapes N] [--first K]

Each shape is compiled for AVX2 and for AVX-512, and every seventh to PTX at two widths, on any
hardware. Times are CPU-seconds from a traced run to its machine code. A stall ends the script
with a traceback.
"""

import argparse
import faulthandler
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import jaxopt_rl as rl
from benchmarks.common import LINEAR, cell_for, timed
from jaxopt_rl.engines.kernel import cpu, cuda
from jaxopt_rl.engines.kernel.compiler import Compilation

STALLED = 180  # seconds for one shape
AGENTS = [x for x in rl.agents.__all__ if x not in ("optimistic", "neural_lsvi_ucb")]
PROCESSORS = {
    "AVX2": cpu.Processor("haswell", "+avx2,+fma", 8),
    "AVX-512": cpu.Processor("skylake-avx512", "+avx512f,+avx512dq,+avx512bw,+avx512vl", 16),
}


def case(seed: int) -> tuple[str, Any, Any]:
    """The agents take turns. Half of the sizes are powers of two."""
    rng, name = np.random.default_rng(seed), AGENTS[seed % len(AGENTS)]

    def size(low: int, high: int) -> int:
        exponent = rng.uniform(np.log2(low), np.log2(high))
        return round(2 ** (round(exponent) if rng.random() < 0.5 else exponent))

    states, actions, horizon = size(2, 128), size(2, 16), size(1, 512)
    if name in LINEAR:
        mdp = rl.envs.linear_mdp(states, actions, width := size(2, 64), horizon)
    elif name == "ucrl_vtr":
        mdp = rl.envs.linear_mixture(states, actions, width := size(2, 16), horizon)
    else:
        mdp = rl.envs.garnet(states, actions, width := min(size(1, 64), states), horizon)
    make, options = getattr(rl.agents, name), {}
    if "pooled" in inspect.signature(make).parameters:
        options["pooled"] = bool(rng.random() < 0.5)
    if name in ("opt_cmdp", "dope"):
        mdp = mdp.with_constraint(np.tile(np.arange(actions) > 0, (states, 1)), horizon / 2)
        options |= {"baseline": 0, "baseline_cost": 0, "warm_up": 1} if name == "dope" else {}
    shape = f"S={states} A={actions} {'D' if name in LINEAR else 'G'}={width} H={horizon}"
    return f"{name} {shape} pooled={options.get('pooled')}", make(**options), mdp


def compilers(agent: Any, mdp: Any) -> dict[str, Callable[[], Any]]:
    cell = cell_for(agent, mdp)
    process, members = cell.program(0).process, [cell.shared]

    def for_cpu(processor: cpu.Processor) -> Callable[[], Any]:
        return lambda: cpu.executable(Compilation(process, processor.target), members, processor)

    def for_gpu() -> list[str]:
        both = [Compilation(process, cuda.target(warps)) for warps in (1, max(cuda.WARPS))]
        return [cuda.ptx(x, cpu.Tables(x, members).known) for x in both]

    return {name: for_cpu(x) for name, x in PROCESSORS.items()} | {"PTX": for_gpu}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=240)
    parser.add_argument("--first", type=int, default=0)
    options, times = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for seed in range(options.first, options.first + options.shapes):
        label, *players = case(seed)
        faulthandler.dump_traceback_later(STALLED, exit=True)
        print(seed, label, end="", flush=True)
        for target, build in compilers(*players).items():
            if target in PROCESSORS or seed % 7 == 0:
                times.append(timed(build))
                print(f", {target} {times[-1]:.1f}", end="", flush=True)
        print()
    print(f"Median {np.median(times):.1f} s, and at most {max(times):.1f} s.")


if __name__ == "__main__":
    main()
