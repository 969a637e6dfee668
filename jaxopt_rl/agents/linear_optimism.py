"""What the linear agents share: the least-squares model and the radius around it."""

import math
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.agents.base import Agent, pools, shared_options
from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import at_stage, einsum
from jaxopt_rl.linear.regression import Estimate, Features, Regression, predict
from jaxopt_rl.mdp.interface import Spec, Trajectory
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.planning.induction import Plan, backward_induction


def features_of(spec: Spec) -> Features:
    """The MDP's features, or one-hot state features if it has none."""
    if spec.features is not None:
        return spec.features
    check_size("Without features this MDP gets one-hot ones, which", *[spec.num_states] * 2)
    return jnp.eye(spec.num_states)


def linear_options(ridge: ArrayLike, beta: ArrayLike | None, **shared: Any) -> dict[str, Any]:
    return {
        "ridge": checks.number("ridge", ridge, 0, strict=True),
        "beta": None if beta is None else checks.number("beta", beta, 0),
        **shared_options(**shared),
    }


class LinearOptimism(Agent):
    ridge: ArrayLike
    beta: ArrayLike | None
    scale: ArrayLike
    delta: ArrayLike
    known_rewards: bool = struct.field(pytree_node=False)
    pooled: bool | None = struct.field(pytree_node=False)
    ties: str = struct.field(pytree_node=False)

    def init(self, key: Array, spec: Spec) -> Any:
        stages = () if pools(spec, self.pooled) else (spec.horizon,)
        return Regression.create(features_of(spec), spec.num_actions, stages, self.ridge)

    def update(
        self, key: Array, state: Any, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> Any:
        return state.add(features_of(spec), trajectory).anchor(episode, spec.horizon)

    def _scratch(self, spec: Spec) -> int:
        # Norms hold every pair's whitened features.
        dim = spec.num_states if spec.features is None else spec.features.shape[-1]
        return super()._scratch(spec) + spec.num_states * spec.num_actions * dim

    def _radius(self, here: Estimate, spec: Spec, stage: Array, cover: float) -> Float[Array, " G"]:
        """The self-normalized bound on `||theta_hat(v) - theta(v)||_Sigma`, for exp(cover) v's.

        After Abbasi-Yadkori, Pal & Szepesvari (2011), with constants of our own.
        """
        if self.beta is not None:
            return jnp.broadcast_to(self.scale * self.beta, here.log_det.shape)
        dim = here.rewards.shape[-1]
        information = here.log_det - dim * jnp.log(self.ridge)
        events = math.log(spec.horizon * spec.num_actions) - jnp.log(self.delta) + cover
        noise = spec.reward_spread * jnp.sqrt(information + 2 * events)
        return self.scale * (noise + jnp.sqrt(self.ridge * dim)) * (spec.horizon - stage)

    def _weights(self, here: Estimate, values: Array) -> Float[Array, "G D"]:
        """`theta_hat(values)`, without the rewards if they are known."""
        weights = einsum("gdt,t->gd", here.transitions, values)
        return weights if self.known_rewards else weights + here.rewards

    def _fitted(
        self, here: Estimate, spec: Spec, values: Array, stage: Array, shift: ArrayLike = 0.0
    ) -> Float[Array, "S A"]:
        """`r_hat + P_hat values`, with `shift` [G, D] added to the regressions' weights."""
        fitted = predict(features_of(spec), self._weights(here, values) + shift)
        return at_stage(spec.rewards, stage, 2) + fitted if self.known_rewards else fitted

    def _local_bonus(self, here: Estimate, spec: Spec, stage: Array, cover: float) -> Array:
        return self._radius(here, spec, stage, cover)[None] * here.norms(features_of(spec))

    def _plan_locally(
        self, key: Array | None, estimate: Estimate, spec: Spec, cover: float
    ) -> Plan:
        """Least-squares value iteration with the local bonus, clipped to the possible values."""

        def backup(estimate: Estimate, next_values: Array, stage: Array) -> Array:
            here = estimate.at(stage)
            fitted = self._fitted(here, spec, next_values, stage)
            hopeful = fitted + self._local_bonus(here, spec, stage, cover)
            return jnp.clip(hopeful, 0, spec.horizon - stage)

        return backward_induction(key, spec, backup, estimate)
