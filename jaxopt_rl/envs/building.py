"""What the environments share."""

from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.build.outcomes import Outcomes
from jaxopt_rl.mdp.model import MDP, from_outcomes


def generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(checks.integer("seed", seed, 0))


def from_lists(successors: Any, probabilities: Any, rewards: np.ndarray, **options: Any) -> MDP:
    """An MDP from next states and their probabilities, each [S, A, G]. Repeats add up."""
    successors, probabilities = np.broadcast_arrays(successors, probabilities)
    states, actions, _ = np.indices(successors.shape).reshape(3, -1)
    listed = (states, actions), successors.ravel(), probabilities.ravel()
    return from_outcomes(Outcomes(rewards.shape, *listed, rewards), **options)
