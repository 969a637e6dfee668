"""Every name under which a column or a key plays a role in the model. docs/your-mdp.md lists them.

Case and punctuation do not count. A role's later groups count only if no earlier one is there.
"""

import functools
import re
from collections.abc import Mapping, Sequence

from jaxopt_rl.core import checks
from jaxopt_rl.files.csv_cells import clean
from jaxopt_rl.files.options import LoadOptions, spell_option

COLUMNS = {
    "state": ("state from_state idstatefrom", "s from source current_state"),
    "action": ("action idaction", "a"),
    "next_state": ("next_state to_state idstateto", "s_next s' sp s_prime next to target"),
    "probability": ("probability prob", "p"),
    "reward": ("reward", "r rewards"),
    "stage": ("stage",),
    "done": ("done is_done terminated is_terminated",),
    "terminal": ("terminal is_terminal",),
    "initial": ("initial start",),
    "available": ("available mask action_mask",),
}
LOG_COLUMNS = {  # docs/settings.md lists the usual ones
    "state": (*COLUMNS["state"], "states obs observation observations s_t"),
    "action": (*COLUMNS["action"], "actions act a_t"),
    "reward": (*COLUMNS["reward"], "rew r_t"),
    "next_state": (
        *COLUMNS["next_state"],
        "next_states next_obs next_observation next_observations new_state next_s s2 s_t+1",
    ),
    "episode": ("episode episode_id ep trajectory trajectory_id traj",),
    "stage": ("stage", "step t timestep h"),
    "terminated": ("terminated is_terminated terminations terminal terminals is_terminal",),
    "done": ("done dones is_done",),
    "truncated": ("truncated is_truncated truncations timeout timeouts TimeLimit.truncated",),
}
ARRAYS = {
    "transitions": ("P T transitions", "transition_matrix transition_probs next_states", "Q"),
    "rewards": ("R rewards", "reward reward_matrix"),
    "states": ("s_indices",),
    "actions": ("a_indices",),
    "initial": (
        "initial init start isd d_0 mu mu_0 rho rho_0 p_0 p_init p_start initial_probs start_probs "
        "initial_dist initial_distribution start_distribution initial_state_dist "
        "initial_state_distrib initial_state_distribution",
    ),
    "terminal": (
        "terminal terminals is_terminal terminal_mask terminal_states done is_done terminated",
    ),
    "available": ("available mask action_mask available_actions",),
    "terminal_rewards": (
        "terminal_rewards terminal_reward final_rewards final_reward "
        "terminal_costs terminal_cost final_costs final_cost",
        "h",
    ),
}
NUMBERS = {
    "horizon": ("H horizon",),
    "initial": ("initial init start s_0 x_0 s_init s_start initial_state start_state",),
    "terminal": ("terminal terminals terminal_state terminal_states",),
    "transitions": ("P transitions",),
    "rewards": ARRAYS["rewards"],
}
WITH_COSTS = {
    "reward": ("cost costs", "c reward r rewards"),
    "rewards": ("cost costs cost_matrix", "C G R rewards reward reward_matrix"),
}
# Leftovers under these names are skipped: a discount if it is 1, and the others always.
_DISCOUNTS = re.compile("beta|gammas?|discount(factor|rate)?s?")
COUNTERS = "index idx id row Unnamed:0 seed version"
SIZES = re.compile("[^g]|n.*|states|actions|.*(size|shape|dim|count|len|num|horizon|step|max).*")
CHANCES = " ".join(COLUMNS["probability"]).split()
A_LOG = "A log of steps, which has no probabilities, is for rl.load_log (jaxopt-rl offline)."
COSTS = f"For costs, pass {spell_option('costs', True)}"
OTHER_REWARDS = f"{COSTS}; for rewards in another file, {spell_option('rewards', 'FILE')}."


def aliases(table: Mapping[str, Sequence[str]], role: str, costs: bool | None) -> list[set[str]]:
    """A role's groups of names in one of the tables."""
    groups = WITH_COSTS.get(role) if costs else None
    return [words(group) for group in groups or table.get(role, ())]


@functools.cache
def words(names: str) -> set[str]:
    return set(map(plain, names.split()))


def plain(name: str) -> str:
    """A name without case and punctuation, except for the prime of s'."""
    return re.sub(r"[\W_]", "", re.sub("^s['\u2019\u2032]$", "sprime", name.lower()))


def is_discount(name: str) -> bool:
    return bool(_DISCOUNTS.fullmatch(plain(name)))


def named(options: LoadOptions, roles: Sequence[str]) -> dict[str, str]:
    """The user's names for some of these roles, and for the constraint's costs.

    "reward" and "rewards" are one role.
    """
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
    found = {} if options.constraint is None else {"constraint": options.constraint}
    for key, name in names.items():
        same = {"reward", "rewards"} if key in ("reward", "rewards") else {key}
        for role in sorted(same & set(roles)) or [checks.choice("names", key, roles)]:
            found[role] = str(name)
    return found


def titled(titles: Sequence[str], name: str) -> list[int]:
    """The places of a title or a key: as it is written, or else in any case and punctuation."""
    exact = [place for place, title in enumerate(titles) if title == clean(name)]
    return exact or [place for place, x in enumerate(titles) if x and plain(x) == plain(name)]


def how_to_supply(role: str, other_rewards: str = OTHER_REWARDS) -> str:
    """The cure for a role that no column or key plays."""
    cure = f"If the file has its own name for it, pass {spell_option('names', {role: 'NAME'})}."
    return f"{cure} {other_rewards}" if role in ("reward", "rewards") else cure


def check_no_costs(name: str, options: LoadOptions) -> None:
    """Refuse to maximize something that is called a cost, unless the user insists."""
    if options.costs is None and re.search("cost|penalt|loss", name.lower()):
        raise ValueError(
            f"{name} would be read as rewards, to be maximized. If it holds costs, pass "
            f"{spell_option('costs', True)}; if not, costs=False (FILE:costs=false for a model, "
            "--no-costs for a log)."
        )
