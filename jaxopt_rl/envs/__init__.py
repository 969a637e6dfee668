"""Environments. Each function returns an `rl.MDP` or an `rl.Simulator`. A random one has a `seed`.

Real-valued options may be traced, under `jit`, `vmap` or `grad`. One out of range then gives NaN.
"""

from jaxopt_rl.envs.chains import (
    combination_lock,
    deep_sea,
    double_chain,
    river_swim,
    streaming_queue,
)
from jaxopt_rl.envs.continuous import mountain_car, twin_rooms
from jaxopt_rl.envs.grids import grid_world
from jaxopt_rl.envs.linear_mdps import linear_lock, linear_mdp, linear_mixture
from jaxopt_rl.envs.observed import observed_lock
from jaxopt_rl.envs.random_mdps import garnet
from jaxopt_rl.envs.trees import hard_tree

__all__ = [
    "combination_lock",
    "deep_sea",
    "double_chain",
    "garnet",
    "grid_world",
    "hard_tree",
    "linear_lock",
    "linear_mdp",
    "linear_mixture",
    "mountain_car",
    "observed_lock",
    "river_swim",
    "streaming_queue",
    "twin_rooms",
]
