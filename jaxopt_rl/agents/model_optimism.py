"""The main theorem of Neu & Pike-Burke (2020) as an agent.

Planning in the best model of a confidence set is dynamic programming with the set's conjugate
as a bonus.
"""

import functools

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_rl.agents.base import Audit, log_term, shared_options
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.tabular_optimism import TabularOptimism
from jaxopt_rl.confidence import L1, Bernstein, ChiSquared, ForwardKL, ReverseKL
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.rows import Rows
from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.model import MDP


class Optimistic(TabularOptimism):
    confidence: ConfidenceSet = struct.field(pytree_node=False)
    bonus: str = struct.field(pytree_node=False)

    def _future(self, here: Counts, spec: Spec, values: Array, stage: Array) -> Array:
        rows = self._rows(here, values)
        return rows.mean + self._bonus(here, spec, rows)

    def _bonus(self, here: Counts, spec: Spec, rows: Rows) -> Array:
        if self.bonus == "leading":
            return self.scale * self.confidence._leading(rows, jnp.maximum(here.visits, 1.0))
        if self.bonus == "bound":
            return self.confidence._capped_bound(rows, self._radius(here, spec))
        return self.confidence._conjugate(rows, self._radius(here, spec))

    def _rows(self, here: Counts, values: Array) -> Rows:
        """Each row's center. It lists all S states only if the bonus cannot do with its slots."""
        confidence = self.confidence
        if self.bonus == "exact" and confidence._needs_all_states:
            return Rows(values[None, None], confidence.center(here.dense()), values)
        if self.bonus == "leading" or not confidence._smoothing:
            return Rows(here._at_slots(values), here._frequencies, values)
        total = here.visits + confidence._smoothing * len(values)
        mass = here._slots / total[..., None]
        return Rows(here._at_slots(values), mass, values, confidence._smoothing / total)

    def _radius(self, here: Counts, spec: Spec) -> Array:
        return self.confidence.radius(
            here.visits,
            num_states=spec.num_states,
            log_term=log_term(spec, self.delta),
            scale=self.scale,
        )

    def _reward_bonus(self, here: Counts, spec: Spec) -> Array:
        if self.bonus == "leading":
            return self.scale / jnp.sqrt(jnp.maximum(here.visits, 1))
        return super()._reward_bonus(here, spec)

    def _scratch(self, spec: Spec) -> int:
        dense = self.bonus == "exact" and self.confidence._needs_all_states
        return super()._scratch(spec) * (1 + dense * spec.num_states)

    def _audit(self, state: Counts, spec: Spec, values: Array, mdp: MDP) -> Audit | None:
        if self.bonus == "leading":
            return None

        def stage(index: Array) -> Audit:
            here, ahead = state.at(index), values[index + 1]
            seen = here.visits > 0
            # The conjugate is not symmetric: the truth may lie as far below as CB(-V).
            up, down = (self._bonus(here, spec, self._rows(here, v)) for v in (ahead, -ahead))
            widths = jnp.where(seen, up + down, ahead.max() - ahead.min())
            covered = self._distance(here, mdp, index) <= self._radius(here, spec)
            if not self.known_rewards:
                slack = jnp.where(seen, self._reward_bonus(here, spec), 1)
                covered &= jnp.abs(here.mean_rewards - at_stage(spec.rewards, index, 2)) <= slack
                widths += 2 * slack
            return Audit((covered | ~seen).all(), widths)

        covered, widths = lax.map(stage, jnp.arange(spec.horizon))
        return Audit(covered.all(), widths)

    def _distance(self, here: Counts, mdp: MDP, stage: Array) -> Array:
        """The divergence of the true rows. Unlisted states are alike, so they count as one."""
        truth = at_stage(mdp.dynamics.probabilities, stage, 3)
        smoothing, unlisted = self.confidence._smoothing, mdp.num_states - truth.shape[-1]
        one_more = (0, 0), (0, 0), (0, 1)
        weights = jnp.pad(here._slots + smoothing, one_more, constant_values=smoothing * unlisted)
        center = weights / weights.sum(-1, keepdims=True)
        return self.confidence.divergence(jnp.pad(truth, one_more), center)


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

    Args:
        confidence: a set from `rl.confidence`.
        bonus: "exact" is the set's conjugate. "bound" is a closed form above it: quicker, and as
            safe. "leading" is the talk's table as printed, with no guarantee.
        scale: multiplies the bonuses' leading terms. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share counts among stages. By default, if the MDP is stationary.
        ties: "random" or "first".
    """
    if not isinstance(confidence, ConfidenceSet):
        raise ValueError(
            f"confidence must be a set such as rl.confidence.L1(), not {confidence!r}."
        )
    return Optimistic(
        confidence=confidence,
        bonus=checks.choice("bonus", bonus, ("exact", "bound", "leading")),
        **shared_options(
            scale=scale, delta=delta, known_rewards=known_rewards, pooled=pooled, ties=ties
        ),
    )


def _alias(name: str, confidence: ConfidenceSet, summary: str) -> "functools.partial[Optimistic]":
    alias = functools.partial(optimistic, confidence)
    vars(alias).update(__name__=name, __doc__=f"{summary}\n\nTakes the options of `optimistic`.")
    return alias


ucrl2 = _alias("ucrl2", L1(), "UCRL2: optimism in an L1 ball.")
ucrl2b = _alias("ucrl2b", Bernstein(), "UCRL2B: optimism in a Bernstein box.")
kl_ucrl = _alias("kl_ucrl", ReverseKL(), "KL-UCRL as Filippi et al. define it: KL(estimate, q).")
forward_kl_ucrl = _alias("forward_kl_ucrl", ForwardKL(), "The talk's KL row: KL(q, estimate).")
chi2_ucrl = _alias("chi2_ucrl", ChiSquared(), "Optimism in a chi-square ball.")
