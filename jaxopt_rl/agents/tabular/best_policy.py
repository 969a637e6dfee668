"""Agents that recommend the policy whose certified value is highest, with the gap as its bound."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.agents.base import Agent, Recommendation
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.options import fixed_policy, policy_option, tie_key
from jaxopt_rl.agents.tabular import optimism
from jaxopt_rl.agents.tabular.ucrl import Optimistic, with_set
from jaxopt_rl.confidence import L1, ReverseKL
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.core.tables import dot
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import valid_rows
from jaxopt_rl.planning.induction import Plan, values_of

_L1, _REVERSE_KL = L1(), ReverseKL()


class BPIUCRL(Optimistic, trusted=True):
    continuing = Agent.continuing  # a continuing MDP scores no recommendation

    def recommend(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Recommendation:
        upper = optimism.plan(None, self.terms, state, spec)
        lower = self.lower_plan(tie_key(key, self.ties), state, spec)
        gap = dot(spec.initial, values_of(upper, spec)[0] - values_of(lower, spec)[0])
        return Recommendation(lower.policy, jnp.nan if self.bonus == "leading" else gap)


class Offline(BPIUCRL, trusted=True):
    behavior: Any

    bonuses = Agent.bonuses  # a fixed behavior has no bonuses

    def plan(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Plan:
        return Plan(fixed_policy("behavior", self.behavior, spec))

    def terms(self, here: Counts, spec: Spec, values: Array, stage: Array) -> optimism.Terms:
        """At scale 0 the plug-in estimate, though the set's center may be smoothed."""
        terms, plug_in = super().terms(here, spec, values, stage), self.scale == 0
        return terms._replace(
            mean=jnp.where(plug_in, here.expect(values, stage), terms.mean),
            bonus=jnp.where(plug_in, 0, terms.bonus),
            counted=jnp.where(plug_in, here.visits > 0, terms.counted),
        )

    def caveats(self, mdp: MDP) -> list[str]:
        # Only here can a bad behavior be refused. A sweep asks for every seed's MDP, so be quick.
        if self.behavior is not None and not _allowed(np.asarray(self.behavior), mdp):
            fixed_policy("behavior", self.behavior, mdp.spec(1))
        return []


def _allowed(policy: np.ndarray, mdp: MDP) -> bool:
    shape = mdp.horizon, mdp.num_states, mdp.num_actions
    available = np.broadcast_to(mdp.available, shape)
    return policy.shape == shape[: policy.ndim] and valid_rows(policy, available).all()


def bpi_ucrl(
    confidence: ConfidenceSet = _REVERSE_KL,
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = True,
    pooled: bool | None = None,
    ties: str = "random",
) -> BPIUCRL:
    """BPI-UCRL: play the best model of a confidence set, and recommend by the worst.

    After Kaufmann et al. (2021), whose set is the KL ball; the widths, and the use of any set, are
    ours. Its bound is the optimistic value less the pessimistic one.

    Args:
        confidence: a set from `rl.confidence`, or your own.
        bonus: "exact", "bound" or "leading", as for `optimistic`. The last gives no bound.
        scale: multiplies the bonus's leading term. Below 1 it voids the bound.
        delta: the probability with which the bound may fail.
        known_rewards: plan with the true mean rewards, as the paper does.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    return with_set(BPIUCRL, confidence, bonus, scale, delta, known_rewards, pooled, ties)


def offline(
    behavior: ArrayLike | None = None,
    confidence: ConfidenceSet = _L1,
    scale: ArrayLike = 1.0,
    *,
    bonus: str = "exact",
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
) -> Offline:
    """Gather a log with a fixed policy, and recommend `rl.pessimistic_plan` of it.

    A sweep's `simple_regret` is then the recommendation's error against the size of the log, and
    its `regret` that of the behavior.

    Args:
        behavior: actions [H, S], probabilities [H, S, A], or one action for every state. By
            default, uniform over the available actions.
        confidence: a set from `rl.confidence`, or your own.
        scale: multiplies the penalty's leading term. Below 1 it voids the bound. 0 is the plug-in
            baseline with any set: only a row without visits is still taken at its worst.
        bonus: "exact", "bound" or "leading", as for `optimistic`. The last gives no bound.
        delta: the probability with which the bound may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    options = bonus, scale, delta, known_rewards, pooled, ties
    policy = None if behavior is None else policy_option("behavior", behavior)
    return with_set(Offline, confidence, *options, behavior=policy)
