"""What every reader gives, and the steps from there to an MDP."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files import labels, roles
from jaxopt_rl.files.options import LoadOptions, spell_option
from jaxopt_rl.mdp.build import conventions, ends
from jaxopt_rl.mdp.build.outcomes import Outcomes
from jaxopt_rl.mdp.limits import check_horizon
from jaxopt_rl.mdp.model import MDP, from_outcomes

_LINES_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model as its file has it: outcomes, a label for each index, and what else it stored."""

    outcomes: Outcomes
    horizon: int
    states: Sequence[str]
    actions: Sequence[str]
    stages: Sequence[str] | None = None
    first_state: str | None = None  # the start if nothing gives one; by default that of index 0
    initial: np.ndarray | None = None
    terminal: np.ndarray | None = None
    available: np.ndarray | None = None
    terminal_rewards: np.ndarray | None = None
    constraint_costs: np.ndarray | None = None  # [S, A] or [H, S, A]
    done: np.ndarray | None = None  # for each outcome, whether it ends the episode
    seen: Sequence[str] = ()  # every key and title
    leftovers: Sequence[str] = ()  # those that have no role, but may belong to the model

    # For rewards in a second file:
    joined: bool = False  # whether the reader has already read the second file
    names: dict[str, str] = dataclasses.field(default_factory=dict)  # the user's names, by role
    key_columns: Sequence[str] = ()  # of a table, in the order that rewards with no header have

    check: Callable[[Outcomes, np.ndarray], None] | None = None  # gets the terminal states too
    check_layout: Callable[[np.ndarray, bool], None] | None = None  # for `from_outcomes`

    def with_file(self, seen: Sequence[str], leftovers: Sequence[str], **parts: Any) -> Self:
        """With the names and the optional parts of one more file."""
        for role, part in parts.items():
            if not (getattr(self, role) is None or np.array_equal(getattr(self, role), part)):
                raise ValueError(
                    f"The two files differ in the {role}: pass {spell_option(role, None)}."
                )
        seen, leftovers = [*self.seen, *filter(None, seen)], [*self.leftovers, *leftovers]
        return dataclasses.replace(self, seen=seen, leftovers=leftovers, **parts)


def choose_horizon(options: LoadOptions, stages: int | None = None) -> int:
    """The horizon of a file that stores none: the user's, or else its number of stages."""
    if options.horizon is not None:
        return check_horizon(options.horizon)
    if stages is None and not options.continuing:
        raise ValueError("The file does not give a horizon, so it needs one (--horizon).")
    return stages or 1


def from_listed(
    outcomes: Outcomes, horizon: Any, lines: np.ndarray | None = None, **fields: Any
) -> ModelSource:
    """A source whose rows without outcomes are unavailable. `lines` locates outcomes in a file."""
    source = ModelSource(outcomes, check_horizon(horizon, *outcomes.shape[-2:]), **fields)

    def describe(*index: int) -> str:
        place = f"state {source.states[index[-2]]!r}, action {source.actions[index[-1]]!r}"
        if source.stages:
            place = f"stage {source.stages[index[0]]}, {place}"
        in_row = np.all([axis == i for axis, i in zip(outcomes.rows, index, strict=True)], axis=0)
        if lines is None or not in_row.any():
            return place
        shown = [str(line) for line in lines[in_row][:_LINES_SHOWN]]
        if in_row.sum() > _LINES_SHOWN:
            shown.append("...")
        return f"{place} ({'lines' if len(shown) > 1 else 'line'} {', '.join(shown)})"

    listed = outcomes.rows_of(np.ones(len(outcomes.next_states), bool))
    return dataclasses.replace(source, outcomes=outcomes.replace(listed=listed, describe=describe))


def to_mdp(source: ModelSource, options: LoadOptions) -> MDP:
    """The MDP, in which the user's options replace what the file stored."""
    starts = options.initial, source.initial, source.first_state, source.states[0]
    initial = labels.start(next(x for x in starts if x is not None), source.states)
    named = source.terminal if options.terminal is None else options.terminal
    terminal, final = labels.terminal(named, source.states), source.terminal_rewards
    if options.terminal_rewards is not None:
        final = labels.by_state(options.terminal_rewards, source.states)
    outcomes = source.outcomes.replace(spell=spell_option)
    if source.check is not None:
        source.check(outcomes, terminal)
    if source.done is not None:
        if source.stages:
            ends.check_stages(outcomes, source.done, terminal, initial > 0)
        outcomes, terminal = ends.after_done(
            outcomes, source.done, terminal, final, source.constraint_costs
        )
    nonzero = conventions.is_nonzero(options.available)
    mdp = from_outcomes(
        outcomes,
        horizon=source.horizon,
        initial=initial,
        available=options.available if options.replaces("available") else source.available,
        nonzero=nonzero,
        costs=bool(options.costs),
        terminal=terminal,
        terminal_rewards=final,
        check_layout=source.check_layout,
        state_names=labels.names(source.states),
        action_names=labels.names(source.actions),
    )
    check_names(source.seen, source.names, source.leftovers, options)
    if (costs := source.constraint_costs) is not None and mdp.action_names:
        costs = costs[..., np.isin(source.actions, mdp.action_names)]
    return with_setting(mdp, costs, options)


def check_names(
    seen: Sequence[str], names: dict[str, str], leftovers: Sequence[str], options: LoadOptions
) -> None:
    """Refuse a name that no file holds, and anything left over that may belong to the model."""
    fields = [*seen, *(name.rpartition(".")[2] for name in seen)]
    uses = {name: f"the {role}" for role, name in names.items()}
    for name, use in (uses | dict.fromkeys(options.ignored, "ignore")).items():
        if not roles.titled(fields, name):
            raise ValueError(f"There is no {name!r} for {use}. {checks.nearest(name, seen)}")
    if leftovers := list(dict.fromkeys(leftovers)):
        raise ValueError(
            f"No role was found for {', '.join(leftovers)}, which may belong to the model. To give "
            f"one a role, pass {spell_option('names', {'ROLE': 'NAME'})}. To skip them, pass "
            f"{spell_option('ignore', options.ignored + leftovers)}. No discount is ever applied."
        )


def with_setting(mdp: MDP, costs: np.ndarray | None, options: LoadOptions) -> MDP:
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
