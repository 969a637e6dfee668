"""The episode loop, written for one run."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Int

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.counts import with_successors
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.core.threefry import subkey
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import as_policy, rollout
from jaxopt_rl.planning.exact import action_gaps, follow
from jaxopt_rl.planning.induction import Plan
from jaxopt_rl.runner.diagnostics import Ledger

# Each use of randomness has its own key, a function of the run's key and the episode alone.
_INIT, _PLAN, _PLAY, _UPDATE = range(4)

Measure = Callable[[Any, MDP], dict[str, Array]]


class Progress(struct.PyTreeNode):
    """All that a run carries from one episode to the next."""

    state: Any  # the agent's
    regret: Sum
    ledger: Ledger | None  # with diagnostics


def begin(key: Array, agent: Agent, spec: Spec, diagnostics: bool) -> Progress:
    # Python numbers in a user's state become arrays, so that its types survive the loop.
    state = jax.tree.map(_firm, agent.init(subkey(key, 0, _INIT), spec))
    return Progress(state, Sum.zeros(), Ledger.create() if diagnostics else None)


def _firm(leaf: Any) -> Array:
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if array.weak_type else array


def advance(
    key: Array,
    agent: Agent,
    mdp: MDP,
    spec: Spec,
    progress: Progress,
    edges: Int[Array, " R+1"],
    measure: Measure | None = None,
) -> tuple[Progress, dict[str, Any]]:
    """Play from episode `edges[0]` on, and record at each later edge.

    The edges are data, so one compiled program serves any number of episodes.
    """
    gaps = action_gaps(mdp)

    def play(episode: Array, progress: Progress) -> Progress:
        def make_plan() -> Plan:
            return agent.plan(subkey(key, episode, _PLAN), progress.state, spec, episode)

        policy = _policy_of(make_plan(), agent, mdp)
        regret = (mdp.initial * follow(mdp, gaps, policy)[0]).sum()
        trajectory = rollout(subkey(key, episode, _PLAY), mdp, policy)
        trajectory = trajectory.replace(rewards=mdp.to_unit(trajectory.rewards))
        state = agent.update(
            subkey(key, episode, _UPDATE), progress.state, spec, episode, trajectory
        )
        state = _stable(state, progress.state, agent)
        ledger = progress.ledger
        if ledger is not None:
            # A second plan, so that the one played compiles, and rounds, as it does without this.
            plan = make_plan().replace(policy=policy)
            ledger = ledger.add(agent, progress.state, spec, mdp, plan, trajectory)
        return Progress(state, progress.regret.add(regret), ledger)

    def stretch(progress: Progress, span: tuple[Array, Array]) -> tuple[Progress, dict[str, Any]]:
        progress = lax.fori_loop(*span, play, progress)
        return progress, {
            "regret": progress.regret.total,
            "diagnostics": progress.ledger and progress.ledger.read(),
            "measures": measure(progress.state, mdp) if measure else {},
        }

    progress = progress.replace(state=with_successors(progress.state, spec.successors))
    return lax.scan(stretch, progress, (edges[:-1], edges[1:]))


def _policy_of(plan: Plan, agent: Agent, mdp: MDP) -> Array:
    if not isinstance(plan, Plan):
        raise ValueError(
            f"{type(agent).__name__}.plan must return an rl.Plan, not {type(plan).__name__}."
        )
    return as_policy(mdp, plan.policy)


def _stable(state: Any, before: Any, agent: Agent) -> Any:
    state = jax.tree.map(_firm, state)
    try:
        chex.assert_trees_all_equal_shapes_and_dtypes(state, before)
    except AssertionError as error:
        raise ValueError(
            f"{type(agent).__name__}.update must return a state with the structure, shapes and "
            f"dtypes that init gave it. {error}"
        ) from None
    return state
