"""Backward induction that stays accurate over a long horizon, for backups that ignore a shift."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_rl.core.sums import LONG, Sum
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.planning.greedy import greedy
from jaxopt_rl.planning.induction import Plan, backward_induction, policy_values

# From next values [S] and the stage to `Q(s, a) - values(s)`, which a shift of the values leaves.
Change = Callable[[Array, Array], Array]
# From one stage's Q-values and the stage to the plan's `info`.
Summary = Callable[[Array, Array], Any]


def induction_by_changes(
    key: Array | None,
    spec: Spec,
    change: Change,
    policy: Array | None = None,
    summary: Summary = lambda *_: None,
) -> Plan:
    """As `backward_induction`. A long horizon's values are compensated sums of their changes."""
    if spec.horizon <= LONG:

        def backup(_: None, next_values: Array, stage: Array) -> tuple[Array, Any]:
            q_values = next_values[:, None] + change(next_values, stage)
            return q_values, summary(q_values, stage)

        return backward_induction(key, spec, backup, None, policy=policy)

    best_actions = greedy(key, (spec.num_states, spec.num_actions))

    def stage(ahead: Sum, index: Array) -> tuple[Sum, Plan]:
        relative = (ahead.total - ahead.total[spec.initial.argmax()]) - ahead.excess
        available = at_stage(spec.available, index, 2)
        changes = jnp.where(available, change(relative, index), -jnp.inf)
        q_values = ahead.total[:, None] + (changes - ahead.excess[:, None])
        info = summary(q_values, index)
        if policy is None:
            return ahead.add(changes.max(-1)), Plan(best_actions(changes), q_values, info)
        played = at_stage(policy, index, policy.ndim - 1)
        return ahead.add(policy_values(changes, played, available)), Plan(played, q_values, info)

    stages = jnp.arange(spec.horizon, dtype=jnp.int32)
    return lax.scan(stage, Sum.zeros((spec.num_states,)), stages, reverse=True)[1]
