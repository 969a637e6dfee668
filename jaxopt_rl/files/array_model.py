"""The reader of models that were saved as named arrays, by NumPy or MATLAB."""

import contextlib
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files import archive, array_keys, csv_text, roles
from jaxopt_rl.files.containers import Variable, Variables, open_arrays
from jaxopt_rl.files.options import LoadOptions, naming, spell_option
from jaxopt_rl.files.source import ModelSource, choose_horizon
from jaxopt_rl.mdp import validation
from jaxopt_rl.mdp.build import arrays, conventions
from jaxopt_rl.mdp.build.axes import BY_ACTION, Axes, brackets, infer_layout
from jaxopt_rl.mdp.build.outcomes import Outcomes, name_row
from jaxopt_rl.mdp.limits import check_horizon, check_outcomes
from jaxopt_rl.mdp.model import MDP

# A name that matches both, such as is_terminal, is that of flags for terminal states.
_END = re.compile("termina|final|goal|done|absorb|sink|^(is)?(term|end)(s?$|mask|flag|state)")
_FLAG = re.compile("^is|done|terminated|absorb|(mask|flag|state)s?$")


def read(path: Path, options: LoadOptions) -> ModelSource | MDP:
    """A second file of arrays is read here too, since it may hold more than the rewards."""
    with contextlib.ExitStack() as files:
        variables = files.enter_context(open_arrays(path))
        if archive.MARKER in variables:
            return archive.read(variables, options)
        second, tabled = options.second_file, csv_text.is_table(options.second_file)
        options.refuse("a file of arrays", "reward_layout" if tabled else "where")
        names = roles.named(options, [*(roles.REWARD_COLUMNS if tabled else ()), *roles.KEYS])
        search = array_keys.KeySearch(names, options, options.constraint)
        paid, foreign = Variables(), Variables()
        if second and not tabled:
            with naming(second):
                paid, foreign = search.choose(files.enter_context(open_arrays(second)), ["rewards"])
            if _first_index(second) == _first_index(path):  # else its indices count differently
                variables, foreign = foreign | variables, {}
        wanted = [role for role in roles.KEYS if role != "rewards" or not second]
        if options.constraint is not None:
            wanted.append("constraint")
        found, left = search.choose(variables, wanted)
        return _source(paid | found, left | foreign, names, options, _first_index(path))


def _first_index(path: Path) -> int:
    """What the file's language counts states and actions from."""
    return int(path.suffix.lower() == ".mat")


def _source(
    found: Variables, left: Variables, names: dict[str, str], options: LoadOptions, first: int
) -> ModelSource:
    axes = None
    if {"states", "actions"} & set(found):
        outcomes, horizon, costs, first = _read_pairs(found, options, first)
    else:
        outcomes, axes = _read_arrays(found, options, first)
        horizon, costs = axes.sizes["h"], _constraint_costs(found, axes, options.reward_layout)
    *stages, states, actions = ([str(first + i) for i in range(size)] for size in outcomes.shape)
    left |= array_keys.pop_misfits(found, names, len(states))
    stored = _stored(found, horizon, len(states), len(actions), bool(options.costs))

    def notice(mdp: MDP) -> None:
        if axes and options.layout is None:
            used = None if conventions.is_nonzero(options.available) else np.asarray(mdp.available)
            arrays.notice_transposed(outcomes, axes, used, options.reward_layout)
        if left:
            warnings.warn(
                f"Ignored {', '.join(left)} in the file. To give one a role, such as the start, "
                f"pass {spell_option('names', {'initial': 'NAME'})}. If one marks where episodes "
                f"end, {conventions.HOW_TO_END}; otherwise they go on.",
                stacklevel=2,
            )

    labelled = outcomes.replace(describe=lambda *index: name_row(*np.add(index, first)))
    if "rewards" not in found:  # an empty row needs an outcome, whose reward may forbid the action
        labelled = labelled.with_loops(~outcomes.possible(), probability=0)
    stored |= {"constraint_costs": costs, "joined": "rewards" in found, "names": names}
    stage_labels = stages[0] if stages else None
    return ModelSource(labelled, horizon, states, actions, stage_labels, notice=notice, **stored)


def _horizon(found: Variables, options: LoadOptions, stages: int | None = None) -> int:
    if "horizon" in found:
        return check_horizon(_single("horizon", found["horizon"]))
    return choose_horizon(options, stages)


def _single(role: str, variable: Variable) -> Any:
    """A stored number or word as a Python value. MATLAB keeps whole numbers as floats."""
    _check_entries(role, variable, 1)
    item = np.asarray(variable.read()).item()
    return int(item) if isinstance(item, float) and item.is_integer() else item


def _check_entries(role: str, variable: Variable, *counts: int) -> None:
    if variable.count not in counts:
        raise ValueError(
            f"{variable.name} has shape {variable.shape}, but as the {role} it must have "
            f"{' or '.join(f'{count:,}' for count in counts)} entries."
        )


def _read_pairs(
    found: Variables, options: LoadOptions, first: int
) -> tuple[Outcomes, int, np.ndarray | None, int]:
    """The outcomes, the horizon, a constraint's costs, and what the file really counts from."""
    options.refuse("a list of state-action pairs", "layout", "reward_layout")
    count = (*found["transitions"].shape, 0)[0]
    for role in "states", "actions":
        if role not in found:
            raise ValueError(
                f"A list of state-action pairs also needs its {role}, as {roles.KEYS[role][0]}. "
                + roles.how_to_supply(role)
            )
    for role in {"states", "actions", "rewards", "constraint"} & set(found):
        _check_entries(role, found[role], count)
    horizon, transitions = _horizon(found, options), found["transitions"].read_nonzero()
    paid = found["rewards"].read() if "rewards" in found else np.zeros(count)
    states, actions = (arrays.dense(role, found[role].read()) for role in ("states", "actions"))
    first = 0 if (states == 0).any() else first  # a state 0 shows that MATLAB did not write them
    outcomes, costs = arrays.read_pairs(states, actions, transitions, paid, first), None
    if "constraint" in found:
        pairs = tuple(index.ravel().astype(int) - first for index in (states, actions))
        costs = np.zeros(outcomes.shape)
        costs[pairs] = _finite(found["constraint"]).ravel()
    return outcomes, horizon, costs, first


def _read_arrays(found: Variables, options: LoadOptions, first: int) -> tuple[Outcomes, Axes]:
    """Shapes are judged from the headers, before any large array is unpacked."""
    stored, paid = found["transitions"], found.get("rewards")
    stored.check()
    cells = array_keys.matrices(stored) if stored.kind == "cell" else None
    shape = stored.shape if cells is None else (len(cells), cells[0].shape[0], cells[0].shape[0])
    if cells is not None and options.layout not in (None, *BY_ACTION):
        raise ValueError(
            f"A cell array has a matrix for each action: drop layout={options.layout!r}."
        )
    layout = options.layout or (infer_layout(shape, spell_option) if cells is None else "ass")
    horizon = _horizon(found, options, shape[0] if len(shape) == 4 else None)
    axes, reward_layout = Axes.of(shape, layout, horizon, spell_option), "sa"
    if paid is not None:
        with naming(f"Beside {stored.name} of shape {shape}, read as {layout}"):
            reward_layout = array_keys.reward_layout(paid, axes, options.reward_layout)
        cube = paid.kind != "cell" and paid.shape == shape[:1] * 3
        if cells is not None and cube and shape[0] > 1 and options.reward_layout is None:
            warnings.warn(
                f"Read {paid.name} with the action first, as in the cell array {stored.name}, "
                "though with S = A its shape cannot tell. For [S, S, A] pass "
                f"{spell_option('reward_layout', 'ssa')}; {reward_layout!r} silences this.",
                stacklevel=2,
            )
    transitions: Any
    if cells is not None:
        transitions = arrays.stack("transitions", cells)
    elif len(shape) == 2:
        check_outcomes("The next states", stored.count)
        transitions = stored.read()
    elif getattr(transitions := stored.read_nonzero(), "nnz", 1) == 0:
        raise ValueError(f"{stored.name} holds only zeros.")
    table = np.zeros(axes.shape("sa")) if paid is None else array_keys.rewards(paid, axes)
    if options.layout is None:
        arrays.check_not_chances(transitions, table, axes)
    return arrays.read_arrays(transitions, table, axes, reward_layout, first), axes


def _constraint_costs(found: Variables, axes: Axes, reward_layout: str | None) -> np.ndarray | None:
    if (variable := found.get("constraint")) is None:
        return None
    by_pair = "as" if reward_layout == "as" else "sa"
    if variable.shape not in (axes.shape(by_pair), axes.shape("hsa")):
        raise ValueError(
            f"{variable.name} has shape {variable.shape}, but as the constraint it must be "
            f"{brackets(by_pair)} = {axes.shape(by_pair)} or [H, S, A] = {axes.shape('hsa')}."
        )
    costs = _finite(variable)
    return costs.T if by_pair == "as" and costs.ndim == 2 else costs


def _finite(variable: Variable) -> np.ndarray:
    return checks.numbers(variable.name, arrays.dense(variable.name, variable.read()))


def _stored(
    found: Variables, horizon: int, num_states: int, num_actions: int, costs: bool
) -> dict[str, Any]:
    """The start, the mask and the terminal rewards, of those that the file holds."""
    stored, pairs = {}, num_states * num_actions
    if (start := found.get("initial")) and start.count == 1:
        stored["initial"] = _single("initial", start)
    elif start:
        stored["initial"] = _table("initial", start, 1, num_states).ravel()
        with naming(f"{start.name} is read as the start"):
            validation.start(stored["initial"], num_states)
    if mask := found.get("available"):
        stored["available"] = _table("available", mask, pairs, horizon * pairs)
    if final := found.get("terminal_rewards"):
        paid = _table("terminal_rewards", final, num_states).ravel()
        if _END.search(final.word) and _FLAG.search(final.word) and np.isin(paid, (0, 1)).all():
            raise ValueError(
                f"{final.name} marks states, and holds no rewards. To end the episode there, "
                f"{conventions.HOW_TO_END}. To pay after the last step, save the rewards as "
                "terminal_rewards."
            )
        same_sense = array_keys.holds_costs(final, costs) == costs
        stored["terminal_rewards"] = paid if same_sense else 0.0 - paid
    return stored


def _table(role: str, variable: Variable, *counts: int) -> np.ndarray:
    _check_entries(role, variable, *counts)
    return arrays.dense(role, variable.read())
