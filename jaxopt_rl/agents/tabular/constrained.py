"""Optimism under a constraint: OptCMDP, and DOPE, which is also pessimistic about costs."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.agents.base import Demanding
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.options import fixed_policy, policy_option, shared_options, tie_key
from jaxopt_rl.agents.tabular import optimism
from jaxopt_rl.agents.tabular.base import CountingAgent
from jaxopt_rl.agents.tabular.confident import ConfidentAgent, checked_set
from jaxopt_rl.confidence import L1
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.search import fill
from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.interface import Spec, Trajectory
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.constrained import (
    MAX_PASSES,
    constrained_plan,
    constraint_of,
    relative_rounding,
)
from jaxopt_rl.planning.induction import Plan
from jaxopt_rl.planning.solutions import evaluate

_L1 = L1()


class PricedCounts(Counts):
    """Counts, and the last plan's lambda, from which the next search starts."""

    multiplier: Any = 0.0

    def after(self, trajectory: Trajectory, plan: Plan | None) -> Self:
        counts = self.update(trajectory)
        return counts if plan is None else counts.replace(multiplier=plan.info.multiplier)


def _search(
    agent: "OptCMDP | DOPE", key: Array, counts: Counts, spec: Spec, backup: Any, costs: Array
) -> Plan:
    ties, start = tie_key(key, agent.ties), getattr(counts, "multiplier", 0.0)
    return constrained_plan(
        ties, spec, backup, counts, costs=costs, start=start, max_passes=agent.max_passes
    )


class OptCMDP(ConfidentAgent, trusted=True):
    max_passes: int = struct.field(pytree_node=False)

    def init(self, key: Array, spec: Spec) -> PricedCounts:
        return PricedCounts.create(spec, self.pooled).replace(multiplier=jnp.zeros(()))

    def plan(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Plan:
        def backup(counts: Counts, next_values: Array, stage: Array) -> tuple[Array, Array]:
            here = counts.at(stage)
            return self.upper_rewards(here, spec, stage), self.best_rows(here, spec, next_values)

        return _search(self, key, state, spec, backup, constraint_of(spec, "opt_cmdp")[0])

    def update(
        self,
        key: Array,
        state: Any,
        spec: Spec,
        episode: Array,
        trajectory: Trajectory,
        *,
        plan: Plan | None = None,
    ) -> PricedCounts:
        return state.after(trajectory, plan)


class DOPE(CountingAgent, Demanding, trusted=True):
    baseline: Array
    baseline_cost: Array | float
    scale: Array | float
    delta: ArrayLike
    warm_up: ArrayLike | None
    max_passes: int = struct.field(pytree_node=False)

    def init(self, key: Array, spec: Spec) -> PricedCounts:
        return PricedCounts.create(spec, self.pooled).replace(multiplier=jnp.zeros(()))

    def update(
        self,
        key: Array,
        state: Any,
        spec: Spec,
        episode: Array,
        trajectory: Trajectory,
        *,
        plan: Plan | None = None,
    ) -> PricedCounts:
        return state.after(trajectory, plan)

    def box(self, counts: Counts, spec: Spec) -> tuple[Array, Float[Array, "... S A S"]]:
        """Its center and its widths."""
        events = 6 * spec.num_states**2 * spec.horizon * spec.num_episodes
        visits = counts.visits[..., None]
        radius = self.scale**2 * (math.log(events) - jnp.log(self.delta)) / jnp.maximum(visits, 1)
        center = ConfidenceSet().center(counts.dense())
        widths = jnp.minimum(2 * jnp.sqrt(radius * center * (1 - center)) + 14 / 3 * radius, 1)
        widths = jnp.where(visits > 0, widths, 1)
        if spec.ends is None:
            return center, widths
        ends, stay, _ = jnp.broadcast_arrays(
            spec.ends[:, None, None], jnp.eye(spec.num_states)[:, None], center
        )
        return jnp.where(ends, stay, center), jnp.where(ends, 0, widths)

    def warm_up_for(self, spec: Spec) -> Array:
        if self.warm_up is not None:
            return jnp.asarray(self.warm_up)
        slack = constraint_of(spec, "dope")[1] - self.baseline_cost
        size = float(spec.num_states**2 * spec.num_actions * spec.horizon**3)
        return size * (_cost_unit(spec) / slack) ** 2

    def plan(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Plan:
        costs, limit = constraint_of(spec, "dope")
        centers, widths = self.box(state, spec)
        caution = spec.horizon * _cost_unit(spec) * widths.sum(-1)
        slack, warm_up = limit - self.baseline_cost, self.warm_up_for(spec)

        def backup(counts: Counts, next_values: Array, stage: Array) -> tuple[Array, Array]:
            here, center, width = (
                counts.at(stage),
                at_stage(centers, stage, 3),
                at_stage(widths, stage, 3),
            )
            shift = optimism.hoeffding(here.visits, spec, self.scale, self.delta)
            rewards = optimism.reward_bound(self, here, spec, stage, shift)
            down = jnp.minimum(width, center)
            best = (
                center
                - down
                + fill(next_values[None, None], next_values, down + width, down.sum(-1))
            )
            return rewards + spec.horizon / slack * at_stage(caution, stage, 2), best

        plan = _search(
            self, key, state, spec, backup, jnp.add(*jnp.broadcast_arrays(costs, caution))
        )
        trusted = (episode >= warm_up) & plan.info.feasible
        policy = jnp.where(trusted, plan.policy, fixed_policy("baseline", self.baseline, spec))
        broken = jnp.isnan(plan.policy).any() | ~(slack > 0) | ~(warm_up < spec.num_episodes)
        return plan.replace(policy=jnp.where(broken, jnp.nan, policy))

    def check(self, mdp: MDP, budget: int) -> None:
        limit = float(constraint_of(mdp, "dope")[1])
        if not jnp.asarray(self.baseline_cost, float) < limit:
            raise ValueError(
                f"baseline_cost={self.baseline_cost:g} must be below the limit {limit:g}: dope "
                "explores with the difference."
            )
        if (cost := self._least_true_cost(mdp)) > limit:
            raise ValueError(
                f"The baseline of dope is not safe: its expected cost is {cost:.5g}, above the "
                f"limit {limit:g}. Every episode that played it would violate the constraint."
            )
        if (warm_up := float(_warm_up_in(self, mdp))) >= budget:
            raise ValueError(
                f"dope would play its baseline for the first {warm_up:,.0f} episodes, and so "
                f"through the whole budget of {budget:,}. Pass a shorter warm_up, which is as safe."
            )

    def caveats(self, mdp: MDP) -> list[str]:
        if (cost := self._least_true_cost(mdp)) <= self.baseline_cost:
            return []
        return [
            f"The baseline of dope has an expected cost of {cost:.5g}, above baseline_cost="
            f"{self.baseline_cost:g}. It is safe, but dope's regret bound does not hold."
        ]

    def _least_true_cost(self, mdp: MDP) -> float:
        """The baseline's, less what rounding may have added."""
        if math.isnan(cost := float(_baseline_cost(self.baseline, mdp))):
            fixed_policy("baseline", self.baseline, mdp.spec(1))  # outside jit, it says why
        return cost - relative_rounding(mdp.horizon) * abs(cost)


@jax.jit
def _baseline_cost(baseline: Array | None, mdp: MDP) -> Array:
    """Compiled once, since a sweep asks for that of every MDP of a stack."""
    cost = evaluate(mdp, fixed_policy("baseline", baseline, mdp.spec(1))).cost
    assert cost is not None
    return cost


@jax.jit
def _warm_up_in(agent: DOPE, mdp: MDP) -> Array:
    return agent.warm_up_for(mdp.spec(1))


def _cost_unit(spec: Spec) -> Array:
    """The paper's costs lie in [0, 1]. Others enter through their span."""
    costs, used = jnp.broadcast_arrays(constraint_of(spec, "dope")[0], spec.available)
    return costs.max(where=used, initial=-jnp.inf) - costs.min(where=used, initial=jnp.inf)


def opt_cmdp(
    confidence: ConfidenceSet = _L1,
    *,
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
    max_passes: int = MAX_PASSES,
) -> OptCMDP | Epochs:
    """OptCMDP: the best policy and model in the sets, among those that meet the limit.

    After Efroni, Mannor & Pirotta (2020), who solve a linear program where we call
    `rl.constrained_plan`. It is optimistic about costs too, so it violates the constraint while it
    learns. If no model in the sets meets the limit, it plays the cheapest policy.

    Args:
        confidence: a set from `rl.confidence`, or your own with a `maximizer`.
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.
        max_passes: of one search. To reach it is a fault.

    Returns:
        An agent whose state is an `rl.Counts` with the last lambda as `multiplier`.
    """
    agent = OptCMDP(
        confidence=checked_set(confidence, "maximizer", "opt_cmdp"),
        bonus="exact",
        max_passes=checks.integer("max_passes", max_passes),
        **shared_options(
            scale=scale, delta=delta, known_rewards=known_rewards, pooled=pooled, ties=ties
        ),
    )
    return replanning(agent, replan)


def dope(
    baseline: Any,
    baseline_cost: ArrayLike,
    *,
    warm_up: ArrayLike | None = None,
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
    max_passes: int = MAX_PASSES,
) -> DOPE | Epochs:
    """DOPE: explore without ever violating the constraint, from a policy that is known to be safe.

    After Bura et al. (2022). It plans in a Bernstein box. With B the sum of a row's widths, a cost
    gains `H B`, and a reward `H^2 B/(limit - baseline_cost)`. The baseline plays whenever that plan
    is infeasible, and during the warm-up. In all of these, costs count in units of their span.

    Args:
        baseline: one action, actions [H, S] or probabilities [H, S, A]. One that is not safe is
            refused.
        baseline_cost: its expected cost in an episode, or a bound on that. It is below the limit.
        warm_up: the episodes that the baseline plays first, fewer than the budget. Safety needs
            none. The default is the regret bound's `S^2 A H^3/(limit - baseline_cost)^2`.
        scale: multiplies the widths' leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.
        max_passes: of one search. To reach it is a fault.

    Returns:
        An agent whose state is an `rl.Counts` with the last lambda as `multiplier`.
    """
    agent = DOPE(
        baseline=policy_option("baseline", baseline),
        baseline_cost=checks.number("baseline_cost", baseline_cost),
        warm_up=None if warm_up is None else checks.number("warm_up", warm_up, 0),
        max_passes=checks.integer("max_passes", max_passes),
        **shared_options(
            scale=scale, delta=delta, known_rewards=known_rewards, pooled=pooled, ties=ties
        ),
    )
    return replanning(agent, replan)
