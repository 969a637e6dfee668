"""A description of an MDP as the text that `jaxopt-rl solve` prints."""

import dataclasses
import itertools
import json
import math
from collections.abc import Sequence

from jaxopt_rl.planning.description import MAX_DIAMETER_STATES, Description

_STATES_SHOWN, _ITEMS_SHOWN, _LABEL_WIDTH = 20, 6, 30


def render(description: Description, costs: bool = False) -> str:
    """A description as plain text that fits on a screen, whatever the MDP's size."""
    policy = _stationary_policy if description.continuing else _policy
    sections = [_align(rows(description)) for rows in (_model, _difficulty, policy)]
    if costs:
        sections[0] += "\n" + _align([("Costs", "negated: each value is minus an expected cost")])
    return "\n\n".join(sections) + _footer(description)


def as_json(description: Description, costs: bool = False) -> str:
    """Every field, with null where it does not apply. JSON has no infinity, so that is a word."""
    fields = dataclasses.asdict(description)
    if description.diameter == math.inf:
        fields["diameter"] = "infinite"
    return json.dumps(fields | {"costs": costs})


def _label(text: str) -> str:
    shown = text if text.isprintable() else repr(text)
    return shown if len(shown) <= _LABEL_WIDTH else f"{shown[:18]}...{shown[-9:]}"


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _ITEMS_SHOWN:,} more" if len(items) > _ITEMS_SHOWN else ""
    return ", ".join(items[:_ITEMS_SHOWN]) + more or "none"


def _align(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(16, *map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _model(mdp: Description) -> list[tuple[str, str]]:
    start = [
        f"{_label(s)} ({p:.3g})" if len(mdp.start) > 1 else _label(s) for s, p in mdp.start.items()
    ]
    horizon = f"{mdp.horizon:,}" if mdp.stationary else f"{mdp.horizon:,}, stages differ"
    noise = f", with {mdp.reward_noise.capitalize()} noise" if mdp.reward_noise else ""
    rows = [
        ("States", f"{mdp.num_states:,} ({len(mdp.reachable_states):,} reachable)"),
        ("Actions", f"{mdp.num_actions:,}: {_some([_label(a) for a in mdp.actions])}"),
        ("Horizon", "none: the MDP is continuing" if mdp.continuing else horizon),
        ("Start", _some(start)),
        ("Terminal states", _some([_label(state) for state in mdp.terminal_states])),
        ("Reward range", "{:.7g} to {:.7g}".format(*mdp.reward_range) + noise),
    ]
    if mdp.limit is not None:
        rows.append(("Limit", f"{mdp.limit:.7g} on an episode's expected cost"))
    return rows


def _difficulty(mdp: Description) -> list[tuple[str, str]]:
    gap, branching = "none: every policy is optimal", "not listed: the MDP is factored"
    if found := mdp.smallest_gap:
        place = f"state {_label(found.state)}, action {_label(found.action)}"
        gap = f"{found.gap:.4g} ({place if mdp.continuing else f'stage {found.stage}, {place}'})"
    if mdp.limit is not None:
        gap += ", without the constraint"
    if mdp.branching:
        branching = f"at most {mdp.branching.max:,}, on average {mdp.branching.mean:,.2f}"
    return [*_values(mdp), ("Smallest gap", gap), ("Branching", branching)]


def _values(mdp: Description) -> list[tuple[str, str]]:
    best, random = f"{mdp.optimal_value:.7g}", f"{mdp.random_value:.7g}"
    if mdp.continuing:
        return [
            ("Optimal gain", f"{best} a step"),
            ("Random policy", f"{random} a step"),
            ("Span of the bias", f"{mdp.bias_span:.7g}"),
            ("Diameter", _diameter(mdp.diameter)),
        ]
    if mdp.cost is not None:
        return [
            ("Optimal value V*", f"{best} within the limit"),
            ("Expected cost", f"{mdp.cost:.7g}"),
            ("Random policy", f"{random}, whatever its cost"),
        ]
    return [("Optimal value V*", best), ("Random policy", random)]


def _diameter(steps: float | None) -> str:
    if steps is None:
        return f"finite, but not computed above {MAX_DIAMETER_STATES} states"
    if steps == math.inf:
        return "infinite: some reachable state cannot be reached from another"
    return f"{steps:.7g}"


def _shown(mdp: Description) -> list[int]:
    """The states of the policy's table: starts first, then others in which an agent can act."""
    acting = set(mdp.reachable_states) - set(mdp.terminal_states)
    places = [place for place, state in enumerate(mdp.states) if state in acting]
    return sorted(places, key=lambda place: mdp.states[place] not in mdp.start)


def _policy(mdp: Description) -> list[tuple[str, str, str]]:
    rows = [("State", "V* at stage 0", "Optimal action (stages)")]
    for place in _shown(mdp)[:_STATES_SHOWN]:
        runs = _runs(_choices(mdp, place))
        rows.append((_label(mdp.states[place]), f"{mdp.values[place]:.7g}", _some(runs)))
    return rows


def _stationary_policy(mdp: Description) -> list[tuple[str, str, str]]:
    assert mdp.bias is not None
    rows = [("State", "Bias", "Optimal action")]
    for place in _shown(mdp)[:_STATES_SHOWN]:
        rows.append(
            (_label(mdp.states[place]), f"{mdp.bias[place]:.7g}", _label(mdp.policy[0][place]))
        )
    return rows


def _choices(mdp: Description, place: int) -> list[str]:
    """What the policy does in one state, at each stage."""
    if mdp.probabilities is None:
        return [_label(stage[place]) for stage in mdp.policy]
    return [_mixture(mdp.actions, stage[place]) for stage in mdp.probabilities]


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


def _footer(mdp: Description) -> str:
    hidden = len(_shown(mdp)) - _STATES_SHOWN
    return f"\n... and {hidden:,} more reachable states; --json lists all." if hidden > 0 else ""
