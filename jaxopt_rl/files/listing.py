"""An MDP from labelled outcomes that may end the episode, as tables and Gymnasium list them."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files import labels
from jaxopt_rl.files.options import Options, build
from jaxopt_rl.mdp.limits import MAX_HORIZON, check_size
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.outcomes import END, Outcomes

_LINES_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class Listing:
    """Labels for each axis, then parallel arrays with one entry for each outcome."""

    states: list[str]
    actions: list[str]
    stages: list[str] | None
    rows: tuple[np.ndarray, ...]  # indices of (state, action) or (stage, state, action)
    next_states: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray
    done: np.ndarray
    lines: np.ndarray | None = None  # in the file, if there is one
    advice: str = ""  # for a row that is no distribution

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in (self.stages, self.states, self.actions) if axis)

    def outcomes(self, horizon: Any) -> Outcomes:
        """Unlisted actions are unavailable, and a state with none stays put and pays 0."""
        horizon = checks.integer("horizon", horizon, 1, MAX_HORIZON)
        check_size("Planning in this MDP", horizon, *self.shape[-2:])
        listed = np.zeros(self.shape, bool)
        listed[self.rows] = True
        return Outcomes(
            *(self.shape, self.rows, self.next_states, self.probabilities, self.rewards),
            listed=listed,
            describe=self._describe,
            advise=lambda: self.advice,
        )

    def to_mdp(self, options: Options, start: Any) -> MDP:
        """The MDP. `done` leads to an added terminal state, unless it leads to one already."""
        outcomes = self.outcomes(options.horizon)
        if self.stages:
            initial = labels.start(
                start if options.initial is None else options.initial, self.states
            )
            self._check_stages(np.asarray(np.asarray(outcomes.listed).any(axis=-1)), initial > 0)
        states, possible = self.rows[-2], self.probabilities != 0
        live = np.zeros(len(self.states), bool)
        live[states[possible & ((self.next_states != states) | (self.rewards != 0))]] = True
        final = labels.by_state(options.terminal_rewards, self.states)
        if np.shape(final) == live.shape:
            paying = np.asarray(final) != 0
            live |= paying
            if (unpaid := self.next_states[self.done & possible & paying[self.next_states]]).size:
                warnings.warn(
                    f"The terminal reward of state {self.states[unpaid[0]]!r} is not paid where a "
                    "row marked done leads to it, since nothing is paid after done. Add it to the "
                    "reward of those rows, or do not mark them done.",
                    stacklevel=2,
                )
        next_states = np.where(self.done & live[self.next_states], END, self.next_states)
        outcomes = dataclasses.replace(outcomes, next_states=next_states)
        return build(outcomes, self.states, self.actions, options, start)

    def _check_stages(self, listed: np.ndarray, reached: np.ndarray) -> None:
        """A state may skip a stage only if no episode can be there then."""
        assert self.stages is not None
        stages, states, _ = self.rows
        onward = np.flatnonzero((self.probabilities != 0) & ~self.done)
        onward = onward[np.argsort(stages[onward])]
        groups = np.split(onward, np.searchsorted(stages[onward], np.arange(1, len(listed))))
        for stage, gaps, group in zip(self.stages, listed.any(0) & ~listed, groups, strict=True):
            if (reached & gaps).any():
                raise ValueError(
                    f"State {self.states[np.argmax(reached & gaps)]!r} can be reached at stage "
                    f"{stage}, but has rows only for other stages. Add its rows, or mark the rows "
                    "that lead to it as done."
                )
            following = self.next_states[group[reached[states[group]]]]
            reached = np.bincount(following, minlength=len(reached)) > 0

    def _describe(self, *index: int) -> str:
        place = f"state {self.states[index[-2]]!r}, action {self.actions[index[-1]]!r}"
        if self.stages:
            place = f"stage {self.stages[index[0]]}, {place}"
        if self.lines is None:
            return place
        own = np.all([axis == i for axis, i in zip(self.rows, index, strict=True)], axis=0)
        lines = self.lines[own]
        shown = ", ".join(map(str, lines[:_LINES_SHOWN])) + ", ..." * (len(lines) > _LINES_SHOWN)
        return f"{place} (line{'s' * (len(lines) > 1)} {shown})" if len(lines) else place
