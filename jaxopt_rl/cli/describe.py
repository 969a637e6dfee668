"""A description of an MDP as the text that `jaxopt-rl solve` prints."""

import dataclasses
import itertools
import json
import math
from collections.abc import Sequence

from jaxopt_rl.planning.description import MAX_DIAMETER_STATES, Description

_STATES_SHOWN, _ITEMS_SHOWN, _LABEL_WIDTH = 20, 6, 30
_CONSTRAINED = "limit", "cost", "probabilities"
_CONTINUING = "continuing", "bias", "bias_span", "diameter"


def render(description: Description, costs: bool = False) -> str:
    """A description as plain text that fits on a screen, whatever the MDP's size."""
    policy = _stationary_policy if description.continuing else _policy
    sections = [_align(rows(description)) for rows in (_model, _difficulty, policy)]
    if costs:
        sections[0] += "\n" + _align([("Costs", "negated: each value is minus an expected cost")])
    return "\n\n".join(sections) + _footer(description)


def as_json(description: Description, costs: bool = False) -> str:
    """Every field that applies to the MDP. JSON has no infinity, so that diameter is "infinite"."""
    fields = dataclasses.asdict(description)
    if description.diameter == math.inf:
        fields["diameter"] = "infinite"
    for names, applies in (
        (_CONSTRAINED, description.limit is not None),
        (_CONTINUING, description.continuing),
    ):
        if not applies:
            fields = {name: value for name, value in fields.items() if name not in names}
    return json.dumps(fields | {"costs": True} if costs else fields)


def _label(text: str) -> str:
    shown = text if text.isprintable() else repr(text)
    return shown if len(shown) <= _LABEL_WIDTH else f"{shown[:18]}...{shown[-9:]}"


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _ITEMS_SHOWN:,} more" if len(items) > _ITEMS_SHOWN else ""
    return ", ".join(items[:_ITEMS_SHOWN]) + more or "none"


def _align(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(16, *map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _model(d: Description) -> list[tuple[str, str]]:
    start = [
        f"{_label(s)} ({p:.3g})" if len(d.start) > 1 else _label(s) for s, p in d.start.items()
    ]
    horizon = f"{d.horizon:,}" if d.stationary else f"{d.horizon:,}, stages differ"
    noise = f", with {d.reward_noise.capitalize()} noise" if d.reward_noise else ""
    rows = [
        ("States", f"{d.num_states:,} ({len(d.reachable_states):,} reachable)"),
        ("Actions", f"{d.num_actions:,}: {_some([_label(a) for a in d.actions])}"),
        ("Horizon", "none: the MDP is continuing" if d.continuing else horizon),
        ("Start", _some(start)),
        ("Terminal states", _some([_label(state) for state in d.terminal_states])),
        ("Reward range", "{:.7g} to {:.7g}".format(*d.reward_range) + noise),
    ]
    if d.limit is not None:
        rows.append(("Limit", f"{d.limit:.7g} on an episode's expected cost"))
    return rows


def _difficulty(d: Description) -> list[tuple[str, str]]:
    gap, branching = "none: every policy is optimal", "not listed: the MDP is factored"
    if found := d.smallest_gap:
        place = f"state {_label(found.state)}, action {_label(found.action)}"
        gap = f"{found.gap:.4g} ({place if d.continuing else f'stage {found.stage}, {place}'})"
    if d.limit is not None:
        gap += ", without the constraint"
    if d.branching:
        branching = f"at most {d.branching.max:,}, on average {d.branching.mean:,.2f}"
    return [*_values(d), ("Smallest gap", gap), ("Branching", branching)]


def _values(d: Description) -> list[tuple[str, str]]:
    best, random = f"{d.optimal_value:.7g}", f"{d.random_value:.7g}"
    if d.continuing:
        return [
            ("Optimal gain", f"{best} a step"),
            ("Random policy", f"{random} a step"),
            ("Span of the bias", f"{d.bias_span:.7g}"),
            ("Diameter", _diameter(d.diameter)),
        ]
    if d.cost is not None:
        return [
            ("Optimal value V*", f"{best} within the limit"),
            ("Expected cost", f"{d.cost:.7g}"),
            ("Random policy", f"{random}, whatever its cost"),
        ]
    return [("Optimal value V*", best), ("Random policy", random)]


def _diameter(steps: float | None) -> str:
    if steps is None:
        return f"finite, but not computed above {MAX_DIAMETER_STATES} states"
    if steps == math.inf:
        return "infinite: some reachable state cannot be reached from another"
    return f"{steps:.7g}"


def _shown(d: Description) -> list[int]:
    """The states of the policy's table: starts first, then others in which an agent can act."""
    acting = set(d.reachable_states) - set(d.terminal_states)
    places = [place for place, state in enumerate(d.states) if state in acting]
    return sorted(places, key=lambda place: d.states[place] not in d.start)


def _policy(d: Description) -> list[tuple[str, str, str]]:
    rows = [("State", "V* at stage 0", "Optimal action (stages)")]
    for place in _shown(d)[:_STATES_SHOWN]:
        runs = _runs(_choices(d, place))
        rows.append((_label(d.states[place]), f"{d.values[place]:.7g}", _some(runs)))
    return rows


def _stationary_policy(d: Description) -> list[tuple[str, str, str]]:
    assert d.bias is not None
    rows = [("State", "Bias", "Optimal action")]
    for place in _shown(d)[:_STATES_SHOWN]:
        rows.append((_label(d.states[place]), f"{d.bias[place]:.7g}", _label(d.policy[0][place])))
    return rows


def _choices(d: Description, place: int) -> list[str]:
    """What the policy does in one state, at each stage."""
    if d.probabilities is None:
        return [_label(stage[place]) for stage in d.policy]
    return [_mixture(d.actions, stage[place]) for stage in d.probabilities]


def _mixture(actions: list[str], chances: list[float]) -> str:
    """One action, or several as "0.25 fast + 0.75 slow"."""
    taken = {action: p for action, p in zip(actions, chances, strict=True) if p > 0}
    if len(taken) == 1:
        return _label(*taken)
    return " + ".join(f"{p:.4g} {_label(action)}" for action, p in taken.items())


def _runs(choices: list[str]) -> list[str]:
    """Consecutive stages with one choice, as "left (0-17)"."""
    runs = []
    for choice, stages in itertools.groupby(range(len(choices)), choices.__getitem__):
        first, *rest = stages
        runs.append(f"{choice} ({first}-{rest[-1]})" if rest else f"{choice} ({first})")
    return runs


def _footer(d: Description) -> str:
    hidden = len(_shown(d)) - _STATES_SHOWN
    return f"\n... and {hidden:,} more reachable states; --json lists all." if hidden > 0 else ""
