"""Our own .npz format, which keeps any MDP bit for bit. docs/your-mdp.md lists its arrays.

Cumulative tables are stored, because they were summed before rounding: rebuilding them from the
rounded probabilities would change some draws.
"""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_rl.files import archive_checks, labels
from jaxopt_rl.files.containers import Npz, scalar
from jaxopt_rl.mdp import parts
from jaxopt_rl.mdp.dynamics import Factored, Sparse, cumulate
from jaxopt_rl.mdp.model import MDP

MARKER, VERSION = "jaxopt_rl_format", 1

# Keys in the file, and the fields that they hold. The keys are a promise; the fields are not.
_SPARSE = {
    "successors": "successors",
    "probabilities": "probabilities",
    "probabilities_cdf": "edges",
    "successor_rewards": "payoffs",
}
_FACTORED = {"factor_features": "features", "factors": "factors", "factors_cdf": "edges"}
_TABLES = {
    "rewards": "rewards",
    "initial": "initial",
    "initial_cdf": "initial_edges",
    "available": "available",
    "reward_range": "reward_range",
    "reward_std": "reward_std",
    "features": "features",
    "observations": "observations",
}
_SETTINGS = {key: key for key in ("horizon", "reward_noise", "state_names", "action_names")}


def write(path: Path, mdp: MDP) -> None:
    stored = {MARKER: VERSION, **_take(mdp, _TABLES | _SETTINGS)}
    kernel: Any = mdp.dynamics
    if isinstance(kernel, Factored):
        stored |= _take(kernel, _FACTORED)
        if kernel.other is not None:
            stored["mixing"] = jnp.asarray(kernel.mixing, float)
        kernel = kernel.other
    if kernel is not None:
        stored |= _take(kernel, _SPARSE)
    arrays: dict[str, Any] = {key: np.asarray(value) for key, value in stored.items()}
    # An MDP edited with `replace` may be inconsistent; say so now, not when it is loaded.
    archive_checks.check(arrays)
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def _take(source: Any, fields: dict[str, str]) -> dict[str, Any]:
    values = {key: getattr(source, field) for key, field in fields.items()}
    return {key: value for key, value in values.items() if value is not None}


def read(file: Npz, horizon: int | None, initial: Any) -> MDP:
    _check_version(scalar(MARKER, file.read(MARKER)))
    keys = *_SPARSE, *_FACTORED, *_TABLES, *_SETTINGS, "mixing"
    arrays = {key: file.read(key) for key in keys if key in file.shapes}
    archive_checks.check(arrays)
    if horizon is not None:
        arrays["horizon"] = archive_checks.new_horizon(arrays, horizon)
    states, actions = (
        parts.labels(key, arrays.get(key), count)
        for key, count in zip(
            ("state_names", "action_names"), arrays["rewards"].shape[-2:], strict=True
        )
    )
    if initial is not None:
        start = labels.start(initial, states or [str(i) for i in range(len(arrays["initial"]))])
        arrays |= {"initial": start, "initial_cdf": cumulate(start)}
    return MDP(
        dynamics=_kernel(arrays),
        **_give(arrays, _TABLES),
        horizon=int(arrays["horizon"]),
        reward_noise=str(arrays["reward_noise"]) if "reward_noise" in arrays else None,
        state_names=states,
        action_names=actions,
    )


def _check_version(version: Any) -> None:
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"The file has format version {version}, and this jaxopt_rl reads up to version "
            f"{VERSION}. Upgrade it: pip install --upgrade jaxopt_rl"
        )
    if version != VERSION:
        raise ValueError(f"{MARKER} is {version!r}, which is not a format version.")


def _give(arrays: dict[str, Any], fields: dict[str, str]) -> dict[str, Any]:
    types = {"successors": jnp.int32, "available": bool}
    return {
        field: jnp.asarray(arrays[key], types.get(key, float)) if key in arrays else None
        for key, field in fields.items()
    }


def _kernel(arrays: dict[str, Any]) -> Sparse | Factored:
    if "factors" not in arrays:
        return Sparse(**_give(arrays, _SPARSE))
    linear = Factored(**_give(arrays, _FACTORED))
    if "probabilities" not in arrays:
        return linear
    other = Sparse(**_give(arrays, _SPARSE))
    return linear.replace(other=other, mixing=jnp.asarray(arrays["mixing"], float))
