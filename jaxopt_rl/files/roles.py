"""Every name under which a column or a key is taken to play a role in the model.

Each is a promise to files that exist, so none can go. Add none: `names=` covers any other.
Case and punctuation do not count. A role's later groups count only if no earlier one is there.
"""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence

from jaxopt_rl.core import checks
from jaxopt_rl.files.options import LoadOptions, spell_option

COLUMNS = {
    "state": ("state idstatefrom from_state", "s from source current_state state_from"),
    "action": ("action idaction", "a act"),
    "next_state": (
        "next_state idstateto to_state",
        "s_next next_s s' sp s_prime state' state_next next to target state_to",
    ),
    "probability": ("probability prob", "p pr probabilities transition_probability"),
    "reward": ("reward", "r rewards"),
    "stage": ("stage",),
    "done": ("done terminated",),
}
REWARD_COLUMNS = ("stage", "state", "action", "next_state", "reward")  # of a second file
_STARTS = itertools.product(
    ("initial", "init", "start", "starting"),
    ("", "state"),
    ("", "p", "dist", "distrib", "distribution", "prob", "probs", "probability", "probabilities"),
)
KEYS = {
    "transitions": (
        "P T transitions",
        "transition transition_matrix transition_probs transition_probabilities next_states",
        "Q",
    ),
    "rewards": ("R rewards", "reward reward_matrix"),
    "horizon": ("H horizon",),
    "initial": (
        "initial",
        " ".join(map("".join, _STARTS)) + " isd d_0 mu_0 rho_0 nu_0 p_0 s_0 d_init mu_init p_init "
        "p_start p_initial s_init s_start s_initial",
        "initial_states init_states start_states starting_states",
    ),
    "available": ("available", "action_mask available_actions"),
    "terminal_rewards": (
        "terminal_rewards terminal_reward final_rewards final_reward "
        "terminal_costs terminal_cost final_costs final_cost",
        "h",
    ),
    "states": ("s_indices",),
    "actions": ("a_indices",),
}
_WITH_COSTS = {
    "reward": ("cost costs", "c reward r rewards"),
    "rewards": ("cost costs cost_matrix", "C G R rewards reward reward_matrix"),
}
OTHER_REWARDS = (
    f"For costs, pass {spell_option('costs', True)}; for rewards in another file, "
    f"{spell_option('rewards', 'FILE')}."
)


@functools.cache
def aliases(role: str, costs: bool | None) -> list[set[str]]:
    """A role's groups of names, as `plain` spells them. A constraint has none."""
    groups = (COLUMNS | KEYS | (_WITH_COSTS if costs else {})).get(role, ())
    return [set(map(plain, group.split())) for group in groups]


def plain(name: str) -> str:
    """A name without case and punctuation, except for the prime of s' and state'."""
    primed = re.sub("(?<=^s)['\u2019\u2032]$|(?<=^state)['\u2019\u2032]$", "prime", name.lower())
    return re.sub(r"[\W_]", "", primed)


def named(options: LoadOptions, roles: Sequence[str]) -> dict[str, str]:
    """The names that the user gave to some of these roles. "reward" and "rewards" are one role."""
    names = {} if options.names is None else options.names
    if not isinstance(names, Mapping):
        raise ValueError(
            f"names must map some of {', '.join(roles)} to the file's own names. Only a table "
            "with no header takes a list."
        )
    if len(set(map(str, names.values()))) < len(names):
        raise ValueError(f"names gives one name two roles: {dict(names)}.")
    if options.constraint in [str(name) for name in names.values()]:
        raise ValueError(f"names gives {options.constraint!r} a role, but it is the constraint.")
    found = {}
    for key, name in names.items():
        same = {"reward", "rewards"} if key in ("reward", "rewards") else {key}
        for role in sorted(same & set(roles)) or [checks.choice("names", key, roles)]:
            found[role] = str(name)
    return found


def how_to_supply(role: str) -> str:
    """The cure for a role that no column or key plays."""
    cure = f"If the file has its own name for it, pass {spell_option('names', {role: 'NAME'})}."
    return f"{cure} {OTHER_REWARDS}" if role in ("reward", "rewards") else cure
