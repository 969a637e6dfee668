"""The posteriors that `psrl` and `opsrl` draw from."""

from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.core import threefry
from jaxopt_rl.core.gamma import coin_posterior, log_gamma
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.interface import Spec, Trajectory

T = TypeVar("T")
PRIORS = None, "beta", "normal_gamma"


class Posterior(struct.PyTreeNode):
    """The state of `psrl` and `opsrl`."""

    counts: Counts  # under the Beta prior, its rewards are coin flips
    squares: Sum | None  # [..., S, A]: of the rewards, under the normal-gamma prior

    @classmethod
    def create(cls, spec: Spec, pooled: bool | None, prior: str | None) -> Self:
        counts = Counts.create(spec, pooled)
        # Coin flips clip each reward to [0, 1], which would bias the mean of noisy ones.
        flips_coins = not spec.noisy_rewards if prior is None else prior == "beta"
        return cls(counts, None if flips_coins else Sum.zeros(counts.visits.shape))

    def at(self, stage: ArrayLike) -> Self:
        squares = jax.tree.map(lambda table: at_stage(table, stage, 2), self.squares)
        return self.replace(counts=self.counts.at(stage), squares=squares)

    def drawn(self, key: Array, draw: Callable[[Array, Self], T]) -> Callable[[Array], T]:
        """From a stage to its draw. Pooled stages share one; others draw when they are reached."""
        if self.counts.visits.ndim == 3:
            return lambda stage: draw(threefry.subkey(key, stage), self.at(stage))
        shared = draw(key, self)
        return lambda stage: shared

    def update(self, key: Array, trajectory: Trajectory) -> Self:
        if self.squares is None:
            return self.replace(counts=self.counts.update(_flip_coins(key, trajectory)))
        squares = self.squares.add_at(trajectory.rewards**2, *trajectory.rows)
        return self.replace(counts=self.counts.update(trajectory), squares=squares)

    def draw_rewards(self, key: Array, samples: tuple[int, ...] = ()) -> Array:
        """Mean rewards [..., S, A, *samples]."""

        def repeated(table: Array) -> Array:
            return jnp.broadcast_to(table[..., *[None] * len(samples)], (*table.shape, *samples))

        visits, total = repeated(self.counts.visits), repeated(self.counts.total_rewards)
        if self.squares is None:
            return coin_posterior(key, total, jnp.maximum(visits - total, 0))
        # The prior acts as one observation of mean 1 and variance 1.
        count = visits + 1.0
        mean = (total + 1) / count
        scatter = 1 + jnp.maximum(repeated(self.squares.total) + 1 - count * mean**2, 0)
        precision = jnp.exp(log_gamma(key, count / 2)) * 2 / scatter
        noise = threefry.normal(threefry.subkey(key, 0), mean.shape)
        return mean + noise / jnp.sqrt(count * precision)


def _flip_coins(key: Array, trajectory: Trajectory) -> Trajectory:
    """A reward r becomes 1 with probability r and else 0, which a Beta prior can take."""
    wins = threefry.uniform(key, trajectory.rewards.shape) < trajectory.rewards
    return trajectory.replace(rewards=jnp.where(jnp.isnan(trajectory.rewards), jnp.nan, wins))
