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

from jaxopt_rl.core import threefry
from jaxopt_rl.core.sums import LONG, Sum, in_blocks
from jaxopt_rl.core.tables import add_at, at_stage, einsum, take
from jaxopt_rl.linear.ellipsoid import ANCHOR_PERIOD, Ellipsoid, length
from jaxopt_rl.mdp.interface import Spec, Trajectory, stage_axis
from jaxopt_rl.mdp.limits import check_size

Features = Float[Array, "S D"] | Float[Array, "S A D"]


def features_of(spec: Spec) -> Features:
    """The features that a linear agent regresses on.

    Args:
        spec: the agent's.

    Returns:
        The MDP's features [S, D] or [S, A, D], or one-hot state features if it has none.
    """
    if spec.features is not None:
        return spec.features
    check_size("Without features this MDP gets one-hot ones, which", *[spec.num_states] * 2)
    return jnp.eye(spec.num_states)


def predict(features: Features, weights: Float[Array, "G D"]) -> Float[Array, "S A"]:
    """`phi.theta` for every state and action.

    Args:
        features: from `features_of`.
        weights: theta, for each of the G regressions.

    Returns:
        An array [S, A].
    """
    if features.ndim == 2:
        return einsum("sd,ad->sa", features, weights)
    return einsum("sad,d->sa", features, weights[0])


def summarize(features: Features, occupancy: Float[Array, "S A"]) -> Float[Array, "G D"]:
    """The transpose of `predict`: the expected features of each regression."""
    if features.ndim == 2:
        return einsum("sd,sa->ad", features, occupancy)
    return einsum("sad,sa->d", features, occupancy)[None]


class Estimate(struct.PyTreeNode):
    """The least-squares model, from `Regression.estimate`. Its methods need one stage's: see `at`.

    Attributes:
        transitions: `P_hat = Phi transitions`, which need not be stochastic.
        rewards: `r_hat = Phi rewards`.
        whitener: W, with `W'W = Sigma^-1`.
        log_det: `ln det Sigma`.
    """

    transitions: Float[Array, "... G D S"]
    rewards: Float[Array, "... G D"]
    whitener: Float[Array, "... G D D"]
    log_det: Float[Array, "... G"]

    def at(self, stage: ArrayLike) -> Self:
        """The estimate that applies at one stage."""
        if self.log_det.ndim == 1:
            return self
        return jax.tree.map(lambda table: at_stage(table, stage, table.ndim - 1), self)

    def weights(self, values: Float[Array, " S"], *, rewards: bool = True) -> Float[Array, "G D"]:
        """`theta_hat(values)`: the ridge regression of `r + values(next state)` on the features.

        Args:
            values: one for each state.
            rewards: False leaves r out.

        Returns:
            Weights [G, D], for `predict`.
        """
        weights = einsum("gdt,t->gd", self.transitions, values)
        return weights + self.rewards if rewards else weights

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Float[Array, "... G D"]:
        """Independent draws from each regression's `N(0, Sigma^-1)`, as `[*shape, G, D]`."""
        noise = threefry.normal(key, (*shape, *self.rewards.shape))
        return einsum("...gi,gij->...gj", noise, self.whitener)

    def norms(self, features: Features) -> Float[Array, "S A"]:
        """`||phi||_{Sigma^-1}` for every state and action."""
        if features.ndim == 2:
            white = einsum("aij,sj->isa", self.whitener, features)
        else:
            white = einsum("ij,saj->isa", self.whitener[0], features)
        return length(white, 0)


class Regression(struct.PyTreeNode):
    """Ridge regressions of the next state and the reward on the features: a linear agent's state.

    State features [S, D] get one regression for each action. State-action features [S, A, D] get a
    single one. G counts them, and tables have a leading axis H unless stages are pooled.

    Attributes:
        ellipsoid: each regression's `Sigma`, with leading axes [..., G].
        targets: [..., G, D, S + 1]: the sum of the features times (one-hot next state, reward), in
            the ellipsoid's coordinates.

    Example:
        >>> spec = rl.Spec.create(num_states=2, num_actions=1, horizon=3, num_episodes=10)
        >>> path = rl.Trajectory.from_steps(spec, [0, 0, 0, 1], [0, 0, 0], [1.0, 1.0, 1.0])
        >>> estimate = rl.linear.Regression.create(spec).update(spec, 0, path).estimate().at(0)
        >>> weights = estimate.weights(jnp.array([0.0, 5.0]))  # (3 + 5)/(3 + ridge) in state 0
        >>> print(rl.linear.predict(rl.linear.features_of(spec), weights).round(3).ravel())
        [2. 0.]
    """

    ellipsoid: Ellipsoid
    targets: Sum

    @classmethod
    def create(cls, spec: Spec, ridge: ArrayLike = 1.0, pooled: bool | None = None) -> Self:
        """Regressions without data.

        Args:
            spec: the agent's.
            ridge: the regularizer, above 0.
            pooled: share them among stages. By default, if the MDP is stationary.

        Returns:
            Statistics whose size never grows.
        """
        features = features_of(spec)
        num_states, dim = len(features), features.shape[-1]
        groups = (*stage_axis(spec, pooled), spec.num_actions if features.ndim == 2 else 1)
        check_size("A linear agent's statistics", *groups, dim, max(dim, num_states + 1))
        one = Ellipsoid.create(dim, ridge)
        ellipsoid = jax.tree.map(lambda x: jnp.broadcast_to(x, (*groups, *x.shape)), one)
        return cls(ellipsoid, Sum.zeros((*groups, dim, num_states + 1)))

    @property
    def _pooled(self) -> bool:
        return self.targets.total.ndim == 3

    def _each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function) if self._pooled else jax.vmap(jax.vmap(function))

    def update(self, spec: Spec, episode: Array, trajectory: Trajectory) -> Self:
        """Add an episode, and re-anchor the ellipsoids when that is due.

        Args:
            spec: the agent's.
            episode: its number, which sets the schedule of anchors.
            trajectory: with rewards mapped to [0, 1].

        Returns:
            The regressions after it.
        """
        return self.add(features_of(spec), trajectory).anchor(episode, spec.horizon)

    def add(self, features: Features, trajectory: Trajectory) -> Self:
        """Add an episode. `anchor` must follow."""
        steps = *trajectory.rows, trajectory.states[1:], trajectory.rewards
        if not self._pooled or len(trajectory.actions) <= LONG:
            return self._add_steps(features, steps)
        return in_blocks(lambda x, block: x._add_steps(features, block).reanchor(), self, steps)  # noqa: SLF001

    def _add_steps(self, features: Features, steps: tuple[Array, ...]) -> Self:
        *_, groups, dim, columns = self.targets.total.shape
        stages, states, actions, next_states, rewards = (x[:, None] for x in steps)
        axis, group = jnp.arange(dim, dtype=jnp.int32)[None], actions % groups
        rows = take(features, *(states, actions)[: features.ndim - 1], axis)
        # Each regression sees the steps of other groups as rows of zeros.
        in_group = (group == jnp.arange(groups)[None])[..., None]
        masked = jnp.where(in_group, rows[:, None], 0)
        masked = masked.swapaxes(0, 1) if self._pooled else masked[:, :, None]
        stored = self._each(Ellipsoid.coordinates)(self.ellipsoid, masked)
        stored = stored.sum(0) if self._pooled else stored.sum((1, 2))

        terms = jnp.zeros_like(self.targets.total)
        terms = add_at(terms, stored, stages, group, axis, next_states)
        paid = stored * rewards
        terms = add_at(terms, paid, stages, group, axis, jnp.int32(columns - 1))
        return self.replace(
            ellipsoid=self._each(Ellipsoid.update)(self.ellipsoid, masked),
            targets=self.targets.add(terms),
        )

    def anchor(self, episode: Array, horizon: int, force: ArrayLike = False) -> Self:
        """Re-anchor if it is due after this episode."""
        period = max(ANCHOR_PERIOD // horizon, 1) if self._pooled else ANCHOR_PERIOD
        due = ((episode + 1) % period == 0) | force
        return lax.cond(due, Regression.reanchor, lambda x: x, self)

    def refit(self, features: Float[Array, "S D"], episodes: Trajectory, count: Array) -> Self:
        """Fill empty regressions with the first `count` episodes. A forced `anchor` must follow."""
        *groups, dim, columns = self.targets.total.shape
        memory, horizon = episodes.actions.shape
        states, kept = episodes.states[:, :-1], (jnp.arange(memory) < count)[:, None]
        group = (jnp.arange(horizon)[None], episodes.actions)[-len(groups) :]
        # Empty regressions share one basis, their whitener, which is a multiple of the identity.
        stored = features * self.ellipsoid.whitener.ravel()[0]
        rows = jnp.where(kept[..., None], stored[states], 0)

        visits = add_at(jnp.zeros((*groups, len(features))), kept, *group, states)
        gram = einsum("...s,si,sj->...ij", visits, stored, stored)
        terms = jnp.zeros((*groups, columns, dim)).at[*group, episodes.states[:, 1:]].add(rows)
        terms = terms.at[*group, -1].add(rows * episodes.rewards[..., None])
        return self.replace(
            ellipsoid=self._each(Ellipsoid.add_gram)(self.ellipsoid, gram),
            targets=self.targets.replace(total=terms.swapaxes(-1, -2)),
        )

    def reanchor(self) -> Self:
        """Rebuild the inverses from the compensated sums."""
        ellipsoid, change = self._each(Ellipsoid.rebase)(self.ellipsoid)
        targets = jax.tree.map(lambda x: einsum("...ij,...jt->...it", change, x), self.targets)
        return self.replace(ellipsoid=ellipsoid, targets=targets)

    def estimate(self) -> Estimate:
        """Solve the regressions. Do so once for a plan, not at each stage."""
        ellipsoid = self.ellipsoid
        weights = ellipsoid.regress(self.targets.total)
        return Estimate(weights[..., :-1], weights[..., -1], ellipsoid.whitener, ellipsoid.log_det)
