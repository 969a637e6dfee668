"""Epsilon-greedy: plan in the estimated model, and explore by random actions."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.options import shared_options, tie_key
from jaxopt_rl.agents.tabular.base import CountingAgent
from jaxopt_rl.core import checks
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.planning.induction import Plan
from jaxopt_rl.planning.relative import plan_by


class EpsilonGreedy(CountingAgent, trusted=True):
    epsilon: ArrayLike

    def plan(self, key: Array, state: Counts, spec: Spec, episode: Array) -> Plan:
        def backup(counts: Counts, next_values: Array, stage: Array) -> Array:
            return self.rewards(counts.at(stage), spec, stage) + counts.expect(next_values, stage)

        plan = plan_by(tie_key(key, self.ties), spec, backup, state, episode)
        greedy = jax.nn.one_hot(plan.policy, spec.num_actions)
        uniform = jnp.broadcast_to(spec.available / spec.available.sum(-1)[..., None], greedy.shape)
        chances = (1 - self.epsilon) * greedy + self.epsilon * uniform
        return plan.replace(policy=jnp.where(plan.policy[..., None] < 0, jnp.nan, chances))

    def continuing(self) -> Agent | None:
        return Epochs(self)


def epsilon_greedy(
    epsilon: ArrayLike = 0.1,
    *,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> EpsilonGreedy | Epochs:
    """Greedy in the estimated model, but uniformly random with probability `epsilon`.

    Its regret is that of the randomized policy. Rows without visits pay 0 and lead nowhere or,
    in a continuing MDP, to the worst state.

    Args:
        epsilon: the chance, at each step, of a random available action.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.Counts`.
    """
    agent = EpsilonGreedy(
        epsilon=checks.number("epsilon", epsilon, 0, 1),
        **shared_options(known_rewards=known_rewards, pooled=pooled, ties=ties),
    )
    return replanning(agent, replan)
