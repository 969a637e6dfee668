"""A run as pure functions of lists of arrays, which is how the engines take it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.epochs import Epochs
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.episodes import Learner, learner
from jaxopt_rl.runner.records import Measure, Progress, Tally, measured, play

Leaves = list[Any]


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """What a run's trace depends on, besides the shapes of its agent and its MDP."""

    budget: int
    diagnostics: bool = False
    measure: Measure | None = None
    final: Measure | None = None
    tally: Tally | None = None
    per_seed: bool = False  # whether the MDP depends on the seed

    @property
    def reads_states(self) -> bool:
        return bool(self.diagnostics or self.measure or self.final)


class FlatRun:
    """The functions of an engine's `Process`. Tracing them fills in all but `arguments`.

    Attributes:
        arguments: examples of the arrays that runs share, and of those that each has for itself.
        curves: the shape of each variable. A record holds these in order, and then the fault.
        finals: the same for what `end` records.
        measures: the option that gave each of a user's variables: "measure", "tally" or "final".
    """

    def __init__(self, agent: Agent, mdp: MDP, options: RunOptions) -> None:
        self._options, self._treedef = options, jax.tree.structure((agent, mdp))
        per_run = [np.int32(0), *(jax.tree.leaves(mdp) if options.per_seed else [])]
        self.arguments = jax.tree.leaves(agent if options.per_seed else (agent, mdp)), per_run
        self.curves: dict[str, tuple[int, ...]] = {}
        self.finals: dict[str, tuple[int, ...]] = {}
        self.measures: dict[str, str] = {}

    def _learner(self, shared: Leaves, per_run: Leaves) -> tuple[Array, Learner]:
        agent, mdp = jax.tree.unflatten(self._treedef, [*shared, *per_run[1:]])
        return jax.random.key(per_run[0]), learner(agent, mdp, budget=self._options.budget)

    def start(self, shared: Leaves, per_run: Leaves) -> Leaves:
        key, loop = self._learner(shared, per_run)
        first = Progress.create(key, loop, self._options.diagnostics, self._options.tally)
        if type(loop.agent) is Epochs and not self._options.reads_states:
            # Only bonuses and audits read the snapshot, whose copying can cost more than a plan.
            first = first.replace(state=first.state.replace(snapshot=None))
        leaves, self._state = jax.tree.flatten(first)
        self._types = [x.dtype for x in leaves]
        # A copy for each run of the spec's successor lists would be slow, and a waste to store.
        self._borrowed = [x is loop.spec.successors for x in leaves]
        if any(self._borrowed):
            after = jax.tree.leaves(loop.play(key, first.state, first.carry, 0)[0])
            for k, x in enumerate(after):
                self._borrowed[k] &= x is loop.spec.successors
        return self._pack(first)

    def step(
        self, shared: Leaves, per_run: Leaves, state: Leaves, span: Array
    ) -> tuple[Leaves, Leaves]:
        key, loop = self._learner(shared, per_run)
        # If a span ends between two records, its end is passed as ~end, which is negative.
        kept, end = span[1] >= 0, jnp.maximum(span[1], ~span[1])
        functions = self._options.measure, self._options.tally
        progress, record = play(
            key, loop, self._unpack(state, loop), (span[0], end), *functions, kept
        )
        curves = record.variables() | record.measures
        self.curves = {name: x.shape for name, x in curves.items()}
        for name in record.measures:
            self.measures[name] = "tally" if name in progress.tallies else "measure"
        return self._pack(progress), [*curves.values(), record.fault]

    def end(
        self, shared: Leaves, per_run: Leaves, state: Leaves, span: Array
    ) -> tuple[Leaves, Leaves]:
        """Take the final measure, in place of a step."""
        key, loop = self._learner(shared, per_run)
        assert self._options.final
        finals = measured(
            key, loop, self._unpack(state, loop).state, span[1], self._options.final, "final"
        )
        self.finals = {name: x.shape for name, x in finals.items()}
        self.measures |= dict.fromkeys(finals, "final")
        return state, list(finals.values())

    def _pack(self, progress: Progress) -> Leaves:
        leaves = zip(jax.tree.leaves(progress), self._borrowed, strict=True)
        kept = [x for x, borrowed in leaves if not borrowed]
        return [jax.random.key_data(x) if _is_key(x.dtype) else x for x in kept]

    def _unpack(self, state: Leaves, loop: Learner) -> Progress:
        stored = iter(state)
        leaves: Leaves = [
            loop.spec.successors if borrowed else next(stored) for borrowed in self._borrowed
        ]
        leaves = [
            jax.random.wrap_key_data(x, dtype=dtype) if _is_key(dtype) else x
            for x, dtype in zip(leaves, self._types, strict=True)
        ]
        return jax.tree.unflatten(self._state, leaves)


def _is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
