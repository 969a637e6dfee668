"""What a user says about a model file, and what every kind of file is read into."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files import labels
from jaxopt_rl.mdp.model import MDP, from_outcomes
from jaxopt_rl.mdp.outcomes import Outcomes, spell_option

NO_HORIZON = "A continuing MDP has no horizon: leave out horizon (--horizon)."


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
    constraint: str | None = None
    limit: float | None = None
    continuing: bool | None = None

    def refuse(self, what: str, *unused: str) -> None:
        """An option that does nothing for this kind of file is a misunderstanding."""
        for name in unused:
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise ValueError(f"The option {name} does not apply here: this is {what}.")

    def renamed(self, roles: Sequence[str]) -> dict[str, str]:
        """The file's own name for some of these roles. "reward" and "rewards" are one role."""
        renamed = {} if self.constraint is None else {"constraint": self.constraint}
        if self.names is None:
            return renamed
        if not isinstance(self.names, Mapping):
            raise ValueError(
                f"names must map some of {', '.join(roles)} to the file's own names. Only a table "
                "with no header takes a list."
            )
        if len(set(map(str, self.names.values()))) < len(self.names):
            raise ValueError(f"names gives one name two roles: {dict(self.names)}.")
        if self.constraint in map(str, self.names.values()):
            raise ValueError(f"names gives {self.constraint!r} a role, but it is the constraint.")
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


def with_setting(mdp: MDP, costs: np.ndarray | None, options: Options) -> MDP:
    """The MDP under the constraint with these costs, or continuing. An added state costs 0."""
    if costs is None and options.limit is not None:
        raise ValueError(
            "A limit needs the column or key that holds the constraint's costs: pass "
            f"{spell_option('constraint', 'NAME')}."
        )
    if costs is not None:
        added = [(0, 0)] * (costs.ndim - 2) + [(0, mdp.num_states - costs.shape[-2]), (0, 0)]
        mdp = mdp.with_constraint(np.pad(costs, added), options.limit)  # type: ignore[arg-type]
    return mdp.continuing() if options.continuing else mdp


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
