"""A user's module, whose settings the tests edit."""

import jax.numpy as jnp

import jaxopt_rl as rl

AGENT, MEASURE = {"side": 0}, {"least": 0}


def side():
    return AGENT["side"]


def tried(state, mdp):
    return {"tried": (state.visits > MEASURE["least"]).sum()}


class Sided(rl.Agent, trusted=True):
    """It always plays one action."""

    def action(self, spec):
        return side()

    def init(self, key, spec):
        return rl.Counts.create(spec)

    def plan(self, key, state, spec, episode):
        return rl.Plan(jnp.full((spec.horizon, spec.num_states), self.action(spec)))

    def update(self, key, state, spec, episode, trajectory):
        return state.update(trajectory)
