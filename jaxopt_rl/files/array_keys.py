"""Which variable of a NumPy or MATLAB file plays which role in the model, and in what form."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxopt_rl.files import labels, roles
from jaxopt_rl.files.containers import Variable, Variables
from jaxopt_rl.files.options import LoadOptions, naming, spell_option
from jaxopt_rl.files.source import ModelSource
from jaxopt_rl.mdp import validation
from jaxopt_rl.mdp.build import arrays
from jaxopt_rl.mdp.build.axes import Axes, layout_of_matrices

_OPTIONAL = "horizon", "initial", "terminal", "available", "terminal_rewards"


@dataclasses.dataclass(frozen=True)
class Keys:
    """The variables of one file."""

    found: Variables  # by role
    left: Variables  # neither found, nor ignored, nor replaced by an option
    seen: list[str]
    first: int  # what its indices count from


def search(
    variables: Variables, needed: Sequence[str], names: dict[str, str], options: LoadOptions
) -> Keys:
    """Match the roles, by the user's `names` or else by the usual ones."""
    left, seen = _flattened(variables, options.ignored)
    found, pairs = Variables(), ("states", "actions") if "transitions" in needed else ()
    for role in dict.fromkeys([*needed, *pairs, "rewards", "constraint", *_OPTIONAL]):
        keys = _matches(left, role, names, options.costs)
        if main := found.get(needed[0]):  # another struct may hold another model
            near = ([key for key in keys if left[key].scope == x] for x in (main.scope, ""))
            keys = next(filter(None, near), keys if role in (*needed, *names) else [])
        if role not in needed and options.replaces(role):
            left = {key: variable for key, variable in left.items() if key not in keys}
        elif len(keys) > 1:
            option = (role, "NAME") if role == "constraint" else ("names", {role: "NAME"})
            raise ValueError(
                f"Both {keys[0]} and {keys[1]} could be the {role}. Say which with "
                f"{spell_option(*option)}."
            )
        elif keys:
            found[role] = left.pop(keys[0])
    spare = [key for key, variable in left.items() if variable.count > 1 and not variable.is_text]
    if len(needed) == len(spare) == 1 and needed[0] not in (*found, *names):
        if needed[0] == "rewards" and options.costs is None and left[spare[0]].word in ("c", "g"):
            raise ValueError(f"{spare[0]} may hold costs. {roles.how_to_supply('rewards')}")
        found[needed[0]] = left.pop(spare[0])  # a file for one role, with one array
    if missing := [role for role in needed if role not in found]:
        usual = names.get(missing[0]) or " or ".join(roles.ARRAYS[missing[0]][0].split())
        raise ValueError(
            f"The {missing[0]} must be saved as {usual}, but the file holds "
            f"{', '.join(seen) or 'no array'}. {roles.how_to_supply(missing[0])}"
        )
    if "rewards" in needed:
        _check_sense(found["rewards"], "rewards" in names, options)
    return Keys(found, left, seen, found[needed[0]].first)


def _check_sense(paid: Variable, named: bool, options: LoadOptions) -> None:
    """Refuse costs that would be maximized, and rewards that would be minimized."""
    roles.check_no_costs(paid.name, options)
    if options.costs and not named and "reward" in paid.word:
        raise ValueError(
            f"By its name, {paid.name} holds no costs. Drop costs=True or, if it does hold them, "
            f"also pass {spell_option('names', {'rewards': paid.name})}."
        )


def _flattened(variables: Variables, ignored: Sequence[str]) -> tuple[Variables, list[str]]:
    """The variables that are not ignored, with a struct's fields (mdp.P), and all names."""
    flat, seen = Variables(), list(variables)
    skipped = {seen[place] for name in ignored for place in roles.titled(seen, name)}
    for key, variable in variables.items():
        if key not in skipped and variable.kind == "struct":
            fields, inner = _flattened(variable.read(), ignored)
            flat, seen = flat | fields, seen + inner
        elif key not in skipped:
            flat[key] = variable
    return flat, seen


def _matches(
    variables: Variables, role: str, names: dict[str, str], costs: bool | None
) -> list[str]:
    def called(name: str) -> list[str]:
        return [name] if name in variables else [x for x in variables if x.endswith(f".{name}")]

    if role in names:
        return called(names[role])
    taken = {key for name in names.values() for key in called(name)}
    free = [variable for key, variable in variables.items() if key not in taken]
    if "states" not in names and all(x.word != "sindices" for x in free):
        free = [x for x in free if x.word != "q" or len(x.shape) > 2]  # those are action values
    for table, single in (roles.ARRAYS, False), (roles.NUMBERS, True):
        # Only a lower-case h is pymdptoolbox's terminal reward.
        suited = [x for x in free if x.is_single == single and (single or x.name[-1] != "H")]
        for group in roles.aliases(table, role, costs):
            if keys := [x.name for x in suited if x.word in group]:
                return keys
    return []


def with_stored(source: ModelSource, keys: Keys, options: LoadOptions) -> ModelSource:
    """The source with the optional parts that a file holds, and with the file's leftovers."""
    parts, (num_states, num_actions) = {}, source.outcomes.shape[-2:]
    for role in keys.found.keys() & set(_OPTIONAL):
        variable, pairs = keys.found[role], num_states * num_actions
        skip = spell_option("ignore", [variable.name])
        with naming(f"{variable.name} is read as the {role}, unless you pass {skip}"):
            if role == "available":
                parts[role] = entries(role, variable, pairs, source.horizon * pairs)
            elif role == "terminal_rewards":
                parts[role] = _terminal_rewards(variable, num_states, options)
            elif role == "horizon":
                parts[role] = number(role, variable)
            else:
                parts[role] = _states(role, variable, source, keys.first)
    sizes = num_states, num_actions, source.horizon, int(source.outcomes.possible().sum())
    leftovers = [key for key, x in keys.left.items() if _may_belong(x, sizes, keys.first)]
    return source.with_file(keys.seen, leftovers, **parts)


def _states(role: str, variable: Variable, source: ModelSource, first: int) -> np.ndarray:
    """The start's distribution or the terminal states' mask, from a vector or from indices."""
    num_states = len(source.states)
    if role == "initial" and not variable.is_single:
        return validation.start(entries(role, variable, 1, num_states).ravel(), num_states)
    if variable.count > num_states or variable.count not in (0, *variable.shape, 1):
        raise ValueError(f"It has shape {variable.shape}; expected a mask [S] or a list of states.")
    listed = arrays.dense(role, variable.read()).ravel()
    listed = validation.listed_states(listed if role == "terminal" else listed[0], num_states)
    if listed.dtype != bool and source.states[0] != str(first):
        raise ValueError(f"Its file counts from {first}, unlike the model. Save a vector [S].")
    if role == "initial":
        return labels.start(listed[0], source.states)
    return labels.terminal(listed, source.states)


def _terminal_rewards(variable: Variable, num_states: int, options: LoadOptions) -> np.ndarray:
    """In the sense of `costs`. A name that says neither cost nor reward, such as h, has it."""
    paid = entries("terminal_rewards", variable, num_states).ravel()
    if "cost" not in variable.word:
        roles.check_no_costs(variable.name, options)
    opposite = ("reward" if options.costs else "cost") in variable.word
    return 0.0 - paid if opposite and paid.dtype != bool else paid


def _may_belong(variable: Variable, sizes: tuple[int, ...], first: int) -> bool:
    """Whether a leftover has an axis of states or pairs, lists states, or may be a discount.

    A usual name in another form counts too. `sizes` are S, A, H and the number of nonzero rows.
    """
    num_states, axes = sizes[0], {sizes[0], sizes[0] * sizes[1], sizes[3]} & set(variable.shape)
    if not variable.count or variable.word in roles.words(roles.COUNTERS):
        return False
    if variable.is_text:
        return bool(getattr(variable.dtype, "names", None))  # a record's fields may be numbers
    if any(variable.word in roles.words(roles.ARRAYS[role][0]) for role in _OPTIONAL[1:]):
        return True
    if variable.kind == "cell":
        return any(getattr(x, "dtype", np.dtype(str)).kind in "biuf" for x in variable.read().flat)
    discount = roles.is_discount(variable.word)
    if variable.kind == "pickle" or variable.count > max(num_states, *axes, 0):
        return variable.kind == "pickle" or bool(axes) or discount
    with naming(f"To skip it, pass {spell_option('ignore', [variable.name])}"):
        values = arrays.dense(variable.name, variable.read()).ravel()
    if axes - {1}:  # a row index is harmless
        steps = np.diff(values.astype(float))
        return len(values) < 3 or not (values[0] in (0, 1) and (steps == 1).all())
    if discount:
        return bool((values != 1).any())
    states = np.isin(values, first + np.arange(num_states)).all() and len({*values}) == len(values)
    chance = len(values) == 1 and 0 < values[0] < 1
    # The value alone does not tell a size: in MATLAB, the last state is S.
    is_size = np.isin(values, sizes).all() and roles.SIZES.fullmatch(variable.word)
    return bool(chance or (states and not is_size))


def number(role: str, variable: Variable) -> Any:
    """A stored number as a Python value. MATLAB keeps whole numbers as floats."""
    item = entries(role, variable, 1).item()
    return int(item) if isinstance(item, float) and item.is_integer() else item


def entries(role: str, variable: Variable, *counts: int) -> np.ndarray:
    """A variable's numbers, if its header shows one of these counts of them."""
    if variable.count not in counts:
        raise ValueError(
            f"{variable.name} has shape {variable.shape}, but as the {role} it must have "
            f"{' or '.join(f'{count:,}' for count in counts)} entries."
        )
    return arrays.dense(role, variable.read())


def matrices(variable: Variable) -> Any:
    """The members of a MATLAB cell array, one for each action."""
    cells = variable.read()
    numeric = (getattr(x, "ndim", 0) == 2 and x.dtype.kind in "biuf" for x in cells.flat)
    if not cells.size or cells.size != max(cells.shape) or not all(numeric):
        raise ValueError("A cell array must be one row of matrices [S, S], one for each action.")
    return cells.ravel()


def rewards(variable: Variable, axes: Axes, given: str | None) -> tuple[Callable[[], Any], str]:
    """A function that unpacks the rewards, and their layout, which the header is enough to tell."""
    variable.check()
    if variable.kind == "cell":
        layout = layout_of_matrices(given or ("ans" if axes.layout == "ans" else None))
        return lambda: matrices(variable), layout
    num_states, num_actions = axes.shape("sa")
    # MATLAB has no vectors [S], only [S, 1] and [1, S].
    thin = variable.shape in ((num_states, 1), (1, num_states)) and num_actions > 1
    shape = (num_states,) if thin and variable.first else variable.shape
    layout = axes.reward_layout(shape, given)
    return lambda: arrays.dense("rewards", variable.read()).reshape(shape), layout
