"""A run as the engines take it, shared by all cells that have its shapes."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rl.agents.base import Agent, is_trusted
from jaxopt_rl.agents.tabular.sets import BUILT_IN
from jaxopt_rl.confidence import ConfidenceSet
from jaxopt_rl.core import releases
from jaxopt_rl.core.digests import digest
from jaxopt_rl.engines import cache, jaxprs
from jaxopt_rl.engines.contract import Leaves, Process
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.episodes import Learner, learner
from jaxopt_rl.runner.records import Measure, Progress, Tally, measured, play
from jaxopt_rl.runner.variables import VARIABLES
from jaxopt_rl.storage.manifests import OPAQUE
from jaxopt_rl.storage.results import DIMS, PLAYED, VALUES, array_dims
from jaxopt_rl.sweeps.settings import fields_of

_KEPT = 64
_programs: collections.OrderedDict[Any, "RunProgram"] = collections.OrderedDict()
Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """What a program depends on, besides the shapes of its agent and its MDP."""

    budget: int
    diagnostics: bool
    measure: Measure | None
    final: Measure | None
    tally: Tally | None
    per_seed: bool  # whether the MDP depends on the seed


class Outline(NamedTuple):
    """What tracing a program tells."""

    variables: Shapes  # a record holds these in order, and then the fault
    finals: Shapes
    added: list[str]  # for each array of the state, the release that added it, or ""
    revised: list[str]  # the releases that changed the run's draws or rounding
    code: str  # a digest of the trace without the measures
    measure: str  # a digest of the whole trace


def structure(tree: Any) -> Any:
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, tuple(map(jax.typeof, leaves))


def generator() -> str:
    return str(jax.default_prng_impl.value)


def source_of(agent: Agent, options: RunOptions) -> str:
    """A digest of the files that decide what a run computes; "" if other code may take part."""
    values = fields_of(agent).values()
    if options.measure or options.final or options.tally or not is_trusted(agent):
        return ""
    if any(callable(x) or (isinstance(x, ConfidenceSet) and x not in BUILT_IN) for x in values):
        return ""
    return _source_of(type(agent))  # type: ignore[arg-type]


@functools.cache
def _source_of(kind: type) -> str:
    try:
        files = [inspect.getfile(x) for x in kind.__mro__ if issubclass(x, Agent)]
        return digest([cache.SOURCE, kind.__qualname__, *(Path(x).read_bytes() for x in files)])
    except (OSError, TypeError):  # the class was defined in a notebook
        return ""


def program_for(agent: Agent, mdp: MDP, options: RunOptions) -> "RunProgram":
    """Without a digest of its source, an agent is traced every time: it may have been edited."""
    recipe = None
    if source := source_of(agent, options):
        settings = jax.enable_x64.value, jax.threefry_partitionable.value, generator()
        recipe = digest([source, structure((agent, mdp)), options, settings])
    program = RunProgram(agent, mdp, options, recipe)
    if (key := recipe or program.outline.measure) == OPAQUE:
        return program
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
        self._variables: Shapes = {}
        self._finals: Shapes = {}

    @staticmethod
    def per_run(seeds: np.ndarray, tables: Sequence[Leaves]) -> Leaves:
        """The arguments that differ among runs: the seed, and any MDP drawn from it."""
        return [seeds, *map(np.stack, zip(*tables, strict=True))]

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

    @functools.cached_property
    def outline(self) -> Outline:
        return cache.remembered(self._recipe and ["outline", self._recipe], self._outline)

    def _outline(self) -> Outline:
        process = self.process
        processes = [process, *filter(None, [self.ending])]
        code = jaxprs.fingerprint(
            process.start, jaxprs.pruned(process.step, len(process.state) + 1)
        )
        wholes = [x.fingerprint for x in processes]
        whole = digest([*wholes, *self._variables, "", *self._finals]) if all(wholes) else OPAQUE
        scopes = set().union(*(jaxprs.scopes(y) for x in processes for y in (x.start, x.step)))
        revised = releases.revisions(scopes)
        return Outline(self._variables, self._finals, self._added, revised, code or OPAQUE, whole)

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
            after = jax.tree.leaves(loop.play(key, first.state, 0, first.position)[0])
            for k, x in enumerate(after):
                self._borrowed[k] &= x is loop.spec.successors
        self._added = self._stored(releases.additions(first))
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
        curves = record.variables()
        _check_names("measure or tally", record.measures, [*curves])
        curves |= record.measures
        self._variables = {name: x.shape for name, x in curves.items()}
        return self._pack(progress), [*curves.values(), record.fault]

    def _end(
        self, shared: Leaves, per_run: Leaves, state: Leaves, span: Array
    ) -> tuple[Leaves, Leaves]:
        key, loop = self._learner(shared, per_run)
        assert self._options.final
        finals = measured(key, loop, self._unpack(state, loop).state, span[1], self._options.final)
        axes = [x for name, shape in self._variables.items() for x in array_dims(name, len(shape))]
        _check_names("final", finals, [*self._variables, *axes])
        self._finals = {name: x.shape for name, x in finals.items()}
        return state, list(finals.values())

    def _stored(self, entries: list[Any]) -> list[Any]:
        return [x for x, borrowed in zip(entries, self._borrowed, strict=True) if not borrowed]

    def _pack(self, progress: Progress) -> Leaves:
        leaves = self._stored(jax.tree.leaves(progress))
        return [jax.random.key_data(x) if _is_key(x.dtype) else x for x in leaves]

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
    taken = [*taken, *DIMS, PLAYED, *VALUES, *VARIABLES]
    taken += [axis for name, x in arrays.items() for axis in array_dims(name, x.ndim)]
    for name in arrays:
        if name in taken or name.startswith(("env_", "agent_")):
            raise ValueError(
                f"{function} returned the name '{name}', which the results already use."
            )
