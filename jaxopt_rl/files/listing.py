"""An MDP from labelled outcomes that may end the episode, as tables and Gymnasium list them."""

import dataclasses
from typing import Self

import numpy as np

from jaxopt_rl.core import checks
from jaxopt_rl.files import labels
from jaxopt_rl.mdp.limits import MAX_HORIZON, check_size
from jaxopt_rl.mdp.model import MDP, from_outcomes
from jaxopt_rl.mdp.outcomes import Outcomes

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

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in (self.stages, self.states, self.actions) if axis)

    def to_mdp(self, horizon: int, start: np.ndarray) -> MDP:
        """Unlisted actions are unavailable, and a state with none stays put and pays 0."""
        horizon = checks.integer("horizon", horizon, 1, MAX_HORIZON)
        check_size("Planning in this MDP", horizon, *self.shape[-2:])
        return self._with_ending()._compile(horizon, start)

    def _with_ending(self) -> Self:
        """Send `done` outcomes to a new terminal state, unless they lead to one already."""
        states, possible = self.rows[-2], self.probabilities != 0
        live = np.zeros(len(self.states), bool)
        live[states[possible & ((self.next_states != states) | (self.rewards != 0))]] = True
        cut = possible & self.done & live[self.next_states]
        if not cut.any():
            return self
        name = "end"
        while name in self.states:
            name += "_"
        next_states = np.where(cut, len(self.states), self.next_states)
        return dataclasses.replace(self, states=[*self.states, name], next_states=next_states)

    def _compile(self, horizon: int, start: np.ndarray) -> MDP:
        start = np.pad(start, (0, len(self.states) - len(start)))
        listed = np.zeros(self.shape, bool)
        listed[self.rows] = True
        if self.stages:
            self._check_stages(np.asarray(listed.any(axis=-1)), start > 0)
        resting = np.broadcast_to(~listed.any(axis=-1, keepdims=True), self.shape)
        loops = np.nonzero(resting)
        outcomes = Outcomes(
            self.shape,
            tuple(np.concatenate(pair) for pair in zip(self.rows, loops, strict=True)),
            np.concatenate([self.next_states, loops[-2]]),
            np.concatenate([self.probabilities, np.ones(len(loops[0]))]),
            np.concatenate([self.rewards, np.zeros(len(loops[0]))]),
            self._describe,
        )
        return from_outcomes(
            outcomes,
            horizon=horizon,
            initial=start,
            available=listed | resting,
            state_names=labels.names(self.states),
            action_names=labels.names(self.actions),
        )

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
