"""A run as the engines take it, shared by all cells that have its shapes. It calls the runner."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rl import source
from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.tabular.sets import BUILT_IN
from jaxopt_rl.core.contents import is_built_in
from jaxopt_rl.core.digests import digest
from jaxopt_rl.engines import cache
from jaxopt_rl.engines.contract import Leaves, Process
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.admission import admit, check_agent
from jaxopt_rl.runner.episodes import Learner, learner
from jaxopt_rl.runner.records import Measure, Progress, Tally, measured, play
from jaxopt_rl.runner.schedule import check_length
from jaxopt_rl.storage.manifests import OPAQUE, Shapes
from jaxopt_rl.storage.results import RESERVED, array_dims

_KEPT = 64
_programs: collections.OrderedDict[Any, "RunProgram"] = collections.OrderedDict()


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """What a program depends on, besides the shapes of its agent and its MDP."""

    budget: int
    diagnostics: bool = False
    measure: Measure | None = None
    final: Measure | None = None
    tally: Tally | None = None
    per_seed: bool = False  # whether the MDP depends on the seed

    @property
    def is_bare(self) -> bool:
        return not (self.diagnostics or self.measure or self.final or self.tally)


class Outline(NamedTuple):
    """What tracing a program tells."""

    curves: Shapes  # a record holds these in order, and then the fault
    finals: Shapes
    measures: dict[str, str]  # for each of a user's variables: "measure", "tally" or "final"
    digest: str


def structure(tree: Any) -> Any:
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, tuple(map(jax.typeof, leaves))


def generator() -> str:
    kind = str(jax.default_prng_impl.value)
    return kind if jax.threefry_partitionable.value else f"{kind}, not partitionable"


def check_run(agent: Agent, mdps: Sequence[MDP], num_episodes: int, budget: int) -> None:
    """Refuse what `rl.run` would refuse in any of the MDPs, and warn of one's caveats."""
    check_length(num_episodes, budget, max(mdp.horizon for mdp in mdps))
    admit(check_agent(agent), mdps, budget)


def program_for(agent: Agent, mdp: MDP, options: RunOptions) -> "RunProgram":
    """Any code from outside this package is traced in every call, since it may have been edited."""
    recipe, functions = None, (options.measure, options.final, options.tally)
    if is_built_in((agent, mdp, functions), BUILT_IN) and (ours := source.as_imported()):
        recipe = digest([ours, structure((agent, mdp)), options, jax.enable_x64.value, generator()])
    program = _programs.get(recipe) or RunProgram(agent, mdp, options, recipe)
    if program.outline.digest == OPAQUE:
        return program
    key = recipe or (program.outline.digest, generator())
    _programs.setdefault(key, program)
    _programs.move_to_end(key)
    if len(_programs) > _KEPT:
        _programs.popitem(last=False)
    return _programs[key]


class RunProgram:
    """One run as an engine's `Process`. Tracing waits until the cache lacks something."""

    def __init__(self, agent: Agent, mdp: MDP, options: RunOptions, recipe: str | None) -> None:
        self._options, self._recipe = options, recipe
        self._treedef = jax.tree.structure((agent, mdp))
        per_run = [np.int32(0), *(jax.tree.leaves(mdp) if options.per_seed else [])]
        self._arguments = jax.tree.leaves(agent if options.per_seed else (agent, mdp)), per_run
        self._curves: Shapes = {}
        self._finals: Shapes = {}
        self._measures: dict[str, str] = {}
        self.outline = cache.remembered(recipe and ["outline", recipe], self._outline)

    @functools.cached_property
    def process(self) -> Process:
        return Process(self._start, self._step, *self._arguments, self._recipe)

    @functools.cached_property
    def ending(self) -> Process | None:
        """A process of one step, which takes the final measure of a given state."""
        state = self.process.state

        def start(shared: Leaves, per_run: Leaves) -> Leaves:
            return [jnp.zeros(x.shape, x.dtype) for x in state]

        return Process(start, self._end, *self._arguments) if self._options.final else None

    def _outline(self) -> Outline:
        traces = [x.fingerprint for x in (self.process, self.ending) if x]
        whole = digest([*traces, *self._curves, self._measures]) if all(traces) else OPAQUE
        return Outline(self._curves, self._finals, self._measures, whole)

    def _learner(self, shared: Leaves, per_run: Leaves) -> tuple[Array, Learner]:
        agent, mdp = jax.tree.unflatten(self._treedef, [*shared, *per_run[1:]])
        return jax.random.key(per_run[0]), learner(agent, mdp, budget=self._options.budget)

    def _start(self, shared: Leaves, per_run: Leaves) -> Leaves:
        key, loop = self._learner(shared, per_run)
        first = Progress.create(key, loop, self._options.diagnostics, self._options.tally)
        leaves, self._state = jax.tree.flatten(first)
        self._types = [x.dtype for x in leaves]
        # A copy for each run of the spec's successor lists would be slow, and a waste to store.
        self._borrowed = [x is loop.spec.successors for x in leaves]
        if any(self._borrowed):
            after = jax.tree.leaves(loop.play(key, first.state, first.carry, 0)[0])
            for k, x in enumerate(after):
                self._borrowed[k] &= x is loop.spec.successors
        return self._pack(first)

    def _step(
        self, shared: Leaves, per_run: Leaves, state: Leaves, span: Array
    ) -> tuple[Leaves, Leaves]:
        key, loop = self._learner(shared, per_run)
        # If a span ends between two records, its end is passed as ~end, which is negative.
        kept, end = span[1] >= 0, jnp.maximum(span[1], ~span[1])
        functions = self._options.measure, self._options.tally
        progress, record = play(
            key, loop, self._unpack(state, loop), (span[0], end), *functions, kept
        )
        _check_names("measure or tally", record.measures, [])
        curves = record.variables() | record.measures
        self._curves = {name: x.shape for name, x in curves.items()}
        for name in record.measures:
            self._measures[name] = "tally" if name in progress.tallies else "measure"
        return self._pack(progress), [*curves.values(), record.fault]

    def _end(
        self, shared: Leaves, per_run: Leaves, state: Leaves, span: Array
    ) -> tuple[Leaves, Leaves]:
        key, loop = self._learner(shared, per_run)
        assert self._options.final
        finals = measured(
            key, loop, self._unpack(state, loop).state, span[1], self._options.final, "final"
        )
        axes = [x for name, shape in self._curves.items() for x in array_dims(name, len(shape))]
        _check_names("final", finals, [*self._curves, *axes])
        self._finals = {name: x.shape for name, x in finals.items()}
        self._measures |= dict.fromkeys(finals, "final")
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


def _check_names(function: str, arrays: dict[str, Array], taken: list[str]) -> None:
    taken = [*taken, *RESERVED]
    taken += [axis for name, x in arrays.items() for axis in array_dims(name, x.ndim)]
    for name in arrays:
        if name in taken or name.startswith(("env_", "agent_")):
            raise ValueError(
                f"{function} returned the name '{name}', which the results already use."
            )
