"""One shape for a sweep's Dataset and for any selection from it, with the status of each run."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxopt_rl.runner.variables import VARIABLES, Variable
from jaxopt_rl.storage.results import DIMS, PLAYED, TIME_UNIT, VALUES

from .text import counted, suggestion

CELLS, RUNS = DIMS[:2], DIMS[:3]
SAMPLED = "from sampled returns"  # This follows the name of a simulator's regret.
_TELLING = "role", "section", "absent", "comment"  # Attributes that tell whose they were.
BOUND_TERMS = [name for name, variable in VARIABLES.items() if variable.role == "bound"]


class Status(NamedTuple):
    """How far a cell's runs got, and whether they have a value. Only this puts that into words."""

    seeds: int  # The runs that count at the last record.
    swept: int
    nan_seeds: int
    absent: str  # The variable's word for it, if the agent does not define the variable.
    played: float  # By the furthest run.
    unit: str

    @property
    def gap(self) -> str:
        """What stands in place of the cell's statistics, or "" if it has them."""
        if not self.seeds:
            return f"not run past {self.unit} {int(self.played):,}" if self.played else "not run"
        return f"NaN in {counted(self.nan_seeds, 'seed')}" if self.nan_seeds else self.absent

    @property
    def remark(self) -> str:
        """The gap, or else the number of seeds if some are missing."""
        fewer = f"{self.seeds:,} of {self.swept:,} seeds" if self.seeds < self.swept else ""
        return self.gap or fewer


class Cell(NamedTuple):
    """One variable of one agent in one environment."""

    curves: np.ndarray  # [seed, record, entry]. A number has one entry, a final value one record.
    ends: np.ndarray  # [seed]: the episode up to which each run counts.
    present: np.ndarray  # [seed]: the runs that count at the last record.
    statuses: list[Status]  # Of each entry.

    @property
    def finals(self) -> np.ndarray:
        """The last record of the runs that count, as [seed, entry]."""
        return among(self.curves[:, -1], self.present)

    @property
    def status(self) -> Status:
        """Of the worst entry. An array's padding is undefined, which says nothing of the rest."""
        return max(self.statuses, key=lambda status: (status.nan_seeds, not status.absent))


class Tuning(NamedTuple):
    """What `rl.best` did to a Dataset, which keeps it as JSON in the attribute `tuning`."""

    over: Sequence[str] = ()
    members: Mapping[str, list[str]] = {}  # For each new label, the sweep's labels behind it.
    untuned: Mapping[
        str, list[str]
    ] = {}  # For each label, the environments where it had one scale.


class Selection:
    """A checked Dataset on all of `DIMS` in order, with episodes increasing.

    A dimension that `data.sel(env="river")` has dropped returns with length one. Variables from
    `final=` stay without `episode`. The `variable` None is each environment's own score. Where a
    run's score is NaN the agent was broken, so that its other variables count as NaN too.
    """

    def __init__(self, data: xr.Dataset, *variables: str | None) -> None:
        _check(data, variables)
        self.data = data = _complete(data)
        self.envs, self.agents = ([str(label) for label in data[dim].values] for dim in CELLS)
        self.episodes, self.num_seeds = data.episode.values, data.sizes["seed"]
        self.variables = {name: declared(name, data[name].attrs) for name in _recorded(data)}
        self.units = list(map(time_unit, self.coordinate(TIME_UNIT, ["env"], None)))
        self.sampled = self.coordinate("sampled", ["env"], False).astype(bool)
        self.optimal, self.random = (self.coordinate(name, RUNS, np.nan) for name in VALUES)
        self.played = self.coordinate(PLAYED, RUNS, np.inf)
        self.tuning = Tuning(**json.loads(data.attrs.get("tuning", "{}")))
        self.scores = self._scores()
        self.broken = self._broken()
        # The episode up to which each run counts. A broken run is never dropped for ending early.
        self.ends = np.where(self.broken, np.inf, self.played)
        self.limit = next((name for name in self.having("limit") if self.has(name).any()), None)
        self.constrained = self.has(self.limit) if self.limit else np.zeros(len(self.envs), bool)
        self._cells: dict[tuple[str, int], list[Cell]] = {}
        if "regret" in self.variables:
            self.require_scalar("regret")
        if None in variables and not self.scores:
            raise ValueError("This Dataset has no 'regret' or 'returns' that is one curve a run.")

    def _scores(self) -> list[str]:
        """For each environment, the first score that it has. Nothing if the Dataset has none."""
        if not (names := self.having("score")):
            return []
        has = np.array([self.has(name) for name in names])
        # Runs that broke at once, or never ran, have no value to tell the score by.
        has[0] |= np.isfinite(self.optimal).any((1, 2))
        guess = np.where(self.sampled, len(names) - 1, 0)
        return [names[i] for i in np.where(has.any(0), has.argmax(0), guess)]

    def _broken(self) -> np.ndarray:
        """The runs whose score is NaN or infinite at the last record that they reached."""
        reached = np.searchsorted(self.episodes, self.played, side="right") - 1
        broken = np.zeros(reached.shape, bool)
        for env, score in enumerate(self.scores):
            last = np.take_along_axis(self.data[score].values[env], reached[env, ..., None], -1)
            broken[env] = (reached[env] >= 0) & ~np.isfinite(last[..., 0])
        return broken

    def having(self, role: str) -> list[str]:
        """The variables that have this role, and are one number at each record."""
        names = [name for name, variable in self.variables.items() if variable.role == role]
        return [name for name in names if self.data[name].dims == DIMS]

    def has(self, variable: str) -> np.ndarray:
        """For each environment, whether any run has a value."""
        return np.array([not np.isnan(values).all() for values in self.data[variable].values])

    def has_bound(self) -> bool:
        return all(name in self.variables for name in BOUND_TERMS)

    def named(self, variable: str | None, env: int = 0) -> str:
        return self.scores[env] if variable is None else variable

    def label(self, variable: str | None, env: int) -> str:
        """What an axis calls the variable in one environment."""
        name = self.named(variable, env)
        sampled = name == "regret" and self.sampled[env]
        return self.variables[name].long_name + (f" {SAMPLED}" if sampled else "")

    def subject(self, variable: str | None) -> str:
        """What a heading calls the variable in all environments."""
        names = {self.named(variable, env) for env in range(len(self.envs))}
        return " or ".join(x.long_name for name, x in self.variables.items() if name in names)

    def is_final(self, variable: str | None) -> bool:
        return _is_final(self.data, self.named(variable))

    def axes(self, variable: str | None) -> list[str]:
        """The axes of a measure that returns an array."""
        return [str(dim) for dim in self.data[self.named(variable)].dims if dim not in DIMS]

    def require_scalar(self, variable: str | None) -> None:
        if axes := self.axes(variable):
            raise ValueError(
                f"{variable} has the extra dimension '{axes[0]}'. Select one entry of it, as in "
                f"data.isel({axes[0]}=0), or reduce it, as in data.max('{axes[0]}', "
                "keep_attrs=True)."
            )

    def require_curve(self, variable: str | None) -> None:
        if self.is_final(variable):
            raise ValueError(
                f"{variable} was taken once, after the last episode (final=), so it has no curve. "
                f"rl.summary(data, {variable!r}) tabulates it, and rl.plot's x= draws it against a "
                "setting; a sweep's measure= records a curve."
            )

    def last_episode(self, variable: str | None) -> int:
        """When the last value was taken. No selection of episodes moves one from `final=`."""
        last = int(self.episodes[-1])
        return int(self.data.attrs.get("num_episodes", last)) if self.is_final(variable) else last

    def present(self, variable: str | None) -> np.ndarray:
        """The runs that count at the last record, as [env, agent, seed]."""
        return self.ends >= self.last_episode(variable)

    def cells(self, variable: str | None, env: int) -> list[Cell]:
        """The variable in one environment, for each agent."""
        name = self.named(variable, env)
        if (name, env) not in self._cells:
            values, final = self.data[name].values[env], self.is_final(name)
            values = values.reshape(*values.shape[:2], 1 if final else len(self.episodes), -1)
            if self.broken[env].any():
                score = self.data[self.scores[env]].values[env]
                sound = ~self.broken[env, ..., None] if final else np.isfinite(score)
                values = np.where(sound[..., None], values, np.nan)
            last = self.last_episode(name)
            self._cells[name, env] = [self._cell(name, env, *x, last) for x in enumerate(values)]
        return self._cells[name, env]

    def _cell(self, name: str, env: int, agent: int, curves: np.ndarray, last: int) -> Cell:
        ends = self.ends[env, agent]
        present = ends >= last
        counts = (~np.isfinite(curves[present, -1])).sum(0)
        # A variable that no run ever had is undefined. Then only broken runs are a fault.
        undefined = np.isnan(curves).all((0, 1)) if counts.any() else counts > 0
        counts = np.where(undefined, self.broken[env, agent].sum(), counts)
        defined = Status(int(present.sum()), len(ends), 0, "", ends.max(), self.units[env])
        kinds = defined, defined._replace(absent=self.variables[name].absent)
        entries = zip(undefined.tolist(), counts.tolist(), strict=True)
        statuses = [kinds[absent]._replace(nan_seeds=count) for absent, count in entries]
        return Cell(curves, ends, present, statuses)

    def coordinate(self, name: str, dims: Sequence[str], default: Any) -> np.ndarray:
        """An optional coordinate, on just `dims`. A user's measure of that name is not one."""
        data = self.data
        values = data.coords[name].variable if name in data.coords else xr.Variable((), default)
        values = values.isel({dim: -1 for dim in values.dims if dim not in dims})
        return values.set_dims({dim: data.sizes[dim] for dim in dims}).values


def among(samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The samples where `seeds` is true. Of none it gives one NaN, so that any statistic is NaN."""
    if seeds.all():
        return samples
    return samples[seeds] if seeds.any() else np.full((1, *samples.shape[1:]), np.nan)


def declared(name: str, attributes: Mapping[str, Any]) -> Variable:
    """How to show a variable: by its attributes, and else as the runner declares that name."""
    default = VARIABLES.get(name, Variable(name, units="", better=""))
    given = {field: str(attributes[field]) for field in Variable._fields if field in attributes}
    # xarray copies attributes to a derived variable, such as `-data.regret`, which they do not fit.
    for source in VARIABLES.values():
        if all(attributes.get(field) == getattr(source, field) for field in _TELLING):
            given = {field: x for field, x in given.items() if x != getattr(source, field)}
    return default._replace(**given)


def time_unit(recorded: Any) -> str:
    """Datasets and summaries without a continuing MDP record none, and joining them leaves NaN."""
    return recorded if isinstance(recorded, str) else "episode"


def _recorded(data: xr.Dataset) -> list[str]:
    """The variables that have a value, or an array, for each run. The runner's come first."""
    dims = set(RUNS) & set(data.dims)
    names = [
        str(name)
        for name, values in data.data_vars.items()
        if dims <= set(values.dims) and values.dtype.kind in "biuf" and name not in VALUES
    ]
    return [x for x in VARIABLES if x in names] + [x for x in names if x not in VARIABLES]


def _is_final(data: xr.Dataset, variable: str) -> bool:
    """Whether a variable was taken once, after the sweep's last episode."""
    values = data[variable]
    # Once one episode is selected, only the attribute tells it from the other variables.
    return "episode" not in values.dims and ("episode" in data.dims or "final" in values.attrs)


def _check(data: xr.Dataset, variables: Sequence[str | None]) -> None:
    if not isinstance(data, xr.Dataset):
        raise ValueError(
            "Expected the Dataset from rl.sweep or rl.load_results, or a selection such as "
            f"data.sel(env=...), not a {type(data).__name__}."
        )
    recorded = _recorded(data)
    scores = [name for name in recorded if declared(name, data[name].attrs).role == "score"]
    for variable in (variable or [*scores, "regret"][0] for variable in variables):
        if variable not in recorded:
            raise ValueError(
                f"This Dataset has no {variable!r} for each run. {suggestion(variable, recorded)} "
                "A sweep records more than regret with diagnostics=True or a measure."
            )
        values = data[variable]
        dated = _is_final(data, variable) and ("episode" in data or "num_episodes" in data.attrs)
        for dim in RUNS if dated else DIMS:
            if dim not in values.coords and (dim == "episode" or dim not in values.dims):
                raise ValueError(
                    f"{variable} has no '{dim}' coordinate. Select with .sel or .isel, without "
                    "drop=True, and do not average: the intervals need every seed. A Dataset made "
                    f"by hand needs the dimensions {', '.join(DIMS)}, and the episodes' numbers."
                )
        if empty := [dim for dim in (*values.dims, "episode") if data.sizes.get(dim) == 0]:
            raise ValueError(f"This selection is empty: it has no {empty[0]}.")
    if "episode" in data and (data.episode.dtype.kind not in "iuf" or not data.episode.min() >= 0):
        raise ValueError("The coordinate 'episode' must hold how many episodes had been played.")


def _complete(data: xr.Dataset) -> xr.Dataset:
    # A selection of variables from `final=` alone has lost the coordinate.
    episodes = data.episode.variable if "episode" in data else [data.attrs["num_episodes"]]
    names = _recorded(data)
    data = data.set_coords([x for x in VALUES if x in data])[names].assign_coords(episode=episodes)
    finals = [name for name in names if _is_final(data, name)]
    for dim in (dim for dim in DIMS if dim not in data.dims):
        settings = {
            name: coordinate.variable.set_dims((dim, *coordinate.dims))
            for name, coordinate in data.coords.items()
            if str(name).startswith(f"{dim}_")
        }
        data = data.expand_dims(dim).assign_coords(settings)
    data = data.assign(
        {name: data[name].isel(episode=0, drop=True, missing_dims="ignore") for name in finals}
    )
    if not data.indexes["episode"].is_monotonic_increasing:
        data = data.sortby("episode")
    return data.transpose(*DIMS, ...)
