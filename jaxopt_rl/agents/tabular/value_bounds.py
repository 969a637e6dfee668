"""The conjugate, turned round: certified values, and the policy that has the highest."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float

from jaxopt_rl.agents.base import Agent, check_spec
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.epochs import Epoch
from jaxopt_rl.agents.ragged import RaggedCounts, visited
from jaxopt_rl.agents.tabular import sets
from jaxopt_rl.agents.tabular.certificate import check_counts, check_has_set, check_unconstrained
from jaxopt_rl.agents.tabular.confident import LOWER, METHODS, UPPER, ConfidentAgent
from jaxopt_rl.agents.tabular.posteriors import Posterior
from jaxopt_rl.confidence import L1
from jaxopt_rl.core import checks
from jaxopt_rl.core.sums import LONG
from jaxopt_rl.core.tables import at_stage, dot
from jaxopt_rl.engines.xla.meshes import on_any_mesh
from jaxopt_rl.mdp.interface import Spec, stage_axis
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.simulation import as_policy
from jaxopt_rl.planning.induction import Plan, policy_values

AnyCounts = Counts | RaggedCounts


class ValueBounds(struct.PyTreeNode):
    """`lower <= V^pi <= V* <= upper`, for rewards in [0, 1]."""

    lower: Float[Array, ""]  # at the start
    upper: Float[Array, ""]
    lower_values: Float[Array, "H+1 S"]  # at every stage and state; the last row is 0
    upper_values: Float[Array, "H+1 S"]


@on_any_mesh
def value_bounds(agent: Agent, state: Any, spec: Spec, plan: Plan) -> ValueBounds:
    """An interval that holds both the value of `plan.policy` and V*, from the data alone.

    The upper end is the optimistic value. The lower end evaluates the policy in the worst model of
    the same sets, by `Q = r- + center.V - conjugate(-V)`. With probability `1 - delta` it holds
    after every episode of the budget at once, so one may stop as soon as it is narrow enough. The
    notion is that of Dann et al. (2019); these bounds are ours.

    It composes with `jit` and `vmap`, so it can be a measure.

    Args:
        agent: gives the confidence sets, as `rl.agents.kl_ucrl()` does. A `scale` below 1 counts
            as 1, since no smaller set need hold the truth.
        state: an `rl.Counts`, a log's `counts`, or the state of `psrl` or `opsrl`. Any agent may
            have gathered it.
        spec: its `num_episodes` must be at least the number of episodes counted. Traced counts
            that exceed it give NaN.
        plan: any policy's. Only `plan.policy` is read.

    Returns:
        A record with the start values `lower` and `upper`, and `lower_values` and `upper_values`
        [H + 1, S]. They are for rewards in [0, 1]: with `low, high = mdp.reward_range`, a start
        value v is `H low + (high - low) v` in the MDP's units.

    Example:
        >>> spec = rl.Spec.create(num_states=2, num_actions=1, horizon=400, num_episodes=1)
        >>> log = rl.Trajectory.from_steps(spec, [0] * 401, [0] * 400, [0.5] * 400)
        >>> counts, plan = rl.Counts.create(spec).update(log), rl.Plan(jnp.zeros((400, 2), int))
        >>> bounds = rl.value_bounds(rl.agents.ucrl2(), counts, spec, plan)
        >>> print(bounds.lower < 200 < bounds.upper)
        True
    """
    agent, counts = checked("value_bounds", agent, state, spec)
    if not isinstance(plan, Plan):
        raise ValueError(f"plan must be an rl.Plan(policy), not {type(plan).__name__}.")
    return _bounds(agent, counts, spec, as_policy(spec, plan.policy))


@on_any_mesh
def pessimistic_plan(agent: Agent, counts: Any, spec: Spec) -> Plan:
    """The policy whose certified value is highest: the safest choice from a fixed log.

    It maximizes under `Q = r- + center.V - conjugate(-V)`, and takes a row without visits at its
    worst. It composes with `jit` and `vmap`.

    Args:
        agent: gives the confidence sets, as for `rl.value_bounds`. Its Q-values are certified only
            if its `scale` is at least 1; 0 plans in the observed frequencies, with any set.
        counts: an `rl.Counts`, a log's `counts`, or the state of `psrl`.
        spec: its `num_episodes` must be at least the number of episodes counted. Traced counts
            that exceed it give NaN, and the action -1.

    Returns:
        An `rl.Plan`, with Q-values for rewards in [0, 1]. Of the actions that certify the same, it
        prefers one that was tried, then the best in the observed frequencies, then the first.

    Example:
        >>> spec = rl.Spec.create(num_states=1, num_actions=2, horizon=1, num_episodes=1001)
        >>> actions, rewards = [0] + [1] * 1000, [1.0] + [0.5] * 1000  # one lucky try of action 0
        >>> counts = rl.Counts.from_transitions(spec, [0] * 1001, actions, rewards, [0] * 1001)
        >>> print(rl.pessimistic_plan(rl.agents.ucrl2(), counts, spec).policy)
        [[1]]
    """
    agent, counts = checked("pessimistic_plan", agent, counts, spec)
    return _pessimistic(agent, counts, spec)


def checked(what: str, agent: Agent, state: Any, spec: Spec) -> tuple[ConfidentAgent, AnyCounts]:
    """The agent and the counts, if they and the spec can certify a value."""
    agent = check_has_set(what, agent)
    if agent.bonus == "leading":
        raise ValueError(f'{what} needs bonus="exact" or "bound": "leading" bounds nothing.')
    state = state.learned if isinstance(state, Epoch) else state
    counts = state.counts if isinstance(state, Posterior) else state
    if isinstance(counts, RaggedCounts):
        _check_ragged(agent, counts, spec)
    else:  # a log's stages may be kept apart, though the agent would have pooled them
        by_stage = isinstance(counts, Counts) and agent.pooled is None and counts.sparse().ndim == 4
        check_counts(counts, spec, False if by_stage else agent.pooled)
    check_unconstrained(what, spec)
    clipped = isinstance(state, Posterior) and state.squares is None and spec.noisy_rewards
    if clipped and not agent.known_rewards:
        raise ValueError(
            f'{what} cannot use these rewards: under reward_prior="beta" they are coin flips, '
            "which Gaussian noise biases. Leave reward_prior out, or pass known_rewards=True."
        )
    slots, budget = _slots(counts), spec.num_episodes * spec.horizon
    if not checks.traced(slots) and sum(np.asarray(x).sum() for x in slots) > budget:
        raise ValueError(
            f"The counts hold more than spec.num_episodes = {spec.num_episodes:,} episodes, which "
            "is all that the widths cover. Use a spec with the whole budget."
        )
    return agent, counts


def _check_ragged(agent: ConfidentAgent, counts: RaggedCounts, spec: Spec) -> None:
    check_spec(spec)
    by_stage = agent.pooled is None and len(counts.shape) == 3
    stages = stage_axis(spec, False if by_stage else agent.pooled)
    if counts.shape != (expected := (*stages, spec.num_states, spec.num_actions)):
        raise ValueError(
            f"The counts have rows of shape {counts.shape}, but this agent and spec need "
            f"{expected}. Pass the log's own spec, and leave out the agent's pooled=."
        )
    if agent.known_rewards:
        raise ValueError("A log's rewards are estimated, so it needs known_rewards=False.")
    if sets.weighs_every_state(agent.confidence, METHODS[agent.bonus]):
        check_size(
            f'{type(agent.confidence).__name__} with bonus="{agent.bonus}" weighs every state in '
            "every row. Take kl_ucrl, ucrl2, ucrl2b or chi2_ucrl as they come, or "
            'forward_kl_ucrl(bonus="bound"), since this log',
            sum(block.visits.size for block in counts.blocks),
            spec.num_states,
        )


def _slots(counts: AnyCounts) -> list[Array]:
    return [x.sparse() for x in ([counts] if isinstance(counts, Counts) else counts.blocks)]


def _beyond_budget(counts: AnyCounts, spec: Spec) -> Array:
    """For traced counts. Their sum may overflow int32, and float32 rounds past 2^24."""
    budget = float(spec.num_episodes * spec.horizon)
    steps = jnp.stack([x.astype(float).sum() for x in _slots(counts)]).sum()
    return steps > budget * (1 if budget < 2**24 else 1.001)


def safest_plan(agent: ConfidentAgent, counts: AnyCounts, spec: Spec) -> Plan:
    """The pessimistic plan, with its values [H, S] as `info`.

    Scant data certify the same floor for every action, so the plug-in model chooses among ties.
    """

    def candidates(q_values: Array, stage: Array) -> tuple[Array, Array]:
        values = q_values.max(-1)
        best = q_values >= values[:, None] - 4 * jnp.finfo(values.dtype).eps * jnp.nanmax(values)
        tried = best & visited(counts, stage)
        return values, jnp.where(tried.any(-1, keepdims=True), tried, best)

    plan = agent.extreme_plan(LOWER, None, counts, spec, summary=candidates)
    values, allowed = plan.info
    plug_in = agent.replace(scale=0, confidence=L1(), bonus="bound")
    policy = plug_in.extreme_plan(LOWER, None, counts, spec.replace(available=allowed)).policy
    return Plan(jnp.where(jnp.isnan(values), -1, policy), plan.q_values, values)


@jax.jit
def _pessimistic(agent: ConfidentAgent, counts: AnyCounts, spec: Spec) -> Plan:
    plan, beyond = safest_plan(agent, counts, spec), _beyond_budget(counts, spec)
    assert plan.q_values is not None
    return Plan(jnp.where(beyond, -1, plan.policy), jnp.where(beyond, jnp.nan, plan.q_values))


def bounds_of(agent: ConfidentAgent, counts: AnyCounts, spec: Spec, policy: Array) -> ValueBounds:
    def played(q_values: Array, stage: Array) -> Array:
        actions = at_stage(policy, stage, policy.ndim - 1)
        return policy_values(q_values, actions, at_stage(spec.available, stage, 2))

    agent = agent.certifying()
    worst = agent.extreme_plan(LOWER, None, counts, spec, policy, played)
    best = agent.extreme_plan(UPPER, None, counts, spec, summary=lambda q, _: q.max(-1))
    lower, upper = (jnp.pad(plan.info, ((0, 1), (0, 0))) for plan in (worst, best))
    if spec.horizon > LONG:  # the values are so large that their last digits matter
        rounding = 4 * jnp.finfo(upper.dtype).eps
        lower, upper = lower * (1 - rounding), upper * (1 + rounding)
    return ValueBounds(dot(spec.initial, lower[0]), dot(spec.initial, upper[0]), lower, upper)


@jax.jit
def _bounds(agent: ConfidentAgent, counts: AnyCounts, spec: Spec, policy: Array) -> ValueBounds:
    bounds, beyond = bounds_of(agent, counts, spec, policy), _beyond_budget(counts, spec)
    return jax.tree.map(lambda x: jnp.where(beyond, jnp.nan, x), bounds)
