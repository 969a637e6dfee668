"""The main theorem on one plan, with no solver: a model in the set attains the plan's values."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxopt_rl.agents.base import Agent, check_plan, check_spec, unwrapped
from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.agents.epochs import Epoch
from jaxopt_rl.agents.tabular import sets
from jaxopt_rl.agents.tabular.confident import ConfidentAgent
from jaxopt_rl.confidence.base import defines
from jaxopt_rl.core.tables import dot, einsum
from jaxopt_rl.mdp.interface import Spec, at_ends
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.planning.induction import Plan, values_of


class Certificate(struct.PyTreeNode):
    """What `certify` finds. Values are for rewards in [0, 1], as a plan's are."""

    ok: Bool[Array, ""]  # whether the next three are within rounding of what the theorem says
    gap: Float[Array, ""]  # the planned start value, less what the policy earns in `model`
    slack: Float[Array, ""]  # the least `radius - divergence` of a visited row, or inf
    residual: Float[Array, ""]  # the largest `|Q - r+ - model.V|`, also where the policy never goes
    model: Float[Array, "H S A S"]
    occupancy: Float[Array, "H S A"]  # of the policy, in `model`


def check_has_set(what: str, agent: Agent) -> ConfidentAgent:
    agent = unwrapped(agent)
    if not isinstance(agent, ConfidentAgent):
        raise ValueError(
            f"{what} needs an agent with a confidence set, such as rl.agents.ucrl2() or any from "
            f"rl.agents.optimistic, not {type(agent).__name__}."
        )
    return agent


def check_counts(state: Counts, spec: Spec, pooled: bool | None) -> None:
    """Refuse a state that is not one run's counts in this MDP."""
    check_spec(spec)
    if not isinstance(state, Counts):
        raise ValueError(
            f"state must be an rl.Counts, such as a result's .state, not {type(state).__name__}."
        )
    expected = jax.eval_shape(lambda: Counts.create(spec, pooled).sparse()).shape
    if state.sparse().shape != expected:
        raise ValueError(
            f"state holds counts of shape {state.sparse().shape}, but one run of this agent in "
            f"this MDP has {expected}. Check that pooled= matches. From a batch of runs, pick one "
            "with jax.tree.map."
        )


def check_exact(what: str, agent: Agent, state: Any, spec: Spec) -> tuple[ConfidentAgent, Counts]:
    """The agent and the counts behind its plan, if the main theorem is about them."""
    state = state.planned_from if isinstance(state, Epoch) else state
    agent = check_has_set(what, agent)
    if agent.bonus != "exact":
        raise ValueError(
            f'{what} needs bonus="exact": no model in the set need attain the values of '
            f'bonus="{agent.bonus}".'
        )
    check_unconstrained(what, spec)
    check_counts(state, spec, agent.pooled)
    return agent, state


def check_unconstrained(what: str, spec: Spec) -> None:
    check_spec(spec)
    if spec.continuing:
        raise ValueError(f"{what} needs stages, and a continuing MDP has none.")
    if spec.costs is not None:
        raise ValueError(
            f"{what} would ignore the constraint. If you mean that, take the spec of "
            "mdp.replace(costs=None, limit=None)."
        )


def certify(agent: Agent, state: Any, spec: Spec, plan: Plan) -> Certificate:
    """Build the optimistic model behind `plan`, and check the plan against it.

    Each row of the model is the set's maximizer for the plan's next values, as in extended value
    iteration. `ok` says that every row is a distribution with a divergence of at most
    `1.0001 radius + 1e-5`, that `|gap| <= 1e-5 H^2`, and that `residual <= 1e-4 H`.

    That no model in the set does better rests on the maximizer, which `rl.primal.optimistic` checks
    independently. This function composes with `jit` and `vmap`.

    Args:
        agent: one with `bonus="exact"`, whose set has a `maximizer` and a `divergence`.
        state: the counts that `plan` was made from.
        spec: with the run's budget, which sets the widths.
        plan: the agent's.

    Returns:
        A record. `gap` is the planned start value, less what the policy earns in `model`
        [H, S, A, S], where it has the `occupancy` [H, S, A]. `slack` is the least
        `radius - divergence` of a visited row. `residual` is the largest error in
        `Q = r+ + model.V`, also where the policy never goes.
    """
    agent, state = check_exact("certify", agent, state, spec)
    shape = spec.horizon, spec.num_states, spec.num_actions
    check_size("The certificate's model", *shape, spec.num_states)
    check_plan(spec, plan)
    for method in "maximizer", "divergence":
        if not defines(agent.confidence, method):
            raise ValueError(f"certify needs {type(agent.confidence).__name__} to define {method}.")
    return _certify(agent, state, spec, plan)


@jax.jit
def _certify(agent: ConfidentAgent, state: Counts, spec: Spec, plan: Plan) -> Certificate:
    assert plan.q_values is not None
    available = jnp.broadcast_to(spec.available, plan.q_values.shape)
    values = values_of(plan, spec)
    ahead = values[1:]
    model, rewards, slack, feasible = lax.map(
        lambda stage: _best_rows(agent, state.at(stage), spec, ahead[stage], stage),
        jnp.arange(spec.horizon),
    )
    occupancy = _roll_forward(spec, model, plan.policy)
    gap = dot(spec.initial, values[0]) - (occupancy * rewards).sum()
    errors = plan.q_values - rewards - einsum("hsat,ht->hsa", model, ahead)
    residual = jnp.where(available, jnp.abs(errors), 0).max()
    ok = (
        (feasible & (available | (occupancy == 0))).all()
        & (jnp.abs(gap) <= 1e-5 * spec.horizon**2)
        & (residual <= 1e-4 * spec.horizon)
    )
    return Certificate(ok, gap, slack.min(), residual, model, occupancy)


def _best_rows(
    agent: ConfidentAgent, here: Counts, spec: Spec, values: Array, stage: Array
) -> tuple[Array, Array, Array, Array]:
    """One stage's model, its optimistic rewards, and each row's slack and feasibility."""
    confidence, seen = agent.confidence, at_ends(spec, False, here.visits > 0)
    center, radius = sets.centers(confidence, here), agent.radius(here, spec)
    model = agent.best_rows(here, spec, values)
    spent = jax.vmap(jax.vmap(confidence.divergence))(model, center)
    slack = jnp.where(seen, radius - spent, jnp.inf)
    distribution = (model.min(-1) >= 0) & (jnp.abs(model.sum(-1) - 1) <= 1e-5)
    feasible = distribution & (slack >= -1e-4 * radius - 1e-5)
    return model, agent.upper_rewards(here, spec, stage), slack, feasible


def _roll_forward(spec: Spec, model: Array, policy: Array) -> Float[Array, "H S A"]:
    chances = jax.nn.one_hot(policy, spec.num_actions) if policy.ndim == 2 else policy

    def stage(states: Array, tables: tuple[Array, Array]) -> tuple[Array, Array]:
        pairs = states[:, None] * tables[0]
        return einsum("sa,sat->t", pairs, tables[1]), pairs

    return lax.scan(stage, spec.initial, (chances, model))[1]
