"""Episodes whose plan is kept, so that it is checked and evaluated once in each epoch."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.epochs import Epochs, KeptPlan
from jaxopt_rl.core.branches import when
from jaxopt_rl.planning.induction import Plan
from jaxopt_rl.runner.settings.base import Played, Setting, Sums
from jaxopt_rl.runner.settings.episodic import Episodic


class Score(NamedTuple):
    epoch: Array  # of the plan that has this score. No plan has the number 0.
    fault: Array
    sums: Sums


class Kept(Setting):
    """Its carry is the last plan's `Score`."""

    setting: Episodic

    @property
    def sums(self) -> tuple[str, ...]:
        return self.setting.sums

    def start(self, key: Array | None) -> Score:
        return Score(jnp.int32(0), jnp.int32(0), {name: jnp.zeros(()) for name in self.sums})

    def resumed(self, carry: Score) -> Score:
        return self.start(None)

    def checked(self, agent: Agent, plan: Any) -> Plan:
        return self.setting.checked(agent, plan)

    def evaluate(self, policy: Array) -> Sums:
        return self.setting.evaluate(policy)

    def play(self, key: Array, carry: Score, plan: KeptPlan) -> Played:
        epoch = jnp.asarray(plan.epoch)
        score = when(epoch != carry.epoch, lambda _: Score(epoch, *self.setting.score(plan)), carry)
        return Played(score, self.setting.follow(key, plan), score.fault, score.sums)


def keeping(setting: Setting, agent: Agent) -> Setting:
    """A subclass of `Epochs` may change the policy without counting a new epoch."""
    kind = type(agent)
    is_kept = isinstance(setting, Episodic) and (kind.plan, kind.update) == (
        Epochs.plan,
        Epochs.update,
    )
    return Kept(setting) if is_kept else setting  # type: ignore[arg-type]
