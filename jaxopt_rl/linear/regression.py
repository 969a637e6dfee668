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
from jaxopt_rl.linear.ellipsoid import Ellipsoid, absorbed, anchor_due, length, row_weights
from jaxopt_rl.mdp.interface import Spec, Trajectory, checked_trajectory, stage_axis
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


def norms(features: Features, whitener: Float[Array, "G Z D"]) -> Float[Array, "S A"]:
    """`||whitener phi||` for every state and action."""
    if features.ndim == 2:
        return length(einsum("aij,sj->isa", whitener, features), 0)
    return length(einsum("ij,saj->isa", whitener[0], features), 0)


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
    whitener: Float[Array, "... G Z D"]
    log_det: Float[Array, "... G"]
    # What those are worked out from. Under `jit`, only the parts that a plan reads are computed.
    ellipsoid: Ellipsoid
    targets: Float[Array, "... G Y T"]
    solves_late: bool = struct.field(pytree_node=False)  # for each stage's own values

    def at(self, stage: ArrayLike) -> Self:
        """The estimate that applies at one stage."""
        if self.log_det.ndim == 1:
            return self
        return jax.tree.map(lambda table: at_stage(table, stage, table.ndim - 1), self)

    def spanned(self) -> Self:
        """For the MDP's own features only. If they are fewer than D, the whitener is smaller."""
        return self.replace(whitener=self.ellipsoid.spanned_whitener)

    def weights(self, values: Float[Array, " S"], *, rewards: bool = True) -> Float[Array, "G D"]:
        """`theta_hat(values)`: the ridge regression of `r + values(next state)` on the features.

        Args:
            values: one for each state.
            rewards: False leaves r out.

        Returns:
            Weights [G, D], for `predict`.
        """
        if not self.solves_late:
            weights = einsum("gdt,t->gd", self.transitions, values)
            return weights + rewards * self.rewards  # a NaN among the rewards marks a wrong step
        sums = einsum("gdt,t->gd", self.targets[..., :-1], values) + rewards * self.targets[..., -1]
        return self.ellipsoid.regress(sums[..., None], self.whitener)[..., 0]

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Float[Array, "... G D"]:
        """Independent draws from each regression's `N(0, Sigma^-1)`, as `[*shape, G, D]`."""
        noise = threefry.normal(key, (*shape, *self.whitener.shape[:-1]))
        return einsum("...gi,gij->...gj", noise, self.whitener)

    def norms(self, features: Features) -> Float[Array, "S A"]:
        """`||phi||_{Sigma^-1}` for every state and action."""
        return norms(features, self.whitener)


class Regression(struct.PyTreeNode):
    """Ridge regressions of the next state and the reward on the features: a linear agent's state.

    State features [S, D] get one regression for each action. State-action features [S, A, D] get a
    single one. G counts them, and tables have a leading axis H unless stages are pooled.

    Attributes:
        ellipsoid: each regression's `Sigma`, with leading axes [..., G].
        targets: the sum of the features times (one-hot next state, reward), in the ellipsoid's
            coordinates.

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
        rows = features.reshape(-1, dim)
        ellipsoid = Ellipsoid.spanning(rows, ridge).stacked(*groups)
        return cls(ellipsoid, Sum.zeros((*groups, min(rows.shape), num_states + 1)))

    @classmethod
    def of_one_target(cls, dim: int, ridge: ArrayLike) -> Self:
        """A single regression on rows of any kind. Its estimate's only weights are `rewards`."""
        return cls(Ellipsoid.create(dim, ridge).stacked(1), Sum.zeros((1, dim, 1)))

    def add_targets(self, rows: Float[Array, "N D"], targets: Float[Array, " N"]) -> Self:
        """To a regression `of_one_target`. `anchor` must follow."""
        ellipsoid, stored = absorbed(self.ellipsoid, jnp.zeros(len(rows), jnp.int32), rows)
        sums = einsum("nd,n->d", stored, targets)[None, :, None]
        return self.replace(ellipsoid=ellipsoid, targets=self.targets.add(sums))

    @property
    def _pooled(self) -> bool:
        return self.targets.total.ndim == 3

    def _each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function) if self._pooled else jax.vmap(jax.vmap(function))

    def update(
        self, spec: Spec, episode: Array, trajectory: Trajectory, weights: ArrayLike | None = None
    ) -> Self:
        """Add an episode, and re-anchor the ellipsoids when that is due.

        Args:
            spec: the agent's.
            episode: its number, which sets the schedule of anchors.
            trajectory: with rewards mapped to [0, 1].
            weights: one of at least 0 for each step. A step of weight w adds `w phi phi'` to Sigma
                and `w phi y` to the targets. By default 1.

        Returns:
            The regressions after it.
        """
        trajectory = checked_trajectory(spec, trajectory)
        return self.add(features_of(spec), trajectory, weights).anchor(episode, spec.horizon)

    def add(
        self, features: Features, trajectory: Trajectory, weights: ArrayLike | None = None
    ) -> Self:
        """Add an episode. `anchor` must follow."""
        count = len(trajectory.actions)
        roots = None if weights is None else jnp.sqrt(row_weights(weights, count))
        steps = *trajectory.rows, trajectory.states[1:], trajectory.rewards, roots
        if not self._pooled or count <= LONG:
            return self.add_steps(features, steps)
        return in_blocks(lambda x, block: x.add_steps(features, block).reanchor(), self, steps)

    def add_steps(self, features: Features, steps: tuple[Any, ...]) -> Self:
        """The last column holds the roots of the steps' weights, or is None."""
        *_, groups, dim, columns = self.targets.total.shape
        stages, states, actions, next_states, rewards, roots = steps
        axis, group = jnp.arange(features.shape[-1], dtype=jnp.int32), actions % groups
        pairs = states[:, None], actions[:, None]
        rows = take(features, *pairs[: features.ndim - 1], axis[None])
        rows = rows if roots is None else rows * roots[:, None]
        ellipsoid, stored = absorbed(self.ellipsoid, group, rows)

        # A step adds to the column of its next state, and to that of the rewards.
        targets = jnp.stack([jnp.ones_like(rewards), rewards], -1)
        targets = targets if roots is None else targets * roots[:, None]
        column = jnp.stack([next_states, jnp.full_like(next_states, columns - 1)], -1)
        entries = (
            stages[:, None, None],
            group[:, None, None],
            axis[None, None, :dim],
            column[..., None],
        )
        terms, *indices = jnp.broadcast_arrays(stored[:, None] * targets[..., None], *entries)
        return self.replace(ellipsoid=ellipsoid, targets=self.targets.add_at(terms, *indices))

    def anchor(self, episode: Array, horizon: int, force: ArrayLike = False) -> Self:
        """Re-anchor if it is due after this episode."""
        due = anchor_due(episode, horizon if self._pooled else 1, self.targets.total.shape[-2])
        return lax.cond(due | force, Regression.reanchor, lambda x: x, self)

    def refit(self, features: Float[Array, "S D"], episodes: Trajectory, count: Array) -> Self:
        """Fill empty regressions with the first `count` episodes. A forced `anchor` must follow."""
        *groups, dim, columns = self.targets.total.shape
        memory, horizon = episodes.actions.shape
        states, kept = episodes.states[:, :-1], (jnp.arange(memory) < count)[:, None]
        group = (jnp.arange(horizon)[None], episodes.actions)[-len(groups) :]
        first = jax.tree.map(lambda x: x[(0,) * len(groups)], self.ellipsoid)
        stored = first.coordinates(features)  # empty regressions all have the same basis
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
        weights = ellipsoid.regress(self.targets.total, ellipsoid.spanned_whitener)
        *_, dim, columns = weights.shape
        return Estimate(
            transitions=weights[..., :-1],
            rewards=weights[..., -1],
            whitener=ellipsoid.whitener,
            log_det=ellipsoid.log_det,
            ellipsoid=ellipsoid,
            targets=self.targets.total,
            solves_late=not self._pooled or columns > 4 * dim,
        )
