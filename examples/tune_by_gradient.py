"""Tune a softmax agent's bonus with optax, through the gradient of its exact regret."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

import jaxopt_rl as rl


class Softmax(rl.Agent):
    """It plays the softmax of optimistic Q-values, so its regret is smooth in the bonus."""

    bonus: ArrayLike = 1.0
    temperature: ArrayLike = 0.05

    def init(self, key: jax.Array, spec: rl.Spec) -> rl.Counts:
        return rl.Counts.create(spec)

    def plan(self, key: jax.Array, state: rl.Counts, spec: rl.Spec, episode: jax.Array) -> rl.Plan:
        def backup(counts: rl.Counts, next_values: jax.Array, stage: jax.Array) -> jax.Array:
            here = counts.at(stage)
            bonus = self.bonus / jnp.sqrt(here.visits + 1)
            return here.mean_rewards + here.expect(next_values, stage) + bonus

        q_values = rl.backward_induction(key, spec, backup, state).q_values
        return rl.Plan(jax.nn.softmax(q_values / self.temperature))

    def update(
        self,
        key: jax.Array,
        state: rl.Counts,
        spec: rl.Spec,
        episode: jax.Array,
        trajectory: rl.Trajectory,
    ) -> rl.Counts:
        return state.update(trajectory)


def mean_regret(log_bonus: jax.Array, key: jax.Array) -> jax.Array:
    def regret(key: jax.Array) -> jax.Array:
        agent = Softmax(bonus=jnp.exp(log_bonus))
        return rl.run(key, agent, MDP, num_episodes=200, records=1).regret[-1]

    return jax.vmap(regret)(jax.random.split(key, 32)).mean()


MDP = rl.envs.garnet(num_states=6, num_actions=3, horizon=5)

if __name__ == "__main__":
    optimizer, log_bonus, tried = optax.adam(0.2), jnp.log(4.0), {}
    state, regret_and_slope = optimizer.init(log_bonus), jax.jit(jax.value_and_grad(mean_regret))
    for _ in range(13):
        regret, slope = regret_and_slope(log_bonus, jax.random.key(0))
        tried[float(jnp.exp(log_bonus))] = regret
        print(f"bonus {jnp.exp(log_bonus):.3f}: regret {regret:.1f}")
        change, state = optimizer.update(slope, state)
        log_bonus = optax.apply_updates(log_bonus, change)
    # The gradient holds the paths fixed, so it cannot see that a small bonus gathers poor data,
    # and leads past the best one. The regret itself is exact, and has the last word.
    print(f"The best bonus was {min(tried, key=tried.get):.2f}.")
