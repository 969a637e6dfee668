"""The least-squares model of a linear MDP, from statistics whose size never grows.

State features [S, D] get one regression for each action, as in the talk. State-action features
[S, A, D] get a single one, as in Jin et al. (2020). Either way G counts the regressions, and
tables have a leading axis H unless stages are pooled.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.core.sums import Sum
from jaxopt_rl.core.tables import add_at, at_stage, einsum, take
from jaxopt_rl.linear.ellipsoid import ANCHOR_PERIOD, Ellipsoid
from jaxopt_rl.mdp.interface import Trajectory
from jaxopt_rl.mdp.limits import check_size

Features = Float[Array, "S D"] | Float[Array, "S A D"]


def predict(features: Features, weights: Float[Array, "G D"]) -> Float[Array, "S A"]:
    if features.ndim == 2:
        return einsum("sd,ad->sa", features, weights)
    return einsum("sad,d->sa", features, weights[0])


def summarize(features: Features, occupancy: Float[Array, "S A"]) -> Float[Array, "G D"]:
    """The transpose of `predict`: the expected features of each regression."""
    if features.ndim == 2:
        return einsum("sd,sa->ad", features, occupancy)
    return einsum("sad,sa->d", features, occupancy)[None]


class Estimate(struct.PyTreeNode):
    """`P_hat = Phi transitions` and `r_hat = Phi rewards`. P_hat need not be stochastic."""

    transitions: Float[Array, "... G D S"]
    rewards: Float[Array, "... G D"]
    whitener: Float[Array, "... G D D"]  # W, with W'W = Sigma^-1
    log_det: Float[Array, "... G"]

    def at(self, stage: ArrayLike) -> Self:
        if self.log_det.ndim == 1:
            return self
        return jax.tree.map(lambda table: at_stage(table, stage, table.ndim - 1), self)

    def norms(self, features: Features) -> Float[Array, "S A"]:
        """The features' norms under the inverse Gram matrices of one stage."""
        if features.ndim == 2:
            white = einsum("aij,sj->isa", self.whitener, features)
        else:
            white = einsum("ij,saj->isa", self.whitener[0], features)
        return jnp.sqrt((white * white).sum(0))


class Regression(struct.PyTreeNode):
    """Ridge regressions of the next state and the reward on the features."""

    ellipsoid: Ellipsoid  # with leading axes [..., G]
    targets: Sum  # [..., G, D, S + 1]: features times (next state, reward), in its basis

    @classmethod
    def create(
        cls, features: Features, num_actions: int, stages: tuple[int, ...], ridge: ArrayLike
    ) -> Self:
        num_states, dim = len(features), features.shape[-1]
        groups = (*stages, num_actions if features.ndim == 2 else 1)
        check_size("A linear agent's statistics", *groups, dim, max(dim, num_states + 1))
        one = Ellipsoid.create(dim, ridge)
        ellipsoid = jax.tree.map(lambda x: jnp.broadcast_to(x, (*groups, *x.shape)), one)
        return cls(ellipsoid, Sum.zeros((*groups, dim, num_states + 1)))

    @property
    def _pooled(self) -> bool:
        return self.targets.total.ndim == 3

    def _each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function) if self._pooled else jax.vmap(jax.vmap(function))

    def add(self, features: Features, trajectory: Trajectory) -> Self:
        """Add an episode. `anchor` must follow."""
        *_, groups, dim, columns = self.targets.total.shape
        stages, states, actions = (index[:, None] for index in trajectory._rows)
        axis, group = jnp.arange(dim, dtype=jnp.int32)[None], actions % groups
        rows = take(features, *(states, actions)[: features.ndim - 1], axis)
        # A step is a row of zeros to every regression but its own.
        own = (group == jnp.arange(groups)[None])[..., None]
        masked = jnp.where(own, rows[:, None], 0)
        masked = masked.swapaxes(0, 1) if self._pooled else masked[:, :, None]
        stored = self._each(Ellipsoid._coordinates)(self.ellipsoid, masked)
        stored = stored.sum(0) if self._pooled else stored.sum((1, 2))

        terms = jnp.zeros_like(self.targets.total)
        terms = add_at(terms, stored, stages, group, axis, trajectory.states[1:, None])
        paid = stored * trajectory.rewards[:, None]
        terms = add_at(terms, paid, stages, group, axis, jnp.int32(columns - 1))
        return self.replace(
            ellipsoid=self._each(Ellipsoid.update)(self.ellipsoid, masked),
            targets=self.targets.add(terms),
        )

    def anchor(self, episode: Array, horizon: int, force: ArrayLike = False) -> Self:
        """Re-anchor if it is due after this episode."""
        period = max(ANCHOR_PERIOD // horizon, 1) if self._pooled else ANCHOR_PERIOD
        due = ((episode + 1) % period == 0) | force
        return lax.cond(due, Regression._reanchor, lambda x: x, self)

    def refit(self, features: Float[Array, "S D"], episodes: Trajectory, count: Array) -> Self:
        """Fill empty regressions with the first `count` episodes. A forced `anchor` must follow."""
        *groups, dim, columns = self.targets.total.shape
        length, horizon = episodes.actions.shape
        states, kept = episodes.states[:, :-1], (jnp.arange(length) < count)[:, None]
        group = (jnp.arange(horizon)[None], episodes.actions)[-len(groups) :]
        # Empty regressions share one basis, a multiple of the identity.
        stored = features * self.ellipsoid._basis.ravel()[0]
        rows = jnp.where(kept[..., None], stored[states], 0)

        visits = add_at(jnp.zeros((*groups, len(features))), kept, *group, states)
        gram = einsum("...s,si,sj->...ij", visits, stored, stored)
        terms = jnp.zeros((*groups, columns, dim)).at[*group, episodes.states[:, 1:]].add(rows)
        terms = terms.at[*group, -1].add(rows * episodes.rewards[..., None])
        return self.replace(
            ellipsoid=self._each(Ellipsoid._add_gram)(self.ellipsoid, gram),
            targets=self.targets.replace(total=terms.swapaxes(-1, -2)),
        )

    def _reanchor(self) -> Self:
        ellipsoid, change = self._each(Ellipsoid._reanchor)(self.ellipsoid)
        targets = jax.tree.map(lambda x: einsum("...ij,...jt->...it", change, x), self.targets)
        return self.replace(ellipsoid=ellipsoid, targets=targets)

    def estimate(self) -> Estimate:
        whitener = self.ellipsoid._whitener
        white = einsum("...ij,...jt->...it", self.ellipsoid._root, self.targets.total)
        weights = einsum("...ij,...it->...jt", whitener, white)
        return Estimate(weights[..., :-1], weights[..., -1], whitener, self.ellipsoid.log_det)
