"""Progress on stderr, for work that turns out to be long."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 1.0
REDRAW_SECONDS = 0.1


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Yields `advance(n)`. After a second, a terminal gets a bar that is erased at the end; a log gets one line."""
    finished = threading.Event()
    done = 0.0

    def advance(amount: float = 1) -> None:
        nonlocal done
        done += amount

    def show() -> None:
        if finished.wait(QUIET_SECONDS) or sys.stderr is None:
            return
        if not sys.stderr.isatty():
            print(f"{description}...", file=sys.stderr, flush=True)
            return
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False) as bar:
            task = bar.add_task(escape(description), total=total, completed=int(done))
            while not finished.wait(REDRAW_SECONDS):
                bar.update(task, completed=done, refresh=True)

    # A thread, because the work may be one long call that never advances.
    display = threading.Thread(target=show, name="lanec-progress", daemon=True)
    display.start()
    try:
        yield advance
    finally:
        finished.set()
        display.join()
