"""A traced run, which is shared by all cells that have its shapes, and by later calls."""

import collections
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_rl import source
from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.tabular.sets import BUILT_IN
from jaxopt_rl.core.contents import is_built_in
from jaxopt_rl.core.digests import digest
from jaxopt_rl.engines import cache
from jaxopt_rl.engines.contract import Leaves, Process
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.flat import FlatRun, RunOptions
from jaxopt_rl.storage.manifests import OPAQUE, Shapes
from jaxopt_rl.storage.results import RESERVED, array_dims

_KEPT = 64
_programs: collections.OrderedDict[Any, "RunProgram"] = collections.OrderedDict()


class Outline(NamedTuple):
    """What tracing a `FlatRun` tells, with a digest of the trace."""

    curves: Shapes
    finals: Shapes
    measures: dict[str, str]
    digest: str


def structure(tree: Any) -> Any:
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, tuple(map(jax.typeof, leaves))


def generator() -> str:
    kind = str(jax.default_prng_impl.value)
    return kind if jax.threefry_partitionable.value else f"{kind}, not partitionable"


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
        self._run, self._final, self._recipe = FlatRun(agent, mdp, options), options.final, recipe
        self.outline = cache.remembered(recipe and ["outline", recipe], self._outline)

    @functools.cached_property
    def process(self) -> Process:
        return Process(self._run.start, self._run.step, *self._run.arguments, self._recipe)

    @functools.cached_property
    def ending(self) -> Process | None:
        """A process of one step, which takes the final measure of a given state."""

        def start(shared: Leaves, per_run: Leaves) -> Leaves:
            return [jnp.zeros(x.shape, x.dtype) for x in self.process.state]

        return Process(start, self._run.end, *self._run.arguments) if self._final else None

    def _outline(self) -> Outline:
        run, traces = self._run, [x.fingerprint for x in (self.process, self.ending) if x]
        axes = [
            x for name, y in (run.curves | run.finals).items() for x in array_dims(name, len(y))
        ]
        for name, role in run.measures.items():
            taken = [*RESERVED, *axes, *(run.curves if role == "final" else [])]
            if name in taken or name.startswith(("env_", "agent_")):
                raise ValueError(f"{role} returned the name '{name}', which results already use.")
        whole = digest([*traces, *run.curves, run.measures]) if all(traces) else OPAQUE
        return Outline(run.curves, run.finals, run.measures, whole)
