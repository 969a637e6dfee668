"""Where digests cannot tell an edit from an upgrade, stored runs are played again.

They must come back, unless a release since has revised something that they use. Then only their
distribution must, which takes many seeds to refute.
"""

import re
import warnings

import numpy as np

import jaxopt_rl
from jaxopt_rl.core.releases import is_after
from jaxopt_rl.storage.checkpoints import Runs
from jaxopt_rl.storage.manifests import Entry
from jaxopt_rl.storage.results import copy_into
from jaxopt_rl.sweeps.cells import Cell
from jaxopt_rl.sweeps.execution import Task, execute
from jaxopt_rl.sweeps.fingerprints import edited
from jaxopt_rl.sweeps.placement import Layout
from jaxopt_rl.sweeps.signals import Signals

_SAMPLE = 64  # runs that are played again for their distribution
_LEVEL = 1e-5  # the chance that an unedited variable is refused
_MOST = 0.9  # of the runs. Other rounding may flip a tie in the rest
Arrays = dict[str, np.ndarray]


def confirm(layout: Layout, stored: dict[Cell, list[Runs]], signals: Signals) -> None:
    """Note a change in each cell whose runs do not come back."""
    unconfirmed = []
    for cell, pieces in stored.items():
        if not (cell.needs_replay and cell.kept and pieces):
            continue
        runs = max(pieces, key=lambda x: (x.done, bool(x.layout)))
        if not fits(cell, runs):
            cell.changes.append(edited(cell.labels[1]))
            continue
        oldest = _oldest_release(cell.kept)
        revised = any(is_after(x, oldest) for x in cell.program(runs.seeds[0]).outline.revised)
        old, new = _replayed(layout, cell, runs, revised, signals)
        exact = cell.kept.tile_size is None and oldest == jaxopt_rl.__version__
        same = {name: _came_back(new[name], old[name][: len(new[name])], exact) for name in new}
        differing = [
            name for name in same if not (same[name].all() if exact else same[name].mean() > _MOST)
        ]
        if differing and revised:
            differing = [name for name in differing if _refuted(name, new, old, same)]
            unconfirmed += [] if differing else [cell]
        cell.changes += [
            f"{edited(cell.labels[1])}: played again, it gave another {x}" for x in differing[:1]
        ]
    if unconfirmed and (layout.request.refresh or not any(x.changes for x in layout.cells)):
        warnings.warn(
            f"The stored runs of {', '.join(map(str, unconfirmed))} are from a release with other "
            "draws or rounding, so an edit of your agent or measure since then might not show. "
            "They are kept, and the sweep goes on.",
            stacklevel=2,
        )


def fits(cell: Cell, runs: Runs) -> bool:
    """Whether stored runs have the variables, and any state, that the code gives now."""
    program = cell.program(runs.seeds[0])
    outline, shapes = program.outline, [(x.shape, x.dtype) for x in program.process.state]
    curves = {name: x.ndim - 2 for name, x in runs.curves.items()}
    finals = {name: x.ndim - 1 for name, x in runs.finals.items()}
    return (
        curves == {name: len(shape) for name, shape in outline.variables.items()}
        and (
            finals == {name: len(x) for name, x in outline.finals.items()}
            or bool(runs.layout and not finals)
        )
        and runs.layout in ([], [x for x, old in zip(shapes, held(cell, runs), strict=True) if old])
    )


def held(cell: Cell, runs: Runs) -> list[bool]:
    """Which of the state's arrays the release of a checkpoint had."""
    return [not is_after(x, runs.release) for x in cell.program(runs.seeds[0]).outline.added]


def _oldest_release(entry: Entry) -> str:
    oldest = entry.fingerprint.release
    for release in re.findall(
        r"jaxopt_rl ([\d.]+)", " ".join(x.versions for x in entry.computed_with)
    ):
        oldest = release if is_after(oldest, release) else oldest
    return oldest


def _replayed(
    layout: Layout, cell: Cell, runs: Runs, many: bool, signals: Signals
) -> tuple[Arrays, Arrays]:
    """The stored arrays, and the first runs' arrays when they are played again."""
    assert cell.kept
    engine, rows = layout.engine(cell), cell.models.kinds(runs.seeds)[0]
    if all(x.device == "cpu" for x in cell.kept.computed_with):
        engine = engine.on_cpu()  # XLA rounds otherwise elsewhere
    seeds = runs.seeds[rows[: max(engine.width, _SAMPLE) if many else engine.width]]
    old = {name: x[rows] for name, x in (runs.curves | runs.finals).items()}
    new = {name: np.full_like(x[: len(seeds)], np.nan) for name, x in old.items()}
    states: dict[int, list[np.ndarray]] = {}
    episodes = np.union1d(runs.episodes, [runs.done]).astype(np.int32)
    for piece in execute([Task(cell, seeds)], lambda _: engine, episodes, signals, np.inf):
        first = int(np.flatnonzero(seeds == piece.task.seeds[0])[0])
        own = slice(first, first + len(piece.task.seeds))
        for name, values in piece.records.items():
            copy_into(new[name][:, piece.columns], own, values)
        for name in piece.finals.keys() & new.keys():
            copy_into(new[name], own, piece.finals[name])
        states[first] = piece.state or []
    if runs.layout:
        again = (np.concatenate(x) for x in zip(*(states[k] for k in sorted(states)), strict=True))
        kept = (x for x, had in zip(again, held(cell, runs), strict=True) if had)
        for number, (before, now) in enumerate(zip(runs.state(), kept, strict=True)):
            old[f"state ({number})"], new[f"state ({number})"] = before[rows], now
    return old, new


def _came_back(new: np.ndarray, old: np.ndarray, exact: bool) -> np.ndarray:
    """For each run."""
    new, old = (x.reshape(len(x), -1).astype(float) for x in (new, old))
    relative, floor = (
        (0, 0) if exact else (1e-3, 1e-4 * max(abs(old[np.isfinite(old)]).max(initial=0), 1))
    )
    return np.all(np.isclose(new, old, relative, floor, equal_nan=True), axis=1)


def _refuted(name: str, new: Arrays, old: Arrays, same: Arrays) -> bool:
    """Whether a variable differs by more than other draws can explain."""
    import scipy.stats

    if name.startswith("state (") or not old[name].size:
        return False
    if (
        same["regret"].mean() > _MOST
        and len(np.unique(new["regret"][:, -1])) > len(new["regret"]) / 2
    ):
        return bool(same[name].mean() < 0.5)  # the runs took the same paths
    ours, theirs = (
        np.nan_to_num(x[name].reshape(len(x[name]), -1).astype(float)).mean(-1) for x in (new, old)
    )
    apart = not np.isclose(ours.mean(), theirs.mean(), 1e-3, 1e-4)
    return apart and scipy.stats.mannwhitneyu(ours, theirs).pvalue < _LEVEL
