"""Each agent at its best settings, chosen on some seeds and reported on the others."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from .estimates import average, lowest
from .selections import DIMS, complete, final, labels_of, require_scalar
from .settings import families, settings, tuning_of
from .text import printable, suggestion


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
        UserWarning: if any run is NaN, or if a winner lies at the edge of a numeric grid. The
            message says in which direction to extend the grid.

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


def tune(
    data: xr.Dataset, over: list[str], by: str, maximize: bool
) -> tuple[xr.Dataset, list[str]]:
    """The result of `best`, and its warnings as sentences."""
    whole, over = complete(data, by), list(dict.fromkeys(over))
    _check(data, whole, over, by)
    groups = families(whole, "agent", over)
    choosing, reporting = np.split(np.argsort(whole.seed.values), [whole.sizes["seed"] // 2])
    finals = final(whole, by)
    losses = average(np.moveaxis(finals, -1, 0)[choosing]) * (-1 if maximize else 1)
    losses[~np.isfinite(finals).all(-1)] = np.nan
    choices = [[group[lowest(env[group])] for group in groups.values()] for env in losses]
    notices = [*_nan_notices(whole, groups, by), *_edge_notices(whole, over, groups, losses)]
    notices += _untuned_notices(whole, over, groups)
    return _select(data.isel(seed=reporting), over, groups, choices), list(map(printable, notices))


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
    data: xr.Dataset, over: list[str], groups: dict[str, list[int]], choices: list[list[int]]
) -> xr.Dataset:
    chosen = xr.DataArray(choices, dims=("env", "agent"))
    if "env" not in data.dims:
        chosen = chosen.squeeze("env")
    # The other settings are equal within a group, so they keep their one dimension.
    firsts = [group[0] for group in groups.values()]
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
    result = result.assign_coords({**shared, "agent": list(groups)}).assign_attrs(tuning=record)
    return result.transpose(*DIMS, ..., missing_dims="ignore")


def _untuned_notices(
    data: xr.Dataset, over: list[str], groups: dict[str, list[int]]
) -> Iterator[str]:
    """A setting that follows from the option makes each point an agent of its own."""
    known, kinds = settings(data, "agent"), defaultdict(list)
    for group in groups.values():
        kinds[known["name"][group[0]] if "name" in known else "the agents"].append(group)
    for name, own in kinds.items():
        varying = [x for x, values in known.items() if len({values[g[0]] for g in own}) > 1]
        others = [x for x in varying if x not in over]
        if len(varying) > len(others) > 0 and all(len(group) == 1 for group in own):
            yield (
                f"Nothing was chosen for {name}, whose points also differ in {', '.join(others)}. "
                f"To choose among them all, pass over={[*over, *others]}."
            )


def _nan_notices(data: xr.Dataset, groups: dict[str, list[int]], by: str) -> Iterator[str]:
    agents = np.array(labels_of(data, "agent"))
    sound = np.isfinite(final(data, by)).all(-1)
    # A diagnostic that an agent does not define is no fault, unless there was a choice to make.
    faultless = np.zeros(len(agents), bool)
    if by != "regret":
        faultless[[group[0] for group in groups.values() if len(group) == 1]] = True
    if "regret" in data:
        faultless &= np.isfinite(final(data)).all(axis=(0, 2))
    if names := ", ".join(agents[~sound.all(0) & ~faultless]):
        subject = "Regret" if by == "regret" else f"Regret or {by}"
        yield f"{subject} is NaN for {names}; the runs kept may not show it."
    for name, group in groups.items():
        if len(group) > 1 and not sound[:, group].any(-1).all():
            yield f"{name} is not tuned where all its values are NaN: the first was kept."


def _edge_notices(
    data: xr.Dataset, over: list[str], groups: dict[str, list[int]], losses: np.ndarray
) -> list[str]:
    """One sentence for each finding, with all the environments in which it holds."""
    columns = settings(data, "agent")
    places = defaultdict(list)
    for name, group in groups.items():
        points = [{option: columns[option][i] for option in over} for i in group]
        for env, loss in zip(labels_of(data, "env"), losses, strict=True):
            for finding in _edges(points, loss[group]):
                places[name, finding].append(env)
    return [f"{name} in {', '.join(envs)}: {finding}" for (name, finding), envs in places.items()]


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
