"""A new confidence set, from two methods on one row: a band around the distribution function."""

import jax
import jax.numpy as jnp
from jax import Array

import jaxopt_rl as rl


class Kolmogorov(rl.confidence.ConfidenceSet):
    """`|q(x' <= x) - p(x' <= x)| <= radius` for every x, which suits states that lie on a line."""

    scale_power = 1  # the bonus is linear in the radius

    def width(self, visits: Array, num_states: int, log_term: Array) -> Array:
        # The Dvoretzky-Kiefer-Wolfowitz inequality, which has no term in S.
        return jnp.sqrt((log_term + jnp.log(2)) / (2 * visits))

    def conjugate(self, values: Array, center: Array, radius: Array) -> Array:
        # By parts: each point of the distribution function moves as far as it may. That is exact
        # for monotone values, and an upper bound for others.
        below, rises = jnp.cumsum(center)[:-1], jnp.diff(values)
        moved = jnp.minimum(radius, jnp.where(rises > 0, below, 1 - below))
        return jnp.minimum((moved * jnp.abs(rises)).sum(), ((values.max() - values) * center).sum())


if __name__ == "__main__":
    mdp = rl.envs.river_swim()
    for confidence in Kolmogorov(), rl.confidence.L1():
        result = rl.run(jax.random.key(0), rl.agents.optimistic(confidence), mdp, num_episodes=2000)
        print(f"{confidence}: regret {result.regret[-1]:.1f}")
