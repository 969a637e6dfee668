"""Simulators whose right answers are known."""

import jax.numpy as jnp

import jaxopt_rl as rl


class Wrapped(rl.Simulator):
    """A finite MDP, whose terminal states end an episode."""

    mdp: rl.MDP

    def reset(self, key):
        return self.mdp.reset(key)

    def step(self, key, state, action):
        reached, reward = self.mdp.step(key, 0, state, action)
        return reached, reward, self.mdp.terminal[reached]

    def features(self, state):
        return self.mdp.features[state]


def wrapped(mdp):
    sizes = {"horizon": mdp.horizon, "num_actions": mdp.num_actions}
    known = {"reward_range": tuple(mdp.reward_range.tolist()), "optimal_value": rl.solve(mdp).value}
    return Wrapped(mdp, **sizes, **known)


class Exit(rl.Simulator):
    """Action 0 goes on and pays `staying`. Action 1 pays `leaving`, and ends the episode."""

    horizon, num_actions = 10, 2
    staying: float = -1.0
    leaving: float = -3.0
    size: float = 1.0

    def reset(self, key):
        return {"steps": 0}

    def step(self, key, state, action):
        reward = jnp.where(action == 1, self.leaving, self.staying)
        return {"steps": state["steps"] + 1}, reward, action == 1

    def features(self, state):
        return jnp.full(1, jnp.where(state["steps"] > 0, self.size, 1))
