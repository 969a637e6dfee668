"""How far `ucbvi` is from two floors, on one core.

    python -m benchmarks.floor

An episode's plan needs H S A G multiply-adds, for G successors. "Reading" streams that many of the
runs' own probabilities through one multiply-add each. "Arithmetic" does as many multiply-adds at
the rate of a large matrix product. Neither has a bonus, a maximum, a draw, a count or a regret.
"""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

import jaxopt_rl as rl
from benchmarks.common import WORKLOADS, machine, sweep_rate, timed, use_cores
from benchmarks.peers import SIZES
from jaxopt_rl.engines.xla.batches import OPTIONS

WORK = 2**32  # multiply-adds in one measurement
RUNS = 32  # whose tables are read together


def loop_rate(step: Callable[[Any, Array], Array], table: Any, start: Any) -> Callable[[], float]:
    """A function that measures the multiply-adds per CPU-second of a repeated step."""
    each = np.size(table) * (len(start) if start.ndim == 2 else 1)

    def loop(table: Any, start: Array) -> Array:
        return lax.fori_loop(0, WORK // each, lambda _, x: step(table, x), start)

    compiled = jax.jit(loop).lower(table, start).compile(OPTIONS["cpu"])
    return lambda: WORK // each * each / timed(lambda: compiled(table, start).block_until_ready())


def read(table: list[Array], values: Array) -> Array:
    return sum(column * values for column in table)


def main() -> None:
    use_cores(1)
    square = np.full((512, 512), 1 / 512, np.float32)
    arithmetic = loop_rate(lambda a, b: a @ b, square, square)
    print(machine(), "\n\n| Workload | Multiply-adds | Times reading | Times arithmetic |")
    print("|---|--:|--:|--:|")
    for name in "river_swim", "garnet", "dense":
        mdp, agent = WORKLOADS[name](), rl.agents.ucbvi()
        states, actions, slots = mdp.dynamics.probabilities.shape
        values = np.ones(states * actions * RUNS, np.float32)
        reading = loop_rate(read, [values / slots for _ in range(slots)], values)
        ours, work = sweep_rate(agent, mdp, *SIZES[name]), mdp.horizon * states * actions * slots
        rounds = [(ours() * work, reading(), arithmetic()) for _ in range(5)]
        ratios = (statistics.median(row[i] / row[0] for row in rounds) for i in (1, 2))
        print(f"| {name} | {work:,} | {' | '.join(f'{x:.1f}' for x in ratios)} |")


if __name__ == "__main__":
    main()
