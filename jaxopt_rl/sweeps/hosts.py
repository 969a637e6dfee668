"""Sweeps under `jax.distributed`.

Processes talk through the coordinator's key-value store, which needs no collectives: those take
NCCL on a GPU, and the kernel engine's install has none.
"""

import itertools
import pickle
from collections.abc import Callable
from typing import Any

import jax
from jax._src.distributed import global_state

from jaxopt_rl.storage import joining
from jaxopt_rl.storage.manifests import Manifest
from jaxopt_rl.storage.results import Results

_PATIENCE = 30 * 60 * 1000  # milliseconds
_MESSAGE = 2**21  # bytes, under gRPC's limit
_rounds = itertools.count()


def check_agreement(describe: Callable[[], Manifest]) -> None:
    if jax.process_count() > 1:
        first, *others = _from_everyone(describe())
        for key in filter(None, (joining.disagreement(first, x) for x in others)):
            raise ValueError(f"The processes were given different sweeps: they differ in {key}.")


def gathered(own: Results) -> Results:
    """Every process's share, on each."""
    return joining.join(_from_everyone(own))


def _from_everyone(own: Any) -> list[Any]:
    client: Any = global_state.client
    content, folder = pickle.dumps(own), f"jaxopt_rl/{next(_rounds)}"
    for start in range(0, len(content) + 1, _MESSAGE):  # the last message is short
        client.key_value_set_bytes(
            f"{folder}/{jax.process_index()}/{start}", b"." + content[start : start + _MESSAGE]
        )

    def read(process: int) -> Any:
        received = bytearray()
        for start in itertools.count(0, _MESSAGE):
            received += client.blocking_key_value_get_bytes(
                f"{folder}/{process}/{start}", _PATIENCE
            )[1:]
            if len(received) < start + _MESSAGE:
                return pickle.loads(received)

    everyone = [read(process) for process in range(jax.process_count())]
    client.wait_at_barrier(folder, _PATIENCE)
    client.key_value_delete(f"{folder}/{jax.process_index()}/")
    return everyone
