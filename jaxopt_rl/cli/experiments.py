"""Experiment files: a sweep described in TOML."""

import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Discriminator, Field, Tag

from jaxopt_rl.cli import names
from jaxopt_rl.cli.grammar import parse
from jaxopt_rl.core import checks
from jaxopt_rl.labels.grids import Label

_FUNCTIONS = "measure", "final", "tally"  # keys that hold an import path
Count = Annotated[int, Field(ge=1)]
_BY_SHAPE = Discriminator(lambda value: "list" if isinstance(value, list) else "count")
Seeds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1), Tag("list")]
Episodes = Annotated[list[Count], Tag("list")]


class Experiment(pydantic.BaseModel, extra="forbid", strict=True):
    envs: Annotated[list[Any], Field(min_length=1)]
    agents: Annotated[list[Any], Field(min_length=1)]
    seeds: Annotated[Annotated[Count, Tag("count")] | Seeds, _BY_SHAPE]
    episodes: Count
    records: Annotated[Annotated[Count, Tag("count")] | Episodes, _BY_SHAPE] = 200
    spacing: Literal["linear", "log"] = "linear"
    budget: Count | None = None
    horizon: Count | None = None
    continuing: bool = False
    tune: bool = False
    diagnostics: bool = False
    measure: str | None = None
    final: str | None = None
    tally: str | None = None
    engine: Literal["auto", "kernel", "xla"] = "auto"
    device: Literal["auto", "cpu", "gpu"] = "auto"
    tile_size: Count | None = None


def read(path: Path, continuing: bool = False, tune: bool = False) -> dict[str, Any]:
    """The options of `launch`. Every error in the file is reported at once, with its key."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from None
    problems: list[str] = []
    try:
        experiment = Experiment.model_validate(table)
    except pydantic.ValidationError as error:
        problems += map(_explain, error.errors())

    def attempt(key: str, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except (ValueError, OSError) as error:
            problems.extend(f"{key}: {line}" for line in str(error).splitlines())
        return {}

    horizon = table.get("horizon")
    defaults = {"horizon": horizon} if type(horizon) is int and horizon > 0 else {}
    if continuing or table.get("continuing") is True:
        defaults["continuing"] = True
    tune = tune or table.get("tune") is True
    builders: dict[str, Callable[..., dict[str, Any]]] = {
        "envs": lambda name, options: names.environment(name, options, defaults, path.parent),
        "agents": lambda name, options: names.agents(name, options, path.parent, tune),
    }
    job = {
        key: attempt(
            key, names.merge, [attempt(at, _entry, x, build) for at, x in _entries(table, key)]
        )
        for key, build in builders.items()
    }
    for key in _FUNCTIONS:
        if isinstance(table.get(key), str):
            job[key] = attempt(key, names.imported, table[key], path.parent)
    episodes, budget = table.get("episodes"), table.get("budget")
    if type(episodes) is type(budget) is int and budget < episodes:  # type: ignore[operator]
        problems.append(f"budget: {budget} is less than episodes = {episodes}.")
    if problems:
        raise ValueError(
            f"{path} has {len(problems)} error(s):" + "".join(f"\n  {x}" for x in problems)
        )
    handled = {"envs", "agents", "episodes", "horizon", "continuing", "tune", *_FUNCTIONS}
    settings = experiment.model_dump(exclude=handled) | ({"tune": True} if tune else {})
    return job | settings | {"num_episodes": experiment.episodes}


def _explain(error: Any) -> str:
    key, *rest = error["loc"]
    place = key + "".join(f"[{index}]" for index in rest if isinstance(index, int))
    if error["type"] == "extra_forbidden":
        return f"{place}: no such key. {checks.nearest(key, Experiment.model_fields)}"
    if error["type"] == "missing":
        return f"{place}: missing. Keys of the whole experiment go above the first [[table]]."
    if error["type"] == "list_type" and key in ("envs", "agents"):
        return f"{place}: must be a list, or tables with double brackets: [[{key}]]."
    return f"{place}: {error['msg'].replace('Input should', 'should')}, not {error['input']!r}."


def _entries(table: dict[str, Any], key: str) -> Iterator[tuple[str, Any]]:
    entries = table.get(key)
    return ((f"{key}[{i}]", x) for i, x in enumerate(entries if isinstance(entries, list) else []))


def _entry(entry: Any, build: Callable[..., dict[str, Any]]) -> dict[str, Any]:
    """From "NAME:key=value", or from a table with a name, options and perhaps a label."""
    if isinstance(entry, str):
        return build(*parse(entry))
    if not (isinstance(entry, dict) and isinstance(entry.get("name"), str)):
        raise ValueError('must be a name, or a table with name = "...".')
    options = {key: value for key, value in entry.items() if key not in ("name", "label")}
    built: dict[Any, Any] = build(entry["name"], options)
    if "label" not in entry:
        return built
    if not (isinstance(entry["label"], str) and entry["label"].strip()):
        raise ValueError(f"label must be text, not {entry['label']!r}.")
    options = names.with_whole_lists(entry["name"], options)
    swept = [key for key, value in options.items() if isinstance(value, list)]
    if "scale" not in options and len({x.settings.get("scale") for x in built}) > 1:  # by `tune`
        swept.append("scale")
    return {_relabel(entry["label"], label, swept): made for label, made in built.items()}


def _relabel(text: str, old: Any, swept: list[str]) -> Label:
    point = ",".join(f"{key}={old.settings[key]}" for key in swept)
    label = Label(f"{text}:{point}" if point else text)
    label.settings = old.settings
    return label
