"""How large an MDP's true weights are in its features, which a self-normalized width assumes."""

import jax
import numpy as np

from jaxopt_rl.mdp.model import MDP

_RANK = 1e-6  # directions weaker than this, next to the strongest, are float32's rounding
_STARTS, _ASCENTS = 8, 8


def largest_weights(mdp: MDP, rewards: bool) -> float:
    """The most found of `||theta(v)|| / ((H - h) sqrt(D))`, for next values v in [0, H - h - 1].

    theta(v) is the least-norm fit of `P v`, plus r if `rewards`. The search over v is local, so the
    result is a lower bound. It runs on the host, and builds no S x S table.
    """
    features, shape = np.asarray(mdp.features, float), (mdp.num_states, mdp.num_actions)
    available = np.broadcast_to(mdp.available, (mdp.horizon, *shape))
    means = np.broadcast_to(mdp.to_unit(mdp.rewards), available.shape) * rewards
    # The ratio is convex in 1/(H - h), so among stages that are alike the ends are the worst.
    alike = mdp.stationary and mdp.available.ndim == 2
    largest = 0.0
    for stage in {0, mdp.horizon - 1} if alike else range(mdp.horizon):
        left = mdp.horizon - stage
        for fit in _fits(features, available[stage]):
            factors = np.asarray(_push(mdp, fit, stage), float) * (left - 1)
            norm = _ascend((fit * means[stage][None]).sum((1, 2)), factors)
            largest = max(largest, norm / (left * features.shape[-1] ** 0.5))
    return largest


def _fits(features: np.ndarray, available: np.ndarray) -> list[np.ndarray]:
    """For each regression, the map [D, S, A] from a table over pairs to its weights."""
    num_actions = available.shape[1]
    groups = np.eye(num_actions, dtype=bool) if features.ndim == 2 else np.ones((1, 1), bool)
    fits = []
    for actions in groups:
        states, taken = np.nonzero(available & actions)
        rows = features[states] if features.ndim == 2 else features[states, taken]
        fit = np.zeros((features.shape[-1], *available.shape))
        fit[:, states, taken] = np.linalg.pinv(rows, _RANK)
        fits.append(fit)
    return fits


@jax.jit
def _push(mdp: MDP, fit: np.ndarray, stage: int) -> jax.Array:
    return jax.lax.map(lambda pairs: mdp.dynamics.push(pairs, stage), fit)


def _ascend(offset: np.ndarray, factors: np.ndarray) -> float:
    """A local maximum of `||offset + factors u||` over the cube, from several of its corners."""
    heaviest = factors[np.argsort(-abs(factors).sum(1))[:_STARTS]]
    corners = np.vstack([heaviest > 0, heaviest < 0, np.ones(factors.shape[1])])
    for _ in range(_ASCENTS):
        corners = (offset + corners @ factors.T) @ factors > 0
    return float(np.linalg.norm(offset + corners @ factors.T, axis=1).max())
