"""The occupancy linear program of a known MDP, whose dual is Bellman's equation."""

import dataclasses

import numpy as np
from scipy import sparse

from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.primal.flows import Flow, PrimalSolution, check_mdp, check_size, distributions

MAX_SIZE = 10**7


def known(mdp: MDP) -> PrimalSolution:
    """Maximize `sum q r` over the occupancies q that the MDP's transitions allow.

    The value is `rl.solve(mdp).value`, in the MDP's reward units. H S A S may be up to 10^7.

    Args:
        mdp: one MDP.

    Returns:
        A record with `value`, `occupancy` [H, S, A] and `policy` [H, S, A]. The policy is uniform
        in states that it never reaches.
    """
    check_mdp(mdp)
    check_size("rl.primal.known", mdp, MAX_SIZE, "rl.solve")
    flow = Flow(mdp.available, mdp.initial, mdp.horizon)
    transitions, rewards = dense_tables(mdp)
    pushes = [
        sparse.csr_array(p[rows].T) for p, rows in zip(transitions, flow.playable, strict=True)
    ]
    # Every stage holds a mass of 1, so a shift changes no policy, and it keeps the solver's digits.
    shift = float(np.clip(0, *np.asarray(mdp.reward_range)))
    best = flow.maximize(rewards - shift, [flow.conserved(sparse.block_diag(pushes) @ flow.q)])
    assert best is not None
    return dataclasses.replace(best, value=best.value + shift * mdp.horizon)


def dense_tables(mdp: MDP) -> tuple[np.ndarray, np.ndarray]:
    """Transitions [H, S, A, S] and rewards [H, S, A], in float64."""
    transitions, rewards = mdp.to_arrays()
    rows = mdp.horizon, mdp.num_states, mdp.num_actions
    return (
        np.broadcast_to(distributions(transitions), (*rows, mdp.num_states)),
        np.broadcast_to(rewards.astype(np.float64), rows),
    )
