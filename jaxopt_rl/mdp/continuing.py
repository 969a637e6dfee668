"""Checks that an MDP has one optimal gain, against which an endless run's regret is exact."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rl.core import checks
from jaxopt_rl.mdp import long_run
from jaxopt_rl.mdp.dynamics import Factored, Sparse
from jaxopt_rl.mdp.limits import check_size

_COARSEST = 1e-3  # rounding of a gap that is still accepted, relative to the best actions' rewards
T = TypeVar("T")
UNSETTLED = (
    "Policy iteration did not converge on this MDP in {dtype}: it mixes so slowly that rounding "
    "hides the differences between its actions."
)


class Verdict(NamedTuple):
    best: long_run.Optimum
    reached: Array
    settled: Array  # whether the gains and the gaps can be trusted in the states that are reached
    one_gain: Array


@jax.jit
def verdict(
    dynamics: Sparse | Factored, rewards: Array, available: Array, initial: Array
) -> Verdict:
    best = long_run.optimum(dynamics, rewards, available)
    reached = long_run.reachable(long_run.moves_of(dynamics), available, initial > 0)

    shortfalls = best.gains.max(where=reached, initial=-jnp.inf) - best.gains
    slack = 8 * jnp.finfo(rewards.dtype).eps * best.sizes.max(where=reached, initial=0)
    # A penalty for an action that no good policy takes must not loosen the test.
    optimal = reached[:, None] & (best.gaps == 0)
    size = jnp.abs(rewards - long_run.offset(rewards, available)).max(where=optimal, initial=0)
    settled = best.converged & (best.rounding.max(where=reached, initial=0) <= _COARSEST * size)
    return Verdict(best, reached, settled, (shortfalls <= slack).all(where=reached))


def precisely(function: Callable[..., T], *arguments: Any) -> T:
    """In float64 unless an argument is traced: a gap is a small difference of large biases."""
    if checks.traced(arguments):
        return function(*arguments)
    dtype = jnp.result_type(float)
    with jax.ensure_compile_time_eval():
        with jax.enable_x64(True):
            found = jax.tree.map(np.asarray, function(*arguments))
        return jax.tree.map(
            lambda x: jnp.asarray(x.astype(dtype) if x.dtype == float else x), found
        )


def bias_gaps(
    dynamics: Sparse | Factored, rewards: Array, available: Array, initial: Array
) -> Array:
    """Each action's regret [S, A], or NaN if the MDP has no such thing: see `checked_span`."""
    if not dynamics.stationary or rewards.ndim > 2 or available.ndim > 2:
        raise ValueError(
            "A continuing MDP has no stages, but this one's transitions, rewards or available "
            "actions depend on the stage. Terminal rewards do too."
        )
    num_states, tables = len(rewards), (dynamics, rewards, available, initial)
    checks.integer("The number of states of a continuing MDP", num_states, 1, long_run.MAX_STATES)
    check_size("A continuing MDP", *rewards.shape, num_states)
    found = precisely(verdict, *tables)
    return jnp.where(found.settled & found.one_gain, found.best.gaps, jnp.nan).astype(rewards.dtype)


def checked_span(
    dynamics: Sparse | Factored,
    rewards: Array,
    available: Array,
    initial: Array,
    state_names: Sequence[str] | None,
) -> float:
    """Of the bias, over the states that can be reached. An MDP without a regret is refused."""
    # The verdict stays on the host, since a sweep asks for that of every MDP of a stack.
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        found = jax.tree.map(np.asarray, verdict(dynamics, rewards, available, initial))
    if not found.settled:
        raise ValueError(UNSETTLED.format(dtype="float64"))
    if not found.one_gain:
        gains = np.where(found.reached, found.best.gains, np.nan)
        names = state_names or range(len(gains))
        high, low = int(np.nanargmax(gains)), int(np.nanargmin(gains))
        raise ValueError(
            f"The optimal gain is {gains[high]:.7g} from state {names[high]} but {gains[low]:.7g} "
            f"from state {names[low]}, and both can be reached. Regret in a continuing MDP needs "
            "one gain: let every state lead on to the best ones, or give the MDP a horizon."
        )
    return float(np.ptp(np.asarray(found.best.bias)[np.asarray(found.reached)]))
