"""The numbers of a report: one row for each environment and agent, at the last record."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxopt_rl.storage.results import PLAYED, TIME_UNIT

from .estimates import average, estimate, growth_exponent, leader, quantiles, tail
from .families import known_agents, untuned
from .selection import BOUND_TERMS, CELLS, Cell, Selection, among

Row = dict[Any, Any]  # A cell's columns. Each is one value, or one for each entry of an array.


def summary(
    data: xr.Dataset,
    variable: str | None = None,
    *,
    worst: float | None = None,
    maximize: bool | None = None,
) -> pd.DataFrame:
    """A variable at the last record, with a row for each environment and agent.

    This is the table of `jaxopt-rl report`, unrounded. A row is over the seeds that ran that far,
    and none of those is dropped: one NaN makes its row NaN, and such a row is never the best. Each
    interval holds for one comparison. None is corrected for the number of agents, or for picking
    the best on the same seeds: to compare tuned agents, pass the result of `rl.best`.

    Args:
        data: the result of `rl.sweep` or `rl.best`, or a selection from it.
        variable: a diagnostic or a measure, also one from `final=`. By default the score: regret,
            or the returns of a simulator that has no optimal value.
        worst: a share of the seeds, such as 0.01, to add the mean of the worst 1%.
        maximize: whether the worst values are the lowest. By default they are the highest, unless
            the variable's attribute `better` is "higher", as it is for `returns`.

    Returns:
        A DataFrame with these columns.

        - `env`, `agent`, `episodes`, `seeds`, `variable`: what was run and recorded. A cell that
          did not run has 0 seeds, and NaN for every statistic.
        - `entry`, if the variable is an array: its index. Each entry has a row.
        - `nan_seeds`: how many seeds ended NaN or infinite. What is NaN in every seed is undefined,
          or an array's padding; then only the seeds with a NaN score count.
        - `mean`, `mean_margin`: the 95% t interval is `mean ± mean_margin`. One seed has none.
        - `q05`, `q25`, `median`, `q75`, `q95`: quantiles over seeds.
        - `worst_mean`, with `worst`: the mean of the worst `worst_seeds` seeds. Those are the
          `worst_share` of the row's, rounded up, and `worst_tail` is "highest" or "lowest".
        - `env_<option>`, `agent_<option>`: the settings.
        - `remark`: why the row has no statistics, in words, or "".

        A score, which ranks the agents, also has these.

        - `of_random`: mean regret as a share of uniform play's, so that 1 is no better than
          chance. It is NaN unless uniform play is known to have a positive regret.
        - `exponent`: the least-squares slope of log mean regret on log episode, over the second
          half of the episodes. 1 is linear regret, 0.5 a square root, and 0 no further regret.
          It is NaN unless the mean is positive throughout that half.
        - `best`: whether this is the environment's best mean. Under a constraint, the agents that
          keep it in every seed rank first, and the others by their mean violation.
        - `difference`, `difference_margin`: how much worse than the best agent, paired by seed.
        - `bound`, `optimism`, `covered`, with diagnostics: the mean bound, and the share of seeds
          in which optimism held, or the true model lay in the set, in every episode.
        - `violation`, `violation_margin`, `violating_seeds`, under a constraint: the mean violation
          with its margin, and how many seeds have any.

        These come last, if the Dataset has what they describe.

        - `missing_seeds`, `episodes_played`, if runs are incomplete: how many seeds did not run
          that far, and how far the furthest has got. A score adds `paired_seeds`: those that both
          this agent and the best ran, over which `difference` is taken.
        - `pooled`: "true" if the agent pooled stages, "false" if not, and "" if it does not say.
        - `time_unit`, if some MDP is continuing: what `episodes` counts, "episode" or "step".
        - `sampled`, with simulators: whether regret comes from sampled returns.
        - `tuned`, `untuned`, after `rl.best`: the options that were tuned, and whether this agent
          has a `scale` that was not.

    Example:
        >>> rl.summary(data)[["agent", "seeds", "best"]]
                       agent  seeds   best
        0  ucbvi:scale=0.001      8   True
        1    ucbvi:scale=0.1      8  False
        2     ucbvi:scale=10      8  False
    """
    runs = Selection(data, variable)
    if maximize and worst is None:
        raise ValueError("maximize=True only says which seeds are the worst. Add worst=0.01.")
    if worst is not None and not (isinstance(worst, Real) and 0 < float(worst) < 1):
        raise ValueError(f"worst must be a share between 0 and 1, as 0.01 for 1%, not {worst!r}.")
    rows: list[Row] = []
    for env in range(len(runs.envs)):
        name = runs.named(variable, env)
        low = runs.variables[name].better == "higher" if maximize is None else maximize
        cells = runs.cells(name, env)
        ranks = _ranks(runs, name, env) if name in runs.having("score") else [{}] * len(cells)
        for agent, cell, rank in zip(runs.agents, cells, ranks, strict=True):
            row = {"env": runs.envs[env], "agent": agent, "episodes": runs.last_episode(name)}
            row |= _statistics(cell) | (_worst(cell, worst, low) if worst else {})
            rows.append(row | rank | {"variable": name, "remark": [x.gap for x in cell.statuses]})
    entries = len(rows[0]["mean"])
    columns = {
        x: np.concatenate([np.broadcast_to(row[x], entries) for row in rows]) for x in rows[0]
    }
    described = _settings(runs, variable) | notes(runs)
    table = pd.DataFrame(columns | {name: x.repeat(entries) for name, x in described.items()})
    if axes := runs.axes(variable):
        indices = pd.MultiIndex.from_product([runs.data[axis].values for axis in axes])
        flat = indices.to_flat_index() if axes[1:] else indices.get_level_values(0)
        table.insert(2, "entry", pd.Series(flat.tolist() * len(rows)))
    # With these, `to_latex` can name a variable, and tell a misspelt agent from one left out.
    table.attrs["variables"] = {name: x.attributes() for name, x in runs.variables.items()}
    table.attrs["agents"] = known_agents(runs)
    return table


def _statistics(cell: Cell) -> Row:
    mean, margin = estimate(cell.finals)
    counts = {"seeds": cell.status.seeds, "nan_seeds": [x.nan_seeds for x in cell.statuses]}
    return counts | {"mean": mean, "mean_margin": margin, **quantiles(cell.finals)}


def _worst(cell: Cell, share: float, low: bool) -> Row:
    mean, count = tail(cell.finals, share, low=low)
    return {
        "worst_mean": mean,
        "worst_seeds": min(count, cell.status.seeds),
        "worst_share": share,
        "worst_tail": "lowest" if low else "highest",
    }


def losses(
    runs: Selection, variable: str, env: int, agents: Sequence[int], higher: bool
) -> np.ndarray:
    """What ranks each run, as [agent, seed, criterion]: its violation, and then the variable.

    Violating a constraint can lower regret, so a ranking by regret would reward the worst offender.
    """
    cells = runs.cells(variable, env)
    values = np.array([cells[i].curves[:, -1, 0] for i in agents], float) * (-1 if higher else 1)
    if not runs.constrained[env]:
        return values[..., None]
    violations = runs.cells(runs.limit, env)
    return np.stack([[violations[i].curves[:, -1, 0] for i in agents], values], -1)


def _ranks(runs: Selection, score: str, env: int) -> list[Row]:
    """The columns that compare the agents of one environment."""
    cells, higher = runs.cells(score, env), runs.variables[score].better == "higher"
    loss = losses(runs, score, env, range(len(cells)), higher)
    means = [average(among(own, cell.present)) for own, cell in zip(loss, cells, strict=True)]
    best, rows = leader(np.array(means)), []
    for agent, cell in enumerate(cells):
        paired = cell.present & cells[best].present
        with np.errstate(invalid="ignore"):
            gap = estimate(among(loss[agent, :, -1] - loss[best, :, -1], paired))
        row: Row = {"of_random": np.nan, "exponent": np.nan}
        if score == "regret":
            row = _regret_columns(runs, env, agent, cell)
        row["best"] = agent == best and bool(np.isfinite(gap.mean))
        row |= {"difference": gap.mean, "difference_margin": gap.margin}
        if PLAYED in runs.data.coords:
            row["paired_seeds"] = paired.sum()
        if runs.has_bound():
            row["bound"] = sum(average(runs.cells(x, env)[agent].finals) for x in BOUND_TERMS)
        row |= {x: average(runs.cells(x, env)[agent].finals) for x in runs.having("premise")}
        if runs.limit:
            excess = runs.cells(runs.limit, env)[agent].finals
            row["violation"], row["violation_margin"] = estimate(excess)
            row["violating_seeds"] = (excess > 0).sum()
        rows.append(row)
    return rows


def _regret_columns(runs: Selection, env: int, agent: int, cell: Cell) -> Row:
    # Each seed may have its own MDP, so uniform play is taken on the seeds that the agent ran.
    gaps = np.subtract(runs.optimal[env, agent], runs.random[env, agent], dtype=float)
    uniform = runs.episodes[-1] * average(among(gaps, cell.present))
    return {
        "of_random": average(cell.finals) / uniform if uniform > 0 else np.nan,
        "exponent": growth_exponent(runs.episodes, among(cell.curves[..., 0], cell.present)),
    }


def _settings(runs: Selection, variable: str | None) -> dict[str, np.ndarray]:
    """What each cell is, and how far it got, as [env, agent]."""
    names = [str(name) for name, x in runs.data.coords.items() if set(x.dims) <= set(CELLS)]
    columns = {
        x: runs.coordinate(x, CELLS, None) for x in names if x.startswith(("env_", "agent_"))
    }
    if PLAYED in runs.data.coords:
        columns |= {"missing_seeds": (~runs.present(variable)).sum(-1), PLAYED: runs.played.max(-1)}
    return columns


def notes(runs: Selection) -> dict[str, np.ndarray]:
    """The columns that say how to read a row of any table, as [env, agent]."""
    names = [name for name in ("pooled", TIME_UNIT, "sampled") if name in runs.data.coords]
    columns = {name: runs.coordinate(name, CELLS, None) for name in names}
    if runs.tuning.over:
        columns["tuned"] = np.full(runs.played.shape[:2], ",".join(runs.tuning.over))
        columns["untuned"] = np.array([untuned(runs, env) for env in range(len(runs.envs))])
    return columns
