"""Robust planning: the conjugate, turned against the agent in a known model."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.agents.tabular.sets import BUILT_IN
from jaxopt_rl.confidence.base import ConfidenceSet, defines
from jaxopt_rl.confidence.rows import Rows
from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import at_stage, dot
from jaxopt_rl.mdp.dynamics import Factored, at_slots, to_states
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import as_policy
from jaxopt_rl.planning.exact import Solution, solution_of
from jaxopt_rl.planning.induction import backward_induction


def worst_case(
    mdp: MDP, confidence: ConfidenceSet, radius: ArrayLike, policy: Any = None
) -> Solution:
    """The values if every row may move, at every stage, within a ball around the true one.

    The backup is `Q = r + p.V - conjugate(-V)`. Mean rewards stay as they are, even those that
    depended on the next state. `L1`, `Bernstein` and `ReverseKL` let mass leave a row's support,
    for any state of the MDP. `ForwardKL` and `ChiSquared` do not. An absorbing state's rows move
    too, unless their radius is 0. It composes with `jit` and `vmap`.

    Args:
        mdp: one MDP.
        confidence: a set from `rl.confidence`, or your own. Its width and smoothing are not used.
        radius: a number, [S, A] or [H, S, A]. A radius in total variation is half of that in `L1`.
        policy: actions [H, S] or probabilities [H, S, A]. By default, the best in the worst case.

    Returns:
        A record like that of `rl.solve`, in the MDP's reward units.

    Example:
        >>> mdp = rl.envs.river_swim(2, horizon=2, small_reward=0)  # 6 strokes in 10 succeed
        >>> print(f"{rl.worst_case(mdp, rl.confidence.L1(), 0.2).value:.2f}")
        0.50
    """
    if not isinstance(mdp, MDP) or mdp.initial.ndim != 1:
        raise ValueError("worst_case takes one rl.MDP. Map it over a stack with jax.vmap.")
    if mdp.costs is not None:
        raise ValueError(
            "worst_case knows no constraint. To drop it, pass mdp.replace(costs=None, limit=None)."
        )
    if not (isinstance(confidence, ConfidenceSet) and defines(confidence, "conjugate")):
        raise ValueError(
            f"confidence must be a set such as rl.confidence.L1(), not {confidence!r}."
        )
    radii, shape = checks.numbers("radius", radius), (mdp.horizon, mdp.num_states, mdp.num_actions)
    if radii.shape not in ((), shape[1:], shape) or not (checks.traced(radii) or radii.min() >= 0):
        raise ValueError(f"radius must be at least 0, and a number, [S, A] or [H, S, A] = {shape}.")
    radii = jnp.asarray(radii, float) if radii.ndim else jnp.full(shape[1:], radii, float)
    if isinstance(mdp.dynamics, Factored):
        stages = () if mdp.dynamics.stationary else (mdp.horizon,)
        check_size("worst_case needs a linear MDP's rows, and", *stages, *shape[1:], shape[1])
    policy = None if policy is None else as_policy(mdp, policy)
    return _worst_case(mdp, copy.copy(confidence), radii, policy)


@functools.partial(jax.jit, static_argnums=1)
def _worst_case(
    mdp: MDP, confidence: ConfidenceSet, radii: Array, policy: Array | None
) -> Solution:
    chances, successors = mdp.dynamics.probabilities, mdp.dynamics.successors

    def backup(_: None, next_values: Array, stage: Array) -> Array:
        mass, radius = at_stage(chances, stage, 3), at_stage(radii, stage, 2)
        listed = at_slots(-next_values, successors, stage)
        if confidence in BUILT_IN:
            loss = confidence.conjugate_rows(Rows(listed, mass, -next_values), radius)
        else:
            check_size("worst_case, in a set of your own,", *radius.shape, mdp.num_states)
            states = None if successors is None else at_stage(successors, stage, 3)
            one_row = jnp.vectorize(confidence.conjugate, excluded={0}, signature="(s),()->()")
            loss = one_row(-next_values, to_states(mass, states, mdp.num_states), radius)
        nominal = at_stage(mdp.rewards, stage, 2) - dot(mass, listed)
        return jnp.where(radius >= 0, nominal - loss, jnp.nan)  # a traced radius went unchecked

    plan = backward_induction(None, mdp.spec(1), backup, None, policy=policy)
    return solution_of(mdp, plan, greedy=policy is None)
