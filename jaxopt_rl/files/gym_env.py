"""An MDP as a Gymnasium environment. Importing this module imports Gymnasium."""

import functools
from typing import Any, SupportsFloat

import gymnasium
import jax
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from jax import Array

from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP


@jax.jit
def _reset(mdp: MDP, bits: Array) -> Array:
    return mdp.reset(jax.random.wrap_key_data(bits, impl="threefry2x32"))


@jax.jit
def _step(mdp: MDP, bits: Array, stage: int, state: int, action: int) -> tuple[Array, Array]:
    return mdp.step(jax.random.wrap_key_data(bits, impl="threefry2x32"), stage, state, action)


class TerminatedOnly(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """`gymnasium.make` adds a time limit, which would call the horizon's end a truncation too."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        gymnasium.Wrapper.__init__(self, env)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        state, reward, terminated, truncated, info = self.env.step(action)
        return state, reward, terminated, truncated and not terminated, info


class MDPEnv(gymnasium.Env[Any, Any]):
    """What `rl.to_gymnasium` returns. It draws with the MDP's own simulator."""

    def __init__(self, mdp: MDP, render_mode: str | None = None) -> None:
        if render_mode is not None:
            raise ValueError(f"An MDP has no picture: render_mode is None, not {render_mode!r}.")
        self.played_mdp = mdp
        self.observation_space = gymnasium.spaces.Discrete(mdp.num_states)
        self.action_space = gymnasium.spaces.Discrete(mdp.num_actions)
        self.initial_state_distrib = np.asarray(mdp.initial, float)
        self.spec = EnvSpec(
            "jaxopt_rl/MDP-v0",
            functools.partial(MDPEnv, mdp),
            max_episode_steps=None if mdp.is_continuing else mdp.horizon,
            additional_wrappers=(WrapperSpec("TerminatedOnly", f"{__name__}:TerminatedOnly", {}),),
        )
        shape = mdp.horizon, mdp.num_states, mdp.num_actions
        self._available = np.broadcast_to(mdp.available, shape)
        self._costs = None if mdp.costs is None else np.broadcast_to(mdp.costs, shape)
        self._ends = (np.asarray(mdp.terminal) & (not mdp.is_continuing)).tolist()
        self._stage, self._state = mdp.horizon, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._stage, self._state = 0, int(_reset(self.played_mdp, self._bits()))
        return self._state, self._info()

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        mdp = self.played_mdp
        if self._stage == mdp.horizon:
            raise gymnasium.error.ResetNeeded("No episode is under way: call reset first.")
        if not self.action_space.contains(np.asarray(action)):
            raise ValueError(f"The actions are 0 to {mdp.num_actions - 1}, not {action!r}.")
        played = self._played(self._stage, self._state, int(action))
        state, reward = _step(mdp, self._bits(), self._stage, self._state, played)
        row = self._stage, self._state, played
        self._stage, self._state = 0 if mdp.is_continuing else self._stage + 1, int(state)
        info = self._info()
        if self._costs is not None:
            info["cost"] = float(self._costs[row])
        # The horizon is part of the task, so no value is left to bootstrap from.
        terminated = self._stage == mdp.horizon or self._ends[self._state]
        return self._state, float(reward), terminated, False, info

    @functools.cached_property
    def P(self) -> dict[int, dict[int, list[tuple[float, int, float, bool]]]]:
        """`P[state][action]` lists `(probability, next_state, mean reward, terminated)`."""
        mdp, kernel = self.played_mdp, self.played_mdp.dynamics
        if not mdp.stationary or mdp.available.ndim > 2:
            raise AttributeError("This MDP depends on the stage, which P cannot show.")
        if not isinstance(kernel, Sparse):
            check_size("P", mdp.num_states, mdp.num_actions, mdp.num_states)
        chances = np.asarray(kernel.probabilities)
        states = np.arange(mdp.num_states) if kernel.successors is None else kernel.successors
        paid = mdp.rewards[..., None] if kernel.payoffs is None else kernel.payoffs
        tables = np.broadcast_arrays(chances, states, paid)

        def outcomes(state: int, action: int) -> list[tuple[float, int, float, bool]]:
            row = state, self._played(0, state, action)
            columns = (table[row][chances[row] > 0].tolist() for table in tables)
            return [(p, s, r, self._ends[s]) for p, s, r in zip(*columns, strict=True)]

        actions = range(mdp.num_actions)
        return {s: {a: outcomes(s, a) for a in actions} for s in range(mdp.num_states)}

    def _played(self, stage: int, state: int, action: int) -> int:
        mask = self._available[stage, state]
        return action if mask[action] else int(mask.argmax())

    def _bits(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)

    def _info(self) -> dict[str, Any]:
        mask = self._available[min(self._stage, self.played_mdp.horizon - 1), self._state]
        return {"stage": self._stage, "action_mask": mask.astype(np.int8)}
