"""Which variable of a NumPy or MATLAB file plays which role in the model, and in what form."""

import dataclasses
import re
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files.containers import Variable, Variables
from jaxopt_rl.files.options import LoadOptions, spell_option
from jaxopt_rl.files.roles import KEYS, aliases, how_to_supply
from jaxopt_rl.mdp.build import arrays, conventions
from jaxopt_rl.mdp.build.axes import Axes

_NEEDED = "transitions", "rewards"


@dataclasses.dataclass(frozen=True)
class KeySearch:
    """The search for variables: by the user's `names` for their roles, or else by aliases."""

    names: dict[str, str]
    options: LoadOptions
    constraint: str | None = None  # the key of a constraint's costs; it takes no other role

    def choose(self, variables: Variables, roles: list[str]) -> tuple[Variables, Variables]:
        """The variable for each of these roles that has one, and the variables left over."""
        names, costs = self.names, bool(self.options.costs)
        needed = [role for role in roles if role in _NEEDED]
        variables = self._open_structs(variables, [*needed, *filter(self._name, roles)])
        left, chosen = dict(variables), Variables()
        # Match the roles in `names` before the optional others, so that no alias takes their keys.
        for role in sorted(roles, key=lambda role: (role != needed[0], not self._name(role))):
            keys = self._nearest(left, role, chosen.get(needed[0]))
            if self._is_replaced(role):
                for key in keys if role in ("horizon", "initial") else ():  # dropped with no notice
                    del left[key]
            elif len(keys) > 1:
                option = (role, "NAME") if role == "constraint" else ("names", {role: "NAME"})
                raise ValueError(
                    f"Both {keys[0]} and {keys[1]} could be the {role}. Say which with "
                    f"{spell_option(*option)}."
                )
            elif keys:
                chosen[role] = left.pop(keys[0])
            elif (name := self._name(role)) is not None:
                hint = checks.nearest(name, variables)
                raise ValueError(f"The file has no {name!r} for the {role}. {hint}")
        spare = [x for x in self._unreserved(left).values() if x.is_array]
        if len(needed) == 1 and needed[0] not in chosen and len(spare) == 1:
            if needed == ["rewards"] and not costs and re.search("^[cg]$|cost", spare[0].word):
                raise ValueError(f"{spare[0].name} may hold costs. {how_to_supply('rewards')}")
            chosen[needed[0]] = left.pop(spare[0].name)  # a file for one role, with one array
        if missing := [role for role in needed if role not in chosen]:
            raise ValueError(
                f"The {missing[0]} must be saved as {' or '.join(KEYS[missing[0]][0].split())}, "
                f"but the file holds {', '.join(variables) or 'no array'}. "
                + how_to_supply(missing[0])
            )
        paid = chosen.get("rewards")
        if paid and costs and "rewards" not in names and not holds_costs(paid, costs):
            raise ValueError(
                f"By its name, {paid.name} holds no costs. Drop costs=True or, if it does hold "
                f"them, also pass {spell_option('names', names | {'rewards': paid.name})}."
            )
        return chosen, left

    def _name(self, role: str) -> str | None:
        return self.constraint if role == "constraint" else self.names.get(role)

    def _is_replaced(self, role: str) -> bool:
        """Whether an option takes the place of the file's variable. "nonzero" only narrows it."""
        if role in (*_NEEDED, "constraint") or (given := getattr(self.options, role, None)) is None:
            return False
        return not (role == "available" and conventions.is_nonzero(given))

    def _open_structs(self, variables: Variables, roles: list[str]) -> Variables:
        """Replace structs by their fields (mdp.P) while a role is unmatched. That loads them."""
        variables = dict(variables)
        while not all(self._matches(variables, role) for role in roles):
            structs = [key for key, variable in variables.items() if variable.kind == "struct"]
            if not structs:
                break
            for key in structs:
                variables |= variables.pop(key).read()
        return variables

    def _nearest(self, variables: Variables, role: str, main: Variable | None) -> list[str]:
        """A role's keys, first in the struct of `main`, since another may hold another model."""
        for scope in (main.scope, "") if main else ():
            near = {key: variable for key, variable in variables.items() if variable.scope == scope}
            if keys := self._matches(near, role):
                return keys
        return self._matches(variables, role) if self._name(role) or role in _NEEDED else []

    def _unreserved(self, variables: Variables) -> Variables:
        reserved = [] if self.constraint is None else self._matches(variables, "constraint")
        return {key: variable for key, variable in variables.items() if key not in reserved}

    def _matches(self, variables: Variables, role: str) -> list[str]:
        if role != "constraint":
            variables = self._unreserved(variables)
        if (name := self._name(role)) is not None:
            return [name] if name in variables else [x for x in variables if x.endswith(f".{name}")]
        free = [x for key, x in variables.items() if key not in self.names.values()]
        if "states" not in self.names and all(x.word != "sindices" for x in free):
            # Without pairs, a matrix Q holds action values.
            free = [x for x in free if x.word != "q" or len(x.shape) > 2]
        for group in aliases(role, self.options.costs):
            if found := [x for x in free if x.word in group and _suits(x, role)]:
                # Prefer arrays to scalars, as a matrix T to a time T.
                return [x.name for x in found if x.count > 1] or [x.name for x in found]
        return []


def _suits(variable: Variable, role: str) -> bool:
    """Short names mean many things: T may be a time, P0 a matrix, and h a horizon or a vector."""
    count, word, vector = variable.count, variable.word, variable.is_vector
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


def holds_costs(variable: Variable, costs: bool) -> bool:
    """Whether the name says costs. A neutral name, such as R or h, follows `costs`."""
    word = variable.word
    return bool(re.search("cost|penalt|loss", word)) or (costs and "reward" not in word)


def pop_misfits(found: Variables, names: dict[str, str], num_states: int) -> Variables:
    """Take out a vector that has the wrong length and a vague name: p0, h or start_states."""
    misfits = [
        role
        for role in ("initial", "terminal_rewards")
        if role in found.keys() - names.keys()
        and re.search("^.{,6}$|states$", found[role].word)
        and found[role].count not in (1, num_states)
    ]
    return {variable.name: variable for variable in map(found.pop, misfits)}


def matrices(variable: Variable) -> Any:
    """The members of a MATLAB cell array, one for each action."""
    cells = variable.read()
    numeric = (getattr(x, "ndim", 0) == 2 and x.dtype.kind in "biuf" for x in cells.flat)
    if not cells.size or cells.size != max(cells.shape) or not all(numeric):
        raise ValueError("A cell array must be one row of matrices [S, S], one for each action.")
    return cells.ravel()


def reward_layout(variable: Variable, axes: Axes, given: str | None) -> str:
    """The layout of rewards, from their header. A cell array has a matrix for each action."""
    variable.check()
    if variable.kind == "cell":
        return "ans" if (given or axes.layout) == "ans" else "ass"
    return axes.reward_layout(_reward_shape(variable, axes), given)


def rewards(variable: Variable, axes: Axes) -> Any:
    if variable.kind == "cell":
        return matrices(variable)
    return arrays.dense("rewards", variable.read()).reshape(_reward_shape(variable, axes))


def _reward_shape(variable: Variable, axes: Axes) -> tuple[int, ...]:
    """The rewards' shape, with MATLAB's [S, 1] or [1, S] read as a vector [S]."""
    num_states, num_actions = axes.shape("sa")
    thin = variable.shape in ((num_states, 1), (1, num_states)) and num_actions > 1
    return (num_states,) if thin and variable.dtype is None else variable.shape
