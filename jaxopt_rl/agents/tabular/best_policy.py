"""Agents that recommend the policy whose certified value is highest, with the gap as its bound."""

from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.agents.base import Audit, Demanding, Recommendation
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.options import fixed_policy, policy_option, tie_key
from jaxopt_rl.agents.tabular import optimism
from jaxopt_rl.agents.tabular.confident import LOWER, ConfidentAgent, audit_of, set_options
from jaxopt_rl.agents.tabular.value_bounds import bounds_of
from jaxopt_rl.confidence import L1, ReverseKL
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import valid_rows
from jaxopt_rl.planning.induction import Plan

_L1, _REVERSE_KL = L1(), ReverseKL()


def _recommendation(agent: ConfidentAgent, key: Array, state: Counts, spec: Spec) -> Recommendation:
    policy = agent.extreme_plan(LOWER, tie_key(key, agent.ties), state, spec).policy
    if agent.bonus == "leading":
        return Recommendation(policy)
    bounds = bounds_of(agent, state, spec, policy)
    return Recommendation(policy, bounds.upper - bounds.lower)


class BPIUCRL(ConfidentAgent, trusted=True):
    def plan(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Plan:
        return optimism.plan(tie_key(key, self.ties), self.terms, state, spec)

    def recommend(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Recommendation:
        return _recommendation(self, key, state, spec)

    def bonuses(self, state: Counts, spec: Spec, plan: Plan) -> Array:
        return optimism.bonuses(self.terms, state, spec, plan)

    def audit(self, state: Counts, spec: Spec, values: Array, mdp: MDP) -> Audit | None:
        return audit_of(self, state, spec, values, mdp)


class Offline(ConfidentAgent, Demanding, trusted=True):
    behavior: Any

    def plan(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Plan:
        return Plan(fixed_policy("behavior", self.behavior, spec))

    def recommend(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Recommendation:
        return _recommendation(self, key, state, spec)

    def check(self, mdp: MDP, budget: int) -> None:
        # A sweep asks for every seed's MDP, so the quick test in NumPy comes first.
        if self.behavior is not None and not _allowed(np.asarray(self.behavior), mdp):
            fixed_policy("behavior", self.behavior, mdp.spec(1))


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
    replan: ArrayLike | None = None,
) -> BPIUCRL | Epochs:
    """BPI-UCRL: play the best model of a confidence set, and recommend by the worst.

    After Kaufmann et al. (2021), whose set is the KL ball; the widths, and the use of any set, are
    ours. Its bound is the optimistic value less the pessimistic one.

    Args:
        confidence: a set from `rl.confidence`, or your own.
        bonus: "exact", "bound" or "leading", as for `optimistic`. The last gives no bound.
        scale: multiplies the bonus's leading term. The bound uses a scale of at least 1.
        delta: the probability with which the bound may fail.
        known_rewards: plan with the true mean rewards, as the paper does.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    agent = BPIUCRL(**set_options(confidence, bonus, scale, delta, known_rewards, pooled, ties))
    return replanning(agent, replan)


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
    """Gather a log with a fixed policy, and recommend `rl.pessimistic_plan` of it, but for ties.

    A sweep's `simple_regret` is then the recommendation's error against the size of the log, and
    its `regret` that of the behavior.

    Args:
        behavior: actions [H, S], probabilities [H, S, A], or one action for every state. By
            default, uniform over the available actions.
        confidence: a set from `rl.confidence`, or your own.
        scale: multiplies the penalty's leading term. 0 is the plug-in baseline with any set: only a
            row without visits is still taken at its worst. The bound uses a scale of at least 1.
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
    return Offline(**set_options(confidence, *options), behavior=policy)
