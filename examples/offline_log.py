"""From a CSV log of transitions to a policy and its certified value.

`python offline_log.py LOG.csv` reads your log, once the sizes below are yours. Without an argument
it first writes one, of a walk across a bridge.
"""

import sys

import numpy as np
import pandas as pd

import jaxopt_rl as rl

STATES, ACTIONS, HORIZON, START = 4, 2, 6, 0


def write_log(path: str, episodes: int = 20_000) -> None:
    """Action 0 creeps and action 1 runs. Crossing pays 1; it ends an episode, as does a fall."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        state = START
        for stage in range(HORIZON):
            action = int(rng.random() < 0.3)
            fell = rng.random() < (0.0, 0.1)[action]
            following = state + (rng.random() < (0.6, 1.0)[action])
            crossed = following == STATES and not fell
            ended = fell or crossed
            timed_out = stage == HORIZON - 1 and not ended
            state_after = None if ended else following
            rows.append((episode, state, action, int(crossed), state_after, ended, timed_out))
            if ended:
                break
            state = following
    columns = ["episode", "state", "action", "reward", "next_state", "terminated", "truncated"]
    pd.DataFrame(rows, columns=columns).to_csv(path, index=False)


def read_log(path: str, states: int, actions: int, horizon: int) -> tuple[rl.Counts, rl.Spec]:
    log = pd.read_csv(path, index_col=False, skipinitialspace=True)
    # One more state stands for the end. A time-out needs nothing: the world would have gone on.
    sizes = states + 1, actions, horizon, log["episode"].nunique()
    spec = rl.Spec.create(*sizes, initial=START, terminal=[states])
    columns = log["state"], log["action"], log["reward"], log["next_state"]
    return rl.Counts.from_transitions(spec, *columns, terminated=log["terminated"]), spec


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else "bridge_log.csv"
    if len(sys.argv) == 1:
        write_log(path)
    counts, spec = read_log(path, STATES, ACTIONS, HORIZON)
    agent = rl.agents.kl_ucrl()
    plan = rl.pessimistic_plan(agent, counts, spec)
    certified = rl.value_bounds(agent, counts, spec, plan).lower
    print("The action for each stage (down) and state (across):", plan.policy[:, :STATES], sep="\n")
    print(f"With probability 0.95, its value is at least {certified:.3f}")
