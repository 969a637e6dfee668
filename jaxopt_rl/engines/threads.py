"""Threads that see JAX as their parent does."""

import atexit
import contextlib
import threading
from collections.abc import Callable
from typing import Any

import jax

_EXIT_SECONDS = 60


def start(function: Callable[..., None], *arguments: Any, awaited: bool = False) -> None:
    """Run it in a daemon, so that a user's endless loop cannot keep Python from exiting.

    Python gives an `awaited` thread time to end. That is for a compilation which may outlast its
    sweep, since neither LLVM nor the driver may be in use while the process exits.
    """
    # These settings of JAX are thread-local.
    settings = [
        (x, x.value) for x in (jax.enable_x64, jax.threefry_partitionable, jax.default_prng_impl)
    ]

    def configured() -> None:
        with contextlib.ExitStack() as stack:
            if awaited:
                stack.callback(atexit.unregister, thread.join)
            for setting, value in settings:
                stack.enter_context(setting(value))
            function(*arguments)

    thread = threading.Thread(target=configured, daemon=True)
    if awaited:
        atexit.register(thread.join, _EXIT_SECONDS)
    thread.start()
