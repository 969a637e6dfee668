"""From a CSV log of steps to a policy and its certified value.

`python offline_log.py LOG.csv HORIZON` reads your log. Without arguments it first writes one, of a
walk across a bridge.
"""

import sys

import numpy as np
import pandas as pd

import jaxopt_rl as rl

PLANKS, HORIZON = 4, 6


def write_log(path: str, episodes: int = 20_000) -> None:
    """Crossing pays 10 and a fall costs 5, and both end the episode. Running risks a fall."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        plank = 1
        for stage in range(HORIZON):
            runs = rng.random() < 0.3
            fell = runs and rng.random() < 0.1
            following = plank + (runs or rng.random() < 0.6)
            ended = fell or following > PLANKS
            reward, timed_out = -5 if fell else 10 * ended, stage == HORIZON - 1 and not ended
            action = "run" if runs else "creep"
            rows.append((episode, plank, action, reward, following, ended, timed_out))
            if ended:
                break
            plank = following
    columns = ["episode", "state", "action", "reward", "next_state", "terminated", "truncated"]
    pd.DataFrame(rows, columns=columns).to_csv(path, index=False)


if __name__ == "__main__":
    path, horizon = sys.argv[1:] or ("bridge_log.csv", HORIZON)
    if len(sys.argv) == 1:
        write_log(path)
    log = rl.load_log(path, horizon=int(horizon))
    best = log.best_policy()
    print(pd.DataFrame(log.by_label(best.policy)).rename_axis(index="stage", columns="state"))
    print("If a step pays from {:g} to {:g}, then with probability 0.95".format(*best.reward_range))
    print(f"this policy earns at least {best.lower:.2f}, and no policy more than {best.upper:.2f}.")
