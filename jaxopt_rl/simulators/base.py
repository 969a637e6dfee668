"""What a simulator is, and what passes between one and an agent."""

import dataclasses
import inspect
from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxopt_rl.core import checks
from jaxopt_rl.core.arrays import strongly_typed
from jaxopt_rl.mdp.limits import check_horizon

_STATIC = "horizon", "num_actions", "reward_range"


class Simulator(struct.PyTreeNode):
    """An episodic environment whose states need not be finite. Subclass it.

    Define `reset`, `step` and `features` as pure JAX functions. A state is any pytree whose shapes
    and dtypes never change. Set the attributes in the class, or pass them by name. Fields of your
    own are pytree leaves, as an agent's are.

    Attributes:
        horizon: the most steps in an episode.
        num_actions: A.
        reward_range: the least and the most that a step pays. Any other reward is a fault.
        optimal_value: V* at the start, or None. With it a run has `regret`, from sampled returns.
            Make it a property if it depends on other fields.

    Example:
        >>> class Walk(rl.Simulator):
        ...     horizon, num_actions, reward_range = 10, 2, (0, 1)
        ...     def reset(self, key):
        ...         return 0.0
        ...     def step(self, key, state, action):
        ...         ahead = state + 0.25 * action
        ...         return ahead, ahead >= 1, ahead >= 1
        ...     def features(self, state):
        ...         return rl.features.bins(0, 1, 4)(state)
        >>> agent = rl.agents.lsvi_ucb(scale=0.01)
        >>> print(rl.run(jax.random.key(0), agent, Walk(), num_episodes=50).returns[-1] > 40)
        True
    """

    horizon: Any = struct.field(pytree_node=False, default=None, kw_only=True)
    num_actions: Any = struct.field(pytree_node=False, default=None, kw_only=True)
    reward_range: Any = struct.field(pytree_node=False, default=None, kw_only=True)
    optimal_value: Any = struct.field(default=None, kw_only=True)

    is_continuing: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        # A dataclass would override a plain class attribute with the default above.
        cls.__annotations__ = annotations = inspect.get_annotations(cls)
        for name in (*_STATIC, "optimal_value"):
            given = vars(cls).get(name)
            if isinstance(given, property):
                annotations[name] = ClassVar
            elif not isinstance(given, dataclasses.Field) and (name in vars(cls) | annotations):
                is_leaf, given = name not in _STATIC, tuple(given) if type(given) is list else given
                setattr(cls, name, struct.field(is_leaf, default=given, kw_only=True))
                annotations[name] = Any
        super().__init_subclass__(**options)

    def reset(self, key: Array) -> Any:
        """Draw a start state.

        Args:
            key: a fresh random key.

        Returns:
            The state.
        """
        raise NotImplementedError(f"{type(self).__name__} must define reset(key).")

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, ArrayLike, ArrayLike]:
        """Draw one step.

        Args:
            key: a fresh random key.
            state: from `reset` or `step`.
            action: from 0 to A - 1.

        Returns:
            The next state, the reward, and whether the episode has ended. From then on it is worth
            0. Running out of time is no end: the runner counts the steps.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(key, state, action).")

    def features(self, state: Any) -> Array:
        """What linear agents regress on.

        Args:
            state: from `reset` or `step`.

        Returns:
            [D], or [A, D] with a row for each action. Norms must be at most 1.
        """
        raise NotImplementedError(f"{type(self).__name__} must define features(state).")

    def spec(self, num_episodes: int) -> "SimulatorSpec":
        """What an agent may know of this simulator.

        Args:
            num_episodes: the budget K, which is also the length of an agent's history.

        Returns:
            A spec with the sizes, and the method `features`.
        """
        return SimulatorSpec(self, checks.integer("num_episodes", num_episodes))


class SimulatorSpec(struct.PyTreeNode):
    """Agents see `reward_range`, widened to hold the 0 that an end pays, as [0, 1]."""

    simulator: Simulator  # an agent must not step it
    num_episodes: int = struct.field(pytree_node=False)

    stationary, continuing, successors, reward_spread = True, False, None, 0.5

    @property
    def horizon(self) -> int:
        return self.simulator.horizon

    @property
    def num_actions(self) -> int:
        return self.simulator.num_actions

    @property
    def state_shapes(self) -> Any:
        given = self.simulator, jax.random.key(0)
        return jax.eval_shape(lambda x, key: strongly_typed(x.reset(key)), *given)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return jax.eval_shape(SimulatorSpec.features, self, self.state_shapes).shape

    @property
    def unit_range(self) -> tuple[float, float]:
        low, high = map(float, self.simulator.reward_range)
        return min(low, 0.0), max(high, 0.0)

    def trial(self, key: Array, action: Array) -> Any:
        """One use of each of the simulator's parts, so that its trace shows all of their code."""
        simulator = self.simulator
        state = strongly_typed(simulator.reset(key))
        stepped = strongly_typed(simulator.step(key, state, action))
        return state, self.features(state), stepped, self.unit_range, simulator.optimal_value

    def features(self, state: Any) -> Array:
        return jnp.asarray(self.simulator.features(state), float)

    def to_unit(self, rewards: Any) -> Any:
        low, high = self.unit_range
        return (rewards - low) / (high - low)


class Path(struct.PyTreeNode):
    """One episode in a simulator. After an end, the state stays and the reward is that of 0.

    Attributes:
        states: a pytree with a first axis H + 1.
        actions: one for each stage.
        rewards: mapped to [0, 1].
        alive: for each of the states, whether the episode had not yet ended.
    """

    states: Any
    actions: Int[Array, "... H"]
    rewards: Float[Array, "... H"]
    alive: Bool[Array, "... T"]


def check_simulator(simulator: Simulator) -> Simulator:
    """Refuse attributes or methods that break the contract. Nothing is run."""
    name = type(simulator).__name__
    if missing := [x for x in _STATIC if getattr(simulator, x) is None]:
        raise ValueError(f"{name} must set {' and '.join(missing)}, in its class or by name.")
    check_horizon(simulator.horizon, checks.integer("num_actions", simulator.num_actions))
    bounds = simulator.reward_range
    if not isinstance(bounds, tuple) or len(bounds) != 2:
        raise ValueError(f"reward_range must be a tuple (low, high), not {bounds!r}.")
    low, high = (checks.number("reward_range", x) for x in bounds)
    if low > high or low == high == 0:
        raise ValueError(f"reward_range must be (low, high) with low < high, not {bounds}.")
    checks.leaves_are_numbers(simulator)
    _check_methods(simulator)
    if simulator.optimal_value is not None:
        _check_optimal_value(simulator)
    return simulator


def _check_methods(simulator: Simulator) -> None:
    name, given = type(simulator).__name__, (simulator.spec(1), jax.random.key(0), jnp.int32(0))
    try:
        # A new function is traced anew, so an edit of the simulator's globals is seen.
        state, features, stepped, *_ = jax.eval_shape(lambda x, *rest: x.trial(*rest), *given)
    except jax.errors.JAXTypeError as error:
        error.add_note(
            f"{name}'s fields, states and actions are traced. Declare a field that sets a shape, a "
            "box or a range with flax.struct.field(pytree_node=False), and branch with jnp.where."
        )
        raise
    shape = features.shape
    if shape[:-1] not in ((), (simulator.num_actions,)) or not (shape and shape[-1]):
        raise ValueError(f"{name}.features must return [D] or [A, D], not the shape {shape}.")
    shapes = [getattr(x, "shape", None) for x in stepped[1:]] if type(stepped) is tuple else None
    # A float in the last place is most likely the reward.
    if shapes != [(), ()] or jnp.issubdtype(stepped[2].dtype, jnp.floating):
        raise ValueError(f"{name}.step must return a state, one reward and one boolean `done`.")
    chex.assert_trees_all_equal_shapes_and_dtypes(
        state,
        stepped[0],
        custom_message=f"{name}.step must return a state like that of reset.",
        include_default_message=True,
        exception_type=ValueError,
    )


def _check_optimal_value(simulator: Simulator) -> None:
    """A class's own number holds for the class's own horizon, which an option may have changed."""
    value = checks.number("optimal_value", simulator.optimal_value)
    defaults: dict[str, Any] = {x.name: x.default for x in dataclasses.fields(simulator)}
    horizon, declared = defaults.get("horizon"), defaults.get("optimal_value")
    if horizon in (None, simulator.horizon) or declared is None or checks.traced(value):
        return
    if np.float32(value) == np.float32(declared):
        raise ValueError(
            f"{type(simulator).__name__}'s optimal_value of {value:g} is for a horizon of "
            f"{horizon}, not {simulator.horizon}. Pass another, or None, or make it a property."
        )
