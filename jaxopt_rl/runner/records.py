"""From one recorded episode to the next, and what is recorded there."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxopt_rl.agents.base import recommends
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import valid_rows
from jaxopt_rl.runner.diagnostics import Diagnostics, Ledger
from jaxopt_rl.runner.episodes import Learner, Outcome
from jaxopt_rl.runner.faults import BAD_RECOMMENDATION

Measure = Callable[..., dict[str, Any]]
Tally = Callable[[Outcome, MDP], dict[str, Any]]


class Progress(struct.PyTreeNode):
    """All that a run carries from one episode to the next."""

    state: Any  # the agent's
    regret: Sum
    ledger: Ledger | None  # with diagnostics
    tallies: dict[str, Sum] = struct.field(default_factory=dict)
    violations: dict[str, Sum] = struct.field(default_factory=dict)  # under a constraint
    position: Int[Array, ""] | None = None  # in a continuing MDP

    @classmethod
    def create(cls, key: Array, learner: Learner, diagnostics: bool, tally: Tally | None) -> Self:
        if diagnostics and learner.spec.continuing:
            raise ValueError(
                "Diagnostics are the terms of an episodic bound, so a continuing MDP has none."
            )
        (state, position), tallies = learner.start(key), {}
        if tally:
            shapes = jax.eval_shape(
                lambda: _tallied(learner.play(key, state, 0, position)[1], learner, tally)
            )
            tallies = {name: Sum.zeros(x.shape) for name, x in shapes.items()}
        violations = {name: Sum.zeros() for name in _violations(learner.spec.limit)}
        ledger = Ledger.create() if diagnostics else None
        return cls(state, Sum.zeros(), ledger, tallies, violations, position)


def _violations(excess: Array | None) -> dict[str, Array]:
    return {} if excess is None else {"violation": jnp.maximum(excess, 0), "net_violation": excess}


def _added(sums: dict[str, Sum], terms: dict[str, Array]) -> dict[str, Sum]:
    return {name: total.add(terms[name]) for name, total in sums.items()}


class Record(struct.PyTreeNode):
    regret: Float[Array, ""]
    diagnostics: Diagnostics | None
    extras: dict[str, Array]  # what the agent or the setting adds
    measures: dict[str, Array]  # with the tallies
    fault: Int[Array, " 2"]  # the episode since the last record in which the run broke, and why

    def variables(self) -> dict[str, Array]:
        """By name, all but the measures. The regret comes first."""
        diagnostics = vars(self.diagnostics) if self.diagnostics else {}
        return {"regret": self.regret, **diagnostics, **self.extras}


def play(
    key: Array,
    learner: Learner,
    progress: Progress,
    span: Any,
    measure: Measure | None,
    tally: Tally | None,
    kept: ArrayLike = True,
) -> tuple[Progress, Record]:
    """Play the episodes in `range(*span)`. They are data, so one program serves any number.

    A record that is not `kept` leaves no trace, so that a run may pause anywhere.
    """

    def episode(number: Array, carried: tuple[Progress, Array, Array]) -> tuple[Any, ...]:
        before, broke_in, cause = carried
        state, outcome = learner.play(key, before.state, number, before.position)
        ledger = before.ledger
        if ledger is not None:
            # Diagnostics plan again, so that they cannot change how the played plan is rounded.
            plan = learner.plan(key, before.state, number).replace(policy=outcome.plan.policy)
            given = learner.agent, before.state, learner.spec, learner.mdp
            ledger = ledger.add(*given, plan, outcome.trajectory)
        tallies = _added(before.tallies, _tallied(outcome, learner, tally) if tally else {})
        violations = _added(before.violations, _violations(outcome.excess))
        position = None if before.position is None else outcome.trajectory.states[-1]
        sound = ~jnp.isnan(before.regret.total)
        return (
            Progress(
                state, before.regret.add(outcome.regret), ledger, tallies, violations, position
            ),
            jnp.where(sound, number + 1, broke_in),
            jnp.where(sound, outcome.fault, cause),
        )

    start = progress, jnp.int32(0), jnp.int32(0)
    progress, broke_in, cause = lax.fori_loop(span[0], span[1], episode, start)
    extras = {name: x.total for name, x in progress.violations.items()}
    if recommends(learner.agent):
        extras |= _recommended(key, learner, progress.state, span[1])
        breaks = kept & jnp.isnan(extras["simple_regret"]) & ~jnp.isnan(progress.regret.total)
        broke_in = jnp.where(breaks, span[1], broke_in)
        cause = jnp.where(breaks, BAD_RECOMMENDATION, cause)
        total = jnp.where(breaks, jnp.nan, progress.regret.total)
        progress = progress.replace(regret=progress.regret.replace(total=total))
    sums = {name: x.total for name, x in progress.tallies.items()}
    broken = jnp.isnan(progress.regret.total)
    extras, sums = jax.tree.map(lambda x: jnp.where(broken, jnp.nan, x), (extras, sums))
    measures = measured(key, learner, progress.state, span[1], measure) if measure else {}
    if both := measures.keys() & sums.keys():
        raise ValueError(f"measure and tally both return the name '{min(both)}'.")
    diagnostics = progress.ledger.read() if progress.ledger else None
    fault = jnp.stack([broke_in, cause])
    return progress, Record(progress.regret.total, diagnostics, extras, measures | sums, fault)


def _recommended(key: Array, learner: Learner, state: Any, episode: Array) -> dict[str, Array]:
    mdp, (policy, bound) = learner.mdp, learner.recommend(key, state, episode)
    available = jnp.broadcast_to(mdp.available, (mdp.horizon, mdp.num_states, mdp.num_actions))
    error = jnp.where(valid_rows(policy, available).all(), learner.error(policy), jnp.nan)
    return {
        "error_bound": (mdp.reward_range[1] - mdp.reward_range[0]) * bound,
        "simple_regret": error,
    }


def _tallied(outcome: Outcome, learner: Learner, tally: Tally) -> dict[str, Array]:
    return _arrays("tally", tally(outcome, learner.mdp))


def check_measure(measure: Any, name: str = "measure") -> Measure | None:
    if measure is not None and not callable(measure):
        arguments = "(outcome, mdp)" if name == "tally" else "(state, mdp)"
        raise ValueError(f"{name} must be a function of {arguments}, not {measure!r}.")
    return measure


def measured(
    key: Array, learner: Learner, state: Any, episode: Array, measure: Measure
) -> dict[str, Array]:
    named = set(list(inspect.signature(measure).parameters)[2:])
    named -= set(measure.keywords if isinstance(measure, functools.partial) else ())
    keywords: dict[str, Any] = {"episode": episode} if "episode" in named else {}
    if "plan" in named:
        keywords["plan"] = learner.plan(key, state, episode)
    return _arrays("measure", measure(state, learner.mdp, **keywords))


def _arrays(function: str, returned: Any) -> dict[str, Array]:
    if not isinstance(returned, dict):
        raise ValueError(f"{function} must return a dict of numbers or arrays.")
    arrays = {}
    for name, values in returned.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"{function} returned the name {name!r}; use letters, digits and _.")
        try:
            arrays[name] = jnp.asarray(values, float)
        except (TypeError, ValueError):
            raise ValueError(
                f"{function} must return numbers or arrays; '{name}' is neither."
            ) from None
    return dict(sorted(arrays.items()))
