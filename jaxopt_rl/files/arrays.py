"""Models that other tools saved as named arrays."""

import contextlib
import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files import keys, rewards
from jaxopt_rl.files.containers import Variable, Variables, open_arrays, scalar
from jaxopt_rl.files.options import Options, build, naming, with_setting
from jaxopt_rl.mdp import conventions, layouts, parts
from jaxopt_rl.mdp.limits import MAX_HORIZON, check_outcomes
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.outcomes import Outcomes, name_row, spell_option


def first_label(path: Path) -> int:
    """What the file's language counts states and actions from."""
    return int(path.suffix.lower() == ".mat")


def read(variables: Variables, options: Options, first: int) -> MDP:
    """The MDP in these variables, whose language counts states and actions from `first`."""
    tabled = rewards.is_table(options.rewards)
    options.refuse("a file of arrays", *(["reward_layout"] if tabled else ["where"]))
    names = options.renamed([*(rewards.ROLES if tabled else ()), *keys.USUAL])
    with contextlib.ExitStack() as stack:
        found, foreign = Variables(), Variables()
        if options.rewards and not tabled:
            with naming(options.rewards):
                second = stack.enter_context(open_arrays(options.rewards))
                found, foreign = keys.choose(second, ["rewards"], names, options)
            if first_label(options.rewards) == first:  # else its indices would count differently
                variables, foreign = foreign | variables, {}
        roles = [role for role in keys.USUAL if role != "rewards" or not options.rewards]
        roles += names.keys() & {"constraint"}
        own, left = keys.choose(variables, roles, names, options)
        found, left = found | own, left | foreign
        if {"states", "actions"} & set(found):
            options, outcomes, first = _read_pairs(found, options, first)
        else:
            options, outcomes = _read_arrays(found, options, first)
        spent = _costs(found, outcomes, options, first) if "constraint" in found else None
        left |= keys.pop_misfits(found, names, outcomes.shape[-2])
        nonzero = conventions.is_nonzero(options.available)
        joined = nonzero and "available" in found
        options = _with_stored(options, found, *outcomes.shape[-2:])
        masked = isinstance(options.available, np.ndarray)
        masks = [] if masked else keys.masks(left, outcomes.shape[-2:])
        ends = keys.ends(left, *outcomes.shape[-2:])
    *stages, states, actions = ([str(first + i) for i in range(size)] for size in outcomes.shape)
    outcomes = dataclasses.replace(outcomes, describe=lambda *i: name_row(*np.add(i, first)))
    stored = outcomes
    if tabled:
        outcomes = outcomes.with_loops(~outcomes.possible(), probability=0)
        names.pop("constraint", None)
        paid = rewards.from_table(
            outcomes, states, actions, stages[0] if stages else None, options, names, second=False
        )
        outcomes = dataclasses.replace(outcomes, rewards=paid, means=None)
    if joined:
        outcomes, options = _without_zeros(outcomes, options)
    mdp = build(outcomes, states, actions, options, start=states[0])
    mdp = with_setting(mdp, spent, options)
    if options.layout is None:
        used = None if nonzero else np.asarray(mdp.available)
        layouts.notice_transposed(stored, used, options.reward_layout)
    keys.notice_ignored(left, len(states), options.initial is not None, ends, masks)
    return mdp


def _costs(found: Variables, outcomes: Outcomes, options: Options, first: int) -> np.ndarray:
    """A constraint's costs [(H,) S, A]. Beside a list of pairs, the file has one for each pair."""
    variable, shape = found["constraint"], outcomes.shape[-2:]
    transposed = options.reward_layout == "as"
    by_pair = {"[A, S]": shape[::-1]} if transposed else {"[S, A]": shape}
    shapes = by_pair | {"[H, S, A]": (options.horizon, *shape)}
    if "states" in found:
        _check_entries("constraint", variable, found["transitions"].shape[0])
    elif variable.shape not in shapes.values():
        expected = " or ".join(f"{axes} = {sizes}" for axes, sizes in shapes.items())
        raise ValueError(
            f"{variable.name} has shape {variable.shape}, but as the constraint it must be "
            f"{expected}."
        )
    costs = checks.numbers(variable.name, layouts.dense(variable.name, variable.read()))
    if "states" not in found:
        return costs.T if transposed and costs.ndim == 2 else costs
    pairs = (layouts.dense(x, found[x].read()).ravel().astype(int) for x in ("states", "actions"))
    table = np.zeros(shape)
    table[tuple(index - first for index in pairs)] = costs.ravel()
    return table


def _without_zeros(outcomes: Outcomes, options: Options) -> tuple[Outcomes, Options]:
    """available="nonzero" on top of the file's mask, which has no say in terminal states."""
    assert options.horizon is not None
    mask = options.available
    if mask.shape[-2:] == outcomes.shape[-2:]:  # or else it is refused next
        mask = np.where(outcomes.possible().any(axis=-1, keepdims=True), mask, 1)
    mask = parts.mask(mask, options.horizon, *outcomes.shape[-2:])
    allowed = options.available != 0
    listed = conventions.nonzero_rows(outcomes, options.horizon, bool(options.costs), allowed)
    return dataclasses.replace(outcomes, listed=listed), dataclasses.replace(
        options, available=mask
    )


def _with_horizon(options: Options, found: Variables, stages: int | None = None) -> Options:
    horizon = _single("horizon", found["horizon"]) if "horizon" in found else options.horizon
    if options.continuing:
        horizon = horizon or stages or 1
    if horizon is None and stages is None:
        raise ValueError("The file does not give a horizon, so it needs one (--horizon).")
    horizon = checks.integer("horizon", stages if horizon is None else horizon, 1, MAX_HORIZON)
    return dataclasses.replace(options, horizon=horizon)


def _single(role: str, variable: Variable) -> Any:
    _check_entries(role, variable, 1)
    return scalar(role, variable.read())


def _check_entries(role: str, variable: Variable, *counts: int) -> None:
    if math.prod(variable.shape) not in counts:
        raise ValueError(
            f"{variable.name} has shape {variable.shape}, but as the {role} it must have "
            f"{' or '.join(f'{count:,}' for count in counts)} entries."
        )


def _read_pairs(found: Variables, options: Options, first: int) -> tuple[Options, Outcomes, int]:
    """Also what the file counts from: a state 0 shows that MATLAB did not write it."""
    options.refuse("a list of state-action pairs", "layout", "reward_layout")
    count = (*found["transitions"].shape, 0)[0]
    for role in "states", "actions":
        if role not in found:
            raise ValueError(
                f"A list of state-action pairs also needs its {role}, as {keys.USUAL[role][0]} or "
                f"under {spell_option('names', {role: 'KEY'})}."
            )
    for role in {"states", "actions", "rewards"} & set(found):
        _check_entries(role, found[role], count)
    options, transitions = _with_horizon(options, found), found["transitions"].read_nonzero()
    paid = found["rewards"].read() if "rewards" in found else np.zeros(count)
    indices = found["states"].read(), found["actions"].read()
    first = 0 if (layouts.dense("states", indices[0]) == 0).any() else first
    return options, layouts.read_pairs(*indices, transitions, paid, first), first


def _read_arrays(found: Variables, options: Options, first: int) -> tuple[Options, Outcomes]:
    """Shapes are judged from the headers, before any large array is unpacked."""
    stored, paid = found["transitions"], found.get("rewards")
    stored.check()
    transitions = keys.matrices(stored) if stored.kind == "cell" else None
    if transitions is None:
        layout, shape = _layout(stored.shape, options.layout), stored.shape
    elif (layout := options.layout or "ass") in ("ass", "asn", "ans"):
        shape = len(transitions), *transitions[0].shape[:1] * 2
    else:
        raise ValueError(f"A cell array has a matrix for each action: drop layout={layout!r}.")
    options = _with_horizon(options, found, shape[0] if layout[0] == "h" else None)
    assert options.horizon is not None
    sizes = layouts.axis_sizes(shape, layout, options.horizon)
    axes = "sa" if paid is None else options.reward_layout
    if paid is not None:
        with naming(f"Beside {stored.name} of shape {shape}, read as {layout}"):
            axes = keys.reward_axes(paid, sizes, layout, axes)
        cube = paid.kind != "cell" and len(paid.shape) == 3 and paid.shape == shape[:1] * 3
        if stored.kind == "cell" and cube and shape[0] > 1 and options.reward_layout is None:
            warnings.warn(
                f"Read {paid.name} with the action first, as in the cell array {stored.name}, "
                "though with S = A its shape cannot tell. For [S, S, A] pass "
                f"{spell_option('reward_layout', 'ssa')}; {axes!r} silences this.",
                stacklevel=2,
            )
    if len(shape) == 2:
        check_outcomes("The next states", math.prod(shape))
    if transitions is None:
        transitions = stored.read_nonzero() if len(shape) > 2 else stored.read()
    if len(shape) > 2 and getattr(transitions, "nnz", 1) == 0:
        raise ValueError(f"{stored.name} holds only zeros.")
    table = np.zeros((sizes["s"], sizes["a"])) if paid is None else keys.rewards(paid, sizes)
    # Left out, the layout of two axes is checked against their entries.
    given = layout if len(shape) > 2 else options.layout
    return options, layouts.read_arrays(transitions, table, options.horizon, given, axes, first)


def _layout(shape: tuple[int, ...], layout: str | None) -> str:
    fits = [name for name in (*layouts.CURRENT_FIRST, "sa") if layouts.fits(shape, name)]
    if not fits:
        raise ValueError(
            f"The transitions have shape {shape}; expected [S, A, S], [A, S, S] or [S, S, A], "
            "optionally with a leading H, or next states [S, A]."
        )
    if layout is None and len(fits) > 1:
        raise ValueError(
            f"Transitions of shape {shape} fit more than one order of the axes. Say which with "
            f"layout (--layout): {', '.join(fits)}. The first s is the current state; write n "
            "for it if it is the next one."
        )
    if layout and not layouts.fits(shape, checks.choice("layout", layout, layouts.LAYOUTS)):
        raise ValueError(f"Transitions of shape {shape} fit {' or '.join(fits)}, not {layout}.")
    return layout or fits[0]


def _with_stored(options: Options, found: Variables, num_states: int, num_actions: int) -> Options:
    """With the start, the mask and the terminal rewards that the file holds."""
    pairs, stored, costs = num_states * num_actions, {}, bool(options.costs)
    counts = {
        "initial": (1, num_states),
        "available": (pairs, (options.horizon or 1) * pairs),
        "terminal_rewards": (num_states,),
    }
    for role in counts.keys() & found.keys():
        _check_entries(role, found[role], *counts[role])
        if role == "initial" and math.prod(found[role].shape) == 1:
            stored[role] = _single(role, found[role])
        else:
            table = layouts.dense(role, found[role].read())
            stored[role] = table if role == "available" else table.ravel()
        if role == "terminal_rewards":
            keys.check_not_flags(found[role], stored[role])
            if keys.holds_costs(found[role], costs) != costs:
                stored[role] = 0.0 - stored[role]  # into the sense of the other numbers
        if role == "initial" and np.ndim(stored[role]):
            with naming(f"{found[role].name} is read as the start"):
                parts.start(stored[role], num_states)
    return dataclasses.replace(options, **stored)
