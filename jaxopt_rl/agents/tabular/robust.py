"""Robust planning: the conjugate, turned against the agent in a known model."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.agents.tabular.sets import BUILT_IN
from jaxopt_rl.confidence import L1, ChiSquared, ForwardKL, ReverseKL
from jaxopt_rl.confidence.base import ConfidenceSet, defines
from jaxopt_rl.confidence.kl import precise
from jaxopt_rl.confidence.rows import Rows
from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.engines.xla.meshes import on_any_mesh
from jaxopt_rl.mdp.detours import SPARE, Payments, on_arrival, payments, scatter, varies_by_outcome
from jaxopt_rl.mdp.dynamics import Factored, at_slots
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP, check_single
from jaxopt_rl.mdp.simulation import as_policy
from jaxopt_rl.planning.changes import induction_by_changes
from jaxopt_rl.planning.exact import Solution, solution_of

_ON_SUPPORT = ForwardKL(), ChiSquared()  # they move no mass to a state that a row cannot reach
_TO_THE_WORST = L1(), ReverseKL()  # they move mass to only one such state, the worst
_PAIRS_PER_STATE = 4  # up to so many, comparing all of a row's slots beats a dense row
_BLOCK = 2**22  # entries of dense rows that are held at once


@on_any_mesh
def worst_case(
    mdp: MDP, confidence: ConfidenceSet, radius: ArrayLike, policy: Any = None
) -> Solution:
    """The values if every row may move, at every stage, within a ball around the true one.

    The backup is `Q = p.W - conjugate(-W)`, where `W(next) = r(state, action, next) + V(next)`, so
    terminal rewards and rewards by outcome move with the mass. `L1`, `Bernstein` and `ReverseKL`
    let mass leave a row's support, for any state of the MDP; `ForwardKL` and `ChiSquared` do not.
    An outcome that was impossible pays the reward that the model gave it or, if it gave none, the
    least of the row's own. Nothing leaves a state in `mdp.terminal`, but any other absorbing
    state's rows move too. It composes with `jit` and `vmap`.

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
    check_single(mdp, "worst_case")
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
    chances = mdp.dynamics.probabilities  # a factored MDP's are built once, outside the loop

    def net_rewards(next_values: Array, stage: Array) -> Array:
        mass, radius = at_stage(chances, stage, 3), at_stage(radii, stage, 2)
        loss = _losses(mdp, confidence, mass, radius, next_values, stage)
        loss = jnp.where(mdp.terminal[:, None], 0, loss)
        # A traced radius went unchecked.
        return jnp.where(radius >= 0, at_stage(mdp.rewards, stage, 2) - loss, jnp.nan)

    def change(next_values: Array, stage: Array) -> Array:
        return net_rewards(next_values, stage) + mdp.dynamics.drift(next_values, stage)

    plan = induction_by_changes(None, mdp.spec(1), change, policy)
    return solution_of(mdp, plan, greedy=policy is None)


def _losses(
    mdp: MDP, confidence: ConfidenceSet, mass: Array, radius: Array, values: Array, stage: Array
) -> Float[Array, "S A"]:
    """By how much each row's worst model lowers `reward + values(next)`."""
    arrival = on_arrival(mdp.detours, mdp.terminal, stage, mdp.horizon)
    ahead, built_in = values + arrival, confidence in BUILT_IN
    solver = precise(confidence)
    if built_in and not varies_by_outcome(mdp.dynamics, mdp.detours):
        # All rows rank the next states alike.
        listed = at_slots(-ahead, mdp.dynamics.successors, stage)
        return solver.conjugate_rows(Rows(listed, mass, -ahead), radius)

    paid = payments(mdp.dynamics, mass, mdp.rewards, mdp.detours, arrival, stage)
    # Among so many states, at least one has no reward of its own in a given row.
    width = mass.shape[-1] + paid.detours.shape[-1] + 1
    sparse = confidence in _TO_THE_WORST and width * max(width / _PAIRS_PER_STATE, 1) < len(ahead)
    candidates = lax.top_k(-ahead, width)[1] if sparse else None

    def loss(row: tuple[Payments, Array, Array]) -> Array:
        paid, mass, radius = row
        listed = paid.payoffs + ahead[paid.successors]
        listed = jnp.where(mass > 0, listed, listed[mass.argmax()])
        if confidence in _ON_SUPPORT:
            worths = listed
        elif candidates is not None:
            worths = jnp.append(listed, _worst_detour(paid, ahead, candidates))
        else:
            worths = paid.spread(len(ahead)) + ahead
            if not built_in or len(mass) == len(ahead):
                center = scatter(jnp.zeros_like(ahead), paid.successors, mass)
                return solver.conjugate(-worths, center, radius)
            if confidence in _TO_THE_WORST:
                worths = jnp.append(listed, worths.min())
        return solver.conjugate_rows(Rows(-listed, mass, -worths), radius)

    entries = width**2 if sparse or confidence in _ON_SUPPORT else mdp.num_states
    rows = jax.tree.map(lambda x: x.reshape(radius.size, *x.shape[2:]), (paid, mass, radius))
    losses = lax.map(loss, rows, batch_size=min(max(_BLOCK // entries, 1), radius.size))
    return losses.reshape(radius.shape)


def _worst_detour(paid: Payments, ahead: Array, candidates: Array) -> Float[Array, ""]:
    """The least worth of a row's impossible outcomes. `candidates` are the worst next states."""
    named = jnp.concatenate([paid.successors, paid.detours])
    unnamed = (candidates[:, None] != named[None]).all(axis=-1)
    apart = (paid.detours != SPARE) & (paid.detours[:, None] != paid.successors[None]).all(axis=-1)
    return jnp.minimum(
        (paid.others + ahead[candidates]).min(where=unnamed, initial=jnp.inf),
        (paid.detour_payoffs + ahead[paid.detours]).min(where=apart, initial=jnp.inf),
    )
