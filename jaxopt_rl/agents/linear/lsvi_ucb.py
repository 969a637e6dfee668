"""LSVI-UCB (Jin, Yang, Wang & Jordan 2020): every state gets the most that it could."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_rl.agents.base import Audit
from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.linear.base import LinearOptimism, linear_options
from jaxopt_rl.agents.options import tie_key
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.linear.regression import Regression
from jaxopt_rl.linear.true_weights import largest_weights
from jaxopt_rl.mdp.interface import Spec, true_rewards
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.induction import Plan


def _cover(spec: Spec) -> float:
    """V+ depends on the data, so the radius covers all 2^S corners of the cube of values."""
    return spec.num_states * math.log(2)


class LSVIUCB(LinearOptimism, trusted=True):
    def plan(self, key: Array, state: Regression, spec: Spec, episode: Array) -> Plan:
        return self._plan_locally(
            tie_key(key, self.ties), state.estimate().spanned(), spec, _cover(spec)
        )

    def bonuses(self, state: Regression, spec: Spec, plan: Plan) -> Array:
        return self._local_bonuses(state.estimate().spanned(), spec, _cover(spec))

    def caveats(self, mdp: MDP) -> list[str]:
        """One-hot features meet the bound, and a smaller radius has no guarantee to lose."""
        scale = float(np.max(self.scale))
        if mdp.features is None or self.beta is not None or scale < 1:
            return []
        excess = largest_weights(mdp, rewards=not self.known_rewards)
        if excess <= 1.001 * scale:
            return []
        longest = float(np.linalg.norm(mdp.features, axis=-1).max())
        cause = (
            f"The features' norms are at most {longest:.3g}: divide the features by that, or use"
            if excess * longest <= 1.001 * scale
            else "The features are nearly collinear, so that fitting the differences between "
            "states takes large weights: use features that are nearer to orthogonal, or"
        )
        return [
            "lsvi_ucb's guarantee does not hold in this MDP, though its regret is exact. Its width "
            f"assumes weights of norm at most (H - h) sqrt(D), and they reach {excess:.3g} times "
            f"that. {cause} a scale of at least {excess:.3g}."
        ]

    def audit(self, state: Regression, spec: Spec, values: Array, mdp: MDP) -> Audit:
        """The truth is covered if every fitted backup of V+ is within its bonus of the true one."""
        estimate = state.estimate().spanned()
        bonuses = self._local_bonus(estimate, spec, _cover(spec))

        def stage(index: Array) -> Audit:
            here, ahead = estimate.at(index), values[index + 1]
            truth = at_stage(true_rewards(spec), index, 2) + mdp.dynamics.expect(ahead, index)
            bonus = bonuses(index)
            covered = jnp.abs(self._fitted(here, spec, ahead, index) - truth) <= bonus
            return Audit((covered | ~at_stage(spec.available, index, 2)).all(), 2 * bonus)

        covered, widths = lax.map(stage, jnp.arange(spec.horizon))
        return Audit(covered.all(), widths)


def lsvi_ucb(
    ridge: ArrayLike | str = "scaled",
    beta: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> LSVIUCB | Epochs:
    """LSVI-UCB: least-squares value iteration with a local bonus, for linear MDPs.

    After Jin, Yang, Wang & Jordan (2020), with a width of our own:
    `Q_h = clip(phi.theta_hat(V_{h+1}) + scale beta_h ||phi||_{Sigma^-1}, 0, H - h)`.

    The guarantee assumes that the MDP is linear in its features, with weights of norm at most
    `(H - h) sqrt(D)`; a run warns if it finds larger ones. `beta_h` has a term in `sqrt(S)`, and so
    has the proved rate.

    It also runs in an `rl.Simulator`, from a stored history and with no guarantee. `beta_h` then
    has D in place of S.

    Args:
        ridge: the regressions' regularizer. "scaled" is `clip(scale, 1e-4, 1)^2`, which keeps
            the ridge's bias below the bonus.
        beta: a number replaces the self-normalized width. `scale` multiplies either.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.
            In a simulator the default is 2.

    Returns:
        An agent whose state is an `rl.linear.Regression`. In a simulator it has `ellipsoid`, and
        the stored `paths`.
    """
    agent = LSVIUCB(
        **linear_options(
            ridge,
            beta,
            scale=scale,
            delta=delta,
            known_rewards=known_rewards,
            pooled=pooled,
            ties=ties,
        )
    )
    return replanning(agent, replan)
