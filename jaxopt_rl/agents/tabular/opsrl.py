"""OPSRL (Tiapkin et al. 2022): the best of several draws from an optimistic posterior."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.options import shared_options, tie_key
from jaxopt_rl.agents.tabular.base import known_means
from jaxopt_rl.agents.tabular.posteriors import PRIORS, Posterior
from jaxopt_rl.core import checks, threefry
from jaxopt_rl.core.gamma import gamma
from jaxopt_rl.core.tables import at_stage, dot
from jaxopt_rl.mdp.interface import Spec, Trajectory, stage_axis, true_rewards
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.planning.induction import Plan, backward_induction


class OPSRL(Agent, trusted=True):
    known_rewards: bool = struct.field(pytree_node=False)
    pooled: bool | None = struct.field(pytree_node=False)
    ties: str = struct.field(pytree_node=False)
    samples: int = struct.field(pytree_node=False)
    reward_prior: str | None = struct.field(pytree_node=False)

    def pools_stages(self, spec: Spec) -> bool:
        return not stage_axis(spec, self.pooled)

    def init(self, key: Array, spec: Spec) -> Posterior:
        return Posterior.create(spec, self.pooled, self.reward_prior)

    def plan(self, key: Array, state: Posterior, spec: Spec, episode: Array) -> Plan:
        transitions = state.drawn(threefry.subkey(key, 0), self._draw_transitions)
        drawn_rewards = state.drawn(
            threefry.subkey(key, 1), lambda key, x: x.draw_rewards(key, (self.samples,))
        )

        def backup(counts: Counts, next_values: Array, stage: Array) -> Array:
            here, (real, imaginary) = counts.at(stage), transitions(stage)
            future = dot(real, here.listed(next_values)[:, :, None])
            future += imaginary * (spec.horizon - 1 - stage)
            if self.known_rewards:
                return known_means(here, at_stage(true_rewards(spec), stage, 2)) + future.max(-1)
            return (drawn_rewards(stage) + future).max(-1)

        return backward_induction(tie_key(key, self.ties), spec, backup, state.counts)

    def _draw_transitions(self, key: Array, here: Posterior) -> tuple[Array, Array]:
        """The chances of the listed states [S, A, J, G], and of the imaginary one."""
        *rows, width = here.counts.sparse().shape
        check_size(f"opsrl with samples={self.samples:,}", *rows, self.samples, width)
        counts = jnp.broadcast_to(here.counts.sparse()[..., None, :], (*rows, self.samples, width))
        # A Dirichlet draw is normalized Gamma draws. Gamma(0) is 0, and Gamma(1) is exponential.
        real = gamma(key, counts)
        imaginary = -jnp.log(threefry.uniform(key, real.shape[:-1]))
        share = 1 / (real.sum(-1) + imaginary)
        return real * share[..., None], imaginary * share

    def update(
        self, key: Array, state: Posterior, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> Posterior:
        return state.update(key, trajectory)


def opsrl(
    samples: int = 8,
    *,
    reward_prior: str | None = None,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> OPSRL | Epochs:
    """OPSRL: posterior sampling that takes the best of several draws in each row.

    As in the experiments of Tiapkin et al. (2022), with no guarantee. Each episode draws pairs
    `p_j ~ Dirichlet(counts, 1)` and `r_j ~ Beta(1 + wins, 1 + losses)` for each row, and plans by
    `Q_h = max_j (r_j + p_j.V_{h+1})`. The Dirichlet's last entry is an imaginary state that pays 1
    at every step. A reward r is a win with probability r.

    Args:
        samples: the pairs drawn for each row.
        reward_prior: as for `psrl`, so by default "normal_gamma" under Gaussian noise.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is like that of `psrl`.
    """
    agent = OPSRL(
        samples=checks.integer("samples", samples),
        reward_prior=checks.choice("reward_prior", reward_prior, PRIORS),
        **shared_options(known_rewards=known_rewards, pooled=pooled, ties=ties),
    )
    return replanning(agent, replan)
