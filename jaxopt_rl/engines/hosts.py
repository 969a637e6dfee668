"""Sharing values among the processes of `jax.distributed`.

They talk through the coordinator's key-value store, which needs no collectives: those take NCCL on
a GPU, and the kernel engine's install has none.
"""

import itertools
import pickle
from typing import Any, TypeVar

import jax
from jax._src.distributed import global_state

_PATIENCE = 30 * 60 * 1000  # milliseconds
_MESSAGE = 2**21  # bytes, under gRPC's limit
_rounds = itertools.count()
T = TypeVar("T")


def all_gather(value: T) -> list[T]:
    """The value of every process, on each."""
    client: Any = global_state.client
    content, folder = pickle.dumps(value), f"jaxopt_rl/{next(_rounds)}"
    for start in range(0, len(content) + 1, _MESSAGE):  # the last message is short
        message = b"." + content[start : start + _MESSAGE]
        client.key_value_set_bytes(f"{folder}/{jax.process_index()}/{start}", message)

    def read(process: int) -> Any:
        received = bytearray()
        for start in itertools.count(0, _MESSAGE):
            key = f"{folder}/{process}/{start}"
            received += client.blocking_key_value_get_bytes(key, _PATIENCE)[1:]
            if len(received) < start + _MESSAGE:
                return pickle.loads(received)

    everyone = [read(process) for process in range(jax.process_count())]
    client.wait_at_barrier(folder, _PATIENCE)
    client.key_value_delete(f"{folder}/{jax.process_index()}/")
    return everyone
