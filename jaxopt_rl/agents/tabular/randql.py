"""RandQL (Tiapkin et al. 2023): Q-learning that explores by random learning rates."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.options import noise_margin, shared_options, tie_key
from jaxopt_rl.core import checks, threefry
from jaxopt_rl.core.gamma import draw_beta, gamma
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.core.tables import add_at, put, take
from jaxopt_rl.mdp.interface import Spec, Trajectory, rewards_on
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.planning.induction import Plan, best_along, greedy_plan, steps_left


class Ensemble(struct.PyTreeNode):
    """The state of `randql`."""

    q_values: Float[Array, "H S A"]  # the acting table, which never rises
    tables: Sum  # [H, S, A, J]; compensated, as late steps are smaller than Q's rounding
    visits: Int[Array, "H S A"]


class RandQL(Agent, trusted=True):
    samples: int = struct.field(pytree_node=False)
    known_rewards: bool = struct.field(pytree_node=False)
    ties: str = struct.field(pytree_node=False)

    def pools_stages(self, spec: Spec) -> bool:
        return False

    def init(self, key: Array, spec: Spec) -> Ensemble:
        ceiling = steps_left(spec)
        check_size(f"randql with samples={self.samples:,}", *ceiling.shape, self.samples)
        tables = Sum.zeros((*ceiling.shape, self.samples)).add(ceiling[..., None])
        return Ensemble(ceiling, tables, jnp.zeros(ceiling.shape, jnp.int32))

    def plan(self, key: Array, state: Ensemble, spec: Spec, episode: Array) -> Plan:
        return greedy_plan(tie_key(key, self.ties), spec, state.q_values)

    def update(
        self, key: Array, state: Ensemble, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> Ensemble:
        # A step reads only the next stage, which is not yet updated, so all steps go at once.
        rows, horizon = trajectory.rows, spec.horizon
        left, following = (horizon - rows[0]).astype(float), jnp.minimum(rows[0] + 1, horizon - 1)
        ahead = jnp.where(
            left > 1, best_along(spec, state.q_values, following, trajectory.states[1:]), 0
        )
        observed = (rewards_on(spec, trajectory, self.known_rewards) + ahead)[:, None]

        prior, shape = 1 / spec.num_states, (horizon, self.samples)
        weight = jnp.broadcast_to(take(state.visits, *rows)[:, None] + 1 + prior, shape)
        imagined = draw_beta(threefry.subkey(key, 0), jnp.full(shape, prior), weight)
        fresh = gamma(threefry.subkey(key, 1), jnp.full(shape, horizon + 1))
        rate = fresh / (fresh + gamma(threefry.subkey(key, 2), weight))

        entries = *(index[:, None] for index in rows), jnp.arange(self.samples)[None]
        old, targets = state.tables.take(*entries), observed + imagined * (left[:, None] - observed)
        new = old.add(rate * (targets - old.total))
        best = new.total.max(-1)
        if spec.noisy_rewards:  # all tables see the same noise, and the acting one never recovers
            best += 2 * noise_margin(spec, take(state.visits, *rows) + 1.0)
        acting = jnp.minimum(take(state.q_values, *rows), best)
        return Ensemble(
            put(state.q_values, acting, *rows),
            state.tables.put(new, *entries),
            add_at(state.visits, 1, *rows),
        )


def randql(samples: int = 10, *, known_rewards: bool = False, ties: str = "random") -> RandQL:
    """RandQL: an ensemble of Q-tables for each stage, each with random learning rates.

    As in the experiments of Tiapkin et al. (2023), with no guarantee. Every table starts at H - h.
    On a row's n-th visit, let `m = n + 1/S`, and for each table draw `u ~ Beta(m, 1/S)` and
    `w ~ Beta(H + 1, m)`:

        Q_j += w (u (r + V(next)) + (1 - u) (H - h) - Q_j)

    It plays greedily in the least that `max_j Q_j` has been. The paper has no noise. Under noise,
    we add `2 sqrt((c^2 - 1)/n)` to that maximum, with the factor c of `ucbvi`.

    Args:
        samples: the tables.
        known_rewards: plan with the true mean rewards.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent. Its state has `q_values` and `visits` [H, S, A], and `tables.total` [H, S, A, J].
    """
    return RandQL(
        samples=checks.integer("samples", samples),
        **shared_options(known_rewards=known_rewards, ties=ties),
    )
