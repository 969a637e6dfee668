"""The family behind the lower bound on regret (after Domingues et al. 2021)."""

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.engines.xla.meshes import on_any_mesh
from jaxopt_rl.envs.building import from_lists, generator, number
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP


@on_any_mesh
def hard_tree(
    depth: int = 2, num_actions: int = 2, horizon: int = 10, gap: float = 0.1, seed: int = 0
) -> MDP:
    """A tree whose leaves are coins; one secret (leaf, action) is better by `gap`.

    Actions pick children until the leaves. There, each action reaches an absorbing state that pays
    1 a step with probability 1/2, or else one that pays nothing. This is the family behind the
    lower bound on regret, after Domingues et al. (2021).

    Args:
        depth: the number of steps from the root to a leaf.
        num_actions: A, and so each node's number of children.
        horizon: at least depth + 2.
        gap: what the secret adds to the probability of 1/2.
        seed: fixes the secret.

    Returns:
        An MDP with `V* = (1/2 + gap)(H - depth - 1)`.
    """
    depth = checks.integer("depth", depth, 0, 30)
    num_actions = checks.integer("num_actions", num_actions, 2)
    horizon = checks.integer("horizon", horizon, depth + 2)
    gap = number("gap", gap, 0, 0.5)
    leaves = num_actions**depth
    inner = (leaves - 1) // (num_actions - 1)
    good, bad = inner + leaves, inner + leaves + 1
    check_size("hard_tree", horizon, bad + 1, num_actions)
    successors = np.empty((bad + 1, num_actions, 2), int)
    successors[:inner] = np.arange(1, good).reshape(inner, num_actions, 1)
    successors[inner:good], successors[good], successors[bad] = (good, bad), good, bad
    secret = np.zeros(successors.shape)
    rng = generator(seed)
    secret[inner + rng.integers(leaves), rng.integers(num_actions)] = 1, -1
    rewards = np.zeros((bad + 1, num_actions))
    rewards[good] = 1
    return from_lists(successors, 0.5 + gap * secret, rewards, horizon=horizon)
