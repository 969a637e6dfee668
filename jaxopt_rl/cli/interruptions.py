"""Leaving on Ctrl-C, or on the SIGTERM that a scheduler sends before it preempts a job.

A sweep holds both back until it has saved. At any other moment there is nothing to lose, so the
process ends at once: an exception could be swallowed, and an orderly exit waits for XLA's threads.
"""

import contextlib
import os
import signal
import sys
import threading

_FAREWELL_SECONDS = 10
_message = ["Interrupted."]


def advise(message: str) -> None:
    _message[0] = message


def leave_on_signals() -> None:
    signal.signal(signal.SIGTERM, _leave)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as in a shell's background job
        signal.signal(signal.SIGINT, _leave)


def _leave(*_: object) -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    os.write(2, f"{_message[0]}\n".encode(errors="replace"))
    with contextlib.suppress(Exception):  # a signal may come in the middle of a print or an import
        sys.stdout.flush()
        if (hosts := sys.modules["jax"].distributed).is_initialized():
            # JAX aborts the other processes when one vanishes, and they may still be saving.
            farewell = threading.Thread(target=hosts.shutdown, daemon=True)
            farewell.start()
            farewell.join(_FAREWELL_SECONDS)
    os._exit(130)
