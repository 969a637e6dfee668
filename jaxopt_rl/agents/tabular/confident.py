"""The base of the agents that keep a confidence set around each row of their counts."""

import copy
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.agents.base import Audit
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.options import log_term, noise_factor, shared_options
from jaxopt_rl.agents.ragged import Block, RaggedCounts
from jaxopt_rl.agents.tabular import optimism, sets
from jaxopt_rl.agents.tabular.base import CountingAgent
from jaxopt_rl.confidence.base import ConfidenceSet, defines
from jaxopt_rl.confidence.kl import precise
from jaxopt_rl.core import checks
from jaxopt_rl.core.sums import LONG
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.interface import Spec, at_ends, true_rewards
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.changes import Change, Summary, induction_by_changes
from jaxopt_rl.planning.induction import Plan, mask, steps_left

METHODS = {"exact": "conjugate", "bound": "bound", "leading": "leading"}
UPPER, LOWER = 1, -1


class ConfidentAgent(CountingAgent):
    scale: Array | float
    delta: ArrayLike
    confidence: ConfidenceSet = struct.field(pytree_node=False)
    bonus: str = struct.field(pytree_node=False)

    def terms(self, here: Counts, spec: Spec, values: Array, stage: Array) -> optimism.Terms:
        leading = self.bonus == "leading"
        size = jnp.maximum(here.visits, 1.0) if leading else self.radius(here, spec)
        mean, bonus, counted = sets.apply(self.confidence, METHODS[self.bonus], here, values, size)
        return optimism.Terms(
            rewards=self.rewards(here, spec, stage),
            upper_rewards=self.upper_rewards(here, spec, stage),
            mean=mean,
            bonus=self.scale * bonus if leading else bonus,
            counted=counted,
        ).with_ends(spec, values)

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
            return self.scale * noise_factor(spec) / jnp.sqrt(jnp.maximum(here.visits, 1))
        return optimism.hoeffding(here.visits, spec, self.scale, self.delta)

    def upper_rewards(self, here: Counts, spec: Spec, stage: Array) -> Float[Array, "S A"]:
        return optimism.reward_bound(self, here, spec, stage, self.reward_width(here, spec))

    def best_rows(self, here: Counts, spec: Spec, values: Array) -> Float[Array, "S A S"]:
        """The model in the sets that is best for these next values."""
        return staying(
            spec, sets.maximizers(self.confidence, here, values, self.radius(here, spec))
        )

    def certifying(self) -> Self:
        """With sets that hold the truth: a scale below 1 may explore well, but bounds nothing."""
        return self.replace(scale=jnp.maximum(self.scale, 1))

    def extreme_change(self, side: int, counts: Counts | RaggedCounts, spec: Spec) -> Change:
        """The backup in the sets' best model or their worst, less the value of the row's state.

        The worst is the conjugate turned round: `Q = r- + center.V - conjugate(-V)`. At scale 0
        either is the plug-in estimate, although the set's center may be smoothed.
        """
        agent = self.replace(confidence=precise(self.confidence)) if spec.horizon > LONG else self

        def of_rows(here: Counts, spec: Spec, values: Array, own: Array, stage: Array) -> Array:
            shift, plug_in = side * self.reward_width(here, spec), self.scale == 0
            rewards = optimism.reward_bound(self, here, spec, stage, shift, unseen=side > 0)
            terms = agent.terms(here, spec, values, stage)
            gained = jnp.where(
                plug_in,
                sets.drift(ConfidenceSet(), here, values, own),
                sets.drift(self.confidence, here, values, own) + terms.bonus,
            )
            counted = jnp.where(plug_in, here.visits > 0, terms.counted)
            most = values.max() - own  # a loose bonus may overshoot this
            gained = jnp.where(counted, jnp.minimum(gained, most), most)
            return rewards + side * at_ends(spec, 0, gained)

        def change(next_values: Array, stage: Array) -> Array:
            values = side * next_values
            if isinstance(counts, Counts):
                return of_rows(counts.at(stage), spec, values, values[:, None], stage)

            def of_block(block: Block) -> Array:
                own = values[block.places[-2]]
                return of_rows(block, spec.replace(ends=None), values, own, stage)

            unvisited = (side > 0) + side * (values.max() - values[:, None])
            return at_ends(spec, spec.end_reward, counts.table(of_block, unvisited, stage))

        return change

    def extreme_plan(
        self,
        side: int,
        key: Array | None,
        counts: Counts | RaggedCounts,
        spec: Spec,
        policy: Array | None = None,
        summary: Summary = lambda *_: None,
    ) -> Plan:
        """Plan, or evaluate a policy, in the sets' best model or their worst.

        A compiled caller that reads only each stage's `summary` never stores Q [H, S, A].
        """

        def summarize(q_values: Array, stage: Array) -> Any:
            q_values = jnp.clip(q_values, 0, spec.horizon - stage)
            return summary(jnp.where(at_stage(spec.available, stage, 2), q_values, -jnp.inf), stage)

        change = self.extreme_change(side, counts, spec)
        plan = induction_by_changes(key, spec, change, policy, summarize)
        assert plan.q_values is not None
        return plan.replace(q_values=mask(spec, jnp.clip(plan.q_values, 0, steps_left(spec))))


def staying(spec: Spec, model: Float[Array, "S A S"]) -> Float[Array, "S A S"]:
    """The model in which nothing leaves a terminal state."""
    return model if spec.ends is None else at_ends(spec, jnp.eye(spec.num_states)[:, None], model)


def audit_of(
    agent: ConfidentAgent, state: Counts, spec: Spec, values: Array, mdp: MDP
) -> Audit | None:
    """For a plan that is optimistic in the agent's sets."""
    if agent.bonus == "leading" or not defines(agent.confidence, "divergence"):
        return None

    def stage(index: Array) -> Audit:
        here, ahead = state.at(index), values[index + 1]
        seen = here.visits > 0
        # The conjugate is not symmetric: the truth may lie as far below as CB(-V).
        up, down = (agent.terms(here, spec, v, index).bonus for v in (ahead, -ahead))
        widths = jnp.where(seen, up + down, ahead.max() - ahead.min())
        covered = sets.distances(agent.confidence, here, mdp, index) <= agent.radius(here, spec)
        if not agent.known_rewards:
            slack = jnp.where(seen, agent.reward_width(here, spec), 1)
            error = here.mean_rewards - at_stage(true_rewards(spec), index, 2)
            covered &= jnp.abs(error) <= slack
            widths += 2 * slack
        return Audit(at_ends(spec, True, covered | ~seen).all(), at_ends(spec, 0, widths))

    covered, widths = lax.map(stage, jnp.arange(spec.horizon))
    return Audit(covered.all(), widths)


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


def set_options(
    confidence: ConfidenceSet,
    bonus: str,
    scale: ArrayLike,
    delta: ArrayLike,
    known_rewards: bool,
    pooled: bool | None,
    ties: str,
) -> dict[str, Any]:
    """The fields of a `ConfidentAgent`, checked."""
    method = METHODS[checks.choice("bonus", bonus, METHODS)]
    return {
        "confidence": checked_set(confidence, method, f'bonus="{bonus}"'),
        "bonus": bonus,
        **shared_options(
            scale=scale, delta=delta, known_rewards=known_rewards, pooled=pooled, ties=ties
        ),
    }
