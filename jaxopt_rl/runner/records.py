"""From one recorded episode to the next, and what is recorded there."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from jaxopt_rl.core.sums import Sum
from jaxopt_rl.runner.diagnostics import Diagnostics, Ledger
from jaxopt_rl.runner.episodes import Learner

Measure = Callable[..., dict[str, Any]]


class Progress(struct.PyTreeNode):
    """All that a run carries from one episode to the next."""

    state: Any  # the agent's
    regret: Sum
    ledger: Ledger | None  # with diagnostics

    @classmethod
    def create(cls, key: Array, learner: Learner, diagnostics: bool) -> Self:
        return cls(learner.init(key), Sum.zeros(), Ledger.create() if diagnostics else None)


class Record(struct.PyTreeNode):
    regret: Float[Array, ""]
    diagnostics: Diagnostics | None
    measures: dict[str, Array]
    fault: Int[Array, " 2"]  # the episode since the last record in which the run broke, and why

    def variables(self) -> dict[str, Array]:
        """By name, all but the measures. The regret comes first."""
        return {"regret": self.regret, **(vars(self.diagnostics) if self.diagnostics else {})}


def play(
    key: Array, learner: Learner, progress: Progress, span: Any, measure: Measure | None
) -> tuple[Progress, Record]:
    """Play the episodes in `range(*span)`. They are data, so one program serves any number."""

    def episode(number: Array, carried: tuple[Progress, Array, Array]) -> tuple[Any, ...]:
        before, broke_in, cause = carried
        state, outcome = learner.play(key, before.state, number)
        ledger = before.ledger
        if ledger is not None:
            # A second plan, so that the one played compiles, and rounds, as it does without this.
            plan = learner.plan(key, before.state, number).replace(policy=outcome.plan.policy)
            given = learner.agent, before.state, learner.spec, learner.mdp
            ledger = ledger.add(*given, plan, outcome.trajectory)
        sound = ~jnp.isnan(before.regret.total)
        return (
            Progress(state, before.regret.add(outcome.regret), ledger),
            jnp.where(sound, number + 1, broke_in),
            jnp.where(sound, outcome.fault, cause),
        )

    progress, *fault = lax.fori_loop(
        span[0], span[1], episode, (progress, *jnp.zeros(2, jnp.int32))
    )
    measures = measured(key, learner, progress.state, span[1], measure) if measure else {}
    diagnostics = progress.ledger.read() if progress.ledger else None
    return progress, Record(progress.regret.total, diagnostics, measures, jnp.stack(fault))


def check_measure(measure: Any, name: str = "measure") -> Measure | None:
    if measure is not None and not callable(measure):
        raise ValueError(f"{name} must be a function of (state, mdp), not {measure!r}.")
    return measure


def measured(
    key: Array, learner: Learner, state: Any, episode: Array, measure: Measure
) -> dict[str, Array]:
    named = set(list(inspect.signature(measure).parameters)[2:])
    named -= set(measure.keywords if isinstance(measure, functools.partial) else ())
    keywords: dict[str, Any] = {"episode": episode} if "episode" in named else {}
    if "plan" in named:
        keywords["plan"] = learner.plan(key, state, episode)
    returned = measure(state, learner.mdp, **keywords)
    if not isinstance(returned, dict):
        raise ValueError("measure must return a dict of numbers or arrays.")
    arrays = {}
    for name, values in returned.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"measure returned the name {name!r}; use letters, digits and _.")
        try:
            arrays[name] = jnp.asarray(values, float)
        except (TypeError, ValueError):
            raise ValueError(
                f"measure must return numbers or arrays; '{name}' is neither."
            ) from None
    return dict(sorted(arrays.items()))
