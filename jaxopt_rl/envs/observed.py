"""An MDP with a few latent states, which agents see only through noisy observations."""

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.envs.building import generator, number
from jaxopt_rl.envs.linear_mdps import linear_lock
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP, from_dynamics


def observed_lock(
    levels: int = 4,
    num_actions: int = 3,
    states_per_level: int = 64,
    horizon: int | None = None,
    seed: int = 0,
    *,
    observation_dim: int = 64,
    noise: float = 0.15,
) -> MDP:
    """A lock whose levels, and whose sink, each show as many different observations.

    It is `linear_lock` without a leak. A state is one fixed observation: its level's unit vector,
    orthogonal to the others, plus noise. A tabular agent has to learn each observation apart.

    Args:
        levels: the number of secrets.
        num_actions: A.
        states_per_level: the number of observations of each level, and of the sink.
        horizon: by default `levels`.
        seed: fixes the secrets and the observations.
        observation_dim: an observation's length.
        noise: the deviation of the Gaussian noise in each coordinate.

    Returns:
        An MDP with `observations` and no `features`, which starts in a random state of the first
        level. `V* = H - levels + 1`.
    """
    latent = checks.integer("levels", levels) + 1
    size = checks.integer("states_per_level", states_per_level)
    dim = checks.integer("observation_dim", observation_dim, latent)
    noise = number("noise", noise, 0)
    check_size("observed_lock", latent * size, dim)
    lock = linear_lock(latent, num_actions, size, horizon, seed, leak=0)
    rng = generator(seed).spawn(1)[0]  # a stream apart from the one that chose the secrets
    codes = np.linalg.qr(rng.normal(size=(dim, latent)))[0].T
    return from_dynamics(
        lock.dynamics,
        np.asarray(lock.rewards),
        horizon=lock.horizon,
        initial=(np.arange(latent * size) < size) / size,
        observations=codes.repeat(size, axis=0) + noise * rng.normal(size=(latent * size, dim)),
    )
