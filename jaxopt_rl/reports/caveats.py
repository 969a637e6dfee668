"""What a reader must know before comparing the rows of a summary, as sentences."""

from collections import defaultdict
from collections.abc import Callable

import pandas as pd

from .displays import VIOLATION
from .labels import stem


def caveats(summary: pd.DataFrame) -> list[str]:
    """Notes on violations, pooling and outdated cells, from the columns that are there."""
    ran = summary[summary["seeds"] > 0] if "seeds" in summary else summary
    notes = []
    if VIOLATION in ran and (found := _by_environment(ran, _violating)):
        notes.append(found)
    if "pooled" in ran and (found := _by_environment(ran, _pooling)):
        notes.append(f"{found} pooled=False compares like with like.")
    if "outdated" in ran and (found := _by_environment(ran, _outdated)):
        notes.append(f"{found} Run those cells with refresh=True (--refresh).")
    return notes


def _by_environment(summary: pd.DataFrame, describe: Callable[[pd.DataFrame], str]) -> str:
    """A sentence for each finding, with all the environments in which it holds."""
    parts = summary.groupby("env", sort=False) if "env" in summary else [("this table", summary)]
    places = defaultdict(list)
    for env, part in parts:
        if finding := describe(part):
            places[finding].append(str(env))
    return " ".join(f"In {', '.join(envs)}: {finding}." for finding, envs in places.items())


def _violating(part: pd.DataFrame) -> str:
    """Says so if the agent with the lowest regret violates the constraint."""
    ranked = part.dropna(subset=["mean", VIOLATION]).sort_values("mean", kind="stable")
    if ranked.empty or ranked[VIOLATION].iloc[0] == 0:
        return ""
    feasible = ranked["agent"][ranked[VIOLATION] == 0]
    finding = f"{ranked['agent'].iloc[0]} has the lowest regret but violates the constraint"
    if feasible.empty:
        return f"{finding}, as do the others" if len(ranked) > 1 else finding
    return f"{finding}; of those that never do, {feasible.iloc[0]} has the lowest"


def _pooling(part: pd.DataFrame) -> str:
    pooled, unpooled = (_agents(part, part["pooled"] == word) for word in ("true", "false"))
    return f"{pooled} pooled stages; {unpooled} did not" if pooled and unpooled else ""


def _outdated(part: pd.DataFrame) -> str:
    agents = _agents(part, part["outdated"].isin([True]))
    return agents and f"the runs of {agents} are of an earlier version of the agent or environment"


def _agents(part: pd.DataFrame, chosen: pd.Series) -> str:
    """The chosen agents. A grid that is chosen whole goes by its name alone."""
    names = {str(label): stem(str(label)) for label in part["agent"]}
    others = {names[str(label)] for label in part["agent"][~chosen]}
    labels = map(str, part["agent"][chosen])
    return ", ".join(dict.fromkeys(x if names[x] in others else names[x] for x in labels))
