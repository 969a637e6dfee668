"""Reward-free exploration: RF-UCRL (Kaufmann et al. 2021) and RF-Express (Menard et al. 2021).

Each plays greedily in a bound on the error of its model, which no reward enters. It recommends the
policy that is optimal in that model, for the true rewards.
"""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.agents.base import Recommendation
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.options import shared_options, tie_key
from jaxopt_rl.agents.tabular.base import CountingAgent
from jaxopt_rl.core.tables import dot
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.planning.induction import Plan, backward_induction, values_of


class RewardFree(CountingAgent):
    scale: Array | float
    delta: ArrayLike

    def error(self, visits: Array, ahead: Array, spec: Spec, stage: Array) -> Array:
        """Each row's bound at scale 1, given the mean of the next stage's."""
        raise NotImplementedError

    def error_bound(self, start: Array) -> Array:
        """On the recommendation's error, given the rows' bound at the start."""
        raise NotImplementedError

    def _estimates(
        self, here: Counts, spec: Spec, values: Array, stage: Array
    ) -> tuple[Array, Array]:
        """The rewards, and the mean of `values`. An unvisited row leads to every state alike."""
        rewards, future, _ = self.model(here, spec, values, stage)
        return rewards, jnp.where(here.visits > 0, future, values.mean())

    def _errors(self, key: Array | None, state: Counts, spec: Spec) -> Plan:
        blind = spec.replace(rewards=jnp.zeros((spec.num_states, spec.num_actions)))

        def backup(counts: Counts, next_errors: Array, stage: Array) -> Array:
            here = counts.at(stage)
            nothing, ahead = self._estimates(here, blind, next_errors, stage)
            # `nothing` is 0, or NaN where a step was miscounted.
            return nothing + self.error(here.visits.astype(float), ahead, spec, stage)

        return backward_induction(key, spec, backup, state)

    def plan(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Plan:
        # Without the errors, which diagnostics would take for optimistic values.
        return Plan(self._errors(tie_key(key, self.ties), state, spec).policy)

    def recommend(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Recommendation:
        def backup(counts: Counts, next_values: Array, stage: Array) -> Array:
            rewards, future = self._estimates(counts.at(stage), spec, next_values, stage)
            return rewards + future

        start = dot(spec.initial, values_of(self._errors(None, state, spec), spec)[0])
        policy = backward_induction(tie_key(key, self.ties), spec, backup, state).policy
        return Recommendation(policy, self.error_bound(jnp.maximum(self.scale, 1) * start))


class RFUCRL(RewardFree, trusted=True):
    def error(self, visits: Array, ahead: Array, spec: Spec, stage: Array) -> Array:
        others = max(spec.num_states - 1, 1)
        beta = _log_rows(2, spec, self.delta) + others * (1 + jnp.log1p(visits * (1 / others)))
        return (spec.horizon - stage) * jnp.sqrt(beta * (1 / jnp.maximum(visits, 1))) + ahead

    def error_bound(self, start: Array) -> Array:
        return 2 * start


class RFExpress(RewardFree, trusted=True):
    def error(self, visits: Array, ahead: Array, spec: Spec, stage: Array) -> Array:
        beta = _log_rows(3, spec, self.delta) + spec.num_states * (1 + jnp.log(8 * (visits + 1)))
        width = 15 * spec.horizon**2.0 * beta * (1 / jnp.maximum(visits, 1))
        return width + (1 + 1 / spec.horizon) * ahead

    def error_bound(self, start: Array) -> Array:
        return 2 * (3 * math.e * jnp.sqrt(start) + start)


def _log_rows(factor: int, spec: Spec, delta: ArrayLike) -> Array:
    return math.log(factor * spec.num_states * spec.num_actions * spec.horizon) - jnp.log(delta)


def rf_ucrl(
    *,
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> RFUCRL | Epochs:
    """RF-UCRL: explore without rewards, until the model is good for any.

    As in the code of Kaufmann et al. (2021), without its optional cap. It plays greedily in

        E_h = (H - h) sqrt(beta(n)/max(1, n)) + p.max_a E_{h+1}
        beta(n) = ln(2 S A H/delta) + (S - 1) ln(e (1 + n/(S - 1)))

    It recommends the optimal policy of the estimated model with the true rewards, and bounds that
    policy's error by twice the start's E.

    Args:
        scale: above 1, it multiplies E in the bound. It changes no choice.
        delta: the probability with which the bound may fail.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    agent = RFUCRL(
        **shared_options(scale=scale, delta=delta, known_rewards=True, pooled=pooled, ties=ties)
    )
    return replanning(agent, replan)


def rf_express(
    *,
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> RFExpress | Epochs:
    """RF-Express: reward-free exploration with a bonus in 1/n.

    As in the experiments of Menard et al. (2021), which do not cap W at H. It plays greedily in

        W_h = 15 H^2 beta(n)/max(1, n) + (1 + 1/H) p.max_a W_{h+1}
        beta(n) = ln(3 S A H/delta) + S ln(8 e (n + 1))

    It recommends as `rf_ucrl` does. With w the start's W, its bound is `2 (3 e sqrt(w) + w)`.

    Args:
        scale: above 1, it multiplies W in the bound. It changes no choice.
        delta: the probability with which the bound may fail.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    agent = RFExpress(
        **shared_options(scale=scale, delta=delta, known_rewards=True, pooled=pooled, ties=ties)
    )
    return replanning(agent, replan)
