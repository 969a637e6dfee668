"""UCRL-VTR (Ayoub et al. 2020): optimism over the weights of a mixture of known kernels.

The bonus is the conjugate of an ellipsoid of models, so this is the main theorem again.
"""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.linear.base import ridge_for
from jaxopt_rl.agents.options import shared_options, tie_key
from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import at_stage, einsum, take
from jaxopt_rl.linear.regression import Estimate, Regression, predict
from jaxopt_rl.mdp.interface import Spec, Trajectory, true_rewards
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.induction import Plan, backward_induction, values_of


def _basis_of(spec: Spec | MDP) -> Float[Array, "D S A S"]:
    if spec.basis is None:
        raise ValueError(
            "ucrl_vtr needs a mixture of known kernels, as rl.MDP.from_mixture and "
            "rl.envs.linear_mixture make."
        )
    return spec.basis


class UCRLVTR(Agent, trusted=True):
    ridge: ArrayLike
    norm: ArrayLike
    scale: ArrayLike
    delta: ArrayLike
    ties: str = struct.field(pytree_node=False)

    def pools_stages(self, spec: Spec) -> bool:
        return True

    def init(self, key: Array, spec: Spec) -> Regression:
        return Regression.of_one_target(len(_basis_of(spec)), self.ridge)

    def plan(self, key: Array, state: Regression, spec: Spec, episode: Array) -> Plan:
        """`info` holds each stage's next values, which the update regresses on."""
        estimate = state.estimate()

        def backup(_: None, next_values: Array, stage: Array) -> tuple[Array, Array]:
            mean, bonus = self._terms(estimate, spec, next_values)
            upper = at_stage(true_rewards(spec), stage, 2) + mean + bonus
            return jnp.clip(upper, 0, spec.horizon - stage), next_values

        return backward_induction(tie_key(key, self.ties), spec, backup, None)

    def _terms(self, estimate: Estimate, spec: Spec, values: Array) -> tuple[Array, Array]:
        """The estimate of `P values`, and its bonus."""
        features = einsum("dsat,t->sad", _basis_of(spec), values)
        information = estimate.log_det[0] - features.shape[-1] * jnp.log(self.ridge)
        # All stages share one regression, so a late stage bears the noise of the early ones too.
        noise = spec.horizon / 2 * jnp.sqrt(information - 2 * jnp.log(self.delta))
        radius = self.scale * (jnp.sqrt(self.ridge) * self.norm + noise)
        return predict(features, estimate.rewards), radius * estimate.norms(features)

    def update(
        self,
        key: Array,
        state: Regression,
        spec: Spec,
        episode: Array,
        trajectory: Trajectory,
        *,
        plan: Plan | None = None,
    ) -> Regression:
        ahead = (plan or self.plan(key, state, spec, episode)).info
        stages, states, actions = trajectory.rows
        rows = einsum("dht,ht->hd", _basis_of(spec)[:, states, actions], ahead)
        # A NaN reward marks a wrong step, which must not be learned from in silence.
        reached = take(ahead, stages, trajectory.states[1:]) + 0 * trajectory.rewards
        return state.add_targets(rows, reached).anchor(episode, spec.horizon)

    def bonuses(self, state: Regression, spec: Spec, plan: Plan) -> Array:
        estimate, values = state.estimate(), values_of(plan, spec)
        return lax.map(lambda ahead: self._terms(estimate, spec, ahead)[1], values[1:])

    def caveats(self, mdp: MDP) -> list[str]:
        basis = np.asarray(_basis_of(mdp), float)
        truth = np.asarray(mdp.dynamics.dense(), float).ravel()
        weights = np.linalg.lstsq(basis.reshape(len(basis), -1).T, truth, rcond=1e-6)[0]
        if np.max(self.scale) < 1 or (norm := np.linalg.norm(weights)) <= 1.001 * np.min(self.norm):
            return []
        return [
            "ucrl_vtr's guarantee does not hold in this MDP, though its regret is exact. The "
            f"mixture's weights have a norm of {norm:.3g}: pass a norm of at least that."
        ]


def ucrl_vtr(
    ridge: ArrayLike | str = "scaled",
    norm: ArrayLike = 1.0,
    *,
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> UCRLVTR | Epochs:
    """UCRL-VTR: value-targeted regression, for a linear mixture `P = sum_j theta_j P_j`.

    After Ayoub et al. (2020). It knows the kernels and the mean rewards, and pools all stages. A
    row's features are `x_j = P_j V_{h+1}`, on which it regresses `V_{h+1}(next state)`:

        Q_h = clip(r + x.theta_hat + scale beta ||x||_{Sigma^-1}, 0, H - h)
        beta = sqrt(ridge) norm + H/2 sqrt(2 ln(1/delta) + ln det(Sigma/ridge))

    Args:
        ridge: the regression's regularizer. "scaled" is `clip(scale, 1e-4, 1)^2`.
        norm: a bound on that of theta. 1 holds if the weights are a distribution.
        scale: multiplies the bonus. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.linear.Regression`. Its `estimate().rewards[0]` is theta_hat.
    """
    shared = shared_options(scale=scale, delta=delta, ties=ties)
    norm = checks.number("norm", norm, 0)
    return replanning(UCRLVTR(ridge_for(ridge, shared["scale"]), norm, **shared), replan)
