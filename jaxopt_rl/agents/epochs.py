"""Planning rarely, as UCRL2 does (Jaksch, Ortner & Auer 2010), around any agent."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int

from jaxopt_rl.agents.base import Agent, Audit, Demanding, Recommendation, Wrapper, updated
from jaxopt_rl.agents.growth import Rule, rules_for
from jaxopt_rl.agents.slots import with_lists, without_lists
from jaxopt_rl.core import checks
from jaxopt_rl.core.branches import when
from jaxopt_rl.core.threefry import subkey
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.induction import Plan

A = TypeVar("A", bound=Agent)


class KeptPlan(Plan):
    """A plan with its number, by which the runner knows that it has evaluated it before."""

    epoch: Int[Array, ""] | None = None


class Epoch(struct.PyTreeNode):
    """The state of `Epochs`. Any other attribute, and any item, is that of `learned`."""

    learned: Any  # the agent's own state
    plan: Any
    epochs: Int[Array, ""]  # how many plans were made
    rules: list[Rule]
    snapshot: Any  # of `learned` when the plan was made, or None if nothing will ask for it

    @property
    def planned_from(self) -> Any:
        """The agent's state when the plan was made."""
        return with_lists(self.snapshot, self.learned)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "learned":
            raise AttributeError(name)
        return getattr(self.learned, name)

    def __getitem__(self, index: Any) -> Any:
        return self.learned[index]


class Epochs(Wrapper, Demanding, trusted=True):
    """An agent that keeps its plan until its data have grown by the factor `growth`.

    Between plans an episode costs a rollout and an update, and regret is still exact. A tabular
    agent plans again after an episode in which some row's count reached `max(1, ceil(growth n))`,
    where n was its count at the last plan. A linear agent, whose state holds an
    `rl.linear.Ellipsoid` or `Regression`, does so once some determinant has grown by `growth`. A
    built-in agent's option `replan` is this wrapper.

    Attributes:
        agent: the one that learns and plans. Its `update` gets every episode, and its `plan` gets
            the number of episodes so far. The state has its state as `learned`, and the number of
            its plans as `epochs`.
        growth: a number above 1.

    Example:
        >>> agent, mdp = rl.Epochs(rl.agents.ucbvi()), rl.MDP.from_arrays([[0]], [[1]], horizon=1)
        >>> print(rl.run(jax.random.key(0), agent, mdp, num_episodes=10).state.epochs)
        5
    """

    growth: ArrayLike = 2.0

    def init(self, key: Array, spec: Spec) -> Epoch:
        self._check_options()
        learned = self.agent.init(key, spec)
        if not spec.continuing and hasattr(learned, "epochs"):
            raise ValueError(
                f"rl.Epochs counts its plans as `state.epochs`, which would hide that of "
                f"{type(self.agent).__name__}'s own state. Rename that field."
            )
        rules = rules_for(self.agent, learned, spec)
        kind = type(self.agent)
        explains = kind.bonuses is not Agent.bonuses or kind.audit is not Agent.audit
        snapshot = learned if explains and not spec.continuing else None
        state = Epoch(learned, None, jnp.int32(1), rules, snapshot)
        plan, rules, snapshot = self._begin(key, state, spec, jnp.int32(0))
        return state.replace(plan=plan, rules=rules, snapshot=snapshot)

    def plan(self, key: Array, state: Epoch, spec: Spec, episode: Array) -> Any:
        plan = state.plan
        if not isinstance(plan, Plan):
            return plan
        return KeptPlan(plan.policy, plan.q_values, plan.info, plan.converged, state.epochs)

    def update(
        self, key: Array, state: Epoch, spec: Spec, episode: Array, trajectory: Any
    ) -> Epoch:
        learned = updated(self.agent, key, state.learned, spec, episode, trajectory, state.plan)
        rules, ended = zip(*(rule.after(learned, trajectory) for rule in state.rules), strict=True)
        due = jnp.stack(ended).any()
        state = state.replace(learned=learned, epochs=state.epochs + due)
        plan, renewed, snapshot = when(
            due,
            lambda old: self._begin(key, state.replace(rules=old[1]), spec, episode + 1),
            (state.plan, list(rules), state.snapshot),
        )
        return state.replace(plan=plan, rules=renewed, snapshot=snapshot)

    def _begin(
        self, key: Array, state: Epoch, spec: Spec, episode: Array
    ) -> tuple[Any, list[Rule], Any]:
        plan = self.agent.plan(subkey(key, 1), state.learned, spec, jnp.asarray(episode))
        snapshot = None if state.snapshot is None else without_lists(state.learned)
        renewed = [rule.renewed(state.learned, self.growth) for rule in state.rules]
        return jax.tree.map(jnp.asarray, (plan, renewed, snapshot))

    def continuing(self) -> "Epochs":
        return self

    def recommend(self, key: Array, state: Epoch, spec: Spec, episode: Array) -> Recommendation:
        return self.agent.recommend(key, state.learned, spec, episode)

    def audit(self, state: Epoch, spec: Spec, values: Array, mdp: MDP) -> Audit | None:
        return self.agent.audit(state.planned_from, spec, values, mdp)

    def bonuses(self, state: Epoch, spec: Spec, plan: Plan) -> Array:
        return self.agent.bonuses(state.planned_from, spec, plan)

    def check(self, mdp: MDP, budget: int) -> None:
        self._check_options()
        if isinstance(self.agent, Demanding):
            self.agent.check(mdp, budget)

    def caveats(self, mdp: MDP) -> list[str]:
        return self.agent.caveats(mdp)

    def pools_stages(self, spec: Spec) -> bool | None:
        return self.agent.pools_stages(spec)

    def _check_options(self) -> None:
        if not isinstance(self.agent, Agent):
            raise ValueError(f"rl.Epochs takes an rl.Agent, not {self.agent!r}.")
        checks.number("growth", self.growth, 1, strict=True)


def replanning(agent: A, replan: ArrayLike | None) -> A | Epochs:
    """For the option that the built-in agents share."""
    if replan is None:
        return agent
    return Epochs(agent, checks.number("replan", replan, 1, strict=True))
