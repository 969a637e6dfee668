"""Which release of this library computed which cells."""

import json
from collections import defaultdict

import numpy as np
import xarray as xr

from .selections import labels_of
from .settings import tuning_of


def releases(data: xr.Dataset) -> dict[str, str]:
    """The cells of `data` under each release, and environment, if there are several releases."""
    manifest = json.loads(data.attrs.get("settings", "{}"))
    envs, members = labels_of(data, "env"), tuning_of(data).members
    agents = {x for label in labels_of(data, "agent") for x in members.get(label, [label])}
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for cell in manifest.get("cells", ()):
        if cell["env"] in envs and cell["agent"] in agents:
            shares = _shares(cell.get("computed_with", []), data.seed.values)
            for release, seeds in shares.items():
                share = f" (seeds {_spans(seeds)})" if len(shares) > 1 else ""
                found[release][cell["env"]].append(cell["agent"] + share)
    if len(found) < 2:
        return {}
    return {
        f"{release} in {env}": "; ".join(names)
        for release, cells in sorted(found.items())
        for env, names in cells.items()
    }


def _shares(sources: list[dict], seeds: np.ndarray) -> dict[str, np.ndarray]:
    """Those of `seeds` that each release worked on. A resumed run may be under two."""
    masks: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(seeds), bool))
    for source in sources:
        release = source["versions"].partition(",")[0]
        for first, stop in source["seeds"]:
            masks[release] |= (first <= seeds) & (seeds < stop)
    return {release: np.unique(seeds[mask]) for release, mask in masks.items() if mask.any()}


def _spans(seeds: np.ndarray) -> str:
    spans = np.split(seeds, np.flatnonzero(np.diff(seeds) > 1) + 1)
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
