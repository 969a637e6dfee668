"""The best model in a confidence set, as one convex program.

Optimizing the occupancy q and the model P together is bilinear. In `J = q P` it is convex, since
every divergence here scales with its arguments: `D(J, q center) <= q radius`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.tabular.certificate import check_exact
from jaxopt_rl.agents.tabular.confident import ConfidentAgent, staying
from jaxopt_rl.mdp.interface import Spec, at_ends
from jaxopt_rl.primal.cones import CONES, point
from jaxopt_rl.primal.flows import Flow, PrimalSolution, check_size, distributions, summing

MAX_SIZE = 10**5
_READABLE = 1e-5  # below this occupancy, J/q is mostly the solver's rounding


@dataclasses.dataclass(frozen=True)
class OptimisticSolution(PrimalSolution):
    model: np.ndarray  # [H, S, A, S]; the set's center in rows that the occupancy avoids


def optimistic(agent: Agent, state: Any, spec: Spec) -> OptimisticSolution:
    """Maximize `sum q r+` over occupancies and over all models in the agent's confidence sets.

    By the main theorem, the value is the start value of `agent.plan`, for rewards in [0, 1]. Each
    stage picks its own model, even from pooled counts. H S A S may be up to 10^5.

    Args:
        agent: one with a built-in set and `bonus="exact"`.
        state: its counts.
        spec: with the run's budget, which sets the widths.

    Returns:
        A record with `value`, `occupancy`, `policy` and `model` [H, S, A, S]. Rows that the
        occupancy avoids hold their center.
    """
    agent, state = check_exact("rl.primal.optimistic", agent, state, spec)
    if type(agent.confidence) not in CONES:
        raise ValueError(
            "rl.primal.optimistic knows the cones of the five built-in sets, but not of "
            f"{type(agent.confidence).__name__}. Use rl.certify, which works with any set."
        )
    check_size("rl.primal.optimistic", spec, MAX_SIZE, "rl.certify")
    flow = Flow(spec.available, spec.initial, spec.horizon)
    centers, radii, seen, rewards = map(np.asarray, _tables(agent, state, spec))
    centers, rows = distributions(centers), flow.playable
    cp, joint = flow.cp, flow.cp.Variable(centers[rows].shape, nonneg=True)
    arrivals = cp.vec(summing(np.nonzero(rows)[0], spec.horizon) @ joint, order="C")
    constraints = [cp.sum(joint, axis=1) == flow.q, flow.conserved(arrivals)]
    # Unvisited rows are free. A cone of radius 0 has no interior, so it is written as an equation.
    for cone, chosen in ((CONES[type(agent.confidence)], radii > 0), (point, radii == 0)):
        index = np.flatnonzero((seen & chosen)[rows])
        if len(index):
            center, radius = centers[rows][index], radii[rows][index].astype(np.float64)
            constraints += cone(cp, joint[index], flow.q[index], center, radius)
    best = flow.maximize(rewards, constraints)
    assert best is not None
    readable = best.occupancy > _READABLE
    centers[readable] = distributions(np.maximum(joint.value[readable[rows]], 0))
    return OptimisticSolution(**vars(best), model=centers)


@jax.jit
def _tables(agent: ConfidentAgent, state: Counts, spec: Spec) -> tuple[jax.Array, ...]:
    """Centers, radii, whether there are visits, and r+, each with a leading axis H."""

    def stage(index: jax.Array) -> tuple[jax.Array, ...]:
        here = state.at(index)
        center, radius = agent.confidence.center(here.dense()), agent.radius(here, spec)
        known = at_ends(spec, True, here.visits > 0)
        rewards = agent.upper_rewards(here, spec, index)
        return staying(spec, center), at_ends(spec, 0, radius), known, rewards

    return jax.lax.map(stage, jnp.arange(spec.horizon))
