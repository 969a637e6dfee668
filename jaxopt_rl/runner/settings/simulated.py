"""Episodes in a simulator. With no model to evaluate in, the sums are of sampled rewards."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_rl.agents.base import Agent, unwrapped
from jaxopt_rl.agents.catalog import name_of
from jaxopt_rl.agents.linear.simulated import FeaturePlan, stand_in
from jaxopt_rl.core.arrays import strongly_typed
from jaxopt_rl.core.sums import sum_of
from jaxopt_rl.core.threefry import subkey
from jaxopt_rl.planning.greedy import greedy
from jaxopt_rl.runner.faults import BAD_FEATURES, BAD_REWARD, NAN_VALUES
from jaxopt_rl.runner.settings.base import Played, Setting
from jaxopt_rl.simulators.base import Path, Simulator, SimulatorSpec

_ROUNDING = 1e-5  # by which a reward may miss its range, and a squared norm 1


class Simulated(Setting):
    spec: SimulatorSpec

    name = "simulated"

    @classmethod
    def create(cls, agent: Agent, mdp: Simulator, budget: int) -> Self:
        return cls(mdp.spec(budget))

    @classmethod
    def agent_for(cls, agent: Agent, mdp: Simulator) -> Agent:
        if (found := stand_in(agent)) is None:
            raise ValueError(
                f"{name_of(unwrapped(agent))} needs a finite MDP, which rl.discretize makes of a "
                "simulator. These run in one as it is: lsvi_ucb, lsvi_phe, and epsilon_greedy with "
                "epsilon=1, which is uniform play."
            )
        return found

    @classmethod
    def fixed(cls, mdp: Simulator) -> dict[str, Array]:
        """The history is kept in these units. An optimal value may change, but not come or go."""
        return {
            "horizon": jnp.asarray(mdp.horizon),
            "reward_range": jnp.asarray(mdp.spec(1).unit_range),
            "optimal_value": jnp.zeros(int(mdp.optimal_value is not None)),
        }

    @property
    def sums(self) -> tuple[str, ...]:
        return ("returns",) if self.spec.simulator.optimal_value is None else ("regret", "returns")

    def checked(self, agent: Agent, plan: FeaturePlan) -> FeaturePlan:
        return plan

    def play(self, key: Array, carry: None, plan: FeaturePlan) -> Played:
        spec, simulator = self.spec, self.spec.simulator
        low, high = simulator.reward_range
        slack = _ROUNDING * max(abs(low), abs(high))

        def step(now: tuple[Any, Array], stage: Array) -> tuple[tuple[Any, Array], Any]:
            state, alive = now
            features = spec.features(state)
            ties = subkey(key, stage, 1) if plan.ties == "random" else None
            action = greedy(ties, (1, spec.num_actions))(plan.q_values(features, stage)[None])[0]
            played = jnp.maximum(action, 0)
            reached, reward, done = strongly_typed(
                simulator.step(subkey(key, stage), state, played)
            )
            reached = jax.tree.map(lambda new, old: jnp.where(alive, new, old), reached, state)
            fault = jnp.where((reward >= low - slack) & (reward <= high + slack), 0, BAD_REWARD)
            fault = _or_bad_features(features, jnp.where(action < 0, NAN_VALUES, fault))
            paid, fault = jnp.where(alive, reward.astype(float), 0), jnp.where(alive, fault, 0)
            return (reached, alive & ~done.astype(bool)), (now, played, paid, fault)

        start = strongly_typed(simulator.reset(subkey(key, 0, 2))), jnp.array(True)
        last, steps = lax.scan(step, start, jnp.arange(spec.horizon, dtype=jnp.int32))
        before, actions, rewards, faults = steps
        states, alive = jax.tree.map(lambda x, y: jnp.concatenate([x, y[None]]), before, last)
        faults = jnp.append(faults, last[1] * _or_bad_features(spec.features(last[0]), 0))
        sums = {"returns": sum_of(rewards)}
        if simulator.optimal_value is not None:
            sums["regret"] = simulator.optimal_value - sums["returns"]
        path = Path(states, actions, spec.to_unit(rewards), alive)
        return Played(carry, path, faults[(faults > 0).argmax()].astype(jnp.int32), sums)


def _or_bad_features(features: Array, fault: Array | int) -> Array:
    return jnp.where((features * features).sum(-1).max() <= 1 + _ROUNDING, fault, BAD_FEATURES)
