"""A log and its best policy, as `jaxopt-rl offline` prints them."""

import json
from typing import Any

import numpy as np

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.tabular.certificate import check_has_set
from jaxopt_rl.cli.text import STATES_SHOWN, align, label, runs, some
from jaxopt_rl.files.log import Log


def findings(log: Log, agent: Agent, costs: bool) -> dict[str, Any]:
    """What `--json` prints. Its states are those in which the log acts."""
    agent = check_has_set("offline", agent)
    best, spec, names = log.best_policy(agent), log.spec, log.state_names
    steps = np.asarray(log.counts.visits.sum(-1)).reshape(-1, spec.num_states).sum(0)
    acting = np.flatnonzero(steps)
    return {
        "steps": {names[s]: int(steps[s]) for s in acting},
        "num_states": spec.num_states - 1 - (spec.ends is not None),
        "actions": log.action_names,
        "horizon": spec.horizon,
        "pooled": spec.stationary,
        "start": {names[s]: p for s, p in enumerate(spec.initial.tolist()) if p},
        "num_starts": log.num_starts,
        "may_end": spec.ends is not None,
        "reward_range": log.reward_range,
        "range_observed": log.range_observed,
        "costs": costs,
        "delta": np.asarray(agent.delta).item(),
        "plug_in": bool(agent.scale == 0),
        "lower": best.lower,
        "upper": best.upper,
        "lower_values": {names[s]: best.lower_values[0, s] for s in acting},
        "policy": log.by_label(best.policy),
    }


def render(found: dict[str, Any], as_json: bool) -> str:
    if as_json:
        return json.dumps(found)
    steps, start = found["steps"], found["start"]
    states = sorted(steps, key=lambda state: (-start.get(state, 0), -steps[state]))
    kind = "Plug-in value" if found["plug_in"] else "Lower bound"
    rows = [("State", "Steps", f"{kind} at stage 0", "Action (stages)")]
    for state in states[:STATES_SHOWN]:
        choices = ["no data" if x is None else label(x) for x in found["policy"][state]]
        value = f"{found['lower_values'][state]:.6g}"
        rows.append((label(state), f"{steps[state]:,}", value, some(runs(choices))))
    hidden = len(states) - STATES_SHOWN
    footer = f"\n... and {hidden:,} more states; --json lists all." if hidden > 0 else ""
    return "\n\n".join([align(_read(found)), align(_bounds(found)), align(rows)]) + footer


def _read(found: dict[str, Any]) -> list[tuple[str, str]]:
    chances = sorted(found["start"].items(), key=lambda entry: -entry[1])
    start = some([label(s) + (f" ({p:.3g})" if len(chances) > 1 else "") for s, p in chances])
    if count := found["num_starts"]:
        start += f", estimated from {count:,} {'episodes' if count > 1 else 'episode'}"
    idle = found["num_states"] - len(found["steps"])
    source = "as observed; --reward-range sets it" if found["range_observed"] else "as given"
    stages = "pooled" if found["pooled"] else "kept apart; --pooled joins them"
    return [
        ("Steps", f"{sum(found['steps'].values()):,}"),
        ("States", f"{found['num_states']:,}" + f" ({idle:,} never left)" * bool(idle)),
        ("Actions", f"{len(found['actions']):,}: {some([*map(label, found['actions'])])}"),
        ("Horizon", f"{found['horizon']:,}, stages {stages}"),
        ("Start", start),
        ("Ends", "worth 0, which the range holds" if found["may_end"] else "none marked"),
        ("Reward range", "{:.7g} to {:.7g}, ".format(*found["reward_range"]) + source),
        *[("Costs", "negated: each value is minus an expected cost")] * found["costs"],
    ]


def _bounds(found: dict[str, Any]) -> list[tuple[str, str]]:
    lower, (low, high) = f"{found['lower']:.6g}", found["reward_range"]
    value = f"{lower} in the log's frequencies, which is no bound"
    rows = [
        ("Policy's value", value if found["plug_in"] else f"at least {lower}"),
        ("Optimal value V*", f"at most {found['upper']:.6g}"),
        ("Confidence", f"{1 - found['delta']:.10g}, given that start and that range"),
    ]
    if not found["plug_in"] and found["lower"] - found["horizon"] * low < 1e-3 * (high - low):
        advice = "any policy earns that much; --agent kl_ucrl:scale=0 gives an estimate"
        rows.append(("Too few steps", advice))
    return rows
