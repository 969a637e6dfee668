"""Holding Ctrl-C and SIGTERM back until the work is saved.

Python raises them wherever the main thread happens to be: in the middle of a save, or inside a
callback of JAX's, which swallows them.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Stopped(BaseException):
    """Unwinds the sweep, up to where the signal is passed on."""


class Signals:
    count = 0  # so far
    first = 0

    def receive(self, number: int, _: object) -> None:
        self.count, self.first = self.count + 1, self.first or number

    def check(self) -> None:
        if self.count:
            raise Stopped


@contextlib.contextmanager
def deferred() -> Iterator[Signals]:
    """On the way out, the first signal goes to the handler that it was meant for."""
    signals, numbers = Signals(), (signal.SIGINT, signal.SIGTERM)
    main = threading.current_thread() is threading.main_thread()
    handlers = {x: handler for x in numbers if main and callable(handler := signal.getsignal(x))}
    for number in handlers:
        signal.signal(number, signals.receive)
    try:
        with contextlib.suppress(Stopped):
            yield signals
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if signals.count:
        handlers[signal.Signals(signals.first)](signals.first, None)
        raise KeyboardInterrupt  # the handler returned, but the sweep has stopped
