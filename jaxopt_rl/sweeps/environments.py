"""What a sweep asks of an environment: one model, a function from the seed to one, or a stack."""

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.core import shapes
from jaxopt_rl.core.arrays import strongly_typed
from jaxopt_rl.core.checks import blaming
from jaxopt_rl.core.contents import is_built_in, parts_of
from jaxopt_rl.core.digests import digest
from jaxopt_rl.engines import cache, jaxprs
from jaxopt_rl.engines.contract import Leaves
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.solutions import evaluate, solve
from jaxopt_rl.runner.admission import check_mdp
from jaxopt_rl.runner.settings import setting_of
from jaxopt_rl.simulators.base import Simulator
from jaxopt_rl.storage import manifests, migrate
from jaxopt_rl.storage.manifests import EVERY_SEED, Described, Version
from jaxopt_rl.sweeps.programs import structure
from jaxopt_rl.sweeps.request import Models, check_room
from jaxopt_rl.sweeps.settings import describe_env


class Kind:
    """Models of one shape, which share their programs. `model` is any of them."""

    def __init__(self, model: Any) -> None:
        self.model, self.shapes = model, shapes.written(model)
        self.name = digest([self.shapes])
        leaves, self.treedef = jax.tree.flatten_with_path(model)
        self.paths = [jax.tree_util.keystr(path) for path, _ in leaves]
        types = [(str(x.dtype), x.shape) for _, x in leaves]
        self._header = f"{model.horizon} {_law(model)} {self.paths} {types}".encode()
        self.spec = functools.cache(lambda budget: jax.eval_shape(lambda x: x.spec(budget), model))

    def digest(self, tables: Leaves) -> str:
        state = hashlib.sha256(self._header)
        for path, table in zip(self.paths, tables, strict=True):
            if path != ".bias_gaps":  # derived, and rounded as the machine that derived it does
                state.update(table.tobytes())
        return state.hexdigest()[:16]


class Environment:
    """An environment's models. Their tables are on the host, to survive a failure of the device."""

    def __init__(self, label: str, given: Models, seeds: np.ndarray) -> None:
        self._label, self._given, self._seeds = label, given, seeds
        self._stack: Leaves = []
        self._built: dict[int, tuple[Kind, Leaves]] = {}
        self._kinds: dict[Any, Kind] = {}
        if isinstance(given, type):  # as a function of the seed, it would take that for a field
            raise ValueError(f"'{label}' is a class. Pass an instance, as in {given.__name__}().")
        if isinstance(given, MDP) and np.ndim(given.initial) > 1:
            if np.ndim(given.initial) > 2:
                raise ValueError(f"'{label}' is a stack of stacks. Give it one leading axis.")
            self._stack = jax.device_get(jax.tree.leaves(given))
            self._first = self._read(jax.tree.map(lambda x: np.asarray(x)[0, ...], given), 0)[0]
        self.per_seed = callable(given) or bool(self._stack)
        self._first, tables = self._at(int(seeds[0]))
        self.time_unit = "step" if self._first.model.is_continuing else "episode"
        self.sampled = isinstance(self._first.model, Simulator)
        if callable(given):  # each table also costs about 1 KiB as a Python object
            check_room(len(seeds) * sum(table.nbytes + 1024 for table in tables))
        self.shared: Leaves = [] if self.per_seed else tables  # by all runs

    def _at(self, seed: int) -> tuple[Kind, Leaves]:
        seed = seed if self.per_seed else 0
        if seed not in self._built and not self._stack:
            with blaming(f"'{self._label}'"):
                model = self._given(seed) if callable(self._given) else self._given
            self._built[seed] = self._read(model, seed)
        elif seed not in self._built:
            if seed >= (size := len(self._stack[0])):
                raise ValueError(
                    f"'{self._label}' is a stack of {size:,} MDPs, and seed i plays MDP i. It has "
                    f"none for seed {seed}, which this call or its folder has."
                )
            self._built[seed] = self._first, [table[seed, ...] for table in self._stack]
        return self._built[seed]

    def _read(self, model: Any, seed: int) -> tuple[Kind, Leaves]:
        with blaming(f"'{self._label}'"):
            if isinstance(model := check_mdp(model), Simulator):
                model = strongly_typed(model)
            model = jax.tree.map(np.asarray, model)
        if isinstance(model, MDP) and model.rewards.dtype != (precision := jnp.result_type(float)):
            raise ValueError(
                f"'{self._label}' was built in {model.rewards.dtype}, but the sweep runs in "
                f"{precision}. Build it under the sweep's x64 setting."
            )
        # Seeds are averaged, so their regrets must mean the same.
        if self._kinds and _setting_of(model) != (first := _setting_of(self._first.model)):
            raise ValueError(
                f"'{self._label}' is {first} for seed {self._seeds[0]} but "
                f"{_setting_of(model)} for seed {seed}. Make them two environments."
            )
        if (key := structure(model)) not in self._kinds:
            self._kinds[key] = Kind(model)
        return self._kinds[key], jax.tree.leaves(model)

    def _of(self, seeds: np.ndarray) -> list[tuple[Kind, Leaves]]:
        """One for each seed, or one for all."""
        return [self._at(seed) for seed in (seeds if self.per_seed else seeds[:1]).tolist()]

    def models(self, seeds: np.ndarray) -> Iterator[Any]:
        return (jax.tree.unflatten(kind.treedef, tables) for kind, tables in self._of(seeds))

    def kinds(self, seeds: np.ndarray) -> dict[Kind, np.ndarray]:
        """The seeds, by the shapes of their models. Only equal shapes share a tile, since padding
        would make a seed's rounding depend on its neighbours."""
        if not callable(self._given):
            return {self._first: seeds} if len(seeds) else {}
        found: dict[Kind, list[int]] = {}
        for seed in seeds.tolist():
            found.setdefault(self._at(seed)[0], []).append(seed)
        return {kind: np.array(x, np.int32) for kind, x in found.items()}

    def tables(self, seeds: np.ndarray) -> Leaves:
        """The tables that differ among runs, with a first axis of seeds."""
        if not callable(self._given):
            return [table[seeds] for table in self._stack]
        return [np.stack(x) for x in zip(*(tables for _, tables in self._of(seeds)), strict=True)]

    def _digests(self, seeds: np.ndarray) -> dict[str, str]:
        """For each seed, or one for all."""
        cases = map(str, seeds.tolist()) if self.per_seed else [EVERY_SEED]
        models = zip(cases, self._of(seeds), strict=False)
        return {case: kind.digest(tables) for case, (kind, tables) in models}

    def values(self, seeds: np.ndarray) -> np.ndarray:
        """The optimal value and that of uniform play: a row for each seed, or one for all."""
        if self.sampled:  # a simulator knows at most the first
            return np.array([[x.optimal_value, None] for x in self.models(seeds)], float)
        key = None  # a single MDP's are cached, so that a second start needs nothing of XLA
        if not self.per_seed and is_built_in(self._first.model):
            key = "values", self._digests(seeds)
        found = cache.remembered(key, lambda: self._solved(seeds))
        for model in self.models(seeds[: len(found)][np.isnan(found[:, 0])]):
            solve(model)  # outside jit, it says what is wrong
        return found

    def _solved(self, seeds: np.ndarray) -> np.ndarray:
        with jax.enable_x64(self.time_unit == "step" or jax.enable_x64.value):  # like the bias gaps
            if self._stack:
                return np.asarray(_values_of_stack(self._given))[seeds]
            return np.array([_values(model) for model in self.models(seeds)])

    def describe(self, stored: Described | None) -> Described:
        """Its version has this call's seeds, and all of the `stored` one's."""
        cases = stored.version.digests if stored else {}
        earlier = np.setdiff1d([int(case) for case in cases if case.isdigit()], self._seeds)
        digests = self._digests(self._seeds) | self._digests(earlier)
        own = manifests.ranges(self._seeds) if self.per_seed else []
        for spans in migrate.seeds_digested(cases) or ([] if self._stack else [own]):
            models = self._of(manifests.seeds_of(spans) if self.per_seed else self._seeds)
            if models and not self.sampled:
                named = ((x.model, dict(zip(x.paths, y, strict=True))) for x, y in models)
                digests |= migrate.mdp_digests(spans, named)
        described = describe_env(self._label, self._first.model, self.per_seed)
        described.version = Version(digests, digest(parts_of(self._given)) if self.per_seed else "")
        return described


def _setting_of(model: Any) -> str:
    if isinstance(model, Simulator):
        return f"simulated {'without' if model.optimal_value is None else 'with'} an optimal value"
    return setting_of(model).name


def _law(model: Any) -> Any:
    """What decides a model's steps besides its tables. For a simulator, that is its code."""
    if isinstance(model, MDP):
        return model.reward_noise
    trial = jaxprs.trace(lambda x, *rest: x.spec(1).trial(*rest), model, jax.random.key(0), 0)
    # No trace shows an edit behind a call back into Python, but the contents do.
    return model.num_actions, jaxprs.fingerprint(trial[0]) or digest(parts_of(model))


@jax.jit
def _values(mdp: MDP) -> Array:
    available = jnp.broadcast_to(mdp.available, (mdp.horizon, mdp.num_states, mdp.num_actions))
    uniform = available / available.sum(-1, keepdims=True)
    return jnp.stack([solve(mdp).value, evaluate(mdp, uniform).value])


@jax.jit
def _values_of_stack(stack: MDP) -> Array:
    """One after another, so that an MDP's rounding does not depend on the size of the stack."""
    return lax.map(_values, stack)
