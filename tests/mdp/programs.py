"""Linear programs in SciPy, against which constrained and continuing MDPs are checked."""

import numpy as np
from scipy.optimize import linprog

from tests.support import staged

TIGHT = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


def occupancy_program(mdp, objective, costs=None, limit=None):
    """The most that `objective` [H, S, A] can be worth, under the constraint if one is given."""
    transitions, _, available = staged(mdp)
    transitions /= np.maximum(transitions.sum(-1, keepdims=True), 1e-9)
    horizon, states, _ = shape = available.shape
    flows, starts = np.zeros((horizon, states, *shape)), np.zeros((horizon, states))
    for h in range(horizon):
        flows[h, :, h] = np.eye(states)[..., None]
        if h:
            flows[h, :, h - 1] = -transitions[h - 1].transpose(2, 0, 1)
    starts[0] = np.asarray(mdp.initial, float) / np.asarray(mdp.initial, float).sum()
    row = (
        {}
        if costs is None
        else {"A_ub": np.broadcast_to(costs, shape).reshape(1, -1), "b_ub": [limit]}
    )
    found = linprog(
        -np.broadcast_to(objective, shape).ravel(),
        A_eq=flows.reshape(horizon * states, -1),
        b_eq=starts.ravel(),
        bounds=[(0, None if x else 0) for x in available.ravel()],
        options=TIGHT,
        **row,
    )
    assert found.status == 0, found.message
    return -found.fun


def optimal_gains(transitions, rewards, available):
    """From each state, by the multichain program (Puterman 1994, section 9.3)."""
    states = len(rewards)
    drift = (transitions - np.eye(states)[:, None])[available]
    here = np.broadcast_to(np.eye(states)[:, None], transitions.shape)[available]
    rows = np.block([[drift, 0 * drift], [-here, drift]])
    limits = np.concatenate([np.zeros(len(drift)), -rewards[available]])
    weights = np.concatenate([np.ones(states), np.zeros(states)])
    return linprog(weights, rows, limits, bounds=(None, None)).x[:states]


def diameter(transitions):
    """For each target, the greatest times that satisfy `t <= 1 + P t`."""
    states, longest = len(transitions), 0
    for target in range(states):
        rows = np.delete(np.eye(states)[:, None] - transitions, target, 0).reshape(-1, states)
        bounds = [(0, 0 if x == target else None) for x in range(states)]
        longest = max(
            longest, linprog(-np.ones(states), rows, np.ones(len(rows)), bounds=bounds).x.max()
        )
    return longest
