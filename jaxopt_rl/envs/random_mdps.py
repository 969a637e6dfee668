"""Random tabular MDPs."""

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.engines.xla.meshes import on_any_mesh
from jaxopt_rl.envs.building import from_lists, generator
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP


@on_any_mesh
def garnet(
    num_states: int = 50,
    num_actions: int = 4,
    branching: int | None = None,
    horizon: int = 20,
    seed: int = 0,
    *,
    reward_noise: str | float | None = None,
) -> MDP:
    """A Garnet: a random MDP in which every row has `branching` successors.

    Their probabilities are uniform on the simplex, and mean rewards are uniform on [0, 1]. After
    Archibald, McKinnon and Thomas (1995).

    Args:
        num_states: S.
        num_actions: A.
        branching: by default 5, or S if that is less. S gives a dense MDP.
        horizon: the number of steps in an episode.
        seed: fixes the MDP, not the runs in it.
        reward_noise: None, "bernoulli", or the standard deviation of Gaussian noise.

    Returns:
        An MDP that starts in state 0.
    """
    num_states = checks.integer("num_states", num_states, 2)
    rows = num_states, checks.integer("num_actions", num_actions)
    branching = min(5, num_states) if branching is None else branching
    branching = checks.integer("branching", branching, 1, num_states)
    check_size("garnet", *rows, branching)
    rng = generator(seed)
    successors = [rng.choice(num_states, branching, replace=False) for _ in range(np.prod(rows))]
    return from_lists(
        np.reshape(successors, (*rows, branching)),
        rng.dirichlet(np.ones(branching), rows),
        rng.random(rows),
        horizon=horizon,
        reward_noise=reward_noise,
    )
