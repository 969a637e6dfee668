"""Advice on variables that play no role, from what their names and entries suggest.

A guess may word a message or stop the loading. It never changes the MDP that is read.
"""

import contextlib
import re
from collections.abc import Collection

import numpy as np

from jaxopt_rl.files.containers import Variable, Variables
from jaxopt_rl.files.options import spell_option
from jaxopt_rl.mdp.build import arrays
from jaxopt_rl.mdp.build.conventions import HOW_TO_END

_STARTLIKE = re.compile("start|init|^(x0|mu|rho)$")
_ENDLIKE = re.compile("termina|final|goal|done|absorb|sink|^(is)?(term|end)(s?$|mask|flag|state)")
_FLAGLIKE = re.compile("^is|done|terminated|absorb|(mask|flag|state)s?$")
_REWARDLIKE = re.compile("^[rcg]|rew|cost|pay")
_HOW_TO_END_STEPS = "send those steps to an added state that stays put and pays 0"


def missing(roles: list[str], spare: list[Variable], names: dict[str, str], costs: bool) -> str:
    """The options that would supply these roles, if the spare arrays are what they seem."""
    spare = [variable for variable in spare if not names_flags(variable)]
    spare.sort(key=lambda x: (x.kind != "cell", -len(x.shape)))
    guess = {}
    for role in roles[: len(spare)]:
        spare.sort(key=lambda x: bool(_REWARDLIKE.search(x.word)) != (role == "rewards"))
        guess[role] = spare.pop(0)
    if not guess:
        option = spell_option("rewards", "FILE")
        return f"If they are in another file, pass {option}." if roles == ["rewards"] else ""
    option = spell_option("names", names | {role: x.name for role, x in guess.items()})
    if not costs and "rewards" in guess and seems_cost(guess["rewards"]):
        option += f", and for costs pass {spell_option('costs', True)}"
    return f"Name your own keys, as in {option}."


def ignored(left: Variables, num_states: int, num_actions: int, open_roles: Collection[str]) -> str:
    """The notice that lists unused variables, with the unfilled roles that each might play."""
    notice, not_flags = f"Ignored {', '.join(left)} in the file.", []
    for key, variable in left.items() if "available" in open_roles else ():
        fits = variable.shape == (num_states, num_actions) and not _ENDLIKE.search(variable.word)
        if fits and _binary(variable) is not None:
            option = spell_option("names", {"available": key})
            notice += f" If {key} marks the available actions, pass {option}."
    for key, variable in left.items():
        may_end, surely_flags = _marks_ends(variable, num_states, num_actions)
        if may_end:
            by_state = variable.count <= max(variable.shape, default=1)
            how = HOW_TO_END if by_state else _HOW_TO_END_STEPS
            notice += f" If {key} marks where episodes end, {how}; otherwise they go on."
        if not surely_flags:
            not_flags.append(variable)
    no_start = "initial" in open_roles
    for variable in sorted(not_flags, key=lambda x: not _STARTLIKE.search(x.word)):
        key, word = variable.name, variable.word
        vector = variable.is_vector and variable.count == num_states
        single = variable.count == 1 and re.search("start|init|^x0$", word)
        if vector and "terminal_rewards" in open_roles and re.search("^h$|term|final", word):
            option = spell_option("names", {"terminal_rewards": key})
            notice += f" If {key} is paid after the last step, pass {option}."
        elif no_start and (vector or single):
            option = spell_option("names", {"initial": key})
            notice += f" The start is the first state; if it is {key}, pass {option}."
            no_start = bool(_STARTLIKE.search(word))
        elif no_start and re.search("(start|init).*states$", word):
            option = "initial={label: probability}"
            notice += f" The start is the first state; if {key} lists others, pass {option}."
    return notice if left else ""


def seems_cost(variable: Variable) -> bool:
    return bool(re.search("^[cg]$|cost", variable.word))


def names_flags(variable: Variable) -> bool:
    """Whether its name is that of flags for terminal states, such as is_terminal."""
    return bool(_ENDLIKE.search(variable.word) and _FLAGLIKE.search(variable.word))


def _marks_ends(variable: Variable, num_states: int, num_actions: int) -> tuple[bool, bool]:
    """Whether the variable may mark where episodes end, and whether it surely holds flags."""
    if names_flags(variable):
        return True, True
    word, shape = variable.word, variable.shape
    by_state = variable.count == num_states == max(shape, default=0) and not _STARTLIKE.search(word)
    by_step = shape == (num_states, num_actions) and _ENDLIKE.search(word)
    if not (by_state or by_step) or (table := _binary(variable)) is None:
        return False, False
    return table.dtype == bool or bool(_ENDLIKE.search(word)), table.dtype == bool


def _binary(variable: Variable) -> np.ndarray | None:
    """The array, if it holds 0 and 1 and nothing else."""
    if variable.kind in ("array", "sparse"):
        with contextlib.suppress(ValueError):  # an unreadable spare variable is no error
            table = arrays.dense(variable.name, variable.read())
            if np.isin(table, (0, 1)).all() and 0 < table.sum() < table.size:
                return table
    return None
