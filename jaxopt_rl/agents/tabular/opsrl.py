"""OPSRL (Tiapkin et al. 2022): the best of several draws from an optimistic posterior."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.options import shared_options, tie_key
from jaxopt_rl.agents.tabular.base import CountingAgent
from jaxopt_rl.agents.tabular.psrl import draw_beta, flip_coins
from jaxopt_rl.core import checks, threefry
from jaxopt_rl.core.gamma import log_gamma
from jaxopt_rl.core.tables import at_stage, dot
from jaxopt_rl.mdp.interface import Spec, Trajectory, true_rewards
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.planning.induction import Plan, backward_induction


class OPSRL(CountingAgent):
    samples: int = struct.field(pytree_node=False)

    def plan(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Plan:
        def backup(draws: tuple[Array, Array, Array], next_values: Array, stage: Array) -> Array:
            real, imaginary, rewards = draws
            listed = state.at(stage).listed(next_values)[:, :, None]
            future = dot(at_stage(real, stage, 4), listed)
            future += at_stage(imaginary, stage, 3) * (spec.horizon - 1 - stage)
            return (at_stage(rewards, stage, 3) + future).max(-1)

        draws = *self._draw_transitions(key, state), self._draw_rewards(key, state, spec)
        return backward_induction(tie_key(key, self.ties), spec, backup, draws)

    def _draw_transitions(self, key: Array, state: Counts) -> tuple[Array, Array]:
        """The chances of the listed states [..., S, A, J, G], and of the imaginary one."""
        *rows, width = state.sparse().shape
        check_size(f"opsrl with samples={self.samples:,}", *rows, self.samples, width)
        counts = jnp.broadcast_to(state.sparse()[..., None, :], (*rows, self.samples, width))
        # A Dirichlet draw is normalized Gamma draws. Gamma(0) is 0, and Gamma(1) is exponential.
        real = jnp.exp(log_gamma(threefry.subkey(key, 0), counts.astype(float)))
        imaginary = -jnp.log(threefry.uniform(threefry.subkey(key, 1), real.shape[:-1]))
        total = real.sum(-1) + imaginary
        return real / total[..., None], imaginary / total

    def _draw_rewards(self, key: Array, state: Counts, spec: Spec) -> Array:
        if self.known_rewards:
            return true_rewards(spec)[..., None]
        wins = jnp.broadcast_to(state.total_rewards[..., None], (*state.visits.shape, self.samples))
        return draw_beta(threefry.subkey(key, 2), wins, state.visits[..., None])

    def update(
        self, key: Array, state: Counts, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> Counts:
        return state.update(flip_coins(key, trajectory))


def opsrl(
    samples: int = 8,
    *,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
) -> OPSRL:
    """OPSRL: posterior sampling that takes the best of several draws in each row.

    As in the experiments of Tiapkin et al. (2022), with no guarantee. Each episode draws pairs
    `p_j ~ Dirichlet(counts, 1)` and `r_j ~ Beta(1 + wins, 1 + losses)` for each row, and plans by
    `Q_h = max_j (r_j + p_j.V_{h+1})`. The Dirichlet's last entry is an imaginary state that pays 1
    at every step. A reward r is a win with probability r.

    Args:
        samples: the pairs drawn for each row.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent whose state is an `rl.Counts`, with the wins as its rewards.
    """
    return OPSRL(
        samples=checks.integer("samples", samples),
        **shared_options(known_rewards=known_rewards, pooled=pooled, ties=ties),
    )
