"""`solve`, `evaluate` and `occupancy`, in whichever setting an MDP is."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxopt_rl.core import checks
from jaxopt_rl.core.tables import dot, einsum
from jaxopt_rl.engines.xla.meshes import on_any_mesh
from jaxopt_rl.mdp import long_run
from jaxopt_rl.mdp.continuing import UNSETTLED, precisely, verdict
from jaxopt_rl.mdp.model import MDP, check_single
from jaxopt_rl.mdp.simulation import as_policy, valid_rows
from jaxopt_rl.planning.constrained import MAX_PASSES, constrained_optimum
from jaxopt_rl.planning.exact import (
    Solution,
    best_solution,
    follow,
    policy_solution,
    stage_occupancy,
)


@on_any_mesh
def solve(mdp: MDP) -> Solution:
    """The optimal values, and an optimal policy.

    Backward induction on `Q_h = r + P V_{h+1}`, which prefers the first action. Above 256 stages
    its sums are compensated, so that it keeps float32's accuracy at any horizon. It composes with
    `jit`, `vmap` and `grad`.

    Under a constraint it searches over lambda, and in a continuing MDP it iterates over policies,
    in float64 unless it is traced. Neither has a `grad`. If either does not converge, that is
    an error or, if traced, a NaN value.

    Args:
        mdp: one MDP.

    Returns:
        A record in the MDP's reward units: the start `value`; `values` [H + 1, S]; `q_values`
        [H, S, A], which are -inf where an action is unavailable; and the `policy` [H, S].
        Under a constraint the policy is probabilities [H, S, A], and `cost` is its expected cost.
        In a continuing MDP, `value` is the gain, `gains` [S] is that from each state, `bias` [S]
        has a long-run mean of 0, and `q_values` are `r + P bias`.

    Example:
        >>> print(f"{rl.solve(rl.envs.river_swim()).value:.4f}")
        3.3973
    """
    check_single(mdp, "solve")
    if mdp.is_continuing:
        found, problem = precisely(_solve_continuing, mdp), UNSETTLED.format(dtype="float64")
    elif mdp.costs is not None:
        found = _solve_constrained(mdp)
        problem = (
            f"The search for the constrained optimum found none in {MAX_PASSES} passes. If the "
            "limit is within rounding of the least cost, raise it a little."
        )
    else:
        return best_solution(mdp)
    if not checks.traced(found) and jnp.isnan(found.value):
        raise ValueError(problem)
    return found


@on_any_mesh
def evaluate(mdp: MDP, policy: Array) -> Solution:
    """The exact values of a policy, whether or not it meets a constraint.

    It has a `grad` in the policy and the model, also in a continuing MDP. There the gain may jump
    where a chance leaves 0, and the gradient is for changes that keep the recurrent classes.

    Args:
        mdp: one MDP.
        policy: actions [H, S] or probabilities [H, S, A]; in a continuing MDP also [S] or [S, A].
            One that is no distribution over the available actions is refused or, if it is traced,
            has NaN values.

    Returns:
        A record like that of `rl.solve`.
    """
    check_single(mdp, "evaluate")
    policy = as_policy(mdp, policy)
    if mdp.is_continuing:
        return precisely(_evaluate_continuing, mdp, policy)
    found = policy_solution(mdp, policy)
    if mdp.costs is None:
        return found
    cost = dot(mdp.initial, follow(mdp, mdp.costs, policy)[0])
    return found.replace(cost=jnp.where(jnp.isnan(found.value), jnp.nan, cost))


@on_any_mesh
def occupancy(mdp: MDP, policy: Array) -> Float[Array, "H S A"]:
    """The probability of each state and action at each stage.

    Args:
        mdp: one MDP.
        policy: actions [H, S] or probabilities [H, S, A].

    Returns:
        An array [H, S, A], in which each stage sums to 1. In a continuing MDP, the one stage holds
        the long-run shares of time.
    """
    check_single(mdp, "occupancy")
    policy = as_policy(mdp, policy)
    if mdp.is_continuing:
        return precisely(_shares_of_time, mdp, policy)
    return stage_occupancy(mdp, policy)


@jax.jit
def _solve_constrained(mdp: MDP) -> Solution:
    return evaluate(mdp, constrained_optimum(mdp).policy)


def _solve_continuing(mdp: MDP) -> Solution:
    best, _, settled, _ = verdict(mdp.dynamics, mdp.rewards, mdp.available, mdp.initial)
    gains, bias = jnp.where(settled, best.gains, jnp.nan), jnp.where(settled, best.bias, jnp.nan)
    return _long_run_solution(mdp, best.policy[None], gains, bias)


@jax.jit
def _evaluate_continuing(mdp: MDP, policy: Array) -> Solution:
    shift = long_run.offset(mdp.rewards, mdp.available)
    rewards = jnp.where(mdp.available, mdp.rewards - shift, 0)
    moves = long_run.moves_of(mdp.dynamics)
    gains, bias, _ = long_run.gain_and_bias(moves, rewards, _chances(mdp, policy))
    unknown = jnp.where(valid_rows(policy[0], mdp.available).all(), 0, jnp.nan)
    return _long_run_solution(mdp, policy, gains + shift + unknown, bias + unknown)


@jax.jit
def _shares_of_time(mdp: MDP, policy: Array) -> Float[Array, "1 S A"]:
    chances = _chances(mdp, policy)
    chain = long_run.Chain.reduced(einsum("sa,sat->st", chances, long_run.moves_of(mdp.dynamics)))
    return (chain.shares(mdp.initial)[:, None] * chances)[None]


def _chances(mdp: MDP, policy: Array) -> Float[Array, "S A"]:
    return jax.nn.one_hot(policy[0], mdp.num_actions) if policy.ndim == 2 else policy[0]


@jax.jit
def _long_run_solution(mdp: MDP, policy: Array, gains: Array, bias: Array) -> Solution:
    """As one stage whose next values are the bias."""
    q_values = jnp.where(mdp.available, mdp.rewards + mdp.dynamics.expect(bias, 0), -jnp.inf)
    values = jnp.stack([gains + bias, bias])
    return Solution(dot(mdp.initial, gains), values, q_values[None], policy, None, gains, bias)
