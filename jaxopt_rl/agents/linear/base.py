"""What the linear agents share: the least-squares model and the radius around it."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.options import shared_options
from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.linear.regression import Estimate, Regression, features_of, predict
from jaxopt_rl.mdp.interface import Spec, Trajectory, stage_axis, true_rewards
from jaxopt_rl.planning.induction import Plan, backward_induction


def ridge_for(ridge: ArrayLike | str, scale: Any) -> ArrayLike:
    """An untried action's bonus goes as `scale/sqrt(ridge)`, which only `scale^2` keeps up."""
    if not isinstance(ridge, str):
        return checks.number("ridge", ridge, 0, strict=True)
    checks.choice("ridge", ridge, ["scaled"])
    clipped: Any = jnp.clip(scale, 1e-4, 1) if checks.traced(scale) else min(max(scale, 1e-4), 1.0)
    return clipped**2


def linear_options(ridge: ArrayLike | str, beta: ArrayLike | None, **shared: Any) -> dict[str, Any]:
    shared = shared_options(**shared)
    return {
        "ridge": ridge_for(ridge, shared["scale"]),
        "beta": None if beta is None else checks.number("beta", beta, 0),
        **shared,
    }


def fitted(
    spec: Spec, weights: Float[Array, "G D"], stage: Array, known_rewards: bool
) -> Float[Array, "S A"]:
    """The Q-values of some weights, which lack the rewards if those are known."""
    predicted = predict(features_of(spec), weights)
    return at_stage(true_rewards(spec), stage, 2) + predicted if known_rewards else predicted


class LinearOptimism(Agent):
    ridge: ArrayLike
    beta: ArrayLike | None
    scale: ArrayLike
    delta: ArrayLike
    known_rewards: bool = struct.field(pytree_node=False)
    pooled: bool | None = struct.field(pytree_node=False)
    ties: str = struct.field(pytree_node=False)

    def pools_stages(self, spec: Spec) -> bool:
        return not stage_axis(spec, self.pooled)

    def init(self, key: Array, spec: Spec) -> Any:
        return Regression.create(spec, self.ridge, self.pooled)

    def update(
        self, key: Array, state: Any, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> Any:
        return state.update(spec, episode, trajectory)

    def radius(
        self, log_det: Float[Array, " G"], dim: int, spec: Any, stage: Array, cover: float
    ) -> Float[Array, " G"]:
        """The self-normalized bound on `||theta_hat(v) - theta(v)||_Sigma`, for exp(cover) v's.

        After Abbasi-Yadkori, Pal & Szepesvari (2011), with constants of our own.
        """
        if self.beta is not None:
            return jnp.broadcast_to(self.scale * self.beta, log_det.shape)
        information = log_det - dim * jnp.log(self.ridge)
        events = math.log(spec.horizon * spec.num_actions) - jnp.log(self.delta) + cover
        noise = spec.reward_spread * jnp.sqrt(information + 2 * events)
        return self.scale * (noise + jnp.sqrt(self.ridge * dim)) * (spec.horizon - stage)

    def _fitted(
        self, here: Estimate, spec: Spec, values: Array, stage: Array, shift: ArrayLike = 0.0
    ) -> Float[Array, "S A"]:
        """`r_hat + P_hat values`, with `shift` [G, D] added to the regressions' weights."""
        weights = here.weights(values, rewards=not self.known_rewards)
        return fitted(spec, weights + shift, stage, self.known_rewards)

    def _local_bonus(
        self, estimate: Estimate, spec: Spec, cover: float
    ) -> Callable[[Array], Array]:
        """As a function of the stage. Pooled stages share their norms."""
        features = features_of(spec)
        shared = estimate.norms(features) if estimate.log_det.ndim == 1 else None

        def bonus(stage: Array) -> Array:
            here = estimate.at(stage)
            norms = here.norms(features) if shared is None else shared
            return self.radius(here.log_det, features.shape[-1], spec, stage, cover)[None] * norms

        return bonus

    def _local_bonuses(self, estimate: Estimate, spec: Spec, cover: float) -> Array:
        return lax.map(self._local_bonus(estimate, spec, cover), jnp.arange(spec.horizon))

    def _plan_locally(
        self, key: Array | None, estimate: Estimate, spec: Spec, cover: float
    ) -> Plan:
        """Least-squares value iteration with the local bonus, clipped to the possible values."""
        bonus = self._local_bonus(estimate, spec, cover)

        def backup(estimate: Estimate, next_values: Array, stage: Array) -> Array:
            upper = self._fitted(estimate.at(stage), spec, next_values, stage) + bonus(stage)
            return jnp.clip(upper, 0, spec.horizon - stage)

        return backward_induction(key, spec, backup, estimate)
