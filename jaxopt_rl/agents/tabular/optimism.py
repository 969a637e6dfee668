"""The recursion of the tabular optimistic agents, each of which supplies its own terms.

    Q_h = min(H - h, r+ + center.V_{h+1} + bonus(V_{h+1}))

A row without visits may lead anywhere, so there `Q_h = r+ + max V_{h+1}`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.options import log_term
from jaxopt_rl.agents.tabular.base import CountingAgent
from jaxopt_rl.mdp.interface import Spec, at_ends
from jaxopt_rl.planning.induction import Plan, backward_induction, values_of


class Terms(NamedTuple):
    """The parts of one stage's backup."""

    rewards: Float[Array, "S A"]  # the estimate
    upper_rewards: Float[Array, "S A"]  # r+
    mean: Float[Array, "S A"]  # center.V
    bonus: Float[Array, "S A"]
    counted: Bool[Array, "S A"]  # where the last two apply: rows with visits, or a user's NaN

    def future(self, values: Array) -> Float[Array, "S A"]:
        """The most that the next values may be worth."""
        return jnp.where(self.counted, self.mean + self.bonus, values.max())

    def with_ends(self, spec: Spec, values: Array) -> "Terms":
        """A terminal state's rows are known: they stay put, and need no bonus."""
        known = spec.end_reward, spec.end_reward, values[:, None], 0, True
        return Terms(*(at_ends(spec, x, term) for x, term in zip(known, self, strict=True)))


TermsOf = Callable[[Counts, Spec, Array, Array], Terms]


def plan(key: Array | None, terms_of: TermsOf, counts: Counts, spec: Spec) -> Plan:
    def backup(counts: Counts, next_values: Array, stage: Array) -> Array:
        terms = terms_of(counts.at(stage), spec, next_values, stage)
        return jnp.minimum(terms.upper_rewards + terms.future(next_values), spec.horizon - stage)

    return backward_induction(key, spec, backup, counts)


def bonuses(terms_of: TermsOf, counts: Counts, spec: Spec, plan: Plan) -> Float[Array, "H S A"]:
    values = values_of(plan, spec)

    def stage(index: Array) -> Array:
        terms = terms_of(counts.at(index), spec, values[index + 1], index)
        future = jnp.where(terms.counted, terms.bonus, values[index + 1].max())
        return terms.upper_rewards - terms.rewards + future

    return lax.map(stage, jnp.arange(spec.horizon))


def hoeffding(visits: ArrayLike, spec: Spec, scale: Array | float, delta: ArrayLike) -> Array:
    """The width of a mean reward: `sqrt((log_term + ln 2)/(2 N))`, for rewards in [0, 1]."""
    exponent = 2 * (log_term(spec, delta) + math.log(2))
    return scale * spec.reward_spread * jnp.sqrt(exponent / jnp.maximum(visits, 1))


def reward_bound(
    agent: CountingAgent, here: Counts, spec: Spec, stage: ArrayLike, shift: Array, unseen: int = 1
) -> Float[Array, "S A"]:
    """An end of the reward's interval: the estimate plus `shift`, or `unseen` without visits."""
    rewards = agent.rewards(here, spec, stage)
    if not agent.known_rewards:
        rewards = jnp.where(here.visits > 0, jnp.clip(rewards + shift, 0, 1), unseen)
    return at_ends(spec, spec.end_reward, rewards)
