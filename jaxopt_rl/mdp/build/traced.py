"""The conventions of `MDP.from_arrays` for arrays of which some are traced.

What is concrete is refused as ever. The rest gives a flag `sound`, which makes the model NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.core import checks
from jaxopt_rl.mdp import validation
from jaxopt_rl.mdp.build import arrays, conventions, doubts, successors
from jaxopt_rl.mdp.build.axes import BY_OUTCOME, Axes, order
from jaxopt_rl.mdp.build.outcomes import EXACT
from jaxopt_rl.mdp.detours import Detours, on_arrival
from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.soundness import require, sound_parts


def resolve(
    transitions: Any,
    rewards: Any,
    axes: Axes,
    reward_layout: str | None,
    *,
    assumed: bool,
    available: Any,
    terminal: Any,
    terminal_rewards: Any,
    **options: Any,
) -> dict[str, Any]:
    """The arguments of `model.from_dynamics`. Transitions are stored densely.

    `assumed` says that the user gave no layout.
    """
    horizon, costs = options["horizon"], options["costs"]
    table, paid, by_state = _read(transitions, rewards, axes, reward_layout)
    num_states, num_actions = table.shape[-3:-1]
    paid = 0 - paid if costs else paid
    final = conventions.final_rewards(terminal_rewards, num_states, costs, axes.spell)
    named = jnp.asarray(validation.terminal_states(terminal, num_states, options["state_names"]))
    sound = sound_parts(num_states, terminal=terminal, terminal_rewards=final)
    if nonzero := conventions.is_nonzero(available):
        mask = table.any(axis=-1)
        idle = _either(~mask.any(axis=-1), named)
    else:
        idle = named
        mask = jnp.asarray(validation.mask(available, horizon, num_states, num_actions, idle))
        if checks.traced(available):
            sound &= jnp.isin(jnp.asarray(available), np.arange(2)).all()
    mask = _both(mask, ~idle[..., None])
    if not checks.traced(transitions, mask):
        _check_concrete_rows(transitions, axes, np.asarray(mask), assumed)
    offered = _both(mask, _allowed(table, paid))
    sound &= require(
        _either(offered.any(axis=-1), idle).all(),
        "Every action is forbidden or unavailable in some state. If the episode ends there, name "
        "it in `terminal`.",
    )
    counted = offered[..., None] if paid.shape[-1] == 1 else _both(offered[..., None], table != 0)
    sound &= require(
        _either(jnp.isfinite(paid), ~counted).all(),
        "A reward is NaN or infinite. It must be a finite number, or -inf (a cost of inf) for a "
        "forbidden action.",
    )
    known = jnp.where(jnp.isfinite(paid), paid, 0)
    earned = _where(counted, known, 0)
    if not checks.traced(earned):
        validation.check_scale(np.asarray(earned), options["reward_range"])
    if nonzero:
        zeros = _both(~table.any(axis=-1), ~named[:, None])
        floor = horizon * earned.min(initial=0) + (0 if final is None else final.min(initial=0))
        floor = jnp.where(idle[..., None], -jnp.inf, jnp.inf if by_state else floor)
        sound &= _no_exits(known, zeros, floor)
    if final is None and terminal is not None:
        sound &= _no_prizes(known, earned, named, by_state)
    table, rows_sound = _distributions(table, offered)
    ends = idle.reshape(-1, num_states).all(axis=0)
    parts = _with_rewards(table, paid, idle, ends, final, horizon)
    parts["available"] = _either(offered, idle[..., None])
    surely = mask if checks.traced(offered) else offered
    if not checks.traced(surely) and not (kept := conventions.offered_actions(surely)).all():
        parts, options = _with_actions(parts, kept), conventions.parts_with_actions(options, kept)
    return options | parts | {"terminal": ends, "sound": sound & rows_sound}


def _read(
    transitions: Any, rewards: Any, axes: Axes, reward_layout: str | None
) -> tuple[Array, Array, bool]:
    """Transitions [(H,) S, A, S], rewards [(H,) S, A, S or 1], and whether those were by state."""
    table, paid = (
        jnp.asarray(x if checks.traced(x) else arrays.dense(name, x), float)
        for name, x in (("transitions", transitions), ("rewards", rewards))
    )
    check_size("transitions", *table.shape)
    if axes.layout not in BY_OUTCOME:
        raise ValueError(
            f"transitions has shape {table.shape}, but beside traced arrays they must be "
            "probabilities, such as [S, A, S]."
        )
    if not checks.traced(rewards):
        given = arrays.dense("rewards", rewards).astype(float)
        validation.check_precision(given[validation.finite(given)])
    layout = axes.reward_layout(paid.shape, reward_layout)
    if layout in BY_OUTCOME:
        paid = paid.transpose(order(layout))
    else:
        paid = arrays.by_pair(paid, layout, axes)[..., None]
    return table.transpose(order(axes.layout)), paid, layout == "s"


def _check_concrete_rows(transitions: Any, axes: Axes, mask: np.ndarray, assumed: bool) -> None:
    """A row that is all zeros, or holds NaN, is left for a traced reward of -inf to forbid."""
    outcomes = arrays.read_arrays(transitions, np.zeros(axes.shape("sa")), axes, "sa")
    blank = ~outcomes.possible() | outcomes.rows_of(np.isnan(outcomes.probabilities))
    used = outcomes.ever(mask) & ~blank
    successors.row_totals(outcomes, used)
    if assumed:
        doubts.check_transposed(outcomes, axes, None, used, nonzero=False)


def _allowed(table: Array, paid: Array) -> Array:
    """The rows that cannot pay -inf."""
    marks = jnp.isneginf(paid)
    if paid.shape[-1] == 1:
        return ~marks[..., 0]
    return _both(~_both(marks, table != 0).any(axis=-1), ~marks.all(axis=-1))


def _no_exits(paid: Array, zeros: Array, floor: Array) -> Any:
    own = paid[..., 0] if paid.shape[-1] == 1 else jnp.einsum("...sas->...sa", paid)
    own, zeros, floor = jnp.broadcast_arrays(own, zeros, floor)
    return require(
        ~(zeros & (own != 0) & (own >= floor)).any(),
        "A row of zeros has a reward. If the action is unavailable, make that 0 or pass a mask as "
        "`available`. If it ends the episode, let it lead to a state that you name in `terminal`.",
    )


def _no_prizes(paid: Array, earned: Array, terminal: Array, by_state: bool) -> Any:
    dropped = _where(terminal[:, None, None], paid, 0)
    if by_state:
        lost = ~jnp.isin(dropped[:, 0], jnp.append(earned.ravel(), 0)).all()
    else:
        lost = dropped.any() & ~earned.any()
    return require(
        ~lost,
        "The reward of a terminal state would never be paid, since the episode ends on reaching "
        "it. To pay it on arrival, give it in terminal_rewards; otherwise make it 0.",
    )


def _distributions(table: Array, offered: Array) -> tuple[Array, Any]:
    """The rows, of which those that are never offered stay put, and whether all are sound."""
    ever = offered.any(axis=0) if offered.ndim == table.ndim else offered
    table = _where(ever[..., None], table, jnp.eye(table.shape[-1])[:, None])
    # The total is a constant, so that the gradient in a probability is occupancy times value.
    totals = lax.stop_gradient(table).sum(axis=-1, keepdims=True)
    errors, lengths = abs(totals - 1), (table != 0).sum(axis=-1, keepdims=True)
    sound = require(
        ((table >= 0) & (errors <= successors.tolerance(lengths))).all(),
        "The transition probabilities of some available action are no distribution.",
    )
    return table / jnp.where(errors > EXACT, totals, 1), sound


def _with_rewards(
    table: Array, paid: Array, idle: Array, ends: Array, final: Any, horizon: int
) -> dict[str, Any]:
    """The dynamics, the mean rewards and the detours."""
    given, detours = jnp.where(jnp.isfinite(paid), paid, jnp.nan), None
    if paid.shape[-1] > 1:
        states = jnp.broadcast_to(jnp.arange(paid.shape[-1], dtype=jnp.int32), paid.shape)
        detours = Detours(states, given, jnp.full(paid.shape[:-1], jnp.nan))
    paid = _where(idle[..., None, None], 0, jnp.where(jnp.isfinite(paid), paid, 0))
    if final is not None:
        check_size("Terminal rewards", horizon, *table.shape[-3:])
        detours = (detours or Detours()).replace(terminal_rewards=jnp.asarray(final, float))
        arrival = jax.vmap(lambda stage: on_arrival(detours, ends, stage, horizon))(
            np.arange(horizon)
        )
        paid = _where(ends[:, None, None], 0, arrival[:, None, None]) + jnp.broadcast_to(
            paid, (horizon, *paid.shape[-3:])
        )
    if paid.shape[-1] == 1:
        dynamics, means = Sparse.create(None, table, None), paid[..., 0]
    else:
        table, paid = jnp.broadcast_arrays(table, paid)
        dynamics, means = Sparse.create(None, table, paid), (table * paid).sum(axis=-1)
    return {"dynamics": dynamics, "rewards": means, "detours": detours}


def _with_actions(parts: dict[str, Any], kept: np.ndarray) -> dict[str, Any]:
    dynamics, detours = parts["dynamics"], parts["detours"]
    return {
        "dynamics": jax.tree.map(lambda table: table[..., kept, :], dynamics),
        "detours": detours and detours.with_actions(kept),
        **{name: parts[name][..., kept] for name in ("rewards", "available")},
    }


def _where(condition: Any, chosen: Any, other: Any) -> Array:
    """`where` over tables of which only some have a stage axis."""
    condition, chosen, other = jnp.broadcast_arrays(condition, chosen, other)
    return jnp.where(condition, chosen, other)


def _both(first: Any, second: Any) -> Array:
    return _where(first, second, False)


def _either(first: Any, second: Any) -> Array:
    return _where(first, True, second)
