"""What the programs share: an occupancy, its flow constraints, and the solver."""

import contextlib
import dataclasses
import math
import warnings
from typing import Any

import numpy as np
from scipy import sparse

from jaxopt_rl.mdp.model import MDP

_MAX_ROWS = 250_000
_UNREACHED = 1e-7  # an occupancy this small is the solver's rounding

# A KL set with a small radius is a sliver of its cone. With Clarabel's own settings, values are
# off by up to 10^-3 H, or it stalls. If it stalls even so, another step length takes another path.
_STEPS = 0.7, 0.9, 0.5
_SETTINGS = {
    "tol_feas": 1e-10,
    "tol_gap_abs": 1e-9,
    "tol_gap_rel": 1e-9,
    "iterative_refinement_max_iter": 40,
    "iterative_refinement_stop_ratio": 1.1,
    "iterative_refinement_abstol": 1e-15,
    "iterative_refinement_reltol": 1e-15,
}


@dataclasses.dataclass(frozen=True)
class PrimalSolution:
    value: float
    occupancy: np.ndarray  # [H, S, A]
    policy: np.ndarray  # [H, S, A], in proportion to the occupancy; uniform where that is 0


def load_cvxpy() -> Any:
    try:
        import clarabel  # noqa: F401
        import cvxpy
    except ImportError as error:
        raise ImportError(
            'rl.primal needs cvxpy and Clarabel. In the checkout, run: pip install ".[primal]"'
        ) from error
    return cvxpy


def check_size(what: str, sizes: Any, limit: int, instead: str) -> None:
    """Refuse an MDP or a spec whose program the solver could not finish."""
    shape = sizes.horizon, sizes.num_states, sizes.num_actions, sizes.num_states
    if math.prod(shape) > limit:
        raise ValueError(
            f"{what} solves programs up to H S A S = {limit:,}, and this one has "
            f"{' x '.join(f'{size:,}' for size in shape)} = {math.prod(shape):,}. "
            f"Use {instead}, which needs no solver."
        )
    if math.prod(shape[:3]) > _MAX_ROWS:
        raise ValueError(
            f"{what} solves programs up to H S A = {_MAX_ROWS:,}, and this one has "
            f"{math.prod(shape[:3]):,}. Use {instead}, which needs no solver."
        )


def check_mdp(mdp: MDP) -> None:
    if not isinstance(mdp, MDP):
        raise ValueError(f"mdp must be an rl.MDP, not {type(mdp).__name__}.")
    if mdp.initial.ndim != 1:
        raise ValueError("This is a stack of MDPs: pass one at a time.")
    if mdp.costs is not None or mdp.is_continuing:
        raise ValueError("These programs are for episodic MDPs with no constraint. Use rl.solve.")


def distributions(table: Any) -> np.ndarray:
    """Rows that sum to 1 in float64: the solver's tolerance is finer than float32."""
    table = np.asarray(table, np.float64)
    return table / table.sum(-1, keepdims=True)


class Flow:
    """An occupancy q >= 0, with one variable for each (stage, state, action) that can be played."""

    def __init__(self, available: Any, initial: Any, horizon: int) -> None:
        self.cp, self.initial = load_cvxpy(), distributions(initial)
        self.available = np.broadcast_to(available, (horizon, *available.shape[-2:]))
        # Variables that are forced to 0 leave an interior-point method no interior.
        self.playable = self.available.copy()
        self.playable[0, self.initial == 0] = False
        self.q = self.cp.Variable(int(self.playable.sum()), nonneg=True)

    def conserved(self, arrivals: Any) -> Any:
        """What leaves each state is the start, or the `arrivals` [H S] of the stage before."""
        horizon, num_states, _ = self.playable.shape
        stages, states, _ = np.nonzero(self.playable)
        leaving = summing(stages * num_states + states, horizon * num_states)
        delay = sparse.eye_array(horizon * num_states, k=-num_states)
        start = np.pad(self.initial, (0, (horizon - 1) * num_states))
        return leaving @ self.q == start + delay @ arrivals

    def maximize(self, rewards: Any, constraints: list[Any]) -> PrimalSolution | None:
        """The best occupancy for `rewards` [S, A] or [H, S, A]; None if none is feasible."""
        cp = self.cp
        rewards = np.broadcast_to(np.asarray(rewards, np.float64), self.playable.shape)
        earned = rewards[self.playable]
        unit = np.abs(earned).max() or 1
        problem = cp.Problem(cp.Maximize(earned / unit @ self.q), constraints)
        if not _solve(cp, problem):
            return None
        occupancy = np.zeros(self.playable.shape)
        occupancy[self.playable] = np.maximum(self.q.value, 0)
        reached = occupancy.sum(-1, keepdims=True) > _UNREACHED
        policy = distributions(np.where(reached, occupancy, self.available))
        return PrimalSolution(float(unit * problem.value), occupancy, policy)


def summing(groups: np.ndarray, size: int) -> sparse.csr_array:
    """The matrix that adds entry i of a vector to entry `groups[i]` of the result."""
    entries = np.arange(len(groups))
    return sparse.csr_array((np.ones(len(groups)), (groups, entries)), (size, len(groups)))


def _solve(cp: Any, problem: Any) -> bool:
    """Whether the program is feasible."""
    for step in _STEPS:
        with warnings.catch_warnings(), contextlib.suppress(cp.SolverError):
            # Our tolerances are so strict that a solution which just misses them is good enough.
            warnings.filterwarnings("ignore", "Solution may be inaccurate")
            problem.solve(cp.CLARABEL, warm_start=False, max_step_fraction=step, **_SETTINGS)
        if problem.status in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
            return True
        if problem.status in (cp.INFEASIBLE, cp.INFEASIBLE_INACCURATE):
            return False
    raise RuntimeError(
        "Clarabel could not solve this program, which is too ill-conditioned. rl.solve and "
        "rl.certify need no solver."
    )
