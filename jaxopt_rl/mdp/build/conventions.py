"""What models say beyond chances and rewards: costs, forbidden actions, ends, terminal rewards.

Each becomes plain outcomes and a mask, so that planners and simulators know of none of them.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rl.core import checks
from jaxopt_rl.mdp import validation
from jaxopt_rl.mdp.build.outcomes import END, Outcomes
from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.limits import check_size

HOW_TO_END = "make every action in those states stay put and pay 0"
_ACTIONS_SHOWN = 3


def resolve(
    outcomes: Outcomes, horizon: int, available: Any, costs: bool, terminal_rewards: Any
) -> tuple[Outcomes, np.ndarray, np.ndarray]:
    """Outcomes with finite rewards and no `END`, and two masks.

    The first has the available actions, and the second leaves out those of terminal states.
    """
    num_states, num_actions = outcomes.shape[-2:]
    listed, final = outcomes.listed, _final(terminal_rewards, num_states, costs)
    if is_nonzero(available):
        listed, available = nonzero_rows(outcomes, horizon, costs), None
    mask = validation.mask(available, horizon, num_states, num_actions)
    if costs:
        outcomes = outcomes.replace(rewards=0 - outcomes.rewards)  # unlike -x, never -0.0
    if ((outcomes.next_states == END) & (outcomes.probabilities != 0)).any():
        listed = np.ones(outcomes.shape, bool) if listed is None else listed
        outcomes, listed, mask = _with_end(outcomes), _add_state(listed), _add_state(mask, True)
    if listed is not None:
        terminal = np.broadcast_to(~listed.any(axis=-1, keepdims=True), listed.shape)
        outcomes, mask = outcomes.with_loops(terminal), mask & (listed | terminal)
    if (forbidden := _forbidden(outcomes)).any():
        mask = mask & ~forbidden
    if not mask.any(axis=-1).all():
        place = outcomes.name(*np.argwhere(~mask.any(axis=-1))[0], 0)
        raise ValueError(
            f"Every action is forbidden or unavailable in the state of {place}. A state needs "
            "one, even if it only stays put and pays 0."
        )
    _check_rewards(outcomes, mask, costs)
    paid = outcomes.rewards
    outcomes = outcomes.replace(rewards=np.where(validation.finite(paid), paid, 0))
    outcomes = outcomes if final is None else _with_final(outcomes, final, horizon)
    return outcomes, mask, mask if listed is None else mask & listed


def notice_unused(offered: np.ndarray, action_names: Sequence[str] | None) -> None:
    """Warn of an action that no state offers: it still counts in A, and widens bonuses."""
    used = offered.reshape(-1, offered.shape[-1]).any(axis=0)
    if used.all() or not used.any():
        return
    unused = np.flatnonzero(~used)
    shown = [action_names[i] if action_names else str(i) for i in unused[:_ACTIONS_SHOWN]]
    if len(unused) > _ACTIONS_SHOWN:
        shown.append("...")
    warnings.warn(
        f"{len(unused):,} of the {used.size:,} actions are available in no state: "
        f"{', '.join(shown)}. They still count in A, which widens agents' bonuses and raises their "
        "regret. Leave them out, and number the others without gaps.",
        stacklevel=2,
    )


def resolve_traced(
    table: Array, paid: Array, horizon: int, available: Any, costs: bool, terminal_rewards: Any
) -> tuple[Sparse, Array, Array]:
    """`resolve` for traced transitions [(H,) S, A, S] and rewards [(H,) S, A, S or 1]."""
    num_states, num_actions = table.shape[-3:-1]
    stay = jnp.eye(num_states)[:, None]
    paid = 0 - paid if costs else paid
    if is_nonzero(available):
        available = table.any(axis=-1)
        terminal = ~available.any(axis=-1, keepdims=True)
        table, paid = _where(terminal[..., None], stay, table), _where(terminal[..., None], 0, paid)
        available |= terminal
    chances, marks = jnp.broadcast_arrays(table, jnp.isneginf(paid))
    allowed = ~(marks & (chances != 0)).any(axis=-1) & ~marks.all(axis=-1)
    mask = _where(validation.mask(available, horizon, num_states, num_actions), allowed, False)
    ever = mask.any(axis=0) if mask.ndim == table.ndim else mask
    table, paid = _where(ever[..., None], table, stay), jnp.where(jnp.isneginf(paid), 0, paid)
    if (final := _final(terminal_rewards, num_states, costs)) is not None:
        check_size("Terminal rewards", horizon, num_states, num_actions, num_states)
        paid = jnp.broadcast_to(paid, (horizon, *table.shape[-3:])).at[-1].add(final)
    if paid.shape[-1] == 1:
        return Sparse.create(None, table, None), paid[..., 0], mask
    table, paid = jnp.broadcast_arrays(table, paid)
    return Sparse.create(None, table, paid), (table * paid).sum(-1), mask


def parts_with_end(options: dict[str, Any], num_states: int) -> dict[str, Any]:
    """The options that describe each state, extended to the terminal state that `END` adds."""
    names = validation.labels("state_names", options.get("state_names"), num_states)
    names, end = names or tuple(map(str, range(num_states))), "end"
    while end in names:
        end += "_"
    extended = {"state_names": (*names, end)}
    validation.start(options.get("initial", 0), num_states)
    for name in "initial", "features", "observations":
        if options.get(name) is not None and (table := checks.numbers(name, options[name])).ndim:
            xp: Any = jnp if checks.traced(table) else np
            extended[name] = xp.concatenate([table, xp.zeros_like(table[:1])])
    return options | extended


def _where(condition: Any, chosen: Any, other: Any) -> Array:
    """`where` over tables of which only some have a stage axis."""
    condition, chosen, other = jnp.broadcast_arrays(condition, chosen, other)
    return jnp.where(condition, chosen, other)


def is_nonzero(available: Any) -> bool:
    return isinstance(available, str) and bool(checks.choice("available", available, ["nonzero"]))


def nonzero_rows(
    outcomes: Outcomes, horizon: int, costs: bool, available: Any = True
) -> np.ndarray:
    """The rows that `available="nonzero"` keeps. A mask may have ruled out others already."""
    listed = outcomes.possible()
    _notice_exits(outcomes, horizon, costs, available)
    dead = ~listed.any(axis=-1)
    if outcomes.listed is not None:
        dead &= outcomes.listed.any(axis=-1)
    if dead.any():
        warnings.warn(
            f"{dead.sum():,} state(s) have only rows of zeros, so they are terminal: they stay put "
            f"and pay 0. The first has {outcomes.name(*np.argwhere(dead)[0], 0)}.",
            stacklevel=2,
        )
    return listed


def _notice_exits(outcomes: Outcomes, horizon: int, costs: bool, available: Any) -> None:
    """A row of zeros that has a reward may be meant to pay it and end the episode."""
    possible = outcomes.possible()
    paid, name = outcomes.paid(~possible & available, possible=False)
    sign = -1 if costs else 1
    nonzero = np.flatnonzero(np.isfinite(paid) & (paid != 0))
    if not nonzero.size:
        return
    lost, kept = sign * paid[nonzero], sign * outcomes.paid(possible & available)[0]
    least = kept.min(where=np.isfinite(kept), initial=0)
    # One penalty marks forbidden actions if it is repeated, or is worse than any whole episode.
    if np.ptp(lost) == 0 and lost[0] < (least if len(lost) > 1 else horizon * least):
        return
    best, word = nonzero[lost.argmax()], "cost" if costs else "reward"
    warnings.warn(
        f"{len(nonzero):,} row(s) of zeros are read as unavailable, so their {word}s are never "
        f"paid, such as the {paid[best]:g} of {name(best)}. If such a row ends the episode, send "
        "it with probability 1 to an added state that stays put and pays 0 (in a table, mark it "
        f"done). If it is unavailable, make its {word} 0 or {-sign * np.inf}.",
        stacklevel=2,
    )


def _final(terminal_rewards: Any, num_states: int, costs: bool) -> Any:
    if terminal_rewards is None:
        return None
    final = checks.numbers("terminal_rewards", terminal_rewards)
    if final.shape != (num_states,):
        raise ValueError(f"terminal_rewards has shape {final.shape}; expected ({num_states},).")
    xp: Any = jnp if checks.traced(final) else np
    if xp.asarray(terminal_rewards).dtype == bool:
        warnings.warn(
            "terminal_rewards holds booleans. They are read as 0 and 1, paid after the last step, "
            f"and end no episode. If they mark where episodes end, {HOW_TO_END} instead. If they "
            "are rewards, give them as numbers.",
            stacklevel=2,
        )
    return 0 - final if costs else final


def _add_state(table: np.ndarray, fill: Any = 0) -> np.ndarray:
    return np.insert(table, table.shape[-2], fill, axis=-2)


def _with_end(outcomes: Outcomes) -> Outcomes:
    *stages, num_states, num_actions = outcomes.shape
    return outcomes.replace(
        shape=(*stages, num_states + 1, num_actions),
        next_states=np.where(outcomes.next_states == END, num_states, outcomes.next_states),
        rewards=_add_state(outcomes.rewards) if outcomes.has_means else outcomes.rewards,
    )


def _forbidden(outcomes: Outcomes) -> np.ndarray:
    """The rows that may pay -inf, or that pay it and lead nowhere."""
    if outcomes.has_means:
        return np.isneginf(outcomes.rewards)
    counted = (outcomes.probabilities != 0) | ~outcomes.possible()[outcomes.rows]
    return outcomes.rows_of(counted & np.isneginf(outcomes.rewards))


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


def _with_final(outcomes: Outcomes, final: np.ndarray, horizon: int) -> Outcomes:
    """The last step also pays the terminal reward of the state that it reaches."""
    outcomes = outcomes.by_stage(horizon)
    last = np.where(outcomes.rows[0] == horizon - 1, np.append(final, [0])[outcomes.next_states], 0)
    return outcomes.replace(rewards=outcomes.by_outcome() + last)
