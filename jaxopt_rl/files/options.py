"""The options of `load_mdp`, each with its flag. The command line reads them before JAX loads."""

import contextlib
import dataclasses
import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

NO_HORIZON = "A continuing MDP has no horizon: leave out horizon (--horizon)."


class Flag(NamedTuple):
    """An option on the command line. One of the type `list[str]` takes a list or a table."""

    type: Any
    help: str
    metavar: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """What the user said, never what the file said. A default of None stays out of settings."""

    horizon: Annotated[
        int | None, Flag(int, "For every environment without a horizon= of its own.")
    ] = None
    initial: Annotated[Any, Flag(str, "The start state of a model file, by its label.")] = None
    layout: Annotated[
        str | None, Flag(str, "The axes of a file's transitions: sas, ass, nas, ...")
    ] = None
    reward_layout: Annotated[
        str | None, Flag(str, "The axes of a file's rewards: sa, hsa, sas, ...")
    ] = None
    names: Annotated[
        Mapping[str, str] | Sequence[str] | None,
        Flag(list[str], "A file's own keys, as transitions=tx_mat, or its columns in order."),
    ] = None
    ignore: Annotated[
        str | Sequence[str] | None, Flag(list[str], "Keys or columns of a file to skip.")
    ] = None
    rewards: Annotated[
        str | os.PathLike[str] | None, Flag(str, "A second file, with the rewards.", "FILE")
    ] = None
    costs: Annotated[bool | None, Flag(bool, "A file holds costs. Values come out negated.")] = None
    where: Annotated[
        Mapping[str, Any] | None,
        Flag(list[str], "Keep only these rows of a table, as idoutcome=1."),
    ] = None
    available: Annotated[Any, Flag(str, "nonzero: a row of zeros is an unavailable action.")] = None
    terminal: Annotated[Any, Flag(list[str], "The states that end the episode, by label.")] = None
    terminal_rewards: Annotated[
        Any, Flag(list[str], "Paid where an episode ends: 0,5,1 or by label, as sold=5.")
    ] = None
    constraint: Annotated[
        str | None, Flag(str, "A file's column or key with a constraint's costs.", "NAME")
    ] = None
    limit: Annotated[
        float | None, Flag(float, "On an episode's expected cost, under a constraint.")
    ] = None
    continuing: Annotated[
        bool | None, Flag(bool, "Average reward: no reset, and so no horizon.")
    ] = None

    @property
    def second_file(self) -> Path | None:
        return None if self.rewards is None else Path(self.rewards).expanduser()

    @property
    def ignored(self) -> list[str]:
        if isinstance(self.ignore, Mapping):
            raise ValueError(f"ignore must list keys or columns, not be {self.ignore!r}.")
        several = isinstance(self.ignore, Iterable) and not isinstance(self.ignore, str)
        return [str(x) for x in (self.ignore if several else [self.ignore]) if x is not None]  # type: ignore[union-attr]

    def replaces(self, role: str) -> bool:
        """Whether an option takes the place of a file's own part. "nonzero" only narrows a mask."""
        if role == "constraint" or (role == "available" and isinstance(self.available, str)):
            return False
        return getattr(self, role, None) is not None or bool(role == "horizon" and self.continuing)

    def refuse(self, what: str, *unused: str) -> None:
        """An option that does nothing for this kind of file is a misunderstanding."""
        for name in unused:
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise ValueError(f"The option {name} does not apply here: this is {what}.")


FLAGS: dict[str, Flag] = {
    name: annotation.__metadata__[0] for name, annotation in LoadOptions.__annotations__.items()
}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def spell_option(name: str, value: Any) -> str:
    """An option as Python and as the command line write it. None leaves its value open."""
    if value is None:
        return f"{name} ({flag_of(name)})"
    if value is True:
        return f"{name}=True ({flag_of(name)})"
    code, words = repr(value), value
    if isinstance(value, dict | list):
        entries = [f"{k}={x}" for k, x in value.items()] if isinstance(value, dict) else value
        code, words = json.dumps(value, ensure_ascii=False), ",".join(entries)
    return f"{name}={code} ({flag_of(name)} {shlex.quote(words)})"


@contextlib.contextmanager
def naming(what: object) -> Iterator[None]:
    """Say which file, or which part of one, an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None
