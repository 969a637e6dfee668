"""States that agents reach from uniformly random episodes."""

import functools

import jax
import jax.numpy as jnp

import jaxopt_rl as rl


@functools.partial(jax.jit, static_argnums=1)
def random_episodes(mdp, count):
    """With rewards mapped to [0, 1], and a leading axis of episodes."""
    allowed = jnp.broadcast_to(mdp.available, (mdp.horizon, mdp.num_states, mdp.num_actions))
    policy = allowed / allowed.sum(-1, keepdims=True)
    keys = jax.random.split(jax.random.key(0), count)
    paths = jax.vmap(lambda key: rl.rollout(key, mdp, policy))(keys)
    return paths.replace(rewards=mdp.to_unit(paths.rewards))


@jax.jit
def state_after(agent, spec, paths):
    def learn(state, step):
        return agent.update(jax.random.fold_in(key, step[0]), state, spec, *step), None

    key, episodes = jax.random.key(1), jnp.arange(len(paths.actions))
    return jax.lax.scan(learn, agent.init(key, spec), (episodes, paths))[0]


def explored(mdp, count):
    """The `rl.Counts` of `count` episodes."""
    return state_after(rl.agents.ucbvi(), mdp.spec(1), random_episodes(mdp, count))
