"""RLSVI: plan in the estimated model, and explore by noise on its rewards."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.options import noise_factor, shared_options, tie_key
from jaxopt_rl.agents.tabular.base import CountingAgent
from jaxopt_rl.core import threefry
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.planning.induction import Plan, backward_induction


class RLSVI(CountingAgent, trusted=True):
    scale: ArrayLike

    def plan(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Plan:
        def backup(counts: Counts, next_values: Array, stage: Array) -> Array:
            rewards, future, _ = self.model(counts.at(stage), spec, next_values, stage)
            size = jnp.maximum(spec.horizon - stage, noise_factor(spec))
            spread = self.scale * size * lax.rsqrt(counts.at(stage).visits + 1.0)
            return rewards + spread * threefry.many_normals(key, spread.shape, stage + 1) + future

        return backward_induction(tie_key(key, self.ties), spec, backup, state)


def rlsvi(
    *,
    scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> RLSVI | Epochs:
    """Randomized value iteration, in the tabular form of Russo (2019).

    Each stage's rewards get Gaussian noise of deviation `scale (H - h)/sqrt(N + 1)`; this width
    is ours. Twice the deviation of the rewards' own noise replaces H - h where it is larger. Values
    are not clipped. Rows without visits pay 0 and lead nowhere.

    Args:
        scale: multiplies the noise.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    agent = RLSVI(
        **shared_options(scale=scale, known_rewards=known_rewards, pooled=pooled, ties=ties)
    )
    return replanning(agent, replan)
