"""Which episodes are recorded."""

from collections.abc import Iterable

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.limits import MAX_STEPS

MAX_RECORDS = 10**7

Records = int | Iterable[int]


def check_length(num_episodes: int, budget: int | None, horizon: int) -> tuple[int, int]:
    """The number of episodes and the budget, which defaults to it."""
    num_episodes = checks.integer("num_episodes", num_episodes)
    budget = num_episodes if budget is None else checks.integer("budget", budget)
    if num_episodes > budget:
        raise ValueError(f"num_episodes={num_episodes:,} is more than budget={budget:,}.")
    if num_episodes * horizon > MAX_STEPS:
        raise ValueError(
            f"{num_episodes:,} episodes of {horizon:,} steps pass the limit of {MAX_STEPS:,} "
            "steps in one run."
        )
    return num_episodes, budget


def schedule(records: Records, num_episodes: int, budget: int, log: bool = False) -> np.ndarray:
    """The recorded episodes, counted from 1. The last is always `num_episodes`.

    A count is spread over the budget, so that a run's records do not depend on where it stops.
    """
    if isinstance(records, Iterable) and not isinstance(records, str):
        listed = [checks.integer("A recorded episode", k, 1, budget) for k in records]
        episodes = np.array(listed, np.int64)
    else:
        count = min(checks.integer("records", records), budget)
        checks.integer("records", count, 1, MAX_RECORDS)
        episodes = (np.arange(1, count + 1) * budget + count - 1) // count  # rounded up
        if log:
            episodes = np.geomspace(1, budget, count).round().astype(np.int64)
    return np.union1d(episodes[episodes < num_episodes], [num_episodes]).astype(np.int32)
