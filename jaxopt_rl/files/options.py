"""What a user says about a model file, and what every kind of file is read into."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxopt_rl.core import checks
from jaxopt_rl.files import labels
from jaxopt_rl.mdp.model import MDP, from_outcomes
from jaxopt_rl.mdp.outcomes import Outcomes


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `load_mdp`."""

    horizon: int | None = None
    initial: Any = None
    layout: str | None = None
    reward_layout: str | None = None
    names: Mapping[str, str] | Sequence[str] | None = None
    rewards: Path | None = None
    costs: bool | None = None
    where: Mapping[str, Any] | None = None
    available: Any = None
    terminal_rewards: Any = None

    def refuse(self, what: str, *unused: str) -> None:
        """An option that does nothing for this kind of file is a misunderstanding."""
        for name in unused:
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise ValueError(f"The option {name} does not apply here: this is {what}.")

    def renamed(self, roles: Sequence[str]) -> dict[str, str]:
        """The file's own name for some of these roles. "reward" and "rewards" are one role."""
        if self.names is None:
            return {}
        if not isinstance(self.names, Mapping):
            raise ValueError(
                f"names must map some of {', '.join(roles)} to the file's own names. Only a table "
                "with no header takes a list."
            )
        if len(set(map(str, self.names.values()))) < len(self.names):
            raise ValueError(f"names gives one name two roles: {dict(self.names)}.")
        renamed = {}
        for key, name in self.names.items():
            twins = [x for x in roles if {x, key} == {"reward", "rewards"}]
            for role in [*twins, *([key] if key in roles else [])] or [key]:
                renamed[checks.choice("names", role, roles)] = str(name)
        return renamed


@contextlib.contextmanager
def naming(what: object) -> Iterator[None]:
    """Say which file, or which part of one, an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None


def build(
    outcomes: Outcomes, states: Sequence[str], actions: Sequence[str], options: Options, start: Any
) -> MDP:
    """The MDP of labelled outcomes. `start` counts unless `options` has another."""
    return from_outcomes(
        outcomes,
        horizon=options.horizon,  # type: ignore[arg-type]
        initial=labels.start(start if options.initial is None else options.initial, states),
        available=options.available,
        costs=bool(options.costs),
        terminal_rewards=labels.by_state(options.terminal_rewards, states),
        state_names=labels.names(states),
        action_names=labels.names(actions),
    )
