"""The talk's primal for linear MDPs, whose dual is the projected Bellman equation."""

import dataclasses
from typing import Any

import numpy as np
from scipy import linalg, sparse

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.primal.flows import Flow, PrimalSolution, check_mdp, check_size, summing
from jaxopt_rl.primal.known_model import MAX_SIZE, dense_tables

_RANK = 1e-6  # directions weaker than this, next to the strongest, are float32's rounding


@dataclasses.dataclass(frozen=True)
class LinearSolution(PrimalSolution):
    dual_value: float  # the start value of `q_values`, which is never below `value`
    q_values: np.ndarray  # [H, S, A]: `Q = r + Proj P V`; -inf where an action is unavailable


def linear(mdp: MDP, weights: Any = None) -> LinearSolution:
    """Maximize `sum q r` where the next stage sees q only through its expected features.

    The constraints are `Phi' q = Phi' W Phi omega` and `inflow = P' W Phi omega`. If the MDP is
    linear in its features, q is a true occupancy and the value is V*, whatever the weights.
    Otherwise the program plans in a projection of P. Where that has negative entries, the value may
    fall below the dual's, or no q may be feasible. H S A S may be up to 10^7.

    Args:
        mdp: one MDP with features.
        weights: the diagonal of W, as [S], [S, A] or [H, S, A]. By default all are 1.

    Returns:
        A record with `value`, `occupancy` and `policy`, in the MDP's reward units; `q_values`,
        the solution of the dual `Q = r + Proj P V`; and their start value `dual_value`.
    """
    check_mdp(mdp)
    if mdp.features is None:
        raise ValueError("rl.primal.linear needs features: pass mdp.with_features(features).")
    check_size("rl.primal.linear", mdp, MAX_SIZE, "rl.solve")
    flow = Flow(mdp.available, mdp.initial, mdp.horizon)
    weights = _read_weights(weights, flow.available.shape)
    transitions, rewards = dense_tables(mdp)
    features = np.asarray(mdp.features, np.float64)
    stages = [
        _project(features, *tables, stage)
        for stage, tables in enumerate(zip(transitions, weights, flow.available, strict=True))
    ]
    expected = [phi[rows.ravel()].T for (phi, _), rows in zip(stages, flow.playable, strict=True)]
    omega = flow.cp.Variable(sum(phi.shape[1] for phi, _ in stages))
    arrivals = sparse.block_diag([sparse.csr_array(factors.T) for _, factors in stages]) @ omega
    best = flow.maximize(
        rewards, [sparse.block_diag(expected) @ flow.q == omega, flow.conserved(arrivals)]
    )
    if best is None:
        raise ValueError(
            "No occupancy is feasible: the MDP is not linear in its features, and its projection "
            "on them sends negative mass to some state. Try other features or weights."
        )
    q_values = _projected_values(stages, rewards, flow.available)
    dual_value = float(flow.initial @ q_values[0].max(-1))
    return LinearSolution(**vars(best), dual_value=dual_value, q_values=q_values)


def _read_weights(weights: Any, shape: tuple[int, ...]) -> np.ndarray:
    table = np.ones(shape) if weights is None else checks.numbers("weights", weights)
    if table.shape not in (shape[1:2], shape[1:], shape):
        raise ValueError(
            f"weights has shape {table.shape}; expected [S], [S, A] or [H, S, A] = {shape}."
        )
    if table.min() < 0:
        raise ValueError(f"weights must be at least 0, but one is {table.min():g}.")
    return np.broadcast_to(table[:, None] if table.ndim == 1 else table, shape)


def _project(
    features: np.ndarray, p: np.ndarray, weights: np.ndarray, available: np.ndarray, stage: int
) -> tuple[sparse.csr_array, np.ndarray]:
    """One stage's Phi [S A, K] and least-squares factors [K, S], so that `Proj P = Phi factors`.

    State features get a regression for each action. Each works in an orthonormal basis of the
    features' span, which changes no projection and allows redundant features.
    """
    num_actions = available.shape[1]
    groups = np.eye(num_actions, dtype=bool) if features.ndim == 2 else np.ones((1, 1), bool)
    columns, factors = [], []
    for actions in groups:
        rows = np.nonzero(available & actions)
        if not len(rows[0]):
            continue
        basis = linalg.orth(features[rows[: features.ndim - 1]], _RANK)
        root = np.sqrt(weights[rows])[:, None]
        fit, _, rank, _ = np.linalg.lstsq(root * basis, root * p[rows], _RANK)
        if rank < basis.shape[1]:
            raise ValueError(
                f"weights must make Phi' W Phi invertible, but at stage {stage} the weighted rows "
                f"span {rank} of the features' {basis.shape[1]} dimensions."
            )
        columns.append(
            summing(rows[0] * num_actions + rows[1], available.size) @ sparse.csr_array(basis)
        )
        factors.append(fit)
    return sparse.hstack(columns, "csr"), np.concatenate(factors)


def _projected_values(stages: list[Any], rewards: np.ndarray, available: np.ndarray) -> np.ndarray:
    q_values, values = np.empty(rewards.shape), np.zeros(rewards.shape[1])
    for stage, (phi, factors) in reversed(list(enumerate(stages))):
        future = (phi @ (factors @ values)).reshape(rewards.shape[1:])
        q_values[stage] = np.where(available[stage], rewards[stage] + future, -np.inf)
        values = q_values[stage].max(-1)
    return q_values
