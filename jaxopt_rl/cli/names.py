"""From names and options to agents and environments."""

import functools
import inspect
import pkgutil
import sys
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import jaxopt_rl as rl
from jaxopt_rl.agents.catalog import settings_of
from jaxopt_rl.cli.grammar import parse
from jaxopt_rl.core import checks
from jaxopt_rl.files.api import READERS, load_mdp
from jaxopt_rl.files.gym import gymnasium
from jaxopt_rl.files.options import FLAGS, flag_of
from jaxopt_rl.labels.grids import labelled
from jaxopt_rl.mdp.model import check_single
from jaxopt_rl.reports.families import SCALE_FREE
from jaxopt_rl.runner.admission import check_agent, check_mdp

HERE = Path()
SCALES = [0, 0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1]  # what --tune tries
_UNNAMED = "ConfidenceSet", "FDivergence", "Rows"  # cannot be built from a name alone
_COLLECTIONS = [name for name, flag in FLAGS.items() if flag.type == list[str]]  # tables or lists
_BUILT_IN_FLAGS = ("gymnasium", "initial"), ("streaming_queue", "limit")
_GYMNASIUM_LISTS = ("desc", "reward_schedule")


def imported(path: str, folder: Path = HERE) -> Any:
    """The object at a dotted path. Modules in `folder` and the working directory are found too."""
    places = (str(place.resolve()) for place in (folder, HERE))
    sys.path[:0] = [place for place in dict.fromkeys(places) if place not in sys.path]
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import '{path}': {error}.") from None
    if not (
        callable(found)
        or isinstance(found, rl.Agent | rl.MDP | rl.Simulator)
        or hasattr(found, "maximizer")
    ):
        raise ValueError(f"'{path}' is a {type(found).__name__}; name a function or a class in it.")
    return found


def agents(
    name: str, options: dict[str, Any], folder: Path = HERE, tune: bool = False
) -> dict[str, Any]:
    """With `tune`, an agent whose `scale` is not among the options gets each of `SCALES`."""

    def resolve(key: str, value: Any) -> Any:
        """Options that are objects in Python are names here."""
        if key == "confidence" and isinstance(value, str):
            found = _find("confidence set", value, _members(rl.confidence, *_UNNAMED), folder)
            return found()
        if key == "bonus" and isinstance(value, str) and "." in value:
            return imported(value, folder)
        return value

    function = _find("agent", name, _members(rl.agents), folder)
    if (
        tune
        and "scale" in inspect.signature(function).parameters
        and getattr(function, "__name__", "") not in SCALE_FREE
    ):
        options = options | {"scale": options.get("scale", SCALES)}
    built = labelled(name, function, options, None, resolve)
    return {label: check_agent(agent) for label, agent in built.items()}


def environment(
    name: str, options: dict[str, Any], defaults: dict[str, Any], folder: Path = HERE
) -> dict[str, Any]:
    """`defaults` are flags such as --horizon, which an environment's own options override."""
    function = _source(name, folder)
    if "continuing" in defaults:
        options = options | {"continuing": options.get("continuing", True)}
    taken = set(inspect.signature(function).parameters) - {"continuing"}
    if not _is_file(name):
        taken &= {"initial", "reward_layout", "limit"}  # a gridworld's `layout` is its map
    if "continuing" in options:
        function = _with_continuing(function)
    defaults = {key: value for key, value in defaults.items() if key in taken or key == "horizon"}
    options, tables = with_whole_lists(name, options), {}

    def spell(value: Any) -> Any:
        """A table as a word, so that labels tell two of them apart."""
        if not isinstance(value, dict):
            return [spell(entry) for entry in value] if isinstance(value, list) else value
        word = "{" + ",".join(f"{key}:{entry}" for key, entry in value.items()) + "}"
        tables[word] = value
        return word

    def resolve(key: str, value: Any) -> Any:
        if _is_file(name) and key == "rewards" and value is not None:
            return folder / Path(str(value)).expanduser()
        return tables.get(value, value) if isinstance(value, str) else value

    if _is_file(name):
        options |= {key: spell(options[key]) for key in _COLLECTIONS if key in options}
        defaults |= {key: spell(defaults[key]) for key in _COLLECTIONS if key in defaults}
    built: dict[Any, Any] = labelled(name, function, options, defaults, resolve)
    if any(map(has_costs, built)):
        note = f"Note: {name} holds costs, so values are costs negated. Regret is the extra cost."
        print(note, file=sys.stderr)
    for label, mdp in built.items():
        if check_mdp(mdp).is_continuing:
            label.settings["continuing"] = "true"
            if "horizon" not in defaults | options:
                label.settings.pop("horizon", None)
    return built


def _with_continuing(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the option `continuing`, beside which a horizon can only set a size."""
    signature = inspect.signature(function)
    parameters = dict(signature.parameters)

    def build(*, continuing: bool, **options: Any) -> Any:
        if "continuing" not in parameters:
            mdp = check_mdp(function(**options))
            if not checks.flag("continuing", continuing):
                return mdp
            check_single(mdp, "continuing")
            return mdp.continuing()
        if checks.flag("continuing", continuing):
            options.pop("horizon", None)
        return function(continuing=continuing, **options)

    option = inspect.Parameter("continuing", inspect.Parameter.KEYWORD_ONLY)
    ordered = sorted(({"continuing": option} | parameters).values(), key=lambda x: x.kind)
    build.__signature__ = signature.replace(parameters=ordered)  # type: ignore[attr-defined]
    return build


def has_costs(label: Any) -> bool:
    """Whether an environment was loaded with `costs`."""
    return _is_file(label.settings["name"]) and label.settings.get("costs") == "true"


def with_whole_lists(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Turn a flat list into a tuple where it is one value, so that it is not read as a grid."""
    listed = _COLLECTIONS if _is_file(name) else _GYMNASIUM_LISTS if name == "gymnasium" else ()

    def flat(value: Any) -> bool:
        return isinstance(value, list) and not any(isinstance(x, list | dict) for x in value)

    return {key: tuple(x) if key in listed and flat(x) else x for key, x in options.items()}


def environments(texts: list[str], defaults: dict[str, Any]) -> dict[str, Any]:
    parsed = [(text, {}) if Path(text[:255]).is_file() else parse(text) for text in texts]
    for flag in defaults.keys() - {"horizon", "continuing"}:
        if not any(_is_file(name) or (name, flag) in _BUILT_IN_FLAGS for name, _ in parsed):
            raise ValueError(f"{flag_of(flag)} is for model files, and none is given.")
    return merge(environment(name, options, defaults) for name, options in parsed)


def merge(groups: Iterable[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for group in groups:
        if twice := merged.keys() & group.keys():
            hint = ", perhaps once by the grid of --tune" if "scale=" in min(twice) else ""
            raise ValueError(f"'{min(twice)}' is given twice{hint}.")
        merged |= group
    return merged


def _is_file(name: str) -> bool:
    return Path(name).suffix.lower() in READERS


def _source(name: str, folder: Path) -> Callable[..., Any]:
    if _is_file(name) or "/" in name or (folder / name).is_file():
        return functools.partial(load_mdp, folder / Path(name).expanduser())
    return _find("environment", name, _environments(), folder)


def _environments() -> dict[str, Any]:
    return _members(rl.envs) | {"gymnasium": gymnasium}


def _members(module: ModuleType, *without: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__ if name not in without}


def _find(kind: str, name: str, known: dict[str, Any], folder: Path) -> Callable[..., Any]:
    if "." in name:
        found = imported(name, folder)
        return found if callable(found) else lambda: found
    if name not in known:
        raise ValueError(f"There is no {kind} '{name}'. {checks.nearest(name, known)}")
    return known[name]


def catalogue() -> str:
    sections = {"Agents": _members(rl.agents), "Environments": _environments()}
    lines = []
    for title, members in sections.items():
        lines += [title]
        for name, function in members.items():
            summary = (function.__doc__ or "").splitlines()[0].replace("`", "")
            options = ", ".join(map(_option, inspect.signature(function).parameters.values()))
            wrapped = textwrap.wrap(summary, 80) + textwrap.wrap(f"({options})", 80)
            if title == "Agents":
                wrapped += [f"Serves: {', '.join(settings_of(name))}"]
            lines += [f"  {name:<18}" + f"\n{'':<20}".join(wrapped)]
        lines += [""]
    lines += [f"Confidence sets, as confidence=: {', '.join(_members(rl.confidence, *_UNNAMED))}"]
    lines += [f"Model files: {', '.join(READERS)}"]
    return "\n".join(lines)


def _option(parameter: inspect.Parameter) -> str:
    default = parameter.default
    if parameter.kind is parameter.VAR_KEYWORD:
        return "..."
    if default in (parameter.empty, None) or "\n" in str(default):
        return parameter.name
    if isinstance(default, rl.confidence.ConfidenceSet):
        return f"{parameter.name}={type(default).__name__}"
    return f"{parameter.name}={str(default).lower()}"
