"""Which variable of a NumPy or MATLAB file plays which role in the model, and in what form."""

import contextlib
import itertools
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files.containers import Variable, Variables
from jaxopt_rl.files.options import Options
from jaxopt_rl.mdp import conventions, layouts
from jaxopt_rl.mdp.outcomes import spell_option

_STARTS = itertools.product(
    ("initial", "init", "start", "starting"),
    ("", "state"),
    ("", "p", "dist", "distrib", "distribution", "prob", "probs", "probability", "probabilities"),
)
# Case and underscores do not count. Later groups of names count only if no earlier one is there.
USUAL = {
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
_STARTLIKE = re.compile("start|init|^(x0|mu|rho)$")  # worth a hint, but too vague to be read
_ENDLIKE = re.compile("termina|final|goal|done|absorb|sink|^(is)?(term|end)(s?$|mask|flag|state)")
_FLAGLIKE = re.compile("^is|done|terminated|absorb|(mask|flag|state)s?$")
_COSTS = ("cost costs cost_matrix", "C G R rewards reward reward_matrix")


def choose(
    variables: Variables, roles: list[str], names: dict[str, str], options: Options
) -> tuple[Variables, Variables]:
    """The variable for each of these roles that has one, and the variables left over."""
    needed = [role for role in roles if role in ("transitions", "rewards")]
    costs = bool(options.costs)
    variables = _open_structs(variables, [*needed, *(names.keys() & set(roles))], names, costs)
    left, chosen = dict(variables), Variables()
    # A role that the user named comes first, since its variable is then taken.
    for role in sorted(roles, key=lambda role: (role != needed[0], role not in names)):
        keys = _nearest(left, role, chosen.get(needed[0]), names, costs)
        given = None if role == "constraint" else getattr(options, role, None)
        joined = role == "available" and conventions.is_nonzero(given)
        if role not in needed and given is not None and not joined:
            for key in keys if role in ("horizon", "initial") else ():  # replaced, not ignored
                del left[key]
        elif len(keys) > 1:
            keys.sort(key=lambda key: _seems_cost(key) != costs)
            raise ValueError(
                f"Both {keys[0]} and {keys[1]} could be the {role}. Say which, as in "
                f"{spell_option('names', names | {role: keys[0]})}."
            )
        elif keys:
            chosen[role] = left.pop(keys[0])
        elif role in names:
            hint = checks.nearest(names[role], variables)
            raise ValueError(f"The file has no {names[role]!r} for the {role}. {hint}")
    arrays = _arrays(_unconstrained(left, names))
    if len(needed) == 1 and needed[0] not in chosen and len(arrays) == 1:
        if needed == ["rewards"] and not costs and _seems_cost(arrays[0].name):
            raise ValueError(
                f"{arrays[0].name} may hold costs. {_advice(needed, left, names, costs)}"
            )
        chosen[needed[0]] = left.pop(arrays[0].name)  # a file for one role, with one array
    if missing := [role for role in needed if role not in chosen]:
        raise ValueError(
            f"The {missing[0]} must be saved as {' or '.join(USUAL[missing[0]][0].split())}, but "
            f"the file holds {', '.join(variables) or 'no array'}. "
            + _advice(missing, left, names, costs)
        )
    paid = chosen.get("rewards")
    if paid and costs and "rewards" not in names and not holds_costs(paid, costs):
        raise ValueError(
            f"By its name, {paid.name} holds no costs. Drop costs=True or, if it does hold them, "
            f"also pass {spell_option('names', names | {'rewards': paid.name})}."
        )
    return chosen, left


def holds_costs(variable: Variable, costs: bool) -> bool:
    """As its name says. A name that says nothing, such as R or h, follows `costs`."""
    word = _plain(variable.name)
    return bool(re.search("cost|penalt|loss", word)) or (costs and "reward" not in word)


def _open_structs(
    variables: Variables, roles: list[str], names: dict[str, str], costs: bool
) -> Variables:
    """With structs as their fields, such as mdp.P, if the model is in one: each unpacks whole."""
    variables = dict(variables)
    while not all(_matches(variables, role, names, costs) for role in roles):
        structs = [key for key, variable in variables.items() if variable.kind == "struct"]
        if not structs:
            break
        for key in structs:
            variables |= variables.pop(key).read()
    return variables


def _nearest(
    variables: Variables, role: str, main: Variable | None, names: dict[str, str], costs: bool
) -> list[str]:
    """The keys for a role. Another struct may hold another model, so that of `main` comes first."""
    for scope in (_scope(main.name), "") if main else ():
        near = {key: variable for key, variable in variables.items() if _scope(key) == scope}
        if keys := _matches(near, role, names, costs):
            return keys
    anywhere = role in names or role in ("transitions", "rewards")
    return _matches(variables, role, names, costs) if anywhere else []


def pop_misfits(found: Variables, names: dict[str, str], num_states: int) -> Variables:
    """Take out a vector that has the wrong length and a vague name: p0, h or start_states."""
    misfits = [
        role
        for role in ("initial", "terminal_rewards")
        if role in found.keys() - names.keys()
        and re.search("^.{,6}$|states$", _plain(found[role].name))
        and math.prod(found[role].shape) not in (1, num_states)
    ]
    return {variable.name: variable for variable in map(found.pop, misfits)}


def masks(left: Variables, shape: tuple[int, ...]) -> list[str]:
    """The arrays of 0 and 1 that may say which actions are available."""
    return [
        key
        for key, variable in left.items()
        if variable.shape == shape
        and not _ENDLIKE.search(_plain(key))
        and _binary(variable) is not None
    ]


def ends(left: Variables, num_states: int, num_actions: int) -> dict[str, bool]:
    """The arrays that may say where episodes end, and whether each is surely no reward."""
    found = {}
    for key, variable in left.items():
        word, shape = _plain(key), variable.shape
        vector = math.prod(shape) == num_states == max(shape, default=0)
        if _names_flags(variable):
            found[key] = True
        elif (vector and not _STARTLIKE.search(word)) or (
            shape == (num_states, num_actions) and _ENDLIKE.search(word)
        ):
            table = _binary(variable)
            if table is not None and (table.dtype == bool or _ENDLIKE.search(word)):
                found[key] = table.dtype == bool
    return found


def check_not_flags(variable: Variable, values: np.ndarray) -> None:
    """Refuse terminal rewards that, by their name and their entries, mark terminal states."""
    if _names_flags(variable) and np.isin(values, (0, 1)).all():
        raise ValueError(
            f"{variable.name} marks states, and holds no rewards. To end the episode there, "
            f"{conventions.HOW_TO_END}. To pay after the last step, save the rewards as "
            "terminal_rewards."
        )


def _names_flags(variable: Variable) -> bool:
    word = _plain(variable.name)
    return bool(_ENDLIKE.search(word) and _FLAGLIKE.search(word))


def _binary(variable: Variable) -> np.ndarray | None:
    """The array, if it holds 0 and 1 and nothing else."""
    if variable.kind in ("array", "sparse"):
        with contextlib.suppress(ValueError):  # what is not needed need not be readable
            table = layouts.dense(variable.name, variable.read())
            if np.isin(table, (0, 1)).all() and 0 < table.sum() < table.size:
                return table
    return None


def notice_ignored(
    left: Variables,
    num_states: int,
    started: bool,
    ends: dict[str, bool],
    masks: Sequence[str] = (),
) -> None:
    """Name what was not read. A vector [S] may be the start, if no other was given."""
    if not left:
        return
    advice = ""
    for key in masks:
        option = spell_option("names", {"available": key})
        advice += f" If {key} marks the available actions, pass {option}."
    for key in ends:
        how = conventions.HOW_TO_END
        if math.prod(left[key].shape) > max(left[key].shape, default=1):  # not one for each state
            how = "send those steps to an added state that stays put and pays 0"
        advice += f" If {key} marks where episodes end, {how}; otherwise they go on."
    others = [variable for key, variable in left.items() if not ends.get(key)]
    for variable in sorted(others, key=lambda x: not _STARTLIKE.search(_plain(x.name))):
        word, count = _plain(variable.name), math.prod(variable.shape)
        vector = count > 1 and count == max(variable.shape) == num_states
        if vector and re.search("^h$|term|final", word):
            option = spell_option("names", {"terminal_rewards": variable.name})
            advice += f" If {variable.name} is paid after the last step, pass {option}."
        elif not started and (vector or (count == 1 and re.search("start|init|^x0$", word))):
            option = spell_option("names", {"initial": variable.name})
            advice += f" The start is the first state; if it is {variable.name}, pass {option}."
            started = not _STARTLIKE.search(word)
        elif not started and re.search("(start|init).*states$", word):
            advice += (
                f" The start is the first state; if {variable.name} lists others, pass "
                "initial={label: probability}."
            )
    warnings.warn(f"Ignored {', '.join(left)} in the file.{advice}", stacklevel=2)


def matrices(variable: Variable) -> Any:
    """The members of a MATLAB cell array, one for each action."""
    cells = variable.read()
    numeric = (getattr(x, "ndim", 0) == 2 and x.dtype.kind in "biuf" for x in cells.flat)
    if not cells.size or cells.size != max(cells.shape) or not all(numeric):
        raise ValueError("A cell array must be one row of matrices [S, S], one for each action.")
    return cells.ravel()


def reward_axes(
    variable: Variable, sizes: dict[str, int], layout: str, reward_layout: str | None
) -> str:
    """The layout of rewards, from their header. A cell array has a matrix for each action."""
    variable.check()
    if variable.kind == "cell":
        return "ans" if (reward_layout or layout) == "ans" else "ass"
    return layouts.reward_axes(_shape(variable, sizes), sizes, layout, reward_layout)


def _shape(variable: Variable, sizes: dict[str, int]) -> tuple[int, ...]:
    """The shape of rewards. MATLAB has no vectors, only thin matrices."""
    thin = variable.shape in ((sizes["s"], 1), (1, sizes["s"])) and sizes["a"] > 1
    return (sizes["s"],) if thin and variable.dtype is None else variable.shape


def rewards(variable: Variable, sizes: dict[str, int]) -> Any:
    if variable.kind == "cell":
        return matrices(variable)
    return layouts.dense("rewards", variable.read()).reshape(_shape(variable, sizes))


def _scope(key: str) -> str:
    return key[: key.rfind(".") + 1]


def _plain(key: str) -> str:
    return re.sub(r"[\W_]", "", key.removeprefix(_scope(key))).lower()


def _unconstrained(variables: Variables, names: dict[str, str]) -> Variables:
    """Without a constraint's costs, which play no other role, whatever they are called."""
    if "constraint" not in names:
        return variables
    taken = _matches(variables, "constraint", names, False)
    return {key: variable for key, variable in variables.items() if key not in taken}


def _matches(variables: Variables, role: str, names: dict[str, str], costs: bool) -> list[str]:
    if role != "constraint":
        variables = _unconstrained(variables, names)
    if role in names:
        exact = [names[role]] if names[role] in variables else []
        return exact or [key for key in variables if key.endswith(f".{names[role]}")]
    groups = _COSTS if costs and role == "rewards" else USUAL[role]
    variables = {key: x for key, x in variables.items() if key not in names.values()}
    if "states" not in names and "sindices" not in map(_plain, variables):
        # Without pairs, a matrix Q holds action values.
        variables = {k: x for k, x in variables.items() if _plain(k) != "q" or len(x.shape) > 2}
    for group in groups:
        words = set(map(_plain, group.split()))
        keys = [key for key, x in variables.items() if _plain(key) in words and _suits(x, role)]
        if keys:  # beside an array, a lone number is no rival
            return [key for key in keys if math.prod(variables[key].shape) > 1] or keys
    return []


def _suits(variable: Variable, role: str) -> bool:
    """Short names mean many things: T may be a time, P0 a matrix, and h a horizon or a vector."""
    count, word = math.prod(variable.shape), _plain(variable.name)
    vector = count > 1 and count == max(variable.shape)
    if variable.kind not in ("array", "sparse", "cell", "pickle"):
        return variable.kind != "struct" and word == role  # to be refused, not dropped
    if role == "transitions":
        return variable.kind != "array" or len(variable.shape) > 2 or count > 1
    if role == "horizon":
        return word != "h" or count == 1
    if role == "terminal_rewards":
        return word != "h" or (vector and variable.name.endswith("h"))
    if role == "available":
        return word == role or len(variable.shape) > 1
    if role == "initial" and word != "initial":
        # Whole numbers under a plural may be a list of states, and no distribution.
        listing = word.endswith("states") and variable.dtype is not None
        listing = listing and np.issubdtype(variable.dtype, np.integer)
        single = re.search("(states?|s0)$|^s(init|start)", word)
        return (vector and not listing) or (count == 1 and bool(single))
    return True


def _arrays(variables: Variables) -> list[Variable]:
    kinds = "array", "sparse", "cell"
    return [x for x in variables.values() if x.kind in kinds and math.prod(x.shape) > 1]


def _seems_cost(key: str) -> bool:
    return bool(re.search("^[cg]$|cost", _plain(key)))


def _advice(missing: list[str], left: Variables, names: dict[str, str], costs: bool) -> str:
    """The options that would load the file, if its names mean what they seem to."""

    def pays(variable: Variable) -> bool:
        return bool(re.search("^[rcg]|rew|cost|pay", _plain(variable.name)))

    arrays = [variable for variable in _arrays(left) if not _names_flags(variable)]
    arrays.sort(key=lambda x: (x.kind != "cell", -len(x.shape)))
    guess = {}
    for role in missing:
        if arrays:
            arrays.sort(key=lambda x: pays(x) != (role == "rewards"))
            guess[role] = arrays.pop(0).name
    if not guess:
        second = spell_option("rewards", "FILE")
        return f"If they are in another file, pass {second}." * (missing == ["rewards"])
    advice = f"Name your own keys, as in {spell_option('names', names | guess)}"
    if not costs and _seems_cost(guess.get("rewards", "")):
        return f"{advice}, and for costs pass {spell_option('costs', True)}."
    return f"{advice}."
