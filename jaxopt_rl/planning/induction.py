"""The one planner. Agents differ only in the backup that they hand to it."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxopt_rl.core.tables import at_stage, choose, take
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.simulation import as_policy, valid_rows
from jaxopt_rl.planning.greedy import greedy

Backup = Callable[[Any, Array, Array], Any]


class Plan(struct.PyTreeNode):
    """What an agent does in one episode.

    Attributes:
        policy: actions [H, S], or their probabilities [H, S, A].
        q_values: for rewards in [0, 1], and -inf where an action is unavailable. Diagnostics and
            `rl.bonuses` read them.
        info: any pytree.
        converged: false if a search for the plan reached its limit of steps, which is a fault.
    """

    policy: Int[Array, "H S"] | Float[Array, "H S A"]
    q_values: Float[Array, "H S A"] | None = None
    info: Any = None
    converged: Bool[Array, ""] | None = None


def mask(spec: Spec, q_values: Float[Array, "H S A"]) -> Float[Array, "H S A"]:
    """With -inf for the unavailable actions."""
    return jnp.where(jnp.broadcast_to(spec.available, q_values.shape), q_values, -jnp.inf)


def steps_left(spec: Spec) -> Float[Array, "H S A"]:
    """H - h: the most that a Q-value can be."""
    shape = spec.horizon, spec.num_states, spec.num_actions
    return jnp.broadcast_to(jnp.arange(spec.horizon, 0, -1.0)[:, None, None], shape)


def values_of(plan: Plan, spec: Spec) -> Float[Array, "{spec.horizon}+1 S"]:
    """`V_h = max_a Q_h`, and `V_H = 0`."""
    assert plan.q_values is not None
    return jnp.pad(mask(spec, plan.q_values).max(-1), ((0, 1), (0, 0)))


def best_along(spec: Spec, q_values: Float[Array, "H S A"], stages: Array, states: Array) -> Array:
    """`max_a Q` over the available actions, at just these stages and states."""
    choices = stages[:, None], states[:, None], jnp.arange(spec.num_actions)[None]
    return jnp.where(take(spec.available, *choices), take(q_values, *choices), -jnp.inf).max(-1)


def under_policy(table: Float[Array, "... A"], policy: Array) -> Array:
    """The mean of a table over the actions of a policy, given as actions or probabilities."""
    return choose(table, policy) if policy.ndim < table.ndim else _mixed(table, policy)


@jax.custom_jvp
def _mixed(table: Array, chances: Array) -> Array:
    return jnp.where(chances > 0, chances * table, 0).sum(-1)


@_mixed.defjvp
def _mixed_slope(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    """A chance of 0 has its entry as its slope too, unless that marks an unavailable action."""
    (table, chances), (more_table, more_chances) = primals, tangents
    slopes = jnp.where((chances > 0) | jnp.isfinite(table), table, 0)
    more = jnp.where(chances > 0, chances * more_table, 0) + slopes * more_chances
    return _mixed(table, chances), more.sum(-1)


def policy_values(q_values: Array, policy: Array, available: Array) -> Array:
    """`under_policy`, but NaN where the policy is no distribution over the available actions."""
    available = jnp.broadcast_to(available, q_values.shape)
    values = under_policy(jnp.where(available, q_values, 0), policy)  # -inf has no gradient
    return jnp.where(valid_rows(policy, available), values, jnp.nan)


def greedy_plan(key: Array | None, spec: Spec, q_values: Float[Array, "H S A"]) -> Plan:
    """The plan of an agent that stores its Q-values."""
    q_values = mask(spec, q_values)
    return Plan(jax.vmap(greedy(key, (spec.num_states, spec.num_actions)))(q_values), q_values)


def check_backup(table: Array, shape: tuple[int, ...], wanted: str = "Q [S, A]") -> None:
    message = f"backup must return {wanted}."
    chex.assert_shape(
        table,
        shape,
        custom_message=message,
        include_default_message=True,
        exception_type=ValueError,
    )


def backward_induction(
    key: Array | None, spec: Spec, backup: Backup, arrays: Any, *, policy: Array | None = None
) -> Plan:
    """Plan by `Q_h = backup(arrays, V_{h+1}, h)` and `V_h = max_a Q_h`, from `V_H = 0`.

    Unavailable actions are never chosen. Values within 4 units in the last place of the best are
    tied. A state whose Q-values hold a NaN gets the action -1, which is no valid policy.

    Args:
        key: breaks ties at random. None breaks them towards the first action.
        spec: the agent's.
        backup: a function of `(arrays, next_values, stage)` that returns Q [S, A]. If it returns
            a pair, the second parts are stacked over the stages as the plan's `info`.
        arrays: any pytree, such as the agent's counts.
        policy: actions [H, S] or probabilities [H, S, A] to evaluate. `V_h` is then the mean of
            `Q_h` under them, in place of the maximum.

    Returns:
        An `rl.Plan` with the Q-values, and the greedy policy or the given one.

    Example:
        >>> spec = rl.Spec.create(num_states=1, num_actions=2, horizon=3, num_episodes=1)
        >>> def backup(rewards, next_values, stage):
        ...     return rewards + next_values[:, None]
        >>> print(rl.backward_induction(None, spec, backup, jnp.array([[0.0, 1.0]])).q_values[0])
        [[2. 3.]]
    """
    if spec.continuing:
        raise ValueError(
            "This needs backward induction over a horizon, and a continuing MDP has none. An agent "
            "plans there with rl.relative_value_iteration."
        )
    given = None if policy is None else as_policy(spec, policy)
    shape = spec.num_states, spec.num_actions
    best_actions = greedy(key, shape)

    def stage(next_values: Array, index: Array) -> tuple[Array, Plan]:
        found = backup(arrays, next_values, index)
        q_values, info = found if isinstance(found, tuple) else (found, None)
        check_backup(q_values, shape)
        available = at_stage(spec.available, index, 2)
        q_values = jnp.where(available, q_values, -jnp.inf)
        if given is None:
            return q_values.max(-1), Plan(best_actions(q_values), q_values, info)
        played = at_stage(given, index, given.ndim - 1)
        return policy_values(q_values, played, available), Plan(played, q_values, info)

    stages = jnp.arange(spec.horizon, dtype=jnp.int32)
    return lax.scan(stage, jnp.zeros(spec.num_states), stages, reverse=True)[1]
