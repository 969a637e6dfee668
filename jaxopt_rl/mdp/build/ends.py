"""Outcomes that are marked done, as in a table or in Gymnasium: where they lead."""

from typing import Any

import numpy as np

from jaxopt_rl.mdp.build.outcomes import END, Outcomes


def after_done(
    outcomes: Outcomes, done: np.ndarray, terminal: np.ndarray, final: Any, costs: Any
) -> tuple[Outcomes, np.ndarray]:
    """The outcomes and the terminal states, given the terminal rewards and a constraint's costs.

    The state that a `done` outcome leads to becomes terminal if it never moves, pays or costs.
    Otherwise the outcome leads to `END`.
    """
    states, following = outcomes.rows[-2], outcomes.next_states
    possible = (outcomes.probabilities != 0) & ~terminal[states]
    live = np.zeros(len(terminal), bool)
    live[states[possible & ((following != states) | (outcomes.rewards != 0))]] = True
    if costs is not None:
        live |= costs.reshape(-1, *costs.shape[-2:]).any(axis=(0, 2)) & ~terminal
    arriving = done & possible & (following != END)
    if (
        np.shape(final) == live.shape
        and (unpaid := arriving & (np.asarray(final) != 0)[following]).any()
    ):
        place = outcomes.name(*(axis[unpaid][0] for axis in outcomes.rows))
        raise ValueError(
            f"An outcome of {place} is marked done, after which nothing is paid, but its next "
            "state has a terminal reward. To pay that, unmark the outcome and name the state in "
            f"{outcomes.spell('terminal', None)}; otherwise make the terminal reward 0."
        )
    terminal = terminal | (np.isin(np.arange(len(live)), following[arriving]) & ~live)
    return outcomes.replace(next_states=np.where(done & live[following], END, following)), terminal


def check_stages(
    outcomes: Outcomes, done: np.ndarray, terminal: np.ndarray, reached: np.ndarray
) -> None:
    """A state may lack rows at a stage only if no episode, from `reached`, can be there then."""
    stages, states, _ = outcomes.rows
    listed = np.asarray(outcomes.listed).sum(axis=-1) > 0  # [H, S]: states with rows
    onward = np.flatnonzero((outcomes.probabilities != 0) & ~done & ~terminal[states])
    onward = onward[np.argsort(stages[onward])]
    groups = np.split(onward, np.searchsorted(stages[onward], np.arange(1, len(listed))))
    skipped = listed.any(axis=0) & ~listed & ~terminal
    for stage, (gaps, group) in enumerate(zip(skipped, groups, strict=True)):
        if (reached & gaps).any():
            place = outcomes.name(stage, np.argmax(reached & gaps), 0).rpartition(", action")[0]
            raise ValueError(
                f"An episode can reach {place}, but that state has rows only for other stages. "
                "Add its rows, or mark the rows that lead to it as done."
            )
        following = outcomes.next_states[group[reached[states[group]]]]
        reached = np.bincount(following, minlength=len(reached)) > 0
