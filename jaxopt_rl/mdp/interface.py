"""What passes between an MDP and an agent."""

import copy
import math
from typing import Any, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import take
from jaxopt_rl.mdp.constraint import check_costs, constraint_tables
from jaxopt_rl.mdp.limits import check_horizon
from jaxopt_rl.mdp.validation import DEVIATIONS, on_device, terminal_states, validate

_ROUNDING = 1e-5  # by which a reward that was mapped to [0, 1] may miss it
ALIGN = (
    "To carry a state from one MDP into another, begin with "
    "first, second = rl.align_mdps([first, second])."
)
T = TypeVar("T")
P = TypeVar("P", bound="Trajectory")


class Spec(struct.PyTreeNode):
    """What an agent may know. It never holds the true transition probabilities.

    `mdp.spec(num_episodes)` builds one, and `Spec.create` does so without an MDP. Tables that
    depend on the stage have a leading axis H.

    Attributes:
        num_states: S.
        num_actions: A.
        horizon: H.
        num_episodes: the budget K, which sets the widths.
        stationary: whether transitions and rewards are the same at every stage.
        available: which actions may be taken.
        initial: the start distribution.
        features: [S, D] or [S, A, D], for linear agents.
        observations: an array for each state, for neural agents.
        rewards: the true means in [0, 1], for agents with `known_rewards` only.
        reward_spread: observed rewards are sub-Gaussian with this parameter.
        successors: the layout of sparse counts, or None. It hints at which transitions are
            possible, so do not plan with it.
        noisy_rewards: whether noise may take an observed reward out of [0, 1].
        costs: those of a constraint, in their own unit, or None.
        limit: on an episode's expected cost, or None.
        continuing: whether there is no reset. An episode is then one step, and H is 1.
        terminal: which states end the episode. Nothing leaves them.
        end_reward: what those pay at each stage that is left, which is a reward of 0 mapped to
            [0, 1]; or None if no state is terminal.
        basis: the kernels [D, S, A, S] of a linear mixture, or None.
    """

    num_states: int = struct.field(pytree_node=False)
    num_actions: int = struct.field(pytree_node=False)
    horizon: int = struct.field(pytree_node=False)
    num_episodes: int = struct.field(pytree_node=False)
    stationary: bool = struct.field(pytree_node=False)
    available: Bool[Array, "... S A"]
    initial: Float[Array, " S"]
    features: Float[Array, "S ... D"] | None
    observations: Float[Array, "S ..."] | None
    rewards: Float[Array, "... S A"] | None
    reward_spread: Float[Array, ""]
    successors: Int[Array, "... S A G"] | None
    noisy_rewards: bool = struct.field(pytree_node=False, default=True)
    costs: Float[Array, "... S A"] | None = None
    limit: Float[Array, ""] | None = None
    continuing: bool = struct.field(pytree_node=False, default=False)
    ends: Bool[Array, " S"] | None = None  # `terminal`, or None if no state is
    end_reward: Float[Array, ""] | None = None
    basis: Float[Array, "D S A S"] | None = None

    @property
    def terminal(self) -> Bool[Array, " S"]:
        return jnp.zeros(self.num_states, bool) if self.ends is None else self.ends

    @classmethod
    def create(
        cls,
        num_states: int,
        num_actions: int,
        horizon: int,
        num_episodes: int,
        *,
        stationary: bool = True,
        initial: Any = 0,
        available: Any = None,
        features: Any = None,
        observations: Any = None,
        rewards: Any = None,
        reward_std: float = 0.0,
        costs: Any = None,
        limit: float | None = None,
        continuing: bool = False,
        terminal: Any = None,
        end_reward: float | None = None,
    ) -> Self:
        """The spec of a simulator or a log that has no `rl.MDP`.

        Args:
            num_states: S.
            num_actions: A.
            horizon: H.
            num_episodes: the most episodes that the agent will see.
            stationary: whether all stages are alike, so that agents may pool them.
            initial: the start state's index, or a distribution. Every episode must fit it.
            available: a mask [S, A] or [H, S, A].
            features: [S, D] or [S, A, D], with norms of at most 1.
            observations: an array for each state.
            rewards: the means in [0, 1], as [S, A] or [H, S, A], if they are known.
            reward_std: of any Gaussian noise on top of rewards in [0, 1].
            costs: of a constraint, [S, A] or [H, S, A].
            limit: on an episode's expected cost.
            continuing: whether there is no reset. The horizon must then be 1.
            terminal: the states that end an episode, as a mask [S] or as indices.
            end_reward: what a reward of 0 is mapped to, which a terminal state pays at every stage
                that is left. By default it is their entry in `rewards`, or else 0.

        Returns:
            A spec for `agent.init`, `agent.plan` and `agent.update`.

        Example:
            >>> spec = rl.Spec.create(num_states=16, num_actions=4, horizon=20, num_episodes=1000)
            >>> rl.agents.ucrl2().init(jax.random.key(0), spec).visits.shape
            (16, 4)
        """
        shape = checks.integer("num_states", num_states), checks.integer("num_actions", num_actions)
        horizon = check_horizon(horizon, *shape)
        stationary = checks.flag("stationary", stationary)
        reward_std = checks.number("reward_std", reward_std, 0)
        parts = {"features": features, "observations": observations}
        fields = validate(horizon, *shape, available=available, initial=initial, **parts)
        if rewards is not None:
            rewards = _mean_rewards(rewards, [shape] if stationary else [shape, (horizon, *shape)])
        if costs is not None or limit is not None:
            fields["costs"], fields["limit"] = constraint_tables(costs, limit, (horizon, *shape))
            check_costs(costs, horizon, fields["available"])
        if checks.flag("continuing", continuing) and (horizon != 1 or not stationary):
            raise ValueError("A continuing spec is stationary, and its horizon is 1.")
        if continuing and costs is not None:
            raise ValueError("A constraint is on an episode's cost, so a continuing spec has none.")
        return cls(
            *shape,
            horizon=horizon,
            num_episodes=checks.integer("num_episodes", num_episodes),
            stationary=stationary,
            rewards=rewards,
            reward_spread=jnp.asarray(math.hypot(reward_std, 0.5), float),
            successors=None,
            noisy_rewards=reward_std > 0,
            continuing=bool(continuing),
            **on_device(fields) | _ends(terminal, end_reward, rewards, shape[0]),
        )


def _ends(terminal: Any, end_reward: Any, rewards: Array | None, size: int) -> dict[str, Any]:
    ends = terminal_states(terminal, size)
    if not (checks.traced(ends) or ends.any()):
        return {}
    ends = jnp.asarray(ends)
    if rewards is None:
        paid = checks.number("end_reward", 0.0 if end_reward is None else end_reward, 0, 1)
        return {"ends": ends, "end_reward": jnp.asarray(paid, float)}
    known = jnp.broadcast_to(ends[:, None], rewards.shape)
    paid = rewards.max(where=known, initial=0) if end_reward is None else end_reward
    agree = (jnp.abs(rewards - paid) <= _ROUNDING).all(where=known)
    if not checks.traced(agree) and not agree:
        raise ValueError(
            "In rewards, all rows of the terminal states must hold the one end_reward."
        )
    return {"ends": ends, "end_reward": jnp.where(agree, jnp.asarray(paid, float), jnp.nan)}


def at_ends(spec: Spec, known: Any, table: Array) -> Array:
    """One stage's table [S, ...], with `known` in the rows of terminal states."""
    if spec.ends is None:
        return table
    return jnp.where(spec.ends.reshape(-1, *[1] * (jnp.ndim(table) - 1)), known, table)


def _mean_rewards(rewards: Any, shapes: list[tuple[int, ...]]) -> Array:
    table = checks.numbers("rewards", rewards)
    if table.shape not in shapes:
        raise ValueError(
            f"rewards has shape {table.shape}; expected [S, A] = {shapes[0]}, or [H, S, A] with "
            "stationary=False."
        )
    if not checks.traced(table) and not 0 <= table.min() <= table.max() <= 1:
        raise ValueError(f"rewards run from {table.min():g} to {table.max():g}, outside [0, 1].")
    return jnp.where((table >= 0) & (table <= 1), jnp.asarray(table, float), jnp.nan)


def true_rewards(spec: Spec) -> Float[Array, "... S A"]:
    """For an agent with `known_rewards`."""
    if spec.rewards is None:
        raise ValueError("known_rewards=True needs the mean rewards: pass rewards= to Spec.create.")
    return spec.rewards


def rewards_on(spec: Spec, trajectory: "Trajectory", known: bool) -> Float[Array, " H"]:
    """What a learner takes each step to pay. A NaN marks a step that is wrong, so it stays."""
    if not known:
        return trajectory.rewards
    means = take(true_rewards(spec), *trajectory.rows)
    return jnp.where(jnp.isnan(trajectory.rewards), jnp.nan, means)


def stage_axis(spec: Spec, pooled: bool | None) -> tuple[int, ...]:
    """The leading shape of an agent's statistics: none if stages share them, else (H,)."""
    if pooled and not spec.stationary:
        raise ValueError(
            "pooled=True needs a stationary MDP, but this one's transitions or rewards depend on "
            "the stage."
        )
    return () if (spec.stationary if pooled is None else pooled) else (spec.horizon,)


class Trajectory(struct.PyTreeNode):
    """One episode. `rl.rollout` plays one, and `Trajectory.from_steps` takes one of your own.

    Attributes:
        states: with the one reached after the last step.
        actions: one for each stage.
        rewards: agents expect them mapped to [0, 1], as `mdp.to_unit` does. `rl.rollout` gives
            the MDP's own units.
        slots: storage: where each next state stands in its row of `Spec.successors`.
    """

    states: Int[Array, " H+1"]
    actions: Int[Array, " H"]
    rewards: Float[Array, " H"]
    slots: Int[Array, " H"]

    @classmethod
    def from_steps(
        cls, spec: Spec, states: Any, actions: Any, rewards: Any, *, pad_reward: float | None = None
    ) -> Self:
        """An episode from a simulator or a log.

        A step that cannot be right is refused or, if the arrays are traced, gets a NaN reward.

        Args:
            spec: the agent's.
            states: one more than there are steps.
            actions: one for each step.
            rewards: one for each step, mapped to [0, 1].
            pad_reward: allows an episode that terminated before the horizon. Its last state, which
                must be absorbing, then fills the other stages and pays this. Pass what a reward of
                0 is mapped to. An episode that reaches a terminal state of the spec needs none.

        Returns:
            A trajectory for `agent.update`.

        Example:
            >>> spec = rl.Spec.create(num_states=3, num_actions=2, horizon=3, num_episodes=10)
            >>> path = rl.Trajectory.from_steps(spec, [0, 2], [1], [0.5], pad_reward=0.0)
            >>> print(path.states, path.rewards)
            [0 2 2 2] [0.5 0.  0. ]
        """
        if not isinstance(spec, Spec):
            raise ValueError(f"spec must be an rl.Spec, not {type(spec).__name__}.")
        # NumPy where it can be: each eager JAX operation costs more than a simulator's step.
        xp: Any = jnp if checks.traced(spec, states, actions, rewards, pad_reward) else np
        states = _indices(xp, "states", states, spec.num_states)
        actions = _indices(xp, "actions", actions, spec.num_actions)
        rewards, steps = checks.numbers("rewards", rewards), len(actions)
        if len(states) != steps + 1 or rewards.shape != (steps,):
            raise ValueError(
                f"{steps} actions need {steps + 1} states and {steps} rewards, not {len(states)} "
                f"states and rewards of shape {rewards.shape}."
            )
        if steps < spec.horizon and pad_reward is None and spec.end_reward is not None:
            if xp is jnp:
                rewards = jnp.where(spec.terminal[states[-1]], rewards, jnp.nan)
            if xp is jnp or spec.terminal[states[-1]]:
                pad_reward = spec.end_reward  # type: ignore[assignment]
        if steps > spec.horizon or (steps < spec.horizon and pad_reward is None):
            raise ValueError(
                f"The episode has {steps} steps, and the horizon is {spec.horizon}. To pad one "
                "that terminated early, pass pad_reward."
            )
        if steps < spec.horizon:
            paid = checks.number("pad_reward", pad_reward, 0, 1)
            states, actions, rewards = _padded(xp, spec, states, actions, rewards, paid)
        slots, possible = _locate(xp, spec.successors, states, actions)
        if xp is np:
            _check_steps(spec, states, actions, possible)
        else:
            possible &= spec.continuing | (spec.initial[states[0]] > 0)
        parts = states, actions, rewards.astype(jnp.result_type(float)), slots.astype(np.int32)
        path = checked_trajectory(spec, cls(*map(jnp.asarray, parts)))
        if xp is np:
            return path
        # A traced step that cannot happen is not counted as another one in silence.
        return path.replace(rewards=jnp.where(possible, path.rewards, jnp.nan))

    @property
    def rows(self) -> tuple[Array, Array, Array]:
        """The stage, state and action of each step: an index into a table [H, S, A]."""
        return jnp.arange(len(self.actions), dtype=jnp.int32), self.states[:-1], self.actions


def vouched(spec: Spec, trajectory: T) -> T:
    """A copy that `checked_trajectory` lets through. Whatever is made from the copy is checked."""
    marked = copy.copy(trajectory)
    object.__setattr__(marked, "fits", spec)
    return marked


def checked_trajectory(spec: Spec, trajectory: P) -> P:
    """Refuse steps that lie outside the spec. If they are traced, they get NaN rewards."""
    if getattr(trajectory, "fits", None) is spec:
        return trajectory
    xp: Any = jnp if checks.traced(spec, trajectory) else np
    given = (
        _indices(xp, "states", trajectory.states, spec.num_states),
        _indices(xp, "actions", trajectory.actions, spec.num_actions),
    )
    states, actions = given[0].clip(0, spec.num_states - 1), given[1].clip(0, spec.num_actions - 1)
    rewards = xp.asarray(trajectory.rewards)
    mapped, available = (
        _in_units(xp, spec, states, actions, rewards),
        _on_path(xp, spec.available, 2, states, actions),
    )
    if xp is jnp:
        sound = (states == given[0]).all() & (actions == given[1]).all() & available.all() & mapped
        rewards = jnp.where(sound, rewards, jnp.nan)
        # The NaN must go to a row that the agent plans with.
        allowed = take(spec.available.argmax(-1), jnp.arange(len(actions)), states[:-1])
        actions = jnp.where(available, actions, allowed.astype(jnp.int32))
        return trajectory.replace(states=states, actions=actions, rewards=rewards)
    if not available.all():
        h = available.argmin()
        raise ValueError(
            f"At stage {h}, action {actions[h]} in state {states[h]} is not available."
        )
    if not mapped:
        raise ValueError(
            f"Agents expect rewards in [0, 1], but these run from {rewards.min():g} to "
            f"{rewards.max():g}. rl.rollout pays in the MDP's own units: map them with "
            "trajectory.replace(rewards=mdp.to_unit(trajectory.rewards))."
        )
    return trajectory


def check_slots(successors: Array | None, trajectory: Trajectory) -> None:
    """Refuse slots that are not those of the next states, unless they are traced."""
    if checks.traced(successors, trajectory):
        return
    states, actions = np.asarray(trajectory.states), np.asarray(trajectory.actions)
    slots, possible = _locate(np, successors, states, actions)
    if not (possible.all() and np.array_equal(slots, trajectory.slots)):
        raise ValueError(
            "trajectory.slots does not match its states: a slot is a place in a row's list of "
            "successors, not a state. Use rl.Trajectory.from_steps(spec, states, actions, "
            f"rewards). {ALIGN}"
        )


def _indices(xp: Any, name: str, given: Any, size: int) -> Any:
    indices = xp.asarray(given)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must be one list of whole numbers, not {indices.dtype} of shape "
            f"{indices.shape}."
        )
    if xp is np and (outside := indices[(indices < 0) | (indices >= size)]).size:
        raise ValueError(f"{name} must be from 0 to {size - 1}, but one is {outside[0]}.")
    return indices.astype(np.int32)


def _on_path(xp: Any, table: Any, rank: int, states: Any, actions: Any) -> Any:
    """Each step's row of a table that has `rank` axes, plus a leading one if it has stages."""
    stages = (xp.arange(len(actions)),) if table.ndim > rank else ()
    return xp.asarray(table)[*stages, states[:-1], actions]


def _padded(
    xp: Any, spec: Spec, states: Any, actions: Any, rewards: Any, paid: ArrayLike
) -> tuple[Any, Any, Any]:
    """The available actions take turns, from varying starts, so that none stays unexplored."""
    steps, shape = len(actions), (spec.horizon, spec.num_states, spec.num_actions)
    ranks = xp.broadcast_to(xp.asarray(spec.available), shape)[steps:, states[-1]].cumsum(-1)
    turns = (xp.arange(len(ranks)) + actions.sum()) % ranks[:, -1]
    idle = (ranks <= turns[:, None]).sum(-1).astype(np.int32)
    return (
        xp.pad(states, (0, len(idle)), mode="edge"),
        xp.concatenate([actions, idle]),
        xp.concatenate([rewards, xp.full(len(idle), paid)]),
    )


def _locate(xp: Any, successors: Array | None, states: Any, actions: Any) -> tuple[Any, Any]:
    """Each next state's slot, and whether it has one."""
    if successors is None:
        return states[1:], xp.ones(len(actions), bool)
    found = _on_path(xp, successors, 3, states, actions) == states[1:, None]
    return found.argmax(-1), found.any(-1)


def _check_steps(spec: Spec, states: Any, actions: Any, possible: Any) -> None:
    if np.asarray(spec.initial)[states[0]] == 0 and not spec.continuing:
        raise ValueError(
            f"The episode starts in state {states[0]}, where spec.initial is 0, so values at the "
            "start would be those of other states. Give the start state or its distribution as "
            "Spec.create(initial=)."
        )
    if (wrong := _on_path(np, spec.available, 2, states, actions) & ~possible).any():
        h = wrong.argmax()
        raise ValueError(
            f"At stage {h}, action {actions[h]} in state {states[h]} cannot lead to state "
            f"{states[h + 1]}."
        )


def _in_units(xp: Any, spec: Spec, states: Any, actions: Any, rewards: Any) -> Any:
    """Whether the rewards are in [0, 1], but for what the spec's noise explains."""
    bounded = rewards.clip(0, 1)
    inside = (abs(rewards - bounded) <= _ROUNDING).all()
    if not spec.noisy_rewards:
        return inside
    means = bounded if spec.rewards is None else _on_path(xp, spec.rewards, 2, states, actions)
    noise = (rewards - means) / xp.asarray(spec.reward_spread)
    return inside | (
        xp.maximum(abs(noise).max(), abs(noise.sum()) / len(noise) ** 0.5) <= DEVIATIONS
    )
