"""`run`: one agent in one MDP, as a pure function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.core import checks
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.engines.xla.lanes import runs_last
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.diagnostics import Diagnostics, Ledger
from jaxopt_rl.runner.episodes import Progress, advance, begin
from jaxopt_rl.runner.schedule import Records, check_length, schedule


class Result(struct.PyTreeNode):
    """What `run` returns. R counts the records."""

    episodes: Int[Array, " R"]  # counted from 1
    regret: Float[Array, " R"]  # cumulative and exact, in the MDP's reward units
    state: Any  # the agent's, after the last episode
    diagnostics: Diagnostics | None
    _regret: Sum
    _ledger: Ledger | None
    _schedule: tuple[int, ...] = struct.field(pytree_node=False)
    _budget: int = struct.field(pytree_node=False)


def check_agent(agent: Any) -> Agent:
    if not isinstance(agent, Agent):
        raise ValueError(f"An agent must be an rl.Agent, such as rl.agents.ucbvi(), not {agent!r}.")
    for path, leaf in jax.tree.leaves_with_path(agent):
        if not (isinstance(leaf, int | float) or hasattr(leaf, "dtype")):
            raise ValueError(
                f"{type(agent).__name__}{jax.tree_util.keystr(path)} is {leaf!r}. Declare a field "
                "that is not a number with flax.struct.field(pytree_node=False)."
            )
    return agent


def check_mdp(mdp: Any) -> MDP:
    if not isinstance(mdp, MDP):
        raise ValueError(f"An MDP must be an rl.MDP, such as rl.envs.river_swim(), not {mdp!r}.")
    if mdp.initial.ndim != 1:
        raise ValueError("This is a stack of MDPs: map `run` over it with jax.vmap.")
    return mdp


def run(
    key: Array,
    agent: Agent,
    mdp: MDP,
    *,
    num_episodes: int,
    records: Records = 200,
    budget: int | None = None,
    resume: Result | None = None,
    diagnostics: bool = False,
) -> Result:
    """Let `agent` learn in `mdp`, and evaluate the policy of every episode exactly.

    It composes with `jit`, and with `vmap` over keys, over an agent's numbers and over stacked
    MDPs. Memory does not grow with the number of episodes.

    Args:
        records: how many episodes to record, spread evenly over the budget; or which ones,
            counted from 1. The last is always `num_episodes`.
        budget: the K in the agent's widths. By default `num_episodes`, or that of `resume`.
        resume: an earlier result of the same key, agent and MDP. The run goes on from there up to
            episode `num_episodes`, and returns what an uninterrupted run would.
        diagnostics: also record the terms of the regret bound. This changes no other result.
    """
    agent, mdp = check_agent(agent), check_mdp(mdp)
    _check_key(key)
    diagnostics = checks.flag("diagnostics", diagnostics)
    if resume is not None and budget is None:
        budget = resume._budget
    num_episodes, budget = check_length(num_episodes, budget, mdp.horizon)
    episodes = schedule(records, num_episodes, budget)
    progress, done = None, 0
    if resume is not None:
        _check_resume(resume, episodes, budget, diagnostics)
        progress, done = (
            Progress(resume.state, resume._regret, resume._ledger),
            resume._schedule[-1],
        )
    edges = np.insert(episodes[episodes > done], 0, done)
    progress, new = _run(key, agent, mdp, progress, edges, budget, diagnostics)
    curves = new["regret"], new["diagnostics"]
    if resume is not None:
        kept = np.isin(resume._schedule, episodes)
        old = resume.regret, resume.diagnostics
        curves = jax.tree.map(lambda a, b: jnp.concatenate([a[kept], b]), old, curves)
    return Result(
        episodes=jnp.asarray(episodes),
        regret=curves[0],
        state=progress.state,
        diagnostics=curves[1],
        _regret=progress.regret,
        _ledger=progress.ledger,
        _schedule=tuple(episodes.tolist()),
        _budget=budget,
    )


@functools.partial(jax.jit, static_argnums=(5, 6))
def _run(
    key: Array,
    agent: Agent,
    mdp: MDP,
    progress: Progress | None,
    edges: Array,
    budget: int,
    diagnostics: bool,
) -> tuple[Progress, dict[str, Any]]:
    @runs_last
    def one(mdp: MDP, key: Array, agent: Agent, progress: Progress | None, edges: Array) -> Any:
        spec = mdp.spec(budget)
        return advance(
            key, agent, mdp, spec, progress or begin(key, agent, spec, diagnostics), edges
        )

    return one(mdp, key, agent, progress, edges)


def _check_key(key: Array) -> None:
    dtype, shape = getattr(key, "dtype", int), np.shape(key)
    typed = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if shape != (() if typed else (2,)) or not (typed or dtype == np.uint32):
        raise ValueError(
            "key must be one key, such as jax.random.key(0). For many, use jax.vmap or rl.sweep."
        )


def _check_resume(resume: Result, episodes: np.ndarray, budget: int, diagnostics: bool) -> None:
    done = resume._schedule[-1]
    if resume.regret.ndim != 1:
        raise ValueError("resume holds a batch of runs: map over it with jax.vmap.")
    if budget != resume._budget:
        raise ValueError(
            f"The earlier run had budget={resume._budget:,}, not {budget:,}. The budget sets the "
            "agent's widths, so give the whole of it from the start."
        )
    if episodes[-1] < done:
        raise ValueError(
            f"num_episodes={episodes[-1]:,} counts from the start, and {done:,} are already done."
        )
    if diagnostics != (resume.diagnostics is not None):
        raise ValueError(f"The earlier run had diagnostics={not diagnostics}; so must this one.")
    missing = np.setdiff1d(episodes[episodes <= done], resume._schedule)
    if len(missing):
        raise ValueError(
            f"records asks for episode {missing[0]:,}, which the earlier run did not record."
        )
