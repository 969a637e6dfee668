"""Planning under one constraint, with no linear program. The method is ours.

The program in occupancies has the dual `min over lambda >= 0 of lambda limit + V(r - lambda c)`.
Each pass of backward induction gives an occupancy, and so a line under that convex function. The
search keeps one line on each side of the limit and tries the lambda at which they cross. In the end
it mixes the two occupancies so that their cost is the limit.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxopt_rl.core import checks
from jaxopt_rl.core.sums import LONG, sum_of
from jaxopt_rl.core.tables import at_stage, dot, einsum
from jaxopt_rl.mdp.constraint import constraint_tables
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.exact import action_gaps, best_solution, stage_occupancy
from jaxopt_rl.planning.induction import Backup, Plan, backward_induction, check_backup

MAX_PASSES = 64  # about ten are usual
# A warm start moves lambda by these factors, before it tries 0 or infinity.
_NEARBY = 1.001, 1.01, 1.2
T = TypeVar("T")
# From the weights of reward and cost to the best policy, its occupancy and the rewards that it met.
Respond = Callable[[Array, Array], tuple[Array, Array, Array]]


class Search(NamedTuple):
    """The `info` of a constrained plan."""

    value: Float[Array, ""]  # in the planned model
    cost: Float[Array, ""]  # likewise
    multiplier: Float[Array, ""]  # lambda: the reward that one more unit of cost would buy
    feasible: Bool[Array, ""]  # if not, the policy is the cheapest
    passes: Int[Array, ""]


class _Line(NamedTuple):
    found: Bool[Array, ""]
    reward: Float[Array, ""]
    excess: Float[Array, ""]  # cost - limit
    policy: Int[Array, "H S"]
    states: Float[Array, "H S"]  # the chance of being in each

    @property
    def is_broken(self) -> Array:
        return jnp.isnan(self.reward + self.excess)


class _Bracket(NamedTuple):
    under: _Line  # it meets the limit
    over: _Line
    weights: Float[Array, " 2"]  # of reward and cost in the next pass; lambda is their ratio
    bound: Float[Array, ""]  # the least dual value so far
    multiplier: Float[Array, ""]  # the lambda that gave it
    passes: Int[Array, ""]
    done: Bool[Array, ""]

    @property
    def has_both(self) -> Array:
        return self.under.found & self.over.found

    def shares(self) -> tuple[Array, Array]:
        """Of `under` and `over` in the mixture that just meets the limit. Either may be tiny."""
        under, over = self.under, self.over
        both, apart = self.has_both, over.excess - under.excess
        return (
            jnp.where(both, over.excess / apart, under.found),
            jnp.where(both, -under.excess / apart, over.found),
        )

    def mixed(self, of_under: Array, of_over: Array) -> Array:
        safe, bold = self.shares()
        return safe * of_under + bold * of_over


def relative_rounding(horizon: int) -> float:
    """Of an expected sum over an episode. A long one is compensated, so its error does not grow."""
    roundings = 4 * (1 + math.sqrt(horizon)) if horizon <= LONG else 8
    return roundings * float(jnp.finfo(jnp.result_type(float)).eps)


def _pick(test: Array, one: T, other: T) -> T:
    return jax.tree.map(lambda x, y: jnp.where(test, x, y), one, other)


def _tightened(old: _Bracket, line: _Line) -> tuple[_Bracket, Array]:
    """The bracket with a new line on its side of the limit, and whether that line was of use."""
    (for_reward, for_cost), meets = old.weights, line.excess <= 0

    def gains_on(other: _Line) -> Array:
        gained = for_reward * (line.reward - other.reward)
        return ~other.found | (gained > for_cost * (line.excess - other.excess))

    # Once there are two lines, a line that is not above their crossing would only widen them.
    useful = ~old.has_both | (gains_on(old.under) & gains_on(old.over))
    under = _pick((useful & meets) | line.is_broken, line, old.under)
    over = _pick(useful & ~meets, line, old.over)
    multiplier = for_cost / for_reward
    dual = jnp.where(for_reward > 0, line.reward - multiplier * line.excess, jnp.inf)
    bound, best = _pick(dual < old.bound, (dual, multiplier), (old.bound, old.multiplier))
    return old._replace(under=under, over=over, bound=bound, multiplier=best), useful


def _is_finished(bracket: _Bracket, line: _Line, precision: float) -> Array:
    """Whether the mixture has reached the dual bound, or lambda can go no further."""
    under, over, (for_reward, for_cost) = bracket.under, bracket.over, bracket.weights
    size = jnp.maximum(jnp.abs(under.reward), jnp.abs(over.reward))
    reached = bracket.mixed(under.reward, over.reward)
    closed = under.found & (bracket.bound - reached <= precision / 2 * size)
    at_an_end = jnp.where(line.excess <= 0, for_cost == 0, for_reward == 0) & ~bracket.has_both
    return closed | at_an_end | line.is_broken


def _next_weights(bracket: _Bracket, line: _Line) -> Float[Array, " 2"]:
    """Where the two lines cross. Until there are two, lambda moves towards the missing side."""
    under, over, (for_reward, for_cost) = bracket.under, bracket.over, bracket.weights
    meets = line.excess <= 0
    crossing = jnp.stack([over.excess - under.excess, jnp.maximum(over.reward - under.reward, 0)])
    factor = jnp.asarray(_NEARBY)[jnp.minimum(bracket.passes, len(_NEARBY) - 1)]
    nearby = jnp.stack([for_reward, for_cost * jnp.where(meets, 1 / factor, factor)])
    end = jnp.stack([meets, ~meets]).astype(float)
    outward = jnp.where((bracket.passes < len(_NEARBY)) & (for_cost > 0), nearby, end)
    return jnp.where(bracket.has_both, crossing / crossing.max(), outward)


def _search(respond: Respond, spec: Spec, costs: Array, start: ArrayLike, max_passes: int) -> Plan:
    shape = spec.horizon, spec.num_states, spec.num_actions
    precision, limit = relative_rounding(spec.horizon), constraint_of(spec, "A plan")[1]

    def line_for(weights: Array) -> _Line:
        policy, pairs, rewards = respond(weights[0], weights[1])

        def expected(table: Array) -> Array:
            return sum_of((pairs * jnp.broadcast_to(table, shape)).sum((1, 2)))

        excess, rounding = expected(costs) - limit, precision * expected(jnp.abs(costs))
        excess = jnp.where(jnp.abs(excess) <= rounding, 0, excess)
        reward = jnp.where(policy.min() < 0, jnp.nan, expected(rewards))
        return _Line(jnp.array(True), reward, excess, policy, pairs.sum(-1))

    def narrow(old: _Bracket) -> _Bracket:
        line = line_for(old.weights)
        new, useful = _tightened(old, line)
        done = _is_finished(new, line, precision) | ~useful
        return new._replace(weights=_next_weights(new, line), passes=old.passes + 1, done=done)

    zero, no = jnp.zeros(()), jnp.array(False)
    none = _Line(no, zero, zero, jnp.zeros(shape[:2], jnp.int32), jnp.zeros(shape[:2]))
    start = jnp.asarray(start)
    weights = jnp.stack([1.0, jnp.where((start > 0) & jnp.isfinite(start), start, 0)]).astype(float)
    first = _Bracket(none, none, weights, zero + jnp.inf, zero, jnp.int32(0), no)
    last = lax.while_loop(lambda x: ~x.done & (x.passes < max_passes), narrow, first)
    return _plan(last, spec.num_actions, limit)


def _plan(last: _Bracket, num_actions: int, limit: Array) -> Plan:
    """The policy of the mixed occupancy. Where neither goes, the two policies are mixed."""
    under, over = last.under, last.over
    mass = last.mixed(under.states, over.states)

    def part(line: _Line, share: Array) -> Array:
        weight = jnp.where(mass > 0, share * line.states / mass, share)
        return weight[..., None] * jax.nn.one_hot(line.policy, num_actions)

    safe, bold = last.shares()
    policy, value = part(under, safe) + part(over, bold), last.mixed(under.reward, over.reward)
    cost = limit + last.mixed(under.excess, over.excess)
    multiplier = jnp.where(under.found, last.multiplier, jnp.inf)
    info = Search(value, cost, multiplier, under.found, last.passes)
    return Plan(jnp.where(last.done & ~jnp.isnan(value), policy, jnp.nan), None, info, last.done)


def constraint_of(spec: Spec | MDP, user: str) -> tuple[Array, Array]:
    if spec.costs is None or spec.limit is None:
        raise ValueError(
            f"{user} needs an MDP with a constraint: use mdp.with_constraint(costs, limit)."
        )
    return spec.costs, spec.limit


def constrained_plan(
    key: Array | None,
    spec: Spec,
    backup: Backup,
    arrays: Any,
    *,
    costs: Array | None = None,
    start: ArrayLike = 0.0,
    max_passes: int = MAX_PASSES,
) -> Plan:
    """The best plan whose expected cost is at most `spec.limit`, over policies and models at once.

    It is backward induction on `r - lambda c`, and a search over lambda. If no model meets the
    limit, the policy is the cheapest. If the search reaches `max_passes`, the plan's `converged` is
    false and its policy NaN.

    Args:
        key: breaks ties at random. None breaks them towards the first action.
        spec: the agent's, with a constraint.
        backup: a function of `(arrays, next_values, stage)` that returns rewards [S, A], and the
            transitions [S, A, S] that are best for those values. The values may be of any sign.
        arrays: any pytree, such as the agent's counts.
        costs: [S, A] or [H, S, A] to plan with, in place of `spec.costs`.
        start: a guess at lambda, such as the last plan's `info.multiplier`.
        max_passes: of backward induction.

    Returns:
        An `rl.Plan` of probabilities [H, S, A]. Its `info` has the planned `value` and `cost`,
        lambda as `multiplier`, `feasible`, and the number of `passes`.

    Example:
        >>> spec = rl.Spec.create(1, 2, horizon=1, num_episodes=1, costs=[[0.2, 1]], limit=0.4)
        >>> def backup(rewards, next_values, stage):
        ...     return rewards, jnp.ones((1, 2, 1))
        >>> plan = rl.constrained_plan(None, spec, backup, jnp.array([[0.1, 1]]))
        >>> print(f"{plan.info.value:.3f}")
        0.325
    """
    own_costs, limit = constraint_of(spec, "constrained_plan")
    shape = spec.horizon, spec.num_states, spec.num_actions
    check_size("A constrained plan keeps every stage's model, and", *shape, spec.num_states)
    prices = constraint_tables(own_costs if costs is None else costs, limit, shape)[0]

    def respond(for_reward: Array, for_cost: Array) -> tuple[Array, Array, Array]:
        def lagrangian(arrays: Any, next_values: Array, stage: Array) -> tuple[Array, Any]:
            model = backup(arrays, next_values, stage)
            wanted = "rewards [S, A] and transitions [S, A, S]"
            if not (isinstance(model, tuple) and len(model) == 2):
                raise ValueError(f"backup must return {wanted}.")
            rewards, transitions = model
            check_backup(rewards, shape[1:], wanted)
            check_backup(transitions, (*shape[1:], shape[1]), wanted)
            paid = for_reward * rewards - for_cost * at_stage(prices, stage, 2)
            # Rows that are no distributions would give a plan that means nothing.
            sound = (jnp.abs(transitions.sum(-1) - 1) < 1e-3) & (transitions.min(-1) > -1e-6)
            return jnp.where(sound, paid + dot(transitions, next_values), jnp.nan), model

        def forward(states: Array, stage: tuple[Array, Array]) -> tuple[Array, Array]:
            pairs = states[:, None] * jax.nn.one_hot(stage[0], spec.num_actions)
            flow = jnp.where(pairs[..., None] > 0, stage[1], 0)  # an unavailable row may hold NaN
            return einsum("sa,sat->t", pairs, flow), pairs

        plan = backward_induction(key, spec, lagrangian, arrays)
        rewards, transitions = plan.info
        pairs = lax.scan(forward, spec.initial, (plan.policy, transitions))[1]
        return plan.policy, pairs, jnp.where(pairs > 0, rewards, 0)

    return _search(respond, spec, prices, start, checks.integer("max_passes", max_passes))


@jax.jit
def constrained_optimum(mdp: MDP) -> Plan:
    """The search in the true model. Its value is less the unconstrained one, so at most 0.

    The policy is NaN if there is none that meets the limit.
    """
    spec, shape = mdp.spec(1), (mdp.horizon, mdp.num_states, mdp.num_actions)
    costs, _ = constraint_of(spec, "This")
    # Every policy's value for these is its true one less V*, which keeps small differences.
    losses = jnp.where(jnp.broadcast_to(mdp.available, shape), -action_gaps(mdp), 0)

    def respond(for_reward: Array, for_cost: Array) -> tuple[Array, Array, Array]:
        paid = for_reward * losses - for_cost * jnp.broadcast_to(costs, shape)
        policy = best_solution(dataclasses.replace(mdp, rewards=paid)).policy
        return policy, stage_occupancy(mdp, policy), losses

    plan = _search(respond, spec, costs, 0.0, MAX_PASSES)
    sound = plan.converged & plan.info.feasible
    info = plan.info._replace(value=jnp.where(sound, plan.info.value, jnp.nan))
    return plan.replace(policy=jnp.where(sound, plan.policy, jnp.nan), info=info)
