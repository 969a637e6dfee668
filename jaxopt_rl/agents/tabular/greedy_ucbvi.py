"""Greedy UCB-VI (Efroni et al. 2019): one step of look-ahead in place of a backward pass."""

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.options import shared_options, tie_key
from jaxopt_rl.agents.tabular.base import CountingAgent
from jaxopt_rl.agents.tabular.ucbvi import simplified_bonus
from jaxopt_rl.core.tables import at_stage, put, take
from jaxopt_rl.mdp.interface import Spec, Trajectory
from jaxopt_rl.planning.induction import Plan, best_along, greedy_plan, steps_left


class CountsAndValues(struct.PyTreeNode):
    """The state of `greedy_ucbvi`."""

    counts: Counts
    values: Float[Array, "H+1 S"]  # V, which never rises


class GreedyUCBVI(CountingAgent, trusted=True):
    scale: Array | float

    def init(self, key: Array, spec: Spec) -> CountsAndValues:  # type: ignore[override]
        values = jnp.pad(steps_left(spec)[..., 0], ((0, 1), (0, 0)))
        return CountsAndValues(Counts.create(spec, self.pooled), values)

    def plan(self, key: Array, state: CountsAndValues, spec: Spec, episode: Array) -> Plan:
        def look_ahead(stage: Array) -> Array:
            here, ahead = state.counts.at(stage), at_stage(state.values, stage + 1, 1)
            rewards, future, inverse = self.model(here, spec, ahead, stage)
            if spec.noisy_rewards:  # an estimate below 0 could rule an action out for good
                rewards = jnp.clip(rewards, 0, 1)
            bonus = simplified_bonus(
                spec, self.scale, inverse, (spec.horizon - stage).astype(float)
            )
            return rewards + bonus + jnp.where(here.visits > 0, future, ahead.mean())

        q_values = lax.map(look_ahead, jnp.arange(spec.horizon, dtype=jnp.int32))
        return greedy_plan(tie_key(key, self.ties), spec, q_values)

    def bonuses(self, state: CountsAndValues, spec: Spec, plan: Plan) -> Array:
        left = steps_left(spec)
        visits = jnp.broadcast_to(state.counts.visits, left.shape)
        anywhere = jnp.where(visits > 0, 0, state.values[1:].mean(-1)[:, None, None])
        return simplified_bonus(spec, self.scale, 1 / jnp.maximum(visits, 1), left) + anywhere

    def update(  # type: ignore[override]
        self,
        key: Array,
        state: CountsAndValues,
        spec: Spec,
        episode: Array,
        trajectory: Trajectory,
        *,
        plan: Plan | None = None,
    ) -> CountsAndValues:
        q_values = (plan or self.plan(key, state, spec, episode)).q_values
        assert q_values is not None
        stages, states, _ = trajectory.rows
        lowered = jnp.minimum(
            take(state.values, stages, states), best_along(spec, q_values, stages, states)
        )
        return CountsAndValues(
            state.counts.update(trajectory), put(state.values, lowered, stages, states)
        )


def greedy_ucbvi(
    *,
    scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
) -> GreedyUCBVI:
    """Greedy UCB-VI: real-time dynamic programming in the estimated model, with a bonus.

    After Efroni, Merlis, Ghavamzadeh & Mannor (2019), as experiments run it, with no guarantee.
    It plays greedily in `Q_h = r + bonus + p.V_{h+1}`, with UCB-VI's "simplified" bonus. V starts
    at H - h, and falls to `max Q` only in the states that an episode visits. A row without visits
    pays 0 and leads to every state alike. A noisy mean reward is clipped to [0, 1].

    Args:
        scale: multiplies the bonus's leading term.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent. Its state has `counts`, an `rl.Counts`, and `values` [H + 1, S].
    """
    return GreedyUCBVI(
        **shared_options(scale=scale, known_rewards=known_rewards, pooled=pooled, ties=ties)
    )
