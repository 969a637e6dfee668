"""`learner`: one episode of one agent in one environment."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxopt_rl.agents.base import Agent, Recommendation, check_like, updated
from jaxopt_rl.agents.slots import check_layout
from jaxopt_rl.core import checks
from jaxopt_rl.core.arrays import strongly_typed
from jaxopt_rl.core.threefry import subkey
from jaxopt_rl.engines.xla.meshes import on_any_mesh
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import as_policy
from jaxopt_rl.runner.admission import admit, agent_for, check_agent, check_mdp
from jaxopt_rl.runner.faults import FOREIGN_STATE
from jaxopt_rl.runner.settings import setting_of
from jaxopt_rl.runner.settings.base import Setting, Sums
from jaxopt_rl.runner.settings.kept import keeping

# Each use of randomness has its own key, a function of the run's key and the episode alone.
_INIT, _PLAN, _PLAY, _UPDATE, _RECOMMEND, _START = range(6)


class Outcome(struct.PyTreeNode):
    """What happened in one episode.

    Attributes:
        plan: the agent's.
        trajectory: as the agent saw it, with rewards mapped to [0, 1].
        fault: 0, or why the plan is broken: 1 for NaN Q-values, 2 for an action out of range, 3 for
            probabilities that are no distribution, 4 for an unavailable action, 5 for a state
            from an MDP with other possible transitions, 7 for a search that did not converge, and
            8 and 9 for a simulator's reward and features.
        sums: this episode's term of each of the run's curves, by name. They are NaN after a fault.
    """

    plan: Any
    trajectory: Any
    fault: Int[Array, ""]
    sums: Sums

    @property
    def regret(self) -> Float[Array, "..."] | None:
        """Of this episode alone, in the MDP's reward units."""
        return self.sums.get("regret")

    @property
    def returns(self) -> Float[Array, "..."] | None:
        """In a simulator, the sum of this episode's rewards, in its own units; else None."""
        return self.sums.get("returns")

    @property
    def excess(self) -> Float[Array, "..."] | None:
        """Under a constraint, the policy's exact expected cost less the limit; else None."""
        return self.sums.get("net_violation")

    def with_fault(self, fault: Array) -> "Outcome":
        sums = {name: jnp.where(fault == 0, x, jnp.nan) for name, x in self.sums.items()}
        return self.replace(fault=fault, sums=sums)


class Located(struct.PyTreeNode):
    """What `Learner.step` carries in a continuing MDP."""

    agent: Any  # its state
    position: Int[Array, ""]  # the MDP's, where the next step starts


class Learner(struct.PyTreeNode):
    """An agent in an MDP, as `rl.learner` makes it. It is a pytree, and its methods are pure.

    Attributes:
        agent: who learns.
        mdp: the true model.
        spec: what the agent is told of it.
        setting: what plays a plan and scores it.
    """

    agent: Agent
    mdp: MDP
    spec: Spec
    setting: Setting

    @on_any_mesh
    def init(self, key: Array) -> Any:
        """The state before any episode, for the run of `key`.

        It is the agent's. In a continuing MDP it has that as `agent`, and the MDP's as `position`.
        """
        state, carry = self.start(key)
        return Located(state, carry) if self.spec.continuing else state

    @on_any_mesh
    def step(self, key: Array, state: Any, episode: ArrayLike) -> tuple[Any, Outcome]:
        """Plan, evaluate the policy, play it, and update the agent.

        Args:
            key: the run's, the same in every episode.
            state: from `init` or the last step.
            episode: counts from 0.

        Returns:
            The new state, and an outcome with `plan`, `trajectory`, `regret` and `fault`.
        """
        (fresh, carry), located = self.start(key), isinstance(state, Located)
        if located:
            state, carry = state.agent, state.position
        foreign = check_layout(state, fresh)
        state, carry, outcome = self.play(key, state, carry, episode)
        outcome = outcome.with_fault(jnp.where(foreign, FOREIGN_STATE, outcome.fault))
        return Located(state, carry) if located else state, outcome

    @on_any_mesh
    def plan(self, key: Array, state: Any, episode: ArrayLike) -> Any:
        """The plan that `step` would play."""
        episode = jnp.asarray(episode, jnp.int32)
        state = state.agent if isinstance(state, Located) else state
        plan = self.agent.plan(subkey(key, episode, _PLAN), state, self.spec, episode)
        return self.setting.checked(self.agent, plan)

    @on_any_mesh
    def recommend(self, key: Array, state: Any, episode: ArrayLike) -> Recommendation:
        """What the agent would hand over after so many episodes."""
        episode = jnp.asarray(episode, jnp.int32)
        found = self.agent.recommend(subkey(key, episode, _RECOMMEND), state, self.spec, episode)
        if not isinstance(found, Recommendation) or np.ndim(found.error_bound):
            name = type(self.agent).__name__
            raise ValueError(
                f"{name}.recommend must return an rl.Recommendation of a policy and one number."
            )
        return Recommendation(
            as_policy(self.mdp, found.policy), jnp.asarray(found.error_bound, float)
        )

    def start(self, key: Array) -> tuple[Any, Any]:
        """The agent's first state, and the setting's first carry."""
        state = strongly_typed(self.agent.init(subkey(key, 0, _INIT), self.spec))
        return state, self.setting.start(subkey(key, 0, _START))

    def play(
        self, key: Array, state: Any, carry: Any, episode: ArrayLike
    ) -> tuple[Any, Any, Outcome]:
        """The episode itself: the next state, the next carry, and the outcome."""
        agent, episode = self.agent, jnp.asarray(episode, jnp.int32)
        plan = self.plan(key, state, episode)
        carry, path, fault, sums = self.setting.play(subkey(key, episode, _PLAY), carry, plan)
        after = updated(agent, subkey(key, episode, _UPDATE), state, self.spec, episode, path, plan)
        after = strongly_typed(after)
        check_like(agent, strongly_typed(state), after)
        return after, carry, Outcome(plan, path, fault, sums).with_fault(fault)


@on_any_mesh
def learner(agent: Agent, mdp: MDP, *, budget: int) -> Learner:
    """The runner's own episode, for a loop of your own: to print and debug, or to `lax.scan`.

    With one key throughout, it repeats `rl.run`. Outside `jit` every value is concrete and a broken
    policy is an error; wrap `step` in `jax.jit` once that is no longer needed, since it is slow.

    Args:
        agent: any `rl.Agent`.
        mdp: one MDP, or an `rl.Simulator`. There an outcome has the episode's `returns`, and any
            regret comes from those sampled returns.
        budget: the K in the agent's widths.

    Returns:
        A pytree with `init(key) -> state` and `step(key, state, episode) -> (state, outcome)`.

    Example:
        >>> key, mdp = jax.random.key(0), rl.envs.river_swim()
        >>> loop = rl.learner(rl.agents.ucb_q(), mdp, budget=100)
        >>> state, outcome = loop.step(key, loop.init(key), 0)
        >>> print(outcome.trajectory.states.shape, 0 <= outcome.regret <= 3.4)
        (21,) True
    """
    agent, mdp, budget = check_agent(agent), check_mdp(mdp), checks.integer("budget", budget)
    admit(agent, [mdp], budget)
    agent = agent_for(agent, mdp)
    setting = keeping(setting_of(mdp).create(agent, mdp, budget), agent)
    return Learner(agent, mdp, mdp.spec(budget), setting)
