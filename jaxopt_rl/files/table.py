"""Transition tables: one row for each outcome."""

import csv
import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jaxopt_rl.files import cells, headers, labels, rewards, sheets
from jaxopt_rl.files.listing import Listing
from jaxopt_rl.files.options import Options, with_setting
from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.outcomes import spell_option

_MAX_ROWS = 2**22  # written; at about 60 bytes a row, this is what can be read back


def read(path: Path, options: Options) -> MDP:
    """The MDP of a table, with its rewards or those of a second file."""
    second = options.rewards is not None
    arrays = second and not rewards.is_table(options.rewards)
    options.refuse("a table", "layout", *([] if arrays else ["reward_layout"]))
    if not (options.available is None or isinstance(options.available, str)):
        raise ValueError("A table takes available='nonzero' but no mask: leave those rows out.")
    roles = _roles(options, arrays)
    sheet = sheets.read(path, roles, options.where, second=False)
    if roles.implied and sheet.header.titles[-len(roles.implied[0]) :] != roles.implied[0]:
        raise ValueError(f"Line {sheet.header.above} is a header, so drop the list of names.")
    shared = rewards.ROLES if second else ()  # their titles may be in the second file
    sheet.check_names(roles.names, *(role for role in headers.USUAL if role not in shared))
    sheet.check_names(roles.names, "constraint")
    listing, spent = _listing(sheet, second)
    options = dataclasses.replace(options, horizon=_horizon(listing, options))
    names = {role: title for role, title in roles.names.items() if role != "constraint"}
    if second:
        known = listing.outcomes(options.horizon), listing.states, listing.actions
        if arrays:
            paid = rewards.from_arrays(*known, options, names)
        else:
            # Rewards with no header have the usual order, unless the transitions suggest another.
            places, order = roles.places(sheet.header.titles), ["state", "action", "next_state"]
            order = order if sorted(order, key=places.__getitem__) == order else order[:1]
            paid = rewards.from_table(*known, listing.stages, options, names, order)
        listing = dataclasses.replace(listing, rewards=paid)
    _check_chances(listing, sheet.columns["probability"])
    states = listing.rows[-2]
    start = listing.states[(states[listing.rows[0] == 0] if listing.stages else states).min()]
    mdp = listing.to_mdp(options, start)
    mdp = with_setting(mdp, None if spent is None else _means(listing, spent), options)
    sheet.notice_ignored(*["reward"] * (second and "reward" in sheet.columns))
    return mdp


def _roles(options: Options, arrays: bool) -> headers.Roles:
    required = ["state", "action", "next_state", "probability"] + ["reward"] * (not options.rewards)
    if not isinstance(options.names, list | tuple):
        names = options.renamed([*headers.USUAL, *["rewards"] * arrays])
        return headers.Roles(required, names, bool(options.costs))
    titles = [str(title) for title in options.names]
    names = {} if options.constraint is None else {"constraint": options.constraint}
    roles = headers.Roles(required, names, bool(options.costs), [titles])
    if missing := [role for role in required if role not in roles.places(titles)]:
        second = (
            f" For a column of costs, pass {spell_option('costs', True)}; for rewards in another "
            f"file, {spell_option('rewards', 'FILE')}."
        )
        raise ValueError(f"names lacks {', '.join(missing)}.{second * ('reward' in missing)}")
    return roles


def _means(listing: Listing, values: np.ndarray) -> np.ndarray:
    """Each row's mean of a value for each outcome, or 0 if the row has none."""
    chances = np.nan_to_num(listing.probabilities)
    totals, weighted = np.zeros(listing.shape), np.zeros(listing.shape)
    np.add.at(totals, listing.rows, chances)
    np.add.at(weighted, listing.rows, chances * values)
    return weighted / np.where(totals == 0, 1, totals)


def _horizon(listing: Listing, options: Options) -> int:
    horizon = options.horizon
    if not listing.stages:
        if options.continuing:
            return 1
        if horizon is None:
            raise ValueError("A table without a stage column needs a horizon (--horizon).")
        return horizon
    if horizon not in (None, len(listing.stages)):
        raise ValueError(
            f"The table has {len(listing.stages)} stages, but the horizon is {horizon!r}."
        )
    return len(listing.stages)


def _listing(sheet: sheets.Sheet, unpaid: bool) -> tuple[Listing, np.ndarray | None]:
    columns = sheet.columns
    following = columns["next_state"]
    if not unpaid:
        infinite = np.isinf([cells.number(text) for text in columns["reward"].texts])
        following = cells.filled(following, columns["state"], infinite[columns["reward"].codes])
    states, (sources, targets) = labels.index(columns["state"], following)
    actions, (moves,) = labels.index(columns["action"])
    stages, steps = _stages(columns["stage"]) if "stage" in columns else (None, [])
    roles = ["probability"] if unpaid else ["probability", "reward"]
    roles += columns.keys() & {"constraint"}
    numbers = dict(zip(roles, sheet.numbers(*roles), strict=True))
    chances, paid = numbers["probability"], numbers.get("reward", np.zeros(len(moves)))
    done = cells.flags(columns["done"]) if "done" in columns else np.zeros(len(moves), bool)
    rows, lines = (*steps, sources, moves), columns["state"].lines
    return Listing(
        states, actions, stages, rows, targets, chances, paid, done, lines, sheet.advise("stage")
    ), numbers.get("constraint")


def _check_chances(listing: Listing, column: cells.Column) -> None:
    """Only a forbidden action may lack its probabilities."""
    if (lacking := np.isnan(listing.probabilities)).any():
        pairs = np.ravel_multi_index(listing.rows, listing.shape)
        forbidden = pairs[np.isinf(listing.rewards) & (listing.probabilities != 0)]
        cells.refuse_numbers(column, lacking & ~np.isin(pairs, forbidden))


def _stages(column: cells.Column) -> tuple[list[str], list[np.ndarray]]:
    for code, text in enumerate(column.texts):
        if labels.whole(text) is None:
            raise ValueError(f"The {column.cite(code)} is not a whole number.")
    stages, indices = labels.index(column)
    for expected, stage in enumerate(stages, int(int(stages[0]) > 0)):
        if int(stage) != expected:
            raise ValueError(
                f"Stages count from 0 or 1 without gaps, but the table has stage {stage} where "
                f"stage {expected} is due."
            )
    return stages, indices


def write(path: Path, mdp: MDP, separator: str) -> list[str]:
    """Write the table, and return what it does not hold, as found by reading it back."""
    if mdp.is_continuing or mdp.costs is not None:
        what = "that an MDP is continuing" if mdp.is_continuing else "a constraint's limit"
        raise ValueError(f"A table cannot hold {what}; save the MDP as .npz.")
    columns = _columns(mdp)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
    try:
        with warnings.catch_warnings(action="ignore"):
            copy = read(path, Options(horizon=mdp.horizon))
    except ValueError as error:
        raise ValueError(f"A table cannot hold this MDP; save it as .npz. {error}") from None
    if copy.rewards.shape[-2] != mdp.num_states:
        raise ValueError("A table cannot tell this MDP's state names apart; save it as .npz.")
    return _losses(mdp, copy)


def _columns(mdp: MDP) -> dict[str, np.ndarray]:
    kernel, staged = mdp.dynamics, not mdp.stationary or mdp.available.ndim == 3
    shape = (*((mdp.horizon,) if staged else ()), mdp.num_states, mdp.num_actions)
    width = kernel.probabilities.shape[-1] if isinstance(kernel, Sparse) else mdp.num_states
    check_size("Listing this MDP's outcomes", *shape, width)
    chances = np.asarray(kernel.probabilities if isinstance(kernel, Sparse) else kernel.dense())
    kept = np.broadcast_to((chances > 0) & np.asarray(mdp.available)[..., None], (*shape, width))
    if kept.sum() > _MAX_ROWS:
        raise ValueError(
            f"The table would have {kept.sum():,} rows; the limit is {_MAX_ROWS:,}. Save as .npz."
        )

    def pick(table: Any) -> np.ndarray:
        return np.broadcast_to(table, kept.shape)[kept]

    *stages, sources, moves, slots = np.nonzero(kept)
    states = _cells(mdp.state_names, mdp.num_states)
    return {
        **({"stage": stages[0]} if staged else {}),
        "state": states[sources],
        "action": _cells(mdp.action_names, mdp.num_actions)[moves],
        "next_state": states[slots if kernel.successors is None else pick(kernel.successors)],
        "probability": pick(chances),
        "reward": pick(mdp.rewards[..., None] if kernel.payoffs is None else kernel.payoffs),
    }


def _cells(names: tuple[str, ...] | None, count: int) -> np.ndarray:
    return np.array([labels.escape(str(name)) for name in names or range(count)], object)


def _losses(mdp: MDP, copy: MDP) -> list[str]:
    def differ(field: str) -> bool:
        return labels.names(getattr(mdp, field) or ()) != labels.names(getattr(copy, field) or ())

    starts = np.flatnonzero(mdp.initial)
    start = "the start distribution"
    if len(starts) == 1:
        label = mdp.state_names[starts[0]] if mdp.state_names else int(starts[0])
        start = f"the start (load it with initial={label!r})"
    lost = {
        start: not np.array_equal(mdp.initial, copy.initial) or differ("state_names"),
        "the reward noise": mdp.reward_noise is not None,
        "the reward range": not np.allclose(mdp.reward_range, copy.reward_range),
        "the features": mdp.features is not None,
        "the observations": mdp.observations is not None,
        "the factors": not isinstance(mdp.dynamics, Sparse),
        "the order or spelling of the states": differ("state_names"),
        "the order or spelling of the actions": differ("action_names"),
        "actions that are never available": mdp.num_actions != copy.num_actions,
    }
    return [part for part, gone in lost.items() if gone]
