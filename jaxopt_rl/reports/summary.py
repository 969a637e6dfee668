"""The numbers of a report: one row for each environment and agent, at the last record."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .estimates import average, estimate, growth_exponent, lowest, quantiles
from .names import known_agents
from .selections import array_axes, broken, complete, final, has_bound, labels_of
from .settings import tuning_of


def summary(data: xr.Dataset, variable: str = "regret") -> pd.DataFrame:
    """A variable at the last record, with a row for each environment and agent.

    This is the table of `jaxopt-rl report`, unrounded. No seed is dropped: one NaN makes its row
    NaN, and such a row is never the best. Each interval holds for one comparison. None is
    corrected for the number of agents, or for picking the best on the same seeds: to compare
    tuned agents, pass the result of `rl.best`.

    Args:
        data: the result of `rl.sweep` or `rl.best`, or a selection from it.
        variable: regret, a diagnostic or a measure.

    Returns:
        A DataFrame with these columns.

        - `env`, `agent`, `episodes`, `seeds`, `variable`: what was run and recorded.
        - `entry`, if the variable is an array: its index. Each entry has a row.
        - `nan_seeds`: how many seeds ended NaN or infinite. What is NaN in every seed is undefined,
          or an array's padding; then only the seeds with NaN regret count.
        - `mean`, `mean_margin`: the 95% t interval is `mean ± mean_margin`. One seed has none.
        - `q05`, `q25`, `median`, `q75`, `q95`: quantiles over seeds.
        - `env_<option>`, `agent_<option>`: the settings. After `rl.best`, `tuned` names those
          that were chosen.

        Regret, for which lower is known to be better, also has these.

        - `exponent`: the least-squares slope of log mean regret on log episode, over the second
          half of the episodes. 1 is linear regret, 0.5 a square root, and 0 no further regret.
        - `best`: whether this is the environment's lowest mean.
        - `difference`, `difference_margin`: regret minus the best agent's, paired by seed.
        - `bound`, `optimism`, `covered`, with diagnostics: the mean bound, and the share of seeds
          in which optimism held, or the true model lay in the set, in every episode.

    Example:
        >>> rl.summary(data)[["agent", "seeds", "best"]]
                       agent  seeds   best
        0  ucbvi:scale=0.001      8   True
        1    ucbvi:scale=0.1      8  False
        2     ucbvi:scale=10      8  False
    """
    data = complete(data, variable)
    axes = array_axes(data, variable)
    entries = pd.MultiIndex.from_product([data[axis].values for axis in axes] or [np.zeros(1)])
    # Seeds come first and the rows after them, in the order env, agent, entry.
    samples = np.moveaxis(final(data, variable), 2, 0).reshape(data.sizes["seed"], -1)
    mean, margin = estimate(samples)
    failed = broken(data).sum(-1).repeat(len(entries))
    cells = {
        "env": np.repeat(labels_of(data, "env"), data.sizes["agent"]),
        "agent": np.tile(labels_of(data, "agent"), data.sizes["env"]),
    }
    columns: dict[str, Any] = {name: x.repeat(len(entries)) for name, x in cells.items()}
    if axes:
        indices = entries.to_flat_index() if axes[1:] else entries.get_level_values(0)
        columns["entry"] = indices.tolist() * len(cells["env"])
    columns |= {
        "episodes": int(data.episode[-1]),
        "seeds": len(samples),
        "nan_seeds": np.where(np.isnan(samples).all(0), failed, (~np.isfinite(samples)).sum(0)),
        "mean": mean,
        "mean_margin": margin,
        **quantiles(samples),
        **(_regret_columns(data, samples, mean) if variable == "regret" else {}),
        **{name: x.repeat(len(entries)) for name, x in _setting_columns(data).items()},
        "variable": variable,
    }
    if tuned := tuning_of(data).over:
        columns["tuned"] = ",".join(tuned)
    table = pd.DataFrame(columns)
    # So that `to_latex` can tell a misspelt name from that of an agent which was left out.
    table.attrs["agents"] = known_agents(data)
    return table


def _regret_columns(data: xr.Dataset, samples: np.ndarray, means: np.ndarray) -> dict[str, Any]:
    envs, agents, episodes = data.sizes["env"], data.sizes["agent"], data.episode.values
    winners = [env * agents + lowest(row) for env, row in enumerate(means.reshape(envs, agents))]
    leaders = np.repeat(winners, agents)
    with np.errstate(invalid="ignore"):
        difference = estimate(np.subtract(samples, samples[:, leaders], dtype=np.float64))
    columns = {
        "exponent": [growth_exponent(episodes, runs) for env in data.regret.values for runs in env],
        "best": (leaders == np.arange(len(means))) & np.isfinite(means),
        "difference": difference.mean,
        "difference_margin": difference.margin,
    }

    def mean_of(name: str) -> np.ndarray:
        return average(np.moveaxis(final(data, name), 2, 0)).ravel()

    if has_bound(data):
        columns["bound"] = mean_of("widths") + mean_of("martingale")
    return columns | {name: mean_of(name) for name in ("optimism", "covered") if name in data}


def _setting_columns(data: xr.Dataset) -> dict[str, np.ndarray]:
    shape = {dim: data.sizes[dim] for dim in ("env", "agent")}
    return {
        str(name): coordinate.variable.set_dims(shape).values.ravel()
        for name, coordinate in data.coords.items()
        if str(name).startswith(("env_", "agent_")) and set(coordinate.dims) <= set(shape)
    }
