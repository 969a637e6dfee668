"""Linear agents on one core, in multiples of the least work at the rate of a matrix product.

    python -m benchmarks.linear [AGENT ...] [--sizes 20x8 2000x128 ...]

The MDP is `linear_mdp` with A = 4 and H = 20, and the engine is the sweep's own choice. The least
work is that of `lsvi_ucb` with a plan in every episode, whichever agent is timed.
"""

import argparse

import jax
import jax.numpy as jnp

import jaxopt_rl as rl
from benchmarks.common import machine, steady_rate, timed, use_cores

ACTIONS, HORIZON = 4, 20
AIMS = {"20x8": 5, "20x32": 5, "20x128": 7, "2000x8": 3, "2000x32": 4, "2000x128": 5}
AGENTS = {
    "lsvi_ucb": rl.agents.lsvi_ucb,
    "replan=2": lambda: rl.agents.lsvi_ucb(replan=2),
    "lsvi_phe": rl.agents.lsvi_phe,
    "eleanor": rl.agents.eleanor,
}


def least_work(states: int, dim: int) -> int:
    """Operations in an episode: norms, backups, updates, and the exact evaluation."""
    norms, backups = 2 * states * ACTIONS * dim**2, 4 * HORIZON * states * ACTIONS * dim
    return norms + backups + 4 * HORIZON * dim**2 + 2 * HORIZON * states * dim * (ACTIONS + 1)


def product_rate(size: int = 1024) -> float:
    """Operations a second, at the best of several tries."""
    square, x = jax.jit(lambda x: x @ x), jnp.ones((size, size))
    return 2 * size**3 / min(timed(lambda: square(x).block_until_ready()) for _ in range(8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=list(AGENTS))
    parser.add_argument("--sizes", nargs="+", default=list(AIMS))
    options = parser.parse_args()
    use_cores(1)
    peak = product_rate()
    print(machine(), f"\nThe matrix product runs at {peak / 1e9:.0f} GFLOP/s.")
    print(f"\n| S x D | {' | '.join(options.agents)} |\n|---|{'--:|' * len(options.agents)}")
    for size in options.sizes:
        states, dim = map(int, size.split("x"))
        mdp, cells = rl.envs.linear_mdp(states, ACTIONS, dim, HORIZON), []
        for name in options.agents:
            if name == "eleanor" and states > 20:  # an episode would take seconds
                cells.append("")
                continue
            rate = steady_rate(AGENTS[name](), mdp, 4 if name == "replan=2" else 1.5)()
            multiple, aim = peak / rate / least_work(states, dim), AIMS.get(size, float("inf"))
            missed = name == "lsvi_ucb" and multiple > aim
            cells.append(f"{float(f'{rate:.3g}'):,.7g} ({multiple:.1f}{f', aim: {aim}' * missed})")
        print(f"| {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
