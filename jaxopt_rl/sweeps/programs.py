"""A run as the engines take it, shared by all cells that have its shapes."""

import collections
import dataclasses
import functools
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxopt_rl
from jaxopt_rl.agents.base import Agent
from jaxopt_rl.confidence import L1, Bernstein, ChiSquared, ConfidenceSet, ForwardKL, ReverseKL
from jaxopt_rl.engines.contract import Leaves, Process
from jaxopt_rl.engines.jaxprs import evaluate, nested, opened
from jaxopt_rl.engines.kernel import compiler
from jaxopt_rl.engines.kernel.codegen import Target
from jaxopt_rl.engines.xla import batches
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.episodes import Learner, learner
from jaxopt_rl.runner.records import Measure, Progress, play
from jaxopt_rl.storage.digests import digest
from jaxopt_rl.storage.manifests import OPAQUE
from jaxopt_rl.storage.results import DIMS, own_axes

_OUR_SETS = (L1(), Bernstein(), ForwardKL(), ReverseKL(), ChiSquared())
_KEPT = 64
_programs: collections.OrderedDict[Any, "Program"] = collections.OrderedDict()


@dataclasses.dataclass(frozen=True)
class Options:
    """What a program depends on, besides the shapes of its agent and its MDP."""

    budget: int
    diagnostics: bool
    measure: Measure | None = dataclasses.field(compare=False)  # it goes by its code
    per_seed: bool  # whether each run has an MDP of its own


def structure(tree: Any) -> Any:
    leaves, layout = jax.tree.flatten(tree)
    return layout, tuple(map(jax.typeof, leaves))


def program_for(agent: Agent, mdp: MDP, options: Options) -> "Program":
    # A user's code is traced every time, since it may have been edited.
    traced = Program(agent, mdp, options) if options.measure or not _is_built_in(agent) else None
    if traced and traced.code == OPAQUE:
        return traced
    settings = jax.enable_x64.value, jax.threefry_partitionable.value, generator()
    key = structure((agent, mdp)), options, settings, traced and (traced.code, *traced.variables)
    if key not in _programs:
        _programs[key] = traced or Program(agent, mdp, options)
    _programs.move_to_end(key)
    if len(_programs) > _KEPT:
        _programs.popitem(last=False)
    return _programs[key]


def generator() -> str:
    return str(jax.default_prng_impl.value)


class Program:
    """Its record holds the `variables` in order, and then the fault."""

    def __init__(self, agent: Agent, mdp: MDP, options: Options) -> None:
        self._options, self._layout = options, jax.tree.structure((agent, mdp))
        self.ours = _is_built_in(agent) and not options.measure
        self.variables: dict[str, tuple[int, ...]] = {}
        own = [np.int32(0), *(jax.tree.leaves(mdp) if options.per_seed else [])]
        self.process = Process(self._start, self._step, self.shared(agent, mdp), own)
        # What a run works on at a time, and the most that XLA may allocate for it.
        self.run_bytes, self.peak_bytes = (batches.run_bytes(self.process, n) for n in (2, 6))
        self._kernels: dict[Target, compiler.Program] = {}
        self.on_xla = functools.cache(functools.partial(batches.executable, self.process))

    def shared(self, agent: Agent, mdp: MDP) -> Leaves:
        return jax.tree.leaves(agent if self._options.per_seed else (agent, mdp))

    def own(self, seeds: np.ndarray, mdps: Sequence[MDP]) -> Leaves:
        return [seeds, *map(np.stack, zip(*map(jax.tree.leaves, mdps), strict=True))]

    def kernel(self, target: Target) -> compiler.Program:
        """It raises `Unsupported` for what only XLA can compile."""
        if target not in self._kernels:
            self._kernels[target] = compiler.Program(self.process, target)
        return self._kernels[target]

    @functools.cached_property
    def code(self) -> str:
        """A digest that is the same on every backend; empty if no user's code is in it.

        Built-in agents go by their settings alone, so that their work outlives an upgrade.
        """
        if self.ours:
            return ""
        process = self.process
        equations = nested([*opened(process.start)[0].eqns, *opened(process.step)[0].eqns])
        if any(x.primitive.name in ("pure_callback", "io_callback") for x in equations):
            return OPAQUE

        def both(fixed: Leaves, span: Array) -> Leaves:
            return evaluate(process.step, *fixed, *evaluate(process.start, *fixed), span)

        traced = jax.jit(both).trace([*process.shared, *process.own], np.zeros(2, np.int32))
        return digest([traced.lower(lowering_platforms=("cpu",)).as_text(), *self.variables])

    def _learner(self, shared: Leaves, own: Leaves) -> tuple[Array, Learner]:
        agent, mdp = jax.tree.unflatten(self._layout, [*shared, *own[1:]])
        return jax.random.key(own[0]), learner(agent, mdp, budget=self._options.budget)

    def _start(self, shared: Leaves, own: Leaves) -> Leaves:
        key, loop = self._learner(shared, own)
        first = Progress.create(key, loop, self._options.diagnostics)
        leaves, self._state = jax.tree.flatten(first)
        self._types = [x.dtype for x in leaves]
        # A copy for each run of the spec's successor lists would be slow, and a waste to store.
        self._borrowed = [x is loop.spec.successors for x in leaves]
        if any(self._borrowed):
            after = jax.tree.leaves(loop.play(key, first.state, 0)[0])
            for k, x in enumerate(after):
                self._borrowed[k] &= x is loop.spec.successors
        return self._pack(first)

    def _step(
        self, shared: Leaves, own: Leaves, state: Leaves, span: Array
    ) -> tuple[Leaves, Leaves]:
        key, loop = self._learner(shared, own)
        stored = iter(state)
        leaves: Leaves = [
            loop.spec.successors if borrowed else next(stored) for borrowed in self._borrowed
        ]
        leaves = [
            jax.random.wrap_key_data(x, dtype=dtype) if _is_key(dtype) else x
            for x, dtype in zip(leaves, self._types, strict=True)
        ]
        progress = jax.tree.unflatten(self._state, leaves)
        progress, record = play(key, loop, progress, span, self._options.measure)
        curves = {
            "regret": record.regret,
            **(vars(record.diagnostics) if record.diagnostics else {}),
        }
        taken = [*curves, *DIMS, "optimal_value"]
        taken += [axis for name, x in record.measures.items() for axis in own_axes(name, x.ndim)]
        for name in record.measures:
            if name in taken or name.startswith(("env_", "agent_")):
                raise ValueError(
                    f"measure returned the name '{name}', which the results already use."
                )
        curves |= record.measures
        self.variables = {name: x.shape for name, x in curves.items()}
        return self._pack(progress), [*curves.values(), record.fault]

    def _pack(self, progress: Progress) -> Leaves:
        leaves = zip(jax.tree.leaves(progress), self._borrowed, strict=True)
        return [jax.random.key_data(x) if _is_key(x.dtype) else x for x, lent in leaves if not lent]


def _is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _is_built_in(agent: Agent) -> bool:
    values = [getattr(agent, field.name) for field in dataclasses.fields(agent)]
    return type(agent).__module__.startswith("jaxopt_rl.") and not any(
        callable(x) or (isinstance(x, ConfidenceSet) and x not in _OUR_SETS) for x in values
    )


@functools.cache
def versions() -> str:
    names = "jax", "jaxlib", "flax", "numpy", "llvmlite"
    listed = (f"{name} {importlib.metadata.version(name)}" for name in names)
    return ", ".join([f"jaxopt_rl {jaxopt_rl.__version__}", *listed])


@functools.cache
def code_basis() -> str:
    """What else is in a digest of users' code: ours, and the packages that traced it."""
    sources = sorted(Path(jaxopt_rl.__file__).parent.rglob("*.py"))
    return digest([versions(), *(path.read_bytes() for path in sources)])
