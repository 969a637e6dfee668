"""What an agent is."""

import functools
import inspect
import math
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.interface import Spec, Trajectory, checked_trajectory, vouched
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.induction import Plan

# The classes' declarations. As attributes, their names could clash with an agent's fields.
_ENGINES: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_TRUSTED: weakref.WeakSet[type] = weakref.WeakSet()


class Audit(NamedTuple):
    """An agent's confidence sets, held against the true model. `Agent.audit` returns one.

    Attributes:
        covered: whether every set holds the truth.
        widths: W. If the truth is covered, `0 <= Q - r - P V <= W` for the true r and P.
    """

    covered: Bool[Array, ""]
    widths: Float[Array, "H S A"]


class Recommendation(NamedTuple):
    """What `Agent.recommend` returns.

    Attributes:
        policy: actions [H, S], or their probabilities [H, S, A].
        error_bound: the agent's own bound on `V* - V^policy`, for rewards in [0, 1].
    """

    policy: Array
    error_bound: ArrayLike = math.nan


class Agent(struct.PyTreeNode):
    """Three pure functions for one run. Subclass it; the runner adds `scan`, `vmap` and `jit`.

    Define `init`, `plan` and `update`; the other methods are optional. Fields are pytree leaves, so
    a grid over them compiles once. Declare a field that sets a shape or picks an algorithm with
    `flax.struct.field(pytree_node=False)`.

    A class may make two declarations, as in `class Mine(rl.Agent, engine="xla", trusted=True)`.
    `engine` is the one that sweeps prefer. `trusted`, which is not inherited, promises that its
    policies keep to the available actions and show any NaN, so that its plans get a lighter check.

    Example:
        >>> class Uniform(rl.Agent):
        ...     def init(self, key, spec):
        ...         return ()
        ...     def plan(self, key, state, spec, episode):
        ...         shape = spec.horizon, spec.num_states, spec.num_actions
        ...         return rl.Plan(jnp.full(shape, 1 / spec.num_actions))
        ...     def update(self, key, state, spec, episode, trajectory):
        ...         return state
    """

    # Whether a plan follows one drawn model. Without episodes, such a plan must not be kept long.
    samples_a_model: ClassVar[bool] = False

    def __init_subclass__(
        cls, *, engine: str | None = None, trusted: bool = False, **options: Any
    ) -> None:
        super().__init_subclass__(**options)
        if engine is not None:
            _ENGINES[cls] = checks.choice("engine", engine, ("kernel", "xla"))
        if trusted:
            _TRUSTED.add(cls)
        if "update" in vars(cls):
            cls.update = _checking_steps(cls.update)  # type: ignore[method-assign]

    def init(self, key: Array, spec: Spec) -> Any:
        """The state before any episode.

        Args:
            key: a fresh random key.
            spec: what the agent may know.

        Returns:
            A pytree whose shapes and dtypes never change.
        """
        raise NotImplementedError(f"{type(self).__name__} must define init(key, spec).")

    def plan(self, key: Array, state: Any, spec: Spec, episode: Array) -> Plan:
        """The policy for this episode.

        Args:
            key: a fresh random key.
            state: from `init` or `update`.
            spec: what the agent may know.
            episode: counts from 0. It is the same in all runs, so `lax.cond` on it stays a real
                branch.

        Returns:
            An `rl.Plan`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define plan(key, state, spec, episode)."
        )

    def update(
        self, key: Array, state: Any, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> Any:
        """The state after this episode.

        An `update` that also names the keyword `plan` gets the one that was played.

        Args:
            key: a fresh random key.
            state: the one that the episode was planned from.
            spec: what the agent may know.
            episode: as for `plan`.
            trajectory: with rewards mapped to [0, 1]. Others are refused, in a subclass too, or
                become NaN if they are traced.

        Returns:
            A pytree like `state`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(key, state, spec, episode, trajectory)."
        )

    def recommend(self, key: Array, state: Any, spec: Spec, episode: Array) -> Recommendation:
        """The policy that the agent would hand over now. Each record then holds its exact error.

        Args:
            key: a fresh random key.
            state: from `update`.
            spec: what the agent may know.
            episode: how many have been played.

        Returns:
            An `rl.Recommendation`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not recommend a policy.")

    def continuing(self) -> "Agent | None":
        """The agent that runs in this one's place in a continuing MDP, where an episode is a step.

        Returns:
            `rl.Epochs(self)` to be asked for a plan only when a count has doubled, `self` to be
            asked at every step, or None if the agent has no meaning there.
        """
        return None

    def audit(self, state: Any, spec: Spec, values: Array, mdp: MDP) -> Audit | None:
        """The terms of the agent's regret bound, for the diagnostics `covered` and `widths`.

        Args:
            state: the one that the episode was planned from.
            spec: its `rewards` are the true means in [0, 1].
            values: those of the plan, [H + 1, S].
            mdp: the true model.

        Returns:
            An `rl.Audit`, or None if the agent has no such bound.
        """
        return None

    def bonuses(self, state: Any, spec: Spec, plan: Plan) -> Float[Array, "H S A"]:
        """What the agent adds to its estimate of each Q-value. `rl.bonuses` calls this.

        Args:
            state: the one that `plan` was made from.
            spec: what the agent may know.
            plan: the agent's.

        Returns:
            An array [H, S, A], for rewards in [0, 1].
        """
        raise ValueError(
            f"{type(self).__name__} has no bonuses. They need an optimistic agent, or one that "
            "defines bonuses(state, spec, plan)."
        )

    def caveats(self, mdp: MDP) -> list[str]:
        """What a user should know before the agent runs in this MDP.

        It is called on the host, with concrete values.

        Args:
            mdp: one MDP.

        Returns:
            Messages, of which `rl.run` and `rl.sweep` give each as a warning.
        """
        return []

    def pools_stages(self, spec: Spec) -> bool | None:
        """Whether the agent shares its statistics among stages. A sweep records it as `pooled`.

        Args:
            spec: with only the shapes of its arrays.

        Returns:
            True or False, or None if the agent does not say.
        """
        return None


class Wrapper(Agent):
    """An agent around another, whose declarations and recommendations it passes on."""

    agent: Agent


def unwrapped(agent: Agent) -> Agent:
    return unwrapped(agent.agent) if isinstance(agent, Wrapper) else agent


class Demanding:
    """A built-in agent with options that only a concrete MDP and a budget can show to be wrong."""

    def check(self, mdp: MDP, budget: int) -> None:
        """Refuse a run, on the host."""
        raise NotImplementedError


def recommends(agent: Agent) -> bool:
    return type(unwrapped(agent)).recommend is not Agent.recommend


def updated(
    agent: Agent, key: Array, state: Any, spec: Spec, episode: Array, path: Trajectory, plan: Plan
) -> Any:
    """`agent.update`, with the plan if it names it. The runner's own path needs no check."""
    given = key, state, spec, episode, vouched(spec, path)
    wants_plan = "plan" in list(inspect.signature(agent.update).parameters)[len(given) :]
    keywords: dict[str, Any] = {"plan": plan} if wants_plan else {}
    return agent.update(*given, **keywords)


def check_like(agent: Agent, before: Any, after: Any) -> None:
    """Refuse an update that changed the structure, a shape or a dtype of the state."""
    chex.assert_trees_all_equal_shapes_and_dtypes(
        before,
        after,
        custom_message=f"{type(agent).__name__}.update must return a state with the structure, "
        "shapes and dtypes that init gave it.",
        include_default_message=True,
        exception_type=ValueError,
    )


def is_trusted(agent: Agent) -> bool:
    return type(agent) in _TRUSTED and (not isinstance(agent, Wrapper) or is_trusted(agent.agent))


def preferred_engine(agent: Agent) -> str:
    return next((_ENGINES[x] for x in type(unwrapped(agent)).__mro__ if x in _ENGINES), "kernel")


def _checking_steps(update: Callable[..., Any]) -> Callable[..., Any]:
    """An agent that is driven by hand would learn from other units or wrong indices in silence."""

    @functools.wraps(update)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        given = {type(x): x for x in (*arguments, *keywords.values())}
        if Spec in given and Trajectory in given:
            path = checked_trajectory(given[Spec], given[Trajectory])
            arguments = tuple(path if x is given[Trajectory] else x for x in arguments)
            keywords = {name: path if x is given[Trajectory] else x for name, x in keywords.items()}
        return update(*arguments, **keywords)

    return checked


def bonuses(agent: Agent, state: Any, spec: Spec, plan: Plan) -> Float[Array, "H S A"]:
    """The exploration bonuses behind a plan: `Q = estimate + bonus`, before any clip.

    A tabular agent's estimate is `mean reward + center.V`, and a row without visits has the
    estimate 0. With `known_rewards=True`, a visited row's bonus is the conjugate alone. The
    Q-learners give the bonus of each row's last visit. It composes with `jit` and `vmap`.

    Args:
        agent: any optimistic one.
        state: the agent's.
        spec: what it was given.
        plan: its values are the V at which the bonuses are taken. Give one plan to two agents to
            compare their bonuses.

    Returns:
        An array [H, S, A], for rewards in [0, 1]. It is 0 where an action is unavailable.

    Example:
        >>> key, agent = jax.random.key(0), rl.agents.lsvi_ucb(beta=2.0)
        >>> spec = rl.Spec.create(num_states=2, num_actions=2, horizon=1, num_episodes=10)
        >>> state = agent.init(key, spec)
        >>> print(rl.bonuses(agent, state, spec, agent.plan(key, state, spec, 0))[0, 0])
        [2. 2.]
    """
    if not isinstance(agent, Agent):
        raise ValueError(f"agent must be an rl.Agent, not {type(agent).__name__}.")
    check_plan(spec, plan)
    fresh = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
    chex.assert_trees_all_equal_shapes(
        jax.tree.leaves(fresh),
        [jnp.asarray(x) for x in jax.tree.leaves(state)],
        custom_message=f"state must be that of one run of {type(agent).__name__} with this spec. "
        "From a batch of runs, pick one with jax.tree.map.",
        exception_type=ValueError,
    )
    found = agent.bonuses(state, spec, plan)
    return jnp.where(jnp.broadcast_to(spec.available, found.shape), found, 0)


def check_plan(spec: Spec, plan: Plan) -> None:
    """Refuse a plan without Q-values, or one of another MDP or of a batch of runs."""
    check_spec(spec)
    if spec.continuing:
        raise ValueError("This reads a plan stage by stage, and a continuing MDP has no stages.")
    shape = spec.horizon, spec.num_states, spec.num_actions
    if (
        not isinstance(plan, Plan)
        or jnp.shape(plan.policy) not in (shape, shape[:2])
        or getattr(plan.q_values, "shape", None) != shape
    ):
        raise ValueError(
            f"plan must have q_values [H, S, A] = {shape} and a policy to match, as "
            "agent.plan(key, state, spec, episode) gives."
        )


def check_spec(spec: Spec) -> None:
    if not isinstance(spec, Spec):
        raise ValueError(f"spec must be mdp.spec(num_episodes), not {type(spec).__name__}.")
