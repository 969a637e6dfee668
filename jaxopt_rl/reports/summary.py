"""The numbers of a report: one row for each environment and agent, at the last record."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxopt_rl.storage.results import TIME_UNIT

from .displays import VIOLATION
from .estimates import among, average, estimate, growth_exponent, lowest, quantiles, tail
from .names import known_agents
from .selections import (
    CELLS,
    array_axes,
    broken,
    complete,
    coordinate_on,
    final,
    has_bound,
    included,
    labels_of,
    last_episode,
    played,
)
from .settings import tuning_of
from .violations import constrained, mean_violations, violating_seeds


def summary(
    data: xr.Dataset,
    variable: str = "regret",
    *,
    worst: float | None = None,
    maximize: bool = False,
) -> pd.DataFrame:
    """A variable at the last record, with a row for each environment and agent.

    This is the table of `jaxopt-rl report`, unrounded. A row is over the seeds that ran that far,
    and none of those is dropped: one NaN makes its row NaN, and such a row is never the best. Each
    interval holds for one comparison. None is corrected for the number of agents, or for picking
    the best on the same seeds: to compare tuned agents, pass the result of `rl.best`.

    Args:
        data: the result of `rl.sweep` or `rl.best`, or a selection from it.
        variable: regret, a diagnostic or a measure, also one from `final=`.
        worst: a share of the seeds, such as 0.01, to add the mean of the worst 1%. Those are the
            highest values, as for a regret or an error.
        maximize: higher is better, as for a return, so that the worst values are the lowest.

    Returns:
        A DataFrame with these columns.

        - `env`, `agent`, `episodes`, `seeds`, `variable`: what was run and recorded. A cell that
          did not run has 0 seeds, and NaN for every statistic.
        - `entry`, if the variable is an array: its index. Each entry has a row.
        - `nan_seeds`: how many seeds ended NaN or infinite. What is NaN in every seed is undefined,
          or an array's padding; then only the seeds with NaN regret count.
        - `mean`, `mean_margin`: the 95% t interval is `mean ± mean_margin`. One seed has none.
        - `q05`, `q25`, `median`, `q75`, `q95`: quantiles over seeds.
        - `worst_mean`, with `worst`: the mean of the worst `worst_seeds` seeds. Those are the
          `worst_share` of the row's, rounded up, and `worst_tail` is "highest" or "lowest".
        - `env_<option>`, `agent_<option>`: the settings. After `rl.best`, `tuned` names those
          that were chosen.

        Regret, for which lower is known to be better, also has these.

        - `exponent`: the least-squares slope of log mean regret on log episode, over the second
          half of the episodes. 1 is linear regret, 0.5 a square root, and 0 no further regret.
          It is NaN unless the mean is positive throughout that half.
        - `best`: whether this is the environment's lowest mean. Under a constraint, regret may be
          negative, and the lowest may be that of an agent which violates the constraint.
        - `difference`, `difference_margin`: regret minus the best agent's, paired by seed.
        - `bound`, `optimism`, `covered`, with diagnostics: the mean bound, and the share of seeds
          in which optimism held, or the true model lay in the set, in every episode.
        - `violation`, `violation_margin`, `violating_seeds`, under a constraint: the mean violation
          with its margin, and how many seeds have any.

        These come last, if the Dataset has what they describe.

        - `missing_seeds`, `episodes_played`, if runs are incomplete: how many seeds did not run
          that far, and how far the furthest has got. Regret adds `paired_seeds`: those that both
          this agent and the best ran, over which `difference` is taken.
        - `pooled`: "true" if the agent pooled stages, "false" if not, and "" if it does not say.
        - `outdated`: whether the runs are of an earlier version of the agent or environment.
        - `time_unit`, if some MDP is continuing: what `episodes` counts, "episode" or "step".

    Example:
        >>> rl.summary(data)[["agent", "seeds", "best"]]
                       agent  seeds   best
        0  ucbvi:scale=0.001      8   True
        1    ucbvi:scale=0.1      8  False
        2     ucbvi:scale=10      8  False
    """
    data = complete(data, variable)
    check_share(worst)
    if maximize and worst is None:
        raise ValueError("maximize=True only says which seeds are the worst. Add worst=0.01.")
    axes = array_axes(data, variable)
    entries = pd.MultiIndex.from_product([data[axis].values for axis in axes] or [np.zeros(1)])
    present = included(data, variable)
    finals = final(data, variable).reshape(*present.shape, -1)
    failed, seeds = broken(data).sum(-1), present.sum(-1)
    # The rows are in the order env, agent, entry.
    statistics = _joined(
        _statistics(among(finals[cell], present[cell]), failed[cell])
        for cell in np.ndindex(seeds.shape)
    )
    if worst is not None:
        statistics |= _joined(
            _worst(finals[cell], present[cell], worst, maximize) for cell in np.ndindex(seeds.shape)
        )
    regret = _regret_columns(data, present, statistics["mean"]) if variable == "regret" else {}
    cells = {
        "env": np.repeat(labels_of(data, "env"), data.sizes["agent"]),
        "agent": np.tile(labels_of(data, "agent"), data.sizes["env"]),
    }
    columns: dict[str, Any] = {name: x.repeat(len(entries)) for name, x in cells.items()}
    if axes:
        indices = entries.to_flat_index() if axes[1:] else entries.get_level_values(0)
        columns["entry"] = indices.tolist() * len(cells["env"])
    columns |= {
        "episodes": last_episode(data, variable),
        "seeds": seeds.repeat(len(entries)),
        **statistics,
        **regret,
        **{name: x.repeat(len(entries)) for name, x in _setting_columns(data).items()},
        "variable": variable,
    }
    if tuned := tuning_of(data).over:
        columns["tuned"] = ",".join(tuned)
    if "episodes_played" in data.coords:
        columns["missing_seeds"] = (data.sizes["seed"] - seeds).repeat(len(entries))
        columns["episodes_played"] = played(data).max(-1).repeat(len(entries))
        if regret:
            columns["paired_seeds"] = _paired(present, statistics["mean"])[1].sum(-1).ravel()
    for name in "pooled", "outdated", TIME_UNIT:
        if name in data.coords:
            columns[name] = coordinate_on(data, name, CELLS, None).repeat(len(entries))
    table = pd.DataFrame(columns)
    # So that `to_latex` can tell a misspelt name from that of an agent which was left out.
    table.attrs["agents"] = known_agents(data)
    return table


def check_share(worst: Any) -> None:
    if worst is not None and not (isinstance(worst, Real) and 0 < float(worst) < 1):
        raise ValueError(f"worst must be a share between 0 and 1, as 0.01 for 1%, not {worst!r}.")


def _worst(samples: np.ndarray, present: np.ndarray, share: float, low: bool) -> dict[str, Any]:
    mean, count = tail(among(samples, present), share, low=low)
    return {
        "worst_mean": mean,
        "worst_seeds": np.full(len(mean), count if present.any() else 0),
        "worst_share": np.full(len(mean), share),
        "worst_tail": np.full(len(mean), "lowest" if low else "highest"),
    }


def _statistics(samples: np.ndarray, failed: int) -> dict[str, Any]:
    """The columns of one cell, from its [seed, entry]."""
    mean, margin = estimate(samples)
    return {
        "nan_seeds": np.where(np.isnan(samples).all(0), failed, (~np.isfinite(samples)).sum(0)),
        "mean": mean,
        "mean_margin": margin,
        **quantiles(samples),
    }


def _joined(cells: Iterable[dict[str, Any]]) -> dict[str, np.ndarray]:
    parts = list(cells)
    return {name: np.hstack([part[name] for part in parts]) for name in parts[0]}


def _paired(present: np.ndarray, means: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Each environment's best agent, and a mask of the runs whose seed the best ran too."""
    leaders = [lowest(row) for row in means.reshape(present.shape[:2])]
    return leaders, present & present[np.arange(len(present)), leaders, None]


def _regret_columns(data: xr.Dataset, present: np.ndarray, means: np.ndarray) -> dict[str, Any]:
    episodes, regret = data.episode.values, data.regret.values
    cells = list(np.ndindex(present.shape[:2]))
    leaders, shared = _paired(present, means)

    def compared(env: int, agent: int) -> dict[str, Any]:
        runs, leading = regret[env, agent], regret[env, leaders[env]]
        with np.errstate(invalid="ignore"):
            gaps = np.subtract(runs[:, -1], leading[:, -1], dtype=np.float64)
        difference = estimate(among(gaps, shared[env, agent]))
        return {
            "exponent": growth_exponent(episodes, among(runs, present[env, agent])),
            "best": agent == leaders[env] and bool(np.isfinite(difference.mean)),
            "difference": difference.mean,
            "difference_margin": difference.margin,
        }

    def mean_of(name: str) -> np.ndarray:
        values = final(data, name)
        return np.hstack([average(among(values[cell], present[cell])) for cell in cells])

    columns = _joined(compared(*cell) for cell in cells)
    if has_bound(data):
        columns["bound"] = mean_of("widths") + mean_of("martingale")
    columns |= {name: mean_of(name) for name in ("optimism", "covered") if name in data}
    if constrained(data).any():
        mean, margin = mean_violations(data)
        columns[VIOLATION], columns["violation_margin"] = mean.ravel(), margin.ravel()
        columns["violating_seeds"] = violating_seeds(data).ravel()
    return columns


def _setting_columns(data: xr.Dataset) -> dict[str, np.ndarray]:
    shape = {dim: data.sizes[dim] for dim in ("env", "agent")}
    return {
        str(name): coordinate.variable.set_dims(shape).values.ravel()
        for name, coordinate in data.coords.items()
        if str(name).startswith(("env_", "agent_")) and set(coordinate.dims) <= set(shape)
    }
