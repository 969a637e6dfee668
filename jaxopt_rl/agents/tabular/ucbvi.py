"""UCB-VI (after Azar, Osband & Munos 2017): a bonus that covers V* alone, not every model."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.options import log_term, noise_factor, shared_options, tie_key
from jaxopt_rl.agents.tabular import optimism
from jaxopt_rl.agents.tabular.base import CountingAgent
from jaxopt_rl.confidence.arithmetic import sqrt
from jaxopt_rl.core import checks
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.planning.induction import Plan

Bonus = Callable[[Array, Array, Array, Array], Array]


def simplified_bonus(spec: Spec, scale: Array | float, inverse: Array, steps_left: Array) -> Array:
    """What experiments in papers run (Menard et al. 2021), from 1/N. It has no guarantee.

    The papers have no noise. Here it widens the leading term, and the cap too, since one unlucky
    reward would otherwise rule an action out for good.
    """
    noise = noise_factor(spec)
    return jnp.minimum(scale * noise * jnp.sqrt(inverse) + steps_left * inverse, noise * steps_left)


class UCBVI(CountingAgent, trusted=True):
    scale: Array | float
    delta: ArrayLike
    bonus: str | Bonus = struct.field(pytree_node=False)

    def plan(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Plan:
        return optimism.plan(tie_key(key, self.ties), self.terms, state, spec)

    def bonuses(self, state: Counts, spec: Spec, plan: Plan) -> Array:
        return optimism.bonuses(self.terms, state, spec, plan)

    def terms(self, here: Counts, spec: Spec, values: Array, stage: Array) -> optimism.Terms:
        rewards, mean, inverse = self.model(here, spec, values, stage)
        bonus, seen, upper = (
            self._bonus(here, spec, values, stage, inverse),
            here.visits > 0,
            rewards,
        )
        if not self.known_rewards:
            width = jnp.zeros(())
            if self.bonus in ("hoeffding", "bernstein"):
                width = optimism.hoeffding(1, spec, self.scale, self.delta) * jnp.sqrt(inverse)
            upper = jnp.where(seen, jnp.clip(rewards + width, 0, 1), 1)
        counted = seen | jnp.isnan(bonus) if callable(self.bonus) else seen
        return optimism.Terms(rewards, upper, mean, bonus, counted).with_ends(spec, values)

    def _bonus(
        self, here: Counts, spec: Spec, values: Array, stage: Array, inverse: Array
    ) -> Array:
        remaining = (spec.horizon - 1 - stage).astype(float)
        log = log_term(spec, self.delta)
        if callable(self.bonus):
            visits = jnp.maximum(here.visits, 1).astype(float)
            return self.scale * self.bonus(visits, here.variance(values, stage), remaining, log)
        if self.bonus == "simplified":
            return simplified_bonus(spec, self.scale, inverse, remaining + 1)
        if self.bonus == "hoeffding":
            return (
                self.scale
                * jnp.sqrt((log + math.log(spec.horizon)) / 2)
                * remaining
                * jnp.sqrt(inverse)
            )
        # A maximum, unlike a sum, keeps the backup monotone in V, as the proof of optimism needs.
        rate = 2.6**2 * (log + math.log(3 * spec.horizon)) * inverse
        spread = sqrt(rate * here.variance(values, stage))
        return self.scale * jnp.maximum(spread, rate * remaining)


def ucbvi(
    bonus: str | Bonus = "hoeffding",
    *,
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> UCBVI | Epochs:
    """UCB-VI: value iteration in the estimated model, with a bonus on the values.

    After Azar, Osband & Munos (2017). With R = H - 1 - h stages remaining, N visits and
    L = ln(3 S A H K/delta), the bonuses are

    - "hoeffding": `R sqrt((L + ln H)/(2N))`;
    - "bernstein": `max(2.6 sqrt(Var L'/N), 6.76 R L'/N)` with `L' = L + ln(3H)`;
    - "simplified": `min(c scale/sqrt(N) + (R + 1)/N, c (R + 1))`, with no guarantee. The factor c
      is 1, or twice the deviation of noise on rewards in [0, 1] if that is more.

    The constants of the first two are ours, and they come with a bonus on the rewards.

    Args:
        bonus: one of those, or a function of `(visits, variance, remaining, log_term)` that covers
            the reward too. `visits`, counted from 1, and `variance` are [S, A].
        scale: multiplies the bonus's leading term. Below 1 it voids the guarantee.
        delta: the probability with which the guarantee may fail.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    if not callable(bonus):
        checks.choice("bonus", bonus, ("hoeffding", "bernstein", "simplified"))
    agent = UCBVI(
        bonus=bonus,
        **shared_options(
            scale=scale, delta=delta, known_rewards=known_rewards, pooled=pooled, ties=ties
        ),
    )
    return replanning(agent, replan)
