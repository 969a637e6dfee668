"""The main theorem of Neu & Pike-Burke (2020) as an agent.

Planning in the best model of a confidence set is dynamic programming with the set's conjugate
as a bonus.
"""

import copy
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.agents.base import Agent, Audit
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.epochs import Epochs
from jaxopt_rl.agents.options import log_term, shared_options, tie_key
from jaxopt_rl.agents.tabular import optimism, sets
from jaxopt_rl.agents.tabular.base import CountingAgent
from jaxopt_rl.confidence import L1, Bernstein, ChiSquared, ForwardKL, ReverseKL
from jaxopt_rl.confidence.base import ConfidenceSet, defines
from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.interface import Spec, true_rewards
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.induction import Plan, backward_induction
from jaxopt_rl.planning.relative import plan_by

_METHODS = {"exact": "conjugate", "bound": "bound", "leading": "leading"}


class Optimistic(CountingAgent, trusted=True):
    scale: Array | float
    delta: ArrayLike
    confidence: ConfidenceSet = struct.field(pytree_node=False)
    bonus: str = struct.field(pytree_node=False)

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

    def terms(self, here: Counts, spec: Spec, values: Array, stage: Array) -> optimism.Terms:
        leading = self.bonus == "leading"
        size = jnp.maximum(here.visits, 1.0) if leading else self.radius(here, spec)
        mean, bonus, counted = sets.apply(self.confidence, _METHODS[self.bonus], here, values, size)
        width = self.reward_width(here, spec)
        return optimism.Terms(
            rewards=self.rewards(here, spec, stage),
            upper_rewards=optimism.reward_bound(self, here, spec, stage, width),
            mean=mean,
            bonus=self.scale * bonus if leading else bonus,
            counted=counted,
        )

    def lower_plan(
        self, key: Array | None, counts: Counts, spec: Spec, policy: Array | None = None
    ) -> Plan:
        """Plan, or evaluate a policy, in the sets' worst model: `r- + center.V - conjugate(-V)`."""

        def backup(counts: Counts, next_values: Array, stage: Array) -> Array:
            here = counts.at(stage)
            rewards = optimism.reward_bound(
                self, here, spec, stage, -self.reward_width(here, spec), unseen=0
            )
            future = -self.terms(here, spec, -next_values, stage).future(-next_values)
            return rewards + jnp.maximum(future, next_values.min())  # a loose bonus may overshoot

        return backward_induction(key, spec, backup, counts, policy=policy)

    def radius(self, here: Counts, spec: Spec) -> Float[Array, "S A"]:
        radius = self.confidence.radius(
            here.visits,
            num_states=spec.num_states,
            log_term=log_term(spec, self.delta),
            scale=self.scale,
        )
        return jnp.broadcast_to(radius, here.visits.shape)

    def reward_width(self, here: Counts, spec: Spec) -> Float[Array, "S A"]:
        if self.bonus == "leading":
            return self.scale / jnp.sqrt(jnp.maximum(here.visits, 1))
        return optimism.hoeffding(here.visits, spec, self.scale, self.delta)

    def audit(self, state: Counts, spec: Spec, values: Array, mdp: MDP) -> Audit | None:
        if self.bonus == "leading" or not defines(self.confidence, "divergence"):
            return None

        def stage(index: Array) -> Audit:
            here, ahead = state.at(index), values[index + 1]
            seen = here.visits > 0
            # The conjugate is not symmetric: the truth may lie as far below as CB(-V).
            up, down = (self.terms(here, spec, v, index).bonus for v in (ahead, -ahead))
            widths = jnp.where(seen, up + down, ahead.max() - ahead.min())
            covered = sets.distances(self.confidence, here, mdp, index) <= self.radius(here, spec)
            if not self.known_rewards:
                slack = jnp.where(seen, self.reward_width(here, spec), 1)
                error = here.mean_rewards - at_stage(true_rewards(spec), index, 2)
                covered &= jnp.abs(error) <= slack
                widths += 2 * slack
            return Audit((covered | ~seen).all(), widths)

        covered, widths = lax.map(stage, jnp.arange(spec.horizon))
        return Audit(covered.all(), widths)


T = TypeVar("T", bound=Optimistic)


def checked_set(confidence: ConfidenceSet, method: str, user: str) -> ConfidenceSet:
    """A copy of a set that has this method. Compiled programs keep it, so it must not change."""
    if not isinstance(confidence, ConfidenceSet):
        raise ValueError(
            f"confidence must be a set such as rl.confidence.L1(), not {confidence!r}."
        )
    if method != "leading" and not defines(confidence, method):
        raise ValueError(
            f"{user} needs {type(confidence).__name__} to define {method}(values, center, radius)."
        )
    return copy.copy(confidence)


def with_set(
    kind: type[T],
    confidence: ConfidenceSet,
    bonus: str,
    scale: ArrayLike,
    delta: ArrayLike,
    known_rewards: bool,
    pooled: bool | None,
    ties: str,
    **fields: Any,
) -> T:
    """An agent of this kind, once its options are checked."""
    method = _METHODS[checks.choice("bonus", bonus, _METHODS)]
    return kind(
        **fields,
        confidence=checked_set(confidence, method, f'bonus="{bonus}"'),
        bonus=bonus,
        **shared_options(
            scale=scale, delta=delta, known_rewards=known_rewards, pooled=pooled, ties=ties
        ),
    )


def optimistic(
    confidence: ConfidenceSet,
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
) -> Optimistic:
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

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    return with_set(Optimistic, confidence, bonus, scale, delta, known_rewards, pooled, ties)


def ucrl2(
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
) -> Optimistic:
    """UCRL2: optimism in an L1 ball.

    This is `optimistic(rl.confidence.L1())`. After Jaksch, Ortner & Auer (2010).

    Args:
        bonus: "exact", "bound" or "leading", as for `optimistic`.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    return with_set(Optimistic, L1(), bonus, scale, delta, known_rewards, pooled, ties)


def ucrl2b(
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
) -> Optimistic:
    """UCRL2B: optimism in a Bernstein box.

    This is `optimistic(rl.confidence.Bernstein())`. After Fruit, Pirotta & Lazaric.

    Args:
        bonus: "exact", "bound" or "leading", as for `optimistic`.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    return with_set(Optimistic, Bernstein(), bonus, scale, delta, known_rewards, pooled, ties)


def kl_ucrl(
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
) -> Optimistic:
    """KL-UCRL as Filippi et al. define it: KL(estimate, q).

    This is `optimistic(rl.confidence.ReverseKL())`. After Filippi, Cappe & Garivier (2010).

    Args:
        bonus: "exact", "bound" or "leading", as for `optimistic`.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    return with_set(Optimistic, ReverseKL(), bonus, scale, delta, known_rewards, pooled, ties)


def forward_kl_ucrl(
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
) -> Optimistic:
    """The talk's KL row: KL(q, estimate).

    This is `optimistic(rl.confidence.ForwardKL())`. After Neu & Pike-Burke (2020).

    Args:
        bonus: "exact", "bound" or "leading", as for `optimistic`.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    return with_set(Optimistic, ForwardKL(), bonus, scale, delta, known_rewards, pooled, ties)


def chi2_ucrl(
    *,
    bonus: str = "exact",
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
) -> Optimistic:
    """Optimism in a chi-square ball.

    This is `optimistic(rl.confidence.ChiSquared())`. After Maillard, Mann & Mannor (2014).

    Args:
        bonus: "exact", "bound" or "leading", as for `optimistic`.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    return with_set(Optimistic, ChiSquared(), bonus, scale, delta, known_rewards, pooled, ties)
