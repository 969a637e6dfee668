"""Each agent at its best settings, chosen on some seeds and reported on the others."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from .estimates import among, average, lowest
from .selections import (
    CELLS,
    DIMS,
    broken,
    complete,
    coordinate_on,
    final,
    included,
    labels_of,
    last_episode,
    require_scalar,
    time_units,
)
from .settings import families, settings, tuning_of
from .text import counted, number, printable, suggestion
from .violations import constrained, mean_violations, violating_seeds


def best(
    data: xr.Dataset,
    over: str | Sequence[str] = "scale",
    by: str = "regret",
    *,
    maximize: bool = False,
) -> xr.Dataset:
    """Each agent at its best values of some options, for each environment.

    Agents that agree in every other setting count as one. Its values with the lowest mean of `by`
    at the last record are chosen on the lower half of the seed numbers. Only the upper half is
    returned, because the winner's own seeds would flatter it. An agent without any of the options
    passes through. Values at which any seed is NaN are chosen only if there are no others.

    Values that did not run to the last record are left out, and an agent with no others is returned
    as not run. If a cell ran only some seeds, the two halves alternate, so that it has some of
    each. An agent's values are then compared on the seeds that they all ran.

    Under a constraint, the choice is still by `by` alone, and violating the constraint can lower
    regret. So a winner that violates it in any seed gets a warning, which names the best values
    that never do.

    Args:
        data: the result of `rl.sweep`, or a selection from it with at least 2 seeds.
        over: an option, or a list of options to choose jointly.
        by: the variable to minimize: regret, a diagnostic, or a measure that is one number.
        maximize: choose the highest mean instead.

    Returns:
        A Dataset like `data`, in which every variable follows the choice. The chosen values are the
        coordinates `agent_<option>(env, agent)`. Labels lose those options, so that
        `ucbvi:scale=0.1,bonus=bernstein` becomes `ucbvi:bonus=bernstein`. Labels of your own become
        the agent's name or, if that is ambiguous, are joined by ` / `.

    Warns:
        UserWarning: if any run is NaN, missing or outdated, if an agent that is returned violates a
            constraint, or if a winner lies at the edge of a numeric grid. The message says in which
            direction to extend the grid.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     tuned = rl.best(data)
        >>> tuned.agent.item(), tuned.agent_scale.item(), tuned.seed.values.tolist()
        ('ucbvi', 0.001, [4, 5, 6, 7])
        >>> str(caught[0].message).split("; ")[1]
        'extend it to smaller values.'
    """
    options = [over] if isinstance(over, str) or not isinstance(over, Iterable) else list(over)
    tuned, notices = tune(data, options, by, maximize)
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    return tuned


class _Contest(NamedTuple):
    """The choice among one agent's values in one environment."""

    entrants: list[int]  # The agents that ran seeds of both halves.
    losses: np.ndarray  # Each entrant's mean loss, or NaN if any of its runs is NaN.
    seeds: int  # The fewest seeds behind any of these means.


def tune(
    data: xr.Dataset, over: list[str], by: str, maximize: bool
) -> tuple[xr.Dataset, list[str]]:
    """The result of `best`, and its warnings as sentences."""
    whole, over = complete(data, by), list(dict.fromkeys(over))
    _check(data, whole, over, by)
    groups = families(whole, "agent", over)
    present = included(whole, by)
    choosing, reporting = _halves(whole.seed.values, present)
    losses = final(whole, by) * (-1.0 if maximize else 1.0)
    contests = {
        (env, name): _contest(losses[env], present[env], group, choosing, reporting)
        for name, group in groups.items()
        for env in range(whole.sizes["env"])
    }
    winners = np.full((whole.sizes["env"], len(groups)), -1)
    for env, i in np.ndindex(winners.shape):
        if (contest := contests[env, list(groups)[i]]).entrants:
            winners[env, i] = contest.entrants[lowest(contest.losses)]
    notices = [
        *_violation_notices(whole, contests),
        *_nan_notices(whole, groups, contests, by),
        *_findings(whole, over, groups, contests, by, len(choosing)),
        *_untuned_notices(whole, over, groups),
    ]
    return _select(data.isel(seed=reporting), over, groups, winners), list(map(printable, notices))


def _halves(seeds: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the seeds to choose on, and of those to report."""
    order = np.argsort(seeds)
    if (present.any(-1) & ~present.all(-1)).any():
        # A cell that ran only the first seeds would have none in the upper half.
        return order[1::2], order[::2]
    return order[: len(order) // 2], order[len(order) // 2 :]


def _contest(
    losses: np.ndarray,
    present: np.ndarray,
    group: list[int],
    choosing: np.ndarray,
    reporting: np.ndarray,
) -> _Contest:
    """`losses` and `present` are one environment's [agent, seed]."""
    entrants = [i for i in group if present[i, choosing].any() and present[i, reporting].any()]
    seeds = present[entrants][:, choosing]
    # Seeds differ in difficulty, so values are compared on the same ones if they share any.
    if (shared := seeds.all(0)).any():
        seeds = seeds & shared
    means = [
        average(among(losses[i, choosing], compared))
        if np.isfinite(losses[i, present[i]]).all()
        else np.nan
        for i, compared in zip(entrants, seeds, strict=True)
    ]
    return _Contest(entrants, np.array(means), int(seeds.sum(1).min(initial=len(choosing))))


def _check(data: xr.Dataset, whole: xr.Dataset, over: list[str], by: str) -> None:
    require_scalar(whole, by)
    options = [option for option in settings(whole, "agent") if option != "name"]
    if not over:
        raise ValueError(f"over=[] names no option. {suggestion('', options)}")
    for option in over:
        if option not in options:
            raise ValueError(
                f"over={option!r} is not a setting that these agents can be compared on. "
                + suggestion(option, options)
            )
    if "agent" not in data.dims:
        raise ValueError("This selection holds one agent, so there is nothing to choose from.")
    if whole.sizes["seed"] < 2:
        raise ValueError("best needs at least 2 seeds: it chooses on half and returns the rest.")
    if not whole.indexes["seed"].is_unique:
        raise ValueError("A seed is here twice, so best could report the runs that it chose on.")


def _select(
    data: xr.Dataset, over: list[str], groups: dict[str, list[int]], winners: np.ndarray
) -> xr.Dataset:
    """`winners` is [env, group], and -1 where nothing ran that could be chosen."""
    firsts = [group[0] for group in groups.values()]
    chosen = xr.DataArray(np.where(winners < 0, firsts, winners), dims=CELLS)
    ran = xr.DataArray(winners >= 0, dims=CELLS)
    if "env" not in data.dims:
        chosen, ran = chosen.squeeze("env"), ran.squeeze("env")
    # The other settings are equal within a group, so they keep their one dimension.
    shared = {
        f"agent_{option}": data[f"agent_{option}"].variable[firsts]
        for option in settings(data, "agent")
        if option not in over
    }
    earlier = tuning_of(data)
    behind = [earlier.members.get(label, [label]) for label in labels_of(data, "agent")]
    members = {name: [x for i in group for x in behind[i]] for name, group in groups.items()}
    record = json.dumps({"over": earlier.over + over, "members": members})
    result = data.drop_vars("agent").isel(agent=chosen)
    if not ran.all():
        alone = xr.DataArray([len(group) == 1 for group in groups.values()], dims="agent")
        result = _blanked(result, over, ran, ran | alone)
    result = result.assign_coords({**shared, "agent": list(groups)}).assign_attrs(tuning=record)
    return result.transpose(*DIMS, ..., missing_dims="ignore")


def _blanked(
    data: xr.Dataset, over: list[str], tuned: xr.DataArray, kept: xr.DataArray
) -> xr.Dataset:
    """Options are shown only where `tuned`, and runs only where `kept`."""
    coords = {"episodes_played": data.episodes_played.where(kept, 0).variable}
    for option in over:
        values = data[f"agent_{option}"]
        blank = np.nan if values.dtype.kind in "biuf" else ""
        coords[f"agent_{option}"] = values.where(tuned, blank).variable
    runs = {name: values.where(kept) for name, values in data.items() if "agent" in values.dims}
    return data.assign(runs).assign_coords(coords)


def _untuned_notices(
    data: xr.Dataset, over: list[str], groups: dict[str, list[int]]
) -> Iterator[str]:
    """If another setting changes with the tuned one, no two points are compared."""
    known, kinds = settings(data, "agent"), defaultdict(list)
    for group in groups.values():
        kinds[known["name"][group[0]] if "name" in known else "the agents"].append(group)
    for name, namesakes in kinds.items():
        varying = [x for x, values in known.items() if len({values[g[0]] for g in namesakes}) > 1]
        others = [x for x in varying if x not in over]
        if len(varying) > len(others) > 0 and all(len(group) == 1 for group in namesakes):
            yield (
                f"Nothing was chosen for {name}, whose points also differ in {', '.join(others)}. "
                f"To choose among them all, pass over={[*over, *others]}."
            )


def _violation_notices(
    data: xr.Dataset, contests: dict[tuple[int, str], _Contest]
) -> Iterator[str]:
    """Over all seeds, since a violation in either half shows that the winner is not safe."""
    if not constrained(data).any():
        return
    envs, agents = labels_of(data, "env"), labels_of(data, "agent")
    means, counts, seeds = mean_violations(data).mean, violating_seeds(data), included(data).sum(-1)
    for (env, name), (entrants, losses, _) in contests.items():
        if not entrants or not counts[env, winner := entrants[lowest(losses)]]:
            continue
        violates = (
            f"violates the constraint in {counts[env, winner]:,} of "
            f"{counted(seeds[env, winner], 'seed')} (mean violation {number(means[env, winner])})"
        )
        if len(entrants) == 1:
            yield f"{name} in {envs[env]}: it {violates}."
            continue
        feasible = np.where(means[env, entrants] == 0, losses, np.nan)
        alternative = "No other value stays within it"
        if np.isfinite(feasible).any():
            alternative = f"The best that never does is {agents[entrants[lowest(feasible)]]}"
        yield f"{name} in {envs[env]}: the winner, {agents[winner]}, {violates}. {alternative}."


def _nan_notices(
    data: xr.Dataset,
    groups: dict[str, list[int]],
    contests: dict[tuple[int, str], _Contest],
    by: str,
) -> Iterator[str]:
    agents, values = np.array(labels_of(data, "agent")), final(data, by)
    has_nan = (included(data, by) & ~np.isfinite(values)).any(-1)
    failed = broken(data).any(-1)
    undefined = has_nan & np.isnan(values).all(-1) & ~failed
    if names := ", ".join(agents[(has_nan & ~undefined).any(0)]):
        subject = "Regret" if by == "regret" else f"Regret or {by}"
        yield f"{subject} is NaN for {names}; the runs kept may not show it."
    # A variable that an agent lacks matters only if there was a choice to make.
    rivals = [i for group in groups.values() if len(group) > 1 for i in group]
    if names := ", ".join(agents[i] for i in rivals if undefined[:, i].any()):
        yield f"{by} is undefined or was not recorded for {names}."
    hopeless = [
        name
        for (_, name), contest in contests.items()
        if len(groups[name]) > 1 and contest.entrants and np.isnan(contest.losses).all()
    ]
    for name in dict.fromkeys(hopeless):
        yield f"{name} is not tuned where all its values are NaN: the first was kept."


def _findings(
    data: xr.Dataset,
    over: list[str],
    groups: dict[str, list[int]],
    contests: dict[tuple[int, str], _Contest],
    by: str,
    choosing: int,
) -> list[str]:
    """One sentence for each finding, with all the environments in which it holds."""
    columns, envs, agents = (
        settings(data, "agent"),
        labels_of(data, "env"),
        labels_of(data, "agent"),
    )
    outdated = coordinate_on(data, "outdated", CELLS, False)
    units, last = time_units(data), last_episode(data, by)
    places = defaultdict(list)
    for (env, name), (entrants, losses, seeds) in contests.items():
        group, found = groups[name], []
        if len(group) == 1:
            continue
        needed = f"run to {units[env]} {last:,} on seeds of both halves"
        if not entrants:
            found.append(f"not tuned, since none of its values has {needed}.")
        else:
            if absent := ", ".join(agents[i] for i in group if i not in entrants):
                found.append(f"chosen without what has not {needed}: {absent}.")
            if seeds < choosing:
                found.append(f"chosen on only {counted(seeds, 'seed')}, as the others did not run.")
            if old := ", ".join(agents[i] for i in entrants if outdated[env, i]):
                found.append(f"chosen among outdated runs of {old}; run them with refresh=True.")
            found += _edges([{x: columns[x][i] for x in over} for i in entrants], losses)
        for finding in found:
            places[name, finding].append(envs[env])
    return [f"{name} in {', '.join(where)}: {finding}" for (name, finding), where in places.items()]


def _edges(points: list[dict[str, Any]], losses: np.ndarray) -> Iterator[str]:
    winner, loss = points[lowest(losses)], losses[lowest(losses)]
    if np.isnan(loss):
        return
    words = {option: value for option, value in winner.items() if isinstance(value, str)}
    # Each word, such as a kind of bonus, may have had a grid of its own.
    grid = [i for i, point in enumerate(points) if words.items() <= point.items()]
    for option, value in winner.items():
        if option in words or value is None:
            continue
        tried = {points[i][option] for i in grid} - {None}
        tied = {points[i][option] for i in grid if losses[i] == loss}
        low, high = min(tried), max(tried)
        if low == high:
            continue
        edge = f"the best {option}, {value:g}, is at the edge of the grid; extend it"
        if {low, high} <= tied:
            yield f"{option} does equally well at both edges of the grid, {low:g} and {high:g}."
        elif value == high:
            yield f"{edge} to larger values."
        elif value == low and low != 0:  # No built-in option goes below zero.
            yield f"{edge} to smaller values."
