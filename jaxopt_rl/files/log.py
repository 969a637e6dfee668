"""A log as counts, and the policy that it certifies, in the log's own labels and units."""

import dataclasses

import jax
import numpy as np

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.tabular.certificate import check_has_set
from jaxopt_rl.agents.tabular.confident import ConfidentAgent
from jaxopt_rl.agents.tabular.ucrl import kl_ucrl
from jaxopt_rl.agents.tabular.value_bounds import AnyCounts, checked, safest_plan, value_bounds
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.planning.induction import Plan


@dataclasses.dataclass(frozen=True)
class BestPolicy:
    """`lower <= V^policy <= V* <= upper`, in the log's units, if rewards lie in `reward_range`."""

    policy: np.ndarray = dataclasses.field(repr=False)  # [H, S], as indices of the log's names
    lower: float  # at the start
    upper: float
    reward_range: tuple[float, float]
    lower_values: np.ndarray = dataclasses.field(repr=False)  # [H + 1, S]
    upper_values: np.ndarray = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Log:
    """A log of transitions, from `rl.load_log`. `best_policy` gives the policy that it certifies.

    Attributes:
        counts: for `rl.pessimistic_plan` and `rl.value_bounds`, with rewards mapped to [0, 1]. A
            small log has an `rl.Counts`. A large one keeps only what it has seen, and shows its
            `visits` and `mean_rewards`.
        spec: its budget covers the log.
        state_names: the label of each index. After the log's own come "(end)", if episodes may
            end, and "(unseen)", which stands for every state that the log does not show.
        action_names: likewise.
        reward_range: what was mapped to [0, 1]. It holds 0 if episodes may end.
        range_observed: whether that range is the log's own, since none was given.
        num_starts: the number of episodes whose first states make `spec.initial`, or None if the
            start was given.
    """

    counts: AnyCounts = dataclasses.field(repr=False)
    spec: Spec = dataclasses.field(repr=False)
    state_names: tuple[str, ...] = dataclasses.field(repr=False)
    action_names: tuple[str, ...]
    reward_range: tuple[float, float]
    range_observed: bool
    num_starts: int | None

    def best_policy(self, agent: Agent | None = None) -> BestPolicy:
        """`rl.pessimistic_plan` of the log, with its `rl.value_bounds` in the log's units.

        The bounds are for the start `spec.initial`, and do not cover the error of estimating that
        start. V* is the best value that the log's actions allow, each in any state.

        Args:
            agent: gives the confidence sets, by default `rl.agents.kl_ucrl()`. A `scale` below 1
                chooses the policy more boldly, but the bounds still use a scale of 1. Only at
                `scale=0` is `lower` the plug-in value, which is no bound.

        Returns:
            A record with the `policy` [H, S], the start values `lower` and `upper`, the
            `reward_range` that they assume, and `lower_values` and `upper_values` [H + 1, S].
        """
        agent = check_has_set("best_policy", kl_ucrl() if agent is None else agent)
        if agent.known_rewards:
            raise ValueError("A log's rewards are estimated, so it needs known_rewards=False.")
        if agent.pooled not in (None, self.spec.stationary):
            raise ValueError("A log's stages are pooled by load_log(pooled=), not by the agent.")
        agent, counts = checked("best_policy", agent, self.counts, self.spec)
        policy, planned = _policy_and_values(agent, counts, self.spec)
        bounds = value_bounds(agent, counts, self.spec, Plan(policy))
        lower = np.pad(planned, ((0, 1), (0, 0))) if agent.scale == 0 else bounds.lower_values
        lower, upper = self._in_units(lower), self._in_units(bounds.upper_values)
        start = np.asarray(self.spec.initial, float)
        least, most = (float(np.average(x[0], weights=start)) for x in (lower, upper))
        return BestPolicy(np.asarray(policy), least, most, self.reward_range, lower, upper)

    def by_label(self, policy: np.ndarray) -> dict[str, list[str | None]]:
        """A policy in the log's labels.

        Args:
            policy: actions [H, S].

        Returns:
            For each state in which the log acts, the action at each stage. It is None at a stage
            for which the log has no step from that state.
        """
        acted = np.broadcast_to(np.asarray(self.counts.visits).any(-1), np.shape(policy))
        actions = np.array([*self.action_names, None])[np.where(acted, policy, -1)]
        return {self.state_names[s]: actions[:, s].tolist() for s in np.flatnonzero(acted.any(0))}

    def _in_units(self, values: jax.Array | np.ndarray) -> np.ndarray:
        low, high = self.reward_range
        steps_left = np.arange(self.spec.horizon, -1, -1)[:, None]
        return steps_left * low + (high - low) * np.asarray(values, float)


@jax.jit
def _policy_and_values(
    agent: ConfidentAgent, counts: AnyCounts, spec: Spec
) -> tuple[jax.Array, jax.Array]:
    """Without the Q-values, which for many actions would be far larger than the log."""
    plan = safest_plan(agent, counts, spec)
    return plan.policy, plan.info
