"""A description of an MDP as the text that `jaxopt-rl solve` prints."""

import itertools
from collections.abc import Sequence

from jaxopt_rl.planning.description import Description

_STATES_SHOWN, _ITEMS_SHOWN, _LABEL_WIDTH = 20, 6, 30


def render(description: Description, costs: bool = False) -> str:
    """A description as plain text that fits on a screen, whatever the MDP's size."""
    sections = [_align(rows(description)) for rows in (_model, _difficulty, _policy)]
    if costs:
        sections[0] += "\n" + _align([("Costs", "negated: each value is minus an expected cost")])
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


def _model(d: Description) -> list[tuple[str, str]]:
    start = [_label(s) + f" ({p:.3g})" * (len(d.start) > 1) for s, p in d.start.items()]
    noise = f", with {d.reward_noise.capitalize()} noise" if d.reward_noise else ""
    return [
        ("States", f"{d.num_states:,} ({len(d.reachable_states):,} reachable)"),
        ("Actions", f"{d.num_actions:,}: {_some([_label(a) for a in d.actions])}"),
        ("Horizon", f"{d.horizon:,}" + ("" if d.stationary else ", stages differ")),
        ("Start", _some(start)),
        ("Terminal states", _some([_label(state) for state in d.terminal_states])),
        ("Reward range", "{:.7g} to {:.7g}".format(*d.reward_range) + noise),
    ]


def _difficulty(d: Description) -> list[tuple[str, str]]:
    gap, branching = "none: every policy is optimal", "not listed: the MDP is factored"
    if found := d.smallest_gap:
        place = f"state {_label(found.state)}, action {_label(found.action)}"
        gap = f"{found.gap:.4g} (stage {found.stage}, {place})"
    if d.branching:
        branching = f"at most {d.branching.max:,}, on average {d.branching.mean:,.2f}"
    return [
        ("Optimal value V*", f"{d.optimal_value:.7g}"),
        ("Random policy", f"{d.random_value:.7g}"),
        ("Smallest gap", gap),
        ("Branching", branching),
    ]


def _shown(d: Description) -> list[int]:
    """The states of the policy's table: starts first, then others in which an agent can act."""
    acting = set(d.reachable_states) - set(d.terminal_states)
    places = [place for place, state in enumerate(d.states) if state in acting]
    return sorted(places, key=lambda place: d.states[place] not in d.start)


def _policy(d: Description) -> list[tuple[str, str, str]]:
    rows = [("State", "V* at stage 0", "Optimal action (stages)")]
    for place in _shown(d)[:_STATES_SHOWN]:
        actions = _spells([stage[place] for stage in d.policy])
        rows.append((_label(d.states[place]), f"{d.values[place]:.7g}", _some(actions)))
    return rows


def _spells(actions: list[str]) -> list[str]:
    """Runs of one action, as "left (0-17)"."""
    spells = []
    for action, stages in itertools.groupby(range(len(actions)), actions.__getitem__):
        first, *rest = stages
        spells.append(f"{_label(action)} ({first}{f'-{rest[-1]}' if rest else ''})")
    return spells


def _footer(d: Description) -> str:
    hidden = len(_shown(d)) - _STATES_SHOWN
    return f"\n... and {hidden:,} more reachable states; --json lists all." if hidden > 0 else ""
