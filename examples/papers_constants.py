"""UCRL2, UCRL2B and KL-UCRL with their papers' constants: your own sets, and continuing agent.

The constants are those that statisticalrl-learners uses. Unlike the built-in widths, some grow with
the step t, so the agent asks its set for them whenever it plans.
"""

import jax.numpy as jnp
from flax import struct
from jax import Array

import jaxopt_rl as rl

DELTA = 0.05
Pair, State = tuple[Array, Array], tuple[rl.Counts, rl.Counts]


class Ball(rl.confidence.L1):
    """Jaksch, Ortner & Auer (2010)."""

    def widths(self, n: Array, variance: Array, states: int, actions: int, t: Array) -> Pair:
        """The set's radius, and the reward's bonus."""
        radius = jnp.sqrt(14 * states * jnp.log(2 * actions * t / DELTA) / n)
        return radius, jnp.sqrt(3.5 * jnp.log(2 * states * actions * t / DELTA) / n)


class Box(rl.confidence.ConfidenceSet):
    """Fruit, Pirotta & Lazaric: `|q - p| <= 2 sqrt(p (1 - p) radius) + 6 radius`."""

    def widths(self, n: Array, variance: Array, states: int, actions: int, t: Array) -> Pair:
        radius = jnp.log(18 * states * actions * n / DELTA) / n
        return radius, 2 * jnp.sqrt(variance * radius) + 6 * radius

    def conjugate(self, values: Array, center: Array, radius: Array) -> Array:
        """Lower every state as far as it goes, then refill from the best."""
        width = 2 * jnp.sqrt(center * (1 - center) * radius) + 6 * radius
        down, order = jnp.minimum(width, center), jnp.argsort(-values)
        room = (down + width)[order]
        added = jnp.clip(down.sum() - (room.cumsum() - room), 0, room)
        return (added * values[order]).sum() - (down * values).sum()


class KL(rl.confidence.ReverseKL):
    """Filippi, Cappe & Garivier (2010)."""

    def widths(self, n: Array, variance: Array, states: int, actions: int, t: Array) -> Pair:
        log_t = jnp.log(jnp.maximum(t, 3))
        base = jnp.log(2 * jnp.e * states**2 * actions * log_t / DELTA)
        x = base + 1 / log_t
        radius = states * (base + (1 + 1 / x) * jnp.log(x)) / n
        return radius, jnp.sqrt(jnp.log(4 * states * actions * log_t / DELTA) / (1.99 * n))


class UCRL(rl.Agent):
    confidence: rl.confidence.ConfidenceSet = struct.field(pytree_node=False)

    def continuing(self) -> rl.Agent:
        return rl.Epochs(self)

    def init(self, key: Array, spec: rl.Spec) -> State:
        return rl.Counts.create(spec), rl.Counts.create(spec)  # the second sums squared rewards

    def update(
        self, key: Array, state: State, spec: rl.Spec, episode: Array, trajectory: rl.Trajectory
    ) -> State:
        squared = trajectory.replace(rewards=trajectory.rewards**2)
        return state[0].update(trajectory), state[1].update(squared)

    def plan(self, key: Array, state: State, spec: rl.Spec, episode: Array) -> rl.Plan:
        counts, squares = state
        t, n = episode + 1.0, jnp.maximum(counts.visits, 1.0)
        variance = jnp.maximum(squares.mean_rewards - counts.mean_rewards**2, 0)
        sizes = spec.num_states, spec.num_actions
        radius, bonus = self.confidence.widths(n, variance, *sizes, t)
        center = self.confidence.center(counts.dense())
        conjugate = jnp.vectorize(self.confidence.conjugate, excluded={0}, signature="(s),()->()")

        def backup(rewards: Array, values: Array, stage: Array) -> Array:
            future = (center * values[None, None]).sum(-1) + conjugate(values, center, radius)
            return rewards + jnp.where(counts.visits > 0, future, values.max())

        rewards = jnp.minimum(counts.mean_rewards + bonus, 1)
        return rl.relative_value_iteration(key, spec, backup, rewards, tolerance=t**-0.5)


AGENTS = {"UCRL2": UCRL(Ball()), "UCRL2B": UCRL(Box()), "KL-UCRL": UCRL(KL())}

if __name__ == "__main__":
    river = {"river": rl.envs.river_swim().continuing()}
    data = rl.sweep(AGENTS, river, seeds=128, num_episodes=100_000, records=1)
    for label, regret in zip(AGENTS, data.regret.mean("seed").values.ravel(), strict=True):
        print(f"{label}: {regret:.1f}")
