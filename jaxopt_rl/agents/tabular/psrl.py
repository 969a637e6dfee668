"""PSRL (Osband, Russo & Van Roy 2013): plan in one model drawn from the posterior."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.options import shared_options, tie_key
from jaxopt_rl.core import checks, threefry
from jaxopt_rl.core.gamma import log_gamma
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.core.tables import add_at, at_stage, dot
from jaxopt_rl.mdp.interface import Spec, Trajectory, true_rewards
from jaxopt_rl.planning.induction import Plan, backward_induction


class Posterior(struct.PyTreeNode):
    """The state of `psrl`."""

    counts: Counts  # under the Beta prior, its rewards are coin flips
    squares: Sum | None  # [..., S, A]: of the rewards, under the normal-gamma prior


def flip_coins(key: Array, trajectory: Trajectory) -> Trajectory:
    """A reward r becomes 1 with probability r and else 0, which a Beta prior can take."""
    wins = threefry.uniform(key, trajectory.rewards.shape) < trajectory.rewards
    return trajectory.replace(rewards=jnp.where(jnp.isnan(trajectory.rewards), jnp.nan, wins))


def draw_beta(key: Array, wins: Array, trials: Array) -> Array:
    """From Beta(1 + wins, 1 + losses)."""
    up, down = log_gamma(key, 1 + jnp.stack([wins, jnp.maximum(trials - wins, 0)]))
    return jax.nn.sigmoid(up - down)


class PSRL(Agent):
    prior: ArrayLike | None
    reward_prior: str = struct.field(pytree_node=False)
    known_rewards: bool = struct.field(pytree_node=False)
    pooled: bool | None = struct.field(pytree_node=False)
    ties: str = struct.field(pytree_node=False)

    def init(self, key: Array, spec: Spec) -> Posterior:
        counts = Counts.create(spec, self.pooled)
        squares = None if self.reward_prior == "beta" else Sum.zeros(counts.visits.shape)
        return Posterior(counts, squares)

    def plan(self, key: Array, state: Posterior, spec: Spec, episode: Array) -> Plan:
        weights = log_gamma(threefry.subkey(key, 0), self._concentrations(state.counts.dense()))
        rewards = true_rewards(spec) if self.known_rewards else self._draw_rewards(key, state)

        def backup(model: tuple[Array, Array], next_values: Array, stage: Array) -> Array:
            transitions, rewards = at_stage(model[0], stage, 3), at_stage(model[1], stage, 2)
            return rewards + dot(transitions, next_values)

        model = jax.nn.softmax(weights), rewards
        return backward_induction(tie_key(key, self.ties), spec, backup, model)

    def _concentrations(self, counts: Array) -> Array:
        """Of each row's Dirichlet posterior."""
        if self.prior is None:
            return counts + 1 / counts.shape[-1]
        shape = jnp.shape(self.prior)
        if shape not in ((), counts.shape[-1:], counts.shape[-3:], counts.shape):
            raise ValueError(
                f"prior has shape {shape}; expected a number, [S], [S, A, S] = "
                f"{counts.shape[-3:]}, or [H, S, A, S] if stages are not pooled."
            )
        return counts + jnp.broadcast_to(self.prior, counts.shape)

    def _draw_rewards(self, key: Array, state: Posterior) -> Array:
        visits, total = state.counts.visits, state.counts.total_rewards
        key, other = threefry.subkey(key, 1), threefry.subkey(key, 2)
        if state.squares is None:
            return draw_beta(key, total, visits)
        # The prior acts as one observation of mean 1 and variance 1.
        count = visits + 1.0
        mean = (total + 1) / count
        scatter = 1 + jnp.maximum(state.squares.total + 1 - count * mean**2, 0)
        precision = jnp.exp(log_gamma(key, count / 2)) * 2 / scatter
        return mean + threefry.normal(other, mean.shape) / jnp.sqrt(count * precision)

    def update(
        self, key: Array, state: Posterior, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> Posterior:
        if state.squares is None:
            return Posterior(state.counts.update(flip_coins(key, trajectory)), None)
        empty = jnp.zeros_like(state.squares.total)
        squares = add_at(empty, trajectory.rewards**2, *trajectory.rows)
        return Posterior(state.counts.update(trajectory), state.squares.add(squares))


def _checked_prior(prior: ArrayLike) -> ArrayLike:
    table = checks.numbers("prior", prior)
    if not table.ndim:
        return checks.number("prior", prior, 0, strict=True)
    if not checks.traced(table) and not (table.size and table.min() >= 0 and table.any(-1).all()):
        raise ValueError("prior must hold weights of at least 0, with one above 0 in every row.")
    return jnp.asarray(table, float)


def psrl(
    prior: ArrayLike | None = None,
    reward_prior: str = "beta",
    *,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
) -> PSRL:
    """Posterior sampling: each episode, plan in a model drawn from the posterior.

    After Osband, Russo & Van Roy (2013). Each row is drawn from `Dirichlet(prior + counts)`.

    Args:
        prior: the Dirichlet weight of each next state: a number, [S], [S, A, S], or [H, S, A, S]
            if stages are not pooled. In an array, 0 rules a transition out until it is seen. The
            default is 1/S. In `rl.grid`, pass [S] as a tuple: a list or an array with one axis
            is a grid of numbers there.
        reward_prior: "beta" is Beta(1, 1), where a reward r is a win with probability r.
            "normal_gamma" has mean 1, variance 1 and pseudocount 1, as in the paper.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.

    Returns:
        An agent. Its state has `counts`, an `rl.Counts` whose rewards are the wins under "beta";
        and `squares.total`, the sum of each row's squared rewards under "normal_gamma".
    """
    return PSRL(
        prior=None if prior is None else _checked_prior(prior),
        reward_prior=checks.choice("reward_prior", reward_prior, ("beta", "normal_gamma")),
        **shared_options(known_rewards=known_rewards, pooled=pooled, ties=ties),
    )
