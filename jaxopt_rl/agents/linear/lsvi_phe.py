"""LSVI-PHE (Ishfaq et al. 2021): the best of several fits to perturbed histories."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.linear.base import fitted, ridge_for
from jaxopt_rl.agents.options import noise_factor, shared_options, tie_key
from jaxopt_rl.core import checks, threefry
from jaxopt_rl.linear.regression import Estimate, Regression, features_of
from jaxopt_rl.mdp.interface import Spec, Trajectory, stage_axis
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.planning.induction import Plan, backward_induction


class LSVIPHE(Agent, trusted=True):
    ridge: ArrayLike
    scale: Array | float
    samples: int = struct.field(pytree_node=False)
    known_rewards: bool = struct.field(pytree_node=False)
    pooled: bool | None = struct.field(pytree_node=False)
    ties: str = struct.field(pytree_node=False)

    def pools_stages(self, spec: Spec) -> bool:
        return not stage_axis(spec, self.pooled)

    def init(self, key: Array, spec: Spec) -> Regression:
        widest = max(spec.num_states, features_of(spec).shape[-1])
        check_size(
            f"lsvi_phe with samples={self.samples:,}", self.samples, widest, spec.num_actions
        )
        return Regression.create(spec, self.ridge, self.pooled)

    def plan(self, key: Array, state: Regression, spec: Spec, episode: Array) -> Plan:
        def backup(estimate: Estimate, next_values: Array, stage: Array) -> Array:
            here, left = estimate.at(stage), spec.horizon - stage
            mean = here.weights(next_values, rewards=not self.known_rewards)
            noise = here.sample(threefry.subkey(key, stage), (self.samples,))
            weights = mean[None] + self.deviation(spec, stage) * noise
            fits = jax.vmap(lambda w: fitted(spec, w, stage, self.known_rewards))(weights)
            return jnp.clip(fits.max(0), 0, left)

        return backward_induction(tie_key(key, self.ties), spec, backup, state.estimate().spanned())

    def deviation(self, spec: Any, stage: Array) -> Array:
        return self.scale * jnp.maximum(spec.horizon - stage, noise_factor(spec))

    def update(
        self, key: Array, state: Regression, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> Regression:
        return state.update(spec, episode, trajectory)


def lsvi_phe(
    samples: int = 8,
    ridge: ArrayLike | str = "scaled",
    *,
    scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> LSVIPHE | Epochs:
    """LSVI-PHE: least-squares value iteration that explores by the best of several noisy fits.

    After Ishfaq et al. (2021), with no guarantee. At each stage it draws weights
    `theta_j ~ N(theta_hat(V_{h+1}), sigma_h^2 Sigma^-1)`, and plans by
    `Q_h = clip(max_j phi.theta_j, 0, H - h)`. That is the law of a refit to perturbed targets, so
    an MDP needs no history. `sigma_h = scale (H - h)` is our choice, with twice the deviation of
    the rewards' own noise in place of H - h where that is larger.

    It also runs in an `rl.Simulator`, from a stored history.

    Args:
        samples: the fits at each stage. With 1, this is linear RLSVI with a clip.
        ridge: the regressions' regularizer. "scaled" is `clip(scale, 1e-4, 1)^2`.
        scale: multiplies the noise.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.
            In a simulator the default is 2.

    Returns:
        An agent whose state is an `rl.linear.Regression`. In a simulator it has `ellipsoid`, and
        the stored `paths`.
    """
    shared = shared_options(scale=scale, known_rewards=known_rewards, pooled=pooled, ties=ties)
    agent = LSVIPHE(
        ridge=ridge_for(ridge, shared["scale"]),
        samples=checks.integer("samples", samples),
        **shared,
    )
    return replanning(agent, replan)
