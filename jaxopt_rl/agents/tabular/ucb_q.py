"""Optimistic Q-learning (Jin, Allen-Zhu, Bubeck & Jordan 2018), with constants of our own."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.options import log_term, noise_factor, noise_margin, shared_options, tie_key
from jaxopt_rl.agents.tabular.ucbvi import simplified_bonus
from jaxopt_rl.core import checks
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.core.tables import add_at, take
from jaxopt_rl.mdp.interface import Spec, Trajectory, rewards_on
from jaxopt_rl.planning.induction import Plan, best_along, greedy_plan, steps_left


class QTable(struct.PyTreeNode):
    """The state of `ucb_q`."""

    q_values: Sum  # [H, S, A]; compensated, as late steps are smaller than Q's rounding
    visits: Int[Array, "H S A"]


class UCBQ(Agent, trusted=True):
    scale: Array | float
    delta: ArrayLike
    bonus: str = struct.field(pytree_node=False)
    known_rewards: bool = struct.field(pytree_node=False)
    ties: str = struct.field(pytree_node=False)

    def pools_stages(self, spec: Spec) -> bool:
        return False

    def init(self, key: Array, spec: Spec) -> QTable:
        ceiling = steps_left(spec)
        return QTable(Sum.zeros(ceiling.shape).add(ceiling), jnp.zeros(ceiling.shape, jnp.int32))

    def plan(self, key: Array, state: QTable, spec: Spec, episode: Array) -> Plan:
        return greedy_plan(tie_key(key, self.ties), spec, state.q_values.total)

    def bonuses(self, state: QTable, spec: Spec, plan: Plan) -> Array:
        left = steps_left(spec)
        bonus = self._bonus(spec, jnp.maximum(state.visits, 1.0), left)
        return jnp.where(state.visits > 0, bonus, left)

    def _bonus(self, spec: Spec, visits: Array, left: Array) -> Array:
        if self.bonus == "simplified":
            bonus = simplified_bonus(spec, self.scale, 1 / visits, left)
            # The learning rate forgets early rewards, so Q keeps more noise than a mean does.
            return bonus + self.scale * noise_margin(spec, visits) if spec.noisy_rewards else bonus
        rate = spec.horizon**3.0 * log_term(spec, self.delta) / visits
        return self.scale * noise_factor(spec) * jnp.sqrt(rate)

    def update(
        self, key: Array, state: QTable, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> QTable:
        # A step reads only the next stage, which is not yet updated, so all steps go at once.
        rows, horizon = trajectory.rows, spec.horizon
        stages = rows[0]
        left = (horizon - stages).astype(float)
        following = jnp.minimum(stages + 1, horizon - 1)
        ahead = best_along(spec, state.q_values.total, following, trajectory.states[1:])
        ahead = jnp.where(left > 1, jnp.minimum(ahead, left - 1), 0)
        visits = take(state.visits, *rows) + 1.0
        bonus = self._bonus(spec, visits, left)
        rewards = rewards_on(spec, trajectory, self.known_rewards)
        error = rewards + ahead + bonus - take(state.q_values.total, *rows)
        steps = (horizon + 1) / (horizon + visits) * error
        return QTable(state.q_values.add_at(steps, *rows), add_at(state.visits, 1, *rows))


def ucb_q(
    bonus: str = "simplified",
    *,
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    ties: str = "random",
) -> UCBQ:
    """Optimistic Q-learning, with a table for each stage and no model.

    After Jin, Allen-Zhu, Bubeck & Jordan (2018), with constants of our own. A row's t-th visit
    moves Q by `(H + 1)/(H + t)` towards `r + V(next) + bonus`.

    Args:
        bonus: "simplified" is UCB-VI's. "hoeffding" is `scale sqrt(H^3 ln(3 S A H K/delta)/t)`, as
            in the paper's analysis, and needs a tiny `scale` to learn. Both grow with the factor c
            of `ucbvi` for noise, and "simplified" also gains `scale sqrt((c^2 - 1)/t)`.
        scale: multiplies the bonus's leading term.
        delta: the confidence level in the "hoeffding" bonus.
        known_rewards: plan with the true mean rewards.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent. Its state has `q_values.total` and `visits`, both [H, S, A].
    """
    return UCBQ(
        bonus=checks.choice("bonus", bonus, ("hoeffding", "simplified")),
        **shared_options(scale=scale, delta=delta, known_rewards=known_rewards, ties=ties),
    )
