"""What every reader gives, and the steps from there to an MDP."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxopt_rl.files import labels
from jaxopt_rl.files.options import LoadOptions, spell_option
from jaxopt_rl.mdp import validation
from jaxopt_rl.mdp.build import conventions
from jaxopt_rl.mdp.build.outcomes import END, Outcomes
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
    initial: Any = None  # a label or a distribution; by default the first state
    available: np.ndarray | None = None
    terminal_rewards: np.ndarray | None = None
    constraint_costs: np.ndarray | None = None  # [S, A] or [H, S, A]
    done: np.ndarray | None = None  # for each outcome, whether it ends the episode

    # For rewards in a second file:
    joined: bool = False  # whether the reader has already read the second file
    names: dict[str, str] = dataclasses.field(default_factory=dict)  # the user's names, by role
    key_columns: Sequence[str] = ()  # of a table, in the order that rewards with no header have

    check: Callable[[Outcomes], None] = lambda outcomes: None  # run once rewards are joined
    notice: Callable[[MDP], None] = lambda mdp: None  # warns, once the MDP is built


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
    source.check(source.outcomes)
    starts = options.initial, source.initial, source.states[0]
    initial = labels.start(next(x for x in starts if x is not None), source.states)
    final = source.terminal_rewards
    if options.terminal_rewards is not None:
        final = labels.by_state(options.terminal_rewards, source.states)
    outcomes = source.outcomes if source.done is None else _with_ends(source, initial, final)
    available = options.available if source.available is None else source.available
    if source.available is not None and conventions.is_nonzero(options.available):
        outcomes, available = _without_zeros(outcomes, available, source.horizon, options)
    mdp = from_outcomes(
        outcomes.replace(spell=spell_option),
        horizon=source.horizon,
        initial=initial,
        available=available,
        costs=bool(options.costs),
        terminal_rewards=final,
        state_names=labels.names(source.states),
        action_names=labels.names(source.actions),
    )
    mdp = with_setting(mdp, source.constraint_costs, options)
    source.notice(mdp)
    return mdp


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


def _without_zeros(
    outcomes: Outcomes, mask: np.ndarray, horizon: int, options: LoadOptions
) -> tuple[Outcomes, np.ndarray]:
    """available="nonzero" on top of the file's mask, which has no say in terminal states."""
    allowed = mask != 0
    if mask.shape[-2:] == outcomes.shape[-2:]:  # `validation.mask` refuses other shapes
        mask = np.where(outcomes.possible().any(axis=-1, keepdims=True), mask, 1)
    mask = validation.mask(mask, horizon, *outcomes.shape[-2:])
    listed = conventions.nonzero_rows(outcomes, horizon, bool(options.costs), allowed)
    return outcomes.replace(listed=listed), mask


def _with_ends(source: ModelSource, initial: np.ndarray, final: Any) -> Outcomes:
    """`done` leads to an added terminal state, unless it leads to a terminal one already."""
    outcomes, following = source.outcomes, source.outcomes.next_states
    states, possible = outcomes.rows[-2], outcomes.probabilities != 0
    if source.stages:
        _check_stages(source, np.flatnonzero(possible & ~np.asarray(source.done)), initial > 0)
    live = np.zeros(len(source.states), bool)
    live[states[possible & ((following != states) | (outcomes.rewards != 0))]] = True
    if np.shape(final) == live.shape:
        paying = np.asarray(final) != 0
        live |= paying
        if (unpaid := following[source.done & possible & paying[following]]).size:
            warnings.warn(
                f"The terminal reward of state {source.states[unpaid[0]]!r} is not paid where a "
                "row marked done leads to it, since nothing is paid after done. Add it to the "
                "reward of those rows, or do not mark them done.",
                stacklevel=2,
            )
    return outcomes.replace(next_states=np.where(source.done & live[following], END, following))


def _check_stages(source: ModelSource, onward: np.ndarray, reached: np.ndarray) -> None:
    """A state may skip a stage only if the `onward` outcomes cannot lead there then."""
    stages, states, _ = source.outcomes.rows
    listed = np.asarray(source.outcomes.listed).sum(axis=-1) > 0  # [H, S]: states with rows
    onward = onward[np.argsort(stages[onward])]
    groups = np.split(onward, np.searchsorted(stages[onward], np.arange(1, len(listed))))
    skipped = listed.any(axis=0) & ~listed
    for stage, gaps, group in zip(source.stages or (), skipped, groups, strict=True):
        if (reached & gaps).any():
            state = source.states[int(np.argmax(reached & gaps))]
            raise ValueError(
                f"State {state!r} can be reached at stage {stage}, but has rows only for other "
                "stages. Add its rows, or mark the rows that lead to it as done."
            )
        following = source.outcomes.next_states[group[reached[states[group]]]]
        reached = np.bincount(following, minlength=len(reached)) > 0
