"""Copies a CPU model's parameters on another thread, during a forward pass that only reads them."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class SideCopy:
    def __init__(self) -> None:
        self.has_spare_core = len(os.sched_getaffinity(0)) > 1
        self._threads = ThreadPoolExecutor(1, "lastgood")
        self._running: Future[None] | None = None

    def start(self, copy: Callable[[], None]) -> None:
        try:
            self._running = self._threads.submit(copy)
        except RuntimeError:  # the interpreter is shutting down, or is out of threads
            copy()

    def finish(self) -> None:
        """Call it before anything may change the parameters. By then the copy is long done."""
        if self._running is not None:
            running, self._running = self._running, None
            running.result()
