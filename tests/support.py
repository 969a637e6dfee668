"""Small MDPs, and dynamic programming in plain NumPy to check the library against."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_rl as rl

ROOT = Path(__file__).parent.parent
CONSTRAINED = (
    "opt_cmdp",
    "dope",
)  # they need a constraint; tests/agents/test_constrained.py has them
# ucrl_vtr needs a mixture; tests/linear/test_mixtures.py has it.
UNCONSTRAINED = [name for name in rl.agents.__all__ if name not in (*CONSTRAINED, "ucrl_vtr")]
SIMULATORS = "mountain_car", "twin_rooms"
FINITE = [name for name in rl.envs.__all__ if name not in SIMULATORS]


def keys(count):
    return jax.vmap(jax.random.key)(jnp.arange(count))


def random_tables(seed, states=7, actions=3, branching=3, stages=()):
    rng = np.random.default_rng(seed)
    transitions = np.zeros((*stages, states, actions, states))
    for row in transitions.reshape(-1, states):
        width = rng.integers(1, branching + 1)
        row[rng.choice(states, width, replace=False)] = rng.dirichlet(np.ones(width))
    return transitions, rng.random(transitions.shape[:-1])


def awkward_mdp(seed=0):
    """Stage-dependent, with a start distribution, unavailable actions and noisy, signed rewards."""
    transitions, rewards = random_tables(seed, stages=(4,))
    available = np.ones((7, 3), bool)
    available[[0, 2, 2], [0, 1, 2]] = False
    return rl.MDP.from_arrays(
        transitions,
        5 * rewards - 3,
        horizon=4,
        layout="hsas",
        initial=[0.5, 0.2, 0.3, 0, 0, 0, 0],
        available=available,
        reward_range=(-3, 2),
        reward_noise="bernoulli",
    )


def staged(mdp):
    """Float64 transitions, rewards and availability, each with a stage axis."""
    transitions, rewards = mdp.to_arrays()
    shape = mdp.horizon, mdp.num_states, mdp.num_actions
    return (
        np.broadcast_to(transitions, (*shape, mdp.num_states)).astype(float),
        np.broadcast_to(rewards, shape).astype(float),
        np.broadcast_to(mdp.available, shape),
    )


def values_of(mdp, policy=None):
    """V[H + 1, S] of a policy, or the optimal ones."""
    transitions, rewards, available = staged(mdp)
    values = np.zeros((mdp.horizon + 1, mdp.num_states))
    if policy is not None and np.ndim(policy) == 2:
        policy = np.eye(mdp.num_actions)[np.asarray(policy)]
    for h in reversed(range(mdp.horizon)):
        q = rewards[h] + transitions[h] @ values[h + 1]
        best = np.where(available[h], q, -np.inf).max(-1)
        values[h] = best if policy is None else (np.asarray(policy[h]) * q).sum(-1)
    return values


def python(*arguments, cwd=ROOT, **environment):
    """Start Python on this checkout."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    pipe = subprocess.PIPE
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, env=environment, stdout=pipe, stderr=pipe, text=True)


def finish(process, timeout=300):
    """The output of a process that must succeed."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def layout_of(agents, envs, **options):
    """Where a sweep would run."""
    from jaxopt_rl.sweeps.api import prepare, request_for

    return prepare(request_for(agents, envs, **options))[0]


def digest_of(mdp):
    """What a results folder knows an MDP by."""
    from jaxopt_rl.sweeps.environments import Environment

    return Environment("", mdp, np.arange(1)).describe(None).version.digests["all"]
