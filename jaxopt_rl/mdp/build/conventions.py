"""What models say beyond chances and rewards: costs, forbidden actions, ends, terminal rewards.

Each becomes plain outcomes and masks, so that planners and simulators know of none of them.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.mdp import validation
from jaxopt_rl.mdp.build import impossible
from jaxopt_rl.mdp.build.outcomes import END, Outcomes, Spell
from jaxopt_rl.mdp.detours import Detours


class Resolved(NamedTuple):
    """A model in plain terms. It may have one more state than its source, and fewer actions."""

    outcomes: Outcomes  # with finite rewards, and no END
    available: np.ndarray
    terminal: np.ndarray
    actions: np.ndarray  # which of the source's actions are kept
    detours: Detours | None
    allowed: np.ndarray  # the source's rows that are offered, or would be if they were not zeros


def resolve(
    outcomes: Outcomes,
    horizon: int,
    *,
    available: Any,
    nonzero: bool,
    costs: bool,
    terminal: np.ndarray,
    terminal_rewards: Any,
) -> Resolved:
    """Apply the options of `MDP.from_arrays`. With `nonzero`, rows of zeros are unavailable too."""
    num_states, num_actions = outcomes.shape[-2:]
    final = final_rewards(terminal_rewards, num_states, costs, outcomes.spell)
    outcomes = outcomes.negated() if costs else outcomes
    listed = np.ones(outcomes.shape[-2:], bool) if outcomes.listed is None else outcomes.listed
    rows = outcomes.possible() if nonzero else listed
    idle = ~rows.any(axis=-1) | terminal
    mask = validation.mask(available, horizon, num_states, num_actions, idle)
    offered = mask & rows & ~terminal[:, None]
    if (forbidden := _forbidden(outcomes)).any():
        offered = offered & ~forbidden
    if not (acting := offered.any(axis=-1) | idle).all():
        raise ValueError(
            "Every action is forbidden or unavailable in the state of "
            f"{outcomes.name(*np.argwhere(~acting)[0], 0)}. If the episode ends there, name it in "
            f"{outcomes.spell('terminal', None)}."
        )
    _check_rewards(outcomes, offered, costs)
    zeros = mask & ~rows & ~terminal[:, None] & nonzero
    if nonzero:
        _check_exits(outcomes, zeros, offered, horizon, costs, final)
    if terminal.any():
        _check_prizes(outcomes, terminal, offered, costs, final)
    kept, allowed = offered_actions(offered), offered | zeros
    outcomes, offered = outcomes.with_rows(~idle[..., None], kept), offered[..., kept]
    if ((outcomes.next_states == END) & (outcomes.probabilities != 0)).any():
        outcomes, offered = outcomes.with_end(), np.insert(offered, num_states, False, axis=-2)
        idle = np.insert(idle, num_states, True, axis=-1)
        final = None if final is None else np.append(final, [0])
    terminal = idle.reshape(-1, idle.shape[-1]).all(axis=0)
    detours = impossible.needed(outcomes, offered, final)
    paid = np.where(validation.finite(outcomes.rewards), outcomes.rewards, 0)
    outcomes = outcomes.replace(rewards=paid)
    outcomes = outcomes.with_loops(np.broadcast_to(idle[..., None], outcomes.shape))
    outcomes = outcomes if final is None else _with_final(outcomes, final, terminal, horizon)
    return Resolved(outcomes, offered | idle[..., None], terminal, kept, detours, allowed)


def is_nonzero(available: Any) -> bool:
    return isinstance(available, str) and bool(checks.choice("available", available, ["nonzero"]))


def offered_actions(offered: Any) -> np.ndarray:
    """The actions to keep. One that no state offers would count in A, and widen bonuses."""
    used = np.asarray(offered).reshape(-1, offered.shape[-1]).any(axis=0)
    return np.asarray(used | ~used.any())


def parts_with_actions(options: dict[str, Any], kept: np.ndarray) -> dict[str, Any]:
    """The options that describe each action, for the kept ones. Names keep the old indices."""
    if kept.all():
        return options
    names = validation.labels("action_names", options.get("action_names"), len(kept))
    reduced: dict[str, Any] = {
        "action_names": [names[i] if names else i for i in kept.nonzero()[0]]
    }
    if options.get("features") is not None:
        features = checks.numbers("features", options["features"])
        if features.ndim == 3:
            features = validation.feature_table(features, len(features), len(kept))[:, kept]
        reduced["features"] = features
    return options | reduced


def parts_with_end(options: dict[str, Any], num_states: int) -> dict[str, Any]:
    """The options that describe each state, extended to the terminal state that `END` adds."""
    names = validation.labels("state_names", options.get("state_names"), num_states)
    names, end = names or tuple(map(str, range(num_states))), "end"
    while end in names:
        end += "_"
    parts = {name: options.get(name) for name in ("features", "observations")}
    parts |= validation.validate(1, num_states, 1, initial=options.get("initial", 0))
    extended = {"state_names": (*names, end)}
    for name, given in parts.items():
        if given is not None and (table := checks.numbers(name, given)).ndim:
            xp: Any = jnp if checks.traced(table) else np
            extended[name] = xp.concatenate([table, xp.zeros_like(table[:1])])
    return options | extended


def final_rewards(given: Any, num_states: int, costs: bool, spell: Spell) -> Any:
    """The terminal rewards [S], or None."""
    if given is None:
        return None
    final = checks.numbers("terminal_rewards", given)
    xp: Any = jnp if checks.traced(final) else np
    if xp.asarray(given).dtype == bool:
        raise ValueError(
            "terminal_rewards holds booleans. If they mark the states that end the episode, pass "
            f"them as {spell('terminal', None)}. If they are rewards, give them as numbers."
        )
    if final.shape != (num_states,):
        raise ValueError(f"terminal_rewards has shape {final.shape}; expected ({num_states},).")
    return 0 - final if costs else final


def _forbidden(outcomes: Outcomes) -> np.ndarray:
    """The rows that may pay -inf, or that pay it and lead nowhere."""
    if outcomes.has_means:
        return np.isneginf(outcomes.rewards)
    counted = (outcomes.probabilities != 0) | ~outcomes.possible()[outcomes.rows]
    return outcomes.rows_of(counted & np.isneginf(outcomes.rewards))


def _as_given(reward: float, costs: bool) -> str:
    return f"cost {0 - reward:g}" if costs else f"reward {reward:g}"


def _check_rewards(outcomes: Outcomes, mask: np.ndarray, costs: bool) -> None:
    paid, name = outcomes.paid(mask)
    if not (finite := validation.finite(paid)).all():
        first = finite.argmin()
        value = -paid[first] if costs else paid[first]
        option = outcomes.spell("costs", True)
        hint = f" If these are costs, pass {option}." if value == np.inf else ""
        raise ValueError(
            f"The {'cost' if costs else 'reward'} of {name(first)} is "
            f"{'NaN' if np.isnan(value) else f'{value:g}'}. It must be a finite number, or "
            f"{'inf' if costs else '-inf'} for a forbidden action.{hint}"
        )


def _check_exits(
    outcomes: Outcomes,
    zeros: np.ndarray,
    offered: np.ndarray,
    horizon: int,
    costs: bool,
    final: Any,
) -> None:
    """Refuse a row of zeros that may be meant to pay its reward and end the episode."""
    able = offered.any(axis=-1, keepdims=True)
    least = horizon * outcomes.paid(offered)[0].min(initial=0)
    least += 0 if final is None else final.min(initial=0)
    # An exit that is worse than any whole episode is never taken, unless there is no choice.
    # A reward by state says nothing about one of the state's actions.
    for rows, floor in (zeros & able & (not outcomes.by_state), least), (zeros & ~able, -np.inf):
        paid, name = outcomes.paid(rows, possible=False)
        if (exits := np.isfinite(paid) & (paid != 0) & (paid >= floor)).any():
            best = np.where(exits, paid, -np.inf).argmax()
            raise ValueError(
                f"The row of zeros of {name(best)} has the {_as_given(paid[best], costs)}. If the "
                "action is unavailable, make that 0 or pass a mask as `available`. If it ends the "
                "episode, let it lead to a state that you name in "
                f"{outcomes.spell('terminal', None)}."
            )


def _check_prizes(
    outcomes: Outcomes, terminal: np.ndarray, offered: np.ndarray, costs: bool, final: Any
) -> None:
    """Refuse to drop a terminal state's reward that is plainly meant to be paid on arrival."""
    dropped, name = outcomes.paid(np.broadcast_to(terminal[:, None], outcomes.shape))
    kept = outcomes.paid(offered)[0]
    lost = np.isfinite(dropped) & (dropped != 0) & ~np.isin(dropped, kept)
    if lost.any() and final is None and (outcomes.by_state or not kept.any()):
        raise ValueError(
            f"The {_as_given(dropped[lost][0], costs)} of {name(lost.argmax())} would never be "
            "paid, since the episode ends on reaching that state. To pay it on arrival, give it in "
            f"{outcomes.spell('terminal_rewards', None)}; otherwise make it 0."
        )


def _with_final(outcomes: Outcomes, final: np.ndarray, ends: np.ndarray, horizon: int) -> Outcomes:
    """An episode's last step also pays the terminal reward of the state that it reaches."""
    if final[~ends].any() or not ends.any() or outcomes.rewards.ndim == 3:
        outcomes = outcomes.by_stage(horizon)
    last = ends[outcomes.next_states]
    if len(outcomes.shape) == 3:
        last |= outcomes.rows[0] == horizon - 1
    paid = np.where(last & ~ends[outcomes.rows[-2]], final[outcomes.next_states], 0)
    return outcomes.replace(rewards=outcomes.by_outcome() + paid)
