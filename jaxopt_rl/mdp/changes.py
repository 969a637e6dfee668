"""What `MDP.replace` checks, and what else must follow a part that changes."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_rl.core import checks
from jaxopt_rl.mdp import validation
from jaxopt_rl.mdp.dynamics import Factored, Sparse, cumulate
from jaxopt_rl.mdp.limits import check_horizon
from jaxopt_rl.mdp.soundness import nan_unless, require, sound_parts

OUTWARD = ("features", "observations", "state_names", "action_names")  # change no value
_CHECKED = ("initial", "rewards", "available", "reward_noise", "terminal", *OUTWARD)
_PAYING = {"rewards", "available", "terminal", "reward_range", "reward_noise", "dynamics"}
_OTHERS = ("horizon", "reward_range", "reward_std", "costs", "limit", "dynamics")


def changed(mdp: Any, changes: dict[str, Any]) -> Any:
    """One MDP with these changes. Its constraint or its bias gaps are still to be renewed."""
    changes = {"terminal" if name == "ends" else name: x for name, x in changes.items()}
    for name in changes:
        checks.choice("replace", name, (*_CHECKED, *_OTHERS))
    changes = _with_noise(mdp, changes)
    horizon = check_horizon(changes.get("horizon", mdp.horizon), mdp.num_states, mdp.num_actions)
    if horizon != mdp.horizon and not (mdp.stationary and mdp.available.ndim == 2):
        raise ValueError(f"This MDP's tables have {mdp.horizon} stages, so its horizon is fixed.")
    parts = {name: changes[name] for name in _CHECKED if name in changes}
    if "terminal" in parts:
        parts = {"state_names": mdp.state_names} | parts
    new = validation.validate(horizon, mdp.num_states, mdp.num_actions, **parts)
    sound = sound_parts(mdp.num_states, **parts, costs=changes.get("costs"))
    new |= {name: changes[name] for name in ("costs", "limit", "dynamics") if name in changes}
    if new.get("ends") is not None or "dynamics" in new:
        new["basis"] = None  # the transitions are no longer its mixture
    if "rewards" in new or "dynamics" in new:
        new["detours"] = None
    if "rewards" in new and (dynamics := new.get("dynamics", mdp.dynamics)).payoffs is not None:
        new["dynamics"] = dynamics.replace(payoffs=None)
    draft = dataclasses.replace(mdp, horizon=horizon, **new)
    if changes.keys() & _PAYING:
        draft = _with_ends(draft, moved=bool(changes.keys() & {"terminal", "dynamics"}))
        draft, in_range = _with_range(draft, changes)
        sound &= in_range
    if "initial" in new:
        sound &= sound_start(draft.initial, draft.ends, draft.detours)
        draft = dataclasses.replace(draft, initial_edges=cumulate(draft.initial))
    renewed = {
        name: getattr(draft, name)
        for name in (*new, "initial_edges", "reward_range", "rewards", "available")
        if name not in ("costs", "limit", "dynamics", "detours")
        and getattr(draft, name) is not getattr(mdp, name)
    }
    return unless_sound(dataclasses.replace(draft, **validation.on_device(renewed)), sound)


def unless_sound(mdp: Any, sound: Any) -> Any:
    """The MDP, with NaN for its start and its rewards if a traced part is invalid."""
    tables = {name: nan_unless(sound, getattr(mdp, name)) for name in ("initial", "rewards")}
    return dataclasses.replace(mdp, **tables)


def sound_start(initial: Any, ends: Any, detours: Any) -> Any:
    """Whether no episode starts in a terminal state that has a terminal reward."""
    if ends is None or detours is None or detours.terminal_rewards is None:
        return True
    return require(
        ~(ends & (detours.terminal_rewards != 0) & (initial > 0)).any(),
        "An episode may start in a terminal state, whose terminal reward no step would then pay. "
        "Give `initial` no mass there.",
    )


def paid_extremes(dynamics: Sparse | Factored, rewards: Any, available: Any) -> tuple[Any, Any]:
    """The least and the most that a step can pay, but for noise."""
    if dynamics.payoffs is None:
        return validation.extremes(rewards, available)
    possible = jnp.logical_and(*jnp.broadcast_arrays(available[..., None], dynamics.probabilities))
    return validation.extremes(dynamics.payoffs, possible)


def free_at_ends(table: Any, ends: Any) -> Any:
    """A table [(H,) S, A] of rewards or costs, with 0 in the terminal states."""
    if ends is None:
        return table
    xp: Any = jnp if checks.traced(table, ends) else np
    return xp.where(*xp.broadcast_arrays(ends[:, None], 0, table))


def _with_noise(mdp: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """The changes, with Gaussian noise given as `from_arrays` takes it: by its deviation."""
    changes = dict(changes)
    noise = changes.get("reward_noise", mdp.reward_noise)
    gaussian = isinstance(noise, str) and noise == "gaussian"
    if "reward_std" in changes:
        std = checks.number("reward_std", changes.pop("reward_std"), 0)
        if gaussian or checks.traced(std) or std > 0:
            if not (gaussian or noise is None):
                raise ValueError(
                    f"reward_std is that of Gaussian noise, but reward_noise={noise!r}."
                )
            changes["reward_noise"] = std
    elif gaussian and "reward_noise" in changes:
        changes["reward_noise"] = mdp.reward_std
    return changes


def _with_ends(mdp: Any, moved: bool) -> Any:
    """The MDP, whose terminal states stay put and pay 0 again."""
    if moved and mdp.detours is not None and mdp.detours.terminal_rewards is not None:
        raise ValueError(
            "Terminal rewards are paid where episodes end, so build this MDP anew with `terminal`."
        )
    if mdp.ends is None:
        return mdp
    if isinstance(mdp.dynamics, Factored):
        raise ValueError("A factored MDP has no terminal states: its rows follow its features.")
    dynamics = mdp.dynamics.absorbing(jnp.asarray(mdp.ends)) if moved else mdp.dynamics
    return dataclasses.replace(mdp, dynamics=dynamics, rewards=free_at_ends(mdp.rewards, mdp.ends))


def _with_range(mdp: Any, changes: dict[str, Any]) -> tuple[Any, Any]:
    """The MDP with the given range, or else with its own, widened. Also whether that is sound."""
    if "rewards" in changes and not checks.traced(mdp.rewards, mdp.available):
        paid, used = np.broadcast_arrays(mdp.rewards, mdp.available)
        validation.check_scale(paid[used], changes.get("reward_range"))
    least, most = paid_extremes(mdp.dynamics, mdp.rewards, mdp.available)
    low, high = mdp.reward_range
    if "reward_range" in changes:
        low, high = validation.bounds(changes["reward_range"], least, most)
    elif changes.keys() & _PAYING != {"reward_noise"}:
        low, high = lax.stop_gradient((jnp.fmin(low, least), jnp.fmax(high, most)))
    validation.check_range(low, high, mdp.reward_std)
    sound = validation.sound_range(low, high, mdp.reward_std, least, most, mdp.ends)
    return dataclasses.replace(mdp, reward_range=[low, high]), sound
