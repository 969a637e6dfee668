"""What follows from an MDP: its solution, where episodes can go, and how hard it is."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp import long_run
from jaxopt_rl.mdp.continuing import UNSETTLED
from jaxopt_rl.mdp.dynamics import Sparse, at_rest
from jaxopt_rl.mdp.model import MDP, check_single
from jaxopt_rl.planning.exact import Solution, action_gaps
from jaxopt_rl.planning.solutions import evaluate, solve

_TIE = 16  # a gap within this many roundings of the stage's largest value may be a tie
MAX_DIAMETER_STATES = 300  # a diameter takes S^4 operations


@dataclasses.dataclass(frozen=True)
class Gap:
    """A value of `V*(s) - Q*(s, a)`, and where it is."""

    gap: float
    stage: int
    state: str
    action: str


@dataclasses.dataclass(frozen=True)
class Branching:
    """The number of possible next states of an available action."""

    max: int
    mean: float


@dataclasses.dataclass(frozen=True)
class Description:
    """What `describe` finds. Labels are strings, and stages count from 0.

    Attributes:
        num_states: S.
        num_actions: A.
        horizon: H.
        stationary: whether transitions and rewards are the same at every stage.
        start: the probability of each start state.
        terminal_states: those that are never left and never pay, marked in `mdp.terminal` or not.
        reward_range: the rewards that agents see as 0 and 1.
        reward_noise: None, "bernoulli" or "gaussian".
        optimal_value: V* at the start.
        random_value: the value there of the policy that is uniform over the available actions.
        smallest_gap: the least positive gap that some policy reaches, or None if every policy is
            optimal. In float32, one below 2e-6 of its stage's largest value counts as a tie.
        branching: None for a factored MDP, which does not list next states.
        reachable_states: those that some policy reaches before the horizon.
        states: all labels, in the order of the indices.
        actions: the same for actions.
        values: V* of each state at stage 0.
        policy: `policy[stage][i]` is an optimal action in `states[i]`. Under a constraint it is
            the most likely one.
        limit: under a constraint, else None. The optimal value and the values are then those of the
            best policy that meets it, but the gaps are the unconstrained ones.
        cost: that policy's expected cost.
        probabilities: `probabilities[stage][i][j]` is its chance of `actions[j]` in `states[i]`.
        continuing: whether the MDP never resets. Values are then gains, gaps are those of the
            bias, and there is one stage.
        bias: of each state in a continuing MDP, else None.
        bias_span: over the reachable states.
        diameter: the most expected steps that the quickest policy needs from one reachable state to
            another. It may be infinite. If it is finite and there are over 300 states, it is None.
    """

    num_states: int
    num_actions: int
    horizon: int
    stationary: bool
    start: dict[str, float]
    terminal_states: list[str]
    reward_range: tuple[float, float]
    reward_noise: str | None
    optimal_value: float
    random_value: float
    smallest_gap: Gap | None
    branching: Branching | None
    reachable_states: list[str] = dataclasses.field(repr=False)
    states: list[str] = dataclasses.field(repr=False)
    actions: list[str] = dataclasses.field(repr=False)
    values: list[float] = dataclasses.field(repr=False)
    policy: list[list[str]] = dataclasses.field(repr=False)
    limit: float | None = None
    cost: float | None = None
    probabilities: list[list[list[float]]] | None = dataclasses.field(default=None, repr=False)
    continuing: bool = False
    bias: list[float] | None = dataclasses.field(default=None, repr=False)
    bias_span: float | None = None
    diameter: float | None = None


def describe(mdp: MDP) -> Description:
    """What `jaxopt-rl solve` prints, as a record: the model, its solution, and how hard it is.

    It works on the host and in float64, so its seventh digit can differ from that of `rl.solve`.

    Args:
        mdp: one MDP, neither a stack nor traced.

    Returns:
        A `Description`, whose docstring lists the fields. `dataclasses.asdict` gives what
        `jaxopt-rl solve --json` prints.

    Example:
        >>> found = rl.describe(rl.envs.combination_lock(horizon=3, num_actions=2))
        >>> found.optimal_value, found.terminal_states, found.smallest_gap.gap
        (1.0, ['3'], 0.9)
    """
    check_single(mdp, "describe")
    if checks.traced(mdp):
        raise ValueError("describe works on the host, outside jit and vmap.")
    states = list(mdp.state_names or map(str, range(mdp.num_states)))
    actions = list(mdp.action_names or map(str, range(mdp.num_actions)))
    reached, start = _reachable(mdp), np.asarray(mdp.initial)
    best, random, gaps = _solve_precisely(mdp)
    values, policy, setting = best.values, best.policy, dict[str, Any]()
    if best.gains is not None and best.bias is not None:
        values = jnp.stack([best.gains] * 2)
        setting = {
            "continuing": True,
            "bias": [_number(value) for value in best.bias],
            "bias_span": _number(np.ptp(best.bias[reached[0]])),
            "diameter": _diameter(mdp, reached[0]),
        }
    elif best.cost is not None:
        chances, policy = np.vectorize(_number)(policy).tolist(), policy.argmax(-1)
        setting = {
            "limit": _number(mdp.limit),
            "cost": _number(best.cost),
            "probabilities": chances,
        }
    else:
        policy = solve(mdp).policy
    low, high = np.asarray(mdp.reward_range)
    return Description(
        num_states=mdp.num_states,
        num_actions=mdp.num_actions,
        horizon=mdp.horizon,
        stationary=mdp.stationary,
        start={states[i]: _number(start[i]) for i in np.flatnonzero(start)},
        terminal_states=[states[i] for i in np.flatnonzero(at_rest(mdp))],
        reward_range=(_number(low), _number(high)),
        reward_noise=mdp.reward_noise,
        optimal_value=_number(best.value),
        random_value=_number(random),
        smallest_gap=_smallest_gap(gaps, np.asarray(values), reached, states, actions),
        branching=_branching(mdp),
        reachable_states=[states[i] for i in np.flatnonzero(reached.any(axis=0))],
        states=states,
        actions=actions,
        values=[_number(value) for value in values[0]],
        policy=np.array(actions, object)[np.asarray(policy)].tolist(),
        **setting,
    )


def _solve_precisely(mdp: MDP) -> tuple[Solution, np.ndarray, np.ndarray]:
    """The solution, the random policy's value and the gaps, rounded only at the end.

    In float32 three thirds exceed 1, which over 100 stages spoils the last digit that we print.
    """
    dtype = mdp.rewards.dtype
    with jax.enable_x64(True):
        mdp = jax.tree.map(
            lambda x: x.astype(float) if x.dtype == dtype else x, jax.device_put(mdp)
        )
        if isinstance(kernel := mdp.dynamics, Sparse):
            kernel = kernel.replace(probabilities=_normalized(kernel.probabilities))
        mdp = dataclasses.replace(mdp, initial=_normalized(mdp.initial), dynamics=kernel)
        if mdp.limit is not None:  # the stored tables may put the least cost just above the limit
            cheapest = dataclasses.replace(mdp, rewards=-mdp.costs, costs=None, limit=None)  # type: ignore[operator]
            mdp = dataclasses.replace(mdp, limit=jnp.maximum(mdp.limit, -solve(cheapest).value))
        best = solve(mdp)
        if jnp.abs(best.values).max() > np.finfo(dtype).max:
            raise ValueError(f"The MDP's values overflow {dtype}. Scale its rewards down.")
        uniform = jnp.broadcast_to(_normalized(mdp.available.astype(float)), best.q_values.shape)
        results = best, evaluate(mdp, uniform).value, action_gaps(mdp)
        return jax.tree.map(lambda x: np.asarray(x, dtype if x.dtype == float else None), results)


def _diameter(mdp: MDP, reached: np.ndarray) -> float | None:
    states = np.flatnonzero(reached)
    with jax.enable_x64(True):
        moves = jnp.where(mdp.available[..., None], long_run.moves_of(mdp.dynamics), 0)
        first = jnp.arange(mdp.num_states) == states[0]
        onward = long_run.reachable(moves, mdp.available, first)
        back = long_run.reachable(moves.transpose(2, 1, 0), jnp.ones_like(mdp.available), first)
        if not np.asarray(onward & back)[states].all():
            return math.inf
        if mdp.num_states > MAX_DIAMETER_STATES:
            return None
        times = [long_run.hitting_times(mdp.dynamics, mdp.available, int(x)) for x in states]
        longest = np.max(np.asarray(times)[:, states])
    if np.isnan(longest):
        raise ValueError(UNSETTLED.format(dtype="float64"))
    return _number(longest.astype(mdp.rewards.dtype) if longest < 1e38 else longest)


def _normalized(weights: Array) -> Array:
    return weights / weights.sum(-1, keepdims=True)


def _number(value: Any) -> float:
    """The shortest decimal that gives this float back: 7.93, not 7.929999828."""
    return float(str(np.asarray(value)[()])) + 0.0


def _reachable(mdp: MDP) -> np.ndarray:
    """Where some policy can be at each stage, [H, S]. Masks, unlike chances, cannot underflow."""
    if mdp.is_continuing:
        moves = long_run.moves_of(mdp.dynamics)
        return np.asarray(long_run.reachable(moves, mdp.available, mdp.initial > 0))[None]

    def stage(reached: Array, index: Array) -> tuple[Array, Array]:
        pairs = reached[:, None] & at_stage(mdp.available, index, 2)
        return mdp.dynamics.push(pairs.astype(float), index) > 0, reached

    return np.asarray(lax.scan(stage, mdp.initial > 0, jnp.arange(mdp.horizon))[1])


def _smallest_gap(
    gaps: np.ndarray, values: np.ndarray, reached: np.ndarray, states: list[str], actions: list[str]
) -> Gap | None:
    largest = np.max(np.abs(values[:-1]), axis=1, where=reached, initial=0)
    real = reached[..., None] & (gaps > _TIE * np.finfo(gaps.dtype).eps * largest[:, None, None])
    if not real.any():
        return None
    stage, state, action = np.unravel_index(np.where(real, gaps, np.inf).argmin(), gaps.shape)
    gap = _number(gaps[stage, state, action])
    return Gap(gap, int(stage), states[state], actions[action])


def _branching(mdp: MDP) -> Branching | None:
    if not isinstance(mdp.dynamics, Sparse):
        return None
    counts = np.count_nonzero(np.asarray(mdp.dynamics.probabilities), axis=-1)
    counts, allowed = np.broadcast_arrays(counts, mdp.available)
    return Branching(int(counts[allowed].max()), float(counts[allowed].mean()))
