"""`learner`: one episode of one agent in one MDP."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxopt_rl.agents.base import Agent, Recommendation, recommends, updated
from jaxopt_rl.agents.catalog import KINDS, name_of, settings_of
from jaxopt_rl.agents.slots import check_layout
from jaxopt_rl.core import checks
from jaxopt_rl.core.sums import LONG
from jaxopt_rl.core.tables import take
from jaxopt_rl.core.threefry import subkey
from jaxopt_rl.mdp.interface import Spec, Trajectory
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import as_policy, rollout, step_from
from jaxopt_rl.planning.constrained import Search, constrained_optimum, relative_rounding
from jaxopt_rl.planning.exact import action_gaps, best_solution, follow
from jaxopt_rl.planning.greedy import ties_with
from jaxopt_rl.planning.induction import Plan
from jaxopt_rl.runner.faults import CAUSES, FOREIGN_STATE, UNAVAILABLE, UNCONVERGED, fault_of

# Each use of randomness has its own key, a function of the run's key and the episode alone.
_INIT, _PLAN, _PLAY, _UPDATE, _RECOMMEND, _START = range(6)
_NOTICEABLE = 0.01  # a loss in one episode, in units of the rewards' range


class Outcome(struct.PyTreeNode):
    """What happened in one episode.

    Attributes:
        plan: the agent's.
        trajectory: as the agent saw it, with rewards mapped to [0, 1].
        regret: of this episode alone, exact, in the MDP's reward units. NaN if there is a fault.
        fault: 0, or why the plan is broken: 1 for NaN Q-values, 2 for an action out of range, 3 for
            probabilities that are no distribution, 4 for an unavailable action, 5 for a state
            from an MDP with other possible transitions, and 7 for a search that did not converge.
        excess: under a constraint, the policy's exact expected cost less the limit; else None.
    """

    plan: Plan
    trajectory: Trajectory
    regret: Float[Array, ""]
    fault: Int[Array, ""]
    excess: Float[Array, ""] | None = None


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
        gaps: `V* - Q*`, against which policies are evaluated.
        optimum: under a constraint, what the search in the true model found.
    """

    agent: Agent
    mdp: MDP
    spec: Spec
    gaps: Float[Array, "H S A"]
    optimum: Search | None = None

    def start(self, key: Array) -> tuple[Any, Array | None]:
        """The agent's first state and, in a continuing MDP, the first position."""
        state = jax.tree.map(_strongly_typed, self.agent.init(subkey(key, 0, _INIT), self.spec))
        return state, self.mdp.reset(subkey(key, 0, _START)) if self.spec.continuing else None

    def init(self, key: Array) -> Any:
        """The state before any episode, for the run of `key`.

        It is the agent's. In a continuing MDP it has that as `agent`, and the MDP's as `position`.
        """
        state, position = self.start(key)
        return state if position is None else Located(state, position)

    def plan(self, key: Array, state: Any, episode: ArrayLike) -> Plan:
        """The plan that `step` would play."""
        episode, name = jnp.asarray(episode, jnp.int32), type(self.agent).__name__
        state = state.agent if isinstance(state, Located) else state
        plan = self.agent.plan(subkey(key, episode, _PLAN), state, self.spec, episode)
        if not isinstance(plan, Plan):
            raise ValueError(f"{name}.plan must return an rl.Plan, not {type(plan).__name__}.")
        if not (plan.converged is None or checks.traced(plan.converged) or plan.converged):
            raise ValueError(f"{name} is broken: {CAUSES[UNCONVERGED]}.")
        return plan.replace(policy=as_policy(self.mdp, plan.policy))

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

    def error(self, policy: Array) -> Float[Array, ""]:
        """`V* - V^policy` at the start. Under a constraint, V* is the best that meets it."""
        loss = self._expected(self.gaps, policy)
        if self.optimum is None:
            return loss
        error = loss + self.optimum.value
        return jnp.where(jnp.abs(error) <= relative_rounding(self.mdp.horizon) * loss, 0, error)

    def excess(self, policy: Array) -> Float[Array, ""] | None:
        """The policy's expected cost less the limit. Within rounding of it, that is exactly 0."""
        costs, limit = self.mdp.costs, self.mdp.limit
        if costs is None or limit is None:
            return None
        excess = self._expected(costs, policy) - limit
        rounding = 2 * relative_rounding(self.mdp.horizon) * self._expected(jnp.abs(costs), policy)
        return jnp.where(jnp.abs(excess) <= rounding, 0, excess)

    def _expected(self, table: Array, policy: Array) -> Float[Array, ""]:
        return (self.mdp.initial * follow(self.mdp, table, policy)[0]).sum()

    def step(self, key: Array, state: Any, episode: ArrayLike) -> tuple[Any, Outcome]:
        """Plan, evaluate the policy, play it, and update the agent.

        Args:
            key: the run's, the same in every episode.
            state: from `init` or the last step.
            episode: counts from 0.

        Returns:
            The new state, and an outcome with `plan`, `trajectory`, `regret` and `fault`.
        """
        foreign = check_layout(state, self.init(key))
        if self.spec.continuing:
            learned, outcome = self.play(key, state.agent, episode, state.position)
            state = Located(learned, outcome.trajectory.states[-1])
        else:
            state, outcome = self.play(key, state, episode)
        regret = jnp.where(foreign, jnp.nan, outcome.regret)
        fault = jnp.where(foreign, FOREIGN_STATE, outcome.fault)
        return state, outcome.replace(regret=regret, fault=fault)

    def play(
        self, key: Array, state: Any, episode: ArrayLike, position: Array | None = None
    ) -> tuple[Any, Outcome]:
        """`step`, for an agent's state that is known to be of this MDP."""
        agent, mdp, episode = self.agent, self.mdp, jnp.asarray(episode, jnp.int32)
        plan = self.plan(key, state, episode)
        if position is None:
            regret, fault = self.error(plan.policy), fault_of(agent, mdp.available, plan)
            fault = jnp.where((fault == 0) & jnp.isnan(regret), UNAVAILABLE, fault)
            path = rollout(subkey(key, episode, _PLAY), mdp, plan.policy)
        else:
            regret, fault, path = self._one_step(subkey(key, episode, _PLAY), plan, position)
        path = path.replace(rewards=mdp.to_unit(path.rewards))
        after = updated(agent, subkey(key, episode, _UPDATE), state, self.spec, episode, path, plan)
        regret = jnp.where(fault == 0, regret, jnp.nan)
        return _like(state, after, agent), Outcome(
            plan, path, regret, fault, self.excess(plan.policy)
        )

    def _one_step(self, key: Array, plan: Plan, position: Array) -> tuple[Array, Array, Trajectory]:
        """It reads the plan at this position only, so that its cost does not grow with S."""
        actions = jnp.arange(self.mdp.num_actions, dtype=jnp.int32)

        def row(table: Array) -> Array:
            return take(table, 0, position, actions)[None, None]

        policy = (
            row(plan.policy)
            if plan.policy.ndim == 3
            else take(plan.policy, 0, position)[None, None]
        )
        q_values = plan.q_values
        readable = q_values is not None and jnp.shape(q_values) == self.gaps.shape
        here = plan.replace(policy=policy, q_values=row(q_values) if readable else None)  # type: ignore[arg-type]
        path = step_from(key, self.mdp, policy, position)
        regret = take(self.gaps, 0, position, path.actions[0])
        return regret, fault_of(self.agent, row(self.mdp.available), here), path


def learner(agent: Agent, mdp: MDP, *, budget: int) -> Learner:
    """The runner's own episode, for a loop of your own: to print and debug, or to `lax.scan`.

    With one key throughout, it repeats `rl.run`. Outside `jit` every value is concrete and a broken
    policy is an error; wrap `step` in `jax.jit` once that is no longer needed, since it is slow.

    Args:
        agent: any `rl.Agent`.
        mdp: one MDP.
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
    agent, mdp = check_agent(agent), check_mdp(mdp)
    warn_of_caveats(agent, mdp)
    spec = mdp.spec(checks.integer("budget", budget))
    optimum = None if mdp.costs is None else constrained_optimum(mdp).info
    return Learner(agent_for(agent, mdp), mdp, spec, action_gaps(mdp), optimum)


def agent_for(agent: Agent, mdp: MDP) -> Agent:
    """The agent that runs in the MDP's setting. One that has no meaning there is refused."""
    if not mdp.is_continuing:
        return agent
    if (stand_in := agent.continuing()) is None:
        served = ", ".join(name for name in KINDS if "average reward" in settings_of(name))
        raise ValueError(
            f"{name_of(agent)} has no meaning in a continuing MDP. These have: {served}. An agent "
            "of your own says so by its method `continuing`."
        )
    if recommends(agent):
        raise ValueError(f"{name_of(agent)}.recommend cannot be scored in a continuing MDP.")
    return check_agent(stand_in)


def check_agent(agent: Any) -> Agent:
    if not isinstance(agent, Agent):
        raise ValueError(f"An agent must be an rl.Agent, such as rl.agents.ucbvi(), not {agent!r}.")
    for path, leaf in jax.tree.leaves_with_path(agent):
        if not (isinstance(leaf, int | float) or hasattr(leaf, "dtype")):
            raise ValueError(
                f"{type(agent).__name__}{jax.tree_util.keystr(path)} is {leaf!r}. Declare a field "
                "that is not a number with flax.struct.field(pytree_node=False)."
            )
    return agent


def check_mdp(mdp: Any) -> MDP:
    if not isinstance(mdp, MDP):
        raise ValueError(f"An MDP must be an rl.MDP, such as rl.envs.river_swim(), not {mdp!r}.")
    if np.ndim(mdp.initial) != 1:
        raise ValueError("This is a stack of MDPs: map `run` over it with jax.vmap.")
    return mdp


def warn_of_caveats(agent: Agent, mdp: MDP) -> None:
    agent_for(agent, mdp)
    if recommends(agent) and mdp.costs is not None:
        warnings.warn(
            f"Nothing holds the policy that {name_of(agent)} recommends to the limit. Its "
            "simple_regret is against the best policy within the limit, so it may be negative.",
            stacklevel=3,
        )
    if not checks.traced(agent, mdp):
        with jax.ensure_compile_time_eval():
            for caveat in (*agent.caveats(mdp), *_lost_in_rounding(mdp)):
                warnings.warn(caveat, stacklevel=3)


def _lost_in_rounding(mdp: MDP) -> list[str]:
    """Over a long horizon, an agent's Q-values grow so large that unequal actions tie."""
    if mdp.horizon <= LONG:
        return []
    unit = mdp.reward_range[1] - mdp.reward_range[0]
    left = jnp.arange(mdp.horizon, 0, -1)[:, None, None]
    best = (best_solution(mdp).values[:-1, :, None] - left * mdp.reward_range[0]) / unit
    gaps = action_gaps(mdp) / unit
    lost = float(jnp.where(ties_with(best - gaps, best), gaps, 0).max((1, 2)).sum())
    if lost < _NOTICEABLE:
        return []
    return [
        f"At a horizon of {mdp.horizon:,}, an agent's Q-values in {best.dtype} cannot tell all "
        f"actions apart, which may cost it {lost * float(unit):.2g} in every episode. The regret "
        'is still exact. For float64, call jax.config.update("jax_enable_x64", True).'
    ]


def _strongly_typed(leaf: Any) -> Array:
    """Python numbers in a user's state become arrays, so that its types survive a loop."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if array.weak_type else array


def _like(before: Any, state: Any, agent: Agent) -> Any:
    state = jax.tree.map(_strongly_typed, state)
    old, new = (
        {
            jax.tree_util.keystr(path): f"{x.dtype}{list(x.shape)}"
            for path, x in jax.tree.leaves_with_path(tree)
        }
        for tree in (jax.tree.map(_strongly_typed, before), state)
    )
    if old != new or len({jax.tree.structure(before), jax.tree.structure(state)}) > 1:
        changes = [
            f"state{x} was {old.get(x)} and is now {new.get(x)}."
            for x in old | new
            if old.get(x) != new.get(x)
        ]
        raise ValueError(
            f"{type(agent).__name__}.update must return a state with the structure, shapes and "
            f"dtypes that init gave it. {' '.join(changes)}"
        )
    return state
