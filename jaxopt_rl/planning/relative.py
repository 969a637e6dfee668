"""The planner of continuing MDPs: the same backups, repeated until their values rise evenly."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.long_run import DAMPING
from jaxopt_rl.planning.greedy import greedy
from jaxopt_rl.planning.induction import Backup, Plan, backward_induction, check_backup

_PATIENCE = 1000  # sweeps, beyond 1/tolerance, after which the model is taken to have several gains
_DISCOUNTED = 40  # further sweeps, in units of 1/tolerance. They shrink any error by e^-36


class _Iterate(NamedTuple):
    values: Array
    q_values: Array
    gain: Array
    sweeps: Array
    settled: Array


def relative_value_iteration(
    key: Array | None, spec: Spec, backup: Backup, arrays: Any, *, tolerance: ArrayLike
) -> Plan:
    """Plan for the average reward: with an optimistic backup, extended value iteration.

    It repeats `V += 0.9 (max_a backup(arrays, V, 0) - V)`, keeping the least value at 0, until the
    changes differ by at most `tolerance`, or by rounding. The greedy policy's gain in the backup's
    model is then that close to the best.

    That is slow if the model mixes slowly, and endless if its gain differs among states. So after
    `1000 + 1/tolerance` sweeps it goes on with the discount `1 - tolerance`, which may cost
    `tolerance` times the bias's span. The plan's `info` is then NaN. If even that does not
    converge, its `converged` is false and its actions are -1.

    Args:
        key: breaks ties at random. None breaks them towards the first action.
        spec: the agent's.
        backup: a function of `(arrays, values, stage)` that returns Q [S, A]. The stage is 0.
        arrays: any pytree, such as the agent's counts.
        tolerance: UCRL2 takes `1/sqrt(t)` at step t.

    Returns:
        An `rl.Plan` with actions [1, S] and Q-values [1, S, A]. Its `info` is the planned gain.

    Example:
        >>> spec = rl.Spec.create(2, 1, horizon=1, num_episodes=1, continuing=True)
        >>> def swap(rewards, values, stage):
        ...     return rewards + values[::-1, None]
        >>> plan = rl.relative_value_iteration(None, spec, swap, jnp.eye(2, 1), tolerance=1e-4)
        >>> print(f"{plan.info:.3f}")
        0.500
    """
    if not spec.continuing:
        raise ValueError("This MDP has a horizon, so plan in it with rl.backward_induction.")
    tolerance = jnp.asarray(checks.number("tolerance", tolerance, 0, strict=True), float)
    shape, available = (spec.num_states, spec.num_actions), at_stage(spec.available, 0, 2)
    leak = jnp.clip(tolerance, 1e-6, 0.5)
    undiscounted = _PATIENCE + 1 / leak  # sweeps

    def sweep(last: _Iterate) -> _Iterate:
        values, sweeps = last.values, last.sweeps
        discounted = jnp.where(sweeps > undiscounted, 1 - leak, 1) * values
        q_values = backup(arrays, discounted, jnp.int32(0))
        check_backup(q_values, shape)
        q_values = jnp.where(available, q_values, -jnp.inf)
        changes = q_values.max(-1) - values
        rounding = 8 * jnp.finfo(values.dtype).eps * (1 + values.max())
        # A NaN ends the iteration too, and shows in the policy.
        settled = ~(changes.max() - changes.min() > jnp.maximum(tolerance, rounding))
        values += DAMPING * changes
        return _Iterate(values - values.min(), q_values, changes.max(), sweeps + 1, settled)

    def unfinished(last: _Iterate) -> Array:
        return ~last.settled & (last.sweeps < undiscounted + _DISCOUNTED / leak)

    values, gain = jnp.zeros(shape[0]), jnp.zeros(())
    first = _Iterate(values, jnp.zeros(shape), gain, jnp.int32(0), jnp.array(False))
    _, q_values, gain, sweeps, settled = lax.while_loop(unfinished, sweep, first)
    policy = jnp.where(settled & jnp.isfinite(gain), greedy(key, shape)(q_values), -1)
    gain = jnp.where(sweeps - 1 > undiscounted, jnp.nan, gain)
    return Plan(policy[None], q_values[None], gain, settled)


def plan_by(key: Array | None, spec: Spec, backup: Backup, arrays: Any, episode: ArrayLike) -> Plan:
    """By the planner of the spec's setting."""
    if spec.continuing:
        tolerance = lax.rsqrt(jnp.maximum(episode, 1).astype(float))
        return relative_value_iteration(key, spec, backup, arrays, tolerance=tolerance)
    return backward_induction(key, spec, backup, arrays)
