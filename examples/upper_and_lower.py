"""An agent that keeps upper and lower values, and so knows how good its own policy is."""

import jax
import jax.numpy as jnp
from jax import Array

import jaxopt_rl as rl


class Bracket(rl.Agent):
    """Plans by its upper values, in L1 balls. A plan's `info` holds its policy's lower Q-values."""

    delta: float = 0.05

    def init(self, key: Array, spec: rl.Spec) -> rl.Counts:
        return rl.Counts.create(spec)

    def bonus(self, counts: rl.Counts, spec: rl.Spec, values: Array, stage: Array) -> Array:
        """The most by which a row's reward and next value may be off."""
        rows = spec.num_states * spec.num_actions * spec.horizon
        log_term = jnp.log(3.0 * rows * spec.num_episodes / self.delta)
        visits = counts.at(stage).visits
        radius = rl.confidence.L1().radius(visits, num_states=spec.num_states, log_term=log_term)
        return jnp.where(visits > 0, radius / 2 * (1 + jnp.ptp(values)), spec.horizon)

    def plan(self, key: Array, state: rl.Counts, spec: rl.Spec, episode: Array) -> rl.Plan:
        def backup(sign: float, values: Array, stage: Array) -> Array:
            estimate = state.at(stage).mean_rewards + state.expect(values, stage)
            shifted = estimate + sign * self.bonus(state, spec, values, stage)
            return jnp.clip(shifted, 0, spec.horizon - stage)

        upper = rl.backward_induction(key, spec, backup, 1.0)
        lower = rl.backward_induction(None, spec, backup, -1.0, policy=upper.policy)
        return upper.replace(info=lower.q_values)

    def update(
        self, key: Array, state: rl.Counts, spec: rl.Spec, episode: Array, trajectory: rl.Trajectory
    ) -> rl.Counts:
        return state.update(trajectory)

    def audit(self, state: rl.Counts, spec: rl.Spec, values: Array, mdp: rl.MDP) -> rl.Audit:
        def stage(h: Array) -> tuple[Array, Array]:
            truth = spec.rewards + mdp.dynamics.expect(values[h + 1], h)
            error = state.at(h).mean_rewards + state.expect(values[h + 1], h) - truth
            return error, self.bonus(state, spec, values[h + 1], h)

        errors, bonuses = jax.vmap(stage)(jnp.arange(spec.horizon))
        return rl.Audit(covered=(jnp.abs(errors) <= bonuses).all(), widths=2 * bonuses)


if __name__ == "__main__":
    key, agent, mdp = jax.random.key(0), Bracket(), rl.envs.river_swim(3, 5)
    state = rl.run(key, agent, mdp, num_episodes=50_000).state
    plan = agent.plan(key, state, mdp.spec(50_000), 50_000)
    lower, upper = (q[0, 0, plan.policy[0, 0]] for q in (plan.info, plan.q_values))
    print(f"{lower:.3f} <= {rl.evaluate(mdp, plan.policy).value:.3f} <= {upper:.3f}")
