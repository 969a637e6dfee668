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
from jaxtyping import Int

from jaxopt_rl.agents.base import recommends
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.simulation import valid_rows
from jaxopt_rl.runner.diagnostics import Diagnostics, Ledger
from jaxopt_rl.runner.episodes import Learner, Outcome
from jaxopt_rl.runner.faults import BAD_RECOMMENDATION
from jaxopt_rl.runner.settings.episodic import Episodic
from jaxopt_rl.runner.settings.kept import Kept
from jaxopt_rl.runner.variables import VARIABLES

Measure = Callable[..., dict[str, Any]]
Tally = Callable[[Outcome, MDP], dict[str, Any]]


class Progress(struct.PyTreeNode):
    """All that a run carries from one episode to the next."""

    state: Any  # the agent's
    carry: Any  # the setting's
    sums: dict[str, Sum]  # the setting's too. All are NaN once the run is broken.
    tallies: dict[str, Sum]
    ledger: Ledger | None  # with diagnostics

    @classmethod
    def create(cls, key: Array, learner: Learner, diagnostics: bool, tally: Tally | None) -> Self:
        if diagnostics and not isinstance(learner.setting, Episodic | Kept):
            raise ValueError(
                "Diagnostics are the terms of a bound on exact regret in episodes, so a "
                f"{learner.setting.name} MDP has none."
            )
        (state, carry), tallies = learner.start(key), {}
        if tally:
            shapes = jax.eval_shape(
                lambda: _tallied(learner.play(key, state, carry, 0)[2], learner, tally)
            )
            tallies = {name: Sum.zeros(x.shape) for name, x in shapes.items()}
        sums = {name: Sum.zeros() for name in learner.setting.sums}
        return cls(state, carry, sums, tallies, Ledger.create() if diagnostics else None)

    @property
    def broken(self) -> Array:
        return jnp.isnan(self.sums[min(self.sums)].total)

    def breaking(self, where: ArrayLike) -> Self:
        sums = {
            name: x.replace(total=jnp.where(where, jnp.nan, x.total))
            for name, x in self.sums.items()
        }
        return self.replace(sums=sums)


def _added(sums: dict[str, Sum], terms: dict[str, Array]) -> dict[str, Sum]:
    return {name: total.add(terms[name]) for name, total in sums.items()}


class Record(struct.PyTreeNode):
    curves: dict[str, Array]  # the setting's sums, and what a recommendation adds
    diagnostics: Diagnostics | None
    measures: dict[str, Array]  # with the tallies
    fault: Int[Array, " 2"]  # the episode since the last record in which the run broke, and why

    def variables(self) -> dict[str, Array]:
        """All but the measures, in their declared order, which puts the run's score first."""
        found = self.curves | (vars(self.diagnostics) if self.diagnostics else {})
        return {name: found[name] for name in VARIABLES if name in found}


def play(
    key: Array,
    learner: Learner,
    progress: Progress,
    span: Any,
    measure: Measure | None,
    tally: Tally | None,
    kept: ArrayLike = True,
    longest: int | None = None,
) -> tuple[Progress, Record]:
    """Play the episodes in `range(*span)`. They are data, so one program serves any number.

    A record that is not `kept` leaves no trace, so that a run may pause anywhere.
    """

    def episode(number: Array, carried: tuple[Progress, Array, Array]) -> tuple[Any, ...]:
        before, broke_in, cause = carried
        state, carry, outcome = learner.play(key, before.state, before.carry, number)
        ledger = before.ledger
        if ledger is not None:
            # Diagnostics plan again, so that they cannot change how the played plan is rounded.
            plan = learner.plan(key, before.state, number).replace(policy=outcome.plan.policy)
            given = learner.agent, before.state, learner.spec, learner.mdp
            ledger = ledger.add(*given, plan, outcome.trajectory)
        tallies = _added(before.tallies, _tallied(outcome, learner, tally) if tally else {})
        return (
            Progress(state, carry, _added(before.sums, outcome.sums), tallies, ledger),
            jnp.where(before.broken, broke_in, number + 1),
            jnp.where(before.broken, cause, outcome.fault),
        )

    start = progress, jnp.int32(0), jnp.int32(0)
    progress, broke_in, cause = _loop(span[0], span[1], episode, start, longest)
    curves = {name: x.total for name, x in progress.sums.items()}
    if recommends(learner.agent):
        curves |= _recommended(key, learner, progress.state, span[1])
        breaks = kept & jnp.isnan(curves["simple_regret"]) & ~progress.broken
        broke_in = jnp.where(breaks, span[1], broke_in)
        cause = jnp.where(breaks, BAD_RECOMMENDATION, cause)
        progress = progress.breaking(breaks)
    sums = {name: x.total for name, x in progress.tallies.items()}
    curves, sums = jax.tree.map(lambda x: jnp.where(progress.broken, jnp.nan, x), (curves, sums))
    measures = measured(key, learner, progress.state, span[1], measure) if measure else {}
    if both := measures.keys() & sums.keys():
        raise ValueError(f"measure and tally both return the name '{min(both)}'.")
    diagnostics = progress.ledger.read() if progress.ledger else None
    fault = jnp.stack([broke_in, cause])
    return progress, Record(curves, diagnostics, measures | sums, fault)


def _loop(first: Array, stop: Array, body: Any, start: Any, longest: int | None) -> Any:
    """`lax.fori_loop`. Given its greatest length, `grad` can go back through it."""
    if not longest:
        return lax.fori_loop(first, stop, body, start)

    @jax.checkpoint  # The way back then keeps one state for each episode, and no plan.
    def step(carried: Any, number: Array) -> tuple[Any, None]:
        return lax.cond(number < stop, body, lambda _, same: same, number, carried), None

    return lax.scan(step, start, first + jnp.arange(longest, dtype=first.dtype))[0]


def _recommended(key: Array, learner: Learner, state: Any, episode: Array) -> dict[str, Array]:
    mdp, (policy, bound) = learner.mdp, learner.recommend(key, state, episode)
    available = jnp.broadcast_to(mdp.available, (mdp.horizon, mdp.num_states, mdp.num_actions))
    assert isinstance(learner.setting, Episodic | Kept)
    error = learner.setting.evaluate(policy)["regret"]
    error = jnp.where(valid_rows(policy, available).all(), error, jnp.nan)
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
    key: Array,
    learner: Learner,
    state: Any,
    episode: Array,
    measure: Measure,
    kind: str = "measure",
) -> dict[str, Array]:
    named = set(list(inspect.signature(measure).parameters)[2:])
    named -= set(measure.keywords if isinstance(measure, functools.partial) else ())
    keywords: dict[str, Any] = {"episode": episode} if "episode" in named else {}
    if "plan" in named:
        keywords["plan"] = learner.plan(key, state, episode)
    return _arrays(kind, measure(state, learner.mdp, **keywords))


def _arrays(function: str, returned: Any) -> dict[str, Array]:
    if not isinstance(returned, dict):
        raise ValueError(f"{function} must return a dict of numbers or arrays.")
    arrays = {}
    for name, values in returned.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"{function} returned the name {name!r}; use letters, digits and _.")
        if name in VARIABLES:
            raise ValueError(
                f"{function} returned the name '{name}', which the results already use."
            )
        try:
            arrays[name] = jnp.asarray(values, float)
        except (TypeError, ValueError):
            raise ValueError(
                f"{function} must return numbers or arrays; '{name}' is neither."
            ) from None
    return dict(sorted(arrays.items()))
