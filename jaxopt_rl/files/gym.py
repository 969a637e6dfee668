"""From and to Gymnasium, whose small environments publish their model as `P[state][action]`."""

import contextlib
import inspect
import types
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files import labels
from jaxopt_rl.files.options import NO_HORIZON, LoadOptions
from jaxopt_rl.files.source import ModelSource, from_listed, to_mdp
from jaxopt_rl.mdp.build import arrays
from jaxopt_rl.mdp.build.outcomes import END, Outcomes
from jaxopt_rl.mdp.limits import check_horizon
from jaxopt_rl.mdp.model import MDP, check_single

if TYPE_CHECKING:
    from gymnasium import Env

# Any other wrapper may change what `P` says.
_PASSIVE_WRAPPERS = (
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TerminatedOnly",
    "TimeLimit",
)


def from_gymnasium(env: Any, *, horizon: int | None = None, initial: Any = None) -> MDP:
    """The MDP of an environment that lists its outcomes, such as FrozenLake, CliffWalking or Taxi.

    `P[state][action]` is a list of `(probability, next_state, reward, terminated)`. Nothing is paid
    after termination: the state that it leads to becomes terminal or, if that would go on moving or
    paying, one terminal state named "end" is added.

    Args:
        env: an environment or a wrapper that holds `P`, or `P` itself. Wrappers around the holder
            are refused, except those that only limit time, check, record or render.
        horizon: by default the environment's time limit. A longer one earns a notice.
        initial: a state, a dict from states to probabilities, or a distribution. By default the
            environment's `initial_state_distrib`.

    Returns:
        The MDP.

    Example:
        >>> P = {0: {0: [(0.5, 0, 1.0, False), (0.5, 0, 0.0, True)]}}
        >>> float(rl.solve(rl.from_gymnasium(P, horizon=2, initial=0)).value)
        0.75
    """
    if isinstance(env, Mapping | list | tuple):
        env = types.SimpleNamespace(P=env)
    layers = _layers(env)
    holder = _holder(layers)
    mdp = _declared(holder, "played_mdp")  # from `to_gymnasium`, with what P cannot hold
    if mdp is None and not isinstance(getattr(holder, "P", None), Mapping | list | tuple):
        raise ValueError(
            f"{type(holder).__name__} does not list its outcomes as P[state][action], as the "
            "environments FrozenLake, CliffWalking and Taxi do."
        )
    horizon = 1 if horizon is None and mdp and mdp.is_continuing else _horizon(layers, horizon)
    if mdp is not None:
        states = mdp.state_names or [str(state) for state in range(mdp.num_states)]
        changes = {} if initial is None else {"initial": labels.start(initial, states)}
        return mdp.replace(horizon=horizon, **changes)
    if getattr(layers[-1], "fickle_passenger", False):
        raise ValueError("Taxi's table P leaves out the fickle passenger: turn that option off.")
    source = _source(holder.P, horizon)
    start = initial if initial is not None else _start(layers[layers.index(holder) :])
    return to_mdp(source, LoadOptions(initial=start))


def to_gymnasium(mdp: MDP) -> "Env[Any, Any]":
    """A Gymnasium environment that plays this MDP, for agents from other libraries.

    Observations are states and actions are indices, both `Discrete`. Rewards are in the MDP's own
    units. An episode terminates in a state of `mdp.terminal` or after `horizon` steps, and is not
    truncated, also in `gymnasium.make(env.spec)`. `info` holds the `stage` and the `action_mask`;
    an unavailable action acts as the first available one. If the MDP is the same at every stage,
    `P` lists its outcomes with their mean rewards. A continuing MDP neither terminates nor
    truncates. Under a constraint, `info["cost"]` is the cost of the step.

    Args:
        mdp: one MDP, not a stack.

    Returns:
        A `gymnasium.Env`, from which `from_gymnasium` gives the MDP back.

    Example:
        >>> env = rl.to_gymnasium(rl.envs.river_swim(small_reward=0.25))
        >>> state, info = env.reset(seed=0)
        >>> env.step(0)[:3]
        (0, 0.25, False)
    """
    check_single(mdp, "to_gymnasium")
    _import_gymnasium()
    from jaxopt_rl.files.gym_env import MDPEnv

    return MDPEnv(mdp)


def _import_gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError:
        raise ValueError(
            "Gymnasium is not installed. In the checkout, run: pip install '.[gymnasium]'"
        ) from None
    return gymnasium


def gymnasium(
    *,
    id: str,
    horizon: int | None = None,
    initial: Any = None,
    continuing: bool | None = None,
    **options: Any,
) -> MDP:
    """The MDP of `gymnasium.make(id, **options)`. The horizon defaults to its step limit."""
    if continuing and horizon is not None:
        raise ValueError(NO_HORIZON)
    gym = _import_gymnasium()
    for name, value in options.items():
        # The environment would take the word "False" as true.
        if isinstance(value, str) and value.lower() in ("true", "false", "yes", "no", "on", "off"):
            raise ValueError(f"{name}={value!r} is a word; write true or false, in lower case.")
    try:
        env = gym.make(id, **options)
    except Exception as error:  # whatever the environment's own constructor raises
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"Gymnasium could not make {id!r} with {options}. {cause}") from error
    with contextlib.closing(env):
        mdp = from_gymnasium(env, horizon=1 if continuing else horizon, initial=initial)
    return mdp.continuing() if continuing else mdp


def _layers(env: Any) -> list[Any]:
    """The wrappers from the outside in, then the environment."""
    layers, core = [env], getattr(env, "unwrapped", env)
    while layers[-1] is not core:
        layers.append(getattr(layers[-1], "env", core))
    return layers


def _declared(layer: Any, name: str) -> Any:
    """An attribute that a layer has itself, and does not pass on from the one inside it."""
    return None if inspect.getattr_static(layer, name, None) is None else getattr(layer, name, None)


def _holder(layers: list[Any]) -> Any:
    for layer in layers[:-1]:
        # If a wrapper overrides `step` and passes on the inner `P`, that `P` may be wrong.
        steps = type(layer).step.__qualname__ != "Wrapper.step" if hasattr(layer, "step") else False
        model = _declared(layer, "P")
        if model is not None and not (steps and model is getattr(layers[-1], "P", None)):
            return layer
        if type(layer).__name__ not in _PASSIVE_WRAPPERS:
            raise ValueError(
                f"The wrapper {type(layer).__name__} may change the environment, but not its table "
                "P. Pass env.unwrapped to read the model without it."
            )
    return layers[-1]


def _horizon(layers: list[Any], horizon: int | None) -> int:
    limits = [_declared(layer, "_max_episode_steps") for layer in layers]
    limits += [getattr(getattr(layers[0], "spec", None), "max_episode_steps", None)]
    limits += [getattr(_declared(layers[-1], "played_mdp"), "horizon", None)]
    limit = min(filter(None, limits), default=None)
    if horizon is None and limit is None:
        raise ValueError("The environment has no step limit, so it needs a horizon (--horizon).")
    horizon = check_horizon(limit if horizon is None else horizon)
    if limit is not None and horizon > limit:
        warnings.warn(
            f"The horizon of {horizon:,} is beyond the environment's time limit of {limit:,} "
            "steps, so these values cannot be earned in it. Set max_episode_steps to match.",
            stacklevel=3,
        )
    return horizon


def _start(layers: list[Any]) -> Any:
    """The holder's start, or that of an environment inside it that has the same states."""
    for layer in layers:
        for name in "initial_state_distrib", "isd", "initial_state_distribution":
            if (start := _declared(layer, name)) is not None:
                return start
        if _declared(layer, "observation") or _declared(layer, "_observation_space") is not None:
            break
    raise ValueError("P comes with no initial_state_distrib: pass initial, as in initial=0.")


def _items(table: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(table, Mapping):
        return [(key, table[key]) for key in _ordered(table)]
    return enumerate(table)


def _ordered(keys: Collection[Any]) -> list[Any]:
    """JSON turns numbers into strings, among which "10" would come before "2"."""
    numbered = all(isinstance(key, str) and labels.whole(key) is not None for key in keys)
    return sorted(keys, key=float) if numbered else sorted(keys)


def _source(model: Any, horizon: int) -> ModelSource:
    def place(following: Any, done: Any) -> int:
        return states.get(following, END) if done else states[following]

    try:
        states = {state: place for place, (state, _) in enumerate(_items(model))}
        entries = [
            (states[state], action, place(following, done), chance, reward, bool(done))
            for state, row in _items(model)
            for action, listed in _items(row)
            for chance, following, reward, done in listed
        ]
        sources, moves, targets, chances, rewards, done = zip(*entries, strict=True)
        actions = {action: place for place, action in enumerate(_ordered(set(moves)))}
    except KeyError as error:
        raise ValueError(f"P leads to the state {error}, for which it has no entry.") from None
    except (TypeError, ValueError):
        raise ValueError(
            "P[state][action] must be a list of (probability, next_state, reward, terminated)."
        ) from None
    outcomes = Outcomes(
        shape=(len(states), len(actions)),
        rows=(np.array(sources), np.array([actions[move] for move in moves])),
        next_states=np.array(targets),
        probabilities=checks.numbers("P's probabilities", chances),
        rewards=arrays.dense("P's rewards", rewards).astype(float),
    )
    names: Any = {"states": list(map(str, states)), "actions": list(map(str, actions))}
    return from_listed(outcomes, horizon, done=np.array(done), **names)
