"""LSVI-UCB (Jin, Yang, Wang & Jordan 2020): every state gets the most that it could."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_rl.agents.base import Audit, tie_key
from jaxopt_rl.agents.linear_optimism import LinearOptimism, linear_options
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.linear.regression import Regression
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.induction import Plan


def _cover(spec: Spec) -> float:
    """V+ depends on the data, so the radius covers all 2^S corners of the cube of values."""
    return spec.num_states * math.log(2)


class LSVIUCB(LinearOptimism):
    def plan(self, key: Array, state: Regression, spec: Spec, episode: Array) -> Plan:
        return self._plan_locally(tie_key(key, self.ties), state.estimate(), spec, _cover(spec))

    def _audit(self, state: Regression, spec: Spec, values: Array, mdp: MDP) -> Audit:
        """The truth is covered if every fitted backup of V+ is within its bonus of the true one."""
        estimate = state.estimate()

        def stage(index: Array) -> Audit:
            here, ahead = estimate.at(index), values[index + 1]
            truth = at_stage(spec.rewards, index, 2) + mdp.dynamics.expect(ahead, index)
            bonus = self._local_bonus(here, spec, index, _cover(spec))
            covered = jnp.abs(self._fitted(here, spec, ahead, index) - truth) <= bonus
            return Audit((covered | ~at_stage(spec.available, index, 2)).all(), 2 * bonus)

        covered, widths = lax.map(stage, jnp.arange(spec.horizon))
        return Audit(covered.all(), widths)


def lsvi_ucb(
    ridge: ArrayLike = 1.0,
    beta: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
) -> LSVIUCB:
    """LSVI-UCB: least-squares value iteration with a local bonus, for linear MDPs.

    `Q_h = clip(phi.theta_hat(V_{h+1}) + scale beta_h ||phi||_{Sigma^-1}, 0, H - h)`. A number for
    `beta` replaces the self-normalized width. The other options are those of `optimistic`.
    """
    return LSVIUCB(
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
