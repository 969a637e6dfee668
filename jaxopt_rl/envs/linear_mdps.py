"""Linear MDPs. If the rows of the features and of the factors are distributions, so are P's."""

import jax.numpy as jnp
import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.engines.xla.meshes import on_any_mesh
from jaxopt_rl.envs.building import generator, number
from jaxopt_rl.envs.random_mdps import garnet
from jaxopt_rl.mdp.changes import unless_sound
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP


@on_any_mesh
def linear_mdp(
    num_states: int = 20,
    num_actions: int = 4,
    dim: int = 8,
    horizon: int = 20,
    seed: int = 0,
    *,
    form: str = "factored",
    concentration: float = 0.3,
    misspecification: float = 0.0,
) -> MDP:
    """A random linear MDP, with Dirichlet features and factors and uniform reward weights.

    No S x S table is built. The model is that of Jin, Yang, Wang and Jordan (2020).

    Args:
        num_states: S.
        num_actions: A.
        dim: the number of features D.
        horizon: the number of steps in an episode.
        seed: fixes the MDP, not the runs in it.
        form: "factored" has features [S, D] and factors for each action. "state_action" has
            features [S, A, D] and one set of factors.
        concentration: the Dirichlet parameter. A lower one makes features more distinct. It
            decides NumPy's draws, as `seed` does, so it cannot be traced.
        misspecification: the chance that a step follows a deterministic random kernel which the
            features do not describe. Regret is measured in the mixture.

    Returns:
        An MDP with `features`, and reward weights in [0, 1].
    """
    num_states = checks.integer("num_states", num_states, 2)
    num_actions, dim = checks.integer("num_actions", num_actions), checks.integer("dim", dim)
    if checks.traced(concentration):
        raise ValueError("concentration cannot be traced. Build each MDP, and use rl.stack_mdps.")
    concentration = checks.number("concentration", concentration, 0, strict=True)
    check_size("linear_mdp", num_states, num_actions, dim)
    rows, columns = (num_states,), (num_actions, dim)
    if checks.choice("form", form, ("factored", "state_action")) == "state_action":
        rows, columns = (num_states, num_actions), (dim,)  # type: ignore[assignment]
    rng = generator(seed)
    features = rng.dirichlet(np.full(dim, concentration), rows)
    factors = rng.dirichlet(np.full(num_states, concentration), columns)
    mdp = MDP.from_factors(features, factors, rng.random(columns), horizon=horizon)
    return _misspecify(mdp, misspecification, rng)


def linear_mixture(
    num_states: int = 20, num_actions: int = 4, dim: int = 4, horizon: int = 20, seed: int = 0
) -> MDP:
    """A random mixture of known kernels, each of which leads every row to one random state.

    Args:
        num_states: S.
        num_actions: A.
        dim: the number of kernels D, whose weights are uniform on the simplex.
        horizon: the number of steps in an episode.
        seed: fixes the MDP, not the runs in it.

    Returns:
        An MDP with a `basis`. Each state pays a uniform reward, whatever the action.
    """
    num_states = checks.integer("num_states", num_states, 2)
    shape = checks.integer("dim", dim), num_states, checks.integer("num_actions", num_actions)
    check_size("linear_mixture", *shape, num_states)
    rng = generator(seed)
    weights, rewards = rng.dirichlet(np.ones(dim)), rng.random((num_states, 1))
    basis = np.eye(num_states, dtype=np.float32)[rng.integers(num_states, size=shape)]
    return MDP.from_mixture(basis, weights, rewards.repeat(num_actions, 1), horizon=horizon)


def linear_lock(
    dim: int = 6,
    num_actions: int = 3,
    states_per_level: int = 4,
    horizon: int | None = None,
    seed: int = 0,
    *,
    leak: float = 0.05,
    misspecification: float = 0.0,
) -> MDP:
    """A linear MDP that is hard to explore: a lock of dim - 1 levels, and a sink.

    A level's secret action leads to a random state of the next level. At the last it pays 1 and
    stays there. Any other action leads to the sink, which absorbs.

    Args:
        dim: the number of features, which mark a state's level.
        num_actions: A.
        states_per_level: the number of states in each level, and in the sink.
        horizon: by default dim - 1, where a uniformly random policy earns `V*/A^H`.
        seed: fixes the secrets and the leaks.
        leak: the largest share of a state's features that marks the sink. That share is the chance
            of falling into it.
        misspecification: as in `linear_mdp`.

    Returns:
        An MDP with `features` [S, D].
    """
    dim, num_actions = checks.integer("dim", dim, 2), checks.integer("num_actions", num_actions, 2)
    size = checks.integer("states_per_level", states_per_level)
    horizon = dim - 1 if horizon is None else checks.integer("horizon", horizon, dim - 1)
    check_size("linear_lock", num_actions, dim, dim * size)
    rng = generator(seed)
    levels, sink, point = np.arange(dim), dim - 1, np.eye(dim)
    leaks = number("leak", leak, 0, 1) * rng.random((dim * size, 1))
    features = (1 - leaks) * point.repeat(size, axis=0) + leaks * point[sink:]
    secret = (rng.integers(num_actions, size=dim) == np.arange(num_actions)[:, None]) & (
        levels < sink
    )
    targets = np.where(secret, np.minimum(levels + 1, sink - 1), sink)
    factors = point[targets].repeat(size, axis=-1) / size
    mdp = MDP.from_factors(features, factors, secret & (levels == sink - 1), horizon=horizon)
    return _misspecify(mdp, misspecification, rng)


def _misspecify(mdp: MDP, level: float, rng: np.random.Generator) -> MDP:
    level = number("misspecification", level, 0, 1)
    if not checks.traced(level) and level == 0:
        return mdp
    other = garnet(mdp.num_states, mdp.num_actions, 1, 1, int(rng.integers(2**31))).dynamics
    mixed = mdp.dynamics.replace(other=other, mixing=jnp.asarray(level, float))
    return unless_sound(mdp.replace(dynamics=mixed), level >= 0)
