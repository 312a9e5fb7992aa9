"""A thread that repeats a task which may never return."""

import threading
import time
from collections.abc import Callable


class Poller:
    """Runs `task`, which must not raise, every `interval` seconds and on request."""

    def __init__(self, name: str, task: Callable[[], None], interval: float) -> None:
        self._task = task
        self._interval = interval
        self._changed = threading.Condition()
        self._begun = self._finished = self._wanted = 0
        self._stopped = False
        # A daemon thread, so that one stuck in the driver cannot hold up the interpreter's exit.
        self._thread = threading.Thread(target=self._loop, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def join(self) -> None:
        self._thread.join()

    def request(self) -> int:
        """Asks for a run and returns its number. The run in progress will not do: it may have read too early."""
        with self._changed:
            self._wanted = self._begun + 1
            self._changed.notify_all()
            return self._wanted

    def wait(self, run: int, deadline: float) -> bool:
        """Whether run number `run` (the first is 1) finished before `deadline`, on the monotonic clock."""
        with self._changed:
            self._changed.wait_for(lambda: self._finished >= run or self._stopped, deadline - time.monotonic())
            return self._finished >= run

    def _loop(self) -> None:
        while True:
            with self._changed:
                if self._stopped:
                    return
                self._begun += 1
            self._task()
            with self._changed:
                self._finished = self._begun
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._stopped or self._wanted > self._finished, self._interval)
