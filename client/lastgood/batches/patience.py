"""Turns dataset code that never returns into an exception. Only the replay of a loader that hung sets a limit."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any


class LoaderHang(Exception):
    pass


class _TimeIsUp(BaseException):
    """Passes through a dataset's own `except Exception`."""


class _Patience:
    seconds: float | None = None
    _depth = 0

    @contextlib.contextmanager
    def limit(self) -> Iterator[None]:
        """Raises LoaderHang if the block takes too long. An inner block starts the clock again."""
        if self.seconds is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        before, self._depth = signal.signal(signal.SIGALRM, _interrupt), self._depth + 1
        try:
            signal.setitimer(signal.ITIMER_REAL, self.seconds, self.seconds)
            yield
        except _TimeIsUp as stop:
            hang = LoaderHang(f"the fetch did not return in {self.seconds:.0f} s")
            raise hang.with_traceback(stop.__traceback__) from None
        finally:
            self._depth -= 1
            signal.setitimer(signal.ITIMER_REAL, self.seconds if self._depth else 0, self.seconds)
            signal.signal(signal.SIGALRM, before)

    def each(self, items: Iterable[Any]) -> Iterator[Any]:
        """Gives each item the whole limit."""
        iterator, end = iter(items), object()
        while True:
            with self.limit():
                item = next(iterator, end)
            if item is end:
                return
            yield item


def _interrupt(*_: object) -> None:
    raise _TimeIsUp


patience = _Patience()
