"""A description of an MDP as the text that `jaxopt-rl solve` prints."""

import dataclasses
import json
import math

from jaxopt_rl.cli.text import STATES_SHOWN, align, label, runs, some
from jaxopt_rl.planning.description import MAX_DIAMETER_STATES, Description


def render(description: Description, costs: bool = False) -> str:
    """A description as plain text that fits on a screen, whatever the MDP's size."""
    policy = _stationary_policy if description.continuing else _policy
    sections = [align(rows(description)) for rows in (_model, _difficulty, policy)]
    if costs:
        sections[0] += "\n" + align([("Costs", "negated: each value is minus an expected cost")])
    return "\n\n".join(sections) + _footer(description)


def as_json(description: Description, costs: bool = False) -> str:
    """Every field, with null where it does not apply. JSON has no infinity, so that is a word."""
    fields = dataclasses.asdict(description)
    if description.diameter == math.inf:
        fields["diameter"] = "infinite"
    return json.dumps(fields | {"costs": costs})


def _model(mdp: Description) -> list[tuple[str, str]]:
    start = [
        f"{label(s)} ({p:.3g})" if len(mdp.start) > 1 else label(s) for s, p in mdp.start.items()
    ]
    horizon = f"{mdp.horizon:,}" if mdp.stationary else f"{mdp.horizon:,}, stages differ"
    noise = f", with {mdp.reward_noise.capitalize()} noise" if mdp.reward_noise else ""
    rows = [
        ("States", f"{mdp.num_states:,} ({len(mdp.reachable_states):,} reachable)"),
        ("Actions", f"{mdp.num_actions:,}: {some([label(a) for a in mdp.actions])}"),
        ("Horizon", "none: the MDP is continuing" if mdp.continuing else horizon),
        ("Start", some(start)),
        ("Terminal states", some([label(state) for state in mdp.terminal_states])),
        ("Reward range", "{:.7g} to {:.7g}".format(*mdp.reward_range) + noise),
    ]
    if mdp.limit is not None:
        rows.append(("Limit", f"{mdp.limit:.7g} on an episode's expected cost"))
    return rows


def _difficulty(mdp: Description) -> list[tuple[str, str]]:
    gap, branching = "none: every policy is optimal", "not listed: the MDP is factored"
    if found := mdp.smallest_gap:
        place = f"state {label(found.state)}, action {label(found.action)}"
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
    for place in _shown(mdp)[:STATES_SHOWN]:
        choices = runs(_choices(mdp, place))
        rows.append((label(mdp.states[place]), f"{mdp.values[place]:.7g}", some(choices)))
    return rows


def _stationary_policy(mdp: Description) -> list[tuple[str, str, str]]:
    assert mdp.bias is not None
    rows = [("State", "Bias", "Optimal action")]
    for place in _shown(mdp)[:STATES_SHOWN]:
        rows.append(
            (label(mdp.states[place]), f"{mdp.bias[place]:.7g}", label(mdp.policy[0][place]))
        )
    return rows


def _choices(mdp: Description, place: int) -> list[str]:
    """What the policy does in one state, at each stage."""
    if mdp.probabilities is None:
        return [label(stage[place]) for stage in mdp.policy]
    return [_mixture(mdp.actions, stage[place]) for stage in mdp.probabilities]


def _mixture(actions: list[str], chances: list[float]) -> str:
    """One action, or several as "0.25 fast + 0.75 slow"."""
    taken = {action: p for action, p in zip(actions, chances, strict=True) if p > 0}
    if len(taken) == 1:
        return label(*taken)
    return " + ".join(f"{p:.4g} {label(action)}" for action, p in taken.items())


def _footer(mdp: Description) -> str:
    hidden = len(_shown(mdp)) - STATES_SHOWN
    return f"\n... and {hidden:,} more reachable states; --json lists all." if hidden > 0 else ""
