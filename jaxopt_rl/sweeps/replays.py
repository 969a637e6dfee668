"""Where digests cannot tell an edit from an upgrade, stored runs are played again.

A replay must reproduce the stored runs. If a later release has revised their draws or rounding,
it need only reproduce their distribution, and telling two distributions apart takes many seeds.
"""

import itertools
import re
import warnings

import numpy as np

import jaxopt_rl
from jaxopt_rl.core.releases import is_after
from jaxopt_rl.engines.signals import Signals
from jaxopt_rl.storage.manifests import Entry
from jaxopt_rl.storage.results import Runs, copy_into
from jaxopt_rl.sweeps.cells import Cell
from jaxopt_rl.sweeps.execution import Task, execute
from jaxopt_rl.sweeps.fingerprints import edited
from jaxopt_rl.sweeps.placement import Placement

_SAMPLE = 64  # runs that are played again for their distribution
_LEVEL = 1e-5  # the chance that an unedited variable is refused
_MOST = 0.9  # the share of runs that must match; other rounding may flip a tie in the rest
Arrays = dict[str, np.ndarray]


def confirm(placement: Placement, stored: dict[Cell, list[Runs]], signals: Signals) -> None:
    """Note a change in each cell whose stored runs a replay does not reproduce."""
    unconfirmed = []
    for cell, pieces in stored.items():
        if not (cell.needs_replay and cell.kept and pieces):
            continue
        runs = max(pieces, key=lambda x: (x.done, bool(x.state_types)))
        if not fits(cell, runs):
            cell.changes.append(edited(cell.labels[1]))
            continue
        oldest = _oldest_release(cell.kept)
        revised = any(is_after(x, oldest) for x in cell.program(runs.seeds[0]).outline.revised)
        old, new = _replayed(placement, cell, runs, revised, signals)
        exact = cell.kept.tile_size is None and oldest == jaxopt_rl.__version__
        same = {name: _reproduced(new[name], old[name][: len(new[name])], exact) for name in new}
        differing = [
            name for name, x in same.items() if x.mean() <= _MOST or (exact and not x.all())
        ]
        refuted = [name for name in differing if not revised or _refuted(name, new, old, same)]
        if refuted:
            change = f"{edited(cell.labels[1])}: played again, it gave another {refuted[0]}"
            cell.changes.append(change)
        elif differing:
            unconfirmed.append(cell)
    if unconfirmed and (placement.request.refresh or not any(x.changes for x in placement.cells)):
        warnings.warn(
            f"The stored runs of {', '.join(map(str, unconfirmed))} are from a release with other "
            "draws or rounding, so an edit of your agent or measure since then might not show. "
            "They are kept, and the sweep goes on.",
            stacklevel=2,
        )


def fits(cell: Cell, runs: Runs) -> bool:
    """Whether stored runs have the variables, and any state, that the code gives now."""
    program = cell.program(runs.seeds[0])
    outline, state = (
        program.outline,
        itertools.compress(program.process.state, stored_leaves(cell, runs)),
    )
    curves = {name: x.ndim - 2 for name, x in runs.curves.items()}
    finals = {name: x.ndim - 1 for name, x in runs.finals.items()}
    if curves != {name: len(shape) for name, shape in outline.variables.items()}:
        return False
    if runs.state_types and runs.state_types != [(x.shape, x.dtype) for x in state]:
        return False
    in_mid_run = bool(runs.state_types) and not finals
    return in_mid_run or finals == {name: len(shape) for name, shape in outline.finals.items()}


def stored_leaves(cell: Cell, runs: Runs) -> list[bool]:
    """Which of the state's arrays the release of a checkpoint had."""
    return [not is_after(x, runs.release) for x in cell.program(runs.seeds[0]).outline.added]


def _oldest_release(entry: Entry) -> str:
    oldest = entry.fingerprint.release
    versions = " ".join(x.versions for x in entry.computed_with)
    for release in re.findall(r"jaxopt_rl ([\d.]+)", versions):
        oldest = release if is_after(oldest, release) else oldest
    return oldest


def _replayed(
    placement: Placement, cell: Cell, runs: Runs, many: bool, signals: Signals
) -> tuple[Arrays, Arrays]:
    """The stored arrays, and the first runs' arrays when they are played again."""
    assert cell.kept
    engine, rows = placement.engine(cell), cell.models.kinds(runs.seeds)[0]
    if all(x.device == "cpu" for x in cell.kept.computed_with):
        engine = engine.on_cpu()  # XLA rounds differently on other devices
    seeds = runs.seeds[rows[: max(engine.width, _SAMPLE) if many else engine.width]]
    old = {name: x[rows] for name, x in (runs.curves | runs.finals).items()}
    new = {name: np.full_like(x[: len(seeds)], np.nan) for name, x in old.items()}
    states: dict[int, list[np.ndarray]] = {}
    episodes = np.union1d(runs.episodes, [runs.done]).astype(np.int32)
    for piece in execute([Task(cell, seeds)], lambda _: engine, episodes, signals, np.inf):
        first = int(np.flatnonzero(seeds == piece.task.seeds[0])[0])
        tile, recorded = slice(first, first + len(piece.task)), episodes > piece.since
        for name, values in piece.runs.curves.items():
            copy_into(new[name][:, recorded.argmax() :], tile, values)
        for name in piece.runs.finals.keys() & new.keys():
            copy_into(new[name], tile, piece.runs.finals[name])
        states[first] = piece.state or []
    if runs.state_types:
        again = (np.concatenate(x) for x in zip(*(states[k] for k in sorted(states)), strict=True))
        kept = itertools.compress(again, stored_leaves(cell, runs))
        for number, (before, now) in enumerate(zip(runs.state(), kept, strict=True)):
            old[f"state ({number})"], new[f"state ({number})"] = before[rows], now
    return old, new


def _reproduced(new: np.ndarray, old: np.ndarray, exact: bool) -> np.ndarray:
    """For each run, whether the replay matches what was stored."""
    new, old = (x.reshape(len(x), -1).astype(float) for x in (new, old))
    floor = 1e-4 * abs(old[np.isfinite(old)]).max(initial=1)
    relative, absolute = (0, 0) if exact else (1e-3, floor)
    return np.all(np.isclose(new, old, relative, absolute, equal_nan=True), axis=1)


def _refuted(name: str, new: Arrays, old: Arrays, same: Arrays) -> bool:
    """Whether a variable differs by more than other draws can explain."""
    import scipy.stats

    if name.startswith("state (") or not old[name].size:
        return False
    ends = new["regret"][:, -1]
    if same["regret"].mean() > _MOST and len(np.unique(ends)) > len(ends) / 2:
        return bool(same[name].mean() < 0.5)  # the runs took the same paths
    by_run = (x.reshape(len(x), -1).astype(float) for x in (new[name], old[name]))
    ours, theirs = (np.nan_to_num(x).mean(-1) for x in by_run)
    apart = not np.isclose(ours.mean(), theirs.mean(), 1e-3, 1e-4)
    return apart and scipy.stats.mannwhitneyu(ours, theirs).pvalue < _LEVEL
