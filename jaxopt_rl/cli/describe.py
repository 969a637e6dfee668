"""What `jaxopt-rl solve` says about an MDP: what was read, its solution, and how hard it is."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.dynamics import Factored, Sparse
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.planning.exact import action_gaps, evaluate, solve

_STATES_SHOWN, _ITEMS_SHOWN, _LABEL_WIDTH = 20, 6, 30
_TIE = 16  # a gap within this many roundings of the stage's largest value may be a tie


def describe(mdp: MDP) -> dict[str, Any]:
    """A summary that is ready for strict JSON. Labels are strings, and stages count from 0."""
    states = list(mdp.state_names or map(str, range(mdp.num_states)))
    actions = list(mdp.action_names or map(str, range(mdp.num_actions)))
    reached, start = _reachable(mdp), np.asarray(mdp.initial)
    optimal, random, values, gaps = _solve_precisely(mdp)
    return {
        "num_states": mdp.num_states,
        "num_actions": mdp.num_actions,
        "horizon": mdp.horizon,
        "stationary": mdp.stationary,
        "start": {states[i]: _number(start[i]) for i in np.flatnonzero(start)},
        "terminal_states": [states[i] for i in np.flatnonzero(_terminal(mdp))],
        "reward_range": [_number(bound) for bound in np.asarray(mdp.reward_range)],
        "reward_noise": mdp.reward_noise,
        "optimal_value": _number(optimal),
        "random_value": _number(random),
        "smallest_gap": _smallest_gap(gaps, values, reached, states, actions),
        "branching": _branching(mdp),
        "reachable_states": [states[i] for i in np.flatnonzero(reached.any(axis=0))],
        "states": states,
        "actions": actions,
        "values": [_number(value) for value in values[0]],
        "policy": np.array(actions, object)[np.asarray(solve(mdp).policy)].tolist(),
    }


def _solve_precisely(mdp: MDP) -> list[np.ndarray]:
    """V*, the random policy's value, the values and the gaps, rounded only at the end.

    In float32 three thirds exceed 1, which over 100 stages spoils the last digit that we print.
    """
    dtype = mdp.rewards.dtype
    with jax.enable_x64(True):
        mdp = jax.tree.map(
            lambda x: x.astype(float) if x.dtype == dtype else x, jax.device_put(mdp)
        )
        mdp = mdp.replace(initial=_normalized(mdp.initial))
        if isinstance(kernel := mdp.dynamics, Sparse):
            kernel = kernel.replace(probabilities=_normalized(kernel.probabilities))
        mdp = mdp.replace(dynamics=kernel)
        best = solve(mdp)
        if jnp.abs(best.values).max() > np.finfo(dtype).max:
            raise ValueError(f"The MDP's values overflow {dtype}. Scale its rewards down.")
        uniform = jnp.broadcast_to(_normalized(mdp.available.astype(float)), best.q_values.shape)
        results = best.value, evaluate(mdp, uniform).value, best.values, action_gaps(mdp)
        return [np.asarray(result, dtype) for result in results]


def _normalized(weights: Array) -> Array:
    return weights / weights.sum(-1, keepdims=True)


def _number(value: Any) -> float:
    """The shortest decimal that gives this float back: 7.93, not 7.929999828."""
    return float(str(np.asarray(value)[()])) + 0.0


def _reachable(mdp: MDP) -> np.ndarray:
    """Where some policy can be at each stage, [H, S]. Masks, unlike chances, cannot underflow."""

    def stage(reached: Array, index: Array) -> tuple[Array, Array]:
        pairs = reached[:, None] & at_stage(mdp.available, index, 2)
        return mdp.dynamics.push(pairs.astype(float), index) > 0, reached

    return np.asarray(lax.scan(stage, mdp.initial > 0, jnp.arange(mdp.horizon))[1])


def _staying(kernel: Sparse | Factored) -> np.ndarray:
    """P(s | s, a)."""
    if isinstance(kernel, Factored):
        linear = np.einsum("sad,...ads->...sa", kernel.features, kernel.factors)
        if kernel.other is None:
            return linear
        return linear + np.asarray(kernel.mixing) * (_staying(kernel.other) - linear)
    chances = np.asarray(kernel.probabilities)
    states = np.arange(chances.shape[-3])
    slots = states if kernel.successors is None else np.asarray(kernel.successors)
    return np.sum(chances, axis=-1, where=slots == states[:, None, None])


def _terminal(mdp: MDP) -> np.ndarray:
    """The states that are never left and never pay."""
    still = (_staying(mdp.dynamics) >= 1) & (np.asarray(mdp.rewards) == 0)
    rows = still | ~np.asarray(mdp.available)
    return rows.reshape(-1, mdp.num_states, mdp.num_actions).all(axis=(0, 2))


def _smallest_gap(
    gaps: np.ndarray, values: np.ndarray, reached: np.ndarray, states: list[str], actions: list[str]
) -> dict[str, Any] | None:
    largest = np.max(np.abs(values[:-1]), axis=1, where=reached, initial=0)
    real = reached[..., None] & (gaps > _TIE * np.finfo(gaps.dtype).eps * largest[:, None, None])
    if not real.any():
        return None
    stage, state, action = np.unravel_index(np.where(real, gaps, np.inf).argmin(), gaps.shape)
    gap = _number(gaps[stage, state, action])
    return {"gap": gap, "stage": int(stage), "state": states[state], "action": actions[action]}


def _branching(mdp: MDP) -> dict[str, Any] | None:
    """Successors of an available action. A factored MDP does not list them."""
    if not isinstance(mdp.dynamics, Sparse):
        return None
    counts = np.count_nonzero(np.asarray(mdp.dynamics.probabilities), axis=-1)
    counts, allowed = np.broadcast_arrays(counts, mdp.available)
    return {"max": int(counts[allowed].max()), "mean": float(counts[allowed].mean())}


def render(description: dict[str, Any]) -> str:
    """A description as plain text that fits on a screen, whatever the MDP's size."""
    sections = [_align(rows(description)) for rows in (_model, _difficulty, _policy)]
    return "\n\n".join(sections) + _footer(description)


def _label(text: str) -> str:
    shown = text if text.isprintable() else repr(text)
    return shown if len(shown) <= _LABEL_WIDTH else f"{shown[:18]}...{shown[-9:]}"


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _ITEMS_SHOWN:,} more" if len(items) > _ITEMS_SHOWN else ""
    return ", ".join(items[:_ITEMS_SHOWN]) + more or "none"


def _align(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(16, *map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _model(d: dict[str, Any]) -> list[tuple[str, str]]:
    start = [_label(s) + f" ({p:.3g})" * (len(d["start"]) > 1) for s, p in d["start"].items()]
    noise = f", with {d['reward_noise'].capitalize()} noise" if d["reward_noise"] else ""
    return [
        ("States", f"{d['num_states']:,} ({len(d['reachable_states']):,} reachable)"),
        ("Actions", f"{d['num_actions']:,}: {_some([_label(a) for a in d['actions']])}"),
        ("Horizon", f"{d['horizon']:,}" + ("" if d["stationary"] else ", stages differ")),
        ("Start", _some(start)),
        ("Terminal states", _some([_label(state) for state in d["terminal_states"]])),
        ("Reward range", "{:.7g} to {:.7g}".format(*d["reward_range"]) + noise),
    ]


def _difficulty(d: dict[str, Any]) -> list[tuple[str, str]]:
    gap, branching = "none: every policy is optimal", "not listed: the MDP is factored"
    if found := d["smallest_gap"]:
        place = f"state {_label(found['state'])}, action {_label(found['action'])}"
        gap = f"{found['gap']:.4g} (stage {found['stage']}, {place})"
    if d["branching"]:
        branching = "at most {max:,}, on average {mean:,.2f}".format(**d["branching"])
    return [
        ("Optimal value V*", f"{d['optimal_value']:.7g}"),
        ("Random policy", f"{d['random_value']:.7g}"),
        ("Smallest gap", gap),
        ("Branching", branching),
    ]


def _shown(d: dict[str, Any]) -> list[int]:
    """The states of the policy's table: starts first, then others in which an agent can act."""
    acting = set(d["reachable_states"]) - set(d["terminal_states"])
    places = [place for place, state in enumerate(d["states"]) if state in acting]
    return sorted(places, key=lambda place: d["states"][place] not in d["start"])


def _policy(d: dict[str, Any]) -> list[tuple[str, str, str]]:
    rows = [("State", "V* at stage 0", "Optimal action (stages)")]
    for place in _shown(d)[:_STATES_SHOWN]:
        actions = _spells([stage[place] for stage in d["policy"]])
        rows.append((_label(d["states"][place]), f"{d['values'][place]:.7g}", _some(actions)))
    return rows


def _spells(actions: list[str]) -> list[str]:
    """Runs of one action, as "left (0-17)"."""
    spells = []
    for action, stages in itertools.groupby(range(len(actions)), actions.__getitem__):
        first, *rest = stages
        spells.append(f"{_label(action)} ({first}{f'-{rest[-1]}' if rest else ''})")
    return spells


def _footer(d: dict[str, Any]) -> str:
    hidden = len(_shown(d)) - _STATES_SHOWN
    return f"\n... and {hidden:,} more reachable states; --json lists all." if hidden > 0 else ""
