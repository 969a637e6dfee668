"""The compiled program that advances a tile of runs, shared by all that have its shapes."""

import collections
import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.counts import with_successors
from jaxopt_rl.engines.xla.lanes import runs_last
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.episodes import Measure, Progress, advance, begin
from jaxopt_rl.sweeps import fingerprints, hardware

State = list[Any]  # the leaves of a `Progress` as plain arrays, with runs on the first axis
_RESERVED = ("regret", "optimal_value", "env", "agent", "seed", "episode")
_KEPT = 64
_programs: collections.OrderedDict[Any, "Program"] = collections.OrderedDict()


def structure(tree: Any) -> Any:
    """What a compilation depends on."""
    leaves, layout = jax.tree.flatten(tree)
    return layout, tuple(jax.typeof(leaf) for leaf in leaves)


def program_for(
    agent: Agent, mdp: MDP, budget: int, diagnostics: bool, measure: Measure | None
) -> "Program":
    # With the digest in the key, edited code is compiled afresh even if its objects are the same.
    code = fingerprints.of_code(agent, mdp, budget, measure)
    key = structure((agent, mdp)), budget, diagnostics, measure, code
    if key not in _programs:
        _programs[key] = Program(agent, mdp, budget, diagnostics, measure, code)
    _programs.move_to_end(key)
    if len(_programs) > _KEPT:
        _programs.popitem(last=False)
    return _programs[key]


class Program:
    def __init__(
        self,
        agent: Agent,
        mdp: MDP,
        budget: int,
        diagnostics: bool,
        measure: Measure | None,
        code: str,
    ) -> None:
        self.code = code
        # Spare slots are recorded too, and a user's measure may be costly.
        self.records_per_call = 16 if measure else 128
        self._budget, self._diagnostics, self._measure = budget, diagnostics, measure
        self._compiled: dict[Any, Any] = {}
        self._lock = threading.Lock()
        self._template = jax.eval_shape(self._begin, mdp, agent, 0)
        self.state = jax.eval_shape(_pack, self._template)
        edges = jnp.zeros(2, jnp.int32)
        records = jax.eval_shape(self._advance, mdp, agent, 0, self.state, edges)[1]
        self.variables = list(records)
        self.state_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in self.state)
        # An episode holds the old state, the new one and tables derived from it.
        work = 4 * mdp.num_states * mdp.num_actions + 2 * mdp.horizon * (mdp.num_states + 8)
        if diagnostics:
            work += 6 * mdp.horizon * mdp.num_states * mdp.num_actions
        work += self.records_per_call * len(records)
        self.run_bytes = 4 * self.state_bytes + work * records["regret"].dtype.itemsize

    def compiled(self, agent: Agent, mdp: MDP, width: int) -> tuple[Any, Any]:
        """`start(mdp, agent, seeds)` and `advance(mdp, agent, seeds, state, edges)`.

        They take one tile of `width` runs for each device. The MDP is shared, or one for each run.
        """
        mdp_axis = 0 if mdp.initial.ndim > 1 else None
        with self._lock:
            if (width, mdp_axis) not in self._compiled:
                runs = width * jax.local_device_count()
                seeds = np.zeros(runs, np.int32)
                state = [jax.ShapeDtypeStruct((runs, *x.shape), x.dtype) for x in self.state]
                edges = np.zeros(self.records_per_call + 1, np.int32)
                self._compiled[width, mdp_axis] = (
                    _compile(
                        lambda *x: _pack(self._begin(*x)), (mdp_axis, None, 0), mdp, agent, seeds
                    ),
                    _compile(
                        runs_last(self._advance),
                        (mdp_axis, None, 0, 0, None),
                        mdp,
                        agent,
                        seeds,
                        state,
                        edges,
                    ),
                )
            return self._compiled[width, mdp_axis]

    def _begin(self, mdp: MDP, agent: Agent, seed: Array) -> Progress:
        progress = begin(jax.random.key(seed), agent, mdp.spec(self._budget), self._diagnostics)
        return with_successors(progress, None)

    def _advance(
        self, mdp: MDP, agent: Agent, seed: Array, state: State, edges: Array
    ) -> tuple[State, dict[str, Array]]:
        progress, spec = _unpack(self._template, state), mdp.spec(self._budget)
        progress, records = advance(
            jax.random.key(seed), agent, mdp, spec, progress, edges, self._measure
        )
        curves = {
            "regret": records["regret"],
            **(vars(records["diagnostics"]) if self._diagnostics else {}),
        }
        return _pack(with_successors(progress, None)), curves | _measures(
            records["measures"], curves
        )


def _measures(measured: Any, taken: dict[str, Array]) -> dict[str, Array]:
    if not isinstance(measured, dict):
        raise ValueError("measure must return a dict of numbers.")
    for name, values in measured.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"measure returned the name {name!r}; use letters, digits and _.")
        if name in (*taken, *_RESERVED) or name.startswith(("env_", "agent_")):
            raise ValueError(f"measure returned the name '{name}', which the results already use.")
        if getattr(values, "ndim", None) != 1:
            raise ValueError(f"measure must return one number for each name; '{name}' is not one.")
    return {name: values.astype(float) for name, values in measured.items()}


def _compile(function: Any, axes: Sequence[int | None], *arguments: Any) -> Any:
    function = jax.vmap(function, tuple(axes))
    if jax.local_device_count() > 1:
        split = PartitionSpec("tiles")
        function = jax.shard_map(
            function,
            mesh=Mesh(np.array(jax.local_devices()), "tiles"),
            in_specs=tuple(PartitionSpec() if axis is None else split for axis in axes),
            out_specs=split,
            check_vma=False,
        )
    return jax.jit(function).lower(*arguments).compile(hardware.tuning().compiler_options)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _pack(progress: Progress) -> State:
    return [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(progress)]


def _unpack(template: Progress, state: State) -> Progress:
    shapes, layout = jax.tree.flatten(template)
    leaves = [
        jax.random.wrap_key_data(x, dtype=like.dtype) if _is_key(like) else x
        for like, x in zip(shapes, state, strict=True)
    ]
    return jax.tree.unflatten(layout, leaves)
