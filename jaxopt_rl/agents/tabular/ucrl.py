"""The main theorem of Neu & Pike-Burke (2020) as an agent.

Planning in the best model of a confidence set is dynamic programming with the set's conjugate
as a bonus.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.agents.base import Agent, Audit
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.options import tie_key
from jaxopt_rl.agents.tabular import optimism
from jaxopt_rl.agents.tabular.confident import ConfidentAgent, audit_of, set_options
from jaxopt_rl.confidence import L1, Bernstein, ChiSquared, ForwardKL, ReverseKL
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.induction import Plan
from jaxopt_rl.planning.relative import plan_by


class Optimistic(ConfidentAgent, trusted=True):
    def plan(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Plan:
        if not spec.continuing:
            return optimism.plan(tie_key(key, self.ties), self.terms, state, spec)

        def backup(counts: Counts, values: Array, stage: Array) -> Array:
            terms = self.terms(counts.at(stage), spec, values, stage)
            future = terms.future(values)
            if self.bonus != "exact":  # a loose bonus would let the values grow apart for ever
                future = jnp.minimum(future, values.max())
            return terms.upper_rewards + future

        return plan_by(tie_key(key, self.ties), spec, backup, state, episode)

    def continuing(self) -> Agent | None:
        return Epochs(self)

    def bonuses(self, state: Counts, spec: Spec, plan: Plan) -> Array:
        return optimism.bonuses(self.terms, state, spec, plan)

    def audit(self, state: Counts, spec: Spec, values: Array, mdp: MDP) -> Audit | None:
        return audit_of(self, state, spec, values, mdp)


def optimistic(
    confidence: ConfidenceSet,
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> Optimistic | Epochs:
    """Plan in the best model of any confidence set.

    By the main theorem of Neu & Pike-Burke (2020), that is the backup
    `Q = r+ + center.V + conjugate(V)`, where `r+` is an upper bound on the mean reward.

    Args:
        confidence: a set from `rl.confidence`, or your own `rl.confidence.ConfidenceSet`.
        bonus: "exact" is the set's conjugate. "bound" is a closed form above it: quicker, and as
            safe. "leading" is the talk's table as printed, with no guarantee.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    agent = Optimistic(**set_options(confidence, bonus, scale, delta, known_rewards, pooled, ties))
    return replanning(agent, replan)


def ucrl2(
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> Optimistic | Epochs:
    """UCRL2: optimism in an L1 ball.

    This is `optimistic(rl.confidence.L1())`. After Jaksch, Ortner & Auer (2010).

    Args:
        bonus: "exact", "bound" or "leading", as for `optimistic`.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    agent = Optimistic(**set_options(L1(), bonus, scale, delta, known_rewards, pooled, ties))
    return replanning(agent, replan)


def ucrl2b(
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> Optimistic | Epochs:
    """UCRL2B: optimism in a Bernstein box.

    This is `optimistic(rl.confidence.Bernstein())`. After Fruit, Pirotta & Lazaric.

    Args:
        bonus: "exact", "bound" or "leading", as for `optimistic`.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    agent = Optimistic(**set_options(Bernstein(), bonus, scale, delta, known_rewards, pooled, ties))
    return replanning(agent, replan)


def kl_ucrl(
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> Optimistic | Epochs:
    """KL-UCRL as Filippi et al. define it: KL(estimate, q).

    This is `optimistic(rl.confidence.ReverseKL())`. After Filippi, Cappe & Garivier (2010).

    Args:
        bonus: "exact", "bound" or "leading", as for `optimistic`.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    agent = Optimistic(**set_options(ReverseKL(), bonus, scale, delta, known_rewards, pooled, ties))
    return replanning(agent, replan)


def forward_kl_ucrl(
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> Optimistic | Epochs:
    """The talk's KL row: KL(q, estimate).

    This is `optimistic(rl.confidence.ForwardKL())`. After Neu & Pike-Burke (2020).

    Args:
        bonus: "exact", "bound" or "leading", as for `optimistic`.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    agent = Optimistic(**set_options(ForwardKL(), bonus, scale, delta, known_rewards, pooled, ties))
    return replanning(agent, replan)


def chi2_ucrl(
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> Optimistic | Epochs:
    """Optimism in a chi-square ball.

    This is `optimistic(rl.confidence.ChiSquared())`. After Maillard, Mann & Mannor (2014).

    Args:
        bonus: "exact", "bound" or "leading", as for `optimistic`.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    agent = Optimistic(
        **set_options(ChiSquared(), bonus, scale, delta, known_rewards, pooled, ties)
    )
    return replanning(agent, replan)
