"""What a sweep shows while it runs."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

import jax
import rich.console
import rich.progress

_NOTICEABLE = 0.2  # seconds. A program that the cache holds is ready sooner


class Display:
    """A bar on a terminal, and lines elsewhere. With `announce`, lines go there, always."""

    def __init__(self, progress: bool | None, announce: Callable[[str], None] | None) -> None:
        self._console = rich.console.Console(stderr=True, force_terminal=progress or None)
        self._watched = sys.stderr.isatty() or self._console.is_jupyter
        self._progress = self._watched and not jax.process_index() if progress is None else progress
        self._announce, self.shown = announce, bool(announce or self._progress)
        self._compiling: list[object] = []

    def say(self, line: str) -> None:
        if self._announce:
            self._announce(line)
        else:
            self._console.out(line, highlight=False)

    @contextlib.contextmanager
    def bar(self, title: str, total: int | None = None, done: int = 0) -> Iterator[None]:
        # Drawn rarely, since drawing takes a core from the tiles.
        self._bar = rich.progress.Progress(
            console=self._console, disable=not self._progress, transient=True, refresh_per_second=2
        )
        self._title, self._line = title, self._bar.add_task(title, total=total, completed=done)
        with self._bar:
            yield

    def advance(self, episodes: int = 0) -> None:
        title = f"{self._title}, compiling" if self._compiling else self._title
        self._bar.update(self._line, advance=episodes, description=title)

    @contextlib.contextmanager
    def compiling(self, cell: object) -> Iterator[None]:
        """Any thread may enter it."""
        timer = threading.Timer(
            _NOTICEABLE, self._console.out, [f"Compiling {cell}."], {"highlight": False}
        )
        if self.shown and not self._watched:
            timer.start()
        self._compiling.append(cell)
        self.advance()
        try:
            yield
        finally:
            timer.cancel()
            self._compiling.remove(cell)
            self.advance()
