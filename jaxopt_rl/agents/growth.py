"""Rules for when an agent's data have grown enough to end an epoch.

Each has `after`, which takes in an episode and tells whether the epoch is over, and `renewed`,
which begins the next epoch. Only `renewed` may read a whole table.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.core.tables import add_at, take
from jaxopt_rl.linear.ellipsoid import Ellipsoid
from jaxopt_rl.mdp.interface import Spec, Trajectory


class Visits(struct.PyTreeNode):
    """A row with n visits may have `max(1, ceil(growth n))` (Jaksch, Ortner & Auer 2010)."""

    limits: Int[Array, "... S A"]
    remaining: Int[Array, "... S A"]  # the limits less the visits

    def after(self, learned: Any, trajectory: Trajectory) -> tuple[Self, Array]:
        remaining = add_at(self.remaining, -1, *trajectory.rows)
        return self.replace(remaining=remaining), take(remaining, *trajectory.rows).min() <= 0

    def renewed(self, learned: Any, growth: ArrayLike) -> Self:
        visits = self.limits - self.remaining  # right even where a limit has overflowed
        allowed = jnp.ceil(growth * visits.astype(float)) - visits.astype(float)
        remaining = jnp.clip(allowed, 1, 2**30).astype(jnp.int32)
        return self.replace(limits=visits + remaining, remaining=remaining)


class Determinants(struct.PyTreeNode):
    """No Gram matrix's determinant may grow by more than `growth` (Abbasi-Yadkori et al. 2011)."""

    planned: Float[Array, " N"]  # each ln det, when the plan was made
    allowed: Float[Array, ""]  # ln growth

    def after(self, learned: Any, trajectory: Any) -> tuple[Self, Array]:
        # A determinant falls only when features are learned anew, which outdates the plan too.
        return self, ~(jnp.abs(_log_dets(learned) - self.planned).max() < self.allowed)

    def renewed(self, learned: Any, growth: ArrayLike) -> Self:
        return self.replace(planned=_log_dets(learned), allowed=jnp.log(jnp.asarray(growth, float)))


class Length(struct.PyTreeNode):
    """An epoch may be one step longer than the last (TSDE; Ouyang et al. 2017).

    By counts alone, one bad draw of a model could play for half of an endless run.
    """

    steps: Int[Array, ""]
    last: Int[Array, ""]

    def after(self, learned: Any, trajectory: Trajectory) -> tuple[Self, Array]:
        return self.replace(steps=self.steps + 1), self.steps >= self.last

    def renewed(self, learned: Any, growth: ArrayLike) -> Self:
        return self.replace(steps=jnp.zeros_like(self.steps), last=self.steps)


Rule = Visits | Determinants | Length


def rules_for(agent: Agent, learned: Any, spec: Spec) -> list[Rule]:
    """Those that fit what the agent's state holds. `renewed` must come first."""
    rules: list[Rule] = []
    counts, zero = _parts(learned, Counts), jnp.zeros((), jnp.int32)
    if _parts(learned, Ellipsoid):
        rules.append(Determinants(_log_dets(learned), jnp.zeros(())))
    if counts or not rules:
        # Where nothing tells, rows for each stage are safe: no pooled row grows faster.
        pooled = all(x.sparse().ndim == 3 for x in counts) if counts else agent.pools_stages(spec)
        stages = () if pooled else (spec.horizon,)
        none = jnp.zeros((*stages, spec.num_states, spec.num_actions), jnp.int32)
        rules.append(Visits(none, none))
    if spec.continuing and agent.samples_a_model:
        rules.append(Length(zero, zero))
    return rules


def _parts(state: Any, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _log_dets(learned: Any) -> Float[Array, " N"]:
    return jnp.concatenate([x.log_det.ravel() for x in _parts(learned, Ellipsoid)])
