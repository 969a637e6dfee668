"""Every agent in float32, held against float64 over a long run.

    python -m benchmarks.precision [--episodes 10000000] [AGENT ...]

The MDP has one state and two actions that pay 0.5 and 0.6, so that an estimate which stalls or
drifts shows as regret. Both precisions get the same keys. It fails if an agent's regrets differ by
over 5%, beyond four standard errors.
"""

import argparse
import sys
import time

import jax
import numpy as np

import jaxopt_rl as rl

A = rl.agents
# Each agent's options, horizon and seeds. The costly ones get a shorter horizon.
CASES = {
    **{name: ({}, 20, 1) for name in ("ucbvi", "ucrl2", "ucrl2b", "ucb_q", "ucbmq")},
    **{name: ({}, 2, 1) for name in ("chi2_ucrl", "kl_ucrl", "forward_kl_ucrl", "lsvi_ucb")},
    "epsilon_greedy": ({}, 20, 1),
    **{name: ({}, 2, 1) for name in ("greedy_ucbvi", "offline", "rf_ucrl", "rf_express")},
    "bpi_ucrl": ({"known_rewards": False}, 2, 1),
    "randql": ({"samples": 2}, 2, 4),
    "rlsvi": ({}, 2, 4),
    "psrl": ({}, 2, 4),
    "opsrl": ({"samples": 2}, 2, 4),
    "lsvi_phe": ({"samples": 2}, 2, 4),
    "eleanor": ({"starts": 2, "steps": 1}, 2, 1),
    "neural_lsvi_ucb": ({"dim": 2, "width": 4, "frozen": True}, 2, 1),
}


def regrets(name: str, episodes: int, x64: bool) -> np.ndarray:
    options, horizon, seeds = CASES[name]
    with jax.enable_x64(x64):
        mdp = rl.MDP.from_arrays(np.ones((1, 2, 1)), [[0.5, 0.6]], horizon=horizon)
        agents, sizes = {name: getattr(A, name)(**options)}, {"seeds": seeds, "tile_size": seeds}
        data = rl.sweep(agents, {"bandit": mdp}, num_episodes=episodes, records=1, **sizes)
    return data.regret.values.ravel().astype(float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=list(CASES))
    parser.add_argument("--episodes", type=int, default=10**7)
    options, drifting = parser.parse_args(), []
    print("| Agent | Horizon | Seeds | float32 | float64 | Seconds |\n|---|--:|--:|--:|--:|--:|")
    for name in options.agents:
        start = time.process_time()
        single, double = (regrets(name, options.episodes, x64) for x64 in (False, True))
        error = np.sqrt((single.var() + double.var()) / max(len(single) - 1, 1))
        if not abs(single.mean() - double.mean()) <= 0.05 * double.mean() + 4 * error:
            drifting.append(name)
        figures = f"{single.mean():,.1f} | {double.mean():,.1f} | {time.process_time() - start:.0f}"
        print(f"| `{name}` | {CASES[name][1]} | {len(single)} | {figures} |", flush=True)
    if drifting:
        sys.exit(f"These differ from float64: {', '.join(drifting)}")


if __name__ == "__main__":
    main()
