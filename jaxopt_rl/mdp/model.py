"""The MDP: a pytree of tables, built and checked once on the host."""

import dataclasses
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from jaxopt_rl.core import checks, threefry
from jaxopt_rl.core.tables import inverse_cdf, take
from jaxopt_rl.engines.xla.meshes import on_any_mesh
from jaxopt_rl.mdp import validation
from jaxopt_rl.mdp.build import arrays, conventions, doubts, traced
from jaxopt_rl.mdp.build.factors import read_factors, sound_rows
from jaxopt_rl.mdp.build.outcomes import Outcomes
from jaxopt_rl.mdp.build.successors import tabulate
from jaxopt_rl.mdp.changes import (
    OUTWARD,
    changed,
    free_at_ends,
    paid_extremes,
    sound_start,
    unless_sound,
)
from jaxopt_rl.mdp.constraint import check_costs, check_limit, constraint_tables
from jaxopt_rl.mdp.continuing import bias_gaps
from jaxopt_rl.mdp.detours import Detours
from jaxopt_rl.mdp.dynamics import Factored, Sparse, cumulate
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.limits import check_horizon, check_size
from jaxopt_rl.mdp.soundness import sound_parts
from jaxopt_rl.mdp.validation import validate

_DEFAULT_PARTS = {"available": None, "initial": 0, "reward_noise": None} | dict.fromkeys(OUTWARD)
M = TypeVar("M", bound="MDP")


class MDP(struct.PyTreeNode):
    """A finite MDP. Build one with `from_arrays`, `rl.load_mdp` or `rl.envs`.

    Tables that depend on the stage have a leading axis H.

    Attributes:
        rewards: the means [S, A] or [H, S, A], in the MDP's own units.
        initial: the start distribution [S].
        available: which actions may be taken, [S, A] or [H, S, A].
        reward_range: the rewards that agents see as 0 and 1.
        horizon: the number of steps in an episode.
        state_names: labels in the order of the indices, or None if they are just the indices.
        action_names: the same for actions.
        costs: those of its constraint, [S, A] or [H, S, A], or None.
        limit: on an episode's expected cost, or None.
    """

    dynamics: Sparse | Factored  # storage; `to_arrays` gives the transitions
    initial_edges: Float[Array, " S"]  # `initial`, cumulated before it was rounded
    rewards: Float[Array, "... S A"]  # means, in the MDP's own units
    initial: Float[Array, " S"]
    available: Bool[Array, "... S A"]
    reward_range: Float[Array, " 2"]  # what agents see as 0 and 1
    reward_std: Float[Array, ""]  # of Gaussian noise
    features: Float[Array, "S ... D"] | None
    observations: Float[Array, "S ..."] | None
    horizon: int = struct.field(pytree_node=False)
    reward_noise: str | None = struct.field(pytree_node=False)  # "bernoulli" or "gaussian"
    state_names: tuple[str, ...] | None = struct.field(pytree_node=False)
    action_names: tuple[str, ...] | None = struct.field(pytree_node=False)
    costs: Float[Array, "... S A"] | None = None
    limit: Float[Array, ""] | None = None
    ends: Bool[Array, " S"] | None = None  # `terminal`, or None so that other MDPs pay nothing
    detours: Detours | None = None  # rewards of impossible outcomes, for `worst_case`
    basis: Float[Array, "D S A S"] | None = None  # the kernels that it is a mixture of
    bias_gaps: Float[Array, "S A"] | None = None  # if it is continuing; they follow from the rest

    @classmethod
    @on_any_mesh
    def from_arrays(
        cls,
        transitions: Any,
        rewards: Any,
        *,
        horizon: int,
        initial: Any = 0,
        layout: str | None = None,
        reward_layout: str | None = None,
        costs: bool = False,
        terminal: Any = None,
        terminal_rewards: Any = None,
        reward_range: tuple[float, float] | None = None,
        reward_noise: str | float | None = None,
        available: Any = None,
        features: Any = None,
        observations: Any = None,
        state_names: Sequence[Any] | None = None,
        action_names: Sequence[Any] | None = None,
    ) -> "MDP":
        """An MDP from arrays of transitions and rewards.

        A row of n probabilities may miss 1 by what three decimals explain, 0.0005 n and at most
        0.02, and is then renormalized with a notice. Rewards so close for their size that rounding
        would distort them are refused, as are those whose sums would overflow. An action that no
        state offers is dropped, and `action_names` then gives the indices of the others.

        The arrays may be traced, under `jit`, `vmap` or `grad`. Transitions must then be
        probabilities, which are stored densely. Traced entries that would have been refused make
        all values and regret NaN, and a traced mask drops no action.

        Args:
            transitions: probabilities with the axes that `layout` spells; or a matrix [S, S] for
                each action, dense or sparse, in a list or an object array; or integers [S, A], each
                the one next state, where -1 leads to an added terminal state, "end".
            rewards: means, as [S, A], [H, S, A], [S], or shaped like `transitions`, dense or
                sparse. A reward of -inf forbids the action.
            horizon: the number of steps in an episode.
            initial: the start state's index, or a distribution.
            layout: "sas" by default, or "ass" or "ssa", whose first "s" is the current state. An
                "n" marks the next state's axis, as in "nas" and "ans". A leading "h" is the stage.
                "sa" and "as" are tables of next states. It is needed if S = A, or
                if the sums would also let the next state come first.
            reward_layout: the axes of `rewards`: "sa", "as", "hsa", "s" or a layout. It is needed
                for "as", and where two readings fit the shape.
            costs: whether `rewards`, `terminal_rewards` and `reward_range` are costs. They are
                negated, and so are all values. A cost of inf forbids the action.
            terminal: the states that end the episode, as a mask [S], indices or `state_names`. They
                stay put and pay 0, whatever their rows and rewards hold.
            terminal_rewards: [S], paid with an episode's last step, by the state that it reaches.
                If a state that is not terminal has one, the MDP depends on the stage.
            reward_range: bounds on the mean rewards. By default (0, 1) if they fit in it, else
                their extremes.
            reward_noise: None, "bernoulli" (a reward is one of the two bounds), or the standard
                deviation of Gaussian noise.
            available: a mask [S, A] or [H, S, A], or "nonzero" if a row of zeros is an unavailable
                action; a state with only such rows is then terminal. Rows and rewards of
                unavailable actions are ignored, whatever they hold, but a row of zeros whose
                reward may be that of an exit is refused.
            features: [S, D] or [S, A, D] with norms of at most 1, for linear agents.
            observations: an array for each state, for neural agents.
            state_names: labels for output.
            action_names: labels for output.

        Returns:
            The MDP.

        Example:
            >>> next_states = [[0, 1], [0, -1]]
            >>> mdp = rl.MDP.from_arrays(next_states, [[3, 1], [3, 2]], horizon=5, costs=True)
            >>> mdp.state_names, float(rl.solve(mdp).value)
            (('0', '1', 'end'), -3.0)
        """
        horizon = check_horizon(horizon)
        options = {
            "horizon": horizon,
            "initial": initial,
            "costs": checks.flag("costs", costs),
            "available": available,
            "terminal": terminal,
            "terminal_rewards": terminal_rewards,
            "reward_range": reward_range,
            "reward_noise": reward_noise,
            "features": features,
            "observations": observations,
            "state_names": state_names,
            "action_names": action_names,
        }
        with jax.ensure_compile_time_eval():  # so that concrete arrays stay so, and can be refused
            table, axes = arrays.with_axes(transitions, layout, horizon)
            if checks.traced(table, rewards, available, terminal, terminal_rewards):
                given = table, rewards, axes, reward_layout
                parts = traced.resolve(*given, assumed=layout is None, **options)
                if layout is None:
                    doubts.check_square(transitions, rewards, axes, reward_layout)
                return from_dynamics(**parts)
        if layout is None and len(table.shape) == 2:
            doubts.check_not_chances(table, arrays.shape_of(rewards), axes.spell)
        outcomes = arrays.read_arrays(table, rewards, axes, reward_layout)

        def check_layout(allowed: np.ndarray, nonzero: bool) -> None:
            doubts.check_square(transitions, rewards, axes, reward_layout)
            doubts.check_transposed(outcomes, axes, reward_layout, allowed, nonzero)

        return from_outcomes(outcomes, check_layout=None if layout else check_layout, **options)

    @classmethod
    def from_pairs(
        cls,
        states: Any,
        actions: Any,
        transitions: Any,
        rewards: Any,
        *,
        horizon: int,
        **options: Any,
    ) -> "MDP":
        """An MDP from one row for each available pair of a state and an action, as in QuantEcon.

        Args:
            states: each of the L rows' state, counted from 0. Only a terminal state needs none.
            actions: each row's action, counted from 0. A pair that is not listed is unavailable.
                Gaps between the numbers are closed, and `action_names` then gives the numbers.
            transitions: probabilities [L, S], dense or sparse.
            rewards: means [L].
            horizon: the number of steps in an episode.
            **options: those of `from_arrays`, other than the layouts.

        Returns:
            The MDP.

        Example:
            >>> rows = [[0.5, 0.5], [0, 1], [0, 1]]
            >>> mdp = rl.MDP.from_pairs([0, 0, 1], [0, 1, 0], rows, [5, 10, -1], horizon=2)
            >>> float(rl.solve(mdp).value)
            9.5
        """
        untraceable = (options.get(x) for x in ("available", "terminal", "terminal_rewards"))
        if checks.traced(states, actions, transitions, rewards, *untraceable):
            raise ValueError("from_pairs cannot take traced arrays; from_arrays can.")
        outcomes = arrays.read_pairs(states, actions, transitions, rewards)
        named = options.get("terminal"), outcomes.shape[0], options.get("state_names")
        arrays.check_paired(outcomes, validation.terminal_states(*named))
        return from_outcomes(outcomes, horizon=horizon, **options)

    @classmethod
    @on_any_mesh
    def from_factors(
        cls, features: Any, factors: Any, reward_weights: Any, *, horizon: int, initial: Any = 0
    ) -> "MDP":
        """A factored linear MDP: `P = features @ factors`, `r = features @ reward_weights`.

        No S x S table is stored. Traced arrays that are no model make all values NaN. This is the
        linear MDP of Jin, Yang, Wang and Jordan (2020).

        Args:
            features: of states [S, D], or of pairs [S, A, D], with norms of at most 1.
            factors: [A, D, S] for features of states, else [D, S]. It may have a leading H.
            reward_weights: [A, D] for features of states, else [D]. It may have a leading H.
            horizon: the number of steps in an episode.
            initial: the start state's index, or a distribution.

        Returns:
            The MDP, which keeps `features` for linear agents.

        Example:
            >>> factors = [[[1, 0], [1, 0]], [[0, 1], [0, 1]]]  # action a leads to state a
            >>> mdp = rl.MDP.from_factors(np.eye(2), factors, [[0, 1], [0, 1]], horizon=3)
            >>> float(rl.solve(mdp).value)
            2.0
        """
        horizon = check_horizon(horizon)
        with jax.ensure_compile_time_eval():
            dynamics, means = read_factors(features, factors, reward_weights, horizon)
        if not checks.traced(means):
            validation.check_scale(means)
        sound = sound_rows(dynamics) if checks.traced(dynamics) else True
        return from_dynamics(
            dynamics, means, horizon=horizon, sound=sound, initial=initial, features=features
        )

    @classmethod
    @on_any_mesh
    def from_mixture(
        cls, basis: Any, weights: Any, rewards: Any, *, horizon: int, **options: Any
    ) -> "MDP":
        """A linear mixture: `P = sum_j weights[j] basis[j]`. Agents know the basis.

        Args:
            basis: [D, S, A, S], whose last axis is the next state. Only the mixture's rows need be
                distributions.
            weights: [D].
            rewards: means [S, A] or [H, S, A].
            horizon: the number of steps in an episode.
            **options: those of `from_arrays` that leave the transitions as they are.

        Returns:
            The MDP, which keeps `basis` for `rl.agents.ucrl_vtr`.

        Example:
            >>> stay, swap = np.eye(2)[:, None], np.eye(2)[::-1, None]
            >>> mdp = rl.MDP.from_mixture([stay, swap], [0.75, 0.25], [[0], [1]], horizon=2)
            >>> float(rl.solve(mdp).value)
            0.25
        """
        kernels, mixture = validation.kernels(basis), checks.numbers("weights", weights)
        if mixture.shape != kernels.shape[:1]:
            raise ValueError(
                f"weights has shape {mixture.shape}; expected [D] = ({len(kernels)},)."
            )
        if moving := options.keys() & {"layout", "terminal", "terminal_rewards"}:
            raise ValueError(f"A mixture has no option {min(moving)}: put that into its basis.")
        means = validation.validate(check_horizon(horizon), *kernels.shape[1:3], rewards=rewards)[
            "rewards"
        ]
        transitions = (mixture[:, None, None, None] * kernels).sum(0)
        # Signed kernels may cancel, and leave rounding where no transition is.
        transitions *= abs(transitions) > 1e-7 * abs(mixture[:, None, None, None] * kernels).sum(0)
        layouts: dict[str, Any] = {"layout": "sas", "reward_layout": "hsa"[-means.ndim :]}
        mdp = cls.from_arrays(transitions, means, horizon=horizon, **layouts | options)
        if mdp.rewards.shape[-2:] != kernels.shape[1:3]:
            raise ValueError("Every action of a mixture must be available in some state.")
        return dataclasses.replace(mdp, basis=jnp.asarray(kernels, float))

    @property
    def num_states(self) -> int:
        """S, with any terminal state that was added."""
        return self.rewards.shape[-2]

    @property
    def num_actions(self) -> int:
        """A, of which a state may have only some."""
        return self.rewards.shape[-1]

    @property
    def stationary(self) -> bool:
        """Whether transitions and rewards are the same at every stage."""
        return self.dynamics.stationary and self.rewards.ndim == 2

    @property
    def terminal(self) -> Bool[Array, "... S"]:
        """Which states end the episode. They stay put and pay 0, in every confidence set too."""
        return jnp.zeros(self.initial.shape, bool) if self.ends is None else self.ends

    @property
    def is_continuing(self) -> bool:
        """Whether it never resets, as after `continuing`."""
        return self.bias_gaps is not None

    @on_any_mesh
    def with_constraint(self, costs: Any, limit: ArrayLike) -> Self:
        """The same MDP, in which an episode's expected cost must be at most `limit`.

        A limit that no policy meets is refused. If it is traced, values and regret are then NaN.
        An MDP has at most one constraint, and a terminal state costs 0.

        Args:
            costs: of each step, [S, A] or [H, S, A], in any unit. Agents know them.
            limit: a number in that unit.

        Returns:
            The new MDP. Its regret is measured against the best policy that meets the limit.

        Example:
            >>> mdp = rl.MDP.from_arrays([[0, 0]], [[0.1, 1]], horizon=1)
            >>> best = rl.solve(mdp.with_constraint([[0.2, 1]], 0.4))
            >>> print(f"{best.value:.3f} {best.cost:.1f} {best.policy[0, 0, 1]:.2f}")
            0.325 0.4 0.25
        """
        check_single(self, "with_constraint")
        if self.costs is not None:
            raise ValueError(
                "This MDP has a constraint already, and can have only one. To swap it for another, "
                "call mdp.replace(costs=, limit=)."
            )
        return self.replace(costs=checks.numbers("costs", costs), limit=limit)

    @on_any_mesh
    def continuing(self) -> Self:
        """The same dynamics with no reset: the average-reward setting.

        An episode is then one step, which starts where the last one ended, so `num_episodes` counts
        steps. Nothing may depend on the stage. A run also needs the same optimal gain from all
        states that can be reached.

        Returns:
            The new MDP, whose horizon is 1. It may have up to 2,048 states.

        Example:
            >>> print(f"{rl.solve(rl.envs.river_swim().continuing()).value:.4f}")
            0.4286
        """
        check_single(self, "continuing")
        return _with_setting(dataclasses.replace(self, horizon=1), continuing=True)

    def with_features(self, features: Any) -> Self:
        """The same MDP with features for linear agents. Nothing checks that it is linear in them.

        Args:
            features: [S, D] or [S, A, D], with norms of at most 1.

        Returns:
            The new MDP.
        """
        return self.replace(features=checks.numbers("features", features))

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The model as dense NumPy arrays. Rows of unavailable actions mean nothing.

        Returns:
            Transitions [S, A, S] and mean rewards [S, A], or both with a leading H.
        """
        rows = (*(() if self.stationary else (self.horizon,)), self.num_states, self.num_actions)
        check_size("to_arrays", *rows, self.num_states)
        transitions = np.broadcast_to(self.dynamics.dense(), (*rows, self.num_states))
        return transitions.copy(), np.broadcast_to(self.rewards, rows).copy()

    def spec(self, num_episodes: int) -> Spec:
        """What an agent may know of this MDP.

        Args:
            num_episodes: the budget K, which enters the widths of confidence sets.

        Returns:
            An `rl.Spec`, which holds no transition probabilities.
        """
        noise = self.reward_std / (self.reward_range[1] - self.reward_range[0])
        # Hoeffding's 1/2 covers any bounded reward; noise adds to it if the mean is random too.
        random_mean = self.dynamics.payoffs is not None
        return Spec(
            num_states=self.num_states,
            num_actions=self.num_actions,
            horizon=self.horizon,
            num_episodes=checks.integer("num_episodes", num_episodes),
            stationary=self.stationary,
            available=self.available,
            initial=self.initial,
            features=self.features,
            observations=self.observations,
            basis=self.basis,
            rewards=self.to_unit(self.rewards),
            reward_spread=jnp.hypot(noise, 0.5) if random_mean else jnp.maximum(noise, 0.5),
            successors=self.dynamics.successors,
            noisy_rewards=self.reward_noise == "gaussian",
            costs=self.costs,
            limit=self.limit,
            continuing=self.is_continuing,
            ends=self.ends,
            end_reward=None if self.ends is None else self.to_unit(0.0),
        )

    def reset(self, key: Array) -> Array:
        """Draw a start state.

        Args:
            key: a JAX random key.

        Returns:
            The state's index.
        """
        return draw_start(self, threefry.uniform(key, ()))

    def step(
        self, key: Array, stage: ArrayLike, state: ArrayLike, action: ArrayLike
    ) -> tuple[Array, Array]:
        """Draw one step.

        Args:
            key: a JAX random key.
            stage: the step's number, from 0.
            state: the current state's index.
            action: an action that is available there.

        Returns:
            The next state, and the reward in the MDP's own units.
        """
        state, action = jnp.asarray(state, jnp.int32), jnp.asarray(action, jnp.int32)
        next_state, slot = self.dynamics.sample(threefry.uniform(key, ()), stage, state, action)
        return next_state, draw_rewards(self, key, stage, state, action, slot)

    def to_unit(self, rewards: ArrayLike) -> Array:
        """Rewards as agents see them: `reward_range` is mapped to [0, 1].

        Args:
            rewards: in the MDP's own units, as `step` and `rl.rollout` pay them.

        Returns:
            An array of the same shape.
        """
        rewards = jnp.asarray(rewards)
        return (rewards - self.reward_range[0]) / (self.reward_range[1] - self.reward_range[0])


def draw_start(mdp: MDP, uniform: Array) -> Array:
    return inverse_cdf(lambda i: take(mdp.initial_edges, i), mdp.num_states, uniform)


def draw_rewards(
    mdp: MDP, key: Array, stage: ArrayLike, state: Array, action: Array, slot: Array
) -> Array:
    """Rewards for any number of steps, drawn from the key's stream 1."""
    if mdp.dynamics.payoffs is None:
        mean = take(mdp.rewards, stage, state, action)
    else:
        mean = take(mdp.dynamics.payoffs, stage, state, action, slot)
    if mdp.reward_noise == "bernoulli":
        won = threefry.uniform(key, mean.shape, 1) < mdp.to_unit(mean)
        drawn = jnp.where(won, mdp.reward_range[1], mdp.reward_range[0])
    elif mdp.reward_noise == "gaussian":
        drawn = mean + mdp.reward_std * threefry.normal(key, mean.shape, 1)
    else:
        return mean
    return drawn if mdp.ends is None else jnp.where(take(mdp.ends, state), mean, drawn)


@jax.ensure_compile_time_eval()
def from_outcomes(
    outcomes: Outcomes,
    *,
    horizon: int,
    available: Any = None,
    nonzero: bool = False,
    costs: bool = False,
    terminal: Any = None,
    terminal_rewards: Any = None,
    check_layout: Callable[[np.ndarray, bool], None] | None = None,
    **options: Any,
) -> MDP:
    """An MDP from a list of outcomes, with the options of `from_arrays`.

    `nonzero` applies `available="nonzero"` on top of a mask. Once the rows are known to sum to 1,
    `check_layout` gets those that count, and whether any of them may be zeros.
    """
    num_states, num_actions = outcomes.shape[-2:]
    horizon = check_horizon(horizon, num_states, num_actions)
    if conventions.is_nonzero(available):
        available, nonzero = None, True
    model = conventions.resolve(
        outcomes,
        horizon,
        available=available,
        nonzero=nonzero,
        costs=checks.flag("costs", costs),
        terminal=validation.terminal_states(terminal, num_states, options.get("state_names")),
        terminal_rewards=terminal_rewards,
    )
    options = conventions.parts_with_actions(options, model.actions)
    if len(model.terminal) > num_states:
        options = conventions.parts_with_end(options, num_states)
    with np.errstate(over="ignore"):  # `check_scale` refuses such rewards
        dynamics, means = tabulate(model.outcomes, model.available)
    if check_layout is not None:
        check_layout(model.allowed, nonzero)
    validation.check_scale(model.outcomes.paid(model.available)[0], options.get("reward_range"))
    options |= {"available": model.available, "terminal": model.terminal, "detours": model.detours}
    return from_dynamics(dynamics, means, horizon=horizon, costs=costs, **options)


@jax.ensure_compile_time_eval()
def from_dynamics(
    dynamics: Sparse | Factored,
    rewards: Any,
    *,
    horizon: int,
    costs: bool = False,
    reward_range: Any = None,
    detours: Detours | None = None,
    sound: Any = True,
    **parts: Any,
) -> MDP:
    """An MDP from its dynamics and mean rewards, in which any terminal states stay put already.

    With `costs`, `reward_range` is still of costs. `sound` says whether traced dynamics are valid.
    """
    if costs and reward_range is not None:
        reward_range = 0 - checks.numbers("reward_range", reward_range).ravel()[::-1]
    num_states, num_actions = rewards.shape[-2:]
    check_horizon(horizon, num_states, num_actions)
    fields = validate(horizon, num_states, num_actions, **_DEFAULT_PARTS | parts)
    ends, std = fields.get("ends"), fields["reward_std"]
    least, most = paid_extremes(dynamics, rewards, fields["available"])
    low, high = validation.bounds(reward_range, least, most)
    validation.check_range(low, high, std)
    sound &= sound_parts(num_states, rewards=rewards, **parts)
    sound &= validation.sound_range(low, high, std, least, most, ends)
    sound &= sound_start(fields["initial"], ends, detours)
    if not checks.traced(rewards, low):
        rewards = np.clip(rewards, low, high)
    fields |= {"rewards": rewards, "reward_range": [low, high]}
    fields = validation.on_device(fields | {"initial_edges": cumulate(fields["initial"])})
    mdp = MDP(dynamics=dynamics, horizon=horizon, detours=detours and detours.stored(), **fields)
    return unless_sound(mdp, sound)


def check_single(mdp: Any, caller: str) -> None:
    if not isinstance(mdp, MDP):
        hint = " rl.discretize makes one of a simulator." * hasattr(mdp, "optimal_value")
        raise ValueError(f"{caller} takes an rl.MDP, not {type(mdp).__name__}.{hint}")
    if mdp.initial.ndim != 1:
        raise ValueError(f"This is a stack of MDPs, and {caller} takes them one at a time.")


@jax.ensure_compile_time_eval()
def _with_setting(mdp: M, continuing: bool) -> M:
    """Check the constraint, or work out the bias gaps, for the MDP's present tables."""
    constrained = mdp.costs is not None or mdp.limit is not None
    if continuing:
        if constrained:
            raise ValueError("A constraint is on an episode's cost, so a continuing MDP has none.")
        if mdp.horizon != 1:
            raise ValueError("A continuing MDP has no horizon to change.")
        gaps = bias_gaps(mdp.dynamics, mdp.rewards, mdp.available, mdp.initial)
        return dataclasses.replace(mdp, bias_gaps=gaps)
    if constrained:
        shape = mdp.horizon, mdp.num_states, mdp.num_actions
        costs, limit = constraint_tables(mdp.costs, mdp.limit, shape)
        costs = jnp.asarray(free_at_ends(costs, mdp.ends))
        check_limit(mdp.dynamics, mdp.initial, mdp.available, mdp.horizon, costs, limit)
        return dataclasses.replace(mdp, costs=costs, limit=limit)
    return mdp


@jax.ensure_compile_time_eval()
def _replace(self: MDP, **changes: Any) -> MDP:
    """A copy with other parts, which the planner and the simulator both follow.

    Args:
        **changes: fields, as `from_arrays` takes them, and `terminal`. New `rewards` are means
            [S, A] or [H, S, A]. They replace any that depended on the next state, and widen
            `reward_range` if they must. Terminal states go on paying 0.

    Returns:
        The new MDP.
    """
    if getattr(self.rewards, "ndim", 0) < 2:  # not a model, but a tree of `vmap`'s axes
        return dataclasses.replace(self, **changes)
    # The caller may go on editing these arrays.
    changes = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, changes)
    if self.initial.ndim > 1:
        return _replace_in_stack(self, changes)
    mdp = changed(self, changes)
    if changes.get("costs") is not None:  # before they are rounded
        constraint_tables(mdp.costs, mdp.limit, (mdp.horizon, mdp.num_states, mdp.num_actions))
        check_costs(mdp.costs, mdp.horizon, free_at_ends(mdp.available, mdp.ends))
    return _with_setting(mdp, mdp.is_continuing) if changes.keys() - OUTWARD else mdp


def _replace_in_stack(stack: MDP, changes: dict[str, Any]) -> MDP:
    """Arrays have an entry for each member, and all members share any other change."""
    tables = {name: x for name, x in changes.items() if hasattr(x, "shape")}
    new = jax.vmap(lambda one, part: one.replace(**changes | part))(stack, tables)
    if checks.traced(new):
        return new

    def on_the_host(index: int) -> MDP:
        one, part = jax.tree.map(itemgetter(index), (stack, tables))
        return one.replace(**changes | part)

    # Under vmap nothing could be refused, and bias gaps were found in float32.
    if new.is_continuing:
        gaps = [on_the_host(i).bias_gaps for i in range(len(new.initial))]
        return dataclasses.replace(new, bias_gaps=jnp.array(gaps))
    for index, *_ in np.argwhere(np.isnan(new.initial))[:1]:
        on_the_host(index)
    return new


MDP.replace = _replace  # type: ignore[method-assign,assignment]  # flax overwrites a class's own
