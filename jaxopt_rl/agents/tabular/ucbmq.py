"""UCBMQ (Menard et al. 2021): Q-learning whose momentum corrects the bias of old targets."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.options import shared_options, tie_key
from jaxopt_rl.agents.slots import Slotted, checked_steps
from jaxopt_rl.agents.tabular.ucbvi import simplified_bonus
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.core.tables import add_at, put, take
from jaxopt_rl.mdp.interface import Spec, Trajectory, rewards_on
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.planning.induction import Plan, best_along, greedy_plan, steps_left


class MomentumTables(struct.PyTreeNode, Slotted):
    """The state of `ucbmq`."""

    q_values: Sum  # [H, S, A]; compensated, as late steps are smaller than Q's rounding
    upper: Float[Array, "H S A"]  # Q plus its bonus
    values: Float[Array, "H+1 S"]  # V, which never rises
    # W [H, S, A, G], for each successor: the V that Q has averaged. It is compensated too, because
    # if W stalled short of V, the momentum would move Q for ever.
    bias_values: Sum
    visits: Int[Array, "H S A"]
    successors: Int[Array, "... S A G"] | None


class UCBMQ(Agent, trusted=True):
    scale: Array | float
    known_rewards: bool = struct.field(pytree_node=False)
    ties: str = struct.field(pytree_node=False)

    def pools_stages(self, spec: Spec) -> bool:
        return False

    def init(self, key: Array, spec: Spec) -> MomentumTables:
        upper = steps_left(spec)
        width = spec.num_states if spec.successors is None else spec.successors.shape[-1]
        check_size("ucbmq's bias values", *upper.shape, width)
        return MomentumTables(
            q_values=Sum.zeros(upper.shape),
            upper=upper,
            values=jnp.pad(upper[..., 0], ((0, 1), (0, 0))),
            bias_values=Sum.zeros((*upper.shape, width)),
            visits=jnp.zeros(upper.shape, jnp.int32),
            successors=spec.successors,
        )

    def plan(self, key: Array, state: MomentumTables, spec: Spec, episode: Array) -> Plan:
        return greedy_plan(tie_key(key, self.ties), spec, state.upper)

    def bonuses(self, state: MomentumTables, spec: Spec, plan: Plan) -> Array:
        return state.upper - state.q_values.total

    def update(
        self, key: Array, state: MomentumTables, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> MomentumTables:
        # A step reads only the next stage, which is not yet updated, so all steps go at once.
        trajectory = checked_steps(state, trajectory)
        rows, horizon = trajectory.rows, spec.horizon
        stages, states, _ = rows
        visits = take(state.visits, *rows) + 1.0
        rate, momentum = 1 / visits, horizon * (visits - 1) / (visits * (horizon + visits))

        rewards = rewards_on(spec, trajectory, self.known_rewards)
        ahead = take(state.values, stages + 1, trajectory.states[1:])
        bias, old = state.bias_values.take(*rows, trajectory.slots), state.q_values.take(*rows)
        change = rate * (rewards + ahead - old.total) + momentum * (
            ahead - bias.total + bias.excess
        )
        new = old.add(change)

        bonus = simplified_bonus(spec, self.scale, rate, (horizon - stages).astype(float))
        # Unlucky rewards could take Q so far below 0 that the action is never tried again.
        estimate = jnp.maximum(new.total, 0) if spec.noisy_rewards else new.total
        upper = put(state.upper, estimate + bonus, *rows)
        best = best_along(spec, upper, stages, states)
        values = jnp.clip(best, 0, take(state.values, stages, states))
        return state.replace(
            q_values=state.q_values.put(new, *rows),
            upper=upper,
            values=put(state.values, values, stages, states),
            bias_values=_average(state.bias_values, state.values, spec, rows, rate + momentum),
            visits=add_at(state.visits, 1, *rows),
        )


def _average(biases: Sum, values: Array, spec: Spec, rows: tuple[Array, ...], share: Array) -> Sum:
    """W moves towards V at all of a row's successors, not only at the one that was reached."""
    slots = jnp.arange(biases.total.shape[-1])[None]
    entries = *(index[:, None] for index in rows), slots
    successors = slots if spec.successors is None else take(spec.successors, *entries)
    old = biases.take(*entries)
    error = take(values, entries[0] + 1, successors) - old.total + old.excess
    return biases.put(old.add(share[:, None] * error), *entries)


def ucbmq(*, scale: ArrayLike = 1.0, known_rewards: bool = False, ties: str = "random") -> UCBMQ:
    """UCBMQ: optimistic Q-learning with momentum, and a table for each stage.

    As in the experiments of Menard et al. (2021), whose bonus has no guarantee. On a row's n-th
    visit, which leads to x', let `alpha = 1/n` and `gamma = H (n - 1)/(n (H + n))`:

        Q += alpha (r + V(x') - Q) + gamma (V(x') - W(x'))
        W += (alpha + gamma) (V - W), at every next state

    It plays greedily in `Q + min(scale/sqrt(n) + (H - h)/n, H - h)`, whose bonus grows with
    any noise as that of `ucbvi` does. A noisy Q counts as at least 0 there. V is the least that the
    best of those values has been.

    Args:
        scale: multiplies the bonus's leading term.
        known_rewards: plan with the true mean rewards.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent. Its state has `q_values.total`, `upper` (with the bonus) and `visits`, all
        [H, S, A]; `values` [H + 1, S]; and `bias_values.total`, each row's W over its successors.
    """
    return UCBMQ(**shared_options(scale=scale, known_rewards=known_rewards, ties=ties))
