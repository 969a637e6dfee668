"""Several sets of results as one: a folder's old and new runs, its shards, or whole folders."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jaxopt_rl.storage.manifests import Manifest, largest, recorded
from jaxopt_rl.storage.results import Results, Runs


def assembled(manifest: Manifest, seeds: np.ndarray, stored: Sequence[Runs]) -> Results:
    """Each run from the copy that has played longest, and among those from the first."""
    stored = [runs.only(np.isin(runs.seeds, seeds)) for runs in stored]
    asked = max(cell.num_episodes for cell in manifest.cells)
    last = max((runs.done for runs in stored if len(runs.seeds)), default=asked)
    whole = Results.empty(manifest, seeds, recorded(manifest.records, last))
    for runs in stored:
        if runs.done == last and last not in runs.episodes:
            # These runs lack the last record. As complete runs, their NaN would mean broken.
            runs.done = int(runs.episodes.max(initial=0))
    # Equally long copies are all written, since one may have a measure that the others lack.
    for runs in sorted(reversed(stored), key=lambda x: -x.done):
        whole.put(runs.only(whole.played_by(runs.labels, runs.seeds) <= runs.done))
    return whole


def join(parts: Sequence[Results], manifest: Manifest, seeds: np.ndarray | None = None) -> Results:
    """The manifest's cells, from the parts that list them. By default, with all seeds, sorted."""
    if seeds is None:
        seeds = np.unique(np.concatenate([part.seeds for part in parts]))
    listed = [(x, y) for x in parts for y in x.manifest.cells if y.labels in manifest.entries]
    whole = assembled(manifest, seeds, [runs for part, cell in listed for runs in part.runs(cell)])
    for part in parts:
        whole.take_values(part)
    return whole


def joined_manifest(parts: Sequence[Manifest]) -> Manifest:
    whole, cells = functools.reduce(Manifest.updated, parts), []
    for labels in whole.entries:
        same = [part.entries[labels] for part in parts if labels in part.entries]
        curves, finals = largest(x.curves for x in same), largest(x.finals for x in same)
        cells.append(cell := dataclasses.replace(same[0], curves=curves, finals=finals))
        for other in same[1:]:
            cell.note(other.computed_with, other.fault)
    precision = max(part.precision for part in parts)
    return dataclasses.replace(whole, shard=(0, 1), precision=precision, cells=cells)
