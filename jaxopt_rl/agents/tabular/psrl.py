"""PSRL (Osband, Russo & Van Roy 2013): plan in one model drawn from the posterior."""

from collections.abc import Callable

import jax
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
from jaxopt_rl.agents.tabular.sticks import SparseDraw, sticks_pay
from jaxopt_rl.core import checks, threefry
from jaxopt_rl.core.gamma import log_gamma
from jaxopt_rl.core.tables import at_stage, dot
from jaxopt_rl.mdp.interface import Spec, Trajectory, stage_axis, true_rewards
from jaxopt_rl.planning.induction import Plan
from jaxopt_rl.planning.relative import plan_by

_SWEEPS = 100  # about as many as a continuing MDP's plan takes


class PSRL(Agent, trusted=True):
    prior: ArrayLike | None
    reward_prior: str | None = struct.field(pytree_node=False)
    known_rewards: bool = struct.field(pytree_node=False)
    pooled: bool | None = struct.field(pytree_node=False)
    ties: str = struct.field(pytree_node=False)

    samples_a_model = True

    def pools_stages(self, spec: Spec) -> bool:
        return not stage_axis(spec, self.pooled)

    def init(self, key: Array, spec: Spec) -> Posterior:
        return Posterior.create(spec, self.pooled, self.reward_prior)

    def plan(self, key: Array, state: Posterior, spec: Spec, episode: Array) -> Plan:
        transitions = self._draw_transitions(threefry.subkey(key, 0), state, spec)
        drawn_rewards = state.drawn(threefry.subkey(key, 1), lambda key, x: x.draw_rewards(key))

        def backup(counts: Counts, next_values: Array, stage: Array) -> Array:
            future = transitions(next_values, stage)
            if self.known_rewards:
                return (
                    known_means(counts.at(stage), at_stage(true_rewards(spec), stage, 2)) + future
                )
            return drawn_rewards(stage) + future

        return plan_by(tie_key(key, self.ties), spec, backup, state.counts, episode)

    def continuing(self) -> Agent | None:
        return Epochs(self)

    def _draw_transitions(
        self, key: Array, state: Posterior, spec: Spec
    ) -> Callable[[Array, Array], Array]:
        """A model, as the function from a stage's next values to their mean in each row."""
        uses = spec.horizon if state.counts.visits.ndim == 2 else 1
        if self.prior is None and sticks_pay(spec.num_states, _SWEEPS if spec.continuing else uses):
            rows = state.drawn(key, lambda key, x: SparseDraw.create(key, x.counts))
            return lambda values, stage: rows(stage).expect(state.counts.at(stage), values)
        model = jax.nn.softmax(log_gamma(key, self._concentrations(state.counts.dense())))
        return lambda values, stage: dot(at_stage(model, stage, 3), values)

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

    def update(
        self, key: Array, state: Posterior, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> Posterior:
        return state.update(key, trajectory)


def _checked_prior(prior: ArrayLike) -> ArrayLike:
    table = checks.numbers("prior", prior)
    if not table.ndim:
        return checks.number("prior", prior, 0, strict=True)
    if not checks.traced(table) and not (table.size and table.min() >= 0 and table.any(-1).all()):
        raise ValueError("prior must hold weights of at least 0, with one above 0 in every row.")
    return jnp.asarray(table, float)


def psrl(
    prior: ArrayLike | None = None,
    reward_prior: str | None = None,
    *,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> PSRL | Epochs:
    """Posterior sampling: each episode, plan in a model drawn from the posterior.

    After Osband, Russo & Van Roy (2013). Each row is drawn from `Dirichlet(prior + counts)`.
    With the default prior, that costs a row's successors and not S.

    Args:
        prior: the Dirichlet weight of each next state: a number, [S], [S, A, S], or [H, S, A, S]
            if stages are not pooled. In an array, 0 rules a transition out until it is seen. The
            default is 1/S. In `rl.grid`, pass [S] as a tuple: a list or an array with one axis
            is a grid of numbers there.
        reward_prior: "beta" is Beta(1, 1), where a reward r is a win with probability r, so it
            clips rewards to their range. "normal_gamma" has mean 1, variance 1 and pseudocount 1,
            as in the paper. The default is "normal_gamma" under Gaussian noise, and else "beta".
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent. Its state has `counts`, an `rl.Counts` whose rewards are the wins under "beta";
        and `squares.total`, the sum of each row's squared rewards under "normal_gamma".
    """
    agent = PSRL(
        prior=None if prior is None else _checked_prior(prior),
        reward_prior=checks.choice("reward_prior", reward_prior, PRIORS),
        **shared_options(known_rewards=known_rewards, pooled=pooled, ties=ties),
    )
    return replanning(agent, replan)
