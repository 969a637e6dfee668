"""Each agent at its best settings, chosen on some seeds and reported on the others."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxopt_rl.storage.results import DIMS, PLAYED

from .estimates import average, leader
from .families import families, has_scale, settings, settings_by_label
from .selection import CELLS, Selection, Tuning
from .summary import losses
from .text import counted, printable, suggestion


def best(
    data: xr.Dataset,
    over: str | Sequence[str] = "scale",
    by: str | None = None,
    *,
    maximize: bool | None = None,
) -> xr.Dataset:
    """Each agent at its best values of some options, for each environment.

    Agents that agree in every other setting count as one. Its values with the best mean at the last
    record are chosen on the lower half of the seed numbers, and a tie goes to the best mean over
    all records. Only the upper half is returned, because the winner's own seeds would flatter it.
    Under a constraint, values that keep it rank first, and the others by their mean violation.

    An agent with nothing to choose from passes through. If it has a `scale`, every table and figure
    of the result says that this was not tuned.

    Values that broke in any seed, or did not run to the last record, are left out. An agent with no
    others is returned as NaN, or as not run. If a cell ran only some seeds, the two halves
    alternate, so that it has some of each. Values are then compared on the seeds that they all ran.

    Args:
        data: the result of `rl.sweep`, or a selection from it with at least 2 seeds.
        over: an option, or a list of options to choose jointly.
        by: a variable that is one number, by default `simple_regret`. An agent that lacks it is
            tuned by its regret or, in a simulator with no optimal value, by its returns.
        maximize: whether to choose the highest mean. By default the lowest is chosen, unless the
            variable's attribute `better` is "higher", as it is for `returns`.

    Returns:
        A Dataset like `data`, in which every variable follows the choice. The chosen values are the
        coordinates `agent_<option>(env, agent)`. Labels lose those options, so that
        `ucbvi:scale=0.1,bonus=bernstein` becomes `ucbvi:bonus=bernstein`. Labels of your own become
        the agent's name or, if that is ambiguous, are joined by ` / `.

    Warns:
        UserWarning: if values are left out, if an agent lacks the `by` that was given, or if a
            winner lies at the edge of a numeric grid, with the direction in which to extend it.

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
    tuned = tune(data, options, by, maximize)
    for notice in tuned.notices:
        warnings.warn(notice, stacklevel=2)
    return tuned.data


class Tuned(NamedTuple):
    data: xr.Dataset
    criteria: list[str]  # The variables by which choices were made.
    method: str  # How they were made, in words.
    notices: list[str]


class _Goal(NamedTuple):
    by: str | None
    maximize: bool | None
    halves: tuple[np.ndarray, np.ndarray]  # The seeds to choose on, and those to report.


class _Contest:
    """The choice among the values of one agent, the `group` that is called `name`, in one `env`."""

    def __init__(self, runs: Selection, env: int, name: str, group: list[int], goal: _Goal) -> None:
        self.env, self.name, self.group = env, name, group
        first = [goal.by] if goal.by else runs.having("recommendation")[:1]
        for criterion in first + runs.scores[env : env + 1]:
            cells = runs.cells(criterion, env)
            self.entrants = [
                i for i in group if all(cells[i].present[x].any() for x in goal.halves)
            ]
            self.sound = [i for i in self.entrants if not cells[i].status.gap]
            if self.sound:
                break
        self.criterion, self.cells = criterion, cells
        self.higher = runs.variables[criterion].better == "higher"
        if goal.maximize is not None and goal.by in (None, criterion):
            self.higher = goal.maximize
        self.keys = self._keys(runs, goal.halves[0]) if self.sound else np.empty(0)
        if self.sound:
            self.winner = self.sound[leader(self.keys)]
        else:
            # A value may stand for a broken agent only if the reported seeds show that it broke.
            showing = (i for i in self.entrants if runs.broken[env, i, goal.halves[1]].any())
            self.winner = next(showing, -1)

    def _keys(self, runs: Selection, choosing: np.ndarray) -> np.ndarray:
        """The means that rank each sound value: any violation, the criterion, and a tie-break."""
        seeds = np.array([self.cells[i].present[choosing] for i in self.sound])
        # Seeds differ in difficulty, so values are compared on the same ones if they share any.
        if (shared := seeds.all(0)).any():
            seeds = seeds & shared
        finals, keys = losses(runs, self.criterion, self.env, self.sound, self.higher), []
        for i, own, compared in zip(self.sound, finals, seeds, strict=True):
            # Simple regret often ends at 0, and then the value that got there sooner is better.
            overall = np.nanmean(self.cells[i].curves[choosing[compared]], dtype=float)
            keys.append([*average(own[choosing[compared]]), -overall if self.higher else overall])
        return np.array(keys)


def tune(data: xr.Dataset, over: list[str], by: str | None, maximize: bool | None) -> Tuned:
    """The result of `best`, with what is to be said about it."""
    runs, over = Selection(data, by), list(dict.fromkeys(over))
    _check(data, runs, over, by)
    choosing, reporting = halves = _halves(runs.data.seed.values, runs.present(by))
    contests = [
        _Contest(runs, env, name, group, _Goal(by, maximize, halves))
        for name, group in families(runs, "agent", over).items()
        for env in range(len(runs.envs))
    ]
    columns, places = settings(runs, "agent"), defaultdict(list)
    for contest in contests:
        points = {i: {option: columns[option][i] for option in over} for i in contest.group}
        for finding in *_omissions(runs, contest, by), *_edges(points, contest):
            places[contest.name, finding].append(runs.envs[contest.env])
    notices = [f"{name} in {', '.join(envs)}: {what}" for (name, what), envs in places.items()]
    decided = [contest for contest in contests if contest.sound[1:]]
    seeds = ("" if runs.present(by).all() else "up to ") + counted(len(choosing), "seed")
    method = (
        f"{', '.join(over)}: chosen on {seeds}{_aims(runs, decided)}. These figures come from the "
        f"other {len(reporting):,}."
    )
    tuned = _select(data.isel(seed=reporting), runs, over, contests)
    return Tuned(tuned, [x.criterion for x in decided], method, list(map(printable, notices)))


def _check(data: xr.Dataset, runs: Selection, over: list[str], by: str | None) -> None:
    runs.require_scalar(by)
    options = [option for option in settings(runs, "agent") if option != "name"]
    for option in over or [""]:
        if option not in options:
            raise ValueError(
                f"over={option!r} is not a setting that these agents can be compared on. "
                + suggestion(option, options)
            )
    if "agent" not in data.dims:
        raise ValueError("This selection holds one agent, so there is nothing to choose from.")
    if runs.num_seeds < 2:
        raise ValueError("best needs at least 2 seeds: it chooses on half and returns the rest.")
    if len(np.unique(runs.data.seed)) < runs.num_seeds:
        raise ValueError("A seed is here twice, so best could report the runs that it chose on.")


def _halves(seeds: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the seeds to choose on, and of those to report."""
    order = np.argsort(seeds)
    if (present.any(-1) & ~present.all(-1)).any():
        # A cell that ran only the first seeds would have none in the upper half.
        return order[1::2], order[::2]
    return order[: len(order) // 2], order[len(order) // 2 :]


def _select(
    data: xr.Dataset, runs: Selection, over: list[str], contests: list[_Contest]
) -> xr.Dataset:
    """The winners' runs. An agent without a winner is NaN, or not run if it had no entrant."""

    def by_cell(values: list[Any]) -> xr.DataArray:
        table = xr.DataArray(np.reshape(values, (-1, len(runs.envs))).T, dims=CELLS)
        return table if "env" in data.dims else table.squeeze("env")

    chosen = by_cell([max(x.winner, x.group[0]) for x in contests])
    result = data.drop_vars("agent", errors="ignore").isel(agent=chosen)
    if not (won := by_cell([x.winner >= 0 for x in contests])).all():
        entered = by_cell([bool(x.entrants) for x in contests])
        kept = won | (~entered & by_cell([len(x.group) == 1 for x in contests]))
        result = result.assign({k: x.where(kept) for k, x in result.items() if "agent" in x.dims})
        if PLAYED in result.coords:
            result.coords[PLAYED] = result[PLAYED].where(kept | entered, 0).variable
        for values in [result[f"agent_{option}"] for option in over]:
            blank = np.nan if values.dtype.kind in "biuf" else ""
            result.coords[values.name] = values.where(won, blank).variable
    # The other settings are equal within a group, so they keep their one dimension.
    firsts = {contest.name: contest.group[0] for contest in contests}
    others = [f"agent_{option}" for option in settings(runs, "agent") if option not in over]
    shared = {name: data[name].variable[list(firsts.values())] for name in others}
    record = json.dumps(_record(runs, over, contests)._asdict())
    result = result.assign_coords({**shared, "agent": list(firsts)}).assign_attrs(tuning=record)
    return result.transpose(*DIMS, ..., missing_dims="ignore")


def _record(runs: Selection, over: list[str], contests: list[_Contest]) -> Tuning:
    earlier, options = runs.tuning, settings_by_label(runs, "agent")
    behind = [earlier.members.get(label, [label]) for label in runs.agents]
    members = {x.name: [label for i in x.group for label in behind[i]] for x in contests}
    untuned = defaultdict(list)
    for contest in contests:
        env, tried = (
            runs.envs[contest.env],
            [runs.agents[i] for i in contest.sound or contest.group],
        )
        fixed = has_scale(options[tried[0]]) and len({options[x].get("scale") for x in tried}) == 1
        if fixed or ("scale" in earlier.over and env in earlier.untuned.get(tried[0], [])):
            untuned[contest.name].append(env)
    return Tuning([*earlier.over, *over], members, untuned)


def _aims(runs: Selection, contests: list[_Contest]) -> str:
    """What the choices were made for, and for which agents if that differs."""
    aims = defaultdict(set)
    for contest in contests:
        first = "the least violation and then " if runs.constrained[contest.env] else ""
        mean = f"mean {runs.variables[contest.criterion].long_name}"
        aims[f"{first}the {'highest' if contest.higher else 'lowest'} {mean}"].add(contest.name)
    words = [f"{x} ({', '.join(sorted(aims[x]))})" for x in aims] if len(aims) > 1 else aims
    return f", for {' or '.join(words)}" if words else ""


def _omissions(runs: Selection, contest: _Contest, by: str | None) -> Iterator[str]:
    left = [i for i in contest.group if i not in contest.sound]
    if left and (contest.group[1:] or contest.entrants):
        values = ", ".join(f"{runs.agents[i]} ({contest.cells[i].status.remark})" for i in left)
        yield f"{'chosen without' if contest.sound else 'nothing could be chosen from'} {values}."
    if by not in (None, contest.criterion) and contest.sound[1:]:
        yield f"chosen by {contest.criterion}, since none of its values has {by} in every seed."


def _edges(points: dict[int, dict[str, Any]], contest: _Contest) -> Iterator[str]:
    """`points` has the tuned options of each value in the group."""
    keys = {i: list(contest.keys[row, :-1]) for row, i in enumerate(contest.sound)}
    if not keys:
        return
    winner, key = points[contest.winner], keys[contest.winner]
    words = {option: value for option, value in winner.items() if isinstance(value, str)}
    # Each word, such as a kind of bonus, may have had a grid of its own.
    grid = [i for i, point in points.items() if words.items() <= point.items()]
    for option, value in winner.items():
        if option in words or value is None:
            continue
        tried = {points[i][option] for i in grid} - {None}
        tied = {points[i][option] for i in grid if keys.get(i) == key}
        low, high = min(tried), max(tried)
        if low == high:
            continue
        edge = f"the best {option}, {value:g}, is at the edge of the grid; extend it"
        if {low, high} <= tied:
            yield f"{option} does equally well at both edges of the grid, {low:g} and {high:g}."
        elif tied == {high}:
            yield f"{edge} to larger values."
        elif tied == {low} and low != 0:  # No built-in option goes below zero.
            yield f"{edge} to smaller values."
