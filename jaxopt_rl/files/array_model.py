"""The reader of models that were saved as named arrays, by NumPy or MATLAB."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files import archive, array_keys, csv_text, roles
from jaxopt_rl.files.containers import Variables, open_arrays
from jaxopt_rl.files.options import LoadOptions, naming, spell_option
from jaxopt_rl.files.source import ModelSource, choose_horizon
from jaxopt_rl.mdp.build import arrays, doubts
from jaxopt_rl.mdp.build.axes import Axes, brackets, infer_layout, layout_of_matrices
from jaxopt_rl.mdp.build.outcomes import Outcomes, name_row
from jaxopt_rl.mdp.limits import check_horizon, check_outcomes
from jaxopt_rl.mdp.model import MDP


def read(path: Path, options: LoadOptions) -> ModelSource | MDP:
    """A second file of arrays is read here too, since it may hold more than the rewards."""
    with contextlib.ExitStack() as stack:
        variables = stack.enter_context(open_arrays(path))
        if archive.MARKER in variables:
            return archive.read(variables, options)
        second, tabled = options.second_file, csv_text.is_table(options.second_file)
        options.refuse("a file of arrays", "reward_layout" if tabled else "where")
        known = roles.ARRAYS | roles.NUMBERS | (roles.COLUMNS if tabled else {})
        names = roles.named(options, list(known))
        needed = ["transitions"] if second else ["transitions", "rewards"]
        files = [array_keys.search(variables, needed, names, options)]
        if second and not tabled:
            with naming(second):
                variables = stack.enter_context(open_arrays(second))
                files.append(array_keys.search(variables, ["rewards"], names, options))
        source = _source(files[-1].found | files[0].found, options, files[0].first)
        files[0] = dataclasses.replace(files[0], first=int(source.states[0]))
        for keys in files:
            source = array_keys.with_stored(source, keys, options)
        return dataclasses.replace(source, joined=not tabled, names=names)


def _source(found: Variables, options: LoadOptions, first: int) -> ModelSource:
    hooks: dict[str, Any] = {}
    if {"states", "actions"} & set(found):
        outcomes, horizon, costs, first = _read_pairs(found, options, first)
        hooks["check"] = functools.partial(arrays.check_paired, first=first)
    else:
        outcomes, axes = _read_arrays(found, options, first)
        horizon, costs = axes.sizes["h"], _constraint_costs(found, axes, options.reward_layout)
        if options.layout is None:
            hooks["check_layout"] = functools.partial(
                doubts.check_transposed, outcomes, axes, options.reward_layout
            )
    *stages, states, actions = ([str(first + i) for i in range(size)] for size in outcomes.shape)
    outcomes = outcomes.replace(describe=lambda *index: name_row(*np.add(index, first)))
    if "rewards" not in found:  # an empty row needs an outcome, whose reward may forbid the action
        outcomes = outcomes.with_loops(~outcomes.possible(), probability=0)
    axis_labels = states, actions, stages[0] if stages else None
    return ModelSource(outcomes, horizon, *axis_labels, constraint_costs=costs, **hooks)


def _horizon(found: Variables, options: LoadOptions, stages: int | None = None) -> int:
    if "horizon" in found:
        return check_horizon(array_keys.number("horizon", found["horizon"]))
    return choose_horizon(options, stages)


def _read_pairs(
    found: Variables, options: LoadOptions, first: int
) -> tuple[Outcomes, int, np.ndarray | None, int]:
    """The outcomes, the horizon, a constraint's costs, and what the file really counts from."""
    options.refuse("a list of state-action pairs", "layout", "reward_layout")
    count = (*found["transitions"].shape, 0)[0]
    for role in {"states", "actions"} - set(found):
        raise ValueError(
            f"A list of state-action pairs also needs its {role}, as {roles.ARRAYS[role][0]}. "
            + roles.how_to_supply(role)
        )
    states, actions, paid, fuel = (
        array_keys.entries(role, found[role], count).ravel() if role in found else np.zeros(count)
        for role in ("states", "actions", "rewards", "constraint")
    )
    horizon, transitions = _horizon(found, options), found["transitions"].read_nonzero()
    first = 0 if (states == 0).any() else first  # a state 0 shows that MATLAB did not write them
    outcomes, costs = arrays.read_pairs(states, actions, transitions, paid, first), None
    if "constraint" in found:
        costs, pairs = np.zeros(outcomes.shape), (x.astype(int) - first for x in (states, actions))
        costs[*pairs] = checks.numbers(found["constraint"].name, fuel)
    return outcomes, horizon, costs, first


def _read_arrays(found: Variables, options: LoadOptions, first: int) -> tuple[Outcomes, Axes]:
    """Shapes are judged from the headers, before any large array is unpacked."""
    stored, paid = found["transitions"], found.get("rewards")
    stored.check()
    transitions: Any = stored
    layout = options.layout
    if stored.kind == "cell":
        transitions = arrays.stack("transitions", array_keys.matrices(stored))
        layout = layout_of_matrices(layout)
    elif len(stored.shape) == 2:
        if stored.kind != "sparse":
            check_outcomes("The next states", stored.count)
        transitions = stored.read()
        if layout is None:
            doubts.check_not_chances(transitions, paid.shape if paid else (), spell_option)
    shape = transitions.shape
    layout = layout or infer_layout(shape, spell_option)
    horizon = _horizon(found, options, shape[0] if len(shape) == 4 else None)
    axes = Axes.of(shape, layout, horizon, spell_option)
    unpack, reward_layout = lambda: np.zeros(axes.shape("sa")), "sa"
    if paid is not None:
        with naming(f"Beside {stored.name} of shape {shape}, read as {layout}"):
            unpack, reward_layout = array_keys.rewards(paid, axes, options.reward_layout)
        cube = shape[0] > 1 and paid.shape == shape[:1] * 3
        if stored.kind == "cell" and cube and not options.reward_layout:
            raise ValueError(
                f"With S = A, the shape of {paid.name} does not tell its axes. Pass "
                f"{spell_option('reward_layout', 'ssa')} for [S, S, A], or 'ass' for [A, S, S]."
            )
    if transitions is stored and getattr(transitions := stored.read_nonzero(), "nnz", 1) == 0:
        raise ValueError(f"{stored.name} holds only zeros.")
    return arrays.read_arrays(transitions, unpack(), axes, reward_layout, first), axes


def _constraint_costs(found: Variables, axes: Axes, reward_layout: str | None) -> np.ndarray | None:
    if (variable := found.get("constraint")) is None:
        return None
    by_pair = "as" if reward_layout == "as" else "sa"
    if variable.shape not in (axes.shape(by_pair), axes.shape("hsa")):
        raise ValueError(
            f"{variable.name} has shape {variable.shape}, but as the constraint it must be "
            f"{brackets(by_pair)} = {axes.shape(by_pair)} or [H, S, A] = {axes.shape('hsa')}."
        )
    costs = checks.numbers(variable.name, arrays.dense(variable.name, variable.read()))
    return costs.T if by_pair == "as" and costs.ndim == 2 else costs
